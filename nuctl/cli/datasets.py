"""Commands that write settings or a dataset."""

from pathlib import Path
from typing import Annotated, Any, Unpack

import typer

from nuctl.cli.common import build_output_option, stderr_console
from nuctl.cli.flags import add_option_flags
from nuctl.errors import InputError
from nuctl.options import get_options, list_flags, select_options
from nuctl.options.common import OverwriteOptions
from nuctl.workflows.options import (
    ImportCountsFileOptions,
    ImportFileOptions,
    ImportReleaseFileOptions,
    ImportSpectraFileOptions,
    ImportTableFileOptions,
    SimulateFileOptions,
)

app = typer.Typer()

ConfigPath = Annotated[
    Path | None, typer.Option("--config", "-c", help="The experiment's settings, in TOML.")
]
DatasetOutput = Annotated[Path, build_output_option("The dataset to write.")]


@app.command("config", epilog="Example: nuctl config -o experiment.toml")
@add_option_flags
def write_config(
    output: Annotated[Path, build_output_option("The file to write.")] = Path("experiment.toml"),
    **options: Unpack[OverwriteOptions],
) -> None:
    """Write the default settings, with a comment on each."""
    from nuctl.workflows.decomposition import datasets

    stderr_console.print(f"wrote {datasets.write_config(output, **options)}")


@app.command("simulate", epilog="Example: nuctl simulate -c experiment.toml --seed 1")
@add_option_flags
def simulate_dataset(
    config: ConfigPath = None,
    output: DatasetOutput = Path("dataset.h5"),
    **options: Unpack[SimulateFileOptions],
) -> None:
    """Simulate an experiment, by default the paper's."""
    from nuctl.workflows.decomposition import datasets

    stderr_console.print(f"wrote {datasets.simulate(config, output, console=stderr_console, **options)}")


@app.command(
    "import",
    epilog="Example: nuctl import --release dayabay\n\n"
    "Example: nuctl import --release examples/juno2025.toml --directory juno\n\n"
    "Example: nuctl import evolution.csv --covariance stat.csv --covariance syst.csv\n\n"
    "Example: nuctl import --spectra spectra.csv --covariance cov.csv --response response.csv\n\n"
    "Example: nuctl import --history history.csv --counts counts.csv -c experiment.toml",
)
@add_option_flags
def import_dataset(
    table: Annotated[
        Path | None, typer.Argument(help="A table with columns f235, f238, f239, f241 and yield.")
    ] = None,
    spectra: Annotated[
        Path | None,
        typer.Option(help="Instead of a table: spectra of isotopes or mixtures, or a bands file."),
    ] = None,
    history: Annotated[
        Path | None, typer.Option(help="Instead of a table or spectra: the reactors' power and fuel.")
    ] = None,
    counts: Annotated[
        Path | None, typer.Option(help="The detectors' counts, as a table or a .root file.")
    ] = None,
    release: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Instead: a .toml file that describes a data release, or 'dayabay'."
        ),
    ] = None,
    config: ConfigPath = None,
    output: DatasetOutput = Path("dataset.h5"),
    **options: Unpack[ImportFileOptions],
) -> None:
    """Import a published table, published spectra, your own records, or a data release."""
    from nuctl.workflows.decomposition import datasets

    def has_only_options(model: Any) -> bool:
        """Return whether every option that was given belongs to `model`."""
        return all(
            name in get_options(model)
            for name, value in options.items()
            if list_flags(ImportFileOptions, {name: value})
        )

    common: dict[str, Any] = {"config": config, "console": stderr_console}
    if release is not None:
        if table or spectra or history or counts or not has_only_options(ImportReleaseFileOptions):
            raise InputError("--release takes only --directory, --config, --set, --output and --force")
        datasets.import_release(
            release, output, **common, **select_options(ImportReleaseFileOptions, options)
        )
    elif table and not (spectra or history or counts) and has_only_options(ImportTableFileOptions):
        datasets.import_table(table, output, **common, **select_options(ImportTableFileOptions, options))
    elif spectra and not (table or history or counts) and has_only_options(ImportSpectraFileOptions):
        datasets.import_spectra(
            spectra, output, **common, **select_options(ImportSpectraFileOptions, options)
        )
    elif (
        history and counts and config and not (table or spectra) and has_only_options(ImportCountsFileOptions)
    ):
        datasets.import_counts(
            history, counts, output, **common, **select_options(ImportCountsFileOptions, options)
        )
    else:
        raise InputError(
            "give either a TABLE with its --covariance, or --spectra with their options, or --history, "
            "--counts and --config, or --release"
        )
    stderr_console.print(f"wrote {output}")
