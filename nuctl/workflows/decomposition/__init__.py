"""Simulation, import, fit and aggregation."""
