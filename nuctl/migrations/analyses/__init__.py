"""Migrations of the results and shards of the analyses."""
