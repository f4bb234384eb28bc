"""The description of a workload, and the computation of one shard of it."""

import pkgutil
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nuctl.errors import InputError, NuctlError
from nuctl.jobs.shards import get_shard_path


@dataclass(frozen=True)
class Work:
    """Items 0 to `total - 1`, which can be computed in any order, on any host, and more than once.

    `task` and `is_whole` must be module-level functions or class methods: other processes import them.

    Attributes:
        task: Called as `task(run_directory, items, shard_path)`. Writes the shard atomically, on one core.
        is_whole: Called with a shard's path. Returns False if it is damaged; it is then recomputed.
        total: Number of items.
        seconds_per_item: Estimated time per item on one core.
        startup_seconds: Estimated initialization time per process.
        multiple_of: Automatic shard sizes are multiples of this number.
        max_shard_items: Size of the largest shard that fits in memory, or None for no limit.
        memory_gib: Memory per process.
        noun: Plural name of the items, for messages.
        then: Arguments of the nuctl command that runs after the job array of a detached run.
    """

    task: Callable[[Path, range, Path], None]
    is_whole: Callable[[Path], bool]
    total: int
    seconds_per_item: float
    startup_seconds: float = 0.0
    multiple_of: int = 1
    max_shard_items: int | None = None
    memory_gib: float = 1.0
    noun: str = "toys"
    then: tuple[str, ...] = ()


@dataclass(frozen=True)
class ShardTask:
    """What another process needs to compute shards. Functions are import names, to fit a command line."""

    run_directory: Path
    task_name: str  # of `Work.task`, as "module:function"
    validator_name: str  # of `Work.is_whole`

    @classmethod
    def from_work(cls, work: Work, run_directory: Path) -> ShardTask:
        return cls(run_directory, _get_import_name(work.task), _get_import_name(work.is_whole))

    def compute_shard(self, items: range) -> None:
        """Write the shard for `items`, unless a valid one already exists."""
        path, is_valid = get_shard_path(self.run_directory, items), pkgutil.resolve_name(self.validator_name)
        if not path.parent.is_dir():
            raise NuctlError(
                f"{path.parent}: not found on {socket.gethostname()}; the run directory must be on a file "
                "system that the workers share"
            )
        if path.exists() and is_valid(path):
            return
        pkgutil.resolve_name(self.task_name)(self.run_directory, items, path)
        if not (path.exists() and is_valid(path)):
            raise NuctlError(f"{path}: is missing or damaged after {self.task_name} returned")


def _get_import_name(function: Callable) -> str:
    """Return "module:qualname" for `function`, or raise InputError if another process cannot import it."""
    module, qualified_name = function.__module__, getattr(function, "__qualname__", "<unnamed>")
    if isinstance(owner := getattr(function, "__self__", None), type):  # a class method may be inherited
        module, qualified_name = owner.__module__, f"{owner.__qualname__}.{function.__name__}"
    name = f"{module}:{qualified_name}"
    if "<" in name or module == "__main__":
        raise InputError(f"{name}: other processes cannot import this function; define it at module level")
    return name
