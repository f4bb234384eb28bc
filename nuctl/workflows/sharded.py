"""The one runner of an ensemble on shards: it resumes a run directory, and merges its shards."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from rich.console import Console

from nuctl.errors import InputError
from nuctl.file_tracking import record_input, reserve_working_paths
from nuctl.formats.files import get_file_identity, validate_parent_directories
from nuctl.formats.hdf5 import Format
from nuctl.jobs import Cluster, RunManifest, Shard, Work, list_shards, read_requested_total, run_shards
from nuctl.jobs.run_directory import JOBS_DIRECTORY
from nuctl.jobs.shards import SHARDS_DIRECTORY

# The ensemble that this process used last, so that its set-up (such as compiling a network) runs once.
_ensemble_by_file_identity: dict[tuple[int, ...], Any] = {}


class ShardedEnsemble[Results](ABC):
    """Numbered items (toys, chains or folds) that any process can compute from the manifest file of a run.

    A subclass must be importable by name. It sets the class variables and implements the abstract methods.
    """

    MANIFEST_FILE: ClassVar[str]
    SHARD_FORMAT: ClassVar[Format]
    COMMAND: ClassVar[str]  # the command that writes such a run directory, for error messages

    @classmethod
    @abstractmethod
    def read_manifest(cls, path: Path) -> Self:
        """Return the ensemble that the manifest file at `path` defines."""

    @abstractmethod
    def write_shard(self, items: range, path: Path) -> None:
        """Compute `items`, and write their results to `path`."""

    @abstractmethod
    def read_shard(self, shard: Shard, rows: slice) -> Results:
        """Return `rows` of the results in `shard`. Raise InputError if it belongs to another run."""

    @classmethod
    def get_manifest_path(cls, run_directory: Path) -> Path:
        """Return the path of the manifest file, or raise InputError if `run_directory` has none."""
        if (path := run_directory / cls.MANIFEST_FILE).is_file():
            return path
        if run_directory.is_dir():
            cause = f"has no {cls.MANIFEST_FILE}"
        else:
            cause = "is a file" if run_directory.exists() else "does not exist"
        raise InputError(f"{run_directory}: {cause}, but a run directory of `{cls.COMMAND}` is required")

    @classmethod
    def list_protected_paths(cls, run_directory: Path) -> list[Path]:
        """Return the paths in `run_directory` that no output may replace or lie inside."""
        return [run_directory / name for name in (cls.MANIFEST_FILE, SHARDS_DIRECTORY, JOBS_DIRECTORY)]

    @classmethod
    def protect_run_directory(cls, run_directory: Path) -> None:
        """Record the run as an input, including the files of it that are never opened."""
        for path in cls.list_protected_paths(run_directory):
            record_input(path)

    @classmethod
    def reserve_run_directory(cls, run_directory: Path) -> None:
        """Raise InputError if writing the run could replace an input or another output."""
        reserve_working_paths(*cls.list_protected_paths(run_directory))
        validate_parent_directories(run_directory / cls.MANIFEST_FILE)

    @classmethod
    def compute_missing_items(
        cls,
        run_directory: Path,
        manifest: RunManifest,
        cluster: Cluster | None,
        console: Console,
        **work_fields: Any,
    ) -> bool:
        """Start or resume a run. Return False after a detached or dry run, and True if all items are done.

        `work_fields` are the fields of `Work` other than `task` and `is_whole`.
        """
        cls.reserve_run_directory(run_directory)
        work = Work(cls.compute_shard, cls.is_valid_shard, **work_fields)
        return run_shards(work, run_directory, cluster or Cluster(), manifest=manifest, console=console)

    @classmethod
    def compute_shard(cls, run_directory: Path, items: range, path: Path) -> None:
        """Write the shard of `items` to `path`. This is the entry point of a worker."""
        manifest_path = cls.get_manifest_path(run_directory)
        ensemble = _ensemble_by_file_identity.get(get_file_identity(manifest_path))
        if ensemble is None:
            _ensemble_by_file_identity.clear()  # so that two ensembles are never in memory
            ensemble = cls.read_manifest(manifest_path)
            ensemble.add_to_cache(manifest_path)
        ensemble.write_shard(items, path)

    @classmethod
    def is_valid_shard(cls, path: Path) -> bool:
        """Return whether `path` is a complete, undamaged shard."""
        return cls.SHARD_FORMAT.is_valid_file(path)

    @classmethod
    def read_run_directory(cls, run_directory: Path) -> Self:
        """Return the ensemble of `run_directory`, read from its manifest file."""
        manifest_path = cls.get_manifest_path(run_directory)
        cls.protect_run_directory(run_directory)
        return cls.read_manifest(manifest_path)

    def add_to_cache(self, manifest_path: Path) -> None:
        """Make `compute_shard` in this process use this object instead of reading `manifest_path`."""
        _ensemble_by_file_identity.clear()
        _ensemble_by_file_identity[get_file_identity(manifest_path)] = self


@dataclass(frozen=True)
class MergedShards[Results]:
    """The results of a run in item order. Each iteration reads the shards again, one at a time."""

    selections: Sequence[tuple[ShardedEnsemble[Results], Shard, slice]]
    requested_count: int
    missing_count: int

    def __iter__(self) -> Iterator[Results]:
        for ensemble, shard, rows in self.selections:
            yield ensemble.read_shard(shard, rows)


def merge_shards[Results](
    ensembles: Mapping[Path, ShardedEnsemble[Results]], *, skip_damaged: bool = False
) -> MergedShards[Results]:
    """Select shard rows that give each requested item once, from run directories with identical items.

    Shards may overlap, and may extend beyond the requested count.
    """
    shards = [(shard, ensemble) for path, ensemble in ensembles.items() for shard in list_shards(path)]
    # The extent of the shards is used only if no directory has its request file.
    shard_extent = max((shard.items.stop for shard, _ in shards), default=1)
    requested_count = max(map(read_requested_total, ensembles)) or shard_extent
    selections, next_item, selected_count = [], 0, 0
    for shard, ensemble in sorted(shards, key=lambda pair: pair[0].items.start):
        start, stop = max(shard.items.start, next_item), min(shard.items.stop, requested_count)
        if start < stop and (not skip_damaged or ensemble.is_valid_shard(shard.path)):
            selections.append((ensemble, shard, slice(start - shard.items.start, stop - shard.items.start)))
            next_item, selected_count = stop, selected_count + stop - start
    return MergedShards(selections, requested_count, requested_count - selected_count)
