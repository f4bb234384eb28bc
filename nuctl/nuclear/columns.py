"""Columns that the tables of models, measurements and decay branches share."""

import numpy as np

from nuctl.arrays import Array
from nuctl.formats.tables import Column, Quantity, Table
from nuctl.nuclear.nuclides import normalize_target_name

ALIASES = {"E_MeV": "energy_MeV", "En_MeV": "energy_MeV", "yield_per_fission": "yield"}
# Almost no yields are measured above 200 MeV, so larger values indicate keV or eV.
ENERGY = Column("energy_MeV", Quantity("MeV", within=(0, np.inf), typical=(0, 200)))
YIELD = Column("yield", Quantity("per fission"))


def read_integer_column(table: Table, column: str, maximum: int, *, blank: int | None = None) -> Array:
    """Return `column` as integers from 0 to `maximum`, with `blank` for empty cells."""
    values = table.numbers(column, blank=blank)
    table.validate_rows(
        (values == values.round()) & (values >= 0) & (values <= maximum),
        lambda row: f"{column} is {values[row]:g}, but must be an integer from 0 to {maximum}",
    )
    return values.astype(int)


def read_target_column(table: Table, default: str) -> Array:
    """Return each row's normalized target name, or `default` where the cell or the column is missing."""
    if "target" not in table:
        return np.full(len(table), default)
    return table.parse_column("target", lambda text: normalize_target_name(text) or default)
