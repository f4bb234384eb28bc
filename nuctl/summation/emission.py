"""The heat and the neutrons that each state emits per decay, with their errors."""

from typing import NamedTuple

import numpy as np

from nuctl.arrays import Array
from nuctl.summation.branchings import Branchings
from nuctl.summation.chains import DecayChains
from nuctl.summation.feeding import BetaFeeding, divide_or_zero
from nuctl.summation.uncertainty import FULL_ERROR_MIN_Q_MEV, LISTED_ENERGY_SIGMA, VIRTUAL_ENERGY_SIGMA


class Emission(NamedTuple):
    """One quantity per decay."""

    value: Array  # [state]
    sigma: Array  # [state]: the uncorrelated errors
    shared_sigma: Array  # [source, state]: the errors that move all states together
    mode_change: Array  # [mode]: the change of the parent's `value` with each mode of `Branchings`

    def compute_covariance_factor(
        self, branchings: Branchings, activity: Array, daughter_change: Array
    ) -> Array:
        """Return the covariance factor [row, column] of `value @ activity` from the energies and branchings.

        `daughter_change` [mode, column] is the derivative of the descendants' emission by each fraction.
        """
        mode_change = activity[branchings.parents] * self.mode_change[:, None] + daughter_change
        own_rows = [self.sigma[:, None] * activity, self.shared_sigma @ activity]
        return np.vstack([*own_rows, branchings.covariance_factor @ mode_change])


class Emissions(NamedTuple):
    """The quantities that are summed beside the spectra. Heat is in MeV."""

    heat: Emission  # beta and gamma heat, and the kinetic energy of neutrons and alpha particles
    beta_heat: Emission  # including conversion and Auger electrons
    gamma_heat: Emission  # including X-rays
    neutrons: Emission
    neutron_half_life: Emission  # the neutrons times their precursor's half-life in s


def build_emissions(chains: DecayChains, feeding: BetaFeeding, branchings: Branchings) -> Emissions:
    """Return the emissions of the states of `chains`, after the completion to Q."""
    decays, heat_mev = chains.decays, feeding.balance.heat_mev
    energies_ev = [
        (d.heat_ev, d.beta_ev, d.light_ev, d.light_sigma_ev, d.gamma_ev, d.gamma_sigma_ev) for d in decays
    ]
    library_mev, electron_mev, light_mev, light_sigma, gamma_mev, gamma_sigma = np.array(energies_ev).T / 1e6
    heavy_mev = library_mev - light_mev - gamma_mev
    beta_mev = light_mev + feeding.balance.is_completed * (feeding.electron_mev - electron_mev)
    gamma_mev = (heat_mev - beta_mev - heavy_mev).clip(0)

    # Feeding of higher levels moves energy from both leptons to the gamma rays.
    gamma_slope = -divide_or_zero(feeding.lepton_mev, feeding.electron_mev)
    uncorrelated_mev, shared_mev = _compute_electron_energy_sigma(feeding)
    # At low Q the gamma rays are well measured, so their energy limits what can move: nothing for Y-90.
    max_scale = np.minimum(divide_or_zero(gamma_mev, -gamma_slope * uncorrelated_mev), 1)
    scale = np.where(feeding.q_mev < FULL_ERROR_MIN_Q_MEV, max_scale, 1)
    beta_change_mev = beta_mev[branchings.parents] * branchings.beta_change

    def build_heat(value: Array, stated_sigma: Array, slope: Array | float, mode_change: Array) -> Emission:
        sigma = np.hypot(stated_sigma, slope * scale * uncorrelated_mev)
        return Emission(value, sigma, slope * scale * shared_mev, mode_change)

    neutrons = np.array([sum(mode.fraction * mode.neutron_count for mode in d.modes) for d in decays])
    half_life_s, half_life_sigma_s = np.array([(d.half_life_s, d.half_life_sigma_s) for d in decays]).T
    return Emissions(
        build_heat(heat_mev, np.hypot(light_sigma, gamma_sigma), 1 + gamma_slope, beta_change_mev),
        build_heat(beta_mev, light_sigma, 1, beta_change_mev),
        build_heat(gamma_mev, gamma_sigma, gamma_slope, 0 * beta_change_mev),
        Emission(neutrons, 0 * neutrons, 0 * shared_mev, branchings.neutron_change),
        Emission(
            neutrons * half_life_s,
            neutrons * half_life_sigma_s,
            0 * shared_mev,
            branchings.neutron_change * half_life_s[branchings.parents],
        ),
    )


def _compute_electron_energy_sigma(feeding: BetaFeeding) -> tuple[Array, Array]:
    """Return the errors in MeV that the spectra assume for the mean electron energy.

    The uncorrelated ones are [state], and the shared ones [source, state].
    """
    listed_mev = feeding.listed_mev * np.minimum(feeding.q_mev / FULL_ERROR_MIN_Q_MEV, 1)
    uncorrelated, shared = (
        np.array([listed_sigma * listed_mev, virtual_sigma * feeding.virtual_mev])
        for listed_sigma, virtual_sigma in zip(LISTED_ENERGY_SIGMA, VIRTUAL_ENERGY_SIGMA, strict=True)
    )
    return np.linalg.norm([*uncorrelated, feeding.balance.restored_mev], axis=0), shared
