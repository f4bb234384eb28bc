"""The dask worker in a SLURM job. It has one thread per core, and each submits to a process pool."""

import asyncio
import logging
import threading
import time
from pathlib import Path
from typing import Any

import dask
import loky
from distributed import Security, Worker, get_worker
from distributed.comm import connect, get_address_host
from distributed.utils import get_ip

from nuctl.errors import NuctlError
from nuctl.jobs.dask.addresses import resolve_listen_address
from nuctl.jobs.dask.tls import HTTP_ADDRESS, NO_HTTP_ROUTES, read_keys
from nuctl.jobs.processes import PROCESS_DIED_MESSAGE
from nuctl.jobs.work import ShardTask

CONNECT_TIMEOUT_SECONDS = 60
ATTEMPT_TIMEOUT_SECONDS = 5  # bounds dask's backoff, so that a worker connects soon after an outage
RETRY_DELAY_SECONDS = 1
IDLE_TIMEOUT_SECONDS = 60  # an idle worker then exits, which releases the job's cores
SHARD_TIME_SAFETY_FACTOR = 1.25  # times the longest shard so far: the time needed to start another shard


class JobWorker(Worker):
    """A worker that computes in `pool` and starts no shard that would end after the monotonic `deadline`."""

    def __init__(
        self, *arguments: Any, pool: loky.ProcessPoolExecutor, deadline: float, **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        self._pool, self._deadline = pool, deadline
        self._running_shards: set[range] = set()
        self._max_shard_seconds = 0.0
        self._last_busy_time = time.monotonic()
        self._is_near_deadline = self._is_pool_broken = False

    def compute_shard(self, task: ShardTask, items: range) -> None:
        """Compute the shard for `items` in the pool, or block until exit if the job cannot finish it."""
        start_time = time.monotonic()
        if start_time + SHARD_TIME_SAFETY_FACTOR * self._max_shard_seconds > self._deadline:
            self._is_near_deadline = True
        else:
            self._running_shards.add(items)
            try:
                self._pool.submit(task.compute_shard, items).result()
                self._max_shard_seconds = max(self._max_shard_seconds, time.monotonic() - start_time)
                return
            except loky.BrokenProcessPool:
                self._is_pool_broken = True
            finally:
                self._last_busy_time = time.monotonic()
                self._running_shards.discard(items)
        threading.Event().wait()  # the scheduler reassigns the shard when this worker exits

    async def wait_until_idle(self) -> None:
        """Return when the worker stops or is idle for too long. Raise NuctlError if a pool process dies."""
        while self.status.name == "running":
            await asyncio.sleep(0.2)
            if self._is_pool_broken:
                raise NuctlError(PROCESS_DIED_MESSAGE)
            idle_seconds = 0 if self._running_shards else time.monotonic() - self._last_busy_time
            if idle_seconds > (0.2 if self._is_near_deadline else IDLE_TIMEOUT_SECONDS):
                # With expected=True, the shards assigned to this worker do not count as failed attempts.
                await self.scheduler.unregister(
                    address=self.address, expected=True, close=False, stimulus_id=f"leave-{self.name}"
                )
                return


def compute_on_worker(task: ShardTask, items: range) -> None:
    worker = get_worker()
    assert isinstance(worker, JobWorker)
    worker.compute_shard(task, items)


async def select_reachable_url(urls: list[str], security: Security) -> str:
    """Return the first of `urls` to complete a TLS handshake, or raise NuctlError after the timeout."""
    causes = dict.fromkeys(urls, "no response")
    connection_arguments = security.get_connection_args("worker")

    async def wait_for_handshake(url: str) -> str:
        while True:
            try:
                connection = await connect(url, timeout=ATTEMPT_TIMEOUT_SECONDS, **connection_arguments)
            except OSError as error:
                causes[url] = str(error.__cause__ or error).rpartition(": ")[2] or "no response"
                await asyncio.sleep(RETRY_DELAY_SECONDS)
            else:
                await connection.close()
                return url

    attempts = [asyncio.create_task(wait_for_handshake(url)) for url in urls]
    finished_attempts, _ = await asyncio.wait(
        attempts, timeout=CONNECT_TIMEOUT_SECONDS, return_when=asyncio.FIRST_COMPLETED
    )
    for attempt in attempts:
        attempt.cancel()
    if not finished_attempts:
        raise _build_connection_error(causes)
    return finished_attempts.pop().result()


def _build_connection_error(causes_by_url: dict[str, str]) -> NuctlError:
    details = " or ".join(f"{url} ({cause})" for url, cause in causes_by_url.items())
    return NuctlError(
        f"cannot reach the driver within {CONNECT_TIMEOUT_SECONDS} s at {details}; check the firewall, "
        "`host` or `interface`, and worker_interface in the site profile, or use `detach=True`, which needs "
        "no network"
    )


async def run_worker(
    run_directory: Path,
    urls: list[str],
    pool: loky.ProcessPoolExecutor,
    *,
    job_id: str,
    cores: int,
    deadline: float,
    interface: str | None,
) -> None:
    """Serve the scheduler at `urls` until it disconnects, the worker is idle or `deadline` is near."""
    logging.getLogger("distributed").setLevel(logging.WARNING)
    dask.config.set(NO_HTTP_ROUTES)
    security = read_keys(run_directory)
    url = await select_reachable_url(urls, security)
    worker = JobWorker(
        url,
        pool=pool,
        deadline=deadline,
        name=job_id,
        nthreads=cores,
        security=security,
        host=resolve_listen_address(get_ip(get_address_host(url)), interface),
        dashboard=False,
        dashboard_address=HTTP_ADDRESS,
        memory_limit=0,  # the pool's processes use the memory, and SLURM limits it
        death_timeout=CONNECT_TIMEOUT_SECONDS,
    )
    try:
        await worker
    except (TimeoutError, RuntimeError) as error:
        cause = "no response" if isinstance(error, TimeoutError) else str(error.__cause__)
        raise _build_connection_error({url: cause}) from error
    await worker.wait_until_idle()
