"""Reader for raw EXFOR entries. The NRDC's ForEXy package parses the records."""

import io
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from nuctl.errors import InputError, NuctlError
from nuctl.formats.exfor_dictionary import get_dictionary_path
from nuctl.formats.files import format_os_error

_ENTRY_START = re.compile(r"^ENTRY {5}.{7}(\w{5})", re.MULTILINE)
_ENTRY_END = re.compile(r"^ENDENTRY.*", re.MULTILINE)
# A deleted subentry may consist of its opening record alone, which ForEXy cannot parse.
_EMPTY_SUBENTRY = re.compile(
    r"^(NOSUBENT .*\n|SUBENT .*\n(ENDSUBENT.*\n|(?=(NO)?SUBENT |ENDENTRY)))", re.MULTILINE
)
_KEYWORDS = ["REACTION", "STATUS", "AUTHOR", "REFERENCE", "DECAY-DATA", "ERR-ANALYS"]
# ForEXy prints this before the line at which it aborts, or at which a field is not numeric.
_FOREXY_ERROR = re.compile(r"^\*\* +(.*\n.*)", re.MULTILINE)


class ExforCell(NamedTuple):
    """One numeric field of a DATA or COMMON section."""

    value: float
    unit: str
    is_repeated: bool  # the row has earlier values under the same heading


@dataclass(frozen=True)
class ExforDataset:
    """The data of one reaction in one subentry."""

    location: str  # used in error messages
    subentry: str  # followed by '.' and the pointer if the subentry has several reactions
    author: str  # the first author
    year: str  # of the main reference
    status: frozenset[str]
    reactions: tuple[str, ...]  # codes such as '92-U-235(N,F)ELEM/MASS,CUM,FY'
    combination: str  # of the reactions, each written as %: '%' for one, '(%/%)' for a ratio
    flagged_nuclides: dict[float, list[str]]  # the nuclides under DECAY-DATA, by DECAY-FLAG
    error_descriptions: dict[str, str]  # the free text under ERR-ANALYS, by heading
    rows: list[dict[str, ExforCell]]  # keyed by heading; includes COMMON fields and omits blank fields


def is_exfor(text: str) -> bool:
    """Return whether `text` contains an ENTRY record."""
    return bool(_ENTRY_START.search(text))


def read_datasets(documents: Sequence[tuple[str, str]]) -> list[ExforDataset]:
    """Parse the datasets in `documents`, which are (name, text) pairs. Text between entries is ignored."""
    if not any(is_exfor(text) for _, text in documents):
        raise InputError(f"{documents[0][0]}: has no ENTRY record; expected EXFOR's exchange format (X4)")
    entries = [(name, entry) for name, text in documents for entry in _split_entries(name, text)]
    if not entries:
        return []
    try:
        # Loading ForEXy's dictionary is slower than parsing an entry, so all entries are parsed in one call.
        parsed_entries = _run_forexy(documents[0][0], "".join(entry for _, entry in entries))
    except InputError:
        parsed_entries = [parsed for name, entry in entries for parsed in _run_forexy(name, entry)]
    datasets: list[ExforDataset] = []
    for (name, _), entry in zip(entries, parsed_entries, strict=True):
        # Subentry 001 has the keywords and fields that apply to all other subentries.
        first_subentry = entry["subentries"][0]
        common_subentry = {} if "DATA" in first_subentry else first_subentry
        for subentry in entry["subentries"]:
            if "REACTION" in subentry and "DATA" in subentry:
                datasets += _iter_datasets(name, common_subentry, subentry)
    return datasets


def _split_entries(name: str, text: str) -> Iterator[str]:
    """Yield each non-empty entry of `text` as 66-column ASCII, without its empty subentries."""
    starts = list(_ENTRY_START.finditer(text))
    offsets = [*(start.start() for start in starts), len(text)]
    for start, next_offset in zip(starts, offsets[1:], strict=True):
        if not (end := _ENTRY_END.search(text, start.start(), next_offset)):
            raise InputError(f"{name}: entry {start[1]} is truncated; it has no ENDENTRY record")
        lines = text[start.start() : end.end()].splitlines()
        entry = _EMPTY_SUBENTRY.sub("", "".join(f"{line[:66]:66}\n" for line in lines))
        if entry.count("\n") > 2:
            yield entry.encode("ascii", "replace").decode()


def _run_forexy(name: str, text: str) -> list[dict[str, Any]]:
    """Convert `text` to ForEXy's JSON and return its entries. A parse failure raises InputError."""
    from forexy import x4_x4toj4

    dictionary_path, log = get_dictionary_path(), io.StringIO()
    try:
        with TemporaryDirectory() as directory, redirect_stdout(log):
            input_path, output_path = Path(directory, "raw"), Path(directory, "parsed")
            input_path.write_text(text)
            # Never prompt, skip record numbers, and expand two-digit years. With no URL, it stays offline.
            options = None, True, False, True, False, False
            x4_x4toj4.main(str(input_path), dictionary_path, "all", output_path, _KEYWORDS, *options)
            return json.loads(output_path.read_text())["entries"]
    except OSError as error:
        raise NuctlError(
            f"{name}: cannot be parsed in the temporary directory: {format_os_error(error)}"
        ) from error
    except (SystemExit, Exception) as error:  # on invalid input ForEXy exits or raises arbitrary exceptions
        messages = _FOREXY_ERROR.findall(log.getvalue()) or ["unexpected record"]
        raise InputError(f"{name}: is not valid EXFOR: {' '.join(messages[-1].split())}") from error


def _iter_datasets(
    name: str, common_subentry: dict[str, Any], subentry: dict[str, Any]
) -> Iterator[ExforDataset]:
    """Yield one dataset per REACTION of `subentry`, including the fields of `common_subentry`."""
    subentry_id = subentry["SUBENT"]["N1"]
    location = f"{name}, subentry {subentry_id}"

    def get_coded_items(keyword: str, pointer: str) -> list[Any]:
        items = common_subentry.get(keyword, []) + subentry.get(keyword, [])
        return [item for item in items if item["coded_information"] and item["pointer"] in ("", pointer)]

    def get_codes(keyword: str, pointer: str) -> list[Any]:
        return [item["coded_information"] for item in get_coded_items(keyword, pointer)]

    def parse_cells(table: dict[str, Any], values: list[Any], pointer: str) -> dict[str, ExforCell]:
        cells = {}
        for heading, unit, column_pointer, value in zip(
            table["heading"], table["unit"], table["pointer"], values, strict=False
        ):
            if value == "?":
                raise InputError(f"{location}: a value of {heading} is not a number")
            if value is not None and column_pointer in ("", pointer):
                cells[heading] = ExforCell(value, unit, is_repeated=heading in cells)
        return cells

    for reaction in subentry["REACTION"]:
        pointer, code = reaction["pointer"], reaction["coded_information"]
        if not code:
            raise InputError(f"{location}: the REACTION has no code")
        common_cells: dict[str, ExforCell] = {}
        for table in (source["COMMON"] for source in (common_subentry, subentry) if "COMMON" in source):
            common_cells |= parse_cells(table, table["value"], pointer)
        dates = [str(item["code_unit"][0]["field"]["date"]) for item in get_codes("REFERENCE", pointer)[:1]]
        data, flagged_nuclides = subentry["DATA"], defaultdict(list)
        for decay in get_codes("DECAY-DATA", pointer):
            flagged_nuclides[decay["flag"]].append(decay["nuclide"])
        yield ExforDataset(
            location=location,
            subentry=f"{subentry_id}.{pointer}".rstrip("."),
            author=next((authors[0] for authors in get_codes("AUTHOR", pointer)), ""),
            year="".join(dates)[:4],
            status=frozenset(status for item in get_codes("STATUS", pointer) for status in item["status"]),
            reactions=tuple(unit["unit"] for unit in code["code_unit"]),
            combination=code["unit_combination"].replace("(%)", "%").replace("//", "/"),
            flagged_nuclides=flagged_nuclides,
            error_descriptions={
                item["coded_information"]["heading"]: " ".join(item["free_text"])
                for item in get_coded_items("ERR-ANALYS", pointer)
            },
            rows=[common_cells | parse_cells(data, row, pointer) for row in data["value"]],
        )
