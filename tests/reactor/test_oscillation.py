"""The survival probability and the transfer at any mixing, compared with independent calculations."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import constants, integrate, stats

import nuctl
from nuctl import Experiment, InputError
from nuctl.reactor.experiment import Oscillation
from nuctl.reactor.oscillation import Baselines, compute_mean_survival, compute_survival_probability
from nuctl.reactor.oscillation_settings import UNCERTAIN_PARAMETERS
from nuctl.spectra.folding import Folding
from nuctl.spectra.isotopes import KNOWN_ISOTOPES

HBAR_C_EV_M = constants.hbar * constants.c / constants.e
FOLDING = Folding.build_ideal(np.linspace(2, 8, 25))
STERILE = {"sin2_2theta14": 0.3, "dm2_41_ev2": 0.02}


def build_rotation(first, second, sin2_2theta, phase=0.0):
    angle, rotation = np.arcsin(np.sqrt(sin2_2theta)) / 2, np.eye(4, dtype=complex)
    rotation[first, first] = rotation[second, second] = np.cos(angle)
    rotation[first, second] = np.sin(angle) * np.exp(-1j * phase)
    rotation[second, first] = -np.sin(angle) * np.exp(1j * phase)
    return rotation


def integrate_schroedinger(energy_mev, baseline_m, mixing):
    """Evolve an electron antineutrino in the flavour basis, with the θ23 and δ that must not matter."""
    matrix = (
        build_rotation(0, 3, mixing.sin2_2theta14)
        @ build_rotation(1, 2, 0.98)
        @ build_rotation(0, 2, mixing.sin2_2theta13, phase=1.1)
        @ build_rotation(0, 1, mixing.sin2_2theta12)
    ).conj()
    sterile_ev2 = mixing.dm2_41_ev2 * (mixing.sin2_2theta14 > 0)
    masses_ev2 = [0, mixing.dm2_21_ev2, mixing.dm2_21_ev2 + mixing.dm2_32_ev2, sterile_ev2]
    electrons_ev3 = mixing.density_g_cm3 * 1e6 * constants.Avogadro / 2 * HBAR_C_EV_M**3
    charged_current_ev = np.sqrt(2) * constants.value("Fermi coupling constant") * 1e-18 * electrons_ev3
    potentials_ev = -charged_current_ev * np.array([1 - 0.5, -0.5, -0.5, 0])
    hamiltonian_ev = matrix * masses_ev2 @ matrix.conj().T / (2e6 * energy_mev) + np.diag(potentials_ev)
    solution = integrate.solve_ivp(
        lambda _, state: -1j / HBAR_C_EV_M * hamiltonian_ev @ state,
        (0, baseline_m),
        np.eye(4, dtype=complex)[0],
        "DOP853",
        rtol=1e-10,
        atol=1e-12,
    )
    return abs(solution.y[0, -1]) ** 2


@pytest.mark.parametrize(
    ("baseline_m", "values"),
    [
        (52_500, {}),
        (52_500, {"dm2_32_ev2": -2.57e-3}),
        (215_000, {"density_g_cm3": 10}),
        (20_000, STERILE),
        (100_000, {"sin2_2theta14": 0.2, "dm2_41_ev2": 1e-4, "density_g_cm3": 10}),
    ],
)
def test_matter_propagation_matches_the_integrated_schroedinger_equation(baseline_m, values):
    mixing, energies_mev = Oscillation(**values), np.array([2.9, 5.1, 8.3])
    expected = [integrate_schroedinger(energy_mev, baseline_m, mixing) for energy_mev in energies_mev]
    assert compute_survival_probability(energies_mev, baseline_m, mixing) == pytest.approx(expected, abs=1e-7)
    vacuum = mixing.replace_values({"density_g_cm3": 0})
    assert abs(compute_survival_probability(energies_mev, baseline_m, vacuum) - expected).max() > 1e-4


@settings(max_examples=25)
@given(st.floats(-3, 2), st.floats(0.5, 3.3))
def test_bin_means_are_not_aliased(log_dm2_41, log_baseline_m):
    """A two-flavour mean has a closed form in the sine integral."""
    from scipy.special import sici

    mixing = Oscillation(
        sin2_2theta13=0, sin2_2theta12=0, sin2_2theta14=1, dm2_41_ev2=10**log_dm2_41, density_g_cm3=0
    )
    edges_mev, baseline_m = FOLDING.edges_mev, 10**log_baseline_m
    phase_mev = mixing.dm2_41_ev2 * baseline_m / (2e6 * HBAR_C_EV_M)
    antiderivative = edges_mev * np.cos(phase_mev / edges_mev) + phase_mev * sici(phase_mev / edges_mev)[0]
    expected = (1 + np.diff(antiderivative) / np.diff(edges_mev)) / 2
    survival = compute_mean_survival(FOLDING.energy_mev, Baselines(np.array(baseline_m)), mixing)
    assert FOLDING(survival) == pytest.approx(expected, abs=1e-6 if phase_mev < 500 else 1e-3)


@pytest.mark.parametrize("dm2_32_ev2", [2.5e-3, -2.5e-3])
@pytest.mark.parametrize("dm2_41_ev2", [0.003, 0.03, 0.1, 0.5])
def test_four_state_bin_means_match_a_fine_quadrature(dm2_41_ev2, dm2_32_ev2):
    """From 0.03 eV², the sterile modes are a carrier times an interpolated envelope."""
    mixing = Oscillation(sin2_2theta14=0.4, dm2_41_ev2=dm2_41_ev2, dm2_32_ev2=dm2_32_ev2)
    distances_m, (nodes, weights) = np.array([360.0, 1900.0]), np.polynomial.legendre.leggauss(100)
    energies_mev = FOLDING.edges_mev[:-1, None] + np.outer(np.diff(FOLDING.edges_mev), nodes + 1) / 2
    expected = compute_survival_probability(energies_mev, distances_m[:, None, None], mixing) @ weights / 2
    survival = compute_mean_survival(FOLDING.energy_mev, Baselines(distances_m), mixing)
    assert FOLDING(survival) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("dm2_41_ev2", [0.3, 3, 30])
@pytest.mark.parametrize(("size_m", "tolerance"), [((0.15, 0.15, 1.2), 3e-4), ((2, 1.5, 1.2), 3e-3)])
def test_volume_average_matches_sampled_positions(dm2_41_ev2, size_m, tolerance):
    uniform = stats.qmc.Sobol(6, seed=0).random_base2(13).T
    radius_m, angle = 0.25 * np.sqrt(uniform[0]), 2 * np.pi * uniform[1]
    core_m = np.array([radius_m * np.cos(angle), radius_m * np.sin(angle), 0.5 * (uniform[2] - 0.5)]).T
    distances_m = np.linalg.norm([7, 0, 0] + (uniform[3:].T - 0.5) * size_m - core_m, axis=1)
    baselines = Baselines(np.array(7.0), (0.5, 0.5), size_m)
    assert baselines.mean_inverse_square_per_m2 == pytest.approx(np.mean(distances_m**-2), rel=1e-3)

    mixing, bin_index = Oscillation(sin2_2theta14=1, dm2_41_ev2=dm2_41_ev2), 12
    energies_mev = FOLDING.edges_mev[bin_index] + (np.arange(40) + 0.5) * 0.25 / 40
    sampled = compute_survival_probability(energies_mev, distances_m[:, None], mixing).mean(axis=1)
    survival = FOLDING(compute_mean_survival(FOLDING.energy_mev, baselines, mixing))
    assert survival[bin_index] == pytest.approx(np.average(sampled, weights=distances_m**-2), abs=tolerance)


def test_volumes_must_be_small_compared_with_their_baseline():
    with pytest.raises(InputError, match=r"add up to 4\.5 m, over 50% of their baseline of 7 m"):
        Experiment(reactors=[{"size_m": [0.5, 0.5]}], detectors=[{"baselines_m": [7], "size_m": [4, 1, 1]}])


def test_both_forms_of_theta12_are_equivalent():
    mixing = Oscillation(sin2_theta12=0.3)
    assert mixing.get_value("sin2_2theta12") == pytest.approx(0.84)
    assert mixing.replace_values({"sin2_2theta12": 0.64}).get_value("sin2_theta12") == pytest.approx(0.2)
    scaled = Oscillation(sin2_theta12=0.7).scale_values({"sin2_2theta12": 0.64 / 0.84})
    assert scaled.get_value("sin2_theta12") == pytest.approx(0.8)
    assert compute_survival_probability(FOLDING.energy_mev, 5e4, mixing) == pytest.approx(
        compute_survival_probability(FOLDING.energy_mev, 5e4, Oscillation(sin2_2theta12=0.84))
    )


def build_two_detector_settings(corrections):
    return {
        "sampling": {"samples": 4, "sample_days": 200},
        "binning": {"low_mev": 1, "high_mev": 7, "bins": 6},
        "reactors": [{"size_m": [3, 4]}, {"name": "R2", "power_gw": 4}],
        "detectors": [
            {"baselines_m": [400, 900], "size_m": [3, 3, 3]},
            {"name": "D2", "baselines_m": [1500, 1900], "response": {"nonlinearity": "dayabay"}},
        ],
        "response": {},
        "corrections": {"non_equilibrium": corrections, "spent_fuel": corrections},
        "backgrounds": [{"name": "cosmic", "events_per_day": [5, 1], "rate_uncertainty": 0.1}],
    }


@pytest.mark.parametrize("corrections", [pytest.param(True, marks=pytest.mark.slow), "dayabay"])
def test_stored_transfer_at_another_mixing_equals_a_rebuilt_one(corrections, tmp_path):
    sections, mixing = build_two_detector_settings(corrections), Oscillation(dm2_32_ev2=-2.3e-3, **STERILE)
    dataset = nuctl.load(nuctl.simulate(Experiment(**sections)).save(tmp_path / "dataset.h5"))
    transfer = dataset.data.transfer
    expected = nuctl.simulate(Experiment(**sections, oscillation=mixing)).data.transfer
    assert not transfer.is_close(expected)
    assert transfer.apply_mixing(mixing).is_close(expected)
    assert transfer.compute_nominal(mixing) == pytest.approx(expected.nominal, rel=1e-9)
    extended = transfer.select_isotopes(KNOWN_ISOTOPES).apply_mixing(mixing)
    assert extended.is_close(expected.select_isotopes(KNOWN_ISOTOPES))
    reduced = transfer.apply_mixing(mixing, without_pulls=["sin2_theta12", "dm2_32_ev2"])
    assert set(transfer.names) - set(reduced.names) == {"sin2_2theta12", "dm2_32_ev2"}


def test_released_dataset_oscillates_like_a_new_one(checkout):
    dataset = nuctl.load(checkout / "tests/formats/released/2.0/prompt/dataset.h5")
    mixing = Oscillation(**STERILE)
    rebuilt = nuctl.simulate(Experiment(**dataset.settings["experiment"] | {"oscillation": mixing}))
    stored, expected = dataset.data.transfer, rebuilt.data.transfer
    restored = dataset.restore_propagation().data.transfer.apply_mixing(mixing)
    fissions = slice(stored.fission_channel_count)
    assert restored.slopes[..., fissions] == pytest.approx(expected.slopes[..., fissions], rel=1e-6)
    # The spectra of the long-lived products have changed by 1% since that release.
    assert restored.nominal.sum(axis=1) == pytest.approx(expected.nominal.sum(axis=1), rel=0.02)
    assert not stored.is_close(expected)
    assert stored.is_close(nuctl.simulate(Experiment(**dataset.settings["experiment"])).data.transfer)

    experiment = dataset.settings["experiment"] | {"response": {"matrix": "/missing/response.csv"}}
    with pytest.raises(InputError, match=r"earlier release.*response\.csv.*import or simulate it again"):
        replace(dataset, settings={"experiment": experiment}).restore_propagation()


@pytest.fixture(scope="module")
def far_experiment():
    detectors = [{"baselines_m": [52_500], "protons": 1e38}]
    sampling, binning = {"samples": 2, "sample_days": 200}, {"low_mev": 2, "high_mev": 5, "bins": 60}
    return Experiment(sampling=sampling, binning=binning, detectors=detectors)


def test_mixing_pulls_have_the_exact_second_moments(far_experiment):
    transfer = nuctl.simulate(far_experiment, noiseless=True).data.transfer
    pulls = np.linspace(-4.5, 4.5, 61)
    changes = [
        transfer.compute_nominal(Oscillation(dm2_32_ev2=2.466e-3 * (1 + 0.024 * pull))) / transfer.nominal - 1
        for pull in pulls
    ]
    changes = np.array(changes)[:, 0, :, 0]
    expected = changes.T * stats.norm.pdf(pulls) @ changes * (pulls[1] - pulls[0])
    slopes = (transfer.slopes / transfer.nominal)[np.char.startswith(transfer.names, "dm2_32"), 0, :, 0]
    assert slopes.T @ slopes == pytest.approx(expected, abs=2e-3 * expected.max())


def test_simulation_throws_the_mixing_parameters_exactly(far_experiment):
    exact = {
        name: {"correlated": 0, "uncorrelated": 0}
        for name, size in far_experiment.systematics
        if hasattr(size, "correlated")
    }
    systematics = exact | {"energy_per_fission": 0}
    experiment = Experiment(**far_experiment.model_dump() | {"systematics": systematics})
    dataset = nuctl.simulate(experiment, seed=3)
    assert tuple(dataset.truth.pull_names) == UNCERTAIN_PARAMETERS
    factors = 1 + dataset.truth.pulls * experiment.systematics.oscillation
    changes = [
        f"oscillation.{name}={getattr(experiment.oscillation, name) * factor}"
        for name, factor in zip(UNCERTAIN_PARAMETERS, factors, strict=True)
    ]
    expected = nuctl.simulate(experiment, changes=changes, noiseless=True).counts
    assert expected.min() > 1e5
    assert np.mean((dataset.counts - expected) ** 2 / expected) == pytest.approx(1, abs=0.4)
