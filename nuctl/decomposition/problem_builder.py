"""Construction of a `Problem` from datasets and settings, with the checks that it can be fitted."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nuctl.arrays import Array
from nuctl.decomposition.fast_oscillation import restore_prior
from nuctl.decomposition.options import ResolvedFitOptions
from nuctl.decomposition.problem import MIN_EVOLUTION, FitDataset, Problem, matches_systematic_name
from nuctl.decomposition.table_terms import TableModel, adopt_published_priors
from nuctl.errors import InputError
from nuctl.formats.settings import diff_settings, validate_settings
from nuctl.reactor.data.dataset import CountData, Dataset
from nuctl.reactor.data.samples import POOLED_SAMPLE_COUNT, Samples
from nuctl.reactor.data.yield_table import YieldTable
from nuctl.reactor.experiment import Experiment
from nuctl.reactor.history import ReactorOperation
from nuctl.reactor.transfer import are_arrays_close
from nuctl.spectra.binned_model import BinnedFluxModel
from nuctl.spectra.flux_models import load_configured_model
from nuctl.spectra.isotopes import (
    KNOWN_ISOTOPES,
    MEASURED_ISOTOPE_INDICES,
    Isotopes,
    build_isotope_axis,
    reindex_isotopes,
)
from nuctl.spectra.priors import SpectrumPriors, build_priors, build_priors_from_spectra
from nuctl.spectra.record import Spectra
from nuctl.spectra.settings import Prior, Priors

MIN_COUNTS_PER_BIN = 10
MINOR_FRACTION = 0.05  # an isotope whose fission fraction stays below this needs a prior
MAX_DATASETS = 16
MAX_PULLS = 3400
MAX_FIRST_ORDER_BASELINE_M = 3000

LogFunction = Callable[[str], object]


def build_problem(
    datasets: Sequence[Dataset],
    options: ResolvedFitOptions,
    config: Experiment | None = None,
    priors: Spectra | None = None,
    log: LogFunction = lambda _: None,
    *,
    min_bin_counts: float = MIN_COUNTS_PER_BIN,
) -> Problem:
    """Return the problem of fitting `datasets` jointly, on the union of their isotope axes.

    `config` and `priors` are applied by `apply_priors`. Datasets with different bins are fitted in neutrino
    energy, in the bins `config.joint.neutrino_edges_mev` if these are set.
    """
    if not 0 < len(datasets) <= MAX_DATASETS:
        raise InputError(f"there are {len(datasets)} datasets, but there must be 1 to {MAX_DATASETS}")
    config = config or Experiment()
    isotopes = build_isotope_axis(isotope for dataset in datasets for isotope in dataset.isotopes)
    aligned_datasets = [_upgrade_long_baseline(dataset).select_isotopes(isotopes) for dataset in datasets]
    fit_datasets = _build_fit_datasets(aligned_datasets, options)
    overridden_isotopes = config.priors.model_fields_set if priors is None else set(isotopes)
    prior_by_isotope = _merge_prior_settings(datasets, overridden_isotopes)

    reference = fit_datasets[0].reference
    has_common_bins = all(reference.has_same_bins(dataset.reference) for dataset in fit_datasets)
    if has_common_bins and not config.joint.neutrino_edges_mev:
        dataset_priors = _merge_stored_priors(datasets, isotopes)
    else:
        reference = _build_neutrino_energy_model(aligned_datasets, config)
        fit_datasets = [
            replace(dataset, response=dataset.reference.compute_response(reference.edges_mev))
            for dataset in fit_datasets
        ]
        dataset_priors = _build_selected_priors(prior_by_isotope, reference)
    problem = Problem(fit_datasets, reference, dataset_priors, options)
    problem = apply_priors(problem, config, priors, log, min_bin_counts)
    return _adopt_published_priors(problem, prior_by_isotope, config.priors, priors)


def append_dataset(
    problem: Problem,
    stored_settings: dict[str, Any],
    dataset: Dataset,
    options: ResolvedFitOptions,
    run_name: str,
    log: LogFunction,
) -> Problem:
    """Return `problem` with the samples of `dataset` appended, and with `options`.

    `stored_settings` are the dataset settings of the run `run_name`, which `problem` belongs to. Raise
    InputError unless `dataset` has new samples of the same experiment.
    """
    problem = restore_prior(problem, _parse_experiment(stored_settings).oscillation.dm2_32_ev2)
    prefix, last_dataset = f"{_get_dataset_name(dataset, 0)}: cannot update {run_name}", problem.datasets[-1]
    if extra_isotopes := [isotope for isotope in dataset.isotopes if isotope not in problem.isotopes]:
        raise InputError(
            f"{prefix}: its fuel has {extra_isotopes[0]}, which the run lacks; fit all datasets in a new run"
        )
    stored_samples, counts = last_dataset.data, dataset.select_isotopes(problem.isotopes).data
    if not (isinstance(stored_samples, Samples) and isinstance(counts, CountData)):
        raise InputError(f"{prefix}: a table of yields has no time samples")
    if len({stored_dataset.experiment for stored_dataset in problem.datasets}) > 1:
        raise InputError(f"{prefix}: it is a joint fit; fit all datasets in a new run")
    new_samples = _build_samples(counts, options, stored_samples.operation)

    setting_differences = _diff_experiments(dataset.settings, stored_settings)
    # A run of format 1.0 stores no operation history, and its response and systematics differ from the
    # current ones. It is therefore compared by its settings, and remains a separate dataset.
    is_format_1 = not stored_samples.operation
    has_same_model = (
        not setting_differences if is_format_1 else stored_samples.transfer.is_close(new_samples.transfer)
    )
    has_same_time_axis = dataset.settings.get("dated") == stored_settings.get("dated")
    has_same_cells = stored_samples.values.shape[:2] == new_samples.values.shape[:2]
    if not (has_same_model and has_same_time_axis and has_same_cells):
        cause = "; ".join(setting_differences[:3]) or "its tables differ"
        raise InputError(f"{prefix}: it is another experiment ({cause})")
    for stored_dataset in problem.datasets:
        data = stored_dataset.data
        if isinstance(data, Samples) and (overlap := data.find_overlap(new_samples)):
            raise InputError(f"{prefix}: the run already contains its samples {_format_day_range(overlap)}")

    if is_format_1:
        log(f"the samples of {run_name} are of format 1.0, so their systematics stay constant in time")
        new_dataset = replace(last_dataset, name=_get_dataset_name(dataset, 1), data=new_samples)
        return replace(problem, datasets=[*problem.datasets, new_dataset], options=options)
    extended_dataset = replace(last_dataset, data=stored_samples.append_samples(new_samples))
    return replace(problem, datasets=[*problem.datasets[:-1], extended_dataset], options=options)


def apply_priors(
    problem: Problem,
    config: Experiment,
    priors: Spectra | None,
    log: LogFunction,
    min_bin_counts: float = MIN_COUNTS_PER_BIN,
) -> Problem:
    """Apply the flux model, priors and shared systematics that `config` sets, and validate the problem.

    `priors` take precedence over `config` for each isotope in which they have a variance.
    """
    if "flux_model" in config.model_fields_set:
        reference = problem.reference.replace_model(load_configured_model(config.flux_model))
        datasets = [
            replace(dataset, reference=reference) if dataset.response is None else dataset
            for dataset in problem.datasets
        ]
        problem = replace(problem, datasets=datasets, reference=reference)
    source = ", ".join(dataset.name for dataset in problem.datasets)
    merged_priors = _override_priors(problem, config.priors, priors, source)

    fractions, dataset_weights = zip(
        *(dataset.data.compute_fuel_fractions() for dataset in problem.datasets), strict=True
    )
    all_fractions = np.concatenate(fractions, axis=-1)
    if not any(weights.any() for weights in dataset_weights):
        raise InputError(f"{source}: no detector was live while a reactor was on")
    for index in MEASURED_ISOTOPE_INDICES:
        if all_fractions[index].max() < MINOR_FRACTION and not merged_priors.has_variance[index].any():
            isotope = problem.isotopes[index]
            log(f"{isotope} gives under {MINOR_FRACTION:.0%} of the fissions, so it gets the default prior")
            default_prior = _build_selected_priors({isotope: Prior()}, problem.reference)
            merged_priors = merged_priors.fill_missing_bins(
                default_prior, _build_isotope_mask(problem.isotopes, [isotope])
            )
    if not problem.options.rate_priors:
        merged_priors = merged_priors.remove_rate_error()

    shared_systematics = config.joint.shared or problem.shared_systematics
    problem = replace(problem, priors=merged_priors, shared_systematics=shared_systematics)
    check_sizes(problem, source, min_bin_counts)
    if problem.is_total_only:
        log("there is no fuel evolution, so the result is the total spectrum, not those of 235U and 239Pu")
    return problem


def check_separation(problem: Problem) -> None:
    """Raise InputError if `problem` measures only the total spectrum."""
    if problem.is_total_only:
        raise InputError(
            f"{', '.join(dataset.name for dataset in problem.datasets)}: there is no fuel evolution, so 235U "
            f"and 239Pu cannot be separated: f239 / (f235 + f239) varies by {problem.fuel_evolution:.1g}, "
            f"and at least {MIN_EVOLUTION:g} is needed"
        )


def check_sizes(problem: Problem, source: str, min_bin_counts: float = MIN_COUNTS_PER_BIN) -> None:
    """Raise InputError for an unknown shared systematic, too many pulls, or a bin with too few counts."""
    for name in problem.shared_systematics:
        if not any(matches_systematic_name(pull, name) for pull in problem.pulls):
            valid_names = ", ".join(dict.fromkeys(pull.systematic for pull in problem.pulls)) or "none"
            raise InputError(f"{source}: no systematic is named '{name}'; the systematics are: {valid_names}")
    if len(problem.pulls) > MAX_PULLS:
        raise InputError(
            f"{source}: its systematics have {len(problem.pulls):,} pulls, over the limit of {MAX_PULLS:,}; "
            "increase the settings burnup_days or drift_days, or set some time-dependent systematics to 0"
        )
    count_datasets = [dataset for dataset in problem.datasets if isinstance(dataset.data, Samples)]
    for dataset in count_datasets:
        same_experiment = (other for other in count_datasets if other.experiment == dataset.experiment)
        bin_totals = sum(other.data.values.sum(axis=(0, 2)) for other in same_experiment)
        if (lowest_total := np.min(bin_totals)) < min_bin_counts:
            low_mev, high_mev = dataset.reference.edges_mev[np.argmin(bin_totals) :][:2]
            raise InputError(
                f"{dataset.name}: the bin from {low_mev:g} to {high_mev:g} MeV has {lowest_total:.3g} counts "
                f"in all, and at least {min_bin_counts} are needed; merge it with an adjacent bin"
            )


def _upgrade_long_baseline(dataset: Dataset) -> Dataset:
    """Rebuild the mixing pulls if an earlier release stored them to first order where that is not enough."""
    detectors = dataset.settings.get("experiment", {}).get("detectors", [])
    is_long = any(max(detector["baselines_m"]) > MAX_FIRST_ORDER_BASELINE_M for detector in detectors)
    return dataset.restore_propagation() if is_long else dataset


def _build_fit_datasets(datasets: Sequence[Dataset], options: ResolvedFitOptions) -> list[FitDataset]:
    """Group each dataset's samples, and assign the datasets to experiments."""
    if options.group_by and not any(isinstance(dataset.data, CountData) for dataset in datasets):
        raise InputError("a table of yields is grouped already; omit `group_by`")
    fit_datasets: dict[int, FitDataset] = {}
    operation_by_experiment: dict[str, ReactorOperation] = {}
    # In chronological order, so that a later slice of an experiment continues the cycles of an earlier one.
    start_days = [
        dataset.data.history.days[0, 0] if isinstance(dataset.data, CountData) else 0 for dataset in datasets
    ]
    for index in np.argsort(start_days, kind="stable").tolist():
        dataset, name = datasets[index], _get_dataset_name(datasets[index], index)
        matching_experiments = (
            earlier.experiment
            for earlier_index, earlier in fit_datasets.items()
            if _is_same_experiment(datasets[earlier_index], dataset)
        )
        experiment, data = next(matching_experiments, name), dataset.data
        if isinstance(data, CountData):
            earlier_operation = operation_by_experiment.get(experiment)
            operation_by_experiment[experiment] = (
                earlier_operation.concatenate(data.history) if earlier_operation else data.history
            )
            data = _build_samples(data, options, earlier_operation)
        fit_dataset = FitDataset(name, experiment, data, dataset.reference)
        for earlier in fit_datasets.values():
            _check_disjoint(fit_dataset, earlier)
        fit_datasets[index] = fit_dataset
    return [fit_datasets[index] for index in range(len(datasets))]


def _check_disjoint(dataset: FitDataset, other: FitDataset) -> None:
    """Raise InputError if the datasets have equal values, or overlapping samples of one experiment."""
    if are_arrays_close(other.data.values, dataset.data.values):
        raise InputError(f"{dataset.name}: has the same data as {other.name}, which would count twice")
    if not (isinstance(dataset.data, Samples) and isinstance(other.data, Samples)):
        return
    if other.experiment == dataset.experiment and (overlap := other.data.find_overlap(dataset.data)):
        raise InputError(
            f"{dataset.name}: shares its samples {_format_day_range(overlap)} with {other.name}, which would "
            "count twice"
        )


def _is_same_experiment(dataset: Dataset, other: Dataset) -> bool:
    """Return whether both are counts with the same transfer and, if they are simulated, the same seed."""
    if not (isinstance(dataset.data, CountData) and isinstance(other.data, CountData)):
        return False
    return dataset.seed == other.seed and dataset.data.transfer.is_close(other.data.transfer)


def _build_samples(
    counts: CountData, options: ResolvedFitOptions, earlier_operation: ReactorOperation | None
) -> Samples:
    group_count = options.groups if options.group_by else POOLED_SAMPLE_COUNT
    return counts.build_samples(options.group_by, group_count, earlier_operation)


def _build_neutrino_energy_model(datasets: Sequence[Dataset], config: Experiment) -> BinnedFluxModel:
    """Return the flux model in the neutrino bins of `config`, or of the first dataset with several bins."""
    dataset = next((dataset for dataset in datasets if dataset.reference.model.bins > 1), datasets[0])
    reference, model_settings = dataset.reference, _parse_experiment(dataset.settings).flux_model
    edges_mev = reference.edges_mev if reference.neutrino_edges_mev is None else reference.neutrino_edges_mev
    rebinned = reference.rebin_in_neutrino_energy(np.array(config.joint.neutrino_edges_mev or edges_mev))
    # A model's table may no longer exist, so its errors are then those propagated from the dataset's bins.
    return rebinned if model_settings.table else rebinned.replace_model(load_configured_model(model_settings))


def _merge_prior_settings(
    datasets: Sequence[Dataset], overridden_isotopes: set[str]
) -> dict[str, Prior | None]:
    """Return each isotope's prior setting, from the first dataset that has the isotope.

    Raise InputError if another dataset has a different setting, unless it is in `overridden_isotopes`.
    """
    prior_by_isotope: dict[str, Prior | None] = {}
    source_by_isotope: dict[str, str] = {}
    for index, dataset in enumerate(datasets):
        raw_settings = dataset.settings.get("experiment", {}).get("priors", {})
        settings = validate_settings(raw_settings, Priors, source="the settings of the dataset")
        name = _get_dataset_name(dataset, index)
        for isotope in dataset.isotopes:
            first_prior = prior_by_isotope.setdefault(isotope, prior := settings.get_prior(isotope))
            first_source = source_by_isotope.setdefault(isotope, name)
            if prior != first_prior and isotope not in overridden_isotopes:
                raise InputError(
                    f"{name}: has another prior for {isotope} than {first_source}; set priors.{isotope} in "
                    "`config`"
                )
    return prior_by_isotope


def _merge_stored_priors(datasets: Sequence[Dataset], isotopes: Isotopes) -> SpectrumPriors:
    """Return each isotope's stored prior, from the first dataset that has the isotope."""
    priors, merged_isotopes = datasets[0].priors.select_isotopes(isotopes), set(datasets[0].isotopes)
    for dataset in datasets[1:]:
        if new_isotopes := set(dataset.isotopes) - merged_isotopes:
            mask = _build_isotope_mask(isotopes, new_isotopes)
            priors = priors.fill_missing_bins(dataset.priors.select_isotopes(isotopes), mask)
            merged_isotopes |= new_isotopes
    return priors


def _override_priors(
    problem: Problem, settings: Priors, spectra: Spectra | None, source: str
) -> SpectrumPriors:
    """Return `problem.priors`, overridden by the isotopes that `settings` set and then by `spectra`."""
    priors, isotopes, configured_isotopes = problem.priors, problem.isotopes, settings.model_fields_set
    for isotope in sorted(configured_isotopes.difference(isotopes)):
        if getattr(settings, isotope) is not None:
            raise InputError(f"{source}: priors.{isotope} is set, but the fuel has no {isotope}; remove it")
    if configured_isotopes:
        prior_by_isotope = {isotope: settings.get_prior(isotope) for isotope in configured_isotopes}
        priors = _build_selected_priors(prior_by_isotope, problem.reference).fill_missing_bins(
            priors, ~_build_isotope_mask(isotopes, configured_isotopes)
        )
    if spectra is not None:
        largest_errors = reindex_isotopes(spectra.sigma, spectra.isotopes, isotopes).max(
            axis=1, keepdims=True
        )
        priors = build_priors_from_spectra(spectra, problem.reference).fill_missing_bins(
            priors, largest_errors == 0
        )
    return priors


def _adopt_published_priors(
    problem: Problem, prior_by_isotope: Mapping[str, Prior | None], settings: Priors, spectra: Spectra | None
) -> Problem:
    """Replace the default priors by those inside a published posterior. Priors that the user set are kept."""
    user_isotopes = set(settings.model_fields_set)
    user_isotopes |= {name for name, prior in prior_by_isotope.items() if prior != Priors().get_prior(name)}
    if spectra is not None:
        user_isotopes.update(np.array(spectra.isotopes)[spectra.has_variance.any(axis=1)])
    models = (
        TableModel(dataset.data, dataset.reference.edges_mev, dataset.response)
        for dataset in problem.datasets
        if isinstance(dataset.data, YieldTable) and dataset.data.prior_mask.any()
    )
    is_replaceable = ~np.isin(problem.isotopes, list(user_isotopes))
    return replace(problem, priors=adopt_published_priors(problem.priors, models, is_replaceable))


def _build_selected_priors(
    prior_by_isotope: Mapping[str, Prior | None], reference: BinnedFluxModel
) -> SpectrumPriors:
    """Build the priors in `prior_by_isotope`, with all other isotopes free."""
    settings = {isotope: prior_by_isotope.get(isotope) or Prior(free=True) for isotope in KNOWN_ISOTOPES}
    return build_priors(Priors().model_copy(update=settings), reference)


def _build_isotope_mask(isotopes: Isotopes, selected_isotopes: Iterable[str]) -> Array:
    """Return a mask [isotope, 1] that is true for `selected_isotopes`."""
    return np.isin(isotopes, list(selected_isotopes))[:, None]


def _diff_experiments(settings: dict[str, Any], stored_settings: dict[str, Any]) -> list[str]:
    """List the differences between two datasets' experiments, ignoring the section `sampling`."""
    requested, stored = (
        _parse_experiment(dataset_settings).model_dump(mode="json") | {"dated": dataset_settings.get("dated")}
        for dataset_settings in (settings, stored_settings)
    )
    differences = diff_settings(requested, stored, "experiment")
    return [difference for difference in differences if ".sampling" not in difference]


def _parse_experiment(dataset_settings: dict[str, Any]) -> Experiment:
    raw_settings = dataset_settings.get("experiment", {})
    return validate_settings(raw_settings, Experiment, source="the settings of the dataset")


def _get_dataset_name(dataset: Dataset, index: int) -> str:
    return str(dataset.path or f"dataset {index + 1}")


def _format_day_range(days: tuple[float, float]) -> str:
    return "from day {:g} to day {:g}".format(*days)
