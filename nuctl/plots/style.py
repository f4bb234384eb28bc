"""The common style of all figures, which is legible in greyscale, and their export to files."""

import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import AutoLocator, FixedLocator

from nuctl.forking import map_in_forks
from nuctl.formats.files import validate_output_paths, write_atomically

# A figure, or a function that builds it in the process that renders it.
type FigureSource = Figure | Callable[[], Figure]

SAVE_OPTIONS: dict[str, dict[str, Any]] = {"png": {"pil_kwargs": {"compress_level": 4}}, "pdf": {}}
SUFFIXES = tuple(SAVE_OPTIONS)
# The Okabe-Ito palette. Each colour has its own dash pattern and marker, so no series depends on colour.
COLOURS = ("#0072B2", "#009E73", "#D55E00", "#CC79A7", "#000000", "#E69F00")
DASHES = ("-", ":", "--", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 3)))
MARKERS = "o^sDvP"
ISOTOPE_PATTERN = re.compile(r"\b(Th|Pa|U|Np|Pu|Am|Cm|Bk|Cf|Es|Fm)(2\d\d)\b")


def get_line_style(series_index: int) -> dict[str, Any]:
    """Return the matplotlib keywords that draw a series as a line."""
    index = series_index % len(COLOURS)
    return {"color": COLOURS[index], "linestyle": DASHES[index]}


def get_marker_style(series_index: int) -> dict[str, Any]:
    """Return the matplotlib keywords that draw a series as unconnected markers."""
    index = series_index % len(COLOURS)
    return {"color": COLOURS[index], "marker": MARKERS[index], "markersize": 3.5, "linestyle": ""}


def get_band_style(series_index: int, alpha: float) -> dict[str, Any]:
    """Return the keywords of `Axes.stairs` that draw a series as a filled band with opacity `alpha`."""
    return {"color": COLOURS[series_index % len(COLOURS)], "alpha": alpha, "linewidth": 0, "fill": True}


def format_label(text: str) -> str:
    """Write isotopes such as U235, and 1e-43, with superscripts. Escape '$', which would start mathtext."""
    text = ISOTOPE_PATTERN.sub(_move_mass_number, text.replace("$", r"\$"))
    return text.replace("1e-43", "10⁻⁴³")


def _move_mass_number(match: re.Match[str]) -> str:
    """Return U235 as ²³⁵U. Unicode is many times faster to lay out than mathtext."""
    return match[2].translate(str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")) + match[1]


class _NotebookFigure(Figure):
    def _repr_png_(self) -> bytes:
        """Return a PNG image, so that Jupyter displays a figure that is not registered with pyplot."""
        self.savefig(image := io.BytesIO(), format="png", dpi=110)
        return image.getvalue()


def create_figure(
    rows: int = 1, columns: int = 1, *, size: tuple[float, float] = (6.4, 4.4), **subplot_options: Any
) -> Any:
    """Return a figure of `size` inches and its axes, without using pyplot's global state."""
    figure = _NotebookFigure(figsize=size, layout="constrained")
    axes = figure.subplots(rows, columns, **subplot_options)
    for panel in figure.axes:
        panel.tick_params(which="both", direction="in", top=True, right=True)
    return figure, axes


def create_subfigures(width: float, heights: Sequence[float]) -> tuple[Figure, Any]:
    """Return a figure and a column of subfigures. `width` and `heights` are in inches."""
    figure = _NotebookFigure(figsize=(width, sum(heights)), layout="constrained")
    return figure, figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]


def freeze_layout(figure: Figure) -> None:
    """Run the layout engine and fix its result, which each `savefig` would otherwise compute again."""
    axes = [axis for panel in figure.axes for axis in (panel.xaxis, panel.yaxis)]
    for axis in axes:
        if not axis.get_label_text():
            axis.set_label_coords(0.5, 0.5)  # even an empty label is otherwise placed on every pass
    if engine := figure.get_layout_engine():
        engine.execute(figure)
        # Resizing a panel can add ticks with wider labels, which move its axis label off the figure.
        if any(box and box.x0 < 0 for box in (panel.yaxis.get_tightbbox() for panel in figure.axes)):
            engine.execute(figure)
    figure.set_layout_engine(None)
    for axis in axes:
        if type(axis.get_major_locator()) is AutoLocator:
            axis.set_major_locator(FixedLocator(axis.get_majorticklocs().tolist()))


def _freeze_labels(figure: Figure) -> None:
    """Keep the axis labels and titles where they were last drawn. Placing one measures every tick label."""
    for panel in figure.axes:
        for axis in (panel.xaxis, panel.yaxis):
            to_panel = axis.label.get_transform() + panel.transAxes.inverted()
            axis.set_label_coords(*to_panel.transform(axis.label.get_position()))
        title = panel.title
        panel.set_title(
            title.get_text(), y=title.get_position()[1], fontproperties=title.get_fontproperties().copy()
        )


def render_figure(source: FigureSource, suffixes: Sequence[str] = SUFFIXES, dpi: int = 150) -> list[bytes]:
    """Return the contents of the figure's file for each of `suffixes`."""
    figure = source if isinstance(source, Figure) else source()
    # With one canvas at the final resolution, the layout and the PNG share their measurements of text.
    FigureCanvasAgg(figure)
    figure.set_dpi(dpi)
    freeze_layout(figure)
    images = {suffix: io.BytesIO() for suffix in suffixes}
    for suffix, image in images.items():
        figure.savefig(image, format=suffix, dpi=dpi, **SAVE_OPTIONS[suffix])
        _freeze_labels(figure)
    return [image.getvalue() for image in images.values()]


def save_figures(
    figures: Mapping[str, FigureSource], output_directory: Path, *, force: bool, inputs: Iterable[Any] = ()
) -> None:
    """Save each figure as NAME.png and NAME.pdf.

    Raise InputError before writing anything if a path is one of `inputs`, or exists and `force` is False.
    """
    paths = [output_directory / f"{name}.{suffix}" for name in figures for suffix in SUFFIXES]
    validate_output_paths(*paths, force=force, inputs=inputs)
    images = chain.from_iterable(map_in_forks(render_figure, list(figures.values())))
    for path, image in zip(paths, images, strict=True):
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(image)
