"""The numbers of an EXFOR data row: values in known units, the neutron energy and the uncertainty."""

import math
import re
from collections.abc import Mapping
from statistics import fmean

from nuctl.errors import InputError
from nuctl.formats import exfor_dictionary as dictionary
from nuctl.formats.exfor import ExforCell, ExforDataset

type Row = Mapping[str, ExforCell]

MAX_ENERGY_RATIO = 3  # EN-MAX / EN-MIN up to which the midpoint represents an energy range
BOLTZMANN_MEV_PER_K = 8.617333262e-11
ERROR_ROUNDING_TOLERANCE = 0.1  # relative, between a total error and the quadrature sum of its parts

_TOTAL_ERROR_PATTERN = re.compile(r"\W*total (?!statist|system|random)", re.IGNORECASE)
_SHORTENED_HEADINGS = {"EN-DUM": "EN-DUMMY", "KT-DUM": "KT-DUMMY", "ELEM": "ELEMENT"}


class UnusablePointError(Exception):
    """A point is valid EXFOR, but is not a yield or a ratio of yields at a known energy."""


def select_ratio_side(row: Row, suffix: str) -> Row:
    """Return `row` for the numerator (`suffix` "-NM") or the denominator ("-DN"), with plain headings."""
    stems = {heading.removesuffix(suffix): cell for heading, cell in row.items() if heading.endswith(suffix)}
    side_cells = {_SHORTENED_HEADINGS.get(stem, stem): cell for stem, cell in stems.items()}
    if any(map(_is_energy_heading, side_cells)):
        row = {heading: cell for heading, cell in row.items() if not _is_energy_heading(heading)}
    return {**row, **side_cells}


def _is_energy_heading(heading: str) -> bool:
    return bool(re.fullmatch(r"EN(-MEAN|-DUMMY|-APRX|-MIN|-MAX)?|KT(-DUMMY|-K)?", heading))


def convert_units(dataset: ExforDataset, heading: str, row: Row, units: Mapping[str, float]) -> float:
    """Return the cell `heading` of `row`, multiplied by the factor of its unit in `units`."""
    value, unit, _ = row[heading]
    if unit not in units:
        raise InputError(
            f"{dataset.location}: {heading} is in {unit}, which cannot be converted; "
            f"the units known for it are {', '.join(units)}"
        )
    return float(f"{value * units[unit]:.10g}")


def read_energy_mev(dataset: ExforDataset, row: Row) -> float:
    """Return the neutron energy: as stated, from a temperature, or as the midpoint of a narrow range."""
    mev_per_unit = {unit: factor / 1e6 for unit, factor in dictionary.get_unit_factors("E").items()}
    for heading in ("EN", "EN-MEAN", "EN-DUMMY", "EN-APRX"):
        if heading in row:
            return convert_units(dataset, heading, row, mev_per_unit)
    for heading, family in dictionary.get_temperature_headings().items():
        if heading in row:
            kt_mev = (
                convert_units(dataset, heading, row, mev_per_unit)
                if family == "E"
                else BOLTZMANN_MEV_PER_K * _read_temperature_kelvin(dataset, heading, row)
            )
            return float(f"{1.5 * kt_mev:.6g}")  # the mean of a Maxwellian
    if "EN-MIN" in row and "EN-MAX" in row:
        low_mev, high_mev = (
            convert_units(dataset, heading, row, mev_per_unit) for heading in ("EN-MIN", "EN-MAX")
        )
        if high_mev <= MAX_ENERGY_RATIO * low_mev:
            return (low_mev + high_mev) / 2
    raise UnusablePointError("no usable energy")


def _read_temperature_kelvin(dataset: ExforDataset, heading: str, row: Row) -> float:
    if row[heading].unit == "DEG-C":
        return row[heading].value + 273.15
    return convert_units(dataset, heading, row, {"DEG-K": 1.0, **dictionary.get_unit_factors("TEM")})


def read_uncertainty(
    dataset: ExforDataset, row: Row, value: float, units: Mapping[str, float]
) -> tuple[float | None, str]:
    """Return the total error, or else the quadrature sum of the partial errors, and its uncertainty_type."""
    # An error in percent is relative, unless the value is in percent too.
    relative_units = {"PER-CENT": abs(value) / 100} if row["DATA"].unit != "PER-CENT" else {}

    def read_absolute_error(name: str) -> float:
        headings = [heading for heading in (name, f"+{name}", f"-{name}") if heading in row]
        return fmean(
            abs(convert_units(dataset, heading, row, {**units, **relative_units})) for heading in headings
        )

    names = sorted({heading.lstrip("+-") for heading in row} & dictionary.get_error_headings())
    if "ERR-T" in names:
        return read_absolute_error("ERR-T"), "total"
    errors = {name: read_absolute_error(name) for name in names}
    quoted_error = errors.pop("DATA-ERR", None)
    if total_name := _find_total_error(errors, dataset.error_descriptions):
        return max(errors[total_name], quoted_error or 0), "total"
    if "ERR-SYS" in errors:  # which is the sum of ERR-1, ERR-2 and so on
        errors = {name: error for name, error in errors.items() if not re.fullmatch(r"ERR-\d+", name)}
    # A digitization error alone does not describe the uncertainty of the measurement.
    partial_sum = math.hypot(*errors.values()) if errors.keys() - {"ERR-DIG"} else 0
    # DATA-ERR may include the partial errors, so it is never added to them. If smaller, it is not the total.
    if quoted_error is not None and quoted_error >= (1 - ERROR_ROUNDING_TOLERANCE) * partial_sum:
        return quoted_error, "quoted"
    return (partial_sum, "partial") if partial_sum else (None, "none")


def _find_total_error(errors: Mapping[str, float], descriptions: Mapping[str, str]) -> str | None:
    """Return the heading of the largest of `errors` if its description calls it the total."""
    name = max(errors, key=errors.__getitem__, default="")
    return name if name != "ERR-SYS" and _TOTAL_ERROR_PATTERN.match(descriptions.get(name, "")) else None
