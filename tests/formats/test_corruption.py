"""Corrupt HDF5 files are rejected, and copied or edited ones load. See also benchmarks/corruption.py."""

import json
import pickle
import re
import shutil
import signal
import subprocess
from collections import Counter

import h5py
import numpy as np
import pytest
from bit_flips import RELEASED_DIRECTORY, count_flip_outcomes, draw_bit_indices, write_file_of_each_kind

import nuctl
from nuctl.formats.global_heap import HeapValidatingReader
from nuctl.formats.hdf5 import ArraySpec, Format
from nuctl.jobs.processes import open_process_pool
from nuctl.workflows.loading import READERS

pytestmark = pytest.mark.xdist_group("corruption")
EXAMPLE_FORMAT = Format(
    "example",
    (1, 0),
    {
        "group/scalar": ArraySpec("", "1", "A scalar"),
        "flag": ArraySpec("", "1", "A boolean"),
        "values": ArraySpec("row", "MeV", "A short array"),
        "names": ArraySpec("row", "text", "Strings"),
        "name": ArraySpec("", "text", "One string"),
        "empty": ArraySpec("column", "text", "No strings"),
    },
)
EXAMPLE_ARRAYS = {
    "group/scalar": 6.128,
    "flag": True,
    "values": [1.25, 2.5, 3.75],
    "names": ["near", "", "σ far"],
    "name": "Pu239",
    "empty": [],
}


@pytest.fixture
def example_path(tmp_path):
    EXAMPLE_FORMAT.write(tmp_path / "example.h5", EXAMPLE_ARRAYS, settings={"bins": 24}, seed=7)
    return tmp_path / "example.h5"


@pytest.fixture(scope="module")
def paths_by_kind(tmp_path_factory):
    return write_file_of_each_kind(tmp_path_factory.mktemp("kinds"))


@pytest.fixture(scope="module")
def count_outcomes_in_child():
    """Call `count_flip_outcomes` in a child process, so that an infinite loop fails only the test."""
    with open_process_pool(1) as pool:
        yield lambda path, bit_indices: pool.submit(count_flip_outcomes, path, bit_indices).result()


@pytest.mark.slow
def test_random_bit_flips_change_no_value(paths_by_kind, count_outcomes_in_child):
    assert paths_by_kind.keys() >= READERS.keys() | {"dataset of counts", "run", "shard"}
    outcomes = Counter()
    for path in paths_by_kind.values():
        outcomes.update(count_outcomes_in_child(path, draw_bit_indices(path, 5, seed=0)))
    assert outcomes["changed"] == 0
    assert outcomes["rejected"] > outcomes["unchanged"] > 0


@pytest.mark.parametrize(
    "stored_bytes",
    [np.float64(6.128).tobytes(), np.float64(2.5).tobytes(), b"near", b"Pu239", b'"bins": 24', b"MeV"],
)
def test_bit_flip_in_each_type_of_value_is_rejected(example_path, stored_bytes):
    content = bytearray(example_path.read_bytes())
    assert content.count(stored_bytes) == 1
    content[content.index(stored_bytes) + len(stored_bytes) - 1] ^= 1
    example_path.write_bytes(content)
    with pytest.raises(nuctl.InputError, match=r"example\.h5: .*damaged"):
        nuctl.load(example_path)


@pytest.mark.slow
def test_corrupt_heap_sizes_do_not_hang_in_a_file_without_checksums(tmp_path, count_outcomes_in_child):
    path = shutil.copy(RELEASED_DIRECTORY / "spectra.h5", tmp_path / "spectra.h5")
    content = path.read_bytes()
    collection_size_offset, object_size_offset = content.index(b"GCOL") + 8, content.index(b"GCOL") + 24
    bit_indices = [
        8 * offset + bit for offset in (collection_size_offset, object_size_offset) for bit in range(64)
    ]
    assert count_outcomes_in_child(path, bit_indices)["rejected"] == len(bit_indices)


def test_interrupt_during_any_read_is_not_reported_as_damage(example_path, monkeypatch):
    read_count, interrupted_index, readinto = 0, -1, HeapValidatingReader.readinto

    def interrupt_read(stream, buffer):
        nonlocal read_count
        read_count += 1
        if read_count - 1 == interrupted_index:
            signal.default_int_handler(signal.SIGINT, None)
        return readinto(stream, buffer)

    monkeypatch.setattr(HeapValidatingReader, "readinto", interrupt_read)
    for read in (nuctl.info, EXAMPLE_FORMAT.is_valid_file):
        read_count, interrupted_index = 0, -1
        read(example_path)
        assert read_count > 10
        for interrupted_index in range(read_count):  # noqa: B007  (`interrupt_read` uses it)
            read_count = 0
            with pytest.raises(KeyboardInterrupt):
                read(example_path)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--filter=GZIP=4", "--latest"], ["--filter=NONE", "--layout=CONTI"]])
def test_h5repack_copy_loads_the_same_record(paths_by_kind, example_path, tmp_path, skip_or_fail, flags):
    if not shutil.which("h5repack"):
        skip_or_fail("h5repack is not installed")
    copy_path = tmp_path / "copy.h5"
    kinds = ["dataset of counts", "summation"] if flags else paths_by_kind
    for path in (example_path, *(paths_by_kind[kind] for kind in kinds)):
        shutil.copy(path, copy_path)
        expected = pickle.dumps(nuctl.load(copy_path))
        subprocess.run(["h5repack", *flags, path, copy_path], check=True)
        assert pickle.dumps(nuctl.load(copy_path)) == expected, path.name


def test_h5py_reads_plain_strings_and_scalars(example_path):
    with h5py.File(example_path) as file:
        assert (file.attrs["kind"], file.attrs["seed"], file["values"].attrs["unit"]) == ("example", 7, "MeV")
        assert json.loads(file.attrs["settings"]) == {"bins": 24}
        assert file["names"].asstr()[()].tolist() == EXAMPLE_ARRAYS["names"]
        assert (file["group/scalar"].shape, file["group/scalar"][()], file["flag"][()]) == ((), 6.128, True)


def test_h5py_may_edit_numbers_and_add_attributes(example_path):
    with h5py.File(example_path, "r+") as file:
        file["group/scalar"][()], file["values"][1], file.attrs["note"] = 6.5, -1, "checked"
    record = nuctl.load(example_path)
    assert (record["group/scalar"], record["values"].tolist()) == (6.5, [1.25, -1, 3.75])


def test_edited_text_loads_once_its_checksum_is_deleted(example_path):
    with h5py.File(example_path, "r+") as file:
        file.attrs["settings"], file["names"][0] = '{"bins": 12}', "hall 1"
    for key, checksum_name in (("/", "attributes_crc32"), ("names", "text_crc32")):
        with pytest.raises(nuctl.InputError, match=f"delete the attribute '{checksum_name}'"):
            nuctl.load(example_path)
        with h5py.File(example_path, "r+") as file:
            del file[key].attrs[checksum_name]
    record = nuctl.load(example_path)
    assert (record.settings, record["names"][0]) == ({"bins": 12}, "hall 1")


@pytest.mark.slow
def test_corrupt_index_of_a_large_group_does_not_crash_hdf5(paths_by_kind, monkeypatch):
    monkeypatch.setenv("MALLOC_PERTURB_", "85")  # glibc fills new memory, so freeing an unset pointer crashes
    path = paths_by_kind["yield folds"]
    block_offsets = [match.start() for match in re.finditer(b"FHDB|BTLF", path.read_bytes())]
    with open_process_pool(1) as pool:
        outcomes = pool.submit(count_flip_outcomes, path, [8 * (offset + 20) for offset in block_offsets])
        assert outcomes.result()["rejected"] == len(block_offsets) > 0
