"""Import of published spectra of isotopes or fuel mixtures, in prompt or in neutrino energy."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.hdf5 import read_header
from nuctl.formats.tables import Quantity, Table, TableSource, read_matrix
from nuctl.reactor.data.dataset import Dataset
from nuctl.reactor.data.yield_table import MAX_ROWS, MISSING_TOTAL_NOTE, YieldTable
from nuctl.reactor.experiment import Experiment
from nuctl.reactor.importers.baselines import add_baselines
from nuctl.reactor.importers.posterior import add_latent_priors
from nuctl.reactor.importers.spectra_table import (
    SpectraImportOptions,
    are_errors_equal,
    list_value_columns,
    read_composition,
    read_error_columns,
    read_spectra_table,
    select_fitted_columns,
)
from nuctl.reactor.importers.yield_table import (
    build_table_dataset,
    format_matrix_name,
    read_total_covariance,
    validate_against_model,
)
from nuctl.spectra.columns import read_distinct_bins, validate_positive_definite
from nuctl.spectra.isotopes import FRACTION_SUM_TOLERANCE
from nuctl.spectra.record import SPECTRA, SPECTRUM, Spectra, read_spectra

SMEARING_ELEMENT = Quantity(within=(-5, 5))


def read_published_spectra(
    source: TableSource | Spectra, options: SpectraImportOptions, experiment: Experiment
) -> Dataset:
    """Build a dataset from spectra.

    Of `experiment`, only the priors, the flux model, the response and `corrections.non_equilibrium` apply,
    and with a baseline also the oscillation, its errors and the sizes.
    """
    source, options = _convert_record_to_table(source, options)
    table = read_spectra_table(source, options)
    edges_mev, bin_indices = read_distinct_bins(table)
    columns = select_fitted_columns(table, options)
    if (value_count := len(columns) * len(table)) > MAX_ROWS:
        raise InputError(f"{table.path}: has {value_count:,} values, over the limit of {MAX_ROWS}")
    composition = read_composition(table, columns, options)
    _, mixture_indices = np.unique(composition.weights[: len(table)], axis=0, return_inverse=True)
    table.validate_unique(bin_indices + len(edges_mev) * mixture_indices, "bin")
    free_scale = options.free_scale or "counts" in columns
    values = np.concatenate([table.numbers(column) for column in columns])
    covariance = _read_covariance(table, columns, values, options, "" if free_scale else SPECTRUM)
    smearing = None if options.smearing is None else _read_smearing(options.smearing, value_count)
    if options.subtract:
        if len(columns) > 1:
            raise InputError(f"{table.path}: has several spectra, but `subtract` needs a table with one")
        values = values - sum(table.numbers(column) for column in options.subtract)
    validate_positive_definite(
        covariance, " + ".join(map(format_matrix_name, options.covariances)) or table.path
    )

    bin_indices = np.tile(bin_indices, len(columns))
    widths = np.ones(value_count) if "counts" in columns else np.diff(edges_mev)[bin_indices]
    # The weights of pu_combo sum to more than 1, but a row is stored per fission.
    weight_sums = composition.weights.sum(axis=1)
    weight_sums[weight_sums <= 1 + FRACTION_SUM_TOLERANCE] = 1
    data = YieldTable(
        (composition.weights / weight_sums[:, None])[:, None],
        values,
        covariance,
        bin_indices,
        smearing=smearing,
        free_scale=free_scale,
        has_prior=composition.has_prior,
        mean_fractions=composition.mean_fractions,
        fraction_slopes=composition.fraction_slopes,
        isotopes=composition.isotopes,
    )
    data = data.scale_rows(widths / weight_sums)
    dataset = build_table_dataset(data, edges_mev, experiment, table.path)
    remarks = [table.describe(), *_format_remarks(table, columns, options, dataset)]
    dataset = add_baselines(dataset, table, experiment, options.baselines_m, options.corrected)
    assert isinstance(dataset.data, YieldTable)
    dataset = replace(dataset, data=add_latent_priors(dataset.data, dataset.reference))
    validate_against_model(
        dataset,
        lambda row: table.format_location(row % len(table)),
        SPECTRUM,
        "" if options.baselines_m else "; if they include the oscillation, give `baselines_m`",
    )
    lacks_total = composition.is_decomposed and len(np.unique(composition.weights, axis=0)) == 2
    remarks += [*dataset.remarks, *[f"warning: {MISSING_TOTAL_NOTE}"] * lacks_total]
    settings: dict[str, Any] = dataset.settings | {"spectra": True, "lacks_total": lacks_total}
    return replace(dataset, settings=settings, remarks=tuple(remarks))


def _convert_record_to_table(
    source: TableSource | Spectra, options: SpectraImportOptions
) -> tuple[TableSource, SpectraImportOptions]:
    """Convert a `Spectra` record or file to columns and matrices. Return other sources unchanged."""
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".h5":
        if read_header(Path(source)).kind != SPECTRA.kind:
            raise InputError(
                f"{source}: is not a bands or spectra file; give one of those, or a table of spectra"
            )
        source = read_spectra(Path(source))
    if not isinstance(source, Spectra):
        return source, options
    if options.covariances:
        raise InputError("these spectra have their own covariance, so omit `covariances`")
    if source.smearing is not None and options.smearing is not None:
        raise InputError("these spectra have their own smearing, so omit `smearing`")
    if source.unit != SPECTRUM and not options.free_scale:
        raise InputError(f"the spectra are in {source.unit}, but must be IBD yields in {SPECTRUM}")
    is_used = source.has_variance.ravel()
    columns: dict[str, Any] = {
        name: column[is_used] for name, column in Spectra.to_columns(source).items() if name != "sigma"
    }
    block = np.ix_(is_used, is_used)
    smearing = options.smearing if source.smearing is None else source.smearing[block]
    return columns, replace(options, covariances=[source.covariance[block]], smearing=smearing)


def _read_covariance(
    table: Table, columns: list[str], values: Array, options: SpectraImportOptions, unit: str
) -> Array:
    """Return the covariance of `values`: the matrices, checked against the error columns, or those alone."""
    errors = read_error_columns(table)
    if not options.covariances:
        if missing_columns := [column for column in columns if column not in errors]:
            raise InputError(f"{table.path}: give `covariances`, or a column {missing_columns[0]}_error")
        return np.diag(np.concatenate([errors[column] for column in columns]) ** 2)
    covariance = read_total_covariance(
        options.covariances, values, unit, f"{table.path} ({', '.join(columns)})"
    )
    matrix_name = format_matrix_name(options.covariances[0])
    for column, sigma in zip(columns, np.sqrt(np.diag(covariance)).reshape(len(columns), -1), strict=True):
        if column not in errors:
            continue
        matching_columns = [name for name in errors if are_errors_equal(errors[name], sigma)]
        if matching_columns and column not in matching_columns:
            raise InputError(
                f"{matrix_name}: the block that should be {column} has the errors of {matching_columns[0]}; "
                f"its blocks must be {', '.join(columns)}, as in {table.path}"
            )
        if not 0.4 < (ratio := sigma.sum() / (errors[column].sum() or sigma.sum())) < 25:
            raise InputError(
                f"{matrix_name}: its errors are {ratio:.3g} times those in the column "
                f"'{table.headings[f'{column}_error'].text}' of {table.path}; it must be the total covariance"
            )
    return covariance


def _read_smearing(source: TableSource, size: int) -> Array:
    """Read a `size` × `size` smearing matrix, whose rows must sum to about 1."""
    matrix = read_matrix(source, SMEARING_ELEMENT, name="the smearing")
    if matrix.shape != (size, size):
        raise InputError(
            f"{format_matrix_name(source)}: is {'{} × {}'.format(*matrix.shape)}, but must be {size} × {size}"
        )
    if not 0.5 < (median_sum := np.median(matrix.sum(axis=1))) < 2:
        raise InputError(
            f"{format_matrix_name(source)}: the median row sum is {median_sum:.3g}, but the rows of a "
            "smearing matrix must sum to about 1"
        )
    return matrix


def _format_remarks(
    table: Table, columns: list[str], options: SpectraImportOptions, dataset: Dataset
) -> list[str]:
    """Return sentences that report how the table and its matrices were interpreted."""
    data = dataset.data
    assert isinstance(data, YieldTable)
    value_kind = "counts in each bin" if "counts" in columns else "means per MeV in each bin"
    energy_kind = "prompt" if dataset.reference.is_prompt else "neutrino"
    scale_note = ", with a free scale" if data.free_scale else ""
    labels = data.list_row_labels()
    names = ", ".join(columns if len(columns) > 1 else dict.fromkeys(labels))
    remarks = [f"To be fitted: {names}, as {value_kind} of {energy_kind} energy{scale_note}."]
    if data.mean_fractions is not None:
        fractions = zip(data.isotopes, data.mean_fractions, strict=True)
        remarks.append(f"Mean fuel: {', '.join(f'{name} {value:.3f}' for name, value in fractions)}.")
    if data.prior_mask.any():
        isotope_names = ", ".join(np.array(data.isotopes)[data.prior_mask])
        remarks.append(
            f"The spectra include their authors' priors on {isotope_names}; fits count those once."
        )
    if options.subtract:
        remarks.append(f"Subtracted: {', '.join(options.subtract)}.")
    if omitted := [name for name in list_value_columns(table) if name not in (*columns, *options.subtract)]:
        remarks.append(f"Not fitted: {', '.join(omitted)}.")
    if not options.covariances:
        remarks.append("With no covariance, the errors of the bins are taken as independent.")
    return remarks
