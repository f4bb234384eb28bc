"""A detached run: a throttled job array and a dependent follow-up job, without a driver."""

import time
from contextlib import suppress
from pathlib import Path

from nuctl.errors import NuctlError
from nuctl.jobs.run_directory import write_array_plan
from nuctl.jobs.slurm import commands as slurm
from nuctl.jobs.slurm.states import SlurmJob, get_permanent_block_reason, list_pending_reasons

SCHEDULING_POLL_DELAYS_SECONDS = (0, 0.5, 1, 1.5, 2)


def submit_detached_run(
    run_directory: Path, shards: list[range], scripts: list[slurm.JobScript]
) -> tuple[str, list[str]]:
    """Submit all `scripts` or none. Return the array's job id and messages for unusual pending reasons."""
    array_script, *follow_up_scripts = scripts
    write_array_plan(run_directory, shards)
    submitter = slurm.JobSubmitter(run_directory)
    try:
        array_id = submitter.submit_job(array_script)
        for script in follow_up_scripts:
            # With afterok, one failed element would leave this job pending indefinitely.
            submitter.submit_job(script, f"--dependency=afterany:{array_id}")
        # SLURM reports reasons such as PartitionTimeLimit only after it has queued the job.
        elements = _wait_for_scheduling(run_directory)
        if block_reason := get_permanent_block_reason(elements):
            raise NuctlError(block_reason)
    except BaseException:
        slurm.clear_queue(run_directory)
        raise
    return array_id, list_pending_reasons(elements)


def _wait_for_scheduling(run_directory: Path) -> list[SlurmJob]:
    """Return the active array elements once one has started or has a pending reason, or [] on timeout."""
    for delay in SCHEDULING_POLL_DELAYS_SECONDS:
        time.sleep(delay)
        with suppress(NuctlError):  # the jobs are accepted, whether or not squeue responds
            jobs = slurm.list_jobs(run_directory, retry=False)
            elements = [job for job in jobs if job.role == "array" and job.is_active]
            if not elements or any(job.state != "PENDING" or job.reason != "None" for job in elements):
                return elements
    return []
