"""Commands that fit a dataset and compute bands from the toys."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Unpack

import typer

from nuctl.cli.cluster import add_cluster_flags
from nuctl.cli.common import Json, build_output_option, print_json, print_result, print_tables, stderr_console
from nuctl.cli.datasets import ConfigPath
from nuctl.cli.flags import add_option_flags
from nuctl.workflows.options import (
    AggregateFileOptions,
    DecomposeFileOptions,
    PipelineOptions,
    PretrainFileOptions,
)

if TYPE_CHECKING:
    from nuctl.decomposition.results.bands import Bands
    from nuctl.jobs import Cluster

app = typer.Typer()

DatasetPaths = Annotated[
    list[Path] | None, typer.Argument(help="The dataset, or several for a joint fit.  [default: dataset.h5]")
]


@app.command("pretrain", epilog="Example: nuctl pretrain dataset.h5 -o tuning.h5")
@add_option_flags
def pretrain_network(
    datasets: DatasetPaths = None,
    output: Annotated[Path, build_output_option("The tuning file to write.")] = Path("tuning.h5"),
    **options: Unpack[PretrainFileOptions],
) -> None:
    """Find the network's learning rates and epochs, and test them."""
    from nuctl.workflows.decomposition import fitting

    tuning = fitting.pretrain(datasets or "dataset.h5", output, console=stderr_console, **options)
    print_tables(tuning.format_tables())


@app.command("decompose", epilog="Example: nuctl decompose --toys 1000 --cluster slurm --partition main")
@add_cluster_flags
@add_option_flags
def decompose_datasets(
    datasets: DatasetPaths = None,
    output: Annotated[Path, build_output_option("The run directory.")] = Path("run"),
    *,
    cluster: "Cluster",
    **options: Unpack[DecomposeFileOptions],
) -> None:
    """Fit the data, then generate and fit toys.

    The same command resumes an interrupted run, and a larger --toys extends it.
    """
    from nuctl.workflows.decomposition import fitting

    fitting.decompose(datasets or "dataset.h5", output, cluster=cluster, console=stderr_console, **options)


@app.command("aggregate", epilog="Example: nuctl aggregate run --csv spectra.csv")
@add_option_flags
def aggregate_toys(
    runs: Annotated[list[Path] | None, typer.Argument(help="Runs of the same fit.  [default: run]")] = None,
    output: Annotated[Path, build_output_option("The bands file to write.")] = Path("bands.h5"),
    json: Json = False,
    **options: Unpack[AggregateFileOptions],
) -> None:
    """Compute spectra with bands and a covariance from the toys."""
    from nuctl.workflows.decomposition import aggregation

    _print_bands(aggregation.aggregate(runs or "run", output, console=stderr_console, **options), json)


@app.command("run", epilog="Example: nuctl run -c experiment.toml --toys 1000 -o results")
@add_cluster_flags
@add_option_flags
def run_pipeline(
    config: ConfigPath = None,
    output: Annotated[Path, build_output_option("The directory for all files.")] = Path(),
    json: Json = False,
    *,
    cluster: "Cluster",
    **options: Unpack[PipelineOptions],
) -> None:
    """Simulate, pretrain, decompose and aggregate."""
    from nuctl.workflows.decomposition import pipeline

    if bands := pipeline.run(config, output, cluster=cluster, console=stderr_console, **options):
        _print_bands(bands, json)


def _print_bands(bands: "Bands", as_json: bool) -> None:
    """Print `bands` as JSON or as tables."""
    from nuctl.decomposition.results.tables import build_json_summary

    if as_json:
        print_json(build_json_summary(bands))
    else:
        print_result(bands.format_tables())
