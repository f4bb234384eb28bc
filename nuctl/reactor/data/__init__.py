"""Datasets, their files, and the samples or table rows that are fitted."""
