"""The energy quadrature and the flux model that the migration from format 1.0 adds.

Format 1.0 stored the flux model only as bin averages, so this module supplies its shape in a bin.
These are copies of the definitions of nuctl 0.2.0. Do not change them.
"""

from pathlib import Path

import numpy as np

from nuctl.arrays import Array

_NEUTRON_MEV, _PROTON_MEV, _ELECTRON_MEV = 939.5654205, 938.27208816, 0.51099895
_THRESHOLD_MEV = ((_NEUTRON_MEV + _ELECTRON_MEV) ** 2 - _PROTON_MEV**2) / (2 * _PROTON_MEV)
_AXIAL_COUPLING, _WEAK_MAGNETISM = 1.2701, 3.706


def build_quadrature(edges_mev: Array) -> tuple[Array, Array]:
    """Return Gauss-Legendre nodes and weights in MeV: six for each interval of 50 keV, split at the edges."""
    knots_mev = np.concatenate([np.arange(0, 12 + 1e-9, 0.05), edges_mev])
    knots_mev = np.unique(knots_mev.clip(_THRESHOLD_MEV, 12).round(9))
    nodes, weights = np.polynomial.legendre.leggauss(6)
    half_widths_mev = np.diff(knots_mev)[:, None] / 2
    return (knots_mev[:-1, None] + half_widths_mev * (1 + nodes)).ravel(), (half_widths_mev * weights).ravel()


def compute_yield_shapes(energy_mev: Array) -> Array:
    """Return Huber-Mueller's IBD yield spectra as [isotope, energy], in an arbitrary unit."""
    table_mev, *fluxes = np.loadtxt(Path(__file__).with_suffix(".csv"), delimiter=",").T
    log_fluxes = [np.interp(energy_mev, table_mev, np.log(flux)) for flux in fluxes]
    return np.exp(log_fluxes) * _compute_cross_section(energy_mev)


def _compute_cross_section(energy_mev: Array) -> Array:
    """Return the unnormalised IBD cross section, as in Vogel and Beacom, Phys. Rev. D 60, 053003, Eq. 14."""
    cosine, weights = np.polynomial.legendre.leggauss(8)
    neutrino_mev, g, m2 = np.maximum(energy_mev, _THRESHOLD_MEV)[:, None], _AXIAL_COUPLING, _ELECTRON_MEV**2
    nucleon_mev, delta = (_NEUTRON_MEV + _PROTON_MEV) / 2, _NEUTRON_MEV - _PROTON_MEV
    e0 = neutrino_mev - delta
    p0 = np.sqrt(e0**2 - m2)
    v0 = p0 / e0
    e1 = e0 * (1 - neutrino_mev / nucleon_mev * (1 - v0 * cosine)) - (delta**2 - m2) / (2 * nucleon_mev)
    p1 = np.sqrt(np.maximum(e1**2 - m2, 0))
    gamma = (
        2 * (1 + _WEAK_MAGNETISM) * g * ((2 * e0 + delta) * (1 - v0 * cosine) - m2 / e0)
        + (1 + g**2) * (delta * (1 + v0 * cosine) + m2 / e0)
        + ((e0 + delta) * (1 - cosine / v0) - delta) * (1 + 3 * g**2 + (1 - g**2) * v0 * cosine)
    )
    differential = ((1 + 3 * g**2) * e1 + (1 - g**2) * p1 * cosine) * p1 - gamma / nucleon_mev * e0 * p0
    return np.where(energy_mev > _THRESHOLD_MEV, np.maximum(differential @ weights, 0), 0)
