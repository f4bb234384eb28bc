"""The option models of `oscillate`. The command line imports no NumPy for them."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from nuctl.options import Option
from nuctl.options.common import CsvOptions
from nuctl.options.fit import GroupingOptions
from nuctl.options.oscillation import MixingOptions, RegionOptions
from nuctl.workflows.options import BadFitOptions, FitConfigOptions

if TYPE_CHECKING:
    from nuctl.analyses.oscillation.result import OscillationResult
    from nuctl.decomposition.results.bands import Bands
    from nuctl.spectra.flux_model import FluxModel
    from nuctl.spectra.record import Spectra


class OscillationFitOptions(MixingOptions, FitConfigOptions, GroupingOptions, BadFitOptions, total=False):
    """The options that define an oscillation fit and its scan."""

    spectra: Annotated[
        "Bands | OscillationResult | Spectra | FluxModel | str | Path | None",
        Option(metavar="SOURCE", cli_type=str),
    ]
    """Constrain all spectra by these, with their covariance: a flux model by name or file, a summation, or
    the bands or the oscillation fit of other data. By default, those of 235U and 239Pu are free."""


class OscillateOptions(OscillationFitOptions, RegionOptions, total=False):
    """Options of `oscillate`."""


class OscillateFileOptions(OscillateOptions, CsvOptions, total=False):
    """Options of `api.oscillate`."""

    figures: Annotated[bool | None, Option()]
    """Write the figures, as PNG and PDF. By default they are written only with a scan."""
