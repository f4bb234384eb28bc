"""Readers and writers for tables and matrices. docs/tables.md specifies the accepted formats."""

from nuctl.formats.tables.columns import Column
from nuctl.formats.tables.matrices import read_covariance, read_matrix
from nuctl.formats.tables.reading import TableSource, read_table
from nuctl.formats.tables.table import Table
from nuctl.formats.tables.writing import write_dataframe, write_table
from nuctl.formats.units import Quantity

__all__ = [
    "Column",
    "Quantity",
    "Table",
    "TableSource",
    "read_covariance",
    "read_matrix",
    "read_table",
    "write_dataframe",
    "write_table",
]
