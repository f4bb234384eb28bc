"""A stop request can interrupt the driver at any point, and must never be lost."""

import signal
import time
from contextlib import suppress

import pytest

from nuctl.errors import NuctlError
from nuctl.jobs import signal_handling
from nuctl.jobs.run_directory import STOP_FILE

WORK_SECONDS = 10  # simulated work that the stop request must interrupt


@pytest.fixture
def run_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(signal_handling, "POLL_INTERVAL_SECONDS", 0.01)
    (tmp_path / STOP_FILE).parent.mkdir()
    return tmp_path


def test_cancellation_is_not_caught_as_exception(run_directory):
    with (
        pytest.raises(NuctlError, match="the run was cancelled"),
        signal_handling.handle_stop_requests(run_directory),
    ):
        for _ in range(100):
            with suppress(Exception):
                (run_directory / STOP_FILE).touch()
                time.sleep(WORK_SECONDS / 100)


@pytest.mark.parametrize(
    ("signal_number", "error_type"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)]
)
def test_suppressed_interrupt_is_raised_again(run_directory, request, signal_number, error_type):
    # A test runner in the background ignores SIGINT.
    previous_handler = signal.signal(signal_number, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal_number, previous_handler))
    with pytest.raises(error_type), signal_handling.handle_stop_requests(run_directory):
        with suppress(BaseException):  # as Python does for an exception in `__del__`
            signal.raise_signal(signal_number)
        time.sleep(WORK_SECONDS)


def test_second_signal_does_not_abort_cleanup(run_directory):
    is_cleaned_up = False
    with pytest.raises(SystemExit) as exit_info, signal_handling.handle_stop_requests(run_directory):
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            try:
                raise NuctlError("a cleanup step failed")
            except NuctlError:
                signal.raise_signal(signal.SIGTERM)
            time.sleep(10 * signal_handling.POLL_INTERVAL_SECONDS)
            is_cleaned_up = True
    assert is_cleaned_up and exit_info.value.code == 128 + signal.SIGTERM
