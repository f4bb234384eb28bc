"""The interface of a likelihood term, and the terms that need no physics.

The expected values of every term are linear in its parameters. Gradients and information matrices are those
of χ²/2, so the inverse of the information is a covariance.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from nuctl.arrays import Array
from nuctl.statistics.toy_rng import ToyRng

JACOBIAN_COLUMNS_PER_CHUNK = 8

# Draws one term's observed values for a block of toys.
type ValueSampler = Callable[[ToyRng], Array]


class Term(ABC):
    """One summand of χ². Arrays of observed and expected values are [toy, ...].

    Attributes:
        source: Name of the term in the uncertainty budget.
        dataset_index: Index of the term's dataset; None for a prior.
        columns: Indices of the term's parameters, so that `term_parameters` is `parameters[:, columns]`.
        observed: The measured values, without a toy axis.
    """

    source: str
    dataset_index: int | None
    columns: Array
    observed: Array

    @abstractmethod
    def compute_expected(self, term_parameters: Array) -> Array:
        """Return the expected values for `term_parameters` [toy, column]."""

    @abstractmethod
    def apply_jacobian_transpose(self, value_gradient: Array) -> Array:
        """Convert a gradient with respect to the expected values into a gradient [toy, column]."""

    @abstractmethod
    def compute_variance(self, expected: Array) -> Array:
        """Return the variance of each observed value, given its expectation."""

    @abstractmethod
    def compute_gradient(self, observed: Array, expected: Array) -> Array:
        """Return the gradient of χ²/2 with respect to `expected`."""

    @abstractmethod
    def compute_chi2(self, observed: Array, expected: Array) -> Array:
        """Return the term's χ² for each toy."""

    @abstractmethod
    def compute_normal_matrix(self, weights: Array) -> Array:
        """Return Jᵀ diag(`weights`) J, where J is the Jacobian of the expected values."""

    @abstractmethod
    def compute_chi2_moments(self, expected: Array) -> tuple[int, float, float]:
        """Return the number of values, and the mean and variance of their χ² if `expected` is true."""

    @abstractmethod
    def build_sampler(self, mean: Array) -> ValueSampler:
        """Return a sampler of observed values. `mean` has one row per toy, or one row for all toys."""

    def compute_parameter_gradient(self, observed: Array, expected: Array) -> Array:
        """Return the gradient of χ²/2 as [toy, column]."""
        return self.apply_jacobian_transpose(self.compute_gradient(observed, expected))

    def compute_chi2_and_gradient(self, observed: Array, term_parameters: Array) -> tuple[Array, Array]:
        """Return χ² [toy] and the gradient of χ²/2 [toy, column] at `term_parameters` [toy, column]."""
        expected = self.compute_expected(term_parameters)
        return self.compute_chi2(observed, expected), self.compute_parameter_gradient(observed, expected)

    def compute_inverse_variance(self, expected: Array) -> Array:
        """Return the least-squares weight of each observed value, given its expectation."""
        return 1 / self.compute_variance(expected)

    def compute_weights(self, term_parameters: Array) -> Array:
        """Return the least-squares weights at one point, `term_parameters` [column]."""
        return self.compute_inverse_variance(self.compute_expected(term_parameters[None]))[0]

    def compute_information(self, term_parameters: Array) -> Array:
        """Return the Fisher information [column, column] at one point, `term_parameters` [column]."""
        return self.compute_normal_matrix(self.compute_weights(term_parameters))

    def astype(self, dtype: DTypeLike) -> Self:
        """Return a copy whose floating-point arrays, including those of nested terms, have `dtype`."""
        converted = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Term) or (isinstance(value, np.ndarray) and value.dtype.kind == "f"):
                setattr(converted, name, value.astype(dtype))
        return converted


class NormalTerm(Term):
    """Whitened values: independent, normal and of unit variance. Tables and priors use it."""

    def __init__(
        self,
        source: str,
        columns: Array,
        design: Array | None,
        observed: Array,
        dataset_index: int | None = None,
    ) -> None:
        """Store `design` [value, column], which is None for the identity, and `observed` [value]."""
        self.source, self.columns, self.dataset_index = source, columns, dataset_index
        self.design, self.observed = design, observed

    def compute_expected(self, term_parameters: Array) -> Array:
        return term_parameters if self.design is None else term_parameters @ self.design.T

    def apply_jacobian_transpose(self, value_gradient: Array) -> Array:
        return value_gradient if self.design is None else value_gradient @ self.design

    def compute_variance(self, expected: Array) -> Array:
        return np.ones_like(expected)

    def compute_gradient(self, observed: Array, expected: Array) -> Array:
        return expected - observed

    def compute_chi2(self, observed: Array, expected: Array) -> Array:
        residuals = expected - observed
        return np.vecdot(residuals, residuals)

    def compute_normal_matrix(self, weights: Array) -> Array:
        if self.design is None:
            return np.diag(weights)
        weighted_design = self.design * np.sqrt(weights)[:, None]
        return weighted_design.T @ weighted_design

    def compute_chi2_moments(self, expected: Array) -> tuple[int, float, float]:
        return expected.size, expected.size, 2 * expected.size

    def build_sampler(self, mean: Array) -> ValueSampler:
        return lambda rng: mean + rng.draw_normals(mean.shape[1], np.float64)


class ExtendedTerm(Term):
    """A term with the data and the distribution of `base`, whose expected values have further parameters."""

    def __init__(self, base: Term, further_columns: Array) -> None:
        self.base, self.columns = base, np.concatenate([base.columns, further_columns])
        self.source, self.dataset_index, self.observed = base.source, base.dataset_index, base.observed

    def compute_variance(self, expected: Array) -> Array:
        return self.base.compute_variance(expected)

    def compute_inverse_variance(self, expected: Array) -> Array:
        return self.base.compute_inverse_variance(expected)

    def compute_gradient(self, observed: Array, expected: Array) -> Array:
        return self.base.compute_gradient(observed, expected)

    def compute_chi2(self, observed: Array, expected: Array) -> Array:
        return self.base.compute_chi2(observed, expected)

    def compute_chi2_moments(self, expected: Array) -> tuple[int, float, float]:
        return self.base.compute_chi2_moments(expected)

    def build_sampler(self, mean: Array) -> ValueSampler:
        return self.base.build_sampler(mean)


class TemplateTerm(ExtendedTerm):
    """A term whose expected values [row, segment] also include templates with fitted amplitudes.

    Each template has one amplitude per segment, which acts on that segment only.
    """

    def __init__(self, base: Term, amplitude_columns: Array, templates: Array) -> None:
        """Add `templates` [template, row, segment] to `base`, with amplitudes [template × segment]."""
        super().__init__(base, amplitude_columns)
        self.templates = templates

    def compute_expected(self, term_parameters: Array) -> Array:
        base_parameters, amplitudes = np.split(term_parameters, [len(self.base.columns)], axis=1)
        amplitudes = amplitudes.reshape(len(amplitudes), len(self.templates), -1)
        return self.base.compute_expected(base_parameters) + np.einsum(
            "qrs,nqs->nrs", self.templates, amplitudes
        )

    def apply_jacobian_transpose(self, value_gradient: Array) -> Array:
        amplitude_gradient = np.einsum("qrs,nrs->nqs", self.templates, value_gradient)
        base_gradient = self.base.apply_jacobian_transpose(value_gradient)
        return np.hstack([base_gradient, amplitude_gradient.reshape(len(value_gradient), -1)])

    def compute_normal_matrix(self, weights: Array) -> Array:
        base_count = len(self.base.columns)
        template_count, _, segment_count = self.templates.shape
        weighted_templates = self.templates * weights
        offset = self.base.compute_expected(np.zeros((1, base_count)))
        # The Jacobian has the size of the data for each column, so it is formed a few columns at a time.
        cross_block = np.vstack(
            [
                np.einsum("crs,qrs->cqs", self.base.compute_expected(units) - offset, weighted_templates)
                for units in np.array_split(np.eye(base_count), -(-base_count // JACOBIAN_COLUMNS_PER_CHUNK))
            ]
        ).reshape(base_count, -1)

        # Amplitudes of different segments act on no common value.
        segments = np.arange(segment_count)
        amplitude_products = np.zeros((template_count, segment_count) * 2)
        amplitude_products[:, segments, :, segments] = np.einsum(
            "qrs,prs->sqp", self.templates, weighted_templates
        )
        amplitude_block = amplitude_products.reshape(template_count * segment_count, -1)
        base_block = self.base.compute_normal_matrix(weights)
        return np.block([[base_block, cross_block], [cross_block.T, amplitude_block]])
