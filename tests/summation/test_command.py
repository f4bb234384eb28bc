import json
import re
import shlex
import shutil
import tarfile

import numpy as np
import pandas as pd
import pytest
import uproot
import yaml
from command_line import extract_code, run_in_process, run_shell_script
from hepdata_validator.full_submission_validator import FullSubmissionValidator

import nuctl
from nuctl.workflows.summation import write_summation


@pytest.mark.slow
def test_tutorial_commands_give_the_documented_results(
    checkout, posterior_path, default_summation, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(posterior_path, tmp_path)
    page, ibd_yields = (checkout / "docs/summation.md").read_text(), default_summation.totals.ibd
    # tests/yields runs the block that starts with `nuctl yields`.
    commands = extract_code(re.sub(r"(?s)```sh\nnuctl yields.*?```", "", page), "sh")
    stdout = run_shell_script(commands, tmp_path)
    for line in extract_code(page, "text").splitlines():
        assert line in stdout

    table = pd.read_csv("spectra.csv")
    assert list(table) == ["isotope", "e_low_mev", "e_high_mev", "value", "sigma"]
    assert table.value.to_numpy() == pytest.approx(default_summation.spectra.value.ravel())
    assert 0.0005 < nuctl.load("spent.h5").totals.ibd[0] / ibd_yields[0] < 0.003
    assert nuctl.load("jeff.h5").totals.neutron_energy_mev == pytest.approx(
        [14, 3.3, 0, 0], rel=0.1, abs=1e-6
    )
    recorded_commands = nuctl.api.info("evaluated.h5").commands
    assert [command.split()[2] for command in recorded_commands] == ["pretrain", "fit", "posterior.h5"]
    figure_table = page.partition("| Figure |")[2].partition("\n\n")[0]
    figure_names = re.findall(r"(?m)^\| `(\w+)` \| [A-Z]", figure_table)
    assert sorted(figure_names) == sorted(path.stem for path in tmp_path.glob("figures/*.png"))

    exec(extract_code(page, "python"), namespace := {})
    assert namespace["core"].integral.value == pytest.approx(ibd_yields @ [0.56, 0.08, 0.3, 0.06], rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("particle", "isotopes"), [("antineutrino", ()), ("electron", ()), ("antineutrino", ("U233", "Th232"))]
)
def test_export_writes_the_spectra_to_hepdata_and_root(tmp_path, particle, isotopes):
    summation = nuctl.sum_spectra(particle=particle, isotopes=isotopes, edges_mev=[0, 2, 4, 8])
    archive_path, root_path = nuctl.api.export(summation.save(tmp_path / "summation.h5"), tmp_path / "export")
    validator = FullSubmissionValidator(autoload_remote_schemas=False)
    assert validator.validate(archive=str(archive_path)), validator.get_messages()
    with tarfile.open(archive_path) as archive:
        variables = yaml.safe_load(archive.extractfile("spectra.yaml"))["dependent_variables"]
        assert ("yields.yaml" in archive.getnames()) == (particle == "antineutrino")
    with uproot.open(root_path) as file:
        assert np.array_equal(file["covariance"].values(), summation.spectra.covariance)
        for isotope, variable, expected in zip(
            summation.isotopes, variables, summation.spectra.value, strict=True
        ):
            assert variable["header"] == {"name": isotope, "units": "1/MeV/fission"}
            assert [cell["value"] for cell in variable["values"]] == pytest.approx(expected, rel=1e-8)
            assert np.array_equal(file[isotope].values(), expected)


@pytest.mark.slow
def test_json_output_is_valid_for_infinite_irradiation(tmp_path):
    process = run_in_process(
        "summation",
        "--json",
        "--irradiation-days",
        "inf",
        "--bin-mev",
        5,
        "--yields",
        "ENDF/B-VIII.1",
        cwd=tmp_path,
    )
    document = json.loads(process.stdout, parse_constant=pytest.fail)
    assert document["particles"][0] == pytest.approx(6.06, abs=0.05)
    assert np.linalg.norm(list(document["ibd_budget"].values()), axis=0) == pytest.approx(
        document["ibd_sigma"]
    )
    assert nuctl.load(tmp_path / "summation.h5").spectra.edges_mev.tolist() == [0, 5, 10, 12]


@pytest.mark.slow
def test_recorded_command_reproduces_a_python_call(tmp_path):
    expected = write_summation(
        output=tmp_path / "summation.h5",
        isotopes="Pu240",
        yields="JENDL-4.0",
        energy_mev={"U235": 14, "*": 0.2},
        scan_mev=np.array([0, 3]),
        edges_mev=np.array([2, 3, 8]),
    )
    (command,) = nuctl.api.info(tmp_path / "summation.h5").commands
    (tmp_path / "summation.h5").unlink()
    run_in_process(*shlex.split(command)[1:], cwd=tmp_path)
    actual = nuctl.load(tmp_path / "summation.h5")
    assert actual.to_json_dict() == expected.to_json_dict()
    assert np.array_equal(actual.spectra.covariance, expected.spectra.covariance)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--particle photon", "antineutrino.*electron"),
        ("--irradiation-days 0", "must be positive"),
        ("--cooling-days nan", "--cooling-days is nan"),
        ("--bin-mev 1e-9", "must be 1 to 600"),
        ("--max-mev 20", "between 0 and 16"),
        ("--edges-mev 2,8 --bin-mev 1", "both --edges-mev and --bin-mev"),
        ("--isotope Pb208", "must be an actinide"),
        ("--isotope Bk249", "has fission yields of Bk249; give a tape with --yields"),
        ("--bin-mev 0.02 --isotope U233 --isotope U234 --isotope U236", "7 isotopes with 600 bins"),
        ("--csv-table groups", "no effect without --csv"),
        ("--energy 14", "yields of Pu241 up to 0.5 MeV"),
        ("--energy Fe56=1", "must be an actinide"),
        ("--energy Pu240=1", "add it with --isotope"),
        ("--energy 1 --energy 2", "--energy is given twice for all isotopes"),
        ("--energy U235=1 --energy 235U=2", "twice for U235"),
        ("--energy 1 --spectrum U238=fast", "both --energy and --spectrum are given for U238"),
        ("--scan 1,fast", "--scan has 'fast', but needs an energy in MeV"),
        ("--yields JENDL-5", "none of the installed libraries"),
        ("--yields table.csv", "is not an ENDF-6 tape"),
        ("--power-history table.csv", "table.csv, line 3"),
        ("--power-history table.csv --irradiation-days 3", "give one of them"),
        ("--power-history table.csv --csv table.csv --force", "is also an input"),
        ("posterior.h5 posterior.h5", "give one of them"),
        ("posterior.h5 --energy U235=29", r"posterior.h5: 29 MeV is outside(?!.*extrapolate)"),
    ],
)
def test_invalid_input_exits_with_code_2_and_writes_nothing(posterior_path, tmp_path, arguments, message):
    shutil.copy(posterior_path, tmp_path)
    (tmp_path / "table.csv").write_text("days,power\n300,1\n30,-1\n")
    process = run_in_process("summation", *arguments.split(), cwd=tmp_path, code=2)
    assert re.search(message, " ".join(process.stderr.split()))
    assert not (tmp_path / "summation.h5").exists()
