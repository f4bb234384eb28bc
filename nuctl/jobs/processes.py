"""A pool of single-threaded processes that exit when their parent does."""

import multiprocessing
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from nuctl.forking import follow_parent
from nuctl.heavy_imports import mark_process_dedicated

if TYPE_CHECKING:
    import loky

SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# After a kill, loky's resource tracker frees the semaphores and warns needlessly. It inherits -W options.
RESOURCE_TRACKER_WARNING_FILTER = "ignore:resource_tracker"
PROCESS_DIED_MESSAGE = "a process died while computing, probably out of memory"


@contextmanager
def open_process_pool(size: int) -> Iterator["loky.ProcessPoolExecutor"]:
    """Yield a pool of `size` new interpreters. A fork could deadlock once TensorFlow is initialized."""
    import loky  # slow to import

    if RESOURCE_TRACKER_WARNING_FILTER not in sys.warnoptions:
        sys.warnoptions.append(RESOURCE_TRACKER_WARNING_FILTER)
    pool = loky.ProcessPoolExecutor(
        size, initializer=_initialize_child, initargs=(os.getpid(),), env=SINGLE_THREAD_ENVIRONMENT
    )
    # A worker of multiprocessing.Pool is daemonic, which forbids children because they could be orphaned.
    process = multiprocessing.current_process()
    is_daemonic, process.daemon = process.daemon, False  # these children exit when orphaned
    try:
        yield pool
    finally:
        process.daemon = is_daemonic
        pool.shutdown(kill_workers=True)


def _initialize_child(parent_pid: int) -> None:
    # A task may start subprocesses, in which the start method that loky has set is not registered.
    multiprocessing.set_start_method(None, force=True)
    mark_process_dedicated()
    follow_parent(parent_pid)


def count_default_cores() -> int:
    """Return the number of usable cores, or 1 in a worker of multiprocessing.Pool, which has its own core."""
    import loky  # slow to import

    return 1 if multiprocessing.current_process().daemon else loky.cpu_count()


def count_job_cores(requested_cores: int) -> int:
    """Return the number of cores that SLURM allocated to this job, limited to those the process can use."""
    return min(int(os.environ.get("SLURM_CPUS_PER_TASK", requested_cores)), count_default_cores())
