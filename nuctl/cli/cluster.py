"""The flags from which a command's `Cluster` is built."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict

from nuctl.cli.flags import build_flag_parameters, set_parameters
from nuctl.forking import MAX_PROCESS_COUNT, fork_limit
from nuctl.options import Option, get_options

if TYPE_CHECKING:
    from nuctl.jobs import Cluster


class ClusterFlags(TypedDict, total=False):
    """The fields of `Cluster` that have a flag. `Cluster` validates them and holds their defaults."""

    kind: Annotated[
        Literal["local", "slurm", "scheduler"] | None, Option(fallback="local", flags="--cluster")
    ]
    """Where the shards are computed."""
    site: Annotated[Path | None, Option(metavar="FILE")]
    """A SLURM site profile in TOML. Flags override its values."""
    partition: Annotated[str | None, Option(metavar="NAME")]
    """SLURM partition."""
    account: Annotated[str | None, Option(metavar="NAME")]
    """SLURM account."""
    walltime: Annotated[str | None, Option(fallback=30, metavar="TIME")]
    """Time limit of each job, as minutes or HH:MM:SS."""
    jobs: Annotated[int | None, Option(fallback=50, metavar="N")]
    """Maximum number of concurrent jobs."""
    cores: Annotated[int | None, Option(metavar="N")]
    """Cores of each job, by default up to 16; or of this machine, by default all."""
    memory: Annotated[str | None, Option(metavar="SIZE")]
    """Memory of each job, such as 32GiB. By default it is estimated."""
    host: Annotated[str | None, Option(metavar="NAME")]
    """Address at which workers reach this machine, by default detected."""
    interface: Annotated[str | None, Option(metavar="NAME")]
    """Network interface of that address, such as ib0, in place of `host`."""
    address: Annotated[str | None, Option(metavar="URL")]
    """Address of a running dask scheduler, for `kind="scheduler"`."""
    shard_size: Annotated[int | None, Option(metavar="N")]
    """Items in each shard. By default it follows from the cost of one item."""
    detach: Annotated[bool, Option(False)]
    """Submit a SLURM job array and return."""
    dry_run: Annotated[bool, Option(False)]
    """Print the plan and the job script, and run nothing."""


CLUSTER_PARAMETERS = build_flag_parameters(get_options(ClusterFlags))


def add_cluster_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the command's keyword parameter `cluster` with the flags of `ClusterFlags`."""
    options = get_options(ClusterFlags)

    @functools.wraps(command)
    def call_with_cluster(**arguments: Any) -> None:
        values = {name: arguments.pop(name) for name in options}
        overrides = {name: value for name, value in values.items() if value != options[name].default}
        cluster = _build_cluster(overrides)
        fork_limit.set(min(fork_limit.get(), cluster.cores or MAX_PROCESS_COUNT))
        command(**arguments, cluster=cluster)

    parameters = dict(inspect.signature(command).parameters)
    del parameters["cluster"]
    set_parameters(call_with_cluster, [*parameters.values(), *CLUSTER_PARAMETERS])
    return call_with_cluster


def _build_cluster(overrides: dict[str, Any]) -> "Cluster":
    """Return the cluster of the flags that were given, on top of the site profile if there is one."""
    from nuctl.formats.settings import validate_settings
    from nuctl.jobs import Cluster, read_site

    if site := overrides.pop("site", None):
        return read_site(site, **overrides)
    return validate_settings(overrides, Cluster, source="")
