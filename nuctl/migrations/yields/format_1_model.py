"""The model that maps the weights in a prior or a posterior of format 1.0 to yields.

Those files store no yields, so no constant here may change. A state is 10000 Z + 10 A + isomer.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from nuctl.arrays import Array, build_interpolation_matrix
from nuctl.migrations.yields.format_1_network import FrozenNetwork

_MASSES = np.arange(66, 173)
_KNOTS_MEV = np.array([2.53e-8, 0.5, 1, 2, 3, 4, 5, 6, 7, 8, *range(10, 31, 2)])
# The three factors of a yield: Y(A), the nuclide's fraction of its chain, and the isomeric fraction.
_MASS_STAGE, _CHARGE_STAGE, _ISOMER_STAGE = range(3)


class _CorrectionTerm(NamedTuple):
    """One block of parameters, which is added to the logarithm of one factor of the yields."""

    name: str
    prior_width: float
    stage: int
    group_index: Array  # [item], where an item is a mass, a nuclide or a state, depending on `stage`
    scale: Array  # [item, energy]
    group_basis: Any  # [group, function], dense or sparse
    energy_basis: Array  # [energy, function]

    @property
    def parameter_count(self) -> int:
        return self.group_basis.shape[1] * self.energy_basis.shape[1]


@dataclass(frozen=True)
class FrozenModel:
    """A linearized network, additive corrections to ln Y, and a charge balance of the two fragments."""

    arrays: Mapping[str, Array]
    target_charge: int
    target_mass: int
    preset: str

    @cached_property
    def network(self) -> FrozenNetwork:
        grid = self.arrays["nuclides"]
        return FrozenNetwork.build(
            _get_charge(grid), _get_mass(grid), self.target_charge, self.target_mass, self.preset
        )

    def add_prior_draws(self, library_mev: Array, library_states: Array, library_yields: Array) -> Self:
        """Return a copy with 1000 draws from the prior, as `predict` of nuctl 0.1.0 generated them.

        A prior file has no isomeric fractions, so they are computed from JEFF-4.0's independent yields
        `library_yields` [energy, state], at the energies `library_mev`.
        """
        grid = self.arrays["nuclides"]
        is_produced = library_yields.any(axis=0) & np.isin(_get_nuclide(library_states), grid)
        states = np.union1d(grid, library_states[is_produced])
        library_index = _find_indices(states, library_states)
        nuclide_index = _find_indices(_get_nuclide(states), grid)
        sum_by_nuclide = _build_sum_matrix(nuclide_index)
        state_yields = np.where(library_index >= 0, library_yields[:, library_index], 0.0)
        nuclide_yields = (sum_by_nuclide @ state_yields.T).T[:, nuclide_index]
        fractions = np.ones_like(state_yields)
        for i in np.flatnonzero(np.bincount(nuclide_index)[nuclide_index] > 1):
            has_yield = nuclide_yields[:, i] > 0
            ratio = state_yields[has_yield, i] / nuclide_yields[has_yield, i]
            fractions[:, i] = np.interp(library_mev, library_mev[has_yield], ratio).clip(1e-3)
        fractions /= (sum_by_nuclide @ fractions.T).T[:, nuclide_index]
        model_mev = self.arrays["model_energy_MeV"]
        is_in_range = (library_mev >= model_mev[0] - 1) & (library_mev <= model_mev[-1] + 1)
        low, *_, high = np.sort([*model_mev, model_mev[0], *library_mev[is_in_range]])
        knots_mev = np.unique([low, *_KNOTS_MEV[(low + 0.1 < _KNOTS_MEV) & (high - 0.1 > _KNOTS_MEV)], high])
        isomer_arrays = {"states": states, "isomer_energy_MeV": library_mev, "isomer_shares": fractions}
        arrays = {**self.arrays, **isomer_arrays, "knots_MeV": knots_mev}
        sizes, widths = zip(*replace(self, arrays=arrays).get_parameter_blocks().values(), strict=True)
        arrays["weights"] = np.random.default_rng(0).standard_normal((1000, sum(sizes)))
        arrays["weights"] *= np.repeat(widths, sizes)
        return replace(self, arrays=arrays)

    def get_parameter_blocks(self) -> dict[str, tuple[int, float]]:
        """Map the name of each parameter block to its size and prior width, in the order of `weights`."""
        terms = self._build_terms(self.arrays["knots_MeV"])
        blocks = {term.name: (term.parameter_count, term.prior_width) for term in terms}
        return {"network": (self.arrays["directions"].shape[1], 1.0), **blocks}

    def compute_draws(self, energy_mev: Array) -> Array:
        """Return the independent yields [draw, energy, state] of the stored weights."""
        return self.compute_yields(self.arrays["weights"], energy_mev)

    def compute_yields(self, weights: Array, energy_mev: Array) -> Array:
        """Return the independent yields [draw, energy, state] for `weights` [draw, parameter]."""
        states, grid, directions = (self.arrays[name] for name in ("states", "nuclides", "directions"))
        nuclide_index, mass_index = _find_indices(_get_nuclide(states), grid), _get_mass(grid) - _MASSES[0]
        sum_by_nuclide, sum_by_mass = _build_sum_matrix(nuclide_index), _build_sum_matrix(mass_index)
        charge_offset = _get_charge(states)[:, None] - self.target_charge / 2
        state_yields = self._compute_mean_state_yields(energy_mev)
        nuclide_yields = sum_by_nuclide @ state_yields
        mass_yields = sum_by_mass @ nuclide_yields
        mean_log_factors = (
            np.log(mass_yields),
            np.log(nuclide_yields / mass_yields[mass_index]),
            np.log(state_yields / nuclide_yields[nuclide_index]),
        )
        terms = self._build_terms(energy_mev)
        result = np.empty((len(weights), len(energy_mev), len(states)), np.float32)
        for index, energy in enumerate(energy_mev):
            jacobian = self.network.compute_jacobian(self.arrays["network_weights"], energy)
            slope = (jacobian @ directions)[nuclide_index]
            start = directions.shape[1]
            yields = np.exp((slope - state_yields[:, index] @ slope / 2) @ weights[:, :start].T)
            log_factors = [mean[:, index, None] + np.zeros(len(weights)) for mean in mean_log_factors]
            for term in terms:
                block = weights[:, start : start + term.parameter_count]
                start += term.parameter_count
                coefficients = block.reshape(len(weights), -1, term.energy_basis.shape[1])
                correction = term.group_basis @ (coefficients @ term.energy_basis[index]).T
                log_factors[term.stage] += term.scale[:, index, None] * correction[term.group_index]
            mass_factor, charge_factor, isomer_factor = map(np.exp, log_factors)
            nuclide_factor = (mass_factor / (sum_by_mass @ charge_factor))[mass_index] * charge_factor
            yields *= (nuclide_factor / (sum_by_nuclide @ isomer_factor))[nuclide_index] * isomer_factor
            light, heavy = ((yields * (sign * charge_offset).clip(0)).sum(axis=0) for sign in (-1, 1))
            yields *= (light / heavy) ** (np.sign(charge_offset) / 2)
            result[:, index] = (2 * yields / yields.sum(axis=0)).T
        return result

    def _compute_network_yields(self, energy_mev: Array) -> Array:
        """Return the yields [energy, nuclide] at the mean weights, normalised to a sum of 2."""
        weights = self.arrays["network_weights"]
        yields = np.exp([self.network.compute_log_yields(weights, energy) for energy in energy_mev])
        return 2 * yields / yields.sum(axis=1, keepdims=True)

    def _compute_mean_state_yields(self, energy_mev: Array) -> Array:
        """Return the network's yields times the isomeric fractions, as [state, energy]."""
        nuclide_index = _find_indices(_get_nuclide(self.arrays["states"]), self.arrays["nuclides"])
        interpolation = build_interpolation_matrix(energy_mev, self.arrays["isomer_energy_MeV"])
        fractions = interpolation @ self.arrays["isomer_shares"]
        return (self._compute_network_yields(energy_mev)[:, nuclide_index] * fractions).T.clip(1e-20)

    def _build_terms(self, energy_mev: Array) -> list[_CorrectionTerm]:
        """Return the correction terms at `energy_mev`, in the order of their parameters in `weights`."""
        if self.preset == "paper":
            return []
        states, grid = self.arrays["states"], self.arrays["nuclides"]
        mass, charge = _get_mass(grid), _get_charge(grid)
        nuclide_index, mass_index = _find_indices(_get_nuclide(states), grid), mass - _MASSES[0]
        yields = _build_sum_matrix(nuclide_index) @ self._compute_mean_state_yields(energy_mev)
        max_yields = self._compute_network_yields(self.arrays["model_energy_MeV"]).max(axis=0)
        sum_by_mass = _build_sum_matrix(mass_index)

        def subtract_chain_mean(values: Array) -> Array:
            chain_means = sum_by_mass @ (yields * values[:, None]) / (sum_by_mass @ yields)
            return values[:, None] - chain_means[mass_index]

        def build_independent_groups(group_index: Array, scale: Array) -> tuple[Array, Array, Any]:
            return group_index, scale, sparse.eye_array(group_index.max() + 1, format="csr")

        def build_masked_groups(mask: Array, indices: Array, scale: Array) -> tuple[Array, Array, Any]:
            group_index = (np.cumsum(mask) - 1).clip(0)[indices]
            return build_independent_groups(group_index, scale * mask[indices, None])

        def build_cosine_basis(first_order: int, last_order: int) -> Array:
            orders = np.arange(first_order, last_order + 1)
            phase = np.pi * np.log1p(energy_mev / 10) / np.log1p(16 / 10)
            return np.cos(phase[:, None] * orders) * max(first_order, 1) / np.maximum(orders, 1)

        decades_below_peak = np.log10(0.06 / (sum_by_mass @ yields).clip(1e-7, 0.06))
        charge_excess = subtract_chain_mean(charge)
        nuclide_scale = (0.7 + np.minimum(abs(charge_excess), 3.5) ** 0.8) * (
            1 + 0.1 * decades_below_peak[mass_index]
        )
        isomer_level = np.outer(states % 10, np.ones(len(energy_mev)))
        has_isomers = np.bincount(nuclide_index) > 1
        all_masses, all_nuclides = np.arange(len(_MASSES)), np.arange(len(grid))
        pair_index = np.unique(np.minimum(charge, self.target_charge - charge), return_inverse=True)[1]

        # Each of these is (group_index, scale, group_basis).
        mass_curve = all_masses, 1 + 0.5 * decades_below_peak, _build_gaussian_basis(4)
        asymmetry = abs(_MASSES - (self.target_mass - 2) / 2)
        mirrored_curve = all_masses, 0.2 + decades_below_peak, _build_gaussian_basis(5, asymmetry)
        single_masses = build_independent_groups(all_masses, 1 + 0.6 * decades_below_peak)
        polarisation = mass_index, charge_excess, _build_gaussian_basis(4)
        charge_width = mass_index, np.minimum(charge_excess**2, 12), _build_gaussian_basis(8)
        proton_parity = mass_index, subtract_chain_mean((-1.0) ** charge), _build_gaussian_basis(16)
        neutron_parity = mass_index, subtract_chain_mean((-1.0) ** (mass - charge)), _build_gaussian_basis(16)
        element_pairs = build_independent_groups(pair_index, np.ones_like(yields))
        damped_scale = nuclide_scale * np.exp(-energy_mev / 3)
        damped_nuclides = build_masked_groups(max_yields > 1e-7, all_nuclides, damped_scale)
        undamped_nuclides = build_masked_groups(max_yields > 1e-3, all_nuclides, nuclide_scale)
        isomer_offsets = build_masked_groups(has_isomers & (max_yields > 1e-7), nuclide_index, isomer_level)
        isomer_slopes = build_masked_groups(has_isomers & (max_yields > 5e-4), nuclide_index, isomer_level)

        # The last item is the range of cosine orders in energy. The names are stored in `width_block`.
        definitions = [
            ("mass curve, level", 0.08, _MASS_STAGE, mass_curve, (0, 0)),
            ("mass curve, trend", 0.045, _MASS_STAGE, mass_curve, (1, 1)),
            ("mass curve, bends", 0.02, _MASS_STAGE, mass_curve, (2, 4)),
            ("mirrored mass curve", 0.055, _MASS_STAGE, mirrored_curve, (0, 1)),
            ("mirrored mass curve, bends", 0.055, _MASS_STAGE, mirrored_curve, (2, 6)),
            ("single masses, level", 0.04, _MASS_STAGE, single_masses, (0, 0)),
            ("single masses, trend", 0.025, _MASS_STAGE, single_masses, (1, 1)),
            ("single masses, bends", 0.01, _MASS_STAGE, single_masses, (2, 3)),
            ("charge polarisation", 0.25, _CHARGE_STAGE, polarisation, (0, 1)),
            ("charge polarisation, bends", 0.05, _CHARGE_STAGE, polarisation, (2, 3)),
            ("charge width", 0.08, _CHARGE_STAGE, charge_width, (0, 1)),
            ("proton staggering", 0.06, _CHARGE_STAGE, proton_parity, (0, 3)),
            ("neutron staggering", 0.035, _CHARGE_STAGE, neutron_parity, (0, 2)),
            ("complementary elements", 0.045, _CHARGE_STAGE, element_pairs, (0, 2)),
            ("single nuclides, fading", 0.3, _CHARGE_STAGE, damped_nuclides, (0, 0)),
            ("single nuclides, lasting", 0.06, _CHARGE_STAGE, undamped_nuclides, (0, 1)),
            ("isomeric ratios, level", 1.0, _ISOMER_STAGE, isomer_offsets, (0, 0)),
            ("isomeric ratios, trend", 0.3, _ISOMER_STAGE, isomer_slopes, (1, 1)),
        ]
        return [
            _CorrectionTerm(name, prior_width, stage, *groups, build_cosine_basis(*orders))
            for name, prior_width, stage, groups, orders in definitions
        ]


def _build_gaussian_basis(width: float, positions: Array = _MASSES) -> Array:
    """Return Gaussians of spacing `width` as [position, function], with rows normalised to unit length."""
    centres = np.arange(positions.min(), positions.max() + width, width)
    curves = np.exp(-(((positions[:, None] - centres) / width) ** 2))
    return curves / np.linalg.norm(curves, axis=1, keepdims=True)


def _get_charge(states: Array) -> Array:
    return states // 10000


def _get_mass(states: Array) -> Array:
    return states // 10 % 1000


def _get_nuclide(states: Array) -> Array:
    return states // 10 * 10


def _find_indices(values: Array, sorted_values: Array) -> Array:
    """Return the index of each value in `sorted_values`, or -1."""
    return np.where(np.isin(values, sorted_values), np.searchsorted(sorted_values, values), -1)


def _build_sum_matrix(group_index: Array) -> sparse.csr_array:
    """Return the matrix [group, item] that sums items by group."""
    item_count = len(group_index)
    return sparse.csr_array((np.ones(item_count, np.float32), (group_index, np.arange(item_count))))
