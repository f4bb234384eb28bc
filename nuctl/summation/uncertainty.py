"""The uncertainty of the decay data, as deviations of each state's spectrum per decay.

The sizes come from the differences between decay libraries, which `benchmarks/summation.py calibration`
measures. They depend on no antineutrino measurement.
"""

from typing import NamedTuple

import numpy as np

from nuctl.arrays import Array
from nuctl.summation.beta import compute_double_magnetism_factor, compute_first_unique_factor
from nuctl.summation.feeding import MISSED_ENERGY_FRACTION, BetaFeeding, divide_or_zero

YIELDS, BRANCHINGS, ENDPOINTS, SHAPES, MISSING, PANDEMONIUM = SOURCES = (
    "Fission yields",
    "Branchings",
    "Endpoints",
    "Forbidden shapes",
    "Missing data",
    "Pandemonium",
)


class DecayDataSigma(NamedTuple):
    """A relative error, in parts that are uncorrelated and fully correlated between states."""

    uncorrelated: float
    correlated: float


# Of the mean beta energy. Below this Q fewer levels can be missed, and the error is proportional to Q.
LISTED_ENERGY_SIGMA, FULL_ERROR_MIN_Q_MEV = DecayDataSigma(0.085, 0.022), 5.0
VIRTUAL_ENERGY_SIGMA = DecayDataSigma(0.23, 0.048)
# The fraction of the listed intensity that may feed the ground state instead. Above this energy the spectra
# come from a few such branches, which a library may omit.
GROUND_STATE_SIGMA, GROUND_STATE_MIN_Q_MEV = 0.18, 8.0
# The libraries do not mark non-unique forbidden branches. Hayes et al. put forbidden ones at 30% of the flux.
FORBIDDEN_FRACTION = 0.3
FORBIDDEN_SIGMA = DecayDataSigma((FORBIDDEN_FRACTION * (1 - FORBIDDEN_FRACTION)) ** 0.5, FORBIDDEN_FRACTION)
DEFAULT_INTENSITY_SIGMA = 0.1
MAX_ENERGY_SCALE_SIGMA = 0.3


class SpectrumDeviations(NamedTuple):
    """Changes of one standard deviation in the spectra of single states."""

    source: str
    state_indices: Array  # [row]
    rows: Array  # [row, bin]
    is_correlated: bool = False  # whether the rows are fully correlated, rather than independent


def compute_spectra_and_deviations(
    feeding: BetaFeeding, particle: str, edges_mev: Array
) -> tuple[Array, list[SpectrumDeviations]]:
    """Return the particles per decay as [state, bin], and their deviations for each source of error."""
    listed, virtual, all_states = feeding.listed, feeding.virtual, np.arange(feeding.state_count)
    listed_intensity, listed_mev = feeding.listed_intensity, feeding.listed_mev
    branch_spectra = listed.branches.integrate_bins(particle, edges_mev)
    listed_spectra = listed.build_intensity_matrix(feeding.state_count) @ branch_spectra

    virtual_intensity = feeding.virtual_weights.sum(axis=1)
    softened_weights = virtual.tilt_weights(
        np.where(virtual_intensity[:, None] > 0, feeding.virtual_weights, virtual.sargent_weights),
        (1 - VIRTUAL_ENERGY_SIGMA.uncorrelated) * divide_or_zero(feeding.virtual_mev, virtual_intensity),
    )
    missed_weights = virtual.tilt_weights(
        virtual.sargent_weights, MISSED_ENERGY_FRACTION * divide_or_zero(listed_mev, listed_intensity)
    )
    virtual_spectra, softened_spectra, ground_state_spectra, missed_spectra = virtual.compute_spectra(
        particle,
        edges_mev,
        feeding.virtual_weights,
        softened_weights * virtual_intensity[:, None],
        virtual.ground_state_weights,
        missed_weights * listed_intensity[:, None],
    )
    spectra = listed_spectra + virtual_spectra

    def split_by_correlation(source: str, change: Array, sigma: DecayDataSigma) -> list[SpectrumDeviations]:
        return [
            SpectrumDeviations(source, all_states, sigma.uncorrelated * change),
            SpectrumDeviations(source, all_states, sigma.correlated * change, is_correlated=True),
        ]

    # The models of the continua differ most in their feeding of the ground state.
    max_gain_mev = virtual_intensity * virtual.ground_state_mev - feeding.virtual_mev
    energy_sigma_mev = VIRTUAL_ENERGY_SIGMA.correlated * feeding.virtual_mev
    moved_fraction = np.minimum(divide_or_zero(energy_sigma_mev, max_gain_mev), 1)[:, None]
    virtual_ground_change = moved_fraction * (
        virtual_intensity[:, None] * ground_state_spectra - virtual_spectra
    )
    # The change of the listed spectra per relative decrease of the mean energy.
    softening = (missed_spectra - listed_spectra) / (1 - MISSED_ENERGY_FRACTION)
    # A decay to the ground state emits no gamma ray. The mean energy has a separate error, so it is fixed.
    relative_gain = divide_or_zero(listed_intensity * virtual.ground_state_mev - listed_mev, listed_mev)[
        :, None
    ]
    listed_ground_change = (
        listed_intensity[:, None] * ground_state_spectra - listed_spectra + relative_gain * softening
    )
    listed_ground_change *= GROUND_STATE_SIGMA * (feeding.q_mev > GROUND_STATE_MIN_Q_MEV)[:, None]
    # The energy that the completion to Q restores is uncertain by its full size.
    restored_fraction = np.minimum(divide_or_zero(feeding.balance.restored_mev, listed_mev), 1)[:, None]
    taper = np.minimum(feeding.q_mev / FULL_ERROR_MIN_Q_MEV, 1)[:, None]
    magnetism_change = feeding.compute_spectra(particle, edges_mev, compute_double_magnetism_factor) - spectra
    forbidden_change = feeding.compute_spectra(particle, edges_mev, compute_first_unique_factor) - spectra
    return spectra, [
        SpectrumDeviations(
            BRANCHINGS, listed.state_indices, _compute_intensity_deviations(feeding, branch_spectra)
        ),
        SpectrumDeviations(ENDPOINTS, all_states, _compute_endpoint_deviations(feeding, spectra, edges_mev)),
        *split_by_correlation(SHAPES, forbidden_change, FORBIDDEN_SIGMA),
        SpectrumDeviations(SHAPES, all_states, magnetism_change, is_correlated=True),
        SpectrumDeviations(MISSING, all_states, softened_spectra - virtual_spectra),
        SpectrumDeviations(MISSING, all_states, virtual_ground_change, is_correlated=True),
        SpectrumDeviations(MISSING, all_states, restored_fraction * softening),
        *split_by_correlation(PANDEMONIUM, taper * softening, LISTED_ENERGY_SIGMA),
        SpectrumDeviations(PANDEMONIUM, all_states, listed_ground_change),
    ]


def _compute_intensity_deviations(feeding: BetaFeeding, branch_spectra: Array) -> Array:
    """Return [branch, bin] for the stated intensity errors, conditioned on each state's total intensity."""
    listed, state_count = feeding.listed, feeding.state_count
    sigma = np.where(
        listed.sigma > 0,
        np.minimum(listed.sigma, listed.intensity),
        DEFAULT_INTENSITY_SIGMA * listed.intensity,
    )
    state_variance = np.bincount(listed.state_indices, sigma**2, state_count)
    weights = divide_or_zero(sigma**2, state_variance[listed.state_indices])
    mean_spectra = listed._replace(intensity=weights).build_intensity_matrix(state_count) @ branch_spectra
    return sigma[:, None] * (branch_spectra - mean_spectra[listed.state_indices])


def _compute_endpoint_deviations(feeding: BetaFeeding, spectra: Array, edges_mev: Array) -> Array:
    """Return [state, bin] for the error of Q, whose shift of all endpoints is modelled as an energy scale."""
    scale_sigmas = divide_or_zero(feeding.q_sigma_mev * feeding.beta_fraction, feeding.lepton_mev)
    cumulative_spectra = np.pad(np.cumsum(spectra, axis=1), ((0, 0), (1, 0)))
    changes = [
        np.interp(edges_mev / (1 + sigma), edges_mev, cumulative)
        - np.interp(edges_mev / (1 - sigma), edges_mev, cumulative)
        for sigma, cumulative in zip(
            np.minimum(scale_sigmas, MAX_ENERGY_SCALE_SIGMA), cumulative_spectra, strict=True
        )
    ]
    return np.diff(changes, axis=1) / 2
