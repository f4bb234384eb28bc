"""Fission fractions as a function of burn-up, and the detection of fuel cycles in a recorded history."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.tables import Column, Quantity, read_table
from nuctl.reactor.experiment import MAX_BURNUP_MWD_PER_TU, Reactor
from nuctl.spectra.columns import FRACTIONS, OTHER_FRACTIONS, select_fraction_isotopes
from nuctl.spectra.isotopes import (
    MAIN_ISOTOPES,
    PU239,
    PU241,
    U235,
    Isotopes,
    list_fraction_columns,
    reindex_isotopes,
)

DAYS_COLUMN = Column("days", Quantity("days", within=(-1e4, 2e4)), ("day", "efpd"))
MIN_FISSIONS_PER_SECOND = 1e9
# f241 - f235 increases monotonically with burn-up, by 0.3 per cycle. A drop of this size marks a refuelling.
REFUELLING_DROP = 0.05
CYCLE_BURNUPS = np.linspace(0, 20_000, 21)  # MWd/tU, over one cycle of a power reactor

# ln(f / f235) = a + b·B/10000 + c·ln(1 + B/4000) at a burn-up of B MWd/tU, fitted to Daya Bay's core D1
# (Chin. Phys. C 41, 013002, Fig. 4). This form keeps the fractions positive and their sum at 1.
_LEU_COEFFICIENTS = np.array(
    [
        [0.0, 0.0, 0.0],
        [-2.30956, 0.14980, 0.13676],
        [-1.52896, 0.00638, 0.75169],
        [-3.33662, 0.50601, 0.39245],
    ]
)


class FuelCurve(NamedTuple):
    """The fission fractions of a simulated reactor over its cycle."""

    isotopes: Isotopes
    compute_fractions: Callable[[Array], Array]  # days at power since refuelling -> [..., isotope]


def compute_leu_fractions(burnup_mwd_per_tu: Array) -> Array:
    """Compute the fission fractions [..., main isotope] of a pressurised-water reactor at each burn-up."""
    burnup = np.asarray(burnup_mwd_per_tu, dtype=float)
    features = np.stack([np.ones_like(burnup), burnup / 10_000, np.log1p(burnup / 4000)], axis=-1)
    ratios = np.exp(features @ _LEU_COEFFICIENTS.T)
    return ratios / ratios.sum(axis=-1, keepdims=True)


def summarize_fuel(fractions: Array, weights: Array | None = None) -> tuple[Array, Array]:
    """Return the mean of `fractions` [isotope, sample] and their slopes against f239, 0 without evolution."""
    f239_covariance = np.cov(fractions, aweights=weights, bias=True)[PU239]
    has_evolution = f239_covariance[PU239] > 1e-12
    slopes = f239_covariance / f239_covariance[PU239] if has_evolution else np.zeros(len(fractions))
    return np.average(fractions, weights=weights, axis=1), slopes


def summarize_leu_cycle(isotopes: Isotopes) -> tuple[Array, Array]:
    """Return `summarize_fuel` for one cycle of a pressurised-water reactor, on the axis `isotopes`."""
    return summarize_fuel(reindex_isotopes(compute_leu_fractions(CYCLE_BURNUPS).T, MAIN_ISOTOPES, isotopes))


def tabulate_burnup_curve(reactor: Reactor) -> tuple[Array, Array] | None:
    """Return burn-ups in MWd/tU over one cycle and the fractions [point, main isotope] at them.

    Return None unless `reactor` has the built-in LEU fuel.
    """
    if reactor.fuel != "leu" or reactor.fuel_table:
        return None
    burnup_mwd_per_tu = np.linspace(0, reactor.cycle_days * reactor.burnup_per_day, 100)
    return burnup_mwd_per_tu, compute_leu_fractions(burnup_mwd_per_tu)


def build_fuel_curve(reactor: Reactor) -> FuelCurve:
    """Build the curve that `reactor.fuel_table` or, without a table, `reactor.fuel` specifies."""
    if reactor.fuel_table:
        return _read_fuel_curve(reactor.fuel_table, reactor)
    if reactor.fuel == "heu":
        pure_u235 = np.eye(len(MAIN_ISOTOPES))[U235]
        return FuelCurve(MAIN_ISOTOPES, lambda day: pure_u235 * np.ones((*np.shape(day), 1)))
    if (burnup := reactor.cycle_days * reactor.burnup_per_day) > MAX_BURNUP_MWD_PER_TU:
        raise InputError(
            f"reactor {reactor.name}: a cycle burns {burnup:,.0f} MWd/tU, but the fuel curve ends at "
            f"{MAX_BURNUP_MWD_PER_TU:,}; check power_gw, uranium_tonnes and cycle_days"
        )
    return FuelCurve(MAIN_ISOTOPES, lambda day: compute_leu_fractions(day * reactor.burnup_per_day))


def _read_fuel_curve(path: Path, reactor: Reactor) -> FuelCurve:
    """Read a table of fractions, percentages or fissions per second that covers the cycle of `reactor`."""
    table = read_table(path, [DAYS_COLUMN, *FRACTIONS], OTHER_FRACTIONS)
    days = table.parse_increasing("days")
    main_values = np.array([table.numbers(column) for column in list_fraction_columns(MAIN_ISOTOPES)])
    isotopes = select_fraction_isotopes(table, main_values.sum(axis=0))
    extra_columns = list_fraction_columns(isotopes[len(MAIN_ISOTOPES) :])
    values = np.vstack([main_values, *(table.numbers(column, blank=0) for column in extra_columns)])
    table.validate_rows(
        (values.min(axis=0) >= 0) & values.any(axis=0), lambda _: "fractions cannot be negative or all 0"
    )
    sums = values.sum(axis=0)
    table.validate_rows(
        np.isclose(sums, 1, rtol=0.02) | np.isclose(sums, 100, rtol=0.02) | (sums > MIN_FISSIONS_PER_SECOND),
        lambda row: (
            f"{', '.join(list_fraction_columns(isotopes))} sum to {sums[row]:.4g}, but must be fractions, "
            "percent or fissions per second"
        ),
    )
    if not days[0] <= 0 < reactor.cycle_days <= days[-1]:
        raise InputError(
            f"{table.path}: covers day {days[0]:g} to {days[-1]:g}, but a cycle of reactor "
            f"{reactor.name} runs from day 0 to {reactor.cycle_days:g}; check cycle_days"
        )
    fractions = values / sums
    return FuelCurve(isotopes, lambda day: np.stack([np.interp(day, days, row) for row in fractions], -1))


def find_cycles(days: Array, power_gw: Array, fractions: Array) -> tuple[Array, Array]:
    """Return the cycle index and the full-power days since refuelling for each sample of one reactor.

    Appending samples does not change the result. The burn-up at the start of the first cycle is inferred
    from the `fractions` [sample, isotope] of the first sample at power.
    """
    if not (running_indices := np.flatnonzero(power_gw > 0)).size:
        return np.zeros(len(days), int), np.zeros(len(days))
    burnup_proxy = fractions[running_indices, PU241] - fractions[running_indices, U235]
    is_time_reversed = np.diff(days[running_indices, 0]) < 0
    is_refuelling = np.append(False, (np.diff(burnup_proxy) < -REFUELLING_DROP) | is_time_reversed)
    # A sample that spans a refuelling averages both fuels, so the drop may take two steps.
    is_refuelling[1:] &= ~is_refuelling[:-1]
    full_power_days = np.diff(days[running_indices])[:, 0] * power_gw[running_indices] / power_gw.max()
    elapsed_days, cycle = full_power_days.cumsum() - full_power_days, is_refuelling.cumsum()

    reference_days = np.linspace(0, 800, 161)
    reference_fractions = compute_leu_fractions(reference_days * Reactor().burnup_per_day)
    reference_proxy = reference_fractions[:, PU241] - reference_fractions[:, U235]
    initial_days = np.interp(burnup_proxy[0], reference_proxy, reference_days) - full_power_days[0] / 2
    cycle_start_days = np.append(-max(initial_days, 0), elapsed_days[is_refuelling])
    burnup_days = elapsed_days + full_power_days / 2 - cycle_start_days[cycle]
    last_running = find_last_running(running_indices, len(days))
    return cycle[last_running], burnup_days[last_running]


def find_last_running(running_indices: Array, sample_count: int) -> Array:
    """Return, for each sample, the index into `running_indices` of the latest sample at power, or 0."""
    return (np.searchsorted(running_indices, np.arange(sample_count), side="right") - 1).clip(min=0)
