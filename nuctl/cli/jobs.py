"""Commands that inspect or cancel a run, or print a site profile."""

from pathlib import Path
from typing import Annotated

import typer

from nuctl.cli.common import Json, print_json, stderr_console

app = typer.Typer()

RunDirectory = Annotated[Path, typer.Argument(help="The run directory.")]


@app.command("status", epilog="Example: nuctl status run")
def print_status(run: RunDirectory = Path("run"), json: Json = False) -> None:
    """Show a run's progress and its jobs in the SLURM queue."""
    from nuctl.jobs import run_status
    from nuctl.jobs.slurm.states import format_queue_summary

    status = run_status(run)
    notes = list(map(stderr_console.rewrite_keywords, status.notes))
    if json:
        print_json(vars(status) | {"jobs": [job._asdict() for job in status.jobs], "notes": notes})
        return
    queue_summary = f", {format_queue_summary(status.jobs)}" if status.jobs else ""
    print(f"{status.state}: {status.done:,}/{status.total:,} {status.noun}{queue_summary}", *notes, sep="\n")


@app.command("cancel", epilog="Example: nuctl cancel run")
def cancel_jobs(run: RunDirectory = Path("run")) -> None:
    """Stop a run and remove its jobs from the queue. Finished shards are kept."""
    from nuctl.jobs import cancel_run
    from nuctl.jobs.plan import format_count

    had_driver, job_count = cancel_run(run)
    stopped = ["the driver"] if had_driver else []
    stopped += [format_count(job_count, "job")] if job_count else []
    stderr_console.print(f"stopped {' and '.join(stopped)}" if stopped else "nothing was running")


@app.command("site", epilog="Example: nuctl site infiniband > site.toml")
def print_site_profile(
    name: Annotated[str, typer.Argument(help="generic, infiniband or whole-node.")] = "generic",
) -> None:
    """Print a commented SLURM site profile, to save, edit and pass to --site."""
    from nuctl.jobs.slurm.scripts import read_site_template

    print(read_site_template(name), end="")
