"""Hypothesis tests, predictions, forecasts and monitoring, on objects. No function here writes a file."""

from collections.abc import Sequence
from typing import Any, Unpack

from nuctl.analyses.forecast import Forecast, ForecastInputs, build_asimov_dataset, build_design_grid
from nuctl.analyses.hypotheses_result import Hypotheses
from nuctl.analyses.monitoring import monitor_reactor
from nuctl.analyses.monitoring_result import Monitoring
from nuctl.analyses.oscillation.parameters import STERILE_SPLITTING
from nuctl.analyses.prediction import Prediction, predict_experiment, project_spectra
from nuctl.arrays import ensure_list
from nuctl.decomposition.goodness import REJECTION_P_VALUE
from nuctl.decomposition.results.bands import Bands
from nuctl.errors import InputError, NuctlError
from nuctl.formats.files import PathLike
from nuctl.options import expand_options, list_flags
from nuctl.reactor.data.dataset import CountData, Dataset
from nuctl.spectra.folding import are_edges_equal
from nuctl.spectra.isotopes import validate_fission_fractions
from nuctl.spectra.record import Spectra
from nuctl.threads import limit_blas_threads
from nuctl.workflows.analyses.axes import format_axis, parse_axis
from nuctl.workflows.analyses.hypothesis_toys import build_test, build_test_problem
from nuctl.workflows.analyses.provenance import extend_result_command, is_hdf5_path, list_commands
from nuctl.workflows.analyses.scan import compute_scan, parse_scan
from nuctl.workflows.analyses.spectra_sources import SpectraSource, load_spectra
from nuctl.workflows.common import build_command, copy_result, is_path
from nuctl.workflows.decomposition.inputs import (
    DatasetSources,
    ExperimentSource,
    convert_config_to_flags,
    drop_commands,
    load_datasets,
    load_experiment,
    load_fit_settings,
    serialize_fit_settings,
)
from nuctl.workflows.decomposition.setting_checks import UserSettings
from nuctl.workflows.decomposition.step_settings import check_forecast, check_prediction
from nuctl.workflows.in_memory import iter_toy_chunks
from nuctl.workflows.options import (
    DesignOptions,
    ForecastOptions,
    HypothesesOptions,
    MonitorOptions,
    PredictOptions,
)


@expand_options
@copy_result
@limit_blas_threads
def hypotheses(dataset: DatasetSources, **options: Unpack[HypothesesOptions]) -> Hypotheses:
    """Test whether 235U, 239Pu, all isotopes or none have the deficit against a flux model, and the bump.

    Each hypothesis gets `toys` importance-sampled toys, which are computed in this process.

    Args:
        dataset: A `Dataset` or its file, or a list of them for a joint fit.

    Returns:
        The Δχ² and the p-value of each hypothesis with its error, and the fitted deficit and bump.

    Raises:
        InputError: A dataset or an option is invalid, or the data do not constrain both isotopes.
        NuctlError: The data reject the model and `accept_bad_fit` is False.
    """
    problem, settings = build_test_problem(dataset, options)
    test = build_test(problem, settings, options)
    toy_count = options["toys"] or test.default_toy_count
    result = test.build_result(iter_toy_chunks(test, toy_count))
    return extend_result_command(result, toys=toy_count, accept_bad_fit=options["accept_bad_fit"])


@expand_options
@copy_result
@limit_blas_threads
def predict(
    spectra: SpectraSource, experiment: ExperimentSource | Dataset = None, **options: Unpack[PredictOptions]
) -> Prediction:
    """Predict an experiment's spectrum and counts from fitted spectra or a flux model.

    Args:
        spectra: `Bands`, their file or a run directory; or a flux model, as a name, a file or `Spectra`.
        experiment: An `Experiment` or its TOML file, or a `Dataset` or its file. None selects the paper's.

    Returns:
        The spectrum per fission and the counts of each detector, with their covariances.

    Raises:
        InputError: An input is invalid, or `changes` is given with a dataset.
    """
    fuel = None if options["fuel"] is None else validate_fission_fractions(options["fuel"])
    recorded_values: dict[str, Any] = {"fuel": fuel, "regularise": options["regularise"]}
    if isinstance(experiment, Dataset) or (experiment is not None and is_hdf5_path(experiment)):
        if options["changes"]:
            raise InputError("`changes` cannot change a dataset; give the experiment's settings instead")
        (dataset,) = load_datasets(experiment)  # type: ignore[arg-type]
        experiment_path, sources, remarks = dataset.path, [spectra, dataset], list[str]()
    else:
        user_settings = UserSettings(experiment, options["changes"])
        source, remarks = check_prediction(user_settings, has_fuel=fuel is not None)
        dataset = build_asimov_dataset(user_settings.experiment)
        recorded_values |= convert_config_to_flags(source, options["changes"])
        experiment_path, sources = recorded_values["config"], [spectra]
    prediction = predict_experiment(load_spectra(spectra), dataset, fuel, regularise=options["regularise"])
    flags = list_flags(PredictOptions, recorded_values)
    command = build_command("predict", spectra, *filter(None, [experiment_path]), *flags)
    return prediction.with_settings(
        {"experiment": dataset.settings.get("experiment"), "commands": list_commands(sources, command)}
        | ({"remarks": remarks} if remarks else {})
    )


@expand_options
@copy_result
@limit_blas_threads
def forecast(
    experiment: ExperimentSource | Sequence[ExperimentSource] = None,
    *,
    existing: DatasetSources = (),
    **options: Unpack[ForecastOptions],
) -> Forecast:
    """Compute the expected uncertainties of planned experiments, alone or with existing data.

    Args:
        experiment: An `Experiment` or its TOML file, or a list of them. The last one gives the priors, and
            `vary` and `changes` apply to it. With no `existing` data, None selects the paper's experiment.
        existing: Datasets, or their files, to combine with the planned experiments.

    Returns:
        The uncertainty of each isotope's yield, for each design of the scan.

    Raises:
        InputError: A setting, a dataset or an option is invalid.
    """
    datasets, scan = load_datasets(existing), parse_scan(options["vary"])
    *other_sources, last_source = ensure_list(experiment) or [None]
    is_last_planned = last_source is not None or not datasets
    settings = load_fit_settings(last_source, options["shared"], options["changes"])
    other_designs = list(map(load_experiment, other_sources))
    free_names, sterile = list(dict.fromkeys(ensure_list(options["free"]))), options["sterile"]
    splittings_ev2 = (
        None if sterile is None else parse_axis(STERILE_SPLITTING, format_axis(sterile), "sterile")
    )
    if free_names or sterile is not None:
        datasets = [dataset.restore_propagation() for dataset in datasets]
    inputs = ForecastInputs(datasets, other_designs, settings, is_last_planned, free_names, splittings_ev2)
    grid = build_design_grid(settings, scan)
    planned = [*other_sources, last_source] if is_last_planned else other_sources
    check_forecast(planned, datasets, UserSettings(last_source, options["changes"]), grid, options["shared"])
    result = compute_scan(inputs, grid, options["cores"])

    paths = [dataset.path for dataset in datasets]
    config_values = convert_config_to_flags(last_source, options["changes"])
    vary = [f"{key}={','.join(values)}" for key, values in scan.items()]
    values = {"vary": vary, "sterile": None if sterile is None else format_axis(sterile)}
    flags = list_flags(DesignOptions, {**options, **config_values, **values})
    command = build_command("forecast", *paths, *flags, config=[*other_sources, config_values["config"]])
    # Overrides can express an Experiment in memory only if the command has no other experiment or dataset.
    has_other_inputs = other_sources or (datasets and is_last_planned)
    is_reproducible = all(map(is_path, other_sources)) and (is_path(last_source) or not has_other_inputs)
    designs = [*other_designs, settings] if is_last_planned else other_designs
    return result.with_settings(
        {
            "designs": [design.model_dump(mode="json") for design in designs],
            "commands": list_commands(datasets, command) if is_reproducible else [],
            **serialize_fit_settings(settings),
        }
    )


@expand_options
@copy_result
@limit_blas_threads
def monitor(
    dataset: Dataset | PathLike, spectra: SpectraSource, **options: Unpack[MonitorOptions]
) -> Monitoring:
    """Infer a reactor's power and 239Pu fraction in each period, and test its declared history.

    Args:
        dataset: A `Dataset` of counts, or its file. Its history is the declared one.
        spectra: `Bands`, their file or a run directory; or a flux model, as a name, a file or `Spectra`.

    Returns:
        The power and the fraction by period with their uncertainties, and `alarm`.

    Raises:
        InputError: An input is invalid, or the dataset is a published table.
        NuctlError: No power and fuel fit the counts, and `accept_bad_fit` is False.
    """
    (dataset,) = load_datasets([dataset])
    dataset_name = dataset.path or "the dataset"
    if not isinstance(dataset.data, CountData):
        raise InputError(f"{dataset_name}: is a published table, but monitoring needs counts in time")
    reactor_index, reactor_name = _find_reactor(dataset, options["reactor"])
    binned_spectra = _load_known_spectra(spectra, dataset)
    period_days, false_alarm = options["period_days"], options["false_alarm"]
    result = monitor_reactor(
        dataset, binned_spectra, reactor_index, period_days, false_alarm, options["seed"]
    )
    if result.p_fit < REJECTION_P_VALUE and not options["accept_bad_fit"]:
        raise NuctlError(
            f"{dataset_name}: no power and fuel describe these counts (p < {REJECTION_P_VALUE:g}), so the "
            "alarm is not valid; check the spectra, the response and the backgrounds, or continue with "
            "`accept_bad_fit=True`"
        )
    flags = list_flags(MonitorOptions, {**options, "reactor": reactor_name})
    command = build_command("monitor", dataset_name, "--spectra", spectra, *flags)
    return result.with_settings(
        drop_commands(dataset.settings)
        | {"reactor": reactor_name, "period_days": period_days, "false_alarm": false_alarm}
        | {"commands": list_commands([dataset, spectra], command)}
    )


def _find_reactor(dataset: Dataset, name: str | None) -> tuple[int, str]:
    """Return the index and the stored name of the reactor `name`, which may be None if there is only one."""
    names = [reactor["name"] for reactor in dataset.settings["experiment"]["reactors"]]
    for index, stored_name in enumerate(names):
        if stored_name.casefold() == name.casefold() if name else len(names) == 1:
            return index, stored_name
    raise InputError(f"{dataset.path or 'the dataset'}: `reactor` must be one of {', '.join(names)}")


def _load_known_spectra(source: SpectraSource, dataset: Dataset) -> Spectra:
    """Return `source` in the bins of `dataset`. It is not regularised if it was fitted in those bins."""
    if isinstance(source, Spectra) and are_edges_equal(source.edges_mev, dataset.edges_mev):
        return source.remove_smearing()
    loaded = load_spectra(source)
    if isinstance(loaded, Bands) and dataset.reference.has_same_bins(loaded.unregularised.reference):
        return loaded.unregularised.spectra.remove_smearing()
    return project_spectra(loaded, dataset.reference).spectra
