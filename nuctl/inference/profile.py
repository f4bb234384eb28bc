"""The profile likelihood of a conditionally linear model: its local minima and intervals.

For each θ, Newton's method fits the linear parameters x. θ takes Gauss-Newton steps along the directions
that remain after x has compensated what it can (variable projection).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import NuctlError
from nuctl.inference.conditional import (
    ConditionalModel,
    NonlinearParameter,
    Theta,
    compute_differences,
    flatten_rows,
    linearize_model,
)
from nuctl.inference.likelihood import Likelihood, TermValues
from nuctl.inference.newton import compute_newton_step

# A fit has converged when its next step is predicted to lower χ² by less than its tolerance. That step is
# then applied to χ² without an evaluation, so the error of χ² is a small part of the tolerance.
FIT_TOLERANCE = 1e-4
MAX_LINEAR_STEPS = 200
MAX_NONLINEAR_STEPS = 40
MAX_HALVINGS = 8
MAX_INTERVAL_STEPS = 30
# The Hessian of x is recomputed if a step leaves more than this fraction of the predicted decrease, or if
# its error adds more than this fraction to the information on θ.
STALE_HESSIAN_RATIO = 0.05
MAX_RELATIVE_STEP = 0.2  # of a parameter with several minima
MAX_EXTRAPOLATION_FACTOR = 2.0  # relative to the distance between the two fits
THETA_BLOCK = "theta"


class ProfilePoint(NamedTuple):
    """A value of θ with the linear parameters that are fitted there. It also starts a fit nearby."""

    theta: Theta
    parameters: Array
    chi2: float = np.inf
    covariance: Array | None = None  # of `parameters`, here or at an earlier point
    pending_step: Array | float = 0.0  # the last Newton step, which `chi2` includes but `parameters` do not


class _Quadratic(NamedTuple):
    """The profile χ²/2 around one point, to second order in θ."""

    gradient: Array
    information: Array
    response: Array  # [θ, linear parameter]: the derivative of the fitted x
    covariance: Array  # of x


@dataclass(frozen=True, eq=False)
class ProfileLikelihood:
    """χ² of the measured data as a function of `parameters`, minimized over the linear parameters."""

    model: ConditionalModel
    parameters: Sequence[NonlinearParameter]
    fixed_names: tuple[str, ...] = ()  # these keep the value of the starting point, and their prior

    @property
    def varied_parameters(self) -> list[NonlinearParameter]:
        return [parameter for parameter in self.parameters if parameter.name not in self.fixed_names]

    def fix_parameters(self, *names: str) -> ProfileLikelihood:
        """Return the profile in which `names` are fixed too."""
        return replace(self, fixed_names=(*self.fixed_names, *names))

    def linearize(self, point: ProfilePoint) -> tuple[Likelihood, Array]:
        """Return the likelihood at `point` with `varied_parameters` as its last block, and its parameters.

        That block is in the units of `linearize_model`.
        """
        point, _, _ = self._fit_linear_parameters(point, FIT_TOLERANCE)
        model = linearize_model(
            self.model, point.theta, point.parameters, self.varied_parameters, THETA_BLOCK
        )
        return model.build_likelihood({}), model.reference_parameters

    def minimize_locally(self, start: ProfilePoint, tolerance: float = FIT_TOLERANCE) -> ProfilePoint:
        """Return the local minimum that is downhill from `start`."""
        point, likelihood, expected = self._fit_linear_parameters(start, tolerance)
        parameters = self.varied_parameters
        for _ in range(MAX_NONLINEAR_STEPS if parameters else 0):
            gradient, information, response, covariance = self._expand_profile(point, likelihood, expected)
            point = point._replace(covariance=covariance)
            step = _solve_bounded_step(gradient, information, _compute_step_limits(parameters, point.theta))
            decrease = -(2 * gradient + information @ step) @ step
            if decrease < tolerance:
                return _apply_step(point, parameters, step, response)._replace(chi2=point.chi2 - decrease)
            for _ in range(MAX_HALVINGS):
                trial_start = _apply_step(point, parameters, step, response)
                trial, likelihood, expected = self._fit_linear_parameters(trial_start, tolerance)
                if trial.chi2 < point.chi2:
                    break
                step /= 2
            else:
                return point
            point = trial
        return point

    def extrapolate_fits(
        self, first: ProfilePoint, second: ProfilePoint, name: str, value: float
    ) -> ProfilePoint:
        """Return the start of a fit at `name` = `value`, on the line through two fits at other values."""
        factor = (value - second.theta[name]) / (second.theta[name] - first.theta[name])
        factor, parameters = min(factor, MAX_EXTRAPOLATION_FACTOR), self.varied_parameters
        step = factor * np.array([second.theta[other] - first.theta[other] for other, *_ in parameters])
        if parameters:
            step = step.clip(*_compute_step_limits(parameters, second.theta))
        first_x, second_x = (fit.parameters + fit.pending_step for fit in (first, second))
        theta = {**_shift_theta(second.theta, parameters, step), name: value}
        return ProfilePoint(theta, second_x + factor * (second_x - first_x), second.chi2, second.covariance)

    def compute_covariance(self, point: ProfilePoint) -> Array:
        """Return the inverse Fisher information of `varied_parameters` at `point`; NaN if there is none."""
        fit = self._fit_linear_parameters(point._replace(covariance=None), FIT_TOLERANCE)
        information = self._expand_profile(*fit).information
        diagonal = np.diag(information)
        scaling = np.outer(*2 * [np.where(diagonal > 0, diagonal, np.inf) ** -0.5])
        covariance = np.linalg.inv(information * scaling + 1e-12 * np.eye(len(scaling))) * scaling
        return np.where(scaling > 0, covariance, np.nan)

    def find_interval_end(
        self, best: ProfilePoint, name: str, first_step: float, delta_chi2: float = 1
    ) -> float:
        """Return the nearest value of `name` with `delta_chi2`, on the side of `best` given by `first_step`.

        Return NaN if Δχ² stays below that up to the parameter's bound.
        """
        (bounds,) = (parameter.bounds for parameter in self.parameters if parameter.name == name)
        profile, centre = self.fix_parameters(name), best.theta[name]
        max_distance, direction = abs(bounds[int(first_step > 0)] - centre), np.sign(first_step)
        # The pairs (distance, √Δχ²) that bracket the end. √Δχ² is linear in the distance for a parabola.
        inner, outer, inner_point = (0.0, 0.0), None, best
        distance = min(abs(first_step), max_distance)
        for _ in range(MAX_INTERVAL_STEPS):
            theta = {**inner_point.theta, name: float(np.clip(centre + direction * distance, *bounds))}
            point = profile.minimize_locally(inner_point._replace(theta=theta), 10 * FIT_TOLERANCE)
            deviation = np.sqrt(max(point.chi2 - best.chi2, 0) / delta_chi2)
            if abs(deviation - 1) < 0.02:
                return centre + direction * min(distance / deviation, max_distance)
            if deviation > 1:
                outer = distance, deviation
            elif distance >= max_distance:
                return np.nan
            else:
                inner, inner_point = (distance, deviation), point
            if outer is None:
                distance = min(distance / max(deviation, 0.4), max_distance)
            else:
                fraction = np.clip((1 - inner[1]) / (outer[1] - inner[1]), 0.1, 0.98)
                distance = inner[0] + fraction * (outer[0] - inner[0])
        return centre + direction * distance

    def _fit_linear_parameters(
        self, start: ProfilePoint, tolerance: float
    ) -> tuple[ProfilePoint, Likelihood, TermValues]:
        """Fit x at `start.theta`. Return the fit, with the likelihood and its expected values there."""
        likelihood = self.model.build_likelihood(start.theta)
        observed, point, covariance = likelihood.observed, start.parameters, start.covariance
        previous_decrease = np.inf
        for _ in range(MAX_LINEAR_STEPS):
            expected = likelihood.compute_expected(point[None])
            gradient = likelihood.compute_gradient(observed, expected)[0]
            is_stale = covariance is None
            if covariance is not None:
                decrease = gradient @ covariance @ gradient
                is_stale = decrease > max(STALE_HESSIAN_RATIO * previous_decrease, tolerance)
            if is_stale or covariance is None:
                covariance = compute_newton_step(likelihood, point).covariance
                decrease = gradient @ covariance @ gradient
            step = -(covariance @ gradient)
            if decrease < tolerance:
                chi2 = likelihood.compute_chi2(observed, expected)[0] - decrease
                chi2 += sum(other.compute_prior_chi2(start.theta[other.name]) for other in self.parameters)
                return ProfilePoint(start.theta, point, float(chi2), covariance, step), likelihood, expected
            point, previous_decrease = point + step, decrease
        values = ", ".join(f"{name} = {value:g}" for name, value in start.theta.items())
        raise NuctlError(f"the fit at {values} did not converge in {MAX_LINEAR_STEPS} steps")

    def _expand_profile(
        self, point: ProfilePoint, likelihood: Likelihood, expected: TermValues
    ) -> _Quadratic:
        """Differentiate the profile at `point`. Errors in its x and covariance enter at second order."""
        parameters = self.varied_parameters
        steps, differences = compute_differences(
            self.model, point.theta, point.parameters, expected, parameters
        )

        def compute_value_gradients(observed: TermValues, values: TermValues) -> TermValues:
            term_inputs = zip(likelihood.terms, observed, values, strict=True)
            return [term.compute_gradient(*inputs) for term, *inputs in term_inputs]

        def add_differences(values: TermValues) -> TermValues:
            return list(map(np.add, values, differences, strict=True))

        def flatten_terms(values: TermValues) -> Array:
            return np.concatenate(list(map(flatten_rows, values)), axis=1)

        # With the expected values as data, the gradient at a small displacement is its product with the
        # Fisher weights.
        cross_information = likelihood.compute_gradient(expected, add_differences(expected))
        covariance = point.covariance
        assert covariance is not None
        for is_fresh in (False, True):
            if is_fresh:
                covariance = compute_newton_step(likelihood, point.parameters).covariance
            response = -cross_information @ covariance
            compensated = add_differences(likelihood.compute_expected(point.parameters + response))
            directions = (flatten_terms(compensated) - flatten_terms(expected)) / steps[:, None]
            value_gradients = compute_value_gradients(expected, compensated)
            information = directions @ flatten_terms(value_gradients).T / steps
            # What a stale covariance leaves uncompensated inflates the information, and shortens the steps.
            remainder = likelihood.apply_jacobian_transpose(value_gradients) / steps[:, None]
            excess = (remainder @ covariance * remainder).sum(axis=1)
            if (excess <= STALE_HESSIAN_RATIO * np.diag(information)).all():
                break
        gradient = directions @ flatten_terms(compute_value_gradients(likelihood.observed, expected))[0]
        for index, parameter in enumerate(parameters):
            if parameter.prior:
                mean, sigma = parameter.prior
                gradient[index] += (point.theta[parameter.name] - mean) / sigma**2
                information[index, index] += sigma**-2
        return _Quadratic(gradient, (information + information.T) / 2, response / steps[:, None], covariance)


def _compute_step_limits(parameters: Sequence[NonlinearParameter], theta: Theta) -> Array:
    """Return the lowest and the highest step of each parameter, as [2, parameter]."""
    limits = []
    for parameter in parameters:
        value = theta[parameter.name]
        radius = np.inf if parameter.search_values is None else MAX_RELATIVE_STEP * abs(value)
        limits.append(np.clip(np.subtract(parameter.bounds, value), -radius, radius))
    return np.transpose(limits)


def _solve_bounded_step(gradient: Array, information: Array, limits: Array) -> Array:
    """Return the Gauss-Newton step within `limits`. A parameter stays at the first limit that it reaches."""
    step, diagonal = np.zeros_like(gradient), np.diag(information)
    is_free = (diagonal > 0) & (np.where(gradient > 0, *limits) != 0)
    while is_free.any():
        matrix = information[np.ix_(is_free, is_free)] + np.diag(1e-9 * diagonal[is_free])
        direction = np.zeros_like(step)
        direction[is_free] = -np.linalg.solve(matrix, (gradient + information @ step)[is_free])
        distances = np.where(direction < 0, *limits) - step
        fractions = np.divide(distances, direction, out=np.full_like(step, np.inf), where=direction != 0)
        step += min(fractions.min(), 1) * direction
        if fractions.min() >= 1:
            break
        is_free[fractions.argmin()] = False
    return step


def _apply_step(
    point: ProfilePoint, parameters: Sequence[NonlinearParameter], step: Array, response: Array
) -> ProfilePoint:
    """Return `point` with θ moved by `step`, and with x moved to first order."""
    theta = _shift_theta(point.theta, parameters, step)
    return point._replace(theta=theta, parameters=point.parameters + step @ response)


def _shift_theta(theta: Theta, parameters: Sequence[NonlinearParameter], step: Array) -> Theta:
    """Return `theta` with `parameters` moved by `step`, within their bounds."""
    shifted_values = {
        parameter.name: float(np.clip(theta[parameter.name] + change, *parameter.bounds))
        for parameter, change in zip(parameters, step, strict=True)
    }
    return {**theta, **shifted_values}
