"""Pre-training to a tuning file, and the fit with its toys in a run directory."""

from pathlib import Path
from typing import Unpack

from rich.console import Console

from nuctl.decomposition.network.schedule import Schedule
from nuctl.decomposition.network.tuning import Tuning
from nuctl.decomposition.problem import Problem
from nuctl.errors import InputError
from nuctl.formats.files import PathLike, convert_input_errors, validate_output_paths
from nuctl.jobs import Cluster
from nuctl.options import expand_options, select_options
from nuctl.options.common import FigureOptions
from nuctl.threads import limit_blas_threads
from nuctl.workflows.common import SILENT_CONSOLE, build_command, extend_last_command, is_path, write_figures
from nuctl.workflows.decomposition import steps
from nuctl.workflows.decomposition.band_toys import BandToys, build_run_manifest, estimate_toy_work
from nuctl.workflows.decomposition.inputs import DatasetSources, load_datasets
from nuctl.workflows.decomposition.request import FitRequest, load_schedule
from nuctl.workflows.options import DecomposeFileOptions, PretrainFileOptions, PretrainOptions

DEFAULT_TUNING_PATH = Path("tuning.h5")


@expand_options
def pretrain(
    dataset: DatasetSources = "dataset.h5",
    output: PathLike = DEFAULT_TUNING_PATH,
    *,
    console: Console = SILENT_CONSOLE,
    **options: Unpack[PretrainFileOptions],
) -> Tuning:
    """Call `nuctl.pretrain`, and write the tuning.

    Args:
        dataset: A `Dataset` or its file, or a list of them for a joint fit.
        output: The tuning file to write.
        console: Receives progress messages.

    Returns:
        The tuning, with `schedule`, `start_deviation` and `noisy_deviation`.
    """
    datasets = load_datasets(dataset)
    validate_output_paths(output, force=options["force"])
    with console.status("Pre-training"):
        tuning = steps.pretrain(datasets, **select_options(PretrainOptions, options))
    write_tuning(tuning, Path(output), options, console)
    return tuning


def write_tuning(tuning: Tuning, output: Path, options: FigureOptions, console: Console) -> None:
    """Write `tuning` to `output`, which the caller has validated, and its figure beside it."""
    tuning.settings["commands"] = extend_last_command(tuning.settings["commands"], output=output)
    console.print(f"wrote {tuning.save(output, force=True)}")
    if options["figures"]:
        with convert_input_errors():
            write_figures({"training": tuning.plot()}, output, options["force"], console)


@expand_options
@limit_blas_threads
def decompose(
    dataset: DatasetSources = "dataset.h5",
    output: PathLike = "run",
    *,
    cluster: Cluster | None = None,
    console: Console = SILENT_CONSOLE,
    **options: Unpack[DecomposeFileOptions],
) -> Path:
    """Fit the data and then the toys, into a run directory from which `aggregate` computes the bands.

    The same call resumes an interrupted run, and a larger `toys` extends it.

    Args:
        dataset: A `Dataset` or its file, or a list of them for a joint fit.
        output: The run directory.
        cluster: Where the toys are computed. None selects all cores of this machine.
        console: Receives progress messages and warnings.

    Returns:
        The path of `output`.

    Raises:
        InputError: An input is invalid, or `output` holds another run and `force` is False.
        NuctlError: The fit to the data does not converge, or a job fails.
    """
    run_directory, cluster, update = Path(output), cluster or Cluster(), options["update"]
    if update and Path(update).resolve() == run_directory.resolve():
        raise InputError(f"{run_directory}: an update must go to a new directory; choose another `output`")
    request = FitRequest.from_keywords(dataset, options)
    toy_count = request.options.resolve_toy_count(options["toys"])
    if update:
        BandToys.protect_run_directory(Path(update))
    final_command = _build_aggregate_command(run_directory, options, cluster)

    problem = request.build_problem(console.print)
    schedule = _select_schedule(problem, options["tuning"], console)
    manifest = build_run_manifest(
        request,
        problem,
        schedule,
        options["force"],
        console,
        must_match_schedule=options["tuning"] is not None,
    )
    work_fields = estimate_toy_work(problem, schedule, toy_count, final_command)
    BandToys.compute_missing_items(run_directory, manifest, cluster, console, **work_fields)
    return run_directory


def _build_aggregate_command(
    run_directory: Path, options: DecomposeFileOptions, cluster: Cluster
) -> list[str]:
    """Return the command that follows a detached run, after validating its output path."""
    if options["bands"] and not cluster.detach:
        raise InputError("`bands` names the result of a detached run; otherwise use `nuctl aggregate -o`")
    run_directory = run_directory.resolve()
    default_name = "bands.h5" if run_directory.name == "run" else f"{run_directory.name}-bands.h5"
    bands_path = Path(options["bands"] or run_directory.with_name(default_name))
    if cluster.detach and not cluster.dry_run:
        validate_output_paths(bands_path, force=options["force"])
    return build_command("aggregate", run_directory, output=bands_path, force=options["force"], absolute=True)


def _select_schedule(problem: Problem, source: Tuning | PathLike | None, console: Console) -> Schedule:
    """Return the schedule of `source`, else that of tuning.h5 if it matches `problem`, else the default."""
    if not source and not (problem.options.method == "cnn" and DEFAULT_TUNING_PATH.exists()):
        return Schedule.build_default(problem)
    if not source and not Tuning.read(DEFAULT_TUNING_PATH).matches_problem(problem):
        console.print(f"not using {DEFAULT_TUNING_PATH}: it is for another experiment or preset")
        return Schedule.build_default(problem)
    schedule = load_schedule(problem, source := source or DEFAULT_TUNING_PATH)
    if is_path(source):
        console.print(f"using the schedule in {source}")
    return schedule
