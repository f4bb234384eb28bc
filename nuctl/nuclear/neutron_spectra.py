"""Spectra of incident neutrons, as distributions of the energy at which they cause fission."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.special import expit, gammainc

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.tables import Column, Quantity, Table, TableSource, read_table
from nuctl.nuclear import columns
from nuctl.nuclear.nuclides import MAX_ENERGY_MEV, THERMAL_MEV, Target

FISSION, FAST = "fission", "fast"
WATT_MEV, WATT_PER_MEV = 0.988, 2.249  # of thermal fission of 235U
FAST_MEAN_MEV = 0.5
TAIL_SCALE_MEV = 1.3  # every reactor spectrum has the high-energy tail of the fission spectrum
BARRIER_MEV, BARRIER_WIDTH_MEV = 6.2, 0.12
SECOND_CHANCE_MEV, SECOND_CHANCE_WIDTH_MEV, SECOND_CHANCE_GAIN = 6.3, 0.35, 0.7
ONE_OVER_V_CROSSOVER_MEV = 0.006  # where the 1/v term of a fissile target's cross section equals the plateau
SUBINTERVAL_COUNT = 32  # for each group or interval of a table
MAX_ROWS = 100_000
_ENERGY = Quantity("MeV", within=(0, MAX_ENERGY_MEV))
_EDGES_MEV = np.concatenate([np.geomspace(1e-3, 0.2, 20, endpoint=False), np.linspace(0.2, 20, 397)])


@dataclass(frozen=True)
class NeutronSpectrum:
    """The fraction of all fissions that neutrons of each energy cause."""

    name: str
    energy_mev: Array
    fission_fractions: Array

    @property
    def mean_mev(self) -> float:
        """The fission-weighted mean neutron energy."""
        return float(self.fission_fractions @ self.energy_mev)


def build_monoenergetic_spectrum(energy_mev: float = 0.0) -> NeutronSpectrum:
    """Return the spectrum of neutrons that all have the energy `energy_mev`."""
    return NeutronSpectrum("", np.array([energy_mev], float), np.ones(1))


def compute_fission_probability(target: Target, energy_mev: Array) -> Array:
    """Return the approximate shape of the fission cross section, normalized to 1 on its first plateau.

    A target with an odd neutron number is fissile. Any other has the Hill-Wheeler transmission through a
    barrier that is the same for all actinides.
    """
    plateau = 1 + SECOND_CHANCE_GAIN * expit((energy_mev - SECOND_CHANCE_MEV) / SECOND_CHANCE_WIDTH_MEV)
    if (target.mass - target.charge) % 2:
        return plateau + np.sqrt(ONE_OVER_V_CROSSOVER_MEV / energy_mev.clip(THERMAL_MEV))
    return plateau * expit((target.separation_mev + energy_mev - BARRIER_MEV) / BARRIER_WIDTH_MEV)


def build_neutron_spectrum(name: str, target: Target, mean_mev: float = FAST_MEAN_MEV) -> NeutronSpectrum:
    """Build the Watt spectrum for 'fission', or for 'fast' a gamma-distributed flux with mean `mean_mev`."""
    energy_mev = (_EDGES_MEV[1:] + _EDGES_MEV[:-1]) / 2
    if name == FISSION:
        flux = np.exp(-energy_mev / WATT_MEV) * np.sinh(np.sqrt(WATT_PER_MEV * energy_mev))
        flux *= np.diff(_EDGES_MEV)
    else:
        flux = np.diff(gammainc(max(mean_mev, 0.01) / TAIL_SCALE_MEV, _EDGES_MEV / TAIL_SCALE_MEV))
    fissions = flux * compute_fission_probability(target, energy_mev)
    return NeutronSpectrum(name, energy_mev, fissions / fissions.sum())


def read_neutron_spectrum(source: TableSource, target: Target) -> NeutronSpectrum:
    """Return the spectrum 'fission' or 'fast', or read a table with the column flux or fissions.

    The table has either totals in energy groups or densities per MeV at single energies.
    """
    if isinstance(source, str) and source in (FISSION, FAST):
        return build_neutron_spectrum(source, target)
    if isinstance(source, str) and not Path(source).exists():
        raise InputError(f"the spectrum '{source}' is neither {FISSION}, nor {FAST}, nor a file")
    energy, low_edge, high_edge = (
        Column(name, _ENERGY) for name in ("energy_MeV", "e_low_MeV", "e_high_MeV")
    )
    table = read_table(
        source, [(energy, low_edge), ("flux", "fissions")], [high_edge], columns.ALIASES, name="spectrum"
    )
    path = Path(table.path)
    if len(table) > MAX_ROWS:
        raise InputError(f"{path}: {len(table):,} rows are over the limit of {MAX_ROWS:,}")
    column = "fissions" if "fissions" in table else "flux"
    values = table.numbers(column)
    table.validate_rows(values >= 0, lambda row: f"{column} is negative ({values[row]:g})")
    energy_mev, weights = _subdivide_intervals(table, values)
    fissions = weights * (compute_fission_probability(target, energy_mev) if column == "flux" else 1)
    if not fissions.sum() > 0:
        raise InputError(
            f"{path}: contains no neutrons; it needs a group, or two energies, with positive {column}"
        )
    return NeutronSpectrum(path.name, energy_mev.ravel(), fissions.ravel() / fissions.sum())


def _subdivide_intervals(table: Table, values: Array) -> tuple[Array, Array]:
    """Return the midpoint energies in MeV and their unnormalized weights, as [subinterval, interval]."""
    midpoints = (np.arange(SUBINTERVAL_COUNT)[:, None] + 0.5) / SUBINTERVAL_COUNT
    if "e_low_MeV" not in table:
        row_mev = table.numbers("energy_MeV")
        table.validate_unique(row_mev, "energy")
        sorted_mev, density = np.sort(row_mev), values[np.argsort(row_mev)]
        energy_mev = sorted_mev[:-1] + midpoints * np.diff(sorted_mev)
        return energy_mev, np.interp(energy_mev, sorted_mev, density) * np.diff(sorted_mev)
    if "e_high_MeV" not in table:
        raise InputError(f"{table.path}: has the column e_low_MeV, but not e_high_MeV")
    low_mev, high_mev = table.numbers("e_low_MeV"), table.numbers("e_high_MeV")
    table.validate_unique(low_mev, "energy")
    table.validate_rows(low_mev < high_mev, lambda _: "e_high_MeV must be above e_low_MeV")
    energy_mev = low_mev + midpoints * (high_mev - low_mev)
    return energy_mev, np.broadcast_to(values, energy_mev.shape)
