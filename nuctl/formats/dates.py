"""Parsing and formatting of table dates, represented as days since 1970-01-01 UTC."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta, timezone
from functools import partial

from dateutil import parser

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.tables import Table

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_YEAR_LAST_DATE = re.compile(r"(\d{1,2})([./-])(\d{1,2})\2\d{4}")
# dateutil follows POSIX and parses UTC+8 as the offset -08:00. In a table it means +08:00.
_UTC_OFFSET = re.compile(r"\(?(?:UTC|GMT)(?:\s*([+−-])\s*(\d\d?)(?::?([0-5]\d))?)?\)?$", re.IGNORECASE)
_NAMED_ZONE_OFFSET = re.compile(r":\d\d[\d.]*\s*(?![AP]M)[A-Z]+[+-]\d")
_DATE_FORMAT_LABEL = re.compile(r"[ymdhst:/. -]*|date|iso.*", re.IGNORECASE)


def read_dates(table: Table, columns: Sequence[str]) -> list[Array]:
    """Parse each of `columns` as days since EPOCH.

    A date such as 03/04/2020 raises InputError unless another date in `columns` fixes the day-month order.
    """
    texts = [text.strip() for column in columns for text in table.cells[column].cat.categories]
    leading_fields = [(int(match[1]), int(match[3])) for match in map(_YEAR_LAST_DATE.match, texts) if match]
    day_first_flags = {first > 12 for first, second in leading_fields if max(first, second) > 12}

    def parse_days(default_zone: timezone, text: str) -> float:
        day_first = False
        if match := _YEAR_LAST_DATE.match(text):
            if match[2] != "." and len(day_first_flags) != 1 and int(match[1]) != int(match[3]):
                raise ValueError("the order of day and month is ambiguous; write YYYY-MM-DD")
            day_first = match[2] == "." or True in day_first_flags
        return (_parse_datetime(text, day_first, default_zone) - EPOCH) / timedelta(days=1)

    return [
        table.parse_column(column, partial(parse_days, _get_column_timezone(table, column)))
        for column in columns
    ]


def format_date(days: float) -> str:
    """Format `days` since EPOCH as ISO 8601, omitting the time if it is midnight."""
    timestamp = EPOCH + timedelta(seconds=round(days * 86_400))
    return timestamp.strftime("%Y-%m-%dT%H:%M:%S").removesuffix("T00:00:00")


def _get_column_timezone(table: Table, column: str) -> timezone:
    """Return the default time zone of `column`, from a heading such as 'start (UTC+8)'."""
    heading = table.headings[column]
    if _DATE_FORMAT_LABEL.fullmatch(heading.unit):
        return UTC
    if (match := _UTC_OFFSET.match(heading.unit)) and int(match[2] or 0) < 24:
        return _build_timezone(match)
    raise InputError(
        f"{table.path}: '{heading.unit}' in the column {column} is not a UTC offset such as UTC+8"
    )


def _build_timezone(match: re.Match[str]) -> timezone:
    offset = timedelta(hours=int(match[2] or 0), minutes=int(match[3] or 0))
    return timezone(offset if match[1] == "+" else -offset)


def _parse_datetime(text: str, day_first: bool, zone: timezone) -> datetime:
    """Parse `text` and convert it to UTC. `zone` applies if `text` has no offset."""

    def resolve_timezone(name: str | None, offset: int | None) -> int | timezone:
        if name and offset is None:
            raise ValueError(name)
        return zone if offset is None else offset

    try:
        if match := _UTC_OFFSET.search(text):
            text, zone = text[: match.start()], _build_timezone(match)
        if _NAMED_ZONE_OFFSET.search(text):
            raise ValueError(text)
        # dateutil fills missing fields from `default`, so an incomplete date parses differently with each.
        parsed, reparsed = (
            parser.parse(text, default=default, dayfirst=day_first, tzinfos=resolve_timezone)
            for default in (datetime(2000, 1, 1), datetime(2004, 3, 2))
        )
        if parsed == reparsed and str(parsed.year) in text:
            return parsed.astimezone(UTC)
    except ValueError, ArithmeticError:
        pass
    raise ValueError("expected a date with a four-digit year, such as 2020-03-31 or 2020-03-31T12:00+08:00")
