"""A self-contained HTML page for any result."""

import base64
from pathlib import Path
from typing import Unpack

import jinja2
from matplotlib.figure import Figure

from nuctl import __version__
from nuctl.decomposition.analysis import analyse_bands
from nuctl.decomposition.results.bands import read_bands
from nuctl.decomposition.results.tables import format_result_tables
from nuctl.forking import map_in_forks
from nuctl.formats.display import Tables, format_html_table
from nuctl.formats.files import PathLike, validate_output_paths, write_text
from nuctl.formats.hdf5 import read_header
from nuctl.options import expand_options
from nuctl.plots.style import render_figure, save_figures
from nuctl.workflows.decomposition.effective_settings import select_effective_settings
from nuctl.workflows.inspection import flatten_settings, info
from nuctl.workflows.loading import load
from nuctl.workflows.options import ReportOptions

MAX_INLINE_ROWS = 26  # a longer table is collapsed at the end of the page
ANALYSIS_KINDS = ("hypotheses", "prediction", "forecast", "monitoring", "oscillation")


@expand_options
def report(
    source: PathLike = "bands.h5", output: PathLike = "report.html", **options: Unpack[ReportOptions]
) -> Path:
    """Write one HTML page with a result's tables, figures, settings and commands.

    Args:
        source: A file of bands, of an analysis, of a summation or of fission yields.
        output: The page to write.

    Returns:
        The path of `output`.
    """
    source, output = Path(source), Path(output)
    validate_output_paths(output, force=options["force"])
    title, tables, figures = _build_contents(source)
    file_info = info(source)
    if figure_directory := options["figures"]:
        save_figures(figures, Path(figure_directory), force=options["force"], inputs=[output])
    environment = jinja2.Environment(loader=jinja2.PackageLoader("nuctl.workflows", ""), autoescape=True)
    page = environment.get_template("report.html.jinja").render(
        title=title,
        source=source.name,
        version=__version__,
        created=file_info.attributes.get("created", ""),
        tables=[
            format_html_table(name, rows) for name, rows in tables.items() if len(rows) <= MAX_INLINE_ROWS
        ],
        long_tables={
            name: format_html_table("", rows) for name, rows in tables.items() if len(rows) > MAX_INLINE_ROWS
        },
        figures=dict(zip(figures, map_in_forks(_encode_figure, list(figures.values())), strict=True)),
        commands=file_info.commands,
        settings=flatten_settings(select_effective_settings(file_info.settings)),
    )
    write_text(output, page)
    return output


def _build_contents(source: Path) -> tuple[str, Tables, dict[str, Figure]]:
    """Return the title, the tables and the figures of the result in `source`."""
    kind = read_header(source).kind
    if kind.startswith("yield"):
        from nuctl.workflows.yields import describe  # slow to import

        return "Fission yields", *describe(source)
    if kind == "summation" or kind in ANALYSIS_KINDS:
        result = load(source)
        title = "Spectra from fission yields" if kind == "summation" else result.TITLE
        return title, result.format_tables(), result.build_figures()
    bands = read_bands(source)
    tables = format_result_tables(bands, complete=True) | analyse_bands(bands).format_tables()
    return "Antineutrino spectra from fuel evolution", tables, bands.build_figures()


def _encode_figure(figure: Figure) -> str:
    """Return `figure` as a base64-encoded PNG."""
    (image,) = render_figure(figure, ["png"], dpi=130)
    return base64.b64encode(image).decode()
