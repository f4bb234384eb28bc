"""The entry point of job scripts on a compute node: `python -m nuctl.jobs.node worker|element ...`."""

import asyncio
import math
import os
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from nuctl.errors import NuctlError
from nuctl.jobs.local import run_locally
from nuctl.jobs.processes import count_job_cores, open_process_pool
from nuctl.jobs.progress import Progress
from nuctl.jobs.run_directory import read_array_plan
from nuctl.jobs.shards import count_items
from nuctl.jobs.work import ShardTask

app = typer.Typer(pretty_exceptions_enable=False)
IntegerOption = Annotated[int, typer.Option()]


@app.command("worker")
def run_worker_job(
    run_directory: Path,
    urls: str,
    cores: IntegerOption,
    seconds_left: IntegerOption,
    interface: str | None = None,
) -> None:
    """Run a dask worker for the scheduler at any of the comma-separated URLS."""
    deadline, cores = time.monotonic() + seconds_left, count_job_cores(cores)
    from nuctl.jobs.dask.worker import run_worker  # an array element does not need dask

    job_id = os.environ["SLURM_JOB_ID"]
    with open_process_pool(cores) as pool:
        coroutine = run_worker(
            run_directory,
            urls.split(","),
            pool,
            job_id=job_id,
            cores=cores,
            deadline=deadline,
            interface=interface,
        )
        # The cleanup of asyncio.run would wait for the threads that block on unfinished shards.
        asyncio.new_event_loop().run_until_complete(coroutine)


@app.command("element")
def run_array_element(
    run_directory: Path,
    task_name: str,
    validator_name: str,
    cores: IntegerOption,
    index: IntegerOption,
    array_length: Annotated[int, typer.Option("--of")],
) -> None:
    """Compute the shards of the array plan that are assigned to one array element."""
    shards = read_array_plan(run_directory)[index::array_length]
    progress = Progress(count_items(shards), 0, "items")
    task = ShardTask(run_directory, task_name, validator_name)
    cores = count_job_cores(cores)
    run_locally(task, shards, progress, cores=cores, seconds_per_item=math.inf, startup_seconds=0)


if __name__ == "__main__":
    try:
        app()
    except NuctlError as error:
        sys.exit(f"error: {error}")
