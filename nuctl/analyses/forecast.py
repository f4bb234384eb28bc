"""The expected errors of planned experiments, from a fit to their expected counts (an Asimov dataset)."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from nuctl.analyses.oscillation.sensitivity import compute_mixing_errors, compute_sterile_limits
from nuctl.analyses.result import SpectralResult
from nuctl.arrays import Array
from nuctl.decomposition.budget import compute_product_covariance
from nuctl.decomposition.data_fit import fit_data
from nuctl.decomposition.fast_oscillation import fit_fast_oscillation
from nuctl.decomposition.network.schedule import Schedule
from nuctl.decomposition.options import ResolvedFitOptions
from nuctl.decomposition.problem import Problem
from nuctl.decomposition.problem_builder import build_problem, check_separation
from nuctl.decomposition.solver import Solver
from nuctl.errors import InputError
from nuctl.formats.display import Rows, Tables
from nuctl.formats.hdf5 import ArraySpec, Format
from nuctl.formats.settings import apply_overrides
from nuctl.reactor.data.dataset import CountData, Dataset, TrueValues
from nuctl.reactor.data.samples import iter_sample_slices
from nuctl.reactor.experiment import Experiment
from nuctl.reactor.forward import compute_nominal_counts
from nuctl.reactor.history import build_planned_history
from nuctl.reactor.simulation import build_binned_model, compute_true_curves
from nuctl.reactor.time_axis import TimeAxis
from nuctl.reactor.transfer import build_transfer_and_history
from nuctl.spectra.isotopes import MEASURED_ISOTOPE_INDICES, Isotopes
from nuctl.spectra.priors import build_priors
from nuctl.spectra.record import YIELD, Spectra, declare_spectra_arrays

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_DESIGNS = 100_000


@dataclass(frozen=True, repr=False, eq=False)
class Forecast(SpectralResult):
    """The expected errors for each design of a grid. Yields are in 1e-43 cm²/fission.

    Attributes:
        keys: The varied settings, [key].
        choices: Their values as strings, [design, key].
        events: Expected number of events in the planned experiments, [design].
        yields: Integrals of the spectra, [design, isotope].
        yield_covariance: Expected covariance of the yields, [design, isotope, isotope].
        sigma: Expected errors of the yields, [design, isotope].
        bin_errors: Median relative error of the bins, [design, isotope].
        mixing_names: The free mixing parameters, [parameter]. This and the next are None without `free`.
        mixing_sigma: Their expected errors, [design, parameter]; NaN if a parameter is not determined.
        sterile_dm2_41_ev2: The splittings of `sterile`. This and the next are None without it.
        sterile_limits: The median 95% CLs limits on sin²2θ14, [design, splitting]; NaN if there is none.
        spectra: The spectra of the first design, with their expected covariance.
        isotopes: The names along the isotope axis.
    """

    keys: Array
    choices: Array
    events: Array
    yields: Array
    yield_covariance: Array
    bin_errors: Array
    mixing_names: Array | None = None
    mixing_sigma: Array | None = None
    sterile_dm2_41_ev2: Array | None = None
    sterile_limits: Array | None = None

    TITLE: ClassVar = "Forecast of errors"
    FORMAT: ClassVar = Format(
        "forecast",
        (1, 1),
        {
            "keys": ArraySpec("key", "text", "The varied settings"),
            "choices": ArraySpec("design key", "text", "Value of each varied setting"),
            "events": ArraySpec("design", "counts", "Expected events in the planned experiments"),
            "yields": ArraySpec("design isotope", YIELD, "Integrals of the spectra"),
            "yield_covariance": ArraySpec(
                "design isotope isotope", f"({YIELD})²", "Covariance of the yields"
            ),
            "bin_errors": ArraySpec("design isotope", "1", "Median relative error of the bins"),
            "mixing_names": ArraySpec("parameter", "text", "The free mixing parameters", optional=True),
            "mixing_sigma": ArraySpec(
                "design parameter", "1, or eV²", "Their errors", optional=True, finite=False
            ),
            "sterile_dm2_41_ev2": ArraySpec("splitting", "eV²", "Sterile splittings", optional=True),
            "sterile_limits": ArraySpec(
                "design splitting", "1", "Median 95% CLs limits on sin²2θ14", optional=True, finite=False
            ),
            **declare_spectra_arrays("", "The spectra of the first design"),
        },
    )

    @property
    def sigma(self) -> Array:
        return np.sqrt(np.einsum("dii->di", self.yield_covariance))

    def to_columns(self) -> dict[str, Any]:
        columns: dict[str, Any] = {}
        for key, strings in zip(self.keys.tolist(), self.choices.T, strict=True):
            try:
                columns[key] = strings.astype(float)
            except ValueError:
                columns[key] = strings
        columns["events"] = self.events
        for suffix, values in (("", self.yields), ("_sigma", self.sigma), ("_bin_error", self.bin_errors)):
            columns |= {name + suffix: column for name, column in zip(self.isotopes, values.T, strict=True)}
        for _, mixing_columns in self._iter_mixing_columns():
            columns |= mixing_columns
        return columns

    def format_tables(self) -> Tables:
        tables = {}
        for title, columns in self._iter_mixing_columns():
            tables[title] = [[*self.keys.tolist(), "Quantity", "Value"]] + [
                [*choices, name, f"{values[index]:.3g}".replace("nan", "none")]
                for index, choices in enumerate(self.choices.tolist())
                for name, values in columns.items()
            ]
        return tables | {
            "Expected errors of the yields (%)": self._format_error_table(self.sigma / abs(self.yields)),
            "Expected error of the median bin (%)": self._format_error_table(self.bin_errors),
        }

    def build_figures(self) -> dict[str, "Figure"]:
        """Return the figure of `plot`, and that of the sterile limits if there are any."""
        from nuctl.plots.analyses import draw_sterile_limits  # imports matplotlib

        figures = super().build_figures()
        if self.sterile_dm2_41_ev2 is not None and self.sterile_limits is not None:
            figures["sterile"] = draw_sterile_limits(
                self.keys.tolist(), self.choices, self.sterile_dm2_41_ev2, self.sterile_limits
            )
        return figures

    def plot(self) -> "Figure":
        """Draw the errors against the first varied setting, or against energy if no setting is varied."""
        from nuctl.plots.analyses import draw_forecast_by_energy, draw_forecast_grid  # imports matplotlib

        if not (keys := self.keys.tolist()):
            return draw_forecast_by_energy(
                self.isotopes, self.edges_mev, self.spectra.sigma / abs(self.value)
            )
        relative_errors = self.sigma / abs(self.yields)
        errors_by_isotope = {self.isotopes[i]: relative_errors[:, i] for i in MEASURED_ISOTOPE_INDICES}
        return draw_forecast_grid(keys, self.choices, self.to_columns()[keys[0]], errors_by_isotope)

    def _iter_mixing_columns(self) -> Iterator[tuple[str, dict[str, Array]]]:
        """Yield the title and the columns of each result on the mixing parameters."""
        for title, template, labels, values in (
            ("Expected errors of the mixing parameters", "{}_sigma", self.mixing_names, self.mixing_sigma),
            (
                "Expected 95% CLs limits",
                "sin2_2theta14_at_{:.6g}_ev2",
                self.sterile_dm2_41_ev2,
                self.sterile_limits,
            ),
        ):
            if labels is not None and values is not None:
                yield title, dict(zip(map(template.format, labels), values.T, strict=True))

    def _format_error_table(self, relative_errors: Array) -> Rows:
        rows = (
            [*choices, f"{event_count:.3g}", *(f"{100 * error:.2f}" for error in errors)]
            for choices, event_count, errors in zip(
                self.choices.tolist(), self.events, relative_errors, strict=True
            )
        )
        return [[*self.keys.tolist(), "New events", *self.isotopes], *rows]


class ForecastInputs(NamedTuple):
    """The datasets and experiments that all designs of a forecast are built from."""

    existing: Sequence[Dataset]
    designs: Sequence[Experiment]  # planned experiments that are not varied
    settings: Experiment  # the varied settings, which also give the priors
    is_design: bool  # whether `settings` also describe a planned experiment
    free_names: Sequence[str] = ()  # mixing parameters
    sterile_dm2_41_ev2: Array | None = None


def build_asimov_dataset(experiment: Experiment, experiment_number: int = 1) -> Dataset:
    """Return the expected counts of `experiment`.

    Datasets with different values of `experiment_number` have independent systematics in a joint fit.
    """
    experiment = experiment.apply_correction_defaults(False)
    reference = build_binned_model(experiment)
    true_spectra = reference.folding(compute_true_curves(experiment, reference))
    time_axis = TimeAxis(False, experiment.sampling.sample_days, "the design")
    transfer, history = build_transfer_and_history(
        experiment, reference.folding, reference.curves, build_planned_history(experiment), time_axis
    )

    def iter_count_slices() -> Iterator[Array]:
        for samples in iter_sample_slices(range(len(history.days)), transfer.nominal[..., 0].size):
            counts = compute_nominal_counts(
                transfer, true_spectra, history[samples].compute_channel_exposure()
            )
            yield np.moveaxis(counts, -1, 0)

    return Dataset(
        CountData(transfer, history, iter_count_slices),
        reference,
        build_priors(experiment.priors, reference),
        {"experiment": experiment.model_dump(mode="json")},
        TrueValues(true_spectra),
        # Simulations have non-negative seeds, so none is identified as a slice of this experiment.
        seed=-experiment_number,
    )


def build_design_grid(settings: Experiment, vary: Mapping[str, Sequence[str]]) -> list[dict[str, str]]:
    """Return the Cartesian product of the TOML values in `vary`, after validating each against `settings`."""
    if not 0 < (design_count := prod(map(len, vary.values()))) <= MAX_DESIGNS:
        raise InputError(f"`vary` gives {design_count:,} designs, but there must be 1 to {MAX_DESIGNS:,}")
    grid = [dict(zip(vary, values, strict=True)) for values in product(*vary.values())]
    for key, values in vary.items():
        for value in values:
            apply_overrides(settings, _format_overrides(grid[0] | {key: value}))
    return grid


def compute_forecast(inputs: ForecastInputs, grid: Sequence[Mapping[str, str]]) -> Forecast:
    """Compute the expected errors for each design in the non-empty `grid`."""
    fixed_datasets = [
        build_asimov_dataset(design, number) for number, design in enumerate(inputs.designs, start=1)
    ]
    first_spectra, rows, mixing_rows = None, [], []
    for overrides in map(_format_overrides, grid):
        try:
            spectra, event_count, mixing_row = _forecast_design(inputs, fixed_datasets, overrides)
        except InputError as error:
            raise InputError(": ".join(filter(None, [", ".join(overrides), str(error)]))) from error
        first_spectra = first_spectra or spectra
        _check_same_isotopes(first_spectra.isotopes, spectra.isotopes)
        integration_matrix = np.kron(np.eye(len(spectra.isotopes)), np.diff(spectra.edges_mev))
        design_yields = integration_matrix @ spectra.value.ravel()
        design_covariance = integration_matrix @ spectra.covariance @ integration_matrix.T
        median_errors = np.median(spectra.sigma / abs(spectra.value), axis=1)
        rows.append((event_count, design_yields, design_covariance, median_errors))
        mixing_rows.append(mixing_row)
    assert first_spectra
    events, yields, yield_covariance, bin_errors = map(np.array, zip(*rows, strict=True))
    mixing_arrays: dict[str, Any] = {
        name: np.array([row[name] for row in mixing_rows]) for name in mixing_rows[0]
    }
    return Forecast(
        first_spectra.edges_mev,
        first_spectra.value,
        first_spectra.covariance,
        isotopes=first_spectra.isotopes,
        keys=np.array(list(grid[0]), str),
        choices=np.array([[value.strip('"') for value in design.values()] for design in grid], str),
        events=events,
        yields=yields,
        yield_covariance=yield_covariance,
        bin_errors=bin_errors,
        mixing_names=np.array(inputs.free_names) if inputs.free_names else None,
        sterile_dm2_41_ev2=inputs.sterile_dm2_41_ev2,
        **mixing_arrays,
    )


def concatenate_forecasts(forecasts: Sequence[Forecast]) -> Forecast:
    """Concatenate the forecasts of consecutive chunks of one grid along the design axis."""
    for forecast in forecasts:
        _check_same_isotopes(forecasts[0].isotopes, forecast.isotopes)
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(forecast, name) for forecast in forecasts])
        for name, entry in Forecast.FORMAT.entries.items()
        if entry.axes.startswith("design") and getattr(forecasts[0], name) is not None
    }
    return replace(forecasts[0], **arrays)


def _format_overrides(design: Mapping[str, str]) -> list[str]:
    return [f"{key}={value}" for key, value in design.items()]


def _check_same_isotopes(expected: Isotopes, actual: Isotopes) -> None:
    if actual != expected:
        raise InputError(
            f"`vary` gives designs with different isotopes ({', '.join(expected)} and {', '.join(actual)}); "
            "run one forecast for each set of isotopes"
        )


def _forecast_design(
    inputs: ForecastInputs, fixed_datasets: Sequence[Dataset], overrides: Sequence[str]
) -> tuple[Spectra, float, dict[str, Array]]:
    """Return one design's spectra with their covariance, its planned events, and `_forecast_mixing`."""
    settings, planned_datasets = apply_overrides(inputs.settings, overrides), list(fixed_datasets)
    if inputs.is_design:
        planned_datasets.append(build_asimov_dataset(settings, len(fixed_datasets) + 1))
    datasets = [*inputs.existing, *planned_datasets]
    problem = build_problem(datasets, ResolvedFitOptions(method="chi2"), settings)
    check_separation(problem)
    mixing_row = _forecast_mixing(inputs, datasets, problem, settings)
    problem = fit_fast_oscillation(problem)
    is_rebinned = problem.datasets[0].response is not None
    if inputs.existing or is_rebinned or planned_datasets[0].isotopes != problem.isotopes:
        linearization_spectra, _, minimum = fit_data(problem)
    else:  # the simulated truth is in the parameter space of the fit, so no minimization is needed
        linearization_spectra = np.asarray(planned_datasets[0].truth.spectra)
        minimum = np.pad(linearization_spectra.ravel(), (0, len(problem.pulls)))
    solver = Solver(problem, Schedule.build_default(problem), linearization_spectra, minimum)
    spectra_slice = solver.likelihood.block_slices["spectra"]
    linear_covariance = solver.fitter.covariance[spectra_slice, spectra_slice]
    spectra = Spectra(
        problem.reference.edges_mev,
        solver.likelihood.extract_spectra(minimum),
        linear_covariance + compute_product_covariance(solver, linear_covariance),
        isotopes=problem.isotopes,
    )
    event_count = sum(dataset.data.values.sum() for dataset in problem.datasets[len(inputs.existing) :])
    return spectra, event_count, mixing_row


def _forecast_mixing(
    inputs: ForecastInputs, datasets: Sequence[Dataset], problem: Problem, settings: Experiment
) -> dict[str, Array]:
    """Return one design's rows of the fields `mixing_sigma` and `sterile_limits`, if they are requested."""
    row, names = {}, inputs.free_names
    if names:
        row["mixing_sigma"] = compute_mixing_errors(datasets, problem, settings, names)
    if (splittings_ev2 := inputs.sterile_dm2_41_ev2) is not None:
        row["sterile_limits"] = compute_sterile_limits(datasets, problem, settings, names, splittings_ev2)
    return row
