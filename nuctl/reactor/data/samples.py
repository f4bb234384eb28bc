"""The samples that are fitted: observed counts and their exposure, optionally merged into groups."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.hdf5 import ArraySpec, FileReader
from nuctl.formats.records import RecordLayout
from nuctl.reactor.data.grouping import GroupBy, assign_groups, compute_effective_fractions
from nuctl.reactor.exposure import EXPOSURE_LAYOUT, MAX_SHAPED_ELEMENTS, Exposure, ExposureBuilder, sum_groups
from nuctl.reactor.forward import ForwardModel
from nuctl.reactor.history import History, ReactorOperation
from nuctl.reactor.systematics.time_shapes import MAX_SHAPE_PERIODS
from nuctl.reactor.transfer import Transfer
from nuctl.spectra.isotopes import MAIN_ISOTOPES, Isotopes, read_isotopes

# A long history is merged by fuel into this many samples per detector.
POOLED_SAMPLE_COUNT = 256
MAX_UNPOOLED_CELLS = 1_000_000
MAX_FITTED_CELLS = 20_000_000
CELLS_PER_SLICE = 1_000_000
PERIOD_TOLERANCE_DAYS = 1e-6

OPERATION_LAYOUT = RecordLayout(
    ReactorOperation,
    {
        "operation/days": ArraySpec("step end", "days", "Start and end of each recorded sample"),
        "operation/power_gw": ArraySpec("step reactor", "GW", "Thermal power in each recorded sample"),
        "operation/fission_fractions": ArraySpec(
            "step reactor isotope", "1", "Fission fractions in each recorded sample"
        ),
    },
)


@dataclass(frozen=True, eq=False)
class Samples:
    """Counts in memory, with everything that the forward model needs to predict them."""

    transfer: Transfer
    exposure: Exposure
    values: Array  # [detector, bin, sample]
    periods: Array  # [period, 2]: the disjoint intervals of days that the samples cover
    operation: ReactorOperation | None  # not merged, so that an update can continue the cycle indices

    ENTRIES: ClassVar = {
        "samples/values": ArraySpec("detector bin sample", "counts", "Observed counts"),
        "samples/periods": ArraySpec("period end", "days", "Time intervals that the samples cover"),
        **EXPOSURE_LAYOUT.entries,
        **OPERATION_LAYOUT.optional_entries,
        **Transfer.ENTRIES,
    }

    @classmethod
    def from_counts(
        cls,
        transfer: Transfer,
        history: History,
        count_slices: Iterable[Array],
        group_by: GroupBy | None = None,
        group_count: int = POOLED_SAMPLE_COUNT,
        earlier: ReactorOperation | None = None,
        count_days: Array | None = None,
    ) -> Samples:
        """Build samples from consecutive `count_slices` [sample, detector, bin].

        With `group_by`, they are merged into at most `group_count` groups, with one slice in memory at a
        time. Without it, they are merged by fuel only if they exceed the size limits. `earlier` is the
        preceding operation of the reactors, if known. `count_days` [sample, 2] are the periods of the
        counts, if `history` is finer; the exposure of its rows is then summed over each period.
        """
        exposure_builder, row_count = ExposureBuilder(history, transfer, earlier), len(history.days)
        sample_count = row_count if count_days is None else len(count_days)
        detector_count, bin_count, channel_count = transfer.nominal.shape
        if group_by is None and _needs_pooling(transfer, history, sample_count):
            group_by, group_count = "fuel", POOLED_SAMPLE_COUNT
        group_count = min(group_count, sample_count) if group_by else sample_count
        if (cell_count := group_count * detector_count * bin_count) > MAX_FITTED_CELLS:
            raise InputError(
                f"groups × detectors × bins is {cell_count:,}, over the limit of {MAX_FITTED_CELLS:,}"
            )
        operation = ReactorOperation(
            history.days, history.power_gw, history.fission_fractions, isotopes=history.isotopes
        )
        periods = _merge_intervals(history.days)
        value_slices = (np.moveaxis(counts, 0, -1) for counts in count_slices)
        if group_by is None and count_days is None:
            exposure = exposure_builder[:]
            values = np.ascontiguousarray(np.concatenate(list(value_slices), axis=-1))
            return cls(transfer, exposure, values, periods, operation)

        row_samples = (
            np.arange(row_count) if count_days is None else history.find_count_periods(count_days)[0]
        )
        group_indices = np.tile(np.arange(sample_count), (detector_count, 1))
        if group_by:
            nominal_exposure = exposure_builder.build_nominal_exposure()
            if count_days is not None:
                nominal_exposure = nominal_exposure.merge_samples(group_indices[:, row_samples], sample_count)
            group_indices = assign_groups(transfer, nominal_exposure, group_by, group_count)
        group_count = int(group_indices.max()) + 1
        values, start = np.zeros((detector_count, bin_count, group_count)), 0
        for value_slice in value_slices:
            stop = start + value_slice.shape[-1]
            values += sum_groups(value_slice, group_indices[:, start:stop], group_count)
            start = stop
        row_groups = group_indices[:, row_samples]
        exposure = exposure_builder[:1].merge_samples(row_groups[:, :1], group_count)
        for rows in iter_sample_slices(range(1, row_count), 10 * detector_count * channel_count):
            rows = slice(max(rows.start, 1), rows.stop)
            slice_exposure = exposure_builder[rows].merge_samples(row_groups[:, rows], group_count)
            exposure = exposure.add_at_offset(slice_exposure, 0)
        return cls(transfer, exposure, values, periods, operation)

    @classmethod
    def read(cls, file: FileReader, prefix: str = "") -> Samples:
        """Read the samples whose keys start with `prefix`, on the isotope axis of `file`."""
        isotopes = read_isotopes(file)
        has_operation = any(prefix + key in file for key in OPERATION_LAYOUT.entries)
        return cls(
            Transfer.read(file, prefix),
            EXPOSURE_LAYOUT.read(file, prefix),
            file[f"{prefix}samples/values"],
            file[f"{prefix}samples/periods"],
            OPERATION_LAYOUT.read(file, prefix, isotopes=isotopes) if has_operation else None,
        )

    def rescale_load(self, spectra: Array) -> Samples:
        """Scale the fissions so that `spectra` [isotope, bin] give the stated unoscillated rate, if any.

        The pull of the load, which acts to first order, then stays small for any normalization of the flux.
        """
        if (weights := self.transfer.rate_weights) is None:
            return self
        load = 1 / np.vdot(weights, spectra)
        is_fission = np.arange(self.exposure.columns.shape[1]) < self.transfer.fission_channel_count
        factors, shaped = np.where(is_fission, load, 1)[:, None], self.exposure.shaped
        exposure = replace(
            self.exposure,
            columns=self.exposure.columns * factors,
            shaped=shaped * factors[: shaped.shape[2]].astype(shaped.dtype),
        )
        return replace(self, transfer=replace(self.transfer, rate_weights=load * weights), exposure=exposure)

    def serialize(self) -> dict[str, Any]:
        """Return the arrays by the keys of `ENTRIES`."""
        return {
            "samples/values": self.values,
            "samples/periods": self.periods,
            **EXPOSURE_LAYOUT.serialize(self.exposure),
            **self.transfer.serialize(),
            **OPERATION_LAYOUT.serialize(self.operation),
        }

    @property
    def isotopes(self) -> Isotopes:
        return self.transfer.isotopes

    @cached_property
    def model(self) -> ForwardModel:
        return ForwardModel(self.transfer, self.exposure)

    def compute_fuel_fractions(self) -> tuple[Array, Array]:
        """Return the effective fission fractions [isotope, detector × sample] and their weights."""
        fractions, weights = compute_effective_fractions(self.transfer, self.exposure)
        return fractions.swapaxes(0, 1).reshape(len(self.isotopes), -1), weights.ravel()

    def merge_samples(self, group_by: GroupBy, group_count: int) -> Samples:
        """Return these samples merged into at most `group_count` groups per detector."""
        group_count = min(group_count, self.exposure.sample_count)
        group_indices = assign_groups(self.transfer, self.exposure, group_by, group_count)
        group_count = group_indices.max() + 1
        exposure = self.exposure.merge_samples(group_indices, group_count)
        values = sum_groups(self.values, group_indices, group_count)
        return Samples(self.transfer, exposure, values, self.periods, self.operation)

    def append_samples(self, new: Samples) -> Samples:
        """Return these samples, pooled by fuel to bound their number, followed by `new`."""
        pooled = self.merge_samples("fuel", POOLED_SAMPLE_COUNT)
        assert self.operation and new.operation
        return Samples(
            self.transfer,
            pooled.exposure.add_at_offset(new.exposure, pooled.exposure.sample_count),
            np.concatenate([pooled.values, new.values], axis=-1),
            _merge_intervals(np.vstack([self.periods, new.periods])),
            self.operation.concatenate(new.operation),
        )

    def find_overlap(self, other: Samples) -> tuple[float, float] | None:
        """Return the first interval of days that `other` also covers, or None."""
        for start, end in self.periods:
            starts, ends = other.periods[:, 0].clip(min=start), other.periods[:, 1].clip(max=end)
            if (is_overlap := ends - starts > PERIOD_TOLERANCE_DAYS).any():
                return starts[is_overlap][0], ends[is_overlap][0]
        return None


def iter_sample_slices(samples: range, cells_per_sample: int) -> Iterator[slice]:
    """Yield slices of bounded size that cover `samples`. Their boundaries do not depend on `samples`."""
    step = min(max(CELLS_PER_SLICE // cells_per_sample, 1), 1024)
    starts = range(samples.start // step * step, samples.stop, step) if samples else ()
    return (slice(start, start + step) for start in starts)


def _needs_pooling(transfer: Transfer, history: History, sample_count: int) -> bool:
    """Return whether the unmerged counts or their shaped exposure would exceed the size limits."""
    detector_count, bin_count, _ = transfer.nominal.shape
    # An upper estimate for the main isotopes: 50 shapes for the fuel and the burn-up, and four per cycle.
    shape_count: float = 50 + 4 * min(np.ptp(history.days) / 300, MAX_SHAPE_PERIODS)
    shape_count *= (len(transfer.isotopes) - 1) / (len(MAIN_ISOTOPES) - 1)  # the number of fuel modes
    return sample_count > POOLED_SAMPLE_COUNT and (
        sample_count * detector_count * bin_count > MAX_UNPOOLED_CELLS
        or sample_count * detector_count * transfer.shaped_channel_count * shape_count > MAX_SHAPED_ELEMENTS
    )


def _merge_intervals(intervals: Array) -> Array:
    """Sort `intervals` [interval, 2] and merge the adjacent ones."""
    intervals = intervals[np.argsort(intervals[:, 0])]
    is_gap = intervals[1:, 0] - intervals[:-1, 1] > PERIOD_TOLERANCE_DAYS
    return np.column_stack([intervals[np.append(True, is_gap), 0], intervals[np.append(is_gap, True), 1]])
