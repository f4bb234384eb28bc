"""Feldman-Cousins regions: each point of a grid is tested against toys that are drawn from its own fit.

The statistic is χ² at the point minus its minimum over the grid and the null hypothesis. The work is divided
into rounds of independent items: one item per grid point, followed by those of the null hypothesis.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from nuctl.arrays import Array
from nuctl.inference.expansion import FittedPoints
from nuctl.inference.regions import MIN_P_VALUE, Region
from nuctl.inference.surface import ProfileSurface, build_surface
from nuctl.inference.terms import ValueSampler
from nuctl.statistics.tilting import NormalTilts, PoissonTilts, TiltedMixture, estimate_tails
from nuctl.statistics.toy_rng import CounterBasedRng

TOYS_PER_ITEM = 500
# A grid point's item ends at one of these toy counts if the point is clearly inside the region.
STAGE_BOUNDS = (0, 24, 72, 168, 332, TOYS_PER_ITEM)
MAX_EARLY_STOP_PROBABILITY = 2e-3  # per stage, for a point on the boundary
NULL_ITEM_COUNT = 4
NULL_TOYS_PER_ITEM = 2500
NULL_BATCH_SIZE = 128
# The union bound counts at least this many points, as a safety factor for its normal approximation.
MIN_BOUND_POINT_COUNT = 1000
TILT_SPACING = 0.5  # in standard deviations
# Relative to the most probable tilt, to first order. With few counts, first order underestimates it greatly.
MIN_TILT_PROBABILITY = 1e-12
UNIFORM_TILT_FRACTION = 0.1  # of the tilted toys, spread evenly over the tilts
MIN_PLAIN_FRACTION = 0.02
TILT_RESCALING_COUNT = 2


class ToyRecords(NamedTuple):
    """The results of toys, with one entry per toy in each array."""

    item: Array
    delta_chi2: Array
    log_weight: Array

    @classmethod
    def concatenate(cls, records: Iterable[ToyRecords]) -> ToyRecords:
        return cls._make(map(np.concatenate, zip(*records, strict=True)))

    def select_toys(self, selection: Array) -> ToyRecords:
        return ToyRecords._make(field[selection] for field in self)


def count_round_items(grid_size: int, *, has_null: bool) -> int:
    """Return the number of items in one round."""
    return grid_size + NULL_ITEM_COUNT * has_null


@dataclass(frozen=True, eq=False)
class Campaign:
    """All that is needed to compute any item. The points are those of the grid, and then the null.

    Attributes:
        surface: The profile χ² of a toy at the points.
        delta_chi2: The statistic of the measured data at each point.
        tested_points: The indices of the points that get toys. A bound excludes the others.
        means: The mean of the toys, [tested point, value].
        poisson_count: The number of leading values that are Poisson counts.
        grid_size: The number of points without the null.
        confidence_level: The level whose boundary gets the most toys.
        seed: The seed of the toys.
    """

    surface: ProfileSurface
    delta_chi2: Array
    tested_points: Array
    means: Array
    poisson_count: int
    grid_size: int
    confidence_level: float
    seed: int

    @property
    def round_size(self) -> int:
        return count_round_items(self.grid_size, has_null=self._has_null)

    def compute_items(self, items: range) -> ToyRecords:
        """Return the toys of `items`. Those of an item depend only on its index and on the seed."""
        results = [self._compute_item(item) for item in items]
        item_indices = np.repeat(items, list(map(len, results)))
        return ToyRecords(item_indices, *np.concatenate(results, dtype=np.float32).T)

    def generate_toys(self, point_index: int, toy_indices: range) -> Array:
        """Return the values [toy, value] of unweighted toys at one of `tested_points`."""
        return self._draw_values(self._build_sampler(point_index), toy_indices)

    def build_region(self, toys: ToyRecords) -> Region:
        """Return the region that `toys` give. They must contain complete rounds."""
        point_indices = (toys.item % self.round_size).clip(max=self.grid_size)
        order = np.argsort(point_indices, kind="stable")
        toy_counts = np.bincount(point_indices, minlength=len(self.delta_chi2))
        results = np.split(np.column_stack(toys[1:])[order], toy_counts.cumsum()[:-1])
        p_values = _compute_p_value_bound(self.delta_chi2, self.grid_size)
        p_errors, critical_values = np.full((2, len(p_values)), np.nan)
        for index in self.tested_points:
            tail = estimate_tails([results[index][:, None]], self._get_threshold(index).reshape(1, 1))
            p_values[index] = tail.p_values.item()
            p_errors[index] = tail.errors.item() if tail.exceedance_counts.item() else p_values[index]
            # With these plotting positions, the quantile agrees with the p-value (k + 1)/(n + 1).
            critical_values[index] = np.quantile(
                results[index][:, 0], self.confidence_level, method="weibull"
            )
        p_values = p_values.clip(min=MIN_P_VALUE)
        grid = slice(self.grid_size)
        # Where there is no toy, the critical value only positions the boundary between two grid points.
        typical_value = np.nanmedian(np.append(critical_values[grid], special.chdtri(1, self._alpha)))
        margin = np.nan_to_num(critical_values, nan=typical_value) ** 0.5 - self.delta_chi2**0.5
        margin = np.where(p_values > self._alpha, margin.clip(min=1e-9), margin.clip(max=0))
        arrays: list[Any] = [
            array[grid] for array in (p_values, margin, p_errors, toy_counts, critical_values)
        ]
        null_results = [array[-1].item() for array in (p_values, p_errors, toy_counts)] * self._has_null
        return Region("feldman-cousins", self.confidence_level, *arrays, *null_results)

    @property
    def _has_null(self) -> bool:
        return len(self.delta_chi2) > self.grid_size

    @property
    def _alpha(self) -> float:
        return 1 - self.confidence_level

    @cached_property
    def _means_by_point(self) -> dict[int, Array]:
        return dict(zip(self.tested_points.tolist(), self.means, strict=True))

    def _get_threshold(self, point_index: int) -> Array:
        return self.delta_chi2[point_index].astype(np.float32)

    def _compute_item(self, item: int) -> Array:
        """Return the statistic and the log weight of the toys of `item`, as [toy, 2]."""
        if (point_index := item % self.round_size) >= self.grid_size:
            return self._null_mixture.compute_block(
                lambda values: self.surface.compute_delta_chi2(np.hstack(values), self.grid_size),
                range(item * NULL_TOYS_PER_ITEM, (item + 1) * NULL_TOYS_PER_ITEM),
                NULL_BATCH_SIZE,
            )
        if point_index not in self._means_by_point:
            return np.zeros((0, 2))
        # All points share their random numbers, so that noise cannot break a contour into islands.
        sampler, first_toy = self._build_sampler(point_index), item // self.round_size * TOYS_PER_ITEM
        statistics = np.zeros(0, np.float32)
        for start, stop in pairwise(STAGE_BOUNDS):
            values = self._draw_values(sampler, range(first_toy + start, first_toy + stop))
            statistics = np.append(statistics, self.surface.compute_delta_chi2(values, point_index))
            exceedance_count = np.count_nonzero(statistics >= self._get_threshold(point_index))
            if special.bdtrc(exceedance_count - 1, stop, self._alpha) < MAX_EARLY_STOP_PROBABILITY:
                break
        return np.column_stack([statistics, np.zeros_like(statistics)])

    def _build_sampler(self, point_index: int) -> list[ValueSampler]:
        return [
            tilts.build_sampler(0) for tilts in self._build_tilts(self._means_by_point[point_index][None])
        ]

    def _draw_values(self, samplers: list[ValueSampler], toy_indices: range) -> Array:
        rng = CounterBasedRng(self.seed, toy_indices)
        return np.hstack([sampler(rng) for sampler in samplers])

    def _build_tilts(self, means: Array) -> list[PoissonTilts | NormalTilts]:
        """Return the distributions of the counts and of the normal values, for `means` [component, value]."""
        counts, normals = np.split(means, [self.poisson_count], axis=1)
        return [kind(part) for kind, part in ((PoissonTilts, counts), (NormalTilts, normals)) if part.size]

    @cached_property
    def _null_mixture(self) -> TiltedMixture:
        """The null's distribution, mixed with one for each way in which a toy can reach the data's Δχ²."""
        mean, count = self.means[-1], self.poisson_count
        sigma = np.concatenate([np.sqrt(mean[:count]), np.ones_like(mean[count:])])
        null_column = self.surface.get_column(self.grid_size)
        chi2, gradients = self.surface.compute_chi2(mean[None])[0], self.surface.compute_gradients(mean)
        shifts, plain_fraction = _select_tilts(
            (gradients[null_column] - gradients) * sigma,
            self.delta_chi2[-1] - (chi2[null_column] - chi2),
        )

        def apply_shifts(shifts: Array) -> Array:
            means = mean + shifts * sigma
            means[:, :count] = mean[:count] * np.exp(shifts[:, :count] / sigma[:count])
            return means

        # The shifts are of first order. Δχ² is nearly quadratic in them, so rescale them to the data's.
        for _ in range(TILT_RESCALING_COUNT):
            statistics = self.surface.compute_delta_chi2(apply_shifts(shifts), self.grid_size)
            shifts *= np.sqrt(self.delta_chi2[-1] / statistics.clip(min=1)).clip(0.5, 2)[:, None]
        tilts = self._build_tilts(apply_shifts(np.vstack([np.zeros_like(mean), shifts])))
        probabilities = np.full(len(shifts) + 1, plain_fraction)
        if len(shifts):
            divergences = np.sum([tilt.offsets[1:] for tilt in tilts], axis=0)
            shares = (1 - UNIFORM_TILT_FRACTION) * special.softmax(-divergences)
            probabilities[1:] = (1 - plain_fraction) * (shares + UNIFORM_TILT_FRACTION / len(shifts))
        return TiltedMixture(tilts, probabilities, self.seed)


def build_campaign(
    points: FittedPoints, confidence_level: float, seed: int, interpolated_names: Collection[str] = ()
) -> Campaign:
    """Return the campaign of toys that tests `points`. See `build_surface` for `interpolated_names`."""
    grid_size, poisson_count = len(points.grid), points.best_point.poisson_count
    is_tested = _compute_p_value_bound(points.delta_chi2, grid_size) > (1 - confidence_level) / 2
    is_tested[grid_size:] = True
    surface, means = build_surface(points, tested_points := np.flatnonzero(is_tested), interpolated_names)
    delta_chi2 = points.delta_chi2 - surface.find_minima(points.delta_chi2[None, surface.candidates])
    return Campaign(
        surface, delta_chi2, tested_points, means, poisson_count, grid_size, confidence_level, seed
    )


def _compute_p_value_bound(delta_chi2: Array, grid_size: int) -> Array:
    """Return the union bound: each other point beats the truth by Δχ² with a probability below Φ(-√Δχ²)."""
    return max(grid_size, MIN_BOUND_POINT_COUNT) * special.ndtr(-np.sqrt(delta_chi2))


def _select_tilts(gradients: Array, increases: Array) -> tuple[Array, float]:
    """Return shifts [tilt, value] of standard normals z that cover `gradients` @ z ≥ `increases` for any row.

    The second result is the fraction of the toys to draw with no shift.
    """
    norms = np.linalg.norm(gradients, axis=1).clip(min=1e-6)
    distances = (increases / norms).clip(min=0).astype(float)
    log_tails = special.log_ndtr(-distances)
    rows = np.argsort(distances, kind="stable")
    rows = rows[log_tails[rows] > log_tails.max() + np.log(MIN_TILT_PROBABILITY)]
    # The nearest point of each half-space. Those close to a more probable one need no tilt of their own.
    shifts, selected = gradients * (distances / norms)[:, None].astype(np.float32), []
    while rows.size:
        selected.append(rows[0])
        rows = rows[np.linalg.norm(shifts[rows] - shifts[rows[0]], axis=1) > TILT_SPACING]
    # This sum is a few times the p-value. If it is large, unweighted toys are the most precise.
    if (plain_fraction := max(2 * np.exp(log_tails[selected]).sum(), MIN_PLAIN_FRACTION)) >= 1:
        return shifts[:0], 1.0
    return shifts[selected], plain_fraction
