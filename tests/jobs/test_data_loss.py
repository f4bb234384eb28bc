"""No data is lost when a run is resumed, replaced or rejected, or when the file system fails."""

import errno
import io
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace
from itertools import count
from pathlib import Path

import h5py
import pytest
import squares
from squares import build_manifest, snapshot_directory

from nuctl.errors import InputError, NuctlError
from nuctl.formats.files import write_atomically
from nuctl.jobs import (
    Cluster,
    cancel_run,
    list_shards,
    lock,
    lock_run_directory,
    read_requested_total,
    run_shards,
    run_status,
)

ONE_CORE = Cluster(cores=1, shard_size=10)
WORK = squares.build_work(30)


@pytest.fixture
def finished_run(squares_run):
    """A finished run whose manifest contains "old"."""
    run_shards(WORK, squares_run.directory, ONE_CORE, manifest=build_manifest("old"))
    return squares_run


@pytest.mark.parametrize("force", [False, True])
def test_identical_manifest_resumes_without_rewrite(finished_run, force):
    unwritable_manifest = replace(build_manifest("old", force=force), write=None)
    assert run_shards(squares.build_work(40), finished_run.directory, ONE_CORE, manifest=unwritable_manifest)
    assert [attempt.first_item for attempt in finished_run.read_attempts()] == [0, 10, 20, 30]


def test_force_replaces_shards_and_keeps_unrelated_files(finished_run):
    finished_run.create_files("notes.txt", "shards/notes.txt", ".download.part", "shards/.download.part")
    run_shards(squares.build_work(5), finished_run.directory, manifest=build_manifest("new", force=True))
    assert set(snapshot_directory(finished_run.directory)) == {
        *("notes.txt", "shards/notes.txt", ".download.part", "shards/.download.part", "started.txt"),
        *("manifest.txt", "shards", "shards/0-5.h5", "jobs", "jobs/lock", "jobs/request.json"),
    }
    assert (finished_run.directory / "manifest.txt").read_text() == "new"


def raise_input_error(_path):
    raise InputError("the data cannot be fitted")


INVALID_REQUESTS = {
    "cannot be fitted": {"manifest": replace(build_manifest("new", force=True), write=raise_input_error)},
    "at module level": {"work": replace(WORK, task=lambda *_: None)},
    "over the limit": {"work": squares.build_work(10**9), "cluster": ONE_CORE},
    "increase `walltime`": {"work": squares.build_work(4, 1e4), "cluster": Cluster(kind="slurm")},
    "login node": {"cluster": Cluster(kind="slurm", detach=True)},
    "needs certificates": {"cluster": Cluster(kind="scheduler", address="tls://127.0.0.1:1")},
}


@pytest.mark.parametrize("message", INVALID_REQUESTS)
@pytest.mark.parametrize("relative_path", ["run", "run/shards", "new/nested/directory"])
def test_rejected_request_modifies_nothing(finished_run, tmp_path, monkeypatch, message, relative_path):
    monkeypatch.setenv("PATH", "")
    finished_run.create_files(f"shards/.{'0' * 32}.part")
    before = snapshot_directory(tmp_path)
    with pytest.raises(InputError, match=message):
        run_shards(
            **{"work": WORK, "manifest": build_manifest("new", force=True)} | INVALID_REQUESTS[message],
            folder=tmp_path / relative_path,
        )
    assert snapshot_directory(tmp_path) == before


@pytest.mark.parametrize(
    ("deleted_path", "message"),
    [(None, "other data or settings .old, not new"), ("manifest.txt", "shards but no manifest")],
)
def test_different_manifest_is_rejected_without_force(finished_run, deleted_path, message):
    (finished_run.directory / (deleted_path or "jobs/lock")).unlink()
    before = snapshot_directory(finished_run.directory)
    for cluster in (ONE_CORE, Cluster(dry_run=True)):
        with pytest.raises(InputError, match=message):
            run_shards(WORK, finished_run.directory, cluster, manifest=build_manifest("new"))
    assert snapshot_directory(finished_run.directory) == before


@pytest.mark.parametrize(("failing_index", "expected_manifest"), [(0, "old"), (10, "new")])
def test_failed_replacement_rolls_back_unless_it_wrote_a_shard(
    finished_run, failing_index, expected_manifest
):
    finished_run.create_files(f"fail-{failing_index}")
    with pytest.raises(NuctlError, match="is invalid") as error_info:
        run_shards(
            squares.build_work(50),
            finished_run.directory,
            ONE_CORE,
            manifest=build_manifest("new", force=True),
        )
    assert error_info.value.exit_code == 1
    assert (finished_run.directory / "manifest.txt").read_text() == expected_manifest
    assert finished_run.has_each_item_once(30) == (expected_manifest == "old")
    assert read_requested_total(finished_run.directory) == {"old": 30, "new": 50}[expected_manifest]
    assert not (finished_run.directory / "jobs/replaced").exists()


def test_replacement_and_rollback_never_mix_two_runs(finished_run, monkeypatch):
    states, real_replace = [], Path.replace

    def replace_and_record(path, target):
        real_replace(path, target)
        manifest = snapshot_directory(finished_run.directory).get("manifest.txt")
        states.append((manifest, len(list_shards(finished_run.directory))))

    monkeypatch.setattr(Path, "replace", replace_and_record)
    finished_run.create_files("fail-0")
    with pytest.raises(NuctlError):
        run_shards(WORK, finished_run.directory, manifest=build_manifest("new", force=True))
    assert (b"new", 0) in states and states[-1] == (b"old", 3)
    assert {manifest for manifest, shard_count in states if shard_count} == {b"old"}


@pytest.mark.parametrize("name", ["jobs/keys/key.pem", "jobs/stop", "jobs/replaced/a", "shards/0-10.h5"])
@pytest.mark.parametrize("manifest", [None, build_manifest("new", force=True)])
def test_foreign_files_at_reserved_paths_are_preserved(tmp_path, name, manifest):
    (tmp_path / name).parent.mkdir(parents=True)
    for path in (tmp_path / name, tmp_path / ".download.part"):
        path.write_text("user data")
    before = snapshot_directory(tmp_path)
    with pytest.raises(InputError, match="is not part of a nuctl run"):
        run_shards(WORK, tmp_path, manifest=manifest)
    for function in (cancel_run, run_status):
        with pytest.raises(InputError, match="is not a run directory"):
            function(tmp_path)
    assert snapshot_directory(tmp_path) == before


def test_cancel_removes_only_stale_nuctl_files(finished_run):
    (finished_run.directory / "jobs/keys").mkdir()
    finished_run.create_files(
        ".download.part", f".{'0' * 32}.part", "jobs/.download.part", "jobs/keys/user.pem"
    )
    before = snapshot_directory(finished_run.directory)
    finished_run.create_files("jobs/keys/key.pem", f"shards/.{'0' * 32}.part", f"jobs/.{'0' * 32}.part")
    cancel_run(finished_run.directory)
    assert snapshot_directory(finished_run.directory) == before


@pytest.mark.parametrize("error_number", [errno.ESTALE, errno.EIO, errno.EACCES, errno.ENOENT])
def test_read_error_does_not_mark_shard_as_damaged(finished_run, monkeypatch, error_number):
    before, real_open = snapshot_directory(finished_run.directory), Path.open

    def fail_if_due():
        if next(operation_counter) == failing_index:
            raise OSError(error_number, os.strerror(error_number))

    class FailingFile(io.FileIO):
        def readinto(self, buffer):
            fail_if_due()
            return super().readinto(buffer)

    def open_shard(path, *arguments, **options):
        if path.name != "10-20.h5":
            return real_open(path, *arguments, **options)
        fail_if_due()
        return FailingFile(path)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_shard)
        for failing_index in count():
            operation_counter = count()
            try:
                run_shards(WORK, finished_run.directory, manifest=build_manifest("old"))
            except NuctlError as error:
                assert str(error).endswith(f"10-20.h5: {os.strerror(error_number).lower()}")
            if next(operation_counter) <= failing_index:
                break
    assert failing_index > 3
    assert snapshot_directory(finished_run.directory) == before


@pytest.mark.parametrize(("original", "corrupted"), [(b"squares\0", b"squarez\0"), (b"1.0\0\0", b"?.0\0\0")])
def test_shard_with_corrupt_header_is_recomputed(finished_run, original, corrupted):
    shard = finished_run.directory / "shards/0-10.h5"
    shard.write_bytes(shard.read_bytes().replace(original, corrupted))
    run_shards(WORK, finished_run.directory, ONE_CORE)
    assert [attempt.first_item for attempt in finished_run.read_attempts()] == [0, 10, 20, 0]


def test_rejected_write_removes_new_directories(tmp_path):
    with pytest.raises(InputError), write_atomically(tmp_path / "new/deep/file") as temporary_path:
        temporary_path.write_text("half")
        raise_input_error(temporary_path)
    assert not snapshot_directory(tmp_path)


def test_shard_with_newer_format_version_is_preserved(finished_run):
    with h5py.File(finished_run.directory / "shards/0-10.h5", "r+") as file:
        file.attrs["format_version"] = "99.0"
        del file.attrs["attributes_crc32"]
    before = snapshot_directory(finished_run.directory)
    with pytest.raises(InputError, match="upgrade nuctl"):
        run_shards(WORK, finished_run.directory)
    assert snapshot_directory(finished_run.directory) == before


def test_interrupted_request_can_be_reduced(squares_run):
    squares_run.create_files("fail-40")
    with pytest.raises(NuctlError):
        run_shards(squares.build_work(10**6), squares_run.directory, ONE_CORE)
    assert run_shards(squares.build_work(15), squares_run.directory)
    status = run_status(squares_run.directory)
    assert (status.state, status.done, status.total) == ("done", 15, 15)
    assert read_requested_total(squares_run.directory) == 15
    assert squares_run.has_each_item_once(40)


@pytest.mark.slow
def test_heartbeat_locks_across_hosts_when_flock_is_local(squares_run, monkeypatch):
    squares_run.create_files("block")
    driver = squares_run.start_driver("--cores 1")
    squares_run.read_attempts(min_count=1)
    squares_run.delete_files("jobs/lock")  # so that a second flock succeeds, as on another login node
    hostname = socket.gethostname()
    monkeypatch.setattr(socket, "gethostname", lambda: "login2")
    with (
        pytest.raises(NuctlError, match=f"locked by another nuctl process on {hostname}"),
        lock_run_directory(squares_run.directory),
    ):
        pass
    assert run_status(squares_run.directory).state == "running"

    driver.kill()
    squares_run.wait_for_driver(-signal.SIGKILL)
    squares_run.delete_files("block")
    future_time = time.time() + 300  # simulates a host whose clock is ahead
    os.utime(squares_run.directory / f"jobs/driver-on-{hostname}", (future_time, future_time))
    monkeypatch.setattr(lock, "HEARTBEAT_TIMEOUT_SECONDS", 0.3)
    assert run_shards(WORK, squares_run.directory, ONE_CORE)
    assert not list(squares_run.directory.glob("jobs/driver-on-*"))


def test_status_writes_nothing(finished_run):
    """Reject writes with an audit hook, because file permissions do not apply to root."""
    code = """if True:
        import os, sys
        from nuctl.cli import main
        def reject_writes(event, arguments):
            is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if (is_write or event in ("os.mkdir", "os.remove", "os.utime")) and "run/" in str(arguments[0]):
                raise PermissionError(13, "read-only")
        sys.addaudithook(reject_writes)
        main()
    """
    stdout = subprocess.check_output(
        [sys.executable, "-c", code, "status"], cwd=finished_run.directory.parent, text=True
    )
    assert stdout == "done: 30/30 squares\n"
