"""The oscillation fit, with the result written to a file."""

from pathlib import Path
from typing import Unpack

from rich.console import Console

from nuctl.analyses.oscillation.result import OscillationResult
from nuctl.analyses.oscillation.summary import build_result
from nuctl.arrays import ensure_list
from nuctl.errors import InputError
from nuctl.formats.files import PathLike, convert_input_errors
from nuctl.jobs import Cluster, check_cluster
from nuctl.options import expand_options, list_flags, select_options
from nuctl.options.common import OutputOptions
from nuctl.threads import limit_blas_threads
from nuctl.workflows.analyses.outputs import (
    find_run_directory,
    reject_toy_options,
    validate_outputs,
    write_result,
)
from nuctl.workflows.common import SILENT_CONSOLE, build_command
from nuctl.workflows.decomposition.inputs import DatasetSources
from nuctl.workflows.oscillation import steps
from nuctl.workflows.oscillation.options import OscillateFileOptions, OscillateOptions
from nuctl.workflows.oscillation.region_toys import RegionToys, aggregate_region_toys, compute_region_toys
from nuctl.workflows.oscillation.regions import RegionRequest


@expand_options
@limit_blas_threads
def oscillate(
    dataset: DatasetSources = "dataset.h5",
    output: PathLike = "oscillation.h5",
    *,
    cluster: Cluster | None = None,
    console: Console = SILENT_CONSOLE,
    **options: Unpack[OscillateFileOptions],
) -> OscillationResult | None:
    """Run `nuctl.oscillate` with any toys in a run directory, and write the result.

    The run directory is NAME-toys, beside the output NAME.h5. The same call resumes or extends it.

    Args:
        dataset: A `Dataset` or its file, or a list of them; or a run directory whose toys are complete.
        output: The file to write.
        cluster: Where the toys are computed. None selects all cores of this machine.
        console: Receives progress messages.

    Returns:
        The same as `nuctl.oscillate`, or None after a detached or dry run.
    """
    output, sources = Path(output), ensure_list(dataset)
    validate_outputs(output, options)
    fit_options = select_options(OscillateOptions, options)
    result: OscillationResult | None
    if toy_directory := find_run_directory(sources):
        reject_toy_options(toy_directory, OscillateOptions, options, cluster)
        result = aggregate_region_toys(toy_directory)
    elif (request := steps.build_region_request(fit_options)).uses_toys:
        result = _run_campaign(sources, request, output, options, cluster, console)
    else:
        # `cores` is an upper limit, so a fit in one process obeys it.
        for name in (cluster or Cluster()).model_dump(exclude_defaults=True, exclude={"cores"}):
            raise InputError(f'`{name}` has no effect here: only `regions="feldman-cousins"` uses toys')
        with console.status("Fitting the data"):
            result = steps.oscillate(sources, **fit_options)
    if result is None:
        return None
    has_figures = bool(result.scan) if options["figures"] is None else options["figures"]
    return write_result(
        result, output, select_options(OutputOptions, {**options, "figures": has_figures}), console
    )


def _run_campaign(
    sources: DatasetSources,
    request: RegionRequest,
    output: Path,
    options: OscillateFileOptions,
    cluster: Cluster | None,
    console: Console,
) -> OscillationResult | None:
    """Fit and scan the data, and compute the missing toys. Return None after a detached or dry run."""
    run_directory = output.with_name(f"{output.stem}-toys")
    RegionToys.reserve_run_directory(run_directory)
    if cluster and not cluster.dry_run:
        check_cluster(cluster, run_directory)
    with console.status("Fitting the data"):
        fit, settings = steps.fit_and_scan(sources, request, options)
        result = build_result(fit).with_settings(settings)
    flags = list_flags(OutputOptions, options)
    then = tuple(build_command("oscillate", run_directory, *flags, output=output, absolute=True))
    if not compute_region_toys(
        fit, result, request, run_directory, cluster, console, force=options["force"], then=then
    ):
        return None
    with convert_input_errors():
        return aggregate_region_toys(run_directory)
