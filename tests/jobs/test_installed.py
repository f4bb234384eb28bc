"""The wheel, installed outside the checkout: its file list, and a decomposition on SLURM with it."""

import csv
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from command_line import run_in_subprocess
from one_machine_slurm import run_slurm_program, wait_until

pytestmark = pytest.mark.xdist_group("installed")

CHECKOUT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("installed")
    for name in ("nuctl", "templates"):
        shutil.copytree(CHECKOUT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, source)
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", target]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    return target


def list_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(directory) for path in files}


def test_wheel_contains_every_source_file(installed):
    templates = {"slurm_templates" / path for path in list_files(CHECKOUT / "templates" / "slurm")}
    assert list_files(installed / "nuctl") == list_files(CHECKOUT / "nuctl") | templates


def test_slurm_bands_match_local_bands(slurm, installed, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(installed), prepend=":")
    code = "import nuctl.slurm_templates as templates; print(templates.__file__)"
    module_path = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert module_path.startswith(str(installed))

    def run_decompose(name, *options):
        (tmp_path / name).mkdir()
        run_in_subprocess(
            "decompose", "../dataset.h5", "--toys=1000", "--cores=1", *options, cwd=tmp_path / name
        )

    def read_bands(name):
        run_in_subprocess("aggregate", "--csv=bands.csv", "--force", "--no-figures", cwd=tmp_path / name)
        with (tmp_path / name / "bands.csv").open() as file:
            return list(csv.DictReader(file))

    run_in_subprocess("simulate", cwd=tmp_path)
    run_decompose("detached", "--cluster=slurm", "--detach")
    run_decompose("attached", "--cluster=slurm", "--shard-size=130", "--jobs=1")
    run_decompose("local")
    wait_until(lambda: not run_slurm_program("squeue", "--noheader"))
    assert (tmp_path / "detached" / "bands.h5").exists()

    local_rows = read_bands("local")
    assert len(local_rows) == 4 * 24
    for name in ("attached", "detached"):
        for expected, actual in zip(local_rows, read_bands(name), strict=True):
            for column in ("value", "sigma", "toy_mean"):
                assert float(actual[column]) == pytest.approx(
                    float(expected[column]), abs=0.01 * float(expected["sigma"])
                )
