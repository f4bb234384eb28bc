"""The Laplace approximation of the posterior, which gives the sampler's metric and the hyperparameters."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.linalg import cholesky, lapack
from scipy.optimize import minimize

from nuctl.arrays import Array
from nuctl.yields.inference.density import (
    ConditionalDensity,
    Hyperparameters,
    PosteriorDensity,
    PredictionJacobian,
)
from nuctl.yields.inference.error_model import OUTLIER_PULL, ErrorModel
from nuctl.yields.model.discrepancy import LIBRARY_TERM_NAMES
from nuctl.yields.model.prior import StepCallback

ITERATION_COUNT = 6
JACOBIAN_ITERATIONS = (0, 1, 2, 5)  # the iterations that recompute the Jacobian
MAX_STEPS_PER_ITERATION = 20
PROBE_COUNT = 32  # random vectors for Monte Carlo averages over the approximation
CENTRING_PROBE_COUNT = 8
WIDTH_PSEUDOCOUNT = 10  # a default width counts as this many well-determined weights
MIN_WIDTH_RATIO, MAX_WIDTH_RATIO = 0.5, 4  # to the default width
IMPRECISE_POINT_SD = 0.35  # of ln Y
MIN_PRECISION_RATIO = 0.1  # of data to prior; a parameter below it keeps its prior width in the metric
# Rows of the triangular root per matrix product. For a few chains, BLAS multiplies so few without packing.
PANEL_SIZE = 32


@dataclass(frozen=True)
class GaussianApproximation:
    """An affine map from standard normal vectors z to parameters. Arrays are [parameter, chain]."""

    centre: Array
    sd: Array  # the prior widths, applied after `root`
    informed: Array  # the indices of the parameters that `root` acts on
    root: Array  # an upper triangular square root of their scaled covariance

    def transform(self, z: Array) -> Array:
        """Map whitened coordinates `z` to parameters."""
        return self.centre[:, None] + self.compute_displacement(z)

    def compute_displacement(self, z: Array) -> Array:
        """Map whitened coordinates `z` to displacements from `centre`."""
        return self.sd[:, None] * self._multiply_root(z, transpose=False)

    def whiten_gradient(self, gradient: Array) -> Array:
        """Convert a gradient with respect to the parameters to one with respect to z."""
        return self._multiply_root(self.sd[:, None] * gradient, transpose=True)

    @cached_property
    def _root_panels(self) -> list[Array]:
        """The panels of `root`, without the zeros before each."""
        starts = range(0, len(self.root), PANEL_SIZE)
        return [self.root[start : start + PANEL_SIZE, start:].copy() for start in starts]

    @cached_property
    def _transpose_panels(self) -> list[Array]:
        """The panels of the transpose of `root`, without the zeros after each."""
        starts = range(0, len(self.root), PANEL_SIZE)
        return [self.root.T[start : start + PANEL_SIZE, : start + PANEL_SIZE].copy() for start in starts]

    def _multiply_root(self, columns: Array, *, transpose: bool) -> Array:
        """Return a float32 copy of `columns` with the informed rows multiplied by `root` or its transpose."""
        columns = np.array(columns, np.float32, order="C")
        vectors = columns[self.informed].T.copy()
        if transpose:
            products = [vectors[:, : panel.shape[1]] @ panel.T for panel in self._transpose_panels]
        else:
            products = [vectors[:, -panel.shape[1] :] @ panel.T for panel in self._root_panels]
        columns[self.informed] = np.concatenate(products, axis=1).T
        return columns


def fit_laplace_approximation(
    density: PosteriorDensity,
    point_weights: Array,
    is_measured: Array,
    *,
    on_step: StepCallback = lambda parameters: None,
) -> tuple[GaussianApproximation, Hyperparameters]:
    """Alternate optimisation of the mode with updates of the noise, prior widths and outlier discounts.

    The noise and the widths maximise the evidence, because the joint mode underestimates both.
    """
    error_model, rng = density.error_model, np.random.default_rng(0)
    default_widths = np.array([width for _, width in density.blocks.values()])
    hyperparameters = Hyperparameters(default_widths, error_model.noise_prior[0], point_weights)
    block_indices = density.expand_blocks(np.arange(len(default_widths)))
    is_library_block = np.isin(list(density.blocks), LIBRARY_TERM_NAMES)

    def draw_probes(count: int) -> Array:
        return rng.standard_normal((len(block_indices), count), np.float32)

    mode = np.zeros((len(block_indices), 1), np.float32)
    on_step(mode)
    for iteration in range(ITERATION_COUNT):
        is_last_iteration = iteration == ITERATION_COUNT - 1
        if iteration in JACOBIAN_ITERATIONS:
            jacobian = density.compute_jacobian(mode)
        residuals, prior_sd = density.compute_residuals(mode), density.expand_blocks(hyperparameters.widths)
        variance = error_model.compute_variance(hyperparameters.noise)[:, None]
        if iteration == 0:
            # Detect gross errors against the prior predictive, because a fit would absorb them.
            prior_variance = jacobian.multiply_vectors(prior_sd[:, None] * draw_probes(PROBE_COUNT)).var(
                axis=1
            )
            pulls = residuals[:, 0] / np.sqrt(variance[:, 0] + prior_variance)
            discount = _compute_outlier_discount(error_model, is_measured, pulls)
            hyperparameters = hyperparameters._replace(weight=point_weights * discount**3)
            perturbations = np.sqrt(variance) - residuals
        curvature = error_model.compute_curvature((residuals + perturbations) ** 2 / variance)
        precision = hyperparameters.weight * (curvature / variance).mean(axis=1)
        if is_last_iteration and error_model.is_logarithmic:
            # Imprecise points give long tails, and a metric that is too wide costs less than a narrow one.
            precision /= 1 + is_measured * variance[:, 0] / IMPRECISE_POINT_SD**2
        gaussian = _build_gaussian(mode[:, 0], jacobian, precision, prior_sd)
        gaussian = _optimize_centre(
            density.condition_on(hyperparameters), gaussian, np.zeros_like(mode), on_step
        )
        mode = gaussian.centre[:, None]
        if is_last_iteration:
            break
        residuals = density.compute_residuals(mode)
        perturbations = jacobian.multiply_vectors(gaussian.compute_displacement(draw_probes(PROBE_COUNT)))
        perturbations = np.hstack([perturbations, -perturbations])
        if iteration > 0:
            residual_draws = residuals + perturbations
            noise = _fit_noise(error_model, hyperparameters.weight, residual_draws, hyperparameters.noise)
            pulls = residuals[:, 0] / np.sqrt(error_model.compute_variance(noise))
            widths = default_widths
            if error_model.is_logarithmic:
                widths = _fit_widths(gaussian, block_indices, default_widths, is_library_block)
            discount = _compute_outlier_discount(error_model, is_measured, pulls)
            hyperparameters = Hyperparameters(widths, noise, point_weights * discount)
    if error_model.is_logarithmic:
        # With thousands of parameters, the posterior mean is offset from the mode.
        probes = gaussian.compute_displacement(draw_probes(CENTRING_PROBE_COUNT))
        gaussian = _optimize_centre(
            density.condition_on(hyperparameters), gaussian, np.hstack([probes, -probes])
        )
    return gaussian, hyperparameters


def _compute_outlier_discount(error_model: ErrorModel, is_measured: Array, pulls: Array) -> Array:
    """Return (OUTLIER_PULL / pull)² for measured hyperbolic points beyond OUTLIER_PULL, and 1 otherwise."""
    return (OUTLIER_PULL / (abs(pulls) * is_measured * error_model.is_hyperbolic).clip(OUTLIER_PULL)) ** 2


def _build_gaussian(
    centre: Array, jacobian: PredictionJacobian, precision: Array, prior_sd: Array
) -> GaussianApproximation:
    """Factorise the Gauss-Newton Hessian plus the prior precision, over the data-informed parameters."""
    informed, hessian = jacobian.compute_hessian(precision, MIN_PRECISION_RATIO / prior_sd**2)
    hessian *= prior_sd[informed]
    hessian *= prior_sd[informed, None]
    # The relative jitter exceeds the float32 rounding error.
    hessian[np.diag_indices(len(informed))] += 1 + 2e-6 * hessian.diagonal()
    lower = cholesky(hessian.T, lower=True, overwrite_a=True, check_finite=False)
    inverse, _ = lapack.strtri(lower.astype(np.float32), lower=1, overwrite_c=True)
    return GaussianApproximation(centre, prior_sd.astype(np.float32), informed, inverse.T)


@np.errstate(all="ignore")
def _optimize_centre(
    density: ConditionalDensity,
    gaussian: GaussianApproximation,
    probes: Array,
    on_step: StepCallback = lambda parameters: None,
) -> GaussianApproximation:
    """Move the centre to maximise the mean log density over the displacements `probes` [parameter, probe]."""

    def compute_cost(z: Array) -> tuple[float, Array]:
        log_density, gradient = density(gaussian.transform(z[:, None]) + probes)
        whitened_gradient = gaussian.whiten_gradient(gradient.mean(axis=1, keepdims=True))[:, 0]
        is_finite = np.isfinite(log_density.sum() + whitened_gradient.sum())
        return (-log_density.mean(), -whitened_gradient.astype(float)) if is_finite else (1e10, z)

    result = minimize(
        compute_cost,
        np.zeros(len(gaussian.centre)),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": MAX_STEPS_PER_ITERATION, "gtol": 0.02},
        callback=lambda z: on_step(gaussian.transform(z[:, None])),
    )
    return replace(gaussian, centre=gaussian.transform(result.x[:, None])[:, 0])


def _fit_widths(
    gaussian: GaussianApproximation, block_indices: Array, default_widths: Array, is_library_block: Array
) -> Array:
    """Apply MacKay's update: width² is a block's sum of squares over its effective parameter count."""
    block_count = len(default_widths)
    determined_fraction = np.zeros(len(block_indices))
    determined_fraction[gaussian.informed] = 1 - np.einsum("ij,ij->i", gaussian.root, gaussian.root)
    squares = (
        np.bincount(block_indices, gaussian.centre**2, block_count) + WIDTH_PSEUDOCOUNT * default_widths**2
    )
    effective_counts = np.bincount(block_indices, determined_fraction, block_count) + WIDTH_PSEUDOCOUNT
    min_widths = default_widths * np.where(is_library_block, 1, MIN_WIDTH_RATIO)
    return np.sqrt(squares / effective_counts).clip(min_widths, default_widths * MAX_WIDTH_RATIO)


def _fit_noise(
    error_model: ErrorModel, point_weights: Array, residuals: Array, initial_noise: Array
) -> Array:
    """Maximise the noise parameters' posterior, averaged over draws of `residuals` [point, draw]."""
    prior_mean, prior_width = error_model.noise_prior
    design, squared_residuals = error_model.scale_design, residuals**2

    def compute_noise_fraction(noise: Array) -> Array:
        """Compute the fraction of each point's variance that is due to noise."""
        return 1 - error_model.stated_uncertainty**2 / error_model.compute_variance(noise)

    information = design.T @ (design * (point_weights * compute_noise_fraction(initial_noise) ** 2)[:, None])
    preconditioner = np.linalg.inv(cholesky(1.5 * information.toarray() + np.diag(prior_width**-2.0)))

    def compute_cost(z: Array) -> tuple[float, Array]:
        noise = initial_noise + preconditioner @ z
        variance, prior_pulls = error_model.compute_variance(noise), (noise - prior_mean) / prior_width
        squared_pulls = squared_residuals / variance.astype(np.float32)[:, None]
        costs, robust_weights = error_model.compute_costs(squared_pulls)
        excess = (robust_weights * squared_pulls).mean(axis=1) - 1
        scale_gradient = point_weights * excess * compute_noise_fraction(noise)
        cost = prior_pulls @ prior_pulls / 2 + point_weights @ (costs.mean(axis=1) + np.log(variance) / 2)
        return cost, (prior_pulls / prior_width - scale_gradient @ design) @ preconditioner

    result = minimize(compute_cost, 0 * initial_noise, jac=True, method="L-BFGS-B", options={"maxiter": 15})
    return initial_noise + preconditioner @ result.x
