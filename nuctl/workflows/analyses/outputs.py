"""The files of an analysis: its result, its table and its figures."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from nuctl.analyses.result import TabularResult
from nuctl.errors import InputError
from nuctl.formats.files import PathLike, convert_input_errors, validate_output_paths
from nuctl.formats.tables import write_table
from nuctl.jobs import Cluster
from nuctl.options import get_options
from nuctl.options.common import CsvOptions, OutputOptions
from nuctl.workflows.analyses.provenance import extend_result_command
from nuctl.workflows.common import is_path, write_figures


def validate_outputs(output: PathLike, options: CsvOptions) -> None:
    """Raise InputError if `output` or `csv` is an input, or exists and `force` is False."""
    validate_output_paths(output, options["csv"], force=options["force"])


def reject_toy_options(
    run_directory: Path, model: Any, values: Mapping[str, Any], cluster: Cluster | None
) -> None:
    """Raise InputError for an option of `model` or `cluster`: the toys in `run_directory` are finished."""
    names = [
        name for name, option in get_options(model).items() if bool(values[name]) != bool(option.default)
    ]
    for name in (*names, *(cluster or Cluster()).model_dump(exclude_defaults=True)):
        raise InputError(
            f"{run_directory}: holds finished toys, which `{name}` cannot change; give the datasets"
        )


def write_result[Result: TabularResult](
    result: Result, output: PathLike, options: OutputOptions, console: Console
) -> Result:
    """Write `result`, its table and its figures. Return it with `output` in its recorded command."""
    result = extend_result_command(result, output=output)
    console.print(f"wrote {result.save(output, force=True)}")
    with convert_input_errors():
        if csv_path := options["csv"]:
            write_table(Path(csv_path), list(result.to_columns()), (row.values() for row in result.to_rows()))
        if options["figures"]:
            write_figures(result.build_figures(), Path(output), options["force"], console)
    return result


def find_run_directory(sources: Sequence[object]) -> Path | None:
    """Return the only one of `sources` if it is a directory, and otherwise None."""
    if len(sources) == 1 and is_path(source := sources[0]) and Path(source).is_dir():
        return Path(source)
    return None
