"""The likelihood as a sum of terms over a parameter layout."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from nuctl.arrays import Array
from nuctl.inference.parameters import ParameterBlock, ParameterLayout
from nuctl.inference.terms import TemplateTerm, Term

# Observed or expected values: one array [toy, ...] per term.
type TermValues = list[Array]

MAX_UNBLOCKED_SIZE = 200  # larger matrices are inverted faster by products of their blocks


class FitBatch(NamedTuple):
    """The fit results of several toys, or several MCMC draws."""

    parameters: Array  # [toy, parameter]
    chi2: Array
    converged: Array
    linear_response: Array | None = None  # the component of each fit that is linear in the toy's fluctuations

    def select_toys(self, selection: Any) -> FitBatch:
        """Return the results at `selection`, a NumPy index along the toy axis."""
        return FitBatch._make(None if field is None else field[selection] for field in self)

    @classmethod
    def concatenate(cls, batches: Iterable[FitBatch]) -> FitBatch:
        """Concatenate `batches` along the toy axis."""
        fields = zip(*batches, strict=True)
        return cls._make(None if arrays[0] is None else np.concatenate(arrays) for arrays in fields)


@dataclass(frozen=True, eq=False)
class Likelihood:
    """χ² = -2 ln L as a function of parameters [toy, parameter].

    Attributes:
        terms: The data terms, followed by `layout.build_prior_terms()`.
        layout: The blocks of the parameter vector.
    """

    terms: Sequence[Term]
    layout: ParameterLayout

    @property
    def parameter_count(self) -> int:
        return self.layout.size

    @property
    def block_slices(self) -> dict[str, slice]:
        return self.layout.slices

    @property
    def value_count(self) -> int:
        return sum(term.observed.size for term in self.terms)

    @property
    def observed(self) -> TermValues:
        """The measured values, with a toy axis of length 1."""
        return [term.observed[None] for term in self.terms]

    @cached_property
    def float32(self) -> Self:
        """A single-precision copy, which evaluates twice as fast."""
        return self.astype(np.float32)

    def astype(self, dtype: DTypeLike) -> Self:
        """Return a copy whose terms compute in `dtype`."""
        return replace(self, terms=[term.astype(dtype) for term in self.terms])

    def append_block(self, block: ParameterBlock, templates: Iterable[Array]) -> Self:
        """Return a likelihood that also fits `block`, the amplitudes [template, segment] of `templates`.

        `templates` has one array [template, row, segment] for each data term; see `TemplateTerm`.
        """
        layout = self.layout.append_block(block)
        columns = layout.get_columns(block.name)
        data_terms = [term for term in self.terms if term.dataset_index is not None]
        extended_terms = [
            TemplateTerm(term, columns, term_templates)
            for term, term_templates in zip(data_terms, templates, strict=True)
        ]
        return replace(self, terms=[*extended_terms, *layout.build_prior_terms()], layout=layout)

    def compute_expected(self, parameters: Array) -> TermValues:
        """Return each term's expected values for `parameters` [toy, parameter]."""
        return [term.compute_expected(parameters.take(term.columns, axis=1)) for term in self.terms]

    def compute_chi2(self, observed: TermValues, expected: TermValues) -> Array:
        """Return the total χ² of each toy."""
        return self.compute_chi2_by_term(observed, expected).sum(axis=0)

    def compute_chi2_by_term(self, observed: TermValues, expected: TermValues) -> Array:
        """Return χ² as [term, toy], in double precision."""
        term_inputs = zip(self.terms, observed, expected, strict=True)
        return np.array([term.compute_chi2(*values) for term, *values in term_inputs], float)

    def compute_chi2_moments(self, expected: TermValues) -> Array:
        """Return the number of values and the mean and variance of χ², summed over the terms."""
        term_inputs = zip(self.terms, expected, strict=True)
        return np.sum([term.compute_chi2_moments(values) for term, values in term_inputs], axis=0)

    def compute_gradient(self, observed: TermValues, expected: TermValues) -> Array:
        """Return the gradient of χ²/2 as [toy, parameter]."""
        term_inputs = zip(self.terms, observed, expected, strict=True)
        return self._sum_gradients(
            [term.compute_parameter_gradient(*values) for term, *values in term_inputs]
        )

    def compute_chi2_and_gradient(self, observed: TermValues, parameters: Array) -> tuple[Array, Array]:
        """Return χ² [toy] and the gradient of χ²/2 at `parameters` [toy, parameter], in one pass."""
        results = [
            term.compute_chi2_and_gradient(values, parameters.take(term.columns, axis=1))
            for term, values in zip(self.terms, observed, strict=True)
        ]
        chi2_by_term, term_gradients = zip(*results, strict=True)
        return np.sum(chi2_by_term, axis=0, dtype=float), self._sum_gradients(term_gradients)

    def apply_jacobian_transpose(self, value_gradients: Iterable[Array]) -> Array:
        """Convert gradients with respect to each term's expected values into a gradient [toy, parameter]."""
        term_inputs = zip(self.terms, value_gradients, strict=True)
        return self._sum_gradients([term.apply_jacobian_transpose(values) for term, values in term_inputs])

    def compute_information(self, point: Array, terms: Sequence[Term] | None = None) -> Array:
        """Return the Fisher information at `point` [parameter], summed over `terms` (default: all)."""
        information = np.zeros((self.parameter_count, self.parameter_count))
        for term in self.terms if terms is None else terms:
            # One flat index is several times faster than `np.ix_`.
            flat_indices = np.add.outer(term.columns * self.parameter_count, term.columns).ravel()
            np.add.at(
                information.ravel(), flat_indices, term.compute_information(point[term.columns]).ravel()
            )
        return information

    def _sum_gradients(self, term_gradients: Sequence[Array]) -> Array:
        """Sum the gradient [toy, column] of each term into a gradient [toy, parameter]."""
        # Accumulate the transpose, because rows are faster to index than columns.
        gradient = np.zeros((self.parameter_count, len(term_gradients[0])), term_gradients[0].dtype)
        for term, term_gradient in zip(self.terms, term_gradients, strict=True):
            gradient[term.columns] += term_gradient.T
        return gradient.T


def select_rows(arrays: Iterable[Array], selection: Any) -> list[Array]:
    """Index the first axis of each array with `selection`."""
    return [array[selection] for array in arrays]


def invert_information(information: Array) -> Array:
    """Return the covariance. The matrix is equilibrated first, as scales may differ by many decades."""
    inverse_root = np.diag(information) ** -0.5
    equilibrated = information * inverse_root * inverse_root[:, None]
    if len(information) > MAX_UNBLOCKED_SIZE:
        # Rounding can make a nearly singular matrix indefinite. Only the LU decomposition accepts that.
        with suppress(np.linalg.LinAlgError):
            factor = _invert_cholesky_factor(equilibrated) * inverse_root
            return factor.T @ factor
    covariance = np.linalg.inv(equilibrated) * inverse_root * inverse_root[:, None]
    return (covariance + covariance.T) / 2


def marginalize_information(information: Array, block_slice: slice) -> Array:
    """Return the information on the parameters in `block_slice`, with all others marginalized."""
    others = np.delete(np.arange(len(information)), block_slice)
    cross_block = information[others, block_slice]
    other_covariance = invert_information(information[np.ix_(others, others)])
    return information[block_slice, block_slice] - cross_block.T @ other_covariance @ cross_block


def _invert_cholesky_factor(matrix: Array) -> Array:
    """Return the inverse of the lower Cholesky factor of `matrix`, by recursion on its two halves."""
    if len(matrix) <= MAX_UNBLOCKED_SIZE:
        return np.linalg.inv(np.linalg.cholesky(matrix))
    half, inverse = len(matrix) // 2, np.zeros_like(matrix)
    inverse[:half, :half] = first_inverse = _invert_cholesky_factor(matrix[:half, :half])
    lower_left = matrix[half:, :half] @ first_inverse.T
    schur_complement = matrix[half:, half:] - lower_left @ lower_left.T
    inverse[half:, half:] = second_inverse = _invert_cholesky_factor(schur_complement)
    inverse[half:, :half] = -second_inverse @ lower_left @ first_inverse
    return inverse
