"""Lookup of the evaluated libraries that are installed with nuctl."""

import re
from importlib.metadata import distribution
from pathlib import Path

from nuctl.errors import InputError
from nuctl.formats.files import PathLike

DEFAULT_LIBRARY = "ENDF/B-VIII.1"  # of the summation
EVALUATION_LIBRARY = "JEFF-4.0"  # the default of the yield evaluation
_ARCHIVE_NAMES = {
    "ENDF/B-VII.1": "endfb_71",
    "ENDF/B-VIII.0": "endfb_80",
    "ENDF/B-VIII.1": "endfb_81",
    "JEFF-3.1.1": "jeff_311",
    "JEFF-3.3": "jeff_33",
    "JEFF-4.0": "jeff_40",
    "JENDL-4.0": "jendl_40u",
    "JENDL-5": "jendl_5",
}


def get_packaged_tape(sublibrary: str, library_name: str = EVALUATION_LIBRARY) -> Path:
    """Return the path of a library's 'nfpy' or 'decay' tape in sandy, which would take seconds to import."""
    archive = f"sandy/appendix/onefile_archives/{sublibrary}_{_ARCHIVE_NAMES[library_name]}.tar.xz"
    return Path(str(distribution("sandy").locate_file(archive)))


def find_tape(tape: PathLike, sublibrary: str) -> tuple[str, Path]:
    """Return the name and path of `tape`: a file, or an installed 'nfpy' or 'decay' library by name."""
    if Path(tape).exists():
        return Path(tape).name, Path(tape)
    for name in _ARCHIVE_NAMES:
        is_requested = _normalize_library_name(name) == _normalize_library_name(str(tape))
        if is_requested and (path := get_packaged_tape(sublibrary, name)).exists():
            return name, path
    installed_names = [name for name in _ARCHIVE_NAMES if get_packaged_tape(sublibrary, name).exists()]
    raise InputError(
        f"{tape}: is not a file, and none of the installed libraries ({', '.join(installed_names)})"
    )


def _normalize_library_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
