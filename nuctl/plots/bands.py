"""Figures of fitted isotope spectra."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from nuctl.arrays import Array
from nuctl.plots.ratios import select_central_bins, set_unclipped_limits
from nuctl.plots.style import create_figure, format_label, get_band_style, get_line_style, get_marker_style

SPECTRUM_UNIT = "10⁻⁴³ cm²/fission/MeV"


@dataclass(frozen=True, eq=False)
class SpectraPlotData:
    """The arrays that all figures of this module use. `value`, `sigma` and `model` are [isotope, bin]."""

    isotopes: Sequence[str]
    measured_indices: Sequence[int]  # the isotopes shown by figures that do not show all
    energy_label: str
    edges_mev: Array
    value: Array
    sigma: Array
    model: Array

    @property
    def centres_mev(self) -> Array:
        return self.edges_mev[:-1] + np.diff(self.edges_mev) / 2

    @property
    def isotope_labels(self) -> list[str]:
        return list(map(format_label, self.isotopes))

    @property
    def energy_axis_label(self) -> str:
        return f"{self.energy_label} (MeV)"

    def select_central_bins(self, isotope_index: int) -> Array:
        """Return a mask without the tails of the spectrum, whose large errors would compress the axis."""
        return select_central_bins(self.model[isotope_index] * np.diff(self.edges_mev))


def draw_bands(
    spectra: SpectraPlotData, band68: Array, band95: Array, truth: Array | None, *, title: str = ""
) -> Figure:
    """Draw the spectra, and below them their bands [2, isotope, bin] and `truth` relative to the flux model.

    This is Fig. 5 of the paper, whose truth equals the flux model.
    """
    edges_mev, centres_mev = spectra.edges_mev, spectra.centres_mev
    heights = [3.0] + [2.1] * len(spectra.measured_indices)
    figure, (top_panel, *ratio_panels) = create_figure(
        len(heights), size=(6.4, sum(heights)), sharex=True, height_ratios=heights
    )
    for i, panel in zip(spectra.measured_indices, ratio_panels, strict=True):
        label, marker_style, model = spectra.isotope_labels[i], get_marker_style(i), spectra.model[i]
        top_panel.errorbar(
            centres_mev, spectra.value[i], spectra.sigma[i], label=f"{label} fit", **marker_style
        )
        line_style = get_line_style(i) | {"linewidth": 0.8}
        top_panel.stairs(model, edges_mev, baseline=None, label=f"{label} flux model", **line_style)
        for band, band_label, alpha in ((band95, "95%", 0.18), (band68, "68%", 0.35)):
            lower, upper = band[:, i] / model
            panel.stairs(upper, edges_mev, baseline=lower, label=band_label, **get_band_style(i, alpha))
        panel.plot(centres_mev, spectra.value[i] / model, **marker_style)
        panel.axhline(1, color="black", linewidth=0.6)
        drawn_spectra = [model, spectra.value[i], *band95[:, i]]
        if truth is not None:
            panel.stairs(
                truth[i] / model, edges_mev, baseline=None, label="Truth", color="black", linestyle="--"
            )
            drawn_spectra.append(truth[i])
        panel.set_ylabel(f"{label} / flux model")
        set_unclipped_limits(panel, np.array(drawn_spectra) / model, spectra.select_central_bins(i))
    top_panel.set(ylabel=f"IBD yield ({SPECTRUM_UNIT})", xlim=edges_mev[[0, -1]])
    top_panel.set_title(title, fontsize="medium")
    top_panel.legend(frameon=False)
    figure.legend(
        *ratio_panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    ratio_panels[-1].set_xlabel(spectra.energy_axis_label)
    return figure


def draw_bias(
    spectra: SpectraPlotData, bias: Array, bias_error: Array, *, label: str, noiseless_truth: Array | None
) -> Figure:
    """Draw each isotope's `bias` in percent of the flux model, as in Fig. 4 of the paper.

    If `noiseless_truth` is given, also draw the deviation of the fit from it.
    """
    isotope_count, centres_mev = len(spectra.isotopes), spectra.centres_mev
    row_count = math.ceil(isotope_count / 2)
    figure, axes = create_figure(row_count, 2, size=(7.2, 2.4 * row_count), sharex=True)
    for i, (isotope_label, panel) in enumerate(zip(spectra.isotope_labels, axes.flat, strict=False)):
        to_percent = 100 / spectra.model[i]
        marker_style = get_marker_style(i) | {"label": label}
        panel.errorbar(centres_mev, bias[i] * to_percent, bias_error[i] * to_percent, **marker_style)
        if noiseless_truth is not None:
            deviation = (spectra.value[i] - noiseless_truth[i]) * to_percent
            panel.plot(centres_mev, deviation, "k+", label="Noiseless fit minus truth")
        panel.axhline(0, color="black", linewidth=0.6)
        panel.set_title(isotope_label)
    if isotope_count % 2:
        axes[-1, 1].remove()
        axes[-2, 1].tick_params(labelbottom=True)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    figure.supxlabel(spectra.energy_axis_label, fontsize="medium")
    figure.supylabel("Bias (% of the flux model)", fontsize="medium")
    return figure


def draw_correlation(spectra: SpectraPlotData, covariance: Array) -> Figure:
    """Draw the correlation matrix of `covariance` [isotope × bin, isotope × bin]."""
    (isotope_count, bin_count), sigma = spectra.value.shape, spectra.sigma.ravel()
    edges_mev = spectra.edges_mev
    figure, panel = create_figure(size=(6.6, 5.4))
    image = panel.imshow(
        covariance / np.outer(sigma, sigma),
        vmin=-1,
        vmax=1,
        cmap="RdBu_r",
        origin="lower",
        extent=(0, isotope_count, 0, isotope_count),
    )
    ticks_mev = [
        mev for mev in range(1, 13) if bin_count > 1 and edges_mev[0] + 0.4 < mev < edges_mev[-1] - 0.4
    ]
    ticks_mev = ticks_mev[:: 1 + len(ticks_mev) // 4]
    tick_offsets = np.interp(ticks_mev, edges_mev, np.linspace(0, 1, bin_count + 1))
    tick_positions = np.arange(isotope_count)[:, None] + tick_offsets
    for energy_axis, isotope_axis in (
        (panel.xaxis, panel.secondary_xaxis("top")),
        (panel.yaxis, panel.secondary_yaxis("right")),
    ):
        energy_axis.set_ticks(tick_positions.ravel(), [str(mev) for mev in ticks_mev] * isotope_count)
        energy_axis.set_label_text(spectra.energy_axis_label if bin_count > 1 else "")
        isotope_axis.set_ticks(np.arange(isotope_count) + 0.5, spectra.isotope_labels)
        isotope_axis.tick_params(length=0)
    panel.tick_params(direction="out", top=False, right=False)
    for boundary in range(1, isotope_count):
        panel.axhline(boundary, color="black", linewidth=0.6)
        panel.axvline(boundary, color="black", linewidth=0.6)
    figure.colorbar(image, label="Correlation")
    return figure


def draw_budget(spectra: SpectraPlotData, sources: Sequence[str], budget: Array) -> Figure:
    """Draw the standard deviations `budget` [source, isotope, bin] in percent of the flux model."""
    figure, axes = create_figure(1, 2, size=(7.2, 3.8), sharex=True)
    for i, panel in zip(spectra.measured_indices, axes, strict=True):
        to_percent = 100 / spectra.model[i]
        total_percent = spectra.sigma[i] * to_percent
        panel.plot(spectra.centres_mev, total_percent, "k.", label="total")
        for source_index, source in enumerate(sources):
            source_percent = budget[source_index, i] * to_percent
            panel.plot(spectra.centres_mev, source_percent, label=source, **get_line_style(source_index))
        extent = np.array([np.zeros_like(total_percent), total_percent])
        set_unclipped_limits(panel, extent, spectra.select_central_bins(i))
        panel.set(title=spectra.isotope_labels[i], xlabel=spectra.energy_axis_label, ylim=(0, None))
    axes[0].set_ylabel("Uncertainty (% of the flux model)")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    return figure


def draw_slope(
    spectra: SpectraPlotData, slope: Array, slope_error: Array, model_slope: Array, *, title: str
) -> Figure:
    """Draw `slope` [bin], the derivative of the total spectrum with respect to the 239Pu fraction."""
    figure, panel = create_figure()
    panel.errorbar(spectra.centres_mev, slope, slope_error, label="Fit", **get_marker_style(0))
    panel.stairs(
        model_slope, spectra.edges_mev, baseline=None, color="black", linewidth=0.8, label="Flux model"
    )
    panel.set(xlabel=spectra.energy_axis_label, ylabel=f"dσ/dF₂₃₉ ({SPECTRUM_UNIT})")
    panel.set_title(format_label(title))
    panel.legend(frameon=False)
    return figure
