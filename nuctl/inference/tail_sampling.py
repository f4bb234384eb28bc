"""The mixture of tilts that samples the tail of a Wald statistic, the squared norm of whitened distances.

For each direction, two minimizations find the most probable fit at that distance, and then the most probable
data that give this fit. Both start at the solution for normal data, so only low counts need any steps.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from nuctl.arrays import Array
from nuctl.inference.likelihood import Likelihood, TermValues
from nuctl.inference.terms import NormalTerm
from nuctl.statistics.tilting import NormalTilts, PoissonTilts, TiltedMixture, build_ring_shifts

MAX_DESCENT_STEPS = 30
DIVERGENCE_TOLERANCE = 0.01
MAX_SLOPE = 8  # the largest |log| of a tilted mean over its null value
UNIFORM_FRACTION = 0.05  # of the outer ring's toys, so that no direction goes unsampled


class NullHypothesis(NamedTuple):
    """A linear constraint on the parameters, with the truth of the toys that test it.

    The distances from it are standard normal. They include external noise, which the data do not sample.
    """

    true_parameters: Array  # [parameter]: the best fit under the constraint
    projection: Array  # [dof, parameter]: maps the parameters to the distances
    noise_factor: Array  # [dof, dof]: maps standard normals to the external noise
    observed_distances: Array  # [dof]


def build_tail_mixture(
    likelihood: Likelihood, covariance: Array, null: NullHypothesis, radius: float, seed: int
) -> TiltedMixture:
    """Return a generator of each term's values and then the noise normals, tilted to distances of `radius`.

    Each direction gets a share of the toys in proportion to its probability, which is uniform for normal
    data but can differ by orders of magnitude for low counts. A `radius` of 0 gives unweighted toys.
    """
    likelihood, count = likelihood.float32, likelihood.parameter_count
    shifts, probabilities = build_ring_shifts(radius, len(null.projection))
    gain = np.hstack([null.projection @ covariance, null.noise_factor])  # [dof, parameter + dof]

    def compute_constrained_steps(gradients: Array) -> Array:
        """Return Newton steps that leave the distances constant."""
        return (
            np.hstack([gradients[:, :count] @ covariance, gradients[:, count:]]) - gradients @ gain.T @ gain
        )

    points = np.pad(null.true_parameters, (0, len(gain))) + shifts @ gain
    points, _ = _minimize_rows(partial(_compute_divergences, likelihood), points, compute_constrained_steps)
    parameters, noise = np.split(points, [count], axis=1)
    fitted_means = likelihood.compute_expected(parameters.astype(np.float32))
    multipliers, dual_values = _minimize_rows(
        partial(_compute_dual_values, likelihood, fitted_means), parameters, lambda rows: rows @ covariance
    )

    is_outer = np.linalg.norm(shifts, axis=1) >= 0.99 * radius
    log_densities = (dual_values - np.vecdot(noise, noise) / 2)[is_outer]
    densities = np.exp(log_densities - log_densities.max())
    probabilities[is_outer] *= UNIFORM_FRACTION + (1 - UNIFORM_FRACTION) * densities / densities.mean()
    tilts = [
        NormalTilts(means[:1] + slopes)
        if isinstance(term, NormalTerm)
        else PoissonTilts(term.compute_variance(means[:1]) * np.exp(slopes))
        for term, means, slopes in zip(
            likelihood.terms,
            fitted_means,
            _compute_slopes(likelihood, fitted_means, multipliers),
            strict=True,
        )
    ]
    return TiltedMixture([*tilts, NormalTilts(noise)], probabilities, seed)


def _minimize_rows(
    evaluate: Callable[[Array], tuple[Array, Array]], points: Array, compute_steps: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """Descend from each row of `points`, and return the points and their values.

    `evaluate` returns the values and the gradients. A row's step is halved whenever it does not descend.
    """
    points, step_lengths = points.copy(), np.full((len(points), 1), 0.5)
    values, gradients = evaluate(points)
    for _ in range(MAX_DESCENT_STEPS):
        steps = step_lengths * compute_steps(gradients)
        if np.vecdot(steps, gradients).max() < DIVERGENCE_TOLERANCE:
            break
        trial_values, trial_gradients = evaluate(points - steps)
        is_lower = trial_values < values
        points[is_lower] -= steps[is_lower]
        values[is_lower], gradients[is_lower] = trial_values[is_lower], trial_gradients[is_lower]
        step_lengths[~is_lower] /= 2
    return points, values


def _compute_divergences(likelihood: Likelihood, points: Array) -> tuple[Array, Array]:
    """Return the Kullback-Leibler divergence of each of `points` from the first, and its gradient."""
    parameters, noise = np.split(points, [likelihood.parameter_count], axis=1)
    divergences, value_gradients = np.vecdot(noise, noise) / 2, []
    all_means = likelihood.compute_expected(parameters.astype(np.float32))
    for term, means in zip(likelihood.terms, all_means, strict=True):
        shifts = means - means[0]
        if isinstance(term, NormalTerm):
            slopes, summands = shifts, shifts**2 / 2
        else:
            # A parabola continues it below the least mean of a count, as it continues the term's χ².
            bounded_means = term.compute_variance(means)
            bounded_shifts = bounded_means - bounded_means[0]
            log_ratios = np.log1p((bounded_shifts / bounded_means[0]).clip(min=-0.999))
            excess = shifts - bounded_shifts
            slopes = log_ratios + excess / bounded_means
            summands = bounded_means * log_ratios - bounded_shifts + excess * (log_ratios + slopes) / 2
        divergences += summands.reshape(len(points), -1).sum(axis=1, dtype=float)
        value_gradients.append(slopes)
    return divergences, np.hstack([likelihood.apply_jacobian_transpose(value_gradients), noise])


def _compute_slopes(likelihood: Likelihood, fitted_means: TermValues, multipliers: Array) -> TermValues:
    """Return the tilts that are normal to the set of data whose fit has `fitted_means`.

    They are the Jacobian times the change of `multipliers` from its first row, over the fitted variances.
    """
    all_means = likelihood.compute_expected(multipliers.astype(np.float32))
    return [
        ((means - means[0]) / term.compute_variance(fitted)).clip(-MAX_SLOPE, MAX_SLOPE)
        for term, means, fitted in zip(likelihood.terms, all_means, fitted_means, strict=True)
    ]


def _compute_dual_values(
    likelihood: Likelihood, fitted_means: TermValues, multipliers: Array
) -> tuple[Array, Array]:
    """Return the Legendre dual, whose minimum is the log density of `fitted_means`, and its gradient."""
    values, value_gradients = np.zeros(len(multipliers)), []
    all_slopes = _compute_slopes(likelihood, fitted_means, multipliers)
    for term, means, slopes in zip(likelihood.terms, fitted_means, all_slopes, strict=True):
        if isinstance(term, NormalTerm):
            mean_shifts, cumulants = slopes, slopes**2 / 2
        else:
            null_mean = term.compute_variance(means[:1])
            mean_shifts = null_mean * np.expm1(slopes)
            cumulants = mean_shifts - null_mean * slopes
        fitted_shifts = means - means[0]
        values += (cumulants - slopes * fitted_shifts).reshape(len(values), -1).sum(axis=1, dtype=float)
        value_gradients.append((mean_shifts - fitted_shifts) / term.compute_variance(means))
    return values, likelihood.apply_jacobian_transpose(value_gradients)
