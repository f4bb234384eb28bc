"""Helpers that the workflows share: recorded commands and figure directories."""

import os
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import wraps
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeIs, cast

from rich.console import Console

from nuctl.formats.files import PathLike
from nuctl.formats.hdf5 import read_header

if TYPE_CHECKING:
    from nuctl.plots.style import FigureSource

SILENT_CONSOLE = Console(quiet=True)


def is_path(source: object) -> TypeIs[PathLike]:
    """Return whether `source` is a path or a name, as opposed to an object in memory."""
    return isinstance(source, str | os.PathLike)


def copy_result[Function: Callable](function: Function) -> Function:
    """Decorate `function` to return a deep copy, so that editing its result cannot modify its inputs."""

    @wraps(function)
    def call_and_copy(*arguments: Any, **keywords: Any) -> Any:
        return deepcopy(function(*arguments, **keywords))

    return cast(Function, call_and_copy)


def build_command(*words: Any, absolute: bool = False, **flags: Any) -> list[str]:
    """Return the arguments of a nuctl command as strings, with `Path` objects resolved if `absolute`.

    The options of a model go into `words`, from `list_flags`. `flags` are others, such as `output`: True
    gives a bare flag, and None or False gives nothing.
    """
    arguments = list(words)
    for name, values in flags.items():
        flag = f"--{name.replace('_', '-')}"
        for value in values if isinstance(values, list | tuple) else [values]:
            if value is not None and value is not False:
                arguments += [flag] if value is True else [flag, value]
    return [str(word.resolve() if absolute and isinstance(word, Path) else word) for word in arguments]


def extend_last_command(commands: list[list[str]], *words: Any, **flags: Any) -> list[list[str]]:
    """Return `commands` with `words` and `flags` appended to the last one. An empty list stays empty."""
    return commands and [*commands[:-1], build_command(*commands[-1], *words, **flags)]


def read_recorded_commands(path: Path) -> list[list[str]]:
    """Return the commands that reproduce the file at `path`."""
    return read_header(path).settings.get("commands", [])


def write_figures(
    figures: Mapping[str, "FigureSource"], result_path: Path, force: bool, console: Console
) -> None:
    """Write `figures` to the directory NAME-figures beside the result NAME.h5.

    If the directory exists and `force` is False, append the first unused suffix: -2, -3, ...
    """
    from nuctl.plots.style import save_figures  # Matplotlib is slow to import

    directory = result_path.with_name(f"{result_path.stem}-figures")
    if directory.exists() and not (force and directory.is_dir()):
        base_name = directory.name
        candidates = (result_path.with_name(f"{base_name}-{suffix}") for suffix in count(2))
        directory = next(candidate for candidate in candidates if not candidate.exists())
    save_figures(figures, directory, force=force)
    console.print(f"wrote figures to {directory}")
