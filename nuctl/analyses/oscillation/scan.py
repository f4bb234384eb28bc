"""A Δχ² map over one or two mixing parameters, and its contours."""

from dataclasses import dataclass
from typing import Any

import contourpy
import numpy as np

from nuctl.arrays import Array
from nuctl.formats.hdf5 import ArraySpec
from nuctl.formats.records import RecordLayout
from nuctl.inference.conditional import Grid

CONFIDENCE_LEVELS = (0.6827, 0.95, 0.9973)


@dataclass(frozen=True, eq=False)
class Scan:
    """The profile Δχ² on a grid, relative to the best fit. See `SCAN_LAYOUT`."""

    names: Array
    first_axis: Array
    second_axis: Array | None
    flat_delta_chi2: Array

    @property
    def grid(self) -> Grid:
        axes = [axis for axis in (self.first_axis, self.second_axis) if axis is not None]
        return Grid(dict(zip(self.names.tolist(), axes, strict=True)))

    @property
    def delta_chi2(self) -> Array:
        """Δχ² in the shape of `grid`."""
        return self.flat_delta_chi2.reshape(self.grid.shape)

    @property
    def best_theta(self) -> dict[str, float]:
        """The grid point with the lowest χ²."""
        return self.grid.get_theta(int(self.flat_delta_chi2.argmin()))

    def trace_wilks_contours(self) -> dict[float, list[Array]]:
        """Return the result of `trace_contour` for each of CONFIDENCE_LEVELS, by Wilks' theorem."""
        from scipy.special import chdtri  # slow to import

        deviations = np.sqrt(self.delta_chi2.clip(min=0))  # linear in the parameters, for a parabola
        return {
            level: trace_contour(self.grid, deviations - np.sqrt(chdtri(len(self.names), 1 - level)))
            for level in CONFIDENCE_LEVELS
        }

    def to_columns(self) -> dict[str, Array]:
        """Return one row for each grid point."""
        coordinates = np.meshgrid(*self.grid.axes.values(), indexing="ij")
        columns = {name: values.ravel() for name, values in zip(self.grid.names, coordinates, strict=True)}
        return columns | {"delta_chi2": self.flat_delta_chi2}

    def to_json_dict(self) -> dict[str, Any]:
        """Return the axes, the map and the contours as built-in types."""
        return {
            "axes": {name: values.tolist() for name, values in self.grid.axes.items()},
            "delta_chi2": self.delta_chi2.tolist(),
            "best": self.best_theta,
            "wilks_contours": [
                {"confidence_level": level, "lines": [line.tolist() for line in lines]}
                for level, lines in self.trace_wilks_contours().items()
            ],
        }


SCAN_LAYOUT = RecordLayout(
    Scan,
    {
        "scan/names": ArraySpec("scanned", "text", "The scanned parameters"),
        "scan/first_axis": ArraySpec("first_axis", "1, or eV²", "Values of the first one"),
        "scan/second_axis": ArraySpec("second_axis", "1, or eV²", "Values of the second one", optional=True),
        "scan/delta_chi2": ArraySpec(
            "grid_point",
            "1",
            "χ² minus that of the best fit; the last axis varies fastest",
            field="flat_delta_chi2",
        ),
    },
)


def trace_contour(grid: Grid, excess: Array) -> list[Array]:
    """Return the boundary of the region where `excess`, in the shape of `grid`, is negative.

    In two dimensions it is a list of lines [vertex, axis]. In one, each item is an interval [end, axis],
    which may stop at an end of the grid.
    """
    if len(grid.shape) == 2:
        index_lines: Any = contourpy.contour_generator(z=excess.T).lines(0)
    else:
        crossings = np.flatnonzero(np.diff(excess < 0))
        ends = crossings + excess[crossings] / (excess[crossings] - excess[crossings + 1])
        grid_ends = np.array([0, len(excess) - 1])
        index_lines = np.sort([*ends, *grid_ends[excess[grid_ends] < 0]]).reshape(-1, 2, 1)
    return [
        np.transpose(
            [
                np.interp(indices, range(len(axis)), axis)
                for indices, axis in zip(line.T, grid.axes.values(), strict=True)
            ]
        )
        for line in index_lines
    ]
