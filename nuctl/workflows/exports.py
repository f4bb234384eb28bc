"""Exporting results to HEPData and ROOT, and datasets to tables."""

from pathlib import Path
from typing import NamedTuple, Unpack

import numpy as np

from nuctl import __version__
from nuctl.arrays import Array
from nuctl.decomposition.results.bands import Bands, read_bands
from nuctl.decomposition.results.conversion import convert_bands_to_dataset
from nuctl.errors import InputError
from nuctl.formats.files import PathLike, validate_output_paths, write_text
from nuctl.formats.hdf5 import read_header
from nuctl.formats.settings import validate_settings
from nuctl.formats.tables import write_dataframe, write_table
from nuctl.formats.toml_writer import format_commented_toml
from nuctl.options import expand_options
from nuctl.options.common import OverwriteOptions
from nuctl.reactor.data.dataset import CountData, Dataset
from nuctl.reactor.data.storage import read_dataset
from nuctl.reactor.data.yield_table import MAX_ROWS, YieldTable
from nuctl.reactor.experiment import Experiment
from nuctl.reactor.importers.record_writer import write_records
from nuctl.reactor.importers.yield_table import ALL_ENERGIES_MEV
from nuctl.spectra.columns import EDGE_COLUMNS
from nuctl.spectra.folding import are_edges_equal
from nuctl.spectra.record import SPECTRUM, YIELD, Spectra, Spectrum
from nuctl.spectra.summed import UNIT
from nuctl.summation.record import Summation, read_summation

TEX_UNITS = {
    SPECTRUM: r"$10^{-43}\,\mathrm{cm^2/fission/MeV}$",
    YIELD: r"$10^{-43}\,\mathrm{cm^2/fission}$",
    UNIT: UNIT,
}


class Publication(NamedTuple):
    """The content of a HEPData submission and of a ROOT file."""

    comment: str
    quantity_label: str
    energy_label: str
    spectra: Spectra
    yields: Spectra | None  # the IBD yields, as one bin
    smearing: Array | None = None  # [isotope × bin, isotope × bin]
    total: Spectrum | None = None  # only if the data do not separate the isotopes


@expand_options
def export(
    source: PathLike = "bands.h5", output: PathLike = "export", **options: Unpack[OverwriteOptions]
) -> list[Path]:
    """Write bands or a summation for HEPData and ROOT, and bands or a dataset as tables for `import`.

    Args:
        source: A bands, summation, oscillation or dataset file. An oscillation fit gives only HEPData.
        output: The directory to write to.

    Returns:
        The paths of the written files.

    Raises:
        InputError: `source` is another kind of file, or its covariance is singular.
    """
    source, output_directory, force = Path(source), Path(output), options["force"]
    if (kind := read_header(source).kind) == "dataset":
        return _export_dataset(read_dataset(source), source, output_directory, force)
    archive_path, root_path = output_directory / "submission.tar.gz", output_directory / "spectra.root"
    if kind == "oscillation":
        from nuctl.workflows.oscillation.export import export_oscillation  # slow to import

        validate_output_paths(archive_path, force=force)
        export_oscillation(source, archive_path)
        return [archive_path]
    if kind not in ("bands", "summation"):
        raise InputError(
            f"{source}: is a nuctl {kind} file, but a bands, oscillation, summation or dataset file is needed"
        )
    validate_output_paths(archive_path, root_path, force=force)
    table_paths = []
    if kind == "bands":
        _validate_covariance_rank(bands := read_bands(source), source)
        publication = _convert_bands(bands)
        if bands.missing_total != "dropped" and bands.spectra.value.size <= MAX_ROWS:
            dataset = convert_bands_to_dataset(bands, Experiment())
            table_paths = _export_dataset(dataset, source, output_directory, force)
    else:
        publication = _convert_summation(read_summation(source))
    _write_hepdata(publication, archive_path)
    _write_root(publication, root_path)
    return [archive_path, root_path, *table_paths]


def _validate_covariance_rank(bands: Bands, source: Path) -> None:
    """Raise InputError if too few toys make the covariance singular, since its users must invert it."""
    toy_count, value_count = bands.quality.toys - bands.quality.failed, bands.spectra.value.size
    if toy_count > value_count:
        return
    sigma = bands.spectra.sigma.ravel().clip(min=1e-300)
    correlation = bands.spectra.covariance / np.outer(sigma, sigma)
    if np.linalg.matrix_rank(correlation, 1e-11, hermitian=True) < toy_count:
        raise InputError(
            f"{source}: its covariance of {value_count} values is singular, because it is estimated from "
            f"only {toy_count} toys; decompose again with `toys={10 * value_count}` or more"
        )


def _export_dataset(dataset: Dataset, source: Path, output_directory: Path, force: bool) -> list[Path]:
    """Write the settings and the tables from which `import` rebuilds the dataset. Return their paths."""
    if "layout" in dataset.settings:
        raise InputError(
            f"{source}: was imported from an experiment's released files, which `export` cannot rebuild; "
            "share those files with their settings, or this file"
        )
    settings_path, background_tables = output_directory / "experiment.toml", {}
    if "release" in dataset.settings:
        from nuctl.reactor.importers import dayabay  # pandas is slow to import

        experiment = dayabay.parse_release_settings(dataset.settings["experiment"], source=source)
        background_tables = {
            output_directory / path: table for path, table in dayabay.build_background_tables().items()
        }
    else:
        experiment = validate_settings(dataset.settings.get("experiment"), Experiment, source=source)
    data, holds_spectra = dataset.data, bool(dataset.settings.get("spectra"))
    if isinstance(data, YieldTable):
        # The rows are corrected for the oscillation already, and state their sizes in columns.
        has_baselines = "baseline_m" in dataset.to_dataframe()
        unused_sections = ["systematics", "reactors", "detectors", *["oscillation"] * (not has_baselines)]
        experiment = experiment.model_copy(
            update={name: getattr(Experiment(), name) for name in unused_sections}
        )
        matrices = _collect_matrices(dataset, data)
        table_names = ["spectra" if holds_spectra else "evolution", *matrices]
    else:
        table_names = ["history", "livetime", "counts"]
    table_paths = [output_directory / f"{name}.csv" for name in table_names]
    validate_output_paths(settings_path, *table_paths, *background_tables, force=force)
    for path, table in background_tables.items():
        write_dataframe(path, table)
    if isinstance(data, YieldTable):
        rows = dataset.to_dataframe()
        spans_all_energies = are_edges_equal(dataset.edges_mev, ALL_ENERGIES_MEV)
        if spans_all_energies and not (holds_spectra or dataset.reference.is_prompt):
            rows = rows.drop(columns=list(EDGE_COLUMNS))
        write_dataframe(table_paths[0], rows)
        for path in table_paths[1:]:
            write_table(path, None, matrices[path.stem])
    else:
        assert isinstance(data, CountData)
        write_records(data, experiment, bool(dataset.settings.get("dated")), output_directory)
    write_text(settings_path, format_commented_toml(experiment))
    return [settings_path, *table_paths, *background_tables]


def _collect_matrices(dataset: Dataset, table: YieldTable) -> dict[str, Array]:
    """Return the non-zero matrices of `table` by name, in the units of the exported rows."""
    widths_mev = dataset.row_widths_mev
    matrices = {
        "covariance": table.yield_covariance / np.outer(widths_mev, widths_mev),
        "relative_covariance": table.relative_covariance,
        "smearing": None if table.smearing is None else table.smearing * widths_mev / widths_mev[:, None],
    }
    return {name: matrix for name, matrix in matrices.items() if matrix is not None and matrix.any()}


def _convert_bands(bands: Bands) -> Publication:
    """Return the publication of `bands`."""
    spectra, yields, isotopes = bands.spectra, bands.yields, bands.reference.isotopes
    comment = (
        f"Antineutrino spectra from a reactor's fuel evolution, by nuctl {__version__} ({bands.method})."
    )
    if bands.is_total_only:
        fuel = ", ".join(map("{} {:.4f}".format, isotopes, bands.overview.mean_fractions, strict=True))
        comment = (
            f"The total antineutrino spectrum at the fission fractions {fuel}, by nuctl {__version__} "
            f"({bands.method}). Only the total is measured; its division by isotope follows from priors."
        )
    return Publication(
        comment,
        "Yield spectrum of inverse beta decay",
        bands.energy_label,
        Spectra(bands.edges_mev, spectra.value, spectra.covariance, isotopes=isotopes),
        Spectra(
            bands.edges_mev[[0, -1]], yields.value[:, None], yields.covariance, unit=YIELD, isotopes=isotopes
        ),
        bands.smearing,
        bands.total if bands.is_total_only else None,
    )


def _convert_summation(summation: Summation) -> Publication:
    """Return the publication of `summation`. Electron spectra have no IBD yields."""
    totals, particle, yields = summation.totals, summation.particle.capitalize(), None
    if totals.ibd is not None and totals.ibd_covariance is not None:
        isotopes = summation.spectra.isotopes
        yields = Spectra(
            ALL_ENERGIES_MEV, totals.ibd[:, None], totals.ibd_covariance, unit=YIELD, isotopes=isotopes
        )
    return Publication(
        f"{summation.title}, summed over the fission products by nuctl {__version__}.",
        f"{particle} spectrum",
        f"{particle} energy",
        summation.spectra,
        yields,
    )


def _write_hepdata(publication: Publication, path: Path) -> None:
    """Write `publication` as a HEPData submission archive."""
    from nuctl.formats.hepdata import build_spectra_table, write_submission  # slow to import

    isotopes = publication.spectra.isotopes
    isotope_order = f"isotopes in the order {', '.join(isotopes)}"
    tables, matrices = [], {}
    if total := publication.total:
        unit, total_column = TEX_UNITS[total.unit], {"total": (total.value, total.sigma)}
        tables.append(
            build_spectra_table(
                "Total", publication.comment, publication.energy_label, total.edges_mev, total_column, unit
            )
        )
        matrices["Covariance of total"] = (
            "Covariance of the total spectrum.",
            f"({unit})$^2$",
            total.covariance,
        )
    for name, quantity_label, row_order, spectra in (
        ("Spectra", publication.quantity_label, f"bins within {isotope_order}", publication.spectra),
        ("Yields", "Integrated yield of inverse beta decay", isotope_order, publication.yields),
    ):
        if spectra is None:
            continue
        unit = TEX_UNITS[spectra.unit]
        columns = dict(zip(isotopes, zip(spectra.value, spectra.sigma, strict=True), strict=True))
        description = f"{quantity_label} for each fissile isotope. The errors are correlated."
        tables.append(
            build_spectra_table(name, description, publication.energy_label, spectra.edges_mev, columns, unit)
        )
        matrices[f"Covariance of {name.lower()}"] = (
            f"Covariance of the {name.lower()}: {row_order}.",
            f"({unit})$^2$",
            spectra.covariance,
        )
    if publication.smearing is not None:
        description = f"Multiply a model by this matrix before comparing: bins within {isotope_order}."
        matrices["Smearing"] = (description, "1", publication.smearing)
    write_submission(path, publication.comment, tables, matrices, is_ibd=publication.spectra.unit == SPECTRUM)


def _write_root(publication: Publication, path: Path) -> None:
    """Write `publication` as ROOT histograms."""
    from nuctl.formats.root import build_histogram, write_root  # slow to import

    spectra, edges_mev = publication.spectra, publication.spectra.edges_mev
    index_edges = np.arange(spectra.value.size + 1.0)
    histograms = {"covariance": (spectra.covariance, index_edges, index_edges)}
    spectrum_by_name = {isotope: spectra[isotope] for isotope in spectra.isotopes}
    if publication.total:
        spectrum_by_name["total"] = publication.total
        histograms["total_covariance"] = (publication.total.covariance, edges_mev, edges_mev)
    for name, spectrum in spectrum_by_name.items():
        title = f"{name} ({spectra.unit.replace('²', '^{2}')})"
        histograms[name] = build_histogram(
            spectrum.value, spectrum.sigma, edges_mev, title, f"{publication.energy_label} (MeV)"
        )
    if publication.smearing is not None:
        histograms["smearing"] = (publication.smearing, index_edges, index_edges)
    write_root(path, histograms)
