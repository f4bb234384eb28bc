"""The goodness of fit, and the compatibility of the datasets in a joint fit."""

from typing import NamedTuple

import numpy as np

from nuctl.arrays import Array
from nuctl.inference.likelihood import Likelihood
from nuctl.statistics.gamma import compute_upper_gamma

POOR_FIT_P_VALUE = 0.01
REJECTION_P_VALUE = 1e-6
# A dataset constrains a direction in parameter space if it gives more than this fraction of the information.
MIN_INFORMATION_FRACTION = 1e-7


class Chi2(NamedTuple):
    """A χ² value with its degrees of freedom."""

    value: float
    dof: int

    @property
    def p_value(self) -> float:
        return compute_gamma_tail(self.value, self.dof, 2 * self.dof)


def judge_fit(p_asymptotic: float, p_toys: float = 1) -> str:
    """Return 'rejected' if `p_asymptotic` < 1e-6, 'poor' if either p-value is below 0.01, else 'good'."""
    if p_asymptotic < REJECTION_P_VALUE:
        return "rejected"
    return "poor" if min(p_toys, p_asymptotic) < POOR_FIT_P_VALUE else "good"


def compute_gamma_tail(value: float, mean: float, variance: float) -> float:
    """Return P(X > `value`) for the scaled χ² distribution with `mean` and `variance`."""
    if min(mean, variance) <= 1e-6:
        return 1.0
    return compute_upper_gamma(float(mean**2 / variance), float(max(value, 0) * mean / variance))


def compute_goodness_of_fit(
    likelihood: Likelihood, minimum: Array, excess_chi2: float = 0
) -> tuple[Chi2, float]:
    """Return χ² at `minimum` and its asymptotic p-value, with `excess_chi2` added to the expected χ².

    The p-value uses the exact mean and variance of the deviance, so it also holds for low counts.
    """
    expected = likelihood.compute_expected(minimum[None])
    fitted_moments = likelihood.parameter_count * np.array([1, 1, 2])
    dof, mean, variance = likelihood.compute_chi2_moments(expected) - fitted_moments
    chi2 = float(likelihood.compute_chi2(likelihood.observed, expected)[0])
    p_value = compute_gamma_tail(chi2, mean + excess_chi2, variance) if dof > 0 else 1.0
    return Chi2(chi2, round(dof)), p_value


def compute_chi2_by_dataset(likelihood: Likelihood, minimum: Array) -> tuple[Array, Array]:
    """Return each dataset's contribution to χ² at `minimum`, and its number of data values."""
    expected = likelihood.compute_expected(minimum[None])
    chi2_by_term = likelihood.compute_chi2_by_term(likelihood.observed, expected)[:, 0]
    rows = [
        (term.dataset_index, term_chi2, term.compute_chi2_moments(term_expected)[0])
        for term, term_chi2, term_expected in zip(likelihood.terms, chi2_by_term, expected, strict=True)
        if term.dataset_index is not None
    ]
    dataset_indices, chi2, value_counts = zip(*rows, strict=True)
    return np.bincount(dataset_indices, chi2), np.bincount(dataset_indices, value_counts)


def compute_compatibility(likelihood: Likelihood, minimum: Array, covariance: Array) -> Chi2:
    """Return the joint χ² minus the sum of the separate datasets' minima. Every fit includes the priors."""
    expected = likelihood.compute_expected(minimum[None])
    term_inputs = list(zip(likelihood.terms, likelihood.observed, expected, strict=True))
    cholesky_factor = np.linalg.cholesky(covariance)
    prior_terms = [term for term in likelihood.terms if term.dataset_index is None]
    prior_chi2 = sum(term.compute_chi2(*values)[0] for term, *values in term_inputs if term in prior_terms)
    prior_value_count = sum(term.observed.size for term in prior_terms)
    delta_chi2, dof = prior_chi2, prior_value_count - likelihood.parameter_count
    for dataset_index in {term.dataset_index for term in likelihood.terms} - {None}:
        terms = [term for term in likelihood.terms if term.dataset_index in (dataset_index, None)]
        gradient = likelihood.apply_jacobian_transpose(
            term.compute_gradient(*values) * (term in terms) for term, *values in term_inputs
        )[0]
        whitened_information = (
            cholesky_factor.T @ likelihood.compute_information(minimum, terms) @ cholesky_factor
        )
        information_fractions, directions = np.linalg.eigh(whitened_information)
        is_constrained = information_fractions > MIN_INFORMATION_FRACTION
        projected_gradient = gradient @ cholesky_factor @ directions[:, is_constrained]
        delta_chi2 += (projected_gradient**2 / information_fractions[is_constrained]).sum() - prior_chi2
        dof += int(is_constrained.sum()) - prior_value_count
    return Chi2(max(float(delta_chi2), 0), dof)
