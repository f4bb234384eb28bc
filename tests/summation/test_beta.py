import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nuctl.summation.beta import PARTICLES, BetaBranches, _compute_sirlin_g, _compute_sirlin_h
from nuctl.summation.feeding import BetaFeeding


def test_single_branches_match_conflux(comparisons, reference_data):
    ratios = comparisons.compute_conflux_branch_ratios(reference_data)
    assert ratios.shape == (18, 50)
    assert abs(ratios - 1).max() < 0.03


def test_summed_spectra_match_conflux_for_its_inputs(comparisons, reference_data):
    ratios = comparisons.compute_conflux_spectrum_ratios(reference_data)
    assert ratios.shape == (4, 61)
    assert abs(ratios - 1).max() < 0.02


def test_low_charge_spectrum_is_proportional_to_phase_space():
    edges_mev = np.linspace(0.2, 2.8, 27)
    kinetic_mev = (edges_mev[1:] + edges_mev[:-1]) / 2
    phase_space = (
        np.sqrt(kinetic_mev * (kinetic_mev + 1.022)) * (kinetic_mev + 0.511) * (3 - kinetic_mev) ** 2
    )
    ratio = (
        BetaBranches(2, 6, [3.0]).integrate_bins("antineutrino", 3 - edges_mev[::-1])[0, ::-1] / phase_space
    )
    assert ratio.std() / ratio.mean() < 0.01


def test_radiative_corrections_match_their_high_energy_limits():
    """Sirlin, Phys. Rev. D 84, 014021, Eqs. 11 and 13, as implemented in the program Oklo."""
    proton_mass, w0 = 1836.15, 1000.0
    x = np.linspace(0.1, 0.9, 9)
    expected_h = 3 * np.log(proton_mass / (2 * w0 * x)) + 23 / 4 - 4 * np.pi**2 / 3
    assert _compute_sirlin_h(x * w0) == pytest.approx(expected_h, abs=0.01)
    energy_ratio = (1 - x) / x
    expected_g = (
        3 * np.log(proton_mass / (2 * w0))
        - 3 / 4
        - 2 * np.pi**2 / 3
        + 4 * (np.log(x) - 1) * (energy_ratio / 3 - 3 / 2 + np.log(energy_ratio))
        + np.log(x) * energy_ratio**2 / 6
        + np.log(2 * w0) * (4 * energy_ratio / 3 - 3 + energy_ratio**2 / 6 + 4 * np.log(energy_ratio))
    )
    assert _compute_sirlin_g(x * w0, w0) == pytest.approx(expected_g, rel=1e-3, abs=0.01)


def test_mean_energies_of_listed_branches_match_the_library(decay_chains, beta_feeding):
    # Sr-90 and Y-90 are first unique forbidden, and Rb-92 and Rh-106 have high endpoints.
    for state in (380900, 390900, 370920, 451060):
        index, expected_mev = (
            decay_chains.index_by_state[state],
            decay_chains.schemes.states[state].beta_ev / 1e6,
        )
        assert beta_feeding.listed_intensity[index] == pytest.approx(1)
        assert beta_feeding.listed_mev[index] == pytest.approx(expected_mev, rel=0.012)


@given(st.integers(21, 76), st.floats(0.002, 25), st.integers(1, 4), st.sampled_from(PARTICLES))
def test_branch_has_unit_area_below_its_endpoint(charge, endpoint_mev, order, particle):
    edges_mev = endpoint_mev * np.linspace(0, 1.25, 26)
    fractions = BetaBranches(charge, 2.5 * charge, [endpoint_mev], order).integrate_bins(particle, edges_mev)[
        0
    ]
    assert fractions[:20].sum() == pytest.approx(1, abs=1e-6)
    assert fractions[:20].min() > 0
    assert fractions[20:].sum() < 1e-9


@pytest.mark.slow
def test_virtual_branches_preserve_intensity_and_mean_energy(decay_chains, beta_feeding, independent_yields):
    edges_mev, beta_fraction = np.arange(0, 30, 0.05), beta_feeding.beta_fraction
    spectra = beta_feeding.compute_spectra("electron", edges_mev)
    assert spectra.sum(axis=1) == pytest.approx(beta_fraction, abs=1e-5)

    library_mev = np.array([decay.beta_ev for decay in decay_chains.decays]) / 1e6
    is_unlisted = (beta_feeding.listed_intensity == 0) & (beta_fraction > 0.5) & (beta_feeding.q_mev > 2)
    assert is_unlisted.sum() > 300
    assert (
        np.quantile(abs(beta_feeding.virtual_mev[is_unlisted] / library_mev[is_unlisted] - 1), 0.99) < 0.001
    )
    # Inner bremsstrahlung lowers the electron energy slightly.
    cumulative = independent_yields @ decay_chains.build_transfer_matrix(np.ones(len(library_mev))).T
    expected_mev = library_mev * (beta_fraction > 0) + beta_feeding.balance.restored_mev
    energy_ratio = cumulative @ spectra @ (edges_mev[1:] - 0.025) / (cumulative @ expected_mev)
    assert ((energy_ratio > 0.98) & (energy_ratio < 1)).all()


def test_fitted_continuum_reproduces_the_antineutrinos_of_its_branches(decay_chains):
    decay = decay_chains.schemes.states[551420]  # Cs-142, with 166 branches
    edges_mev = np.arange(0, 7.4, 0.01)
    electrons = BetaFeeding([decay]).compute_spectra("electron", edges_mev)[0]
    continuum = np.column_stack([1e6 * edges_mev, np.append(0, np.cumsum(electrons))])
    feeding = BetaFeeding([decay, decay._replace(lines=np.empty((0, 5)), continuum=continuum)])
    expected, converted = feeding.compute_spectra("antineutrino", np.arange(8.0))
    assert converted == pytest.approx(expected, rel=0.04)


def test_listed_branches_are_softened_to_the_library_mean_energy(decay_chains):
    decay = decay_chains.schemes.states[390960]
    # Gamma rays take the energy that the electron and the antineutrino lose, so the heat gains the latter.
    heat_ev = decay.heat_ev + 0.2 * decay.beta_ev
    feeding = BetaFeeding([decay, decay._replace(beta_ev=0.8 * decay.beta_ev, heat_ev=heat_ev)])
    assert (feeding.listed_mev + feeding.virtual_mev)[1] == pytest.approx(0.8 * decay.beta_ev / 1e6, rel=1e-3)
    assert feeding.listed_intensity + feeding.virtual_weights.sum(axis=1) == pytest.approx([1, 1])
