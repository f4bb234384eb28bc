"""Compute shards on the local machine. The calling process computes too, since it is already initialized."""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, BrokenExecutor, Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress

from threadpoolctl import threadpool_limits

from nuctl.errors import NuctlError
from nuctl.jobs.processes import PROCESS_DIED_MESSAGE, open_process_pool
from nuctl.jobs.progress import Progress
from nuctl.jobs.shards import count_items
from nuctl.jobs.work import ShardTask
from nuctl.threads import use_one_blas_thread

PYTHON_STARTUP_SECONDS = 0.3


def run_locally(
    task: ShardTask,
    shards: list[range],
    progress: Progress,
    *,
    cores: int,
    seconds_per_item: float,
    startup_seconds: float,
) -> None:
    """Compute `shards` on up to `cores` processes.

    The process pool starts only once the estimated remaining time exceeds twice `startup_seconds`.
    """
    pending_shards, remaining_items = deque(shards), count_items(shards)
    pool_threshold_seconds = 2 * max(startup_seconds, PYTHON_STARTUP_SECONDS)
    dispatchers: list[Future] = []

    def pop_shards() -> Iterator[range]:
        with suppress(IndexError):
            while True:
                yield pending_shards.popleft()

    def dispatch_to_pool(pool: Executor) -> None:
        try:
            for items in pop_shards():
                pool.submit(task.compute_shard, items).result()
                progress.advance(len(items))
        except BrokenExecutor as error:
            raise NuctlError(f"{PROCESS_DIED_MESSAGE}; rerun the command with fewer `cores`") from error
        finally:
            pending_shards.clear()  # after a failure, no process starts another shard

    with use_one_blas_thread(), threadpool_limits(1, "openmp"), ExitStack() as stack:
        for index, items in enumerate(pop_shards()):
            pool_size = min(cores - 1, len(pending_shards))
            if pool_size and not dispatchers and remaining_items * seconds_per_item > pool_threshold_seconds:
                threads = stack.enter_context(ThreadPoolExecutor(pool_size))
                pool = stack.enter_context(open_process_pool(pool_size))
                dispatchers = [threads.submit(dispatch_to_pool, pool) for _ in range(pool_size)]
            start_time = time.monotonic()
            task.compute_shard(items)
            progress.advance(len(items))
            remaining_items -= len(items)
            if index:  # the first shard's time may include this process's startup
                seconds_per_item = (time.monotonic() - start_time) / len(items)
        for dispatcher in wait(dispatchers, return_when=FIRST_EXCEPTION).done:
            dispatcher.result()
