"""Eq. 1, third line: yields at any energy or in any spectrum, with their draws."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.display import TableDisplayMixin, Tables, format_dataframe_rows
from nuctl.formats.files import PathLike, validate_output_paths
from nuctl.nuclear.nuclides import get_charge, get_isomer, get_mass_number
from nuctl.yields.evaluation import Evaluation
from nuctl.yields.model.groups import build_sum_matrix, sum_by_group
from nuctl.yields.results.scatter import compute_measurement_intervals
from nuctl.yields.storage import PREDICTION, get_model_settings

if TYPE_CHECKING:
    from matplotlib.figure import Figure

KINDS = ("independent", "cumulative")
MAX_COVARIANCE_ENERGY_COUNT = 10
DISPLAYED_YIELD_COUNT = 3  # per energy
MAX_PLOTTED_ENERGY_COUNT = 6
ENERGY_MATCH_TOLERANCE_MEV = 0.15  # for plotting data beside a prediction
_NUMBER_GETTERS = {"mass": get_mass_number, "charge": get_charge}


class YieldBand(NamedTuple):
    """Summary statistics of yields per fission. Each array is [quantity, energy].

    Attributes:
        value: The central value.
        uncertainty: The standard deviation.
        low95: The 2.5% quantile.
        high95: The 97.5% quantile.
    """

    value: Array
    uncertainty: Array
    low95: Array
    high95: Array

    @classmethod
    def from_draws(cls, value: Array, get_draws: Callable[[int], Array]) -> Self:
        """Summarise draws about `value`. `get_draws(column)` returns [quantity, draw] for one energy."""
        statistics = [
            [draws.std(axis=1, ddof=1), *np.quantile(draws, [0.025, 0.975], axis=1)]
            for draws in map(get_draws, range(value.shape[1]))
        ]
        return cls(value, *np.stack(statistics, axis=-1))


@dataclass(frozen=True, repr=False)
class YieldPredictionBase(TableDisplayMixin):
    """Yields per fission, with one column per energy followed by one per spectrum.

    Attributes:
        energy_mev: Each column's energy in MeV; for a spectrum, the mean over its fissions.
        spectrum: Each column's spectrum name, or ''.
    """

    energy_mev: Array
    spectrum: Array

    def compute_bands(self) -> dict[str, tuple[Array, YieldBand]]:
        """Return the states and the band of the "independent" and of the "cumulative" yields."""
        raise NotImplementedError

    def get_independent_draws(self, column: int) -> Array:
        """Return the independent yields [state, draw] of one column."""
        raise NotImplementedError

    @cached_property
    def _bands(self) -> dict[str, tuple[Array, YieldBand]]:
        return self.compute_bands()

    def sums(self, kind: str) -> tuple[Array, YieldBand]:
        """Sum the independent yields by mass number or by charge.

        Args:
            kind: "mass" or "charge", in any letter case.

        Returns:
            The sorted values of A or Z, and their band [number, energy].

        Raises:
            InputError: If `kind` is neither.
        """
        if (get_number := _NUMBER_GETTERS.get(str(kind).lower())) is None:
            raise InputError(f"`kind` is '{kind}', but must be mass or charge")
        states, band = self._bands["independent"]
        numbers, group_indices = np.unique(get_number(states), return_inverse=True)
        matrix = build_sum_matrix(group_indices)
        return numbers, YieldBand.from_draws(
            matrix @ band.value, lambda column: matrix @ self.get_independent_draws(column)
        )

    @cached_property
    def table(self) -> pd.DataFrame:
        """The independent and cumulative yields per fission, with one row per kind, energy and state.

        The columns measured_low68 to measured_high95 bound a new measurement, and the others the true yield.
        """
        frames = []
        for kind, (states, band) in self._bands.items():
            labels = {"Z": get_charge(states), "A": get_mass_number(states), "isomer": get_isomer(states)}
            frames.append(self._tabulate_band(labels, kind, band))
        table = pd.concat(frames, ignore_index=True)
        return table.join(compute_measurement_intervals(table))

    @cached_property
    def sums_table(self) -> pd.DataFrame:
        """The mass and charge yields per fission. The column `number` is A or Z."""
        sums = {kind: self.sums(kind) for kind in _NUMBER_GETTERS}
        frames = [
            self._tabulate_band({"number": numbers}, kind, band) for kind, (numbers, band) in sums.items()
        ]
        return pd.concat(frames, ignore_index=True)

    @property
    def plotted_columns(self) -> Array:
        """The indices of at most MAX_PLOTTED_ENERGY_COUNT evenly spaced columns."""
        indices = np.linspace(0, len(self.energy_mev) - 1, MAX_PLOTTED_ENERGY_COUNT)
        return np.unique(indices.round().astype(int))

    def format_column_label(self, column: int) -> str:
        """Format the energy or the spectrum name of `column` for a legend."""
        if self.spectrum[column]:
            return f"{self.spectrum[column]} spectrum"
        return "thermal" if self.energy_mev[column] < 1e-6 else f"{self.energy_mev[column]:g} MeV"

    def matches_column(self, column: int, energy_mev: Array, spectrum_names: Array) -> Array:
        """Return the mask of the data that have the spectrum of `column` or, without one, its energy."""
        name = self.spectrum[column]
        is_near = abs(energy_mev - self.energy_mev[column]) < ENERGY_MATCH_TOLERANCE_MEV
        return (spectrum_names == name) & (is_near | bool(name))

    def to_dataframe(self) -> pd.DataFrame:
        """Return a copy of `table`."""
        return self.table.copy()

    def plot(self) -> "Figure":
        """Plot the mass and charge yields with 95% bands, and any library set at the same energy."""
        from nuctl.plots.yields import BandSeries, PointSeries, draw_mass_and_charge

        curves_by_kind: dict[str, list[tuple[BandSeries, PointSeries | None]]] = {}
        for kind in _NUMBER_GETTERS:
            numbers, band = self.sums(kind)
            curves_by_kind[kind] = []
            for column in self.plotted_columns:
                label = self.format_column_label(column)
                series = BandSeries(
                    label, numbers, band.value[:, column], band.low95[:, column], band.high95[:, column]
                )
                library_series = None
                if library := self._sum_matching_library(kind, column):
                    library_name, library_yields = library
                    library_series = PointSeries(f"{library_name}, {label}", numbers, library_yields[numbers])
                curves_by_kind[kind].append((series, library_series))
        return draw_mass_and_charge(curves_by_kind["mass"], curves_by_kind["charge"])

    def format_tables(self) -> Tables:
        """Format the largest independent yields at each energy."""
        rows = self.table.query("kind == 'independent'").filter(regex="^(?!kind|uncertainty|measured_)")
        by_energy = rows.sort_values(["energy_MeV", "yield"], ascending=[True, False]).groupby("energy_MeV")
        largest_rows = by_energy.head(DISPLAYED_YIELD_COUNT)
        return {"Largest independent yields, per fission": format_dataframe_rows(largest_rows)}

    def _sum_matching_library(self, kind: str, column: int) -> tuple[str, Array] | None:
        """Return the name and yields, indexed by A or Z, of a library set matching `column`, if any."""
        return None

    def _tabulate_band(self, labels: dict[str, Array], kind: str, band: YieldBand) -> pd.DataFrame:
        """Convert `band` to a long table. `labels` are the columns that identify each quantity."""
        columns: dict[str, Any] = {
            name: np.tile(values, len(self.energy_mev)) for name, values in labels.items()
        }
        columns |= {"energy_MeV": np.repeat(self.energy_mev, len(band.value)), "kind": kind}
        columns["yield"] = band.value.T.ravel()
        columns |= {name: getattr(band, name).T.ravel() for name in ("low95", "high95", "uncertainty")}
        if any(self.spectrum):
            columns["spectrum"] = np.repeat(self.spectrum, len(band.value))
        return pd.DataFrame(columns)


@dataclass(frozen=True, repr=False)
class YieldPrediction(YieldPredictionBase):
    """The result of `Posterior.predict`. Every quantity is a matrix times the independent yields.

    Attributes:
        energy_mev: Each column's energy in MeV; for a spectrum, the mean over its fissions.
        spectrum: Each column's spectrum name, or ''.
        evaluation: The posterior's evaluation, whose `states` label the independent yields.
        settings: The posterior's settings.
        independent: The central independent yields per fission [state, column].
        knot_draws: The posterior's draws [draw, knot, state].
        knot_weights: The interpolation weights [column, knot].
    """

    evaluation: Evaluation
    settings: dict[str, Any]
    independent: Array
    knot_draws: Array
    knot_weights: Array

    def get_independent_draws(self, column: int) -> Array:
        """Return the independent yields [state, draw], interpolated to `column`."""
        weights = self.knot_weights[column]
        return np.einsum("k,dks->sd", weights[weights > 0], self.knot_draws[:, weights > 0])

    def draws(self, matrix: sparse.csr_array, column: int) -> Array:
        """Compute draws of linear functions of the independent yields.

        Args:
            matrix: The coefficients [quantity, state], with the states of the independent rows of `table`.
            column: The index into `energy_mev`.

        Returns:
            The draws [quantity, draw].
        """
        return matrix @ self.get_independent_draws(column)

    def compute_band(self, matrix: sparse.csr_array) -> YieldBand:
        """Compute the band of the linear functions `matrix` [quantity, state]."""
        return YieldBand.from_draws(matrix @ self.independent, lambda column: self.draws(matrix, column))

    def compute_bands(self) -> dict[str, tuple[Array, YieldBand]]:
        """Return the states and the band of each kind of yield."""
        return {
            kind: (states, self.compute_band(matrix)) for kind, (states, matrix) in self.kind_matrices.items()
        }

    @property
    def kind_matrices(self) -> dict[str, tuple[Array, sparse.csr_array]]:
        """For each kind of yield, its states and the matrix that maps the independent yields to them."""
        conversion = self.evaluation.conversion
        identity = sparse.eye_array(len(conversion.initial_states), format="csr")
        return {
            "independent": (conversion.initial_states, identity),
            "cumulative": (conversion.states, conversion.cumulative_matrix),
        }

    def save(self, path: PathLike, *, force: bool = False, commands: Any = ()) -> Path:
        """Write the means, covariances and draws to an HDF5 file.

        Args:
            path: The output path, which is also returned.
            force: Allow overwriting.
            commands: Commands to append to the provenance of the posterior.

        Raises:
            InputError: If `path` exists without `force`, or the prediction has more than 10 columns.
        """
        validate_output_paths(path, force=force)
        validate_covariance_energy_count(path, len(self.energy_mev))
        arrays = {"energy_MeV": self.energy_mev, "spectrum": self.spectrum}
        for kind, (states, matrix) in self.kind_matrices.items():
            column_draws = [self.draws(matrix, column) for column in range(len(self.energy_mev))]
            arrays |= {
                f"{kind}_states": states,
                f"{kind}_yield": (matrix @ self.independent).T,
                f"{kind}_covariance": np.array([np.cov(draws) for draws in column_draws]),
                f"{kind}_draws": np.array([draws.T for draws in column_draws]),
            }
        provenance = {"commands": [*self.settings.get("commands", []), *commands]}
        PREDICTION.write(
            Path(path), arrays, settings=get_model_settings(self.evaluation.pretrained) | provenance
        )
        return Path(path)

    def _sum_matching_library(self, kind: str, column: int) -> tuple[str, Array] | None:
        """Return the name and the summed yields of the first library set that matches `column`, if any."""
        sets = self.evaluation.library_sets
        rows = np.flatnonzero(self.matches_column(column, sets.energy_mev, sets.spectrum))
        if not rows.size:
            return None
        return sets.name[rows[0]], sum_by_group(
            sets.value[rows[0]], _NUMBER_GETTERS[kind](self.evaluation.states)
        )


@dataclass(frozen=True, repr=False)
class SavedPrediction(YieldPredictionBase):
    """A prediction read from a file. Index it by array key, such as `prediction["independent_draws"]`.

    Attributes:
        arrays: The file's arrays by key.
        settings: The file's settings.
    """

    arrays: dict[str, Array]
    settings: dict[str, Any]

    def __getitem__(self, key: str) -> Array:
        return self.arrays[key]

    def get_independent_draws(self, column: int) -> Array:
        """Return the stored independent yields [state, draw] of `column`."""
        return self["independent_draws"][column].T

    def compute_bands(self) -> dict[str, tuple[Array, YieldBand]]:
        """Return the states and the band of each kind of yield, from the stored draws."""

        def compute_band(kind: str) -> YieldBand:
            return YieldBand.from_draws(
                self[f"{kind}_yield"].T, lambda column: self[f"{kind}_draws"][column].T
            )

        return {kind: (self[f"{kind}_states"], compute_band(kind)) for kind in KINDS}

    def save(self, path: PathLike, *, force: bool = False) -> Path:
        """Write the arrays to the HDF5 file `path`, and return the path. `force` allows overwriting."""
        validate_output_paths(path, force=force)
        PREDICTION.write(Path(path), self.arrays, settings=self.settings)
        return Path(path)


def get_variant_label(settings: Mapping[str, Any]) -> str:
    """Return the variant recorded in a posterior's `settings`, or "prior" if there is none."""
    return str(settings.get("variant", "prior"))


def validate_covariance_energy_count(path: PathLike, energy_count: int) -> None:
    """Raise InputError if `energy_count` covariance matrices are too many to write to `path`."""
    if energy_count > MAX_COVARIANCE_ENERGY_COUNT:
        raise InputError(
            f"{path}: covariances are written for at most {MAX_COVARIANCE_ENERGY_COUNT} energies or spectra, "
            f"but {energy_count} are requested"
        )


def read_prediction(path: PathLike) -> SavedPrediction:
    """Read a file written by `YieldPrediction.save`."""
    with PREDICTION.open(Path(path)) as file:
        arrays = {key: file[key] for key in PREDICTION.entries if key in file}
    spectrum_names = arrays.get("spectrum", np.full(len(arrays["energy_MeV"]), ""))
    return SavedPrediction(arrays["energy_MeV"], spectrum_names, arrays, file.settings)
