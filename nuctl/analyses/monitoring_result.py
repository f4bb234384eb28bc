"""The result of monitoring a reactor: its inferred history, and the test of the declared one."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from nuctl.analyses.result import TabularResult
from nuctl.arrays import Array
from nuctl.formats.dates import format_date
from nuctl.formats.display import Tables, format_with_uncertainty
from nuctl.formats.hdf5 import ArraySpec, Format

if TYPE_CHECKING:
    from matplotlib.figure import Figure

POWER, F239 = range(2)  # indices along the quantity axis


@dataclass(frozen=True, repr=False, eq=False)
class Monitoring(TabularResult):
    """A reactor's inferred history, and a test of the declared one.

    The axis `quantity` is the thermal power in GW, and then the 239Pu fission fraction.

    Attributes:
        alarm: Whether the counts contradict the declared history: `p_value` ≤ `false_alarm`.
        days: Start and end of each period, [period, 2].
        declared: Declared values, [quantity, period].
        value: Inferred values, [quantity, period]; NaN where the counts do not determine them.
        sigma: Standard deviations of `value`.
        window: Start and end, in days, of the window with the most significant departure.
        departure: Inferred minus declared values in that window, [quantity].
        departure_sigma: Standard deviations of `departure`.
        delta_chi2: Decrease of χ² from fitting `departure`; at low counts, an approximate Poisson deviance.
        p_value: Probability of a larger Δχ² in any window, if the declaration is true.
        false_alarm: The p-value threshold of the alarm.
        p_fit: Goodness-of-fit p-value, with free power and fuel.
    """

    days: Array
    declared: Array
    value: Array
    sigma: Array
    window: Array
    departure: Array
    departure_sigma: Array
    delta_chi2: float
    p_value: float
    false_alarm: float
    p_fit: float

    TITLE: ClassVar = "A reactor's power and fuel"
    FORMAT: ClassVar = Format(
        "monitoring",
        (1, 1),
        {
            "days": ArraySpec("period end", "days", "Start and end of each period"),
            "declared": ArraySpec("quantity period", "GW, then 1", "Declared power and f239", finite=False),
            "value": ArraySpec("quantity period", "GW, then 1", "Inferred values, or NaN", finite=False),
            "sigma": ArraySpec("quantity period", "GW, then 1", "Half-width of the 68% band", finite=False),
            "window": ArraySpec("end", "days", "Window with the most significant departure"),
            "departure": ArraySpec("quantity", "GW, then 1", "Departure in the window", finite=False),
            "departure_sigma": ArraySpec("quantity", "GW, then 1", "Error of the departure", finite=False),
            "delta_chi2": ArraySpec("", "1", "Decrease of χ² from fitting the departure"),
            "p_value": ArraySpec(
                "", "1", "Probability of a larger Δχ² in any window, for a true declaration"
            ),
            "false_alarm": ArraySpec("", "1", "The p-value at or below which there is an alarm"),
            "p_fit": ArraySpec("", "1", "Goodness-of-fit p-value, with free power and fuel"),
        },
    )

    @property
    def alarm(self) -> bool:
        return bool(self.p_value <= self.false_alarm)

    def to_columns(self) -> dict[str, Any]:
        time_names = ("start", "end") if self._has_dates else ("start_day", "end_day")
        columns: dict[str, Any] = dict(zip(time_names, map(self._convert_days, self.days.T), strict=True))
        for row, name in enumerate(("power_gw", "f239")):
            columns[name] = self.value[row]
            columns[f"{name}_sigma"] = self.sigma[row]
            columns[f"{name}_declared"] = self.declared[row]
        return columns

    def to_json_dict(self) -> dict[str, Any]:
        return {
            "alarm": self.alarm,
            "p_value": float(self.p_value),
            "false_alarm": float(self.false_alarm),
            "delta_chi2": float(self.delta_chi2),
            "p_fit": float(self.p_fit),
            "window": self._convert_days(self.window),
        } | super().to_json_dict()

    def format_tables(self) -> Tables:
        period_rows = (
            [
                self._format_interval(days),
                _format_cell(declared[POWER]),
                _format_cell(value[POWER], sigma[POWER]),
                _format_cell(declared[F239]),
                _format_cell(value[F239], sigma[F239]),
            ]
            for days, declared, value, sigma in zip(
                self.days, self.declared.T, self.value.T, self.sigma.T, strict=True
            )
        )
        return {
            "Against the declared history": [
                ["Verdict", "ALARM" if self.alarm else "no alarm"],
                [f"p-value (alarm at {self.false_alarm:g})", f"{self.p_value:.2g}"],
                ["Largest departure", self._format_interval(self.window)],
                ["Its Δχ²", f"{self.delta_chi2:.1f}"],
                ["Its power (GW)", _format_cell(self.departure[POWER], self.departure_sigma[POWER])],
                ["Its Pu239 fraction", _format_cell(self.departure[F239], self.departure_sigma[F239])],
                ["p-value of the fit with free power and fuel", f"{self.p_fit:.2g}"],
            ],
            "Periods": [
                ["Period", "Declared GW", "Inferred GW", "Declared f239", "Inferred f239"],
                *period_rows,
            ],
        }

    def plot(self) -> "Figure":
        """Draw the declared and inferred power and 239Pu fraction, and the window of any alarm."""
        from nuctl.plots.analyses import draw_monitoring  # imports matplotlib

        first_day = self.days[0, 0] if self._has_dates else 0
        return draw_monitoring(
            np.append(self.days[:, 0], self.days[-1, 1]) - first_day,
            self.declared,
            self.value,
            self.sigma,
            alarm_window=self.window - first_day if self.alarm else None,
            time_label=f"Days since {format_date(first_day)}" if self._has_dates else "Day",
        )

    @property
    def _has_dates(self) -> bool:
        return bool(self.settings.get("dated"))

    def _convert_days(self, days: Array) -> list[Any]:
        """Return `days` as date strings if the dataset has dates, and otherwise as floats."""
        return list(map(format_date, days)) if self._has_dates else days.tolist()

    def _format_interval(self, days: Array) -> str:
        start, end = self._convert_days(days)
        return f"{start} to {end}" if self._has_dates else f"day {start:g} to {end:g}"


def _format_cell(value: float, sigma: float | None = None) -> str:
    if np.isnan(value):
        return ""
    return f"{value:.3f}" if sigma is None else format_with_uncertainty(value, sigma)
