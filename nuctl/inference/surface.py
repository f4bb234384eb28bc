"""The profile χ² at every point of a grid, as a function of the data that a few matrix products evaluate.

Each point contributes a `PointExpansion`. Their matrices M are nearly linearly dependent, so dᵀ M d is
evaluated at a few skeleton points and interpolated to the others, by a QR decomposition with pivoting.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import chain

import numpy as np
from scipy import linalg

from nuctl.arrays import Array
from nuctl.inference.conditional import Grid
from nuctl.inference.expansion import FittedPoints, PointExpansion
from nuctl.statistics.streams import StreamPurpose, create_rng

PROBE_COUNT = 320  # random data on which the interpolation is fitted; it uses at most half as many points
INTERPOLATION_TOLERANCE = 0.03  # rms error of χ² on the probes, at the worst point
BASIS_TOLERANCE = 3e-4  # the largest singular value that the basis of features omits
SLOPE_TOLERANCE_FACTOR = 10  # χ² is linear in the slopes, so they need less precision than the factors of M
# A point at a distance r from the truth is the minimum of a toy that fluctuates by r/2 standard deviations.
MAX_CANDIDATE_DISTANCE = 12.0


@dataclass(frozen=True, eq=False)
class ProfileSurface:
    """Scans flat vectors of observed values over the candidates: the points that can be a toy's minimum.

    Attributes:
        candidates: The index of each candidate among the points, in increasing order.
        neighbours: The columns on both sides of each candidate, [candidate, axis, 2]. They are its own
            if the minimum is not interpolated along the axis.
        neighbour_steps: Their coordinates relative to the candidate, scaled so that the first is -1.
        observed: The measured values, [value].
        projection: The map from the difference to `observed` to the features, [value, feature].
        factors: The factors of M of all skeleton points, [feature, factor].
        factor_signs: ±1 where a factor belongs to a skeleton point, and 0 elsewhere, [factor, skeleton].
        coefficients: χ² per unit of 1, the features and the skeleton's dᵀ M d, [input, candidate].
    """

    candidates: Array
    neighbours: Array
    neighbour_steps: Array
    observed: Array
    projection: Array
    factors: Array
    factor_signs: Array
    coefficients: Array

    def compute_chi2(self, values: Array) -> Array:
        """Return the profile χ² [toy, candidate] of `values` [toy, value], up to a constant for each toy."""
        return self._scan_features(self._compute_features(values))

    def compute_delta_chi2(self, values: Array, point_index: int) -> Array:
        """Return χ² at the candidate `point_index` minus its minimum over all points, for each toy."""
        chi2 = self.compute_chi2(values)
        return chi2[:, self.get_column(point_index)] - self.find_minima(chi2)

    def find_minima(self, chi2: Array) -> Array:
        """Return the minimum of each row of `chi2`, with a parabola through `neighbours` along each axis."""
        rows, columns = np.arange(len(chi2)), chi2.argmin(axis=1)
        lowest = chi2[rows, columns]
        steps = self.neighbour_steps[columns].T
        slopes = (chi2[rows, self.neighbours[columns].T] - lowest) / steps
        curvatures = (slopes[1] - slopes[0]) / (steps[1] - steps[0])
        return lowest - ((slopes[1] - curvatures * steps[1]) ** 2 / (4 * curvatures + 1e-9)).sum(axis=0)

    def compute_gradients(self, values: Array) -> Array:
        """Return the gradient [candidate, value] of `compute_chi2` at `values` [value]."""
        features = self._compute_features(values[None])
        steps = np.eye(features.size, dtype=np.float32)
        # A central difference of a quadratic function is exact.
        differences = self._scan_features(features + steps) - self._scan_features(features - steps)
        return (self.projection @ differences).T / 2

    def get_column(self, point_index: int) -> int:
        """Return the column of the candidate `point_index` in the result of `compute_chi2`."""
        return int(np.searchsorted(self.candidates, point_index))

    def _compute_features(self, values: Array) -> Array:
        return (values - self.observed) @ self.projection

    def _scan_features(self, features: Array) -> Array:
        quadratic_forms = np.square(features @ self.factors) @ self.factor_signs
        return np.hstack([np.ones_like(features[:, :1]), features, quadratic_forms]) @ self.coefficients


def build_surface(
    points: FittedPoints, tested_points: Array, interpolated_names: Collection[str]
) -> tuple[ProfileSurface, Array]:
    """Return the surface for toys at the indices `tested_points`, and their means [tested point, value].

    A toy's minimum may lie between the grid points along the axes `interpolated_names`.
    """
    reference, sigma = points.best_point, np.sqrt(points.best_point.variance)
    max_delta_chi2 = max(points.delta_chi2[tested_points].max(), 1)
    candidates = np.flatnonzero(points.delta_chi2**0.5 < max_delta_chi2**0.5 + MAX_CANDIDATE_DISTANCE)
    # A toy and the measured data fluctuate independently, so their difference has twice the variance.
    normals = create_rng(0, StreamPurpose.START).standard_normal((PROBE_COUNT, len(sigma)))
    probes = np.sqrt(2) * sigma * normals

    slopes, forms = (
        np.empty((len(candidates), len(sigma)), np.float32),
        np.empty((len(candidates), PROBE_COUNT)),
    )
    means = []
    for row, point in enumerate(map(points.expand_point, candidates.tolist())):
        slopes[row], forms[row] = (
            sigma * (point.slope - reference.slope),
            point.compute_quadratic_forms(probes),
        )
        if candidates[row] in tested_points:
            means.append(point.mean.astype(np.float32))

    # Points far from the data need less precision, since they are seldom a toy's minimum.
    tolerance_factors = np.maximum(points.delta_chi2[candidates] / max_delta_chi2, 1)[:, None]
    skeleton, weights = _select_skeleton(
        (forms - reference.compute_quadratic_forms(probes)) / tolerance_factors
    )
    weights *= tolerance_factors.T / tolerance_factors[skeleton]
    basis = np.zeros((len(sigma), 0))
    for rows in np.array_split(slopes / tolerance_factors, len(slopes) // PROBE_COUNT + 1):
        basis = _extend_basis(basis, rows.T / SLOPE_TOLERANCE_FACTOR)
    basis, factors, signs = _collect_factors(
        chain([reference], map(points.expand_point, candidates[skeleton])), basis, sigma
    )
    coefficients = np.vstack(
        [points.delta_chi2[candidates], (slopes @ basis).T, -weights.sum(axis=0), weights]
    )
    arrays = (reference.observed, basis / sigma[:, None], factors, signs, coefficients)
    neighbours = _list_neighbours(points.grid, candidates, interpolated_names)
    surface = ProfileSurface(candidates, *neighbours, *(array.astype(np.float32, "C") for array in arrays))
    return surface, np.array(means)


def _list_neighbours(
    grid: Grid, candidates: Array, interpolated_names: Collection[str]
) -> tuple[Array, Array]:
    """Return the `neighbours` and `neighbour_steps` of `candidates`. One that lacks either side has none."""
    columns = np.full(len(grid) + 1, -1)
    columns[candidates] = np.arange(len(candidates))
    neighbours = np.tile(columns[:, None, None], (1, len(grid.shape), 2))
    steps = np.full(neighbours.shape, [-1, 1], np.float32)
    for name in interpolated_names:
        axis, spacings = grid.names.index(name), np.diff(grid.axes[name])
        indices = np.moveaxis(np.arange(len(grid)).reshape(grid.shape), axis, -1)
        pairs = columns[np.stack([indices[..., :-2], indices[..., 2:]], axis=-1)]
        is_complete, inner_indices = (pairs >= 0).all(axis=-1), indices[..., 1:-1]
        neighbours[inner_indices[is_complete], axis] = pairs[is_complete]
        steps[inner_indices, axis, 1] = spacings[1:] / spacings[:-1]
    return neighbours[candidates], steps[candidates]


def _collect_factors(
    points: Iterable[PointExpansion], basis: Array, sigma: Array
) -> tuple[Array, Array, Array]:
    """Extend `basis` to span the factors of `points`. Return it, the factors in it, and their signs."""
    factors, signs = [], []
    for point in points:
        factor, factor_signs = point.compute_factors()
        basis = _extend_basis(basis, factor := sigma[:, None] * factor)
        factors.append(basis.T @ factor)
        signs.append(factor_signs[:, None])
    padded_factors = [np.pad(factor, [(0, basis.shape[1] - len(factor)), (0, 0)]) for factor in factors]
    return basis, np.hstack(padded_factors), linalg.block_diag(*signs)


def _select_skeleton(forms: Array) -> tuple[Array, Array]:
    """Return the rows of `forms` [point, probe] that span all rows, and the weights [skeleton, point]."""
    triangle, order = linalg.qr(forms.T, mode="r", pivoting=True)
    rms_errors = abs(np.diag(triangle)) / np.sqrt(PROBE_COUNT)
    rank = min(np.count_nonzero(rms_errors > INTERPOLATION_TOLERANCE), PROBE_COUNT // 2)
    weights = linalg.solve_triangular(triangle[:rank, :rank], triangle[:rank])
    return order[:rank], weights[:, np.argsort(order)]


def _extend_basis(basis: Array, vectors: Array) -> Array:
    """Return the orthonormal columns of `basis`, followed by those that it lacks to span `vectors`."""
    residuals = vectors - basis @ (basis.T @ vectors)
    eigenvalues, eigenvectors = np.linalg.eigh(residuals.T @ residuals)
    directions = residuals @ eigenvectors[:, eigenvalues > BASIS_TOLERANCE**2]
    return np.hstack([basis, np.linalg.qr(directions - basis @ (basis.T @ directions))[0]])
