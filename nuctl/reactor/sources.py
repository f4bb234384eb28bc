"""The non-fission channels: backgrounds and long-lived fission products."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nuctl.arrays import Array
from nuctl.reactor.backgrounds import BackgroundReader
from nuctl.reactor.flux import ReactorFlux
from nuctl.reactor.fuel import compute_leu_fractions
from nuctl.reactor.history import ReactorOperation, compute_fission_rates
from nuctl.reactor.long_lived_products import compute_emission_modes
from nuctl.spectra import dayabay
from nuctl.spectra.isotopes import MAIN_ISOTOPES

MID_CYCLE_MWD_PER_TU = 10_000


class CountSource(NamedTuple):
    """A channel that contributes `shape` × `rate` counts per live day."""

    name: str  # "non-equilibrium", "spent fuel", or the name of a background
    reactor_index: int | None  # None for a background
    shape: Array  # [detector, bin]
    rate: Array  # [sample, detector]
    period: str = ""  # such as "from 2020-03-01", if a background has one source per period
    emission: Array | None = None  # the shape [energy] of a reactor's emitted spectrum, at any scale


def build_count_sources(
    flux: ReactorFlux, operation: ReactorOperation, efficiency: Array, background_reader: BackgroundReader
) -> list[CountSource]:
    """Build the non-fission channels for the last `len(efficiency)` samples of `operation`."""
    backgrounds = (
        CountSource(background.name, None, *component)
        for background in flux.experiment.backgrounds
        for component in background_reader.iter_components(background)
    )
    return [*build_reactor_sources(flux, operation, efficiency), *backgrounds]


def build_reactor_sources(
    flux: ReactorFlux, operation: ReactorOperation, efficiency: Array
) -> list[CountSource]:
    """Build the channels of the long-lived fission products."""
    return [
        *_iter_long_lived_sources(flux, operation, efficiency),
        *_iter_constant_spent_fuel(flux, efficiency),
    ]


def _iter_long_lived_sources(
    flux: ReactorFlux, operation: ReactorOperation, efficiency: Array
) -> Iterator[CountSource]:
    """Yield one source per reactor and energy shape for each correction that is set to True."""
    corrections = flux.experiment.corrections
    is_enabled = {
        "non-equilibrium": corrections.non_equilibrium is True,
        "spent fuel": corrections.spent_fuel is True,
    }
    if not any(is_enabled.values()):
        return
    emissions = compute_emission_modes(operation, flux.folding, corrections)
    for name, (shapes, amplitudes) in zip(is_enabled, emissions, strict=True):
        if not is_enabled[name]:
            continue
        counts = flux.compute_counts(shapes)
        for reactor_index, shape_index in np.ndindex(amplitudes.shape[1:]):
            rate = efficiency * amplitudes[-len(efficiency) :, reactor_index, shape_index, None]
            shape = counts[:, :, reactor_index, shape_index]
            yield CountSource(name, reactor_index, shape, rate, emission=shapes[shape_index])


def _iter_constant_spent_fuel(flux: ReactorFlux, efficiency: Array) -> Iterator[CountSource]:
    """Yield one source per reactor if `spent_fuel` is "dayabay", scaled to LEU fuel at mid-cycle."""
    if flux.experiment.corrections.spent_fuel != "dayabay":
        return
    main_curves = flux.curves[: len(MAIN_ISOTOPES)]
    mid_cycle_fractions = compute_leu_fractions(np.array(MID_CYCLE_MWD_PER_TU))
    emission_per_gw = compute_fission_rates(np.array(1.0), mid_cycle_fractions) @ main_curves
    emission_per_gw *= dayabay.compute_spent_fuel_ratio(flux.folding.energy_mev)
    counts_per_gw = flux.compute_counts(emission_per_gw[None])[..., 0]
    for reactor_index, reactor in enumerate(flux.experiment.reactors):
        shape = reactor.power_gw * counts_per_gw[..., reactor_index]
        yield CountSource("spent fuel", reactor_index, shape, efficiency, emission=emission_per_gw)
