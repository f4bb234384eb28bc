"""Scans of a profile likelihood over a grid, and the search for its global minimum by such scans."""

from collections.abc import Iterator, Sequence

import numpy as np

from nuctl.arrays import Array
from nuctl.inference.conditional import Grid
from nuctl.inference.profile import FIT_TOLERANCE, ProfileLikelihood, ProfilePoint

SCAN_TOLERANCE = 0.02
SEARCH_TOLERANCE = 1.0
# Beyond MAX_MINIMUM_DELTA_CHI2 no contour depends on χ², so the tolerance grows by this fraction of the rest.
RELATIVE_TOLERANCE = 0.05
# Local minima are kept up to this Δχ², which is just above 3σ for two parameters.
MAX_MINIMUM_DELTA_CHI2 = 12.0
MAX_MINIMUM_COUNT = 10


def find_minima(profile: ProfileLikelihood, start: ProfilePoint) -> list[ProfilePoint]:
    """Return the global minimum, followed by the local minima within MAX_MINIMUM_DELTA_CHI2 of it.

    Each parameter with `search_values` is scanned in turn with the others refitted, until no scan finds a
    lower minimum.
    """
    minima = [profile.minimize_locally(start)]
    search_axes = _get_search_axes(profile)
    pending_names = list(search_axes)
    while pending_names:
        name, best = pending_names.pop(0), minima[0]
        candidates = _find_candidates(profile, Grid({name: search_axes[name]}), best)
        minima = select_minima(profile, [*minima, *map(profile.minimize_locally, candidates)])
        if minima[0].chi2 < best.chi2 - SCAN_TOLERANCE:
            pending_names = [other_name for other_name in search_axes if other_name != name]
    return minima


def select_minima(profile: ProfileLikelihood, points: Sequence[ProfilePoint]) -> list[ProfilePoint]:
    """Return the lowest `points` by increasing χ², omitting those within a search step of a lower one."""
    points, axes = sorted(points, key=lambda point: point.chi2), _get_search_axes(profile).items()
    minima, positions = list[ProfilePoint](), list[Array]()
    for point in points:
        position = np.array([np.interp(point.theta[name], axis, range(len(axis))) for name, axis in axes])
        is_distinct = all((abs(position - other) > 1).any() for other in positions)
        if is_distinct and point.chi2 < points[0].chi2 + MAX_MINIMUM_DELTA_CHI2:
            minima.append(point)
            positions.append(position)
    return minima[:MAX_MINIMUM_COUNT]


def scan_grid(
    profile: ProfileLikelihood, grid: Grid, minima: Sequence[ProfilePoint], tolerance: float = SCAN_TOLERANCE
) -> list[ProfilePoint]:
    """Return the fit at each point of `grid`, in the order of the flat index.

    The other parameters are followed outwards from each of `minima`: from the lowest over the whole grid, and
    from the others as far as they can affect a contour.
    """
    # The fits change smoothly along an axis without several minima, so that one varies fastest.
    smooth_names = {parameter.name for parameter in profile.parameters if parameter.search_values is None}
    axes = sorted(grid.axes.items(), key=lambda axis: axis[0] in smooth_names)
    profile = profile.fix_parameters(*grid.names)
    best, *others = select_minima(profile, minima)

    def choose_tolerance(point: ProfilePoint) -> float:
        return tolerance + RELATIVE_TOLERANCE * max(point.chi2 - best.chi2 - MAX_MINIMUM_DELTA_CHI2, 0)

    def fit_neighbour(start: ProfilePoint) -> ProfilePoint:
        fit = profile.minimize_locally(start, choose_tolerance(start))
        is_precise = choose_tolerance(start) < 2 * choose_tolerance(fit)
        return fit if is_precise else fit_neighbour(fit)

    def sweep_axes(depth: int, start: ProfilePoint, max_chi2: float) -> Iterator[ProfilePoint]:
        """Yield the fits over `axes[depth:]`, outwards from `start` until χ² exceeds `max_chi2`."""
        if depth == len(axes):
            yield fit_neighbour(start)
            return
        name, values = axes[depth]
        nearest_index = int(abs(values - start.theta[name]).argmin())
        for branch in (values[nearest_index:], values[:nearest_index][::-1]):
            previous, neighbour = start, start
            for value in branch.tolist():
                row_start = neighbour._replace(theta={**neighbour.theta, name: value})
                if name in smooth_names and depth == len(axes) - 1 and previous is not start:
                    row_start = profile.extrapolate_fits(previous, neighbour, name, value)
                row = list(sweep_axes(depth + 1, row_start, max_chi2))
                yield from row
                previous, neighbour = neighbour, min(row, key=lambda fit: fit.chi2)
                if neighbour.chi2 > max_chi2:
                    break

    fits: dict[tuple[float, ...], ProfilePoint] = {}
    for start in (best, *others):
        for fit in sweep_axes(0, start, np.inf if start is best else best.chi2 + MAX_MINIMUM_DELTA_CHI2):
            coordinates = tuple(fit.theta[name] for name in grid.names)
            if coordinates not in fits or fit.chi2 < fits[coordinates].chi2:
                # Keep one covariance and no step, to bound the memory.
                fits[coordinates] = ProfilePoint(fit.theta, fit.parameters, fit.chi2, best.covariance)
    return [fits[tuple(theta.values())] for theta in grid]


def _find_candidates(profile: ProfileLikelihood, grid: Grid, start: ProfilePoint) -> list[ProfilePoint]:
    """Return the lowest local minima of the profile χ² on the one-dimensional `grid`, ends included."""
    fits = scan_grid(profile, grid, [start], SEARCH_TOLERANCE)
    padded_chi2 = np.pad([fit.chi2 for fit in fits], 1, mode="edge")
    previous, chi2, following = padded_chi2[:-2], padded_chi2[1:-1], padded_chi2[2:]
    depths = np.minimum(previous, following) - chi2
    depths[[0, -1]] += 2 * FIT_TOLERANCE
    depths[chi2.argmin()] = np.inf
    # The vertex of a parabola through three points is at most this far below the middle one.
    estimates = chi2 - abs(previous - following) / 8
    indices = np.flatnonzero((depths > FIT_TOLERANCE) & (estimates < chi2.min() + MAX_MINIMUM_DELTA_CHI2))
    return [fits[index] for index in sorted(indices, key=estimates.__getitem__)[:MAX_MINIMUM_COUNT]]


def _get_search_axes(profile: ProfileLikelihood) -> dict[str, Array]:
    return {
        parameter.name: parameter.search_values
        for parameter in profile.varied_parameters
        if parameter.search_values is not None
    }
