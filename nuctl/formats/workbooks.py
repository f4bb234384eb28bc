"""Conversion of the sheets of an Excel workbook to CSV text."""

import csv
import io
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from nuctl.errors import InputError
from nuctl.formats.files import MAX_TEXT_BYTES

MAX_WORKBOOK_CELLS = 10_000_000
# Of the shared strings and of the styles, which openpyxl holds in memory at many times their size.
MAX_SHARED_PART_BYTES = 32 * 2**20
_SHARED_PARTS = {"sharedstrings.xml": "shared strings", "styles.xml": "styles"}
_CHUNK_BYTES = 2**22


def iter_sheets(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the name for error messages and the CSV text of each visible worksheet of `path`."""
    from openpyxl import load_workbook

    _validate_part_sizes(path)
    budget = _SizeBudget(path)
    try:
        # openpyxl warns about styles and extensions that it does not support.
        with warnings.catch_warnings(action="ignore"):
            workbook = load_workbook(path, read_only=True, data_only=True, keep_links=False)
        with closing(workbook):
            for sheet in workbook.worksheets:
                if sheet.sheet_state == "visible":
                    yield f"{path}, sheet {sheet.title}", _convert_sheet(sheet, budget)
    except (LookupError, SyntaxError, TypeError, ValueError) as error:
        raise InputError(f"{path}: is damaged, or is not a workbook") from error


class _SizeBudget:
    """The cells and characters that the workbook at `path` has produced so far."""

    def __init__(self, path: Path) -> None:
        self.path, self.cell_count, self.character_count = path, 0, 0

    def add_cells(self, cell_count: int) -> None:
        self.cell_count += cell_count
        if self.cell_count > MAX_WORKBOOK_CELLS:
            raise InputError(
                f"{self.path}: is over the limit of {MAX_WORKBOOK_CELLS:,} cells; save it as CSV"
            )

    def add_characters(self, character_count: int) -> None:
        self.character_count += character_count
        if self.character_count > MAX_TEXT_BYTES:
            raise InputError(
                f"{self.path}: uncompressed size is over the limit of {MAX_TEXT_BYTES // 2**20} MiB"
            )


def _validate_part_sizes(path: Path) -> None:
    """Raise InputError if the XML of the workbook exceeds a limit. Parsing it would take minutes."""
    budget = _SizeBudget(path)
    with zipfile.ZipFile(path) as archive:
        parts = [part for part in archive.infolist() if "/media/" not in part.filename]
        budget.add_characters(sum(part.file_size for part in parts))  # zipfile reads no more than `file_size`
        for part in parts:
            content_name = _SHARED_PARTS.get(Path(part.filename).name.lower())
            if content_name and part.file_size > MAX_SHARED_PART_BYTES:
                raise InputError(
                    f"{path}: its {content_name} are over the limit of {MAX_SHARED_PART_BYTES // 2**20} MiB; "
                    "save it as CSV"
                )
            if "/worksheets/" in part.filename:
                with archive.open(part) as stream:
                    for chunk in iter(partial(stream.read, _CHUNK_BYTES), b""):
                        budget.add_cells(sum(map(chunk.count, (b"<c ", b"<c>", b"<row"))))


def _convert_sheet(sheet: Any, budget: _SizeBudget) -> str:
    """Return the rows of `sheet` as CSV text, and add their size to `budget`."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    sheet.reset_dimensions()  # some programs store incorrect dimensions
    with warnings.catch_warnings(action="ignore"):
        for row in sheet.iter_rows():
            budget.add_cells(len(row) + 1)
            # Before the cells are formatted, because all of them may refer to one long shared string.
            budget.add_characters(
                sum(len(cell.value) for cell in row if cell.data_type == "s" and cell.value)
            )
            writer.writerow(map(_format_cell, row))
    return buffer.getvalue()


def _format_cell(cell: Any) -> str:
    """Return the text of `cell`, keeping a percent format: a bare 0.02 would parse as an absolute error."""
    if isinstance(cell.value, int | float) and cell.number_format.endswith("%"):
        return f"{100 * cell.value:.15g}%"
    return "" if cell.value is None else " ".join(str(cell.value).split())
