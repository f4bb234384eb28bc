"""Aggregation of a run's toys into bands.

The component of a toy's fit that is linear in its fluctuations has a known distribution, and serves as a
control variate. The toys estimate only the small remainder, so errors, bands and bias are far more precise.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nuctl.arrays import Array
from nuctl.decomposition.budget import compute_linear_budget
from nuctl.decomposition.goodness import (
    REJECTION_P_VALUE,
    Chi2,
    compute_chi2_by_dataset,
    compute_compatibility,
)
from nuctl.decomposition.results.bands import Bands
from nuctl.decomposition.results.comparisons import build_data_points, fit_separate_yields
from nuctl.decomposition.results.names import get_dataset_names, list_dataset_settings, rename_datasets
from nuctl.decomposition.results.overview import build_overview, build_residuals
from nuctl.decomposition.results.records import (
    Agreement,
    FittedSpectra,
    FittedYields,
    Impacts,
    Quality,
    UnregularisedFit,
)
from nuctl.decomposition.results.unfolding import Unfolding, select_unfolding
from nuctl.decomposition.run import Run
from nuctl.errors import InputError, NuctlError
from nuctl.inference import mcmc
from nuctl.inference.likelihood import FitBatch
from nuctl.reactor.experiment import list_detector_labels
from nuctl.spectra.binned_model import BinnedFluxModel
from nuctl.spectra.record import Spectra
from nuctl.statistics.ensemble import NORMAL_QUANTILES, compute_moments, compute_quantiles, shrink_covariance
from nuctl.threads import limit_blas_threads

MIN_DRAWS = 100
MAX_DIAGNOSED_DRAWS = 20_000
MAX_FAILED_FRACTION = 0.05

# Each call starts a new pass that yields every toy once.
type ToySource = Callable[[], Iterator[FitBatch]]


class _OutputBasis(NamedTuple):
    """The bins of the result, and the inputs of the bands in them."""

    reference: BinnedFluxModel
    matrix: Array  # from the flattened fitted spectra to the flattened output spectra
    budget: Array  # [source, isotope, bin, bin]
    impacts: Array | None  # [pull, isotope]
    truth: Array | None


class _ToySummary(NamedTuple):
    """The statistics of the output quantities: the flattened spectra, followed by their integrals."""

    bias: Array
    bias_error: Array
    covariance: Array
    quantiles: Array  # [probability, quantity], relative to the truth of the toys
    fitted_bias: Array  # this and the next are those of the flattened fitted spectra
    fitted_covariance: Array


@limit_blas_threads
def build_bands(
    run: Run,
    iter_toys: ToySource,
    *,
    missing: int = 0,
    unfold: bool = False,
    regularise: bool = True,
    accept_bad_fit: bool = False,
) -> Bands:
    """Aggregate toys into bands, holding one batch in memory at a time.

    Args:
        run: The fit to the data.
        iter_toys: Called once for each pass over the toys.
        missing: Number of requested toys that were not computed.
        unfold: Convert the spectra from prompt to neutrino energy.
        regularise: Regularise spectra in neutrino energy, if the data have a response or a smearing.
        accept_bad_fit: Build the bands even if the data reject the model.
    """
    fit, isotopes, is_mcmc = run.fit, run.problem.isotopes, run.problem.options.method == "mcmc"
    unfolding = select_unfolding(run, unfold=unfold, regularise=regularise)
    basis = _build_output_basis(run, unfolding)
    edges_mev = basis.reference.edges_mev
    widths_mev = np.diff(edges_mev)
    quantity_matrix = np.vstack([basis.matrix, np.kron(np.eye(len(isotopes)), widths_mev) @ basis.matrix])

    check_goodness_of_fit(run, accept_bad_fit=accept_bad_fit)
    quality, sampling_efficiency = _compute_quality(run, iter_toys, missing), 1.0
    if is_mcmc:
        quality, sampling_efficiency = _add_chain_diagnostics(quality, iter_toys)
    summary = _summarize_toys(run, iter_toys, quantity_matrix, sampling_efficiency)
    spectrum_size = fit.linearization_spectra.size
    toy_truth = quantity_matrix @ fit.minimum[:spectrum_size]
    toy_mean = toy_truth + summary.bias
    fitted_value = (
        fit.minimum[:spectrum_size] + summary.fitted_bias if is_mcmc else fit.parameters[:spectrum_size]
    )
    value, stored_fit = quantity_matrix @ fitted_value, None
    if unfolding:
        reference = run.problem.reference
        fitted_spectra = Spectra(
            reference.edges_mev,
            fitted_value.reshape(len(isotopes), -1),
            summary.fitted_covariance,
            isotopes=isotopes,
        )
        stored_fit = UnregularisedFit(fitted_spectra, reference)

    def select_fields(quantities: slice, budget_variances: Array, truth: Array | None) -> dict[str, Any]:
        """Return the fields that `FittedSpectra` and `FittedYields` share, for a slice of the quantities."""
        shape = budget_variances.shape[1:]
        band68, band95 = (toy_truth + summary.quantiles)[:, quantities].reshape(2, 2, *shape)
        vectors = {
            "value": value,
            "toy_mean": toy_mean,
            "bias": summary.bias,
            "bias_error": summary.bias_error,
        }
        return {name: vector[quantities].reshape(shape) for name, vector in vectors.items()} | {
            "covariance": summary.covariance[quantities, quantities],
            "budget": np.sqrt(budget_variances.clip(min=0)),
            "band68": band68,
            "band95": band95,
            "truth": truth,
            "isotopes": isotopes,
        }

    spectra_fields = select_fields(slice(-len(isotopes)), np.einsum("sibb->sib", basis.budget), basis.truth)
    true_yields = None if basis.truth is None else basis.truth @ widths_mev
    yield_fields = select_fields(
        slice(-len(isotopes), None), basis.budget @ widths_mev @ widths_mev, true_yields
    )
    name_by_source = get_dataset_names([dataset.name for dataset in run.problem.datasets], run.settings)
    residuals, is_joint = (
        build_residuals(run.solver, _list_detector_names(run)),
        len(run.problem.datasets) > 1,
    )
    bands = Bands(
        spectra=FittedSpectra(
            edges_mev, **spectra_fields, smearing=unfolding.smearing if unfolding else None
        ),
        yields=FittedYields(**yield_fields),
        quality=quality,
        reference=basis.reference,
        overview=build_overview(run.solver),
        settings=select_result_settings(run) | ({"total_only": True} if run.problem.is_total_only else {}),
        seed=run.seed,
        sources=fit.sources,
        stored_fit=stored_fit,
        impacts=_build_impacts(run, basis.impacts, name_by_source),
        residuals=replace(residuals, series=rename_datasets(residuals.series, name_by_source)),
        agreement=_build_agreement(run, name_by_source) if is_joint else None,
        data_points=build_data_points(run.solver) if is_joint else None,
        separate_yields=fit_separate_yields(run.solver, quantity_matrix[-len(isotopes) :])
        if is_joint
        else None,
    )
    if not fit.pull_names.size:
        return bands
    return replace(
        bands,
        pull_names=rename_datasets(fit.pull_names, name_by_source),
        pulls=fit.parameters[spectrum_size:],
        pull_errors=np.sqrt(np.diag(fit.covariance))[spectrum_size:],
        hessian_covariance=fit.covariance,
    )


def check_goodness_of_fit(run: Run, *, accept_bad_fit: bool) -> None:
    """Raise NuctlError if the asymptotic p-value is below REJECTION_P_VALUE, unless `accept_bad_fit`."""
    fit = run.fit
    if fit.p_asymptotic is not None and fit.p_asymptotic < REJECTION_P_VALUE and not accept_bad_fit:
        dataset_names = ", ".join(dataset.name for dataset in run.problem.datasets)
        raise NuctlError(
            f"{dataset_names}: the data reject the model, with χ² = {fit.chi2:,.1f} for {fit.dof:,} degrees "
            f"of freedom (p < {REJECTION_P_VALUE:g}), so the uncertainties are invalid; check the inputs and "
            "their errors, or aggregate the run with `accept_bad_fit=True` to inspect its bands and residuals"
        )


def select_result_settings(run: Run) -> dict[str, Any]:
    """Return the settings of `run` without the keys that describe the layout of its file."""
    return {key: value for key, value in run.settings.items() if key not in ("parts", "data")}


def _build_output_basis(run: Run, unfolding: Unfolding | None) -> _OutputBasis:
    fit, truth = run.fit, run.truth.spectra
    if unfolding is None:
        identity = np.eye(fit.linearization_spectra.size)
        return _OutputBasis(run.problem.reference, identity, fit.budget, fit.impacts, truth)
    matrix, reference = unfolding.matrix, unfolding.smear_reference()
    shape = reference.spectra.shape
    if run.problem.reference.is_prompt and run.truth.neutrino_spectra is not None:
        truth = unfolding.smear_spectra(run.truth.neutrino_spectra)
    elif truth is not None:
        truth = (matrix @ truth.ravel()).reshape(shape)
    # A run stores no covariance between isotopes for each source, and `matrix` mixes them.
    budget, rows = compute_linear_budget(run.solver), matrix.reshape(*shape, -1)
    source_covariances = [rows @ covariance @ rows.mT for covariance in budget.covariance_by_source.values()]
    impacts = budget.impacts.reshape(-1, matrix.shape[1]) @ (np.diff(reference.edges_mev) @ rows).T
    return _OutputBasis(reference, matrix, np.array(source_covariances), impacts, truth)


def _summarize_toys(
    run: Run, iter_toys: ToySource, quantity_matrix: Array, sampling_efficiency: float
) -> _ToySummary:
    """Compute the statistics of `quantity_matrix` times the spectra, over the converged toys."""
    fit, spectrum_size = run.fit, run.fit.linearization_spectra.size
    control_covariance = fit.linear_covariance if run.problem.options.method != "mcmc" else None

    def iter_deviations() -> Iterator[tuple[Array, Any]]:
        """Yield each batch's deviations from the truth, and their linear component (0 if it is not used)."""
        for fits in iter_toys():
            deviations = fits.parameters[fits.converged, :spectrum_size] - fit.minimum[:spectrum_size]
            if control_covariance is None or fits.linear_response is None:
                yield deviations, 0.0
            else:
                yield deviations, fits.linear_response[fits.converged].astype(float)

    def propagate_errors(covariance: Array) -> Array:
        return np.sqrt(np.vecdot(quantity_matrix @ covariance, quantity_matrix))

    toy_count, mean, sample_covariance = compute_moments(
        total - linear for total, linear in iter_deviations()
    )
    effective_toy_count = toy_count * sampling_efficiency
    covariance = sample_covariance if control_covariance is None else sample_covariance + control_covariance
    if fit.linear_covariance is not None and fit.product_covariance is not None:
        if control_covariance is None:
            covariance = shrink_covariance(sample_covariance, fit.linear_covariance, effective_toy_count)
        covariance = covariance + fit.product_covariance
    fitted_covariance = (covariance + covariance.T) / 2
    covariance, bias = quantity_matrix @ covariance @ quantity_matrix.T, quantity_matrix @ mean
    sigma = np.sqrt(np.diag(covariance))
    quantiles = compute_quantiles((total @ quantity_matrix.T for total, _ in iter_deviations()), bias, sigma)
    if control_covariance is not None:
        exact_quantiles = np.outer(
            NORMAL_QUANTILES, propagate_errors(control_covariance + fit.product_covariance)
        )
        linear_batches = (linear @ quantity_matrix.T for _, linear in iter_deviations())
        quantiles += exact_quantiles - compute_quantiles(linear_batches, bias, sigma)
    bias_error = propagate_errors(sample_covariance) / np.sqrt(round(effective_toy_count))
    return _ToySummary(bias, bias_error, (covariance + covariance.T) / 2, quantiles, mean, fitted_covariance)


def _compute_quality(run: Run, iter_toys: ToySource, missing_count: int) -> Quality:
    """Count the failed toys and compute the p-value. Raise NuctlError if too many toys failed."""
    toy_count = converged_count = exceedance_count = 0
    for fits in iter_toys():
        toy_count += len(fits.chi2)
        converged_count += int(fits.converged.sum())
        exceedance_count += int((fits.chi2[fits.converged] >= run.fit.chi2).sum())
    failed_count = toy_count - converged_count
    if converged_count < 2 or failed_count > MAX_FAILED_FRACTION * toy_count:
        alternative = ' or `method="chi2"`' if run.problem.options.method == "cnn" else ""
        raise NuctlError(
            f"{failed_count:,} of {toy_count:,} toys did not converge, and bands from the rest would be "
            f"biased; use wider bins{alternative}"
        )
    return Quality(
        toys=toy_count,
        failed=failed_count,
        missing=missing_count,
        chi2=run.fit.chi2,
        dof=run.fit.dof,
        p_value=(exceedance_count + 1) / (converged_count + 1) if run.fit.dof > 0 else 1.0,
        p_asymptotic=run.fit.p_asymptotic,
    )


def _add_chain_diagnostics(quality: Quality, iter_toys: ToySource) -> tuple[Quality, float]:
    """Return `quality` with R-hat and the effective sample size, and the effective samples per draw."""
    from nuctl.statistics.convergence import compute_convergence  # SciPy is slow to import

    if quality.missing or quality.toys < MIN_DRAWS:
        raise InputError(
            f"chains can be diagnosed only if they are complete and have at least {MIN_DRAWS} draws; "
            f"there are {quality.toys:,} draws, and {quality.missing:,} are missing"
        )
    batches: list[Array] = []
    for fits in iter_toys():
        batches.append(fits.parameters)
        if sum(map(len, batches)) >= MAX_DIAGNOSED_DRAWS:
            break
    chains = mcmc.split_chains(np.concatenate(batches)[:MAX_DIAGNOSED_DRAWS])
    convergence = compute_convergence(chains)
    if failures := convergence.describe_failures():
        raise NuctlError(f'the chains have not mixed: {failures}; increase `toys`, or use `method="chi2"`')
    p_value = (
        Chi2(quality.chi2, quality.dof).p_value if quality.p_asymptotic is None else quality.p_asymptotic
    )
    quality = replace(quality, p_value=p_value, r_hat=convergence.r_hat, ess=convergence.effective_samples)
    return quality, convergence.effective_samples / chains[..., 0].size


def _build_impacts(run: Run, shifts: Array | None, name_by_source: Mapping[str, str]) -> Impacts | None:
    pulls = run.problem.thrown_pulls
    if shifts is None or not pulls:
        return None
    names, systematics = np.array([(pull.name, pull.systematic) for pull in pulls]).T
    return Impacts(rename_datasets(names, name_by_source), systematics, shifts)


def _build_agreement(run: Run, name_by_source: Mapping[str, str]) -> Agreement:
    likelihood, minimum = run.solver.likelihood, run.solver.minimum
    chi2, value_counts = compute_chi2_by_dataset(likelihood, minimum)
    compatibility = np.array(compute_compatibility(likelihood, minimum, run.fit.covariance))
    names = np.array([name_by_source[dataset.name] for dataset in run.problem.datasets])
    return Agreement(names, chi2, value_counts, compatibility)


def _list_detector_names(run: Run) -> list[list[str]]:
    """Return the detector names of each dataset, from the recorded settings."""
    return [
        list_detector_labels(settings.get("experiment", {}).get("detectors", []))
        for settings in list_dataset_settings(run.settings, len(run.problem.datasets))
    ]
