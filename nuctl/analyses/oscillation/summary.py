"""From an oscillation fit to its result."""

import numpy as np

from nuctl.analyses.oscillation.fit import MIXING_BLOCK, OscillationFit
from nuctl.analyses.oscillation.parameters import PARAMETER_NAMES, THETA12_NAMES
from nuctl.analyses.oscillation.result import OscillationResult
from nuctl.analyses.oscillation.scan import Scan
from nuctl.analyses.oscillation.survival import compute_survival_points
from nuctl.arrays import Array
from nuctl.decomposition.goodness import compute_chi2_by_dataset
from nuctl.decomposition.likelihood import PULLS_BLOCK, SPECTRA_BLOCK
from nuctl.inference.newton import compute_newton_step
from nuctl.reactor.oscillation_settings import Oscillation
from nuctl.spectra.record import Spectra


def build_result(fit: OscillationFit) -> OscillationResult:
    """Return the estimates, the goodness of fit, the pulls, the spectra and the scan of `fit`."""
    data, problem = fit.model.data, fit.model.problem
    likelihood, point = fit.profile.linearize(fit.best)
    covariance, slices = compute_newton_step(likelihood, point).covariance, likelihood.block_slices
    sigmas = np.sqrt(abs(np.diag(covariance)))
    mixings = [data.mixings[0].replace_values(fit.extract_theta(minimum)) for minimum in fit.minima]
    minimum_values = np.array([list(map(mixing.get_value, PARAMETER_NAMES)) for mixing in mixings])

    # The parameters are the last columns of the likelihood, in this order.
    parameters = [*fit.linear_parameters, *fit.profile.parameters]
    intervals = dict(fit.intervals)
    for parameter, sigma in zip(fit.linear_parameters, sigmas[slices[MIXING_BLOCK]], strict=True):
        value = mixings[0].get_value(parameter.name)
        intervals[parameter.name] = value + sigma * parameter.choose_unit(value) * np.array([-1, 1])
    statuses = {parameter.name: "constrained" if parameter.prior else "free" for parameter in parameters}
    columns = dict(zip(statuses, range(len(point) - len(parameters), len(point)), strict=True))
    for name, other_name in (THETA12_NAMES, THETA12_NAMES[::-1]):
        if name in statuses and other_name not in statuses:
            statuses[other_name], columns[other_name] = statuses[name], columns[name]
            intervals[other_name] = _convert_interval(mixings[0], name, intervals[name], other_name)

    pull_names = [pull.name for pull in problem.fitted_pulls] if problem else []
    pull_slice, spectra = slices.get(PULLS_BLOCK, slice(0)), None
    if problem:
        spectra_covariance = covariance[slices[SPECTRA_BLOCK], slices[SPECTRA_BLOCK]]
        edges_mev = problem.reference.edges_mev
        spectra = Spectra(
            edges_mev, fit.extract_spectra(fit.best), spectra_covariance, isotopes=problem.isotopes
        )
    (_, dof), p_value = fit.goodness
    dataset_chi2, dataset_sizes = compute_chi2_by_dataset(likelihood, point)
    return OscillationResult(
        names=np.array(PARAMETER_NAMES),
        statuses=np.array([statuses.get(name, "fixed") for name in PARAMETER_NAMES]),
        values=minimum_values[0],
        intervals=np.array(
            [
                intervals.get(name, [value, value])
                for name, value in zip(PARAMETER_NAMES, minimum_values[0], strict=True)
            ]
        ),
        correlation=_compute_correlation(covariance, [columns.get(name, -1) for name in PARAMETER_NAMES]),
        minimum_values=minimum_values,
        minimum_chi2=np.array([minimum.chi2 for minimum in fit.minima]),
        dof=dof,
        p_value=p_value,
        null_chi2=fit.null and fit.null.chi2,
        dataset_names=np.array(data.names),
        dataset_chi2=dataset_chi2,
        dataset_sizes=dataset_sizes.astype(int),
        pull_names=np.array(pull_names, str),
        pulls=point[pull_slice],
        pull_sigmas=sigmas[pull_slice],
        spectra=spectra,
        reference=problem.reference if problem else None,
        survival=compute_survival_points(fit, data.list_mixings(fit.extract_theta(fit.best))),
        scan=_build_scan(fit),
    )


def _convert_interval(mixing: Oscillation, name: str, ends: Array, other_name: str) -> Array:
    """Convert the interval `ends` of one form of θ12 to the other form. NaN stays NaN."""
    converted = np.array(
        [mixing.replace_values({name: end}).get_value(other_name) for end in ends.clip(0, 1)]
    )
    return converted[::-1] if mixing.get_value("sin2_theta12") > 0.5 else converted


def _compute_correlation(covariance: Array, columns: list[int]) -> Array:
    """Return the correlations of `columns`, of which -1 is a fixed parameter and is uncorrelated."""
    block = np.pad(covariance, (0, 1))[np.ix_(columns, columns)]
    sigmas = np.sqrt(np.where(np.diag(block) > 0, np.diag(block), np.inf))
    correlation = block / np.outer(sigmas, sigmas)
    np.fill_diagonal(correlation, 1)
    return correlation


def _build_scan(fit: OscillationFit) -> Scan | None:
    if fit.grid is None:
        return None
    first_axis, second_axis, *_ = *fit.grid.axes.values(), None
    delta_chi2 = np.array([point.chi2 for point in fit.grid_fits]) - fit.best.chi2
    return Scan(np.array(fit.grid.names), first_axis, second_axis, delta_chi2.clip(min=0))
