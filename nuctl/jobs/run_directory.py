"""The files that the jobs layer keeps in a run directory. All path constants are relative to it."""

import json
from contextlib import suppress
from pathlib import Path
from shutil import rmtree

from pydantic import Field, ValidationError

from nuctl.errors import InputError
from nuctl.formats.files import is_temporary_file, list_directory, read_text, write_text
from nuctl.formats.settings import MAX_SETTINGS_BYTES, Settings
from nuctl.jobs.shards import SHARDS_DIRECTORY

JOBS_DIRECTORY = Path("jobs")
LOCK_FILE = JOBS_DIRECTORY / "lock"
REQUEST_FILE = JOBS_DIRECTORY / "request.json"
# A file instead of a signal, so that it reaches a driver on another login node.
STOP_FILE = JOBS_DIRECTORY / "stop"
# Exists while SLURM may have jobs of this run. Contains their cluster's name, unless that is the default.
QUEUED_FILE = JOBS_DIRECTORY / "queued"
SUBMITTED_FILE = JOBS_DIRECTORY / "submitted.txt"  # the id and role of each job of the latest submission
ARRAY_PLAN_FILE = JOBS_DIRECTORY / "array.json"
# The run that `force=True` is replacing, kept until the new run no longer needs a rollback.
BACKUP_DIRECTORY = JOBS_DIRECTORY / "replaced"
LOGS_DIRECTORY = JOBS_DIRECTORY / "logs"
KEYS_DIRECTORY = JOBS_DIRECTORY / "keys"
CERTIFICATE_FILE = KEYS_DIRECTORY / "certificate.pem"
KEY_FILE = KEYS_DIRECTORY / "key.pem"


class RunRequest(Settings):
    """The contents of REQUEST_FILE: the number and kind of items that the latest command requested."""

    total: int = Field(default=0, ge=0, lt=2**63)
    noun: str = Field(default="items", pattern=r"^[\w -]+$")
    hdf5: bool = True  # whether every shard must be an HDF5 file; a user-defined task may write any format


def is_run_directory(directory: Path) -> bool:
    return not {LOCK_FILE.name, REQUEST_FILE.name}.isdisjoint(list_directory(directory / JOBS_DIRECTORY))


def validate_reserved_paths(directory: Path) -> None:
    """Raise InputError if `directory` is not a run directory but contains a path that a run would delete."""
    if is_run_directory(directory):
        return
    for path in (KEYS_DIRECTORY, STOP_FILE, QUEUED_FILE, SUBMITTED_FILE, ARRAY_PLAN_FILE, BACKUP_DIRECTORY):
        if (directory / path).exists():
            raise build_foreign_file_error(directory / path)


def build_foreign_file_error(path: Path) -> InputError:
    return InputError(
        f"{path}: is not part of a nuctl run and would be overwritten; choose another output path"
    )


def read_request(run_directory: Path) -> RunRequest:
    """Return the stored request, or an empty one if there is none."""
    path = run_directory / REQUEST_FILE
    if not path.exists():
        return RunRequest()
    try:
        return RunRequest.model_validate_json(read_text(path, max_bytes=MAX_SETTINGS_BYTES))
    except ValidationError as error:
        raise InputError(
            f"{path}: is damaged; delete it and rerun the command that created the run"
        ) from error


def read_requested_total(run_directory: Path) -> int:
    """Return the item count of the latest request. Shards of an earlier request may extend beyond it."""
    return read_request(run_directory).total


def write_request(run_directory: Path, request: RunRequest) -> None:
    """Write REQUEST_FILE and create the directory for the shards."""
    (run_directory / SHARDS_DIRECTORY).mkdir(exist_ok=True)
    write_text(run_directory / REQUEST_FILE, request.model_dump_json() + "\n")


def remove_stale_files(run_directory: Path) -> None:
    """Delete the temporary files and TLS keys of an interrupted run. The caller must hold the lock."""
    for directory in (run_directory / SHARDS_DIRECTORY, run_directory / JOBS_DIRECTORY):
        for name in filter(is_temporary_file, list_directory(directory)):
            (directory / name).unlink(missing_ok=True)
    remove_keys(run_directory)


def remove_keys(run_directory: Path) -> None:
    with suppress(OSError):
        (run_directory / KEY_FILE).unlink(missing_ok=True)
        (run_directory / CERTIFICATE_FILE).unlink(missing_ok=True)
        (run_directory / KEYS_DIRECTORY).rmdir()


def remove_backup(run_directory: Path) -> None:
    rmtree(run_directory / BACKUP_DIRECTORY, ignore_errors=True)


def write_array_plan(run_directory: Path, shards: list[range]) -> None:
    write_text(run_directory / ARRAY_PLAN_FILE, json.dumps([[items.start, items.stop] for items in shards]))


def read_array_plan(run_directory: Path) -> list[range]:
    return [range(start, stop) for start, stop in json.loads(read_text(run_directory / ARRAY_PLAN_FILE))]
