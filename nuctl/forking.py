"""A parallel map for work that is too short to start an interpreter for, such as rendering figures."""

import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from nuctl.errors import NuctlError

MAX_PROCESS_COUNT = 4

# Only the executable raises this limit, so that the library never forks the program of a user.
fork_limit: ContextVar[int] = ContextVar("fork_limit", default=1)
_inherited_task: Callable[[int], Any]


def count_available_forks() -> int:
    """Return the number of processes that `map_in_forks` may use now."""
    # A fork is unsafe on macOS, and while another thread may hold a lock.
    if sys.platform != "linux" or threading.active_count() > 1:
        return 1
    return min(fork_limit.get(), os.process_cpu_count() or 1)


def map_in_forks[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], max_process_count: int = MAX_PROCESS_COUNT
) -> list[Result]:
    """Return `function` of each item. Only the results are pickled, and changes to the items may be lost."""
    if (process_count := min(count_available_forks(), max_process_count, len(items))) < 2:
        return list(map(function, items))
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor  # slow to import
    from multiprocessing import get_context

    gc.freeze()  # a collection in a child would copy every page that holds an object
    arguments = os.getpid(), lambda index: function(items[index])
    try:
        with ProcessPoolExecutor(process_count, get_context("fork"), _initialize_fork, arguments) as pool:
            return list(pool.map(_run_inherited_task, range(len(items))))
    except BrokenProcessPool as error:
        raise NuctlError("a child process was killed, probably for lack of memory") from error


def follow_parent(parent_pid: int) -> None:
    """Make this child process exit when `parent_pid` does, and leave Ctrl-C to that parent."""

    def exit_when_orphaned() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_when_orphaned, daemon=True).start()


def _initialize_fork(parent_pid: int, task: Callable[[int], Any]) -> None:
    global _inherited_task
    _inherited_task = task
    follow_parent(parent_pid)


def _run_inherited_task(index: int) -> Any:
    return _inherited_task(index)
