"""Runs on a real SLURM of four hosts. benchmarks/hosts.py runs every scenario, with network outages."""

import sys

import four_host_slurm
import pytest
from four_host_slurm import INTERNAL_ADDRESS, PUBLIC_ADDRESS
from one_machine_slurm import wait_until

from nuctl.jobs import list_shards

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("hosts")]

PRINT_ADDRESSES = """
from nuctl.jobs import Cluster
from nuctl.jobs.dask.addresses import select_driver_addresses
print(*select_driver_addresses(Cluster(kind="slurm")))
"""


@pytest.fixture(scope="module")
def cluster(skip_or_fail, worker_python_path):
    if reason := four_host_slurm.get_unavailable_reason():
        skip_or_fail(reason)
    with four_host_slurm.run_four_host_cluster() as cluster:
        yield cluster


def select_addresses_on_login(cluster):
    return cluster.run_subcommand("run", "login", sys.executable, "-c", PRINT_ADDRESSES).split()


@pytest.mark.parametrize("resolution", ["cluster", "loopback", "none"])
def test_driver_selects_only_address_of_route_to_nodes(cluster, resolution):
    cluster.run_subcommand("resolve", resolution)
    assert select_addresses_on_login(cluster) == [INTERNAL_ADDRESS]


def test_driver_uses_route_to_controller_if_no_node_name_resolves(cluster):
    (cluster.state_directory / "etc" / "hosts-login").write_text("127.0.1.1 login\n")
    assert select_addresses_on_login(cluster) == [INTERNAL_ADDRESS]


def test_decompose_succeeds_if_hostname_resolves_to_unreachable_interface(cluster, nuctl, tmp_path):
    cluster.run_subcommand("resolve", "public")
    nuctl("simulate", cwd=tmp_path)
    with cluster.start_driver("decompose", "--toys", "1000", "--cluster", "slurm", cwd=tmp_path) as driver:
        wait_until(lambda: (tmp_path / "run" / "jobs" / "submitted.txt").exists() or driver.poll())
        sockets = cluster.run_subcommand("run", "login", "ss", "-Hltn").splitlines()
        _, stderr_text = driver.communicate(timeout=240)
    assert driver.returncode == 0, stderr_text
    assert sum(len(shard.items) for shard in list_shards(tmp_path / "run")) == 1000
    listening_addresses = [row.split()[3].rpartition(":")[0] for row in sockets]
    assert sorted(listening_addresses) == ["127.0.0.1", INTERNAL_ADDRESS, PUBLIC_ADDRESS]  # HTTP, then TLS
