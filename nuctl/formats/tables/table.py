"""The result of `read_table`, with methods that parse, convert and validate its columns."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.tables.columns import ColumnRequest, Heading
from nuctl.formats.tables.text import MISSING_VALUES, NUMBER, normalize_number
from nuctl.formats.units import Quantity, get_conversion_factor, scale_values

if TYPE_CHECKING:
    import pandas as pd

# The ranges of an uncertainty column that declares no Quantity.
DEFAULT_ERROR_QUANTITY = Quantity(within=(0, math.inf), typical=(1e-4, 1.5), relative_to="its value")
_AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 may mean 1234 or 1.234


@dataclass(frozen=True)
class Table:
    """The text cells of a table. A method that parses a column reports the line of the first invalid cell.

    Attributes:
        path: The file name, or the name of an in-memory table.
        cells: The cells by column name; categorical, so that each distinct string is parsed once.
        line_numbers: The 1-based line number of each row, or the index of a DataFrame.
        separator: The cell separator.
        row_label: "line" or "row"; precedes the line number in error messages.
        request: The column declarations.
        headings: The heading that matched each column.
        ignored_headings: The headings that matched no column.
    """

    path: str
    cells: "pd.DataFrame"
    line_numbers: Array
    separator: str
    row_label: str = "line"
    request: ColumnRequest = field(default_factory=lambda: ColumnRequest((), (), {}))
    headings: Mapping[str, Heading] = field(default_factory=dict)
    ignored_headings: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.line_numbers)

    def __contains__(self, column: str) -> bool:
        return column in self.cells

    def format_location(self, row: int) -> str:
        """Return the file name and the line number of the row with index `row`."""
        return f"{self.path}, {self.row_label} {self.line_numbers[row]}"

    def describe(self) -> str:
        """Return a sentence that lists the heading matched to each column, and the ignored headings."""
        matches = []
        for name, heading in sorted(self.headings.items(), key=lambda item: item[1].position):
            unit = f" (in {heading.unit})" if heading.unit not in heading.text else ""
            matches.append((name if heading.text == name else f"'{heading.text}' as {name}") + unit)
        ignored = ", ".join(f"'{text}'" for text in self.ignored_headings)
        suffix = f"; ignored {ignored}" if ignored else ""
        return f"{self.path}: took {', '.join(matches)}{suffix}."

    def reject_row(self, row: int, message: str) -> NoReturn:
        """Raise InputError with the location of `row` and `message`."""
        raise InputError(f"{self.format_location(row)}: {message}")

    def validate_rows(self, is_valid: Array, format_message: Callable[[int], str]) -> None:
        """Raise InputError with `format_message(row)` for the first row where `is_valid` is False."""
        if not is_valid.all():
            row = int(np.argmin(is_valid))
            self.reject_row(row, format_message(row))

    def select_rows(self, rows: Array | slice) -> Table:
        """Return the table restricted to `rows`, a boolean mask or a slice."""
        cells = self.cells[rows].astype(str).astype("category")
        return replace(self, cells=cells, line_numbers=self.line_numbers[rows])

    def validate_unique(self, keys: Array, key_name: str) -> None:
        """Raise InputError at the first row whose element of `keys` duplicates that of an earlier row."""
        _, unique_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
        first_rows = unique_rows[inverse]
        self.validate_rows(
            first_rows == np.arange(len(self)),
            lambda row: f"repeats the {key_name} of {self.row_label} {self.line_numbers[first_rows[row]]}",
        )

    def parse_increasing(self, column: str) -> Array:
        """Return `numbers(column)`. Raises InputError unless the values are strictly increasing."""
        values = self.numbers(column)
        self.validate_rows(
            np.diff(values, prepend=-np.inf) > 0, lambda _: f"{column} must be strictly increasing"
        )
        return values

    def parse_column(self, column: str | int, parse_cell: Callable[[str], Any]) -> Array:
        """Apply `parse_cell` to each cell of `column`. Its ValueError becomes an InputError with the line."""
        codes = self.cells[column].cat.codes.to_numpy()
        label = column if isinstance(column, str) else "an error"
        values, messages = [], {}
        for code, text in enumerate(self.cells[column].cat.categories):
            try:
                values.append(parse_cell(text.strip()))
            except ValueError as error:
                messages[code] = f"{label} is {text.strip()[:40]!r}: {error}"
        if messages:
            self.validate_rows(~np.isin(codes, list(messages)), lambda row: messages[codes[row]])
        return np.array(values)[codes]

    def parse_strings(self, column: str) -> Array:
        """Return `column` as strings, without the apostrophe with which `write_table` escapes a formula."""
        return self.parse_column(column, lambda text: re.sub(r"^'(?=[=+@-])", "", text))

    def numbers(
        self, column: str, *, blank: float | None = None, reference: Array | float | None = None
    ) -> Array:
        """Parse `column` as finite numbers, convert them to its declared unit, and validate its ranges.

        Args:
            column: The canonical name of the column.
            blank: The value of an empty cell. If it is None, an empty cell is an error.
            reference: The denominator for a Quantity that sets `relative_to`.

        Returns:
            A float array [row]. An uncertainty is absolute, in the unit of its value column.

        Raises:
            InputError: If a cell is not a number or is out of range, or the unit cannot be converted.
        """
        declaration, allow_blank = self.request.columns.get(column), blank is not None
        if declaration and declaration.error_of in self:
            values = self._parse_errors(column, allow_blank)
        else:
            values, factor = self._parse_and_convert(column, allow_blank)
            if declaration and declaration.quantity:
                declaration.quantity.validate_values(
                    values, column, self.format_location, reference=reference, factor=factor
                )
        return values if blank is None else np.where(np.isnan(values), blank, values)

    def _parse_raw_numbers(self, column: str | int, allow_blank: bool) -> tuple[Array, Array]:
        """Return the unconverted numbers of `column` (NaN if empty), and a mask of the cells ending in %."""
        values = self.parse_column(
            column,
            lambda text: (
                np.nan if allow_blank and text.lower() in MISSING_VALUES else self.parse_number(text)
            ),
        )
        return values, self.parse_column(column, lambda text: text.endswith("%"))

    def _get_unit_factor(self, column: str, unit: str) -> float:
        """Return the conversion factor from `unit` to the declared unit of `column`."""
        if not unit:
            return 1.0
        expected_unit = self.request.get_unit(self.request.columns[column])
        if (factor := get_conversion_factor(unit, expected_unit or "")) is None:
            if expected_unit is None and unit not in self.headings[column].text:
                return 1.0  # the unit row is ignored for a column that declares no unit
            raise InputError(
                f"{self.path}: the column '{self.headings[column].text}' is in '{unit}', "
                f"which cannot be converted to {expected_unit or 'a dimensionless number'}"
            )
        return factor

    def _parse_and_convert(self, column: str, allow_blank: bool) -> tuple[Array, float]:
        """Return the numbers of `column` in its declared unit, and the conversion factor."""
        values, is_percent = self._parse_raw_numbers(column, allow_blank)
        factor = self._get_unit_factor(column, self.headings[column].unit if column in self.headings else "")
        if is_percent.any() and column in self.headings and (unit := self.request.columns[column].unit):
            self.validate_rows(
                ~is_percent | bool(get_conversion_factor("%", unit)),
                lambda _: f"{column} is in %, but must be in {unit}",
            )
        return np.where(is_percent, values, scale_values(values, factor)), factor

    def _parse_errors(self, column: str, allow_blank: bool) -> Array:
        """Return the validated absolute uncertainties of `column`, combining HEPData's error components."""
        declaration, heading = self.request.columns[column], self.headings[column]
        values, _ = self._parse_and_convert(declaration.error_of, True)
        if heading.error_positions:
            sides = np.abs(
                [self._parse_absolute_errors(column, i, values, True) for i in heading.error_positions]
            )
            has_error = np.isfinite(sides).sum(axis=0) > 0
            self.validate_rows(has_error | allow_blank, lambda _: f"{declaration.error_of} has no error")
            sides = np.nan_to_num(sides)
            errors = np.where(has_error, np.linalg.norm((sides[::2] + sides[1::2]) / 2, axis=0), np.nan)
        else:
            errors = self._parse_absolute_errors(column, column, values, allow_blank)
            self.validate_rows(~(errors < 0), lambda _: f"{column} is negative")
        unit = self.request.get_unit(declaration) or ""
        quantity = declaration.quantity or replace(DEFAULT_ERROR_QUANTITY, unit=unit)
        quantity.validate_values(
            errors,
            column,
            self.format_location,
            reference=values if quantity.relative_to else None,
            hint=f"if it is in percent of {declaration.error_of}, name the column '{column} (%)'",
        )
        return errors

    def _parse_absolute_errors(
        self, column: str, cells_key: str | int, values: Array, allow_blank: bool
    ) -> Array:
        """Parse `cells[cells_key]`, one component of the uncertainty `column`, in the unit of `values`."""
        value_column = self.request.columns[column].error_of
        heading, value_unit = self.headings[column], self.headings[value_column].unit
        errors, error_has_percent_sign = self._parse_raw_numbers(cells_key, allow_blank)
        is_error_unit_percent = get_conversion_factor(heading.unit, "%") == 1
        is_value_unit_percent = get_conversion_factor(value_unit, "%") == 1
        value_has_percent_sign = self.parse_column(value_column, lambda text: text.endswith("%"))
        is_implicitly_relative = heading.is_relative is None and is_error_unit_percent
        if is_implicitly_relative and (is_value_unit_percent or value_has_percent_sign.any()):
            raise InputError(
                f"{self.path}: {value_column} is in percent, so '{heading.text}' may be relative or "
                f"absolute; name it '{column} (% relative)' or '{column} (% absolute)'"
            )
        if heading.is_relative or is_implicitly_relative:
            fractions = np.where(error_has_percent_sign | (not is_error_unit_percent), errors, errors / 100)
            return fractions * np.abs(values)
        converted_errors = scale_values(errors, self._get_unit_factor(column, heading.unit or value_unit))
        # An error with a percent sign is relative, unless its value has one too, as in 6.1% ± 0.2%.
        is_absolute = value_has_percent_sign | (heading.is_relative is False)
        percent_errors = errors * np.where(is_absolute, 1, np.abs(values))
        return np.where(error_has_percent_sign, percent_errors, converted_errors)

    def parse_number(self, text: str) -> float:
        """Parse one cell, dividing by 100 if it ends in %. Raises ValueError, as `parse_column` expects."""
        digits = normalize_number(text)
        if not NUMBER.fullmatch(digits):
            raise ValueError("a number is needed")
        if _AMBIGUOUS_NUMBER.fullmatch(digits) and self._decimal_separators != {digits[-4]}:
            raise ValueError(
                f"'{digits[-4]}' may be a decimal or a thousands separator; write 1234 or 1.2340"
            )
        value = float(re.sub("[dD]", "e", digits).replace(",", "."))
        if not math.isfinite(value):
            raise ValueError("the number is too large")
        return value / 100 if text.endswith("%") else value

    @cached_property
    def _decimal_separators(self) -> set[str]:
        """The decimal separators that occur in the table's unambiguous numbers."""
        texts = (
            normalize_number(text) for column in self.cells for text in self.cells[column].cat.categories
        )
        numbers = (text for text in texts if NUMBER.fullmatch(text) and not _AMBIGUOUS_NUMBER.fullmatch(text))
        separators = {character for text in numbers for character in ".," if character in text}
        # Spreadsheets that use '.' as the thousands separator delimit cells with semicolons or tabs.
        return separators or (set() if self.separator in ";\t" else {"."})
