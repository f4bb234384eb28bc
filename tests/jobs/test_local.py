"""Runs on the local machine and on an external dask scheduler."""

import io
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import psutil
import pytest
import squares
import subprocess_workload
from one_machine_slurm import wait_until
from rich.console import Console

from nuctl.errors import InputError, NuctlError
from nuctl.jobs import (
    Cluster,
    Work,
    list_shards,
    lock_run_directory,
    read_requested_total,
    run_shards,
    run_status,
)
from nuctl.jobs.work import ShardTask

ONE_CORE = Cluster(cores=1, shard_size=10)


def test_only_missing_and_damaged_shards_are_computed(squares_run):
    assert run_shards(squares.build_work(25), squares_run.directory, ONE_CORE)
    first_shard, second_shard, _ = list_shards(squares_run.directory)
    first_shard.path.unlink()
    second_shard.path.write_bytes(second_shard.path.read_bytes()[:-10])
    assert (run_status(squares_run.directory).state, run_status(squares_run.directory).done) == ("stopped", 5)

    assert run_shards(squares.build_work(32), squares_run.directory, Cluster(cores=1, shard_size=16))
    assert [attempt.first_item for attempt in squares_run.read_attempts()[3:]] == [0, 16, 25]
    assert squares_run.has_each_item_once(32)

    assert run_shards(squares.build_work(7), squares_run.directory)
    assert len(squares_run.read_attempts()) == 6
    assert read_requested_total(squares_run.directory) == 7
    assert run_status(squares_run.directory).state == "done"


def test_concurrent_attempts_store_shard_once(squares_run):
    (squares_run.directory / "shards").mkdir()
    squares_run.create_files("block")
    with ThreadPoolExecutor() as threads:
        task = ShardTask.from_work(squares.build_work(9), squares_run.directory)
        futures = [threads.submit(task.compute_shard, range(9)) for _ in range(2)]
        squares_run.read_attempts(min_count=2)
        squares_run.delete_files("block")
    assert [future.exception() for future in futures] == [None, None]
    assert squares_run.has_each_item_once(9)


def test_short_run_starts_no_subprocess(squares_run):
    run_shards(squares.build_work(100, 0.05, startup_seconds=5), squares_run.directory, Cluster(cores=2))
    assert {attempt.pid for attempt in squares_run.read_attempts()} == {os.getpid()}


def test_dry_run_modifies_nothing(tmp_path, capsys):
    assert not run_shards(squares.build_work(500), tmp_path / "run", Cluster(dry_run=True))
    assert "500 of 500 squares to compute" in capsys.readouterr().out
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_sigkill_releases_lock_and_terminates_subprocesses(squares_run):
    squares_run.create_files("block-10", "block-20")
    driver = squares_run.start_driver("--cores 2 --shard-size 10")
    pids = {attempt.pid for attempt in squares_run.read_attempts(min_count=3)}
    assert len(pids) == 2 and driver.pid in pids
    with pytest.raises(NuctlError, match="locked by another nuctl process"):
        run_shards(squares.build_work(40), squares_run.directory)

    driver.kill()
    assert squares_run.wait_for_driver(-signal.SIGKILL) == ""  # waits until every process has closed stderr
    squares_run.delete_files("block-10", "block-20")
    squares_run.create_files(f"shards/.{'0' * 32}.part")
    with lock_run_directory(squares_run.directory):
        assert run_shards(squares.build_work(40), squares_run.directory, ONE_CORE)
    assert squares_run.has_each_item_once(40)
    assert not list(squares_run.directory.rglob("*.part"))


@pytest.mark.slow
def test_sigint_terminates_subprocesses_without_output(squares_run):
    squares_run.create_files("block")
    driver = squares_run.start_driver("--cores 2 --shard-size 10")
    squares_run.read_attempts(min_count=2)
    os.killpg(driver.pid, signal.SIGINT)
    assert squares_run.wait_for_driver(130) == ""


@pytest.mark.slow
def test_cancel_stops_local_driver(squares_run, nuctl):
    squares_run.create_files("block-10")
    squares_run.start_driver("--cores 1 --shard-size 10")
    squares_run.read_attempts(min_count=2)
    status = json.loads(nuctl("status", "--json", cwd=squares_run.directory.parent).stdout)
    assert (status["state"], status["done"], status["total"]) == ("running", 10, 40)
    assert "stopped the driver" in nuctl("cancel", cwd=squares_run.directory.parent).stderr
    assert "the run was cancelled" in squares_run.wait_for_driver(1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("marker_name", "message"), [("fail-10", "item 10 is invalid"), ("crash-10", "a process died")]
)
def test_subprocess_failure_is_reported_as_one_error(squares_run, marker_name, message):
    squares_run.create_files("block-0", marker_name)
    squares_run.start_driver("--cores 2 --shard-size 10")
    assert len({attempt.pid for attempt in squares_run.read_attempts(min_count=2)}) == 2
    squares_run.delete_files("block-0")
    assert squares_run.wait_for_driver(1).splitlines()[-1].startswith(f"error: {message}")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")  # the task selects fork
@pytest.mark.parametrize("start_method", ["spawn", "fork"])
def test_task_can_start_subprocesses_and_write_any_format(tmp_path, start_method):
    run_directory = tmp_path / start_method
    assert run_shards(
        Work(subprocess_workload.write_shard, subprocess_workload.is_valid_shard, 2, 60.0),
        run_directory,
        Cluster(cores=2, shard_size=1),
    )
    status = run_status(run_directory)
    assert (status.state, status.done, status.notes) == ("done", 2, [])


def test_unimportable_task_is_rejected(squares_run):
    with pytest.raises(InputError, match="at module level"):
        run_shards(replace(squares.build_work(1), task=lambda *_: None), squares_run.directory)


def test_status_rejects_non_run_directory(tmp_path):
    with pytest.raises(InputError, match="is not a run directory"):
        run_status(tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_bar_is_shown_only_on_terminal(squares_run, is_terminal):
    console = Console(
        file=io.StringIO(), force_terminal=is_terminal, force_interactive=is_terminal, _environ={}
    )
    run_shards(squares.build_work(30), squares_run.directory, ONE_CORE, console=console)
    assert "30 squares done" in console.file.getvalue()
    assert ("\x1b[" in console.file.getvalue()) == is_terminal


def test_local_run_does_not_import_dask(squares_run):
    code = "import sys, squares; squares.run_shards(squares.build_work(5), sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, squares_run.directory], text=True).split()
    assert squares_run.has_each_item_once(5)
    assert not {"dask", "distributed", "dask_jobqueue"} & set(modules)


@pytest.mark.slow
def test_external_scheduler_computes_shards_and_keeps_running(squares_run, tmp_path):
    scheduler_file = tmp_path / "scheduler.json"
    common_options = [
        "--host=127.0.0.1",
        "--dashboard-address=127.0.0.1:0",
        "--no-dashboard",
        f"--scheduler-file={scheduler_file}",
    ]
    with ExitStack() as stack:
        for role, option in (("scheduler", "--port=0"), ("worker", "--no-nanny")):
            command = [sys.executable, "-m", f"distributed.cli.dask_{role}", option, *common_options]
            process = stack.enter_context(psutil.Popen(command))
            stack.callback(process.kill)
        address = json.loads(wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text()))[
            "address"
        ]
        assert run_shards(
            squares.build_work(40),
            squares_run.directory,
            Cluster(kind="scheduler", address=address, shard_size=7),
        )
        assert process.status() != psutil.STATUS_ZOMBIE
    assert {attempt.pid for attempt in squares_run.read_attempts()} == {process.pid}
    assert squares_run.has_each_item_once(40)
