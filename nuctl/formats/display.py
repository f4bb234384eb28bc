"""Rendering of results as titled text tables, for the terminal, notebooks and the HTML report."""

import html
import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

Rows = list[list[str]]  # row 0 is the header
Tables = dict[str, Rows]  # keyed by title

MAX_REPR_LINES = 29
MAX_NOTEBOOK_ROWS = 40


class TableDisplayMixin:
    """Derives `__repr__` and Jupyter's HTML from `format_tables`. A dataclass must set `repr=False`."""

    def format_tables(self) -> Tables:
        """Return the record's summary tables by title, in descending order of importance."""
        raise NotImplementedError

    def __repr__(self) -> str:
        """Render the tables that fit in MAX_REPR_LINES, truncating the first if necessary."""
        lines: list[str] = []
        for title, rows in self.format_tables().items():
            visible_rows = rows if lines else _truncate_rows(rows, MAX_REPR_LINES - 1)
            table_lines = [title, *align_columns(visible_rows), ""]
            if not lines or len(lines) + len(table_lines) <= MAX_REPR_LINES + 1:
                lines += table_lines
        return "\n".join(lines[:-1])

    def _repr_html_(self) -> str:
        return "\n".join(
            format_html_table(title, _truncate_rows(rows, MAX_NOTEBOOK_ROWS))
            for title, rows in self.format_tables().items()
        )


def format_html_table(title: str, rows: Rows) -> str:
    """Return `rows` as an escaped HTML table with `title` as its caption."""

    def format_row(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "\n".join(format_row("td", cells) for cells in rows[1:])
    return (
        f"<table><caption>{html.escape(title)}</caption>\n"
        f"<thead>{format_row('th', rows[0])}</thead>\n<tbody>{body}</tbody></table>"
    )


def format_dataframe_rows(frame: "pd.DataFrame") -> Rows:
    """Convert `frame` to a header and text rows, with four significant digits and NaN as an empty cell."""
    value_rows = frame.astype(object).where(frame.notna(), "").itertuples(index=False)
    text_rows = (
        [f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row] for row in value_rows
    )
    return [list(map(str, frame.columns)), *text_rows]


def format_with_uncertainty(value: float, sigma: float) -> str:
    """Return 'value ± sigma', with two significant digits of `sigma`, or three if its first digit is 1."""
    decimals = min(max(1 - math.floor(math.log10(sigma / 2)), 0), 12) if 0 < sigma < math.inf else 3
    return f"{value:z.{decimals}f} ± {sigma:.{decimals}f}"


def _truncate_rows(rows: Rows, max_rows: int) -> Rows:
    """Replace the middle of `rows` with an ellipsis row if there are more than `max_rows`."""
    if len(rows) <= max_rows:
        return rows
    return [*rows[: max_rows // 2], ["..."] * len(rows[0]), *rows[1 - max_rows // 2 :]]


def align_columns(rows: Rows) -> list[str]:
    """Return one line per row, with the first column left-aligned and the others right-aligned."""
    label_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([label.ljust(label_width), *map(str.rjust, cells, widths, strict=True)]).rstrip()
        for label, *cells in rows
    ]
