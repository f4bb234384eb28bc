"""A scan for the time window in which constant departures from zero are most significant."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nuctl.analyses.poisson_scores import PoissonScores
from nuctl.arrays import Array
from nuctl.statistics.streams import StreamPurpose, create_rng

DRAWS_PER_BATCH = 100
WINDOWS_PER_CHUNK = 256  # so that the scores of a batch stay in cache
MAX_DEVIANCE_RATIO = 2  # of the Poisson deviance to Pearson's χ², reached at a count of 0


class WindowScanResult(NamedTuple):
    """The window of periods `start` to `stop - 1` that has the largest Δχ²."""

    start: int
    stop: int
    departure: Array  # [quantity]; NaN for a quantity that the window does not constrain
    departure_sigma: Array
    delta_chi2: float
    p_value: float  # of a larger Δχ² in any window, if all true departures are 0


def scan_windows(
    departures: Array, information: Array, poisson_scores: PoissonScores, draw_count: int, seed: int
) -> WindowScanResult:
    """Fit one constant per quantity in windows of all lengths, and test the largest Δχ² by Monte Carlo.

    Args:
        departures: Fitted values, [quantity, period].
        information: Their information matrix, [quantity × period, quantity × period].
        poisson_scores: The distribution of the scores, if all true departures are 0.
        draw_count: Number of draws for the p-value.
        seed: The seed of the draws.
    """
    quantity_count, period_count = departures.shape
    starts, stops = _list_windows(period_count)
    blocks = information.reshape(2 * departures.shape).transpose(1, 3, 0, 2)
    sums = np.pad(blocks.cumsum(axis=0).cumsum(axis=1), [(1, 0), (1, 0), (0, 0), (0, 0)])
    window_information = sums[stops, stops] - sums[starts, stops] - sums[stops, starts] + sums[starts, starts]
    window_covariance = np.linalg.pinv(window_information, rcond=1e-10, hermitian=True)

    def sum_windows(values: Array) -> Array:
        """Convert `values` from [period, ...] to sums [window, ...]."""
        cumulative_sums = _accumulate_periods(values)
        return cumulative_sums[stops] - cumulative_sums[starts]

    second_cumulants = sum_windows(poisson_scores.information)
    third_cumulants = sum_windows(poisson_scores.compute_third_cumulants())
    is_skewed = third_cumulants.any(axis=(1, 2, 3))[:, None]

    def iter_window_fits(scores: Array, min_delta_chi2: float) -> Iterator[tuple[Array, Array]]:
        """Yield the constants [window, quantity, draw] and Δχ² for `scores` [quantity × period, draw].

        The windows come in chunks. A Δχ² that cannot reach `min_delta_chi2` is not corrected for skewness.
        """
        cumulative_scores = _accumulate_periods(
            scores.reshape(quantity_count, period_count, -1).swapaxes(0, 1)
        )
        for first_window in range(0, len(starts), WINDOWS_PER_CHUNK):
            chunk = slice(first_window, first_window + WINDOWS_PER_CHUNK)
            window_scores = cumulative_scores[stops[chunk]] - cumulative_scores[starts[chunk]]
            constants = window_covariance[chunk] @ window_scores
            delta_chi2 = np.einsum("wqn,wqn->wn", constants, window_scores)
            windows, draws = np.nonzero(is_skewed[chunk] & (delta_chi2 > min_delta_chi2 / MAX_DEVIANCE_RATIO))
            if windows.size:
                delta_chi2[windows, draws] = _convert_to_deviance(
                    delta_chi2[windows, draws],
                    constants[windows, :, draws],
                    second_cumulants[chunk][windows],
                    third_cumulants[chunk][windows],
                )
            yield constants, delta_chi2

    observed_fits = zip(*iter_window_fits(information @ departures.ravel(), 0), strict=True)
    constants, delta_chi2 = (np.concatenate(chunks)[..., 0] for chunks in observed_fits)
    best_window, exceedance_count = delta_chi2.argmax(), 0
    for scores in _iter_null_scores(information, poisson_scores, draw_count, seed):
        maxima = [values.max(axis=0) for _, values in iter_window_fits(scores, delta_chi2[best_window])]
        exceedance_count += int((np.max(maxima, axis=0) >= delta_chi2[best_window]).sum())

    sigma = np.sqrt(np.diag(window_covariance[best_window]))
    return WindowScanResult(
        start=starts[best_window],
        stop=stops[best_window],
        departure=np.where(sigma > 0, constants[best_window], np.nan),
        departure_sigma=np.where(sigma > 0, sigma, np.nan),
        delta_chi2=float(delta_chi2[best_window]),
        p_value=(exceedance_count + 1) / (draw_count + 1),
    )


def _accumulate_periods(values: Array) -> Array:
    """Return the sums of `values` [period, ...] before each period boundary, starting with 0."""
    return np.cumulative_sum(values, axis=0, include_initial=True)


def _convert_to_deviance(
    delta_chi2: Array, constants: Array, second_cumulants: Array, third_cumulants: Array
) -> Array:
    """Return the deviance of a Poisson count with Pearson's χ² `delta_chi2` and the skewness of the score.

    Without this, windows with few counts would dominate the tail of the largest Δχ², and long windows would
    lose power. The first axis of each array is the fit, and the others are the quantity.
    """
    variance = np.einsum("nab,na,nb->n", second_cumulants, constants, constants)
    third_cumulant = np.einsum("nabc,na,nb,nc->n", third_cumulants, constants, constants, constants)
    # The marginalized parameters scale the counts' part of the score by `delta_chi2` / `variance`.
    relative_excess = (third_cumulant / variance * (delta_chi2 / variance) ** 2).clip(min=-1 + 1e-12)
    is_normal = abs(relative_excess) < 1e-6
    excess = np.where(is_normal, 1, relative_excess)
    return delta_chi2 * np.where(is_normal, 1, 2 * ((1 + excess) * np.log1p(excess) - excess) / excess**2)


def _iter_null_scores(
    information: Array, poisson_scores: PoissonScores, draw_count: int, seed: int
) -> Iterator[Array]:
    """Yield batches of marginalized scores [quantity × period, draw], whose covariance is `information`.

    Each is its linear regression on the Poisson scores, plus an independent normal remainder.
    """
    periods, size = poisson_scores.periods, len(information)
    period_count = len(poisson_scores.information)
    # [low-count period, quantity, quantity × period]
    cross_covariance = information.reshape(-1, period_count, size).swapaxes(0, 1)[periods]
    regression = (
        np.linalg.pinv(poisson_scores.information[periods], rcond=1e-10, hermitian=True) @ cross_covariance
    )
    weighted_regression = (poisson_scores.compute_covariance() @ regression).reshape(-1, size)
    regression = regression.reshape(-1, size).T

    scale = np.sqrt(np.diag(information))
    remainder = (information - regression @ weighted_regression) / np.outer(scale, scale).clip(min=1e-300)
    cholesky_factor = scale[:, None] * np.linalg.cholesky(remainder + 1e-7 * np.eye(size))
    rng = create_rng(seed, StreamPurpose.TOY)
    for first_draw in range(0, draw_count, DRAWS_PER_BATCH):
        batch_size = min(DRAWS_PER_BATCH, draw_count - first_draw)
        scores = cholesky_factor @ rng.standard_normal((size, batch_size))
        yield scores + regression @ poisson_scores.draw_scores(rng, batch_size).reshape(-1, batch_size)


def _list_windows(period_count: int) -> Array:
    """Return the start and stop indices of the windows, as [2, window].

    Lengths and positions advance by an eighth of the length, as nearly equal windows add no sensitivity.
    """
    windows: list[tuple[int, int]] = []
    length = 1
    while length <= period_count:
        stride = max(length // 8, 1)
        windows += [(stop - length, stop) for stop in {length, *range(period_count, length, -stride)}]
        length = min(length + stride, max(period_count, length + 1))
    return np.transpose(windows)
