"""Figures of binned spectra with their errors."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from nuctl.arrays import Array
from nuctl.plots.style import create_figure, format_label, get_line_style, get_marker_style

# Values and standard deviations, both [bin], by label.
type BinnedSeries = Mapping[str, tuple[Array, Array]]


def plot_spectra(edges_mev: Array, spectra: BinnedSeries, unit: str) -> Figure:
    """Overlay `spectra` as histograms with 1σ bands. Empty labels give no legend."""
    figure, panel = create_figure()
    for index, (label, (value, sigma)) in enumerate(spectra.items()):
        style = get_line_style(index)
        panel.stairs(value, edges_mev, baseline=None, label=format_label(label), **style)
        band_style = {"color": style["color"], "alpha": 0.25, "linewidth": 0, "fill": True}
        panel.stairs(value + sigma, edges_mev, baseline=value - sigma, **band_style)
    panel.set(xlabel="Energy (MeV)", ylabel=format_label(unit), xlim=edges_mev[[0, -1]])
    if any(spectra):
        panel.legend(frameon=False)
    return figure


def plot_ratios(edges_mev: Array, ratios_by_model: Mapping[str, BinnedSeries]) -> Figure:
    """Plot ratios to flux models, with one panel per spectrum and one marker style per model."""
    labels = list(next(iter(ratios_by_model.values())))
    figure, axes = create_figure(len(labels), size=(6.4, 6.4), sharex=True)
    for label, panel in zip(labels, axes, strict=True):
        for index, (model_name, ratios) in enumerate(ratios_by_model.items()):
            positions_mev = edges_mev[:-1] + np.diff(edges_mev) * (index + 1) / (len(ratios_by_model) + 1)
            panel.errorbar(
                positions_mev, *ratios[label], label=format_label(model_name), **get_marker_style(index)
            )
        panel.axhline(1, color="black", linewidth=0.6)
        panel.set_ylabel(format_label(f"{label} / model"))
    axes[-1].set_xlabel("Energy (MeV)")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure
