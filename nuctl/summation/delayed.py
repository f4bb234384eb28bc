"""The long-lived part of the antineutrino spectra as a sum of exponentials, for any power history."""

from functools import cache

import numpy as np

from nuctl.arrays import Array
from nuctl.nuclear.decay_schemes import read_decay_schemes
from nuctl.nuclear.neutron_spectra import build_monoenergetic_spectrum
from nuctl.spectra.isotopes import MAIN_ISOTOPES, Isotopes
from nuctl.summation.chains import solve_chains
from nuctl.summation.feeding import BetaFeeding
from nuctl.summation.libraries import read_libraries
from nuctl.summation.yields import LibraryYields

# Half-lives from 100 years to 5 minutes. One hour after fission, all faster components have decayed.
RATES_PER_DAY = np.geomspace(np.log(2) / 36525, np.log(2) * 288, 36)
BIN_WIDTH_MEV = 0.025
STENCIL_SIZE = 6


def delayed_spectra(energy_mev: Array, isotopes: Isotopes = MAIN_ISOTOPES) -> tuple[Array, Array]:
    """Expand the delayed antineutrino emission in exponential modes, with the default libraries.

    From one hour after a fission, the antineutrinos per MeV and day after t days are the sum over the modes
    of spectra × rate × exp(-rate × t). A single mode may be negative.

    Args:
        energy_mev: Antineutrino energies at which to evaluate the spectra.
        isotopes: The isotope axis of the result.

    Returns:
        The decay rates per day [mode], and the antineutrinos per MeV and fission [isotope, mode, energy].
    """
    centres_mev, spectra = _compute_mode_spectra(tuple(isotopes))
    rows = [np.interp(energy_mev, centres_mev, row, right=0) for row in spectra.reshape(-1, len(centres_mev))]
    return RATES_PER_DAY.copy(), np.reshape(rows, (*spectra.shape[:2], *np.shape(energy_mev)))


@cache
def _compute_mode_spectra(isotopes: Isotopes) -> tuple[Array, Array]:
    """Return the bin centres in MeV, and the spectra [isotope, mode, bin] of the modes `RATES_PER_DAY`."""
    libraries, neutrons = read_libraries(isotopes=isotopes), build_monoenergetic_spectrum()
    yield_sets = [LibraryYields(libraries[isotope], isotope, neutrons) for isotope in isotopes]
    chains = solve_chains(read_decay_schemes(), np.concatenate([yields.states for yields in yield_sets]))
    rates = chains.rate_per_day
    slow_modes = np.flatnonzero((rates >= RATES_PER_DAY[0]) & (rates <= RATES_PER_DAY[-1]))
    independent = [chains.build_selection_matrix(yields.states) @ yields.value for yields in yield_sets]
    amplitudes = np.array([chains.left_eigenvectors @ row for row in independent])[:, slow_modes]

    eigenvectors, decays = chains.right_eigenvectors[:, slow_modes], chains.decays
    emitters = np.flatnonzero(abs(eigenvectors).sum(axis=1))
    feeding = BetaFeeding([decays[index] for index in emitters])
    edges_mev = np.arange(0, feeding.q_mev.max() + 2 * BIN_WIDTH_MEV, BIN_WIDTH_MEV)
    spectra = eigenvectors[emitters].T @ feeding.compute_spectra("antineutrino", edges_mev) / BIN_WIDTH_MEV
    weights = _compute_lagrange_weights(rates[slow_modes]) * amplitudes[:, None]
    return edges_mev[:-1] + BIN_WIDTH_MEV / 2, weights @ spectra


def _compute_lagrange_weights(rate_per_day: Array) -> Array:
    """Return the weights [mode, rate] that interpolate from the nearest `RATES_PER_DAY`, in log rate."""
    position = np.log(rate_per_day / RATES_PER_DAY[0]) / np.log(RATES_PER_DAY[1] / RATES_PER_DAY[0])
    start = np.clip(position.astype(int) - (STENCIL_SIZE // 2 - 1), 0, len(RATES_PER_DAY) - STENCIL_SIZE)
    weights, nodes = np.zeros((len(RATES_PER_DAY), len(position))), range(STENCIL_SIZE)
    for node in nodes:
        factors = [(position - start - other) / (node - other) for other in nodes if other != node]
        weights[start + node, np.arange(len(position))] = np.prod(factors, axis=0)
    return weights
