"""Fits and scans of the mixing parameters, together with the spectra."""
