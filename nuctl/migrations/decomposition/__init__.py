"""Migrations of runs, toy shards and bands."""
