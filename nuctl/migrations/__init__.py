"""Migrations from earlier file formats. They import no physics code, so their results cannot change."""
