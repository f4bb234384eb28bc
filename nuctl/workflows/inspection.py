"""The metadata of any nuctl file: its attributes, commands, settings and arrays."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nuctl.formats.display import Tables
from nuctl.formats.files import PathLike
from nuctl.formats.hdf5 import describe_arrays, read_header


@dataclass(frozen=True)
class FileInfo:
    """The metadata of a file.

    Attributes:
        attributes: kind, format_version, nuctl_version, created, and the seed if there is one.
        commands: The shell commands that reproduce the file.
        settings: The recorded settings.
        arrays: The shape, unit and meaning of each array, by name.
    """

    attributes: dict[str, str]
    commands: list[str]
    settings: dict[str, Any]
    arrays: dict[str, dict[str, str]]

    def format_tables(self) -> Tables:
        """Return the attributes, the arrays and the settings as tables of text, by title."""
        array_rows = [[name, metadata["shape"], metadata["unit"]] for name, metadata in self.arrays.items()]
        return {
            "File": [["Attribute", "Value"], *map(list, self.attributes.items())],
            "Arrays": [["Name", "Shape", "Unit"], *array_rows],
            "Settings": [["Setting", "Value"], *map(list, flatten_settings(self.settings).items())],
        }


def info(source: PathLike) -> FileInfo:
    """Read the metadata of a file, without reading its arrays.

    Args:
        source: Any nuctl file, or a run directory, which stands for its run.h5.

    Returns:
        The file's `attributes`, `commands`, `settings` and `arrays`.

    Raises:
        InputError: `source` is not a nuctl file.
    """
    path = Path(source, "run.h5") if Path(source).is_dir() else Path(source)
    attributes, settings = read_header(path)
    arrays = {
        name: {
            "shape": " × ".join(map(str, shape)) or "scalar",
            "unit": spec.unit,
            "meaning": spec.description,
        }
        for name, (shape, spec) in describe_arrays(path).items()
    }
    commands = [shlex.join(["nuctl", *map(str, command)]) for command in settings.pop("commands", [])]
    return FileInfo(attributes, commands, settings, arrays)


def flatten_settings(settings: Any, prefix: str = "") -> dict[str, str]:
    """Return nested `settings` as text by dotted key, omitting None and empty lists."""
    if isinstance(settings, dict):
        children = [(f"{prefix}.{key}".lstrip("."), value) for key, value in settings.items()]
    elif isinstance(settings, list) and any(isinstance(value, dict) for value in settings):
        children = [(f"{prefix}[{number}]", value) for number, value in enumerate(settings, start=1)]
    else:
        return {} if settings is None or settings == [] else {prefix: str(settings)}
    return {
        key: text for child_key, value in children for key, text in flatten_settings(value, child_key).items()
    }
