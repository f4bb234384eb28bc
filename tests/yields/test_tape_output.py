"""The target's state on the tapes that `predict` writes, and the count of random tapes."""

import gzip
from dataclasses import replace

import endf
import pytest

from nuctl.errors import InputError
from nuctl.yields.inputs import Inputs, build_evaluation
from nuctl.yields.pretraining import read_prior
from nuctl.yields.results.posterior import read_posterior


@pytest.fixture(scope="module")
def prior_path(checkout):
    return checkout / "tests/formats/released/1.0/yields/prior.h5"


@pytest.fixture
def write_library(reference_data, tmp_path):
    """Return a function that writes a U235 tape with MAT 3542 and the given LIS and LISO."""
    tape_path = reference_data.parent / "cases/tape-material-number/u235.endf.gz"
    lines = gzip.decompress(tape_path.read_bytes()).decode().splitlines()

    def write_tape(level, isomer):
        state_line = f"{lines[2][:22]}{level:11d}{isomer:11d}{lines[2][44:]}"
        (path := tmp_path / f"u235-{isomer}.endf").write_text("\n".join([*lines[:2], state_line, *lines[3:]]))
        return path

    return write_tape


@pytest.mark.slow
@pytest.mark.parametrize(("level", "isomer", "name"), [(0, 0, "92-U -235"), (2, 1, "92-U -235M")])
def test_written_tape_has_the_state_of_the_library(
    nuctl, prior_path, write_library, tmp_path, level, isomer, name
):
    posterior = read_posterior(prior_path.with_name("posterior.h5"))
    fitted = build_evaluation(
        read_prior(prior_path).pretrained, Inputs(evaluated=[write_library(level, isomer)])
    )
    evaluation = replace(posterior.evaluation, material=fitted.material, target_state=fitted.target_state)
    replace(posterior, evaluation=evaluation).save(tmp_path / "posterior.h5")
    nuctl("yields", "predict", "posterior.h5", "--energy", "thermal", "--endf", "out.endf", cwd=tmp_path)
    material = endf.Material(tmp_path / "out.endf")
    header = material[1, 451]
    assert (material.MAT, header["LIS"], header["LISO"], header["ZSYMAM"].strip()) == (
        3542,
        level,
        isomer,
        name,
    )


def test_libraries_of_different_target_states_are_rejected(prior_path, write_library):
    inputs = Inputs(evaluated=[write_library(0, 0), write_library(1, 1)])
    with pytest.raises(
        InputError, match=r"u235-1\.endf: has LISO = 1 for U235, but u235-0\.endf has LISO = 0"
    ):
        build_evaluation(read_prior(prior_path).pretrained, inputs)


def test_zero_random_tapes_is_rejected(nuctl, prior_path, tmp_path):
    arguments = prior_path.with_name("posterior.h5"), "--energy", "thermal", "--random-tapes", 0
    assert "--random-tapes is 0" in nuctl("yields", "predict", *arguments, cwd=tmp_path, code=2).stderr
    assert not any(tmp_path.iterdir())
