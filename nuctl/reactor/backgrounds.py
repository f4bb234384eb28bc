"""The shapes and rates of the backgrounds, by detector and period."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.tables import Column, Quantity, Table, TableSource, read_table
from nuctl.reactor.experiment import Background, Experiment
from nuctl.reactor.time_axis import END_COLUMN, TIME_COLUMNS, TIME_TOLERANCE_DAYS, TimeAxis, read_name_indices
from nuctl.spectra import dayabay
from nuctl.spectra.columns import EDGES, read_distinct_bins

SHAPE_COLUMN = Column("counts", Quantity(within=(0, np.inf)), ("n",))  # per bin, with any normalization
RATE_COLUMN = Column("events_per_day", Quantity("1/day", within=(0, 1e12)))
MAX_BACKGROUND_PERIODS = 32  # each period is a channel of the forward model


class BackgroundComponent(NamedTuple):
    """One period of a background."""

    shape: Array  # [detector, bin]: the fraction of the events in each bin
    rate: Array  # [sample, detector]: events per live day, which are 0 outside the period
    period: str  # empty if the shape is constant in time


@dataclass(frozen=True, eq=False)
class BackgroundReader:
    """Evaluates the backgrounds of `experiment` in the samples `days`."""

    experiment: Experiment
    days: Array  # [sample, 2]
    livetime_s: Array  # [sample, detector]
    time_axis: TimeAxis
    tables: Mapping[Path, TableSource]  # in-memory tables that replace the files of these paths

    def iter_components(self, background: Background) -> Iterator[BackgroundComponent]:
        """Yield one component for each period of `background.table`, or one if it has no time column."""
        edges_mev, table = self.experiment.binning.edges, None
        if background.table:
            table = read_table(
                self.tables.get(background.table, background.table),
                [*EDGES, SHAPE_COLUMN],
                ["detector", *TIME_COLUMNS, END_COLUMN],
            )
        has_periods = table is not None and any(column.name in table for column in TIME_COLUMNS)
        if not (has_periods or background.correlated_in_time):
            raise InputError(
                f"background {background.name}: correlated_in_time is false, which requires a table of "
                "shapes with a column start or sample"
            )
        rate = self._compute_rate(background)
        if table is not None:
            yield from self._iter_table_components(table, rate, has_periods=has_periods)
            return
        if background.shape == "flat":
            shape = _rebin_shape(edges_mev, np.diff(edges_mev), edges_mev)
        else:
            shape = _rebin_shape(*dayabay.read_background_shape(background.shape), edges_mev)
        yield BackgroundComponent(np.tile(shape, (rate.shape[1], 1)), rate, "")

    def _iter_table_components(
        self, table: Table, rate: Array, *, has_periods: bool
    ) -> Iterator[BackgroundComponent]:
        """Yield the periods of `table`. A detector needs exactly one shape wherever it records `rate`."""
        intervals = self.time_axis.read_intervals(table) if has_periods else [[-np.inf, np.inf]] * len(table)
        periods, period_indices = np.unique(intervals, axis=0, return_inverse=True)
        if len(periods) > MAX_BACKGROUND_PERIODS:
            raise InputError(
                f"{table.path}: has {len(periods):,} periods, over the limit of {MAX_BACKGROUND_PERIODS}"
            )
        covered_days, duration_days = np.zeros(rate.shape), np.diff(self.days)
        for period, shapes in zip(periods, self._read_shapes(table, period_indices), strict=True):
            overlap_days = np.diff(self.days.clip(*period)) * shapes.any(axis=1)
            covered_days += overlap_days
            label = f"from {self.time_axis.format_time(period[0])}" if has_periods else ""
            yield BackgroundComponent(shapes, rate * (overlap_days / duration_days), label)
        is_invalid = (abs(covered_days - duration_days) > TIME_TOLERANCE_DAYS) & (rate * self.livetime_s > 0)
        if is_invalid.any():
            sample, detector = np.argwhere(is_invalid)[0]
            problem = (
                "no shape" if covered_days[sample, detector] < duration_days[sample, 0] else "two shapes"
            )
            raise InputError(
                f"{table.path}: has {problem} for detector {self.experiment.detectors[detector].name} in the "
                f"period from {self.time_axis.format_time(self.days[sample, 0])}, in which it is live"
            )

    def _read_shapes(self, table: Table, period_indices: Array) -> Array:
        """Return the shapes [period, detector, bin]. They are 0 where `table` has no rows."""
        detectors, edges_mev = self.experiment.distinct_detectors, self.experiment.binning.edges
        shape_edges_mev, bin_indices = read_distinct_bins(table)
        counts, is_shared = table.numbers("counts"), "detector" not in table
        detector_indices = 0 if is_shared else read_name_indices(table, "detector", detectors)
        shape_indices = period_indices * len(detectors) + detector_indices
        table.validate_unique(shape_indices * len(shape_edges_mev) + bin_indices, "bin")
        table.validate_rows(
            np.bincount(shape_indices)[shape_indices] == len(shape_edges_mev) - 1,
            lambda _: f"this shape needs a row for each of the table's {len(shape_edges_mev) - 1} bins",
        )
        is_in_range = (shape_edges_mev[1:] > edges_mev[0]) & (shape_edges_mev[:-1] < edges_mev[-1])
        table.validate_rows(
            np.bincount(shape_indices, counts * is_in_range[bin_indices])[shape_indices] > 0,
            lambda _: (
                f"this shape has no counts between {edges_mev[0]:g} and {edges_mev[-1]:g} MeV, the range of "
                "[binning]"
            ),
        )
        shapes = np.zeros((period_indices.max() + 1, len(detectors), len(edges_mev) - 1))
        order = np.lexsort((bin_indices, shape_indices))
        for rows in order.reshape(-1, len(shape_edges_mev) - 1):
            period, detector = divmod(shape_indices[rows[0]], len(detectors))
            shapes[period, detector] = _rebin_shape(shape_edges_mev, counts[rows], edges_mev)
        return shapes[:, self.experiment.distinct_detector_indices * (not is_shared)]

    def _compute_rate(self, background: Background) -> Array:
        """Return the events per live day [sample, detector], averaged over each sample."""
        detectors, distinct_indices = (
            self.experiment.distinct_detectors,
            self.experiment.distinct_detector_indices,
        )
        if not (path := background.rate_table):
            return np.tile(np.array(background.events_per_day, float)[distinct_indices], (len(self.days), 1))
        table = read_table(self.tables.get(path, path), [TIME_COLUMNS, RATE_COLUMN], [END_COLUMN, "detector"])
        rates, row_detectors = (
            table.numbers("events_per_day"),
            read_name_indices(table, "detector", detectors),
        )
        rates_by_detector = [
            self.time_axis.average_over_samples(
                table, np.flatnonzero(row_detectors == index), rates, self.days, f"detector {detector.name}"
            )
            for index, detector in enumerate(detectors)
        ]
        return np.column_stack(rates_by_detector).clip(min=0)[:, distinct_indices]


def _rebin_shape(shape_edges_mev: Array, counts: Array, edges_mev: Array) -> Array:
    """Return the fraction of `counts` in each bin of `edges_mev`, splitting their bins uniformly."""
    return np.diff(np.interp(edges_mev, shape_edges_mev, np.append(0, counts.cumsum() / counts.sum())))
