"""The base curve of each isotope. Every flux model is a ratio to these curves.

They are Huber-Mueller's for the main isotopes. Those of the extra isotopes are nuctl's default summation,
tabulated in `base_curves.csv`, which `tests/spectra/write_base_curves.py` writes.
"""

from functools import cache, lru_cache
from importlib.resources import files

import numpy as np

from nuctl.arrays import Array
from nuctl.spectra import dayabay, ibd
from nuctl.spectra.isotopes import MAIN_ISOTOPES


def compute_base_flux(isotope: str, energy_mev: Array) -> Array:
    """Return antineutrinos per MeV and fission at `energy_mev`."""
    if isotope in MAIN_ISOTOPES:
        return dayabay.compute_huber_mueller_flux(energy_mev, (isotope,))[0]
    table = _read_summed_table()
    return np.exp(np.interp(energy_mev, table["e_mev"], np.log(table[isotope])))


def compute_base_yield(isotope: str, energy_mev: Array) -> Array:
    """Return the IBD yield spectrum in 1e-43 cm²/fission/MeV at the 1-D `energy_mev`."""
    return _compute_base_yield(isotope, energy_mev.tobytes())


def compute_summed_errors(isotope: str, energy_mev: Array) -> tuple[Array, Array]:
    """Return an extra isotope's relative errors: fully correlated, and independent between 50 keV steps."""
    table = _read_summed_table()
    return (
        np.interp(energy_mev, table["e_mev"], table[f"{isotope}_rel_corr"]),
        np.interp(energy_mev, table["e_mev"], table[f"{isotope}_rel_uncorr"]),
    )


@lru_cache(maxsize=32)
def _compute_base_yield(isotope: str, energy_bytes: bytes) -> Array:
    return compute_base_flux(isotope, np.frombuffer(energy_bytes)) * _compute_cross_section(energy_bytes)


@lru_cache(maxsize=8)
def _compute_cross_section(energy_bytes: bytes) -> Array:
    return ibd.compute_cross_section(np.frombuffer(energy_bytes))


@cache
def _read_summed_table() -> Array:
    with (files(__package__) / "base_curves.csv").open() as stream:
        return np.genfromtxt(stream, delimiter=",", names=True)
