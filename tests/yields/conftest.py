"""Fixtures that run the commands of docs/yields.md once per session."""

import shlex
from pathlib import Path

import pytest
from command_line import list_code_blocks

from nuctl import load
from nuctl.nuclear.nuclides import TARGETS

TUTORIAL_PATH = Path(__file__).resolve().parents[2] / "docs" / "yields.md"


@pytest.fixture(scope="session")
def data_directory(reference_data):
    return reference_data / "yields"


@pytest.fixture(scope="session")
def u235():
    return TARGETS["U235"]


@pytest.fixture(scope="session")
def list_tutorial_blocks():
    """Return a function that lists the tutorial's code blocks in one language."""
    return lambda language: list_code_blocks(TUTORIAL_PATH.read_text(), language)


@pytest.fixture(scope="session")
def run_tutorial_block(nuctl, list_tutorial_blocks):
    """Return a function that runs, on one core, the tutorial's first shell block that contains `text`."""

    def run_block(text, working_directory, *extra_arguments, code=0):
        """Run each command of the block, and return the completed process of the last."""
        block = next(block for block in list_tutorial_blocks("sh") if text in block)
        for line in block.replace("\\\n", " ").splitlines():
            arguments = shlex.split(line)[1:]
            if arguments[1] in ("fit", "validate"):
                arguments += ["--cores", 1]
            process = nuctl(*arguments, *extra_arguments, cwd=working_directory, code=code)
        return process

    return run_block


@pytest.fixture(scope="session")
def first_run(run_tutorial_block, tmp_path_factory):
    """Return the output directory of the tutorial's first run, which uses only built-in data."""
    output_directory = tmp_path_factory.mktemp("first_run")
    run_tutorial_block("pretrain -o prior.h5", output_directory)
    return output_directory


@pytest.fixture(scope="session")
def real_run(run_tutorial_block, data_directory, tmp_path_factory):
    """Return the output directory of the tutorial's fit to GEF, JENDL-5 and EXFOR, with default chains."""
    output_directory = tmp_path_factory.mktemp("real_run")
    input_names = ["gef/gef2016_U235.csv", "evaluated/jendl5_U235.endf.gz", "decay/jendl5_branches.csv"]
    for name in (*input_names, "exfor/u235_entries.tar.gz"):
        (output_directory / Path(name).name).symlink_to(data_directory / name)
    run_tutorial_block("-o gef.h5", output_directory)
    process = run_tutorial_block("-o evaluation.h5", output_directory)
    (output_directory / "stdout.txt").write_text(process.stdout)
    return output_directory


@pytest.fixture(scope="session")
def builtin_posterior(first_run):
    return load(first_run / "posterior.h5")


@pytest.fixture(scope="session")
def exfor_posterior(real_run):
    return load(real_run / "evaluation.h5")
