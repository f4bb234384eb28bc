"""Hypothesis tests of the deficit and the bump."""

import shutil

import numpy as np
import pytest
from rare_tails import SPARSE_PROTONS, build_table_dataset, compute_plain_p_value, simulate_count_datasets
from repeated_trials import compute_null_p_values
from scipy import stats

import nuctl
from nuctl import Cluster, InputError, api
from nuctl.analyses.hypotheses_result import HYPOTHESIS_NAMES
from nuctl.workflows.analyses.hypothesis_toys import HypothesisToys
from nuctl.workflows.sharded import merge_shards

SINGLE_CORE_OPTIONS = {"figures": False, "cluster": Cluster(cores=1)}


@pytest.fixture
def released_run(checkout, tmp_path, monkeypatch):
    """A working directory with a dataset and the unweighted toys that nuctl 0.2.0 computed for it."""
    for name in ("analyses", "paper"):
        shutil.copytree(checkout / "tests/formats/released/2.0" / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("name", HYPOTHESIS_NAMES)
def test_p_values_are_uniform_under_null_hypothesis(name):
    first_seed = 40 * HYPOTHESIS_NAMES.index(name)
    p_values = compute_null_p_values(name, range(first_seed, first_seed + 40))
    assert stats.kstest(p_values, "uniform").pvalue > 0.005


def test_only_false_hypotheses_are_rejected(build_small_experiment):
    truth = {"scale": [0.85, 1, 0.92, 1], "bump": [0, 0, 0.6, 0]}  # the bump cancels the deficit of 239Pu
    result = nuctl.hypotheses(nuctl.simulate(build_small_experiment(truth=truth), noiseless=True), toys=199)
    assert [name for name in HYPOTHESIS_NAMES if result.p_value(name) > 0.05] == [
        "deficit-U235",
        "bump-Pu239",
    ]
    assert result.sizes[:, 0] == pytest.approx([0.15, 0], abs=0.005)


def test_delta_chi2_of_yield_table_matches_least_squares(world_rates):
    """The reference fits have exact model rates, and 10% priors on 238U and 241Pu."""
    table, model_yields = world_rates.data, 10.2 * world_rates.reference.spectra[:, 0]
    fractions = table.fission_fractions[:, 0]
    fitted_yields = fractions @ nuctl.decompose(world_rates, method="chi2", toys=2).yields.value
    prior_shifts = fractions * model_yields * [0, 0.1, 0, 0.1]
    covariance = table.compute_covariance(fitted_yields) + prior_shifts @ prior_shifts.T
    whitening = np.linalg.inv(np.linalg.cholesky(covariance))
    design, residuals = (
        whitening @ (fractions * model_yields),
        whitening @ (table.yields - fractions @ model_yields),
    )

    def minimize_chi2(*free_isotope_indices):
        return np.linalg.lstsq(design[:, free_isotope_indices], residuals)[1][0]

    result = (
        nuctl.hypotheses(world_rates, model_errors=False, toys=4000).to_dataframe().set_index("hypothesis")
    )
    assert result.delta_chi2["deficit-U235"] == pytest.approx(
        minimize_chi2(0) - minimize_chi2(0, 2), abs=0.01
    )
    assert result.delta_chi2["deficit-Pu239"] == pytest.approx(
        minimize_chi2(2) - minimize_chi2(0, 2), rel=0.01
    )
    # A common deficit also lowers 238U and 241Pu, and the fit attributes that to 235U and 239Pu.
    projection = np.linalg.qr(design[:, [0, 2]])[0].T
    common_chi2 = np.linalg.lstsq(projection @ design.sum(axis=1, keepdims=True), projection @ residuals)[1][
        0
    ]
    assert result.delta_chi2["deficit-equal"] == pytest.approx(common_chi2, abs=0.01)
    assert result.p_value.to_numpy() == pytest.approx(result.p_asymptotic.to_numpy(), abs=0.025)


def test_toys_sample_flux_model_errors(world_rates):
    """The model's errors dominate for this table, whose Δχ² must follow the χ² distribution."""
    result = nuctl.hypotheses(world_rates, toys=4000)
    expected = stats.chi2.sf(result.levels, result.dof[:, None])
    assert result.tail_probabilities == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("model_errors", [True, False])
@pytest.mark.parametrize("name", ["deficit-none", "deficit-U235"])
def test_default_toys_resolve_rare_tail_of_normal_data(name, model_errors):
    """A table has normal errors, so the χ² distribution is exact."""
    dataset = build_table_dataset(name, 1e-9, model_errors=model_errors)
    (row,) = nuctl.hypotheses(dataset, only=name, model_errors=model_errors).to_rows()
    assert row["p_asymptotic"] == pytest.approx(1e-9, rel=0.5, abs=0)
    assert row["toys"] <= 10_000 and not row["p_is_bound"]
    assert abs(row["p_value"] - row["p_asymptotic"]) < 3.5 * row["p_error"] < 3.5 * 0.05 * row["p_value"]


def test_p_value_beyond_eight_sigma_is_a_bound():
    result = nuctl.hypotheses(build_table_dataset("deficit-none", 1e-30), only="deficit-none")
    (row,) = result.to_rows()
    assert row["p_is_bound"] and row["toys"] == 1000
    assert row["p_value"] == pytest.approx(stats.chi2.sf(64, 2), abs=3.5 * row["p_error"])
    assert result.format_tables()["Hypotheses"][1][2].startswith("< 1")


@pytest.mark.parametrize("name", ["deficit-none", "deficit-U235"])
def test_weighted_toys_agree_with_plain_toys_for_sparse_counts(name):
    datasets = simulate_count_datasets(name, 2e-2, SPARSE_PROTONS)
    (row,) = nuctl.hypotheses(datasets, only=name).to_rows()
    expected, plain_error = compute_plain_p_value(datasets, name, 60_000)
    assert abs(row["p_value"] - expected) < 3.5 * np.hypot(row["p_error"], plain_error) < 0.25 * expected


def test_rare_tail_is_resolved_when_few_counts_are_far_from_the_model():
    """With 140 events, twice the model's, the tail lies in one direction and is far from normal."""
    experiment = nuctl.Experiment(
        sampling={"samples": 40, "sample_days": 28},
        binning={"edges_mev": [2, 4, 8]},
        detectors=[{"protons": 5e24}],
        truth={"scale": [2.2, 1, 1.5, 1], "bump": [0.5, 0, 0.5, 0]},
    )
    (row,) = nuctl.hypotheses(nuctl.simulate(experiment), only="deficit-none", toys=10_000).to_rows()
    assert row["p_error"] / 0.05 < row["p_value"] < 1e-9


def test_released_run_is_extended_without_weights(released_run):
    run_directory = released_run / "analyses/hypotheses-toys"
    stored_shard = (run_directory / "shards/0-40.h5").read_bytes()
    result = api.hypotheses(
        "paper/dataset.h5", "analyses/hypotheses.h5", toys=100, force=True, **SINGLE_CORE_OPTIONS
    )
    assert (run_directory / "shards/0-40.h5").read_bytes() == stored_shard
    assert result.p_values == pytest.approx((result.exceedance_counts + 1) / 101)


def test_released_shard_is_rejected_among_weighted_shards(released_run):
    ensemble = HypothesisToys.read_run_directory(run_directory := released_run / "analyses/hypotheses-toys")
    ensemble.test.run.settings["tilted"] = True
    with pytest.raises(InputError, match=r"belongs to another run \(tilted"):
        list(merge_shards({run_directory: ensemble}))


def test_untestable_hypotheses_raise_input_error(build_small_experiment, world_rates):
    with pytest.raises(InputError, match="fraction of Pu239 is always below 5%"):
        nuctl.hypotheses(nuctl.simulate(build_small_experiment(reactors=[{"fuel": "heu"}])))
    with pytest.raises(InputError, match="six or more bins"):
        nuctl.hypotheses(world_rates, only="bump-equal")
    with pytest.raises(InputError, match="must be one of deficit-none"):
        nuctl.hypotheses(world_rates, only="U235")
