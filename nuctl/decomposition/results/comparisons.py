"""Each dataset of a joint fit by itself: its data against the fit, and the yields that it alone gives."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nuctl.arrays import Array
from nuctl.decomposition.likelihood import SPECTRA_BLOCK
from nuctl.decomposition.problem import FitDataset
from nuctl.decomposition.results.overview import (
    build_series_matrices,
    compute_table_residual,
    iter_expected_counts,
)
from nuctl.decomposition.solver import Solver
from nuctl.formats.hdf5 import ArraySpec
from nuctl.formats.records import RecordLayout
from nuctl.inference.likelihood import invert_information
from nuctl.reactor.data.yield_table import YieldTable
from nuctl.spectra.record import SPECTRUM, YIELD

EVENT_DENSITY = "signal events/MeV"
FREE_SCALE_DENSITY = "arbitrary units/MeV"
ROW_VARIABLE = "Row of the table"
# A dataset need not measure every fitted bin, so a fit of it alone has two weak priors, relative to the flux
# model: one on the shape of each free isotope, and one that keeps the error of an unmeasured yield finite.
SHAPE_PRIOR_WIDTH = 1.0
RATE_PRIOR_WIDTH = 30.0


@dataclass(frozen=True, eq=False)
class DataPoints:
    """The data of a joint fit, with the fit and the flux model in the same bins. All arrays are [point].

    Counts are summed over detectors and time, and corrected for the fitted backgrounds and systematics.

    Attributes:
        datasets: Index of the point's dataset.
        series: Name of the spectrum within the dataset, such as U235; '' if there is only one.
        variables: Name of the binned variable: prompt energy, neutrino energy or the row of a table.
        units: Unit of `measured`, `error`, `fitted` and `model`.
        low: Lower edge of the bin, in MeV or rows.
        high: Upper edge of the bin.
        measured: The data.
        error: The statistical error of counts, or the total error of a published value.
        fitted: The unregularised joint fit.
        model: The flux model. If the dataset's scale is free, it has the sum of `fitted`.
    """

    datasets: Array
    series: Array
    variables: Array
    units: Array
    low: Array
    high: Array
    measured: Array
    error: Array
    fitted: Array
    model: Array


@dataclass(frozen=True, eq=False)
class SeparateYields:
    """The yields from each dataset alone with the priors, except for datasets with a free scale.

    Attributes:
        datasets: Index of each dataset, [fit].
        value: Yields in 1e-43 cm²/fission, [fit, isotope].
        covariance: Their covariance, [fit, isotope, isotope]. An unmeasured yield has an error above 100%.
    """

    datasets: Array
    value: Array
    covariance: Array


DATA_POINTS_LAYOUT = RecordLayout(
    DataPoints,
    {
        "points/datasets": ArraySpec("point", "1", "In a joint fit: the dataset index of each data point"),
        "points/series": ArraySpec("point", "text", "Name of the spectrum within the dataset"),
        "points/variables": ArraySpec("point", "text", "The binned variable"),
        "points/units": ArraySpec("point", "text", "Unit of the values"),
        "points/low": ArraySpec("point", "MeV or 1", "Lower edge of the bin"),
        "points/high": ArraySpec("point", "MeV or 1", "Upper edge of the bin"),
        "points/measured": ArraySpec("point", "by point", "Data, corrected for fitted backgrounds and pulls"),
        "points/error": ArraySpec("point", "by point", "Statistical error; for a table, the total error"),
        "points/fitted": ArraySpec("point", "by point", "The unregularised fit"),
        "points/model": ArraySpec("point", "by point", "The flux model"),
    },
)
SEPARATE_YIELDS_LAYOUT = RecordLayout(
    SeparateYields,
    {
        "separate/datasets": ArraySpec("fit", "1", "In a joint fit: the datasets with an absolute scale"),
        "separate/value": ArraySpec("fit isotope", YIELD, "Yields from each of them alone"),
        "separate/covariance": ArraySpec("fit isotope isotope", f"({YIELD})²", "Covariance of those yields"),
    },
)


def build_data_points(solver: Solver) -> DataPoints:
    """Compare every dataset with the fit at `solver.minimum`, in the dataset's own bins."""
    blocks: list[tuple] = []  # each has the fields of DataPoints, as scalars or arrays
    for index, dataset in enumerate(solver.problem.datasets):
        edges_mev = dataset.reference.edges_mev
        variable = "Prompt energy" if dataset.reference.is_prompt else "Neutrino energy"
        spectra = dataset.project_to_data_bins(solver.likelihood.extract_spectra(solver.minimum))
        if not isinstance(table := dataset.data, YieldTable):
            densities = _sum_counts(solver, index, spectra) / np.diff(edges_mev)
            blocks.append((index, "", variable, EVENT_DENSITY, edges_mev[:-1], edges_mev[1:], *densities))
            continue
        for series, bins, values in _iter_table_series(dataset, table, spectra):
            if len(edges_mev) == 2:
                row_numbers = np.arange(len(bins)) + 1
                unit = FREE_SCALE_DENSITY.removesuffix("/MeV") if table.free_scale else YIELD
                blocks.append((index, "", ROW_VARIABLE, unit, row_numbers - 0.5, row_numbers + 0.5, *values))
            else:
                low, high = edges_mev[bins], edges_mev[bins + 1]
                unit = FREE_SCALE_DENSITY if table.free_scale else SPECTRUM
                blocks.append((index, series, variable, unit, low, high, *values / (high - low)))
    columns = zip(*(np.broadcast_arrays(*block) for block in blocks), strict=True)
    return DataPoints(*map(np.concatenate, columns))


def fit_separate_yields(solver: Solver, yield_matrix: Array) -> SeparateYields | None:
    """Fit each dataset alone, by one Newton step from the joint minimum with all pulls free.

    `yield_matrix` maps the flattened spectra to the yields. Return None if every dataset has a free scale.
    """
    likelihood, model = solver.generating_likelihood, solver.problem.reference.spectra
    point = np.pad(solver.minimum, (0, likelihood.parameter_count - len(solver.minimum)))
    expected = likelihood.compute_expected(point[None])
    spectrum_columns, bin_count = likelihood.layout.get_columns(SPECTRA_BLOCK), model.shape[1]
    model_products = np.outer(model, model)
    is_free = ~solver.problem.priors.has_variance.all(axis=1)
    shape_projection = np.kron(np.diag(is_free), np.eye(bin_count) - 1 / bin_count)
    shape_information = shape_projection / model_products / SHAPE_PRIOR_WIDTH**2
    rate_information = np.eye(model.size) / model_products / RATE_PRIOR_WIDTH**2
    spectrum_block = slice(model.size), slice(model.size)

    fits = []
    for index, dataset in enumerate(solver.problem.datasets):
        if isinstance(dataset.data, YieldTable) and dataset.data.free_scale:
            continue
        terms = [term for term in likelihood.terms if term.dataset_index in (index, None)]
        gradient = likelihood.apply_jacobian_transpose(
            term.compute_gradient(*values) * (term in terms)
            for term, *values in zip(likelihood.terms, likelihood.observed, expected, strict=True)
        )[0]
        gradient[spectrum_columns] += shape_information @ point[spectrum_columns]
        # The pulls of other datasets are independent of the spectra, so they are omitted.
        columns = np.unique(np.concatenate([term.columns for term in terms if term.dataset_index == index]))
        information = likelihood.compute_information(point, terms)[np.ix_(columns, columns)]
        information[spectrum_block] += shape_information + rate_information
        covariance = invert_information(information)
        spectra = point[spectrum_columns] - covariance[: model.size] @ gradient[columns]
        yield_covariance = yield_matrix @ covariance[spectrum_block] @ yield_matrix.T
        fits.append((index, yield_matrix @ spectra, yield_covariance))
    return SeparateYields(*map(np.array, zip(*fits, strict=True))) if fits else None


def _sum_counts(solver: Solver, dataset_index: int, spectra: Array) -> Array:
    """Return the measured signal, its error, the fitted signal and the flux model's signal, as [4, bin]."""
    model_spectra = solver.problem.datasets[dataset_index].reference.spectra
    totals = np.zeros((4, spectra.shape[1]))
    for term, expected in iter_expected_counts(solver, dataset_index):
        unit_counts = term.compute_unit_counts().sum(axis=2).T
        fitted, model = (unit_counts * spectra).sum(axis=0), (unit_counts * model_spectra).sum(axis=0)
        observed = term.observed.sum(axis=1)
        totals += [fitted + observed - expected.sum(axis=1), observed, fitted, model]
    totals[1] = np.sqrt(totals[1])
    return totals


def _iter_table_series(
    dataset: FitDataset, table: YieldTable, spectra: Array
) -> Iterator[tuple[str, Array, Array]]:
    """Yield each series' name, its bin indices, and its data, errors, fit and flux model as [4, point]."""
    edges_mev = dataset.reference.edges_mev
    fitted, _, _ = compute_table_residual(table, edges_mev, spectra)
    model = np.tensordot(table.build_design_matrix(edges_mev), dataset.reference.spectra)
    if table.free_scale:
        model *= fitted.sum() / model.sum()
    covariance = table.compute_covariance(fitted)
    for name, bins, matrix in build_series_matrices(table, len(edges_mev) - 1):
        error = np.sqrt(np.vecdot(matrix @ covariance, matrix))
        yield name, bins, np.array([matrix @ table.yields, error, matrix @ fitted, matrix @ model])
