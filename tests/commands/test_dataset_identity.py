"""A dataset keeps its data, whatever happens to its file, to the working directory or to its results."""

import pickle
import shutil

import numpy as np
import pytest

import nuctl
from nuctl import api
from nuctl.reactor.data import storage

EXPERIMENT = nuctl.Experiment(sampling={"samples": 16, "sample_days": 90}, binning={"bins": 6})


@pytest.fixture(scope="module")
def dataset():
    return nuctl.simulate(EXPERIMENT, seed=1)


@pytest.fixture(params=["in memory", "streamed"])
def loaded_dataset(request, dataset, tmp_path, monkeypatch):
    """`dataset`, loaded by a relative path."""
    if request.param == "streamed":
        monkeypatch.setattr(storage, "MAX_CELLS_IN_MEMORY", 10)
    monkeypatch.chdir(tmp_path)
    return nuctl.load(dataset.save("dataset.h5"))


def fit_yields(dataset):
    return nuctl.decompose(dataset, method="chi2", toys=2).yields.value.tolist()


def iter_mutable_objects(value, name, visited_ids):
    """Yield the name and the object of each array, dict and list that is reachable from `value`."""
    if id(value) in visited_ids or isinstance(value, type):
        return
    visited_ids.add(id(value))
    if isinstance(value, dict | list) or (isinstance(value, np.ndarray) and value.flags.writeable):
        yield name, value
    if isinstance(value, list | tuple):
        children = dict(enumerate(value))
    else:
        children = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    for key, child in children.items():
        yield from iter_mutable_objects(child, f"{name}.{key}", visited_ids)


def list_shared_objects(result, source):
    """Return the names of the mutable objects of `result` that are, or share memory with, any of `source`."""
    source_objects = [value for _, value in iter_mutable_objects(source, "source", set())]
    source_arrays = [value for value in source_objects if isinstance(value, np.ndarray)]
    return [
        name
        for name, value in iter_mutable_objects(result, type(result).__name__, set())
        if any(value is other for other in source_objects)
        or (
            isinstance(value, np.ndarray)
            and any(np.may_share_memory(value, other) for other in source_arrays)
        )
    ]


def write_other_dataset(path):
    return nuctl.simulate(EXPERIMENT, seed=2, changes=["truth.scale=[0.9,1,1,1]"]).save(path, force=True)


FILE_CHANGES = {
    "replace": write_other_dataset,
    "overwrite": lambda path: shutil.copyfile(write_other_dataset("other.h5"), path),
    "remove": lambda path: path.unlink(),
}


@pytest.mark.parametrize("loaded_dataset", ["in memory"], indirect=True)
@pytest.mark.parametrize("change", FILE_CHANGES)
def test_loaded_dataset_ignores_changes_to_its_file(dataset, loaded_dataset, change):
    FILE_CHANGES[change](loaded_dataset.path)
    assert fit_yields(loaded_dataset) == pytest.approx(fit_yields(dataset), rel=1e-9)
    commands = nuctl.forecast(existing=loaded_dataset).settings["commands"]
    assert commands[:-1] == dataset.settings["commands"]


@pytest.mark.parametrize("loaded_dataset", ["streamed"], indirect=True)
@pytest.mark.parametrize("change", FILE_CHANGES)
def test_streamed_dataset_rejects_changes_to_its_file(loaded_dataset, change):
    FILE_CHANGES[change](loaded_dataset.path)
    with pytest.raises(nuctl.InputError, match=r"dataset\.h5: was modified or removed after it was loaded"):
        fit_yields(loaded_dataset)


def test_loaded_dataset_is_independent_of_working_directory(dataset, loaded_dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(write_other_dataset(tmp_path / "other/dataset.h5").parent)
    assert fit_yields(loaded_dataset) == pytest.approx(fit_yields(dataset), rel=1e-9)
    prediction = nuctl.predict("huber-mueller", loaded_dataset)
    assert prediction.settings["commands"][:-1] == dataset.settings["commands"]
    with pytest.raises(nuctl.InputError, match="is also an input"):
        loaded_dataset.save("../dataset.h5", force=True)
    with pytest.raises(nuctl.InputError, match="is also an input"):
        api.predict("huber-mueller", loaded_dataset, "../dataset.h5", force=True)
    assert nuctl.load(loaded_dataset.save("dataset.h5", force=True)).seed == dataset.seed


def test_simulated_loaded_and_imported_datasets_can_be_pickled(dataset, loaded_dataset, tmp_path):
    api.export("dataset.h5", "tables")
    imported = nuctl.import_counts("tables/experiment.toml", "tables/history.csv", "tables/counts.csv")
    for original in (dataset, loaded_dataset, imported):
        restored = pickle.loads(pickle.dumps(original))
        assert np.array_equal(restored.counts, dataset.counts)
        assert fit_yields(restored) == fit_yields(original)


def test_editing_bands_does_not_change_the_next_fit():
    dataset = nuctl.simulate(EXPERIMENT)
    bands = nuctl.decompose(dataset, method="chi2", toys=2)
    bands.edges_mev[:] *= 2
    bands.spectra.truth[:] = 0
    assert fit_yields(dataset) == bands.yields.value.tolist()


def test_results_share_no_mutable_object_with_their_inputs(dataset):
    bands = nuctl.decompose(dataset, method="chi2", toys=2)
    assert list_shared_objects(dataset.reference, dataset)
    assert list_shared_objects(bands, dataset) == []
    for result in (
        nuctl.analyse(bands),
        nuctl.hypotheses(dataset, toys=2),
        nuctl.predict(bands, dataset),
        nuctl.forecast(existing=dataset),
        nuctl.monitor(dataset, bands, period_days=360),
    ):
        assert list_shared_objects(result, (dataset, bands)) == []
