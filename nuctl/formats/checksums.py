"""Writes and reads HDF5 arrays and attributes so that a checksum covers every stored value.

HDF5 itself verifies numbers, and updates their checksums when a script modifies them. It cannot verify
variable-length strings, so their CRC-32 is stored in an attribute. Fixed-length strings are no alternative,
because h5py returns them as bytes. An object without that attribute is read unverified.
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError

# Every release must compute these in the same way, or it would take the files of another for damaged.
ATTRIBUTES_CHECKSUM = "attributes_crc32"
TEXT_CHECKSUM = "text_crc32"
CHECKSUMMED_ATTRIBUTES = frozenset(
    ("kind", "format_version", "nuctl_version", "created", "settings", "seed", "unit", "axes", "meaning")
)


def write_numbers(file: h5py.File, name: str, values: Any) -> None:
    """Create the numeric array `name`."""
    _create_array(file, name, np.asarray(values), fletcher32=True)


def write_strings(file: h5py.File, name: str, values: Any) -> None:
    """Create the array `name` of variable-length strings."""
    strings = np.array(np.asarray(values).tolist(), dtype=h5py.string_dtype())
    # The array holds references to the strings. HDF5 refuses Fletcher-32 for them, but gzip has a checksum.
    array = _create_array(file, name, strings, compression="gzip")
    array.attrs[TEXT_CHECKSUM] = _compute_crc32(_decode_strings(array).tolist())


def read_strings(array: h5py.Dataset, location: str) -> Array:
    """Read an array of strings. Raise InputError, prefixed by `location`, if its checksum differs."""
    strings = _decode_strings(array)
    _verify_checksum(array, TEXT_CHECKSUM, _compute_crc32(strings.tolist()), f"{location}: its strings")
    return strings


def write_attributes(item: h5py.HLObject, attributes: Mapping[str, Any]) -> None:
    """Set the `attributes` of a file or an array."""
    item.attrs.update({**attributes, ATTRIBUTES_CHECKSUM: _compute_attributes_crc32(attributes)})


def read_attributes(item: h5py.HLObject, location: str) -> dict[str, str]:
    """Read all attributes as text. Raise InputError, prefixed by `location`, if their checksum differs."""
    attributes = {name: str(item.attrs[name]) for name in item.attrs if name != ATTRIBUTES_CHECKSUM}
    crc32 = _compute_attributes_crc32(attributes)
    _verify_checksum(item, ATTRIBUTES_CHECKSUM, crc32, f"{location}: its attributes")
    return attributes


def _create_array(file: h5py.File, name: str, values: Array, **filters: Any) -> h5py.Dataset:
    """Create an array with `filters`. A scalar cannot have any, so it is stored in its checksummed header."""
    if values.ndim:
        return file.create_dataset(name, data=values, **filters)
    # `create_dataset` ignores the layout of a scalar.
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_layout(h5py.h5d.COMPACT)
    properties.set_obj_track_times(False)
    datatype, dataspace = h5py.h5t.py_create(values.dtype, logical=True), h5py.h5s.create(h5py.h5s.SCALAR)
    file[name] = array = h5py.Dataset(h5py.h5d.create(file.id, None, datatype, dataspace, properties))
    array[()] = values
    return array


def _decode_strings(array: h5py.Dataset) -> Array:
    return np.asarray(array.asstr(errors="replace")[()], dtype=str)


def _compute_crc32(value: Any) -> np.uint32:
    return np.uint32(zlib.crc32(json.dumps(value).encode()))


def _compute_attributes_crc32(attributes: Mapping[str, Any]) -> np.uint32:
    """Return the checksum of nuctl's own attributes, so that users may add others."""
    names = sorted(CHECKSUMMED_ATTRIBUTES.intersection(attributes))
    return _compute_crc32({name: str(attributes[name]) for name in names})


def _verify_checksum(item: h5py.HLObject, checksum_name: str, crc32: np.uint32, subject: str) -> None:
    if checksum_name in item.attrs and not np.array_equal(item.attrs[checksum_name], crc32):
        raise InputError(
            f"{subject} are damaged (checksum mismatch); if you edited them, delete the attribute "
            f"'{checksum_name}'"
        )
