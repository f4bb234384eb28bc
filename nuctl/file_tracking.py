"""The files that the current call reads and writes, so that no output can replace an input.

Readers call `record_input` when they open a file, and `validate_output_paths` calls `record_output`.
Whichever of the two comes second raises InputError, so a workflow never lists its inputs. It only has to
validate all outputs, and read all inputs, before its first write.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from nuctl.errors import InputError

COLLISION = "is also an input or another output of this command; choose another path"


class PathSet:
    """Paths, indexed so that the cost of finding a collision does not depend on their number."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self._path_by_identity: dict[Path | tuple[int, int], Path] = {}
        self._path_by_parent: dict[Path, Path] = {}
        for path in paths:
            self.add(path)

    def add(self, path: Path) -> None:
        """Add `path`, which need not exist."""
        resolved = path.resolve()
        self._path_by_identity |= dict.fromkeys(_list_identities(resolved), path)
        self._path_by_parent |= dict.fromkeys(resolved.parents, path)

    def covers(self, path: Path) -> bool:
        """Return whether `path` is a member, or is inside one."""
        resolved = path.resolve()
        return any(candidate in self._path_by_identity for candidate in (resolved, *resolved.parents))

    def reject_collision(self, path: Path) -> None:
        """Raise InputError if `path` is a member, is inside one, or would have to be a parent of one."""
        resolved = path.resolve()
        if any(identity in self._path_by_identity for identity in _list_identities(resolved)):
            raise InputError(f"{path}: output path {COLLISION}")
        for parent in resolved.parents:
            if member := self._path_by_identity.get(parent):
                raise InputError(f"{path}: is inside {member}, which {COLLISION}")
        if member := self._path_by_parent.get(resolved):
            raise InputError(f"{path}: is a parent of {member}, which {COLLISION}")


@dataclass(frozen=True)
class _TrackedFiles:
    inputs: PathSet = field(default_factory=PathSet)
    outputs: PathSet = field(default_factory=PathSet)
    owned: PathSet = field(default_factory=PathSet)  # the call may read and replace these


_tracked_files: ContextVar[_TrackedFiles | None] = ContextVar("tracked_files", default=None)


@contextmanager
def track_files() -> Iterator[None]:
    """Track inputs and outputs until the outermost such block ends. Outside one, nothing is recorded."""
    token = _tracked_files.set(_tracked_files.get() or _TrackedFiles())
    try:
        yield
    finally:
        _tracked_files.reset(token)


def record_input(path: Path) -> None:
    """Protect the file or directory `path`. Raise InputError if it collides with a recorded output."""
    if (files := _tracked_files.get()) and not files.owned.covers(path):
        files.outputs.reject_collision(path)
        files.inputs.add(path)


def record_output(path: Path) -> None:
    """Reserve `path` for a later write. Raise InputError if it collides with a recorded input."""
    if (files := _tracked_files.get()) and not files.owned.covers(path):
        files.inputs.reject_collision(path)
        files.outputs.add(path)


def take_ownership(*paths: Path) -> None:
    """Let the call write `paths` and read them back. Raise InputError if one collides with an input."""
    if files := _tracked_files.get():
        new_paths = [path for path in paths if not files.owned.covers(path)]
        for path in new_paths:
            files.inputs.reject_collision(path)
        for path in new_paths:
            files.owned.add(path)


def reserve_working_paths(*paths: Path) -> None:
    """Take ownership of the files of a run directory, which must not collide with an output either."""
    if files := _tracked_files.get():
        for path in paths:
            if not files.owned.covers(path):
                files.outputs.reject_collision(path)
    take_ownership(*paths)


def _list_identities(resolved: Path) -> list[Path | tuple[int, int]]:
    """Return `resolved`, and its device and inode: on a case-insensitive file system, names can differ."""
    try:
        status = resolved.stat()
    except OSError:
        return [resolved]
    return [resolved, (status.st_dev, status.st_ino)]
