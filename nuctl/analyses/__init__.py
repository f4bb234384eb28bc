"""Analyses built on the decomposition: hypothesis tests, predictions, forecasts and reactor monitoring."""
