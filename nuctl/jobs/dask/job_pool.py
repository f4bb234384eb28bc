"""Match the number of SLURM worker jobs to the remaining shards, and detect jobs that fail."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from nuctl.errors import NuctlError
from nuctl.jobs.plan import ExecutionPlan
from nuctl.jobs.progress import Progress
from nuctl.jobs.slurm import commands as slurm
from nuctl.jobs.slurm.states import (
    TERMINAL_STATES,
    SlurmJob,
    format_queue_summary,
    get_permanent_block_reason,
    list_pending_reasons,
)
from nuctl.jobs.slurm.subprocess_runner import SlurmTimeoutError

MAX_SUBMISSIONS_PER_POLL = 20
MIN_POLL_INTERVAL_SECONDS = 1.0
MAX_POLL_INTERVAL_SECONDS = 30.0  # polling backs off, because all users of a site share the controller
SUBMIT_RETRY_DELAY_SECONDS = 60.0  # after sbatch has rejected an additional job
OUTAGE_TIMEOUT_SECONDS = 300.0  # how long squeue may fail while no worker is connected
MAX_LAUNCH_FAILURES_PER_JOB = 3  # the count is reset whenever a worker connects
INTERRUPTED_STATES = {"CANCELLED", "NODE_FAIL", "PREEMPTED"}  # terminal states that the job did not cause


class WorkerJobPool:
    """The worker jobs of one driver. It polls the SLURM queue, which dask-jobqueue does not do."""

    def __init__(self, run_directory: Path, plan: ExecutionPlan, progress: Progress) -> None:
        self.run_directory, self.plan, self.progress = run_directory, plan, progress
        self.connected_job_ids: set[str] = set()  # every job whose worker has ever connected
        self.last_failed_job_id: str | None = None
        self._unfinished_job_ids: set[str] = set()
        self._requested_submissions = self._finished_submissions = 0
        # Decremented on each startup failure, so that a broken configuration cannot resubmit indefinitely.
        self._max_job_count = plan.job_count
        self._startup_failure_message = ""
        self._submit_error: Exception | None = None
        self._submit_retry_time = 0.0
        self._submitter = slurm.JobSubmitter(run_directory)
        self._is_controller_reachable = True
        self._launch_failure_ids: set[str] = set()
        self._reported_reasons: set[str] = set()
        self._submit_lock = threading.Lock()
        self._last_change_time = self._last_response_time = time.monotonic()
        self._last_poll_time = -math.inf
        self._worker_count = 0

    def submit_job(self, script: slurm.JobScript) -> None:
        """Submit one job, and store any error: dask calls this from a thread that would only log it."""
        with self._submit_lock:
            try:
                if not (self._submitter.stop_event.is_set() or self._submit_error):
                    self._unfinished_job_ids.add(self._submitter.submit_job(script))
            except (NuctlError, OSError) as error:
                self._submit_error = error
                self._submit_retry_time = time.monotonic() + SUBMIT_RETRY_DELAY_SECONDS
                if self._unfinished_job_ids:
                    self.progress.log_message(f"continuing with the jobs that SLURM has accepted: {error}")
            finally:
                self._finished_submissions += 1

    def close(self) -> None:
        """Stop submitting and cancel all jobs of the run."""
        self._submitter.stop_event.set()
        with self._submit_lock:
            try:
                if self._is_controller_reachable:
                    slurm.clear_queue(self.run_directory)
            except SlurmTimeoutError as error:
                self._is_controller_reachable = False
                raise NuctlError(
                    f"jobs may remain in the queue; run `nuctl cancel` later: {error}"
                ) from error

    def reconcile_jobs(
        self, remaining_shard_count: int, worker_count: int, scale_cluster: Callable[[int], object]
    ) -> None:
        """Poll the queue if a poll is due, then add jobs through `scale_cluster` or cancel surplus jobs."""
        now = time.monotonic()
        if worker_count != self._worker_count:
            if worker_count > self._worker_count:
                self._launch_failure_ids.clear()
            self._worker_count, self._last_change_time = worker_count, now
        backoff_seconds = (now - self._last_change_time) / 5
        poll_interval = min(max(MIN_POLL_INTERVAL_SECONDS, backoff_seconds), MAX_POLL_INTERVAL_SECONDS)
        is_submitting = self._finished_submissions < self._requested_submissions
        if is_submitting or now - self._last_poll_time < poll_interval:
            return
        self._last_poll_time = now
        try:
            jobs = slurm.list_jobs(self.run_directory, retry=False)  # retries would block shard dispatch
        except NuctlError as error:
            if not worker_count and now - self._last_response_time > OUTAGE_TIMEOUT_SECONDS:
                raise
            self.progress.set_job_summary(f"SLURM is not responding: {error}")
            return
        self._last_response_time = now
        self._record_finished_jobs(jobs)
        active_jobs = self._cancel_failed_launches([job for job in jobs if job.is_active])
        self._raise_if_unrecoverable(active_jobs)
        self._report_queue(active_jobs)

        target_count = min(self._max_job_count, math.ceil(remaining_shard_count / self.plan.core_count))
        missing_count = target_count - len(active_jobs)
        if missing_count > 0 and now >= self._submit_retry_time:
            self._submit_error, self._last_change_time = None, now
            self._requested_submissions += min(missing_count, MAX_SUBMISSIONS_PER_POLL)
            scale_cluster(self._requested_submissions)
        elif missing_count < 0:
            self._try_cancel_jobs([job for job in active_jobs if job.state == "PENDING"][:-missing_count])

    def _report_queue(self, active_jobs: list[SlurmJob]) -> None:
        """Log each new pending reason, and update the job summary of the progress display."""
        for message in list_pending_reasons(
            job for job in active_jobs if job.reason not in self._reported_reasons
        ):
            self.progress.log_message(message)
        self._reported_reasons = {job.reason for job in active_jobs}
        if self._requested_submissions:
            starting_count = sum(
                job.state == "RUNNING" and job.id not in self.connected_job_ids for job in active_jobs
            )
            suffix = f", {starting_count} not yet connected" if starting_count else ""
            self.progress.set_job_summary(format_queue_summary(active_jobs) + suffix)

    def _try_cancel_jobs(self, jobs: list[SlurmJob]) -> None:
        with suppress(NuctlError):  # the next poll finds them again
            slurm.cancel_jobs(self.run_directory, jobs, retry=False)

    def _cancel_failed_launches(self, active_jobs: list[SlurmJob]) -> list[SlurmJob]:
        """Cancel the jobs that SLURM holds after a launch failure, and return the others.

        The cause is usually one faulty node, so a replacement job is likely to start.
        """
        failed_jobs = [job for job in active_jobs if job.has_launch_failure]
        max_failure_count = MAX_LAUNCH_FAILURES_PER_JOB * self.plan.job_count
        for job in failed_jobs:
            if job.id not in self._launch_failure_ids:
                self._launch_failure_ids.add(job.id)
                self._unfinished_job_ids.discard(job.id)
                self.progress.log_message(f"replacing job {job.id}, which SLURM holds: {job.reason}")
            if not self._worker_count and len(self._launch_failure_ids) >= max_failure_count:
                raise NuctlError(f"SLURM failed to launch {len(self._launch_failure_ids)} jobs: {job.reason}")
        self._try_cancel_jobs(failed_jobs)
        return [job for job in active_jobs if not job.has_launch_failure]

    def _record_finished_jobs(self, jobs: list[SlurmJob]) -> None:
        """Remove jobs in a terminal state from the unfinished set, and record those that failed."""
        states = {job.id: job.state for job in jobs}
        for job_id in sorted(self._unfinished_job_ids):
            if (state := states.get(job_id, "COMPLETED")) not in TERMINAL_STATES:
                continue
            self._unfinished_job_ids.remove(job_id)
            self._submit_retry_time = 0.0  # the job has freed a slot under any submission limit
            if job_id not in self.connected_job_ids and state not in INTERRUPTED_STATES:
                self._max_job_count -= 1
                log_tail = slurm.read_log_tail(self.run_directory, job_id)
                self._startup_failure_message = (
                    f"job {job_id} ended as {state} before its worker connected\n{log_tail}"
                )
                if self.connected_job_ids:
                    self.progress.log_message(self._startup_failure_message)
            elif state != "COMPLETED" and job_id in self.connected_job_ids:
                self.last_failed_job_id = job_id
                self.progress.log_message(f"job {job_id} ended as {state}; its shards are reassigned")

    def _raise_if_unrecoverable(self, active_jobs: list[SlurmJob]) -> None:
        """Raise NuctlError if no job is running and none can be expected to start a worker."""
        if any(job.state == "RUNNING" for job in active_jobs):
            return
        if self._startup_failure_message and not (self.connected_job_ids and self._max_job_count):
            raise NuctlError(self._startup_failure_message)
        if self._submit_error and self._submit_retry_time and not active_jobs:
            raise NuctlError(f"SLURM rejected the job: {self._submit_error}")
        if block_reason := get_permanent_block_reason(active_jobs):
            raise NuctlError(block_reason)
