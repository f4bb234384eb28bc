"""Monitoring of a reactor's power and fuel."""

from dataclasses import replace

import numpy as np
import pytest
from repeated_trials import build_monitoring_experiment, run_monitoring_trials
from scipy import stats

import nuctl
from nuctl.analyses.poisson_scores import PoissonScores
from nuctl.analyses.window_scan import scan_windows


def replace_counts(declared_dataset, true_dataset):
    """Return a dataset with the history of `declared_dataset` and the counts of `true_dataset`."""
    return replace(
        declared_dataset, data=replace(declared_dataset.data, iter_slices=true_dataset.data.iter_slices)
    )


@pytest.mark.slow
def test_monitoring_has_nominal_coverage_and_false_alarm_rate():
    trials = list(run_monitoring_trials(build_monitoring_experiment(), range(150), false_alarm=0.1))
    pulls = np.array([(result.value - truth) / result.sigma for result, truth in trials])
    assert (abs(pulls) < 1).mean(axis=(0, 2)) == pytest.approx(0.683, abs=0.07)
    assert stats.kstest([result.p_value for result, _ in trials], "uniform").pvalue > 0.01
    assert 6 <= sum(result.alarm for result, _ in trials) <= 26


@pytest.mark.slow
def test_false_alarm_rate_is_nominal_with_two_events_per_period():
    experiment = build_monitoring_experiment(1.7e26, 40, binning={"edges_mev": [2, 3.8, 8]}, sample_days=1)
    trials = run_monitoring_trials(experiment, range(100), period_days=1, false_alarm=0.1)
    p_values = np.array([result.p_value for result, _ in trials])
    assert stats.kstest(p_values, "uniform").pvalue > 0.01
    assert 3 <= (p_values <= 0.1).sum() <= 19


@pytest.mark.parametrize("count", [0, 9, 12])
def test_scan_of_one_poisson_count_gives_its_deviance_and_exact_tail(count):
    mean = 4.0
    scores = PoissonScores.from_cells(np.full((1, 1, 1), mean), np.full((1, 1), 1 / mean))
    # The count is moved by 0.01 towards the mean, so that draws of an equal count are exceedances.
    departure = (count + 0.01 * np.sign(mean - count)) / mean - 1
    scan = scan_windows(np.array([[departure]]), np.array([[mean]]), scores, draw_count=50_000, seed=0)
    counts = np.arange(40)
    deviances = 2 * (stats.poisson.logpmf(counts, counts) - stats.poisson.logpmf(counts, mean))
    expected_p_value = stats.poisson.pmf(counts, mean)[deviances >= deviances[count]].sum()
    assert scan.delta_chi2 == pytest.approx(deviances[count], rel=0.02)
    assert scan.p_value == pytest.approx(expected_p_value, abs=4 * np.sqrt(expected_p_value / 50_000))


def test_undeclared_refuelling_raises_alarm_with_unbiased_f239():
    trials = list(run_monitoring_trials(build_monitoring_experiment(), range(20), refuelling_day=300))
    assert all(result.alarm and 270 <= result.window[0] <= 300 for result, _ in trials)
    f239_errors = [(result.value - truth)[1, 10:].mean() for result, truth in trials]
    assert np.mean(f239_errors) == pytest.approx(0, abs=0.02)


@pytest.mark.parametrize("backgrounds", [[], [{"name": "flat", "events_per_day": [50]}]])
def test_undeclared_shutdown_and_undeclared_operation_raise_alarm(build_small_experiment, backgrounds):
    operating, shut_down = (
        nuctl.simulate(
            build_small_experiment(reactors=[{"shutdowns": shutdowns}], backgrounds=backgrounds),
            noiseless=True,
        )
        for shutdowns in ([], [[1064, 1120]])
    )

    def run_monitor(*, declared, true):
        return nuctl.monitor(replace_counts(declared, true), "huber-mueller", period_days=28)

    declared_shutdown = run_monitor(declared=shut_down, true=shut_down)
    assert not declared_shutdown.alarm
    assert declared_shutdown.to_json_dict()["rows"][-1]["f239"] is None
    undeclared_shutdown = run_monitor(declared=operating, true=shut_down)
    assert undeclared_shutdown.alarm
    assert undeclared_shutdown.window.tolist() == [1064, 1120]
    assert undeclared_shutdown.value[0, -3:] == pytest.approx([2.9, 0, 0], abs=0.01)
    if backgrounds:
        undeclared_operation = run_monitor(declared=shut_down, true=operating)
        assert undeclared_operation.alarm
        assert undeclared_operation.value[0, -3:] == pytest.approx(2.9, abs=0.01)
        assert undeclared_operation.sigma[0, -1] == pytest.approx(undeclared_operation.sigma[0, -3], rel=0.2)


def test_monitor_infers_power_of_selected_reactor(build_small_experiment):
    def simulate_site(far_power_gw):
        far_reactor = {"name": "far", "power_gw": far_power_gw, "uranium_tonnes": 72 * far_power_gw / 2.9}
        detectors = [{"baselines_m": [50, 60]}, {"name": "D2", "baselines_m": [90, 40]}]
        experiment = build_small_experiment(reactors=[{"name": "near"}, far_reactor], detectors=detectors)
        return nuctl.simulate(experiment, noiseless=True)

    dataset = replace_counts(simulate_site(2.9), simulate_site(2.0))
    result = nuctl.monitor(dataset, "huber-mueller", reactor="FAR", period_days=112)
    assert result.alarm
    assert result.value[0] == pytest.approx(2.0, abs=0.02)
    with pytest.raises(nuctl.InputError, match="one of near, far"):
        nuctl.monitor(dataset, "huber-mueller")


def test_monitor_rejects_fit_with_wrong_spectra(build_small_experiment):
    dataset = nuctl.simulate(build_small_experiment(truth={"bump": [1, 0, 1, 0]}))
    with pytest.raises(nuctl.NuctlError, match="no power and fuel"):
        nuctl.monitor(dataset, "huber-mueller")
