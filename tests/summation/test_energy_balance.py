"""Decay data held against Q."""

import numpy as np
import pytest

import nuctl
from nuctl.nuclear.decay_schemes import read_decay_schemes
from nuctl.summation.feeding import BetaFeeding
from nuctl.summation.uncertainty import MISSING, compute_spectra_and_deviations

EDGES_MEV = np.arange(0, 25, 0.02)
CENTRES_MEV = EDGES_MEV[1:] - 0.01
RB92, RB95, BR88, CU81 = 370920, 370950, 350880, 290810


@pytest.fixture(scope="module")
def case_directory(reference_data):
    return reference_data.parent / "cases" / "decay-energy-deficit"


def compute_antineutrino_mev(feeding):
    """Return the mean energy from the spectra, independently of the balance's own sums."""
    return feeding.compute_spectra("antineutrino", EDGES_MEV) @ CENTRES_MEV


@pytest.mark.slow
def test_partial_decay_scheme_is_completed_to_q(case_directory):
    decays = [
        read_decay_schemes([case_directory / name]).states[RB92] for name in ("partial.endf", "complete.endf")
    ]
    feeding = BetaFeeding(decays)
    assert feeding.balance.is_completed.tolist() == [True, False]
    assert feeding.balance.accounted_mev == pytest.approx([4.05, 8.1], rel=0.01)
    assert feeding.balance.heat_mev + compute_antineutrino_mev(feeding) == pytest.approx(
        [8.1, 8.1], rel=0.005
    )
    # The unlisted half of the decays gets half the mean energy of the listed half.
    assert feeding.electron_mev[0] == pytest.approx(0.75 * decays[1].beta_ev / 1e6, rel=0.005)

    spectra, deviations = compute_spectra_and_deviations(feeding, "antineutrino", np.arange(3.0, 9))
    variance = sum(deviation.rows[0] ** 2 for deviation in deviations if deviation.source == MISSING)
    assert (abs(spectra[1] - spectra[0]) < 1.01 * np.sqrt(variance)).all()


@pytest.mark.slow
def test_completed_state_is_reported_by_name(nuctl, case_directory, tmp_path):
    stderr = nuctl(
        "summation", "--decay", case_directory / "partial.endf", "--bin-mev", 1, cwd=tmp_path
    ).stderr
    assert "warning: partial.endf: " in stderr
    assert "Rb-92 (4.0" in " ".join(stderr.split())


@pytest.mark.slow
def test_default_library_conserves_q_after_completion(decay_chains, beta_feeding, independent_yields):
    decays, balance = decay_chains.decays, beta_feeding.balance
    q_mev = np.array([sum(mode.fraction * mode.q_ev for mode in decay.modes) for decay in decays]) / 1e6
    total_mev = balance.heat_mev + compute_antineutrino_mev(beta_feeding)
    is_checked = (beta_feeding.beta_fraction > 0.99) & (q_mev > 1)
    assert total_mev[is_checked] == pytest.approx(q_mev[is_checked], rel=0.055)
    assert (balance.heat_mev > 0.99 * beta_feeding.electron_mev)[balance.is_completed].all()
    cumulative = independent_yields @ decay_chains.build_transfer_matrix(np.ones(len(decays))).T * is_checked
    assert cumulative @ total_mev == pytest.approx(cumulative @ q_mev, rel=0.005)


def test_complete_branches_determine_the_lepton_energy(decay_chains):
    """Rb-95's mean beta energy is half that of its branches. Br-88 lacks only gamma-ray energy."""
    decays = [decay_chains.schemes.states[state] for state in (RB95, BR88)]
    feeding = BetaFeeding(decays)
    # JENDL-5's mean energies, which come from total absorption spectroscopy.
    assert feeding.electron_mev == pytest.approx([2.57, 1.71], rel=0.08)
    assert feeding.balance.heat_mev == pytest.approx([5.75, 6.34], rel=0.05)


def test_q_below_the_mean_beta_energy_is_replaced(decay_chains):
    decay = decay_chains.schemes.states[CU81]
    assert max(mode.q_ev for mode in decay.modes) < 2e4  # ENDF/B-VIII.1 has keV where it needs eV
    feeding = BetaFeeding([decay])
    assert feeding.balance.is_completed[0]
    assert feeding.electron_mev[0] == pytest.approx(decay.beta_ev / 1e6, rel=0.01)
    assert compute_antineutrino_mev(feeding)[0] > decay.beta_ev / 1e6


def test_completed_states_are_stored_and_tabulated(default_summation, tmp_path):
    loaded = nuctl.load(default_summation.save(tmp_path / "summation.h5"))
    nuclides = loaded.completed_decays.nuclide.tolist()
    assert {"Rb-94", "Rb-95", "As-82", "Mo-105", "Br-90"} < set(nuclides)
    assert "Rb-92" not in nuclides
    assert "Rb-94" in str(loaded.format_tables())
    assert loaded.warnings == []
