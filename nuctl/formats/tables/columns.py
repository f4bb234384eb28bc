"""Column declarations, and the matching of a table's headings to them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from functools import cached_property
from typing import NamedTuple

from nuctl.errors import InputError
from nuctl.formats.units import Quantity, get_conversion_factor

ERROR_NAMES = ("error", "err", "sigma", "unc", "uncertainty", "std", "total_error", "total_uncertainty")
_UNITS_BY_SUFFIX = {"mev": "MeV", "s": "s", "gw": "GW", "mw": "MW"}
_NAME_UNIT_PATTERNS = (
    re.compile(r"(?P<name>[^\[]+?)\s*\[(?P<unit>.*)\]"),
    re.compile(r"(?P<name>[^(]+?)\s*\((?P<unit>.*)\)"),
    re.compile(r"(?P<name>.+?)(?: in | ?/ ?|, ?)(?P<unit>.+)"),
    re.compile(r"(?P<name>.+?)[\s_]*(?P<unit>%)"),
    re.compile(r"(?P<name>.+)[\s_](?P<unit>[^\W\d_]+)"),
)
_BRACKETED_PATTERN_COUNT = 2  # in the first two patterns the suffix is always a unit, even if it is unknown
_ERROR_QUALIFIER = re.compile(
    r"(?<![a-z])(?:(rel|relative|fractional)|abs|absolute)(?![a-z])\.?", re.IGNORECASE
)
# HEPData's headings for a bin edge, and for the upper or lower side of an error.
HEPDATA_EDGE = re.compile(r"(.+?)(?: \[(.*)\])? (LOW|HIGH)")
HEPDATA_ERROR = re.compile(r"(.+) [+-]")


@dataclass(frozen=True)
class Column:
    """The declaration of a column for `read_table`.

    Attributes:
        name: The canonical name. Without `quantity`, a suffix _mev, _s, _gw or _mw sets the unit.
        quantity: The unit to convert to, and the plausible ranges.
        aliases: Other accepted headings.
        error_of: The name of the column whose uncertainty this is. This column then has the same unit,
            accepts headings such as "error" and "sigma", and may be given in percent of that column.
        ambiguous_headings: Words that are rejected in an unmatched heading, each with its error message.
        is_informational: Whether the column affects no result. If so, similar headings are not rejected.
        requires_prefix: Whether the heading of an uncertainty must start with `error_of`. Set it if the
            table has uncertainties of several columns.
    """

    name: str
    quantity: Quantity | None = None
    aliases: Sequence[str] = ()
    error_of: str = ""
    ambiguous_headings: Mapping[str, str] = field(default_factory=dict)
    is_informational: bool = False
    requires_prefix: bool = False

    @cached_property
    def unit(self) -> str | None:
        """The unit of `quantity`, or else the unit that the suffix of `name` implies."""
        if self.quantity:
            return self.quantity.unit
        stem, _, suffix = self.name.rpartition("_")
        return _UNITS_BY_SUFFIX.get(suffix.lower()) if stem else None

    @cached_property
    def accepted_names(self) -> tuple[str, ...]:
        error_names = ERROR_NAMES if self.error_of else ()
        unprefixed = () if self.requires_prefix else error_names
        return self.name, *self.aliases, *unprefixed, *(f"{self.error_of}_{name}" for name in error_names)

    @cached_property
    def normalized_names(self) -> set[str]:
        return set(map(normalize_name, self.accepted_names))

    @cached_property
    def stems(self) -> set[str]:
        """The normalized names, with and without their unit suffix: 'elowmev' and 'elow'."""
        partitions = (name.rpartition("_") for name in self.accepted_names if self.unit)
        return self.normalized_names | {
            normalize_name(stem)
            for stem, _, suffix in partitions
            if stem and get_conversion_factor(suffix, self.unit or "") == 1
        }


class Heading(NamedTuple):
    """A parsed cell of a table's header."""

    text: str
    position: int
    unit: str = ""
    is_relative: bool | None = None  # for an uncertainty; None if the heading does not specify it
    error_positions: tuple[int, ...] = ()  # HEPData's (+, -) pairs of error columns, added in quadrature


class ColumnRequest:
    """The required and optional columns of one `read_table` call."""

    def __init__(
        self,
        required: Sequence[str | Column | tuple[str | Column, ...]],
        optional: Sequence[str | Column],
        aliases: Mapping[str, str],
    ) -> None:
        def build_column(item: str | Column) -> Column:
            column = Column(item) if isinstance(item, str) else item
            extra_aliases = [alias for alias, name in aliases.items() if name == column.name]
            return replace(column, aliases=(*column.aliases, *extra_aliases))

        groups = [list(map(build_column, item if isinstance(item, tuple) else [item])) for item in required]
        self.required_groups = [[column.name for column in group] for group in groups]
        self.optional = [build_column(item) for item in optional]
        self.columns = {column.name: column for group in (self.optional, *groups) for column in group}

    def get_unit(self, column: Column) -> str | None:
        """Return the unit of `column`. An uncertainty has the unit of its value column."""
        return self.columns[column.error_of].unit if column.error_of in self.columns else column.unit

    def match_header(self, header: Sequence[str]) -> dict[str, list[Heading]]:
        """Map each column name to the headings in `header` that match it with the best rank."""
        ranked_headings: dict[str, list[tuple[int, Heading]]] = {}
        for position, text in enumerate(header):
            normalized = ""
            if len(text) < 200:
                normalized = f"{normalize_name(text)} {normalize_name(_ERROR_QUALIFIER.sub('', text))}"
            matches = [
                (*match, name)
                for name, column in self.columns.items()
                if (text.endswith(("LOW", "HIGH")) or any(stem in normalized for stem in column.stems))
                and (match := self._match_heading(column, Heading(text.strip(), position)))
            ]
            if matches:
                rank, heading, name = min(matches, key=lambda match: (match[0], bool(match[1].unit)))
                ranked_headings.setdefault(name, []).append((rank, heading))
        matched = {
            name: [heading for rank, heading in pairs if rank == min(pairs)[0]]
            for name, pairs in ranked_headings.items()
        }
        # Reassign a generic heading such as 'error' to an uncertainty whose value column is present.
        for name in [name for name in matched if self.columns[name].error_of not in ("", *matched)]:
            for column in self.columns.values():
                is_unmatched_error = column.error_of in matched and column.name not in matched
                if is_unmatched_error and name in matched and self._match_heading(column, matched[name][0]):
                    matched[column.name] = matched.pop(name)
        return self._add_hepdata_errors(header, matched)

    def list_missing_columns(self, present_names: Iterable[str]) -> list[str]:
        """Return each required group that has no column in `present_names`, formatted as 'a or b'."""
        return [" or ".join(names) for names in self.required_groups if set(names).isdisjoint(present_names)]

    def assign_headings(self, header: Sequence[str], location: str) -> tuple[dict[str, Heading], list[str]]:
        """Return the heading of each matched column, and the unmatched headings.

        Raises InputError if two headings match one column, or an unmatched heading resembles a column.
        """
        matched = self.match_header(header)
        for name, (first, *duplicates) in matched.items():
            if duplicates:
                raise InputError(
                    f"{location}: two columns both mean {name}: '{first.text}' and '{duplicates[0].text}'"
                )
        assigned = {name: headings[0] for name, headings in matched.items()}
        used_positions = {
            position
            for heading in assigned.values()
            for position in (heading.position, *heading.error_positions)
        }
        ignored_headings = [
            text.strip()
            for position, text in enumerate(header)
            if position not in used_positions and text.strip()
        ]
        for text in ignored_headings:
            self._reject_similar_heading(text, assigned, location)
        return assigned, ignored_headings

    def _match_heading(self, column: Column, heading: Heading) -> tuple[int, Heading] | None:
        """Return the rank of the match (0 is the canonical name) and `heading` with its unit, or None."""
        text, expected_unit = heading.text, self.get_unit(column)
        if HEPDATA_ERROR.fullmatch(text):
            return None
        if edge := HEPDATA_EDGE.fullmatch(text):
            _, unit, side = edge.groups()
            is_convertible = expected_unit and unit and get_conversion_factor(unit, expected_unit)
            if is_convertible and side.lower() in _split_words(column.name):
                return 1, heading._replace(unit=unit)
        if column.error_of and (qualifier := _ERROR_QUALIFIER.search(text)):
            text = _ERROR_QUALIFIER.sub("", text).strip(" _")
            heading = heading._replace(is_relative=bool(qualifier[1]))
        normalized = normalize_name(text)
        if "%" not in text and "meV" not in text and normalized in column.normalized_names:
            return int(normalized != normalize_name(column.name) or heading.is_relative is not None), heading
        for index, pattern in enumerate(_NAME_UNIT_PATTERNS):
            if (match := pattern.fullmatch(text)) and normalize_name(match["name"]) in column.stems:
                unit, is_bracketed = match["unit"].strip(" ,"), index < _BRACKETED_PATTERN_COUNT
                dimensionless_factor = get_conversion_factor(unit, "")
                if get_conversion_factor(unit, expected_unit or "") or (
                    column.error_of and dimensionless_factor
                ):
                    # A count suffix is not a unit here: 'reactor_events' must not match the column 'reactor'.
                    if is_bracketed or expected_unit or dimensionless_factor != 1:
                        return 1, heading._replace(unit=unit)
                elif is_bracketed:
                    return 3, heading._replace(unit=unit)
        # 'power' matches 'power_gw' only if a declared range can verify the unit.
        return (2, heading) if column.quantity and normalized in column.stems else None

    def _add_hepdata_errors(
        self, header: Sequence[str], matched: dict[str, list[Heading]]
    ) -> dict[str, list[Heading]]:
        """Add to `matched` the pairs such as 'stat +' and 'stat -' that follow a HEPData variable."""
        errors_by_variable: dict[int, list[int]] = {}
        variable_position = 0
        for position, text in enumerate(header):
            if HEPDATA_ERROR.fullmatch(text.strip()):
                errors_by_variable.setdefault(variable_position, []).append(position)
            else:
                variable_position = position
        matched_positions = {heading.position for headings in matched.values() for heading in headings}
        has_single_unmatched = len(errors_by_variable) == 1 and matched_positions.isdisjoint(
            errors_by_variable
        )
        for column in self.columns.values():
            if column.error_of not in self.columns or column.name in matched:
                continue
            if column.error_of not in matched and has_single_unmatched:
                # The only variable with errors is the value column, regardless of its heading.
                (variable_position,) = errors_by_variable
                match = _NAME_UNIT_PATTERNS[0].fullmatch(text := header[variable_position].strip())
                matched[column.error_of] = [Heading(text, variable_position, match["unit"] if match else "")]
            if column.error_of not in matched:
                continue
            positions = errors_by_variable.get(matched[column.error_of][0].position, [])
            total_positions = [i for i in positions if normalize_name(header[i]).startswith("tot")]
            positions = total_positions or positions
            if positions and len(positions) % 2 == 0:
                labels = " and ".join(header[i].strip()[:-2] for i in positions[::2])
                matched[column.name] = [Heading(labels, positions[0], error_positions=tuple(positions))]
        return matched

    def _reject_similar_heading(self, text: str, assigned: Mapping[str, Heading], location: str) -> None:
        """Raise InputError if the unmatched heading `text` resembles a column that is not in `assigned`."""
        assigned_stems = {stem for name in assigned for stem in self.columns[name].stems}
        for column in self.columns.values():
            if column.name in assigned or column.is_informational:
                continue
            for word, message in column.ambiguous_headings.items():
                if normalize_name(word) in _split_words(text):
                    raise InputError(f"{location}: the column '{text}' {message}")
            # If an alternative satisfies a required group, generic aliases ('date', 'week') are not compared.
            names = column.stems if column in self.optional else {normalize_name(column.name)}
            names = names | {name for name in column.normalized_names if re.search(r"\d", name)}
            if any(_is_similar(text, name) for name in names - assigned_stems):
                raise InputError(
                    f"{location}: the column '{text}' may be meant as {column.name}; "
                    "if so, give it that name, and if not, rename or remove it"
                )


def normalize_name(name: str) -> str:
    """Case-fold `name` and remove everything except letters and digits."""
    return re.sub(r"[\W_]", "", name.casefold())


def _split_words(text: str) -> list[str]:
    """Split `text` at punctuation, whitespace and camel-case boundaries into case-folded words."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", text).casefold())


def _is_similar(text: str, name: str) -> bool:
    """Return whether the heading `text` contains `name` as words, is a prefix of it, or misspells it."""
    words = _split_words(text[:200])
    if len(name) < 3 or not words:
        return False
    ngrams = {"".join(words[start : start + length]) for start in range(len(words)) for length in (1, 2, 3)}
    if name in ngrams or f"{name}s" in ngrams:
        return True
    normalized = "".join(words)
    if re.sub(r"\D", "", normalized) != re.sub(r"\D", "", name):
        return False
    is_prefix = len(normalized) >= 3 and name.startswith(normalized)
    return is_prefix or (len(name) >= 6 and SequenceMatcher(None, normalized, name).ratio() >= 0.8)
