"""Energy knots. Yields are computed at the knots and interpolated linearly between them, as in ENDF-6."""

import numpy as np

from nuctl.arrays import Array, build_interpolation_matrix
from nuctl.nuclear.neutron_spectra import NeutronSpectrum, build_neutron_spectrum
from nuctl.nuclear.nuclides import THERMAL_MEV, Target

KNOTS_MEV = np.array([THERMAL_MEV, 0.5, 1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 17, 20, 25, 30])
OUTER_KNOTS_MEV = np.array([THERMAL_MEV, 4, 8, 14, 20, 30])  # for extrapolation


def select_knots(low_mev: float, high_mev: float) -> Array:
    """Return both limits and the standard knots that lie more than 0.1 MeV inside them."""
    interior_mev = KNOTS_MEV[(low_mev + 0.1 < KNOTS_MEV) & (high_mev - 0.1 > KNOTS_MEV)]
    return np.unique(np.maximum([low_mev, *interior_mev, high_mev], THERMAL_MEV))


def add_outer_knots(knots_mev: Array) -> Array:
    """Return `knots_mev` extended by the extrapolation knots outside its range."""
    is_outside = (knots_mev[0] > OUTER_KNOTS_MEV) | (knots_mev[-1] < OUTER_KNOTS_MEV)
    return np.union1d(knots_mev, OUTER_KNOTS_MEV[is_outside])


def compute_spectrum_weights(spectrum: NeutronSpectrum, knots_mev: Array) -> Array:
    """Compute the weight of each knot in a yield averaged over `spectrum`."""
    return spectrum.fission_fractions @ build_interpolation_matrix(spectrum.energy_mev, knots_mev)


def compute_knot_weights(energy_mev: Array, spectrum_names: Array, target: Target, knots_mev: Array) -> Array:
    """Compute interpolation weights [row, knot].

    A row with a non-empty spectrum name is averaged over that built-in spectrum, with `energy_mev` as its
    nominal energy.
    """
    weights = build_interpolation_matrix(energy_mev, knots_mev)
    has_spectrum = spectrum_names != ""
    for name, nominal_mev in set(zip(spectrum_names[has_spectrum], energy_mev[has_spectrum], strict=True)):
        rows = (spectrum_names == name) & (energy_mev == nominal_mev)
        weights[rows] = compute_spectrum_weights(build_neutron_spectrum(name, target, nominal_mev), knots_mev)
    return weights
