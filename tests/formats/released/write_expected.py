"""Record what the installed nuctl reads from stored files: `python write_expected.py DIRECTORY`.

It writes DIRECTORY/checksums.csv, which test_released_numbers.py compares with the current code.
"""

import contextlib
import sys
import tempfile
import zlib
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

import nuctl


def list_sources(directory):
    """Return the relative paths of all files and of all run directories."""
    paths = [*directory.rglob("*.h5"), *(path.parent for path in directory.rglob("run.h5"))]
    return sorted(path.relative_to(directory).as_posix() for path in paths)


def read_arrays(path):
    """Return all arrays of an HDF5 file by key, without using nuctl."""
    with h5py.File(path) as file:
        keys = []
        file.visit(keys.append)
        datasets = {key: file[key] for key in keys if isinstance(file[key], h5py.Dataset)}
        return {key: np.asarray(dataset[()]) for key, dataset in datasets.items()}


def compute_results(directory, source):
    with contextlib.chdir(directory):  # a run of format 1.0 names its dataset after the path passed to `load`
        return extract_results(nuctl.load(source), nuctl.api.info(source).attributes["nuctl_version"])


def extract_results(record, release):
    """Return the columns of the record's tables, and for a file of 0.1.0 its arrays after migration."""
    results = {}
    if hasattr(record, "to_dataframe"):
        results |= {f"table: {name}": column for name, column in record.to_dataframe().items()}
    if hasattr(record, "predict"):
        results |= {f"predict: {name}": column for name, column in record.predict([0.3]).table.items()}
    if hasattr(record, "save") and release == "0.1.0":
        with tempfile.TemporaryDirectory() as temporary_directory:
            arrays = read_arrays(record.save(Path(temporary_directory, "migrated.h5")))
        results |= {f"saved: {key}": array for key, array in arrays.items()}
    return results


def compute_checksums(values):
    """Return the size, the norm and a projection that depends on the order. For text, both are CRC-32."""
    values = np.ravel(values)
    if values.dtype.kind not in "biuf":
        crc = zlib.crc32(repr(values.tolist()).encode())
        return values.size, crc, crc
    values = np.nan_to_num(values.astype(float), nan=-1)
    return values.size, np.linalg.norm(values), values @ np.cos(np.arange(values.size))


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    rows = [
        (source, name, *compute_checksums(values))
        for source in list_sources(directory)
        for name, values in compute_results(directory, source).items()
    ]
    table = pd.DataFrame(rows, columns=["source", "name", "size", "norm", "projection"])
    table.to_csv(directory / "checksums.csv", index=False, float_format="%.10g")
