"""Hamiltonian Monte Carlo with a metric that is estimated from pilot runs.

The metric is the geometric mean of the draws' covariance and the inverse covariance of their gradients, which
minimizes the Fisher divergence from a standard normal (as in the sampler nutpie). In a direction that is
already standard normal, the sampling errors of the two cancel, so fewer draws than dimensions suffice.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nuctl.arrays import Array
from nuctl.statistics.hmc import LogDensity, MarkovChains, sample_chains

COVARIANCE_RIDGE = 0.5  # added to both covariances, so that an unexplored direction keeps its unit width


class AffineMetric(NamedTuple):
    """The map `centre + coordinates @ root` to positions. `root` is symmetric."""

    centre: Array
    root: Array

    def sample_chains(
        self, log_density: LogDensity, start: Array, rng: np.random.Generator, **options: Any
    ) -> MarkovChains:
        """Run `hmc.sample_chains` in the coordinates. `start` and the returned draws are positions."""

        def compute_log_density(coordinates: Array) -> tuple[Array, Array]:
            value, gradient = log_density(self.centre + coordinates @ self.root)
            return value, gradient @ self.root

        start_coordinates = np.linalg.solve(self.root, (start - self.centre).T).T
        chains = sample_chains(compute_log_density, start_coordinates, rng, **options)
        return chains._replace(positions=self.centre + chains.positions @ self.root)


def estimate_metric(positions: Array, gradients: Array) -> AffineMetric:
    """Estimate the metric from draws and the gradients of the log density at them, both [draw, dimension]."""
    ridge = COVARIANCE_RIDGE * np.eye(positions.shape[1])
    covariance, precision = np.cov(positions.T) + ridge, np.cov(gradients.T) + ridge
    root, inverse_root = _compute_power(precision, 0.5), _compute_power(precision, -0.5)
    geometric_mean = inverse_root @ _compute_power(root @ covariance @ root, 0.5) @ inverse_root
    return AffineMetric(positions.mean(axis=0), _compute_power(geometric_mean, 0.5).astype(positions.dtype))


def sample_adapted_chains(
    log_density: LogDensity,
    start: Array,
    rng: np.random.Generator,
    *,
    pilot_draw_counts: Sequence[int],
    warmup_count: int,
    draw_count: int,
    **options: Any,
) -> MarkovChains:
    """Run `hmc.sample_chains` after one pilot run for each of `pilot_draw_counts`.

    Each run continues the chains, with the metric of all earlier pilot draws. Those are then discarded.
    """
    sample: Callable[..., MarkovChains] = sample_chains
    positions, gradients, gradient_count = list[Array](), list[Array](), 0
    for count in pilot_draw_counts:
        pilot = sample(log_density, start, rng, warmup_count=warmup_count // 2, draw_count=count, **options)
        positions += (draws := list(pilot.positions.swapaxes(0, 1)))
        gradients += [log_density(draw)[1] for draw in draws]
        sample = estimate_metric(np.vstack(positions), np.vstack(gradients)).sample_chains
        start, gradient_count = draws[-1], gradient_count + pilot.gradient_count + count
    chains = sample(log_density, start, rng, warmup_count=warmup_count, draw_count=draw_count, **options)
    return chains._replace(gradient_count=gradient_count + chains.gradient_count)


def _compute_power(matrix: Array, exponent: float) -> Array:
    """Raise the symmetric, positive definite `matrix` to `exponent`."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return eigenvectors * eigenvalues**exponent @ eigenvectors.T
