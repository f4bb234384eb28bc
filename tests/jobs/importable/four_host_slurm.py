"""A real SLURM whose controller, login host and two nodes each have a private network namespace."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import one_machine_slurm

CLUSTER_SCRIPT = Path(__file__).resolve().parents[4] / "shared" / "tools" / "multihost_slurm.sh"
PROGRAMS = (*one_machine_slurm.PROGRAMS, "ip", "ss", "unshare", "nsenter")
# The login host's addresses. The nodes have no route to the second.
INTERNAL_ADDRESS, PUBLIC_ADDRESS = "192.0.2.1", "198.51.100.1"
RESOLUTIONS = ("cluster", "public", "loopback", "none")  # of the login host's name, on that host


def get_unavailable_reason():
    if not CLUSTER_SCRIPT.exists():
        return "the cluster script is not in ../shared/tools"
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=one_machine_slurm.SEARCH_PATH)]:
        return f"{', '.join(missing)} not found: install SLURM, munge, iproute2 and util-linux"
    if subprocess.run(["unshare", "--net", "--uts", "--mount", "true"], capture_output=True).returncode:
        return "creating network namespaces requires root"
    return None


class FourHostCluster:
    """Controls the cluster whose state is in `state_directory`."""

    def __init__(self, state_directory):
        self.state_directory = state_directory
        # The namespaces confine every socket, so the restriction to loopback is not needed.
        search_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        python_path = os.pathsep.join(path for path in search_path if Path(path).name != "loopback_only")
        self._environment = os.environ | {"PYTHONPATH": python_path}

    def run_subcommand(self, subcommand, *arguments):
        """Run a subcommand of CLUSTER_SCRIPT, and return its stdout."""
        command = [CLUSTER_SCRIPT, subcommand, self.state_directory, *arguments]
        return subprocess.check_output(command, env=self._environment, text=True, timeout=200)

    @contextmanager
    def start_driver(self, *arguments, cwd):
        """Start nuctl on the login host, and terminate it if it is still running when the block exits."""
        command = [CLUSTER_SCRIPT, "run", self.state_directory, "login", sys.executable, "-m", "nuctl"]
        with subprocess.Popen(
            [*command, *arguments], cwd=cwd, env=self._environment, stderr=subprocess.PIPE, text=True
        ) as driver:
            try:
                yield driver
            finally:
                driver.terminate()


@contextmanager
def run_four_host_cluster():
    """Yield a running cluster, and stop its daemons and remove its namespaces when the block exits."""
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as state_directory:
        cluster = FourHostCluster(Path(state_directory))
        cluster.run_subcommand("start")
        try:
            yield cluster
        finally:
            cluster.run_subcommand("stop")
