"""Systematic uncertainties. Each is the product of an energy shape and a time shape."""
