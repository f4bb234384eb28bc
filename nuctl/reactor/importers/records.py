"""Import of an experiment's records: the reactor history, the live time and the counts."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.tables import Column, Quantity, Table, TableSource, read_table
from nuctl.reactor.data.dataset import CountData, Dataset, compute_max_livetime_s
from nuctl.reactor.experiment import Experiment, list_detector_labels
from nuctl.reactor.forward import compute_nominal_counts
from nuctl.reactor.history import (
    MAX_LIVE_FRACTION,
    SECONDS_PER_DAY,
    ZERO_COUNTS_RULE,
    History,
    ReactorOperation,
    compute_fission_rates,
    compute_power_and_fractions,
)
from nuctl.reactor.simulation import build_binned_model
from nuctl.reactor.time_axis import END_COLUMN, TIME_COLUMNS, TIME_TOLERANCE_DAYS, TimeAxis, read_name_indices
from nuctl.reactor.transfer import build_transfer_and_history
from nuctl.spectra.columns import (
    EDGES,
    FRACTIONS,
    OTHER_FRACTIONS,
    match_bins,
    read_fission_fractions,
)
from nuctl.spectra.priors import build_priors

MAX_IMPORTED_CELLS = 100_000_000
PREHISTORY_STEP_DAYS, MAX_PREHISTORY_STEPS = 3.5, 5000
# A longer sample is split into steps if the history is finer, because its mean hides the refuellings.
MAX_UNSPLIT_DAYS, SPLIT_STEP_DAYS = 32, 7
MAX_POWER_GW = 20  # above any reactor, and below a power in MW or in percent
REACTOR_COLUMN = Column("reactor", aliases=("core",))
COUNTS_COLUMN = Column("counts", Quantity(within=(0, np.inf)), ("count", "events"))
LIVETIME_COLUMN = Column(
    "livetime_s", Quantity("s", (0, np.inf), (0.02, 3), relative_to="the sample's length")
)
EFFICIENCY = Quantity(within=(0, 1), typical=(0.02, 1))
EFFICIENCY_COLUMNS = (
    Column(
        "efficiency",
        EFFICIENCY,
        ambiguous_headings={
            "eff": "may be the total detection efficiency, or one factor such as the veto's; name it "
            "efficiency to replace the settings' efficiency, or efficiency_factor to multiply it"
        },
    ),
    Column("efficiency_factor", EFFICIENCY),
)
# Ranges of a detector's observed over predicted signal. A ratio outside the first is an error, which
# catches every common unit error, and a ratio outside the second is a warning.
VALID_RATIO_RANGE, TYPICAL_RATIO_RANGE = (1 / 25, 5), (0.75, 1.25)


def read_records(
    experiment: Experiment,
    history: TableSource,
    counts: TableSource,
    livetime: TableSource | None,
    background_tables: Mapping[Path, TableSource] | None = None,
) -> Dataset:
    """Build a dataset from tables. `counts` may also be a ROOT file or an array [sample, detector, bin].

    The samples are the intervals of the first available table among `livetime`, `counts` and `history`,
    unless the rows of `counts` span several of them. `background_tables` replace the backgrounds' files.
    """
    is_root_file = isinstance(counts, str | os.PathLike) and Path(counts).suffix.lower() == ".root"
    history_table = _read_history_table(history, experiment)
    livetime_table = counts_table = None
    if livetime is not None:
        optional_columns: list[str | Column] = [END_COLUMN, "detector", *EFFICIENCY_COLUMNS]
        livetime_table = read_table(
            livetime, [TIME_COLUMNS, LIVETIME_COLUMN], optional_columns, name="the live time"
        )
    if not (is_root_file or isinstance(counts, np.ndarray)):
        counts_table = read_table(
            counts, [TIME_COLUMNS, *EDGES, COUNTS_COLUMN], [END_COLUMN, "detector"], name="the counts"
        )
    tables = [table for table in (livetime_table, counts_table, history_table) if table]
    is_dated = "sample" not in history_table or all("start" in table for table in tables)
    time_axis = TimeAxis(is_dated, experiment.sampling.sample_days, history_table.path)
    intervals = time_axis.read_sample_intervals(tables[0])
    _check_size(experiment, len(intervals), tables[0])
    livetime_s, efficiency = _read_livetime(livetime_table, experiment, time_axis, intervals)
    count_days = _read_count_periods(counts_table, time_axis, intervals) if counts_table else None
    sample_days = intervals if count_days is None else count_days
    steps, parent_indices = _split_long_intervals(intervals, time_axis.read_intervals(history_table)[:, 0])
    if len(steps) > len(intervals):
        _check_size(experiment, len(steps), history_table)
        livetime_s = livetime_s[parent_indices] * np.diff(steps) / np.diff(intervals)[parent_indices]
        efficiency, count_days = efficiency[parent_indices], sample_days
    section_mask = time_axis.compute_section_mask(experiment, sample_days)

    experiment = experiment.apply_correction_defaults(True)
    operation = _read_operation(history_table, experiment, time_axis, steps)
    reference = build_binned_model(experiment, operation.isotopes)
    records = (operation, livetime_s, efficiency)
    transfer, recorded_history = build_transfer_and_history(
        experiment, reference.folding, reference.curves, records, time_axis, background_tables
    )
    if counts_table and count_days is not None:
        _validate_livetime_is_counted(counts_table, experiment, time_axis, recorded_history, count_days)
    # The counts name each detector once, whereas the dataset has a row for each of its sections.
    section_nonzero_mask = recorded_history.compute_nonzero_mask(transfer.nominal, count_days)
    nonzero_mask = build_section_matrix(experiment) @ section_nonzero_mask
    if counts_table:
        values = _read_counts(counts_table, experiment, time_axis, sample_days, nonzero_mask)
        counts_name = str(counts_table.path)
    elif isinstance(counts, np.ndarray):
        values, counts_name = _validate_count_array(counts, nonzero_mask), "the counts"
    else:
        from nuctl.reactor.importers.root import read_root_counts  # uproot is slow to import

        counts_name = str(counts)
        values = read_root_counts(Path(counts_name), experiment, time_axis, sample_days, nonzero_mask)
    if len(experiment.detectors) > len(experiment.distinct_detectors):
        values = values[:, experiment.distinct_detector_indices] * section_mask[..., None]
    settings = {"experiment": experiment.model_dump(mode="json"), "dated": is_dated}
    priors = build_priors(experiment.priors, reference)
    data = CountData(transfer, recorded_history, partial(iter, [values]), count_days)
    remarks = [table.describe() for table in (history_table, livetime_table, counts_table) if table]
    has_set_efficiency = any("efficiency" in detector.model_fields_set for detector in experiment.detectors)
    if has_set_efficiency and livetime_table and "efficiency" in livetime_table:
        remarks.append(f"{livetime_table.path}: its column efficiency replaces detectors.efficiency")
    remarks += check_total_counts(data, reference.spectra, experiment, counts_name)
    return Dataset(data, reference, priors, settings, remarks=tuple(remarks))


def build_section_matrix(experiment: Experiment) -> Array:
    """Return the mask [distinct detector, section] that sums the sections of each detector."""
    return np.arange(len(experiment.distinct_detectors))[:, None] == experiment.distinct_detector_indices


def _check_size(experiment: Experiment, sample_count: int, table: Table) -> None:
    """Raise InputError, naming `table`, if `sample_count` samples exceed a size limit."""
    try:
        experiment.check_size(sample_count, max_cells=MAX_IMPORTED_CELLS)
    except ValueError as error:
        raise InputError(f"{table.path}: {error}") from error


def _read_count_periods(table: Table, time_axis: TimeAxis, intervals: Array) -> Array | None:
    """Return the periods [sample, 2] of the counts if one spans several `intervals`, and otherwise None."""
    row_days, boundaries = time_axis.read_intervals(table), np.append(intervals[:, 0], intervals[-1, 1])
    indices = np.searchsorted(boundaries, row_days - TIME_TOLERANCE_DAYS).clip(max=len(intervals))
    is_aligned = (abs(boundaries[indices] - row_days) <= TIME_TOLERANCE_DAYS).all(axis=1)
    if not (np.diff(indices) > 1).any():
        return None
    if "end" not in table:
        # The rows may only name the samples by their start, and then `sample_days` is not their length.
        periods = np.unique(indices, axis=0)
        if not is_aligned.all() or (periods[1:, 0] < periods[:-1, 1]).any():
            return None
    table.validate_rows(
        is_aligned,
        lambda row: (
            f"the period from {time_axis.format_time(row_days[row, 0])} up to "
            f"{time_axis.format_time(row_days[row, 1])} must start and end where rows of the live time do"
        ),
    )
    return time_axis.read_sample_intervals(table, allow_gaps=True)


def _split_long_intervals(intervals: Array, history_start_days: Array) -> tuple[Array, Array]:
    """Split the `intervals` over MAX_UNSPLIT_DAYS in which a row of the history starts.

    Return the steps [step, 2], and the index in `intervals` of each.
    """
    inner_days = intervals + np.array([1, -1]) * TIME_TOLERANCE_DAYS
    has_finer_history = np.diff(np.searchsorted(np.sort(history_start_days), inner_days))[:, 0] > 0
    duration_days = np.diff(intervals)[:, 0]
    is_split = has_finer_history & (duration_days > MAX_UNSPLIT_DAYS)
    step_counts = np.where(is_split, duration_days // SPLIT_STEP_DAYS, 1).astype(int)
    parent_indices = np.repeat(np.arange(len(intervals)), step_counts)
    step_numbers = np.arange(len(parent_indices)) - (step_counts.cumsum() - step_counts)[parent_indices]
    start_days = intervals[parent_indices, 0] + SPLIT_STEP_DAYS * step_numbers
    is_last = step_numbers == step_counts[parent_indices] - 1
    end_days = np.where(is_last, intervals[parent_indices, 1], start_days + SPLIT_STEP_DAYS)
    return np.column_stack([start_days, end_days]), parent_indices


def _validate_livetime_is_counted(
    table: Table, experiment: Experiment, time_axis: TimeAxis, history: History, count_days: Array
) -> None:
    """Raise InputError if a detector is live outside the periods `count_days` of the counts `table`."""
    is_uncounted = (history.livetime_s > 0) & ~history.find_count_periods(count_days)[1][:, None]
    if is_uncounted.any():
        row, detector = np.argwhere(is_uncounted)[0]
        raise InputError(
            f"{table.path}: no period contains {time_axis.format_time(history.days[row, 0])}, but detector "
            f"{experiment.detectors[detector].name} is live then; add its counts, or set the live time to 0"
        )


def _read_history_table(source: TableSource, experiment: Experiment) -> Table:
    """Read the table of power and fission fractions, with a power limit that suits `experiment`."""
    max_power_gw = max(MAX_POWER_GW, *(2 * reactor.power_gw for reactor in experiment.reactors))
    power_column = Column("power_gw", Quantity("GW", within=(0, max_power_gw), typical=(1e-7, max_power_gw)))
    return read_table(
        source,
        [TIME_COLUMNS, power_column, *FRACTIONS],
        [END_COLUMN, REACTOR_COLUMN, *OTHER_FRACTIONS],
        name="the history",
    )


def check_total_counts(data: CountData, spectra: Array, experiment: Experiment, source: str) -> list[str]:
    """Compare each detector's total with the prediction; return warnings, or raise InputError.

    Unit errors in the power, the live time, a baseline or the protons are visible only in this total.
    """
    total_exposure = data.history.compute_channel_exposure().sum(axis=-1, keepdims=True)
    expected_totals, non_fission_totals = (
        compute_nominal_counts(data.transfer, scale * spectra, total_exposure).sum(axis=(1, 2))
        for scale in (1, 0)
    )
    observed_totals, warnings = next(data.iter_slices()).sum(axis=(0, 2)), []
    (min_valid, max_valid), (min_typical, max_typical) = VALID_RATIO_RANGE, TYPICAL_RATIO_RANGE
    labels = list_detector_labels([detector.model_dump(mode="json") for detector in experiment.detectors])
    for label, observed, expected, non_fission in zip(
        labels, observed_totals, expected_totals, non_fission_totals, strict=True
    ):
        signal, margin = expected - non_fission, 5 * np.sqrt(observed + 1)
        message = (
            f"{source}: detector {label} has {observed:,.0f} counts, but the set-up predicts "
            f"{expected:,.0f}; check the units of the power and the live time, and the baselines, protons "
            "and backgrounds"
        )
        if (
            observed + margin < min_valid * signal + non_fission / 2
            or observed - margin > max_valid * signal + max_typical * non_fission
        ):
            raise InputError(message)
        if observed + margin < min_typical * expected or observed - margin > max_typical * expected:
            warnings.append(f"warning: {message}")
    return warnings


def _read_operation(
    table: Table, experiment: Experiment, time_axis: TimeAxis, intervals: Array
) -> ReactorOperation:
    """Average the power and the fractions of `table` over `intervals` and over the prehistory."""
    reactor_indices = read_name_indices(table, "reactor", experiment.reactors)
    intervals = _prepend_prehistory(intervals, time_axis.read_intervals(table)[:, 0], reactor_indices)
    if (heading := table.headings["power_gw"]).text.lower() == "power" and not heading.unit:
        raise InputError(f"{table.path}: the column power needs its unit, as in power_gw or 'power [MW]'")
    power_gw = table.numbers("power_gw")
    fractions, isotopes = read_fission_fractions(table, power_gw > 0)
    row_rates = compute_fission_rates(power_gw, fractions, isotopes)
    rates_by_reactor = [
        time_axis.average_over_samples(
            table, np.flatnonzero(reactor_indices == index), row_rates, intervals, f"reactor {reactor.name}"
        )
        for index, reactor in enumerate(experiment.reactors)
    ]
    mean_rates = np.stack(rates_by_reactor, axis=1).clip(min=0)
    return ReactorOperation(intervals, *compute_power_and_fractions(mean_rates, isotopes), isotopes=isotopes)


def _prepend_prehistory(intervals: Array, start_days: Array, reactor_indices: Array) -> Array:
    """Prepend steps for the earlier period that all reactors cover, which sets the long-lived products."""
    first_day = max(start_days[reactor_indices == index].min() for index in np.unique(reactor_indices))
    step_count = int(np.clip((intervals[0, 0] - first_day) // PREHISTORY_STEP_DAYS, 0, MAX_PREHISTORY_STEPS))
    end_days = intervals[0, 0] - PREHISTORY_STEP_DAYS * np.arange(step_count)[::-1]
    return np.vstack([np.column_stack([end_days - PREHISTORY_STEP_DAYS, end_days]), intervals])


def _read_livetime(
    table: Table | None, experiment: Experiment, time_axis: TimeAxis, intervals: Array
) -> tuple[Array, Array]:
    """Return the live time in s and the efficiency [sample, detector]. The settings give the defaults."""
    detectors, duration_s = experiment.detectors, SECONDS_PER_DAY * np.diff(intervals)
    livetime_s = duration_s * [detector.live_fraction for detector in detectors]
    efficiency = np.tile([detector.efficiency for detector in detectors], (len(intervals), 1))
    if table is None:
        return livetime_s, efficiency
    detectors, distinct_indices = experiment.distinct_detectors, experiment.distinct_detector_indices
    cells = (time_axis.find_sample_indices(table, intervals), read_name_indices(table, "detector", detectors))
    cell_rows = np.zeros((len(intervals), len(detectors)), int)
    _validate_complete(table, cells, np.ones(cell_rows.shape, bool), experiment, time_axis, intervals)
    cell_rows[cells] = np.arange(len(table))
    section_rows, row_duration_s = cell_rows[:, distinct_indices], duration_s[cells[0], 0]
    row_livetime_s = table.numbers("livetime_s", reference=row_duration_s)
    livetime_s = row_livetime_s[section_rows]
    table.validate_rows(
        row_livetime_s <= compute_max_livetime_s(row_duration_s),
        lambda row: (
            f"livetime_s is {row_livetime_s[row]:g}, which is far more than the length of the sample, "
            f"{row_duration_s[row]:g} s"
        ),
    )
    if (is_too_long := livetime_s.sum(axis=0) > MAX_LIVE_FRACTION * duration_s.sum()).any():
        detector_index = is_too_long.argmax()
        raise InputError(
            f"{table.path}: detector {experiment.detectors[detector_index].name} is live for "
            f"{livetime_s[:, detector_index].sum():g} s in total, but the samples last {duration_s.sum():g} s"
        )
    if "efficiency" in table:
        efficiency = table.numbers("efficiency")[section_rows]
    if "efficiency_factor" in table:
        efficiency *= table.numbers("efficiency_factor")[section_rows]
    return livetime_s, efficiency


def _read_counts(
    table: Table, experiment: Experiment, time_axis: TimeAxis, intervals: Array, nonzero_mask: Array
) -> Array:
    """Return the counts [sample, detector, bin]. Cells outside `nonzero_mask` must be 0 or absent."""
    detector_indices = read_name_indices(table, "detector", experiment.distinct_detectors)
    sample_indices = time_axis.find_sample_indices(table, intervals)
    cells = (sample_indices, detector_indices, match_bins(table, experiment.binning.edges))
    values = table.numbers("counts")
    table.validate_rows(nonzero_mask[cells] | (values == 0), lambda _: f"counts must be {ZERO_COUNTS_RULE}")
    _validate_complete(table, cells, nonzero_mask, experiment, time_axis, intervals)
    counts = np.zeros(nonzero_mask.shape)
    counts[cells] = values
    return counts


def _validate_count_array(counts: Array, nonzero_mask: Array) -> Array:
    """Return `counts` as floats [sample, detector, bin]. The detector axis is optional for one detector."""
    if counts.ndim == 2 and nonzero_mask.shape[1] == 1:
        counts = counts[:, None]
    if counts.shape != nonzero_mask.shape or counts.dtype.kind not in "fiu":
        raise InputError(
            f"the counts have shape {counts.shape}, but must be numbers for {nonzero_mask.shape} samples, "
            "detectors and bins"
        )
    for is_invalid, rule in (
        (~np.isfinite(counts) | (counts < 0), "0 or more"),
        ((counts != 0) & ~nonzero_mask, ZERO_COUNTS_RULE),
    ):
        if is_invalid.any():
            location = "sample {}, detector {}, bin {}".format(*np.argwhere(is_invalid)[0])
            raise InputError(f"the counts at {location} are {counts[is_invalid][0]:g}, but must be {rule}")
    return counts.astype(float)


def _validate_complete(
    table: Table,
    cells: tuple[Array, ...],
    is_required: Array,
    experiment: Experiment,
    time_axis: TimeAxis,
    intervals: Array,
) -> None:
    """Raise InputError if the rows' `cells` repeat, or omit a cell in `is_required`."""
    flat_indices = np.ravel_multi_index(cells, is_required.shape)
    table.validate_unique(
        flat_indices, "sample and detector" if len(cells) == 2 else "sample, detector and bin"
    )
    is_missing = is_required.copy()
    is_missing[cells] = False
    if is_missing.any():
        first_missing = is_missing.argmax()
        sample, detector, *bin_indices = np.unravel_index(first_missing, is_missing.shape)
        bin_label = "".join(
            ", {:g} to {:g} MeV".format(*experiment.binning.edges[index : index + 2]) for index in bin_indices
        )
        table.reject_row(
            int(abs(flat_indices - first_missing).argmin()),
            f"there is a gap near here: no row for {time_axis.format_time(intervals[sample, 0])}, "
            f"detector {experiment.distinct_detectors[detector].name}{bin_label}; "
            "a detector that was off needs a live time of 0",
        )
