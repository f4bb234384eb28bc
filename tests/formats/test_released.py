"""Loading, migration and resumption of files of format 1.0. See released/README.md."""

import shutil

import h5py
import pytest

import nuctl
from nuctl import api


@pytest.fixture(params=["1.0"])
def format_1_copy(request, checkout, tmp_path):
    return shutil.copytree(checkout / "tests/formats/released" / request.param, tmp_path / "files")


@pytest.mark.parametrize(
    ("run_name", "name"),
    [(run_name, "bands") for run_name in (".", "profiled", "mcmc", "table", "prompt")]
    + [("prompt", "unfolded")],
)
def test_loaded_and_reaggregated_bands_match_stored_arrays(format_1_copy, run_name, name):
    stored = format_1_copy / run_name / f"{name}.h5"
    reaggregated = api.aggregate(
        format_1_copy / run_name / "run",
        format_1_copy / "reaggregated.h5",
        unfold=name == "unfolded",
        figures=False,
    )
    with h5py.File(stored) as file:
        # Format 1.0 had another regularisation, so only the stored unfolded bands have its values.
        if name == "unfolded":
            assert abs((reaggregated.spectra.value - file["spectra/value"]) / file["spectra/sigma"]).max() < 1
        for bands in [api.load(stored)] + [reaggregated] * (name != "unfolded"):
            for group in ("spectra", "yields", "quality"):
                for field_name, array in file[group].items():
                    assert getattr(getattr(bands, group), field_name) == pytest.approx(
                        array[()], rel=1e-6, abs=1e-9
                    )
            if "pulls" in file:
                assert bands.pulls == pytest.approx(file["pulls"][()])
                assert bands.pull_errors == pytest.approx(file["pull_errors"][()])


def test_unprofiled_refit_matches_stored_spectra(format_1_copy):
    refitted = api.load(
        api.decompose(
            format_1_copy / "dataset.h5",
            format_1_copy / "refit",
            method="chi2",
            toys=2,
            profile=False,
        )
    )
    assert refitted.spectra.value == pytest.approx(
        api.load(format_1_copy / "bands.h5").spectra.value, rel=1e-5
    )


@pytest.mark.parametrize("run_name", ["profiled", "prompt"])
def test_dataset_migration_adds_time_dependent_systematics(format_1_copy, run_name):
    stored = nuctl.load(format_1_copy / run_name / "dataset.h5")
    simulated = nuctl.simulate(
        format_1_copy / run_name / "experiment.toml",
        samples=range(16),
        seed=stored.seed,
        changes=["corrections.spent_fuel=dayabay", "corrections.non_equilibrium=dayabay"]
        * (run_name == "prompt"),
    )
    migrated_bands, simulated_bands = (
        nuctl.decompose(dataset, method="chi2", toys=2) for dataset in (stored, simulated)
    )
    errors = [bands.impacts.compute_systematic_errors() for bands in (migrated_bands, simulated_bands)]
    for name in ("fractions with burn-up", "fractions by cycle", "fission fractions", "energy per fission"):
        assert errors[0][name] == pytest.approx(errors[1][name], rel=0.05, abs=3e-3)
    assert migrated_bands.quality.verdict == "good"


@pytest.mark.slow
def test_every_format_1_file_loads(format_1_copy):
    for path in format_1_copy.rglob("*.h5"):
        record = nuctl.load(path)
        assert path.parent.name == "yields" or 0 < len(repr(record).splitlines()) < 30, path
        assert api.info(path).attributes["format_version"] == "1.0"


def test_format_1_run_can_be_extended(format_1_copy):
    run = api.decompose(format_1_copy / "dataset.h5", format_1_copy / "run", method="chi2", toys=30)
    assert api.load(run).quality.toys == 30


@pytest.mark.slow
@pytest.mark.parametrize("later_source", ["stored", "simulated now"])
def test_format_1_run_can_be_updated(format_1_copy, monkeypatch, later_source):
    monkeypatch.chdir(format_1_copy / "prompt")
    if later_source != "stored":
        api.simulate("experiment.toml", "later.h5", seed=1, samples=range(16, 24), force=True)
    before = api.load("bands.h5")
    after = api.load(api.decompose("later.h5", "updated", update="run", method="chi2", toys=40))
    assert after.quality.dof == before.quality.dof + 8 * 2 * 4
    assert abs((after.yields.value - before.yields.value) / before.yields.sigma).max() < 1.5
