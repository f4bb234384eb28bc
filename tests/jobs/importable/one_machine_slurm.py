"""A real SLURM on 127.0.0.1, whose nodes advertise 16 cores each. Its daemons run as the current user."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin"
PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
NODE_COUNT = 4
CONFIG_TEMPLATE = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={directory}/munge.sock
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/%n
SlurmctldPidFile={directory}/controller.pid
SlurmdPidFile={directory}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=1000
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
KillWait=5
{nodes}
PartitionName=main Nodes=n[1-3] Default=YES MaxTime=60
PartitionName=narrow Nodes=n4 MaxTime=60
PartitionName=stuck Nodes=ALL State=DOWN
"""
NODE_TEMPLATE = (
    "NodeName={} NodeHostname={} NodeAddr=127.0.0.1 Port={} Sockets=1 CoresPerSocket=16 RealMemory=64000"
)


def get_unavailable_reason():
    if missing_programs := [name for name in PROGRAMS if not shutil.which(name, path=SEARCH_PATH)]:
        return f"{', '.join(missing_programs)} not found: install slurmctld, slurmd, slurm-client and munge"
    if socket.gethostbyname(socket.gethostname()) != "127.0.0.1":
        return "SLURM binds to the address of the hostname, which does not resolve to 127.0.0.1"
    return None


def wait_until(condition, timeout_seconds=120):
    """Poll `condition` and return its first true value. The timeout keeps a failing test from hanging."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"the condition is still false after {timeout_seconds} s")
        time.sleep(0.2)
    return value


def run_slurm_program(program, *arguments, check=True):
    """Run the real `program`, bypassing fault injection, and return its output split on whitespace.

    With `check`, a failure raises an error, so that it cannot be mistaken for an empty queue.
    """
    command = [shutil.which(program, path=SEARCH_PATH), *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=60, check=check).stdout.split()


def _find_free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in sockets]


@contextmanager
def _run_daemon(directory, program, *arguments):
    with (directory / f"{program}.log").open("a") as log:
        command = [shutil.which(program, path=SEARCH_PATH), *arguments]
        with subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True) as process:
            try:
                yield
            finally:
                process.terminate()


@contextmanager
def run_slurm_cluster():
    """Run the cluster's daemons and set SLURM_CONF until the block exits."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp")))
        directory.chmod(0o755)  # munged rejects a socket that other users cannot access
        (directory / "munge.key").touch(mode=0o600)
        (directory / "munge.key").write_bytes(os.urandom(128))
        host, names = socket.gethostname().partition(".")[0], [f"n{index + 1}" for index in range(NODE_COUNT)]
        port, *node_ports = _find_free_ports(1 + NODE_COUNT)
        node_lines = "\n".join(
            NODE_TEMPLATE.format(name, host, node_port)
            for name, node_port in zip(names, node_ports, strict=True)
        )
        config = CONFIG_TEMPLATE.format(
            host=host, port=port, user=getpass.getuser(), directory=directory, nodes=node_lines
        )
        (directory / "slurm.conf").write_text(config)
        for name in ("state", *names):
            (directory / name).mkdir()
        os.environ["SLURM_CONF"] = str(directory / "slurm.conf")
        stack.callback(os.environ.pop, "SLURM_CONF")

        suffixes = {"socket": "sock", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        stack.enter_context(
            _run_daemon(
                directory,
                "munged",
                "-F",
                *(f"--{option}={directory}/munge.{suffix}" for option, suffix in suffixes.items()),
            )
        )
        wait_until((directory / "munge.sock").exists)
        stack.enter_context(_run_daemon(directory, "slurmctld", "-D", "-c"))
        for name in names:
            stack.enter_context(_run_daemon(directory, "slurmd", "-D", "-N", name))
        sinfo_command = ["sinfo", "-h", "-N", "-p", "main,narrow", "-o", "%t"]
        wait_until(lambda: run_slurm_program(*sinfo_command, check=False) == ["idle"] * NODE_COUNT)
        try:
            yield directory
        finally:
            run_slurm_program("scancel", f"--user={getpass.getuser()}")
            wait_until(lambda: not run_slurm_program("squeue", "-h"))
