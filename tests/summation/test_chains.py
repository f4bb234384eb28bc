import math

import numpy as np
import pytest
from scipy import linalg

import nuctl
from nuctl.errors import InputError
from nuctl.formats.endf6 import DecayMode, StateDecay
from nuctl.nuclear.decay_graph import CUMULATIVE_HALF_LIFE_LIMIT_S, read_decay_graph
from nuctl.nuclear.decay_schemes import DecaySchemes
from nuctl.nuclear.tapes import DEFAULT_LIBRARY, find_tape
from nuctl.summation.calculation import compute_summation
from nuctl.summation.chains import solve_chains
from nuctl.summation.delayed import delayed_spectra
from nuctl.summation.irradiation import Irradiation
from nuctl.summation.yields import SampledYields

FIRST_STATE = np.array([401000])


def build_linear_chain(half_lives_days, last_daughter_charge=None):
    """Return the decay schemes of a chain of mass 100 that starts at FIRST_STATE."""
    states, last_charge = {}, 39 + len(half_lives_days)
    for charge, days in enumerate(half_lives_days, start=40):
        daughter_charge = (
            last_daughter_charge if last_daughter_charge and charge == last_charge else charge + 1
        )
        mode = DecayMode(1000 * daughter_charge + 100, 0, 1.0, 0, 3e6, 0, True, 0)
        empty_spectra = np.empty((0, 5)), np.empty((0, 2))
        states[10000 * charge + 1000] = StateDecay(
            1000 * charge + 100, 0, 86400 * days, [mode], 0, 0, *empty_spectra
        )
    return DecaySchemes("linear chain", states)


@pytest.mark.slow
def test_equilibrium_activities_equal_cumulative_yields(decay_chains, yield_libraries):
    # Cumulative yields treat half-lives of 1000 years or more as stable.
    states = {
        state: decay._replace(modes=decay.modes if decay.half_life_s < CUMULATIVE_HALF_LIFE_LIMIT_S else [])
        for state, decay in decay_chains.schemes.states.items()
    }
    chains = solve_chains(DecaySchemes("", states), decay_chains.states)
    graph = read_decay_graph(find_tape(DEFAULT_LIBRARY, "decay")[1])
    activity_matrix = chains.build_activity_matrix(Irradiation.build_constant(math.inf))
    for library in yield_libraries.values():
        independent = chains.build_selection_matrix(library.states) @ library.independent[0]
        conversion = graph.build_conversion(library.states)
        cumulative = dict(
            zip(conversion.states, conversion.cumulative_matrix @ library.independent[0], strict=True)
        )
        expected = np.array([cumulative.get(state, 0) for state in chains.states])
        assert activity_matrix @ independent == pytest.approx(expected, rel=1e-6, abs=1e-14)


@pytest.mark.parametrize("half_lives_days", [(0.3, 20, 0.001, 4), (2, 2, 2, 2)])
def test_activities_match_the_matrix_exponential(half_lives_days):
    chains = solve_chains(build_linear_chain(half_lives_days), FIRST_STATE)
    irradiation = Irradiation(np.array([3.0, 1, 5]), np.array([1.0, 0, 0.5]), cooling_days=2)
    rates, inventory = np.log(2) / np.array(half_lives_days), np.array([0, 0, 0, 0, 1.0])
    for days, power in [*zip(irradiation.days, irradiation.power, strict=True), (2, 0)]:
        system = np.pad(np.diag(-rates) + np.diag(rates[:-1], -1), (0, 1))
        system[0, -1] = power
        inventory = linalg.expm(system * days) @ inventory
    activity = chains.build_activity_matrix(irradiation) @ [1, 0, 0, 0]
    assert activity == pytest.approx(rates * inventory[:-1], rel=1e-9 if len(set(rates)) > 1 else 5e-3)


def test_solve_chains_rejects_a_cycle():
    with pytest.raises(InputError, match="form a cycle"):
        solve_chains(build_linear_chain((1, 2, 3), last_daughter_charge=40), FIRST_STATE)


def test_summation_rejects_a_daughter_without_decay_data_above_the_yield_limit():
    def sum_chain(half_lives_days, independent_yield):
        yields = SampledYields("draws", 0, FIRST_STATE, np.full((2, 1), independent_yield))
        return compute_summation(
            dict.fromkeys(("U235", "U238", "Pu239", "Pu241"), yields),
            build_linear_chain(half_lives_days),
            irradiation=Irradiation.build_constant(math.inf),
            edges_mev=np.array([0.0, 4]),
        )

    with pytest.raises(InputError, match=r"draws, linear chain: has no decay data for Nb-100.* is 0\.0002"):
        sum_chain([1], 2e-4)
    assert sum_chain([1], 5e-5).totals.particles == pytest.approx([5e-5] * 4)
    assert sum_chain([1, 2], 0.06).totals.particles == pytest.approx([0.12] * 4)  # Mo-100 occurs in nature


def test_off_equilibrium_excess_matches_mueller(comparisons, reference_data):
    for actual, expected in comparisons.compute_off_equilibrium_excess(reference_data).values():
        assert actual == pytest.approx(expected, abs=1.5)


@pytest.mark.slow
def test_decay_heat_matches_ans_5_1(comparisons, default_summation, reference_data):
    ratios = comparisons.compute_decay_heat_ratios(default_summation, reference_data)
    assert ratios[:, default_summation.decay_heat.time_s > 99] == pytest.approx(1, abs=0.08)


@pytest.mark.slow
def test_ibd_yields_are_additive_over_irradiation_periods(default_summation):
    edges_mev, total = [1.8, 2.5, 3.5], default_summation.totals.ibd
    last_month = nuctl.sum_spectra(irradiation_days=30, edges_mev=edges_mev)
    spent_fuel = nuctl.sum_spectra(
        power_history={"days": [420, 20], "power": [1, 0]}, cooling_days=10, edges_mev=edges_mev
    )
    assert last_month.totals.ibd + spent_fuel.totals.ibd == pytest.approx(total, rel=1e-6)
    assert 0.001 < spent_fuel.totals.ibd[0] / total[0] < 0.005


def test_delayed_spectra_match_the_full_chains(decay_chains, beta_feeding, independent_yields):
    edges_mev, chain_rates = np.arange(1.8, 6, 0.025), decay_chains.rate_per_day
    rates, spectra = delayed_spectra(edges_mev[1:] - 0.0125)
    assert spectra.shape == (4, len(rates), len(edges_mev) - 1)
    per_decay = beta_feeding.compute_spectra("antineutrino", edges_mev) / 0.025

    def sum_eigenmodes(mode_factors):
        return independent_yields @ decay_chains.build_transfer_matrix(mode_factors).T @ per_decay

    for days in np.geomspace(1 / 24, 2e4, 40):
        expected = sum_eigenmodes(chain_rates * np.exp(-chain_rates * days))
        actual = rates * np.exp(-rates * days) @ spectra
        assert (abs(actual - expected).max(axis=1) < 0.01 * expected.max(axis=1)).all(), days
    # The total emission after one hour, without half-lives of centuries.
    expected = sum_eigenmodes(np.exp(-chain_rates / 24) * (chain_rates > 1e-5))
    assert np.exp(-rates / 24) @ spectra == pytest.approx(expected, abs=0.002 * expected.max())
