"""Time-dependent inputs: the reactors' power and fuel, and the detectors' live time and efficiency."""

import math
from dataclasses import dataclass, field, fields, replace
from typing import Self

import numpy as np

from nuctl.arrays import Array
from nuctl.reactor import fuel
from nuctl.reactor.experiment import Experiment, Reactor
from nuctl.spectra.isotopes import (
    MAIN_ISOTOPES,
    Isotopes,
    build_isotope_axis,
    get_mev_per_fission,
    reindex_isotopes,
)

SECONDS_PER_DAY = 86_400
MEV_PER_GW_DAY = 1e9 * SECONDS_PER_DAY / 1.602176634e-13
# A local day has 25 hours when daylight saving time ends.
MAX_LIVE_FRACTION = 1.05
ZERO_COUNTS_RULE = "0 with no live time, or with the reactors off and no [[backgrounds]]"
FISSION_UNIT = 1e24  # about three hours of a large reactor, which keeps single precision in range
MAX_STEPS_PER_SAMPLE = 32


@dataclass(frozen=True, eq=False)
class ReactorOperation:
    """The thermal power and the fission fractions of each reactor in each sample."""

    days: Array  # [sample, 2]: start and end
    power_gw: Array  # [sample, reactor], averaged over the sample
    fission_fractions: Array  # [sample, reactor, isotope]
    isotopes: Isotopes = field(default=MAIN_ISOTOPES, kw_only=True)

    def concatenate(self, later: ReactorOperation) -> ReactorOperation:
        """Return these samples followed by those of `later`, which must have the same isotopes."""
        return ReactorOperation(
            np.concatenate([self.days, later.days]),
            np.concatenate([self.power_gw, later.power_gw]),
            np.concatenate([self.fission_fractions, later.fission_fractions]),
            isotopes=self.isotopes,
        )

    def select_isotopes(self, isotopes: Isotopes) -> Self:
        """Return a copy on the axis `isotopes`, in which added isotopes have a fraction of 0."""
        fractions = reindex_isotopes(self.fission_fractions, self.isotopes, isotopes, axis=-1)
        return replace(self, fission_fractions=fractions, isotopes=isotopes)

    def find_cycles(self) -> tuple[Array, Array]:
        """Return the cycle index and the full-power days since refuelling, each as [sample, reactor]."""
        cycles_by_reactor = [
            fuel.find_cycles(self.days, power_gw, fractions)
            for power_gw, fractions in zip(
                self.power_gw.T, self.fission_fractions.swapaxes(0, 1), strict=True
            )
        ]
        cycle, burnup_days = zip(*cycles_by_reactor, strict=True)
        return np.transpose(cycle), np.transpose(burnup_days)

    def compute_fission_rates(self) -> Array:
        """Compute the fissions per day in `FISSION_UNIT`, as [sample, reactor, isotope]."""
        return compute_fission_rates(self.power_gw, self.fission_fractions, self.isotopes)


@dataclass(frozen=True, eq=False)
class History(ReactorOperation):
    """The reactor operation together with the state of the detectors in each sample."""

    livetime_s: Array  # [sample, detector]
    efficiency: Array  # [sample, detector]
    steady_rates: Array  # [sample, detector, source]: exposure per live day of the non-fission channels
    time_shapes: Array  # [sample, shape], of the custom systematics

    def __getitem__(self, rows: slice) -> History:
        array_names = (spec.name for spec in fields(self) if spec.name != "isotopes")
        return replace(self, **{name: getattr(self, name)[rows] for name in array_names})

    def compute_channel_exposure(self) -> Array:
        """Compute the exposure [detector, channel, sample].

        The channels are the fissions of each reactor and isotope, followed by the other sources.
        """
        fission_rates = self.compute_fission_rates().reshape(len(self.days), 1, -1)
        rates = np.concatenate([fission_rates * self.efficiency[..., None], self.steady_rates], axis=2)
        return np.ascontiguousarray(np.moveaxis(rates * self.livetime_s[..., None], 0, -1)) / SECONDS_PER_DAY

    def compute_nonzero_mask(self, transfer: Array, count_days: Array | None = None) -> Array:
        """Return where `transfer` [detector, bin, channel] predicts events, as [sample, detector, bin].

        The samples are the periods `count_days` if they are given.
        """
        exposure = abs(self.compute_channel_exposure())
        if count_days is not None:
            first_rows = np.searchsorted(self.days.mean(axis=1), count_days[:, 0])
            exposure = np.add.reduceat(exposure, first_rows, axis=-1)
        return np.moveaxis(abs(transfer) @ exposure, -1, 0) > 0

    def find_count_periods(self, count_days: Array) -> tuple[Array, Array]:
        """Return each row's index in `count_days` [period, 2], and whether it lies in that period.

        A row between two periods gets the earlier one.
        """
        centre_days = self.days.mean(axis=1)
        indices = (np.searchsorted(count_days[:, 0], centre_days) - 1).clip(min=0)
        return indices, (count_days[indices, 0] < centre_days) & (centre_days < count_days[indices, 1])


def compute_fission_rates(power_gw: Array, fractions: Array, isotopes: Isotopes = MAIN_ISOTOPES) -> Array:
    """Compute the fissions per day [..., isotope] in `FISSION_UNIT` (Eq. 7 of Zeng et al.)."""
    # The fractions of a reactor that is off may all be 0.
    mev_per_fission = np.maximum(fractions @ get_mev_per_fission(isotopes), 1e-30)
    return (power_gw * MEV_PER_GW_DAY / FISSION_UNIT / mev_per_fission)[..., None] * fractions


def compute_power_and_fractions(
    fission_rates: Array, isotopes: Isotopes = MAIN_ISOTOPES
) -> tuple[Array, Array]:
    """Invert `compute_fission_rates`. The fractions are 0 where the power is 0."""
    total_rate = fission_rates.sum(axis=-1, keepdims=True)
    power_gw = fission_rates @ get_mev_per_fission(isotopes) * FISSION_UNIT / MEV_PER_GW_DAY
    return power_gw, fission_rates / np.where(total_rate > 0, total_rate, 1)


def find_fuel_isotopes(experiment: Experiment) -> Isotopes:
    """Return the isotope axis that covers the fuel tables of all reactors of `experiment`."""
    curves = (fuel.build_fuel_curve(reactor) for reactor in experiment.reactors if reactor.fuel_table)
    return build_isotope_axis(isotope for curve in curves for isotope in curve.isotopes)


def build_planned_history(experiment: Experiment) -> tuple[ReactorOperation, Array, Array]:
    """Return the operation, the live time in s and the efficiency that the settings of a simulation imply.

    The live time and the efficiency are [sample, detector].
    """
    sample_count, sample_days = experiment.sampling.samples, experiment.sampling.sample_days
    days = sample_days * (np.arange(sample_count)[:, None] + np.array([0, 1]))
    step_count = min(math.ceil(sample_days), MAX_STEPS_PER_SAMPLE)
    step_days = days[:, :1] + sample_days * (np.arange(step_count) + 0.5) / step_count

    curves = [fuel.build_fuel_curve(reactor) for reactor in experiment.reactors]
    isotopes = build_isotope_axis(isotope for curve in curves for isotope in curve.isotopes)
    rates_by_reactor = [
        _compute_planned_rates(reactor, curve, step_days, isotopes).mean(axis=1)
        for reactor, curve in zip(experiment.reactors, curves, strict=True)
    ]
    power_gw, fractions = compute_power_and_fractions(np.stack(rates_by_reactor, axis=1), isotopes)
    livetime_s = [
        SECONDS_PER_DAY * detector.live_fraction * np.diff(_count_uptime_days(detector.downtimes, days))[:, 0]
        for detector in experiment.detectors
    ]
    efficiency = np.tile([detector.efficiency for detector in experiment.detectors], (sample_count, 1))
    operation = ReactorOperation(days, power_gw, fractions, isotopes=isotopes)
    return operation, np.transpose(livetime_s), efficiency


def _compute_planned_rates(reactor: Reactor, curve: fuel.FuelCurve, days: Array, isotopes: Isotopes) -> Array:
    """Compute the fission rates [..., isotope] of `reactor` at the times `days`."""
    elapsed_days = _count_uptime_days(reactor.shutdowns, days) + reactor.days_into_cycle
    cycle_day = elapsed_days % (reactor.cycle_days + reactor.outage_days)
    is_shut_down = np.searchsorted(np.ravel(reactor.shutdowns), days) % 2 == 1
    power_gw = reactor.power_gw * ((cycle_day < reactor.cycle_days) & ~is_shut_down)
    fractions = curve.compute_fractions(cycle_day.clip(max=reactor.cycle_days))
    return compute_fission_rates(
        power_gw, reindex_isotopes(fractions, curve.isotopes, isotopes, axis=-1), isotopes
    )


def _count_uptime_days(downtimes: tuple[tuple[float, float], ...], days: Array) -> Array:
    """Return the time from day 0 to each of `days`, excluding the intervals `downtimes`."""
    if not downtimes:
        return days
    boundaries = np.ravel(downtimes)
    interval_uptimes = np.diff(boundaries, prepend=0) * (np.arange(len(boundaries)) % 2 == 0)
    uptime_days = np.interp(days, np.append(0, boundaries), np.append(0, interval_uptimes.cumsum()))
    return uptime_days + (days - boundaries[-1]).clip(min=0)
