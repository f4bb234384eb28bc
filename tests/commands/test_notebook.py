"""The functions on objects, as a notebook uses them."""

import ast
import json
import shlex
from collections import Counter

import h5py
import numpy as np
import pandas as pd
import pytest
from command_line import run_in_process
from matplotlib.figure import Figure

import nuctl
from nuctl.reactor.data.dataset_format import DATASET

pytestmark = pytest.mark.xdist_group("notebook")
EXPERIMENT = nuctl.Experiment(
    sampling={"samples": 73},
    binning={"low_mev": 1, "high_mev": 7, "bins": 40},
    response={},
    detectors=[{"name": "near one"}, {"name": "far", "baselines_m": [80]}],
    backgrounds=[{"name": "neutrons", "events_per_day": [5, 3]}],
    truth={"scale": [0.92, 1, 1, 1]},
)


@pytest.fixture(scope="module")
def dataset():
    return nuctl.simulate(EXPERIMENT, seed=3)


@pytest.fixture(scope="module")
def bands(dataset):
    return nuctl.decompose(dataset, toys=50, method="chi2", seed=4)


def test_example_notebook_plots_in_under_ten_lines_without_writing_files(checkout, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells = json.loads((checkout / "examples/notebook.ipynb").read_text())["cells"]
    lines = [line.rstrip() for cell in cells if cell["cell_type"] == "code" for line in cell["source"]]
    assert len(lines) < 10
    exec("\n".join(lines[:-1]), namespace := {})
    assert isinstance(figure := eval(lines[-1], namespace), Figure) and figure.axes[0].has_data()
    yields = namespace["bands"].yields
    assert yields.value[0] == pytest.approx(yields.truth[0], abs=3 * yields.sigma[0])
    assert list(tmp_path.iterdir()) == []


def test_records_have_short_repr_and_html_table(dataset, bands):
    analysis = nuctl.analyse(bands, fuel=[0.52, 0.08, 0.33, 0.07], models=["kurchatov"])
    records = (dataset, dataset.priors, bands, bands.spectra, bands.yields, bands["U235"], analysis)
    for record in records:
        assert 2 < len(repr(record).splitlines()) < 30, type(record)
        assert record._repr_html_().startswith("<table>")


def test_records_round_trip_through_files(dataset, bands, tmp_path):
    for number, record in enumerate((dataset, dataset.priors, bands)):
        reloaded = nuctl.load(path := record.save(tmp_path / f"{number}.h5"))
        pd.testing.assert_frame_equal(reloaded.to_dataframe(), record.to_dataframe())
        assert repr(reloaded) == repr(record)
        with pytest.raises(nuctl.InputError, match="exists"):
            record.save(path)


def test_recorded_commands_reproduce_dataset_and_bands(dataset, bands, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    simulate, decompose, aggregate = (
        shlex.split(line)[1:] for line in nuctl.api.info(bands.save("first.h5")).commands
    )
    for arguments in (
        simulate,
        [*decompose, "--cores", "1"],
        [*aggregate, "--no-figures", "--csv", "bands.csv"],
    ):
        run_in_process(*arguments, cwd=".", code=0)
    assert np.array_equal(nuctl.load("dataset.h5").counts, dataset.counts)
    pd.testing.assert_frame_equal(pd.read_csv("bands.csv"), bands.to_dataframe(), rtol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("nuctl.Experiment(binning={'bins': 0})", "bins"),
        ("nuctl.Experiment(bining={})", "bining"),
        ("nuctl.Experiment(detectors=[{'baselines_m': [10, 20]}])", "baselines_m"),
        ("nuctl.simulate({'binning': {}})", "must be an Experiment"),
        ("nuctl.simulate('missing.toml')", "missing.toml"),
        ("nuctl.simulate(seed=-1)", "seed"),
        ("nuctl.simulate(seed=1.5)", "seed"),
        ("nuctl.simulate(samples=10)", "range"),
        ("nuctl.simulate(preset='best')", "preset"),
        ("nuctl.decompose(nuctl.Experiment())", "dataset"),
        ("nuctl.decompose([], method='chi2')", "dataset"),
        ("nuctl.decompose(dataset, method='minuit')", "method"),
        ("nuctl.decompose(dataset, method='chi2', toys=0)", "toys"),
        ("nuctl.decompose(dataset, method='chi2', toys=2.5)", "toys"),
        ("nuctl.decompose(dataset, method='chi2', toys='many')", "toys"),
        ("nuctl.decompose(dataset, method='chi2', priors='summation.h5')", "priors"),
        ("nuctl.decompose(dataset, method='chi2', tuning='tuning.h5')", "tuning.h5: no such file"),
        ("nuctl.decompose(dataset, method='chi2', tuning=bands)", "`tuning` must be a Tuning"),
        ("nuctl.analyse(dataset)", "`bands` must be Bands"),
        ("nuctl.analyse(bands, fuel=[1, 0])", "fuel"),
        ("nuctl.analyse(bands, models=['vogel'])", "vogel"),
        ("bands['Th232']", "Th232"),
        ("nuctl.load('missing.h5')", "missing.h5"),
    ],
)
def test_invalid_input_raises_input_error(dataset, bands, call, message):
    with pytest.raises(nuctl.InputError, match=message):
        eval(call)


def test_format_open_propagates_caller_exception(dataset, tmp_path):
    with pytest.raises(KeyError, match="caller_key"), DATASET.open(dataset.save(tmp_path / "dataset.h5")):
        raise KeyError("caller_key")


def test_flipped_bit_in_counts_fails_checksum(dataset, tmp_path):
    with h5py.File(path := dataset.save(tmp_path / "dataset.h5")) as file:
        byte_offset = file["counts"].id.get_chunk_info(0).byte_offset + 805
    content = bytearray(path.read_bytes())
    content[byte_offset] ^= 1
    path.write_bytes(content)
    with pytest.raises(nuctl.InputError, match=r"dataset\.h5: .*damaged"):
        nuctl.decompose(nuctl.load(path), method="chi2")


def test_class_names_are_unique(checkout):
    names = Counter(
        node.name
        for path in (checkout / "nuctl").rglob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef)
    )
    assert names["Bands"] == 1
    assert [name for name, count in names.items() if count > 1] == []
