"""Single-threaded BLAS: the matrices are too small for threads, and the thread count affects rounding."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from threadpoolctl import LibController, get_cached_controller


class _ProcessWideLimit:
    """A reference-counted limit of one thread, for libraries whose thread count all Python threads share."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reference_count = 0
        self._original_counts: dict[str, tuple[LibController, int]] = {}  # by the path of the library

    @contextmanager
    def apply(self, libraries: list[LibController]) -> Iterator[None]:
        """Limit `libraries`. The last of any overlapping calls restores their original thread counts."""
        with self._lock:
            self._reference_count += 1
            for library in libraries:
                self._original_counts.setdefault(library.filepath, (library, library.num_threads))
                library.set_num_threads(1)
        try:
            yield
        finally:
            with self._lock:
                self._reference_count -= 1
                while self._original_counts and not self._reference_count:
                    library, thread_count = self._original_counts.popitem()[1]
                    library.set_num_threads(thread_count)


_process_wide_limit = _ProcessWideLimit()


@contextmanager
def use_one_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread inside the block. Blocks may be nested, and may overlap in several threads."""
    blas = get_cached_controller().select(user_api="blas")
    thread_local = blas.select(internal_api="mkl", threading_layer="openmp")  # matches either keyword
    shared = [library for library in blas.lib_controllers if library not in thread_local.lib_controllers]
    with thread_local.limit(limits=1), _process_wide_limit.apply(shared):
        yield


def limit_blas_threads[Function: Callable](function: Function) -> Function:
    """Decorate `function` so that BLAS uses one thread while it runs."""
    return use_one_blas_thread()(function)
