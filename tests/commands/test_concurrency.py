"""The Python API inside a user's own threads and process pools."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from command_line import run_in_subprocess
from threadpoolctl import ThreadpoolController, threadpool_limits

import nuctl
from nuctl.jobs.processes import count_default_cores
from nuctl.threads import limit_blas_threads
from nuctl.workflows.analyses.scan import MIN_DESIGNS_PER_PROCESS

EXPERIMENT = nuctl.Experiment(sampling={"samples": 8, "sample_days": 90}, binning={"bins": 3})
TIMEOUT_SECONDS = 300


def get_blas_thread_counts():
    return {library["num_threads"] for library in ThreadpoolController().select(user_api="blas").info()}


def test_last_of_overlapping_calls_restores_blas_threads():
    first_started, second_started = threading.Event(), threading.Event()

    @limit_blas_threads
    def run_first_call():
        first_started.set()
        assert second_started.wait(TIMEOUT_SECONDS)

    @limit_blas_threads
    def run_second_call(first_call):
        second_started.set()
        first_call.result()
        return get_blas_thread_counts()

    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as threads:
        first_call = threads.submit(run_first_call)
        assert first_started.wait(TIMEOUT_SECONDS)
        assert run_second_call(first_call) == {1}
        assert get_blas_thread_counts() == {2}


def test_fits_in_threads_match_a_serial_fit_and_restore_blas_threads():
    dataset = nuctl.simulate(EXPERIMENT)

    def fit_covariance(_):
        return nuctl.decompose(dataset, method="chi2", toys=20).spectra.covariance

    expected = fit_covariance(None)
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(4) as threads:
        assert all(np.array_equal(result, expected) for result in threads.map(fit_covariance, range(8)))
        assert get_blas_thread_counts() == {2}


@pytest.mark.slow
def test_forecast_runs_in_a_worker_of_multiprocessing_pool():
    keywords = {
        "existing": nuctl.simulate(EXPERIMENT),
        "vary": {"reactors.power_gw": np.linspace(1, 3, 2 * MIN_DESIGNS_PER_PROCESS)},
    }
    with multiprocessing.Pool(1) as pool:
        assert pool.apply(count_default_cores) == 1
        in_worker, in_children = (
            pool.apply_async(nuctl.forecast, [EXPERIMENT], keywords | {"cores": cores}).get(TIMEOUT_SECONDS)
            for cores in (None, 2)
        )
    assert len(in_worker.to_dataframe()) == 2 * MIN_DESIGNS_PER_PROCESS
    assert in_worker.to_dataframe().equals(in_children.to_dataframe())


@pytest.mark.slow
def test_command_scan_in_forks_equals_scan_in_one_process(tmp_path):
    powers_gw = np.linspace(1, 3, 2 * MIN_DESIGNS_PER_PROCESS).tolist()
    settings = "--set sampling.samples=8 --set sampling.sample_days=90 --set binning.bins=3"
    vary = f"reactors.power_gw={','.join(map(str, powers_gw))}"
    run_in_subprocess("forecast", *settings.split(), "--vary", vary, "--cores", 2, cwd=tmp_path)
    expected = nuctl.forecast(EXPERIMENT, vary={"reactors.power_gw": powers_gw}, cores=1)
    assert nuctl.load(tmp_path / "forecast.h5").to_dataframe().equals(expected.to_dataframe())
