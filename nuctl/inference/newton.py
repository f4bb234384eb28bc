"""Minimization of χ² by Newton's method on the Fisher information, with L-BFGS corrections."""

from collections import deque
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.inference.likelihood import FitBatch, Likelihood, TermValues, invert_information, select_rows
from nuctl.inference.parameters import ParameterLayout

UNCORRECTED_STEPS = 3  # enough for most fits; later steps get the L-BFGS correction
LBFGS_HISTORY_LENGTH = 15
MAX_STEPS = 40
MAX_LINE_SEARCH_STEPS = 500
MAX_HALVINGS = 20
MAX_RELATIVE_ERROR = 1e3  # relative to `ParameterBlock.scale`; above it, a parameter is undetermined


class UndeterminedParameterError(InputError):
    """The data and priors leave a parameter undetermined. `index` is its multi-index in its block."""

    block_name: str
    index: tuple[int, ...]


class NewtonStep(NamedTuple):
    """One Newton step, with the matrices that it was computed from."""

    displacement: Array  # [parameter]; add it to the starting point
    information: Array
    covariance: Array
    has_information: Array  # [parameter]; where False, the displacement and the covariance are 0


class NewtonFitter[LikelihoodT: Likelihood]:
    """Fits datasets with minima near `expansion_point`. All share its Hessian: a step costs one gradient."""

    def __init__(
        self, likelihood: LikelihoodT, expansion_point: Array, covariance: Array | None = None
    ) -> None:
        """Invert the information at `expansion_point`, unless its inverse is passed as `covariance`."""
        self.likelihood, self.expansion_point = likelihood, expansion_point
        if covariance is None:
            covariance = _compute_covariance(self.information, likelihood.layout)
        self.covariance = covariance
        self.tolerance = compute_tolerance(covariance, likelihood.layout)
        self._expected = likelihood.float32.compute_expected(expansion_point[None].astype(np.float32))
        self._covariance32 = covariance.astype(np.float32)

    @cached_property
    def information(self) -> Array:
        return self.likelihood.compute_information(self.expansion_point)

    def compute_linear_response(self, observed: TermValues) -> Array:
        """Return the first step from `expansion_point`: the component of a fit that is linear in the data."""
        return self.compute_step(self.likelihood.float32.compute_gradient(observed, self._expected))

    def compute_step(self, gradient: Array) -> Array:
        """Return the Newton step for `gradient` [toy, parameter], in single precision."""
        return -gradient @ self._covariance32

    def fit_batch(self, observed: TermValues) -> FitBatch:
        """Fit a block of toys in single precision, and refit unconverged ones with a line search."""
        linear_response = self.compute_linear_response(observed)
        initial_points = (self.expansion_point + linear_response).astype(np.float32)
        fits = _minimize_chi2(
            self.likelihood.float32,
            observed,
            initial_points,
            self._covariance32,
            self.tolerance,
            line_search=False,
        )
        if (unconverged := ~fits.converged).any():
            _assign_fits(fits, unconverged, self.fit_with_line_search(select_rows(observed, unconverged)))
        return fits._replace(linear_response=linear_response)

    def fit_with_line_search(self, observed: TermValues, tolerance_factor: float = 1.0) -> FitBatch:
        """Fit in double precision with a backtracking line search, to `tolerance_factor` × `tolerance`."""
        return _minimize_chi2(
            self.likelihood,
            [values.astype(float) for values in observed],
            np.tile(self.expansion_point, (len(observed[0]), 1)),
            self.covariance,
            tolerance_factor * self.tolerance,
            line_search=True,
        )


def compute_newton_step(likelihood: Likelihood, point: Array) -> NewtonStep:
    """Take one Newton step on the measured data: the least-squares fit with the weights at `point`.

    Parameters that no term depends on stay fixed, and a small ridge keeps degenerate ones finite.
    """
    information = likelihood.compute_information(point)
    gradient = likelihood.compute_gradient(likelihood.observed, likelihood.compute_expected(point[None]))[0]
    diagonal = np.diag(information)
    has_information = diagonal > 0
    submatrix = np.ix_(has_information, has_information)
    ridge = 1e-12 * np.diag(diagonal[has_information])
    covariance = np.zeros_like(information)
    covariance[submatrix] = invert_information(information[submatrix] + ridge)
    return NewtonStep(-covariance @ gradient, information, covariance, has_information)


def compute_tolerance(covariance: Array, layout: ParameterLayout) -> Array:
    """Return each parameter's largest distance from the minimum that counts as converged.

    It is 0.3% of the parameter's error. In a block with a `scale` it is at most 0.05% of that scale, but
    never less than single precision can resolve.
    """
    errors = np.sqrt(np.diag(covariance))
    tolerance = 3e-3 * errors
    for block in layout.blocks:
        if block.scale is not None:
            columns, scale = layout.slices[block.name], block.scale.ravel()
            resolution = np.maximum(2e-5 * scale, 1e-3 * errors[columns])
            tolerance[columns] = np.maximum(np.minimum(tolerance[columns], 5e-4 * scale), resolution)
    return tolerance


def _compute_covariance(information: Array, layout: ParameterLayout) -> Array:
    """Invert `information`. Raise UndeterminedParameterError for an error above MAX_RELATIVE_ERROR."""
    scales = {block.name: block.scale for block in layout.blocks if block.scale is not None}
    ridge = np.zeros(layout.size)
    for name, scale in scales.items():
        ridge[layout.slices[name]] = 1 / (10 * MAX_RELATIVE_ERROR * scale.ravel()) ** 2
    covariance = invert_information(information + np.diag(ridge + 1e-15 * np.diag(information)))
    errors = np.sqrt(abs(np.diag(covariance)))
    for name, scale in scales.items():
        relative_errors = layout.extract_block(name, errors) / abs(scale)
        if not relative_errors.max() < MAX_RELATIVE_ERROR:
            flat_index = np.nan_to_num(relative_errors, nan=np.inf).argmax()
            index = tuple(map(int, np.unravel_index(flat_index, scale.shape)))
            error = UndeterminedParameterError(f"the data do not determine parameter {name}{list(index)}")
            error.block_name, error.index = name, index
            raise error
    return covariance


@np.errstate(all="ignore")
def _minimize_chi2(
    likelihood: Likelihood,
    observed: TermValues,
    points: Array,
    covariance: Array,
    tolerance: Array,
    *,
    line_search: bool,
) -> FitBatch:
    """Minimize χ² from `points` [toy, parameter], dropping each toy from the batch when it finishes.

    With `line_search`, no step increases χ².
    """
    fits = FitBatch(np.empty_like(points), np.empty(len(points)), np.empty(len(points), bool))
    history: deque[list[Array]] = deque(maxlen=LBFGS_HISTORY_LENGTH)
    toy_indices, max_steps = np.arange(len(points)), MAX_LINE_SEARCH_STEPS if line_search else MAX_STEPS
    steps = gradients = np.zeros_like(points)
    for iteration in range(max_steps):
        previous_gradients = gradients
        chi2, gradients = likelihood.compute_chi2_and_gradient(observed, points)
        if iteration >= UNCORRECTED_STEPS:
            gradient_changes = previous_gradients - gradients
            curvatures = np.vecdot(steps, gradient_changes)[:, None]
            history.append([steps, gradient_changes, np.where(curvatures > 0, 1 / curvatures, 0)])
        steps = _compute_lbfgs_steps(gradients, covariance, history)
        converged = (abs(steps) / tolerance).max(axis=1) < 1
        finished = converged | ~np.isfinite(steps[:, 0]) | (iteration == max_steps - 1)
        if line_search:
            finished |= _backtrack_steps(likelihood, observed, points, steps, chi2)
        points = points - steps
        if not finished.any():
            continue
        # The last step is small, so the quadratic model gives its χ² decrease without another evaluation.
        chi2 = (chi2 - np.vecdot(steps, gradients))[finished]
        finished_fits = FitBatch(points[finished], chi2, converged[finished] & np.isfinite(chi2))
        _assign_fits(fits, toy_indices[finished], finished_fits)
        if finished.all():
            break
        toy_indices, points, steps, gradients, *observed = select_rows(
            [toy_indices, points, steps, gradients, *observed], ~finished
        )
        history = deque((select_rows(entry, ~finished) for entry in history), LBFGS_HISTORY_LENGTH)
    return fits


def _assign_fits(target: FitBatch, selection: Array, source: FitBatch) -> None:
    """Copy the parameters, χ² and convergence flags of `source` into the rows `selection` of `target`."""
    target.parameters[selection] = source.parameters
    target.chi2[selection] = source.chi2
    target.converged[selection] = source.converged


def _compute_lbfgs_steps(gradients: Array, covariance: Array, history: deque[list[Array]]) -> Array:
    """Run the L-BFGS two-loop recursion for each toy. With an empty `history`, return the Newton step."""
    coefficients = []
    for step, gradient_change, inverse_curvature in reversed(history):
        coefficients.append(inverse_curvature * np.vecdot(step, gradients)[:, None])
        gradients = gradients - coefficients[-1] * gradient_change
    steps = gradients @ covariance
    for entry, coefficient in zip(history, reversed(coefficients), strict=True):
        step, gradient_change, inverse_curvature = entry
        steps += (coefficient - inverse_curvature * np.vecdot(gradient_change, steps)[:, None]) * step
    return steps


def _backtrack_steps(
    likelihood: Likelihood, observed: TermValues, points: Array, steps: Array, chi2: Array
) -> Array:
    """Halve `steps` in place until they do not increase `chi2`. Return the mask of toys where that fails."""
    observed_total = sum(abs(values).sum() for values in observed)
    rounding_error = 1e-9 + 1e-12 * chi2 + 1e-15 * observed_total**0.5 * likelihood.value_count**0.5
    for _ in range(MAX_HALVINGS):
        trial_chi2 = likelihood.compute_chi2(observed, likelihood.compute_expected(points - steps))
        if not (increased := ~(trial_chi2 <= chi2 + rounding_error)).any():
            break
        steps[increased] /= 2
    steps[increased] = 0
    return increased
