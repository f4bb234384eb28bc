"""The built-in physics model, based on Wahl's systematics (LA-13928).

Mass yields are sums of Gaussians, and charges follow the Zp model. The parameters are Wahl's, as listed in
the CoH code. nuctl adds the neutron sawtooth and the damping of the charge structure with energy, both tuned
on JEFF-4.0.
"""

import numpy as np
from scipy.special import ndtr

from nuctl.arrays import Array
from nuctl.nuclear.nuclides import THERMAL_MEV, Target, get_charge, get_mass_number

ENERGIES_MEV = np.array([THERMAL_MEV, 0.5, 2, 4, 6, 8, 10, 12, 14])
THERMAL_EXCITATION_MEV = 6.551  # of 236U
STAGGERING_DAMPING_MEV = 4.5
SHELL_DAMPING_MEV = 12.0
MAX_VALLEY_RATE = -0.01  # per MeV; beyond 240Pu, Wahl's rate would make the valley yield decrease


def compute_independent_yields(target: Target, energy_mev: float) -> Array:
    """Compute independent yields per fission on `target.grid` at incident energy `energy_mev`."""
    excitation_mev = target.separation_mev + energy_mev
    multiplicity = _compute_saturation(1.563 + 0.0918 * (target.charge - 92), 16.66, -0.00804, excitation_mev)
    mass_indices = target.mass_indices
    mass_yields = _compute_mass_yields(target, excitation_mev, multiplicity)
    charge_weights = _compute_charge_weights(target, excitation_mev, multiplicity)
    return (
        mass_yields[mass_indices] * charge_weights / np.bincount(mass_indices, charge_weights)[mass_indices]
    )


def _compute_saturation(initial: float, limit: float, rate: float, excitation_mev: float) -> float:
    """Evaluate Wahl's energy dependence: `initial` at zero excitation, tending to `limit` for `rate` < 0."""
    return initial + (limit - initial) * (1 - np.exp(rate * excitation_mev))


def _compute_mass_yields(target: Target, excitation_mev: float, multiplicity: float) -> Array:
    """Compute yields on `target.masses` as four pairs of Gaussians: main, inner, outer and valley."""
    delta_z, delta_a = target.charge - 92, target.mass - 235
    symmetric_mass = (target.mass + 1 - multiplicity) / 2

    def compute_gaussian_pair(distance: float, width: float) -> Array:
        offsets = (target.masses[:, None] - symmetric_mass - [-distance, distance]) / width
        return np.exp(-(offsets**2) / 2).sum(axis=1) / (width * np.sqrt(2 * np.pi))

    main_width = _compute_saturation(
        2.808 + 0.372 * delta_z, 8.685 - 0.620 * delta_z, -0.0454 - 0.0122 * delta_z, excitation_mev
    )
    main_distance = _compute_saturation(
        25.34 - 1.220 * delta_z, 18.55 - 1.732 * delta_z, -0.0402, excitation_mev
    )
    inner_percent = max(43.0 - 3.41 * delta_z - 1.91 * excitation_mev, 0)
    inner_distance = 136.66 + 0.060 * delta_z - (0.177 + 0.038 * delta_z) * excitation_mev - symmetric_mass
    outer_percent = 6.8 * (delta_z > 1) * np.clip((20 - excitation_mev) / 12, 0, 1)
    if excitation_mev < 11.96:
        valley_percent = 4.06 * np.exp(0.47 * (excitation_mev - 11.96))
    else:
        valley_rate = min(0.005 * delta_a - 0.03, MAX_VALLEY_RATE)
        valley_percent = _compute_saturation(4.06, 90.08, valley_rate, excitation_mev - 11.96)
    main_percent = 100 - inner_percent - outer_percent - valley_percent / 2
    percent = (
        main_percent * compute_gaussian_pair(main_distance, main_width)
        + inner_percent * compute_gaussian_pair(inner_distance, 2.45)
        + outer_percent * compute_gaussian_pair(30.31, 3.17 + 0.303 * delta_z)
        + valley_percent / 2 * compute_gaussian_pair(0, max(main_width, 8.6))
    )
    return 2 * percent / percent.sum()


def _compute_charge_weights(target: Target, excitation_mev: float, multiplicity: float) -> Array:
    """Compute the unnormalised Zp-model fraction of each nuclide of `target.grid` in its mass chain."""
    delta_z, delta_a, compound_mass = target.charge - 92, target.mass - 235, target.mass + 1
    excess_mev = max(excitation_mev - THERMAL_EXCITATION_MEV, 0)
    charge, mass = get_charge(target.grid), get_mass_number(target.grid)

    # Fragments near the doubly magic 132Sn emit fewer neutrons, and their complements more.
    asymmetry = mass - (compound_mass - multiplicity) / 2
    sawtooth = np.interp(abs(asymmetry), [0, 12, 24], [0, -0.8, 0]) * np.sign(asymmetry)
    primary_mass = mass + multiplicity / 2 + sawtooth
    heavy_mass = np.minimum(np.maximum(primary_mass, compound_mass - primary_mass), compound_mass - 77)

    # Between shell_start and shell_end the heavy fragment's charge stays near the Z = 50 shell closure.
    shift_140, slope_50 = -0.487 + 0.0180 * delta_a - 0.00203 * delta_a**2, 0.191 - 0.0076 * delta_a
    shell_start = 50 * compound_mass / target.charge - 0.699 / slope_50
    shell_start += ((50 - 0.699) * compound_mass / target.charge - shell_start) * delta_a / 14
    shell_end = (0.699 - shift_140 + shell_start * slope_50 - 140 * 0.008) / (slope_50 - 0.008)
    is_in_peak = heavy_mass >= shell_end
    is_in_shell = (heavy_mass >= shell_start) & (heavy_mass < shell_end)
    shell_shift = np.interp(
        heavy_mass,
        [compound_mass / 2, shell_start, shell_end],
        [0, 0.699, shift_140 - 0.008 * (shell_end - 140)],
    )
    shift = np.where(is_in_peak, shift_140 - 0.008 * (heavy_mass - 140), shell_shift)
    shell_damping = np.exp(-excess_mev / SHELL_DAMPING_MEV)
    narrowing = 0.0038 * (np.maximum(heavy_mass, shell_start) - 140) * shell_damping
    width = 0.566 + 0.0064 * delta_a + 0.005 * excess_mev - narrowing
    width += is_in_shell * (0.356 + 0.060 * delta_z - width) * shell_damping
    shift *= np.sign(primary_mass - compound_mass / 2) * (1 + shell_damping) / 2
    most_probable_charge = primary_mass * target.charge / compound_mass + shift

    staggering_damping = is_in_peak * np.exp(-excess_mev / STAGGERING_DAMPING_MEV)
    proton_factor = np.maximum(1.207 - 0.042 * delta_a + 0.0022 * delta_a**2 + 0.003 * (heavy_mass - 140), 1)
    log_staggering = np.log(proton_factor) * (-1.0) ** charge + np.log(1.076) * (-1.0) ** (mass - charge)
    distance = abs(charge - most_probable_charge)
    gaussian_fraction = ndtr((0.5 - distance) / width) - ndtr((-0.5 - distance) / width)
    return gaussian_fraction * np.exp(staggering_damping * log_staggering)
