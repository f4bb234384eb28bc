"""The entry point for all cluster kinds. dask and the templates are imported only by runs that use them."""

import importlib
import shlex
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from rich.console import Console

from nuctl.errors import InputError, NuctlError
from nuctl.formats.files import convert_input_errors, format_os_error
from nuctl.jobs.cluster import Cluster, parse_memory_mib
from nuctl.jobs.local import run_locally
from nuctl.jobs.lock import RunLockedError, lock_run_directory
from nuctl.jobs.plan import ExecutionPlan, build_plan, format_count, format_plan
from nuctl.jobs.progress import Progress
from nuctl.jobs.resume import RunManifest
from nuctl.jobs.run_directory import (
    REQUEST_FILE,
    STOP_FILE,
    RunRequest,
    build_foreign_file_error,
    remove_backup,
    remove_stale_files,
    write_request,
)
from nuctl.jobs.shards import Shard, count_items, find_missing_ranges, list_shards
from nuctl.jobs.signal_handling import handle_stop_requests
from nuctl.jobs.slurm import commands as slurm
from nuctl.jobs.slurm.detached import submit_detached_run
from nuctl.jobs.work import ShardTask, Work

LOCAL_CLUSTER = Cluster()


def run_shards(
    work: Work,
    folder: Path,
    cluster: Cluster = LOCAL_CLUSTER,
    *,
    manifest: RunManifest | None = None,
    console: Console | None = None,
) -> bool:
    """Compute the items of `work` that are missing from a run directory.

    Args:
        work: The task, its item count and its cost.
        folder: Run directory. It is created if it does not exist.
        cluster: Where to run. A dry run prints to stdout and modifies nothing.
        manifest: Input file of the shards. It is written first, unless it is already stored.
        console: Receives progress messages. By default nothing is printed.

    Returns:
        True if all items are done, and False after a dry run or a detached submission.

    Raises:
        InputError: If the request is invalid. No file has been modified.
        NuctlError: If the run fails or is cancelled, or the directory is locked. Finished shards are kept.
    """
    run_directory, console = Path(folder), console or Console(quiet=True)
    try:
        if cluster.dry_run:
            print(_format_dry_run(work, run_directory, cluster, manifest), end="")
            return False
        with lock_run_directory(run_directory):
            (run_directory / STOP_FILE).unlink(missing_ok=True)
            with handle_stop_requests(run_directory.resolve()):
                return _run_missing_shards(work, run_directory, cluster, manifest, console)
    except OSError as error:
        raise NuctlError(f"{error.filename or run_directory}: {format_os_error(error)}") from error


def check_cluster(cluster: Cluster, folder: Path) -> None:
    """Check that `cluster` would accept a minimal job. Call this before a long preparation.

    Args:
        cluster: The cluster to check. Nothing is submitted to it.
        folder: Run directory of the intended run. It need not exist.

    Raises:
        InputError: If SLURM rejects the job, the driver cannot listen on its address, or a TLS scheduler
            has no certificates configured.
    """
    if cluster.kind == "slurm":
        from nuctl.jobs.slurm.scripts import build_worker_script

        plan = ExecutionPlan([], cluster.cores or 1, memory_mib=parse_memory_mib(cluster.memory or "1GiB"))
        slurm.validate_script(build_worker_script(Path(folder).resolve(), plan, cluster))
        if not cluster.detach:
            from nuctl.jobs.dask.addresses import select_driver_addresses

            select_driver_addresses(cluster)
    elif cluster.address:
        from nuctl.jobs.dask.dispatch import validate_scheduler_address

        validate_scheduler_address(cluster.address)


def _format_dry_run(work: Work, run_directory: Path, cluster: Cluster, manifest: RunManifest | None) -> str:
    """Return the job scripts, followed by the plan as a shell comment."""
    _, missing_ranges, _ = _scan_shards(work, run_directory, manifest)
    if not missing_ranges:
        return f"# All {work.total:,} {work.noun} are done.\n"
    plan = build_plan(work, missing_ranges, cluster)
    script_texts = (script.text for script in _build_scripts(work, run_directory.resolve(), plan, cluster))
    return "\n".join([*script_texts, f"# {format_plan(plan, work, cluster)}\n"])


def _run_missing_shards(
    work: Work, run_directory: Path, cluster: Cluster, manifest: RunManifest | None, console: Console
) -> bool:
    """Implement `run_shards` for a caller that holds the lock."""
    new_manifest, missing_ranges, damaged_shards = _scan_shards(work, run_directory, manifest)
    run_directory = run_directory.resolve()  # errors of the scan show the path as the user wrote it
    active_roles = set() if new_manifest else {job.role for job in slurm.list_active_jobs(run_directory)}
    if "array" in active_roles:
        raise RunLockedError(
            f"{run_directory}: a detached run is still active; see `nuctl status`, or use `nuctl cancel`"
        )
    request = RunRequest(total=work.total, noun=work.noun, hdf5=work.is_whole.__module__.startswith("nuctl."))
    start_run = (
        _prepare_run(work, run_directory, missing_ranges, cluster, console) if missing_ranges else None
    )

    with (
        new_manifest.store_with_rollback(run_directory) if new_manifest else nullcontext(),
        convert_input_errors(),
    ):
        # This process may itself be the follow-up job of a detached run.
        if "then" not in active_roles and (cancelled_count := slurm.clear_queue(run_directory)):
            console.print(f"cancelled {format_count(cancelled_count, 'job')} of an earlier run")
        remove_stale_files(run_directory)
        write_request(run_directory, request)
        for shard in damaged_shards:
            console.print(f"{shard.path}: is damaged, and has been removed", markup=False)
            shard.path.unlink()
        if start_run:
            start_run()
        else:
            console.print(f"all {work.total:,} {work.noun} were already done")
    remove_backup(run_directory)
    return not (start_run and cluster.detach)


def _scan_shards(
    work: Work, run_directory: Path, manifest: RunManifest | None
) -> tuple[RunManifest | None, list[range], set[Shard]]:
    """Return `manifest` if it must be written (else None), the missing items, and the damaged shards."""
    new_manifest = None if manifest is None or manifest.is_stored(run_directory) else manifest
    shards = list_shards(run_directory)
    reusable_shards = [] if new_manifest else shards
    damaged_shards = {shard for shard in reusable_shards if not work.is_whole(shard.path)}
    has_previous_run = (run_directory / REQUEST_FILE).exists() or (
        manifest and (run_directory / manifest.file_name).exists()
    )
    shards_to_delete = shards if new_manifest else list(damaged_shards)
    if shards_to_delete and not has_previous_run:
        raise build_foreign_file_error(shards_to_delete[0].path)
    valid_ranges = (shard.items for shard in reusable_shards if shard not in damaged_shards)
    return new_manifest, find_missing_ranges(valid_ranges, work.total), damaged_shards


def _prepare_run(
    work: Work, run_directory: Path, missing_ranges: list[range], cluster: Cluster, console: Console
) -> Callable[[], None]:
    """Validate the request without modifying any file, and return the function that starts the run."""
    task, plan = ShardTask.from_work(work, run_directory), build_plan(work, missing_ranges, cluster)
    if cluster.detach:
        plan = _apply_submit_limit(work, run_directory, missing_ranges, plan, cluster)
    scripts = _build_scripts(work, run_directory, plan, cluster)
    for script in scripts:
        slurm.validate_script(script)
    compute_shards = None if cluster.detach else _select_backend(work, task, plan, cluster)

    def start_run() -> None:
        if cluster.kind != "local":
            console.print(format_plan(plan, work, cluster), markup=False)
        if compute_shards:
            done_count = work.total - count_items(missing_ranges)
            with Progress(work.total, done_count, work.noun, console) as progress:
                compute_shards(progress)
            return
        array_id, pending_reasons = submit_detached_run(run_directory, plan.shards, scripts)
        status_command = f"nuctl status {shlex.quote(str(run_directory))}"
        confirmation = (
            f"submitted job array {array_id}; you can log out, and monitor it with: {status_command}"
        )
        for line in (confirmation, *pending_reasons):
            console.print(line, markup=False)

    return start_run


def _apply_submit_limit(
    work: Work, run_directory: Path, missing_ranges: list[range], plan: ExecutionPlan, cluster: Cluster
) -> ExecutionPlan:
    """Return `plan` with an array short enough for MaxSubmitJobs, which counts each element as a job."""
    array_script, *follow_up_scripts = _build_scripts(work, run_directory, plan, cluster)
    follow_up_count = len(follow_up_scripts)
    free_slots = slurm.count_free_queue_slots(array_script, plan.array_length + follow_up_count)
    max_array_length = free_slots - follow_up_count
    if max_array_length < plan.array_length:
        plan = build_plan(work, missing_ranges, cluster.model_copy(update={"jobs": max(max_array_length, 1)}))
    if max_array_length < plan.array_length:
        advice = "increase `walltime` or `cores`" if max_array_length > 0 else "wait for your other jobs"
        raise InputError(
            f"the site's limit on submitted jobs allows {free_slots:,} more, but this run needs "
            f"{plan.array_length + follow_up_count:,}, because each array element counts as one job; "
            f"{advice}, or omit `detach`"
        )
    return plan


def _build_scripts(
    work: Work, run_directory: Path, plan: ExecutionPlan, cluster: Cluster
) -> list[slurm.JobScript]:
    if cluster.kind != "slurm":
        return []
    from nuctl.jobs.slurm.scripts import build_detached_scripts, build_worker_script

    if cluster.detach:
        return build_detached_scripts(work, run_directory, plan, cluster)
    return [build_worker_script(run_directory, plan, cluster)]


def _import_jobqueue() -> None:
    """Import dask_jobqueue and undo its SIGINT handler, which makes Ctrl-C exit with code 0."""
    if "dask_jobqueue" in sys.modules:
        return
    if threading.current_thread() is not threading.main_thread():
        raise InputError(
            "to run on SLURM from another thread, first `import dask_jobqueue` in the main thread"
        )
    previous_handler = signal.getsignal(signal.SIGINT)
    importlib.import_module("dask_jobqueue")
    signal.signal(signal.SIGINT, previous_handler)


def _select_backend(
    work: Work, task: ShardTask, plan: ExecutionPlan, cluster: Cluster
) -> Callable[[Progress], None]:
    """Return the function that computes `plan.shards` on `cluster` and blocks until they are done."""
    if cluster.kind == "slurm":
        _import_jobqueue()
        from nuctl.jobs.dask.addresses import select_driver_addresses
        from nuctl.jobs.dask.attached import run_on_slurm

        return partial(run_on_slurm, select_driver_addresses(cluster), task, plan, cluster)
    if cluster.address:
        from nuctl.jobs.dask.dispatch import run_on_scheduler, validate_scheduler_address

        validate_scheduler_address(cluster.address)
        return partial(run_on_scheduler, cluster.address, task, plan.shards)
    return partial(
        run_locally,
        task,
        plan.shards,
        cores=plan.core_count,
        seconds_per_item=work.seconds_per_item,
        startup_seconds=work.startup_seconds,
    )
