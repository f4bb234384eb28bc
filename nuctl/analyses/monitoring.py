"""Inference of a reactor's power and 239Pu fraction from its counts, given known spectra.

The likelihood of the declared history gets the free parameter block "departures": the differences of the
power and of the 239Pu fraction from the declaration, in each period. The counts are linear in them, so the
fit is one Newton step.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nuctl.analyses.monitoring_result import F239, POWER, Monitoring
from nuctl.analyses.poisson_scores import PoissonScores
from nuctl.analyses.prediction import fill_missing_isotopes
from nuctl.analyses.window_scan import WindowScanResult, scan_windows
from nuctl.arrays import Array
from nuctl.decomposition.goodness import compute_gamma_tail
from nuctl.decomposition.options import ResolvedFitOptions
from nuctl.decomposition.problem import FitDataset, Problem
from nuctl.decomposition.problem_builder import check_sizes
from nuctl.errors import InputError
from nuctl.inference.likelihood import Likelihood, invert_information, marginalize_information
from nuctl.inference.newton import NewtonStep, compute_newton_step
from nuctl.inference.parameters import ParameterBlock
from nuctl.reactor.data.dataset import CountData, Dataset
from nuctl.reactor.data.grouping import assign_time_groups
from nuctl.reactor.data.samples import Samples
from nuctl.reactor.exposure import sum_groups
from nuctl.reactor.fuel import compute_leu_fractions, find_last_running
from nuctl.reactor.history import History
from nuctl.reactor.systematics.time_shapes import BURNUP, CYCLE, FRACTIONS
from nuctl.spectra.binned_model import BinnedFluxModel
from nuctl.spectra.isotopes import MAIN_ISOTOPES, PU239, get_mev_per_fission, reindex_isotopes
from nuctl.spectra.priors import MIN_RELATIVE_ERROR, SpectrumPriors, build_priors_from_spectra
from nuctl.spectra.record import Spectra

MAX_PERIODS = 1500
MIN_FALSE_ALARM = 1e-3
DRAWS_PER_ALARM = 50  # expected number of null draws above the alarm threshold
# If the inferred power differs this much from the declared one, the fit is linearized again around it.
RELINEARIZATION_SIGMAS = 4
MAX_RELINEARIZATIONS = 5
MIN_POWER_FRACTION = 1e-3  # of the full power: the smallest power, and change of power, to linearize around
MIN_POWER_SIGNIFICANCE = 3  # in standard deviations; below it, a period has no 239Pu fraction
DECLARATION_SYSTEMATICS = ("power", FRACTIONS, f"fractions with {BURNUP}", f"fractions by {CYCLE}")
PWR_CYCLE_BURNUP = 20_000  # MWd/tU


class _DepartureFit(NamedTuple):
    declared: Array  # [quantity, period]
    value: Array  # the estimate of the true history
    sigma: Array
    likelihood: Likelihood
    templates: Array  # [detector, quantity, bin, period]
    initial_point: Array
    step: NewtonStep  # from `initial_point`
    p_fit: float


def monitor_reactor(
    dataset: Dataset, spectra: Spectra, reactor_index: int, period_days: float, false_alarm: float, seed: int
) -> Monitoring:
    """Infer one reactor's history, with the others as declared. `spectra` are in the dataset's bins."""
    counts, name = dataset.data, str(dataset.path or "the dataset")
    assert isinstance(counts, CountData)
    history = counts.history
    if not MIN_FALSE_ALARM <= false_alarm <= 0.5:
        raise InputError(f"`false_alarm` is {false_alarm:g}, but must be from {MIN_FALSE_ALARM:g} to 0.5")
    if not period_days > 0:
        raise InputError(f"`period_days` is {period_days:g}, but must be above 0")
    period_count = round(min(max(np.ptp(history.days) / period_days, 1), len(counts.days)))
    if period_count > MAX_PERIODS:
        raise InputError(
            f"{name}: has {period_count:,} periods, over the limit of {MAX_PERIODS}; increase `period_days`"
        )
    if not (history.power_gw[:, reactor_index] > 0).any():
        raise InputError(f"{name}: the reactor's declared power is always 0, so it has no declared fuel")
    sample_periods = assign_time_groups(len(counts.days), period_count)
    row_periods = sample_periods[history.find_count_periods(counts.days)[0]]  # the history may be finer
    period_indices = np.tile(row_periods, (counts.shape[1], 1))
    priors = _build_spectrum_priors(spectra, dataset.reference)
    history = _fill_outage_fractions(history, reactor_index)

    def fit_history(power_gw: Array) -> _DepartureFit:
        """Fit the departures from the history with `power_gw` [sample, reactor]."""
        data = replace(counts, history=replace(history, power_gw=power_gw))
        fit_dataset = FitDataset(name, name, data.build_samples("time", period_count), dataset.reference)
        problem = Problem([fit_dataset], dataset.reference, priors, ResolvedFitOptions(method="chi2"))
        check_sizes(problem, name)
        return _fit_departures(
            problem, _compute_fission_derivatives(data, period_indices, reactor_index), reactor_index
        )

    # The test uses the declared history, but the bands need the systematics to act on the true power.
    fit = declared_fit = fit_history(history.power_gw)
    power_gw, min_power_gw = (
        history.power_gw.copy(),
        MIN_POWER_FRACTION * history.power_gw[:, reactor_index].max(),
    )
    for _ in range(MAX_RELINEARIZATIONS):
        inferred_gw = fit.value[POWER].clip(min=min_power_gw)
        tolerance_gw = np.maximum(RELINEARIZATION_SIGMAS * fit.sigma[POWER], min_power_gw)
        is_discrepant = (abs(inferred_gw - fit.declared[POWER]) > tolerance_gw)[row_periods]
        if not is_discrepant.any():
            break
        power_gw[is_discrepant, reactor_index] = inferred_gw[row_periods[is_discrepant]]
        fit = fit_history(power_gw)
    is_undetected = ~(fit.value[POWER] > MIN_POWER_SIGNIFICANCE * fit.sigma[POWER])
    fit.value[F239, is_undetected] = fit.sigma[F239, is_undetected] = np.nan

    boundaries = np.searchsorted(sample_periods, np.arange(period_count + 1))
    days = np.column_stack([counts.days[boundaries[:-1], 0], counts.days[boundaries[1:] - 1, 1]])
    draw_count = round(DRAWS_PER_ALARM / min(false_alarm, 0.025)) - 1
    scan = _scan_departures(declared_fit, draw_count, seed)
    return Monitoring(
        days=days,
        declared=declared_fit.declared,
        value=fit.value,
        sigma=fit.sigma,
        window=np.array([days[scan.start, 0], days[scan.stop - 1, 1]]),
        departure=scan.departure,
        departure_sigma=scan.departure_sigma,
        delta_chi2=scan.delta_chi2,
        p_value=scan.p_value,
        false_alarm=false_alarm,
        p_fit=fit.p_fit,
    )


def _build_spectrum_priors(spectra: Spectra, reference: BinnedFluxModel) -> SpectrumPriors:
    """Convert known `spectra` to priors. A bin without a variance gets MIN_RELATIVE_ERROR."""
    spectra = fill_missing_isotopes(spectra, reference)
    variance_floor = np.diag((MIN_RELATIVE_ERROR * spectra.value * ~spectra.has_variance).ravel() ** 2)
    return build_priors_from_spectra(
        replace(spectra, covariance=spectra.covariance + variance_floor), reference
    )


def _fill_outage_fractions(history: History, reactor_index: int) -> History:
    """Return `history` with the reactor's last fission fractions in each sample where it is declared off."""
    operating_samples = np.flatnonzero(history.power_gw[:, reactor_index] > 0)
    last_operating_samples = operating_samples[find_last_running(operating_samples, len(history.days))]
    fractions = history.fission_fractions.copy()
    fractions[:, reactor_index] = fractions[last_operating_samples, reactor_index]
    return replace(history, fission_fractions=fractions)


def _fit_departures(problem: Problem, fission_derivatives: Array, reactor_index: int) -> _DepartureFit:
    """Fit `problem` with the block "departures", which changes the fissions by `fission_derivatives`."""
    samples = problem.datasets[0].data
    assert isinstance(samples, Samples)
    transfer, channels = samples.transfer, samples.transfer.get_reactor_channels(reactor_index)
    counts_per_fission = (transfer.nominal * transfer.compute_amplitudes(problem.priors.value))[..., channels]
    templates = np.einsum("dbi,qdit->dqbt", counts_per_fission, fission_derivatives)
    block = ParameterBlock("departures", (len(fission_derivatives), samples.exposure.sample_count))
    likelihood = problem.build_likelihood(problem.initial_spectra).append_block(block, templates)
    departure_slice, initial_point = (
        likelihood.block_slices[block.name],
        likelihood.pack_spectra(problem.initial_spectra),
    )
    step = compute_newton_step(likelihood, initial_point)

    # The true history is the declared one, plus the departures, plus the pulls of the declaration's errors.
    declared, pull_jacobian = _compute_declared_history(
        problem, samples, fission_derivatives[POWER], channels
    )
    pull_slice, pull_jacobian = likelihood.block_slices["pulls"], pull_jacobian.reshape(block.size, -1)

    def propagate(parameters: Array) -> Array:
        """Apply the Jacobian of the true history to `parameters` [parameter, ...]."""
        return parameters[departure_slice] + pull_jacobian @ parameters[pull_slice]

    value = declared.ravel() + propagate(step.displacement)
    sigma = np.sqrt(np.diag(propagate(propagate(step.covariance).T)))
    is_determined = step.has_information[departure_slice]

    expected = likelihood.compute_expected((initial_point + step.displacement)[None])
    chi2 = likelihood.compute_chi2(likelihood.observed, expected)[0]
    _, chi2_mean, chi2_variance = likelihood.compute_chi2_moments(expected)
    fitted_count = step.has_information.sum()
    return _DepartureFit(
        declared=declared,
        value=np.where(is_determined, value, np.nan).reshape(block.shape),
        sigma=np.where(is_determined, sigma, np.nan).reshape(block.shape),
        likelihood=likelihood,
        templates=templates,
        initial_point=initial_point,
        step=step,
        p_fit=compute_gamma_tail(chi2, chi2_mean - fitted_count, chi2_variance - 2 * fitted_count),
    )


def _scan_departures(fit: _DepartureFit, draw_count: int, seed: int) -> WindowScanResult:
    """Test the hypothesis that all departures of `fit` are 0."""
    likelihood, step, point = fit.likelihood, fit.step, fit.initial_point
    detector_count, quantity_count, _, period_count = fit.templates.shape
    cell_templates = fit.templates.transpose(3, 1, 0, 2).reshape(period_count, quantity_count, -1)
    departure_slice = likelihood.block_slices["departures"]

    def build_poisson_scores(point: Array) -> PoissonScores:
        weights = [term.compute_weights(point[term.columns]) for term in likelihood.terms[:detector_count]]
        return PoissonScores.from_cells(cell_templates, np.concatenate(weights).T)

    poisson_scores = build_poisson_scores(point)
    if poisson_scores.periods.size:
        # The initial point follows the fluctuation of each bin's total. At low counts that distorts the
        # Poisson means, so they are taken from the fit without departures.
        others = slice(departure_slice.start)
        null_step = invert_information(step.information[others, others]) @ (
            step.information[others] @ step.displacement
        )
        point = point + np.pad(null_step, (0, len(point) - len(null_step)))
        step, poisson_scores = compute_newton_step(likelihood, point), build_poisson_scores(point)
    return scan_windows(
        likelihood.layout.extract_block("departures", step.displacement),
        marginalize_information(step.information, departure_slice),
        poisson_scores,
        draw_count,
        seed,
    )


def _compute_fission_derivatives(counts: CountData, period_indices: Array, reactor_index: int) -> Array:
    """Return the derivatives of the reactor's fission exposure, as [quantity, detector, isotope, period].

    The other fractions follow that of 239Pu with their mean slopes over the cycle of a PWR.
    """
    history, channels = counts.history, counts.transfer.get_reactor_channels(reactor_index)
    cycle_change = np.diff(compute_leu_fractions(np.array([0, PWR_CYCLE_BURNUP])), axis=0)[0]
    fraction_slopes = reindex_isotopes(cycle_change / cycle_change[PU239], MAIN_ISOTOPES, history.isotopes)

    def sum_fissions(variant: History) -> Array:
        return sum_groups(
            variant.compute_channel_exposure()[:, channels], period_indices, period_indices.max() + 1
        )

    f239_step = 1e-4
    shifted_history = replace(
        history, fission_fractions=history.fission_fractions + f239_step * fraction_slopes
    )
    power_derivative = sum_fissions(replace(history, power_gw=np.ones_like(history.power_gw)))
    return np.array([power_derivative, (sum_fissions(shifted_history) - sum_fissions(history)) / f239_step])


def _compute_declared_history(
    problem: Problem, samples: Samples, fissions_per_gw: Array, channels: slice
) -> tuple[Array, Array]:
    """Return the declared values [quantity, period], and their derivatives [quantity, period, pull].

    `fissions_per_gw` is [detector, isotope, period]. A period without exposure has NaN values.
    """
    mev_per_fission = get_mev_per_fission(problem.isotopes)
    fissions = samples.exposure.columns[:, channels].sum(axis=0)
    total_fissions, energy_per_gw = fissions.sum(axis=0), mev_per_fission @ fissions_per_gw.sum(axis=0)
    with np.errstate(invalid="ignore", divide="ignore"):
        power_gw, f239 = mev_per_fission @ fissions / energy_per_gw, fissions[PU239] / total_fissions
        power_gradient = np.outer(mev_per_fission, 1 / energy_per_gw)
        f239_gradient = (np.eye(len(fissions))[PU239, :, None] - f239) / total_fissions
    gradients = np.nan_to_num([power_gradient, f239_gradient], posinf=0, neginf=0)
    fission_shifts = _compute_declaration_shifts(problem, samples)[:, channels]
    return np.array([power_gw, f239]), np.einsum("qit,nit->qtn", gradients, fission_shifts)


def _compute_declaration_shifts(problem: Problem, samples: Samples) -> Array:
    """Return the change of exposure [pull, channel, period] from each pull of DECLARATION_SYSTEMATICS."""
    model, row_by_name = samples.model, {pull.name: row for row, pull in enumerate(problem.pulls)}
    shifts = np.zeros((len(row_by_name), *samples.exposure.columns.shape[1:]))
    for detector, nominal_transfer in enumerate(samples.transfer.nominal):
        for pull_names, channels, slope, time_shapes in model.iter_detector_effects(detector):
            if not pull_names or model.pulls[pull_names[0]].systematic not in DECLARATION_SYSTEMATICS:
                continue
            if time_shapes is None:
                exposure = samples.exposure.columns[None, detector, channels]
            else:
                exposure = model.get_shaped_exposure(detector, channels, time_shapes)
            relative_change = slope.sum(axis=0) / nominal_transfer[:, channels].sum(axis=0)
            rows = np.array([row_by_name[name] for name in pull_names])
            shifts[rows[:, None], channels] += relative_change[:, None] * exposure
    return shifts
