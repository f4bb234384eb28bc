"""Parsing and conversion of units, and plausibility ranges of physical quantities."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError

# For each dimension, the scale of each unit by its space-separated names. Power and energy are independent.
_SCALES_BY_DIMENSION = {
    "energy": {"ev": 1e-6, "kev": 1e-3, "mev": 1, "gev": 1e3},
    "time": {
        **{"ns": 1e-9, "us µs μs": 1e-6, "ms": 1e-3, "s sec second": 1, "min minute": 60},
        **{"h hr hour": 3600, "d day": 86_400, "week": 604_800, "y yr year": 31_557_600},
    },
    "power": {"w wth": 1e-9, "kw kwth": 1e-6, "mw mwth mwt": 1e-3, "gw gwth gwt": 1},
    "length": {"cm": 1, "m": 100, "km": 1e5},
    "": {
        "% pct percent": 0.01,
        "ppm": 1e-6,
        # Counts are dimensionless.
        "fission fiss fis f count event entry entries ibd neutrino antineutrino nu ν bin fraction": 1,
    },
}
_UNITS_BY_NAME = {
    name: (scale, dimension)
    for dimension, scales in _SCALES_BY_DIMENSION.items()
    for names, scale in scales.items()
    for name in names.split()
}
# Commonly confused units. The first of a family that occurs in the declared unit is replaced by the others.
_UNIT_FAMILIES = (
    ("1e-43 cm2", "cm2", "m2"),
    ("MeV", "keV", "eV", "GeV"),
    ("GW", "MW", "kW", "W"),
    ("s", "min", "hours", "days", "ms"),
)
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻−", "0123456789--")
_MARKUP = re.compile(
    r"\\(?:times|cdot|mathrm|text|rm|bar|[,;! ])|[${}\\×·_\u0304]|\bx(?= ?10)|(?<!\*)\*(?!\*)"
)
_TOKEN = re.compile(
    r"\s*(?:(/|per\b)|(\()|(?:(\))|(10(?=\s*[-^])|\d+\.?\d*(?:e[+-]?\d+)?)|(%|[^\W\d]+))"
    r"(?:(?:\s*\^\s*)?([+-]?\d{1,2})(?!\d))?)",
    re.IGNORECASE,
)
_TYPICAL_QUANTILE = 0.8  # insensitive to both the falling tail of a spectrum and a few outliers


class Unit(NamedTuple):
    """A scale factor, and the exponent of each dimension."""

    scale: float
    dimension: frozenset[tuple[str, int]]


@lru_cache(maxsize=1024)
def parse_unit(text: str) -> Unit | None:
    """Parse a unit such as 'keV', '%' or '10^-43 cm²/(fission MeV)'. Return None if `text` is invalid."""
    normalized = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", r"^\g<0>", text).translate(_SUPERSCRIPTS).replace("**", "^")
    normalized = re.sub(r"\^\s*[{(]\s*([+-]?\d+)\s*[})]", r"^\1", normalized)
    normalized = re.sub(r"(?<=W)_?\{?(?=th?\b)", "", normalized)
    normalized = _MARKUP.sub(" ", normalized).strip()
    tokens = list(_TOKEN.finditer(normalized))
    if len(normalized) > 200 or sum(len(token[0]) for token in tokens) != len(normalized):
        return None
    try:
        scale, exponents = _parse_product(iter(tokens))
    except KeyError, ArithmeticError:
        return None
    dimension = frozenset((name, exponent) for name, exponent in exponents.items() if name and exponent)
    return Unit(scale, dimension) if 0 < scale < math.inf else None


def get_conversion_factor(from_unit: str, to_unit: str) -> float | None:
    """Return the factor from `from_unit` to `to_unit`, or None if one is invalid or the dimensions differ."""
    source, target = parse_unit(from_unit), parse_unit(to_unit)
    if not source or not target or source.dimension != target.dimension:
        return None
    return float(f"{source.scale / target.scale:.14g}")


def scale_values(values: Array, factor: float) -> Array:
    """Return `values * factor`. Divide if 1 / `factor` is an integer, so that 1800 keV is exactly 1.8 MeV."""
    inverse = float(f"{1 / factor:.12g}")
    with np.errstate(over="ignore"):
        return values / inverse if factor < 1 and inverse.is_integer() else values * factor


def _parse_product(
    tokens: Iterator[re.Match[str]], group_exponents: list[int] | None = None
) -> tuple[float, Counter[str]]:
    """Consume `tokens` up to a closing parenthesis, and return the scale and the exponents by dimension.

    Inside parentheses, the exponent that follows the closing one is appended to `group_exponents`.
    """
    scale, exponents, sign = 1.0, Counter[str](), 1
    for token in tokens:
        division, opening, closing, number, name, exponent_text = token.groups()
        exponent = int(exponent_text or 1)
        if division:
            sign = -1
            continue
        if closing:
            if group_exponents is None:
                raise KeyError(closing)
            group_exponents.append(exponent)
            break
        if opening:
            nested_exponents: list[int] = []
            factor_scale, factor_exponents = _parse_product(tokens, nested_exponents)
            exponent = nested_exponents[0] if nested_exponents else 1
        else:
            factor_scale, factor_exponents = (float(number), Counter()) if number else _look_up_unit(name)
        scale *= factor_scale ** (sign * exponent)
        exponents.update(
            {dimension: sign * exponent * count for dimension, count in factor_exponents.items()}
        )
        sign = sign if number and not exponent_text else 1  # as in 'per 100 fissions' or '/0.25 MeV'
    return scale, exponents


def _look_up_unit(name: str) -> tuple[float, Counter[str]]:
    """Return the scale and the dimension of the unit `name`. An unknown name raises KeyError."""
    key = name.lower() if name.lower() in _UNITS_BY_NAME else name.lower().removesuffix("s")
    scale, dimension = (1e-9, "energy") if name == "meV" else _UNITS_BY_NAME[key]
    return scale, Counter([dimension])


@dataclass(frozen=True)
class Quantity:
    """The unit to which values are converted, and their plausible ranges.

    Attributes:
        unit: The target unit, such as "MeV"; empty for a dimensionless quantity.
        within: The inclusive (low, high) range of every value.
        typical: The inclusive range of the 80th percentile of the nonzero magnitudes. It detects a wrong
            unit when individual values may be arbitrarily small.
        relative_to: The name of a reference for error messages, such as "the sample's length". If it is set,
            both ranges apply to the ratios of the values to the `reference` that is passed with them.
    """

    unit: str = ""
    within: tuple[float, float] = (-math.inf, math.inf)
    typical: tuple[float, float] = (0, math.inf)
    relative_to: str = ""

    def __post_init__(self) -> None:
        if parse_unit(self.unit) is None:
            raise ValueError(f"{self.unit!r} is not a unit")

    def validate_values(
        self,
        values: Array,
        name: str,
        location: str | Callable[[int], str],
        *,
        reference: Array | float | None = None,
        factor: float = 1.0,
        hint: str = "",
        power: int = 1,
    ) -> None:
        """Raise InputError if `values` are out of range, suggesting a unit in which they would be in range.

        Args:
            values: The values in `unit`. NaN represents an empty cell and is accepted.
            name: The name of the values in the message.
            location: The name of the source, or a function from a row index to its location.
            reference: The denominator of the ratios; required if and only if `relative_to` is set.
            factor: The conversion factor that has already been applied to `values`.
            hint: Appended to the message if no unit other than percent can be suggested.
            power: 2 if the source contains the squares of `values`, as a covariance does.
        """
        if bool(self.relative_to) != (reference is not None):
            raise TypeError("`reference` must be passed if and only if `relative_to` is set")
        values = np.ravel(values)
        denominators = np.broadcast_to(
            1.0 if reference is None else np.abs(np.ravel(reference)), values.shape
        )
        with np.errstate(all="ignore"):
            ratios = np.where(denominators > 0, values / denominators, np.nan)
            if not (violation := self._find_violation(ratios)):
                return
            row, requirement = violation
            likely_units = [
                unit
                for unit, unit_factor in self._iter_candidate_units()
                if not self._find_violation(ratios * (unit_factor / factor)) and not (hint and unit == "%")
            ]
        unit_suffix = f" {self.unit}".rstrip()
        value_text = f"{values[row]:.4g}{unit_suffix}"
        if self.relative_to:
            value_text += f", or {ratios[row]:.3g} times {self.relative_to}"
        if likely_units and power > 1:
            hint = (
                f"the numbers look like ({likely_units[0]})^{power}, "
                f"so convert them to ({self.unit or 1})^{power}"
            )
        elif likely_units:
            hint = (
                f"the numbers look like {' or '.join(likely_units[:2])}, so convert them "
                f"or name the unit in the header, as in '{name} [{likely_units[0]}]'"
            )
        requirement += " times that" if self.relative_to else unit_suffix
        row_location = location if isinstance(location, str) else location(row)
        message = f"{row_location}: {name} is {value_text}, but {requirement}"
        raise InputError(f"{message}; {hint}" if hint else message)

    def _find_violation(self, ratios: Array) -> tuple[int, str] | None:
        """Return the index of a value that violates `within` or `typical`, and the requirement as text."""
        is_outside = (ratios < self.within[0]) | (ratios > self.within[1]) | np.isinf(ratios)
        if is_outside.any():
            return int(is_outside.argmax()), f"must be {_format_range(*self.within)}"
        magnitudes = np.abs(ratios)
        if self.typical != (0, math.inf) and (magnitudes > 0).any():
            quantile = np.quantile(magnitudes[magnitudes > 0], _TYPICAL_QUANTILE, method="higher")
            if not self.typical[0] <= quantile <= self.typical[1]:
                row = int((magnitudes == quantile).argmax())
                return row, f"its 80th percentile must be {_format_range(*self.typical)}"
        return None

    def _iter_candidate_units(self) -> Iterator[tuple[str, float]]:
        """Yield `unit` and the units commonly confused with it, each with its conversion factor to `unit`."""
        is_dimensionless = get_conversion_factor("%", self.unit) is not None
        candidates = [self.unit or "1", "%"] if is_dimensionless else [self.unit]
        normalized = self.unit.replace("²", "2")
        for family in _UNIT_FAMILIES:
            for member in family:
                if re.search(pattern := rf"(?<![\w-]){member}\b", normalized):
                    candidates += [re.sub(pattern, other, normalized) for other in family if other != member]
                    break
        return ((unit, get_conversion_factor(unit, self.unit) or 1) for unit in candidates)


def _format_range(low: float, high: float) -> str:
    if high == math.inf:
        return f"at least {low:g}"
    return f"at most {high:g}" if low == -math.inf else f"between {low:g} and {high:g}"
