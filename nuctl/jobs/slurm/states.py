"""Classify SLURM's job states and reason codes: https://slurm.schedmd.com/job_reason_codes.html"""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

TERMINAL_STATES = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED",
    "TIMEOUT",
}  # fmt: skip
RESOURCE_ADVICE = "check `partition`, `walltime`, `cores`, `memory` and `account`"
# The request is unsatisfiable, so the job would stay pending indefinitely. SLURM 26.11 reports
# PartitionCpuLimit where earlier releases report PartitionConfig for too many CPUs.
_PERMANENT_REASONS = re.compile(
    r"Partition(Config|CpuLimit|TimeLimit)|BadConstraints|DependencyNeverSatisfied|MaxMemPerLimit"
    r"|Invalid(Account|QOS)|(Account|QOS)NotAllowed|QOSMin\w+|(Assoc|QOS)Max\w+Per(Job|Node)\w*"
)
# These clear when maintenance ends. SLURM also reports PartitionNodeLimit for nodes that are down or drained.
_MAINTENANCE_REASONS = re.compile(r"Partition(Down|Inactive|NodeLimit)")
# SLURM holds a job whose launch failed, with a free-text reason such as "launch failed requeued held".
_LAUNCH_FAILURE_REASONS = re.compile(r".*requeued.*held.*|JobHoldMaxRequeue")
_HELD_REASONS = re.compile(r"JobHeld(Admin|User)|ReservationDeleted")
_HELD_STATES = {"REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"}


class SlurmJob(NamedTuple):
    """One row of squeue's output.

    Attributes:
        id: Job id, such as "1234", or "1234_7" for an array element.
        role: "worker", "array", or "then" for the follow-up job of an array.
        state: SLURM's job state, such as "PENDING".
        partition: Partition name, or several separated by commas.
        reason: SLURM's reason code, such as "Priority".
    """

    id: str
    role: str
    state: str
    partition: str
    reason: str

    @property
    def submission_id(self) -> str:
        """The id that sbatch returned, without an array index."""
        return self.id.partition("_")[0]

    @property
    def is_active(self) -> bool:
        return self.state not in TERMINAL_STATES and self.state != "COMPLETING"

    @property
    def is_permanently_blocked(self) -> bool:
        # With several partitions, the reason applies to only one of them.
        return "," not in self.partition and self._is_pending_for(_PERMANENT_REASONS)

    @property
    def has_launch_failure(self) -> bool:
        return self._is_pending_for(_LAUNCH_FAILURE_REASONS)

    @property
    def is_held(self) -> bool:
        return self.has_launch_failure or self._is_pending_for(_HELD_REASONS) or self.state in _HELD_STATES

    @property
    def blocking_message(self) -> str | None:
        """A message that explains why the job cannot start, or None if it is only waiting to be scheduled."""
        if self.is_permanently_blocked:
            return (
                f"job {self.id} can never start in partition {self.partition}: SLURM's reason is "
                f"{self.reason}; {RESOURCE_ADVICE}"
            )
        if self.is_held:
            is_admin_hold = "Admin" in self.reason
            advice = (
                "contact the site's administrators" if is_admin_hold else f"try `scontrol release {self.id}`"
            )
            return f"job {self.id} is held ({self.reason}) and will not start until it is released; {advice}"
        if self._is_pending_for(_MAINTENANCE_REASONS):
            return (
                f"partition {self.partition} is unavailable ({self.reason}); the jobs stay pending meanwhile"
            )
        return None

    def _is_pending_for(self, reasons: re.Pattern[str]) -> bool:
        return self.state == "PENDING" and bool(reasons.fullmatch(self.reason))


def format_queue_summary(jobs: Iterable[SlurmJob]) -> str:
    """Return the active jobs' counts by state, such as "3 jobs running, 5 pending (Priority, Resources)"."""
    active_jobs = [job for job in jobs if job.is_active]
    state_counts = Counter(job.state.lower() for job in active_jobs)
    running_count, pending_count = state_counts.pop("running", 0), state_counts.pop("pending", 0)
    reasons = sorted({job.reason for job in active_jobs if job.state == "PENDING"} - {"None"})
    return ", ".join(
        [
            f"{running_count:,} job{'s' * (running_count != 1)} running",
            f"{pending_count:,} pending" + (f" ({', '.join(reasons)})" if reasons else ""),
            *(f"{count:,} {state}" for state, count in state_counts.items()),
        ]
    )


def list_pending_reasons(jobs: Iterable[SlurmJob]) -> list[str]:
    """Return one `blocking_message` for each distinct reason code that has one."""
    return list({job.reason: message for job in jobs if (message := job.blocking_message)}.values())


def is_stuck(jobs: Iterable[SlurmJob]) -> bool:
    """Return whether there are active jobs and all of them need manual intervention to start."""
    independent_jobs = _select_independent_jobs(jobs)
    return bool(independent_jobs) and all(
        job.is_permanently_blocked or job.is_held for job in independent_jobs
    )


def get_permanent_block_reason(jobs: Iterable[SlurmJob]) -> str | None:
    """Return an error message if there are active jobs and all are permanently blocked, else None."""
    independent_jobs = _select_independent_jobs(jobs)
    if independent_jobs and all(job.is_permanently_blocked for job in independent_jobs):
        return independent_jobs[0].blocking_message
    return None


def _select_independent_jobs(jobs: Iterable[SlurmJob]) -> list[SlurmJob]:
    """Return the active jobs, excluding the follow-up job while any job that it depends on is active."""
    active_jobs = [job for job in jobs if job.is_active]
    return [job for job in active_jobs if job.role != "then"] or active_jobs
