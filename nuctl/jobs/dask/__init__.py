"""Attached runs, in which the driver dispatches shards to dask workers."""
