"""Corrections of the default independent yields. Each keeps the yield of every mass chain."""

from dataclasses import replace

import numpy as np
from scipy.special import ndtr

from nuctl.arrays import Array
from nuctl.nuclear.libraries import YieldLibrary
from nuctl.nuclear.nuclides import encode_state, find_indices, get_charge, get_ground_state, get_mass_number
from nuctl.nuclear.tapes import DEFAULT_LIBRARY

# A yield above MIN_OUTLIER_YIELD is an outlier if it exceeds its chain's Gaussian by MAX_GAUSSIAN_RATIO.
# The odd-even effect is at most a factor of 2.
MAX_GAUSSIAN_RATIO, MIN_OUTLIER_YIELD = 10.0, 1e-4
OUTLIER_ITERATION_COUNT = 3  # an outlier shifts the mean charge that it is tested against

# The isomer's fraction of the independent yield in thermal fission of U235, by Z and A.
# These are the weighted means of consistent EXFOR measurements, for all nuclides above 1e-3 whose fraction
# ENDF/B-VIII.1 only estimates. `benchmarks/summation.py isomers` derives them.
MEASURED_ISOMER_FRACTIONS = {
    (33, 82): 0.243,  # entry 22161
    (39, 96): 0.419,  # 13600
    (39, 97): 0.607,  # 13600
    (39, 98): 0.366,  # 13600
    (50, 130): 0.126,  # 22161
    (50, 131): 0.942,  # 22161
    (51, 130): 0.477,  # 14641, 20589, 22161
    (51, 134): 0.558,  # 22161
    (53, 133): 0.073,  # 22161
}


def correct_charge_outliers(library: YieldLibrary) -> YieldLibrary:
    """Replace the yields far above their chain's charge distribution, and renormalize those chains."""
    nuclides, nuclide_indices = np.unique(get_ground_state(library.states), return_inverse=True)
    factors = [_compute_outlier_factors(nuclides, yields) for yields in library.sum_by_nuclide(nuclides)[0]]
    return _scale_yields(library, np.array(factors)[:, nuclide_indices])


def apply_measured_isomer_fractions(library: YieldLibrary, isotope: str) -> YieldLibrary:
    """Apply MEASURED_ISOMER_FRACTIONS if `library` has ENDF/B's yields of U235."""
    if (isotope, library.name) != ("U235", DEFAULT_LIBRARY):
        return library
    factors = np.ones_like(library.independent)
    for (charge, mass), fraction in MEASURED_ISOMER_FRACTIONS.items():
        indices = find_indices(encode_state(charge, mass, np.arange(2)), library.states)
        thermal_yields = library.independent[0, indices]
        factors[0, indices] = np.array([1 - fraction, fraction]) * thermal_yields.sum() / thermal_yields
    return _scale_yields(library, factors)


def _compute_outlier_factors(nuclides: Array, yields: Array) -> Array:
    """Return the factor on each of `yields` [nuclide].

    Each chain's Gaussian has the chain's mean charge, and the yield-weighted median width of all chains.
    """
    charge, mass = get_charge(nuclides), get_mass_number(nuclides)

    def sum_chain(values: Array) -> Array:
        return np.bincount(mass, values)[mass]

    chain_yields, corrected = sum_chain(yields).clip(1e-300), yields
    for _ in range(OUTLIER_ITERATION_COUNT):
        distance = abs(charge - sum_chain(corrected * charge) / chain_yields)
        variance = sum_chain(corrected * distance**2) / chain_yields - 1 / 12  # Sheppard's correction
        width = np.sqrt(np.quantile(variance, 0.5, weights=yields, method="inverted_cdf"))
        gaussian = chain_yields * (ndtr((0.5 - distance) / width) - ndtr((-0.5 - distance) / width))
        is_outlier = yields > np.maximum(MAX_GAUSSIAN_RATIO * gaussian, MIN_OUTLIER_YIELD)
        corrected = np.where(is_outlier, gaussian, yields)
        corrected *= chain_yields / sum_chain(corrected).clip(1e-300)
    return np.where(yields > 0, corrected / yields.clip(1e-300), 1)


def _scale_yields(library: YieldLibrary, factors: Array) -> YieldLibrary:
    """Multiply the independent yields and their errors by `factors` [energy, state]."""
    return replace(
        library,
        independent=library.independent * factors,
        independent_uncertainty=library.independent_uncertainty * factors,
    )
