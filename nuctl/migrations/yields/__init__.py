"""Migrations of yield priors and posteriors."""
