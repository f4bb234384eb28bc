"""The result of an evaluation: draws of the independent yields, and the fit diagnostics."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nuctl.arrays import Array, build_interpolation_matrix, ensure_list
from nuctl.errors import InputError
from nuctl.formats.display import TableDisplayMixin, Tables, format_dataframe_rows
from nuctl.formats.files import PathLike, validate_output_paths
from nuctl.formats.records import RecordLayout
from nuctl.migrations.yields.format_1 import read_frozen_model
from nuctl.nuclear.neutron_spectra import NeutronSpectrum, read_neutron_spectrum
from nuctl.nuclear.nuclides import MAX_ENERGY_MEV, THERMAL_MEV
from nuctl.statistics.convergence import Convergence
from nuctl.threads import limit_blas_threads
from nuctl.yields import storage
from nuctl.yields.evaluation import Evaluation
from nuctl.yields.inference.error_model import OUTLIER_PULL
from nuctl.yields.model.energies import compute_spectrum_weights
from nuctl.yields.omissions import summarize_omissions
from nuctl.yields.results import paper_checks
from nuctl.yields.results.experiments import build_experiment_table, build_point_table
from nuctl.yields.results.prediction import YieldPrediction, get_variant_label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_PREDICTION_COUNT = 100  # energies plus spectra
MAX_EXTRAPOLATED_FRACTION = 0.01  # of a spectrum's fissions
OVERVIEW_ENERGIES_MEV = (0, 3, 8, 14)
READ_BATCH_SIZE = 100  # draws
# The DataFrame fields of a FitReport, by the key prefix of their stored columns.
_TABLE_FIELD_BY_PREFIX = {"fitted": "fitted", "experiment": "experiment", "width": "width", "noise": "noise"}


@dataclass(frozen=True)
class FitReport:
    """The diagnostics of a fit. `storage.POSTERIOR` describes the fields and the table columns."""

    fitted: pd.DataFrame
    experiment: pd.DataFrame
    width: pd.DataFrame
    noise: pd.DataFrame
    losses: Array
    acceptance: Array
    divergences: Array
    gradients: Array
    r_hat: float
    effective_samples: float
    disagreement: float


_REPORT_LAYOUT = RecordLayout(FitReport, storage.REPORT_SPECS)


@dataclass(frozen=True, repr=False)
class Posterior(TableDisplayMixin):
    """Draws of every independent yield as a function of energy. It also represents a prior's draws.

    Attributes:
        evaluation: The prior, libraries, decay data and data points.
        energy_mev: The knots, and a few energies for extrapolation, in MeV.
        draws: Yields per fission [draw, energy, state], for `energy_mev` and `evaluation.states`.
        report: The fit diagnostics, or None for a prior.
        settings: The options of the fit.
        compute_central_yields: For a prior, maps energies to central yields [1, energy, state]. If None, the
            central value is the mean of `draws`.
        compute_exact_draws: For format 1.0, maps energies to draws, which replace interpolation outside the
            training range.
    """

    evaluation: Evaluation
    energy_mev: Array
    draws: Array
    report: FitReport | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    compute_central_yields: Callable[[Array], Array] | None = None
    compute_exact_draws: Callable[[Array], Array] | None = None

    @property
    def label(self) -> str:
        """The name of the variant, such as "informed", "uninformed" or "prior"."""
        return get_variant_label(self.settings)

    @limit_blas_threads
    def predict(
        self,
        energy_mev: Sequence[float] | Array | float = (),
        *,
        spectra: Sequence[PathLike | pd.DataFrame] | PathLike | pd.DataFrame = (),
        extrapolate: bool = False,
    ) -> YieldPrediction:
        """Predict yields at single neutron energies and in neutron spectra.

        Args:
            energy_mev: Incident neutron energies in MeV. They are sorted, and duplicates are removed.
            spectra: Neutron spectra, each "fission", "fast", a table's path or a DataFrame.
            extrapolate: Allow energies outside the training range.

        Returns:
            A prediction with one column per energy, followed by one per spectrum.

        Raises:
            InputError: If an energy or a spectrum is invalid or out of range, or there are over 100.
        """
        neutron_spectra = [
            read_neutron_spectrum(source, self.evaluation.target) for source in ensure_list(spectra)
        ]
        energy_mev = _parse_energies(energy_mev, len(neutron_spectra))
        if not extrapolate:
            self._validate_training_range(energy_mev, neutron_spectra)
        table_mev, draws = self.energy_mev, self.draws
        extra_mev = np.setdiff1d(energy_mev[self._is_outside_training_range(energy_mev)], table_mev)
        if self.compute_exact_draws and extra_mev.size:
            indices = np.searchsorted(table_mev, extra_mev)
            table_mev = np.insert(table_mev, indices, extra_mev)
            draws = np.insert(draws, indices, self.compute_exact_draws(extra_mev), 1)
        spectrum_weights = [compute_spectrum_weights(spectrum, table_mev) for spectrum in neutron_spectra]
        knot_weights = np.vstack([build_interpolation_matrix(energy_mev, table_mev), *spectrum_weights])
        if self.compute_central_yields:
            central_yields = self.compute_central_yields(table_mev)[0]
        else:
            central_yields = draws.mean(axis=0, dtype=float)
        return YieldPrediction(
            energy_mev=np.append(energy_mev, [spectrum.mean_mev for spectrum in neutron_spectra]),
            spectrum=np.array([""] * len(energy_mev) + [spectrum.name for spectrum in neutron_spectra]),
            evaluation=self.evaluation,
            settings=self.settings,
            independent=(knot_weights @ central_yields).T,
            knot_draws=draws,
            knot_weights=knot_weights,
        )

    @cached_property
    def knot_prediction(self) -> YieldPrediction:
        """The prediction at the knots of the training range."""
        return self.predict(self.evaluation.knots_mev)

    @cached_property
    def overview_prediction(self) -> YieldPrediction:
        """The prediction at OVERVIEW_ENERGIES_MEV, clipped to the training range."""
        knots_mev = self.evaluation.knots_mev
        return self.predict(np.clip(OVERVIEW_ENERGIES_MEV, knots_mev[0], knots_mev[-1]))

    @cached_property
    def points(self) -> pd.DataFrame:
        """One row per measurement, with its fitted value, noise, pull and outlier flag."""
        return build_point_table(self.evaluation, self._get_report().fitted)

    @cached_property
    def experiments(self) -> pd.DataFrame:
        """One row per experiment, with its normalisation, noise, pull statistics and outlier count."""
        return build_experiment_table(self.points, self._get_report().experiment)

    def select_entries(self, entries: Sequence[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the rows of `experiments` and of `points` for `entries`, or all rows if it is empty."""
        experiments, points = self.experiments, self.points
        if not len(self._get_report().experiment):
            cause = (
                "format 1.0 stored no pulls; fit again" if len(points) else "it was fitted to no measurements"
            )
            raise InputError(f"the posterior has no experiment diagnostics: {cause}")
        if unknown_entries := set(entries) - set(experiments.entry):
            raise InputError(f"the posterior has no measurement with the entry '{min(unknown_entries)}'")
        selected = entries or experiments.entry
        return experiments[experiments.entry.isin(selected)], points[points.entry.isin(selected)]

    def to_dataframe(self) -> pd.DataFrame:
        """Return the independent and cumulative yields per fission at every knot."""
        return self.knot_prediction.to_dataframe()

    def plot(self, entry: str | None = None) -> "Figure":
        """Plot the mass and charge yields or, if `entry` is given, the pulls of that experiment."""
        if entry is None:
            return self.overview_prediction.plot()
        from nuctl.plots.experiments import draw_experiment

        experiments, points = self.select_entries([str(entry)])
        return draw_experiment(experiments.iloc[0], points, OUTLIER_PULL)

    def format_tables(self) -> Tables:
        """Format the results by energy and, after a fit, the diagnostics. Empty tables are dropped."""
        frames = {"Results by energy": paper_checks.tabulate_by_energy(self.knot_prediction)}
        if self.report:
            suspects = self.experiments.query("remark != ''")[["entry", "points", "outliers", "remark"]]
            frames |= {
                "Diagnostics": pd.DataFrame(self._collect_diagnostics().items(), columns=["check", "value"]),
                "Suspect experiments": suspects,
                "Distance from the libraries": paper_checks.tabulate_library_distances(self.knot_prediction),
                "Losses": paper_checks.tabulate_losses(self.knot_prediction),
                "Learned noise": self.report.noise,
                "Prior widths": self.report.width.query("parameters > 0"),
                "Left out": summarize_omissions(self.evaluation.omitted),
            }
        return {title: format_dataframe_rows(frame) for title, frame in frames.items() if len(frame)}

    def save(self, path: PathLike, *, force: bool = False) -> Path:
        """Write the posterior to the HDF5 file `path`, and return the path. `force` allows overwriting."""
        validate_output_paths(path, force=force)
        report = self._get_report()
        arrays = storage.serialize_evaluation(self.evaluation) | _REPORT_LAYOUT.serialize(report)
        for prefix, field_name in _TABLE_FIELD_BY_PREFIX.items():
            arrays |= storage.serialize_frame(prefix, getattr(report, field_name))
        arrays |= {"draw_energy_MeV": self.energy_mev, "draws": self.draws}
        storage.POSTERIOR.write(Path(path), arrays, settings=self.settings, seed=self.settings.get("seed"))
        return Path(path)

    def _get_report(self) -> FitReport:
        """Return `report`. Raise InputError for a prior, which has none."""
        if self.report is None:
            raise InputError("this record is a prior, so it has no fit report; call fit first")
        return self.report

    def _collect_diagnostics(self) -> dict[str, Any]:
        """Return the sampler and outlier diagnostics by display label."""
        report, is_fitted = self._get_report(), self.evaluation.points.weight > 0
        failures = Convergence(report.r_hat, report.effective_samples).describe_failures()
        return {
            "variant": self.label,
            "chains × draws": f"{len(report.acceptance)} × {self.settings.get('draws')}",
            "chains agree": "NO" if failures else "yes",
            "largest R-hat": report.r_hat,
            "smallest effective sample size": np.round(report.effective_samples),
            "scatter of the chains' mean yields (%)": 100 * report.disagreement,
            "acceptance": report.acceptance.mean(),
            "divergences": report.divergences.sum(),
            "points fitted": is_fitted.sum(),
            "outliers discounted": (is_fitted & (report.fitted.discount < 1)).sum(),
        }

    def _is_outside_training_range(self, energy_mev: Array) -> Array:
        """Return the mask of the energies outside the knot range. Sub-thermal energies count as thermal."""
        low_mev, high_mev = self.evaluation.knots_mev[[0, -1]]
        return (energy_mev.clip(THERMAL_MEV) < low_mev) | (energy_mev > high_mev)

    def _validate_training_range(self, energy_mev: Array, spectra: list[NeutronSpectrum]) -> None:
        """Raise InputError if an energy, or over MAX_EXTRAPOLATED_FRACTION of a spectrum, is out of range."""
        subjects = [
            f"{energy:g} MeV is" for energy in energy_mev[self._is_outside_training_range(energy_mev)]
        ]
        for spectrum in spectra:
            fraction = spectrum.fission_fractions @ self._is_outside_training_range(spectrum.energy_mev)
            if fraction > MAX_EXTRAPOLATED_FRACTION:
                subjects.append(f"{fraction:.0%} of the fissions in the spectrum {spectrum.name} are")
        if subjects:
            low_mev, high_mev = self.evaluation.knots_mev[[0, -1]]
            raise InputError(
                f"{subjects[0]} outside the training range of {low_mev:g} to {high_mev:g} MeV; "
                "pass `extrapolate=True` to allow it"
            )


def _parse_energies(raw_energies: Any, spectrum_count: int) -> Array:
    """Convert `raw_energies` to sorted unique energies in MeV, and validate their count and range."""
    try:
        energy_mev = np.unique(np.asarray(raw_energies, float))
    except TypeError, ValueError:
        raise InputError(f"the energies are {raw_energies!r}, but must be numbers in MeV") from None
    if not 0 < (count := len(energy_mev) + spectrum_count) <= MAX_PREDICTION_COUNT:
        raise InputError(
            f"{count} energies or spectra are given, but there must be 1 to {MAX_PREDICTION_COUNT}"
        )
    for energy in energy_mev:
        if not 0 <= energy <= MAX_ENERGY_MEV:
            raise InputError(f"the energy is {energy:g} MeV, but must be from 0 to {MAX_ENERGY_MEV:g}")
    return energy_mev


@limit_blas_threads
def read_posterior(path: PathLike) -> Posterior:
    """Read a posterior file of any released format. Raise InputError if its arrays are inconsistent."""
    with storage.POSTERIOR.open(Path(path)) as file:
        evaluation, energy_mev = storage.read_evaluation(file), file["draw_energy_MeV"]
        if (draw_count := file.axis_lengths["draw"]) < 2:
            raise InputError(f"{file.path}: array 'draws' has {draw_count} draws, but must have at least 2")
        if not all(np.diff(energy_mev) > 0):
            raise InputError(f"{file.path}: array 'draw_energy_MeV' must be strictly increasing")
        batches = (slice(start, start + READ_BATCH_SIZE) for start in range(0, draw_count, READ_BATCH_SIZE))
        draws = np.concatenate([file.read("draws", rows) for rows in batches])
        tables = {name: storage.read_frame(file, prefix) for prefix, name in _TABLE_FIELD_BY_PREFIX.items()}
        report = _REPORT_LAYOUT.read(file, **tables)
        frozen_model = read_frozen_model(file)
    compute_exact_draws = frozen_model.compute_draws if frozen_model else None
    return Posterior(
        evaluation, energy_mev, draws, report, file.settings, compute_exact_draws=compute_exact_draws
    )
