"""Binned spectra with their covariance: the one record for priors, flux models, measurements and results."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.display import TableDisplayMixin, Tables, format_with_uncertainty
from nuctl.formats.files import PathLike, validate_output_paths
from nuctl.formats.hdf5 import ArraySpec, FileReader, Format
from nuctl.spectra.isotopes import (
    ISOTOPE_SPECS,
    MAIN_ISOTOPES,
    Isotopes,
    expand_to_isotopes,
    get_isotope_index,
    read_isotopes,
    reindex_isotopes,
    serialize_isotopes,
    validate_isotope_axis,
)

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

YIELD = "1e-43 cm²/fission"
SPECTRUM = f"{YIELD}/MeV"
SPECTRUM_SQUARED = f"({SPECTRUM})²"
MAX_BINS = 600
MAX_SMEARING_CONDITION = 1e8  # above it, rounding errors dominate the unsmeared covariance


class Measurement(NamedTuple):
    """A value and its standard deviation."""

    value: float
    sigma: float

    @property
    def significance(self) -> float:
        """The value in units of its standard deviation."""
        return self.value / self.sigma

    def __str__(self) -> str:
        return format_with_uncertainty(self.value, self.sigma)


@dataclass(frozen=True, repr=False, eq=False)
class Spectrum(TableDisplayMixin):
    """One binned spectrum.

    Attributes:
        edges_mev: The bin edges.
        value: The mean in each bin, in `unit`.
        covariance: The covariance [bin, bin] of `value`.
        unit: The unit of `value`.
    """

    edges_mev: Array
    value: Array
    covariance: Array
    unit: str = SPECTRUM

    @property
    def sigma(self) -> Array:
        """The standard deviation of each bin."""
        return np.sqrt(np.diag(self.covariance))

    @property
    def integral(self) -> Measurement:
        """The integral over all bins, with its standard deviation."""
        widths_mev = np.diff(self.edges_mev)
        variance = widths_mev @ self.covariance @ widths_mev
        return Measurement(float(self.value @ widths_mev), float(np.sqrt(variance)))

    def to_dataframe(self) -> "pd.DataFrame":
        """Return a table with one row per bin."""
        import pandas as pd  # slow to import

        edges = {"e_low_mev": self.edges_mev[:-1], "e_high_mev": self.edges_mev[1:]}
        return pd.DataFrame(edges | {"value": self.value, "sigma": self.sigma})

    def plot(self) -> "Figure":
        """Plot the spectrum with its 1σ band."""
        from nuctl.plots.spectra import plot_spectra

        return plot_spectra(self.edges_mev, {"": (self.value, self.sigma)}, self.unit)

    def format_tables(self) -> Tables:
        rows = (
            [label, format_with_uncertainty(value, sigma)]
            for label, value, sigma in zip(
                format_bin_labels(self.edges_mev), self.value, self.sigma, strict=True
            )
        )
        return {f"Integral {self.integral}": [["Energy (MeV)", self.unit], *rows]}


@dataclass(frozen=True, repr=False, eq=False)
class Spectra(TableDisplayMixin):
    """The binned spectra of all isotopes. `spectra["U235"]` returns one `Spectrum`.

    Used as a prior or a measurement, it does not constrain a bin whose variance is zero.

    Attributes:
        edges_mev: The bin edges.
        value: The mean in each bin, as [isotope, bin], in `unit`.
        covariance: The covariance of `value.ravel()`.
        unit: The unit of `value`.
        isotopes: U235, U238, Pu239 and Pu241, optionally followed by Pu240, U233 and other targets.
        smearing: If the spectra are regularised, they estimate this matrix times the flattened true ones.
    """

    edges_mev: Array
    value: Array
    covariance: Array
    unit: str = field(default=SPECTRUM, kw_only=True)
    isotopes: Isotopes = field(default=MAIN_ISOTOPES, kw_only=True)
    smearing: Array | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        matrix_names = ("covariance",) if self.smearing is None else ("covariance", "smearing")
        for name in ("edges_mev", "value", *matrix_names):
            try:
                object.__setattr__(self, name, np.asarray(getattr(self, name), float))
            except (TypeError, ValueError) as error:
                raise InputError(f"spectra: {name} must be an array of numbers") from error
        isotopes = validate_isotope_axis(self.isotopes, "spectra: isotopes", allow_other_targets=True)
        object.__setattr__(self, "isotopes", isotopes)
        isotope_count, bin_count = len(self.isotopes), self.edges_mev.size - 1
        if self.edges_mev.ndim != 1 or bin_count < 1 or not (np.diff(self.edges_mev) > 0).all():
            raise InputError("spectra: edges_mev must be two or more energies, each above the one before")
        shapes = {"value": (isotope_count, bin_count)}
        shapes |= dict.fromkeys(matrix_names, (isotope_count * bin_count,) * 2)
        for name, shape in shapes.items():
            if (array := getattr(self, name)).shape != shape or not np.isfinite(array).all():
                raise InputError(
                    f"spectra: {name} has shape {array.shape}, but must be {shape} finite numbers"
                )

    def __getitem__(self, isotope: str) -> Spectrum:
        return self.combine(np.eye(len(self.isotopes))[get_isotope_index(isotope, self.isotopes)])

    @property
    def bins(self) -> int:
        """The number of bins."""
        return self.value.shape[1]

    @property
    def sigma(self) -> Array:
        """The standard deviations, as [isotope, bin]."""
        return np.sqrt(np.diag(self.covariance)).reshape(self.value.shape)

    @property
    def has_variance(self) -> Array:
        """The mask [isotope, bin] of the bins with nonzero variance."""
        return self.sigma > 0

    def combine(self, weights: Array | Sequence[float]) -> Spectrum:
        """Return the weighted sum over isotopes, such as the spectrum of a fuel.

        Args:
            weights: One weight per isotope, such as fission fractions. With only four, any further
                isotope has zero weight.
        """
        weights = expand_to_isotopes(weights, self.isotopes, "`weights`")
        blocks = self.covariance.reshape(*self.value.shape, *self.value.shape)
        covariance = np.einsum("i,ibjc,j->bc", weights, blocks, weights)
        return Spectrum(self.edges_mev, weights @ self.value, covariance, self.unit)

    def apply_linear_map(self, matrix: Array, edges_mev: Array) -> Spectra:
        """Apply `matrix` [isotope, new bin, bin], such as a response. `edges_mev` are the new bins' edges."""
        value = np.einsum("ieb,ib->ie", matrix, self.value)
        covariance = map_covariance(matrix, self.covariance)
        return Spectra(edges_mev, value, covariance, unit=self.unit, isotopes=self.isotopes)

    def apply_flat_map(self, matrix: Array, edges_mev: Array) -> Spectra:
        """Apply `matrix` [isotope × new bin, isotope × bin], which may mix the isotopes."""
        value = (matrix @ self.value.ravel()).reshape(len(self.isotopes), -1)
        covariance = matrix @ self.covariance @ matrix.T
        return Spectra(
            edges_mev, value, (covariance + covariance.T) / 2, unit=self.unit, isotopes=self.isotopes
        )

    def remove_smearing(self) -> Spectra:
        """Return the unregularised spectra. Raise InputError if `smearing` is numerically singular."""
        if self.smearing is None:
            return self
        scale = self.sigma.ravel()
        if not scale.all() or np.linalg.cond(self.smearing * scale / scale[:, None]) > MAX_SMEARING_CONDITION:
            raise InputError(
                "the smearing of the spectra cannot be inverted; fit their datasets jointly with the new data"
            )
        return self.apply_flat_map(np.linalg.inv(self.smearing), self.edges_mev)

    def select_isotopes(self, isotopes: Isotopes) -> Spectra:
        """Return plain spectra with the axis `isotopes`. An added isotope has zero value and variance."""
        value = reindex_isotopes(self.value, self.isotopes, isotopes)
        covariance = reindex_covariance(self.covariance, self.isotopes, isotopes)
        return Spectra(self.edges_mev, value, covariance, unit=self.unit, isotopes=isotopes)

    def to_dataframe(self) -> "pd.DataFrame":
        """Return a table with one row per isotope and bin."""
        import pandas as pd  # slow to import

        return pd.DataFrame(self.to_columns())

    def to_columns(self) -> dict[str, Any]:
        """Return the columns of `to_dataframe`."""
        return {
            "isotope": np.repeat(self.isotopes, self.bins),
            "e_low_mev": np.tile(self.edges_mev[:-1], len(self.isotopes)),
            "e_high_mev": np.tile(self.edges_mev[1:], len(self.isotopes)),
            "value": self.value.ravel(),
            "sigma": self.sigma.ravel(),
        }

    def plot(self) -> "Figure":
        """Plot each isotope's spectrum with its 1σ band."""
        from nuctl.plots.spectra import plot_spectra

        series = dict(zip(self.isotopes, zip(self.value, self.sigma, strict=True), strict=True))
        return plot_spectra(self.edges_mev, series, self.unit)

    def format_tables(self) -> Tables:
        rows = (
            [label, *map(format_with_uncertainty, values, sigmas, strict=True)]
            for label, values, sigmas in zip(
                format_bin_labels(self.edges_mev), self.value.T, self.sigma.T, strict=True
            )
        )
        return {f"Spectra ({self.unit})": [["Energy (MeV)", *self.isotopes], *rows]}

    def save(self, path: PathLike, *, force: bool = False) -> Path:
        """Write a spectra file and return its path. An existing file is replaced only with `force`."""
        validate_output_paths(path, force=force)
        SPECTRA.write(
            Path(path), self.serialize() | {"smearing": self.smearing}, settings={"unit": self.unit}
        )
        return Path(path)

    def serialize(self, prefix: str = "") -> dict[str, Any]:
        """Return the arrays by the keys of `declare_spectra_arrays`."""
        return {
            f"{prefix}edges_mev": self.edges_mev,
            f"{prefix}value": self.value,
            f"{prefix}covariance": self.covariance,
            **serialize_isotopes(self.isotopes),
        }


def declare_spectra_arrays(
    prefix: str, description: str, unit: str = SPECTRUM, axis: str = "bin"
) -> dict[str, ArraySpec]:
    """Return the array specifications that store one `Spectra` record under `prefix`."""
    return {
        f"{prefix}edges_mev": ArraySpec(f"{axis}_edge", "MeV", "Edges of the bins"),
        f"{prefix}value": ArraySpec(f"isotope {axis}", unit, description),
        f"{prefix}covariance": ArraySpec(
            f"isotope_{axis} isotope_{axis}", f"({unit})²", "Covariance, one isotope after another"
        ),
        **ISOTOPE_SPECS,
    }


SMEARING_SPECS = {
    "smearing": ArraySpec(
        "isotope_bin isotope_bin", "1", "If regularised: apply to a model to compare", optional=True
    )
}
SPECTRA = Format(
    "spectra",
    (1, 1),
    declare_spectra_arrays("", "The spectra", "the setting 'unit'") | SMEARING_SPECS,
    {"bin": MAX_BINS},
)


def deserialize_spectra(file: FileReader, prefix: str = "", unit: str = SPECTRUM) -> Spectra:
    """Read the `Spectra` record stored under `prefix`."""
    edges_mev, value, covariance = (file[prefix + name] for name in ("edges_mev", "value", "covariance"))
    isotopes = read_isotopes(file, allow_other_targets=True)
    try:
        return Spectra(edges_mev, value, covariance, unit=unit, isotopes=isotopes)
    except InputError as error:
        raise InputError(f"{file.path}: '{prefix}value': {error}") from error


def read_spectra(path: Path) -> Spectra:
    """Read a spectra file."""
    with SPECTRA.open(path) as file:
        spectra = deserialize_spectra(file, unit=str(file.settings.get("unit")))
        return replace(spectra, smearing=file.get("smearing"))


def map_covariance(matrix: Array, covariance: Array) -> Array:
    """Propagate a covariance across isotopes and bins through `matrix` [isotope, new bin, bin]."""
    isotope_count, new_bin_count, bin_count = matrix.shape
    for _ in range(2):  # rows, then columns
        mapped_rows = matrix @ covariance.reshape(isotope_count, bin_count, -1)
        covariance = mapped_rows.reshape(isotope_count * new_bin_count, -1).T
    return covariance


def reindex_covariance(covariance: Array, isotopes: Isotopes, new_isotopes: Isotopes) -> Array:
    """Change the isotope axis of a covariance across isotopes and bins. Added isotopes get zeros."""
    bin_count = len(covariance) // len(isotopes)
    blocks = covariance.reshape(len(isotopes), bin_count, len(isotopes), bin_count)
    for axis in (0, 2):
        blocks = reindex_isotopes(blocks, isotopes, new_isotopes, axis)
    return blocks.reshape(len(new_isotopes) * bin_count, -1)


def build_block_diagonal(blocks: Array) -> Array:
    """Return the matrix [isotope × row, isotope × column] of diagonal `blocks` [isotope, row, column]."""
    isotope_count, row_count, column_count = blocks.shape
    matrix = np.einsum("ibc,ij->ibjc", blocks, np.eye(isotope_count))
    return matrix.reshape(isotope_count * row_count, isotope_count * column_count)


def format_bin_labels(edges_mev: Array) -> list[str]:
    """Return one label per bin, such as '2.00-2.25'."""
    return list(map("{:.2f}-{:.2f}".format, edges_mev[:-1], edges_mev[1:], strict=True))
