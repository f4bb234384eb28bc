"""Figures of hypothesis tests, forecasts and reactor monitoring."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from nuctl.arrays import Array
from nuctl.plots.oscillation import LABELS
from nuctl.plots.style import create_figure, format_label, get_band_style, get_line_style, get_marker_style

MAX_CURVES = 6
CONTOUR_RADII = (1.515, 2.448)  # in standard deviations: 68% and 95% of a bivariate normal distribution


class ToyDistribution(NamedTuple):
    """The distribution of Δχ² under one hypothesis, and the observed value."""

    levels: Array  # values of Δχ²
    tail_fractions: Array  # probability at or above each level
    observed_delta_chi2: float
    observed_tail_fraction: float


class EffectPlotData(NamedTuple):
    """The size of one effect in 235U and 239Pu, and the hypotheses tested for it."""

    name: str
    sizes: Array  # [2], relative to the flux model
    covariance: Array  # [2, 2]
    distributions: Mapping[str, ToyDistribution]  # by hypothesis


def draw_hypotheses(effects: Sequence[EffectPlotData], directions: Mapping[str, Sequence[float]]) -> Figure:
    """Draw one column per effect: its confidence regions above, and the toy distributions below.

    `directions` gives the line of each hypothesis in the (235U, 239Pu) plane, or (0, 0) for no effect.
    """
    figure, axes = create_figure(2, len(effects), size=(1 + 3.6 * len(effects), 6.6), squeeze=False)
    for effect, (region_panel, tail_panel) in zip(effects, axes.T, strict=True):
        _draw_confidence_regions(region_panel, effect)
        for series_index, (hypothesis, direction) in enumerate(directions.items()):
            if any(direction):
                region_panel.axline((0, 0), direction, **get_line_style(series_index))
            if hypothesis in effect.distributions:
                _draw_toy_distribution(tail_panel, effect.distributions[hypothesis], hypothesis, series_index)
        tail_panel.set(xlabel="Δχ²", ylabel="Probability of a larger Δχ²", yscale="log")
        if tail_panel.lines:
            tail_panel.legend(frameon=False, fontsize="small")
    return figure


def _draw_confidence_regions(panel: Any, effect: EffectPlotData) -> None:
    sizes_percent, cholesky_factor = 100 * effect.sizes, 100 * np.linalg.cholesky(effect.covariance)
    angles = np.linspace(0, 2 * np.pi, 100)
    for radius in CONTOUR_RADII:
        contour = sizes_percent[:, None] + radius * cholesky_factor @ [np.cos(angles), np.sin(angles)]
        panel.fill(*contour, color="grey", alpha=0.3, linewidth=0)
    panel.plot(*sizes_percent, "k+")
    panel.plot(0, 0, **get_marker_style(0) | {"markersize": 7})
    panel.set(xlabel=format_label(f"U235 {effect.name} (%)"), ylabel=format_label(f"Pu239 {effect.name} (%)"))


def _draw_toy_distribution(panel: Any, distribution: ToyDistribution, name: str, series_index: int) -> None:
    levels, tail_fractions, observed_delta_chi2, observed_tail_fraction = distribution
    label, is_positive = format_label(f"{name}: Δχ² = {observed_delta_chi2:.1f}"), tail_fractions > 0
    panel.plot(levels[is_positive], tail_fractions[is_positive], label=label, **get_line_style(series_index))
    if observed_tail_fraction:
        marker_style = get_marker_style(series_index) | {"markersize": 7}
        panel.plot(observed_delta_chi2, observed_tail_fraction, **marker_style)


def draw_forecast_by_energy(isotopes: Sequence[str], edges_mev: Array, relative_errors: Array) -> Figure:
    """Draw the expected `relative_errors` [isotope, bin] of one design."""
    figure, panel = create_figure()
    for index, (isotope, errors) in enumerate(zip(isotopes, relative_errors, strict=True)):
        panel.stairs(
            100 * errors, edges_mev, baseline=None, label=format_label(isotope), **get_line_style(index)
        )
    panel.set(xlabel="Energy (MeV)", ylabel="Expected error (%)", ylim=0)
    panel.legend(frameon=False)
    return figure


def draw_forecast_grid(
    keys: Sequence[str], choices: Array, x_values: Array, relative_errors: Mapping[str, Array]
) -> Figure:
    """Draw the expected yield errors against the first varied setting, with one panel per isotope.

    Each value of the second setting has one curve. Further settings are fixed at their first value.

    Args:
        keys: The varied settings.
        choices: Their values as strings, [design, key].
        x_values: The values of the first setting, as floats if it is numeric, [design].
        relative_errors: The errors [design], by isotope.
    """
    figure, axes = create_figure(len(relative_errors), size=(6.4, 6), sharex=True)
    is_shown, is_numeric = (choices[:, 2:] == choices[0, 2:]).all(axis=1), x_values.dtype.kind == "f"
    curve_by_design = choices[:, 1] if len(keys) > 1 else np.full(len(choices), "")
    curve_names = list(dict.fromkeys(curve_by_design.tolist()))
    curve_names = curve_names[:: math.ceil(len(curve_names) / MAX_CURVES)]
    for panel, (isotope, errors) in zip(axes, relative_errors.items(), strict=True):
        for series_index, curve_name in enumerate(curve_names):
            designs = np.flatnonzero(is_shown & (curve_by_design == curve_name))
            designs = designs[np.argsort(x_values[designs])] if is_numeric else designs
            positions = x_values[designs] if is_numeric else list(map(format_label, x_values[designs]))
            style = get_marker_style(series_index) | get_line_style(series_index)
            panel.plot(positions, 100 * errors[designs], label=format_label(curve_name), **style)
        panel.set_ylabel(format_label(f"Error of the {isotope} yield (%)"))
    if is_numeric and x_values.max() > 20 * x_values.min() > 0:
        axes[-1].set_xscale("log")
    axes[-1].set_xlabel(format_label(keys[0]))
    fixed_settings = ", ".join(map("{} = {}".format, keys[2:], choices[0, 2:], strict=True))
    axes[0].set_title(format_label(fixed_settings), fontsize="small")
    if len(keys) > 1:
        axes[0].legend(frameon=False, title=format_label(keys[1]), fontsize="small")
    return figure


def draw_sterile_limits(keys: Sequence[str], choices: Array, splittings_ev2: Array, limits: Array) -> Figure:
    """Draw the `limits` [design, splitting] on sin²2θ14, for up to MAX_CURVES of the designs `choices`."""
    figure, panel = create_figure(size=(6.4, 5))
    for series_index, design in enumerate(range(0, len(limits), math.ceil(len(limits) / MAX_CURVES))):
        label = format_label(", ".join(choices[design]))
        panel.plot(limits[design], splittings_ev2, label=label, **get_line_style(series_index))
    panel.set(xscale="log", xlabel=LABELS["sin2_2theta14"], yscale="log", ylabel=LABELS["dm2_41_ev2"])
    panel.set_xlim(np.nanmin(limits, initial=0.2) / 2, 1)
    panel.set_title("Expected 95% CLs limit; the region to its right is excluded", fontsize="small")
    if keys:
        panel.legend(frameon=False, title=format_label(", ".join(keys)), fontsize="small")
    return figure


def draw_monitoring(
    edges_days: Array,
    declared: Array,
    value: Array,
    sigma: Array,
    *,
    alarm_window: Array | None,
    time_label: str,
) -> Figure:
    """Draw the declared and inferred power and 239Pu fraction, each [quantity, period].

    `alarm_window` is the start and end of the interval to shade, in the unit of `edges_days`.
    """
    figure, axes = create_figure(2, size=(7.2, 5.6), sharex=True)
    for row, (panel, label) in enumerate(
        zip(axes, ("Thermal power (GW)", "Pu239 fission fraction"), strict=True)
    ):
        lower, upper = value[row] - sigma[row], value[row] + sigma[row]
        panel.stairs(upper, edges_days, baseline=lower, label="68% band", **get_band_style(0, 0.3))
        panel.stairs(value[row], edges_days, baseline=None, label="Inferred", **get_line_style(0))
        panel.stairs(declared[row], edges_days, baseline=None, label="Declared", **get_line_style(2))
        if alarm_window is not None:
            panel.axvspan(*alarm_window, color="grey", alpha=0.15, linewidth=0, label="Alarm")
        panel.use_sticky_edges = False
        panel.set(ylabel=format_label(label), xlim=edges_days[[0, -1]])
    axes[1].set_xlabel(time_label)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    return figure
