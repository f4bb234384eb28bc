"""How the confidence region of a scan is stored and shown."""

from typing import Any

import numpy as np

from nuctl.analyses.oscillation.parameters import STERILE_ANGLE, STERILE_NAMES, STERILE_SPLITTING
from nuctl.analyses.oscillation.scan import trace_contour
from nuctl.arrays import Array
from nuctl.formats.display import Rows
from nuctl.formats.hdf5 import ArraySpec
from nuctl.formats.records import RecordLayout
from nuctl.inference.conditional import Grid
from nuctl.inference.regions import Region

METHOD_LABELS = {"wilks": "Wilks", "cls": "CLs", "feldman-cousins": "Feldman-Cousins"}
MAX_LISTED_LIMITS = 8

_TOY_ENTRIES = {
    "p_error": ArraySpec("grid_point", "1", "Its Monte Carlo error; NaN for an upper bound", finite=False),
    "toy_count": ArraySpec("grid_point", "1", "Number of toys"),
    "critical_delta_chi2": ArraySpec(
        "grid_point", "1", "Their quantile of Δχ² from the grid's minimum; NaN without toys", finite=False
    ),
    "null_p_value": ArraySpec("", "1", "p-value of no sterile neutrino"),
    "null_p_error": ArraySpec("", "1", "Its Monte Carlo error"),
    "null_toy_count": ArraySpec("", "1", "Number of its toys"),
}
REGION_LAYOUT = RecordLayout(
    Region,
    {
        "region/method": ArraySpec("", "text", "wilks, cls or feldman-cousins"),
        "region/confidence_level": ArraySpec("", "1", "Confidence level of the region"),
        "region/margin": ArraySpec("grid_point", "1", "Positive inside the region; its zero is the contour"),
        "region/p_value": ArraySpec("grid_point", "1", "p-value of each point, or its CLs"),
        **{f"region/{name}": entry._replace(optional=True) for name, entry in _TOY_ENTRIES.items()},
    },
)


def format_region_label(method: str, confidence_level: float) -> str:
    """Return a label such as "95% (Wilks)"."""
    return f"{100 * confidence_level:.4g}% ({METHOD_LABELS[method]})"


def trace_region(region: Region, grid: Grid) -> list[Array]:
    """Return the boundary of `region`, as `trace_contour` does."""
    return trace_contour(grid, -region.margin.reshape(grid.shape))


def list_region_columns(region: Region) -> dict[str, Array]:
    """Return the arrays of `region` that have one value for each grid point."""
    arrays = {name: getattr(region, name) for name in ("p_value", *_TOY_ENTRIES)}
    return {"inside": region.margin > 0} | {name: array for name, array in arrays.items() if np.ndim(array)}


def summarize_region(region: Region, grid: Grid) -> dict[str, Any]:
    """Return the values of `region` for JSON, with its maps in the shape of `grid`."""
    null_names = ("null_p_value", "null_p_error", "null_toy_count")
    return {
        **{name: getattr(region, name) for name in ("method", "confidence_level", *null_names)},
        **{name: values.reshape(grid.shape) for name, values in list_region_columns(region).items()},
        "contour": trace_region(region, grid),
        "limits": {
            name: dict(zip(("lower", "upper"), region.compute_limits(grid, name), strict=True))
            for name in grid.names
        },
    }


def format_region(region: Region, grid: Grid) -> Rows:
    """Return the table of `region`: the null's p-value, the toys, and the interval or some limits."""
    rows = [["Quantity", "Value"], ["Region", format_region_label(region.method, region.confidence_level)]]
    rows.append(["Grid points inside", f"{np.count_nonzero(region.margin > 0):,} of {len(grid):,}"])
    if region.toy_count is not None:
        rows.append(["Toys", f"{region.toy_count.sum():,}, up to {region.toy_count.max():,} at a point"])
    if region.null_p_value is not None:
        text = f"{region.null_p_value:.3g} ± {region.null_p_error:.1g}, from {region.null_toy_count:,} toys"
        rows.append([f"No sterile neutrino ({' × '.join(map(str, grid.shape))} grid)", f"p = {text}"])
    if len(grid.shape) == 1:
        intervals = ("{:.4g} to {:.4g}".format(*ends.ravel()) for ends in trace_region(region, grid))
        rows.append(["Interval, within the grid", ", ".join(intervals) or "none"])
    elif set(grid.names) == set(STERILE_NAMES):
        splittings, limits = grid.axes[STERILE_SPLITTING], region.compute_limits(grid, STERILE_ANGLE)
        is_allowed = (region.margin.reshape(grid.shape) > 0).any(axis=grid.names.index(STERILE_ANGLE))
        allowed_indices = np.flatnonzero(is_allowed)
        for index in allowed_indices[:: len(allowed_indices) // (MAX_LISTED_LIMITS + 1) + 1]:
            ends = zip(("above", "below"), limits[:, index], strict=True)
            text = ", ".join(f"{word} {limit:.3g}" for word, limit in ends if np.isfinite(limit))
            rows.append([f"{STERILE_ANGLE} at {splittings[index]:.4g} eV²", text or "no limit in the grid"])
    return rows
