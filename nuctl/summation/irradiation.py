"""The power history of an irradiation."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.tables import Column, Quantity, Table, TableSource, read_table
from nuctl.formats.units import get_conversion_factor

DAY_S = 86400.0
MAX_PERIODS, MAX_COOLING_DAYS = 20_000, 1e12
MAX_RELATIVE_POWER = 1.2  # above any uprate or overshoot, and below a power in percent, MW or GW
# Durations in random order rise strictly over this many rows in 4% of histories.
MIN_ELAPSED_ROW_COUNT = 4
_DAYS = Quantity("days", within=(1e-9, math.inf))
_TIME_COLUMNS = (Column("days", _DAYS, aliases=("duration",)), Column("elapsed_days", _DAYS))
_RELATIVE_POWER = Column("power", Quantity(within=(0, math.inf)))
_ABSOLUTE_POWER = Column("power_gw", Quantity("GW", within=(0, math.inf)))


@dataclass(frozen=True)
class Irradiation:
    """Consecutive periods of constant power, followed by cooling. Results are per fission at power 1."""

    days: Array  # [period]
    power: Array  # [period]
    cooling_days: float = 0.0

    def __post_init__(self) -> None:
        if not 0 < len(self.days) <= MAX_PERIODS:
            raise InputError(f"the irradiation has {len(self.days)} periods, but needs 1 to {MAX_PERIODS:,}")
        for days, power in zip(self.days, self.power, strict=True):
            if not days > 0:
                raise InputError(f"the irradiation time is {days:g} days, but must be positive")
            if not 0 <= power < math.inf:
                raise InputError(f"the power is {power:g}, but must be finite and non-negative")
        if not self.power.any():
            raise InputError("the power is 0 in every period of the irradiation")
        if not 0 <= self.cooling_days <= MAX_COOLING_DAYS:
            raise InputError(
                f"`cooling_days` is {self.cooling_days:g}, but must be from 0 to {MAX_COOLING_DAYS:g}"
            )

    @classmethod
    def build_constant(cls, days: float, cooling_days: float = 0.0) -> Self:
        """Return one period of `days` at power 1."""
        return cls(np.array([days], float), np.ones(1), cooling_days)

    @property
    def total_days(self) -> float:
        return float(self.days.sum()) + self.cooling_days

    def compute_saturation(self, rate_per_day: Array) -> Array:
        """Return the activity over the production rate at power 1, for nuclides without precursors."""
        saturation = np.zeros_like(rate_per_day)
        for days, power in zip(self.days, self.power, strict=True):
            saturation = saturation * np.exp(-rate_per_day * days) - power * np.expm1(-rate_per_day * days)
        return saturation * np.exp(-rate_per_day * self.cooling_days)


def read_power_history(source: TableSource, cooling_days: float = 0.0) -> Irradiation:
    """Read periods of constant power. A power in watts is divided by its maximum."""
    name = "the power history"
    table = read_table(source, [_TIME_COLUMNS, (_RELATIVE_POWER, _ABSOLUTE_POWER)], name=name)
    if "power" in table and get_conversion_factor(table.headings["power"].unit, "GW"):  # from a row of units
        table = read_table(source, [_TIME_COLUMNS, _ABSOLUTE_POWER], name=name)
    days, power = _parse_durations(table), _parse_relative_power(table)
    try:
        return Irradiation(days, power, cooling_days)
    except InputError as error:
        raise InputError(f"{table.path}: {error}") from error


def _parse_durations(table: Table) -> Array:
    """Return the length of each period. Raise InputError if the column `days` may be the elapsed time."""
    if "days" not in table:
        return np.diff(table.parse_increasing("elapsed_days"), prepend=0)
    days, heading = table.numbers("days"), table.headings["days"].text
    may_be_elapsed = len(days) >= MIN_ELAPSED_ROW_COUNT and (np.diff(days) > 0).all()
    if may_be_elapsed and not heading.lower().startswith("duration"):
        raise InputError(
            f"{table.path}: '{heading}' rises in each of {len(days):,} rows, so it may be the elapsed time; "
            "name it elapsed_days if it is the end of each period, or duration if it is the length"
        )
    return days


def _parse_relative_power(table: Table) -> Array:
    """Return the power as a fraction of the nominal power, or of the maximum if it has a unit of power."""
    if "power" not in table:
        power_gw = table.numbers("power_gw")
        return power_gw / (power_gw.max() or 1)
    power = table.numbers("power")
    table.validate_rows(
        power <= MAX_RELATIVE_POWER,
        lambda row: (
            f"power is {power[row]:g} times the nominal power, but must be at most {MAX_RELATIVE_POWER:g}; "
            "name its unit in the header, as in 'power (%)' or 'power (MW)'"
        ),
    )
    return power
