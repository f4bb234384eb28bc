"""Tapes in archives and directories, and what MF1 states about their target and projectile."""

import gzip
import shutil
import zipfile

import numpy as np
import pytest

from nuctl.errors import InputError
from nuctl.formats import endf6
from nuctl.formats.archives import read_documents
from nuctl.formats.endf6_writer import Material, write_yields
from nuctl.nuclear.decay_schemes import parse_product_decays, read_decay_schemes
from nuctl.nuclear.libraries import read_library
from nuctl.nuclear.nuclides import TARGETS
from nuctl.nuclear.tapes import find_tape
from nuctl.summation.libraries import read_libraries
from nuctl.yields.model.physics import read_models

U235 = TARGETS["U235"]
PRODUCTS = np.array([38095, 54139])


@pytest.fixture(scope="module")
def cases(reference_data):
    return reference_data.parent / "cases"


def write_tape(path, *, sublibrary=11, level=0, isomer=0, light_yield=1.0):
    """Write thermal yields of two products of U235, with JEFF-3.1.1's MAT."""
    values = np.array([light_yield, 2 - light_yield])
    lists = {454: [endf6.YieldList(0.0253, PRODUCTS, 0 * values, values, values / 10)]}
    write_yields(path, lists, Material("U", 92235, 3542, 233.0, level, isomer))
    lines = path.read_text().splitlines()
    lines[3] = f"{lines[3][:44]}{sublibrary:11d}{lines[3][55:]}"
    path.write_text("\n".join(lines))
    return path


def read_decays(path):
    return [decay for _, decay in parse_product_decays(read_documents(path))]


@pytest.mark.parametrize(
    ("sublibrary", "kind"),
    [(10011, "proton-induced"), (1, "photofission"), (5, "spontaneous"), (20041, "another projectile")],
)
def test_yields_of_other_projectiles_are_rejected(tmp_path, sublibrary, kind):
    path = write_tape(tmp_path / "other.endf", sublibrary=sublibrary)
    for read in (lambda: read_libraries([path]), lambda: read_models([path], U235)):
        with pytest.raises(InputError, match=f"other.endf, line .* U235 are for {kind}.*NSUB = {sublibrary}"):
            read()


def test_tape_without_mf1_is_read_as_neutrons_on_the_ground_state(tmp_path):
    path = write_tape(tmp_path / "tape", sublibrary=10011, isomer=1)
    path.write_text("\n".join(line for line in path.read_text().splitlines() if line[70:72] != " 1"))
    library = read_library(path, U235)
    assert library.target_state == (0, 0)
    assert library.independent.tolist() == [[1, 1]]


def test_neutron_yields_of_the_ground_state_are_selected_from_a_directory(tmp_path):
    write_tape(tmp_path / "a-sfy.endf", sublibrary=5, light_yield=0.9)
    write_tape(tmp_path / "b-nfy.endf", light_yield=0.8)
    write_tape(tmp_path / "c-nfy-isomer.endf", level=1, isomer=1, light_yield=0.7)
    assert read_library(tmp_path, U235).independent.tolist() == [[0.8, 1.2]]


def test_target_state_comes_from_mf1(tmp_path):
    assert read_library(write_tape(tmp_path / "ground.endf"), U235).target_state == (0, 0)
    isomer_path = write_tape(tmp_path / "isomer.endf", level=2, isomer=1)
    assert read_library(isomer_path, U235).target_state == (2, 1)
    with pytest.raises(InputError, match=r"isomer.endf: has yields of an isomer of U235 \(LISO = 1"):
        read_libraries([isomer_path])


@pytest.mark.slow
def test_jeff_311_describes_the_ground_state():
    library = read_library(find_tape("JEFF-3.1.1", "nfpy")[1], U235)
    assert (library.material, library.target_state) == (3542, (0, 0))


def test_archive_and_directory_with_a_readme_equal_their_tape(cases, tmp_path):
    tape = cases / "archive-with-readme/rb92.endf"
    (tmp_path / "decay/rubidium").mkdir(parents=True)
    (tmp_path / "decay/README.txt").write_text("The decay sublibrary\n")
    (tmp_path / "decay/rubidium/rb92.endf.gz").write_bytes(gzip.compress(tape.read_bytes()))
    (expected,) = read_decays(tape)
    for path in (tape.with_name("decay.zip"), tmp_path / "decay"):
        (actual,) = read_decays(path)
        assert (actual.heat_ev, actual.lines.tolist()) == (expected.heat_ev, expected.lines.tolist())


@pytest.mark.parametrize(
    ("member_name", "get_text", "message"),
    [
        ("rb93.endf", lambda text: "<html>Not found</html>", "rb93.endf: is not an ENDF-6 tape"),
        ("rb93.dat", lambda text: text[:170], "rb93.dat: is not an ENDF-6 tape"),
        ("copy.endf", lambda text: text, "copy.endf, line 2 .*: repeats Rb-92 of .*rb92.endf"),
    ],
)
def test_damaged_or_repeated_member_is_not_skipped(cases, tmp_path, member_name, get_text, message):
    path = shutil.copyfile(cases / "archive-with-readme/decay.zip", tmp_path / "decay.zip")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(member_name, get_text((cases / "archive-with-readme/rb92.endf").read_text()))
    with pytest.raises(InputError, match=message):
        read_decays(path)


def test_archive_without_a_tape_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "empty.zip", "w") as archive:
        for name in ("README.txt", "CHANGELOG.txt"):
            archive.writestr(name, "No tape")
    with pytest.raises(InputError, match=r"empty\.zip, README\.txt: is not an ENDF-6 tape, nor"):
        read_decays(tmp_path / "empty.zip")


def test_tape_that_supplies_nothing_is_rejected(cases, tmp_path):
    with pytest.raises(InputError, match=r"partial\.endf: would have no effect"):
        read_decay_schemes([cases / f"decay-energy-deficit/{name}.endf" for name in ("complete", "partial")])
    with pytest.raises(InputError, match=r"b\.endf: would have no effect"):
        read_libraries([write_tape(tmp_path / "a.endf"), write_tape(tmp_path / "b.endf")])


@pytest.mark.parametrize(("spectrum_flag", "table_flag"), [(0, 1), (1, 0), (1, 1)])
def test_continuum_covariance_is_skipped(cases, tmp_path, spectrum_flag, table_flag):
    lines = (cases / "decay-continuum-covariance/covariance.endf").read_text().splitlines()
    for index, flag in ((6, spectrum_flag), (8, table_flag)):  # LCOV is field L2 of either head
        lines[index] = f"{lines[index][:33]}{flag:11d}{lines[index][44:]}"
    (tmp_path / "tape.endf").write_text("\n".join(lines))
    (actual,), (expected,) = map(
        read_decays, (tmp_path / "tape.endf", cases / "decay-continuum-covariance/plain.endf")
    )
    assert len(expected.lines) == 2
    assert (actual.beta_ev, actual.lines.tolist()) == (expected.beta_ev, expected.lines.tolist())
