"""Summaries of the data and the fit: their evolution with time and fuel, and the residuals."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nuctl.arrays import Array
from nuctl.decomposition.counts_term import CountsTerm
from nuctl.decomposition.solver import Solver
from nuctl.formats.hdf5 import ArraySpec
from nuctl.formats.records import RecordLayout
from nuctl.reactor.data.grouping import assign_groups, compute_effective_fractions
from nuctl.reactor.data.samples import Samples
from nuctl.reactor.data.yield_table import YieldTable
from nuctl.reactor.exposure import sum_groups
from nuctl.reactor.fuel import summarize_fuel
from nuctl.spectra.isotopes import PU239
from nuctl.spectra.record import YIELD

MAX_STEPS = 1000
FUEL_GROUP_COUNT = 20
TIME_GROUP_COUNT = 120
MAX_TABLE_SERIES = 4


@dataclass(frozen=True, eq=False)
class Overview:
    """The data and the fit, grouped by time and by fuel. Yields are in 1e-43 cm²/fission.

    The arrays with a `group` axis cover all datasets. The others describe the primary dataset, which is the
    first with fuel evolution.

    Attributes:
        mean_fractions: Effective fission fractions averaged over the exposure, [isotope].
        fraction_slopes: Their linear slopes against the 239Pu fraction, [isotope].
        fractions: Effective fractions at the detector with the highest rate, [isotope, time step].
        counts: The counts of that detector, or the yields of a table, [data bin, time step].
        edges_mev: The bin edges of `counts`.
        f239: Effective 239Pu fraction, [group].
        measured: Measured total yield, corrected for the fitted systematics, [group].
        error: The uncorrelated error of `measured`.
        fitted: Fitted total yield, [group].
        model: Total yield of the flux model, [group].
        datasets: Dataset index of each group; None unless the fit is joint.
    """

    mean_fractions: Array
    fraction_slopes: Array
    fractions: Array
    counts: Array
    edges_mev: Array
    f239: Array
    measured: Array
    error: Array
    fitted: Array
    model: Array | None
    datasets: Array | None

    @property
    def primary_dataset_index(self) -> int:
        return 0 if self.datasets is None else int(self.datasets[0])

    def get_evolving_groups(self) -> dict[int, Array]:
        """Return the group indices, sorted by `f239`, of each dataset with three or more distinct fuels.

        A published spectrum of pure 239Pu is no fuel, so its dataset is omitted.
        """
        datasets = np.zeros(len(self.f239), int) if self.datasets is None else self.datasets
        order = np.argsort(self.f239)
        groups_by_dataset = {index: order[datasets[order] == index] for index in np.unique(datasets).tolist()}
        return {
            index: groups
            for index, groups in groups_by_dataset.items()
            if len(set(self.f239[groups].round(6))) > 2 and self.f239[groups].max() < 1
        }


@dataclass(frozen=True, eq=False)
class Residuals:
    """Normalized residuals, as a table with one row per residual. Counts are summed over the other axes.

    Attributes:
        series: Name of the detector, of the table or of one of its spectra.
        against: The variable: time, energy, detector or row; or scatter, for the excess of Pearson's χ² in
            an energy bin.
        place: The coordinate along that variable, in days, MeV or rows.
        sigmas: Data minus fit, divided by the statistical error.
    """

    series: Array
    against: Array
    place: Array
    sigmas: Array


OVERVIEW_LAYOUT = RecordLayout(
    Overview,
    {
        "overview/mean_fractions": ArraySpec(
            "isotope", "1", "Effective fission fractions, exposure-averaged"
        ),
        "overview/fraction_slopes": ArraySpec("isotope", "1", "Linear slopes of the fractions against f239"),
        "overview/fractions": ArraySpec(
            "isotope step", "1", "Effective fractions at the highest-rate detector"
        ),
        "overview/counts": ArraySpec(
            "data_bin step", "counts", "Counts of the highest-rate detector, or a table's yields"
        ),
        "overview/edges_mev": ArraySpec("data_edge", "MeV", "Bin edges of the data"),
        "overview/f239": ArraySpec("group", "1", "Effective 239Pu fraction of each fuel group"),
        "overview/measured": ArraySpec("group", YIELD, "Measured total yield, corrected for fitted pulls"),
        "overview/error": ArraySpec("group", YIELD, "Uncorrelated error of the measured yield"),
        "overview/fitted": ArraySpec("group", YIELD, "Fitted total yield"),
        "overview/model": ArraySpec("group", YIELD, "Total yield of the flux model", optional=True),
        "overview/datasets": ArraySpec(
            "group", "1", "In a joint fit: the dataset index, primary dataset first", optional=True
        ),
    },
)
RESIDUALS_LAYOUT = RecordLayout(
    Residuals,
    {
        "residuals/series": ArraySpec("residual", "text", "Name of the detector or the table"),
        "residuals/against": ArraySpec("residual", "text", "time, energy, scatter, detector or row"),
        "residuals/place": ArraySpec("residual", "days, MeV or 1", "Time, energy or row number"),
        "residuals/sigmas": ArraySpec("residual", "1", "Data minus fit, over the statistical error"),
    },
)


class _GroupedData(NamedTuple):
    """One dataset, grouped by time step and by fuel."""

    step_fractions: Array  # [isotope, step]
    step_counts: Array  # [bin, step]
    group_fractions: Array  # [isotope, group]
    relative_residual: Array  # [group]
    relative_error: Array  # [group]


def build_overview(solver: Solver) -> Overview:
    """Summarize the data of all datasets and the fit at `solver.minimum`."""
    overviews = [_build_dataset_overview(solver, index) for index in range(len(solver.problem.datasets))]
    if len(overviews) == 1:
        return overviews[0]
    order = sorted(range(len(overviews)), key=lambda index: not overviews[index].fraction_slopes.any())
    group_arrays = {
        name: np.concatenate([getattr(overviews[index], name) for index in order])
        for name in ("f239", "measured", "error", "fitted", "model")
    }
    dataset_indices = np.repeat(order, [len(overviews[index].f239) for index in order])
    return replace(overviews[order[0]], **group_arrays, datasets=dataset_indices)


def build_residuals(solver: Solver, detector_names: Sequence[Sequence[str]]) -> Residuals:
    """Compute the residuals of all datasets. `detector_names` is indexed by dataset and then by detector."""
    rows: list[tuple[str, str, Array, Array]] = []
    datasets = solver.problem.datasets
    for dataset_index, dataset in enumerate(datasets):
        edges_mev, data = dataset.reference.edges_mev, dataset.data
        prefix = f"{dataset.name}: " if len(datasets) > 1 else ""
        if isinstance(data, YieldTable):
            spectra = dataset.project_to_data_bins(solver.likelihood.extract_spectra(solver.minimum))
            _, residual, precision = compute_table_residual(data, edges_mev, spectra)
            sigmas = precision @ residual / np.sqrt(np.diag(precision))
            if len(edges_mev) == 2 or len(series := _split_table_by_fuel(data)) > MAX_TABLE_SERIES:
                rows.append((dataset.name, "row", np.arange(len(sigmas)) + 1.0, sigmas))
                continue
            row_centres_mev = np.convolve(edges_mev, [0.5, 0.5], "valid")[data.bins]
            rows += [
                (prefix + name, "energy", row_centres_mev[indices], sigmas[indices])
                for name, indices in series
            ]
            continue
        names = detector_names[dataset_index]
        for detector, (term, expected) in enumerate(iter_expected_counts(solver, dataset_index)):
            weights = term.compute_weights(solver.minimum[term.columns])
            if not (is_live := weights.any(axis=0)).any():
                continue
            detector_name = names[detector] if detector < len(names) else ""
            projections = _project_count_residuals(
                (term.observed - expected)[:, is_live],
                term.compute_variance(expected)[:, is_live],
                weights[:, is_live],
                data.exposure.live_moment[detector, is_live] / data.exposure.live_days[detector, is_live],
                edges_mev,
            )
            rows += [(prefix + detector_name, *projection) for projection in projections]
    series_names, variables, coordinates, row_sigmas = zip(*rows, strict=True)
    lengths = list(map(len, coordinates))
    return Residuals(
        np.repeat(series_names, lengths),
        np.repeat(variables, lengths),
        np.concatenate(coordinates),
        np.concatenate(row_sigmas),
    )


def build_series_matrices(table: YieldTable, bin_count: int) -> list[tuple[str, Array, Array]]:
    """Return the name, the bin indices and the matrix [point, row] of each spectrum in `table`.

    A table with one bin is a single series of all rows. More than MAX_TABLE_SERIES fuels are averaged.
    """
    identity = np.eye(len(table.bins))
    if bin_count == 1:
        return [("", table.bins, identity)]
    if len(series := _split_table_by_fuel(table)) <= MAX_TABLE_SERIES:
        return [(name, table.bins[rows], identity[rows]) for name, rows in series]
    is_in_bin = table.bins == (bins := np.unique(table.bins))[:, None]
    return [(f"mean of {len(series)} fuels", bins, is_in_bin / is_in_bin.sum(axis=1, keepdims=True))]


def _split_table_by_fuel(table: YieldTable) -> list[tuple[str, Array]]:
    """Return a name for each distinct fuel of `table`, and the indices of its rows, sorted by bin."""
    rows_by_fuel: dict[tuple[float, ...], list[int]] = {}
    for row in np.argsort(table.bins, kind="stable").tolist():
        rows_by_fuel.setdefault(tuple(table.fission_fractions[row, 0]), []).append(row)
    row_labels = table.list_row_labels()
    names = [row_labels[rows[0]] for rows in rows_by_fuel.values()]
    return [
        (name if names.count(name) == 1 else f"{name} at {fractions[PU239]:.2%} Pu239", np.array(rows))
        for name, (fractions, rows) in zip(names, rows_by_fuel.items(), strict=True)
    ]


def _project_count_residuals(
    residual: Array, variance: Array, weights: Array, days: Array, edges_mev: Array
) -> list[tuple[str, Array, Array]]:
    """Reduce one detector's `residual` [bin, sample] to (variable, coordinates, normalized residuals)."""
    centres_mev = np.convolve(edges_mev, [0.5, 0.5], "valid")
    time_groups = ((days - days.min()) / (np.ptp(days) or 1) * TIME_GROUP_COUNT * (1 - 1e-9)).astype(int)
    summands = (np.ones_like(days), days, residual.sum(axis=0), variance.sum(axis=0))
    group_sums = np.array([np.bincount(time_groups, summand) for summand in summands])
    sample_counts, day_sums, residual_sums, variance_sums = group_sums[:, group_sums[0] > 0]
    excess_chi2 = (residual**2 * weights - (weights > 0)).sum(axis=1)
    return [
        ("time", day_sums / sample_counts, residual_sums / np.sqrt(variance_sums)),
        ("energy", centres_mev, residual.sum(axis=1) / np.sqrt(variance.sum(axis=1))),
        ("scatter", centres_mev, excess_chi2 / np.sqrt((2 + weights).sum(axis=1))),
        ("detector", np.zeros(1), residual.sum(keepdims=True)[0] / np.sqrt(variance.sum())),
    ]


def _build_dataset_overview(solver: Solver, dataset_index: int) -> Overview:
    dataset = solver.problem.datasets[dataset_index]
    data, edges_mev = dataset.data, dataset.reference.edges_mev
    spectra = dataset.project_to_data_bins(solver.likelihood.extract_spectra(solver.minimum))
    if isinstance(data, YieldTable):
        mean_fractions, fraction_slopes = data.compute_mean_fuel()
        groups = _group_table_rows(data, edges_mev, spectra)
    else:
        mean_fractions, fraction_slopes = summarize_fuel(*data.compute_fuel_fractions())
        expected = np.array([counts for _, counts in iter_expected_counts(solver, dataset_index)])
        groups = _group_counts(data, expected, spectra)
    fitted_yields = spectra @ np.diff(edges_mev) @ groups.group_fractions
    return Overview(
        mean_fractions=mean_fractions,
        fraction_slopes=fraction_slopes,
        fractions=groups.step_fractions,
        counts=groups.step_counts,
        edges_mev=edges_mev,
        f239=groups.group_fractions[PU239],
        measured=fitted_yields * (1 + groups.relative_residual),
        error=fitted_yields * groups.relative_error,
        fitted=fitted_yields,
        model=dataset.reference.spectra @ np.diff(edges_mev) @ groups.group_fractions,
        datasets=None,
    )


def iter_expected_counts(solver: Solver, dataset_index: int) -> Iterator[tuple[CountsTerm, Array]]:
    """Yield each detector's likelihood term with its fitted counts [bin, sample]."""
    for term in solver.likelihood.terms:
        if isinstance(term, CountsTerm) and term.dataset_index == dataset_index:
            yield term, term.compute_expected(solver.minimum[None, term.columns])[0]


def _group_counts(samples: Samples, expected: Array, spectra: Array) -> _GroupedData:
    """Group `samples` by time and by fuel. `expected` are the fitted counts [detector, bin, sample]."""
    transfer, exposure, model = samples.transfer, samples.exposure, samples.model
    fractions, weights = compute_effective_fractions(transfer, exposure)
    time_steps, highest_rate_detector = samples.merge_samples("time", MAX_STEPS), weights.sum(axis=1).argmax()
    signal = (model.compute_expected_counts(spectra) - model.compute_expected_counts(0 * spectra)).sum(axis=1)
    # Samples with all reactors off measure no yield, so their backgrounds are excluded.
    totals = np.array([weights, signal, samples.values.sum(axis=1), expected.sum(axis=1)]) * (weights > 0)
    summands = np.concatenate([totals.swapaxes(0, 1), fractions * weights[:, None]], axis=1)
    group_indices = assign_groups(transfer, exposure, "f239", FUEL_GROUP_COUNT)
    sums = sum_groups(summands, group_indices, FUEL_GROUP_COUNT).sum(axis=0)
    weight_sums, signal_sums, observed_sums, expected_sums, *weighted_fractions = sums[:, sums[0] > 0]
    return _GroupedData(
        step_fractions=compute_effective_fractions(transfer, time_steps.exposure)[0][highest_rate_detector],
        step_counts=time_steps.values[highest_rate_detector],
        group_fractions=np.array(weighted_fractions) / weight_sums,
        relative_residual=(observed_sums - expected_sums) / signal_sums,
        relative_error=np.sqrt(observed_sums) / abs(signal_sums),
    )


def _group_table_rows(table: YieldTable, edges_mev: Array, spectra: Array) -> _GroupedData:
    """Group the rows of `table` that have equal fission fractions. Unbinned rows are one group each."""
    expected, residual, precision = compute_table_residual(table, edges_mev, spectra)
    fractions = table.fission_fractions[:, 0]
    _, first_rows, group_indices = np.unique(fractions, axis=0, return_index=True, return_inverse=True)
    if len(edges_mev) == 2:
        first_rows = group_indices = np.arange(len(fractions))
    membership = group_indices == np.arange(len(first_rows))[:, None]
    yields = np.zeros((len(edges_mev) - 1, len(first_rows)))
    yields[table.bins, group_indices] = table.yields
    # The error of a factor that scales all bins of one group, with the other groups fixed.
    scale_jacobian = membership * expected
    return _GroupedData(
        step_fractions=fractions[first_rows].T,
        step_counts=yields,
        group_fractions=fractions[first_rows].T,
        relative_residual=membership @ residual / (membership @ expected),
        relative_error=np.diag(scale_jacobian @ precision @ scale_jacobian.T) ** -0.5,
    )


def compute_table_residual(table: YieldTable, edges_mev: Array, spectra: Array) -> tuple[Array, Array, Array]:
    """Return the expected rows of `table`, the observed minus the expected rows, and the precision matrix."""
    expected = np.tensordot(table.build_design_matrix(edges_mev), spectra)
    scale = table.yields.sum() / expected.sum() if table.free_scale else 1
    precision = np.linalg.inv(table.compute_covariance(expected * scale))
    if table.free_scale:
        expected = expected * (expected @ precision @ table.yields) / (expected @ precision @ expected)
    return expected, table.yields - expected, precision
