"""Eq. 1, second line: the posterior density of all parameters, with the cost function of Eq. 2."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from nuctl.arrays import Array
from nuctl.yields.inference.error_model import ErrorModel, stack_design_matrices
from nuctl.yields.inference.points import ObservationOperator
from nuctl.yields.model.functions import YieldFunction
from nuctl.yields.model.groups import SparseMap

JACOBIAN_BATCH_SIZE = 48  # small enough for the processor's cache


class Hyperparameters(NamedTuple):
    """The quantities that are optimised before sampling, and then held fixed."""

    widths: Array  # the prior width of each parameter block
    noise: Array  # the parameters of the error model's noise scales
    weight: Array  # multiplies each point's log-likelihood; includes the outlier discount


class PredictionJacobian(NamedTuple):
    """The Jacobian of the points' predictions, in the factored form `hstack([ratio @ sums, offsets])`."""

    ratio: sparse.csr_array  # [point, sum]
    sums: Array  # [sum, weight]
    offsets: sparse.csr_array  # [point, offset]
    constraints: Array  # [constraint, weight], the Jacobian of the constraint residuals

    def multiply_vectors(self, vectors: Array) -> Array:
        """Compute the Jacobian-vector product for each column of `vectors` [parameter, column]."""
        weight_count = self.sums.shape[1]
        return self.ratio @ (self.sums @ vectors[:weight_count]) + self.offsets @ vectors[weight_count:]

    def compute_hessian(self, precision: Array, min_diagonal: Array) -> tuple[Array, Array]:
        """Compute the Gauss-Newton Hessian for the points' `precision`.

        Return the indices of the parameters whose diagonal element exceeds `min_diagonal`, and their block.
        """
        weighted_ratio = self.ratio.T @ sparse.diags_array(precision.astype(np.float32))
        weighted_sums = sparse.csr_array(weighted_ratio @ self.ratio) @ self.sums
        weight_diagonal = np.einsum("sw,sw->w", self.sums, weighted_sums) + (self.constraints**2).sum(axis=0)
        is_selected = np.append(weight_diagonal, precision @ self.offsets**2) > min_diagonal
        weight_indices, offset_indices = map(np.flatnonzero, np.split(is_selected, [len(weight_diagonal)]))
        sums, constraints = (matrix.take(weight_indices, axis=1) for matrix in (self.sums, self.constraints))
        offsets = self.offsets[:, offset_indices]
        weight_block = sums.T @ weighted_sums.take(weight_indices, axis=1) + constraints.T @ constraints
        cross_block = (weighted_ratio @ offsets).T @ sums
        offset_block = (offsets.T @ sparse.diags_array(precision) @ offsets).toarray()
        hessian = np.block([[weight_block, cross_block.T], [cross_block, offset_block]])
        return np.flatnonzero(is_selected), hessian


@dataclass(frozen=True)
class PosteriorDensity:
    """The posterior. Parameters [parameter, chain] are the yield function's weights, then the offsets."""

    yield_function: YieldFunction
    observation_operator: ObservationOperator
    error_model: ErrorModel

    @cached_property
    def weight_count(self) -> int:
        """The number of weights of `yield_function`."""
        return sum(size for size, _ in self.yield_function.blocks.values())

    @cached_property
    def offset_design(self) -> SparseMap:
        """The design matrix [point, offset] of the systematic offsets."""
        return SparseMap(stack_design_matrices(self.error_model.offsets, len(self.error_model.observed)))

    @cached_property
    def blocks(self) -> dict[str, tuple[int, float]]:
        """The parameter count and default prior width of each block, in order."""
        offset_blocks = {
            source.name: (len(source.columns), source.width) for source in self.error_model.offsets
        }
        return self.yield_function.blocks | offset_blocks

    def expand_blocks(self, block_values: Array) -> Array:
        """Repeat each of `block_values` for every parameter of its block."""
        return np.repeat(block_values, [size for size, _ in self.blocks.values()])

    def compute_true_log_values(self, parameters: Array) -> Array:
        """Compute the log prediction [point, chain] without systematic offsets."""
        yields = self.yield_function(parameters[: self.weight_count]).yields
        return self.observation_operator.compute_log_values(yields)

    def compute_reported_log_values(self, parameters: Array) -> Array:
        """Compute the log prediction [point, chain] with each experiment's or library's offsets."""
        offsets = self.offset_design.matrix @ parameters[self.weight_count :]
        return self.compute_true_log_values(parameters) + offsets

    def compute_residuals(self, parameters: Array) -> Array:
        """Compute observed minus predicted values [point, chain] on the error model's scale."""
        return self.error_model.compute_residuals(self.compute_reported_log_values(parameters))

    def condition_on(self, hyperparameters: Hyperparameters) -> ConditionalDensity:
        """Return the log density of the parameters for fixed `hyperparameters`."""
        prior_precision = self.expand_blocks(hyperparameters.widths) ** -2
        precision = 1 / self.error_model.compute_variance(hyperparameters.noise)
        vectors = prior_precision, precision, hyperparameters.weight
        return ConditionalDensity(self, *(vector.astype(np.float32)[:, None] for vector in vectors))

    def compute_jacobian(self, parameters: Array) -> PredictionJacobian:
        """Compute the Jacobian at `parameters` [parameter, 1], on the scale of the residuals."""
        operator, weights = self.observation_operator, parameters[: self.weight_count].astype(np.float32)
        yields, backpropagate, constraint_jacobian = self.yield_function.linearize(weights)
        contributions = operator.sums.matrix @ sparse.diags_array(yields[:, 0])
        fractions = sparse.csr_array(sparse.diags_array(1 / contributions.sum(axis=1)) @ contributions)
        sum_jacobian = np.empty((fractions.shape[0], self.weight_count), np.float32)
        for start in range(0, len(sum_jacobian), JACOBIAN_BATCH_SIZE):
            rows = slice(start, start + JACOBIAN_BATCH_SIZE)
            sum_jacobian[rows] = backpropagate(fractions[rows].T.toarray("C")).T
        for jacobian in (sum_jacobian, constraint_jacobian):
            jacobian[abs(jacobian) < 1e-12] = 0  # subnormal products are slow on some processors
        ratio = operator.ratio.matrix
        if not self.error_model.is_logarithmic:
            ratio = sparse.diags_array(np.exp(operator.compute_log_values(yields)[:, 0])) @ ratio
        return PredictionJacobian(ratio, sum_jacobian, self.offset_design.matrix, constraint_jacobian)


class ConditionalDensity(NamedTuple):
    """A `PosteriorDensity` with fixed hyperparameters, stored as float32 columns."""

    density: PosteriorDensity
    prior_precision: Array  # [parameter, 1]
    precision: Array  # [point, 1]
    weight: Array  # [point, 1]

    def __call__(self, parameters: Array) -> tuple[Array, Array]:
        """Return the unnormalised log density [chain] and its gradient [parameter, chain]."""
        density, weight_count = self.density, self.density.weight_count
        operator, error_model = density.observation_operator, density.error_model
        yields, constraint_residuals, backpropagate = density.yield_function(parameters[:weight_count])
        sums = operator.sums.matrix @ yields
        offsets = density.offset_design.matrix @ parameters[weight_count:]
        log_values = operator.ratio.matrix @ np.log(sums) + offsets
        residuals = error_model.compute_residuals(log_values)
        point_gradient = residuals * self.precision
        costs, robust_weights = error_model.compute_costs(residuals * point_gradient)
        point_gradient *= (
            self.weight * robust_weights * (1 if error_model.is_logarithmic else np.exp(log_values))
        )
        yield_gradient = operator.sums.transpose @ (operator.ratio.transpose @ point_gradient / sums)
        yield_gradient *= yields
        weight_gradient = backpropagate(yield_gradient, -constraint_residuals)
        offset_gradient = density.offset_design.transpose @ point_gradient
        prior_cost_gradient = parameters * self.prior_precision
        gradient = np.vstack([weight_gradient, offset_gradient]) - prior_cost_gradient
        cost_terms = self.weight * costs, parameters * prior_cost_gradient / 2, constraint_residuals**2 / 2
        return -np.einsum("rc->c", np.vstack(cost_terms), dtype=float), gradient
