"""The commands of docs/joint-fits.md, and the files that they write."""

import json
import shutil

import numpy as np
import pytest
from command_line import extract_code, run_shell_script

import nuctl as library
from nuctl import Cluster, InputError, api

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("analyses")]
SINGLE_CORE_OPTIONS = {"figures": False, "cluster": Cluster(cores=1)}


@pytest.fixture(scope="module")
def tutorial_text(checkout):
    return (checkout / "docs/joint-fits.md").read_text()


@pytest.fixture(scope="module")
def tutorial_directory(checkout, tutorial_text, tmp_path_factory):
    """A directory in which the shell commands of the tutorial have run."""
    directory = tmp_path_factory.mktemp("joint-fits")
    shutil.copytree(checkout / "examples", directory / "examples")
    assert "Compatibility" in run_shell_script(extract_code(tutorial_text, "sh"), directory)
    return directory


def test_tutorial_recovers_simulated_effects(tutorial_text, tutorial_directory, monkeypatch):
    monkeypatch.chdir(tutorial_directory)
    exec(extract_code(tutorial_text, "python"), namespace := {})
    result = library.load("hypotheses.h5")
    assert (
        max(result.p_value("bump-none"), result.p_value("bump-Pu239")) < 0.01 < result.p_value("bump-equal")
    )
    assert not namespace["watched"].alarm
    assert (np.diff(library.load("scan.h5").sigma[1::2, 0]) > 0).all()


@pytest.mark.parametrize("name", ["hypotheses", "prediction", "scan", "monitoring"])
def test_result_file_supports_load_info_and_report(tutorial_directory, tmp_path, name):
    result = library.load(path := tutorial_directory / f"{name}.h5")
    assert library.load(result.save(tmp_path / "copy.h5")).to_json_dict() == result.to_json_dict()
    json_rows = json.loads(json.dumps(result.to_json_dict(), allow_nan=False))["rows"]
    assert len(result.to_dataframe()) == len(json_rows)
    assert api.info(path).commands[0].startswith("nuctl simulate")
    assert api.info(path).commands[-1].endswith(f"--output {name}.h5")
    assert result.TITLE.partition("'")[0] in api.report(path, tmp_path / "report.html").read_text()


def test_commands_print_json_and_reject_conflicting_outputs(nuctl, tutorial_directory):
    arguments = ["monitor", "watched.h5", "--spectra", "bands.h5", "--no-figures"]
    assert "already exists" in nuctl(*arguments, cwd=tutorial_directory, code=2).stderr
    stdout_text = nuctl(*arguments, "-o", "second.h5", "--json", cwd=tutorial_directory).stdout
    assert json.loads(stdout_text)["alarm"] is False
    with pytest.raises(InputError, match="is also an input"):
        api.predict(tutorial_directory / "bands.h5", output=tutorial_directory / "bands.h5", force=True)


def test_sharded_toys_resume_and_match_in_memory_toys(build_small_experiment, tmp_path):
    dataset = library.simulate(build_small_experiment()).save(tmp_path / "dataset.h5")
    output, toy_directory = tmp_path / "tests.h5", tmp_path / "tests-toys"
    options = {"only": ["deficit-equal", "bump-none"], "model": "kurchatov", "seed": 4}
    api.hypotheses(
        dataset, output, toys=150, **options, figures=False, cluster=Cluster(cores=1, shard_size=70)
    )
    (toy_directory / "shards/70-140.h5").unlink()
    with pytest.raises(InputError, match="toys are missing"):
        api.hypotheses(toy_directory, tmp_path / "incomplete.h5")
    first_shard = toy_directory / "shards/0-70.h5"
    original_mtime_ns = first_shard.stat().st_mtime_ns
    resumed = api.hypotheses(dataset, output, toys=300, **options, **SINGLE_CORE_OPTIONS, force=True)
    assert first_shard.stat().st_mtime_ns == original_mtime_ns
    assert np.array_equal(resumed.tail_counts, library.hypotheses(dataset, toys=300, **options).tail_counts)
    assert (
        api.hypotheses(toy_directory, tmp_path / "complete.h5", figures=False).to_rows() == resumed.to_rows()
    )

    output.unlink()
    for override in (
        {"model": "huber-mueller"},
        {"only": ["bump-none"]},
        {"seed": 5},
        {"model_errors": False},
    ):
        with pytest.raises(InputError, match="other data or settings"):
            api.hypotheses(dataset, output, **options | override, **SINGLE_CORE_OPTIONS)
