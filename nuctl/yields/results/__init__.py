"""Posteriors, predictions, cross-validation results, and their tables, tapes and figures."""
