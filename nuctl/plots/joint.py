"""Figures that compare the datasets of a joint fit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from nuctl.arrays import Array
from nuctl.plots.ratios import select_central_bins, set_unclipped_limits
from nuctl.plots.style import COLOURS, create_figure, format_label, get_line_style, get_marker_style

DELTA_CHI2_68, DELTA_CHI2_95 = 2.296, 5.991  # for two parameters
CONTOUR_GRID_SIZE = 400
# A contour that is longer than this multiple of the joint one may extend beyond the axes, as a band.
MAX_CONTOUR_LENGTH_RATIO = 6


@dataclass(frozen=True, eq=False)
class DataPanel:
    """One spectrum or table of `draw_data_and_fit`. The arrays are [bin], and `low` and `high` the edges."""

    title: str
    x_label: str
    y_label: str
    is_spectrum: bool
    low: Array
    high: Array
    measured: Array
    error: Array
    fitted: Array
    model: Array


@dataclass(frozen=True, eq=False)
class YieldEstimate:
    """The yields of two isotopes, `value` [2], with their `covariance` [2, 2]."""

    label: str
    value: Array
    covariance: Array


def draw_data_and_fit(panels: Sequence[DataPanel]) -> Figure:
    """Draw the data, the fit and the flux model of each panel, above their ratios to the flux model."""
    column_count = 2 if len(panels) in (2, 4) else 3
    row_count = math.ceil(len(panels) / column_count)
    figure, axes = create_figure(
        2 * row_count,
        column_count,
        size=(4.4 * column_count, 0.3 + 4.6 * row_count),
        height_ratios=(1.1, 1) * row_count,
    )
    cells = list(zip(axes[::2].flat, axes[1::2].flat, strict=True))
    for data, (value_panel, ratio_panel) in zip(panels, cells, strict=False):
        _draw_data_series(value_panel, data, np.ones_like(data.model))
        value_panel.set_title(format_label(data.title), fontsize="medium")
        value_panel.set_ylabel(format_label(data.y_label))
        value_panel.tick_params(labelbottom=False)
        value_panel.ticklabel_format(axis="y", scilimits=(-3, 4), useMathText=True)

        divisor = np.where(data.model > 0, data.model, np.nan)
        _draw_data_series(ratio_panel, data, divisor)
        ratio_panel.set(xlabel=data.x_label, ylabel="Ratio to flux model")
        values = [data.measured - data.error, data.measured + data.error, data.fitted, data.model]
        is_central = select_central_bins(data.model * (data.high - data.low)) | (not data.is_spectrum)
        set_unclipped_limits(ratio_panel, np.array(values) / divisor, is_central)
    for unused_panel in np.ravel(cells[len(panels) :]):
        unused_panel.remove()
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure


def draw_yield_contours(
    isotopes: Sequence[str],
    joint: YieldEstimate,
    separate: Sequence[YieldEstimate],
    *,
    model: YieldEstimate,
    truth: Array | None,
    title: str,
) -> Figure:
    """Draw the 68% and 95% regions of the yields of two `isotopes`, for each dataset and for all."""
    figure, panel = create_figure(size=(6.4, 5.6 + 0.1 * len(separate)))
    model_sigma = np.sqrt(np.diag(model.covariance))
    corners = [model.value - model_sigma, model.value + model_sigma, *([] if truth is None else [truth])]
    for estimate in (joint, *separate):
        corners += _compute_visible_corners(estimate, joint)
    low, high = np.min(corners, axis=0), np.max(corners, axis=0)
    x, y = np.linspace(low - 0.06 * (high - low), high + 0.06 * (high - low), CONTOUR_GRID_SIZE).T
    grid = np.stack(np.meshgrid(x, y), axis=-1)

    def compute_delta_chi2(estimate: YieldEstimate) -> Array:
        return np.vecdot((grid - estimate.value) @ np.linalg.inv(estimate.covariance), grid - estimate.value)

    levels = DELTA_CHI2_68, DELTA_CHI2_95
    panel.contourf(x, y, compute_delta_chi2(joint), (0, *levels), colors=("0.6", "0.85"))
    panel.plot(*joint.value, "k+")
    handles: list = [Patch(color="0.6", label=joint.label)]
    dataset_style_indices = [index for index, colour in enumerate(COLOURS) if colour != "#000000"]
    for index, estimate in enumerate(separate):
        repeat, style_index = divmod(index, len(dataset_style_indices))
        colour = COLOURS[dataset_style_indices[style_index]]
        dashes = get_line_style(style_index + repeat)["linestyle"]
        contour_style = {"colors": colour, "linestyles": [dashes], "linewidths": (1.8, 0.8)}
        panel.contour(x, y, compute_delta_chi2(estimate), levels, **contour_style)
        handles.append(Line2D([], [], color=colour, linestyle=dashes, label=format_label(estimate.label)))
    model_style = {"color": "black", "marker": "s", "markersize": 4, "linestyle": "", "linewidth": 0.8}
    handles.append(panel.errorbar(*model.value, *model_sigma[::-1], label=model.label, **model_style))
    if truth is not None:
        handles += panel.plot(*truth, "*", color="black", fillstyle="none", markersize=11, label="Truth")
    x_label, y_label = (format_label(f"{isotope} IBD yield (1e-43 cm²/fission)") for isotope in isotopes)
    panel.set(xlabel=x_label, ylabel=y_label, xlim=x[[0, -1]], ylim=y[[0, -1]])
    panel.set_title(format_label(title), fontsize="medium")
    figure.legend(handles=handles, loc="outside upper center", ncols=3, frameon=False)
    return figure


def _draw_data_series(panel: Any, data: DataPanel, divisor: Array) -> None:
    """Draw the data, the fit and the flux model of `data`, each divided by `divisor` [bin]."""
    # A table may omit bins, so each line has a NaN between bins that are not adjacent.
    gap = np.where(np.append(data.low[1:] > data.high[:-1], True), np.nan, 1)
    x = np.column_stack([data.low, data.high, data.high]).ravel()
    for label, values, style in (
        ("Joint fit", data.fitted, get_line_style(0) | {"linewidth": 1.3}),
        ("Flux model", data.model, get_line_style(2) | {"linewidth": 1.0}),
    ):
        y = values / divisor
        panel.plot(x, np.column_stack([y, y, y * gap]).ravel(), label=label, **style)
    marker_style = get_marker_style(4) | {"marker": "o", "markersize": 2.5, "linewidth": 0.8}
    centres = (data.low + data.high) / 2
    panel.errorbar(centres, data.measured / divisor, data.error / divisor, label="Data", **marker_style)
    panel.set_xlim(data.low[0], data.high[-1])
    if not data.is_spectrum:
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, steps=(1, 2, 5, 10)))


def _compute_visible_corners(estimate: YieldEstimate, joint: YieldEstimate) -> list[Array]:
    """Return two corners of the box that shows the 95% region of `estimate`, or its part nearest `joint`."""
    variances, directions = np.linalg.eigh(estimate.covariance)
    joint_variances = np.vecdot(directions.T @ joint.covariance, directions.T)
    is_unbounded = variances > MAX_CONTOUR_LENGTH_RATIO**2 * np.linalg.eigvalsh(joint.covariance).max()
    centre = directions @ np.where(is_unbounded, joint.value @ directions, estimate.value @ directions)
    half_widths = np.sqrt(DELTA_CHI2_95 * directions**2 @ np.where(is_unbounded, joint_variances, variances))
    return [centre - half_widths, centre + half_widths]
