"""The decomposition on objects. No function here writes a file; every result has `save()`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

from nuctl.arrays import ensure_list
from nuctl.decomposition.analysis import Analysis, analyse_bands
from nuctl.decomposition.network.tuning import Tuning
from nuctl.decomposition.options import ResolvedFitOptions
from nuctl.decomposition.problem import Problem
from nuctl.decomposition.results.aggregation import build_bands, check_goodness_of_fit
from nuctl.decomposition.results.bands import Bands
from nuctl.decomposition.results.tables import format_comparison_tables
from nuctl.errors import InputError
from nuctl.formats.display import Tables
from nuctl.formats.files import PathLike
from nuctl.options import expand_options, list_flags, select_options
from nuctl.reactor import simulation
from nuctl.reactor.data.dataset import Dataset
from nuctl.spectra.flux_models import resolve_flux_model
from nuctl.threads import limit_blas_threads
from nuctl.workflows.common import build_command, copy_result, extend_last_command, is_path
from nuctl.workflows.decomposition.aggregation import load_bands
from nuctl.workflows.decomposition.importing import add_provenance
from nuctl.workflows.decomposition.inputs import (
    DatasetSources,
    ExperimentSource,
    convert_config_to_flags,
)
from nuctl.workflows.decomposition.request import FitRequest, load_schedule
from nuctl.workflows.decomposition.setting_checks import UserSettings
from nuctl.workflows.decomposition.step_settings import check_simulation
from nuctl.workflows.in_memory import iter_toy_chunks
from nuctl.workflows.options import (
    AnalyseOptions,
    BandOptions,
    DecomposeOptions,
    PretrainOptions,
    SimulateOptions,
)

MAX_VALUES_IN_MEMORY = 200_000_000


@expand_options
@limit_blas_threads
def simulate(experiment: ExperimentSource = None, **options: Unpack[SimulateOptions]) -> Dataset:
    """Simulate the counts of an experiment. The paper's preset omits the time-dependent systematics.

    Args:
        experiment: An `Experiment` or its TOML file. None selects the paper's experiment.

    Returns:
        The dataset, with counts as [sample, detector, bin] and the true spectra.

    Raises:
        InputError: A setting or an option is invalid.
    """
    user_settings = UserSettings(experiment, options["changes"])
    settings = user_settings.experiment
    if is_paper := not ResolvedFitOptions.from_keywords(preset=options["preset"]).changing_systematics:
        settings = settings.model_copy(update={"systematics": settings.systematics.disable_time_dependent()})
    if not isinstance(samples := options["samples"], range | None):
        raise InputError(f"`samples` is {samples!r}, but must be a range, such as range(0, 365)")
    dataset = simulation.simulate(
        settings, seed=options["seed"], noiseless=options["noiseless"], samples=samples
    )
    dataset, source = check_simulation(dataset, user_settings, is_paper=is_paper)
    config_values = convert_config_to_flags(source, options["changes"])
    flags = list_flags(SimulateOptions, {**options, **config_values})
    return add_provenance(dataset, build_command("simulate", *flags, config=config_values["config"]))


@expand_options
@copy_result
@limit_blas_threads
def pretrain(dataset: DatasetSources, **options: Unpack[PretrainOptions]) -> Tuning:
    """Find the network's learning rates and epochs for an experiment, and test them.

    Args:
        dataset: A `Dataset` or its file, or a list of them for a joint fit.

    Returns:
        The tuning, which `decompose` takes as `tuning`.

    Raises:
        InputError: A dataset or an option is invalid.
        NuctlError: No schedule reaches the minimum.
    """
    request = FitRequest.from_keywords(dataset, options)
    return tune_network(request, request.build_problem())


def tune_network(request: FitRequest, problem: Problem) -> Tuning:
    """Return the tuning of `problem`, with the settings and commands of `request`."""
    from nuctl.decomposition import pretraining  # imports TensorFlow

    tuning = pretraining.tune_schedule(problem, request.keywords["seed"])
    settings = request.build_settings("pretrain", PretrainOptions) | {"options": problem.options.serialize()}
    return replace(tuning, settings=tuning.settings | settings)


@expand_options
@copy_result
@limit_blas_threads
def decompose(dataset: DatasetSources, **options: Unpack[DecomposeOptions]) -> Bands:
    """Fit the spectrum of each isotope to the data, and estimate its uncertainty with toys.

    All toys are computed in this process and held in memory. `nuctl.api.decompose` stores them in a run
    directory instead, and can resume it or use a cluster.

    Args:
        dataset: A `Dataset` or its file, or a list of them for a joint fit.

    Returns:
        The spectra [isotope, bin] in 1e-43 cm²/fission/MeV and their integrals, with covariances, 68% and
        95% bands, and the goodness of fit.

    Raises:
        InputError: A dataset or an option is invalid, or the toys do not fit in memory.
        NuctlError: A fit does not converge, or the data reject the model and `accept_bad_fit` is False.
    """
    request = FitRequest.from_keywords(dataset, options)
    problem = request.build_problem()
    toy_count = problem.options.resolve_toy_count(options["toys"])
    stored_pull_count = len(problem.pulls) if problem.options.method == "mcmc" else 0
    if toy_count * (2 * problem.initial_spectra.size + stored_pull_count) > MAX_VALUES_IN_MEMORY:
        raise InputError(
            f"`toys` is {toy_count:,}, too many to hold in memory; use nuctl.api.decompose instead"
        )
    schedule = None if options["tuning"] is None else load_schedule(problem, options["tuning"])
    settings = request.build_settings("decompose")
    if commands := extend_last_command(settings["commands"], toys=toy_count):
        settings["commands"] = [*commands, build_command("aggregate", *list_flags(BandOptions, options))]
    run = request.fit_data(problem, schedule, settings)
    check_goodness_of_fit(run, accept_bad_fit=options["accept_bad_fit"])
    chunks = list(iter_toy_chunks(run.toy_ensemble, toy_count))
    return build_bands(run, chunks.__iter__, **select_options(BandOptions, options))


@expand_options
@copy_result
def analyse(bands: Bands | PathLike, **options: Unpack[AnalyseOptions]) -> Analysis:
    """Derive the total, plutonium and slope spectra, and compare the bands with flux models.

    Args:
        bands: `Bands`, their file, or a run directory.

    Returns:
        The spectra "total", "plutonium", "slope" and, with `fuel`, "prediction" by name, and the deficit
        and the bump against each flux model as `comparisons`.

    Raises:
        InputError: `bands`, `fuel` or a flux model is invalid.
    """
    models = [resolve_flux_model(model) for model in ensure_list(options["models"])]
    return analyse_bands(load_bands(bands), options["fuel"], models)


def compare(sources: Sequence[Bands | PathLike]) -> Tables:
    """Compare results side by side.

    Args:
        sources: `Bands`, bands files or run directories.

    Returns:
        Tables of text by title, each as a list of rows that starts with the header.
    """
    bands_by_label = {
        str(source) if is_path(source) else f"bands {number}": load_bands(source)
        for number, source in enumerate(sources, start=1)
    }
    return format_comparison_tables(bands_by_label)
