"""The direct fit to the measured data, iterated until the systematics are linearized at its result."""

from collections.abc import Sequence

import numpy as np

from nuctl.arrays import Array
from nuctl.decomposition.likelihood import SpectrumLikelihood
from nuctl.decomposition.problem import Problem
from nuctl.errors import InputError, NuctlError
from nuctl.inference.newton import NewtonFitter, UndeterminedParameterError
from nuctl.reactor.forward import Pull

DATA_TOLERANCE_FACTOR = 0.01  # the tolerance of the fit to the data, relative to that of a toy
MAX_LINEARIZATIONS = 30
CONVERGED_SHIFT = 0.02  # the largest shift of the spectra in one iteration, in standard deviations
# Above this count in one cell, the statistical error is below the rounding and linearization errors.
MAX_RESOLVED_COUNT = 1e9


def fit_data(
    problem: Problem, pulls: Sequence[Pull] | None = None
) -> tuple[Array, SpectrumLikelihood, Array]:
    """Fit the spectra and `pulls` (default: `problem.fitted_pulls`) to the measured data.

    Returns:
        The linearization spectra [isotope, bin], the likelihood that is linearized there, and its minimum
        [parameter], whose spectra agree with the linearization spectra within CONVERGED_SHIFT.
    """
    spectra, covariance = problem.initial_spectra, None
    minimum: Array | None = None
    for _ in range(MAX_LINEARIZATIONS):
        likelihood = problem.build_likelihood(spectra, pulls)
        initial_point = likelihood.pack_spectra(spectra) if minimum is None else minimum
        fitter = build_fitter(problem, likelihood, initial_point, covariance)
        fits = fitter.fit_with_line_search(likelihood.observed, DATA_TOLERANCE_FACTOR)
        fitted_spectra = likelihood.extract_spectra(minimum := fits.parameters[0])
        errors = likelihood.extract_spectra(np.sqrt(np.diag(fitter.covariance)))
        largest_shift = abs((fitted_spectra - spectra) / errors).max() if fits.converged[0] else np.inf
        if largest_shift < CONVERGED_SHIFT:
            return spectra, likelihood, minimum
        spectra = fitted_spectra
        # The covariance only preconditions the steps, and a few more of those cost less than a new one.
        covariance = fitter.covariance if fits.converged[0] else None

    failure = f"the fit to the data did not converge in {MAX_LINEARIZATIONS} iterations"
    if (largest_count := max(values.max() for values in likelihood.observed)) > MAX_RESOLVED_COUNT:
        raise NuctlError(
            f"{failure}: with {largest_count:.0e} counts in a bin, the statistical errors are smaller than "
            "the error of the linear model of the systematics; check the baselines and protons"
        )
    raise NuctlError(
        f"{failure}, so the data are far outside the range of the model and its systematics; check the "
        "backgrounds, the live time and the power"
    )


def build_fitter(
    problem: Problem, likelihood: SpectrumLikelihood, expansion_point: Array, covariance: Array | None = None
) -> NewtonFitter[SpectrumLikelihood]:
    """Return a NewtonFitter. Raise InputError, naming the isotope and bin, if a spectrum is undetermined."""
    try:
        return NewtonFitter(likelihood, expansion_point, covariance)
    except UndeterminedParameterError as error:
        isotope_index, bin_index = error.index
        raise InputError(
            f"the data do not determine {problem.isotopes[isotope_index]} in bin {bin_index + 1} of "
            f"{likelihood.bin_count}; give it a prior, use wider bins, or add a dataset with another fuel or "
            "an absolute scale"
        ) from error
