"""The command `oscillate`: its outputs, its errors, and Daya Bay's release."""

import json
import shlex
import tarfile

import numpy as np
import pandas as pd
import pytest
import yaml
from command_line import extract_code, run_shell_script
from hepdata_validator.full_submission_validator import FullSubmissionValidator

from nuctl import Experiment, api, decompose, import_release, oscillate
from nuctl.errors import InputError

SCAN_FLAGS = ("--scan", "dm2_32_ev2=2e-3:3e-3:5:log", "--scan", "sin2_2theta13=0.05,0.07,0.09,0.12")


@pytest.fixture(scope="module")
def directory(nuctl, checkout, tmp_path_factory):
    """Return a directory with near and far counts in dataset.h5 and other.h5, and yields in rates.h5."""
    directory = tmp_path_factory.mktemp("oscillate")
    layout = [f"--set=detectors.{number}.baselines_m=[{500 * number}]" for number in (1, 2, 3)]
    settings = checkout / "examples/short_baseline.toml"
    simulation = ["simulate", "-c", settings, *layout, "--set=detectors.protons=1e31"]
    nuctl(*simulation, cwd=directory)
    nuctl(*simulation, "--seed=7", "-o", "other.h5", cwd=directory)
    rows = {"f235": [0.6, 0.5], "f238": 0.08, "f239": [0.27, 0.35], "f241": [0.05, 0.07], "yield": [6.2, 6.0]}
    api.import_table(pd.DataFrame(rows), covariances=[0.01 * np.eye(2)], output=directory / "rates.h5")
    return directory


@pytest.fixture(scope="module")
def scan_document(nuctl, directory):
    """Return the JSON of a scan whose result is oscillation.h5."""
    process = nuctl("oscillate", *SCAN_FLAGS, "--json", "--csv", "scan.csv", "--no-figures", cwd=directory)
    return json.loads(process.stdout)


def test_json_csv_and_file_have_the_same_scan(directory, scan_document):
    assert api.load(directory / "oscillation.h5").to_json_dict() == scan_document
    scan, table = scan_document["scan"], pd.read_csv(directory / "scan.csv")
    assert scan["axes"]["dm2_32_ev2"] == pytest.approx(np.geomspace(2e-3, 3e-3, 5))
    pivoted = table.pivot(index="dm2_32_ev2", columns="sin2_2theta13", values="delta_chi2")
    assert pivoted.to_numpy() == pytest.approx(np.array(scan["delta_chi2"]))
    statuses = {name: estimate["status"] for name, estimate in scan_document["parameters"].items()}
    assert [statuses[name] for name in ("sin2_2theta13", "dm2_21_ev2", "dm2_41_ev2")] == [
        "free",
        "constrained",
        "fixed",
    ]


@pytest.mark.slow
def test_the_export_is_valid_hepdata_and_the_report_has_both_figures(nuctl, directory, scan_document):
    nuctl("export", "oscillation.h5", cwd=directory)
    validator, archive = (
        FullSubmissionValidator(autoload_remote_schemas=False),
        directory / "export/submission.tar.gz",
    )
    assert validator.validate(archive=str(archive)), validator.get_messages()
    with tarfile.open(archive) as archive_file:
        cells = yaml.safe_load(archive_file.extractfile("scan.yaml"))["dependent_variables"][0]["values"]
        assert "contour_3.yaml" in archive_file.getnames()
    assert [cell["value"] for cell in cells] == pytest.approx(np.ravel(scan_document["scan"]["delta_chi2"]))
    nuctl("report", "oscillation.h5", cwd=directory)
    assert (directory / "report.html").read_text().count("data:image/png") == 2


def test_the_recorded_command_reproduces_a_call_with_settings_in_memory(nuctl, directory):
    config = Experiment(oscillation={"dm2_32_ev2": 2.2e-3})
    result = oscillate(
        directory / "dataset.h5", scan={"sin2_2theta13": [0.08, 0.1]}, fix="dm2_32_ev2", config=config
    )
    assert result.parameters["dm2_32_ev2"][:2] == (2.2e-3, 0)
    process = nuctl(
        *result.settings["commands"][-1], "--json", "--no-figures", "-o", "again.h5", cwd=directory
    )
    assert json.loads(process.stdout)["scan"]["delta_chi2"] == pytest.approx(result.scan.delta_chi2)


def test_a_table_without_baselines_measures_the_spectra_in_a_joint_fit(directory):
    alone, joint = (
        oscillate([directory / name for name in names], free="sin2_2theta13")
        for names in (["dataset.h5"], ["dataset.h5", "rates.h5"])
    )
    assert joint.dataset_sizes[1] == 2
    assert joint.spectra["U235"].integral.sigma < alone.spectra["U235"].integral.sigma


def test_an_earlier_fit_as_spectra_agrees_with_the_joint_fit(directory, scan_document):
    """Without `spectra`, the error of the yield is 24% larger."""
    options = {"free": ["sin2_2theta13", "dm2_32_ev2"]}
    sequential = oscillate(directory / "other.h5", spectra=directory / "oscillation.h5", **options)
    joint = oscillate([directory / "dataset.h5", directory / "other.h5"], **options)
    actual, expected = (result.spectra["U235"].integral for result in (sequential, joint))
    assert actual.sigma == pytest.approx(expected.sigma, rel=0.02)
    assert actual.value == pytest.approx(expected.value, abs=0.3 * expected.sigma)


@pytest.mark.slow
def test_spectra_that_were_fitted_to_the_same_data_are_rejected(directory, scan_document):
    path = directory / "dataset.h5"
    for source in (
        directory / "oscillation.h5",
        oscillate(path, free="dm2_32_ev2"),
        decompose(path, toys=20),
    ):
        with pytest.raises(InputError, match=r"dataset\.h5: `spectra` was fitted to these data"):
            oscillate([directory / "other.h5", path], free="sin2_2theta13", spectra=source)


@pytest.mark.slow
def test_a_summation_constrains_the_spectra_with_its_errors(nuctl, directory):
    nuctl("summation", cwd=directory)
    arguments = ["--free=sin2_2theta13", "--spectra=summation.h5", "--accept-bad-fit", "-o", "summed.h5"]
    nuctl("oscillate", *arguments, cwd=directory)
    result, prior = api.load(directory / "summed.h5"), api.load(directory / "summation.h5").ibd_spectra()
    free = oscillate(directory / "dataset.h5", free="sin2_2theta13")
    assert result.dof == free.dof + 2 * free.spectra.bins
    for isotope in ("U235", "U238"):
        fitted, summed = result.spectra[isotope].integral, prior[isotope].integral
        assert fitted.sigma < summed.sigma
        assert fitted.value == pytest.approx(summed.value, abs=3 * summed.sigma)
    assert result.settings["commands"][-2][0] == "summation"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give --free or --scan"),
        ("--free theta13", "--free is 'theta13', but must be one of sin2_2theta13"),
        ("--free sin2_theta12 --free sin2_2theta12", "two forms of one angle"),
        ("--free sin2_theta12 --fix sin2_2theta12", "both free and fixed"),
        ("--free dm2_32_ev2 --fix sin2_2theta13=0.1", "as oscillation.NAME with --set"),
        ("--free dm2_41_ev2", "no effect while sin2_2theta14 is 0"),
        ("--free dm2_32_ev2 --set oscillation.dm2_41_ev2=3", "oscillation.dm2_41_ev2 has no effect"),
        ("dataset.h5 dataset.h5 --free dm2_32_ev2", "would count twice"),
        ("--scan sin2_2theta13=0:1", "must be LOW:HIGH:COUNT"),
        ("--scan sin2_2theta13=0:2:5", "'0:2:5'"),
        ("--scan sin2_2theta13=nan,0.1", "'nan,0.1'"),
        ("--scan sin2_2theta13=0:1:5:log", "cannot reach 0"),
        ("--scan sin2_2theta13=0.1:0.1:5", "two different values"),
        ("--scan dm2_41_ev2=1:2:999 --scan sin2_2theta14=0:1:999", "over the limit of 100,000"),
        ("--scan dm2_32_ev2 --scan dm2_32_ev2", "one or two different parameters"),
        ("--scan dm2_32_ev2=2e-3:3e-3:5 --ordering inverted", "must be below 0"),
        ("--free dm2_32_ev2 --set binning.bins=3", "binning.bins has no effect"),
        ("--free dm2_32_ev2 --spectra hm --set priors.U238.rate_uncertainty=0.3", "--spectra replaces it"),
        ("rates.h5 --free sin2_2theta13", "rates.h5: no dataset has baselines"),
        ("dataset.h5 rates.h5 --free sin2_2theta14", "rates.h5: has no baselines"),
    ],
)
def test_invalid_input_is_named(nuctl, directory, arguments, message):
    process = nuctl("oscillate", *shlex.split(arguments), "-o", "invalid.h5", cwd=directory, code=2)
    assert message in process.stderr
    assert not (directory / "invalid.h5").exists()


def test_a_rejected_fit_needs_accept_bad_fit(nuctl, directory):
    arguments = [
        "oscillate",
        "--free=dm2_32_ev2",
        "--fix=sin2_2theta13",
        "--set=oscillation.sin2_2theta13=0.6",
    ]
    assert "--accept-bad-fit" in nuctl(*arguments, "-o", "bad.h5", cwd=directory, code=1).stderr
    assert "rejected" in nuctl(*arguments, "-o", "bad.h5", "--accept-bad-fit", cwd=directory).stdout


@pytest.mark.slow
def test_the_tutorial_reproduces_daya_bays_result(checkout, tmp_path, monkeypatch):
    """The references are the collaboration's fit of its release. Both orderings have the same |Δm²ee|."""
    page = (checkout / "docs/oscillation.md").read_text()
    (tmp_path / "examples").symlink_to(checkout / "examples")
    run_shell_script(extract_code(page, "sh"), tmp_path)
    monkeypatch.chdir(tmp_path)
    exec(extract_code(page, "python"), {})
    normal, inverted = api.load("oscillation.h5"), api.load("profile.h5")
    angle, splitting = normal.parameters["sin2_2theta13"], normal.parameters["dm2_32_ev2"]
    assert angle.value == pytest.approx(0.0854, abs=0.0005)
    assert splitting.value == pytest.approx(2.471e-3, abs=0.015e-3)
    assert (angle.sigma, splitting.sigma) == pytest.approx((0.0023, 0.059e-3), rel=0.1)
    assert normal.verdict == "good"
    assert inverted.parameters["dm2_32_ev2"].value + splitting.value == pytest.approx(-0.105e-3, abs=0.003e-3)


@pytest.mark.slow
def test_daya_bays_sterile_limit_agrees_with_a_separate_fit():
    """That fit of the release, with 131 parameters and Gaussian CLs, gives 0.0036 at 0.02 eV²."""
    result = oscillate(
        import_release("dayabay"),
        free=["sin2_2theta13", "dm2_32_ev2"],
        scan="sin2_2theta14=0.001:0.01:8:log",
        changes="oscillation.dm2_41_ev2=0.02",
        regions="cls",
    )
    ((_, (limit,)),) = result.trace_contours()["95% (CLs)"]
    assert limit == pytest.approx(0.0036, rel=0.1)
