"""Rank-normalised split R-hat and effective sample size, following Vehtari et al. (2021).

The formulas are vectorized, because thousands of quantities are diagnosed at once.
"""

from typing import NamedTuple

import numpy as np
from scipy import fft
from scipy.special import ndtri

from nuctl.arrays import Array

MAX_R_HAT = 1.05
MAX_DIVERGENT_FRACTION = 0.01
MAX_VALUES_PER_CHUNK = 2_000_000  # bounds the memory


class Convergence(NamedTuple):
    """The maximum R-hat and minimum effective sample size over all quantities.

    Both are NaN for chains that are constant or contain NaN.
    """

    r_hat: float
    effective_samples: float

    def describe_failures(self, *, min_effective_samples: float = 0, divergent_fraction: float = 0) -> str:
        """Return a description of the convergence criteria that fail, or "" if all pass."""
        checks = {
            f"R-hat is {self.r_hat:.3f} (limit {MAX_R_HAT})": self.r_hat < MAX_R_HAT,
            f"the effective sample size is {self.effective_samples:.0f} (needed {min_effective_samples:g})": (
                self.effective_samples > min_effective_samples
            ),
            f"{divergent_fraction:.1%} of the trajectories diverged": (
                divergent_fraction <= MAX_DIVERGENT_FRACTION
            ),
        }
        return " and ".join(message for message, has_passed in checks.items() if not has_passed)


def compute_convergence(values: Array) -> Convergence:
    """Return the worst diagnostics over the quantities of `values` [chain, draw, quantity]."""
    r_hat, effective_samples = compute_diagnostics(values)
    return Convergence(float(r_hat.max()), float(effective_samples.min()))


@np.errstate(all="ignore")
def compute_diagnostics(values: Array) -> tuple[Array, Array]:
    """Return R-hat and the bulk effective sample size per quantity of `values` [chain, draw, quantity]."""
    half_length, chunk_results = values.shape[1] // 2, []
    chunk_size = max(1, MAX_VALUES_PER_CHUNK // values[..., 0].size)
    for start in range(0, values.shape[2], chunk_size):
        chunk = values[..., start : start + chunk_size].transpose(2, 0, 1)
        first_half, second_half = chunk[..., :half_length], chunk[..., chunk.shape[2] - half_length :]
        split_chains = np.concatenate([first_half, second_half], axis=1)
        bulk_scores = _normalize_ranks(split_chains)
        tail_scores = _normalize_ranks(
            abs(split_chains - np.median(split_chains, axis=(1, 2), keepdims=True))
        )
        r_hat = np.maximum(_compute_r_hat(bulk_scores), _compute_r_hat(tail_scores))
        diagnostics = np.array([r_hat, _compute_effective_samples(bulk_scores)])
        chunk_results.append(np.where(np.isfinite(split_chains).all(axis=(1, 2)), diagnostics, np.nan))
    r_hat, effective_samples = np.concatenate(chunk_results, axis=1)
    return r_hat, effective_samples


def _normalize_ranks(values: Array) -> Array:
    """Replace each of `values` [quantity, chain, draw] by the normal quantile of its rank in its quantity.

    Ties, which rejected proposals produce, get their average rank.
    """
    flattened = values.reshape(len(values), -1)
    count, order = flattened.shape[1], flattened.argsort(axis=1)
    is_increase = np.diff(np.take_along_axis(flattened, order, axis=1), axis=1) > 0
    indices, padding = np.arange(count, dtype="i4"), ((0, 0), (1, 0))
    # For each sorted value, the number of strictly smaller and of strictly larger values.
    smaller_counts = np.maximum.accumulate(np.pad(is_increase, padding) * indices, axis=1)
    larger_counts = np.maximum.accumulate(np.pad(is_increase[:, ::-1], padding) * indices, axis=1)[:, ::-1]
    half_rank_quantiles = ndtri((np.arange(2 * count - 1) / 2 + 5 / 8) / (count + 1 / 4))
    scores = np.empty(flattened.shape)
    np.put_along_axis(scores, order, half_rank_quantiles[smaller_counts + count - 1 - larger_counts], axis=1)
    return scores.reshape(values.shape)


def _compute_variances(values: Array) -> tuple[Array, Array]:
    """Return the within-chain and the pooled variance of `values` [quantity, chain, draw]."""
    within_variance = values.var(axis=2, ddof=1).mean(axis=1)
    between_variance = values.mean(axis=2).var(axis=1, ddof=1)
    return within_variance, within_variance * (1 - 1 / values.shape[2]) + between_variance


def _compute_r_hat(values: Array) -> Array:
    within_variance, pooled_variance = _compute_variances(values)
    return np.sqrt(pooled_variance / within_variance)


def _compute_effective_samples(values: Array) -> Array:
    """Return the effective sample size of `values` [quantity, chain, draw], by Geyer's monotone sequence."""
    draw_count, total_count = values.shape[2], values[0].size
    within_variance, pooled_variance = _compute_variances(values)
    fft_length = fft.next_fast_len(2 * draw_count)
    spectrum = fft.rfft(values - values.mean(axis=2, keepdims=True), fft_length)
    mean_power = (spectrum.real**2 + spectrum.imag**2).mean(axis=1)
    autocovariance = fft.irfft(mean_power, fft_length)[:, :draw_count] / draw_count
    autocorrelation = 1 - (within_variance[:, None] - autocovariance) / pooled_variance[:, None]
    autocorrelation[:, 0] = 1
    pair_sums = autocorrelation[:, 0 : draw_count - 1 : 2] + autocorrelation[:, 1::2]
    autocorrelation_time = 2 * np.minimum.accumulate(pair_sums, axis=1).clip(0).sum(axis=1) - 1
    return total_count / np.maximum(autocorrelation_time, 1 / np.log10(total_count))
