"""Commands that read a result to analyse, compare, report, export or describe it."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Unpack

import typer

from nuctl.cli.common import Json, build_output_option, print_json, print_tables, stderr_console
from nuctl.cli.flags import add_option_flags
from nuctl.options.common import OverwriteOptions
from nuctl.workflows.options import AnalyseFileOptions, ReportOptions

app = typer.Typer()

DEFAULT_BANDS_PATH = Path("bands.h5")


@app.command("analyse", epilog="Example: nuctl analyse bands.h5 --fuel 0.52,0.08,0.33,0.07 --csv derived.csv")
@add_option_flags
def analyse_bands(
    source: Annotated[Path, typer.Argument(help="A bands file or a run directory.")] = DEFAULT_BANDS_PATH,
    json: Json = False,
    **options: Unpack[AnalyseFileOptions],
) -> None:
    """Derive the slope, plutonium spectrum, deficit and bump."""
    from nuctl.workflows.decomposition.analysis import analyse

    analysis = analyse(source, **options)
    if json:
        print_json(analysis.to_json_dict())
    else:
        print_tables(analysis.format_tables())


@app.command("compare", epilog="Example: nuctl compare run run-chi2 run-mcmc")
def compare_results(
    sources: Annotated[list[Path], typer.Argument(help="Run directories or bands files.")],
) -> None:
    """Show results side by side."""
    from nuctl.workflows.decomposition.steps import compare

    print_tables(compare(sources))


@app.command("report", epilog="Example: nuctl report bands.h5 -o report.html --figures figures")
@add_option_flags
def write_report(
    source: Annotated[Path, typer.Argument(help="Bands, or any other result.")] = DEFAULT_BANDS_PATH,
    output: Annotated[Path, build_output_option("The page to write.")] = Path("report.html"),
    **options: Unpack[ReportOptions],
) -> None:
    """Write one self-contained HTML page."""
    from nuctl.workflows.report import report

    stderr_console.print(f"wrote {report(source, output, **options)}")


@app.command("export", epilog="Example: nuctl export bands.h5 -o export")
@add_option_flags
def export_file(
    source: Annotated[
        Path, typer.Argument(help="Bands, a summation, an oscillation fit or a dataset.")
    ] = DEFAULT_BANDS_PATH,
    output: Annotated[Path, build_output_option("The directory to write to.")] = Path("export"),
    **options: Unpack[OverwriteOptions],
) -> None:
    """Write a result for HEPData and ROOT, and bands or a dataset as tables."""
    from nuctl.workflows.exports import export

    for path in export(source, output, **options):
        stderr_console.print(f"wrote {path}")


@app.command("info", epilog="Example: nuctl info bands.h5")
def print_file_info(
    source: Annotated[Path, typer.Argument(help="Any nuctl file, or a run directory.")], json: Json = False
) -> None:
    """Show a file's arrays, settings and recorded commands."""
    from nuctl.workflows.inspection import info

    file_info = info(source)
    if json:
        print_json(asdict(file_info))
    else:
        print_tables(file_info.format_tables())
        print("\n".join(["Made by", *file_info.commands] if file_info.commands else []))
