"""The figures of a summation."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from nuctl.arrays import Array
from nuctl.plots.style import create_figure, format_label, get_line_style, get_marker_style

MIN_PEAK_FRACTION = 1e-5  # spectra are drawn down to this fraction of their peak


class SpectrumAxis(NamedTuple):
    """The x axis of the figures: the edges of the leading bins that are drawn, and the label."""

    edges_mev: Array
    label: str

    @property
    def bin_count(self) -> int:
        return len(self.edges_mev) - 1

    @property
    def centres_mev(self) -> Array:
        return (self.edges_mev[1:] + self.edges_mev[:-1]) / 2

    @property
    def limits_mev(self) -> Array:
        return self.edges_mev[[0, -1]]


def build_energy_axis(edges_mev: Array, spectra: Array, particle: str) -> SpectrumAxis:
    """Return the axis up to the last bin in which all `spectra` [isotope, bin] reach MIN_PEAK_FRACTION."""
    last_bin_index = np.flatnonzero((spectra >= MIN_PEAK_FRACTION * spectra.max()).all(axis=0)).max(initial=0)
    quantity = "Antineutrino energy" if particle == "antineutrino" else "Kinetic energy of the electron"
    return SpectrumAxis(edges_mev[: last_bin_index + 2], f"{quantity} (MeV)")


def apply_energy_axis(figure: Figure, axis: SpectrumAxis) -> None:
    """Set the x label and limits of the first panel of `figure`."""
    figure.axes[0].set(xlabel=axis.label, xlim=axis.limits_mev)


def format_spectra_axes(figure: Figure, axis: SpectrumAxis, peak: float, particle: str) -> None:
    """Label a figure of emitted spectra, and make it logarithmic if their maximum `peak` is positive."""
    figure.axes[0].set(xlabel=axis.label, ylabel=f"{particle.capitalize()}s per MeV and fission")
    if peak > 0:
        figure.axes[0].set(yscale="log", xlim=axis.limits_mev, ylim=(MIN_PEAK_FRACTION * peak, 2 * peak))


def plot_error_budget(
    axis: SpectrumAxis, isotopes: Sequence[str], spectra: Array, sources: Sequence[str], budget: Array
) -> Figure:
    """Plot `budget` [source, isotope, bin] in percent of `spectra`, with one panel for each isotope."""
    row_count = (len(isotopes) + 1) // 2
    figure, panels = create_figure(row_count, 2, size=(8.4, 0.8 + 2.8 * row_count), sharex=True, sharey=True)
    percent = 100 * _divide_or_nan(budget, spectra)[..., : axis.bin_count]
    for panel, isotope, errors in zip(panels.flat, isotopes, percent.swapaxes(0, 1), strict=False):
        total = np.linalg.norm(errors, axis=0)
        panel.stairs(total, axis.edges_mev, baseline=None, color="0.6", linewidth=2.5, label="Total")
        for index, (source, error) in enumerate(zip(sources, errors, strict=True)):
            panel.plot(axis.centres_mev, error, label=source, linewidth=1.2, **get_line_style(index))
        panel.set(yscale="log", ylim=(0.1, 100), xlim=axis.limits_mev, title=format_label(isotope))
    if len(isotopes) % 2:
        panels[-1, -1].remove()
        panels[-2, -1].tick_params(labelbottom=True)
    figure.supxlabel(axis.label, fontsize="medium")
    figure.supylabel("Error of one bin (%)", fontsize="medium")
    figure.legend(*panel.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    return figure


def plot_correlation(axis: SpectrumAxis, isotopes: Sequence[str], covariance: Array) -> Figure:
    """Plot the correlation matrix of `covariance` [isotope × bin, isotope × bin], for the bins of `axis`."""
    figure, panel = create_figure(size=(6.2, 5.2))
    isotope_count = len(isotopes)
    is_drawn = np.tile(np.arange(len(covariance) // isotope_count) < axis.bin_count, isotope_count)
    sigma = np.sqrt(np.diag(covariance))[is_drawn]
    correlation = _divide_or_nan(covariance[is_drawn][:, is_drawn], np.outer(sigma, sigma))
    extent = (0, isotope_count, 0, isotope_count)
    image = panel.imshow(correlation, cmap="RdBu_r", vmin=-1, vmax=1, origin="lower", extent=extent)
    for isotope_axis in (panel.xaxis, panel.yaxis):
        isotope_axis.set_ticks(np.arange(isotope_count) + 0.5, map(format_label, isotopes))
    panel.tick_params(length=0)
    panel.set(xlabel=f"Bins from {axis.edges_mev[0]:g} to {axis.edges_mev[-1]:g} MeV for each isotope")
    figure.colorbar(image, label="Correlation")
    return figure


def plot_pulse(
    isotopes: Sequence[str], time_s: Array, rates: Mapping[str, tuple[Array, Array | None]]
) -> Figure:
    """Plot time × rate after one fission, with a panel for each of `rates`.

    `rates` has the values and their errors, as [isotope, time], by axis label.
    """
    figure, panels = create_figure(len(rates), size=(6.4, 2.2 + 2.2 * len(rates)), sharex=True, squeeze=False)
    for panel, (label, (value, sigma)) in zip(panels.flat, rates.items(), strict=True):
        for index, isotope in enumerate(isotopes):
            style = get_line_style(index)
            panel.semilogx(time_s, time_s * value[index], label=format_label(isotope), **style)
            if sigma is not None:
                low, high = (time_s * (value[index] + sign * sigma[index]) for sign in (-1, 1))
                panel.fill_between(time_s, low, high, alpha=0.2, color=style["color"], linewidth=0)
        panel.set(ylabel=label, xlim=time_s[[0, -1]], ylim=0)
    panel.set(xlabel="Time since one fission (s)")
    panels[0, 0].legend(frameon=False)
    return figure


def plot_scan(
    axis: SpectrumAxis,
    isotope: str,
    neutron_mev: Array,
    spectra: Array,
    sigma: Array,
    ibd: tuple[Array, Array] | None,
    *,
    ibd_unit: str,
) -> Figure:
    """Plot `spectra` [neutron energy, bin] relative to the first, and `ibd`: the IBD yields and errors."""
    figure, panels = create_figure(1, 1 if ibd is None else 2, size=(9.6, 4.2), squeeze=False)
    panel, isotope_label = panels[0, 0], format_label(isotope)
    ratios, ratio_sigmas = (
        _divide_or_nan(array, spectra[0])[:, : axis.bin_count] for array in (spectra, sigma)
    )
    colours = colormaps["viridis"](np.linspace(0, 0.85, len(ratios)))
    for index, (energy_mev, ratio, error) in enumerate(zip(neutron_mev, ratios, ratio_sigmas, strict=True)):
        label = f"{energy_mev:g} MeV" if energy_mev > 1e-6 else "Thermal"
        panel.plot(axis.centres_mev, ratio, label=label, **get_line_style(index) | {"color": colours[index]})
        band_style = {"fill": True, "alpha": 0.25, "color": colours[index], "linewidth": 0}
        panel.stairs(ratio + error, axis.edges_mev, baseline=ratio - error, **band_style)
    panel.set(xlabel=axis.label, ylabel=f"{isotope_label} spectrum, over the first")
    panel.set(xlim=axis.limits_mev, ylim=np.clip(panel.get_ylim(), 0, 2))
    panel.legend(frameon=False, ncols=1 + len(ratios) // 8)
    if ibd is not None:
        panel, colour, (value, error) = panels[0, 1], get_line_style(0)["color"], ibd
        panel.fill_between(neutron_mev, value - error, value + error, alpha=0.25, color=colour, linewidth=0)
        panel.errorbar(neutron_mev, value, error, **get_marker_style(0))
        panel.set(
            xlabel="Neutron energy (MeV)", ylabel=f"{isotope_label} IBD yield ({format_label(ibd_unit)})"
        )
    return figure


def _divide_or_nan(numerator: Array, denominator: Array) -> Array:
    return numerator / np.where(denominator > 0, denominator, np.nan)
