"""Versioned HDF5 files. A `Format` declares its arrays once, for the writer, the reader and the manual."""

import errno
import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from nuctl import __version__
from nuctl.arrays import Array
from nuctl.errors import InputError, NuctlError
from nuctl.file_tracking import record_input
from nuctl.formats.checksums import (
    read_attributes,
    read_strings,
    write_attributes,
    write_numbers,
    write_strings,
)
from nuctl.formats.files import format_os_error, get_file_identity, write_atomically
from nuctl.formats.global_heap import HeapValidatingReader

MAX_ARRAY_BYTES = 256 * 2**20
LIBVER = ("v110", "v110")  # this version of the file format has metadata checksums

# Errors caused by the path itself. Any other errno may be transient, as on a network file system.
_PATH_ERRNOS = {errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.EACCES, errno.ENAMETOOLONG}


class UnsupportedFileError(InputError):
    """The file may be intact, but is not a nuctl file, is too new, is too large or is inaccessible."""


class ArraySpec(NamedTuple):
    """The declaration of one array. Axes with the same name have the same length throughout a file."""

    axes: str  # axis names, separated by spaces; empty for a scalar
    unit: str  # "text" marks an array of strings
    description: str  # stored as the attribute "meaning"
    optional: bool = False
    finite: bool = True  # whether NaN and infinity are rejected on reading
    field: str = ""  # the record's field name, if it differs from the key; see RecordLayout


class Migration(NamedTuple):
    """The conversion from the previous major version of a format."""

    format: Format  # the previous version, as released
    # Returns the added and changed arrays under their new keys. May modify the reader's `settings`.
    upgrade: Callable[[FileReader], Mapping[str, Any]]


@dataclass(frozen=True)
class Format:
    """The schema of a file kind. Reads any file of the same major version, and older ones by migration."""

    kind: str
    version: tuple[int, int]
    entries: Mapping[str, ArraySpec]
    axis_limits: Mapping[str, int] = field(default_factory=dict)
    migration: Migration | None = None

    def write(
        self, path: Path, arrays: Mapping[str, Any], *, settings: Mapping[str, Any], seed: int | None = None
    ) -> None:
        """Write `arrays`, `settings` and `seed` to `path` atomically. Arrays that are None are omitted."""
        with self.create(path, arrays, settings=settings, seed=seed):
            pass

    @contextmanager
    def create(
        self, path: Path, arrays: Mapping[str, Any], *, settings: Mapping[str, Any], seed: int | None = None
    ) -> Iterator[h5py.File]:
        """Like `write`, but yield the open file so that the caller can write a large array in chunks."""
        # With a Python file object, a full disk raises OSError and HDF5 takes no lock on a network mount.
        # With a chunk cache, that error would occur in a destructor, where it crashes HDF5.
        with (
            write_atomically(path) as temporary_path,
            temporary_path.open("wb+") as stream,
            h5py.File(stream, "w", libver=LIBVER, rdcc_nbytes=0) as file,
        ):
            header = {
                "kind": self.kind,
                "format_version": "{}.{}".format(*self.version),
                "nuctl_version": __version__,
                "created": datetime.now(UTC).isoformat(timespec="seconds"),
                "settings": json.dumps(settings, default=str),
            }
            write_attributes(file, header if seed is None else header | {"seed": seed})
            for name, values in arrays.items():
                write_array = write_strings if self.entries[name].unit == "text" else write_numbers
                if values is not None:
                    write_array(file, name, values)
            yield file
            for name, spec in self.entries.items():
                if name in file:
                    attributes = {"unit": spec.unit, "axes": spec.axes, "meaning": spec.description}
                    write_attributes(file[name], attributes)
                elif not spec.optional:
                    raise ValueError(f"no value for the required array '{name}' of a {self.kind} file")

    @contextmanager
    def open(self, path: Path) -> Iterator[FileReader]:
        """Yield a reader for `path`, after validating its kind, its version and the shape of every array."""
        with _convert_h5py_errors(path):
            identity = get_file_identity(path)  # before opening, so that no replacement can go unnoticed
        with _open_file(path) as (file, header):
            if header.kind != self.kind:
                raise InputError(
                    f"{path}: is a nuctl {header.kind} file, but a {self.kind} file is needed here"
                )
            reader = self._build_reader(path, file, header)
            reader.identity = identity
            yield reader

    def _build_reader(self, path: Path, file: h5py.File, header: FileHeader) -> FileReader:
        """Return a validated reader, applying migrations recursively if the major version differs."""
        if header.version.partition(".")[0] == str(self.version[0]):
            return FileReader(path, self, file, header)
        if not header.version.replace(".", "", 1).isdecimal():  # earlier releases wrote no checksum
            raise InputError(f"{path}: is damaged: its format version is {header.version!r}")
        if not self.migration:
            raise UnsupportedFileError(
                f"{path}: has {self.kind} format {header.version}, which nuctl {__version__} cannot read; "
                "upgrade nuctl"
            )
        old_reader = self.migration.format._build_reader(path, file, header)
        migrated_arrays = {**old_reader.migrated_arrays, **self.migration.upgrade(old_reader)}
        return FileReader(path, self, file, header._replace(settings=old_reader.settings), migrated_arrays)

    def is_valid_file(self, path: Path) -> bool:
        """Read every array of `path`, and return False if it is corrupt. Other read errors propagate."""
        try:
            with self.open(path) as file:
                for name in filter(file.__contains__, self.entries):
                    file.read(name)
        except UnsupportedFileError:
            raise
        except InputError:
            return False
        return True

    def format_markdown_table(self) -> str:
        """Return a Markdown table with the key, axes, unit and description of each array."""
        rows = [
            f"| `{name}` | {', '.join(spec.axes.split())} | {spec.unit} | "
            f"{spec.description}{' (optional)' if spec.optional else ''} |"
            for name, spec in self.entries.items()
        ]
        return "\n".join(["| Array | Axes | Unit | Meaning |", "|---|---|---|---|", *rows])


class FileHeader(NamedTuple):
    """The root attributes of a nuctl file."""

    attributes: dict[str, str]  # kind, format_version, nuctl_version, created, and optionally seed
    settings: dict[str, Any]

    @property
    def kind(self) -> str:
        return self.attributes["kind"]

    @property
    def version(self) -> str:
        return self.attributes["format_version"]


def read_header(path: Path) -> FileHeader:
    """Read the root attributes of a nuctl file of any kind."""
    with _open_file(path) as (_, header):
        return header


def is_valid_hdf5(path: Path) -> bool:
    """Return whether h5py can open `path`, which need not be a nuctl file. I/O errors propagate."""
    try:
        with _convert_h5py_errors(path), path.open("rb") as stream, h5py.File(stream, "r"):
            return True
    except UnsupportedFileError:
        raise
    except InputError:
        return False


def describe_arrays(path: Path) -> dict[str, tuple[tuple[int, ...], ArraySpec]]:
    """Map each array key in a nuctl file of any kind to its shape and ArraySpec, without reading the data."""
    arrays, encoded_names = {}, list[bytes]()
    with _open_file(path) as (file, _), _convert_h5py_errors(path):
        # To sort a damaged group, as `visititems` does, HDF5 1.14.6 frees uninitialized pointers.
        h5py.h5o.visit(file.id, encoded_names.append, order=h5py.h5.ITER_NATIVE)
        for encoded_name in sorted(encoded_names, key=lambda name: name.split(b"/")):
            if isinstance(item := file[encoded_name], h5py.Dataset):
                name = encoded_name.decode(errors="replace")
                attributes = read_attributes(item, f"{path}: '{name}'")
                axes, unit, description = (attributes.get(key, "") for key in ("axes", "unit", "meaning"))
                arrays[name] = item.shape or (), ArraySpec(axes, unit, description, finite=False)
    return arrays


@contextmanager
def _convert_h5py_errors(path: Path) -> Iterator[None]:
    """Convert h5py's exceptions to NuctlError. Wrap only h5py calls: bugs raise the same exception types."""
    try:
        yield
    except (OSError, KeyError, RuntimeError, OverflowError) as error:
        # EINVAL comes from a seek to a corrupt offset.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            error_type = UnsupportedFileError if error.errno in _PATH_ERRNOS else NuctlError
            raise error_type(f"{path}: {format_os_error(error)}") from error
        raise InputError(f"{path}: is truncated, damaged or not an HDF5 file") from error


@contextmanager
def _open_file(path: Path) -> Iterator[tuple[h5py.File, FileHeader]]:
    """Open `path` read-only, and yield the file and its parsed header."""
    record_input(path)
    with ExitStack() as stack:
        # With a Python file object, HDF5 takes no lock, so a notebook may have the same file open.
        with _convert_h5py_errors(path):
            stream = stack.enter_context(HeapValidatingReader(path.open("rb", buffering=0)))
            file = stack.enter_context(h5py.File(stream, "r"))
            attributes = read_attributes(file, str(path))
        if not {"kind", "format_version", "settings"} <= attributes.keys():
            raise UnsupportedFileError(f"{path}: is an HDF5 file, but nuctl did not write it")
        try:
            settings = dict(json.loads(attributes.pop("settings")))
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"{path}: the attribute 'settings' is not a JSON object") from error
        yield file, FileHeader(attributes, settings)


class FileReader:
    """An open file that has been validated against a Format. `reader[name]` reads an array."""

    identity: tuple[int, ...]  # from `get_file_identity`; set by `Format.open`

    def __init__(
        self,
        path: Path,
        format: Format,
        file: h5py.File,
        header: FileHeader,
        migrated_arrays: Mapping[str, Any] | None = None,
    ) -> None:
        self.path, self.format, self._file = path, format, file
        self.settings, self.version = header.settings, header.version
        self.migrated_arrays = migrated_arrays or {}
        self.seed = int(header.attributes["seed"]) if header.attributes.get("seed", "").isdecimal() else None
        self.axis_lengths: dict[str, int] = {}
        self._arrays: dict[str, h5py.Dataset] = {}  # opened once, because a lookup takes longer than a read
        for name, spec in format.entries.items():
            if self.migrated_arrays.get(name) is not None:
                self._validate_axes(name, np.shape(self.migrated_arrays[name]))
            elif name in self:
                with _convert_h5py_errors(path):
                    array = self._arrays[name] = self._open_array(name)
                    self._validate_axes(name, array.shape)
                    if array.size and not array.id.get_storage_size():
                        raise InputError(f"{path}: '{name}' declares shape {array.shape} but holds no data")
            elif not spec.optional:
                self.require_arrays(name)

    def require_arrays(self, *names: str) -> None:
        """Raise InputError if any of the arrays `names` is missing."""
        for name in names:
            if name not in self:
                raise InputError(f"{self.path}: the array '{name}' is missing")

    def _open_array(self, name: str) -> h5py.Dataset:
        """Open the array `name`, rejecting links, external storage and a wrong dtype."""
        location, is_text = f"{self.path}: '{name}'", self.format.entries[name].unit == "text"
        array = self._file[name] if isinstance(self._file.get(name, getlink=True), h5py.HardLink) else None
        if not isinstance(array, h5py.Dataset) or array.external or array.is_virtual:
            raise InputError(f"{location} must be an array stored in the file itself")
        if not (h5py.check_string_dtype(array.dtype) if is_text else array.dtype.kind in "fiub"):
            raise InputError(
                f"{location} has dtype {array.dtype}, but must hold {'text' if is_text else 'numbers'}"
            )
        return array

    def _validate_axes(self, name: str, shape: tuple[int, ...] | None) -> None:
        """Check `shape` against the declared axes, their limits and the lengths in earlier arrays."""
        location, axes = f"{self.path}: '{name}'", self.format.entries[name].axes.split()
        if shape is None or len(shape) != len(axes):
            raise InputError(f"{location} has shape {shape}, but its axes must be ({', '.join(axes)})")
        for axis, length in zip(axes, shape, strict=True):
            if length > (limit := self.format.axis_limits.get(axis, math.inf)):
                raise InputError(
                    f"{location} has length {length:,} along '{axis}', over the limit of {limit:,}"
                )
            if length != (expected := self.axis_lengths.setdefault(axis, length)):
                raise InputError(
                    f"{location} has length {length} along '{axis}', but other arrays have {expected}"
                )

    def __contains__(self, name: str) -> bool:
        if name in self.migrated_arrays:
            return self.migrated_arrays[name] is not None
        with _convert_h5py_errors(self.path):
            return name in self._arrays or name in self._file

    def __getitem__(self, name: str) -> Array:
        return self.read(name)

    def get(self, name: str) -> Array | None:
        """Read an optional array, or return None if it is absent. An undeclared name raises KeyError."""
        return None if self.format.entries[name].optional and name not in self else self.read(name)

    def read(self, name: str, rows: slice | None = None) -> Array:
        """Read array `name`, or only the slice `rows` of its first axis."""
        spec = self.format.entries[name]
        self.require_arrays(name)
        if name in self.migrated_arrays:
            return np.asarray(self.migrated_arrays[name])[rows or ...]
        with _convert_h5py_errors(self.path):
            array = self._arrays[name]
            row_fraction = len(range(*rows.indices(len(array)))) / max(len(array), 1) if rows else 1
            if array.size * max(array.dtype.itemsize, 8) * row_fraction > MAX_ARRAY_BYTES:
                raise UnsupportedFileError(
                    f"{self.path}: '{name}' of shape {array.shape} is over the limit of "
                    f"{MAX_ARRAY_BYTES // 2**20} MiB"
                )
            if spec.unit == "text":
                return read_strings(array, f"{self.path}: '{name}'")[rows or ...]
            values = np.asarray(array[rows or ()])
        if spec.finite:
            self.validate_values(name, values, np.isfinite(values), "a finite number", rows)
        return values

    def validate_values(
        self, name: str, values: Array, is_valid: Array, requirement: str, rows: slice | None = None
    ) -> None:
        """Raise InputError with the index and value of the first element for which `is_valid` is False."""
        if is_valid.all():
            return
        index = np.unravel_index(np.argmin(is_valid), is_valid.shape)
        file_index = [int(i) for i in index]
        if rows:
            file_index[0] += rows.start or 0
        axes = self.format.entries[name].axes.split()
        coordinates = ", ".join(f"{axis} {i}" for axis, i in zip(axes, file_index, strict=False))
        element = f"'{name}' at {coordinates}" if coordinates else f"'{name}'"
        raise InputError(f"{self.path}: {element} is {values[index]:g}, but must be {requirement}")
