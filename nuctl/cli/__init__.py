"""The command line. Each command parses its arguments, calls a workflow and prints the result.

Commands import the library inside their bodies, so that `--help` does not import NumPy.
"""

import atexit
import gc
import io
import os
import signal
import sys
from typing import Annotated, Any

import typer

from nuctl import __version__
from nuctl.cli import analyses, datasets, decomposition, jobs, oscillation, publishing, summation, yields
from nuctl.cli.common import stderr_console
from nuctl.cli.flags import collect_flags, reject_repeated_flags
from nuctl.errors import NuctlError
from nuctl.file_tracking import track_files
from nuctl.forking import MAX_PROCESS_COUNT, fork_limit
from nuctl.formats.files import format_os_error
from nuctl.heavy_imports import mark_process_dedicated

GC_ALLOCATION_THRESHOLD = 100_000

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command_module in (datasets, decomposition, analyses, oscillation, summation, publishing, jobs):
    app.add_typer(command_module.app)
app.add_typer(yields.app, name="yields")


def _print_version(is_requested: bool) -> None:
    """Print the version and exit, if `--version` was given."""
    if is_requested:
        print(f"nuctl {__version__}")
        raise typer.Exit


@app.callback()
def apply_global_flags(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print only results and errors.")] = False,
) -> None:
    """Reactor antineutrino spectra and fission yields, with uncertainties that can be published.

    Exit codes: 0 success, 1 failure, 2 invalid input, 130 interrupted.
    """
    stderr_console.quiet = quiet


class _CheckedStdout(io.FileIO):
    """Raw stdout that converts write errors, whichever library is writing."""

    def write(self, data: Any) -> int:
        """Write `data`. Exit silently on a broken pipe, and raise NuctlError on any other OSError."""
        try:
            return super().write(data)
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())  # Python flushes once more as it exits
            if isinstance(error, BrokenPipeError):  # the reader, such as `head`, has closed the pipe
                raise SystemExit(128 + signal.SIGPIPE) from error
            raise NuctlError(f"standard output: cannot be written: {format_os_error(error)}") from error


def main() -> None:
    """Run the `nuctl` executable."""
    # The matrices are small and each core gets its own process, so BLAS threads would only spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports and figures allocate many long-lived objects, which each collection would traverse in vain.
    gc.set_threshold(GC_ALLOCATION_THRESHOLD)
    atexit.register(gc.freeze)
    mark_process_dedicated()
    fork_limit.set(MAX_PROCESS_COUNT)
    if sys.stdout:
        buffer = io.BufferedWriter(_CheckedStdout(sys.stdout.fileno(), "w", closefd=False))
        sys.stdout = io.TextIOWrapper(buffer, sys.stdout.encoding, errors="replace", line_buffering=True)
    run_command(sys.argv[1:])


def run_command(arguments: list[str]) -> None:
    """Run one command line in this process. Always raises SystemExit with the exit code."""
    root_command = typer.main.get_command(app)
    stderr_console.flags_by_keyword = collect_flags(root_command, arguments)
    try:
        try:
            reject_repeated_flags(root_command, arguments)
            with track_files():  # includes the files that flags name, such as --site
                root_command(arguments, prog_name="nuctl")
        finally:
            print(end="", flush=True)
    except NuctlError as error:
        print(f"error: {stderr_console.rewrite_keywords(str(error))}", file=sys.stderr)
        sys.exit(error.exit_code)
    except OSError as error:
        location = f"{error.filename}: " if error.filename else ""
        print(f"error: {location}{format_os_error(error)}", file=sys.stderr)
        sys.exit(NuctlError.exit_code)
