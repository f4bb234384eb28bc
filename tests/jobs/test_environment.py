"""Behaviour with an unwritable stdout and with non-default Keras settings."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def run_with_stdout(arguments, stdout):
    command = [sys.executable, "-m", "nuctl", *arguments]
    process = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True)
    os.close(stdout)
    return process.returncode, process.stderr


PRINTING_COMMANDS = [
    ["site"],
    ["--help"],
    ["info", Path(__file__).parents[1] / "formats/released/1.0/bands.h5"],
]


@pytest.mark.slow
@pytest.mark.parametrize("arguments", PRINTING_COMMANDS)
def test_full_disk_on_stdout_gives_one_error(skip_or_fail, arguments):
    if sys.platform != "linux":
        skip_or_fail("there is no /dev/full")
    expected_stderr = "error: standard output: cannot be written: no space left on device\n"
    assert run_with_stdout(arguments, os.open("/dev/full", os.O_WRONLY)) == (1, expected_stderr)


@pytest.mark.slow
@pytest.mark.parametrize("arguments", PRINTING_COMMANDS)
def test_broken_pipe_exits_without_output(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    assert run_with_stdout(arguments, writer) == (141, "")


@pytest.mark.slow
@pytest.mark.xdist_group("tensorflow")
def test_use_single_precision_restores_keras_settings(request):
    from nuctl.backend import keras, use_single_precision

    def get_dtypes():
        return keras.layers.Dense(1).compute_dtype, keras.optimizers.Adam().variables[1].dtype

    request.addfinalizer(
        lambda: (keras.config.set_floatx("float32"), keras.config.set_dtype_policy("float32"))
    )
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("mixed_float16")
    assert use_single_precision()(get_dtypes)() == ("float32", "float32")
    assert get_dtypes() == ("float16", "float64")
