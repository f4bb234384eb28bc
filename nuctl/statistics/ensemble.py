"""Moments and quantiles of a stream of toys, in memory that is independent of the toy count."""

from collections.abc import Iterable
from statistics import NormalDist

import numpy as np

from nuctl.arrays import Array

# The bounds of the central 68.27% and 95% intervals.
PROBABILITIES = np.array([NormalDist().cdf(-1), NormalDist().cdf(1), 0.025, 0.975])
NORMAL_QUANTILES = np.array([NormalDist().inv_cdf(probability) for probability in PROBABILITIES])
# Quantiles are interpolated in a histogram. By Chebyshev's inequality they lie inside its range.
RANGE_SIGMAS = 8
HISTOGRAM_BINS = 4096


def compute_moments(chunks: Iterable[Array]) -> tuple[int, Array, Array]:
    """Return the count, mean and covariance of two or more toys, from `chunks` [toy, quantity].

    The sums are not centred, so the values must have a mean near 0 to avoid cancellation.
    """
    count, sums, product_sums = 0, np.zeros(()), np.zeros(())
    for chunk in chunks:
        count += len(chunk)
        sums = sums + chunk.sum(axis=0)
        product_sums = product_sums + chunk.T @ chunk
    return count, sums / count, (product_sums - np.outer(sums, sums) / count) / (count - 1)


def compute_quantiles(chunks: Iterable[Array], mean: Array, sigma: Array) -> Array:
    """Return the quantiles at PROBABILITIES, as [probability, quantity], of `chunks` [toy, quantity].

    `mean` and `sigma` [quantity] set the range of each histogram.
    """
    bin_width = 2 * RANGE_SIGMAS * sigma.clip(min=1e-300) / HISTOGRAM_BINS
    lower_edge = mean - bin_width * HISTOGRAM_BINS / 2
    histograms = np.zeros(len(mean) * HISTOGRAM_BINS, np.int32)
    offsets = HISTOGRAM_BINS * np.arange(len(mean))
    for chunk in chunks:
        bin_indices = ((chunk - lower_edge) / bin_width).clip(0, HISTOGRAM_BINS - 1).astype(int)
        np.add.at(histograms, (bin_indices + offsets).ravel(), np.int32(1))
    positions = np.array([_interpolate_quantiles(row) for row in histograms.reshape(len(mean), -1)])
    return lower_edge + bin_width * positions.T


def shrink_covariance(covariance: Array, target: Array, sample_count: float) -> Array:
    """Shrink a sample `covariance` towards `target` by the fraction of their difference that is noise.

    See Ledoit and Wolf, J. Multivar. Anal. 88, 365. Without shrinkage, the smallest eigenvalues of a sample
    covariance are far too small.
    """
    whitening, size = np.linalg.inv(np.linalg.cholesky(target)), len(target)
    squared_distance = np.square(whitening @ covariance @ whitening.T - np.eye(size)).sum()
    shrinkage = min(size * (size + 1) / sample_count / squared_distance, 1)
    return covariance + shrinkage * (target - covariance)


def _interpolate_quantiles(histogram: Array) -> Array:
    """Return the quantiles of `histogram` at PROBABILITIES, in units of bins.

    The k-th of n toys has the plotting position k / (n + 1), which gives a band its nominal coverage.
    """
    filled_bins = np.flatnonzero(histogram)
    last_ranks = histogram[filled_bins].cumsum()
    # The toys of a bin are assumed to be evenly spaced within it.
    ranks = np.column_stack([last_ranks - histogram[filled_bins] + 1, last_ranks])
    positions = filled_bins[:, None] + 0.5 + np.outer(0.5 - 0.5 / histogram[filled_bins], [-1, 1])
    return np.interp(PROBABILITIES * (histogram.sum() + 1), ranks.ravel(), positions.ravel())
