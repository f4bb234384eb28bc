"""Tokenization of text files into lines and cells."""

import csv
import io
import re
from collections.abc import Callable, Iterable
from contextlib import closing
from itertools import compress, groupby, takewhile
from operator import methodcaller, not_
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.archives import Document, is_blank, is_workbook, iter_documents
from nuctl.formats.files import PathLike

if TYPE_CHECKING:
    import pandas as pd

MAX_COLUMNS, MAX_CELLS = 5000, 50_000_000
MAX_LINE_LENGTH = 100 * MAX_COLUMNS
MAX_HEADER_LINE = 100  # the number of lines that are searched for the header
MAX_LISTED_ERRORS = 3  # of the sheets or archive members without the table
SEPARATORS = ("\t", ";", "|", ",", " ")
NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eEdD][+-]?\d+)?", re.ASCII)
# An empty row, a comment or a horizontal rule. Error values such as #N/A and #DIV/0! are not comments.
IGNORED_LINE = re.compile(r'[\s,;|"]*$|[\s"]*#(?!N/A|[A-Z/0]+[!?])|[\s|+:]*+[-=]{3}[-=\s,;|+:]*$')
MISSING_VALUES = {"", "na", "n/a", "nan", "-"}
HEPDATA_PREFIX = "#: "
# A space-separated token. A unit in brackets is part of the preceding token.
_TOKEN = re.compile(r'"([^"]*)"|([^\s(\[]*(?:\s*\[[^\]]*\]|\s*\((?:[^()]|\([^()]*\))*\))+(?!\S)|\S+)')


def find_table[Start](
    source: PathLike | Document, find_start: Callable[[str, list[str]], Start]
) -> tuple[str, list[str], Start]:
    """Return the name and the lines of the document of `source` that holds a table, and its start.

    `find_start(name, lines)` raises InputError for a document without the table. The first sheet of a
    workbook takes precedence. Otherwise exactly one sheet or archive member must hold the table.
    """
    if isinstance(source, Document):
        lines = _split_lines(source)
        return source.name, lines, find_start(source.name, lines)
    if (path := Path(source)).is_dir():
        raise InputError(f"{path}: is a directory")
    matches, errors = [], []
    with closing(iter_documents(path)) as documents:
        for index, document in enumerate(documents):
            if is_blank(document):
                continue
            try:
                lines = _split_lines(document)
                matches.append((document.name, lines, find_start(document.name, lines)))
            except InputError as error:
                errors.append(error)
            if len(matches) > 1 or (matches and index == 0 and is_workbook(path)):
                break
    if len(matches) > 1:
        first_name, second_name = (name.removeprefix(f"{path}, ") for name, *_ in matches)
        raise InputError(
            f"{path}: holds two tables, {first_name} and {second_name}; save one of them as a separate file"
        )
    if matches:
        return matches[0]
    if len(errors) > 1:
        raise InputError("; ".join(map(str, errors[:MAX_LISTED_ERRORS])))
    raise errors[0] if errors else InputError(f"{path}: is empty")


def _split_lines(document: Document) -> list[str]:
    """Return the lines of `document`. Raises InputError if one is longer than MAX_LINE_LENGTH."""
    name, text = document
    lines = text.replace("\N{NO-BREAK SPACE}", " ").split("\n")
    if len(longest_line := max(lines, key=len)) > MAX_LINE_LENGTH:
        line_number = lines.index(longest_line) + 1
        raise InputError(f"{name}, line {line_number}: is over the limit of {MAX_LINE_LENGTH:,} characters")
    return _join_hepdata_blocks(name, lines) if text.startswith(HEPDATA_PREFIX) else lines


def normalize_number(text: str) -> str:
    """Strip whitespace and a trailing percent sign from `text`, and replace the Unicode minus sign."""
    return text.strip().removesuffix("%").strip().replace("−", "-")


def is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(normalize_number(cell)))


def count_numbers(cells: Iterable[str]) -> int:
    return sum(map(is_number, cells))


def split_line(line: str, separator: str) -> list[str]:
    """Split `line` into cells, respecting quotes. Return [] if it is not valid CSV."""
    if separator == " ":
        return [quoted or unquoted for quoted, unquoted in _TOKEN.findall(line)]
    try:
        return next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []


def find_first_row(name: str, lines: list[str]) -> tuple[int, str, list[str]]:
    """Return the line index of the first numeric row, the separator, and the cells of the preceding line."""
    stripped = [(i, line.strip().rstrip(",;|")) for i, line in enumerate(lines[:MAX_HEADER_LINE])]
    candidates = [(i, line) for i, line in stripped if not IGNORED_LINE.match(line)]
    sample_line = max(
        (line for _, line in candidates), key=lambda line: len(re.findall(r"\d+", line)), default=""
    )
    # A comma that no space follows may be a decimal comma, so it has the lowest priority in a tie.
    separators = sorted(SEPARATORS, key=lambda option: option == "," and not re.search(r",\s", sample_line))
    separator = max(separators, key=lambda option: count_numbers(split_line(sample_line, option)))
    previous_rows: list[list[str]] = [[], []]
    for position, (line_index, line) in enumerate(candidates):
        cells = split_line(line, separator)
        number_count = count_numbers(cells)
        # A numeric majority suffices, so that a first row with an invalid cell is rejected and not skipped.
        if len(cells) > 1 and 2 * number_count > len(cells):
            previous_row = previous_rows[-1]
            is_next_row_longer = all(
                len(split_line(next_line, separator)) > len(cells)
                for _, next_line in candidates[position + 1 : position + 2]
            )
            is_triangular = number_count == 2 and is_next_row_longer and len(previous_row) == len(cells) - 1
            if is_triangular and is_number(previous_row[-1]):
                # The previous line is the one-element first row of a lower triangle.
                return candidates[position - 1][0], separator, previous_rows[-2]
            comment_cells = split_line(lines[line_index - 1].lstrip("# "), separator) if line_index else []
            return line_index, separator, previous_row or comment_cells
        previous_rows.append(cells)
    raise InputError(f"{name}: no row of numbers found")


def read_cells(name: str, lines: list[str], start: int, separator: str) -> tuple["pd.DataFrame", Array]:
    """Parse `lines[start:]` into categorical text columns. Also return each row's 1-based line number."""
    import pandas as pd  # slow to import, and the writers do not need it

    is_row = np.fromiter(map(not_, map(IGNORED_LINE.match, lines)), bool, len(lines))
    is_row[:start] = False
    if not (line_indices := np.flatnonzero(is_row)).size:
        raise InputError(f"{name}: has a header but no rows")
    body = [line.partition(" # ")[0].strip(" ") for line in compress(lines, is_row.tolist())]
    if separator == " ":
        body = [line.replace("\t", " ").strip() for line in body]
        width = max(map(len, map(str.split, body)))
    else:
        width = 1 + max(map(methodcaller("count", separator), body))
    if width > MAX_COLUMNS or width * len(body) > 10 * sum(map(len, body)) + MAX_COLUMNS:
        raise InputError(
            f"{name}: a row has {width:,} cells, which is over the limit of {MAX_COLUMNS:,} "
            "or far more than in the other rows"
        )
    if width * len(body) > MAX_CELLS:
        raise InputError(f"{name}: has {width * len(body):,} cells, over the limit of {MAX_CELLS:,}")
    try:
        cells = pd.read_csv(
            io.BytesIO("\n".join(body).encode()),
            sep=separator,
            names=range(width + (separator == " ")),
            dtype=str,
            na_filter=False,
            skipinitialspace=True,
            skip_blank_lines=False,
        )
    except pd.errors.ParserError:
        cells = pd.DataFrame()
    if len(cells) != len(line_indices):
        unbalanced = (i for i, line in zip(line_indices, body, strict=True) if line.count('"') % 2)
        line_number = next(unbalanced, line_indices[0]) + 1
        raise InputError(f"{name}, line {line_number}: a quotation mark is not closed on its line")
    return cells.astype("category"), line_indices + 1


def get_nonempty_mask(cells: "pd.DataFrame") -> Array:
    """Return a boolean array [row, column] that is True where a cell is not blank."""
    columns = (cells[column].cat for column in cells)
    return np.column_stack(
        [np.array([bool(text.strip()) for text in column.categories])[column.codes] for column in columns]
    )


def _join_hepdata_blocks(name: str, lines: list[str]) -> list[str]:
    """Join the blocks of a HEPData CSV file, one per dependent variable, on their common leading columns."""
    groups = groupby(range(len(lines)), key=lambda i: bool(IGNORED_LINE.match(lines[i])))
    first_block, *other_blocks = [list(indices) for is_ignored, indices in groups if not is_ignored] or [[]]
    if not other_blocks:
        return lines
    rows = [split_line(lines[i], ",") for i in first_block]
    for block in other_blocks:
        block_rows = [split_line(lines[i], ",") for i in block]
        column_pairs = zip(zip(*rows, strict=False), zip(*block_rows, strict=False), strict=False)
        common_count = len(list(takewhile(lambda pair: pair[0] == pair[1], column_pairs)))
        if not common_count:
            raise InputError(f"{name}, line {block[0] + 1}: starts a second table; use one file per table")
        rows = [row + block_row[common_count:] for row, block_row in zip(rows, block_rows, strict=True)]
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(rows)
    return lines[: first_block[0]] + buffer.getvalue().split("\n")
