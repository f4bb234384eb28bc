"""Yields and intervals above the physics model, between library sets, and for a new measurement."""

import numpy as np
import pandas as pd
import pytest

from nuctl.nuclear.nuclides import get_charge, get_mass_number
from nuctl.yields.evaluation import INFORMED
from nuctl.yields.inference.laplace import fit_laplace_approximation
from nuctl.yields.inputs import Inputs, build_evaluation
from nuctl.yields.model import wahl
from nuctl.yields.model.multi_chance import extend_model
from nuctl.yields.results.scatter import SCATTER, compute_measurement_intervals
from nuctl.yields.results.validation import compute_scores
from nuctl.yields.validating import CrossValidationPlan

pytestmark = pytest.mark.xdist_group("yields")

HIGH_ENERGY_ENTRIES = ["32791", "32792", "32794"]


def test_extend_model_is_continuous_conserves_charge_and_emits_neutrons(u235):
    def compute_model(energy_mev):
        return np.array([wahl.compute_independent_yields(u235, energy) for energy in energy_mev])

    yields = extend_model(compute_model, u235, 14.0, np.array([14, 14.0001, 22, 30]))
    assert yields[1] == pytest.approx(compute_model([14])[0], abs=1e-6)
    assert (yields >= 0).all() and yields.sum(axis=1) == pytest.approx(2)
    assert yields @ get_charge(u235.grid) == pytest.approx(92, abs=0.05)
    neutrons_per_mev = -np.diff(yields[1:] @ get_mass_number(u235.grid)) / 8
    assert neutrons_per_mev == pytest.approx(0.12, abs=0.03)


def test_measurement_intervals_reduce_to_either_component():
    table = pd.DataFrame({"yield": 0.06, "uncertainty": [0, 0.06], "kind": "cumulative", "energy_MeV": 0.0})
    exact, uncertain = compute_measurement_intervals(table).itertuples()
    assert np.log(exact.measured_high68 / 0.06) == pytest.approx(SCATTER.cumulative)
    draws = 0.06 * np.random.default_rng(0).lognormal(-np.log(2) / 2, np.log(2) ** 0.5, 100_000)
    assert uncertain[1:] == pytest.approx(np.quantile(draws, [0.16, 0.84, 0.025, 0.975]), rel=0.04)


@pytest.mark.slow
def test_uncertainty_increases_with_distance_from_library_and_in_valley(builtin_posterior):
    masses, band = builtin_posterior.predict([0, 2, 6, 14, 22]).sums("mass")
    peak, valley = (band.uncertainty / band.value)[np.isin(masses, [95, 115])]
    assert (valley > 1.5 * peak).all()
    for thermal, at_2_mev, at_6_mev, at_14_mev, at_22_mev in (peak, valley):
        assert thermal < at_2_mev < at_6_mev and at_14_mev < min(at_6_mev, at_22_mev)


@pytest.mark.slow
def test_library_only_fit_covers_the_measurements(exfor_posterior, data_directory):
    inputs = Inputs(measured=[data_directory / "exfor/u235_measured.csv"])
    evaluation = build_evaluation(exfor_posterior.evaluation.pretrained, inputs)
    plan = CrossValidationPlan(evaluation, {"all": evaluation.is_measured}, [INFORMED], draw_count=20, seed=0)
    scores = compute_scores(plan.merge_results([plan.run_fit(0)]).rows, ["fold"]).set_index("method")
    assert scores.loc[INFORMED, ["coverage68", "measured68"]].between(0.6, 0.76).all()
    assert scores.loc[INFORMED, ["coverage95", "measured95"]].between(0.9, 0.98).all()


@pytest.mark.slow
def test_held_out_entries_above_19_mev_have_median_error_below_17_percent(exfor_posterior):
    evaluation = exfor_posterior.evaluation
    points, density = evaluation.points, evaluation.density
    is_held_out = points.entry.isin(HIGH_ENERGY_ENTRIES).to_numpy()
    point_weights = evaluation.point_weights * ~is_held_out
    gaussian, _ = fit_laplace_approximation(density, point_weights, evaluation.is_measured)
    predicted = np.exp(density.compute_true_log_values(gaussian.centre[:, None])[:, 0])
    errors = abs(np.log(predicted / points["yield"]))[is_held_out]
    assert len(errors) > 90 and errors.median() < 0.17
