"""The baselines of published values, and their correction for the oscillation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.tables import Column, Quantity, Table
from nuctl.reactor.data.dataset import Dataset
from nuctl.reactor.data.table_baselines import SIZE_COLUMNS, TableBaselines
from nuctl.reactor.data.yield_table import YieldTable
from nuctl.reactor.experiment import MAX_RELATIVE_SIZE, Experiment
from nuctl.reactor.oscillation_settings import UNCERTAIN_PARAMETERS
from nuctl.spectra.binned_model import BinnedFluxModel

BASELINE_RANGE_M = (1, 1e6)
BASELINE_COLUMN = Column("baseline_m", Quantity("m", within=BASELINE_RANGE_M))
GEOMETRY_COLUMNS = (
    BASELINE_COLUMN,
    *(Column(name, Quantity("m", within=(0, 1000))) for name in SIZE_COLUMNS),
)
DERIVATIVE_STEP = 1e-3  # in standard deviations


def add_baselines(
    dataset: Dataset,
    table: Table,
    experiment: Experiment,
    baselines_m: Sequence[float],
    corrected: bool | None,
) -> Dataset:
    """Return `dataset` with the baselines of `baselines_m` or of a column of `table`, if there are any.

    The values are divided by their survival probability unless they are `corrected` already. By default,
    those with a column of baselines are, and those with `baselines_m` are not.
    """
    data = dataset.data
    assert isinstance(data, YieldTable)
    if (baselines := _read_baselines(table, experiment, baselines_m, len(data.yields))) is None:
        if corrected is not None:
            raise InputError(f"{table.path}: `corrected` needs `baselines_m`, or a column baseline_m")
        return dataset
    data, sections = replace(data, baselines=baselines), dict[str, Any](oscillation=True)
    distances = (
        ", ".join(f"{baseline_m:g}" for baseline_m in baselines_m)
        or f"{baselines.distance_m.min():g} to {baselines.distance_m.max():g}"
    )
    if not baselines_m if corrected is None else corrected:
        remark = f"Taken as corrected already for the oscillation at {distances} m."
    else:
        data = _remove_oscillation(data, dataset.reference, experiment.systematics.oscillation)
        remark, sections["systematics"] = f"Corrected for the oscillation at {distances} m.", {"oscillation"}
    for name, size_names in (("reactors", SIZE_COLUMNS[:2]), ("detectors", SIZE_COLUMNS[2:])):
        if any(getattr(experiment, name)[0].size_m) and not any(column in table for column in size_names):
            sections[name] = {0: {"size_m"}}
    stored_experiment = dataset.settings["experiment"] | experiment.model_dump(mode="json", include=sections)
    return replace(
        dataset,
        data=data,
        settings=dataset.settings | {"experiment": stored_experiment},
        remarks=(*dataset.remarks, remark),
    )


def _read_baselines(
    table: Table, experiment: Experiment, baselines_m: Sequence[float], row_count: int
) -> TableBaselines | None:
    """Return the geometry of `row_count` rows, which repeat those of `table`, or None without baselines."""
    low, high = BASELINE_RANGE_M
    for baseline_m in baselines_m:
        if not (isinstance(baseline_m, int | float | np.number) and low <= baseline_m <= high):
            raise InputError(f"`baselines_m` has {baseline_m!r}, but each must be {low} to {high:,.0f} m")
    if "baseline_m" in table:
        if baselines_m:
            raise InputError(f"{table.path}: has a column baseline_m, so omit `baselines_m`")
        distance_m = table.numbers("baseline_m")[:, None]
    elif baselines_m:
        distance_m = np.tile(np.array(baselines_m, float), (len(table), 1))
    elif size_names := [name for name in SIZE_COLUMNS if name in table]:
        raise InputError(f"{table.path}: the column {size_names[0]} needs baseline_m or `baselines_m`")
    else:
        return None
    default_sizes_m = (*experiment.reactors[0].size_m, *experiment.detectors[0].size_m)
    sizes_m = np.column_stack(
        [
            table.numbers(name, blank=0) if name in table else np.full(len(table), default_m)
            for name, default_m in zip(SIZE_COLUMNS, default_sizes_m, strict=True)
        ]
    )
    core_size_m, detector_size_m = np.hsplit(sizes_m, [len(experiment.reactors[0].size_m)])
    table.validate_rows(
        core_size_m.max(axis=1) + detector_size_m.max(axis=1) <= MAX_RELATIVE_SIZE * distance_m.min(axis=1),
        lambda _: (
            f"the sizes of the core and the detector add up to over {MAX_RELATIVE_SIZE:.0%} of the baseline"
        ),
    )
    rows = np.arange(row_count) % len(table)
    shifts = np.zeros((len(UNCERTAIN_PARAMETERS), row_count))
    return TableBaselines(
        experiment.oscillation, distance_m[rows], core_size_m[rows], detector_size_m[rows], shifts
    )


def _remove_oscillation(
    data: YieldTable, reference: BinnedFluxModel, relative_errors: Sequence[float]
) -> YieldTable:
    """Divide each row by its mean survival probability, and add the errors of the mixing parameters."""
    baselines = data.baselines
    assert baselines
    by_isotope = np.vecdot(
        replace(data, smearing=None).build_design_matrix(reference.edges_mev), reference.spectra
    )
    unoscillated = by_isotope.sum(axis=1)

    def compute_row_survival(factors: dict[str, float]) -> Array:
        survival = baselines.compute_survival(baselines.mixing.scale_values(factors), reference, data.bins)
        return np.vecdot(by_isotope, survival) / unoscillated

    nominal = compute_row_survival({})
    relative_shifts = [
        (1 - compute_row_survival({name: 1 - DERIVATIVE_STEP * error}) / nominal) / DERIVATIVE_STEP
        for name, error in zip(UNCERTAIN_PARAMETERS, relative_errors, strict=True)
    ]
    data = data.scale_rows(1 / nominal)
    # Errors that are relative to the measured values would bias the fit low (Peelle's puzzle).
    shifts = relative_shifts * unoscillated * data.yields.sum() / unoscillated.sum()
    shifts = shifts if data.smearing is None else shifts @ data.smearing.T
    return replace(
        data,
        yield_covariance=data.yield_covariance + shifts.T @ shifts,
        baselines=replace(baselines, mixing_shifts=shifts),
    )
