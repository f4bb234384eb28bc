"""Submit, list and cancel the SLURM jobs of one run directory, and list the cluster's hosts."""

import hashlib
import os
import re
import shutil
import threading
import time
from bisect import bisect_left
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from nuctl.errors import InputError, NuctlError
from nuctl.formats.files import format_os_error, write_text
from nuctl.jobs.run_directory import LOGS_DIRECTORY, QUEUED_FILE, SUBMITTED_FILE
from nuctl.jobs.slurm.states import RESOURCE_ADVICE, TERMINAL_STATES, SlurmJob
from nuctl.jobs.slurm.subprocess_runner import (
    SlurmCommandError,
    SlurmTimeoutError,
    call_with_retry,
    run_slurm_command,
)

# In order of cancellation: cancelling the array first would release the dependent follow-up job, "then".
JobRole = Literal["then", "array", "worker"]
JOB_ROLES: tuple[JobRole, ...] = get_args(JobRole)

CANCEL_POLL_DELAYS_SECONDS = (0.3, 0.7, 2, 4, 8)  # few polls, because all users share the controller
LOG_TAIL_LINES = 15
LOG_TAIL_BYTES = 4000
_SUBMIT_LIMIT_PATTERN = re.compile(r"(Max|Grp)SubmitJob")
# The first pattern that matches sbatch's error selects the advice. MaxCpu and MaxMem are in limits' names.
_ADVICE_BY_REJECTION = {
    r"More processors|CPU count|MaxCpu|CpuLimit": "reduce `cores`, or choose another `partition`",
    r"Memory specification|MaxMem": "reduce `memory` or `cores`, or choose another `partition`",
    r"node configuration": "reduce `cores` or `memory` to fit one node, or choose another `partition`",
    _SUBMIT_LIMIT_PATTERN.pattern: "wait for your other jobs",
}
_CONTROLLER_PATTERN = re.compile(r"^SlurmctldHost\[\d+\] *= (?:\S+\()?([^\s()]+)", re.MULTILINE)


class JobScript(NamedTuple):
    """The text of a batch script, with its role and its sbatch options."""

    role: JobRole
    directives: list[str]
    text: str


def build_job_name(run_directory: Path, role: str) -> str:
    """Return the name by which jobs are looked up, which works even if the driver died before saving ids."""
    return f"nuctl-{hashlib.sha256(bytes(run_directory.resolve())).hexdigest()[:10]}-{role}"


def validate_script(script: JobScript) -> None:
    """Raise InputError if `sbatch --test-only` rejects `script`."""
    cluster_name = _get_cluster_name()
    try:
        call_with_retry(partial(_run_sbatch, None, script, cluster_name, "--test-only"))
    except SlurmTimeoutError:
        raise
    except NuctlError as error:
        internal_options = ("--job-name", "--output", "--export")
        requested = " ".join(
            option for option in script.directives if not option.startswith(internal_options)
        )
        message = f"cannot submit a job with {requested}: {error}"
        if isinstance(error, SlurmCommandError):  # otherwise sbatch did not run
            matches = (
                text for pattern, text in _ADVICE_BY_REJECTION.items() if re.search(pattern, str(error))
            )
            message += f"; {next(matches, RESOURCE_ADVICE)}"
        raise InputError(message) from error


def count_free_queue_slots(array_script: JobScript, requested_count: int) -> int:
    """Return how many jobs, up to `requested_count`, SLURM would accept now.

    The limit may come from a partition, a QOS or any parent account, and queued jobs count towards it. So it
    is found by bisecting the array length with `sbatch --test-only`.
    """
    cluster_name = _get_cluster_name()

    def exceeds_limit(length: int) -> bool:
        try:
            _run_sbatch(None, array_script, cluster_name, "--test-only", f"--array=0-{length - 1}")
        except SlurmTimeoutError:
            raise
        except NuctlError as error:  # `validate_script` reports any other cause
            return bool(_SUBMIT_LIMIT_PATTERN.search(str(error)))
        return False

    if not call_with_retry(partial(exceeds_limit, requested_count)):
        return requested_count
    return bisect_left(
        range(1, requested_count), True, key=lambda length: call_with_retry(partial(exceeds_limit, length))
    )


class JobSubmitter:
    """Submits the jobs of one run sequentially, each exactly once.

    sbatch can fail after the controller has accepted the job. So it is retried only if the queue contains no
    untracked job of this run.
    """

    def __init__(self, run_directory: Path) -> None:
        self._run_directory, self._cluster_name = run_directory, _get_cluster_name()
        self._query_queue = partial(_run_squeue, run_directory, self._cluster_name, os.getuid())
        self._tracked_ids = {job.submission_id for job in call_with_retry(self._query_queue)}
        self._is_initialized = False
        self.stop_event = threading.Event()  # aborts the retries

    def submit_job(self, script: JobScript, *options: str) -> str:
        """Submit `script` with additional sbatch `options`, and return the job id."""
        if not self._is_initialized:
            (self._run_directory / LOGS_DIRECTORY).mkdir(exist_ok=True)
            write_text(self._run_directory / SUBMITTED_FILE, "")
            write_text(self._run_directory / QUEUED_FILE, self._cluster_name)
            self._is_initialized = True
        attempt_count = 0

        def attempt_submission() -> str:
            nonlocal attempt_count
            if attempt_count and (accepted_jobs := self._list_untracked_jobs(script.role)):
                return accepted_jobs[0].submission_id
            attempt_count += 1
            stdout = _run_sbatch(self._run_directory, script, self._cluster_name, "--parsable", *options)
            if not (match := re.search(r"^(\d+)(;\S+)?\s*$", stdout, re.MULTILINE)):
                raise SlurmCommandError(f"the output of sbatch contains no job id: {stdout.strip()}")
            return match[1]

        job_id = call_with_retry(attempt_submission, self.stop_event.wait)
        self._tracked_ids.add(job_id)
        with (self._run_directory / SUBMITTED_FILE).open("a") as file:
            file.write(f"{job_id} {script.role}\n")
        if attempt_count > 1:  # an overloaded controller may have accepted an earlier attempt late
            with suppress(NuctlError):
                duplicates = call_with_retry(
                    partial(self._list_untracked_jobs, script.role), self.stop_event.wait
                )
                self._tracked_ids |= {job.submission_id for job in duplicates}
                cancel_jobs(self._run_directory, duplicates)
        return job_id

    def _list_untracked_jobs(self, role: JobRole) -> list[SlurmJob]:
        jobs = self._query_queue()
        return [job for job in jobs if job.role == role and job.submission_id not in self._tracked_ids]


def list_jobs(run_directory: Path, *, retry: bool = True) -> list[SlurmJob]:
    """Return the run's jobs, including recently finished ones. If `retry` is False, run squeue only once."""
    # A run directory may have been copied to a machine without SLURM.
    if not (shutil.which("squeue") and (cluster_and_uid := _read_cluster_and_uid(run_directory))):
        return []
    query_queue = partial(_run_squeue, run_directory, *cluster_and_uid)
    return call_with_retry(query_queue) if retry else query_queue()


def list_active_jobs(run_directory: Path) -> list[SlurmJob]:
    return [job for job in list_jobs(run_directory) if job.is_active]


def cancel_jobs(run_directory: Path, jobs: Iterable[SlurmJob], *, retry: bool = True) -> None:
    """Run scancel for `jobs`. An array element cancels its entire array."""
    job_ids = sorted({job.submission_id for job in jobs})
    if job_ids and (cluster_and_uid := _read_cluster_and_uid(run_directory)):
        cluster_options = _build_cluster_options(cluster_and_uid[0])
        run_scancel = partial(run_slurm_command, "scancel", *cluster_options, "--quiet", *job_ids)
        call_with_retry(run_scancel) if retry else run_scancel()


def clear_queue(run_directory: Path) -> int:
    """Cancel the run's jobs, wait until they leave the queue, and return how many were active."""
    jobs = list_jobs(run_directory)
    active_count = sum(job.is_active for job in jobs)
    for delay in CANCEL_POLL_DELAYS_SECONDS:
        if all(job.state in TERMINAL_STATES for job in jobs):
            break
        for role in JOB_ROLES:
            cancel_jobs(run_directory, (job for job in jobs if job.is_active and job.role == role))
        time.sleep(delay)
        jobs = list_jobs(run_directory)
    if any(job.is_active for job in jobs):  # COMPLETING is tolerated, because that state can last long
        raise NuctlError(f"{run_directory}: SLURM has not cancelled the jobs; run `nuctl cancel` again")
    (run_directory / QUEUED_FILE).unlink(missing_ok=True)
    return active_count


def read_log_tail(run_directory: Path, job_id: str) -> str:
    """Return the path of a job's log, followed by its last lines or by the reason that it is unreadable."""
    path = run_directory / LOGS_DIRECTORY / f"{job_id}.log"
    try:
        with path.open("rb") as log:
            log.seek(max(0, path.stat().st_size - LOG_TAIL_BYTES))
            lines = log.read().decode(errors="replace").splitlines()[-LOG_TAIL_LINES:]
    except OSError as error:
        return f"{path}: {format_os_error(error)}; can the compute nodes write to the run directory?"
    return "\n  ".join([f"{path}:", *(lines or ["(empty)"])])


def list_node_addresses(partition: str | None) -> list[str]:
    """Return the distinct NodeAddr values, names or IP addresses, of `partition` or else of all nodes."""
    filters = [f"--partition={partition}"] if partition else []
    stdout = _query_configuration("sinfo", *filters, "--Node", "--noheader", "--format=%o")
    return list(dict.fromkeys(re.findall(r"^\S+$", stdout, re.MULTILINE)))  # --clusters adds a header line


def list_controller_addresses() -> list[str]:
    """Return the address of each SlurmctldHost, or its name if the configuration has no address."""
    return _CONTROLLER_PATTERN.findall(_query_configuration("scontrol", "show", "config"))


def _query_configuration(program: str, *arguments: str) -> str:
    """Return the stdout of `program`, or "" if the site denies the query, as with PrivateData=nodes."""
    command = [program, *_build_cluster_options(_get_cluster_name()), *arguments]
    try:
        return call_with_retry(partial(run_slurm_command, *command))
    except SlurmTimeoutError:
        raise
    except NuctlError:
        return ""


def _get_cluster_name() -> str:
    """Return the cluster that SBATCH_CLUSTERS or SLURM_CLUSTERS selects, or "" for the default cluster."""
    for variable in ("SBATCH_CLUSTERS", "SLURM_CLUSTERS"):
        if name := os.environ.get(variable):
            if "," in name or name == "all":
                raise InputError(
                    f"{variable} is '{name}', but a run's jobs must share a cluster; set it to a single name"
                )
            return name
    return ""


def _read_cluster_and_uid(run_directory: Path) -> tuple[str, int] | None:
    """Return the cluster name and uid of the run's jobs, which may differ from the caller's, or None."""
    path = run_directory / QUEUED_FILE
    try:
        return path.read_text().strip(), path.stat().st_uid
    except FileNotFoundError:
        return None


def _build_cluster_options(cluster_name: str) -> list[str]:
    return [f"--clusters={cluster_name}"] if cluster_name else []


def _run_squeue(run_directory: Path, cluster_name: str, uid: int) -> list[SlurmJob]:
    roles_by_name = {build_job_name(run_directory, role): role for role in JOB_ROLES}
    # The names are matched here, because SLURM 26.11 deprecates squeue's --name.
    filters = [*_build_cluster_options(cluster_name), f"--user={uid}"]
    stdout = run_slurm_command(
        "squeue", *filters, "--all", "--array", "--states=all", "--noheader", "--format=%i|%j|%T|%P|%r"
    )
    rows = (line.split("|", 4) for line in stdout.splitlines())  # --clusters adds a header line
    return [
        SlurmJob(row[0], roles_by_name[row[1]], *row[2:])
        for row in rows
        if len(row) == 5 and row[1] in roles_by_name
    ]


def _run_sbatch(run_directory: Path | None, script: JobScript, cluster_name: str, *options: str) -> str:
    # The directives are repeated as arguments, because SBATCH_* variables override those in a script.
    arguments = [*_build_cluster_options(cluster_name), *script.directives, *options]
    return run_slurm_command("sbatch", *arguments, stdin_text=script.text, cwd=run_directory)
