"""Convert SIGTERM, SIGHUP and `nuctl cancel` to exceptions, so that a driver cleans up as after Ctrl-C."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nuctl.errors import NuctlError
from nuctl.jobs.run_directory import STOP_FILE

POLL_INTERVAL_SECONDS = 0.5


@contextmanager
def handle_stop_requests(run_directory: Path) -> Iterator[None]:
    """Interrupt the block on SIGINT, SIGTERM or SIGHUP, or when STOP_FILE appears in `run_directory`."""
    if threading.current_thread() is not threading.main_thread():  # only the main thread can set handlers
        yield
        return
    finished = threading.Event()
    # Not a subclass of Exception, or the interrupted code could catch it as an ordinary error and continue.
    interrupt: BaseException | None = None

    def raise_interrupt(signal_number: int, _frame: object) -> None:
        nonlocal interrupt
        if interrupt is None:
            interrupt = (
                KeyboardInterrupt() if signal_number == signal.SIGINT else SystemExit(128 + signal_number)
            )
        if not (finished.is_set() or _is_being_handled(interrupt)):  # a second signal must not abort cleanup
            raise interrupt

    def poll_stop_request(main_thread_id: int) -> None:
        """Signal the main thread repeatedly, because Python discards an exception raised in `__del__`."""
        while not finished.wait(POLL_INTERVAL_SECONDS):
            if interrupt or (run_directory / STOP_FILE).exists():
                signal.pthread_kill(main_thread_id, signal.SIGTERM)

    # An ignored signal, such as SIGHUP under nohup, stays ignored.
    handled_signals = [
        number for number in (signal.SIGINT, signal.SIGHUP) if signal.getsignal(number) != signal.SIG_IGN
    ]
    previous_handlers = {
        number: signal.signal(number, raise_interrupt) for number in (*handled_signals, signal.SIGTERM)
    }
    polling_thread = threading.Thread(target=poll_stop_request, args=(threading.get_ident(),), daemon=True)
    polling_thread.start()
    try:
        yield
    except KeyboardInterrupt, SystemExit:
        if (run_directory / STOP_FILE).exists():
            raise NuctlError(
                f"{run_directory}: the run was cancelled; rerun the command to resume it"
            ) from None
        raise
    finally:
        finished.set()
        polling_thread.join()
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _is_being_handled(error: BaseException) -> bool:
    """Return whether this thread is executing an `except`, `finally` or `__exit__` that `error` triggered."""
    current = sys.exception()
    while current and current is not error:
        current = current.__context__
    return current is error
