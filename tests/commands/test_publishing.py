"""Exports, reports, recorded commands, `analyse` and `compare`."""

import csv
import json
import shlex
import tarfile

import numpy as np
import pytest
import uproot
import yaml
from hepdata_validator.full_submission_validator import FullSubmissionValidator

from nuctl import api
from nuctl.formats.toml_writer import format_commented_toml

pytestmark = pytest.mark.xdist_group("publishing")
EXPERIMENT = api.Experiment(
    sampling={"samples": 73},
    binning={"low_mev": 1, "high_mev": 7, "bins": 8},
    response={},
    detectors=[{"name": "<script>"}, {"name": "=1+1", "baselines_m": [80]}],
    systematics={"efficiency": {"uncorrelated": 0.002}},
)


@pytest.fixture(scope="module")
def result_directory(tmp_path_factory):
    result_directory = tmp_path_factory.mktemp("publishing")
    (result_directory / "experiment.toml").write_text(format_commented_toml(EXPERIMENT))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(result_directory)
        api.decompose(api.simulate("experiment.toml", seed=5), method="chi2", profile=True, toys=200, seed=6)
        api.aggregate(unfold=True, figures=False)
    return result_directory


@pytest.mark.slow
def test_hepdata_and_root_exports_match_bands(nuctl, result_directory):
    nuctl("export", cwd=result_directory)
    bands, archive = api.load(result_directory / "bands.h5"), result_directory / "export/submission.tar.gz"
    validator = FullSubmissionValidator(autoload_remote_schemas=False)
    assert validator.validate(archive=str(archive)), validator.get_messages()
    with tarfile.open(archive) as archive_file:
        spectra, covariance = (
            yaml.safe_load(archive_file.extractfile(f"{name}.yaml"))
            for name in ("spectra", "covariance_of_spectra")
        )
        assert "smearing.yaml" in archive_file.getnames()
    plutonium = spectra["dependent_variables"][2]["values"]
    assert [cell["value"] for cell in plutonium] == pytest.approx(bands.spectra.value[2], rel=1e-8)
    assert [cell["errors"][0]["symerror"] for cell in plutonium] == pytest.approx(
        bands.spectra.sigma[2], rel=1e-8
    )
    cells = [cell["value"] for cell in covariance["dependent_variables"][0]["values"]]
    assert cells == pytest.approx(bands.spectra.covariance.ravel(), rel=1e-8)
    with uproot.open(result_directory / "export/spectra.root") as file:
        assert np.array_equal(file["Pu239"].values(), bands.spectra.value[2])
        assert file["Pu239"].errors() == pytest.approx(bands.spectra.sigma[2], rel=1e-12)
        assert np.array_equal(file["Pu239"].axis().edges(), bands.edges_mev)
        assert np.array_equal(file["covariance"].values(), bands.spectra.covariance)
        assert np.array_equal(file["smearing"].values(), bands.smearing)


@pytest.mark.slow
def test_large_covariance_is_attached_as_csv(tmp_path):
    dataset = api.simulate(
        api.Experiment(sampling={"samples": 73}, binning={"bins": 60}), tmp_path / "dataset.h5"
    )
    bands = api.aggregate(
        api.decompose(dataset, tmp_path / "run", method="chi2", toys=20), tmp_path / "bands.h5", figures=False
    )
    archive, *_ = api.export(tmp_path / "bands.h5", tmp_path)
    assert FullSubmissionValidator(autoload_remote_schemas=False).validate(archive=str(archive))
    with tarfile.open(archive) as archive_file:
        matrix = np.loadtxt(archive_file.extractfile("covariance_of_spectra.csv"), delimiter=",")
    assert np.array_equal(matrix, bands.spectra.covariance)


@pytest.mark.slow
def test_names_are_escaped_in_html_and_csv(result_directory, tmp_path):
    page = api.report(result_directory / "bands.h5", tmp_path / "report.html", figures=tmp_path).read_text()
    assert "efficiency, &lt;script&gt;" in page
    assert "<script" not in page
    assert "http:" not in page and "https:" not in page
    assert page.count('src="data:image/png') == len(list(tmp_path.glob("*.pdf"))) == 9
    api.export(result_directory / "dataset.h5", tmp_path)
    names = {row["detector"] for row in csv.DictReader((tmp_path / "counts.csv").read_text().splitlines())}
    assert names == {"<script>", "'=1+1"}


@pytest.mark.slow
def test_recorded_commands_reproduce_covariance(nuctl, result_directory, tmp_path):
    (tmp_path / "experiment.toml").write_text(format_commented_toml(EXPERIMENT))
    for line in json.loads(nuctl("info", "bands.h5", "--json", cwd=result_directory).stdout)["commands"]:
        nuctl(*shlex.split(line)[1:], cwd=tmp_path)
    actual, expected = (
        api.load(directory / "bands.h5").spectra for directory in (tmp_path, result_directory)
    )
    assert actual.covariance == pytest.approx(expected.covariance, rel=1e-6)


def test_analyse_outputs_match_bands_and_methods_agree(nuctl, result_directory):
    process = nuctl(
        "analyse",
        "--fuel",
        "1,0,0,0",
        "--json",
        "--csv",
        "derived.csv",
        "--covariance",
        "cov.csv",
        cwd=result_directory,
    )
    bands, summary = api.load(result_directory / "bands.h5"), json.loads(process.stdout)
    assert summary["prediction"] == pytest.approx(
        {"value": bands.yields.value[0], "sigma": bands.yields.sigma[0]}
    )
    assert np.sqrt(np.diag(np.loadtxt(result_directory / "cov.csv", delimiter=","))) == pytest.approx(
        bands.spectra.sigma[0]
    )
    rows = list(csv.DictReader((result_directory / "derived.csv").read_text().splitlines()))
    slope = sum(
        float(row["value"]) * (float(row["e_high_mev"]) - float(row["e_low_mev"]))
        for row in rows
        if row["quantity"] == "slope"
    )
    assert slope == pytest.approx(summary["slope"]["value"])
    api.decompose(result_directory / "dataset.h5", result_directory / "mcmc", method="mcmc", toys=1000)
    ((_, _, mcmc_row),) = api.compare([result_directory / "run", result_directory / "mcmc"]).values()
    assert mcmc_row[1] == "mcmc"
    assert float(mcmc_row[4].removesuffix(" σ")) < 0.4
