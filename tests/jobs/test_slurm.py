"""Runs on a real SLURM. The tests share one cluster, so they stay in one process under pytest-xdist."""

import http.client
import os
import re
import signal
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from types import SimpleNamespace

import loky
import psutil
import pytest
import squares
from distributed import Client, Security
from independent_generator import IndependentGenerator
from one_machine_slurm import run_slurm_program, wait_until
from slurm_fault_injection import PROGRAMS, SlurmFaultInjector
from trials import build_experiment, generate_dataset

from nuctl import api
from nuctl.errors import InputError, NuctlError
from nuctl.jobs import Cluster, cancel_run, check_cluster, list_shards, run_shards, run_status
from nuctl.jobs.dask import dispatch
from nuctl.jobs.dask.tls import create_temporary_keys
from nuctl.jobs.slurm import subprocess_runner
from nuctl.jobs.slurm.commands import JOB_ROLES, JobScript, JobSubmitter, build_job_name
from nuctl.jobs.slurm.states import SlurmJob, is_stuck

pytestmark = pytest.mark.xdist_group("slurm")

ONE_JOB_OPTIONS = "--cluster slurm --jobs 1 --cores 1"
ONE_RUNNING_ONE_PENDING_OPTIONS = "--cluster slurm --partition narrow --jobs 2 --cores 16 --shard-size 1"


def query_queue(run, column="%i", states="PENDING,RUNNING,COMPLETING", roles=JOB_ROLES):
    prefixes = tuple(f"{build_job_name(run.directory, role)}|" for role in roles)
    rows = run_slurm_program("squeue", "--noheader", "--array", f"--states={states}", f"--format=%j|{column}")
    return [row.partition("|")[2] for row in rows if row.startswith(prefixes)]


def run_squares_on_slurm(run, total=40, manifest=None, **settings):
    work = squares.build_work(total, then=("status", str(run.directory)))
    return run_shards(work, run.directory, Cluster(kind="slurm", **settings), manifest=manifest)


def list_submission_ids(run, role):
    return set(query_queue(run, "%F", states="all", roles=[role]))


@pytest.fixture
def fault_injector(tmp_path, monkeypatch):
    fault_injector = SlurmFaultInjector(tmp_path / "bin")
    monkeypatch.setenv("PATH", fault_injector.search_path)
    return fault_injector


@pytest.fixture
def replace_run(squares_run):
    """Yield a function that force-replaces a finished run. On teardown, assert that the run is intact."""
    run_shards(squares.build_work(20), squares_run.directory, manifest=squares.build_manifest("old"))
    before = squares.snapshot_directory(squares_run.directory)
    yield lambda **settings: run_squares_on_slurm(
        squares_run, manifest=squares.build_manifest("new", force=True), **settings
    )
    assert squares.snapshot_directory(squares_run.directory).items() >= before.items()
    assert not query_queue(squares_run)


@pytest.fixture(scope="module", autouse=True)
def walltime_runs(slurm, run_factory, tmp_path_factory):
    """Start the two walltime tests' runs in the background, because SLURM's minimum walltime is a minute."""
    parent_directory = tmp_path_factory.mktemp("minute")
    with (
        run_factory(parent_directory / "killed") as killed,
        run_factory(parent_directory / "drained") as drained,
    ):
        killed.create_files("block-once-10")
        (drained.directory / "delay").write_text("25")
        killed.start_driver(f"{ONE_JOB_OPTIONS} --walltime 1 --shard-size 10 --total 30")
        drained.start_driver(f"{ONE_JOB_OPTIONS} --walltime 1 --shard-size 10 --total 30")
        yield killed, drained


def test_run_requires_tls_and_quotes_directory_name(run_factory, tmp_path):
    with run_factory(tmp_path / 'it\'s "a" run; $(touch ran) `touch ran`') as run:
        run.create_files("block")
        (run.directory / "loky.py").write_text("open('ran', 'w')")
        driver = run.start_driver("--cluster slurm --jobs 1 --shard-size 4")
        cores = min(10, loky.cpu_count())
        pids = {attempt.pid for attempt in run.read_attempts(min_count=cores)}
        assert len(pids) >= cores
        assert query_queue(run, "%C") == ["10"]

        keys = run.directory / "jobs" / "keys"
        assert {stat.S_IMODE(path.stat().st_mode) for path in (keys, *keys.iterdir())} == {0o700, 0o600}
        worker = psutil.Process(pids.pop()).parent()
        for process in (psutil.Process(driver.pid), worker):
            ports = [
                connection.laddr.port
                for connection in process.net_connections()
                if connection.status == psutil.CONN_LISTEN
            ]
            assert sorted(get_http_status(port, "/health") for port in ports) == [0, 404]
        address = next(argument for argument in worker.cmdline() if argument.startswith("tls://"))
        for url, security in ((address.replace("tls", "tcp"), None), (address, Security.temporary())):
            with pytest.raises(OSError):
                Client(url, security=security, timeout=1)
        with pytest.raises(OSError):  # trusts the scheduler, but has no valid client certificate
            client_security = Security.temporary()
            client_security.tls_ca_file = str(keys / "certificate.pem")
            Client(address, security=client_security, timeout=1)

        with pytest.raises(NuctlError, match="locked by another nuctl process"):
            run_squares_on_slurm(run)
        assert run_status(run.directory).state == "running"
        run.delete_files("block")
        assert "1 job running" in run.wait_for_driver()
        assert run.has_each_item_once(40)
        assert not query_queue(run) and not keys.exists() and not list(tmp_path.rglob("ran"))


def get_http_status(port, path):
    """Return the HTTP status of `path`, or 0 if `port` is not an HTTP server."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", path)
        return connection.getresponse().status
    except OSError:
        return 0


def test_run_from_thread_requires_importing_jobqueue_first(squares_run):
    script = f"""
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
import squares
from nuctl.jobs import Cluster, run_shards
def submit_run():
    cluster = Cluster(kind="slurm", jobs=1, cores=1, host="127.0.0.1")
    run_directory = Path({str(squares_run.directory)!r})
    return ThreadPoolExecutor().submit(run_shards, squares.build_work(4), run_directory, cluster)
print(submit_run().exception())
import dask_jobqueue
submit_run().result()
"""
    stdout = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "first `import dask_jobqueue`" in stdout
    assert list(squares.read_squares(squares_run.directory)) == [0, 1, 4, 9]


def test_cancelled_workers_are_replaced(squares_run):
    squares_run.create_files("block-0", "block-after-write-10")
    squares_run.start_driver("--cluster slurm --jobs 2 --cores 1 --shard-size 10")
    wait_until(lambda: {0, 10} <= {attempt.first_item for attempt in squares_run.read_attempts()})
    wait_until((squares_run.directory / "shards" / "10-20.h5").exists)
    first_job_id = next(attempt.job_id for attempt in squares_run.read_attempts() if attempt.first_item == 0)
    run_slurm_program("scancel", str(first_job_id))
    wait_until(lambda: len(set(query_queue(squares_run, states="RUNNING")) - {str(first_job_id)}) == 2)

    run_slurm_program("scancel", *query_queue(squares_run))
    wait_until(lambda: len(query_queue(squares_run, states="CANCELLED")) == 3)
    squares_run.delete_files("block-0", "block-after-write-10")
    assert f"job {first_job_id} ended as CANCELLED" in squares_run.wait_for_driver()
    items = [attempt.first_item for attempt in squares_run.read_attempts()]
    assert items.count(0) > 1
    assert items.count(10) == 1  # its worker was lost after the shard was stored
    assert squares_run.has_each_item_once(40)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_cancels_jobs_and_removes_keys(squares_run, signal_number):
    squares_run.create_files("block")
    driver = squares_run.start_driver(ONE_RUNNING_ONE_PENDING_OPTIONS)
    wait_until(lambda: sorted(query_queue(squares_run, "%T")) == ["PENDING", "RUNNING"])
    os.killpg(driver.pid, signal_number)
    squares_run.wait_for_driver(128 + signal_number)
    assert not query_queue(squares_run)
    assert not list(squares_run.directory.rglob("*.pem"))


def test_cancel_stops_driver_and_jobs(squares_run):
    squares_run.create_files("block")
    squares_run.start_driver(ONE_RUNNING_ONE_PENDING_OPTIONS)
    wait_until(lambda: "Resources" in query_queue(squares_run, "%r"))
    assert cancel_run(squares_run.directory) == (True, 2)
    assert "the run was cancelled" in squares_run.wait_for_driver(1)
    assert not query_queue(squares_run)


@pytest.mark.parametrize("recovery", ["cancel", "next run"])
def test_jobs_and_keys_of_killed_driver_are_removed(squares_run, recovery):
    run_shards(squares.build_work(4), squares_run.directory, Cluster(cores=1, shard_size=2))
    (squares_run.directory.parent / "late.toml").write_text('extra_directives = ["--begin=now+1hour"]')
    driver = squares_run.start_driver("--site late.toml --cores 1 --jobs 2 --shard-size 1")
    wait_until(lambda: len(query_queue(squares_run)) == 2)
    driver.kill()
    squares_run.wait_for_driver(-signal.SIGKILL)
    assert len(query_queue(squares_run)) == 2 and list(squares_run.directory.rglob("*.pem"))
    assert "the driver has exited" in " ".join(run_status(squares_run.directory).notes)

    if recovery == "cancel":
        assert cancel_run(squares_run.directory) == (False, 2)
    else:
        os.truncate(list_shards(squares_run.directory)[0].path, 100)
        assert run_squares_on_slurm(squares_run, cores=1, interface="lo", worker_interface="lo")
        assert squares_run.has_each_item_once(40)
    assert not query_queue(squares_run) and not list(squares_run.directory.rglob("*.pem"))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"partition": "absent"}, "invalid partition specified: absent.*; check `partition`"),
        ({"cores": 17}, "--cpus-per-task=17 .*node configuration is not available; reduce `cores`"),
        ({"memory": "1TiB", "detach": True}, "--mem=1048576M.*is not available; reduce .*`memory`"),
        ({"interface": "absent0"}, "cannot listen on"),
        ({"host": "a..b"}, "cannot listen on"),
    ],
)
def test_unsatisfiable_request_reports_reason_and_modifies_nothing(
    squares_run, replace_run, settings, reason
):
    before = squares.snapshot_directory(squares_run.directory)
    with pytest.raises(InputError, match=reason):
        replace_run(**settings)
    with pytest.raises(InputError, match=reason):
        check_cluster(Cluster(kind="slurm", **settings), squares_run.directory / "new")
    check_cluster(Cluster(kind="slurm"), squares_run.directory / "new")
    assert squares.snapshot_directory(squares_run.directory) == before


@pytest.mark.parametrize("detach", [False, True])
def test_permanently_blocked_job_is_reported_and_cancelled(replace_run, detach):
    # SLURM reports PartitionConfig until its scheduler has evaluated the job.
    with pytest.raises(NuctlError, match=r"can never start.*Partition(TimeLimit|Config)"):
        replace_run(walltime="2:00:00", detach=detach)


@pytest.mark.parametrize(("limit", "array_length"), [(2, 1), (6, 5), (8, 7), (9, 8), (50, 8)])
def test_array_is_shortened_to_submit_limit(squares_run, fault_injector, limit, array_length):
    (fault_injector.directory / "limit").write_text(str(limit))
    held_settings = {"partition": "narrow", "extra_directives": ["--hold"]}
    assert not run_squares_on_slurm(squares_run, detach=True, jobs=8, cores=1, shard_size=5, **held_settings)
    assert len(query_queue(squares_run)) == array_length + 1
    if limit == 2:
        run_slurm_program("scontrol", "release", ",".join(query_queue(squares_run)))
        wait_until(lambda: not query_queue(squares_run))
        assert squares_run.has_each_item_once(40)
    cancel_run(squares_run.directory)


@pytest.mark.parametrize(
    ("limit", "advice"), [(4, "increase `walltime` or `cores`"), (1, "wait for your other")]
)
def test_array_over_submit_limit_is_rejected(replace_run, fault_injector, limit, advice):
    (fault_injector.directory / "limit").write_text(str(limit))
    with pytest.raises(InputError, match=f"allows {limit} more, .* needs 5, .*; {advice}"):
        replace_run(detach=True, cores=1, walltime=1, total=10_000, jobs=1, partition="narrow")


@pytest.mark.parametrize("fault_sequence", ["...lll", "....lll"])
def test_submit_limit_reached_after_validation_leaves_no_job(replace_run, fault_injector, fault_sequence):
    fault_injector.set_faults(sbatch=fault_sequence)
    with pytest.raises(NuctlError, match="MaxSubmitJob") as error_info:
        replace_run(detach=True, extra_directives=["--hold"])
    assert error_info.value.exit_code == 1


@pytest.mark.parametrize(
    ("settings", "exit_code"),
    [({"walltime": "2:00:00"}, 1), ({"walltime": "2:00:00", "detach": True}, 1), ({"shard_size": 1}, 2)],
)
def test_pipeline_keeps_outputs_if_toy_jobs_are_rejected(tmp_path, settings, exit_code):
    run_pipeline = partial(
        api.run, api.Experiment(binning={"bins": 3}), tmp_path, method="chi2", figures=False
    )
    run_pipeline(toys=20)
    before = squares.snapshot_directory(tmp_path)
    with pytest.raises(NuctlError, match=r"can never start|over the limit") as error_info:
        run_pipeline(toys=200_000, seed=1, cluster=Cluster(kind="slurm", jobs=1, **settings), force=True)
    assert error_info.value.exit_code == exit_code
    after = squares.snapshot_directory(tmp_path)
    assert after == before if exit_code == 2 else after.items() >= before.items()


def test_detached_pipeline_writes_requested_outputs(tmp_path):
    cluster, csv_path = Cluster(kind="slurm", detach=True), tmp_path / "spectra.csv"
    experiment = api.Experiment(binning={"bins": 3})
    bands = api.run(
        experiment, tmp_path, method="chi2", toys=20, csv=csv_path, figures=False, cluster=cluster
    )
    assert bands is None
    wait_until(lambda: run_status(tmp_path / "run").state != "detached")
    assert {path.name for path in tmp_path.iterdir()} == {"dataset.h5", "run", "bands.h5", "spectra.csv"}


def test_weighted_toys_resume_extend_and_merge(tmp_path):
    experiment = api.Experiment(binning={"bins": 3}, truth={"scale": [0.8, 1, 1, 1]})
    dataset, shards = api.simulate(experiment, tmp_path / "dataset.h5"), tmp_path / "tests-toys/shards"
    options = {"only": ["deficit-none", "deficit-Pu239"], "figures": False, "force": True}
    run_test = partial(api.hypotheses, dataset, **options)
    run_test(tmp_path / "tests.h5", toys=2100, cluster=Cluster(kind="slurm", jobs=1, cores=1, shard_size=700))
    (shards / "700-1400.h5").unlink()
    kept_shards = squares.snapshot_directory(shards)
    assert (
        run_test(tmp_path / "tests.h5", cluster=Cluster(kind="slurm", jobs=1, cores=1, detach=True)) is None
    )
    wait_until(lambda: run_status(shards.parent).state != "detached")
    assert squares.snapshot_directory(shards).items() > kept_shards.items()
    merged, expected = (
        api.load(tmp_path / "tests.h5"),
        run_test(tmp_path / "local.h5", cluster=Cluster(cores=1)),
    )
    assert merged.toy_counts.min() > 2100 and (merged.p_errors / 0.05 < merged.p_values).all()
    assert merged.p_values == pytest.approx(expected.p_values, rel=1e-9, abs=0)
    assert merged.p_values.max() < 1e-6


def test_feldman_cousins_campaign_survives_a_cancelled_job(tmp_path):
    experiment = build_experiment("short_baseline")
    generator = IndependentGenerator(experiment.model_dump(), cycle=0.01, drift=0.001)
    dataset, _ = generate_dataset(experiment, generator, seed=0)
    scan = ["dm2_41_ev2=0.1:1:5:log", "sin2_2theta14=0.01:0.1:4:log"]
    run_scan = partial(api.oscillate, dataset, scan=scan, figures=False, force=True)
    run = SimpleNamespace(directory=tmp_path / "slurm-toys")

    def cancel_first_job():
        wait_until(lambda: list_shards(run.directory))
        job_ids = query_queue(run, states="RUNNING")
        run_slurm_program("scancel", *job_ids)
        return job_ids, len(list_shards(run.directory))

    with ThreadPoolExecutor(1) as executor:
        cancellation = executor.submit(cancel_first_job)
        run_scan(
            tmp_path / "slurm.h5", toys=2000, cluster=Cluster(kind="slurm", jobs=1, cores=1, shard_size=4)
        )
    job_ids, shard_count = cancellation.result()
    assert len(job_ids) == 1 and shard_count < len(list_shards(run.directory)) / 2

    detached = Cluster(kind="slurm", jobs=1, cores=1, detach=True)
    assert run_scan(tmp_path / "slurm.h5", toys=2500, cluster=detached) is None
    wait_until(lambda: run_status(run.directory).state != "detached")
    region = api.load(tmp_path / "slurm.h5").region
    expected = run_scan(tmp_path / "local.h5", toys=2500, cluster=Cluster(cores=1)).region
    assert region.toy_count.max() == 2500
    assert (region.p_value.tolist(), region.null_p_value) == (
        expected.p_value.tolist(),
        expected.null_p_value,
    )


def test_runs_wait_while_partition_is_down(squares_run, run_factory, tmp_path):
    with run_factory(tmp_path / "detached") as detached:
        assert not run_squares_on_slurm(detached, partition="stuck", detach=True)
        driver = squares_run.start_driver(f"{ONE_JOB_OPTIONS} --partition stuck")
        assert any("is unavailable (PartitionDown)" in line for line in islice(driver.stderr, 9))
        status = run_status(detached.directory)
        assert status.state == "detached" and "PartitionDown" in status.notes[0]
        run_slurm_program("scontrol", "update", "PartitionName=stuck", "State=UP")
        squares_run.wait_for_driver()
        wait_until(lambda: not query_queue(detached))
        assert squares_run.has_each_item_once(40) and detached.has_each_item_once(40)


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        *((reason, True) for reason in ("launch failed requeued held", "MaxMemPerLimit", "JobHeldAdmin")),
        *((reason, False) for reason in ("PartitionInactive", "QOSMaxJobsPerUserLimit", "Priority")),
    ],
)
def test_is_stuck_classifies_pending_reasons(reason, expected):
    pending_jobs = [
        SlurmJob("1_0", "array", "PENDING", "main", reason),
        SlurmJob("2", "then", "PENDING", "main", "Dependency"),
    ]
    assert is_stuck(pending_jobs) == expected
    assert not is_stuck([*pending_jobs, SlurmJob("1_1", "array", "RUNNING", "main", "None")])


def test_requeued_and_held_job_is_replaced_or_reported(squares_run, run_factory, tmp_path):
    with run_factory(tmp_path / "detached") as detached:
        for started_run in (squares_run, detached):
            started_run.create_files("block")
        squares_run.start_driver(ONE_JOB_OPTIONS)
        run_squares_on_slurm(detached, detach=True)
        job_ids = [str(run.read_attempts(min_count=1)[0].job_id) for run in (squares_run, detached)]
        run_slurm_program("scontrol", "requeuehold", ",".join(job_ids))
        squares_run.read_attempts(min_count=2)
        # The replacement may start while the held job is still ending, so the run must not finish yet.
        assert any("which SLURM holds" in line for line in islice(squares_run.drivers[0].stderr, 30))
        squares_run.delete_files("block")
        squares_run.wait_for_driver()
        assert squares_run.has_each_item_once(40) and not query_queue(squares_run)
        wait_until(lambda: not query_queue(detached, states="RUNNING,COMPLETING"))
        status = run_status(detached.directory)
        assert status.state == "stuck" and "scontrol release" in status.notes[0]
        cancel_run(detached.directory)


def test_driver_fails_after_repeated_launch_failures(replace_run, tmp_path, monkeypatch):
    monkeypatch.setattr("nuctl.jobs.dask.job_pool.MAX_LAUNCH_FAILURES_PER_JOB", 2)
    (tmp_path / "python").write_text("#!/bin/sh\nscontrol requeuehold $SLURM_JOB_ID\nsleep 100\n")
    (tmp_path / "python").chmod(0o755)
    with pytest.raises(NuctlError, match="SLURM failed to launch 2 jobs"):
        replace_run(python=str(tmp_path / "python"))


def test_attached_run_tolerates_intermittent_timeouts(squares_run, fault_injector):
    fault_injector.set_faults(sbatch="x....a....", squeue="x....", scancel="x....")
    squares_run.create_files("block")
    squares_run.start_driver(
        "--cluster slurm --partition narrow --jobs 5 --cores 16 --shard-size 1 --total 80"
    )
    squares_run.read_attempts(min_count=1)
    wait_until(lambda: len(fault_injector.read_fault_history("sbatch")) >= 7)
    squares_run.delete_files("block")
    squares_run.wait_for_driver()
    assert all("x" in fault_injector.read_fault_history(program) for program in PROGRAMS)
    assert sorted(attempt.first_item for attempt in squares_run.read_attempts()) == list(range(80))
    assert squares_run.has_each_item_once(80) and not query_queue(squares_run)
    assert len(list_submission_ids(squares_run, "worker")) == 5


def test_detached_run_tolerates_intermittent_timeouts(squares_run, fault_injector, monkeypatch):
    monkeypatch.setenv("SBATCH_EXPORT", "NONE")  # the task can be imported only through PYTHONPATH
    fault_injector.set_faults(sbatch="...a.", squeue="..x..")
    assert not run_squares_on_slurm(squares_run, detach=True, cores=1, jobs=2, shard_size=10)
    assert "a" in fault_injector.read_fault_history("sbatch")
    assert "x" in fault_injector.read_fault_history("squeue")
    fault_injector.set_faults()
    wait_until(lambda: not query_queue(squares_run))
    assert sorted(attempt.first_item for attempt in squares_run.read_attempts()) == [0, 10, 20, 30]
    assert squares_run.has_each_item_once(40)
    assert [len(list_submission_ids(squares_run, role)) for role in ("array", "then")] == [1, 1]


@pytest.mark.parametrize(
    ("sbatch_faults", "squeue_faults"), [("xx.", "."), ("a", "."), ("a", ".xxx"), ("xt", ".")]
)
def test_job_is_submitted_once_despite_sbatch_faults(
    squares_run, fault_injector, monkeypatch, sbatch_faults, squeue_faults
):
    monkeypatch.setattr(subprocess_runner, "RETRY_DELAYS_SECONDS", [0] * 9)
    (squares_run.directory / "jobs").mkdir()
    script = JobScript(
        "array", [f"--job-name={build_job_name(squares_run.directory, 'array')}", "--hold"], "#!/bin/sh\n"
    )
    earlier_job_id = JobSubmitter(squares_run.directory).submit_job(script)
    fault_injector.set_faults(sbatch=sbatch_faults, squeue=squeue_faults)
    job_id = JobSubmitter(squares_run.directory).submit_job(script)
    fault_injector.set_faults()
    assert sorted(query_queue(squares_run)) == sorted([earlier_job_id, job_id])
    run_slurm_program("scancel", earlier_job_id, job_id)


def test_accepted_array_is_kept_if_squeue_times_out(squares_run, fault_injector, monkeypatch):
    monkeypatch.setattr("nuctl.jobs.slurm.detached.SCHEDULING_POLL_DELAYS_SECONDS", [0, 0])
    fault_injector.set_faults(squeue="." + "x" * 99)
    assert not run_squares_on_slurm(squares_run, detach=True, extra_directives=["--hold"])
    fault_injector.set_faults()
    assert cancel_run(squares_run.directory) == (False, 2)


def test_persistent_timeout_exits_with_code_1(replace_run, fault_injector, monkeypatch):
    monkeypatch.setattr(subprocess_runner, "RETRY_DELAYS_SECONDS", [0] * 5)
    fault_injector.set_faults(sbatch="x")
    with pytest.raises(NuctlError, match="Socket timed out") as error_info:
        replace_run(detach=True)
    assert (error_info.value.exit_code, fault_injector.read_fault_history("sbatch")) == (1, "x" * 6)


def test_status_and_cancel_use_cluster_of_submission(squares_run, fault_injector, monkeypatch):
    (fault_injector.directory / "secondary").touch()
    monkeypatch.setenv("SBATCH_CLUSTERS", "primary,secondary")
    with pytest.raises(InputError, match="set it to a single name"):
        run_squares_on_slurm(squares_run, detach=True)
    monkeypatch.setenv("SBATCH_CLUSTERS", "secondary")
    run_squares_on_slurm(squares_run, detach=True, extra_directives=["--hold"])
    monkeypatch.delenv("SBATCH_CLUSTERS")
    monkeypatch.setenv("SLURM_CLUSTERS", "tertiary")
    assert len(run_status(squares_run.directory).jobs) == 2
    assert cancel_run(squares_run.directory) == (False, 2)
    monkeypatch.undo()
    assert not query_queue(squares_run)


def test_cancel_limits_squeue_calls(squares_run, fault_injector):
    (squares_run.directory / "jobs").mkdir()
    squares_run.create_files("jobs/lock")
    slow_exit_script = "#!/bin/sh\ntrap 'sleep 2.5; exit' TERM\ntouch ready\nsleep 100 & wait\n"
    JobSubmitter(squares_run.directory).submit_job(
        JobScript("array", [f"--job-name={build_job_name(squares_run.directory, 'array')}"], slow_exit_script)
    )
    wait_until((squares_run.directory / "ready").exists)
    fault_injector.set_faults()
    cancel_run(squares_run.directory)
    assert len(fault_injector.read_fault_history("squeue")) <= 7
    assert not query_queue(squares_run)


@pytest.mark.parametrize("days", [-1, 1])
def test_certificate_tolerates_clock_skew(squares_run, days):
    (squares_run.directory / "jobs").mkdir()
    with create_temporary_keys(squares_run.directory) as keys:
        time_option = ["-attime", str(int(time.time()) + 86400 * days)]
        subprocess.check_call(
            ["openssl", "verify", *time_option, "-CAfile", keys.tls_ca_file, keys.tls_worker_cert]
        )


def test_worker_startup_failure_shows_log(squares_run, replace_run):
    with pytest.raises(NuctlError, match=r"(?s)before its worker connected.*/absent/python: No such file"):
        replace_run(python="/absent/python", cores=1, jobs=3, shard_size=1)
    assert len(query_queue(squares_run, states="all")) == 3


def test_run_continues_if_additional_jobs_are_rejected(squares_run):
    squares_run.create_files("block")
    squares_run.start_driver("--cluster slurm --partition narrow --jobs 2 --cores 1 --shard-size 10")
    wait_until(lambda: len({attempt.job_id for attempt in squares_run.read_attempts()}) == 2)
    run_slurm_program("scontrol", "update", "PartitionName=narrow", "State=DRAIN")
    try:
        run_slurm_program("scancel", query_queue(squares_run)[0])
        assert any("continuing with the jobs" in line for line in islice(squares_run.drivers[0].stderr, 30))
        squares_run.delete_files("block")
        squares_run.wait_for_driver()
    finally:
        run_slurm_program("scontrol", "update", "PartitionName=narrow", "State=UP")
    assert squares_run.has_each_item_once(40)


def test_task_error_aborts_run(squares_run):
    squares_run.create_files("fail-0")
    with pytest.raises(NuctlError, match=r"^item 0 is invalid$"):
        run_squares_on_slurm(squares_run, cores=1)
    assert not query_queue(squares_run)


def test_shard_fails_after_max_attempts(squares_run, monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_ATTEMPTS", 2)
    squares_run.create_files("crash-0")
    with pytest.raises(NuctlError, match=r"(?s)shard 0-40 lost its worker 2 times.*a process died"):
        run_squares_on_slurm(squares_run, cores=1)
    assert len(squares_run.read_attempts()) == 2


def test_detached_run_supports_status_cancel_and_resume(squares_run, nuctl, monkeypatch):
    monkeypatch.setenv("SBATCH_JOB_NAME", "user-default")
    # Each shard is estimated to take half the walltime, so there is one array element per shard.
    options = f"{ONE_JOB_OPTIONS} --detach --shard-size 10 --total 30 --seconds 3 --walltime 1"
    squares_run.create_files("block-10")
    squares_run.start_driver(options)
    assert "you can log out" in squares_run.wait_for_driver()
    squares_run.read_attempts(min_count=2)
    stdout = nuctl("status", cwd=squares_run.directory.parent).stdout
    assert re.match(r"detached: 10/30 squares, 1 job running, 2 pending \(Dependency", stdout)
    with pytest.raises(NuctlError, match="a detached run is still active"):
        run_shards(squares.build_work(30), squares_run.directory)
    assert cancel_run(squares_run.directory) == (False, 3)
    assert not query_queue(squares_run)

    squares_run.delete_files("block-10")
    squares_run.create_files("fail-20")
    squares_run.start_driver(options)
    squares_run.wait_for_driver()
    wait_until(lambda: not query_queue(squares_run))
    status = run_status(squares_run.directory)
    assert (status.state, status.done) == ("stopped", 20)
    assert "error: item 20 is invalid" in status.notes[-2]
    assert "20/30 squares" in status.notes[-1]  # the dependent job ran, although an element failed
    assert [attempt.first_item for attempt in squares_run.read_attempts()] == [0, 10, 10, 20]


def test_worker_starts_no_shard_near_walltime(walltime_runs):
    _, run = walltime_runs
    run.wait_for_driver()
    assert sorted(attempt.first_item for attempt in run.read_attempts()) == [0, 10, 20]
    assert len({attempt.job_id for attempt in run.read_attempts()}) > 1
    assert run.has_each_item_once(30)


def test_job_killed_at_walltime_is_replaced(walltime_runs):
    run, _ = walltime_runs
    assert "ended as TIMEOUT" in run.wait_for_driver()
    assert [attempt.first_item for attempt in run.read_attempts()].count(10) == 2
    assert run.has_each_item_once(30)
