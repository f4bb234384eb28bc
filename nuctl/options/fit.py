"""The options that define a fit and its toys.

A new field of `FitOptions` becomes a keyword and a flag of `pretrain`, `decompose` and `run`, is recorded
and stored with the run, and is read as `problem.options.NAME`.
"""

from typing import Annotated, Literal, TypedDict

from nuctl.options.common import SeedOptions
from nuctl.options.declaration import Option

DEFAULT_TOY_COUNT = 1000
DEFAULT_DRAW_COUNT = 4000
MAX_TOY_COUNT = 100_000_000
MAX_GROUP_COUNT = 200_000


class PresetOptions(TypedDict, total=False):
    """Options that a simulation and a fit share."""

    preset: Annotated[Literal["default", "paper"] | None, Option(fallback="default")]
    """'paper' follows the paper as written, biases included."""


class GroupingOptions(TypedDict, total=False):
    """Options that merge the samples of counts."""

    group_by: Annotated[Literal["time", "f239", "fuel"] | None, Option()]
    """Merge samples by time, by effective 239Pu fraction, or by similar fuel."""
    groups: Annotated[int | None, Option(fallback=20, limits=(2, MAX_GROUP_COUNT), metavar="N")]
    """Number of groups for each detector, with `group_by`."""


class FitOptions(PresetOptions, GroupingOptions, total=False):
    """Options that define the likelihood."""

    profile: Annotated[bool | None, Option(fallback=True)]
    """Fit the systematics (the default), or fix them at their nominal values and vary them only in toys."""


class SolverOptions(FitOptions, total=False):
    """Options that define the likelihood and how it is solved."""

    method: Annotated[Literal["cnn", "chi2", "mcmc"] | None, Option(fallback="cnn")]
    """Train the network, minimize χ² directly, or sample the posterior."""


class ToyOptions(SeedOptions, total=False):
    """Options of a toy ensemble."""

    toys: Annotated[int | None, Option(limits=(2, MAX_TOY_COUNT), metavar="N")]
    """Number of toys, by default 1000 (per σ in a hypothesis test); for mcmc, of draws, by default 4000."""
