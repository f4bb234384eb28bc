"""Decomposition of reactor data into isotope spectra: the problem, its solver, runs and results."""
