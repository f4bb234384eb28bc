"""Settings that select where a run executes. Every value that reaches a job script is validated here."""

import datetime
import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from nuctl.formats.settings import Settings, read_settings, validate_settings

DEFAULT_JOB_CORES = 16
# sbatch options that nuctl relies on to find its jobs, logs and results, or that have a dedicated setting.
RESERVED_DIRECTIVES = (
    "account", "array", "chdir", "clusters", "cpus-per-task", "dependency", "error", "job-name", "output",
    "partition", "test-only", "time", "wait", "wrap",
)  # fmt: skip
NETWORK_SETTINGS = ("host", "interface", "worker_interface")
_WALLTIME_PATTERN = re.compile(r"(?:(\d{1,3})-)?(\d{1,6}(?::\d{1,2}){0,2})", re.ASCII)
_MEMORY_PATTERN = re.compile(r"(\d{1,9}(?:\.\d+)?) ?([MGT])(?:i?B)?", re.ASCII | re.IGNORECASE)


def parse_walltime_seconds(text: str) -> int:
    """Parse a time limit in sbatch's syntax (M, M:S, H:M:S, D-H, D-H:M or D-H:M:S) and return seconds."""
    if match := _WALLTIME_PATTERN.fullmatch(text):
        days, fields = match[1], [int(field) for field in match[2].split(":")]
        units = (3600, 60, 1) if days or len(fields) == 3 else (60, 1)
        clock_seconds = sum(field * unit for field, unit in zip(fields, units, strict=False))
        if seconds := 86400 * int(days or 0) + clock_seconds:
            return 60 * math.ceil(seconds / 60)  # SLURM rounds up to minutes
    raise ValueError("must be a positive duration, as minutes, HH:MM:SS or D-HH:MM:SS")


def parse_memory_mib(text: str) -> int:
    """Parse a memory size and return MiB. G, GB and GiB are all binary units, as in SLURM."""
    if (match := _MEMORY_PATTERN.fullmatch(text)) and float(match[1]):
        return math.ceil(float(match[1]) * 1024 ** "MGT".index(match[2].upper()))
    raise ValueError("must be a positive size with a unit, such as 32GiB or 500MiB")


def _build_pattern_validator(pattern: str, message: str) -> AfterValidator:
    def validate_text(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(message)
        return text

    return AfterValidator(validate_text)


def _coerce_to_text(value: Any) -> Any:
    """Convert int and time to str, because TOML parses an unquoted account number or 02:00:00 as those."""
    return str(value) if type(value) in (int, datetime.time) else value


def _validate_walltime(text: str) -> str:
    parse_walltime_seconds(text)
    return text


def _validate_memory(text: str) -> str:
    parse_memory_mib(text)
    return text


def _validate_directive(directive: str) -> str:
    """Raise ValueError if `directive` sets one of RESERVED_DIRECTIVES."""
    name = directive.removeprefix("--").partition("=")[0]
    # sbatch also accepts a prefix of an option's name.
    if conflicts := [reserved for reserved in RESERVED_DIRECTIVES if reserved.startswith(name)]:
        raise ValueError(f"must not set --{conflicts[0]}, which nuctl manages")
    return directive


CoercedText = Annotated[str, BeforeValidator(_coerce_to_text)]
# pydantic accepts a bool as an int, but rejects the string "True".
Integer = Annotated[int, BeforeValidator(lambda value: str(value) if isinstance(value, bool) else value)]
Identifier = Annotated[
    CoercedText,
    _build_pattern_validator(r"\w[\w.,:@+/-]{0,199}", "may contain only letters, digits and _.,:@+/-"),
]
SingleLine = Annotated[
    CoercedText, _build_pattern_validator(r"[^\x00-\x1f\x7f]*", "must be one line of text")
]
Hostname = Annotated[
    str, _build_pattern_validator(r"(?![0.]+$)\w[\w.-]{0,252}", "must be a single hostname or IPv4 address")
]
SchedulerAddress = Annotated[
    str,
    _build_pattern_validator(r"((tcp|tls)://)?[\w.:\[\]-]+:\d{1,5}", "must have the form tls://HOST:PORT"),
]
VariableName = Annotated[
    str, _build_pattern_validator(r"[A-Za-z_]\w*", "must be the name of an environment variable")
]
Directive = Annotated[
    str,
    _build_pattern_validator(
        r"--[a-z][a-z-]*(=[\w.,:@+/%=&|*\[\]-]+)?",
        "must be a long sbatch option without spaces or quotes, such as --qos=normal",
    ),
    AfterValidator(_validate_directive),
]
SkippableDirective = Annotated[
    Literal["mem", "nodes", "ntasks", "cpus-per-task"], BeforeValidator(lambda name: str(name).lstrip("-"))
]


class Site(Settings):
    """The settings of a SLURM site, as a site profile stores them in TOML. `Cluster` documents each."""

    partition: Identifier | None = None
    account: Identifier | None = None
    walltime: Annotated[CoercedText, AfterValidator(_validate_walltime)] = "00:30:00"
    jobs: Integer = Field(default=50, ge=1, le=5000)
    cores: Integer | None = Field(default=None, ge=1, le=4096)
    memory: Annotated[CoercedText, AfterValidator(_validate_memory)] | None = None
    host: Hostname | None = None
    interface: Identifier | None = None
    worker_interface: Identifier | None = None
    python: SingleLine | None = None
    modules: tuple[Identifier, ...] = ()
    environment: dict[VariableName, SingleLine] = Field(default_factory=dict)
    extra_directives: tuple[Directive, ...] = ()
    skip_directives: tuple[SkippableDirective, ...] = ()

    @model_validator(mode="after")
    def _validate_listen_address(self) -> Self:
        if self.host and self.interface:
            raise ValueError("set `host` or `interface`, not both")
        return self


class Cluster(Site):
    """Where and how a run executes. `Cluster()` uses all local cores that are available to this process.

    Attributes:
        kind: "local", "slurm", or "scheduler" for a dask scheduler that is already running.
        address: URL of that scheduler, such as "tls://head:8786".
        cores: Cores per SLURM job (default: up to 16), or local cores (default: all).
        shard_size: Items per shard. By default it is derived from the cost of one item.
        dry_run: Print the plan and the job scripts, and modify nothing.
        detach: Submit a job array and return. This and all attributes below require `kind="slurm"`.
        partition: SLURM partition.
        account: SLURM account.
        walltime: Time limit per job, as minutes, "HH:MM:SS" or "D-HH:MM:SS".
        jobs: Maximum number of concurrent jobs.
        memory: Memory per job, such as "32GiB". By default it is estimated from the work.
        host: Hostname or address at which workers reach the driver. By default it is detected.
        interface: Network interface of the driver, as an alternative to `host`.
        worker_interface: Network interface of the compute nodes. Defaults to the route to the driver.
        python: Interpreter on the compute nodes. Defaults to the driver's.
        modules: Environment modules that each job loads.
        environment: Environment variables that each job exports, without shell expansion.
        extra_directives: Additional long sbatch options, such as "--qos=normal".
        skip_directives: sbatch options to omit: any of "mem", "nodes", "ntasks" and "cpus-per-task".
    """

    kind: Literal["local", "slurm", "scheduler"] = "local"
    address: SchedulerAddress | None = None
    shard_size: int | None = Field(default=None, ge=1)
    detach: bool = False
    dry_run: bool = False

    @model_validator(mode="after")
    def _validate_settings_for_kind(self) -> Self:
        # If SLURM settings were ignored, an omitted `kind` would run a cluster-sized job on a login node.
        if self.kind != "slurm":
            for name in (*Site.model_fields, "detach"):
                is_set = name in self.model_fields_set and getattr(self, name)
                if is_set and (name, self.kind) != ("cores", "local"):
                    raise ValueError(f'`{name}` applies only with `kind="slurm"`')
        for name in NETWORK_SETTINGS:
            if self.detach and getattr(self, name):
                raise ValueError(f"`{name}` has no effect with `detach=True`, which uses no network")
        if (self.kind == "scheduler") != bool(self.address):
            raise ValueError('`kind="scheduler"` and `address` must be set together')
        return self


def read_site(path: Path, **overrides: Any) -> Cluster:
    """Read a site profile and return its SLURM cluster.

    Args:
        path: Site profile in TOML.
        **overrides: Attributes of `Cluster`, which take precedence over the file.

    Raises:
        InputError: If the file cannot be read or a setting is invalid.
    """
    profile = read_settings(path, Site).model_dump(exclude_unset=True)
    if overrides.keys() & {"host", "interface"}:
        profile |= {"host": None, "interface": None}
    if overrides.get("detach"):  # one profile serves attached and detached runs
        profile |= dict.fromkeys(NETWORK_SETTINGS)
    return validate_settings({"kind": "slurm"} | profile | overrides, Cluster, source="")
