"""Sites that the test clusters cannot represent, simulated by scripts in place of SLURM's programs."""

import asyncio
import socket

import pytest
from distributed.comm import listen

from nuctl.errors import InputError, NuctlError
from nuctl.jobs import Cluster, run_status
from nuctl.jobs.dask import worker
from nuctl.jobs.dask.addresses import select_driver_addresses
from nuctl.jobs.dask.tls import create_temporary_keys
from nuctl.jobs.slurm.commands import build_job_name

SLURM_CLUSTER = Cluster(kind="slurm")


@pytest.fixture
def write_program(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")

    def write_script(name, body):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)

    return write_script


def test_partition_cpu_limit_is_reported_like_partition_config(reference_data, squares_run, write_program):
    row = (reference_data.parent / "cases" / "slurm-partition-cpu-limit" / "squeue.txt").read_text().strip()
    row = row.replace("NAME", build_job_name(squares_run.directory, "array"))
    (squares_run.directory / "jobs").mkdir()
    squares_run.create_files("jobs/lock", "jobs/queued")
    reject_name_option = 'case " $*" in *" --name"* | *" -n"*) exit 1 ;; esac'  # deprecated in SLURM 26.11
    other_rows = "7|other|RUNNING|short|None\n8|a|b|RUNNING|short|None"
    notes = {}
    for reason in ("PartitionCpuLimit", "PartitionConfig"):
        rows = f"{other_rows}\n{row.replace('PartitionCpuLimit', reason)}"
        write_program("squeue", f"{reject_name_option}\necho '{rows}'")
        status = run_status(squares_run.directory)
        assert (status.state, [job.id for job in status.jobs]) == ("stuck", ["4101"])
        notes[reason] = status.notes[0].replace(reason, "REASON")
    assert notes["PartitionCpuLimit"] == notes["PartitionConfig"]
    assert "`cores`" in notes["PartitionCpuLimit"]


@pytest.mark.parametrize(
    "rejection",
    [
        "More processors requested than permitted",
        "CPU count per node can not be satisfied",
        "QOSMaxCpuPerJobLimit",
    ],
)
def test_rejection_of_core_count_names_flag(write_program, nuctl, tmp_path, rejection):
    write_program("sbatch", f"echo 'sbatch: error: {rejection}' >&2; exit 1")
    process = nuctl("run", "--cluster", "slurm", "--cores", "64", cwd=tmp_path, code=2)
    assert f"{rejection}; reduce --cores," in " ".join(process.stderr.split())


def test_driver_uses_hostname_if_site_denies_queries(write_program, monkeypatch):
    for program in ("sinfo", "scontrol"):
        write_program(program, "echo 'Access/permission denied' >&2; exit 1")
    monkeypatch.setattr(socket, "gethostname", lambda: "localhost")
    assert select_driver_addresses(SLURM_CLUSTER) == ["127.0.0.1"]


def test_driver_rejects_loopback_if_nodes_are_on_other_hosts(write_program, monkeypatch):
    write_program("sinfo", "echo a..b")  # fails to resolve without a DNS query
    write_program("scontrol", "echo 'SlurmctldHost[0]        = head(127.0.0.1)'")
    monkeypatch.setattr(socket, "gethostname", lambda: "localhost")
    with pytest.raises(InputError, match=r"cannot find an IPv4 address .* set `host` or `interface`"):
        select_driver_addresses(SLURM_CLUSTER)


def test_worker_selects_only_url_that_has_key_of_run(tmp_path, monkeypatch):
    async def close_connection(connection):
        await connection.close()

    async def select_urls(run_keys, other_keys):
        with socket.create_server(("127.0.0.1", 0)) as silent_server:
            async with (
                listen(
                    "tls://127.0.0.1:0", close_connection, **other_keys.get_listen_args("scheduler")
                ) as other,
                listen(
                    "tls://127.0.0.1:0", close_connection, **run_keys.get_listen_args("scheduler")
                ) as driver,
            ):
                urls = [f"tls://127.0.0.1:{silent_server.getsockname()[1]}", other.contact_address]
                selected_url = await worker.select_reachable_url([*urls, driver.contact_address], run_keys)
                assert selected_url == driver.contact_address
                monkeypatch.setattr(worker, "CONNECT_TIMEOUT_SECONDS", 1)
                with pytest.raises(
                    NuctlError, match=rf"within 1 s at {urls[0]} \(no response\) or {urls[1]}"
                ):
                    await worker.select_reachable_url(urls, run_keys)

    for name in ("run", "other"):
        (tmp_path / name / "jobs").mkdir(parents=True)
    with (
        create_temporary_keys(tmp_path / "run") as run_keys,
        create_temporary_keys(tmp_path / "other") as other_keys,
    ):
        asyncio.run(select_urls(run_keys, other_keys))
