"""An attached run on SLURM: a dask scheduler in the driver process, and one worker in each job."""

import asyncio
import functools
import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import dask
from dask_jobqueue import SLURMCluster
from dask_jobqueue.slurm import SLURMJob
from distributed import Client, Scheduler, SchedulerPlugin, Security
from distributed.core import Status

from nuctl.errors import NuctlError
from nuctl.jobs.cluster import Cluster
from nuctl.jobs.dask.dispatch import ShardLostError, dispatch_shards
from nuctl.jobs.dask.job_pool import WorkerJobPool
from nuctl.jobs.dask.tls import HTTP_ADDRESS, NO_HTTP_ROUTES, create_temporary_keys
from nuctl.jobs.dask.worker import compute_on_worker
from nuctl.jobs.plan import ExecutionPlan
from nuctl.jobs.progress import Progress
from nuctl.jobs.slurm import commands as slurm
from nuctl.jobs.slurm.scripts import build_worker_script
from nuctl.jobs.work import ShardTask

DASK_SETTINGS = NO_HTTP_ROUTES | {
    # nuctl retries shards and replaces jobs, so dask must do neither.
    "distributed.scheduler.allowed-failures": 0,
    "distributed.deploy.lost-worker-timeout": "365 days",
    "distributed.scheduler.no-workers-timeout": None,
    "distributed.scheduler.idle-timeout": None,
}


class _DelegatingJob(SLURMJob):
    """Delegates submission to `submit_job`, as dask-jobqueue quotes nothing and has no sbatch timeout."""

    def __init__(self, *arguments: Any, submit_job: Callable[[], None], **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._submit_to_pool = submit_job

    async def start(self) -> None:
        await asyncio.to_thread(self._submit_to_pool)
        self.status = Status.running

    async def close(self) -> None:
        self.status = Status.closed  # WorkerJobPool cancels all jobs in one call


class _ConnectionTracker(SchedulerPlugin):
    """Adds the job id of each worker that connects to `connected_job_ids`."""

    def __init__(self, connected_job_ids: set[str]) -> None:
        self.connected_job_ids = connected_job_ids

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self.connected_job_ids.add(str(scheduler.workers[worker].name))


def run_on_slurm(
    hosts: list[str], task: ShardTask, plan: ExecutionPlan, cluster: Cluster, progress: Progress
) -> None:
    """Compute `plan.shards` in worker jobs that connect to a scheduler on any of the addresses `hosts`."""
    run_directory = task.run_directory
    job_pool = WorkerJobPool(run_directory, plan, progress)
    build_script = functools.cache(functools.partial(build_worker_script, run_directory, plan, cluster))

    def submit_job() -> None:
        urls = tuple(listener.contact_address for listener in dask_cluster.scheduler.listeners)
        job_pool.submit_job(build_script(urls))

    def poll_workers(remaining_shard_count: int) -> int:
        thread_counts = client.nthreads()
        job_pool.reconcile_jobs(remaining_shard_count, len(thread_counts), dask_cluster.scale)
        return sum(thread_counts.values())

    with ExitStack() as stack:
        stack.enter_context(dask.config.set(DASK_SETTINGS))
        security = stack.enter_context(create_temporary_keys(run_directory))
        dask_cluster = stack.enter_context(_start_dask_cluster(hosts, plan, security, submit_job))
        dask_cluster.scheduler.add_plugin(_ConnectionTracker(job_pool.connected_job_ids))
        client = stack.enter_context(Client(dask_cluster, set_as_default=False))
        # Cancel the jobs before dask closes, and twice, because a signal may interrupt the first call.
        stack.callback(job_pool.close)
        stack.callback(job_pool.close)
        try:
            compute_shard = functools.partial(compute_on_worker, task)
            dispatch_shards(client, compute_shard, plan.shards, progress, poll_workers)
        except ShardLostError as error:
            job_id = job_pool.last_failed_job_id
            log_tail = f"\n{slurm.read_log_tail(run_directory, job_id)}" if job_id else ""
            raise NuctlError(f"{error}{log_tail}") from error


def _start_dask_cluster(
    hosts: list[str], plan: ExecutionPlan, security: Security, submit_job: Callable[[], None]
) -> SLURMCluster:
    return SLURMCluster(
        job_cls=_DelegatingJob,  # type: ignore[arg-type]
        submit_job=submit_job,
        cores=plan.core_count,
        processes=1,
        memory=f"{plan.memory_mib}MiB",
        security=security,
        silence_logs=logging.CRITICAL,
        scheduler_options={"host": hosts, "port": 0, "dashboard": False, "dashboard_address": HTTP_ADDRESS},
    )
