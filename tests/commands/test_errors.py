"""Invalid files and arguments give one error, and modify nothing."""

import resource
import shutil
import signal
import subprocess
import sys

import h5py
import numpy as np
import pytest

from nuctl import api

TABLE = "f235,f238,f239,f241,yield\n0.65,0.075,0.235,0.04,6.05\n0.5,0.075,0.355,0.07,5.7\n"


@pytest.fixture(scope="module")
def template_dataset_path(tmp_path_factory):
    return api.simulate(None, tmp_path_factory.mktemp("errors") / "dataset.h5")


@pytest.fixture
def dataset_path(template_dataset_path, tmp_path):
    return shutil.copy(template_dataset_path, tmp_path / "dataset.h5")


def build_value_edit(name, index, value):
    """Return a function that sets one element of the array `name` in an HDF5 file."""

    def edit_file(path):
        with h5py.File(path, "r+") as file:
            file[name][index] = value

    return edit_file


def build_array_edit(name, create_array):
    """Return a function that deletes the array `name` of an HDF5 file, and calls `create_array`."""

    def edit_file(path):
        with h5py.File(path, "r+") as file:
            del file[name]
            create_array(file, name)

    return edit_file


def build_attribute_edit(name, value):
    """Return a function that sets the attribute `name` of an HDF5 file, and deletes their checksum."""

    def edit_file(path):
        with h5py.File(path, "r+") as file:
            file.attrs[name] = value
            del file.attrs["attributes_crc32"]

    return edit_file


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda path: path.unlink(), "no such file"),
        (lambda path: path.write_bytes(path.read_bytes()[:100_000]), "is truncated"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"power_gw", b"power_kw")), "damaged"),
        (lambda path: path.write_text("counts\n1\n"), "not an HDF5 file"),
        (lambda path: h5py.File(path, "w").close(), "nuctl did not write it"),
        (build_attribute_edit("kind", "bands"), "is a nuctl bands file, but a dataset file is needed"),
        (build_attribute_edit("format_version", "3.0"), "upgrade nuctl"),
        (build_attribute_edit("settings", "{"), "not a JSON object"),
        (build_value_edit("counts", (5, 0, 3), np.nan), "'counts' at sample 5, detector 0, bin 3 is nan"),
        (
            build_value_edit("counts", (5, 0, 3), -1),
            "'counts' at sample 5, detector 0, bin 3 is -1.*negative",
        ),
        (build_value_edit("fission_fractions", (9, 0, 0), 0.1), "at sample 9, reactor 0 is .* must sum to 1"),
        (build_value_edit("livetime_s", (2, 0), 0), "'counts' at sample 2.*no live time"),
        (build_value_edit("priors/covariance", (25, 24), 5), "not positive definite"),
        (build_array_edit("power_gw", lambda file, name: None), "'power_gw' is missing"),
        (
            build_array_edit("counts", lambda file, name: file.create_dataset(name, (10**9, 1, 24), "f8")),
            "over the limit",
        ),
        (
            build_array_edit("counts", lambda file, name: file.create_dataset(name, (657, 1, 24), "f8")),
            "holds no data",
        ),
        (
            build_array_edit(
                "counts", lambda file, name: file.update({name: h5py.ExternalLink("x.h5", "x")})
            ),
            "file itself",
        ),
    ],
)
def test_corrupted_dataset_raises_input_error(dataset_path, tmp_path, corrupt_file, message):
    corrupt_file(dataset_path)
    with pytest.raises(api.InputError, match=rf"dataset\.h5: .*{message}"):
        api.decompose(dataset_path, tmp_path / "run", method="chi2")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("table", "covariance", "message"),
    [
        (TABLE.replace("5.7", "nan"), "1e-3,0\n0,1e-3", "table.csv, line 3: yield is 'nan'"),
        (
            TABLE.replace("0.5,", "0.4,"),
            "1e-3,0\n0,1e-3",
            "table.csv, line 3: the fission fractions sum to 0.9",
        ),
        (
            TABLE.replace("0.65,0.075,0.235,0.04", "65,7.5,23.5,4"),
            "1e-3,0\n0,1e-3",
            "line 2: .*look like percent",
        ),
        (
            TABLE.replace("6.05", "6.05e-43").replace("5.7", "5.7e-43"),
            "1e-3,0\n0,1e-3",
            "line 2: yield is 6.05e-43 .* look like cm2/fission",
        ),
        (TABLE, "1,0,0\n0,1,0\n0,0,1", "cov.csv: is 3 × 3, but .*table.csv has 2 rows"),
        (TABLE, "1e-3,5e-4\n0,1e-3", "cov.csv: is not symmetric at row 1, column 2"),
        (TABLE, "1e-3,2e-3\n2e-3,1e-3", "cov.csv: the covariance is not positive definite"),
    ],
)
def test_invalid_table_raises_input_error(tmp_path, table, covariance, message):
    (tmp_path / "table.csv").write_text(table)
    (tmp_path / "cov.csv").write_text(covariance)
    with pytest.raises(api.InputError, match=message):
        api.import_table(tmp_path / "table.csv", tmp_path / "dataset.h5", covariances=[tmp_path / "cov.csv"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["simulate"], "dataset.h5: already exists"),
        (["simulate", "-o", "part.h5", "--samples", "600:700"], "not a slice of the experiment's 0:657"),
        (["decompose", "--toys", "1000000000"], "from 2 to 100,000,000"),
        (["pretrain", "-o", "dataset.h5", "--force"], "dataset.h5: output path is also an input"),
        (["aggregate", "dataset.h5"], "dataset.h5: is a file, but a run directory"),
    ],
)
def test_invalid_arguments_print_one_line_and_modify_no_file(
    nuctl, dataset_path, tmp_path, arguments, message
):
    original_bytes = dataset_path.read_bytes()
    process = nuctl(*arguments, cwd=tmp_path, code=2)
    assert (process.stdout, len(process.stderr.splitlines())) == ("", 1)
    assert message in process.stderr
    assert list(tmp_path.iterdir()) == [dataset_path]
    assert dataset_path.read_bytes() == original_bytes


def test_failed_write_keeps_existing_file(dataset_path, tmp_path):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    original_bytes = dataset_path.read_bytes()
    command = [sys.executable, "-m", "nuctl", "simulate", "--force", "--seed", "1"]
    process = subprocess.run(
        command, cwd=tmp_path, preexec_fn=limit_file_size, capture_output=True, text=True
    )
    assert (process.returncode, process.stderr) == (
        1,
        "error: dataset.h5: cannot be written: file too large\n",
    )
    assert list(tmp_path.iterdir()) == [dataset_path]
    assert dataset_path.read_bytes() == original_bytes


def test_aggregate_rejects_empty_run_list(tmp_path):
    with pytest.raises(api.InputError, match="at least one run"):
        api.aggregate([], tmp_path / "bands.h5")
