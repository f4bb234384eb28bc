"""The command that fits mixing parameters."""

from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import typer

from nuctl.cli.analyses import ResultOutput, print_analysis
from nuctl.cli.cluster import add_cluster_flags
from nuctl.cli.common import Json, stderr_console
from nuctl.cli.decomposition import DatasetPaths
from nuctl.cli.flags import add_option_flags
from nuctl.workflows.oscillation.options import OscillateFileOptions

if TYPE_CHECKING:
    from nuctl.jobs import Cluster

app = typer.Typer()


@app.command("oscillate", epilog="Example: nuctl oscillate dayabay.h5 --free sin2_2theta13 --free dm2_32_ev2")
@add_cluster_flags
@add_option_flags
def fit_oscillation(
    datasets: DatasetPaths = None,
    output: ResultOutput = Path("oscillation.h5"),
    json: Json = False,
    *,
    cluster: "Cluster",
    **options: Unpack[OscillateFileOptions],
) -> None:
    """Fit mixing parameters together with the spectra.

    The toys of a Feldman-Cousins region go to a run directory. The same command resumes an interrupted run,
    and a larger --toys extends it.
    """
    from nuctl.workflows.oscillation.files import oscillate

    result = oscillate(datasets or "dataset.h5", output, cluster=cluster, console=stderr_console, **options)
    if result:
        print_analysis(result, json)
