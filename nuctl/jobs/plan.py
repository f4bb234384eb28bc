"""Split the missing items into shards, and choose the number of cores and jobs."""

import math
from dataclasses import dataclass

from nuctl.errors import InputError
from nuctl.jobs.cluster import DEFAULT_JOB_CORES, Cluster, parse_memory_mib, parse_walltime_seconds
from nuctl.jobs.memory import get_memory_limit_gib
from nuctl.jobs.processes import count_default_cores
from nuctl.jobs.shards import count_items, split_ranges
from nuctl.jobs.work import Work

MAX_SHARDS = 100_000  # each is a file in one directory
MAX_ARRAY_ELEMENTS = 1000  # SLURM's default MaxArraySize
MIN_SHARD_SECONDS = 1.0  # amortizes the cost of dispatching and writing a shard
MAX_SHARD_SECONDS = 60.0  # bounds the time that a core loses when its job is killed
SHARDS_PER_CORE = 4  # balances the load between cores of unequal speed
JOB_STARTUP_SECONDS = 5.0  # from the start of a job until its worker is ready
MIN_WORK_TO_STARTUP_RATIO = 3  # request another core only if it computes this many times its startup time
WORKER_MEMORY_GIB = 0.5  # of the process that dispatches shards to a job's cores


@dataclass(frozen=True)
class ExecutionPlan:
    """The shards to compute and the resources to request for them."""

    shards: list[range]
    core_count: int  # local, or per job
    job_count: int = 0  # maximum number of concurrent jobs
    array_length: int = 0  # of the job array of a detached run
    memory_mib: int = 0  # per job


def build_plan(work: Work, missing_ranges: list[range], cluster: Cluster) -> ExecutionPlan:
    """Return the plan that computes `missing_ranges`, or raise InputError if it exceeds a limit."""
    if cluster.kind == "slurm":
        return _build_slurm_plan(work, missing_ranges, cluster)
    shards = _split_into_shards(work, missing_ranges, cluster, MIN_SHARD_SECONDS / _get_item_seconds(work))
    max_processes = int(get_memory_limit_gib() / work.memory_gib)
    return ExecutionPlan(shards, cluster.cores or max(1, min(count_default_cores(), max_processes)))


def _build_slurm_plan(work: Work, missing_ranges: list[range], cluster: Cluster) -> ExecutionPlan:
    item_count, item_seconds = count_items(missing_ranges), _get_item_seconds(work)
    startup_seconds = JOB_STARTUP_SECONDS + work.startup_seconds
    usable_seconds = parse_walltime_seconds(cluster.walltime) - startup_seconds

    if cluster.shard_size:  # an explicit shard size determines the parallelism
        core_count, job_count = cluster.cores or DEFAULT_JOB_CORES, cluster.jobs
    else:
        min_core_seconds = MIN_WORK_TO_STARTUP_RATIO * startup_seconds
        max_total_cores = max(1, int(item_count * work.seconds_per_item / min_core_seconds))
        core_count = cluster.cores or min(DEFAULT_JOB_CORES, max_total_cores)
        job_count = max(1, min(cluster.jobs, max_total_cores // core_count))
    core_seconds = item_count * item_seconds / (job_count * core_count)
    shards_per_core = max(1, min(SHARDS_PER_CORE, int(core_seconds / MIN_SHARD_SECONDS)))
    target_seconds = min(core_seconds / shards_per_core, MAX_SHARD_SECONDS, usable_seconds / 10)
    shards = _split_into_shards(work, missing_ranges, cluster, target_seconds / item_seconds)

    max_shard_size = max(map(len, shards))
    shard_seconds = max_shard_size * item_seconds
    if shard_seconds > usable_seconds:
        advice = "increase `walltime` or reduce `shard_size`" if max_shard_size > 1 else "increase `walltime`"
        raise InputError(
            f"a shard of {max_shard_size:,} {work.noun} needs about "
            f"{format_duration(startup_seconds + shard_seconds)}, more than the walltime of "
            f"{cluster.walltime}; {advice}"
        )
    core_count = cluster.cores or min(core_count, len(shards))
    job_count = min(job_count, math.ceil(len(shards) / core_count))

    # An array element that times out is not resubmitted, so each gets work for only half its walltime.
    shards_per_element = core_count * max(1, int(usable_seconds / 2 / shard_seconds))
    min_array_length = math.ceil(len(shards) / shards_per_element)
    if cluster.detach and min_array_length > MAX_ARRAY_ELEMENTS:
        raise InputError(
            f"the run needs {min_array_length:,} jobs with a walltime of {cluster.walltime}, but a job array "
            f"is limited to {MAX_ARRAY_ELEMENTS:,} elements; increase `walltime` or `cores`"
        )
    array_length = min(max(job_count, min_array_length), MAX_ARRAY_ELEMENTS)
    memory = cluster.memory or f"{core_count * work.memory_gib + WORKER_MEMORY_GIB:.3f}GiB"
    return ExecutionPlan(shards, core_count, job_count, array_length, parse_memory_mib(memory))


def _get_item_seconds(work: Work) -> float:
    """Return `work.seconds_per_item`, clamped above zero so that it can be a divisor."""
    return max(work.seconds_per_item, 1e-9)


def _split_into_shards(
    work: Work, missing_ranges: list[range], cluster: Cluster, target_size: float
) -> list[range]:
    """Split `missing_ranges` into shards of `cluster.shard_size`, or else about `target_size`, items."""
    item_count, block_size = count_items(missing_ranges), work.multiple_of
    blocks_per_shard = math.ceil(max(target_size, item_count / MAX_SHARDS, 1) / block_size)
    shard_size = cluster.shard_size or block_size * blocks_per_shard
    if (max_size := work.max_shard_items) and shard_size > max_size:
        shard_size = max_size - max_size % block_size or max_size
    if item_count > shard_size * MAX_SHARDS:
        advice = "increase `shard_size`" if shard_size == cluster.shard_size else "request fewer per command"
        raise InputError(
            f"{item_count:,} {work.noun} in shards of {shard_size:,} would be over the limit of "
            f"{MAX_SHARDS:,} shards; {advice}"
        )
    return split_ranges(missing_ranges, shard_size)


def format_plan(plan: ExecutionPlan, work: Work, cluster: Cluster) -> str:
    """Return a one-line summary of the items, estimated CPU time, shards and resources of `plan`."""
    item_count, cores_text = count_items(plan.shards), format_count(plan.core_count, "core")
    resources = {
        "local": f"on up to {cores_text} of this machine",
        "scheduler": f"on the scheduler at {cluster.address}",
        "slurm": f"on {format_count(plan.job_count, 'job')} of {cores_text}",
    }[cluster.kind]
    if cluster.detach:
        resources += f" at a time, in an array of {plan.array_length:,}"
    cpu_time = format_duration(item_count * work.seconds_per_item)
    return (
        f"{item_count:,} of {work.total:,} {work.noun} to compute, about {cpu_time} on one core: "
        f"{format_count(len(plan.shards), 'shard')} of up to {max(map(len, plan.shards)):,}, {resources}"
    )


def format_count(count: int, noun: str) -> str:
    """Return `count` with the singular or plural of `noun`, such as "1 job" or "1,200 jobs"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"
