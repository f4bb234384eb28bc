"""The confidence regions of `oscillate`: its run directory, its options, and its default axes."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from region_trials import AXES, run_region_trials
from trials import build_experiment

from nuctl import api, oscillate, simulate
from nuctl.jobs import list_shards

SCAN = ["dm2_41_ev2=0.1,0.3,0.9", "sin2_2theta14=0.02,0.04,0.08,0.9"]
SCAN_FLAGS = [f"--scan={axis}" for axis in SCAN]
RUN_FLAGS = [*SCAN_FLAGS, "--cores=1", "--no-figures"]


def build_small_experiment(**sections):
    binning = {"low_mev": 2, "high_mev": 7, "bins": 8}
    return build_experiment("short_baseline", binning=binning, response=None, **sections)


@pytest.fixture(scope="module")
def finished_directory(nuctl, tmp_path_factory):
    """Return a directory with dataset.h5, and with the result and the toys of a default scan of it."""
    directory = tmp_path_factory.mktemp("regions")
    api.simulate(build_small_experiment(), directory / "dataset.h5")
    process = nuctl("oscillate", *RUN_FLAGS, "--shard-size=5", "--csv=scan.csv", "--json", cwd=directory)
    (directory / "result.json").write_text(process.stdout)
    return directory


@pytest.fixture
def directory(finished_directory, tmp_path):
    return shutil.copytree(finished_directory, tmp_path / "copy")


@pytest.mark.slow
def test_a_sterile_scan_has_a_feldman_cousins_region_in_every_output(nuctl, directory):
    document, table = json.loads((directory / "result.json").read_text()), pd.read_csv(directory / "scan.csv")
    region = document["region"]
    assert (region["method"], region["null_toy_count"]) == ("feldman-cousins", 10_000)
    assert 0 < region["null_p_error"] < 0.05 * region["null_p_value"]
    assert table.p_value.to_numpy() == pytest.approx(np.ravel(region["p_value"]))
    assert table.inside.tolist() == (table.p_value > 0.05).tolist()
    assert table.p_error.isna().tolist() == (table.toy_count == 0).tolist() != [False] * len(table)
    assert api.load(directory / "oscillation.h5").to_json_dict() == document
    process = nuctl(
        "oscillate", "oscillation-toys", "-o", "again.h5", "--no-figures", "--json", cwd=directory
    )
    assert json.loads(process.stdout) == document
    nuctl("export", "oscillation.h5", "-o", "hepdata", cwd=directory)


@pytest.mark.slow
def test_a_resumed_and_extended_run_equals_the_toys_in_memory(nuctl, directory):
    first_shard, second_shard, *_ = list_shards(directory / "oscillation-toys")
    second_shard.path.unlink()
    modification_time = first_shard.path.stat().st_mtime_ns
    assert (
        "5 batches of toys are missing"
        in nuctl("oscillate", "oscillation-toys", "--force", cwd=directory, code=2).stderr
    )
    nuctl("oscillate", *RUN_FLAGS, "--toys=900", "--shard-size=7", "--force", cwd=directory)
    assert first_shard.path.stat().st_mtime_ns == modification_time
    result = api.load(directory / "oscillation.h5")
    expected = oscillate(directory / "dataset.h5", scan=SCAN, toys=1000).region
    assert result.region.null_toy_count == 20_000
    for name, value in vars(expected).items():
        np.testing.assert_array_equal(getattr(result.region, name), value, err_msg=name)
    assert "--toys 1000" in " ".join(result.settings["commands"][-1])


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--seed=1", "seed: 0, not 1"),
        ("--confidence-level=0.9", "confidence_level: 0.95, not 0.9"),
        ("--set=priors.U235.rate_uncertainty=0.01", "the χ² map differs"),
    ],
)
@pytest.mark.slow
def test_toys_of_other_settings_are_not_resumed(nuctl, directory, flag, message):
    (directory / "oscillation.h5").unlink()
    assert message in nuctl("oscillate", *RUN_FLAGS, flag, cwd=directory, code=2).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--free sin2_2theta14 --regions cls", "--regions has no effect without --scan"),
        ("--scan sin2_2theta13 --toys 500", "--toys has no effect here"),
        ("--scan sin2_2theta14 --regions cls --seed 1", "--seed has no effect here"),
        ("--scan sin2_2theta14 --regions wilks --dry-run", "--dry-run has no effect here"),
        ("--scan sin2_2theta13 --regions cls", "gives upper limits on sin2_2theta14"),
        (
            "--scan sin2_2theta14 --free dm2_41_ev2",
            "dm2_41_ev2 is free, so a feldman-cousins region needs it",
        ),
        ("--scan sin2_2theta14 --confidence-level 95", "from 0.5 to 0.9999"),
        ("--scan sin2_2theta14=0:1:300 --scan dm2_41_ev2=1:2:300", "are limited to 75,000 grid points"),
        ("oscillation-toys --toys 1000", "which --toys cannot change"),
    ],
)
def test_an_option_that_cannot_apply_is_an_error(nuctl, finished_directory, arguments, message):
    process = nuctl("oscillate", *arguments.split(), "-o", "new.h5", cwd=finished_directory, code=2)
    assert message in " ".join(process.stderr.split())
    assert not list(finished_directory.glob("new*"))


@pytest.mark.slow
def test_the_default_axis_resolves_a_strong_signal():
    experiment = build_small_experiment(oscillation={"sin2_2theta14": 0.4, "dm2_41_ev2": 0.3})
    result = oscillate(simulate(experiment), scan=["sin2_2theta14"], toys=2000)
    estimate, region = result.parameters["sin2_2theta14"], result.region
    limits = region.compute_limits(result.scan.grid, "sin2_2theta14")
    assert (limits - estimate.value) / estimate.sigma == pytest.approx([-1.96, 1.96], abs=0.2)
    assert region.null_p_value < 1e-30


@pytest.mark.slow
def test_independent_experiments_have_uniform_p_values():
    axes = {name: values[::2] for name, values in AXES.items()}
    p_values = run_region_trials("weak signal", range(300), axes=axes).p_values
    for level in (0.05, 0.3):
        assert np.mean(p_values <= level) == pytest.approx(level, abs=3 * np.sqrt(level * (1 - level) / 300))
