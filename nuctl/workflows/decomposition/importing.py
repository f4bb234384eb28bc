"""Datasets from published values and from an experiment's own records, as objects."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from nuctl.arrays import ensure_list
from nuctl.decomposition.results.bands import Bands, read_bands
from nuctl.decomposition.results.conversion import convert_bands_to_dataset
from nuctl.errors import InputError
from nuctl.formats.files import PathLike
from nuctl.formats.hdf5 import read_header
from nuctl.formats.settings import apply_overrides, format_inline_toml, read_settings
from nuctl.formats.tables import TableSource
from nuctl.options import expand_options, list_flags
from nuctl.reactor.data.dataset import Dataset
from nuctl.reactor.experiment import Experiment
from nuctl.reactor.importers.records import read_records
from nuctl.reactor.importers.release_settings import Release
from nuctl.reactor.importers.segments import read_segments
from nuctl.reactor.importers.spectra import read_published_spectra
from nuctl.reactor.importers.spectra_table import SpectraImportOptions
from nuctl.reactor.importers.spectrum_release import read_spectrum_release
from nuctl.reactor.importers.yield_table import read_yield_table
from nuctl.spectra.record import Spectra
from nuctl.threads import limit_blas_threads
from nuctl.workflows.common import build_command, is_path
from nuctl.workflows.decomposition.inputs import ExperimentSource, convert_config_to_flags, load_experiment
from nuctl.workflows.decomposition.step_settings import check_import, check_release
from nuctl.workflows.options import (
    FitConfigOptions,
    ImportCountsOptions,
    ImportReleaseOptions,
    ImportSpectraOptions,
    ImportTableOptions,
)


@expand_options
@limit_blas_threads
def import_table(
    table: TableSource, *, experiment: ExperimentSource = None, **options: Unpack[ImportTableOptions]
) -> Dataset:
    """Import published IBD yields against fission fractions.

    Args:
        table: A file or DataFrame with the columns f235, f238, f239, f241 and yield. A covariance may also
            be an array.
        experiment: An `Experiment` or its TOML file, for the priors and the flux model.

    Returns:
        The dataset. Its `remarks` say how the columns were interpreted.

    Raises:
        InputError: A table or a setting is invalid.
    """
    changes = options.pop("changes")
    absolute, relative = ensure_list(options["covariances"]), ensure_list(options["relative_covariances"])
    settings, baselines_m = load_experiment(experiment, changes), ensure_list(options["baselines_m"])
    dataset = read_yield_table(table, absolute, relative, settings, baselines_m, options["corrected"])
    command = _build_import_command(experiment, changes, table, *list_flags(ImportTableOptions, options))
    dataset = check_import(dataset, experiment, changes)
    return add_provenance(dataset, command, table, *absolute, *relative)


@expand_options
@limit_blas_threads
def import_spectra(
    spectra: TableSource | Spectra | Bands,
    *,
    experiment: ExperimentSource = None,
    **options: Unpack[ImportSpectraOptions],
) -> Dataset:
    """Import published spectra of isotopes or of fuel mixtures.

    Args:
        spectra: A file, DataFrame, array or `Spectra`. They are in prompt energy if `response` is given or
            the settings have a [response]. `Bands`, or their file, have their own response and fuel.
        experiment: An `Experiment` or its TOML file.

    Returns:
        The dataset. Its `remarks` say how the columns were interpreted.

    Raises:
        InputError: A table, a setting or an option is invalid.
    """
    changes = options.pop("changes")
    settings = load_experiment(experiment, changes)
    covariances, smearing = ensure_list(options["covariances"]), options["smearing"]
    reader_options = SpectraImportOptions(
        covariances,
        smearing,
        options["isotope"],
        ensure_list(options["subtract"]),
        options["free_scale"],
        options["fuel"],
        ensure_list(options["baselines_m"]),
        options["corrected"],
    )
    source, flags = _load_if_bands(spectra), list_flags(ImportSpectraOptions, options)
    if not isinstance(source, Bands):
        dataset = read_published_spectra(source, reader_options, _load_with_response(settings, options))
    elif given := [
        name for name, value in options.items() if list_flags(ImportSpectraOptions, {name: value})
    ]:
        raise InputError(f"bands have their own covariance, response and fuel, so omit `{given[0]}`")
    else:
        dataset = convert_bands_to_dataset(source, settings)
    command = _build_import_command(experiment, changes, "--spectra", spectra, *flags)
    dataset = check_import(dataset, experiment, changes)
    return add_provenance(dataset, command, spectra, *covariances, smearing)


@expand_options
@limit_blas_threads
def import_counts(
    experiment: ExperimentSource,
    history: TableSource,
    counts: TableSource,
    **options: Unpack[ImportCountsOptions],
) -> Dataset:
    """Import an experiment's own records.

    Args:
        experiment: An `Experiment` or its TOML file, which describes the reactors and the detectors.
        history: A file or DataFrame with the power and the fission fractions of each reactor.
        counts: A file, DataFrame or ROOT file, or an array [sample, detector, bin].

    Returns:
        The dataset. Its `remarks` say how the columns were interpreted.

    Raises:
        InputError: A table or a setting is invalid.
    """
    changes = options.pop("changes")
    dataset = read_records(load_experiment(experiment, changes), history, counts, options["livetime"])
    flags = list_flags(ImportCountsOptions, options)
    command = _build_import_command(experiment, changes, "--history", history, "--counts", counts, *flags)
    dataset = check_import(dataset, experiment, changes, has_livetime=options["livetime"] is not None)
    return add_provenance(dataset, command, history, counts, options["livetime"])


@expand_options
@limit_blas_threads
def import_release(
    name: PathLike, *, experiment: ExperimentSource = None, **options: Unpack[ImportReleaseOptions]
) -> Dataset:
    """Import an experiment's data release.

    Args:
        name: A TOML file that describes the released files in a section [spectrum] or [segments], or
            "dayabay", which is installed: the counts of eight detectors in three periods.
        experiment: For "dayabay": an `Experiment` or its TOML file, whose keys replace those of the release.
            It may not set the sampling, the reactors, the detectors or the backgrounds.

    Returns:
        The dataset. Its `remarks` say how the files were interpreted, or what to cite.

    Raises:
        InputError: `name` is unknown, or a file or a setting is invalid.
    """
    from nuctl.reactor.importers import dayabay  # pandas is slow to import

    changes = ensure_list(options["changes"])
    if Path(name).suffix.lower() == ".toml":
        if experiment is not None:
            raise InputError(f"{name}: holds all settings of the release, so change them with `changes`")
        dataset = _read_described_release(Path(name), options["directory"], changes)
        flags = list_flags(ImportReleaseOptions, options)
        return add_provenance(dataset, build_command("import", "--release", Path(name), *flags))
    if str(name).casefold() != dayabay.RELEASE_NAME:
        raise InputError(f"the release is '{name}', but must be '{dayabay.RELEASE_NAME}' or a .toml file")
    if options["directory"]:
        raise InputError("Daya Bay's release is installed, so omit `directory`")
    dataset = check_import(dayabay.read_release(load_experiment(experiment, changes)), experiment, changes)
    # The flags of an `Experiment` omit its default values, which need not be those of the release.
    command = _build_import_command(experiment, changes, "--release", dayabay.RELEASE_NAME)
    return add_provenance(dataset, command, experiment)


def _read_described_release(path: Path, directory: PathLike | None, changes: Sequence[str]) -> Dataset:
    """Import the files that the settings at `path` describe, and store their layout in the dataset."""
    release = apply_overrides(read_settings(path, Release, Path(directory) if directory else None), changes)
    experiment = release.build_experiment()
    if release.segments:
        dataset = read_segments(release.segments, experiment)
    else:
        assert release.spectrum
        dataset = read_spectrum_release(release.spectrum, experiment)
    layout = release.model_dump(mode="json", include={"spectrum", "segments"}, exclude_none=True)
    return check_release(replace(dataset, settings=dataset.settings | {"layout": layout}), experiment)


def add_provenance(dataset: Dataset, command: list[str], *sources: object) -> Dataset:
    """Return `dataset` with `command` recorded, or with no command if one of `sources` is in memory."""
    is_reproducible = all(source is None or is_path(source) for source in sources)
    return replace(dataset, settings=dataset.settings | {"commands": [command] if is_reproducible else []})


def _build_import_command(
    experiment: ExperimentSource, changes: Sequence[str], *arguments: object
) -> list[str]:
    """Return the command `import` with `arguments` and the flags that give `experiment` and `changes`."""
    return build_command(
        "import", *arguments, *list_flags(FitConfigOptions, convert_config_to_flags(experiment, changes))
    )


def _load_if_bands(source: TableSource | Spectra | Bands) -> TableSource | Spectra | Bands:
    """Return the bands that `source` names if it is a bands file, and otherwise `source`."""
    if is_path(source) and Path(source).suffix.lower() == ".h5" and read_header(Path(source)).kind == "bands":
        return read_bands(Path(source))
    return source


def _load_with_response(source: ExperimentSource, options: ImportSpectraOptions) -> Experiment:
    """Return the settings of `source`, with the response matrix and its range from `options`."""
    matrix_path, range_mev = options["response"], options["response_range_mev"]
    if not (matrix_path is None or is_path(matrix_path)):
        raise InputError("`response` must be a file, because the dataset's settings store its path")
    changes = [f"response.matrix={format_inline_toml(str(matrix_path))}"] if matrix_path else []
    changes += [f"response.matrix_range_mev={list(map(float, range_mev))}"] if range_mev else []
    experiment = load_experiment(source, changes)
    if range_mev and not (experiment.response and experiment.response.matrix):
        raise InputError("`response_range_mev` requires a response matrix; give `response`")
    return experiment
