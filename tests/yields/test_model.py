"""The yield model, its likelihood and its Laplace approximation."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import nuctl
from nuctl.arrays import build_interpolation_matrix
from nuctl.errors import InputError
from nuctl.nuclear.nuclides import find_target, get_charge
from nuctl.yields.evaluation import NO_NETWORK, UNINFORMED
from nuctl.yields.inference.density import Hyperparameters
from nuctl.yields.inference.error_model import build_robust_error_model
from nuctl.yields.inference.laplace import fit_laplace_approximation
from nuctl.yields.inference.points import RATIO_DEFAULTS
from nuctl.yields.inputs import Inputs, build_evaluation
from nuctl.yields.model.functions import tabulate_yields
from nuctl.yields.model.network import YieldNetwork
from nuctl.yields.model.physics import build_builtin_model, compute_total_variation, read_models
from nuctl.yields.model.prior import PretrainedNetwork
from nuctl.yields.results.experiments import build_report_tables
from nuctl.yields.results.folds import build_folds
from nuctl.yields.results.paper_checks import compute_staggering

pytestmark = pytest.mark.xdist_group("yields")


@pytest.fixture(scope="module")
def evaluation(exfor_posterior):
    return exfor_posterior.evaluation


def build_jendl_inputs(data_directory, target_name, **fields):
    """Return the `Inputs` with JENDL-5 and the EXFOR measurements of `target_name`."""
    table_name = "u235_measured.csv" if target_name == "U235" else "u238_pu239_pu241_measured.csv"
    return Inputs(
        evaluated=[data_directory / f"evaluated/jendl5_{target_name}.endf.gz"],
        measured=[data_directory / "exfor" / table_name],
        decay=data_directory / "decay/jendl5_branches.csv",
        **fields,
    )


def build_untrained_network(table):
    """Return a network with zero weights for the model `table`, which avoids the cost of training."""
    network = YieldNetwork.from_preset(table.target, "default")
    weights = np.zeros(network.weight_count)
    return PretrainedNetwork("default", network, table, weights, weights[:, None])


def build_interpolating_evaluation(data_directory, target_name):
    """Build an evaluation of JENDL-5 and EXFOR that interpolates GEF instead of using the network."""
    table = read_models([data_directory / f"gef/gef2016_{target_name}.csv"], find_target(target_name))
    inputs = build_jendl_inputs(data_directory, target_name)
    return build_evaluation(build_untrained_network(table), inputs).select_learner(NO_NETWORK, seed=0)


def get_default_hyperparameters(evaluation):
    widths = np.array([width for _, width in evaluation.density.blocks.values()])
    return Hyperparameters(widths, evaluation.density.error_model.noise_prior[0], evaluation.point_weights)


def draw_parameters(evaluation, seed):
    """Draw one column of parameters with the default prior widths."""
    prior_sd = evaluation.density.expand_blocks(get_default_hyperparameters(evaluation).widths)
    return np.random.default_rng(seed).normal(0, prior_sd)[:, None]


def test_pretrained_network_reproduces_gef(evaluation):
    pretrained, table = evaluation.pretrained, evaluation.pretrained.table
    assert compute_total_variation(pretrained.compute_yields(table.energy_mev), table.value).max() < 0.015


@settings(max_examples=20)
@given(st.integers(0, 2**32))
def test_random_weights_give_positive_yields_that_conserve_number_and_charge(evaluation, seed):
    weights = draw_parameters(evaluation, seed)[: evaluation.density.weight_count]
    yields = evaluation.density.yield_function(weights).yields.reshape(len(evaluation.knots_mev), -1)
    assert (yields > 0).all()
    assert yields.sum(axis=1) == pytest.approx(2, rel=1e-12)
    assert yields @ get_charge(evaluation.states) == pytest.approx(92, rel=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["default", "paper"])
def test_gradient_and_jacobian_match_finite_differences(evaluation, checkout, preset):
    if preset == "paper":
        evaluation = nuctl.load(checkout / "tests/formats/released/1.0/yields/paper-posterior.h5").evaluation
    density = evaluation.density
    log_density = density.condition_on(get_default_hyperparameters(evaluation))
    position, direction = draw_parameters(evaluation, 0) / 20, draw_parameters(evaluation, 1)
    forward, backward = position + 1e-6 * direction, position - 1e-6 * direction
    expected_derivative = (log_density(forward)[0] - log_density(backward)[0]) / 2e-6
    assert (log_density(position)[1] * direction).sum() == pytest.approx(expected_derivative[0], rel=1e-5)
    expected_product = (density.compute_residuals(backward) - density.compute_residuals(forward)) / 2e-6
    actual_product = density.compute_jacobian(position).multiply_vectors(direction)
    assert actual_product == pytest.approx(expected_product, abs=1e-4 * abs(expected_product).max())


def test_prior_is_normal_with_block_widths(checkout):
    """Only the prior depends on the widths, so doubling them adds 3/8 of Σ (parameter / width)²."""
    evaluation = nuctl.load(checkout / "tests/formats/released/2.0/yields/posterior.h5").evaluation
    density, defaults = evaluation.density, get_default_hyperparameters(evaluation)
    parameters = draw_parameters(evaluation, 0)
    narrow_log_density, _ = density.condition_on(defaults)(parameters)
    wide_log_density, _ = density.condition_on(defaults._replace(widths=2 * defaults.widths))(parameters)
    expected = 3 / 8 * np.square(parameters[:, 0] / density.expand_blocks(defaults.widths)).sum()
    assert wide_log_density - narrow_log_density == pytest.approx(expected, rel=1e-4)


def test_republished_rows_are_omitted_and_counted(evaluation):
    assert not evaluation.points.entry.isin(["14555", "14837"]).any()
    assert evaluation.omitted.query("reason == 'republished in a later entry'")["count"].sum() == 256


def test_constraint_and_weights_scale_only_matching_points(evaluation, data_directory):
    inputs = build_jendl_inputs(data_directory, "U235", constraint=0.5, weights={"12729": 4.0})
    points = build_evaluation(evaluation.pretrained, inputs).points
    weights = points.groupby([points.entry == "12729", "kind"]).weight.unique().map(list)
    assert weights[False][["independent", "cumulative", "chain"]].tolist() == [[1], [0.5], [0.5]]
    assert weights[True][["independent", "cumulative"]].tolist() == [[4], [2]]
    with pytest.raises(InputError, match="no entry or library"):
        build_evaluation(evaluation.pretrained, Inputs(weights={"typo": 1.0}))


def test_prior_averages_two_libraries_and_includes_their_scatter(evaluation, data_directory):
    paths = [data_directory / f"evaluated/{name}_U235.endf.gz" for name in ("jendl5", "jeff40")]
    combined = build_evaluation(evaluation.pretrained, Inputs(evaluated=paths))
    index = list(evaluation.states).index(571470)  # 147La
    assert combined.prior_mean_yields[index] == pytest.approx((0.01555 + 0.00940) / 2, rel=0.06)
    assert combined.prior_mean.compute_uncertainty(np.arange(len(combined.states)))[index] > 0.24


@pytest.mark.slow
def test_fit_to_simulated_data_with_outliers_has_unit_pulls(evaluation):
    rng = np.random.default_rng(3)
    points = evaluation.points.query("beam == 'evaluated' or entry == '12729'").reset_index(drop=True)
    template = replace(evaluation, points=points)
    density, defaults = template.density, get_default_hyperparameters(template)
    # The truth is drawn from the full prior, including its constraint on complementary elements.
    prior, _ = fit_laplace_approximation(density, 0 * defaults.weight, template.is_measured)
    truth = prior.transform(rng.standard_normal((len(prior.centre), 1)))
    variance = density.error_model.compute_variance(defaults.noise)
    observed = density.error_model.draw_observations(
        density.compute_reported_log_values(truth)[:, 0], variance, rng
    )
    is_outlier = (points.entry == "12729") & (rng.uniform(size=len(points)) < 0.05)
    observed = observed * np.where(is_outlier, 10, 1)
    columns = {"yield": observed, "uncertainty": points.uncertainty * observed / points["yield"]}
    simulated = replace(evaluation, points=points.assign(**columns))
    gaussian, fitted = fit_laplace_approximation(
        simulated.density, simulated.point_weights, simulated.is_measured
    )
    assert (fitted.weight[is_outlier] < 1).mean() > 0.7

    draws = gaussian.transform(rng.standard_normal((len(truth), 200)))
    log_yields = np.log(density.yield_function(draws[: density.weight_count]).yields)
    true_log_yields = np.log(density.yield_function(truth[: density.weight_count]).yields)[:, 0]
    pulls = ((log_yields.mean(axis=1) - true_log_yields) / log_yields.std(axis=1))[
        true_log_yields > np.log(1e-3)
    ]
    assert abs(pulls.mean()) < 0.2 and 0.8 < pulls.std() < 1.25


def test_draw_observations_follows_hyperbolic_likelihood(u235):
    point = {"entry": "x", "beam": "mono", "kind": "chain", "Z": 0, "A": 99, "isomer": -1, "energy_MeV": 1.0}
    points = pd.DataFrame([point | RATIO_DEFAULTS | {"spectrum": "", "yield": 0.06, "uncertainty": 0.001}])
    error_model = build_robust_error_model(points, np.array([0.06]), u235)
    pulls = np.log(error_model.draw_observations(np.zeros(20_000), np.ones(20_000), np.random.default_rng(0)))
    grid = np.linspace(-15, 15, 6001)
    cdf = np.cumsum(np.exp(-error_model.compute_costs(grid[None] ** 2)[0]))
    assert stats.kstest(pulls, lambda x: np.interp(x, grid, cdf / cdf[-1])).pvalue > 0.01
    assert np.mean(abs(pulls) < 1) == pytest.approx(0.68, abs=0.03)


@pytest.mark.slow
def test_spectrum_averaged_u238_data_give_increasing_multiplicity_and_valley(data_directory):
    evaluation = build_interpolating_evaluation(data_directory, "U238")
    assert evaluation.library_knot_weights[0] @ evaluation.knots_mev > 2  # the nominal energy is 0.5 MeV
    density, masses = evaluation.density, evaluation.states // 10 % 1000
    gaussian, _ = fit_laplace_approximation(density, evaluation.point_weights, evaluation.is_measured)
    weights = gaussian.centre[None, : density.weight_count]
    yields = tabulate_yields(density.yield_function, weights, len(evaluation.knots_mev))[0]
    assert (np.diff(239 - yields @ masses) > 0).all()
    valley_yields = yields @ (abs(masses - 118) < 3)
    assert (np.diff(valley_yields)[2:] > 0).all()  # from 1 MeV, below which 238U is under its threshold


def test_miscoded_entry_20771_has_zero_weight_and_is_flagged(data_directory):
    evaluation = build_interpolating_evaluation(data_directory, "Pu239")
    assert not evaluation.point_weights[evaluation.points.entry == "20771"].any()
    offsets = np.zeros((2, evaluation.density.offset_design.matrix.shape[1]))
    defaults = get_default_hyperparameters(evaluation)
    tables = build_report_tables(evaluation, defaults, evaluation.prior_mean_yields, offsets)
    assert "look like cumulative" in tables["experiment"].set_index("entry").remark["20771"]


@pytest.mark.slow
def test_uninformed_network_is_closer_to_library_than_to_model(evaluation):
    uninformed = evaluation.select_learner(UNINFORMED, seed=0).pretrained
    thermal_yields, midpoint_yields = uninformed.compute_yields(np.array([0, 7.25]))
    library_yields = evaluation.sum_isomers(evaluation.library_sets.value)
    model_distance = compute_total_variation(thermal_yields, evaluation.pretrained.table.value[0])
    assert compute_total_variation(thermal_yields, library_yields[0]) < model_distance
    # The network must not oscillate between the library's energies.
    assert compute_total_variation(midpoint_yields, library_yields[1:].mean(axis=0)) < 0.06


def test_energy_fold_contains_every_experiment_at_that_energy(evaluation):
    held_out_points = evaluation.points[build_folds(evaluation, by="energy", leave_out=["5.50"])["5.50"]]
    assert {"12729", "14850"} <= set(held_out_points.entry)
    assert set(held_out_points.energy_MeV) == {5.5}
    assert "3" in build_folds(evaluation, by="energy", leave_out=[])
    with pytest.raises(InputError, match="99999"):
        build_folds(evaluation, by="experiment", leave_out=["12729,99999"])


def test_compute_staggering_recovers_even_excess_on_a_gaussian():
    charges = np.arange(60)
    yields = np.exp(-((charges - 54) ** 2) / 8 + 0.2 * (-1.0) ** charges)
    assert compute_staggering(yields[None], np.arange(51, 58)) == pytest.approx([0.2])


def test_interpolation_matrix_is_piecewise_linear():
    matrix = build_interpolation_matrix(np.array([0.5, 3]), np.array([0, 2, 4]))
    assert matrix @ [0, 4, 0] == pytest.approx([1, 2])


def test_library_set_outside_model_range_is_not_the_reference(evaluation):
    table = evaluation.pretrained.table
    high_energy_table = replace(table, energy_mev=table.energy_mev[-2:], value=table.value[-2:])
    sets = build_evaluation(replace(evaluation.pretrained, table=high_energy_table), Inputs()).library_sets
    assert sets.energy_mev[sets.is_reference] == [14]


@pytest.mark.slow
def test_extrapolated_pu240_multiplicity_matches_adjacent_isotopes():
    pretrained = build_untrained_network(build_builtin_model(find_target("Pu240")))
    row = build_evaluation(pretrained, Inputs()).points.query(
        "kind == 'prompt_neutrons' and energy_MeV == 14"
    )
    assert row["yield"].item() == pytest.approx((4.92 + 5.03) / 2, abs=0.15)  # 239Pu and 241Pu
