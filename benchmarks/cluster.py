"""Measure the overhead, driver memory and scaling of the jobs layer on a real one-machine SLURM.

    python benchmarks/cluster.py [--scale 0.05]

It needs slurmctld, slurmd, slurm-client and munge, two idle cores, and about four minutes.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil

IMPORTABLE_DIRECTORY = Path(__file__).resolve().parents[1] / "tests" / "jobs" / "importable"
sys.path.insert(0, str(IMPORTABLE_DIRECTORY))

import one_machine_slurm  # noqa: E402
import squares  # noqa: E402

from nuctl.jobs import list_shards  # noqa: E402

ONE_JOB_OPTIONS = ["--cluster", "slurm", "--host", "127.0.0.1", "--jobs", "1"]
TOYS_PER_SHARD = 4000


def start_module(*arguments: object, cwd: Path) -> psutil.Popen:
    environment = os.environ | {"PYTHONPATH": str(IMPORTABLE_DIRECTORY)}
    with (cwd / "output.txt").open("w") as output:
        command = [sys.executable, "-m", *map(str, arguments)]
        return psutil.Popen(command, cwd=cwd, env=environment, stdout=output, stderr=output)


def wait_for_driver(driver: psutil.Popen, cwd: Path) -> None:
    if driver.wait():
        sys.exit((cwd / "output.txt").read_text())


def time_run(*arguments: object, run_directory: Path) -> tuple[list[float], float]:
    """Run a module, and return the elapsed seconds at each shard's completion and at exit."""
    start_time = time.time()
    wait_for_driver(start_module(*arguments, cwd=run_directory.parent), run_directory.parent)
    completion_times = (shard.path.stat().st_mtime - start_time for shard in list_shards(run_directory))
    return sorted(completion_times), time.time() - start_time


def measure_overhead(directory: Path, shard_count: int) -> None:
    """Print the overhead per shard on one core, where it cannot overlap with computation."""
    start_time = time.perf_counter()
    for item in range(shard_count):
        squares.write_shard(directory, range(item, item + 1), directory / "bare" / f"{item}.h5")
    bare_ms = 1e3 * (time.perf_counter() - start_time) / shard_count
    run_directory = directory / "overhead"
    options = [f"--total={shard_count}", *ONE_JOB_OPTIONS, "--cores=1", "--shard-size=1"]
    times, total_seconds = time_run("squares", run_directory, *options, run_directory=run_directory)
    steady_ms, total_ms = 1e3 * (times[-1] - times[0]) / (shard_count - 1), 1e3 * total_seconds / shard_count
    print(f"{shard_count:,} shards through SLURM on one core; the bare task takes {bare_ms:.1f} ms")
    print(f"  overhead, first shard to last: {steady_ms - bare_ms:.1f} ms a shard (target: under 20)")
    print(
        f"  with start-up and shut-down ({total_seconds:.1f} s in all): {total_ms - bare_ms:.1f} ms a shard"
    )


def measure_driver_memory(directory: Path, shard_count: int) -> None:
    """Print the driver's memory during a run, and its CPU time per shard."""
    log = directory / "memory" / "started.txt"
    options = [f"--total={shard_count}", *ONE_JOB_OPTIONS, "--cores=2", "--shard-size=1"]
    driver = start_module("squares", log.parent, *options, cwd=directory)
    print(f"The driver along a run of {shard_count:,} shards (target: flat)")
    samples = []
    for checkpoint in (shard_count * percent // 100 for percent in (5, 25, 50, 75, 100)):
        while driver.poll() is None and (not log.exists() or log.read_text().count("\n") < checkpoint):
            time.sleep(0.1)
        if driver.poll() is None:
            samples.append((log.read_text().count("\n"), sum(driver.cpu_times()[:2])))
            print(f"  at {samples[-1][0]:>6,} shards: {driver.memory_info().rss / 2**20:.1f} MiB")
    wait_for_driver(driver, directory)
    (first_count, first_cpu), (last_count, last_cpu) = samples[0], samples[-1]
    cpu_seconds = (last_cpu - first_cpu) / (last_count - first_count)
    print(f"  its CPU time: {1e3 * cpu_seconds:.1f} ms a shard")


def measure_scaling(directory: Path, shard_count: int) -> None:
    """Print the time per toy on 1 and 2 cores of one job. The first fifth of the shards is warm-up."""
    wait_for_driver(start_module("nuctl", "simulate", cwd=directory), directory)
    toy_count, warmup_count, seconds_per_toy = shard_count * TOYS_PER_SHARD, max(2, shard_count // 5), {}
    print(f"{toy_count:,} toys of the CNN in one job")
    for cores in (1, 2):
        run_directory = directory / f"cores-{cores}"
        options = [f"--toys={toy_count}", f"--cores={cores}", f"--shard-size={TOYS_PER_SHARD}"]
        times, total_seconds = time_run(
            "nuctl", "decompose", "-o", run_directory, *ONE_JOB_OPTIONS, *options, run_directory=run_directory
        )
        per_toy = (times[-1] - times[warmup_count - 1]) / ((shard_count - warmup_count) * TOYS_PER_SHARD)
        seconds_per_toy[cores] = per_toy
        startup_seconds = times[0] - cores * per_toy * TOYS_PER_SHARD
        print(
            f"  --cores {cores}: {1e3 * per_toy:.3f} ms a toy after {startup_seconds:.1f} s of "
            f"start-up; total {total_seconds:.1f} s"
        )
    ratio = seconds_per_toy[1] / seconds_per_toy[2]
    print(f"  two cores against one, after start-up: {ratio:.2f}x (target: at least 1.8)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", type=float, default=1.0, help="factor on the shard counts")
    scale = parser.parse_args().scale
    if reason := one_machine_slurm.get_unavailable_reason():
        sys.exit(reason)
    with tempfile.TemporaryDirectory() as name, one_machine_slurm.run_slurm_cluster():
        directory = Path(name)
        measure_overhead(directory, max(10, int(500 * scale)))
        measure_driver_memory(directory, max(200, int(10_000 * scale)))
        measure_scaling(directory, max(4, 2 * int(30 * scale)))


if __name__ == "__main__":
    main()
