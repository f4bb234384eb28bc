"""From run directories to bands."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Unpack

from rich.console import Console

from nuctl.arrays import ensure_list
from nuctl.decomposition.results.aggregation import build_bands
from nuctl.decomposition.results.bands import Bands, read_bands
from nuctl.decomposition.storage import diff_problem
from nuctl.errors import InputError
from nuctl.formats.files import PathLike, convert_input_errors, validate_output_paths
from nuctl.formats.tables import write_table
from nuctl.inference.likelihood import FitBatch
from nuctl.jobs import read_requested_total
from nuctl.options import expand_options, list_flags, select_options
from nuctl.threads import limit_blas_threads
from nuctl.workflows.common import SILENT_CONSOLE, build_command, is_path, write_figures
from nuctl.workflows.decomposition.band_toys import BandToys
from nuctl.workflows.decomposition.request import list_run_commands
from nuctl.workflows.options import AggregateFileOptions, AggregateOptions, BandOptions
from nuctl.workflows.sharded import MergedShards, merge_shards


@expand_options
def aggregate(
    runs: PathLike | Sequence[PathLike] = "run",
    output: PathLike = "bands.h5",
    *,
    console: Console = SILENT_CONSOLE,
    **options: Unpack[AggregateFileOptions],
) -> Bands:
    """Compute bands from the toys of one or more runs of the same fit, and write them.

    Args:
        runs: Run directories. Runs with the same seed have the same toys, and each toy counts once.
        output: The bands file to write.
        console: Receives progress messages and warnings.

    Returns:
        The bands, as from `nuctl.decompose`.

    Raises:
        InputError: The runs are of different fits, or toys are missing and `partial` is False.
        NuctlError: Over 5% of the toys failed, or the data reject the model and `accept_bad_fit` is False.
    """
    run_directories, output = list(map(Path, ensure_list(runs))), Path(output)
    if not run_directories:
        raise InputError("`runs` is empty, but must name at least one run directory")
    validate_output_paths(output, options["csv"], force=options["force"])
    with console.status("Aggregating"):
        bands = aggregate_runs(run_directories, **select_options(AggregateOptions, options))
    if commands := bands.settings["commands"]:
        flags = list_flags(AggregateOptions, options)
        commands.append(build_command("aggregate", *run_directories, *flags, output=output))
    console.print(f"wrote {bands.save(output, force=True)}")
    _print_warnings(bands, console)
    with convert_input_errors():
        if csv_path := options["csv"]:
            columns = bands.to_columns()
            write_table(Path(csv_path), list(columns), zip(*columns.values(), strict=True))
        if options["figures"]:
            from nuctl.decomposition.results.figures import list_figure_names  # imports matplotlib

            figures = {name: functools.partial(bands.plot, name) for name in list_figure_names(bands)}
            write_figures(figures, output, options["force"], console)
    return bands


@expand_options
@limit_blas_threads
def aggregate_runs(run_directories: Sequence[Path], **options: Unpack[AggregateOptions]) -> Bands:
    """Return the bands of the toys in `run_directories`, without writing a file."""
    ensembles = {directory: BandToys.read_run_directory(directory) for directory in run_directories}
    first_run = ensembles[run_directories[0]].run
    for directory, ensemble in list(ensembles.items())[1:]:
        if differences := diff_problem(ensemble.run, first_run.problem, first_run.settings.get("dataset")):
            raise InputError(
                f"{directory}: does not belong with {run_directories[0]} ({'; '.join(differences[:3])})"
            )
    seeds = sorted({ensemble.run.seed for ensemble in ensembles.values()})
    toys_by_seed = [_merge_runs(ensembles, seed, partial=options["partial"]) for seed in seeds]
    bands = build_bands(
        first_run,
        lambda: chain.from_iterable(toys_by_seed),
        missing=sum(toys.missing_count for toys in toys_by_seed),
        **select_options(BandOptions, options),
    )
    unique_commands = dict.fromkeys(
        tuple(command)
        for directory, ensemble in ensembles.items()
        for command in list_run_commands(ensemble.run, directory, read_requested_total(directory))
    )
    return replace(bands, settings=bands.settings | {"commands": list(map(list, unique_commands))})


def load_bands(source: Bands | PathLike) -> Bands:
    """Return `source` if it is `Bands`, else the bands of that file or run directory."""
    if isinstance(source, Bands):
        return source
    if not is_path(source):
        raise InputError(
            f"`bands` must be Bands, their file or a run directory, not a {type(source).__name__}"
        )
    return aggregate_runs([Path(source)]) if Path(source).is_dir() else read_bands(Path(source))


def _merge_runs(ensembles: dict[Path, BandToys], seed: int, *, partial: bool) -> MergedShards[FitBatch]:
    """Merge the runs that have `seed`. Raise InputError if toys are missing and `partial` is False."""
    selected = {directory: ensemble for directory, ensemble in ensembles.items() if ensemble.run.seed == seed}
    toys = merge_shards(selected, skip_damaged=partial)
    if toys.missing_count and not partial:
        raise InputError(
            f"{', '.join(map(str, selected))}: {toys.missing_count:,} of {toys.requested_count:,} toys are "
            "missing; repeat `nuctl decompose` to compute them, or aggregate the others with `partial=True`"
        )
    return toys


def _print_warnings(bands: Bands, console: Console) -> None:
    """Warn if the verdict of `bands` is not good, or if toys failed."""
    quality = bands.quality
    if quality.verdict != "good":
        console.print(
            f"warning: the fit is {quality.verdict}, so the bands may be wrong; check the residuals"
        )
    if quality.failed:
        console.print(
            f"warning: {quality.failed:,} of {quality.toys:,} toys did not converge and are excluded; "
            "use wider bins"
        )
