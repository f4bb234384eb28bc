"""Figures, one module for each family."""
