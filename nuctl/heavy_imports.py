"""Faster imports of large libraries. Measures that outlast an import apply only in nuctl's own processes."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_is_dedicated_process = False


def mark_process_dedicated() -> None:
    """Declare that only nuctl runs in this process, as in its executable and its workers."""
    global _is_dedicated_process
    _is_dedicated_process = True


@contextmanager
def accelerate_imports(*optional_modules: str) -> Iterator[None]:
    """Pause the garbage collector, which would traverse the growing heap many times.

    In a dedicated process, importing `optional_modules` also raises ImportError inside the block, and the
    imported objects are exempt from later collections, including those at exit.
    """
    blocked_modules = [name for name in optional_modules if _is_dedicated_process and name not in sys.modules]
    was_enabled = gc.isenabled()
    gc.disable()
    sys.modules.update(dict.fromkeys(blocked_modules))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in blocked_modules:
            del sys.modules[name]
        if _is_dedicated_process:
            gc.freeze()
        if was_enabled:
            gc.enable()
