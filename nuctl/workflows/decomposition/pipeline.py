"""Simulation, pre-training, fit and aggregation in one call."""

from dataclasses import replace
from pathlib import Path
from typing import Unpack

from rich.console import Console

from nuctl.decomposition.network.schedule import Schedule
from nuctl.decomposition.options import ResolvedFitOptions
from nuctl.decomposition.results.aggregation import MIN_DRAWS
from nuctl.decomposition.results.bands import Bands
from nuctl.errors import InputError
from nuctl.formats.files import PathLike, convert_input_errors, validate_output_paths
from nuctl.jobs import Cluster, check_cluster
from nuctl.options import expand_options, list_flags, select_options
from nuctl.options.common import OutputOptions
from nuctl.options.fit import SolverOptions
from nuctl.threads import limit_blas_threads
from nuctl.workflows.common import SILENT_CONSOLE, build_command
from nuctl.workflows.decomposition import steps
from nuctl.workflows.decomposition.aggregation import aggregate
from nuctl.workflows.decomposition.band_toys import BandToys, build_run_manifest, estimate_toy_work
from nuctl.workflows.decomposition.datasets import record_output_path, write_dataset
from nuctl.workflows.decomposition.fitting import write_tuning
from nuctl.workflows.decomposition.inputs import ExperimentSource
from nuctl.workflows.decomposition.request import FitRequest
from nuctl.workflows.decomposition.setting_checks import UserSettings
from nuctl.workflows.decomposition.step_settings import check_pipeline
from nuctl.workflows.options import PipelineOptions, ProblemOptions, SimulationOptions


@expand_options
@limit_blas_threads
def run(
    config: ExperimentSource = None,
    output: PathLike = ".",
    *,
    cluster: Cluster | None = None,
    console: Console = SILENT_CONSOLE,
    **options: Unpack[PipelineOptions],
) -> Bands | None:
    """Simulate, pre-train, decompose and aggregate in one directory.

    The dataset and the tuning are written only after the toys are computed or submitted. An interrupted
    call has therefore replaced neither, and the same call resumes it.

    Args:
        config: An `Experiment` or its TOML file. None selects the paper's experiment.
        output: The directory for dataset.h5, tuning.h5, run/ and bands.h5.
        cluster: Where the toys are computed. None selects all cores of this machine.
        console: Receives progress messages and warnings.

    Returns:
        The bands, or None if the run is detached.
    """
    dataset_path, tuning_path, run_directory, bands_path = (
        Path(output, name) for name in ("dataset.h5", "tuning.h5", "run", "bands.h5")
    )
    if (cluster := cluster or Cluster()).dry_run:
        raise InputError("`dry_run` needs a dataset: use `nuctl simulate`, then `nuctl decompose --dry-run`")
    solver_keywords = select_options(SolverOptions, options)
    fit_options = ResolvedFitOptions.from_keywords(**solver_keywords)
    toy_count, uses_network = fit_options.resolve_toy_count(options["toys"]), fit_options.method == "cnn"
    if fit_options.method == "mcmc" and toy_count < MIN_DRAWS:
        raise InputError(f"`toys` is {toy_count}, but the convergence test requires {MIN_DRAWS} draws")
    outputs = [dataset_path, tuning_path if uses_network else None, bands_path, options["csv"]]
    validate_output_paths(*outputs, force=options["force"])

    dataset = steps.simulate(config, **select_options(SimulationOptions, options))
    check_pipeline(UserSettings(config, options["changes"]), is_paper=not fit_options.rate_priors)
    BandToys.reserve_run_directory(run_directory)
    check_cluster(cluster, run_directory)
    named_dataset = replace(record_output_path(dataset, dataset_path), path=dataset_path)
    keywords = select_options(ProblemOptions, {**solver_keywords, "seed": options["seed"]})
    request = FitRequest([named_dataset], keywords)
    problem, tuning = request.build_problem(console.print), None
    if uses_network:
        with console.status("Pre-training"):
            tuning = steps.tune_network(request, problem)
    schedule = tuning.schedule if tuning else Schedule.build_default(problem)

    output_flags = list_flags(OutputOptions, options)
    final_command = build_command("aggregate", run_directory, *output_flags, output=bands_path, absolute=True)
    manifest = build_run_manifest(request, problem, schedule, options["force"], console)
    work_fields = estimate_toy_work(problem, schedule, toy_count, final_command)
    is_complete = BandToys.compute_missing_items(run_directory, manifest, cluster, console, **work_fields)
    with convert_input_errors():
        console.print(f"wrote {write_dataset(dataset, dataset_path, console)}")
        if tuning:
            write_tuning(tuning, tuning_path, options, console)
        if not is_complete:
            return None
        return aggregate(run_directory, bands_path, console=console, **select_options(OutputOptions, options))
