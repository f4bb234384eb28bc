"""Inspect or cancel a run from outside its driver process."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nuctl.errors import InputError, NuctlError
from nuctl.formats.files import read_text
from nuctl.jobs.lock import RunLockedError, has_live_driver, lock_run_directory
from nuctl.jobs.run_directory import (
    LOGS_DIRECTORY,
    STOP_FILE,
    SUBMITTED_FILE,
    is_run_directory,
    read_request,
    remove_backup,
    remove_stale_files,
)
from nuctl.jobs.shards import count_items, find_missing_ranges, list_shards
from nuctl.jobs.slurm import commands as slurm
from nuctl.jobs.slurm.states import SlurmJob, is_stuck, list_pending_reasons

DRIVER_STOP_TIMEOUT_SECONDS = 60
HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
RunState = Literal["running", "detached", "stuck", "done", "stopped"]


@dataclass(frozen=True)
class RunStatus:
    """The progress of a run, as `run_status` returns it.

    Attributes:
        state: "running", "detached", "stuck", "stopped" or "done".
        done: Number of requested items in readable shards.
        total: Number of items in the latest request.
        noun: Plural name of the items, such as "toys".
        jobs: The run's active SLURM jobs.
        notes: Problems, next steps and log tails.
    """

    state: RunState
    done: int
    total: int
    noun: str
    jobs: list[SlurmJob]
    notes: list[str]


def run_status(folder: Path) -> RunStatus:
    """Return the state, progress and SLURM jobs of a run, without modifying it.

    Args:
        folder: Run directory.

    Raises:
        InputError: If `folder` is not a run directory.
    """
    run_directory = _resolve_run_directory(folder)
    # Query the driver and the queue before the shards, or a run that finishes in between appears stopped.
    has_driver, request = has_live_driver(run_directory), read_request(run_directory)
    jobs = slurm.list_active_jobs(run_directory)
    roles, shards = {job.role for job in jobs}, list_shards(run_directory)
    valid_ranges = [shard.items for shard in shards if _is_readable_shard(shard.path, hdf5=request.hdf5)]
    done_count = request.total - count_items(find_missing_ranges(valid_ranges, request.total))

    damaged_count = len(shards) - len(valid_ranges)
    notes = [f"damaged shards: {damaged_count}"] if damaged_count else []
    notes += list_pending_reasons(jobs)
    state: RunState
    if is_stuck(jobs):
        state = "stuck"
    elif has_driver:
        state = "running"
    elif roles - {"worker"}:
        state = "detached"
    elif done_count == request.total > 0:
        state = "done"
    else:
        state = "stopped"
        notes.append("rerun the same command to compute the missing shards")
    if "worker" in roles and not has_driver:
        notes.append("the driver has exited and left jobs in the queue; `nuctl cancel` removes them")
    if done_count < request.total:
        notes += _read_latest_log(run_directory, "array", "worker")
    notes += _read_latest_log(run_directory, "then")
    return RunStatus(state, done_count, request.total, request.noun, jobs, notes)


def cancel_run(folder: Path) -> tuple[bool, int]:
    """Stop a run's driver and cancel its SLURM jobs. Finished shards are kept.

    Args:
        folder: Run directory.

    Returns:
        Whether a driver was running, and the number of jobs that were active.

    Raises:
        InputError: If `folder` is not a run directory.
        NuctlError: If the driver does not exit within 60 s, or SLURM does not cancel the jobs.
    """
    run_directory = _resolve_run_directory(folder)
    had_driver, job_count = has_live_driver(run_directory), len(slurm.list_active_jobs(run_directory))
    deadline = time.monotonic() + DRIVER_STOP_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        (run_directory / STOP_FILE).touch()  # in every iteration, because a starting driver deletes it
        with suppress(RunLockedError), lock_run_directory(run_directory, timeout_seconds=1):
            (run_directory / STOP_FILE).unlink(missing_ok=True)
            slurm.clear_queue(run_directory)
            remove_stale_files(run_directory)
            remove_backup(run_directory)
            return had_driver, job_count
    slurm.cancel_jobs(run_directory, slurm.list_active_jobs(run_directory))
    raise NuctlError(
        f"{run_directory}: the driver did not exit within {DRIVER_STOP_TIMEOUT_SECONDS} s; it is suspended "
        "or in an uninterruptible call, so run `nuctl cancel` again later"
    )


def _resolve_run_directory(path: Path) -> Path:
    if not is_run_directory(Path(path)):
        raise InputError(f"{path}: is not a run directory")
    return Path(path).resolve()


def _is_readable_shard(path: Path, *, hdf5: bool) -> bool:
    """Return whether HDF5 opens `path`. If `hdf5` is False, a file in another format counts as readable.

    `Work.is_whole` is unavailable here, because a run directory never names code to execute.
    """
    from nuctl.formats.hdf5 import is_valid_hdf5  # NumPy and h5py are slow to import

    if not hdf5:
        with path.open("rb") as file:
            if not HDF5_SIGNATURE.startswith(file.read(len(HDF5_SIGNATURE))):
                return True
    return is_valid_hdf5(path)


def _read_latest_log(run_directory: Path, *roles: slurm.JobRole) -> list[str]:
    """Return the tail of the newest non-empty log of `roles` in the latest submission, as 0 or 1 strings.

    Workers and array elements log nothing unless they fail.
    """
    if not (run_directory / SUBMITTED_FILE).exists():
        return []
    records = (line.partition(" ") for line in read_text(run_directory / SUBMITTED_FILE).splitlines())
    job_ids = {job_id for job_id, _, role in records if role in roles}
    logs = [
        log
        for log in (run_directory / LOGS_DIRECTORY).glob("*.log")
        if log.stem.partition("_")[0] in job_ids and log.stat().st_size
    ]
    logs.sort(key=lambda log: log.stat().st_mtime)
    return [slurm.read_log_tail(run_directory, log.stem) for log in logs[-1:]]
