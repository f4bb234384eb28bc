"""Option models that commands of every kind share."""

import os
from typing import Annotated, TypedDict

from nuctl.options.declaration import Option

MAX_SEED = 2**63 - 1


class SeedOptions(TypedDict, total=False):
    """Options of a function that draws random numbers."""

    seed: Annotated[int, Option(0, limits=(0, MAX_SEED))]
    """Seed of the random number generator."""


class OverwriteOptions(TypedDict, total=False):
    """Options of a function that writes files."""

    force: Annotated[bool, Option(False)]
    """Overwrite existing output files, and a run directory that has other settings."""


class CsvOptions(OverwriteOptions, total=False):
    """Options of a function that can also write its result as a table."""

    csv: Annotated[str | os.PathLike[str] | None, Option()]
    """Also write the result to this CSV file."""


class FigureOptions(OverwriteOptions, total=False):
    """Options of a function that writes figures beside its output file."""

    figures: Annotated[bool, Option(True)]
    """Write the figures, as PNG and PDF."""


class OutputOptions(CsvOptions, FigureOptions, total=False):
    """Options of a function that writes a result, its table and its figures."""
