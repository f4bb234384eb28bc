"""Reading and validation of dataset files."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.files import get_file_identity
from nuctl.formats.hdf5 import FileReader
from nuctl.reactor.data.dataset import TRUTH_LAYOUT, CountData, Dataset, compute_max_livetime_s
from nuctl.reactor.data.dataset_format import DATASET, HISTORY_LAYOUT, get_counts_key
from nuctl.reactor.data.samples import iter_sample_slices
from nuctl.reactor.data.segmented import SegmentedSpectra
from nuctl.reactor.data.yield_table import YieldTable, get_yields_key
from nuctl.reactor.experiment import MAX_CELLS, MAX_HISTORY_SIZE
from nuctl.reactor.history import SECONDS_PER_DAY, ZERO_COUNTS_RULE, History
from nuctl.reactor.transfer import Transfer
from nuctl.spectra.binned_model import BinnedFluxModel
from nuctl.spectra.columns import validate_positive_definite
from nuctl.spectra.isotopes import FRACTION_SUM_TOLERANCE, read_isotopes
from nuctl.spectra.priors import SpectrumPriors

MAX_CELLS_IN_MEMORY = 4_000_000


@dataclass(frozen=True, eq=False)
class _StoredCounts:
    """Counts that each pass reads from their file, which must still be the file that was loaded."""

    absolute_path: Path
    file_identity: tuple[int, ...]
    transfer: Transfer
    history: History
    count_days: Array | None

    def iter_slices(self) -> Iterator[Array]:
        """Reopen the file, and yield its counts. Raise InputError if it has changed."""
        self._verify_identity()
        with DATASET.open(self.absolute_path) as file:
            for counts in _iter_count_slices(file, self.transfer, self.history, self.count_days):
                self._verify_identity()
                yield counts

    def _verify_identity(self) -> None:
        if not self.absolute_path.exists() or get_file_identity(self.absolute_path) != self.file_identity:
            raise InputError(
                f"{self.absolute_path}: was modified or removed after it was loaded, and its counts were too "
                "large to keep in memory; load the dataset again"
            )


def read_dataset(path: Path) -> Dataset:
    """Read and validate a dataset. Counts of over MAX_CELLS_IN_MEMORY cells are read lazily, in slices."""
    with DATASET.open(path) as file:
        data = SegmentedSpectra.read(file) if "segments/counts" in file else _read_table_or_counts(file)
        reference = BinnedFluxModel.read(file)
        priors, truth = SpectrumPriors.read(file, reference.edges_mev), TRUTH_LAYOUT.read(file)
        return Dataset(data, reference, priors, file.settings, truth, file.seed, path, path.resolve())


def _read_table_or_counts(file: FileReader) -> YieldTable | CountData:
    """Check the size limits, and read the yield table or the counts."""
    is_table = "yield_covariance" in file or "yields" in file
    values_key = get_yields_key("has_prior" in file) if is_table else get_counts_key(file.get("count_days"))
    file.require_arrays("fission_fractions", values_key)
    sample_count, bin_count, reactor_count = (
        file.axis_lengths[axis] for axis in ("sample", "bin", "reactor")
    )
    detector_count = file.axis_lengths.get("detector", 1)
    row_count = sample_count * detector_count
    if not 0 < row_count * bin_count <= MAX_CELLS or row_count * reactor_count > MAX_HISTORY_SIZE:
        raise InputError(
            f"{file.path}: {sample_count:,} samples of {detector_count} detectors are outside the limits of "
            f"{MAX_CELLS:,} samples × detectors × bins and {MAX_HISTORY_SIZE:,} samples × detectors × "
            "reactors"
        )
    return _read_yield_table(file) if is_table else _read_count_data(file)


def _read_yield_table(file: FileReader) -> YieldTable:
    """Read the yield table, and validate its fractions, bin indices and covariance."""
    table = YieldTable.read(file)
    fractions = table.fission_fractions
    file.validate_values("fission_fractions", fractions, fractions >= 0, "0 or more")
    is_bin_index = np.isin(table.bins, np.arange(file.axis_lengths["bin"])) & (table.bins.dtype.kind in "iu")
    file.validate_values("bins", table.bins, is_bin_index, "the index of a bin")
    validate_positive_definite(table.compute_covariance(table.yields), file.path)
    return table


def _read_count_data(file: FileReader) -> CountData:
    """Read the history and the transfer, and the counts unless they must be streamed."""
    path, isotopes = file.path, read_isotopes(file)
    history = HISTORY_LAYOUT.read(file, isotopes=isotopes)
    transfer = Transfer.read(file)
    reactor_count = file.axis_lengths["reactor"]
    expected_channel_count = len(isotopes) * reactor_count + file.axis_lengths["steady"]
    if (transfer.reactor_count, file.axis_lengths["channel"]) != (reactor_count, expected_channel_count):
        raise InputError(f"{path}: 'transfer/nominal' does not have a channel for each source of counts")
    _validate_history(file, history)
    count_days = _read_count_days(file, history)
    stored_counts = _StoredCounts(path.resolve(), file.identity, transfer, history, count_days)
    data = CountData(transfer, history, stored_counts.iter_slices, count_days)
    if math.prod(data.shape) > MAX_CELLS_IN_MEMORY:
        return data
    count_slices = tuple(_iter_count_slices(file, transfer, history, count_days))
    return replace(data, iter_slices=partial(iter, count_slices))


def _iter_count_slices(
    file: FileReader, transfer: Transfer, history: History, count_days: Array | None
) -> Iterator[Array]:
    """Read and validate the counts, and yield consecutive slices [sample, detector, bin]."""
    key, sample_count = get_counts_key(count_days), len(history.days if count_days is None else count_days)
    period_mask = None if count_days is None else history.compute_nonzero_mask(transfer.nominal, count_days)
    for rows in iter_sample_slices(range(sample_count), transfer.nominal[..., 0].size):
        counts = file.read(key, rows).astype(float, copy=False)
        file.validate_values(key, counts, counts >= 0, "0 or more: counts cannot be negative", rows)
        nonzero_mask = (
            history[rows].compute_nonzero_mask(transfer.nominal) if period_mask is None else period_mask[rows]
        )
        file.validate_values(key, counts, nonzero_mask | (counts == 0), ZERO_COUNTS_RULE, rows)
        yield counts


def _read_count_days(file: FileReader, history: History) -> Array | None:
    """Return the periods of the counts, if they are stored. They must cover all live time of `history`."""
    if (count_days := file.get("count_days")) is None:
        return None
    if not count_days.size or (np.diff(count_days[:, 0]) <= 0).any():
        raise InputError(f"{file.path}: 'count_days' must hold periods in increasing order")
    period_indices, is_counted = history.find_count_periods(count_days)
    if history.livetime_s[~is_counted].any() or len(np.unique(period_indices[is_counted])) < len(count_days):
        raise InputError(f"{file.path}: the periods of 'count_days' do not match the live time of 'days'")
    return count_days


def _validate_history(file: FileReader, history: History) -> None:
    """Raise InputError if a fraction, live time, power or efficiency is out of range."""
    fractions, sums = history.fission_fractions, history.fission_fractions.sum(axis=-1)
    file.validate_values("fission_fractions", fractions, fractions >= 0, "0 or more")
    is_normalized = (abs(sums - 1) <= FRACTION_SUM_TOLERANCE) | (history.power_gw <= 0)
    file.validate_values("fission_fractions", sums, is_normalized, "1: the fractions must sum to 1")
    duration_s = SECONDS_PER_DAY * (history.days[:, -1:] - history.days[:, :1])
    is_in_range = (history.livetime_s >= 0) & (history.livetime_s <= compute_max_livetime_s(duration_s))
    file.validate_values(
        "livetime_s", history.livetime_s, is_in_range, "from 0 to about the length of the sample"
    )
    file.validate_values("power_gw", history.power_gw, history.power_gw >= 0, "0 or more")
    file.validate_values(
        "efficiency", history.efficiency, abs(history.efficiency - 0.5) <= 0.5, "between 0 and 1"
    )
