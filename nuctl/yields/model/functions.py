"""Y(Z, A, isomer, E) as a function of the sampled weights, with its gradient.

Arrays have one column per Markov chain, so that chains are vectorised. Yields are [energy * state, chain].
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import numpy as np
from scipy import sparse

from nuctl.arrays import Array
from nuctl.yields.model.discrepancy import BRIDGE_TERM_NAME, TERM_WIDTHS, YieldFactor, build_discrepancy_terms
from nuctl.yields.model.groups import (
    SparseMap,
    build_sum_matrix,
    compute_decades_below_peak,
    tile_group_indices,
)
from nuctl.yields.model.prior import WEIGHT_SD, PretrainedNetwork, compute_model_error
from nuctl.yields.model.prior_mean import NEGLIGIBLE_YIELD, PriorMean
from nuctl.yields.model.symmetry import ChargeSymmetry

PEAK_IMBALANCE_SD = 0.06  # prior width of ln(light / heavy) at the peaks, before symmetrisation
MAX_PHYSICAL_IMBALANCE = 2  # a larger |ln(light / heavy)| comes from truncation at the edge of the grid
TABULATION_BATCH_SIZE = 16


class YieldFunctionOutput(NamedTuple):
    """The result of a forward pass."""

    yields: Array
    constraint_residuals: Array  # standard normal under the prior, in addition to the weights
    # Maps the gradients with respect to ln(yields) and to constraint_residuals onto the weights.
    backpropagate: Callable[[Array, Array], Array]


class YieldFunction(Protocol):
    """A differentiable map from weights to yields."""

    blocks: dict[str, tuple[int, float]]  # the weight count and prior width of each block, in order

    def __call__(self, weights: Array) -> YieldFunctionOutput:
        """Run the forward pass for `weights` [weight, chain]."""

    def linearize(self, weights: Array) -> tuple[Array, Callable[[Array], Array], Array]:
        """Linearise at `weights` [weight, 1].

        Return the yields, the vector-Jacobian product of ln(yields) for a batch of gradients, and the
        Jacobian of the constraint residuals.
        """


class CorrectedModel:
    """The default model: the prior mean, the network linearised in its weights, and the discrepancy terms.

    They act on the three `YieldFactor`s. Fractions sum to 1 by construction, so precise data on one factor
    add little curvature to the posterior of the next.
    """

    def __init__(
        self,
        pretrained: PretrainedNetwork,
        states: Array,
        prior_mean: PriorMean,
        energy_mev: Array,
        *,
        use_network: bool = True,
        term_widths: Mapping[str, float] = TERM_WIDTHS,
    ) -> None:
        target, energy_count = pretrained.target, len(energy_mev)
        term_by_name = build_discrepancy_terms(target, states, prior_mean, energy_mev)
        terms = [term_by_name[name] for name in term_widths]
        direction_count = pretrained.directions.shape[1] if use_network else 0
        self.blocks = {"network": (direction_count, 1.0)}
        self.blocks |= {term.name: (term.weight_count, term_widths[term.name]) for term in terms}
        expansions, bases = zip(*(term.build_matrices() for term in terms), strict=True)
        expansion_blocks = [
            [
                expansion if term.yield_factor == yield_factor else None
                for term, expansion in zip(terms, expansions, strict=True)
            ]
            for yield_factor in YieldFactor
        ]
        self._mass_indices = tile_group_indices(prior_mean.mass_indices, energy_count)
        self._nuclide_indices = tile_group_indices(prior_mean.nuclide_indices, energy_count)
        self._mass_sums = build_sum_matrix(self._mass_indices)
        self._nuclide_sums = build_sum_matrix(self._nuclide_indices)
        self._symmetry = ChargeSymmetry(target, target.grid, energy_count)
        # Only the states of nuclides with isomers need a fraction.
        has_isomers = np.bincount(self._nuclide_indices)[self._nuclide_indices] > 1
        self._isomer_rows = np.flatnonzero(has_isomers)
        isomer_sums = self._nuclide_sums[:, self._isomer_rows]
        self._sibling_sums = sparse.csr_array(isomer_sums.T @ isomer_sums)
        is_factor_row = np.append(
            np.ones(self._mass_sums.shape[0] + len(self._mass_indices), bool), has_isomers
        )
        self._expansion = SparseMap(sparse.block_array(expansion_blocks, format="csr")[is_factor_row])
        self._basis = SparseMap(sparse.block_diag(bases))

        mass_yields, fractions = prior_mean.compute_mean(energy_mev)
        # The library gives means, and the mean of a log-normal yield is above its median.
        median_fractions = fractions.clip(NEGLIGIBLE_YIELD) * np.exp(-(terms[0].scale ** 2) / 2)
        # So does the model. The bridge is the only term of the mass yields that is wide enough to matter.
        bridge = term_by_name[BRIDGE_TERM_NAME]
        bridge_sd = bridge.scale * np.linalg.norm(bridge.energy_basis, axis=1, keepdims=True)
        median_masses = mass_yields.clip(1e-12) * np.exp(
            -((term_widths.get(bridge.name, 0) * bridge_sd) ** 2) / 2
        )
        factors = median_masses, median_fractions, prior_mean.compute_isomer_fractions(energy_mev)
        self._log_mean = np.log(np.concatenate(factors, axis=None)).astype(np.float32)[is_factor_row, None]
        nuclide_yields = mass_yields.ravel()[self._mass_indices] * fractions.ravel()
        self._tolerance = self._compute_imbalance_tolerance(nuclide_yields, target.charge)

        all_mev = np.append(energy_mev, prior_mean.knots_mev).clip(max=prior_mean.max_model_mev)
        unique_mev, rows = np.unique(all_mev, return_inverse=True)
        jacobians = pretrained.compute_direction_jacobian(unique_mev)[rows, :, :direction_count]
        jacobian, knot_jacobian = np.split(jacobians, [energy_count])
        reference_jacobian = np.tensordot(prior_mean.reference_knot_weights, knot_jacobian, 1)
        weighted_jacobian = (fractions[..., None] * jacobian).reshape(fractions.size, direction_count)
        mass_jacobian = self._mass_sums @ weighted_jacobian
        persistence = prior_mean.compute_persistence(energy_mev)[:, None, None]
        fraction_jacobian = jacobian - persistence * reference_jacobian
        self._network_jacobian = np.vstack([mass_jacobian, *fraction_jacobian]).astype(np.float32)

    def __call__(self, weights: Array) -> YieldFunctionOutput:
        """Run the forward pass for `weights` [weight, chain]."""
        network_row_count, direction_count = self._network_jacobian.shape
        log_factors = self._expansion.matrix @ (self._basis.matrix @ weights[direction_count:])
        log_factors += self._log_mean
        log_factors[:network_row_count] += self._network_jacobian @ weights[:direction_count]
        mass_yields, fractions, isomer_fractions = np.split(
            np.exp(log_factors, out=log_factors), [self._mass_sums.shape[0], network_row_count]
        )
        fractions /= (self._mass_sums @ fractions).take(self._mass_indices, axis=0)
        isomer_fractions /= self._sibling_sums @ isomer_fractions
        nuclide_yields, imbalance, backpropagate_symmetry = self._symmetry.symmetrize_yields(
            fractions * mass_yields.take(self._mass_indices, axis=0)
        )

        def backpropagate(gradient: Array, constraint_gradient: Array) -> Array:
            nuclide_gradient = self._nuclide_sums @ gradient
            isomer_gradient = gradient.take(self._isomer_rows, axis=0)
            isomer_gradient -= isomer_fractions * (self._sibling_sums @ isomer_gradient)
            fraction_gradient = backpropagate_symmetry(
                nuclide_gradient, constraint_gradient / self._tolerance
            )
            mass_gradient = self._mass_sums @ fraction_gradient
            fraction_gradient -= fractions * mass_gradient.take(self._mass_indices, axis=0)
            factor_gradient = np.vstack([mass_gradient, fraction_gradient, isomer_gradient])
            term_gradient = self._basis.transpose @ (self._expansion.transpose @ factor_gradient)
            return np.vstack([self._network_jacobian.T @ factor_gradient[:network_row_count], term_gradient])

        yields = nuclide_yields.take(self._nuclide_indices, axis=0)
        yields[self._isomer_rows] = yields.take(self._isomer_rows, axis=0) * isomer_fractions
        return YieldFunctionOutput(yields, imbalance / self._tolerance, backpropagate)

    def linearize(self, weights: Array) -> tuple[Array, Callable[[Array], Array], Array]:
        """Linearise at `weights` [weight, 1]; see `YieldFunction.linearize`."""
        yields, residuals, backpropagate = self(weights)
        unit_batches = np.array_split(np.eye(len(residuals), dtype=np.float32), 8, axis=1)
        jacobian_blocks = [
            backpropagate(np.zeros((len(yields), batch.shape[1]), np.float32), batch)
            for batch in unit_batches
        ]
        return yields, lambda gradient: backpropagate(gradient, 0 * residuals), np.hstack(jacobian_blocks).T

    def _compute_imbalance_tolerance(self, nuclide_yields: Array, target_charge: int) -> Array:
        """Compute the prior width [energy * pair, 1] of the imbalance between complementary elements."""
        element_yields = self._symmetry.element_sums @ nuclide_yields
        pair_means = abs(self._symmetry.pair_differences) @ element_yields / 2
        tolerance = PEAK_IMBALANCE_SD * (1 + compute_decades_below_peak(pair_means) ** 2)
        # Beyond plutonium the grid truncates the heaviest elements, which no weight can compensate.
        imbalance = abs(self._symmetry.pair_differences @ np.log(element_yields))
        is_truncated = (imbalance > MAX_PHYSICAL_IMBALANCE) & (target_charge > 94)
        return np.where(is_truncated, imbalance, tolerance).astype(np.float32)[:, None]


class FullNetworkModel:
    """The paper's model: the tanh network itself, with every weight sampled.

    The prior is Eq. 1 without a Gaussian approximation. The constraint residuals are the deviations of ln Y
    from the pretrained network, which represents the physics model.
    """

    def __init__(
        self, pretrained: PretrainedNetwork, states: Array, prior_mean: PriorMean, energy_mev: Array
    ) -> None:
        self.blocks = {"network": (pretrained.network.weight_count, WEIGHT_SD)}
        self._network, self._energy_mev = pretrained.network, energy_mev
        self._pretrained_weights = _to_column(pretrained.weights)
        self._model_log_yields = _to_column(self._network.compute_log_yields(pretrained.weights, energy_mev))
        self._model_error = _to_column(compute_model_error(pretrained.compute_yields(energy_mev)))
        self._isomer_fractions = _to_column(prior_mean.compute_isomer_fractions(energy_mev))
        self._nuclide_indices = tile_group_indices(prior_mean.nuclide_indices, len(energy_mev))
        self._nuclide_sums = build_sum_matrix(self._nuclide_indices)
        self._symmetry = ChargeSymmetry(pretrained.target, states, len(energy_mev))

    def __call__(self, weights: Array) -> YieldFunctionOutput:
        """Run the forward pass for `weights` [weight, chain], which are offsets from the pretrained ones."""
        chain_weights = (self._pretrained_weights + weights).T
        outputs, backward_passes = zip(
            *(self._network.run_forward_pass(row, self._energy_mev) for row in chain_weights), strict=True
        )
        log_yields = np.column_stack([output.ravel() for output in outputs])
        yields, backpropagate_conservation = self._apply_conservation(log_yields)

        def backpropagate(gradient: Array, constraint_gradient: Array) -> Array:
            output_gradients = (
                backpropagate_conservation(gradient) + constraint_gradient / self._model_error
            ).T
            return np.column_stack(
                [backward(row) for backward, row in zip(backward_passes, output_gradients, strict=True)]
            )

        residuals = (log_yields - self._model_log_yields) / self._model_error
        return YieldFunctionOutput(yields, residuals, backpropagate)

    def linearize(self, weights: Array) -> tuple[Array, Callable[[Array], Array], Array]:
        """Linearise at `weights` [weight, 1]; see `YieldFunction.linearize`."""
        network_weights = (self._pretrained_weights + weights)[:, 0]
        log_yields = self._network.compute_log_yields(network_weights, self._energy_mev)
        yields, backpropagate = self._apply_conservation(log_yields.reshape(-1, 1))
        jacobian = self._network.compute_jacobian(network_weights, self._energy_mev)
        return yields, lambda gradient: jacobian.T @ backpropagate(gradient), jacobian / self._model_error

    def _apply_conservation(self, log_yields: Array) -> tuple[Array, Callable[[Array], Array]]:
        """Convert network outputs to charge-symmetric state yields. Also return the backward pass."""
        nuclide_yields = np.exp(log_yields).take(self._nuclide_indices, axis=0)
        yields, imbalance, backpropagate = self._symmetry.symmetrize_yields(
            nuclide_yields * self._isomer_fractions + NEGLIGIBLE_YIELD
        )
        return yields, lambda gradient: self._nuclide_sums @ backpropagate(gradient, 0 * imbalance)


def _to_column(values: Array) -> Array:
    """Flatten `values` to a float32 column vector."""
    return values.astype(np.float32).reshape(-1, 1)


def tabulate_yields(function: YieldFunction, weights: Array, energy_count: int) -> Array:
    """Evaluate `function` for `weights` [draw, weight], and return yields [draw, energy, state]."""
    batches = [
        weights[start : start + TABULATION_BATCH_SIZE].T.astype(np.float32, order="C")
        for start in range(0, len(weights), TABULATION_BATCH_SIZE)
    ]
    yields = np.concatenate([function(batch).yields.T for batch in batches])
    return yields.reshape(len(weights), energy_count, -1)
