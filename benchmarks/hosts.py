"""Run `nuctl decompose --toys 1000 --cluster slurm` on a SLURM of four hosts, with and without outages.

    python benchmarks/hosts.py

It needs root, SLURM, iproute2 and ../shared/tools, and about ten minutes.
"""

import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "jobs" / "importable"))

from four_host_slurm import RESOLUTIONS, FourHostCluster, run_four_host_cluster
from one_machine_slurm import wait_until

from nuctl import api
from nuctl.jobs import list_shards

TOY_COUNT = 1000
OUTAGE_SECONDS = 30
# The resolution of the login host's name, the host whose link goes down, and the stage at which it does.
SCENARIOS = [
    *((resolution, None, None) for resolution in RESOLUTIONS),
    ("none", "login", "submitting"),
    ("public", "login", "starting"),
    ("loopback", "login", "connected"),
    ("public", "node1", "connected"),
]


def has_reached_stage(cluster: FourHostCluster, run_directory: Path, stage: str) -> bool:
    if stage == "submitting":
        return (run_directory / "jobs" / "lock").exists()
    if stage == "starting":
        return any(run_directory.glob("jobs/logs/*.log"))
    # A registered worker has one connection for tasks and one for heartbeats.
    connections = cluster.run_subcommand("run", "login", "ss", "-Htn", "state", "established", "dst", "node1")
    return len(connections.splitlines()) >= 2


def run_scenario(cluster: FourHostCluster, directory: Path, host: str | None, stage: str | None) -> bool:
    """Return whether the command succeeds and stores each toy once."""
    api.simulate(output=directory / "dataset.h5")
    arguments = ["decompose", "--toys", str(TOY_COUNT), "--cluster", "slurm"]
    with cluster.start_driver(*arguments, cwd=directory) as driver:
        if host and stage:
            wait_until(lambda: has_reached_stage(cluster, directory / "run", stage))
            cluster.run_subcommand("link", host, "down")
            time.sleep(OUTAGE_SECONDS)
            cluster.run_subcommand("link", host, "up")
            if driver.poll() == 0:
                sys.exit("the run finished before the outage took effect")
        _, stderr_text = driver.communicate(timeout=600)
    print(stderr_text, file=sys.stderr)
    toys = [toy for shard in list_shards(directory / "run") for toy in shard.items]
    return driver.returncode == 0 and toys == list(range(TOY_COUNT))


def main() -> None:
    failure_count = 0
    with run_four_host_cluster() as cluster:
        for resolution, host, stage in SCENARIOS:
            cluster.run_subcommand("resolve", resolution)
            start_time = time.monotonic()
            with tempfile.TemporaryDirectory() as directory:
                has_succeeded = run_scenario(cluster, Path(directory), host, stage)
            failure_count += not has_succeeded
            outage = f"{host} down while {stage}" if host else "no outage"
            verdict = "succeeded" if has_succeeded else "FAILED"
            print(f"{resolution}, {outage}: {verdict} in {time.monotonic() - start_time:.0f} s", flush=True)
    sys.exit(1 if failure_count else 0)


if __name__ == "__main__":
    main()
