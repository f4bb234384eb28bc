"""The exposure of each detector in each sample. Every array is additive when samples are merged."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.hdf5 import ArraySpec
from nuctl.formats.records import RecordLayout
from nuctl.reactor.history import SECONDS_PER_DAY, History, ReactorOperation
from nuctl.reactor.systematics.time_shapes import (
    TimeShape,
    iter_burnup_shapes,
    iter_drift_shapes,
    iter_fuel_shapes,
)
from nuctl.reactor.transfer import Transfer

MAX_SHAPED_ELEMENTS = 33_000_000  # time shapes × detectors × channels × samples

EXPOSURE_ENTRIES = {
    "samples/columns": ArraySpec(
        "detector channel sample", "1e24 fissions, or events", "Exposure during the live time"
    ),
    "samples/live_days": ArraySpec("detector sample", "days", "Live time"),
    "samples/live_moment": ArraySpec("detector sample", "days²", "Live time times its mean date"),
    "samples/shaped": ArraySpec(
        "shape detector shaped_channel sample", "as the columns", "Exposure times each time shape"
    ),
    "samples/families": ArraySpec("shape", "text", "Family of each time shape"),
    "samples/labels": ArraySpec("shape", "text", "Suffix of each time shape in pull names"),
}


@dataclass(frozen=True, eq=False)
class Exposure:
    """The exposure of a set of samples, with and without the time shapes of the systematics."""

    columns: Array  # [detector, channel, sample]
    live_days: Array  # [detector, sample]
    live_moment: Array  # `live_days` times the date, from which a merged sample gets its mean date
    shaped: Array  # [shape, detector, channel, sample]: the leading channels times each time shape
    families: Array  # [shape]
    labels: Array  # [shape]

    @classmethod
    def from_time_shapes(
        cls,
        columns: Array,
        live_days: Array,
        mean_day: Array,
        shapes: Sequence[TimeShape],
        shaped_channel_count: int = 0,
    ) -> Exposure:
        """Build an exposure by multiplying the first `shaped_channel_count` channels by each of `shapes`."""
        shaped = _allocate_shaped(len(shapes), columns[:, :shaped_channel_count].shape)
        for shaped_columns, (_, _, factor) in zip(shaped, shapes, strict=True):
            channel_count = factor.shape[-2] if factor.shape[-2] > 1 else shaped_channel_count
            shaped_columns[:, :channel_count] = columns[:, :channel_count] * factor
        families, labels = np.array([(shape.family, shape.label) for shape in shapes], str).reshape(-1, 2).T
        return cls(columns, live_days, live_days * mean_day, shaped, families, labels)

    @property
    def sample_count(self) -> int:
        return self.live_days.shape[1]

    def get_fissions(self, transfer: Transfer) -> Array:
        """Return the fission channels as [detector, reactor, isotope, sample]."""
        return self.columns[:, : transfer.fission_channel_count].reshape(
            len(self.columns), -1, len(transfer.isotopes), self.sample_count
        )

    def merge_samples(self, group_indices: Array, group_count: int) -> Exposure:
        """Sum the samples into `group_count` groups, as assigned by `group_indices` [detector, sample]."""
        columns, live_days, live_moment = (
            sum_groups(array, group_indices, group_count)
            for array in (self.columns, self.live_days, self.live_moment)
        )
        shaped = sum_groups(self.shaped.swapaxes(0, 1), group_indices, group_count).swapaxes(0, 1)
        return Exposure(columns, live_days, live_moment, shaped, self.families, self.labels)

    def add_at_offset(self, other: Exposure, start: int) -> Exposure:
        """Add `other` to the samples from index `start` on, extending the sample axis if necessary.

        Time shapes are matched by family and label. `self.shaped` is modified in place if its size suffices.
        """
        keys, other_keys = (
            list(zip(exposure.families, exposure.labels, strict=True)) for exposure in (self, other)
        )
        index_by_key = {key: index for index, key in enumerate(dict.fromkeys(keys + other_keys))}
        stop = start + other.sample_count
        sample_count = max(self.sample_count, stop)
        shaped = self.shaped
        if (len(shaped), shaped.shape[-1]) != (len(index_by_key), sample_count):
            shaped = _allocate_shaped(len(index_by_key), (*shaped.shape[1:3], sample_count))
            shaped[: len(keys), ..., : self.sample_count] = self.shaped
        shaped[[index_by_key[key] for key in other_keys], ..., start:stop] += other.shaped

        def add_arrays(array: Array, other_array: Array) -> Array:
            total = np.zeros((*array.shape[:-1], sample_count))
            total[..., : self.sample_count] = array
            total[..., start:stop] += other_array
            return total

        families, labels = np.array(list(index_by_key), str).reshape(-1, 2).T
        return Exposure(
            add_arrays(self.columns, other.columns),
            add_arrays(self.live_days, other.live_days),
            add_arrays(self.live_moment, other.live_moment),
            shaped,
            families,
            labels,
        )


EXPOSURE_LAYOUT = RecordLayout(Exposure, EXPOSURE_ENTRIES)


class ExposureBuilder:
    """Builds the `Exposure` of any slice of `history`: `builder[start:stop]`.

    `earlier` is the preceding operation, if known, from which the cycle indices and the burn-up continue.
    """

    def __init__(self, history: History, transfer: Transfer, earlier: ReactorOperation | None = None) -> None:
        self.history, self.transfer = history, transfer
        operation = earlier.concatenate(history) if earlier else history
        self.cycle, self.burnup_days = (array[-len(history.days) :].T for array in operation.find_cycles())

    def __getitem__(self, rows: slice) -> Exposure:
        shapes = [shape for shape in self._iter_time_shapes(rows) if shape.family in self.transfer.families]
        return self._build_exposure(rows, shapes)

    def build_nominal_exposure(self) -> Exposure:
        """Build the exposure of all samples, without time shapes."""
        return self._build_exposure(slice(None), [])

    def _build_exposure(self, rows: slice, shapes: Sequence[TimeShape]) -> Exposure:
        history = self.history[rows]
        return Exposure.from_time_shapes(
            history.compute_channel_exposure(),
            history.livetime_s.T / SECONDS_PER_DAY,
            history.days.mean(axis=1),
            shapes,
            self.transfer.shaped_channel_count,
        )

    def _iter_time_shapes(self, rows: slice) -> Iterator[TimeShape]:
        """Yield the built-in and the custom time shapes for the samples `rows`."""
        history, transfer = self.history[rows], self.transfer
        fission_rates = np.moveaxis(history.compute_fission_rates(), 0, -1)
        cycle, burnup_days = self.cycle[:, rows], self.burnup_days[:, rows]
        yield from iter_fuel_shapes(fission_rates, history.isotopes)
        yield from iter_burnup_shapes(
            fission_rates, history.isotopes, cycle, burnup_days, float(transfer.burnup_days)
        )
        yield from iter_drift_shapes(history.days.mean(axis=1), float(transfer.drift_days))
        for shape_index, factor in enumerate(history.time_shapes.T):
            yield TimeShape(f"table {shape_index}", "", factor[None])


def sum_groups(values: Array, group_indices: Array, group_count: int) -> Array:
    """Sum `values` [detector, ..., sample] by `group_indices` [detector, sample] along the last axis."""
    sums = np.zeros((*values.shape[:-1], group_count), values.dtype)
    for detector, detector_groups in enumerate(group_indices):
        order = np.argsort(detector_groups, kind="stable")
        nonempty_groups, starts = np.unique(detector_groups[order], return_index=True)
        sums[detector][..., nonempty_groups] = np.add.reduceat(values[detector][..., order], starts, axis=-1)
    return sums


def _allocate_shaped(shape_count: int, columns_shape: tuple[int, ...]) -> Array:
    """Return a zeroed `Exposure.shaped`. Raise InputError above `MAX_SHAPED_ELEMENTS`."""
    if shape_count * np.prod(columns_shape) > MAX_SHAPED_ELEMENTS:
        max_sample_count = MAX_SHAPED_ELEMENTS // shape_count // np.prod(columns_shape[:-1])
        raise InputError(
            f"{columns_shape[-1]:,} samples of this experiment are too many to fit with its {shape_count} "
            f'time shapes; merge them with `group_by="fuel"` and `groups={max_sample_count}` or fewer'
        )
    return np.zeros((shape_count, *columns_shape), np.float32)
