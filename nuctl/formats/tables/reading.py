"""Header detection and column selection for tables in files or in memory."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.archives import Document
from nuctl.formats.files import PathLike
from nuctl.formats.tables import text
from nuctl.formats.tables.columns import Column, ColumnRequest
from nuctl.formats.tables.table import Table

if TYPE_CHECKING:
    import pandas as pd

type TableSource = PathLike | Document | pd.DataFrame | Mapping[str, Any] | Array


def read_table(
    source: TableSource,
    required: Sequence[str | Column | tuple[str | Column, ...]],
    optional: Sequence[str | Column] = (),
    aliases: Mapping[str, str] | None = None,
    *,
    name: str = "the table",
) -> Table:
    """Read the `required` and `optional` columns of a table, ignoring all others.

    The header is the first line that names every required column, regardless of case, punctuation and
    separator. Title lines, comments and empty rows are skipped.

    Args:
        source: A file path, a DataFrame, a mapping of columns, or an array of the required columns in order.
        required: Column names or declarations. A tuple requires at least one of its columns.
        optional: Names or declarations of columns that may be absent.
        aliases: A mapping from alternative headings to column names.
        name: The name of an in-memory `source` in error messages.

    Returns:
        A Table, whose `numbers` method parses, converts and validates a column.

    Raises:
        InputError: If `source` is unreadable, a required column is missing, or a heading is ambiguous.
    """
    request = ColumnRequest(required, optional, aliases or {})
    if not isinstance(source, str | os.PathLike | Document):
        return _read_in_memory_table(source, request, name)
    name, lines, (header_number, separator, header) = text.find_table(
        source, partial(_find_header, request=request)
    )
    location, header_line = f"{name}, line {header_number}", lines[header_number - 1].lstrip("# ")
    table = Table(name, *text.read_cells(name, lines, header_number, separator), separator)
    units = []
    if _has_unit_row(table):
        unit_line = lines[table.line_numbers[0] - 1]
        units = text.split_line(unit_line, separator)
        if separator == " ":  # a unit that contains a space would shift the following units
            units = _resplit_at_wide_gaps(units, unit_line, len(header))
            if len(units) != len(header):
                table.reject_row(0, "the row of units needs one for each column; write - for no unit")
        table = table.select_rows(slice(1, None))
    is_nonempty = text.get_nonempty_mask(table.cells)
    if separator == " ":
        cell_counts = is_nonempty.sum(axis=1)
        header = _resplit_at_wide_gaps(header, header_line, cell_counts.max())
        table.validate_rows(
            cell_counts >= len(header),
            lambda row: (
                f"has {cell_counts[row]} cells, but the header has {len(header)} words; write each name as "
                "one word and each empty cell as -, or separate the cells with commas"
            ),
        )
    table.validate_rows(
        is_nonempty[:, len(header) :].sum(axis=1) == 0,
        lambda _: (
            f"has more than the {len(header)} cells of line {header_number}; "
            "decimal commas need another separator"
        ),
    )
    return _select_columns(table, request, header, units, location)


def read_headerless_table(
    source: PathLike | Document,
    header: Sequence[str],
    required: Sequence[str | Column],
    optional: Sequence[str | Column] = (),
) -> Table:
    """Like `read_table`, for a file of numbers whose leading columns have the headings `header`."""
    name, lines, (start, separator, _) = text.find_table(source, text.find_first_row)
    table = Table(name, *text.read_cells(name, lines, start, separator), separator)
    return _select_columns(table, ColumnRequest(required, optional, {}), header, [], name)


def _find_header(name: str, lines: list[str], request: ColumnRequest) -> tuple[int, str, list[str]]:
    """Return the first header that names all required columns: its last line number, separator and cells."""
    fewest_missing, closest_header = request.list_missing_columns([]), list[str]()
    for line_number, line in enumerate(lines[: text.MAX_HEADER_LINE], start=1):
        for separator in text.SEPARATORS:
            header = text.split_line(line.lstrip("# "), separator)[: text.MAX_COLUMNS]
            if text.count_numbers(header) > len(header) / 2:
                break
            matched = request.match_header(header)
            missing = request.list_missing_columns(matched)
            if missing or any(len(headings) > 1 for headings in matched.values()):
                joined_header = _join_header_rows(header, lines[line_number : line_number + 1], separator)
                if joined_header and not request.list_missing_columns(request.match_header(joined_header)):
                    return line_number + 1, separator, joined_header
            # A comment that lists the columns is the header only if no uncommented header follows.
            if not missing and not (line.startswith("#") and _has_header(lines[line_number:], request)):
                return line_number, separator, header
            if missing and len(missing) < len(fewest_missing):
                fewest_missing, closest_header = missing, header
    scope = f" (only the first {text.MAX_HEADER_LINE} lines are searched)"
    raise InputError(
        f"{name}: no header line names {_format_missing_columns(fewest_missing, closest_header)}"
        + scope * (not closest_header and len(lines) > text.MAX_HEADER_LINE)
    )


def _join_header_rows(header: list[str], next_lines: list[str], separator: str) -> list[str]:
    """Return the headings of a two-row header, such as 'U5 450d', or [] if `header` is not its first row.

    In such a header, the first row repeats a heading, and the second has as many cells and no number.
    """
    headings = [heading.strip() for heading in header if heading.strip()]
    if len(set(headings)) == len(headings) or not next_lines:
        return []
    second_row = text.split_line(next_lines[0].lstrip("# "), separator)
    if len(second_row) != len(header) or text.count_numbers(second_row):
        return []
    return [
        f"{first.strip()} {second.strip()}".strip() for first, second in zip(header, second_row, strict=True)
    ]


def _format_missing_columns(missing: Sequence[str], header: Sequence[str]) -> str:
    suffix = f"; its columns are {', '.join(header)[:200]}" if header else ""
    return f"the column{'s' * (len(missing) > 1)} {', '.join(missing)}{suffix}"


def _has_header(lines: list[str], request: ColumnRequest) -> bool:
    """Return whether an uncommented line in `lines` names any column of `request`."""
    body = (line for line in lines[: text.MAX_HEADER_LINE] if not text.IGNORED_LINE.match(line))
    rows = (re.split(r"[\s,;|]+", line)[: text.MAX_COLUMNS] for line in body)
    return any(request.match_header([cell for cell in row if not text.is_number(cell)]) for row in rows)


def _resplit_at_wide_gaps(tokens: list[str], line: str, column_count: int) -> list[str]:
    """Split `line` at tabs and multiple spaces if only that gives `column_count` cells, as for 'Bin Nr.'."""
    cells = re.split(r"\s{2,}|\t", line.strip())
    return cells if len(tokens) != column_count == len(cells) else tokens


def _has_unit_row(table: Table) -> bool:
    """Return whether row 0 has no number or error value, and row 1 has at least two numbers."""
    if len(table) < 2:
        return False
    first_row, second_row = ([cell.strip() for cell in table.cells.iloc[row]] for row in (0, 1))
    error_values = text.MISSING_VALUES - {"", "-"}
    has_error_value = any(cell.startswith("#") or cell.lower() in error_values for cell in first_row)
    if table.separator == " ":  # '1e-43 cm2' was split in two, and its factor must not count as a number
        first_row = [
            cell for cell, next_cell in pairwise([*first_row, ""]) if not re.match(r"c?m\^?[2²]", next_cell)
        ]
    return not has_error_value and not text.count_numbers(first_row) and text.count_numbers(second_row) >= 2


def _select_columns(
    table: Table, request: ColumnRequest, header: Sequence[str], units: Sequence[str], location: str
) -> Table:
    """Return `table` with only the columns of `request`, under their canonical names."""
    headings, ignored_headings = request.assign_headings(header, location)
    if missing := request.list_missing_columns(headings):
        raise InputError(f"{location}: lacks {_format_missing_columns(missing, header)}")
    positions: dict[Any, int] = {}
    for name, heading in headings.items():
        unit = units[heading.position].strip() if heading.position < len(units) else ""
        unit = re.sub(r"^\[(.*)\]$|^\(([^()]*)\)$", r"\1\2", unit)
        if unit.strip("-–") and not heading.unit:
            headings[name] = heading._replace(unit=unit)
        positions |= {name: heading.position} | {position: position for position in heading.error_positions}
    cells = table.cells.reindex(columns=list(positions.values()), fill_value="")
    cells = cells.set_axis(list(positions), axis=1).astype("category")
    return replace(
        table, cells=cells, request=request, headings=headings, ignored_headings=tuple(ignored_headings)
    )


def _read_in_memory_table(source: Any, request: ColumnRequest, name: str) -> Table:
    """Convert a DataFrame, a mapping of columns or an array to a Table of text cells."""
    import pandas as pd

    try:
        frame = pd.DataFrame(source)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name}: must be a file, a DataFrame or columns of equal length ({error})"
        ) from error
    if isinstance(frame.columns, pd.RangeIndex) and not frame.empty:
        names = [group[0] for group in request.required_groups]
        if frame.shape[1] != len(names):
            raise InputError(f"{name}: has {frame.shape[1]} unnamed columns, but needs {', '.join(names)}")
        frame = frame.set_axis(names, axis=1)
    if frame.empty:
        raise InputError(f"{name}: has no rows")
    row_labels = frame.index.to_numpy() if frame.index.is_unique else np.arange(len(frame))
    if all(level and level not in frame for level in frame.index.names):
        frame = frame.reset_index()
    cells = {}
    for position in range(frame.shape[1]):
        column = frame.iloc[:, position]
        codes, values = pd.factorize(
            column.map(str, na_action="ignore") if column.dtype == object else column
        )
        # A missing value has the code -1, which selects the appended empty string.
        cells[position] = pd.Categorical([*map(str, values), ""])[codes].remove_unused_categories()
    table = Table(name, pd.DataFrame(cells), row_labels, ",", row_label="row")
    return _select_columns(table, request, [str(column) for column in frame.columns], [], name)
