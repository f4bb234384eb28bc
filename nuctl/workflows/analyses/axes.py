"""The option `scan`: from its strings or its mapping to the axes of a grid, and back."""

import re
from collections.abc import Iterable, Mapping, Sequence
from math import prod

import numpy as np

from nuctl.analyses.oscillation.parameters import SCAN_POINT_COUNT
from nuctl.arrays import Array, ensure_list
from nuctl.errors import InputError
from nuctl.formats.settings import validate_settings
from nuctl.reactor.oscillation_settings import Oscillation

MAX_GRID_POINTS = 100_000

type ScanOption = Mapping[str, Iterable[float] | None] | Sequence[str]


def format_scan(scan: ScanOption) -> list[str]:
    """Return `scan` as the strings that the command line takes."""
    if not isinstance(scan, Mapping):
        return list(map(str, ensure_list(scan)))
    return [name if values is None else f"{name}={format_axis(values)}" for name, values in scan.items()]


def format_axis(values: Iterable[float] | str) -> str:
    """Return `values` as the text that `parse_axis` reads."""
    return ",".join(map(str, np.ravel(np.array(values, object))))


def parse_axes(scan: ScanOption) -> dict[str, Array | None]:
    """Return the increasing values of each scanned parameter, or None for its default axis."""
    specifications, axes = format_scan(scan), dict[str, Array | None]()
    for specification in specifications:
        name, separator, text = map(str.strip, specification.partition("="))
        axes[name] = parse_axis(name, text) if separator else None
    if not len(specifications) == len(axes) <= 2:
        raise InputError(f"`scan` takes one or two different parameters, but got {', '.join(specifications)}")
    point_count = prod(SCAN_POINT_COUNT if axis is None else len(axis) for axis in axes.values())
    if point_count > MAX_GRID_POINTS:
        raise InputError(f"`scan` has {point_count:,} points, over the limit of {MAX_GRID_POINTS:,}")
    return axes


def parse_axis(name: str, text: str, keyword: str = "scan") -> Array:
    """Convert LOW:HIGH:COUNT, LOW:HIGH:COUNT:log or A,B,C to the values of `name`."""
    prefix = f"`{keyword}` gives {name} the values '{text}'"
    match = re.fullmatch(r"([^:]+):([^:]+):(\d{1,6})(:log)?", text)
    try:
        numbers = np.array(match.groups()[:2] if match else text.split(","), float)
    except ValueError as error:
        raise InputError(f"{prefix}, but they must be LOW:HIGH:COUNT, LOW:HIGH:COUNT:log or A,B,C") from error
    if name in Oscillation.model_fields:
        for number in (numbers.min(), numbers.max()):
            validate_settings({name: float(number)}, Oscillation, source=prefix)
    if match:
        if match[4] and not numbers.prod() > 0:
            raise InputError(f"{prefix}, but a logarithmic axis cannot reach 0")
        numbers = (np.geomspace if match[4] else np.linspace)(numbers[0], numbers[1], int(match[3]))
    if len(values := np.unique(numbers)) < 2:
        raise InputError(f"{prefix}, but an axis needs at least two different values")
    return values
