"""A test workload in which item i is i². Marker files in the run directory make it block, fail or crash."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import typer

from nuctl.cli.cluster import add_cluster_flags
from nuctl.cli.common import stderr_console
from nuctl.errors import InputError, NuctlError
from nuctl.formats.hdf5 import ArraySpec, Format
from nuctl.jobs import Cluster, RunManifest, Work, list_shards, run_shards

SQUARES_FORMAT = Format("squares", (1, 0), {"square": ArraySpec("item", "1", "The square of each item")})


def write_shard(run_directory, items, path):
    with (run_directory / "started.txt").open("a") as log:
        log.write(f"{items.start} {os.getpid()} {os.environ.get('SLURM_JOB_ID', 0)}\n")
    with suppress(FileNotFoundError):
        (run_directory / f"block-once-{items.start}").unlink()
        signal.pause()
    while any((run_directory / name).exists() for name in ("block", f"block-{items.start}")):
        time.sleep(0.1)
    if (run_directory / "delay").exists():
        time.sleep(float((run_directory / "delay").read_text()))
    if (run_directory / f"fail-{items.start}").exists():
        raise InputError(f"item {items.start} is invalid")
    if (run_directory / f"crash-{items.start}").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    SQUARES_FORMAT.write(path, {"square": np.array(items) ** 2}, settings={})
    while (run_directory / f"block-after-write-{items.start}").exists():
        time.sleep(0.1)


def is_valid_shard(path):
    return SQUARES_FORMAT.is_valid_file(path)


def build_work(item_count, seconds_per_item=0.01, **options):
    return Work(write_shard, is_valid_shard, item_count, seconds_per_item, noun="squares", **options)


def build_manifest(text, force=False):
    def list_differences(path):
        return [] if path.read_text() == text else [f"{path.read_text()}, not {text}"]

    return RunManifest("manifest.txt", list_differences, lambda path: path.write_text(text), force)


def snapshot_directory(directory):
    """Map each relative path under `directory` to the file's bytes, or to False for a subdirectory."""
    return {
        str(path.relative_to(directory)): path.is_file() and path.read_bytes()
        for path in directory.rglob("*")
    }


def read_squares(run_directory):
    """Return the values of all shards in order, including duplicates."""
    values = []
    for shard in list_shards(run_directory):
        with SQUARES_FORMAT.open(shard.path) as file:
            values += file["square"].tolist()
    return values


@add_cluster_flags
def run_driver(run_directory: Path, total: int = 40, seconds: float = 0.1, *, cluster: Cluster):
    from squares import build_work  # workers cannot import a task from __main__

    work = build_work(total, seconds, then=("status", str(run_directory.resolve())))
    run_shards(work, run_directory, cluster, console=stderr_console)


if __name__ == "__main__":
    try:
        typer.run(run_driver)
    except NuctlError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
