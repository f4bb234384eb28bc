"""Decay heat and delayed neutrons after one fission, with their errors."""

import numpy as np
import pytest
from scipy import linalg, stats

import nuctl
from nuctl.formats.endf6 import DecayMode, StateDecay
from nuctl.nuclear.decay_schemes import DecaySchemes
from nuctl.nuclear.neutron_emission import SHARED_EMISSION_SIGMA
from nuctl.spectra.isotopes import MAIN_ISOTOPES
from nuctl.summation.calculation import compute_summation
from nuctl.summation.irradiation import Irradiation
from nuctl.summation.neutrons import EIGHT_GROUP_HALF_LIVES_S, NEUTRON_TIMES_S, SIX_GROUP_START_S, fit_groups
from nuctl.summation.pulse import CorrelatedValues
from nuctl.summation.yields import SampledYields

# Se-88 decays to Br-88, or with a neutron to Br-87. Both of those are precursors too.
PRECURSOR_ZA = np.array([34088, 35088, 35087])
HALF_LIFE_S, HALF_LIFE_SIGMA_S = np.array([1.5, 16, 55]), np.array([0.06, 0.5, 1])
PROBABILITY, PROBABILITY_SIGMA = np.array([0.3, 0.07, 0.03]), np.array([0.03, 0.002, 0.001])


def integrate_chain(independent, half_life_s, probability):
    """Return the neutron rates, their integral and the mean half-life, by the matrix exponential."""
    rate_per_s, branching = np.log(2) / half_life_s, np.zeros((3, 3))
    branching[1:, 0] = 1 - probability[0], probability[0]
    system = (branching - np.eye(3)) * rate_per_s
    rates = linalg.expm(system * NEUTRON_TIMES_S[:, None, None]) @ independent @ (rate_per_s * probability)
    neutrons = (independent + branching @ independent) * probability
    return np.array([*rates, neutrons.sum(), neutrons @ half_life_s / neutrons.sum()])


def test_delayed_neutrons_and_their_errors_match_a_sampled_matrix_exponential():
    states = {}
    for index, za in enumerate(PRECURSOR_ZA.tolist()):
        probability, sigma = PROBABILITY[index], PROBABILITY_SIGMA[index]
        modes = [
            DecayMode(za + 1000, 0, 1 - probability, sigma, 6e6, 0, True, 0),
            DecayMode(za + 999, 0, probability, sigma, 1e6, 0, True, 1),
        ]
        spectra = np.empty((0, 5)), np.empty((0, 2))
        states[10 * za] = StateDecay(
            za, 0, HALF_LIFE_S[index], modes, 0, 0, *spectra, HALF_LIFE_SIGMA_S[index]
        )
    states |= {state: states[340880]._replace(za=state // 10, modes=[]) for state in (360870, 360880)}
    rng = np.random.default_rng(0)
    draws = [0.02, 0.01, 0.005] * rng.normal(1, 0.03, (600, 3))
    summation = compute_summation(
        dict.fromkeys(MAIN_ISOTOPES, SampledYields("", 0, 10 * PRECURSOR_ZA, draws)),
        DecaySchemes("", states),
        irradiation=Irradiation.build_constant(1),
        edges_mev=np.array([0.0, 8]),
    )
    neutrons = summation.delayed_neutrons
    value = [*neutrons.rate_per_s[0], neutrons.total[0], neutrons.mean_half_life_s[0]]
    assert value == pytest.approx(integrate_chain(draws.mean(axis=0), HALF_LIFE_S, PROBABILITY), rel=1e-5)
    samples = [
        integrate_chain(
            independent,
            rng.normal(HALF_LIFE_S, HALF_LIFE_SIGMA_S),
            rng.normal(PROBABILITY, PROBABILITY_SIGMA) + PROBABILITY * rng.normal(0, SHARED_EMISSION_SIGMA),
        )
        for independent in draws
    ]
    sigma = [*neutrons.rate_sigma_per_s[0], neutrons.total_sigma[0], neutrons.mean_half_life_sigma_s[0]]
    assert sigma == pytest.approx(np.std(samples, axis=0), rel=0.09)
    assert summation.totals.delayed_neutron_sigma == pytest.approx(neutrons.total_sigma)


@pytest.mark.parametrize("start_s", [SIX_GROUP_START_S, EIGHT_GROUP_HALF_LIVES_S], ids=["six", "eight"])
def test_group_errors_match_the_scatter_of_repeated_fits(start_s):
    """The curves have twelve precursors, so that no set of groups fits them exactly."""
    rng, rate_per_s = np.random.default_rng(0), np.log(2) / np.geomspace(55, 0.2, 12)[:, None]
    fractions = rng.normal(1, 0.05, (12, 12))
    curves = (
        fractions
        / fractions.sum(axis=1, keepdims=True)
        @ (rate_per_s * np.exp(-rate_per_s * NEUTRON_TIMES_S))
    )
    curves = np.pad(curves, ((0, 0), (0, 1)), constant_values=1)
    mean, options = curves.mean(axis=0), {"fit_half_lives": len(start_s) == 6}
    fit = fit_groups(CorrelatedValues(mean, (curves - mean) / np.sqrt(len(curves))), start_s, **options)
    fits = [fit_groups(CorrelatedValues(curve, curves[:0]), start_s, **options).value for curve in curves]
    assert fit.value[: len(start_s)].sum() == pytest.approx(1)
    assert fit.sigma == pytest.approx(np.std(fits, axis=0), rel=0.15, abs=1e-12)


def test_six_group_fit_recovers_six_exponentials():
    abundance, half_life_s = (
        np.array([4, 21, 20, 39, 13, 3]) / 100,
        np.array([54, 22.3, 6.4, 2.3, 0.49, 0.18]),
    )
    rate_per_s = np.log(2) / half_life_s
    curve = np.append(np.exp(-np.outer(NEUTRON_TIMES_S, rate_per_s)) @ (abundance * rate_per_s), 1)
    fit = fit_groups(CorrelatedValues(curve, 0 * curve[None]), SIX_GROUP_START_S, fit_half_lives=True)
    assert fit.value == pytest.approx([*abundance, *half_life_s], rel=1e-3)


def test_u235_matches_the_pulse_measurements(default_summation, comparisons, reference_data):
    table = comparisons.compute_pulse_pulls(default_summation, reference_data)
    for _, rows in table[table.quantity != "gamma"].groupby(["quantity", "experiment"]):
        assert rows.pull.abs().max() < 2
        assert rows.pull @ rows.pull < stats.chi2.isf(0.01, len(rows))
    # After 5000 s, Lowell's gamma heat is 30 to 45% below ORNL's.
    is_gamma = (table.quantity == "gamma") & ((table.experiment != "Lowell") | (table.time_s < 5000))
    assert table.pull[is_gamma].abs().max() < 3.5
    assert table.pull[is_gamma & table.time_s.between(10, 900)].abs().max() < 2
    assert abs(comparisons.compute_six_group_pulls(default_summation, reference_data)).max() < 2.5


def test_heat_of_an_irradiation_is_the_integral_of_the_pulse(default_summation):
    heat, totals = default_summation.decay_heat, default_summation.totals
    assert heat.beta_mev_s + heat.gamma_mev_s == pytest.approx(heat.power_mev_s, rel=0.02)
    is_earlier = heat.time_s < 450 * 86400 * 1.1  # the grid has a point at 461 days
    for power, expected in (
        (heat.beta_mev_s, totals.beta_heat_mev),
        (heat.gamma_mev_s, totals.gamma_heat_mev),
    ):
        integral = np.trapezoid((power * heat.time_s)[:, is_earlier], np.log(heat.time_s[is_earlier]))
        assert integral + power[:, 0] * heat.time_s[0] == pytest.approx(expected, rel=0.005)


@pytest.mark.slow
def test_heat_errors_cover_another_decay_library(default_summation):
    heat, other_heat = (
        default_summation.decay_heat,
        nuctl.sum_spectra(decay="JEFF-4.0", edges_mev=[2, 8]).decay_heat,
    )
    for name, (value, sigma) in heat.curves.items():
        pulls = (other_heat.curves[name][0] - value) / sigma
        assert 0.2 < np.sqrt(np.mean(pulls**2)) < 1, name
        assert abs(pulls).max() < 2.5, name


def test_data_frames_hold_the_arrays(default_summation):
    totals, pulse, groups = (
        default_summation.to_dataframe(table).query("isotope == 'Pu239'")
        for table in ("totals", "pulse", "groups")
    )
    assert (
        totals.set_index("quantity").sigma["gamma_heat_mev"]
        == default_summation.totals.gamma_heat_sigma_mev[2]
    )
    beta_rows, heat = pulse[pulse.quantity == "beta_heat_mev_s"], default_summation.decay_heat
    assert np.array_equal(beta_rows[["time_s", "value"]].T, [heat.time_s, heat.beta_mev_s[2]])
    assert groups.groupby("group_count").abundance.sum().to_dict() == pytest.approx({6: 1, 8: 1})
    with pytest.raises(nuctl.InputError, match="must be one of"):
        default_summation.to_dataframe("heat")


def test_file_of_an_earlier_release_has_only_the_total_heat(checkout):
    summation = nuctl.load(checkout / "tests/formats/released/2.0/summation/antineutrinos.h5")
    assert summation.totals.delayed_neutrons[1] == pytest.approx(0.0417, abs=1e-4)  # from ENDF/B's yields
    pulse = summation.to_dataframe("pulse")
    assert set(pulse.quantity) == {"heat_mev_s"} and pulse.sigma.isna().all()
    assert [row[0] for row in summation.format_tables()["Decay heat per fission"]] == ["MeV", "Total"]
    with pytest.raises(nuctl.InputError, match="has no groups"):
        summation.to_dataframe("groups")
