"""Import of published fuel-evolution tables: IBD yields in groups of effective fission fractions."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.tables import Column, Quantity, TableSource, read_covariance, read_table
from nuctl.reactor.data.dataset import Dataset
from nuctl.reactor.data.yield_table import MAX_ROWS, YieldTable
from nuctl.reactor.experiment import Experiment
from nuctl.reactor.importers.baselines import GEOMETRY_COLUMNS, add_baselines
from nuctl.reactor.response import build_detector_folding, compute_neutrino_edges
from nuctl.spectra import ibd
from nuctl.spectra.binned_model import BinnedFluxModel
from nuctl.spectra.columns import (
    EDGE_COLUMNS,
    EDGES,
    FRACTIONS,
    OTHER_FRACTIONS,
    read_distinct_bins,
    read_fission_fractions,
    validate_positive_definite,
)
from nuctl.spectra.flux_models import load_configured_model
from nuctl.spectra.folding import MAX_ENERGY_MEV
from nuctl.spectra.priors import build_priors
from nuctl.spectra.record import MAX_BINS, YIELD

ALL_ENERGIES_MEV = np.array([1.8, MAX_ENERGY_MEV])
YIELD_COLUMN = Column(
    "yield", Quantity(YIELD, within=(-1, 25), typical=(1e-3, 25)), ("sig", "ibd_yield", "sigma_f")
)
# A row may differ from the flux model by this factor plus this many standard deviations.
MAX_MODEL_RATIO, MAX_DEVIATION_SIGMAS = 2, 5


def read_yield_table(
    source: TableSource,
    covariances: Sequence[TableSource],
    relative_covariances: Sequence[TableSource],
    experiment: Experiment,
    baselines_m: Sequence[float] = (),
    corrected: bool | None = None,
) -> Dataset:
    """Build a dataset from a table of yields and the sum of its covariances.

    Of `experiment`, only the priors, the flux model, `corrections.non_equilibrium` and, for a table with
    energy bins, the response apply. See `add_baselines` for the last two parameters.
    """
    table = read_table(source, [*FRACTIONS, YIELD_COLUMN], [*EDGES, *OTHER_FRACTIONS, *GEOMETRY_COLUMNS])
    if len(table) > MAX_ROWS:
        table.reject_row(MAX_ROWS, f"a table of yields is limited to {MAX_ROWS} rows")
    if any(column in table for column in EDGE_COLUMNS):
        edges_mev, bin_indices = read_distinct_bins(table)
    else:
        edges_mev, bin_indices = ALL_ENERGIES_MEV, np.zeros(len(table), int)
        experiment = experiment.model_copy(update={"response": None})
    if not (matrices := [*covariances, *relative_covariances]):
        raise InputError(
            f"{table.path}: the yields need errors; give `covariances` or `relative_covariances`"
        )
    (fractions, isotopes), yields = read_fission_fractions(table), table.numbers("yield")
    _reject_duplicate_files(matrices, table.path)
    relative = read_total_covariance(relative_covariances, yields, YIELD, table.path, is_relative=True)
    absolute = read_total_covariance(covariances, yields, YIELD, table.path)
    data = YieldTable(
        fractions[:, None],
        yields,
        absolute,
        bin_indices,
        relative if relative.any() else None,
        isotopes=isotopes,
    )
    validate_positive_definite(data.compute_covariance(yields), " + ".join(map(format_matrix_name, matrices)))
    dataset = build_table_dataset(data, edges_mev, experiment, table.path)
    dataset = add_baselines(dataset, table, experiment, baselines_m, corrected)
    validate_against_model(dataset, table.format_location, f"{YIELD}, summed over each bin")
    return replace(dataset, remarks=(table.describe(), *dataset.remarks))


def format_matrix_name(source: TableSource) -> str:
    """Return the path of `source` for messages, or "the matrix" if it is not a file."""
    return str(source) if isinstance(source, str | os.PathLike) else "the matrix"


def read_total_covariance(
    sources: Sequence[TableSource], values: Array, unit: str, values_source: str, *, is_relative: bool = False
) -> Array:
    """Return the sum of the covariances of `values`. `values_source` names their table in error messages."""
    _reject_duplicate_files(sources, values_source)
    matrices = (
        read_covariance(source, values, unit, relative=is_relative, values_source=values_source)
        for source in sources
    )
    return sum(matrices, np.zeros((len(values),) * 2))


def _reject_duplicate_files(sources: Sequence[TableSource], values_source: str) -> None:
    """Raise InputError if two of `sources` resolve to the same file."""
    paths = [Path(source).resolve() for source in sources if isinstance(source, str | os.PathLike)]
    if len(set(paths)) < len(paths):
        raise InputError(
            f"{values_source}: a covariance file is given twice, which would count its errors twice"
        )


def build_table_dataset(
    data: YieldTable, edges_mev: Array, experiment: Experiment, source: str = "the table"
) -> Dataset:
    """Combine `data` with the flux model and the priors of `experiment` in the bins `edges_mev`."""
    response = experiment.response
    if len(edges_mev) > MAX_BINS + 1 or edges_mev[-1] > MAX_ENERGY_MEV + 1:
        raise InputError(f"{source}: the limit is {MAX_BINS} bins, up to {MAX_ENERGY_MEV + 1:g} MeV")
    if response is None and edges_mev[1] <= ibd.THRESHOLD_MEV:
        raise InputError(
            f"{source}: a bin lies below the IBD threshold, so these are prompt energies; they need the "
            "detector's response, as a section [response] of the settings"
        )
    folding = build_detector_folding(edges_mev, response, free_scale=data.free_scale)
    flux_model = load_configured_model(experiment.flux_model).select_isotopes(data.isotopes)
    neutrino_edges_mev = compute_neutrino_edges(edges_mev, response)
    is_corrected = bool(experiment.corrections.non_equilibrium)
    reference = BinnedFluxModel.build(
        flux_model, folding, neutrino_edges_mev, off_equilibrium_apart=is_corrected
    )
    sections: dict[str, Any] = {"name": True, "priors": True, "flux_model": True, "response": True}
    sections |= {"corrections": {"non_equilibrium"}} if is_corrected else {}
    settings = {"experiment": experiment.model_dump(mode="json", include=sections)}
    return Dataset(data, reference, build_priors(experiment.priors, reference), settings)


def validate_against_model(
    dataset: Dataset, format_location: Callable[[int], str], unit: str, deficit_hint: str = ""
) -> None:
    """Raise InputError if the table is far from the flux model, which indicates a wrong unit or energy.

    `format_location` maps a row index to its location in the input, and `unit` is the expected unit.
    `deficit_hint` is appended to the message if the values are too low.
    """
    data = dataset.data
    assert isinstance(data, YieldTable)
    expected = np.tensordot(data.build_design_matrix(dataset.edges_mev), dataset.reference.spectra)
    energy_hint = ""
    if data.bins.any():
        energy_hint = (
            "; the bins were taken as prompt energy, as there is a [response]"
            if dataset.reference.is_prompt
            else "; the bins were taken as neutrino energy, as there is no [response]"
        )
    ratio = data.yields.sum() / expected.sum()
    if not (ratio > 0 if data.free_scale else 1 / MAX_MODEL_RATIO < ratio < MAX_MODEL_RATIO):
        raise InputError(
            f"{format_location(0)}: the values from here on are {ratio:.3g} times the flux model, but "
            f"must be in {unit}{energy_hint}{deficit_hint if ratio < 1 else ''}"
        )
    expected *= ratio
    tolerance = MAX_DEVIATION_SIGMAS * np.sqrt(np.diag(data.compute_covariance(expected)))
    # The models are uncertain in the high-energy tail, which contributes little to the yield.
    tolerance += 0.01 * expected.max()
    is_too_high = data.yields > MAX_MODEL_RATIO * expected + tolerance
    is_too_low = data.yields < expected / MAX_MODEL_RATIO - tolerance
    if (is_outlier := is_too_high | is_too_low).any():
        row = int(is_outlier.argmax())
        raise InputError(
            f"{format_location(row)}: the value is {data.yields[row] / expected[row]:.3g} times what the "
            f"other rows and the flux model suggest{energy_hint}"
        )
