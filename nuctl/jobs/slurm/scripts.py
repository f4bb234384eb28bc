"""Render job scripts from templates. User input is allow-listed or quoted, to prevent shell injection."""

import math
import re
import shlex
import sys
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from nuctl.errors import InputError
from nuctl.jobs.cluster import Cluster, parse_walltime_seconds
from nuctl.jobs.plan import ExecutionPlan
from nuctl.jobs.processes import SINGLE_THREAD_ENVIRONMENT
from nuctl.jobs.run_directory import LOGS_DIRECTORY
from nuctl.jobs.slurm.commands import JobRole, JobScript, build_job_name
from nuctl.jobs.work import ShardTask, Work

TEMPLATE_DIRECTORY = resources.files("nuctl.slurm_templates")
MIN_FOLLOW_UP_MEMORY_GIB = 2.0


def read_site_template(name: str = "generic") -> str:
    """Return the text of the bundled site profile `name`."""
    paths = {
        path.name.removesuffix(".toml"): path
        for path in TEMPLATE_DIRECTORY.iterdir()
        if path.name.endswith(".toml")
    }
    if name not in paths:
        raise InputError(f"there is no site profile '{name}'; choose from {', '.join(sorted(paths))}")
    return paths[name].read_text(encoding="utf-8")


def build_worker_script(
    run_directory: Path, plan: ExecutionPlan, cluster: Cluster, urls: Sequence[str] = ("tls://HOST:PORT",)
) -> JobScript:
    """Return the script of a dask worker that connects to the scheduler at any of `urls`."""
    directives = _build_directives("worker", run_directory, cluster, plan.core_count, plan.memory_mib)
    return _render_script(
        "worker",
        directives,
        cluster,
        run_directory=run_directory,
        address=",".join(urls),
        cores=plan.core_count,
        walltime_seconds=parse_walltime_seconds(cluster.walltime),
        interface=cluster.worker_interface,
    )


def build_detached_scripts(
    work: Work, run_directory: Path, plan: ExecutionPlan, cluster: Cluster
) -> list[JobScript]:
    """Return the script of the job array, and that of the follow-up job if `work.then` is set."""
    directives = _build_directives("array", run_directory, cluster, plan.core_count, plan.memory_mib)
    directives.append(f"--array=0-{plan.array_length - 1}%{plan.job_count}")
    task = ShardTask.from_work(work, run_directory)
    scripts = [
        _render_script(
            "array", directives, cluster, task=task, cores=plan.core_count, array_length=plan.array_length
        )
    ]
    if work.then:
        memory_mib = math.ceil(1024 * max(MIN_FOLLOW_UP_MEMORY_GIB, work.memory_gib))
        directives = _build_directives("then", run_directory, cluster, 1, memory_mib)
        scripts.append(_render_script("then", directives, cluster, arguments=work.then))
    return scripts


def _build_directives(
    role: JobRole, run_directory: Path, cluster: Cluster, core_count: int, memory_mib: int
) -> list[str]:
    """Return the sbatch options of one job, with the site's extra and skipped directives applied."""
    # SLURM expands the log's absolute path, which includes the run directory, as a filename pattern.
    if re.search(r"[%\\]", str(run_directory)):
        raise InputError(
            f"{run_directory}: SLURM cannot write logs to a path that contains % or \\; rename the directory"
        )
    defaults = {
        "job-name": build_job_name(run_directory, role),
        "output": LOGS_DIRECTORY / ("%A_%a.log" if role == "array" else "%j.log"),
        "partition": cluster.partition,
        "account": cluster.account,
        "time": cluster.walltime,
        "nodes": 1,
        "ntasks": 1,
        "cpus-per-task": core_count,
        "mem": f"{memory_mib}M",
        "export": "ALL",  # a site may set SBATCH_EXPORT=NONE, but Python may need the user's environment
    }
    extra_names = {directive.removeprefix("--").partition("=")[0] for directive in cluster.extra_directives}
    omitted_names = {*cluster.skip_directives, *extra_names}
    if extra_names & {"mem-per-cpu", "mem-per-gpu"}:  # sbatch rejects either together with --mem
        omitted_names.add("mem")
    directives = [
        f"--{name}={value}" for name, value in defaults.items() if value and name not in omitted_names
    ]
    return [*directives, *cluster.extra_directives]


def _render_script(role: JobRole, directives: list[str], cluster: Cluster, **variables: Any) -> JobScript:
    jinja_environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (TEMPLATE_DIRECTORY / name).read_text(encoding="utf-8")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    jinja_environment.filters["quote"] = _quote_argument
    text = jinja_environment.get_template(f"{role}.sh.jinja").render(
        directives=directives,
        modules=cluster.modules,
        environment=SINGLE_THREAD_ENVIRONMENT | cluster.environment,
        python=cluster.python or sys.executable,
        **variables,
    )
    return JobScript(role, directives, text.rstrip() + "\n")


def _quote_argument(value: object) -> str:
    """Return `value` quoted for the shell, or raise InputError if it contains a control character."""
    if re.search(r"[\x00-\x1f\x7f]", str(value)):
        raise InputError(f"{str(value)!r}: a line break or control character is not allowed in a job script")
    return shlex.quote(str(value))
