"""A confidence region on a grid, and the two constructions that need no toys."""

from dataclasses import dataclass
from math import nan

import numpy as np
from scipy import special

from nuctl.arrays import Array
from nuctl.inference.conditional import Grid
from nuctl.inference.expansion import FittedPoints

MIN_P_VALUE = 1e-300
MIN_ASIMOV_CHI2 = 1e-4  # the precision of a fit; below it, a point cannot be distinguished from the null


@dataclass(frozen=True, eq=False)
class Region:
    """The test of each point of a grid. The arrays are flat, in the order of the grid.

    Attributes:
        method: "wilks", "cls" or "feldman-cousins".
        confidence_level: A point is inside the region if its `p_value` is above 1 minus this.
        p_value: The p-value of each point, or its CLs.
        margin: Positive inside the region, and roughly linear across its boundary, for interpolation.
        p_error: The Monte Carlo error of `p_value`; NaN where that is an upper bound, and no toy was needed.
        toy_count: The number of toys at each point.
        critical_delta_chi2: The largest Δχ² from the grid's minimum that is inside, where toys give it.
        null_p_value: The p-value of the null hypothesis, from toys.
        null_p_error: Its Monte Carlo error.
        null_toy_count: The number of its toys.
    """

    method: str
    confidence_level: float
    p_value: Array
    margin: Array
    p_error: Array | None = None
    toy_count: Array | None = None
    critical_delta_chi2: Array | None = None
    null_p_value: float | None = None
    null_p_error: float | None = None
    null_toy_count: int | None = None

    def compute_limits(self, grid: Grid, name: str) -> Array:
        """Return the lowest and highest value of `name` in the region, as [2, ...] over the other axes.

        A limit is NaN where the region is empty or reaches the end of the axis.
        """
        margins = np.moveaxis(self.margin.reshape(grid.shape), grid.names.index(name), -1)
        values = grid.axes[name]
        return np.array(
            [
                np.apply_along_axis(_interpolate_first_crossing, -1, margins[..., order], values[order])
                for order in (slice(None), slice(None, None, -1))
            ]
        )


def build_wilks_region(delta_chi2: Array, confidence_level: float) -> Region:
    """Return the region in which `delta_chi2` has a χ² distribution with one degree of freedom per axis."""
    statistics = delta_chi2.ravel().clip(min=0)
    critical_value = special.chdtri(delta_chi2.ndim, 1 - confidence_level)
    p_values = special.chdtrc(delta_chi2.ndim, statistics)
    return Region("wilks", confidence_level, p_values, critical_value**0.5 - statistics**0.5)


def build_cls_region(points: FittedPoints, confidence_level: float) -> Region:
    """Return the points that the Gaussian CLs method does not exclude (Qian et al., NIM A 827, 63).

    T = χ²(point) - χ²(null) is taken as normal under either hypothesis, with its value on that hypothesis's
    Asimov data as its mean, and 4 times the magnitude of that as its variance.
    """
    null_point, statistics = points.expand_point(-1), points.delta_chi2[:-1] - points.delta_chi2[-1]
    asimov_chi2 = [
        (point.refit_chi2(null_point.mean), null_point.refit_chi2(point.mean))
        for point in map(points.expand_point, range(len(points.grid)))
    ]
    null_mean, point_mean = (np.maximum(asimov_chi2, MIN_ASIMOV_CHI2) * [1, -1]).T
    log_null_tail, log_point_tail = (
        special.log_ndtr((mean - statistics) / (2 * abs(mean) ** 0.5)) for mean in (null_mean, point_mean)
    )
    log_cls = (log_point_tail - log_null_tail).clip(max=-1e-12)
    margin = special.ndtri_exp(log_cls) - special.ndtri(1 - confidence_level)
    return Region("cls", confidence_level, np.exp(log_cls), margin)


def _interpolate_first_crossing(margins: Array, values: Array) -> float:
    """Return the value at which `margins` first become positive."""
    if not (index := int(np.argmax(margins > 0))):
        return nan
    return float(np.interp(0, margins[index - 1 : index + 1], values[index - 1 : index + 1]))
