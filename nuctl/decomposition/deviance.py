"""The Poisson deviance of counts [toy, bin, sample], with its gradient and its moments."""

from functools import cache
from typing import Any

import numpy as np

from nuctl.arrays import Array
from nuctl.decomposition.low_rank_basis import TINY


def compute_deviance(observed: Array, mean: Array) -> tuple[Array, Array]:
    """Return the deviance of each toy, and the gradient of half of it with respect to `mean`.

    The rounding error of the ratio cancels between the two sums, so single precision is sufficient.
    """
    ratio = observed / mean
    gradient = 1 - ratio
    ratio += TINY
    log_ratio = np.log(ratio, out=ratio)
    return 2 * (sum_products(observed, log_ratio) + sum_products(mean, gradient)), gradient


def compute_count_gradient(observed: Any, expected: Any, variance: Any, *, pearson: bool) -> Any:
    """Return the derivative of χ²/2 with respect to `expected`, for arrays or tensors."""
    gradient = expected - observed
    gradient /= variance
    return gradient * (1 - gradient / 2) if pearson else gradient


def compute_deviance_moments(means: Array) -> tuple[float, float]:
    """Return the mean and the variance of the total deviance of Poisson counts with `means`."""
    log_means, *moments = _tabulate_deviance_moments()
    mean, variance = (np.interp(np.log(means), log_means, moment).sum() for moment in moments)
    return mean, variance


def sum_products(first: Array, second: Array) -> Array:
    """Return the sum of `first` × `second` over the last two axes, without storing the products."""
    return np.vecdot(first.reshape(*first.shape[:-2], -1), second.reshape(*second.shape[:-2], -1))


@cache
def _tabulate_deviance_moments() -> tuple[Array, Array, Array]:
    """Return a grid of log(Poisson mean), and the mean and variance of the deviance on it."""
    means, counts = np.geomspace(1e-6, 500, 200)[:, None], np.arange(700)
    log_factorials = np.log(counts.clip(min=1)).cumsum()
    probabilities = np.exp(counts * np.log(means) - means - log_factorials)
    deviance, _ = compute_deviance(counts[:, None, None], means[..., None, None])
    deviance_mean = (probabilities * deviance).sum(axis=1)
    deviance_variance = (probabilities * deviance**2).sum(axis=1) - deviance_mean**2
    # The last point is the limit of large means: χ² with one degree of freedom.
    return np.log(np.append(means, 1e5)), np.append(deviance_mean, 1), np.append(deviance_variance, 2)
