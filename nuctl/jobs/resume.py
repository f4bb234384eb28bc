"""Decide whether a run directory can be resumed, and replace its run with a rollback on failure."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from nuctl.errors import InputError
from nuctl.formats.files import list_directory, write_atomically
from nuctl.jobs.run_directory import (
    BACKUP_DIRECTORY,
    JOBS_DIRECTORY,
    QUEUED_FILE,
    REQUEST_FILE,
    SUBMITTED_FILE,
    remove_backup,
)
from nuctl.jobs.shards import SHARDS_DIRECTORY, list_shards
from nuctl.jobs.slurm import commands as slurm


@dataclass(frozen=True)
class RunManifest:
    """The file in a run directory that contains the inputs of every shard.

    Attributes:
        file_name: Name of the file in the run directory.
        list_differences: Takes the path of a stored manifest, and lists how it differs from this one.
        write: Writes this manifest to a path. It may be slow, and is not called when a run is resumed.
        force: Whether to replace a stored manifest that differs.
    """

    file_name: str
    list_differences: Callable[[Path], list[str]]
    write: Callable[[Path], None]
    force: bool = False

    def is_stored(self, run_directory: Path) -> bool:
        """Return whether this manifest is stored. Raise InputError for a different run, unless `force`."""
        try:
            if self.file_name not in list_directory(run_directory):
                if list_shards(run_directory):
                    raise InputError(f"{run_directory}: has shards but no {self.file_name}")
                return False
            if differences := self.list_differences(run_directory / self.file_name):
                details = "; ".join(differences[:3])
                raise InputError(f"{run_directory}: contains a run with other data or settings ({details})")
        except InputError as error:
            if not self.force:
                raise InputError(
                    f"{error}; choose another output path, or replace it with `force=True`"
                ) from error
            return False
        return True

    @contextmanager
    def store_with_rollback(self, run_directory: Path) -> Iterator[None]:
        """Write the manifest. Restore the previous run if the block fails with no shard and no queued job.

        A rollback is needed because SLURM rejects some jobs only after it has queued them. The order of the
        moves guarantees that a kill never leaves shards beside the manifest of a different run.
        """
        manifest_path, backup_directory = run_directory / self.file_name, run_directory / BACKUP_DIRECTORY
        moved_paths: list[Path] = []
        is_written = False
        try:
            with write_atomically(
                manifest_path, temporary_directory=run_directory / JOBS_DIRECTORY
            ) as temporary_path:
                self.write(temporary_path)
                slurm.clear_queue(run_directory)
                remove_backup(run_directory)
                shard_paths = [
                    Path(SHARDS_DIRECTORY, shard.path.name) for shard in list_shards(run_directory)
                ]
                for path in (*shard_paths, REQUEST_FILE, SUBMITTED_FILE, Path(self.file_name)):
                    if (run_directory / path).exists():
                        (backup_directory / path).parent.mkdir(parents=True, exist_ok=True)
                        (run_directory / path).replace(backup_directory / path)
                        moved_paths.append(path)
            is_written = True
            yield
        except BaseException:
            has_started = is_written and (
                list_shards(run_directory) or (run_directory / QUEUED_FILE).exists()
            )
            if moved_paths and not has_started and backup_directory.exists():
                if is_written:
                    manifest_path.unlink()
                for path in reversed(moved_paths):
                    (backup_directory / path).replace(run_directory / path)
            if moved_paths:
                remove_backup(run_directory)
            raise
