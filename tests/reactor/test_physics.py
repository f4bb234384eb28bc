"""The reactor and detector physics, compared with independent calculations."""

import numpy as np
import pytest
from scipy import integrate, stats

from nuctl.reactor import fuel
from nuctl.reactor.experiment import Experiment, Oscillation, Response
from nuctl.reactor.history import build_planned_history
from nuctl.reactor.oscillation import compute_survival_probability
from nuctl.reactor.response import DetectorResponse
from nuctl.reactor.simulation import simulate
from nuctl.spectra import dayabay, ibd


def test_cross_section_matches_an_independent_evaluation(reference_data):
    energy, sigma = np.loadtxt(
        reference_data / "reactor/ibd_cross_section_reference.csv", delimiter=",", skiprows=1
    ).T
    assert ibd.compute_cross_section(energy) == pytest.approx(sigma, rel=1e-4)


def test_default_truth_integrates_to_huber_mueller_yields():
    truth = simulate(Experiment()).truth.spectra
    assert truth.sum(axis=1) * 0.25 == pytest.approx([6.569, 9.974, 4.307, 5.979], rel=5e-4)


def test_leu_fractions_match_the_published_cycle(reference_data):
    table = np.loadtxt(reference_data / "reactor/pwr_cycle.csv", delimiter=",", skiprows=1)
    measured = table[:, 1:] / table[:, 1:].sum(axis=1, keepdims=True)
    assert abs(fuel.compute_leu_fractions(table[:, 0]) - measured).max() < 0.002


@pytest.mark.parametrize("baseline_m", [50, 1600, 53_000])
@pytest.mark.parametrize("dm2_32", [2.466e-3, -2.57e-3])
def test_survival_probability_equals_the_squared_amplitude(baseline_m, dm2_32):
    mixing, energy = Oscillation(dm2_32_ev2=dm2_32, density_g_cm3=0), np.linspace(2, 8, 31)
    t12, t13 = np.arcsin(np.sqrt([mixing.sin2_2theta12, mixing.sin2_2theta13])) / 2
    electron_mixing = np.array([np.cos(t12) * np.cos(t13), np.sin(t12) * np.cos(t13), np.sin(t13)])
    masses_ev2 = np.array([0, mixing.dm2_21_ev2, mixing.dm2_21_ev2 + dm2_32])
    phases = np.outer(baseline_m / 1.973269804e-7 / (2e6 * energy), masses_ev2)
    assert compute_survival_probability(energy, baseline_m, mixing) == pytest.approx(
        abs(np.exp(-1j * phases) @ electron_mixing**2) ** 2, abs=1e-6
    )


def test_counts_equal_the_rate_integrated_over_the_bin():
    experiment = Experiment(detectors=[{"baselines_m": [1600]}])
    dataset = simulate(experiment, noiseless=True)
    fractions = dataset.data.history.fission_fractions[40, 0]
    fissions = 2.9e9 * 7 * 86400 / 1.602176634e-13 / (fractions @ [202.36, 205.99, 211.12, 214.26])

    def compute_counts_per_mev(energy):
        energy = np.array([energy])
        flux = fissions * fractions @ dayabay.compute_huber_mueller_flux(energy) / (4 * np.pi * 160_000**2)
        return (
            1.43e30
            * 0.8025
            * flux
            * 1e-43
            * ibd.compute_cross_section(energy)
            * compute_survival_probability(energy, 1600, Oscillation())
        )[0]

    assert dataset.counts[40, 0, 3] == pytest.approx(
        integrate.quad(compute_counts_per_mev, 2.75, 3.0, epsrel=1e-6)[0], rel=1e-5
    )
    assert fractions == pytest.approx(fuel.compute_leu_fractions(2900 * 40.5 * 7 / 72), abs=1e-4)


def test_outages_and_downtimes_reduce_power_and_livetime():
    experiment = Experiment(
        sampling={"samples": 100, "sample_days": 10},
        reactors=[{"cycle_days": 300, "outage_days": 50, "shutdowns": [[100, 125]]}],
        detectors=[{"live_fraction": 0.5, "downtimes": [[0, 15], [500, 600]]}],
    )
    history, livetime_s, _ = build_planned_history(experiment)
    assert history.power_gw.sum() * 10 / 2.9 == pytest.approx(1000 - 25 - 2 * 50)
    assert livetime_s.sum() / 86400 == pytest.approx(0.5 * (1000 - 115))
    # The fuel does not burn in a shutdown.
    assert history.fission_fractions[13, 0] == pytest.approx(
        fuel.compute_leu_fractions(110 * 2900 / 72), abs=1e-4
    )


def test_response_shifts_and_broadens_a_spectral_line():
    edges = np.arange(3, 5.5, 0.01)
    response = DetectorResponse(edges, Response(resolution=(0, 0.08, 0)))
    folding = response.nominal
    spectrum = folding(stats.norm.pdf(folding.energy_mev, 5, 0.03))
    # The neutron recoil is E(E - 1.293)(1 - cos θ)/M, and cos θ is nearly uniformly distributed.
    recoil = 5 * (5 - 1.293) / 938.9
    prompt = 5 - 0.7823 - 0.0008 - recoil
    expected = stats.norm.pdf(edges[:-1] + 0.005, prompt, np.sqrt(0.03**2 + 0.08**2 * prompt + recoil**2 / 3))
    assert spectrum == pytest.approx(expected, abs=0.015)
    shift = response.scale_slope(stats.norm.pdf(folding.energy_mev, 5, 0.03)) @ (edges[:-1] + 0.005) * 0.01
    assert shift == pytest.approx(prompt, rel=1e-3)


def test_simulated_sample_ranges_concatenate_to_the_full_dataset():
    experiment = Experiment(sampling={"samples": 1500, "sample_days": 1})
    count_slices = [
        simulate(experiment, seed=3, samples=rows).counts for rows in (range(365), range(365, 1500))
    ]
    assert np.array_equal(np.concatenate(count_slices), simulate(experiment, seed=3).counts)
