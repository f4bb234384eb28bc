import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

# Worker processes import their task by name, so it must be on both their sys.path and this process's.
IMPORTABLE_DIRECTORY = str(Path(__file__).with_name("importable"))
sys.path.insert(0, IMPORTABLE_DIRECTORY)

import one_machine_slurm  # noqa: E402
import squares  # noqa: E402


@pytest.fixture(scope="module", autouse=True)
def worker_python_path():
    """Let subprocesses import the test workloads, and restrict their sockets to loopback."""
    with pytest.MonkeyPatch.context() as patch:
        for directory in (IMPORTABLE_DIRECTORY, Path(__file__).with_name("loopback_only")):
            patch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)
        yield


@pytest.fixture(scope="module")
def slurm(skip_or_fail, worker_python_path):
    if reason := one_machine_slurm.get_unavailable_reason():
        skip_or_fail(reason)
    with one_machine_slurm.run_slurm_cluster():
        yield


class ShardAttempt(NamedTuple):
    """One call of the squares task. `job_id` is 0 outside SLURM."""

    first_item: int
    pid: int
    job_id: int


class SquaresRun:
    """A run directory for the squares workload, and the driver subprocesses started on it."""

    def __init__(self, directory):
        self.directory, self.drivers = directory, []
        directory.mkdir()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for driver in self.drivers:
            driver.terminate()
            try:
                driver.communicate(timeout=60)
            finally:
                driver.kill()

    def start_driver(self, options):
        driver = subprocess.Popen(
            [sys.executable, "-m", "squares", self.directory, *options.split()],
            cwd=self.directory.parent,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=_restore_default_signal_handlers,
        )
        self.drivers.append(driver)
        return driver

    def wait_for_driver(self, exit_code=0):
        """Wait for the latest driver and all processes that share its stderr, and return that output."""
        _, stderr_text = self.drivers[-1].communicate(timeout=240)
        assert self.drivers.pop().returncode == exit_code, stderr_text
        assert "Traceback" not in stderr_text
        return stderr_text

    def create_files(self, *names):
        for name in names:
            (self.directory / name).touch()

    def delete_files(self, *names):
        for name in names:
            (self.directory / name).unlink()

    def read_attempts(self, min_count=0):
        """Wait until the task has been called at least `min_count` times, and return all calls."""
        log = self.directory / "started.txt"
        log.touch()
        one_machine_slurm.wait_until(lambda: log.read_text().count("\n") >= min_count)
        return [ShardAttempt(*map(int, line.split())) for line in log.read_text().splitlines()]

    def has_each_item_once(self, item_count):
        return squares.read_squares(self.directory) == [item**2 for item in range(item_count)]


def _restore_default_signal_handlers():
    """Reset SIGINT and SIGHUP, which a test runner in the background ignores and its children inherit."""
    for signal_number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_DFL)


@pytest.fixture(scope="session")
def run_factory():
    return SquaresRun


@pytest.fixture
def squares_run(tmp_path):
    with SquaresRun(tmp_path / "run") as run:
        yield run
