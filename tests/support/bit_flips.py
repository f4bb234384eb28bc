"""Bit flips in a file of each kind, shared by the tests and benchmarks/corruption.py."""

import os
import pickle
import shutil
import signal
from collections import Counter
from pathlib import Path

import h5py
import numpy as np

import nuctl
from nuctl.formats.hdf5 import Format, describe_arrays, read_header

RELEASED_DIRECTORY = Path(__file__).resolve().parents[1] / "formats/released/3.0"
CPU_TIMEOUT_SECONDS = 10


def write_file_of_each_kind(output_directory):
    """Rewrite the smallest released file of each kind with the current writer. Return the paths by kind."""
    paths = {}
    for source in sorted(RELEASED_DIRECTORY.rglob("*.h5"), key=lambda path: (path.stat().st_size, path)):
        header = read_header(source)
        with h5py.File(source) as file:
            kind = "dataset of counts" if "transfer" in file and header.kind == "dataset" else header.kind
        if kind not in paths:
            paths[kind] = _rewrite_file(source, header, output_directory / f"{kind.replace(' ', '-')}.h5")
    return paths


def _rewrite_file(source, header, path):
    record = nuctl.load(source)
    if hasattr(record, "save"):
        return record.save(path)
    specs = {name: spec for name, (_, spec) in describe_arrays(source).items()}
    file_format = Format(header.kind, tuple(map(int, header.version.split("."))), specs)
    seed = header.attributes.get("seed")
    file_format.write(path, record.arrays, settings=header.settings, seed=seed and int(seed))
    return path


def draw_bit_indices(path, flip_count, seed):
    """Return `flip_count` distinct bit indices, uniform over the file."""
    return np.random.default_rng(seed).choice(8 * path.stat().st_size, flip_count, replace=False).tolist()


def count_flip_outcomes(path, bit_indices):
    """Flip one bit of a copy of `path` at a time, and count how often it is rejected, unchanged or changed.

    A read that exceeds CPU_TIMEOUT_SECONDS kills the process, so call this in a child process.
    """
    copy_path = shutil.copyfile(path, path.with_suffix(".flipped.h5"))
    readers = {read: pickle.dumps(read(copy_path)) for read in (nuctl.load, nuctl.info)}
    outcomes = Counter(rejected=0, unchanged=0, changed=0)
    for bit_index in bit_indices:
        _flip_bit(copy_path, bit_index)
        signal.setitimer(signal.ITIMER_VIRTUAL, CPU_TIMEOUT_SECONDS)
        try:
            is_equal = all(pickle.dumps(read(copy_path)) == expected for read, expected in readers.items())
            outcomes["unchanged" if is_equal else "changed"] += 1
        except nuctl.InputError:
            outcomes["rejected"] += 1
        except Exception as error:
            error.add_note(f"bit {bit_index} of {path.name} was flipped")
            raise
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            _flip_bit(copy_path, bit_index)
    return outcomes


def _flip_bit(path, bit_index):
    with path.open("rb+", buffering=0) as stream:
        (byte,) = os.pread(stream.fileno(), 1, bit_index // 8)
        os.pwrite(stream.fileno(), bytes([byte ^ (1 << bit_index % 8)]), bit_index // 8)
