"""Readers for matrices in dense, labelled, triangular or coordinate (i, j, value) form."""

import os
import re
from dataclasses import replace
from typing import Any

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.archives import Document
from nuctl.formats.tables import text
from nuctl.formats.tables.columns import HEPDATA_EDGE, normalize_name
from nuctl.formats.tables.reading import TableSource
from nuctl.formats.tables.table import Table
from nuctl.formats.units import Quantity, get_conversion_factor, scale_values

# The range of sqrt(variance) / value. The lower limit is small, because a matrix may be one of several terms.
TYPICAL_RELATIVE_ERROR = (1e-5, 1.5)
_INDEX_HEADINGS = {("i", "j"), ("row", "col"), ("row", "column"), ("bini", "binj")}


def read_matrix(source: TableSource, quantity: Quantity | None = None, *, name: str = "the matrix") -> Array:
    """Read a numeric matrix, dropping its labels and completing a triangle by symmetry.

    Args:
        source: A file path, a 2-D array or a DataFrame.
        quantity: The unit to convert to, and the plausible ranges of the elements.
        name: The name of an in-memory `source` in error messages.

    Returns:
        A float array [row, column].

    Raises:
        InputError: If `source` is not a matrix of finite numbers, or violates `quantity`.
    """
    name, matrix, unit = _read_source(source, name)
    if quantity:
        matrix = _convert_unit(matrix, unit, quantity.unit, name)
        width = matrix.shape[1]
        quantity.validate_values(
            matrix, "an entry", lambda index: f"{name}, row {index // width + 1}, column {index % width + 1}"
        )
    return matrix


def read_covariance(
    source: TableSource,
    values: Array,
    unit: str = "",
    *,
    relative: bool = False,
    values_source: object = "the table",
    name: str = "the covariance",
) -> Array:
    """Read and validate the covariance matrix of `values`.

    Args:
        source: A file path, a 2-D array or a DataFrame.
        values: The 1-D array that the covariance belongs to.
        unit: The unit of `values`.
        relative: Whether the matrix is a relative covariance. It is then returned as one too.
        values_source: The name of the source of `values` in error messages.
        name: The name of an in-memory `source` in error messages.

    Returns:
        The symmetrized matrix [value, value], in `unit` squared unless `relative` is True.

    Raises:
        InputError: If the matrix has the wrong shape, is not symmetric, or has implausible variances.
    """
    name, matrix, matrix_unit = _read_source(source, name)
    size, expected_unit = len(values), "" if relative or not unit else f"({unit})^2"
    if matrix.shape != (size, size):
        shape = "{} × {}".format(*matrix.shape)
        raise InputError(f"{name}: is {shape}, but {values_source} has {size} rows and needs {size} × {size}")
    matrix = _convert_unit(matrix, matrix_unit, expected_unit, name)
    if (asymmetry := abs(matrix - matrix.T)).max() > 0.01 * abs(matrix).max():
        row, column = np.unravel_index(asymmetry.argmax(), asymmetry.shape)
        message = f"{name}: is not symmetric at row {row + 1}, column {column + 1}"
        if not (np.triu(matrix, 1).any() and np.tril(matrix, -1).any()):
            message += "; if it is one triangle of the covariance, leave the other empty, not 0"
        raise InputError(message)
    if (variance := np.diag(matrix)).min() < 0:
        raise InputError(f"{name}: the variance in row {variance.argmin() + 1} is negative")
    if size > 1 and (variance == 1).all():
        raise InputError(
            f"{name}: every diagonal element is 1, so it contains correlations; multiply them by the errors"
        )
    error_quantity = Quantity(
        "" if relative else unit, typical=TYPICAL_RELATIVE_ERROR, relative_to="its value"
    )
    error_quantity.validate_values(
        np.sqrt(variance),
        "the error",
        lambda row: f"{name}, row {row + 1}",
        reference=1.0 if relative else values,
        power=2,
    )
    return (matrix + matrix.T) / 2


def _convert_unit(matrix: Array, from_unit: str, to_unit: str, name: str) -> Array:
    """Convert `matrix` to `to_unit`. An empty `from_unit` means that it is already in `to_unit`."""
    if (factor := get_conversion_factor(from_unit, to_unit) if from_unit else 1) is None:
        raise InputError(
            f"{name}: is in '{from_unit}', which cannot be converted to {to_unit or 'a dimensionless number'}"
        )
    return scale_values(matrix, factor)


def _read_source(source: Any, name: str) -> tuple[str, Array, str]:
    """Return the name of `source` for error messages, its matrix, and the unit in its header."""
    if isinstance(source, str | os.PathLike | Document):
        name, lines, (start, separator, header) = text.find_table(source, text.find_first_row)
    elif hasattr(source, "to_csv") and _is_coordinate_header(list(map(str, getattr(source, "columns", [])))):
        lines = source.to_csv(index=False).splitlines()
        start, separator, header = text.find_first_row(name, lines)
    else:
        return name, _convert_array(source, name), ""
    cells, line_numbers = text.read_cells(name, lines, start, separator)
    column_count = np.flatnonzero(text.get_nonempty_mask(cells).any(axis=0)).max(initial=0) + 1
    cells = cells.iloc[:, :column_count].rename(columns=lambda i: f"column {i + 1}")
    table = Table(name, cells, line_numbers, separator)
    columns = list(table.cells)
    if len(header) == len(columns):
        columns = [
            column
            for column, heading in zip(columns, header, strict=True)
            if not HEPDATA_EDGE.fullmatch(heading)
        ]
    is_hepdata = lines[0].startswith(text.HEPDATA_PREFIX) and len(table) > 3
    if len(columns) == 3 and (
        _is_coordinate_header(header) or is_hepdata or _has_index_pairs(table, columns)
    ):
        unit = re.search(r"\[(.*)\]$|\((.*)\)$", header[-1].strip()) if header else None
        return name, _parse_coordinate_matrix(table, *columns), (unit[1] or unit[2] or "") if unit else ""
    return name, _parse_dense_matrix(_drop_labels(table, header)), ""


def _convert_array(source: Any, name: str) -> Array:
    """Convert an in-memory `source` to a finite, non-empty 2-D float array."""
    try:
        matrix = np.array(source, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name}: must be a file or a matrix of numbers ({error})") from error
    if matrix.ndim != 2 or not matrix.size:
        raise InputError(f"{name}: has the shape {matrix.shape}, but must be a non-empty 2-D array")
    for row, column in np.argwhere(~np.isfinite(matrix))[:1]:
        raise InputError(f"{name}[{row}, {column}]: is {matrix[row, column]}, but a number is needed")
    return matrix


def _is_coordinate_header(header: list[str]) -> bool:
    return len(header) == 3 and (normalize_name(header[0]), normalize_name(header[1])) in _INDEX_HEADINGS


def _has_index_pairs(table: Table, columns: list[str]) -> bool:
    """Return whether the first two `columns` are unique label pairs, at least enough for a triangle."""
    row_labels, column_labels = (table.parse_strings(column).tolist() for column in columns[:2])
    size, entry_count = len(set(row_labels)), len(row_labels)
    is_unique = len(set(zip(row_labels, column_labels, strict=True))) == entry_count
    has_same_labels = set(row_labels) == set(column_labels)
    return entry_count > 3 and is_unique and has_same_labels and entry_count >= size * (size + 1) // 2


def _parse_coordinate_matrix(table: Table, i_column: str, j_column: str, value_column: str) -> Array:
    """Build a matrix from (i, j, value) rows that cover every element or one triangle."""
    row_labels, rows = _factorize_labels(table.parse_strings(i_column))
    column_labels, columns = _factorize_labels(table.parse_strings(j_column))
    height, width = len(row_labels), len(column_labels)
    table.validate_unique(rows * width + columns, "row and column")
    if height * width > 2 * len(table):
        raise InputError(
            f"{table.path}: has only {len(table)} entries of a {height} × {width} matrix; list the zeros too"
        )
    matrix = np.full((height, width), np.nan)
    matrix[rows, columns] = table.numbers(value_column)
    if row_labels == column_labels and ((rows >= columns).all() or (rows <= columns).all()):
        matrix[columns, rows] = matrix[rows, columns]
    for row, column in np.argwhere(np.isnan(matrix))[:1]:
        raise InputError(
            f"{table.path}: has no entry for row {row_labels[row]}, column {column_labels[column]}"
        )
    return matrix


def _factorize_labels(labels: Array) -> tuple[list[str], Array]:
    """Return the unique labels and each label's index. Integers are sorted; others keep first-seen order."""
    unique_labels = list(dict.fromkeys(labels.tolist()))
    if all(re.fullmatch(r"[0-9]+(\.0*)?", label) for label in unique_labels):
        unique_labels.sort(key=float)
    index_by_label = {label: i for i, label in enumerate(unique_labels)}
    return unique_labels, np.array([index_by_label[label] for label in labels.tolist()])


def _drop_labels(table: Table, header: list[str]) -> Table:
    """Return `table` without its first row, its first column or both, where they are labels."""
    first_row = [cell.strip() for cell in table.cells.iloc[0] if cell.strip()]
    first_column, (height, width) = table.parse_strings("column 1").tolist(), table.cells.shape
    corner = first_column[0].lower()
    # Monotonic numbers are labels if the corner cell is empty, a word, or absent in space-separated text.
    non_numeric_values = {*text.MISSING_VALUES, "inf"} - {""}
    is_corner_label = not re.search(r"^[^a-z]|\d[.,]\d", corner) and corner not in non_numeric_values
    is_corner_absent = (
        table.separator == " " and len(first_row) == width - 1 and first_row == first_column[1:]
    )
    if height > 2 and (
        is_corner_absent
        or (is_corner_label and _is_monotonic(first_row[bool(corner) :]) and _is_monotonic(first_column[1:]))
    ):
        _validate_label_order(table, first_column[1:], first_row)
        return replace(table, cells=table.cells.iloc[:, 1:]).select_rows(slice(1, None))
    if not any(text.is_number(label) or label.lower() in text.MISSING_VALUES for label in first_column):
        _validate_label_order(table, first_column, header)
        return replace(table, cells=table.cells.iloc[:, 1:])
    if width == height + 1 and _is_index_range(first_column):
        return replace(table, cells=table.cells.iloc[:, 1:])
    return table.select_rows(slice(1, None)) if height == width + 1 and _is_index_range(first_row) else table


def _validate_label_order(table: Table, row_labels: list[str], header: list[str]) -> None:
    """Raise InputError if the column labels in `header` are a permutation of `row_labels` but not equal."""
    column_labels = [label.strip() for label in header][-len(row_labels) :]
    if sorted(column_labels) == sorted(row_labels) and column_labels != row_labels:
        raise InputError(f"{table.path}: the rows and the columns have their labels in different orders")


def _is_monotonic(labels: list[str]) -> bool:
    """Return whether `labels` are strictly monotonic numbers. Two labels must be an index range."""
    if len(labels) < 3 or not all(map(text.is_number, labels)):  # any two distinct numbers are monotonic
        return _is_index_range(labels)
    numbers = [float(re.sub("[dD]", "e", text.normalize_number(label)).replace(",", ".")) for label in labels]
    steps = np.diff(numbers)
    return bool((steps > 0).all() or (steps < 0).all())


def _is_index_range(labels: list[str]) -> bool:
    """Return whether `labels` are at least two consecutive integers that start at 0 or 1."""
    return len(labels) > 1 and any(labels == [str(i + start) for i in range(len(labels))] for start in (0, 1))


def _parse_dense_matrix(table: Table) -> Array:
    """Parse the cells of `table` as a matrix, completing a triangle by symmetry."""
    is_nonempty, size = text.get_nonempty_mask(table.cells), len(table)
    if is_nonempty.shape == (size, size):
        lower = np.tri(size, dtype=bool)
        # The three layouts are a lower triangle, an upper triangle, and a left-aligned upper triangle.
        for cell_mask, matrix_mask in ((lower, lower), (lower.T, lower.T), (lower[::-1], lower.T)):
            if (is_nonempty == cell_mask).all():
                columns = [
                    table.parse_column(column, lambda cell: table.parse_number(cell) if cell else np.nan)
                    for column in table.cells
                ]
                matrix = np.zeros((size, size))
                matrix[matrix_mask] = np.column_stack(columns)[cell_mask]
                return np.where(matrix_mask, matrix, matrix.T)
    return np.column_stack([table.numbers(column) for column in table.cells])
