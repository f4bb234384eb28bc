"""Hypothesis tests, predictions, forecasts and monitoring, with the result written to a file."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Unpack

from rich.console import Console

from nuctl.analyses.forecast import Forecast
from nuctl.analyses.hypotheses import TOYS_PER_BLOCK, HypothesisTest
from nuctl.analyses.hypotheses_result import HYPOTHESIS_NAMES, Hypotheses
from nuctl.analyses.monitoring_result import Monitoring
from nuctl.analyses.prediction import Prediction
from nuctl.arrays import ensure_list
from nuctl.decomposition.network.schedule import Schedule
from nuctl.decomposition.problem import Problem
from nuctl.decomposition.solver import estimate_cost
from nuctl.decomposition.storage import diff_problem, read_run_file, write_run
from nuctl.formats.files import PathLike, convert_input_errors
from nuctl.formats.settings import diff_settings
from nuctl.jobs import Cluster, RunManifest
from nuctl.options import expand_options, list_flags, select_options
from nuctl.options.common import OutputOptions
from nuctl.reactor.data.dataset import Dataset
from nuctl.threads import limit_blas_threads
from nuctl.workflows.analyses import steps
from nuctl.workflows.analyses.hypothesis_toys import (
    HypothesisToys,
    aggregate_hypothesis_toys,
    build_test,
    build_test_problem,
)
from nuctl.workflows.analyses.outputs import (
    find_run_directory,
    reject_toy_options,
    validate_outputs,
    write_result,
)
from nuctl.workflows.analyses.provenance import extend_result_command
from nuctl.workflows.analyses.spectra_sources import SpectraSource
from nuctl.workflows.common import SILENT_CONSOLE, build_command
from nuctl.workflows.decomposition.inputs import DatasetSources, ExperimentSource
from nuctl.workflows.options import (
    ForecastFileOptions,
    ForecastOptions,
    HypothesesFileOptions,
    HypothesesOptions,
    MonitorFileOptions,
    MonitorOptions,
    PredictFileOptions,
    PredictOptions,
)

MAX_TOYS_PER_SHARD = 250_000
TILT_GIB_PER_VALUE = 1.5e-6  # about 110 components in single precision, and their temporary arrays


@expand_options
@limit_blas_threads
def hypotheses(
    dataset: DatasetSources = "dataset.h5",
    output: PathLike = "hypotheses.h5",
    *,
    cluster: Cluster | None = None,
    console: Console = SILENT_CONSOLE,
    **options: Unpack[HypothesesFileOptions],
) -> Hypotheses | None:
    """Run the tests of `nuctl.hypotheses` with the toys in a run directory, and write the result.

    The run directory is NAME-toys, beside the output NAME.h5. The same call resumes or extends it.

    Args:
        dataset: A `Dataset` or its file, or a list of them; or a run directory whose toys are complete.
        output: The file to write.
        cluster: Where the toys are computed. None selects all cores of this machine.
        console: Receives progress messages.

    Returns:
        The same as `nuctl.hypotheses`, or None after a detached or dry run.
    """
    output, sources = Path(output), ensure_list(dataset)
    validate_outputs(output, options)
    if toy_directory := find_run_directory(sources):
        reject_toy_options(toy_directory, HypothesesOptions, options, cluster)
        return write_result(aggregate_hypothesis_toys(toy_directory), output, options, console)

    run_directory = output.with_name(f"{output.stem}-toys")
    problem, settings = build_test_problem(sources, options)

    @cache
    def fit_data() -> HypothesisTest:
        with console.status("Fitting the data"):
            return build_test(problem, settings, options)

    cost = estimate_cost(problem, Schedule.build_default(problem))
    value_count = sum(dataset.data.values.size for dataset in problem.datasets)
    output_flags = list_flags(OutputOptions, options)
    is_complete = HypothesisToys.compute_missing_items(
        run_directory,
        _build_test_manifest(problem, settings, options, fit_data),
        cluster,
        console,
        total=options["toys"] or fit_data().default_toy_count,
        seconds_per_item=cost.seconds_per_toy * len(settings["hypotheses"] or HYPOTHESIS_NAMES),
        startup_seconds=cost.startup_seconds,
        multiple_of=TOYS_PER_BLOCK,
        max_shard_items=MAX_TOYS_PER_SHARD,
        memory_gib=cost.memory_gib + TILT_GIB_PER_VALUE * value_count,
        then=tuple(build_command("hypotheses", run_directory, *output_flags, output=output, absolute=True)),
    )
    if not is_complete:
        return None
    with convert_input_errors():
        result = aggregate_hypothesis_toys(run_directory)
    result = extend_result_command(result, accept_bad_fit=options["accept_bad_fit"])
    return write_result(result, output, options, console)


@expand_options
def predict(
    spectra: SpectraSource = "bands.h5",
    experiment: ExperimentSource | Dataset = None,
    output: PathLike = "prediction.h5",
    *,
    console: Console = SILENT_CONSOLE,
    **options: Unpack[PredictFileOptions],
) -> Prediction:
    """Call `nuctl.predict`, and write the result.

    Args:
        spectra: `Bands`, their file or a run directory; or a flux model, as a name, a file or `Spectra`.
        experiment: An `Experiment` or its TOML file, or a `Dataset` or its file. None selects the paper's.
        output: The file to write.
        console: Receives the names of the written files.

    Returns:
        The same as `nuctl.predict`.
    """
    validate_outputs(output, options)
    result = steps.predict(spectra, experiment, **select_options(PredictOptions, options))
    for remark in result.settings.get("remarks", ()):
        console.print(remark)
    return write_result(result, output, options, console)


@expand_options
def forecast(
    config: ExperimentSource | Sequence[ExperimentSource] = None,
    output: PathLike = "forecast.h5",
    *,
    existing: DatasetSources = (),
    console: Console = SILENT_CONSOLE,
    **options: Unpack[ForecastFileOptions],
) -> Forecast:
    """Call `nuctl.forecast`, and write the result.

    Args:
        config: A planned `Experiment` or its TOML file, or a list of them.
        output: The file to write.
        existing: Datasets, or their files, to combine with the planned experiments.
        console: Receives progress messages.

    Returns:
        The same as `nuctl.forecast`.
    """
    validate_outputs(output, options)
    console.print("forecasting")  # a spinner's thread would prevent a scan from forking
    result = steps.forecast(config, existing=existing, **select_options(ForecastOptions, options))
    return write_result(result, output, options, console)


@expand_options
def monitor(
    dataset: Dataset | PathLike,
    spectra: SpectraSource,
    output: PathLike = "monitoring.h5",
    *,
    console: Console = SILENT_CONSOLE,
    **options: Unpack[MonitorFileOptions],
) -> Monitoring:
    """Call `nuctl.monitor`, and write the result.

    Args:
        dataset: A `Dataset` of counts, or its file. Its history is the declared one.
        spectra: `Bands`, their file or a run directory; or a flux model, as a name, a file or `Spectra`.
        output: The file to write.
        console: Receives the names of the written files.

    Returns:
        The same as `nuctl.monitor`.
    """
    validate_outputs(output, options)
    result = steps.monitor(dataset, spectra, **select_options(MonitorOptions, options))
    return write_result(result, output, options, console)


def _build_test_manifest(
    problem: Problem,
    settings: dict[str, Any],
    options: HypothesesFileOptions,
    fit_data: Callable[[], HypothesisTest],
) -> RunManifest:
    """Return the manifest of a test's run file. It calls `fit_data` only if there is no run to resume."""

    def list_differences(path: Path) -> list[str]:
        """Return how the test stored at `path` differs from the requested one."""
        stored_run, keys = read_run_file(path), ("hypotheses", "model_errors")
        stored = {key: stored_run.settings.get(key) for key in keys} | {"seed": stored_run.seed}
        requested = {key: settings[key] for key in keys} | {"seed": options["seed"]}
        return diff_settings(stored, requested) or diff_problem(stored_run, problem, settings["dataset"])

    def write_run_file(path: Path) -> None:
        write_run(fit_data().run, path)

    return RunManifest(HypothesisToys.MANIFEST_FILE, list_differences, write_run_file, options["force"])
