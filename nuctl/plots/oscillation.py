"""Figures of an oscillation fit."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from nuctl.arrays import Array
from nuctl.plots.style import create_figure, format_label, get_line_style, get_marker_style

LABELS = {
    "sin2_2theta13": r"$\sin^2 2\theta_{13}$",
    "sin2_2theta12": r"$\sin^2 2\theta_{12}$",
    "sin2_theta12": r"$\sin^2 \theta_{12}$",
    "sin2_2theta14": r"$\sin^2 2\theta_{14}$",
    "dm2_32_ev2": r"$\Delta m^2_{32}$ (eV$^2$)",
    "dm2_21_ev2": r"$\Delta m^2_{21}$ (eV$^2$)",
    "dm2_41_ev2": r"$\Delta m^2_{41}$ (eV$^2$)",
}
MAX_DELTA_CHI2 = 15
MIN_LOG_AXIS_RATIO = 20


def draw_survival(points_by_dataset: Mapping[str, Sequence[Array]]) -> Figure:
    """Draw each dataset's L/E, measured ratio, its error and fitted ratio, which are arrays [point]."""
    figure, panel = create_figure()
    for index, (name, (l_over_e, measured, sigma, fitted)) in enumerate(points_by_dataset.items()):
        style = get_marker_style(index)
        panel.errorbar(l_over_e, measured, sigma, elinewidth=0.8, label=format_label(name), **style)
        panel.plot(l_over_e, fitted, color=style["color"], linewidth=1)
    panel.plot([], [], color="grey", linewidth=1, label="Best fit")
    panel.axhline(1, color="grey", linewidth=0.5, linestyle=":")
    l_over_e, measured, sigma, fitted = map(np.concatenate, zip(*points_by_dataset.values(), strict=True))
    # A few bins with almost no signal must not set the range.
    margin = 3 * np.percentile(sigma, 75)
    is_precise = sigma <= margin
    shown = np.concatenate([fitted - margin / 2, fitted + margin / 2, measured[is_precise], [1]])
    padding = 0.05 * np.ptp(shown)
    panel.set(xlabel="L / E (m/MeV)", ylabel="Ratio to no oscillation", xscale=_choose_scale(l_over_e))
    panel.set_ylim(shown.min() - padding, shown.max() + padding)
    panel.legend(frameon=False)
    return figure


def draw_scan(
    axes: Mapping[str, Array],
    delta_chi2: Array,
    contours: Mapping[str, Sequence[Array]],
    best: Mapping[str, float],
) -> Figure:
    """Draw `delta_chi2` over one or two `axes`, the `best` fit, and `contours` [vertex, axis] by label."""
    figure, panel = create_figure(size=(6.4, 5))
    # An angle goes on the horizontal axis, as is the convention.
    order = sorted(range(len(axes)), key=lambda index: not list(axes)[index].startswith("sin2"))
    names = [list(axes)[index] for index in order]
    for name, axis_name in zip(names, "xy", strict=False):
        values, scale = axes[name], _choose_scale(axes[name])
        panel.set(**{f"{axis_name}label": LABELS[name], f"{axis_name}scale": scale})
        panel.set(**{f"{axis_name}lim": values[[0, -1]]})
        if scale == "linear":
            panel.ticklabel_format(axis=axis_name, scilimits=(-2, 3), useMathText=True)
    if len(axes) == 1:
        _draw_profile(panel, axes[names[0]], delta_chi2, contours)
    else:
        shades = delta_chi2.transpose(order[::-1]).clip(max=MAX_DELTA_CHI2)
        levels = np.linspace(0, MAX_DELTA_CHI2, 16)
        image = panel.contourf(
            *(axes[name] for name in names), shades, levels, cmap="Greys_r", vmin=-12, extend="max"
        )
        figure.colorbar(image, label="Δχ²")
        for index, (label, lines) in enumerate(contours.items()):
            panel.plot([], [], label=label, **get_line_style(index))
            for line in lines:
                panel.plot(*line.T[order], **get_line_style(index))
        panel.plot(*(best[name] for name in names), "k*", label="Best fit")
    figure.legend(loc="outside upper center", ncols=4, frameon=False, fontsize="small")
    return figure


def _draw_profile(
    panel: Any, values: Array, delta_chi2: Array, contours: Mapping[str, Sequence[Array]]
) -> None:
    """Draw a one-dimensional scan, with each interval at the height of its ends."""
    panel.plot(values, delta_chi2, color="black")
    for index, (label, intervals) in enumerate(contours.items()):
        panel.plot([], [], label=label, **get_line_style(index))
        for ends in map(np.ravel, intervals):
            height = np.interp(ends, values, np.sqrt(delta_chi2)).max() ** 2
            panel.plot(ends, [height, height], **get_line_style(index))
    panel.set(ylabel="Δχ²", ylim=(0, MAX_DELTA_CHI2 + 2 * delta_chi2.min()))


def _choose_scale(values: Array) -> str:
    """Return "log" for positive values that span a wide range and are denser at its lower end."""
    is_wide = values.max() > MIN_LOG_AXIS_RATIO * values.min() > 0
    return "log" if is_wide and np.median(values) < 0.4 * values.max() else "linear"
