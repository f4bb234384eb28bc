"""Writing dataset files: from a simulation, from published values, or from an experiment's own records."""

from dataclasses import replace
from pathlib import Path
from typing import Unpack

from rich.console import Console

from nuctl.decomposition.results.bands import Bands
from nuctl.formats.files import PathLike, validate_output_paths, write_text
from nuctl.formats.tables import TableSource
from nuctl.formats.toml_writer import format_commented_toml
from nuctl.options import expand_options, select_options
from nuctl.options.common import OverwriteOptions
from nuctl.reactor.data.dataset import Dataset
from nuctl.reactor.experiment import Experiment
from nuctl.spectra.record import Spectra
from nuctl.threads import limit_blas_threads
from nuctl.workflows.common import SILENT_CONSOLE, extend_last_command
from nuctl.workflows.decomposition import importing, steps
from nuctl.workflows.decomposition.inputs import ExperimentSource
from nuctl.workflows.options import (
    ImportCountsFileOptions,
    ImportCountsOptions,
    ImportReleaseFileOptions,
    ImportReleaseOptions,
    ImportSpectraFileOptions,
    ImportSpectraOptions,
    ImportTableFileOptions,
    ImportTableOptions,
    SimulateFileOptions,
    SimulateOptions,
)


@expand_options
def write_config(output: PathLike = "experiment.toml", **options: Unpack[OverwriteOptions]) -> Path:
    """Write the default settings as TOML, with a comment on each.

    Args:
        output: The file to write.

    Returns:
        The path of `output`.
    """
    validate_output_paths(output, force=options["force"])
    write_text(Path(output), format_commented_toml(Experiment()))
    return Path(output)


@expand_options
def simulate(
    config: ExperimentSource = None,
    output: PathLike = "dataset.h5",
    *,
    console: Console = SILENT_CONSOLE,
    **options: Unpack[SimulateFileOptions],
) -> Path:
    """Call `nuctl.simulate`, and write the dataset.

    Args:
        config: An `Experiment` or its TOML file. None selects the paper's experiment.
        output: The dataset file to write.
        console: Receives a remark on the settings that belong to other steps.

    Returns:
        The path of `output`.
    """
    validate_output_paths(output, force=options["force"])
    return write_dataset(steps.simulate(config, **select_options(SimulateOptions, options)), output, console)


@expand_options
def import_table(
    table: TableSource,
    output: PathLike = "dataset.h5",
    *,
    config: ExperimentSource = None,
    console: Console = SILENT_CONSOLE,
    **options: Unpack[ImportTableFileOptions],
) -> Path:
    """Call `nuctl.import_table`, and write the dataset.

    Args:
        table: Published IBD yields against fission fractions.
        output: The dataset file to write.
        config: An `Experiment` or its TOML file.
        console: Receives the remarks on the columns.

    Returns:
        The path of `output`.
    """
    validate_output_paths(output, force=options["force"])
    dataset = importing.import_table(table, experiment=config, **select_options(ImportTableOptions, options))
    return write_dataset(dataset, output, console)


@expand_options
def import_spectra(
    spectra: TableSource | Spectra | Bands,
    output: PathLike = "dataset.h5",
    *,
    config: ExperimentSource = None,
    console: Console = SILENT_CONSOLE,
    **options: Unpack[ImportSpectraFileOptions],
) -> Path:
    """Call `nuctl.import_spectra`, and write the dataset.

    Args:
        spectra: Published spectra of isotopes or of fuel mixtures, or bands.
        output: The dataset file to write.
        config: An `Experiment` or its TOML file.
        console: Receives the remarks on the columns.

    Returns:
        The path of `output`.
    """
    validate_output_paths(output, force=options["force"])
    dataset = importing.import_spectra(
        spectra, experiment=config, **select_options(ImportSpectraOptions, options)
    )
    return write_dataset(dataset, output, console)


@expand_options
def import_counts(
    history: TableSource,
    counts: TableSource,
    output: PathLike = "dataset.h5",
    *,
    config: ExperimentSource,
    console: Console = SILENT_CONSOLE,
    **options: Unpack[ImportCountsFileOptions],
) -> Path:
    """Call `nuctl.import_counts`, and write the dataset.

    Args:
        history: The power and the fission fractions of each reactor.
        counts: The counts of each detector, as a table or a ROOT file.
        output: The dataset file to write.
        config: An `Experiment` or its TOML file, which describes the reactors and the detectors.
        console: Receives the remarks on the columns.

    Returns:
        The path of `output`.
    """
    validate_output_paths(output, force=options["force"])
    dataset = importing.import_counts(config, history, counts, **select_options(ImportCountsOptions, options))
    return write_dataset(dataset, output, console)


@expand_options
def import_release(
    name: PathLike,
    output: PathLike = "dataset.h5",
    *,
    config: ExperimentSource = None,
    console: Console = SILENT_CONSOLE,
    **options: Unpack[ImportReleaseFileOptions],
) -> Path:
    """Call `nuctl.import_release`, and write the dataset.

    Args:
        name: A TOML file that describes the released files, or "dayabay".
        output: The dataset file to write.
        config: For "dayabay": an `Experiment` or its TOML file, whose keys replace those of the release.
        console: Receives the remarks on the files, or the citation.

    Returns:
        The path of `output`.
    """
    validate_output_paths(output, force=options["force"])
    dataset = importing.import_release(
        name, experiment=config, **select_options(ImportReleaseOptions, options)
    )
    return write_dataset(dataset, output, console)


@limit_blas_threads
def write_dataset(dataset: Dataset, output: PathLike, console: Console = SILENT_CONSOLE) -> Path:
    """Print the remarks of `dataset`, and write it to `output`, which the caller has validated."""
    for remark in dataset.remarks:
        console.print(remark)
    return record_output_path(dataset, output).save(output, force=True)


def record_output_path(dataset: Dataset, output: PathLike) -> Dataset:
    """Return `dataset` with `output` appended to its last recorded command."""
    commands = extend_last_command(dataset.settings["commands"], output=output)
    return replace(dataset, settings=dataset.settings | {"commands": commands})
