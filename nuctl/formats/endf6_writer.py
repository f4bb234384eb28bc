"""Writer for ENDF-6 fission-yield tapes: MF1 MT451, and MF8 MT454 and MT459."""

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nuctl import __version__
from nuctl.formats.endf6 import YieldList
from nuctl.formats.files import write_text

LINEAR_INTERPOLATION = 2  # the interpolation law between energies
YIELD_SUBLIBRARY = 11
LIBRARY_NUMBER = 99  # NLIB: 99 is unassigned, and 0 would mean ENDF/B
MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
MIN_MAGNITUDE = 1e-99


class Material(NamedTuple):
    """The identifiers of a target nuclide on a tape."""

    symbol: str
    za: int
    number: int  # MAT
    awr: float
    level: int = 0  # LIS
    isomer: int = 0  # LISO


def write_yields(
    path: Path, lists: Mapping[int, Sequence[YieldList]], target: Material, comments: Sequence[str] = ()
) -> None:
    """Write a tape for `target`. `lists` maps each MT number to its yields, sorted by energy."""
    za, material, awr = target.za, target.number, target.awr
    sections = {(8, mt): _format_yield_records(yield_lists, za, awr) for mt, yield_lists in lists.items()}
    today = datetime.now(UTC)
    name = f"{za // 1000:3d}-{target.symbol:2}-{za % 1000:3d}{'M' * target.isomer:.1}"
    month = f"{MONTHS[today.month - 1]}{today:%y}"
    ascii_comments = (re.sub(r"[^ -~]", "?", comment) for comment in comments)
    text_records = [
        f"{name:11}{'nuctl':11}EVAL-{month} nuctl {__version__}",
        f"{'':22}DIST-{month}{'':23}{today:%Y%m%d}",
        "----nuctl".ljust(22) + f"MATERIAL {material}",
        "-----NEUTRON-INDUCED FISSION PRODUCT YIELDS",
        "------ENDF-6 FORMAT",
        *(line for comment in ascii_comments for line in textwrap.wrap(comment, 66)),
    ]
    max_energy_ev = max(yield_list.energy_eV for yield_lists in lists.values() for yield_list in yield_lists)
    record_counts = {(1, 451): 5 + len(text_records) + len(sections)}
    record_counts |= {key: len(records) for key, records in sections.items()}
    description = [
        _format_fields([float(za), awr, -1, 1, LIBRARY_NUMBER, 0]),
        _format_fields([0.0, 1.0, target.level, target.isomer, 0, 6]),
        _format_fields([1.0, max_energy_ev, 0, 0, YIELD_SUBLIBRARY, 1]),
        _format_fields([0.0, 0.0, 0, 0, len(text_records), len(record_counts)]),
        *text_records,
        *(" " * 22 + _format_fields([*key, count, 0]) for key, count in record_counts.items()),
    ]
    end_record = _format_fields([0.0, 0.0, 0, 0, 0, 0])
    lines = [_format_line("Fission product yields", 1, 0, 0, 0)]
    for mf, file_sections in ((1, {(1, 451): description}), (8, sections)):
        for (_, mt), records in file_sections.items():
            for index, record in enumerate(records):
                lines.append(_format_line(record, material, mf, mt, index % 99998 + 1))
            lines.append(_format_line(end_record, material, mf, 0, 99999))
        lines.append(_format_line(end_record, material, 0, 0, 0))
    lines += [_format_line(end_record, 0, 0, 0, 0), _format_line(end_record, -1, 0, 0, 0)]
    write_text(path, "".join(lines))


def _format_yield_records(yield_lists: Sequence[YieldList], za: int, awr: float) -> list[str]:
    """Return the HEAD record of a yield section, followed by one LIST record per energy."""
    records = [_format_fields([float(za), awr, len(yield_lists), 0, 0, 0])]
    for index, yield_list in enumerate(yield_lists):
        values = np.column_stack(yield_list[1:]).astype(float).ravel().tolist()
        # L1 is the number of further energies in the first list, and the interpolation law after it.
        l1 = LINEAR_INTERPOLATION if index else len(yield_lists) - 1
        records.append(
            _format_fields([float(yield_list.energy_eV), 0.0, l1, 0, len(values), len(yield_list.za)])
        )
        records += [_format_fields(values[start : start + 6]) for start in range(0, len(values), 6)]
    return records


def _format_fields(values: Iterable[float]) -> str:
    return "".join(f"{value:11d}" if isinstance(value, int) else _format_float(value) for value in values)


@lru_cache(maxsize=8192)  # most field values of a tape repeat
def _format_float(value: float) -> str:
    """Format `value` in 11 columns without an 'e'. A two-digit exponent shortens the mantissa."""
    value = value if abs(value) >= MIN_MAGNITUDE else 0.0
    mantissa, exponent = f"{value: .6e}".split("e")
    if abs(int(exponent)) > 9:
        mantissa, exponent = f"{value: .5e}".split("e")
    return f"{mantissa}{int(exponent):+d}".rjust(11)


def _format_line(record: str, material: int, mf: int, mt: int, sequence_number: int) -> str:
    return f"{record:66}{material:4d}{mf:2d}{mt:3d}{sequence_number:5d}\n"
