"""The command that sums the spectra of the fission products."""

from pathlib import Path
from typing import Annotated, Unpack

import typer

from nuctl.cli.common import Json, build_output_option, print_json, print_tables, stderr_console
from nuctl.cli.flags import add_option_flags
from nuctl.options.summation import SummationFileOptions

app = typer.Typer()


@app.command("summation", epilog="Example: nuctl summation --irradiation-days 450 --csv spectra.csv")
@add_option_flags
def run_summation(
    posteriors: Annotated[
        list[Path] | None,
        typer.Argument(help="Posteriors of `nuctl yields fit`, at most one for each isotope."),
    ] = None,
    output: Annotated[Path, build_output_option("The file to write.")] = Path("summation.h5"),
    json: Json = False,
    **options: Unpack[SummationFileOptions],
) -> None:
    """Sum antineutrino or electron spectra from fission yields."""
    from nuctl.workflows.summation import write_summation

    summation = write_summation(*posteriors or [], output=output, **options)
    if json:
        print_json(summation.to_json_dict())
    else:
        print_tables(summation.format_tables())
    for warning in summation.warnings:
        stderr_console.print(f"warning: {warning}")
    for path in filter(None, (output, options["csv"])):
        stderr_console.print(f"wrote {path}")
