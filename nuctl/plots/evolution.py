"""Figures of the data: fission fractions, counts and yields over the fuel cycle."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from nuctl.arrays import Array
from nuctl.plots.style import create_figure, format_label, get_line_style, get_marker_style


@dataclass(frozen=True, eq=False)
class YieldTrend:
    """One panel of `draw_yield_trends`. The arrays are [fuel group], sorted by `f239`."""

    title: str
    f239: Array
    measured: Array
    error: Array
    fitted: Array
    model: Array | None


def draw_fuel_evolution(
    isotopes: Sequence[str],
    fractions: Array,
    counts: Array,
    edges_mev: Array,
    *,
    title: str = "",
    burnup_curve: tuple[Array, Array] | None = None,
) -> Figure:
    """Draw `fractions` [isotope, sample] above `counts` [bin, sample], as in Fig. 1 of Zeng et al.

    `burnup_curve`, the burn-ups in MWd/tU and the fractions [point, isotope] at them, adds a top panel.
    """
    has_burnup = burnup_curve is not None
    figure, axes = create_figure(2 + has_burnup, size=(6.4, 4.6 + 2 * has_burnup))
    axes[0].set_title(format_label(title))
    if burnup_curve is not None:
        burnup, burnup_fractions = burnup_curve
        for index, fraction in enumerate(burnup_fractions.T):
            axes[0].plot(burnup, fraction, **get_line_style(index))
        axes[0].set(
            xlabel="Burn-up (MWd/tU)", ylabel="Fission fraction", ylim=(0, None), xlim=burnup[[0, -1]]
        )

    (fraction_panel, count_panel), sample_edges = axes[-2:], np.arange(counts.shape[1] + 1)
    for index, (isotope, fraction) in enumerate(zip(isotopes, fractions, strict=True)):
        fraction_panel.plot(
            sample_edges[:-1] + 0.5,
            np.where(fraction > 0, fraction, np.nan),
            label=format_label(isotope),
            marker="o" if len(fraction) == 1 else None,
            **get_line_style(index),
        )
    fraction_panel.set(ylabel="Effective fraction", ylim=(0, None), xlim=sample_edges[[0, -1]])
    counts_per_mev = counts / np.diff(edges_mev)[:, None]
    mesh = count_panel.pcolormesh(sample_edges, edges_mev, counts_per_mev, rasterized=True)
    count_panel.set(xlabel="Sample of the busiest detector, as fitted", ylabel="Energy (MeV)")
    figure.colorbar(mesh, ax=count_panel, label="Counts per MeV")
    figure.legend(loc="outside upper center", ncols=len(isotopes), frameon=False)
    return figure


def draw_table_rows(values: Array, sigma: Array, value_label: str) -> Figure:
    """Draw `values` with the error bars `sigma` against the row number."""
    figure, panel = create_figure()
    panel.errorbar(np.arange(len(values)) + 1, values, sigma, **get_marker_style(0))
    panel.set(xlabel="Row", ylabel=format_label(value_label))
    return figure


def draw_yield_trends(trends: Sequence[YieldTrend]) -> Figure:
    """Draw the measured, fitted and scaled model yields against f239, with one panel per trend."""
    column_count = min(len(trends), 2)
    row_count = math.ceil(len(trends) / column_count)
    size = (6.4, 4.4) if len(trends) == 1 else (9.0, 3.6 * row_count)
    figure, axes = create_figure(row_count, column_count, size=size, squeeze=False)
    for panel, trend in zip(axes.flat, trends, strict=False):
        data_style = get_marker_style(4) | {"label": "Data, uncorrelated errors"}
        panel.errorbar(trend.f239, trend.measured, trend.error, **data_style)
        panel.plot(trend.f239, trend.fitted, label="Fit", **get_line_style(0))
        if trend.model is not None:
            scale = np.mean(trend.fitted / trend.model)
            panel.plot(
                trend.f239, scale * trend.model, label=f"Flux model × {scale:.3f}", **get_line_style(2)
            )
        panel.set(title=format_label(trend.title), xlabel="Effective ²³⁹Pu fission fraction")
        panel.set_ylabel("IBD yield (10⁻⁴³ cm²/fission)")
        panel.legend(frameon=False)
    for unused_panel in axes.flat[len(trends) :]:
        unused_panel.remove()
    return figure
