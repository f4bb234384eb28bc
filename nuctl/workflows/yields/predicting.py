"""Tables, draws, ENDF-6 tapes and figures from a posterior."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

import pandas as pd

from nuctl.errors import InputError
from nuctl.formats.display import Tables
from nuctl.formats.files import PathLike, validate_output_paths
from nuctl.formats.hdf5 import read_header
from nuctl.formats.tables import write_dataframe
from nuctl.nuclear.measurements.table import format_isomer_column
from nuctl.nuclear.nuclides import parse_product
from nuctl.options import expand_options, list_flags
from nuctl.options.yields import (
    DEFAULT_SHOWN_PRODUCTS,
    DEFAULT_TAPE_DIRECTORY,
    ExperimentReportOptions,
    IncidentNeutronOptions,
    YieldPredictOptions,
)
from nuctl.threads import limit_blas_threads
from nuctl.workflows.common import build_command
from nuctl.workflows.yields.runs import validate_target
from nuctl.yields.inference.error_model import OUTLIER_PULL
from nuctl.yields.pretraining import read_prior
from nuctl.yields.results import tapes
from nuctl.yields.results.posterior import Posterior, read_posterior
from nuctl.yields.results.prediction import YieldPrediction, validate_covariance_energy_count
from nuctl.yields.storage import PRIOR


@expand_options
@limit_blas_threads
def predict(
    posterior: PathLike, energy_mev: Sequence[float] = (), **options: Unpack[YieldPredictOptions]
) -> YieldPrediction:
    """Predict fission yields, and write the requested files.

    Args:
        posterior: A file from `fit`, or from `pretrain`.
        energy_mev: The incident neutron energies.

    Returns:
        The yields at `energy_mev`, followed by those in `spectra`.
    """
    _validate_dependent_options(options)
    force, spectra = options["force"], list(options["spectra"])
    output_paths = [options["csv"], options["sums_csv"], options["output"], options["endf"]]
    products = list(map(parse_product, options["show"]))
    validate_output_paths(*output_paths, force=force)
    if output := options["output"]:
        validate_covariance_energy_count(Path(output), len(energy_mev) + len(spectra))
    record = _read_predictive(Path(posterior), options["target"])
    prediction = record.predict(energy_mev, spectra=spectra, extrapolate=options["extrapolate"])
    tape_paths = []
    if (tape_count := options["random_tapes"]) is not None:
        tape_paths = tapes.build_random_tape_paths(
            Path(options["tape_folder"] or DEFAULT_TAPE_DIRECTORY), prediction, tape_count
        )
    if correlation_directory := options["correlations"]:
        correlation_paths = tapes.build_correlation_paths(Path(correlation_directory), prediction)
        output_paths += correlation_paths
    validate_output_paths(*output_paths, *tape_paths, force=force)
    if figure_directory := options["figures"]:
        from nuctl.plots.style import save_figures  # matplotlib is slow to import
        from nuctl.yields.results.figures import build_figures

        compared = [
            _read_predictive(Path(path), record.evaluation.target.name) for path in options["compare"]
        ]
        figures = build_figures(record, prediction, compared, products)
        save_figures(figures, Path(figure_directory), force=force, inputs=[*output_paths, *tape_paths])
    if csv := options["csv"]:
        write_dataframe(Path(csv), prediction.table)
    if sums_csv := options["sums_csv"]:
        write_dataframe(Path(sums_csv), prediction.sums_table)
    if endf := options["endf"]:
        tapes.write_tape(Path(endf), prediction)
    if correlation_directory:
        tapes.write_correlations(correlation_paths, prediction)
    tapes.write_random_tapes(tape_paths, prediction)
    if output:
        flags = list_flags(IncidentNeutronOptions, options)
        energies = list(map(float, energy_mev))
        command = build_command("yields", "predict", posterior, *flags, energy=energies, output=output)
        prediction.save(output, force=force, commands=[command])
    return prediction


@expand_options
def experiments(posterior: PathLike, **options: Unpack[ExperimentReportOptions]) -> pd.DataFrame:
    """Report the fitted normalisation, noise, pulls and outliers of each experiment.

    Args:
        posterior: A file from `fit`.

    Returns:
        A table with one row per experiment.
    """
    csv, points_csv, force = options["csv"], options["points_csv"], options["force"]
    validate_output_paths(csv, points_csv, force=force)
    table, points = read_posterior(posterior).select_entries(options["entries"])
    if figure_directory := options["figures"]:
        from nuctl.plots.experiments import build_experiment_figures  # matplotlib is slow to import
        from nuctl.plots.style import save_figures

        figures = build_experiment_figures(table, points, OUTLIER_PULL)
        save_figures(figures, Path(figure_directory), force=force, inputs=[csv, points_csv])
    if csv:
        write_dataframe(Path(csv), table)
    if points_csv:
        write_dataframe(Path(points_csv), format_isomer_column(points))
    return table


def describe(posterior: PathLike) -> tuple[Tables, dict[str, Any]]:
    """Return the tables of a posterior file by title, each with its header first, and its figures by name."""
    from nuctl.yields.results.figures import build_figures  # matplotlib is slow to import

    record, products = read_posterior(posterior), list(map(parse_product, DEFAULT_SHOWN_PRODUCTS))
    return record.format_tables(), build_figures(record, record.overview_prediction, [], products)


def _validate_dependent_options(options: YieldPredictOptions) -> None:
    """Raise InputError for an option that would have no effect without another one."""
    if (tuple(options["show"]) != DEFAULT_SHOWN_PRODUCTS or options["compare"]) and not options["figures"]:
        raise InputError("`show` and `compare` select what is plotted, so they need `figures`")
    if options["tape_folder"] and options["random_tapes"] is None:
        raise InputError("`tape_folder` is the directory of the random tapes, so it needs `random_tapes`")
    if options["correlations"] and not options["endf"]:
        raise InputError("`correlations` completes the uncertainties of a tape, so it needs `endf`")


def _read_predictive(path: Path, expected_target: str | None) -> Posterior:
    """Read a posterior, or the predictive distribution of a prior."""
    record = read_prior(path).predictive if read_header(path).kind == PRIOR.kind else read_posterior(path)
    validate_target(path, record.evaluation.target, expected_target)
    return record
