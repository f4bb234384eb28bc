"""Inverse beta decay, to first order in 1/M: Vogel and Beacom, Phys. Rev. D 60, 053003."""

import numpy as np

from nuctl.arrays import Array

# The constants of Daya Bay's data release.
NEUTRON_MEV, PROTON_MEV, ELECTRON_MEV = 939.5654205, 938.27208816, 0.51099895
F, G, F2 = 1.0, 1.2701, 3.706
PHASE_SPACE_FACTOR = 1.71465
NEUTRON_LIFETIME_S = 878.4
HBAR_MEV_S, HBAR_C_MEV_CM = 6.582119569e-22, 1.973269804e-11

DELTA_MEV = NEUTRON_MEV - PROTON_MEV
THRESHOLD_MEV = ((NEUTRON_MEV + ELECTRON_MEV) ** 2 - PROTON_MEV**2) / (2 * PROTON_MEV)
# Without the neutron's recoil, the prompt signal would be the neutrino's energy minus this 0.78 MeV.
PROMPT_SHIFT_MEV = DELTA_MEV - ELECTRON_MEV
YIELD_UNIT_CM2 = 1e-43


def compute_cross_section(energy_mev: Array) -> Array:
    """Return the total cross section in 1e-43 cm²."""
    return np.where(
        energy_mev > THRESHOLD_MEV, np.maximum(_compute_angular_terms(energy_mev)[1].sum(axis=-1), 0), 0
    )


def compute_deposited_energy_mev(energy_mev: Array) -> tuple[Array, Array]:
    """Return the mean and the standard deviation of the positron's deposit, including annihilation.

    The neutron's recoil energy grows with `energy_mev` and depends on the scattering angle.
    """
    positron_mev, cross_sections = _compute_angular_terms(energy_mev)
    probabilities = cross_sections.clip(min=1e-30) / cross_sections.clip(min=1e-30).sum(
        axis=-1, keepdims=True
    )
    mean_mev = (probabilities * positron_mev).sum(axis=-1)
    variance = (probabilities * (positron_mev - mean_mev[..., None]) ** 2).sum(axis=-1)
    return mean_mev + ELECTRON_MEV, np.sqrt(variance)


def _compute_angular_terms(energy_mev: Array) -> tuple[Array, Array]:
    """Return the positron energy and the weighted differential cross section (Eq. 14), as [..., angle]."""
    cosine, weights = np.polynomial.legendre.leggauss(8)
    neutrino_mev = np.maximum(energy_mev, THRESHOLD_MEV)[..., None]
    nucleon_mev, electron_mass_squared = (NEUTRON_MEV + PROTON_MEV) / 2, ELECTRON_MEV**2
    even, odd = F**2 + 3 * G**2, F**2 - G**2

    e0 = neutrino_mev - DELTA_MEV
    p0 = np.sqrt(e0**2 - electron_mass_squared)
    v0 = p0 / e0
    e1 = e0 * (1 - neutrino_mev / nucleon_mev * (1 - v0 * cosine)) - (
        DELTA_MEV**2 - electron_mass_squared
    ) / (2 * nucleon_mev)
    p1 = np.sqrt(np.maximum(e1**2 - electron_mass_squared, 0))
    recoil = (e0 + DELTA_MEV) * (1 - cosine / v0) - DELTA_MEV
    gamma = (
        2 * (F + F2) * G * ((2 * e0 + DELTA_MEV) * (1 - v0 * cosine) - electron_mass_squared / e0)
        + (F**2 + G**2) * (DELTA_MEV * (1 + v0 * cosine) + electron_mass_squared / e0)
        + even * recoil
        + odd * recoil * v0 * cosine
    )
    differential = ((even * e1 + odd * p1 * cosine) * p1 - gamma / nucleon_mev * e0 * p0) / 2

    # The neutron's lifetime fixes the normalisation (their Eq. 12).
    lifetime_per_mev = NEUTRON_LIFETIME_S / HBAR_MEV_S
    sigma0_cm2 = (
        2 * np.pi**2 * HBAR_C_MEV_CM**2 / (ELECTRON_MEV**5 * PHASE_SPACE_FACTOR * lifetime_per_mev * even)
    )
    return e1, sigma0_cm2 / YIELD_UNIT_CM2 * differential * weights
