"""Commands with a reduced toy count, an unavailable cluster, or a custom Keras configuration."""

import pytest
from command_line import run_in_subprocess

from nuctl import api


def test_only_latest_request_is_aggregated(tmp_path):
    dataset = api.simulate(api.Experiment(binning={"bins": 6}), tmp_path / "dataset.h5")

    def run_decompose(name, toy_count):
        cluster = api.Cluster(cores=1, shard_size=30)
        return api.decompose(dataset, tmp_path / name, method="chi2", toys=toy_count, cluster=cluster)

    (run_decompose("run", 150) / "shards/90-120.h5").unlink()  # simulates an interrupted parallel run
    reduced, expected = (api.load(run_decompose(name, 50)) for name in ("run", "expected"))
    assert (reduced.quality.toys, reduced.quality.missing) == (50, 0)
    assert reduced.spectra.covariance == pytest.approx(expected.spectra.covariance, rel=1e-9)
    assert (tmp_path / "run/shards/120-150.h5").exists()


@pytest.mark.slow
def test_network_ignores_floatx_in_keras_json(tmp_path, monkeypatch):
    (tmp_path / "keras.json").write_text('{"floatx": "float64"}')
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    api.simulate(api.Experiment(binning={"bins": 6}), tmp_path / "dataset.h5")
    run_in_subprocess("decompose", "--method=cnn", "--toys=20", "--cores=1", cwd=tmp_path)
    assert api.load(tmp_path / "run").quality.failed == 0


def test_run_writes_nothing_if_slurm_is_unavailable(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(api.InputError, match="is this a SLURM login node"):
        api.run(output=tmp_path / "out", method="chi2", cluster=api.Cluster(kind="slurm"), force=True)
    assert not any(tmp_path.iterdir())
