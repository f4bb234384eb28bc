"""The errors of the spectra from the scatter of toys, without the exact linear covariance."""

from typing import NamedTuple

import numpy as np

from nuctl.decomposition.options import ResolvedFitOptions
from nuctl.decomposition.problem_builder import build_problem
from nuctl.decomposition.run import Run


class ToyErrors(NamedTuple):
    """Each array is [isotope, bin], with a relative standard error of at most 1 / sqrt(2 × toy_count)."""

    scatter: np.ndarray  # the standard deviation of the toys' fits
    total: np.ndarray  # including the product covariance, which toys do not contain


def compute_toy_errors(dataset, toy_count, *, seed=0, method="chi2"):
    """Fit `toy_count` toys of `dataset`, and return the errors that their scatter implies."""
    run = Run.from_problem(build_problem([dataset], ResolvedFitOptions(method=method)), seed=seed)
    fits, shape = run.compute_toys(range(toy_count)), run.fit.linearization_spectra.shape
    assert fits.converged.all()
    variance = np.var(fits.parameters[:, : run.fit.linearization_spectra.size], axis=0, ddof=1, dtype=float)
    total_variance = variance + np.diag(run.fit.product_covariance)
    return ToyErrors(np.sqrt(variance).reshape(shape), np.sqrt(total_variance).reshape(shape))
