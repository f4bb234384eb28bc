"""No command replaces one of its inputs, even with --force, and an InputError modifies no file."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer
from command_line import run_in_process

from nuctl import InputError, NuctlError, api
from nuctl.cli import app

RUN_FILES = "run/run.h5 run/jobs/request.json run/shards/0-20.h5"
CONFIG_FILES = "e.toml prior.csv"
RECORDS = "--history records/history.csv --counts records/counts.csv --livetime records/livetime.csv"
# The command line, its input files, and its output flags. The files a and b are not valid as any input, so
# they can only be the first that a command opens.
COMMAND_CASES = [
    ("simulate -c e.toml --set flux_model.table=a", f"{CONFIG_FILES} a", "-o"),
    ("import a --covariance b -c e.toml", f"a {CONFIG_FILES}", "-o"),
    ("import evolution.csv --covariance a", "evolution.csv a", "-o"),
    ("import evolution.csv --relative-covariance a", "a", "-o"),
    ("import --spectra a --response b -c e.toml", f"a b {CONFIG_FILES}", "-o"),
    ("import --spectra prior.csv --isotope U235 --covariance a", "prior.csv a", "-o"),
    ("import --spectra prior.csv --isotope U235 --smearing a", "a", "-o"),
    (f"import {RECORDS} -c e.toml", f"{' '.join(RECORDS.split()[1::2])} {CONFIG_FILES}", "-o"),
    ("import --history records/history.csv --counts a.root -c e.toml", "a.root", "-o"),
    ("pretrain dataset.h5", "dataset.h5", "-o"),
    (
        "decompose dataset.h5 -c e.toml --tuning a --site site.toml --detach -o new",
        f"dataset.h5 a site.toml {CONFIG_FILES}",
        "--bands",
    ),
    ("decompose dataset.h5 -c e.toml --method chi2", f"dataset.h5 {CONFIG_FILES}", "-o"),
    ("decompose dataset.h5 --update run --site site.toml --detach -o new", RUN_FILES, "--bands"),
    ("decompose dataset.h5 --site site.toml --detach", "tuning.h5", "--bands"),
    ("decompose dataset.h5 --method chi2 --site site.toml --detach", RUN_FILES, "--bands"),
    ("aggregate run -o new.h5", RUN_FILES, "-o --csv"),
    ("run -c e.toml --site site.toml -o new", f"{CONFIG_FILES} site.toml", "-o --csv"),
    ("run --method chi2", RUN_FILES, "--csv"),
    ("analyse bands.h5", "bands.h5", "--csv --covariance"),
    ("analyse bands.h5 --model a", "a", "--csv --covariance"),
    ("analyse run", RUN_FILES, "--csv --covariance"),
    ("report bands.h5", "bands.h5", "-o"),
    ("export bands.h5", "bands.h5", "-o"),
    ("export dataset.h5", "dataset.h5 prior.csv", "-o"),
    ("hypotheses dataset.h5 -c e.toml --site site.toml", f"dataset.h5 site.toml {CONFIG_FILES}", "-o --csv"),
    ("hypotheses dataset.h5 --model a", "a", "-o --csv"),
    ("predict bands.h5 e.toml", f"bands.h5 {CONFIG_FILES}", "-o --csv"),
    ("predict run dataset.h5", f"dataset.h5 {RUN_FILES}", "-o --csv"),
    ("forecast dataset.h5 -c e.toml", f"dataset.h5 {CONFIG_FILES}", "-o --csv"),
    ("forecast --vary reactors.fuel_table=a,b", "a b", "-o --csv"),
    ("forecast --vary priors.U238.spectra=a", "a", "-o --csv"),
    ("monitor dataset.h5 --spectra bands.h5", "dataset.h5 bands.h5", "-o --csv"),
    ("oscillate dataset.h5 --free sin2_2theta13 --spectra bands.h5", "dataset.h5 bands.h5", "-o --csv"),
    ("summation posterior.h5", "posterior.h5", "-o --csv"),
    *(
        (f"summation {flag} a", "a", "-o")
        for flag in ("--yields", "--decay", "--power-history", "--spectrum")
    ),
    ("yields pretrain --model a", "a", "-o"),
    ("yields import a b", "a", "--csv"),
    *(
        (f"yields fit prior.h5 {flag} a", "a", "-o")
        for flag in ("--evaluated", "--measured", "--decay", "--neutrons")
    ),
    ("yields fit prior.h5 --site site.toml", "prior.h5 site.toml", "-o"),
    ("yields validate prior.h5 --evaluated a --site site.toml", "prior.h5 a site.toml", "--csv"),
    ("yields predict posterior.h5 --spectrum a", "posterior.h5 a", "-o --csv --sums-csv --endf"),
    ("yields predict posterior.h5 --energy thermal --compare a --figures new", "a", "--csv"),
    ("yields predict posterior.h5 --energy thermal --endf tape", "posterior.h5", "--correlations"),
    ("yields predict posterior.h5 --energy thermal --random-tapes 1", "posterior.h5", "--tape-folder"),
    ("yields experiments posterior.h5", "posterior.h5", "--csv --points-csv"),
]
COLLISION_PATTERN = "is also an input|is a file, but a directory is needed"
ROOT_COMMAND = typer.main.get_command(app)


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory, checkout):
    directory = tmp_path_factory.mktemp("inputs")
    for name in ("a", "b", "a.root", "tuning.h5"):
        (directory / name).write_text(f"the file {name}\n")
    (directory / "site.toml").write_text('partition = "main"\n')
    (directory / "prior.csv").write_text("e_low_mev,e_high_mev,value,sigma\n2,4,1.45,0.1\n")
    (directory / "e.toml").write_text(
        "sampling.samples = 73\nbinning.bins = 3\npriors.U235.measurement = 'prior.csv'\n"
    )
    (directory / "evolution.csv").write_text("f235,f238,f239,f241,yield\n0.6,0.08,0.27,0.05,5.9\n")
    for name in ("prior.h5", "posterior.h5"):
        shutil.copy(checkout / "tests/formats/released/2.0/yields" / name, directory)
    api.run(directory / "e.toml", directory, method="chi2", toys=20, figures=False)
    api.export(directory / "dataset.h5", directory / "records")
    return directory


def snapshot_directory(directory):
    """Return every path below `directory`, with the bytes of each file."""
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def assert_rejected(line, message):
    """Assert that the command `line` exits with code 2 and `message` and modifies no file."""
    snapshot = snapshot_directory(Path())
    stderr = run_in_process(*shlex.split(line), cwd=".", code=2).stderr
    assert re.search(message, stderr), f"{line}: {stderr}"
    assert snapshot_directory(Path()) == snapshot, line


@pytest.mark.parametrize(("line", "inputs", "outputs"), COMMAND_CASES, ids=[row[0] for row in COMMAND_CASES])
def test_every_input_is_rejected_as_every_output(input_directory, monkeypatch, line, inputs, outputs):
    monkeypatch.chdir(input_directory)
    for name in inputs.split():
        assert Path(name).is_file()
        for option in outputs.split():
            assert_rejected(f"{line} --force {option} ../{input_directory.name}/{name}", COLLISION_PATTERN)


def test_command_table_covers_all_writing_commands():
    commands = ROOT_COMMAND.commands | {
        f"yields {name}": command for name, command in ROOT_COMMAND.commands["yields"].commands.items()
    }
    writing_commands = {
        name for name, command in commands.items() if any(param.name == "force" for param in command.params)
    }
    listed_commands = {
        name for name in writing_commands for line, *_ in COMMAND_CASES if f"{line} ".startswith(f"{name} ")
    }
    assert writing_commands - listed_commands == {"config"}  # which reads nothing


@pytest.mark.parametrize(
    ("copy_spec", "line"),
    [
        ("bands.h5:out/spectra.root", "export out/spectra.root -o out"),
        ("dataset.h5:out/counts.csv", "export out/counts.csv -o out"),
        ("dataset.h5:out/run.h5", "decompose out/run.h5 -o out"),
        ("e.toml:out/bands.h5", "run -c out/bands.h5 -o out"),
        ("bands.h5:out/spectra.png", "report out/spectra.png --figures out"),
    ],
)
def test_input_inside_output_directory_is_not_overwritten(
    input_directory, tmp_path, monkeypatch, copy_spec, line
):
    monkeypatch.chdir(tmp_path)
    source, name = copy_spec.split(":")
    Path("out").mkdir()
    shutil.copy(input_directory / source, name)
    assert_rejected(f"{line} --force", "is also an input")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --set detectors.protons=1e20 --method chi2", "at least 10 are needed"),
        ("run --set detectors.protons=1e20 -o new/deeper", "at least 10 are needed"),
        ("run --toys 1", "from 2"),
        ("run --seed 1 --method mcmc --toys 20", "100 draws"),
        ("run --seed 1 --method chi2 --toys 200000 --shard-size 1", "limit of 100,000 shards"),
        ("run --method chi2 --toys 200000 --shard-size 1 -o new/deeper", "limit of 100,000 shards"),
        ("hypotheses --csv hypotheses-toys/trial.h5", "is also an input"),
        ("simulate --set priors.U235.measurement=a", "no header line"),
        ("import a --covariance b", "no header line"),
        ("import --spectra a", "no header line"),
        ("pretrain a", "not an HDF5 file"),
        ("decompose --set priors.U238.measurement=a", "no header line"),
        ("decompose --tuning a -o new", "not an HDF5 file"),
        ("aggregate --unfold --csv a", "nothing to unfold"),
        ("aggregate --csv bands.h5/table.csv", "is also an input"),
        ("aggregate -o a/new.h5", "a: is a file, but a directory is needed"),
        ("analyse --fuel 1,1,1,1 --csv a", "fuel"),
        ("report dataset.h5 --figures new", "dataset"),
        ("export run/run.h5", "summation or dataset file is needed"),
        ("summation --power-history a --csv b", "no header line"),
        ("yields pretrain --model a -o b", "a: "),
        ("yields fit a -o new.h5", "not an HDF5 file"),
        ("yields validate b --csv a", "not an HDF5 file"),
        ("yields predict posterior.h5 --energy 500 --csv a --figures new", "500"),
    ],
)
def test_input_error_modifies_no_file(input_directory, monkeypatch, line, message):
    monkeypatch.chdir(input_directory)
    assert_rejected(f"{line} --force", message)


def test_error_after_first_write_has_exit_code_1(input_directory, tmp_path):
    (tmp_path / "bands-figures/spectra.png").mkdir(parents=True)
    with pytest.raises(NuctlError, match="is a directory") as error_info:
        api.aggregate(input_directory / "run", tmp_path / "bands.h5", force=True)
    assert error_info.value.exit_code == 1


def test_bands_can_be_written_inside_run_directory(input_directory, tmp_path):
    run = shutil.copytree(input_directory / "run", tmp_path / "run")
    for force in (False, True):
        api.aggregate(run, run / "bands.h5", figures=False, force=force)
    assert api.load(run / "bands.h5").quality.toys == 20


def test_scan_in_worker_processes_does_not_replace_its_input(tmp_path):
    fuel_table = tmp_path / "fuel.csv"
    fuel_table.write_text(text := "days,f235,f238,f239,f241\n0,0.7,0.08,0.18,0.04\n600,0.4,0.08,0.4,0.12\n")
    vary = {"reactors.fuel_table": [fuel_table], "detectors.protons": [1e28 * n for n in range(1, 101)]}
    with pytest.raises(InputError, match="is also an input"):
        api.forecast(None, tmp_path / "forecast.h5", vary=vary, cores=2, csv=fuel_table, force=True)
    assert snapshot_directory(tmp_path) == {fuel_table: text.encode()}


def test_hard_link_to_input_is_rejected_as_output(input_directory, tmp_path):
    bands_path = shutil.copy(input_directory / "bands.h5", tmp_path)
    (tmp_path / "link.csv").hardlink_to(bands_path)
    with pytest.raises(InputError, match="is also an input"):
        api.analyse(bands_path, csv=tmp_path / "link.csv", force=True)
