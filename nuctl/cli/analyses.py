"""Commands that test hypotheses, predict, forecast and monitor."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Unpack

import typer

from nuctl.cli.cluster import add_cluster_flags
from nuctl.cli.common import Json, build_output_option, print_json, print_result, stderr_console
from nuctl.cli.decomposition import DatasetPaths
from nuctl.cli.flags import add_option_flags
from nuctl.workflows.options import (
    ForecastFileOptions,
    HypothesesFileOptions,
    MonitorFileOptions,
    PredictFileOptions,
)

if TYPE_CHECKING:
    from nuctl.analyses.result import TabularResult
    from nuctl.jobs import Cluster

app = typer.Typer()

ResultOutput = Annotated[Path, build_output_option("The result file to write.")]
SPECTRA_HELP = "Bands, or a flux model by name or file."


@app.command(
    "hypotheses",
    epilog="Example: nuctl hypotheses dataset.h5 --toys 1000000 --cluster slurm --partition main",
)
@add_cluster_flags
@add_option_flags
def evaluate_hypotheses(
    datasets: DatasetPaths = None,
    output: ResultOutput = Path("hypotheses.h5"),
    json: Json = False,
    *,
    cluster: "Cluster",
    **options: Unpack[HypothesesFileOptions],
) -> None:
    """Test which isotope has the deficit, and which the bump.

    Each hypothesis gets --toys toys. The same command resumes an interrupted run, and a larger --toys
    extends it.
    """
    from nuctl.workflows.analyses import files

    result = files.hypotheses(
        datasets or "dataset.h5", output, cluster=cluster, console=stderr_console, **options
    )
    if result:
        print_analysis(result, json)


@app.command("predict", epilog="Example: nuctl predict bands.h5 experiment.toml --csv predicted.csv")
@add_option_flags
def predict_experiment(
    spectra: Annotated[str, typer.Argument(help=SPECTRA_HELP)] = "bands.h5",
    experiment: Annotated[
        Path | None, typer.Argument(help="Settings in TOML, or a dataset.  [default: the paper's]")
    ] = None,
    output: ResultOutput = Path("prediction.h5"),
    json: Json = False,
    **options: Unpack[PredictFileOptions],
) -> None:
    """Predict counts for another fuel, baseline and response."""
    from nuctl.workflows.analyses import files

    print_analysis(files.predict(spectra, experiment, output, console=stderr_console, **options), json)


@app.command(
    "forecast", epilog="Example: nuctl forecast -c experiment.toml --vary detectors.protons=1e28,1e29,1e30"
)
@add_option_flags
def forecast_uncertainties(
    existing: Annotated[list[Path] | None, typer.Argument(help="Existing datasets to include.")] = None,
    config: Annotated[
        list[Path] | None,
        typer.Option("--config", "-c", help="A planned experiment's settings. May be repeated."),
    ] = None,
    output: ResultOutput = Path("forecast.h5"),
    json: Json = False,
    **options: Unpack[ForecastFileOptions],
) -> None:
    """Compute the expected uncertainties of planned experiments."""
    from nuctl.workflows.analyses import files

    result = files.forecast(config, output, existing=existing or (), console=stderr_console, **options)
    print_analysis(result, json)


@app.command("monitor", epilog="Example: nuctl monitor dataset.h5 --spectra bands.h5 --period-days 14")
@add_option_flags
def monitor_reactor(
    spectra: Annotated[str, typer.Option(metavar="SOURCE", help=SPECTRA_HELP)],
    dataset: Annotated[Path, typer.Argument(help="Counts, with the declared history.")] = Path("dataset.h5"),
    output: ResultOutput = Path("monitoring.h5"),
    json: Json = False,
    **options: Unpack[MonitorFileOptions],
) -> None:
    """Infer a reactor's power and fuel, and test its declared history."""
    from nuctl.workflows.analyses import files

    print_analysis(files.monitor(dataset, spectra, output, console=stderr_console, **options), json)


def print_analysis(result: "TabularResult", as_json: bool) -> None:
    """Print `result` as JSON or as tables."""
    if as_json:
        print_json(result.to_json_dict())
    else:
        print_result(result.format_tables())
