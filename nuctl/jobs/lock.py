"""The lock that allows one driver per run directory.

The kernel releases `flock` however its process exits. But on some file systems, such as Lustre with
`localflock`, it excludes only processes on the same host. So the holder also rewrites a heartbeat file named
after its host, which processes on other hosts poll.
"""

import fcntl
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from nuctl.errors import InputError, NuctlError
from nuctl.formats.files import create_directory_with_rollback, format_os_error, list_directory
from nuctl.jobs.run_directory import JOBS_DIRECTORY, LOCK_FILE, validate_reserved_paths

HEARTBEAT_PREFIX = "driver-on-"
HEARTBEAT_INTERVAL_SECONDS = 1.0
HEARTBEAT_TIMEOUT_SECONDS = 20.0  # a remote driver whose heartbeat does not change for this long is dead
MAX_CLOCK_SKEW_SECONDS = 900.0  # an older heartbeat file is stale and is not polled


class RunLockedError(NuctlError):
    """Another driver or a detached job array is using the run directory."""


@contextmanager
def lock_run_directory(run_directory: Path, *, timeout_seconds: float = 1.0) -> Iterator[None]:
    """Create `run_directory` and hold its exclusive, re-entrant lock.

    If the block raises InputError, a lock file and directories that this call created are removed.
    """
    from filelock import FileLock, Timeout  # slow to import

    lock_path = run_directory.resolve() / LOCK_FILE
    with ExitStack() as stack:
        try:
            validate_reserved_paths(run_directory)
            is_new = not lock_path.exists()
            stack.enter_context(create_directory_with_rollback(lock_path.parent))
            lock = stack.enter_context(
                FileLock(lock_path, is_singleton=True).acquire(timeout=timeout_seconds)
            )
        except Timeout:
            raise _build_locked_error(run_directory) from None
        except OSError as error:
            raise InputError(
                f"{run_directory}: cannot be used as a run directory: {format_os_error(error)}"
            ) from error
        if lock.lock_counter == 1:
            stack.enter_context(_run_heartbeat(lock_path.parent))
            if host := _find_remote_driver(run_directory):
                raise _build_locked_error(run_directory, host)
            for heartbeat_path in _list_remote_heartbeats(run_directory):
                heartbeat_path.unlink(missing_ok=True)
        try:
            yield
        except InputError:
            if is_new:
                lock_path.unlink(missing_ok=True)
            raise


def has_live_driver(run_directory: Path) -> bool:
    """Return whether a driver on any host holds the lock. This needs only read access."""
    try:
        with (run_directory / LOCK_FILE).open("rb") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return _find_remote_driver(run_directory) is not None


def _build_locked_error(run_directory: Path, host: str | None = None) -> RunLockedError:
    location = f" on {host}" if host else ""
    return RunLockedError(
        f"{run_directory}: is locked by another nuctl process{location}; wait for it to exit, or stop it "
        "with `nuctl cancel`"
    )


@contextmanager
def _run_heartbeat(jobs_directory: Path) -> Iterator[None]:
    """Rewrite this host's heartbeat file from a background thread until the block exits."""
    path, finished = jobs_directory / f"{HEARTBEAT_PREFIX}{socket.gethostname()}", threading.Event()

    def write_heartbeat() -> None:
        with suppress(OSError):  # a full disk is reported when a result is written
            path.write_text(f"{time.time()}\n")

    def repeat_heartbeat() -> None:
        while not finished.wait(HEARTBEAT_INTERVAL_SECONDS):
            write_heartbeat()

    write_heartbeat()
    thread = threading.Thread(target=repeat_heartbeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
        path.unlink(missing_ok=True)


def _list_remote_heartbeats(run_directory: Path) -> list[Path]:
    jobs_directory = run_directory / JOBS_DIRECTORY
    names = set(list_directory(jobs_directory)) - {f"{HEARTBEAT_PREFIX}{socket.gethostname()}"}
    return [jobs_directory / name for name in sorted(names) if name.startswith(HEARTBEAT_PREFIX)]


def _find_remote_driver(run_directory: Path) -> str | None:
    """Return the name of another host whose heartbeat file is changing, or None.

    File contents are compared, because NFS may return a cached mtime for a file that is not opened.
    """
    for path in _list_remote_heartbeats(run_directory):
        with suppress(FileNotFoundError):
            initial_contents, deadline = path.read_bytes(), time.monotonic() + HEARTBEAT_TIMEOUT_SECONDS
            while time.time() - path.stat().st_mtime < MAX_CLOCK_SKEW_SECONDS and time.monotonic() < deadline:
                time.sleep(HEARTBEAT_INTERVAL_SECONDS / 5)
                if path.read_bytes() != initial_contents:
                    return path.name.removeprefix(HEARTBEAT_PREFIX)
    return None
