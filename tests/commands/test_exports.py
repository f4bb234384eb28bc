"""The limits of `export`, and runs that must stay compatible or independent."""

import tarfile
from dataclasses import replace

import h5py
import numpy as np
import pandas as pd
import pytest
import uproot
import yaml
from hepdata_validator.full_submission_validator import FullSubmissionValidator

import nuctl
from nuctl import Experiment, InputError, api
from nuctl.reactor.simulation import build_binned_model

pytestmark = pytest.mark.slow

SMALL_EXPERIMENT = Experiment(sampling={"samples": 73}, binning={"bins": 3})


def build_fine_bands(bin_count):
    """Return bands with three fitted bins split into `bin_count`. A real fit would take ten seconds."""
    coarse_bands = nuctl.decompose(nuctl.simulate(SMALL_EXPERIMENT), method="chi2", toys=2)
    reference = build_binned_model(Experiment(binning={"bins": bin_count}))
    index = np.arange(bin_count) * 3 // bin_count
    flat_index = (3 * np.arange(4)[:, None] + index).ravel()
    arrays = {
        name: value[..., index] for name, value in vars(coarse_bands.spectra).items() if np.ndim(value) > 1
    }
    covariance = coarse_bands.spectra.covariance[np.ix_(flat_index, flat_index)] + 1e-4 * np.eye(
        4 * bin_count
    )
    spectra = replace(
        coarse_bands.spectra, **arrays | {"edges_mev": reference.edges_mev, "covariance": covariance}
    )
    return replace(
        coarse_bands, spectra=spectra, reference=reference, residuals=None, hessian_covariance=None
    )


@pytest.mark.parametrize("bin_count", [560, 600])
def test_export_supports_maximum_bin_count(nuctl, tmp_path, bin_count):
    nuctl("export", (bands := build_fine_bands(bin_count)).save(tmp_path / "bands.h5"), cwd=tmp_path)
    with uproot.open(tmp_path / "export/spectra.root") as file:
        assert np.array_equal(file["covariance"].values(), bands.spectra.covariance)
    with tarfile.open(tmp_path / "export/submission.tar.gz") as archive:
        assert "covariance_of_spectra.csv.gz" in archive.getnames()


def test_export_rejects_singular_covariance(tmp_path):
    def write_bands(toys, preset):
        bands = nuctl.decompose(nuctl.simulate(SMALL_EXPERIMENT), method="chi2", preset=preset, toys=toys)
        return bands.save(tmp_path / f"{preset}{toys}.h5")

    with pytest.raises(InputError, match=r"covariance of 12 values is singular.* `toys=120` or more"):
        api.export(write_bands(12, "paper"), tmp_path / "export")
    assert not (tmp_path / "export").exists()
    for toys, preset in ((120, "paper"), (5, "default")):
        with uproot.open(api.export(write_bands(toys, preset), tmp_path / preset)[1]) as file:
            assert np.linalg.eigvalsh(file["covariance"].values())[0] > 1e-12


def test_export_includes_extra_isotope(tmp_path):
    table = {
        "f235": [0.6, 0.5, 0.4],
        "f238": [0.07] * 3,
        "f239": [0.27, 0.35, 0.43],
        "f241": [0.04, 0.05, 0.06],
    }
    table |= {"f240": [0.02, 0.03, 0.04], "yield": [6.0, 5.8, 5.6]}
    dataset = nuctl.import_table(pd.DataFrame(table), covariances=[1e-3 * np.eye(3)])
    bands = nuctl.decompose(dataset, method="chi2", toys=20)
    archive_path, root_path, *_ = api.export(bands.save(tmp_path / "bands.h5"), tmp_path / "export")
    with uproot.open(root_path) as file:
        assert np.array_equal(file["Pu240"].values(), bands["Pu240"].value)
        assert file["covariance"].values().shape == (5, 5)
    with tarfile.open(archive_path) as archive:
        assert b"Pu240" in archive.extractfile("spectra.yaml").read()


@pytest.fixture(scope="module")
def cooled_summation_path(tmp_path_factory):
    """A summation after a year of cooling, whose spectra and errors are 0 at high energy."""
    summation = nuctl.sum_spectra(cooling_days=365, edges_mev=[0, 2, 4, 8, 10])
    return summation.save(tmp_path_factory.mktemp("cooled") / "summation.h5")


def test_hepdata_tables_have_no_placeholder_text(cooled_summation_path, tmp_path):
    archive_path, _ = api.export(cooled_summation_path, tmp_path)
    with tarfile.open(archive_path) as archive:
        submission = archive.extractfile("submission.yaml").read().decode()
    assert "name: Spectra" in submission
    assert "example" not in submission.lower()


def test_hepdata_export_of_empty_bins_prints_no_warning(cooled_summation_path, tmp_path, capsys):
    archive_path, _ = api.export(cooled_summation_path, tmp_path)
    assert capsys.readouterr() == ("", "")
    with tarfile.open(archive_path) as archive:
        cells = yaml.safe_load(archive.extractfile("spectra.yaml"))["dependent_variables"][0]["values"]
    assert cells[0]["errors"][0]["symerror"] > 0
    assert cells[-1] == {"value": 0}
    validator = FullSubmissionValidator(autoload_remote_schemas=False)
    assert validator.validate(archive=str(archive_path)), validator.get_messages()


def test_resume_tolerates_rounding_differences_only(tmp_path):
    def scale_arrays(factor, *names):
        with h5py.File(dataset, "r+") as file:
            for name in names:
                file[name][...] = file[name][...] * factor

    dataset = nuctl.simulate(SMALL_EXPERIMENT, noiseless=True).save(tmp_path / "dataset.h5")
    run = api.decompose(dataset, tmp_path / "run", method="chi2", toys=10)
    scale_arrays(
        1 + 1e-15, "counts", "power_gw", "transfer/nominal", "reference/spectra", "priors/covariance"
    )
    assert api.load(api.decompose(dataset, run, method="chi2", toys=20)).quality.toys == 20
    scale_arrays(1.001, "counts")
    with pytest.raises(InputError, match="differ"):
        api.decompose(dataset, run, method="chi2", toys=30)


def test_detached_runs_have_distinct_bands_paths(nuctl, tmp_path):
    api.simulate(SMALL_EXPERIMENT, tmp_path / "dataset.h5")
    arguments = ["decompose", "--method", "chi2", "--cluster", "slurm", "--detach", "--dry-run"]
    for options, bands_name in (
        (["-o", "one"], "one-bands.h5"),
        (["-o", "two", "--bands", "mine.h5"], "mine.h5"),
    ):
        process = nuctl(*arguments, *options, cwd=tmp_path)
        assert f"--output {tmp_path / bands_name}" in process.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["dataset.h5"]
