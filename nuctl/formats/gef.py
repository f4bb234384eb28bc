"""Parser for independent yields in the output of the GEF code (K.-H. Schmidt and B. Jurado)."""

import re
from typing import NamedTuple

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError


class GefCalculation(NamedTuple):
    """The result of one GEF run. GEF appends to its output file, so a file may contain several."""

    compound: tuple[int, int]  # Z and A of the fissioning nucleus
    energy_mev: float
    event_count: int
    charge: Array
    mass: Array
    value: Array  # yield per fission, after prompt neutron emission


def is_gef(text: str) -> bool:
    """Return whether the first 4000 characters of `text` contain the tag <GEF>."""
    return "<GEF>" in text[:4000]


def read_calculations(name: str, text: str) -> list[GefCalculation]:
    """Parse each <GEF> element of `text`. `name` identifies the file in error messages."""
    # The elements contain unescaped '<' and '&', so an XML parser cannot be used.
    elements = text.split("<GEF>")[1:]
    return [
        _parse_calculation(f"{name}, calculation {number}", element)
        for number, element in enumerate(elements, start=1)
    ]


def _parse_calculation(location: str, element: str) -> GefCalculation:
    def require_match(pattern: str, error_message: str) -> re.Match[str]:
        if match := re.search(pattern, element, re.DOTALL):
            return match
        raise InputError(f"{location}: {error_message}")

    nucleus = require_match(r"nucleus Z =\s*(\d+)\s*,\s*A =\s*(\d+)", "the title has no nucleus Z and A")
    energy = require_match(
        r"\(n,f\) with En =\s*(\d*\.?\d+(?:[eE][+-]?\d+)?)\s*MeV",
        "is not neutron-induced fission at one energy",
    )
    event_count = require_match(r"with\s+([1-9]\d*) events", "the title has no event count")
    table = require_match(
        r"<Independent_yields>.*?post-neutron[^\n]*\n(.*?)</Independent_yields>",
        "has no complete <Independent_yields> table; the file may be truncated",
    )
    rows = []
    for line in filter(str.strip, table[1].splitlines()):
        if not re.match(r"\s*\d{1,3}\s+\d{1,2}(\s+\d+\.\d+){2}(\s|$)", line):
            raise InputError(f"{location}: {line.strip()[:60]!r} is not a row of A, Z and two yields")
        rows.append([float(cell) for cell in line.split()[:4]])
    mass, charge, _, yield_percent = np.reshape(rows, (-1, 4)).T
    compound = int(nucleus[1]), int(nucleus[2])
    return GefCalculation(compound, float(energy[1]), int(event_count[1]), charge, mass, yield_percent / 100)
