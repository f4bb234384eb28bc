"""The `nuctl yields` commands."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Unpack

import typer
from typer.core import TyperCommand

from nuctl.cli.cluster import add_cluster_flags
from nuctl.cli.common import build_output_option, print_tables, stderr_console
from nuctl.cli.flags import add_option_flags
from nuctl.errors import InputError, NuctlError
from nuctl.formats.display import format_dataframe_rows
from nuctl.options import select_options
from nuctl.options.yields import (
    DEFAULT_TAPE_DIRECTORY,
    ExforImportOptions,
    ExperimentReportOptions,
    ValidationCommandOptions,
    ValidationFileOptions,
    YieldDataOptions,
    YieldFitCommandOptions,
    YieldFitFileOptions,
    YieldPredictOptions,
    YieldPretrainFileOptions,
    parse_neutron_energy,
)

if TYPE_CHECKING:
    from nuctl.yields.inputs import Inputs

app = typer.Typer(no_args_is_help=True, help="Evaluate energy-dependent fission yields.")

PriorArgument = Annotated[Path, typer.Argument(metavar="PRIOR", help="A file from `yields pretrain`.")]
OutputOption = Annotated[Path, build_output_option("The HDF5 file to write.")]


class MultipleEnergiesCommand(TyperCommand):
    """A command whose --energy flag takes several values."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Repeat --energy before each further energy, and then parse the arguments."""
        expanded_arguments: list[str] = []
        for argument in args:
            is_energy = argument.lstrip(".")[:1].isdigit() or argument == "thermal"
            if expanded_arguments[-2:-1] == ["--energy"] and is_energy and not Path(argument).is_file():
                expanded_arguments.append("--energy")
            expanded_arguments.append(argument)
        return super().parse_args(ctx, expanded_arguments)


@app.command("pretrain")
@add_option_flags
def pretrain_prior(output: OutputOption, **options: Unpack[YieldPretrainFileOptions]) -> None:
    """Train the network on a physics model, and write the prior.

    \b
    Example: nuctl yields pretrain --model gef_U235.csv -o prior.h5
    """
    from nuctl.workflows import yields

    stderr_console.print("learning the physics model")
    _print_dataframes({"Distance of the prior from the model": yields.pretrain(output, **options)})
    _report_written_paths(output)


@app.command("fit")
@add_cluster_flags
@add_option_flags
def fit_posterior(
    context: typer.Context,
    prior: PriorArgument,
    output: OutputOption,
    no_constraint: Annotated[bool, typer.Option("--no-constraint", help="The same as --lambda 0.")] = False,
    *,
    cluster: Any,
    **options: Unpack[YieldFitCommandOptions],
) -> None:
    """Update the prior on evaluated and measured yields. Repeat the command to resume.

    \b
    Example: nuctl yields fit prior.h5 --measured measured.csv -o posterior.h5
    """
    from nuctl.workflows import yields
    from nuctl.yields.results.posterior import read_posterior

    if no_constraint:
        source = context.get_parameter_source("constraint")
        if options["constraint"] and source and source.name != "DEFAULT":
            raise InputError(f"--no-constraint sets --lambda to 0, but --lambda is {options['constraint']:g}")
        options["constraint"] = 0
    fit_options = select_options(YieldFitFileOptions, options)
    if yields.fit(
        prior, output, _build_inputs(options), cluster=cluster, console=stderr_console, **fit_options
    ):
        tables = read_posterior(output).format_tables()
        print_tables({title: rows for title, rows in tables.items() if title != "Prior widths"})
        _report_written_paths(output)


@app.command("import")
@add_option_flags
def import_entries(
    entries: Annotated[
        list[Path], typer.Argument(metavar="ENTRY...", help="EXFOR files, or archives of them.")
    ],
    csv: Annotated[Path, typer.Option(metavar="FILE", help="The table to write.")],
    **options: Unpack[ExforImportOptions],
) -> None:
    """Convert raw EXFOR entries to a table of measurements.

    \b
    Example: nuctl yields import 12729.x4 14850.x4 --csv measured.csv
    """
    from nuctl.workflows import yields
    from nuctl.yields.omissions import summarize_omissions

    rows, omitted = yields.import_exfor(entries, csv, **options)
    point_counts = rows.groupby("kind").size().reset_index(name="points")
    _print_dataframes({"Imported": point_counts, "Left out": summarize_omissions(omitted)})
    _report_written_paths(csv)


@app.command("predict", cls=MultipleEnergiesCommand)
@add_option_flags
def predict_yields(
    posterior: Annotated[
        Path, typer.Argument(metavar="POSTERIOR", help="A file from `yields fit` or `yields pretrain`.")
    ],
    energy: Annotated[
        list[str] | None, typer.Option(metavar="MEV...", help="Incident neutron energies, or 'thermal'.")
    ] = None,
    **options: Unpack[YieldPredictOptions],
) -> None:
    """Predict yields and their 95% intervals at any energy, or in a neutron spectrum.

    \b
    Example: nuctl yields predict posterior.h5 --energy thermal 3 8 --csv yields.csv
    """
    from nuctl.workflows import yields

    if not (energy or options["spectra"]):
        raise InputError("give the neutrons with --energy or --spectrum")
    energy_mev = [parse_neutron_energy("--energy", text) for text in energy or ()]
    print_tables(yields.predict(posterior, energy_mev, **options).format_tables())
    tape_directory = (options["tape_folder"] or DEFAULT_TAPE_DIRECTORY) if options["random_tapes"] else None
    _report_written_paths(
        options["csv"],
        options["sums_csv"],
        options["output"],
        options["endf"],
        options["correlations"],
        tape_directory,
        options["figures"],
    )


@app.command("experiments")
@add_option_flags
def report_experiments(
    posterior: Annotated[Path, typer.Argument(metavar="POSTERIOR", help="A file from `yields fit`.")],
    **options: Unpack[ExperimentReportOptions],
) -> None:
    """Show each experiment's fitted normalisation, noise, pulls and outliers.

    \b
    Example: nuctl yields experiments posterior.h5 --entry 12729 --figures figures
    """
    from nuctl.workflows import yields

    table = yields.experiments(posterior, **options)
    headings = {"normalisation_uncertainty": "±", "mean_pull": "mean pull", "rms_pull": "rms pull"}
    summary = table.drop(columns=["remark", "noise_factor"]).round(3).rename(columns=headings)
    suspects = table.query("remark != ''")[["entry", "remark"]]
    _print_dataframes({"Experiments": summary, "Suspect experiments": suspects})
    _report_written_paths(options["csv"], options["points_csv"], options["figures"])


@app.command("validate")
@add_cluster_flags
@add_option_flags
def cross_validate(
    prior: PriorArgument, *, cluster: Any, **options: Unpack[ValidationCommandOptions]
) -> None:
    """Score predictions for measurements that are left out of the fit. Repeat the command to resume.

    \b
    Example: nuctl yields validate prior.h5 --measured measured.csv --leave-out 12729
    """
    from nuctl.workflows import yields

    inputs, fold_options = _build_inputs(options), select_options(ValidationFileOptions, options)
    validation = yields.cross_validate(prior, inputs, cluster=cluster, console=stderr_console, **fold_options)
    if validation:
        print_tables(validation.format_tables())
        stderr_console.print(
            "errors are the median |ln(predicted / measured)|; the rest are the % of points inside"
        )
        if len(validation.rows.query("converged == 'NO' and method == 'informed'")):
            raise NuctlError(
                f"the scores marked NO are not final; run again with --draws {4 * options['draws']} --force"
            )


def _build_inputs(options: YieldDataOptions) -> "Inputs":
    """Return the validated `Inputs` for the data flags among `options`."""
    from nuctl.yields.inputs import Inputs

    return Inputs(**dict[str, Any](select_options(YieldDataOptions, options)))


def _print_dataframes(frames: Mapping[str, Any]) -> None:
    """Print each DataFrame that is not empty, under its title."""
    print_tables({title: format_dataframe_rows(frame) for title, frame in frames.items() if len(frame)})


def _report_written_paths(*paths: object) -> None:
    """Print one line for each of `paths` that is not None."""
    for path in filter(None, paths):
        stderr_console.print(f"wrote {path}")
