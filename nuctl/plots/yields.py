"""The yield paper's Figs. 2 to 4: yields by mass and charge, loss curves, and products against energy.

Inputs are in yield per fission, and are drawn in percent.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nuctl.arrays import Array
from nuctl.plots import style

PERCENT_UNIT = "(% per fission)"
ENERGY_LABEL = "Neutron energy (MeV)"
MIN_VISIBLE_FRACTION = 1e-3  # of an element's largest isotopic yield; it sets the mass range
# Indices into the line and marker styles.
FIRST_LIBRARY_STYLE, MODEL_STYLE = 2, 5
ENTRY_MARKERS = "os^vD<>p"  # for the experiments with the most points in a figure


class BandSeries(NamedTuple):
    """A curve with its 95% interval."""

    label: str
    x: Array
    y: Array
    low95: Array
    high95: Array


class PointSeries(NamedTuple):
    """Discrete values."""

    label: str
    x: Array
    y: Array


class MeasuredPoints(NamedTuple):
    """Measurements, as arrays [point]."""

    entry: Array
    x: Array
    y: Array
    uncertainty: Array
    is_rejected: Array  # excluded from the fit, or down-weighted as an outlier


class YieldPanel(NamedTuple):
    """The series of one panel."""

    bands: Sequence[BandSeries]
    model: PointSeries | None = None
    libraries: Sequence[PointSeries] = ()
    measured: MeasuredPoints | None = None


type EnergySeries = Sequence[tuple[BandSeries, PointSeries | None]]  # by energy: prediction and library


def draw_mass_and_charge(mass_series: EnergySeries, charge_series: EnergySeries) -> Figure:
    """Draw the mass and the charge yields, each on a linear and a logarithmic scale."""
    figure, axes = style.create_figure(2, 2, size=(9, 6.4), sharex="col")
    columns = ("Mass", "Mass number A", mass_series), ("Charge", "Charge Z", charge_series)
    for (linear_axes, log_axes), (quantity, x_label, series) in zip(axes.T, columns, strict=True):
        for panel_axes in (linear_axes, log_axes):
            for index, (band, library) in enumerate(series):
                _draw_band(panel_axes, band, index)
                if library:
                    marker = style.get_marker_style(index) | {"fillstyle": "none", "markeredgewidth": 0.6}
                    panel_axes.plot(
                        library.x, 100 * library.y, **marker, label=_escape_mathtext(library.label)
                    )
            panel_axes.set_ylabel(f"{quantity} yield {PERCENT_UNIT}")
        linear_axes.set_ylim(bottom=0)
        log_axes.set(yscale="log", ylim=(1e-4, 40), xlabel=x_label)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure


def draw_losses(labelled_losses: Sequence[tuple[str, Array]]) -> Figure:
    """Draw losses [step, 2], given in percent. The second panel is omitted if its column is all NaN."""
    titles = ["Evaluated independent yields", "Measured cumulative yields, Z = 52 to 54"]
    panel_count = 1 + any(np.isfinite(losses[:, 1]).any() for _, losses in labelled_losses)
    figure, axes = style.create_figure(1, panel_count, size=(4.5 * panel_count, 3.6), squeeze=False)
    for column, panel_axes in enumerate(axes[0]):
        for index, (label, losses) in enumerate(labelled_losses):
            steps = np.arange(1, len(losses) + 1)
            panel_axes.plot(steps, losses[:, column], **style.get_line_style(index), label=label)
        panel_axes.set(
            xscale="log", xlabel="Learning step", ylabel=f"Rms residual {PERCENT_UNIT}", title=titles[column]
        )
        panel_axes.set_ylim(bottom=0)
    axes[0, 0].legend(frameon=False)
    return figure


def draw_nuclide(name: str, panel_by_kind: Mapping[str, YieldPanel]) -> Figure:
    """Draw the yields of the nuclide `name` against energy, with one panel for each of the two kinds."""
    figure, axes = style.create_figure(1, 2, size=(9, 4.6))
    entries = _select_labelled_entries(panel_by_kind.values())
    for panel_axes, (kind, panel) in zip(axes, panel_by_kind.items(), strict=True):
        _draw_panel(panel_axes, panel, entries)
        panel_axes.set(xlabel=ENERGY_LABEL, ylabel=f"{kind.title()} yield of {name} {PERCENT_UNIT}")
    _add_legend(figure)
    return figure


def draw_element(
    name: str, energy_panel: YieldPanel, isotope_panels: Sequence[tuple[str, YieldPanel]]
) -> Figure:
    """Draw the yield of element `name` against energy, then its isotopes in one panel per energy."""
    panel_count = 1 + len(isotope_panels)
    column_count = 2 if panel_count in (2, 4) else 3
    row_count = math.ceil(panel_count / column_count)
    figure, axes = style.create_figure(
        row_count, column_count, size=(9.5, 0.8 + 3 * row_count), squeeze=False
    )
    entries = _select_labelled_entries(panel for _, panel in isotope_panels)
    _draw_panel(axes[0, 0], energy_panel, entries)
    axes[0, 0].set(xlabel=ENERGY_LABEL, ylabel=f"Yield of {name} {PERCENT_UNIT}")
    for panel_axes, (title, panel) in zip(axes.flat[1:], isotope_panels, strict=False):
        _draw_panel(panel_axes, panel, entries)
        panel_axes.set(xlabel="Mass number A", ylabel=f"Independent yield {PERCENT_UNIT}")
        panel_axes.set_title(f"{name}, {_escape_mathtext(title)}")
        band = panel.bands[0]
        visible_masses = band.x[band.y > MIN_VISIBLE_FRACTION * band.y.max()]
        panel_axes.set_xlim(visible_masses[0] - 1, visible_masses[-1] + 1)
        panel_axes.xaxis.get_major_locator().set_params(integer=True)
    for unused_axes in axes.flat[panel_count:]:
        unused_axes.remove()
    _add_legend(figure)
    return figure


def _select_labelled_entries(panels: Iterable[YieldPanel]) -> list[str]:
    """Return the entries that get their own marker: those with the most points in `panels`."""
    counts = Counter(entry for panel in panels if panel.measured for entry in panel.measured.entry)
    return [entry for entry, _ in counts.most_common(len(ENTRY_MARKERS))]


def _draw_panel(axes: Axes, panel: YieldPanel, labelled_entries: list[str]) -> None:
    """Draw the bands, the model curve, the library markers and the measurements of `panel`."""
    marker: dict[str, Any]
    for index, band in enumerate(panel.bands):
        _draw_band(axes, band, index)
    if model := panel.model:
        axes.plot(model.x, 100 * model.y, **style.get_line_style(MODEL_STYLE), label=model.label)
    for index, library in enumerate(panel.libraries, start=FIRST_LIBRARY_STYLE):
        marker = style.get_marker_style(index) | {"markersize": 7, "zorder": 5, "markeredgecolor": "black"}
        axes.plot(library.x, 100 * library.y, **marker, label=_escape_mathtext(library.label))
    if panel.measured:
        _draw_measurements(axes, panel.measured, labelled_entries)


def _draw_measurements(axes: Axes, points: MeasuredPoints, labelled_entries: list[str]) -> None:
    """Draw `points` with a marker for each of `labelled_entries`, and cross out the rejected ones.

    Rejected points do not widen the y axis. Those above it are drawn at its upper edge.
    """
    series: list[tuple[str, Array, dict[str, Any]]] = [
        (entry, points.entry == entry, style.get_marker_style(index) | {"marker": ENTRY_MARKERS[index]})
        for index, entry in enumerate(labelled_entries)
    ]
    series.append(
        ("other experiments", ~np.isin(points.entry, labelled_entries), {"marker": ".", "color": "grey"})
    )
    axes.update_datalim(
        np.column_stack([points.x, 100 * (points.y + points.uncertainty)])[~points.is_rejected]
    )
    axes.autoscale_view()
    upper_limit = axes.get_ylim()[1]
    y_percent = np.minimum(100 * points.y, upper_limit)
    errors = np.where(points.is_rejected, 0, 100 * points.uncertainty)
    for label, mask, marker in series:
        if mask.any():
            marker |= {"linestyle": "", "markersize": 4.5, "fillstyle": "none", "elinewidth": 0.6}
            axes.errorbar(
                points.x[mask], y_percent[mask], errors[mask], **marker, label=_escape_mathtext(label)
            )
    if (mask := points.is_rejected).any():
        axes.plot(points.x[mask], y_percent[mask], "kx", markersize=7, markeredgewidth=0.8, label="rejected")


def _draw_band(axes: Axes, band: BandSeries, style_index: int) -> None:
    """Draw the central curve of `band`, and shade its 95% interval."""
    line_style, label = style.get_line_style(style_index), f"{_escape_mathtext(band.label)} (95% band)"
    axes.plot(band.x, 100 * band.y, **line_style, linewidth=1.3, label=label)
    axes.fill_between(
        band.x, 100 * band.low95, 100 * band.high95, color=line_style["color"], alpha=0.2, linewidth=0
    )


def _add_legend(figure: Figure) -> None:
    """Add one legend above all panels, with each label once."""
    handle_by_label = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(
        handle_by_label.values(), handle_by_label, loc="outside upper center", ncols=4, frameon=False
    )


def _escape_mathtext(text: str) -> str:
    """Escape dollar signs, such as those in a file name, so that matplotlib does not parse a formula."""
    return text.replace("$", r"\$")
