"""Hypothesis tests, predictions, forecasts and monitoring."""
