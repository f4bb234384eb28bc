"""Reader and writer for ROOT files, based on uproot."""

import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import uproot

from nuctl.arrays import Array
from nuctl.errors import InputError, NuctlError
from nuctl.file_tracking import record_input
from nuctl.formats.files import format_os_error, write_atomically

ENTRIES_PER_STEP = 1_000_000


@contextmanager
def open_root(path: Path) -> Iterator[Any]:
    """Open `path` with uproot, converting the exceptions that uproot raises to InputError."""
    record_input(path)
    is_open = False
    try:
        # uproot would parse a colon in a path as a URL or an object path, so pass a file object.
        with path.open("rb") as stream, uproot.open(stream) as file:
            is_open = True
            yield file
    except Exception as error:  # uproot and its decompressors have no common exception class
        # uproot reads lazily, so an exception in the caller's block may come from uproot or from the caller.
        if isinstance(error, NuctlError) or (is_open and not _is_uproot_error(error)):
            raise
        if isinstance(error, OSError) and error.errno:
            raise InputError(f"{path}: {format_os_error(error)}") from error
        raise InputError(f"{path}: is truncated, damaged or not ROOT") from error


def _is_uproot_error(error: Exception) -> bool:
    """Return whether the traceback of `error` has a frame in uproot."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.partition(".")[0] == "uproot" for module in modules)


def read_events(tree: Any, names: Sequence[str], location: str) -> Iterator[tuple[int, dict[str, Array]]]:
    """Read `tree` in chunks. Yield each chunk's first entry index, and the branches in `names` that exist."""
    branches = {key.casefold(): key for key in tree.keys() if key.casefold() in names}  # noqa: SIM118
    for start in range(0, tree.num_entries, ENTRIES_PER_STEP):
        arrays = tree.arrays(
            list(branches.values()), entry_start=start, entry_stop=start + ENTRIES_PER_STEP, library="np"
        )
        chunk = {name: np.asarray(arrays[key]) for name, key in branches.items()}
        for name, values in chunk.items():
            if values.ndim != 1 or not (values.dtype.kind in "fiuU" or isinstance(values[0], str)):
                raise InputError(f"{location}: the branch {name} must have one value for each event")
        yield start, chunk


def build_histogram(values: Array, sigma: Array, edges: Array, title: str, axis_title: str) -> Any:
    """Build a TH1D with the bin contents `values` and the bin errors `sigma`."""
    axis = uproot.writing.identify.to_TAxis("xaxis", axis_title, len(values), edges[0], edges[-1], edges)
    contents, variances = (np.pad(array, 1).astype(">f8") for array in (values, sigma**2))
    return uproot.writing.identify.to_TH1x(None, title, contents, len(values), 0, 0, 0, 0, variances, axis)


def write_root(path: Path, objects: Mapping[str, Any]) -> None:
    """Write `objects`, keyed by name, to a ROOT file atomically."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("wb+") as stream,
        uproot.recreate(stream) as file,
    ):
        file.update(objects)
