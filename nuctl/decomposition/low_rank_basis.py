"""A low-rank basis for the effects of hundreds of time-dependent pulls on one detector."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nuctl.arrays import Array
from nuctl.memoization import memoize

TINY = 1e-30  # keeps divisors and logarithms finite in single precision
# A basis vector is dropped if a unit pull has a smaller component along it, in standard deviations.
ENERGY_BASIS_THRESHOLD = 3e-3
TIME_BASIS_THRESHOLD = 1e-3


class TimeDependentEffect(NamedTuple):
    """Pulls that share one energy shape for each channel."""

    columns: list[int]  # their indices in the parameter vector
    slope: Array  # [bin, channel]
    exposure: Array  # [pull, channel, sample]


class LowRankBasis(NamedTuple):
    """A pattern is an energy basis vector times a time basis vector; a pull is a combination of patterns."""

    columns: list[int]  # the pulls' indices in the parameter vector
    mixing: Array  # [pull, pattern]
    energy_basis: Array  # [bin, energy shape]
    time_basis: Array  # [pattern, sample]
    pattern_slices: list[slice]  # the patterns of each energy shape


@memoize(max_entries=16)
def build_low_rank_basis(effects: Sequence[TimeDependentEffect], nominal_counts: Array) -> LowRankBasis:
    """Compress `effects`. The Poisson noise of `nominal_counts` [bin, sample] sets the truncation."""
    if not effects:
        return LowRankBasis([], np.zeros((0, 0)), nominal_counts[:, :0], nominal_counts[:0], [])
    # The noise of a cell is approximated by the product of a bin factor and a sample factor.
    bin_noise = np.sqrt(nominal_counts.sum(axis=1)).clip(min=TINY)[:, None]
    sample_noise = np.sqrt((nominal_counts.sum(axis=0) / nominal_counts.sum()).clip(min=TINY))
    whitened_effects = [
        TimeDependentEffect(columns, slope / bin_noise, exposure / sample_noise)
        for columns, slope, exposure in effects
    ]
    weighted_slopes = [
        slope * np.sqrt(np.vecdot(exposure, exposure).sum(axis=0)) for _, slope, exposure in whitened_effects
    ]
    energy_basis, singular_values, _ = np.linalg.svd(np.hstack(weighted_slopes), full_matrices=False)
    energy_basis = energy_basis[:, singular_values > ENERGY_BASIS_THRESHOLD]

    pull_columns = list(dict.fromkeys(column for effect in effects for column in effect.columns))
    row_by_column = {column: row for row, column in enumerate(pull_columns)}
    time_profiles = np.zeros((len(pull_columns), energy_basis.shape[1], len(sample_noise)))
    for columns, slope, exposure in whitened_effects:
        rows = [row_by_column[column] for column in columns]
        time_profiles[rows] += energy_basis.T @ slope @ exposure
    time_profiles = time_profiles.swapaxes(0, 1)
    time_bases = [_find_row_basis(profiles) for profiles in time_profiles]
    mixing = [profiles @ basis.T for profiles, basis in zip(time_profiles, time_bases, strict=True)]
    boundaries = np.cumsum([0, *map(len, time_bases)]).tolist()
    return LowRankBasis(
        pull_columns,
        np.hstack([np.zeros((len(pull_columns), 0)), *mixing]),
        energy_basis * bin_noise,
        np.vstack([nominal_counts[:0], *time_bases]) * sample_noise,
        [slice(start, stop) for start, stop in pairwise(boundaries)],
    )


def _find_row_basis(rows: Array) -> Array:
    """Return orthonormal rows that span `rows` within TIME_BASIS_THRESHOLD, by pivoted Gram-Schmidt.

    It terminates at that accuracy, which makes it several times faster than a full factorization.
    """
    basis, rank = np.empty((min(rows.shape), rows.shape[1])), 0
    squared_residuals = np.vecdot(rows, rows)
    while rank < len(basis):
        pivot = squared_residuals.argmax()
        if not squared_residuals[pivot] > TIME_BASIS_THRESHOLD**2:
            break
        vector, squared_residuals[pivot] = rows[pivot], 0
        for _ in range(2):  # the second pass removes the rounding error of the first
            vector = vector - basis[:rank] @ vector @ basis[:rank]
        if (norm := np.sqrt(vector @ vector)) > TIME_BASIS_THRESHOLD / 2:
            basis[rank] = vector / norm
            squared_residuals -= (rows @ basis[rank]) ** 2
            rank += 1
    return basis[:rank]
