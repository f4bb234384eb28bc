"""Submit shards to a dask scheduler with a bounded number in flight, so that memory use is constant."""

import queue
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress

import dask
from distributed import Client, Future, KilledWorker

from nuctl.errors import InputError, NuctlError
from nuctl.jobs.plan import format_count
from nuctl.jobs.progress import Progress
from nuctl.jobs.run_directory import remove_backup
from nuctl.jobs.work import ShardTask

MAX_ATTEMPTS = 5
POLL_INTERVAL_SECONDS = 0.25
CONNECT_TIMEOUT_SECONDS = 10


class ShardLostError(NuctlError):
    """The worker died in each of MAX_ATTEMPTS attempts to compute one shard."""


def dispatch_shards(
    client: Client,
    compute_shard: Callable[[range], None],
    shards: list[range],
    progress: Progress,
    poll_workers: Callable[[int], int],
) -> None:
    """Run `compute_shard` on each of `shards`, and resubmit a shard whose worker dies.

    `poll_workers` is called periodically with the number of remaining shards, and returns the core count.
    """
    pending_shards = deque(shards)
    in_flight: dict[object, tuple[Future, range]] = {}
    finished_futures: queue.SimpleQueue[Future] = queue.SimpleQueue()
    failure_counts: Counter[range] = Counter()
    core_count, next_poll_time = 0, 0.0
    while pending_shards or in_flight:
        if time.monotonic() >= next_poll_time:
            core_count = poll_workers(len(pending_shards) + len(in_flight))
            next_poll_time = time.monotonic() + POLL_INTERVAL_SECONDS
        # One more than the cores, so that a new worker has a task at once and an adaptive cluster scales up.
        while pending_shards and len(in_flight) <= core_count:
            items = pending_shards.popleft()
            future = client.submit(compute_shard, items, key=f"shard-{uuid.uuid4().hex}")
            future.add_done_callback(finished_futures.put)
            in_flight[future.key] = future, items
        with suppress(queue.Empty):
            future, items = in_flight.pop(finished_futures.get(timeout=POLL_INTERVAL_SECONDS).key)
            if not _has_lost_worker(future, items):
                progress.advance(len(items))
            elif failure_counts[items] + 1 < MAX_ATTEMPTS:
                failure_counts[items] += 1
                pending_shards.appendleft(items)
            else:
                raise ShardLostError(
                    f"shard {items.start}-{items.stop} lost its worker {MAX_ATTEMPTS} times, probably to a "
                    "time or memory limit; increase `walltime` or `memory`, or reduce `shard_size`"
                )
            future.release()


def _has_lost_worker(future: Future, items: range) -> bool:
    """Return whether the worker of `future` died. Raise an error of the task, which a retry would repeat."""
    if future.status == "cancelled":
        raise NuctlError("the dask scheduler disconnected or cancelled a task; rerun the command to resume")
    error = future.exception() if future.status == "error" else None
    if isinstance(error, NuctlError):
        raise error
    if error and not isinstance(error, KilledWorker):
        raise NuctlError(
            f"shard {items.start}-{items.stop} failed: {type(error).__name__}: {error}"
        ) from error
    return bool(error)


def validate_scheduler_address(address: str) -> None:
    """Raise InputError if `address` uses TLS but dask's configuration has no CA file."""
    if address.startswith("tls:") and not dask.config.get("distributed.comm.tls.ca-file"):
        raise InputError(f"{address}: needs certificates under distributed.comm.tls in dask's configuration")


def run_on_scheduler(address: str, task: ShardTask, shards: list[range], progress: Progress) -> None:
    """Compute `shards` on the existing scheduler at `address`, with dask's TLS configuration."""

    def poll_workers(_remaining_shard_count: int) -> int:
        thread_counts = client.nthreads()
        summary = format_count(len(thread_counts), "worker") if thread_counts else "waiting for workers"
        progress.set_job_summary(summary)
        return sum(thread_counts.values())

    try:
        with Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False) as client:
            # A rollback is now unsafe, because these workers may write shards after the driver exits.
            remove_backup(task.run_directory)
            dispatch_shards(client, task.compute_shard, shards, progress, poll_workers)
    except OSError as error:
        raise NuctlError(f"{address}: cannot use this dask scheduler: {error}") from error
