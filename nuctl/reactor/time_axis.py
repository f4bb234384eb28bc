"""The time columns of an experiment's tables, which hold sample numbers or dates."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.dates import format_date, read_dates
from nuctl.formats.tables import Column, Table
from nuctl.reactor.experiment import Detector, Experiment, Reactor
from nuctl.reactor.history import SECONDS_PER_DAY

TIME_COLUMNS = (
    Column("sample", aliases=("sample_number", "week")),
    Column("start", aliases=("date", "start_date", "start_time", "begin", "from")),
)
END_COLUMN = Column("end", aliases=("end_date", "end_time", "stop", "until", "to"))
TIME_TOLERANCE_DAYS = 1 / SECONDS_PER_DAY


@dataclass(frozen=True)
class TimeAxis:
    """The time convention that all tables of one experiment share."""

    is_dated: bool  # dates instead of sample numbers
    sample_days: float
    source: object  # the origin of the convention, for error messages
    # Parsing dates is slow. The keys are `id(table)`, which is unique because the values keep the tables.
    _interval_cache: dict[int, tuple[Table, Array]] = field(default_factory=dict, compare=False, repr=False)

    def read_intervals(self, table: Table) -> Array:
        """Return each row's start and end in days, as [row, 2]. A row without an end lasts `sample_days`."""
        if id(table) not in self._interval_cache:
            self._interval_cache[id(table)] = table, self._parse_intervals(table)
        return self._interval_cache[id(table)][1]

    def _parse_intervals(self, table: Table) -> Array:
        if (column := "start" if self.is_dated else "sample") not in table:
            raise InputError(f"{table.path}: needs the column {column}, to match {self.source}")
        if not self.is_dated:
            sample_numbers = table.numbers("sample")
            is_valid = (sample_numbers >= 0) & (sample_numbers < 1e9) & (sample_numbers % 1 == 0)
            table.validate_rows(is_valid, lambda _: "sample must be a non-negative integer")
            return self.sample_days * (sample_numbers[:, None] + np.array([0, 1]))
        start, *end = read_dates(table, [name for name in ("start", "end") if name in table])
        intervals = np.column_stack([start, *(end or [start + self.sample_days])])
        table.validate_rows(
            intervals[:, 1] > start, lambda _: "end must be after start, because end is exclusive"
        )
        return intervals

    def format_time(self, day: float) -> str:
        """Return `day` as a date or as "sample N", for messages."""
        return format_date(day) if self.is_dated else f"sample {round(day / self.sample_days)}"

    def format_cells(self, interval: Array) -> list[object]:
        """Return the table cells that `read_intervals` parses as `interval`."""
        if self.is_dated:
            return list(map(format_date, interval))
        return [round(interval[0] / self.sample_days)]

    def read_sample_intervals(self, table: Table, *, allow_gaps: bool = False) -> Array:
        """Return the distinct intervals of `table` as [sample, 2]. They must not overlap."""
        intervals = self.read_intervals(table)
        distinct_rows = np.unique(intervals[:, 0] + 1j * intervals[:, 1], return_index=True)[1]
        self._validate_contiguous(table, distinct_rows, intervals, "the samples", allow_gaps=allow_gaps)
        return intervals[distinct_rows]

    def compute_section_mask(self, experiment: Experiment, intervals: Array) -> Array:
        """Return which sections of `experiment.detectors` apply in `intervals`, as [interval, section].

        Raise InputError if a section starts inside an interval, or if its start is of the other time type.
        """
        mask = np.ones((len(intervals), len(experiment.detectors)), bool)
        distinct_indices = experiment.distinct_detector_indices
        for index, detector in enumerate(experiment.detectors):
            if detector.start is None:
                continue
            if isinstance(detector.start, datetime) != self.is_dated:
                raise InputError(
                    f"detector {detector.name}: start is {detector.start}, but must be a "
                    f"{'date' if self.is_dated else 'number of days'}, to match {self.source}"
                )
            has_started = intervals[:, 0] > detector.start_day - TIME_TOLERANCE_DAYS
            if (
                is_split := ~has_started & (intervals[:, 1] > detector.start_day + TIME_TOLERANCE_DAYS)
            ).any():
                raise InputError(
                    f"detector {detector.name}: start is {detector.start}, which is inside the period from "
                    f"{self.format_time(intervals[is_split.argmax(), 0])}; it must be at a boundary of the "
                    "samples"
                )
            mask[np.ix_(has_started, distinct_indices == distinct_indices[index])] = False
            mask[:, index] = has_started
        return mask

    def find_sample_indices(self, table: Table, sample_intervals: Array) -> Array:
        """Return the index in `sample_intervals` of each row. Raise InputError if a row matches none."""
        intervals = self.read_intervals(table)
        indices = np.searchsorted(sample_intervals[:, 0], intervals[:, 0] - TIME_TOLERANCE_DAYS)
        indices = indices.clip(max=len(sample_intervals) - 1)
        is_match = abs(sample_intervals[indices] - intervals) <= TIME_TOLERANCE_DAYS
        table.validate_rows(
            is_match.all(axis=1) if "end" in table else is_match[:, 0],
            lambda row: (
                f"the period from {self.format_time(intervals[row, 0])} is not one of the samples of the "
                "live time"
            ),
        )
        return indices

    def average_over_samples(
        self, table: Table, rows: Array, values: Array, sample_intervals: Array, label: str
    ) -> Array:
        """Average the piecewise constant `values` [row, ...] over each of `sample_intervals`.

        Only `rows` are used, and they must cover all samples. `label` names them in error messages.
        """
        intervals = self.read_intervals(table)
        if not rows.size:
            raise InputError(f"{table.path}: has no row for {label}")
        rows = rows[np.argsort(intervals[rows, 0], kind="stable")]
        self._validate_contiguous(table, rows, intervals, label)
        knots = np.append(intervals[rows[0], 0], intervals[rows, 1])
        first_day, last_day = sample_intervals[0, 0], sample_intervals[-1, 1]
        if knots[0] > first_day + TIME_TOLERANCE_DAYS:
            table.reject_row(
                rows[0], f"{label} starts here, but the counts start at {self.format_time(first_day)}"
            )
        if knots[-1] < last_day - TIME_TOLERANCE_DAYS:
            table.reject_row(
                rows[-1], f"{label} ends here, but the counts end at {self.format_time(last_day)}"
            )
        cumulative = (values[rows].reshape(len(rows), -1) * np.diff(intervals[rows])).cumsum(axis=0)
        integrals = [
            np.diff(np.interp(sample_intervals, knots, np.append(0, column))) for column in cumulative.T
        ]
        means = np.hstack(integrals) / np.diff(sample_intervals)
        return means.reshape(len(sample_intervals), *values.shape[1:])

    def _validate_contiguous(
        self, table: Table, rows: Array, intervals: Array, label: str, *, allow_gaps: bool = False
    ) -> None:
        """Raise InputError at the first gap or overlap between `rows`, which are sorted by start."""
        gap_days = intervals[rows[1:], 0] - intervals[rows[:-1], 1]
        gap_days = gap_days.clip(max=0) if allow_gaps else gap_days
        if not (is_discontinuous := abs(gap_days) > TIME_TOLERANCE_DAYS).any():
            return
        previous_row, row = rows[np.argmax(is_discontinuous) :][:2]
        start, previous_end = intervals[row, 0], intervals[previous_row, 1]
        problem = (
            f"{self.format_time(start)} overlaps line {table.line_numbers[previous_row]} for {label}"
            if start < previous_end
            else f"there is a gap for {label} from {self.format_time(previous_end)} up to "
            f"{self.format_time(start)}"
        )
        if self.is_dated and "end" not in table:
            problem += f"; with no end column a row lasts sample_days, {self.sample_days:g}"
        table.reject_row(row, problem)


def read_name_indices(table: Table, column: str, components: Sequence[Reactor | Detector]) -> Array:
    """Return the index in `components` that each row names in `column`, which is optional for only one."""
    if column not in table:
        if len(components) > 1:
            raise InputError(
                f"{table.path}: needs the column {column}, as the experiment has {len(components)} {column}s"
            )
        return np.zeros(len(table), dtype=int)
    names = [component.name for component in components]
    # `write_table` escapes a name that looks like a spreadsheet formula with a leading apostrophe.
    index_by_name = {
        spelling.casefold(): index for index, name in enumerate(names) for spelling in (name, f"'{name}")
    }

    def get_index(name: str) -> int:
        if name.casefold() not in index_by_name:
            raise ValueError(f"unknown {column}; the experiment has {', '.join(names)}")
        return index_by_name[name.casefold()]

    return table.parse_column(column, get_index)
