"""The recorded commands of an analysis."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nuctl.analyses.result import TabularResult
from nuctl.reactor.data.dataset import Dataset
from nuctl.workflows.common import extend_last_command, is_path, read_recorded_commands


def is_hdf5_path(source: object) -> bool:
    """Return whether `source` is a path with an HDF5 suffix."""
    return is_path(source) and Path(source).suffix.lower() in (".h5", ".hdf5")


def list_commands(sources: Sequence[Any], last_command: list[str]) -> list[list[str]]:
    """Return the commands that made `sources`, then `last_command`; or [] if a source is in memory."""
    commands = []
    for source in sources:
        if isinstance(source, Dataset) and source.path:  # its file may have been replaced since loading
            commands += source.settings.get("commands", [])
        elif is_hdf5_path(source):
            commands += read_recorded_commands(Path(source))
        elif not is_path(source):
            return []
    return [*commands, last_command]


def extend_result_command[Result: TabularResult](result: Result, **flags: Any) -> Result:
    """Return `result` with `flags` appended to its last recorded command."""
    return result.with_settings(
        {"commands": extend_last_command(result.settings.get("commands", []), **flags)}
    )
