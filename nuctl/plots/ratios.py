"""A vertical axis that resolves the precise points of a panel without clipping the others."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from nuctl.arrays import Array

CENTRAL_YIELD_FRACTION = 0.97
PADDING_FRACTION = 0.08  # of a range, on each side
# An axis stays linear if its full range is at most this multiple of the central range.
MAX_LINEAR_RANGE_RATIO = 2.0
TICK_STEPS = (1, 2, 5, 10)
MARGIN_HEIGHT = 0.22  # of a compressed margin, relative to the central range


def select_central_bins(bin_yields: Array) -> Array:
    """Return the mask of the bins that contain the central CENTRAL_YIELD_FRACTION of `bin_yields`."""
    upper_cdf = bin_yields.cumsum() / bin_yields.sum()
    lower_cdf = upper_cdf - bin_yields / bin_yields.sum()
    return (upper_cdf > (1 - CENTRAL_YIELD_FRACTION) / 2) & (lower_cdf < (1 + CENTRAL_YIELD_FRACTION) / 2)


def set_unclipped_limits(panel: Axes, values: Array, is_central: Array) -> None:
    """Set the vertical axis of `panel` to contain all `values` [..., bin].

    The axis is linear over the values in the bins `is_central`. If the others extend far beyond them, they
    are drawn in a compressed margin, which is shaded and has its own tick.
    """
    low, high = _pad_range(values[..., is_central])
    minimum, maximum = _pad_range(values)
    if maximum - minimum <= MAX_LINEAR_RANGE_RATIO * (high - low):
        panel.set_ylim(minimum, maximum)
        panel.yaxis.set_major_locator(MaxNLocator(7, steps=TICK_STEPS))
        return
    margin = MARGIN_HEIGHT * (high - low)
    # Each margin's slope is 1 if its values fit without compression.
    bottom, top = min(np.nanmin(values), low), max(np.nanmax(values), high)
    bottom, top = bottom - 0.25 * (low - bottom), top + 0.25 * (top - high)
    low_slope, high_slope = margin / max(low - bottom, margin), margin / max(top - high, margin)

    def rescale_margins(y: Array, low_factor: float, high_factor: float) -> Array:
        below, above = np.minimum(y - low, 0), np.maximum(y - high, 0)
        return np.clip(y, low, high) + low_factor * below + high_factor * above

    panel.set_yscale(
        "function",
        functions=(
            lambda y: rescale_margins(y, low_slope, high_slope),
            lambda y: rescale_margins(y, 1 / low_slope, 1 / high_slope),
        ),
    )
    ticks = _list_ticks(low, high, 6)
    for boundary, limit, slope in ((low, bottom, low_slope), (high, top, high_slope)):
        if slope < 1:
            panel.axhspan(boundary, limit, color="black", alpha=0.07, linewidth=0, zorder=0)
            label_style: dict[str, Any] = {"fontsize": 7, "color": "0.35", "ha": "center", "va": "center"}
            panel.text(
                0.4,
                (boundary + limit) / 2,
                "compressed scale",
                transform=panel.get_yaxis_transform(),
                **label_style,
            )
            outer_low, outer_high = sorted([boundary + 0.55 * (limit - boundary), limit])
            ticks.append(_list_ticks(outer_low, outer_high, 2)[0 if limit < boundary else -1])
    panel.set_yticks(ticks, [f"{tick:zg}".replace("-", "−") for tick in np.round(ticks, 12)])
    panel.set_ylim(bottom, top)


def _pad_range(values: Array) -> tuple[float, float]:
    low, high = np.nanmin(values), np.nanmax(values)
    padding = PADDING_FRACTION * (high - low) or 0.01
    return low - padding, high + padding


def _list_ticks(low: float, high: float, max_interval_count: int) -> list[float]:
    """Return round values from `low` to `high`."""
    locator = MaxNLocator(max_interval_count, steps=TICK_STEPS, min_n_ticks=max(max_interval_count - 2, 1))
    return [tick for tick in locator.tick_values(low, high) if low <= tick <= high]
