"""Readers and writers: versioned HDF5 files, tables, settings and exchange formats."""
