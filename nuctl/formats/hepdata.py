"""Writer for HEPData submissions, based on hepdata_lib."""

import gzip
import math
import shutil
from collections.abc import Mapping, Sequence
from contextlib import chdir
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from hepdata_lib import Submission, Table, Uncertainty, Variable

from nuctl.arrays import Array
from nuctl.formats.files import write_atomically
from nuctl.formats.tables import write_table

# Rounding to hepdata_lib's default of five digits can make a strongly correlated matrix indefinite.
SIGNIFICANT_DIGITS = 10
# HEPData limits a table to 10 MB, so a larger matrix is attached as CSV.
MAX_MATRIX_ROWS = 200
# hepdata_lib limits an attachment to 100 MB, which the uncompressed CSV of a larger matrix can exceed.
MAX_UNCOMPRESSED_ROWS = 2000
IBD_KEYWORDS = {"reactions": ["NUEBAR P --> E+ N"], "observables": ["SIG"]}


def build_spectra_table(
    name: str,
    description: str,
    energy_label: str,
    edges_mev: Array,
    spectra: Mapping[str, tuple[Array, Array]],
    unit: str,
) -> Table:
    """Build a table binned in energy. `spectra` maps each label to (values, total uncertainties)."""
    table = _build_empty_table(name, description)
    table.add_variable(Variable(energy_label, units="MeV", values=list(pairwise(edges_mev.tolist()))))
    for label, (values, sigma) in spectra.items():
        variable, uncertainty = _build_dependent_variable(label, unit, values), Uncertainty("total")
        uncertainty.values = sigma.tolist()
        variable.add_uncertainty(uncertainty)
        table.add_variable(variable)
    return table


def build_column_table(
    name: str,
    description: str,
    independent: Mapping[str, Array],
    dependent: Mapping[str, Array],
    errors: Array | None = None,
) -> Table:
    """Build a table from columns by label. `errors` [row, (below, above)] are the first dependent's."""
    table = _build_empty_table(name, description)
    for label, values in independent.items():
        variable = Variable(label, is_binned=False, values=values.tolist())
        variable.digits = SIGNIFICANT_DIGITS
        table.add_variable(variable)
    variables = [_build_dependent_variable(label, "", values) for label, values in dependent.items()]
    if errors is not None:
        uncertainty = Uncertainty("total", is_symmetric=False)
        uncertainty.values = list(map(tuple, errors.tolist()))
        variables[0].add_uncertainty(uncertainty)
    for variable in variables:
        table.add_variable(variable)
    return table


def write_submission(
    path: Path,
    comment: str,
    tables: Sequence[Table],
    matrices: Mapping[str, tuple[str, str, Array]],
    *,
    is_ibd: bool,
) -> None:
    """Write a submission archive to `path`. `matrices` maps each name to (description, unit, matrix)."""
    submission = Submission()
    submission.comment = comment
    for table in tables:
        submission.add_table(table)
    with write_atomically(path.absolute()) as temporary_path, TemporaryDirectory() as build_directory:
        for name, (description, unit, matrix) in matrices.items():
            if len(matrix) <= MAX_MATRIX_ROWS:
                submission.add_table(_build_matrix_table(name, description, unit, matrix))
                continue
            attachment = Path(build_directory, f"{name.lower().replace(' ', '_')}.csv")
            if len(matrix) <= MAX_UNCOMPRESSED_ROWS:
                write_table(attachment, None, matrix.tolist())
            else:
                attachment = attachment.with_suffix(".csv.gz")
                with gzip.open(attachment, "wt", compresslevel=1) as stream:
                    np.savetxt(stream, matrix, fmt=f"%.{SIGNIFICANT_DIGITS}g", delimiter=",")
            submission.add_additional_resource(
                f"{description} Unit: {unit}.", str(attachment), copy_file=True
            )
        for table in submission.tables:
            table.keywords = IBD_KEYWORDS if is_ibd else {}
        # hepdata_lib writes its archive to the working directory.
        with chdir(build_directory):
            submission.create_files("files", validate=False)
        shutil.copyfile(Path(build_directory, "submission.tar.gz"), temporary_path)


def _build_empty_table(name: str, description: str) -> Table:
    table = Table(name)
    table.description = description
    table.location = ""  # the location in a paper; hepdata_lib's default is a placeholder
    return table


def _build_dependent_variable(label: str, unit: str, values: Array) -> Variable:
    cells = ["-" if math.isnan(value) else value for value in values.tolist()]  # HEPData's missing value
    variable = Variable(label, is_independent=False, is_binned=False, units=unit, values=cells)
    variable.digits = SIGNIFICANT_DIGITS
    # A spectrum is exactly 0 above its endpoint. Such bins have no "errors" entry, as HEPData requires.
    variable.zero_uncertainties_warning = False
    return variable


def _build_matrix_table(name: str, description: str, unit: str, matrix: Array) -> Table:
    """Build a table with one row per element of `matrix`, with 1-based row and column indices."""
    table = _build_empty_table(name, description)
    for label, index in zip(("Row", "Column"), np.indices(matrix.shape), strict=True):
        table.add_variable(Variable(label, is_binned=False, values=(index.ravel() + 1).tolist()))
    table.add_variable(_build_dependent_variable(name, unit, matrix.ravel()))
    return table
