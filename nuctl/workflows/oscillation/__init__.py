"""Oscillation fits, on objects and on files."""
