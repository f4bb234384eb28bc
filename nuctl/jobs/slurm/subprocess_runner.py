"""Run SLURM's commands with a timeout, and retry them with exponential backoff."""

import os
import re
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from nuctl.errors import NuctlError
from nuctl.formats.files import format_os_error

COMMAND_TIMEOUT_SECONDS = 20  # sbatch retries for minutes when the controller's job table is full
RETRY_DELAYS_SECONDS = (0.2, 0.5, 1, 2, 4, 8, 15, 30, 30, 30)
RETRY_TIMEOUT_SECONDS = 120  # no retry is scheduled after this time
MAX_COMMAND_ERROR_RETRIES = 2  # a site's wrapper script may report a transient failure in unknown wording
# SLURM's messages for failures of the connection or the controller, which do not depend on the request.
_TRANSIENT_ERRORS = re.compile(
    r"timed out|Unable to contact|Zero Bytes|temporarily|standby mode|Communication \w+ failure|try again"
    r"|Connection (refused|reset)|Unexpected message|Insane message|authentication error|rate limit",
    re.IGNORECASE,
)
# Environment variables that would filter out jobs or nodes, redirect jobs, or make a command block.
_IGNORED_VARIABLES = re.compile(
    r"(SQUEUE|SCANCEL|SINFO|SCONTROL)_|SBATCH_(WAIT|ARRAY_INX|ERROR)$|(SBATCH|SLURM)_CLUSTERS$"
)


class SlurmTimeoutError(NuctlError):
    """The controller did not respond. It may still have executed the request."""


class SlurmCommandError(NuctlError):
    """A SLURM command failed with an error that is not known to be transient."""


def run_slurm_command(*command: str, stdin_text: str = "", cwd: Path | None = None) -> str:
    """Run `command` once and return its stdout."""
    try:
        process = subprocess.run(
            command,
            input=stdin_text.encode(errors="surrogateescape"),
            cwd=cwd,
            env={name: value for name, value in os.environ.items() if not _IGNORED_VARIABLES.match(name)},
            capture_output=True,
            timeout=COMMAND_TIMEOUT_SECONDS,
            start_new_session=True,  # so that Ctrl-C cannot interrupt scancel
        )
    except OSError as error:
        raise NuctlError(f"{command[0]}: {format_os_error(error)}; is this a SLURM login node?") from error
    except subprocess.TimeoutExpired as error:
        stderr_text = _join_unique_lines(error.stderr or b"is the controller running?")
        raise SlurmTimeoutError(
            f"{command[0]} timed out after {COMMAND_TIMEOUT_SECONDS} s: {stderr_text}"
        ) from error
    if process.returncode:
        message = (
            _join_unique_lines(process.stderr) or f"{command[0]} failed with exit code {process.returncode}"
        )
        raise SlurmTimeoutError(message) if _TRANSIENT_ERRORS.search(message) else SlurmCommandError(message)
    return process.stdout.decode(errors="replace")


def call_with_retry[Result](
    function: Callable[[], Result], sleep: Callable[[float], object] = time.sleep
) -> Result:
    """Call `function`, and retry it after a SLURM error. A true result from `sleep` aborts the retries."""
    deadline, command_error_count = time.monotonic() + RETRY_TIMEOUT_SECONDS, 0
    for delay in RETRY_DELAYS_SECONDS:
        try:
            return function()
        except (SlurmTimeoutError, SlurmCommandError) as error:
            command_error_count += isinstance(error, SlurmCommandError)
            if command_error_count > MAX_COMMAND_ERROR_RETRIES or time.monotonic() > deadline or sleep(delay):
                raise
    return function()


def _join_unique_lines(output: bytes) -> str:
    return "; ".join(dict.fromkeys(output.decode(errors="replace").strip().splitlines()))
