"""Run directories: the pipeline, resuming, extending, merging, and damaged shards."""

import csv
import json
import shutil
import signal
import subprocess
import sys
import time

import h5py
import numpy as np
import pytest
from command_line import run_in_subprocess

from nuctl import api, load

pytestmark = pytest.mark.xdist_group("runs")


@pytest.fixture(scope="module")
def dataset_path(tmp_path_factory):
    return api.simulate(api.Experiment(binning={"bins": 6}), tmp_path_factory.mktemp("runs") / "dataset.h5")


def decompose_in_shards(dataset_path, run_directory, **options):
    """Call `api.decompose`, by default with 100 chi2 toys in shards of 30."""
    defaults = {"method": "chi2", "toys": 100, "cluster": api.Cluster(shard_size=30)}
    return api.decompose(dataset_path, run_directory, **defaults | options)


@pytest.mark.slow
def test_run_command_writes_all_outputs_without_library_logs(nuctl, tmp_path):
    process = run_in_subprocess("run", "--json", "--csv", "spectra.csv", cwd=tmp_path)
    summary = json.loads(process.stdout)
    assert (summary["toys"], summary["failed"]) == (1000, 0)
    assert abs(summary["yields"]["U235"]["value"] - 6.569) < 4 * summary["yields"]["U235"]["sigma"]
    assert all(line.startswith("wrote") or "toys" in line for line in process.stderr.splitlines())

    rows = list(csv.DictReader((tmp_path / "spectra.csv").read_text().splitlines()))
    assert list(rows[0])[:7] == ["isotope", "e_low_mev", "e_high_mev", "value", "sigma", "toy_mean", "truth"]
    integral = sum(float(row["value"]) * 0.25 for row in rows if row["isotope"] == "Pu239")
    assert integral == pytest.approx(summary["yields"]["Pu239"]["value"])
    band_figures = [f"bands-figures/{name}" for name in ("evolution", "bias", "spectra", "correlation")]
    for name in ("tuning-figures/training", *band_figures):
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (tmp_path / f"{name}.pdf").read_bytes().startswith(b"%PDF")
    for name in ("dataset.h5", "tuning.h5", "run/run.h5", "run/shards/0-1000.h5", "bands.h5"):
        with h5py.File(tmp_path / name) as file:
            assert {"kind", "format_version", "nuctl_version", "settings", "seed"} <= set(file.attrs)
        assert all(metadata["unit"] for metadata in api.info(tmp_path / name).arrays.values())
    assert "already exists" in nuctl("run", cwd=tmp_path, code=2).stderr
    tuned_rates = load(tmp_path / "tuning.h5").schedule.rates
    assert np.array_equal(load(tmp_path / "run/run.h5")["schedule/rates"], tuned_rates)
    stderr_text = nuctl("decompose", cwd=tmp_path).stderr
    assert "using the schedule in tuning.h5" in stderr_text and "were already done" in stderr_text


def test_interrupted_pipeline_resumes_with_same_call(tmp_path, monkeypatch):
    def run_pipeline(directory_name):
        experiment, cluster = api.Experiment(binning={"bins": 3}), api.Cluster(cores=1, shard_size=10)
        return api.run(
            experiment, tmp_path / directory_name, method="chi2", toys=30, cluster=cluster, figures=False
        )

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("nuctl.jobs.progress.Progress.advance", raise_interrupt)
        run_pipeline("interrupted")
    first_shard = tmp_path / "interrupted/run/shards/0-10.h5"
    mtime_ns = first_shard.stat().st_mtime_ns
    resumed, uninterrupted = run_pipeline("interrupted"), run_pipeline("uninterrupted")
    assert np.array_equal(resumed.spectra.covariance, uninterrupted.spectra.covariance)
    assert first_shard.stat().st_mtime_ns == mtime_ns


@pytest.mark.slow
def test_chi2_method_does_not_import_tensorflow(dataset_path, tmp_path):
    script = (
        f"import sys; from nuctl import api; api.decompose({str(dataset_path)!r}, method='chi2', toys=10);"
        "api.aggregate(figures=False); assert 'tensorflow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert api.load(tmp_path / "bands.h5").quality.toys == 10


def test_cli_imports_no_slow_library():
    slow_modules = {"numpy", "pydantic", "h5py", "tensorflow", "dask"}
    script = f"import sys, nuctl.cli; print(*{slow_modules} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


@pytest.mark.slow
def test_killed_run_resumes_to_identical_bands(nuctl, dataset_path, tmp_path):
    arguments = ["decompose", str(dataset_path), "--method", "chi2", "--toys", "12000", "--shard-size", "250"]
    with subprocess.Popen([sys.executable, "-m", "nuctl", *arguments], cwd=tmp_path) as process:
        while len(list(tmp_path.glob("run/shards/*.h5"))) < 2 and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert "toys are missing" in nuctl("aggregate", cwd=tmp_path, code=2).stderr
    nuctl(*arguments, cwd=tmp_path)
    resumed = api.load(tmp_path / "run").spectra
    cluster = api.Cluster(shard_size=250)
    expected = api.load(
        decompose_in_shards(dataset_path, tmp_path / "expected", toys=12_000, cluster=cluster)
    ).spectra
    assert np.array_equal(resumed.covariance, expected.covariance)
    assert np.array_equal(resumed.band95, expected.band95)


def test_larger_toy_count_extends_run(dataset_path, tmp_path):
    first_shard = decompose_in_shards(dataset_path, tmp_path / "run") / "shards/0-30.h5"
    mtime_ns = first_shard.stat().st_mtime_ns
    extended = api.load(decompose_in_shards(dataset_path, tmp_path / "run", toys=250))
    assert first_shard.stat().st_mtime_ns == mtime_ns
    expected = api.load(decompose_in_shards(dataset_path, tmp_path / "single call", toys=250, cluster=None))
    assert extended.spectra.covariance == pytest.approx(expected.spectra.covariance, rel=1e-9)


def test_resume_with_other_settings_names_difference(dataset_path, tmp_path):
    run_directory = decompose_in_shards(dataset_path, tmp_path / "run")
    other_path = api.simulate(api.Experiment(binning={"bins": 5}), tmp_path / "other.h5")
    for path, options, message in (
        (dataset_path, {"seed": 1}, "seed: 0, not 1"),
        (dataset_path, {"preset": "paper"}, "preset: default, not paper"),
        (other_path, {}, r"dataset.experiment.binning.bins: 6, not 5"),
    ):
        with pytest.raises(api.InputError, match=message):
            decompose_in_shards(path, run_directory, **options)
    assert api.load(run_directory).quality.toys == 100
    assert api.load(decompose_in_shards(other_path, run_directory, toys=40, force=True)).quality.toys == 40


@pytest.mark.slow
def test_aggregate_counts_each_toy_once_and_rejects_foreign_runs(dataset_path, tmp_path):
    short_run = decompose_in_shards(dataset_path, tmp_path / "short", toys=50, cluster=None)
    long_run = decompose_in_shards(dataset_path, tmp_path / "long")
    other_seed_run = decompose_in_shards(dataset_path, tmp_path / "other", seed=1)

    def aggregate_runs(*runs):
        return api.aggregate(runs, tmp_path / "bands.h5", figures=False, force=True)

    expected_sigma = aggregate_runs(long_run).spectra.sigma
    assert aggregate_runs(short_run, long_run, long_run).spectra.sigma == pytest.approx(
        expected_sigma, rel=1e-9
    )
    assert aggregate_runs(short_run, long_run, other_seed_run).quality.toys == 200
    with pytest.raises(api.InputError, match=r"does not belong with .*preset"):
        aggregate_runs(long_run, decompose_in_shards(dataset_path, tmp_path / "paper", preset="paper"))
    shutil.copy(other_seed_run / "shards/0-30.h5", long_run / "shards")
    with pytest.raises(api.InputError, match=r"0-30\.h5: belongs to another run"):
        aggregate_runs(long_run)


def test_corrupted_shard_is_detected_and_recomputed(dataset_path, tmp_path):
    run_directory = decompose_in_shards(dataset_path, tmp_path / "run", cluster=None)
    expected, shard_path = api.load(run_directory), run_directory / "shards/0-100.h5"
    with h5py.File(shard_path) as file:
        byte_offset = file["parameters"].id.get_chunk_info(0).byte_offset
    content = bytearray(shard_path.read_bytes())
    content[byte_offset] ^= 1
    shard_path.write_bytes(content)
    with pytest.raises(api.InputError, match="damaged"):
        api.load(run_directory)
    repaired = api.load(decompose_in_shards(dataset_path, run_directory, cluster=None))
    assert np.array_equal(repaired.spectra.sigma, expected.spectra.sigma)


def test_over_five_percent_failed_toys_raise_even_if_partial(dataset_path, tmp_path):
    run_directory = decompose_in_shards(dataset_path, tmp_path / "run", cluster=None)
    with h5py.File(run_directory / "shards/0-100.h5", "r+") as file:
        file["converged"][:3] = False
        file["parameters"][:3] = np.nan
    bands = api.load(run_directory)
    assert bands.quality.failed == 3 and np.isfinite(bands.spectra.covariance).all()
    with h5py.File(run_directory / "shards/0-100.h5", "r+") as file:
        file["converged"][:6] = False
    with pytest.raises(api.NuctlError, match="6 of 100 toys did not converge"):
        api.aggregate(run_directory, tmp_path / "bands.h5", partial=True, figures=False)


def test_partial_skips_missing_and_truncated_shards_and_resume_restores_them(dataset_path, tmp_path):
    run_directory = decompose_in_shards(dataset_path, tmp_path / "run")
    expected, shard_path = api.load(run_directory), run_directory / "shards/30-60.h5"
    shard_path.write_bytes(shard_path.read_bytes()[:3000])
    with pytest.raises(api.InputError, match=r"30-60\.h5: is truncated"):
        api.load(run_directory)
    (run_directory / "shards/90-100.h5").unlink()
    quality = api.aggregate(run_directory, tmp_path / "bands.h5", partial=True, figures=False).quality
    assert (quality.toys, quality.missing) == (60, 40)
    resumed = api.load(decompose_in_shards(dataset_path, run_directory))
    assert np.array_equal(resumed.spectra.covariance, expected.spectra.covariance)
