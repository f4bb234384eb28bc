"""CSV writers."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nuctl.formats.files import write_atomically

if TYPE_CHECKING:
    import pandas as pd


def write_table(path: Path, header: Sequence[str] | None, rows: Iterable[Iterable[Any]]) -> None:
    """Write `header` and `rows` as CSV atomically. None becomes an empty cell, and formulas are escaped."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        writer = csv.writer(file, lineterminator="\n")
        if header:
            writer.writerow(map(_escape_formula, header))
        writer.writerows(map(_escape_formula, row) for row in rows)


def write_dataframe(path: Path, frame: "pd.DataFrame") -> None:
    """Write `frame` with `write_table`, without its index and with NaN as an empty cell."""
    cells = frame.astype(object).where(frame.notna(), None)
    write_table(path, list(frame.columns), cells.itertuples(index=False))


def _escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell
