"""The fit at each point of a grid, and how its χ² changes with the data.

Arrays [..., value] contain the values of all terms: first the Poisson counts, and then the normal values as
differences from their measurements.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np

from nuctl.arrays import Array
from nuctl.inference.conditional import Grid
from nuctl.inference.likelihood import Likelihood, TermValues
from nuctl.inference.newton import NewtonStep, compute_newton_step
from nuctl.inference.profile import ProfileLikelihood, ProfilePoint
from nuctl.inference.terms import Term
from nuctl.statistics.poisson import PoissonSampler

MIN_EIGENVALUE = 1e-9  # smaller ones are rounding errors


@dataclass(frozen=True, eq=False)
class FittedPoints:
    """The fits to the measured data at the points of a grid, followed by that of the null hypothesis if any.

    Attributes:
        profile: The profile likelihood with the parameters of the grid fixed. Toys profile its other
            nonlinear parameters to first order.
        fits: The minimum at each point.
        grid: The points without the null.
    """

    profile: ProfileLikelihood
    fits: Sequence[ProfilePoint]
    grid: Grid

    @cached_property
    def delta_chi2(self) -> Array:
        """χ² of each point minus that of the lowest."""
        chi2 = np.array([fit.chi2 for fit in self.fits])
        return chi2 - chi2.min()

    @cached_property
    def best_point(self) -> PointExpansion:
        """The expansion about the lowest fit."""
        likelihood, parameters = self._linearize(min(self.fits, key=lambda fit: fit.chi2))
        term_means = zip(likelihood.terms, likelihood.compute_expected(parameters[None]), strict=True)
        is_poisson = [isinstance(term.build_sampler(mean), PoissonSampler) for term, mean in term_means]
        return PointExpansion(likelihood, parameters, is_poisson)

    def expand_point(self, index: int) -> PointExpansion:
        """Return the expansion about `fits[index]`."""
        return PointExpansion(*self._linearize(self.fits[index]), self.best_point.is_poisson)

    def _linearize(self, fit: ProfilePoint) -> tuple[Likelihood, Array]:
        if self.profile.varied_parameters:
            return self.profile.linearize(fit)
        return self.profile.model.build_likelihood(fit.theta), fit.parameters


@dataclass(frozen=True, eq=False)
class PointExpansion:
    """The profile χ² changes by `slope` · d + dᵀ M d if the data differ from the measured ones by d.

    A function of d that is the same at every θ is omitted. `slope` is exact for fixed linear parameters, and
    M is the decrease from one Newton step in them. The sum is exact for normal values and at d = 0. For
    Poisson counts, the relative error of a difference between two θ is of order 1/counts.

    The χ² of normal values may be any quadratic form in their residuals.
    """

    likelihood: Likelihood
    parameters: Array
    is_poisson: list[bool]  # [term]

    @property
    def poisson_count(self) -> int:
        """The number of values that are Poisson counts."""
        return sum(term.observed.size for term in compress(self._terms, self.is_poisson))

    @property
    def observed(self) -> Array:
        return self._flatten(self.likelihood.observed)[0] - self._offset

    @cached_property
    def variance(self) -> Array:
        term_means = zip(self._terms, self._expected, strict=True)
        return self._flatten([term.compute_variance(mean) for term, mean in term_means])[0]

    @property
    def mean(self) -> Array:
        """The mean [value] of toys whose truth is this fit."""
        mean = self._flatten(self._expected)[0] - self._offset
        mean[: self.poisson_count] = self.variance[: self.poisson_count]
        return mean

    @cached_property
    def slope(self) -> Array:
        """-2 times the natural parameter of each value's distribution."""
        # The gradient of a normal term's χ²/2 is its mean, up to a constant.
        term_inputs = zip(self._terms, self.likelihood.observed, self._expected, strict=True)
        natural = self._flatten([term.compute_gradient(*values) for term, *values in term_inputs])[0]
        count = self.poisson_count
        expected, variance = self._flatten(self._expected)[0, :count], self.variance[:count]
        # Below the variance floor of a count, the logarithm continues as its tangent.
        natural[:count] = np.log(variance) + expected / variance - 1
        return -2 * natural

    def convert_to_terms(self, values: Array) -> TermValues:
        """Return the data `values` [toy, value] as the observed values of `likelihood`."""
        return self._split(values + self._offset)

    def refit_chi2(self, values: Array) -> float:
        """Return the χ² of the data `values` [value] after one Newton step from this fit."""
        observed = self.convert_to_terms(values[None])
        gradient = self.likelihood.compute_gradient(observed, self._expected)[0]
        decrease = gradient @ self._step.covariance @ gradient
        return float(self.likelihood.compute_chi2(observed, self._expected)[0] - decrease)

    def compute_quadratic_forms(self, differences: Array) -> Array:
        """Return dᵀ M d for each row d of `differences` [row, value]."""
        term_differences = self._split(differences)
        weighted_differences = self._apply_weights(term_differences)
        gradient = self.likelihood.apply_jacobian_transpose(weighted_differences)
        forms = -np.vecdot(gradient @ self._step.covariance, gradient)
        for index in self._normal_indices:
            forms += np.vecdot(term_differences[index], weighted_differences[index] - term_differences[index])
        return forms

    def compute_factors(self) -> tuple[Array, Array]:
        """Return F [value, factor] and the signs s [factor] for which M = F diag(s) Fᵀ."""
        has_information, covariance = self._step.has_information, self._step.covariance
        # The first point is 0, and the others are one standard deviation away along independent directions.
        points = np.zeros((has_information.sum() + 1, len(covariance)))
        points[1:, has_information] = np.linalg.cholesky(covariance[has_information][:, has_information]).T
        shifts = [values[1:] - values[0] for values in self.likelihood.compute_expected(points)]
        factors, signs = [self._flatten(self._apply_weights(shifts))], [-np.ones(len(points) - 1)]
        for index in self._normal_indices:
            identity = np.eye(self._terms[index].observed.size)
            if (excess := self._terms[index].compute_gradient(0 * identity, identity) - identity).any():
                eigenvalues, eigenvectors = np.linalg.eigh(excess)
                is_nonzero = abs(eigenvalues) > MIN_EIGENVALUE
                rows = [np.zeros((is_nonzero.sum(), term.observed.size)) for term in self._terms]
                rows[index] = (eigenvectors * abs(eigenvalues) ** 0.5).T[is_nonzero]
                factors.append(self._flatten(rows))
                signs.append(np.sign(eigenvalues[is_nonzero]))
        return np.vstack(factors).T, np.concatenate(signs)

    @property
    def _terms(self) -> list[Term]:
        return list(self.likelihood.terms)

    @property
    def _term_order(self) -> list[int]:
        return sorted(range(len(self.is_poisson)), key=lambda index: not self.is_poisson[index])

    @property
    def _normal_indices(self) -> list[int]:
        return [index for index, is_poisson in enumerate(self.is_poisson) if not is_poisson]

    @cached_property
    def _step(self) -> NewtonStep:
        return compute_newton_step(self.likelihood, self.parameters)

    @cached_property
    def _expected(self) -> TermValues:
        return self.likelihood.compute_expected((self.parameters + self._step.displacement)[None])

    @cached_property
    def _offset(self) -> Array:
        """The measurement of each normal value, and 0 for counts."""
        offset = self._flatten(self.likelihood.observed)[0].astype(float)
        offset[: self.poisson_count] = 0
        return offset

    def _apply_weights(self, differences: TermValues) -> TermValues:
        """Multiply by the weights with which `_step` was computed."""
        return [
            values * term.compute_weights(self.parameters[term.columns])
            if is_poisson
            else term.compute_gradient(np.zeros_like(values[:1]), values)
            for term, values, is_poisson in zip(self._terms, differences, self.is_poisson, strict=True)
        ]

    def _flatten(self, values: TermValues) -> Array:
        sizes = [term.observed.size for term in self._terms]
        return np.hstack([values[index].reshape(-1, sizes[index]) for index in self._term_order])

    def _split(self, values: Array) -> TermValues:
        """Invert `_flatten`."""
        shapes = [self._terms[index].observed.shape for index in self._term_order]
        parts = np.split(values, np.cumsum(list(map(np.prod, shapes)))[:-1], axis=1)
        by_index = {
            index: part.reshape(-1, *shape)
            for index, part, shape in zip(self._term_order, parts, shapes, strict=True)
        }
        return [by_index[index] for index in sorted(by_index)]
