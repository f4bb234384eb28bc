"""Base classes of the analysis results, which each have a table, a figure and an HDF5 format."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from nuctl.arrays import Array
from nuctl.formats.display import TableDisplayMixin
from nuctl.formats.files import PathLike, validate_output_paths
from nuctl.formats.hdf5 import FileReader, Format
from nuctl.formats.records import RecordLayout
from nuctl.spectra.isotopes import MAIN_ISOTOPES, Isotopes, read_isotopes, serialize_isotopes
from nuctl.spectra.record import Spectra

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False)
class TabularResult(TableDisplayMixin):
    """A result whose fields are stored under the keys of `FORMAT`. Subclasses define `to_columns` and `plot`.

    Attributes:
        settings: The recorded settings and commands.
    """

    settings: dict[str, Any] = field(default_factory=dict, kw_only=True)

    FORMAT: ClassVar[Format]
    TITLE: ClassVar[str]

    def to_columns(self) -> dict[str, Any]:
        """Return the columns of the result's table by name."""
        raise NotImplementedError

    def plot(self) -> "Figure":
        """Draw the result's figure."""
        raise NotImplementedError

    def to_rows(self) -> list[dict[str, Any]]:
        """Return the rows of the table as built-in types, with None for non-finite values."""
        columns = {name: np.asarray(column).tolist() for name, column in self.to_columns().items()}
        columns = json.loads(json.dumps(columns), parse_constant=lambda _: None)
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def to_json_dict(self) -> dict[str, Any]:
        """Return the dictionary that the command prints as JSON."""
        return {"rows": self.to_rows()}

    def to_dataframe(self) -> "pd.DataFrame":
        """Return the table, with the columns of the command's CSV output."""
        import pandas as pd  # slow to import

        return pd.DataFrame(self.to_columns())

    def build_figures(self) -> dict[str, "Figure"]:
        """Return the result's figure by its file name."""
        return {self.FORMAT.kind: self.plot()}

    def with_settings(self, settings: dict[str, Any]) -> Self:
        """Return a copy whose recorded settings are updated with `settings`."""
        return replace(self, settings=self.settings | settings)

    def save(self, path: PathLike, *, force: bool = False) -> Path:
        """Write an HDF5 file and return its path. Raise InputError if it exists, unless `force` is True."""
        validate_output_paths(path, force=force)
        self.FORMAT.write(Path(path), self.serialize(), settings=self.settings)
        return Path(path)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a file that `save` wrote."""
        with cls.FORMAT.open(path) as file:
            return cls.deserialize(file)

    def serialize(self) -> dict[str, Any]:
        """Return the arrays of the result's file by key."""
        return RecordLayout(type(self), self.FORMAT.entries).serialize(self)

    @classmethod
    def deserialize(cls, file: FileReader) -> Self:
        """Read the arrays of `serialize` from `file`."""
        return RecordLayout(cls, cls.FORMAT.entries).read(file, settings=file.settings)


@dataclass(frozen=True, repr=False, eq=False)
class SpectralResult(TabularResult):
    """A result that contains the fields of a `Spectra` record, as declared by `declare_spectra_arrays`."""

    edges_mev: Array
    value: Array
    covariance: Array
    isotopes: Isotopes = field(default=MAIN_ISOTOPES, kw_only=True)

    @property
    def spectra(self) -> Spectra:
        """The isotope spectra in 1e-43 cm²/fission/MeV, with their covariance."""
        return Spectra(self.edges_mev, self.value, self.covariance, isotopes=self.isotopes)

    def serialize(self) -> dict[str, Any]:
        return super().serialize() | serialize_isotopes(self.isotopes)

    @classmethod
    def deserialize(cls, file: FileReader) -> Self:
        return replace(super().deserialize(file), isotopes=read_isotopes(file))
