"""Emission from long-lived fission products in the core and in the spent fuel, given a reactor's history.

Each of the two is a sum of a few fixed energy shapes, with amplitudes that depend on the history.
"""

from importlib.resources import files
from typing import NamedTuple

import numpy as np

from nuctl.arrays import Array, build_interpolation_matrix
from nuctl.reactor.experiment import Corrections
from nuctl.reactor.history import ReactorOperation, compute_fission_rates
from nuctl.spectra import ibd
from nuctl.spectra.folding import Folding
from nuctl.spectra.isotopes import MAIN_ISOTOPES, Isotopes, get_reference_days, reindex_isotopes

DECAY_MODES_FILE = files(__package__) / "decay_modes.npz"
# Each energy shape is a typical spectrum times a hat function that peaks at one of these knots.
CORE_KNOTS_MEV, POOL_KNOTS_MEV = (1.9, 2.5, 3.1, 3.8), (1.9, 2.5, 3.1)
TYPICAL_FRACTIONS = np.array([0.57, 0.076, 0.30, 0.054])
TYPICAL_CYCLE_DAYS, TYPICAL_OUTAGE_DAYS, TYPICAL_COOLING_DAYS = 500.0, 55.0, 30


class EmissionModes(NamedTuple):
    """An emission spectrum that is `amplitudes @ shapes` for each sample and reactor."""

    shapes: Array  # [shape, energy]: IBD yield spectra
    amplitudes: Array  # [sample, reactor, shape], in the unit of the fission rates


def read_decay_modes(energy_mev: Array, isotopes: Isotopes) -> tuple[Array, Array]:
    """Return the result of `summation.delayed.delayed_spectra`, which takes seconds, from a stored copy.

    `tests/reactor/write_decay_modes.py` writes that copy.
    """
    with DECAY_MODES_FILE.open("rb") as stream, np.load(stream) as table:
        nodes_mev = table["energy_mev"]
        spectra = [
            [np.interp(energy_mev, nodes_mev, row, right=0) for row in table[name]] for name in isotopes
        ]
        return table["rates_per_day"], np.array(spectra)


def compute_emission_modes(
    operation: ReactorOperation, folding: Folding, corrections: Corrections
) -> tuple[EmissionModes, EmissionModes]:
    """Compute the core's emission in excess of the reference spectra, and the spent fuel's emission."""
    decay_rates, mode_spectra = read_decay_modes(folding.energy_mev, operation.isotopes)
    mode_spectra = mode_spectra * ibd.compute_cross_section(folding.energy_mev)
    reference_saturation = -np.expm1(-np.outer(get_reference_days(operation.isotopes), decay_rates))
    cycle_saturation = -np.expm1(-decay_rates * TYPICAL_CYCLE_DAYS)
    typical_fractions = reindex_isotopes(TYPICAL_FRACTIONS, MAIN_ISOTOPES, operation.isotopes)
    typical_core = cycle_saturation - reference_saturation[0]
    typical_pool = cycle_saturation * np.exp(-decay_rates * TYPICAL_COOLING_DAYS)
    (core_shapes, core_projection), (pool_shapes, pool_projection) = (
        _build_energy_shapes(mode_spectra, typical_fractions, activity, knots_mev, folding)
        for activity, knots_mev in ((typical_core, CORE_KNOTS_MEV), (typical_pool, POOL_KNOTS_MEV))
    )

    # The activity of a decay mode is expressed as the fission rate that would sustain it in equilibrium.
    fission_rates = operation.compute_fission_rates()[..., None]
    cycle, burnup_days = operation.find_cycles()
    discharged = np.diff(cycle, axis=0, prepend=cycle[:1])[..., None, None] * corrections.refuelled_share
    core, pool = _compute_initial_activity(operation, cycle, burnup_days, decay_rates, corrections)
    decay_exponents = np.diff(operation.days) * decay_rates
    core_rows, pool_rows = [], []
    for rate, discharged_fraction, exponent in zip(fission_rates, discharged, decay_exponents, strict=True):
        core, pool = core * (1 - discharged_fraction), pool + core * discharged_fraction
        mean_survival, final_survival = -np.expm1(-exponent) / exponent, np.exp(-exponent)
        excess = rate * (1 - reference_saturation) + (core - rate) * mean_survival
        core_rows.append(excess.reshape(len(rate), -1) @ core_projection)
        pool_rows.append((pool * mean_survival).reshape(len(rate), -1) @ pool_projection)
        core, pool = rate + (core - rate) * final_survival, pool * final_survival
    core_amplitudes, pool_amplitudes = np.array(core_rows), np.array(pool_rows).clip(min=0)
    # At zero power the reference emission is zero, so the excess cannot be negative.
    is_running = operation.power_gw[..., None] > 0
    core_amplitudes = np.where(is_running, core_amplitudes, core_amplitudes.clip(min=0))
    return EmissionModes(core_shapes, core_amplitudes), EmissionModes(pool_shapes, pool_amplitudes)


def _build_energy_shapes(
    mode_spectra: Array, fractions: Array, activity: Array, knots_mev: tuple[float, ...], folding: Folding
) -> tuple[Array, Array]:
    """Return the shapes [shape, energy] and their amplitudes per unit activity [isotope × mode, shape].

    `fractions` [isotope] and `activity` [mode] weight `mode_spectra` into the typical spectrum.
    """
    hat_functions = build_interpolation_matrix(folding.energy_mev, np.array(knots_mev)).T
    shapes = hat_functions * np.einsum("i,m,ime->e", fractions, activity, mode_spectra).clip(min=0)
    # Each amplitude is the yield under its hat function, which unlike a least-squares fit is never negative.
    mode_yields = mode_spectra.reshape(-1, mode_spectra.shape[2]) @ (hat_functions * folding.weights_mev).T
    return shapes, mode_yields / (shapes @ folding.weights_mev)


def _estimate_cycle_lengths(
    operation: ReactorOperation, cycle: Array, burnup_days: Array
) -> tuple[Array, Array]:
    """Return each reactor's full-power days and outage days per cycle; defaults if it never refuels."""
    refuelling_count = np.ptp(cycle, axis=0)
    idle_fraction = 1 - operation.power_gw / operation.power_gw.max(axis=0).clip(min=1e-30)
    outage_days = np.diff(operation.days)[:, 0] @ idle_fraction / refuelling_count.clip(min=1)
    measured = burnup_days.max(axis=0).clip(min=100), outage_days.clip(max=2 * TYPICAL_OUTAGE_DAYS)
    defaults = [[TYPICAL_CYCLE_DAYS], [TYPICAL_OUTAGE_DAYS]]
    cycle_days, outage_days = np.where(refuelling_count > 0, measured, defaults)
    return cycle_days, outage_days


def _compute_initial_activity(
    operation: ReactorOperation,
    cycle: Array,
    burnup_days: Array,
    decay_rates: Array,
    corrections: Corrections,
) -> tuple[Array, Array]:
    """Return the activities [reactor, isotope, mode] of the core and the pool at the start of `operation`.

    The reactors are assumed to have run identical cycles for `corrections.years_before`.
    """
    weights = operation.power_gw * (operation.days[:, :1] < operation.days[0, 0] + 3 * TYPICAL_CYCLE_DAYS)
    mean_fractions = (
        np.einsum("tr,tri->ri", weights, operation.fission_fractions)
        / weights.sum(axis=0).clip(min=1e-30)[:, None]
    )
    rate = compute_fission_rates(operation.power_gw.max(axis=0), mean_fractions, operation.isotopes)[
        ..., None
    ]
    core, pool = np.zeros((2, *rate.shape[:2], len(decay_rates)))
    cycle_days, outage_days = _estimate_cycle_lengths(operation, cycle, burnup_days)
    cycle_survival, outage_survival = (
        np.exp(-days[:, None, None] * decay_rates) for days in (cycle_days, outage_days)
    )
    for _ in range(round(corrections.years_before * 365.25 / (cycle_days + outage_days).mean())):
        core = (rate + (core - rate) * cycle_survival) * outage_survival
        pool = pool * cycle_survival * outage_survival
        core, pool = core * (1 - corrections.refuelled_share), pool + core * corrections.refuelled_share
    initial_days = burnup_days[0] - np.diff(operation.days[0]) * (operation.power_gw[0] > 0) / 2
    survival = np.exp(-initial_days.clip(min=0)[:, None, None] * decay_rates)
    return rate + (core - rate) * survival, pool * survival
