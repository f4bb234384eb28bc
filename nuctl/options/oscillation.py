"""The options of an oscillation fit."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Literal, TypedDict

from nuctl.options.common import SeedOptions
from nuctl.options.declaration import Option

MAX_TOYS_PER_POINT = 100_000


class MixingOptions(TypedDict, total=False):
    """Options that say which mixing parameters are fitted."""

    free: Annotated[Sequence[str], Option((), metavar="NAME")]
    """Fit this parameter: sin2_2theta13, dm2_32_ev2, sin2_theta12 or sin2_2theta12, dm2_21_ev2,
    sin2_2theta14 or dm2_41_ev2.

    The others keep the values of [oscillation], with the errors of systematics.oscillation.
    """
    fix: Annotated[Sequence[str], Option((), metavar="NAME")]
    """Take this parameter as exact, without its error from systematics.oscillation."""
    ordering: Annotated[Literal["normal", "inverted"] | None, Option()]
    """The mass ordering. By default, the sign of oscillation.dm2_32_ev2 gives it."""
    scan: Annotated[
        Mapping[str, Iterable[float] | None] | Sequence[str],
        Option((), metavar="NAME[=LOW:HIGH:COUNT[:log]]", cli_type=list[str]),
    ]
    """Map Δχ² over this parameter, which is then free. Give it twice for two dimensions.

    Strings such as "dm2_41_ev2", "dm2_41_ev2=0.1:20:47:log" or "dm2_41_ev2=0.5,1,2"; or a mapping from the
    names to their values, in which None selects the default axis.
    """


class RegionOptions(SeedOptions, total=False):
    """Options of the confidence region of a scan."""

    regions: Annotated[Literal["feldman-cousins", "cls", "wilks"] | None, Option()]
    """How the confidence region is constructed. By default, feldman-cousins if a sterile parameter is
    scanned, and otherwise wilks."""
    confidence_level: Annotated[float | None, Option(fallback=0.95, limits=(0.5, 0.9999), metavar="P")]
    """Confidence level of the region."""
    toys: Annotated[int | None, Option(limits=(1, MAX_TOYS_PER_POINT), metavar="N")]
    """Feldman-Cousins toys at each point near the contour, rounded up to a multiple of 500. By default, 500
    at a confidence level of 95%, and more at a higher one.

    The hypothesis of no sterile neutrino gets 20 times as many.
    """
