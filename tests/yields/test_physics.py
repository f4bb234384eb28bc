"""The tutorial's two evaluations against reference values. docs/validation.md reports these figures."""

import numpy as np
import pandas as pd
import pytest

from nuctl.nuclear.libraries import read_library
from nuctl.nuclear.nuclides import encode_state, find_indices, get_charge, get_mass_number
from nuctl.yields.model.groups import sum_by_group
from nuctl.yields.model.physics import read_models
from nuctl.yields.results.paper_checks import compute_charge_width, tabulate_by_energy

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("yields")]


@pytest.fixture(params=["builtin_posterior", "exfor_posterior"])
def posterior(request):
    return request.getfixturevalue(request.param)


def test_exfor_fit_converges_at_first_attempt(exfor_posterior, real_run):
    assert exfor_posterior.report.r_hat < 1.05 and exfor_posterior.report.effective_samples > 500
    assert len(list((real_run / "evaluation.h5.chains/shards").iterdir())) == 2


def test_every_draw_has_equal_complementary_elements(posterior):
    yields = sum_by_group(np.concatenate(posterior.draws[::20]), get_charge(posterior.evaluation.states))
    assert yields[:, 25:46] == pytest.approx(yields[:, 67:46:-1], rel=1e-5)
    assert yields[:, :46].sum(axis=1) + yields[:, 46] / 2 == pytest.approx(1, abs=1e-5)


def test_neutron_multiplicities_match_evaluated_values(posterior, data_directory):
    table = tabulate_by_energy(posterior.knot_prediction).query("MeV <= 20")
    libraries = pd.read_csv(data_directory / "nubar.csv").query("target == 'U235'").groupby("library")

    def interpolate_libraries(column):
        return np.array([np.interp(table.MeV, rows.energy_MeV, rows[column]) for _, rows in libraries])

    prompt = interpolate_libraries("prompt")
    margin = (prompt * interpolate_libraries("prompt_rel_err")).min(axis=0)
    assert table["prompt n"][0] == pytest.approx(2.414, abs=0.025)
    assert table["prompt n"].between(prompt.min(axis=0) - margin, prompt.max(axis=0) + margin).all()
    assert table["prompt n"].iloc[-1] == pytest.approx(5.2, abs=0.1)

    # The summed delayed neutrons have the error of the emission probabilities.
    evaluation, delayed = posterior.evaluation, table["delayed n %"].to_numpy() / 100
    yields = posterior.knot_prediction.independent.T[table.index]
    emission_sigma = evaluation.decay.compute_delayed_neutron_sigma(evaluation.conversion, yields)
    evaluated = interpolate_libraries("delayed")
    assert (
        abs(delayed - delayed.clip(evaluated.min(axis=0), evaluated.max(axis=0))) < 3 * emission_sigma
    ).all()
    assert (np.diff(delayed[table.MeV.between(4, 12)]) < 0).all()


@pytest.mark.xfail(strict=True, reason="the models miss part of the loss at second-chance fission")
def test_delayed_neutrons_follow_endfb_through_second_chance_fission(posterior, data_directory):
    delayed = tabulate_by_energy(posterior.knot_prediction).query("MeV <= 14").set_index("MeV")["delayed n %"]
    evaluated = pd.read_csv(data_directory / "nubar.csv").query("target == 'U235' and library == 'endfb80'")
    expected = np.interp(delayed.index, evaluated.energy_MeV, evaluated.delayed)
    assert delayed.to_numpy() / 100 == pytest.approx(expected, rel=0.15)
    assert 0.3 < 1 - delayed[7] / delayed[4] < 0.5


def test_charge_width_increases_with_energy_as_in_gef(posterior, data_directory, u235):
    gef = read_models([data_directory / "gef/gef2016_U235.csv"], u235)
    expected = compute_charge_width(u235.grid, gef.value)
    actual = compute_charge_width(
        posterior.evaluation.states, posterior.predict(gef.energy_mev).independent.T
    )
    assert (np.diff(actual[gef.energy_mev > 1]) > 0).all() and actual[gef.energy_mev == 6] > actual[0]
    assert actual - actual[0] == pytest.approx(expected - expected[0], abs=0.03)


def test_valley_yield_increases_and_staggering_decreases_with_energy(posterior):
    table = tabulate_by_energy(posterior.knot_prediction)
    assert (np.diff(table["valley Y(A) %"]) > 0).all()
    assert (table["odd-even %"] - table["odd-even %"].cummin()).max() < 1


def test_two_evaluations_agree_on_thermal_independent_yields(builtin_posterior, exfor_posterior):
    draws = [
        result.evaluation.sum_isomers(result.draws[:, 0]) for result in (builtin_posterior, exfor_posterior)
    ]
    builtin_mean, exfor_mean = (samples.mean(axis=0) for samples in draws)
    pulls = (builtin_mean - exfor_mean) / np.hypot(*(samples.std(axis=0) for samples in draws))
    assert np.sqrt(np.mean(pulls[np.maximum(builtin_mean, exfor_mean) > 1e-3] ** 2)) < 1.3


def test_posterior_without_measurements_preserves_library_values_and_errors(builtin_posterior, u235):
    jeff, states = read_library(None, u235), builtin_posterior.evaluation.states
    shared_states = np.intersect1d(jeff.states[jeff.independent[0] > 1e-12], states)
    library_indices = find_indices(shared_states, jeff.states)
    library_yields = jeff.independent[0, library_indices]
    draws = builtin_posterior.draws[:, 0, find_indices(shared_states, states)]
    yield_ratio = draws.mean(axis=0) / library_yields
    error_ratio = draws.std(axis=0) / jeff.independent_uncertainty[0, library_indices]
    # 134Cs, 110mAg and 133mTe
    documented_states = encode_state(np.array([55, 47, 52]), np.array([134, 110, 133]), np.array([0, 1, 1]))
    indices = find_indices(documented_states, shared_states)
    assert yield_ratio[indices] == pytest.approx(1, abs=0.2) and error_ratio[indices].max() < 2
    assert np.mean(abs(np.log(yield_ratio[library_yields > 1e-6])) < 0.3) > 0.95
    assert np.mean(abs(np.log2(yield_ratio)) < 1) > 0.95
    assert 0.9 < np.median(error_ratio[library_yields > 1e-3]) < 1.3


def test_thermal_benchmark_yields_match_libraries_within_one_percent(exfor_posterior, data_directory, u235):
    charges = [38, 40, 40, 42, 44, 44, 53, 52, 54, 55, 56, 58, 58, 60, 60]
    masses = [90, 95, 97, 99, 103, 106, 131, 132, 133, 137, 140, 141, 144, 147, 148]
    products, prediction = encode_state(np.array(charges), np.array(masses)), exfor_posterior.knot_prediction
    states, matrix = prediction.kind_matrices["cumulative"]
    actual = (matrix @ prediction.independent[:, 0])[find_indices(products, states)]
    libraries = [
        read_library(data_directory / f"evaluated/{name}_U235.endf.gz", u235)
        for name in ("endfb81", "jeff33")
    ]
    expected = np.mean(
        [library.cumulative[0, find_indices(products, library.states)] for library in libraries], axis=0
    )
    assert np.sqrt(np.mean((actual / expected - 1) ** 2)) < 0.01


def test_spectrum_yields_are_fission_weighted_averages(builtin_posterior):
    two_groups = pd.DataFrame({"e_low_MeV": [2, 6], "e_high_MeV": [3, 7], "fissions": [3, 1]})
    yields = builtin_posterior.predict([2.5, 6.5], spectra=[two_groups, "fission", "fast"]).independent
    assert yields[:, 2] == pytest.approx(yields[:, :2] @ [0.75, 0.25])
    fission_valley, fast_valley = (get_mass_number(builtin_posterior.evaluation.states) == 115) @ yields[
        :, 3:
    ]
    assert fission_valley > 1.5 * fast_valley


def test_remarks_flag_miscoded_entry_but_not_valid_entry(exfor_posterior, real_run):
    table = exfor_posterior.experiments.set_index("entry")
    assert "look like cumulative" in table.remark["23817"]
    assert "23817" in (real_run / "stdout.txt").read_text()
    assert table.remark["14850"] == "" and 0.5 < table.rms_pull["14850"] < 1.3
