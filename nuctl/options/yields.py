"""Option models of the fission yield evaluation."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

from nuctl.errors import InputError
from nuctl.options.common import CsvOptions, OverwriteOptions, SeedOptions
from nuctl.options.declaration import Option

THERMAL_MEV = 2.53e-8
MAX_CHAINS, MAX_DRAWS = 64, 5000
DEFAULT_SHOWN_PRODUCTS = ("I", "I135")
DEFAULT_TAPE_DIRECTORY = Path("random-tapes")


def parse_neutron_energy(option_name: str, text: str) -> float:
    """Convert a number in MeV or the word 'thermal' to MeV. `option_name` is for the error message."""
    try:
        return THERMAL_MEV if text.strip().lower() == "thermal" else float(text)
    except ValueError as error:
        raise InputError(f"{option_name} has '{text}', but needs an energy in MeV, or 'thermal'") from error


def _parse_weights(assignments: Sequence[str]) -> dict[str, float]:
    """Convert NAME=X assignments to weights by name."""
    weights = {}
    for name, _, text in (assignment.rpartition("=") for assignment in assignments):
        try:
            weights[name] = float(text)
        except ValueError:
            raise InputError(f"`weights`: '{text}' is not a number") from None
    return weights


def _format_weights(weights: Mapping[str, float]) -> list[str]:
    """Convert weights by name to NAME=X assignments."""
    return [f"{name}={weight}" for name, weight in weights.items()]


class TargetOptions(TypedDict, total=False):
    """Options of a function that selects one fissioning nuclide."""

    target: Annotated[str, Option("U235", metavar="NAME")]
    """The actinide, such as U235, Pu239 or Th232."""


class YieldPretrainOptions(TargetOptions, SeedOptions, total=False):
    """Options of the network's training on a physics model."""

    preset: Annotated[Literal["default", "paper"], Option("default")]
    """The network: nuctl's default, or the paper's."""


class YieldDataOptions(TypedDict, total=False):
    """The data of an evaluation, and their weights."""

    evaluated: Annotated[Sequence[str | os.PathLike[str]], Option((), metavar="FILE")]
    """Evaluated yields in ENDF-6, by default JEFF-4.0."""
    measured: Annotated[Any, Option((), metavar="FILE", cli_type=list[Path])]
    """A table of measurements, or EXFOR entries.

    In Python, a table may be a DataFrame.
    """
    decay: Annotated[str | os.PathLike[str] | None, Option(metavar="FILE")]
    """Decay data in ENDF-6 or as a table of branches, by default JEFF-4.0."""
    neutrons: Annotated[Any, Option(metavar="FILE", cli_type=Path)]
    """A table of prompt and delayed neutrons per fission, in place of the built-in one.

    In Python, it may be a DataFrame.
    """
    constraint: Annotated[float, Option(1.0, limits=(0, 100), flags="--lambda", metavar="X")]
    """Weight of the measured cumulative yields."""
    weights: Annotated[
        Mapping[str, float],
        Option(
            {},
            flags="--weight",
            metavar="NAME=X",
            cli_type=list[str],
            parse=_parse_weights,
            format=_format_weights,
        ),
    ]
    """Weight of one EXFOR entry or library file."""


class ChainOptions(SeedOptions, total=False):
    """Options of the posterior sampling."""

    uninformed: Annotated[bool, Option(False)]
    """Ignore the physics model."""
    without_network: Annotated[bool, Option(False)]
    """Interpolate the physics model instead of using the network."""
    chains: Annotated[int | None, Option(limits=(2, MAX_CHAINS), metavar="N")]
    """Number of Markov chains: by default 16, or 8 for the paper's network."""
    draws: Annotated[int, Option(200, limits=(10, MAX_DRAWS), metavar="N")]
    """Number of draws in each chain."""


class FoldOptions(SeedOptions, total=False):
    """Options of the cross-validation."""

    by: Annotated[Literal["experiment", "energy"], Option("experiment")]
    """What each fold leaves out."""
    leave_out: Annotated[Sequence[str], Option((), metavar="NAMES")]
    """One fold: entries or energies, joined by commas. By default, each entry or energy that has 20
    monoenergetic points from 1 to 13 MeV is a fold."""
    uninformed: Annotated[bool, Option(True)]
    """Also score a fit that ignores the physics model. This doubles the work."""
    without_network: Annotated[bool, Option(False)]
    """Also score a fit without the network."""
    draws: Annotated[int, Option(150, limits=(10, MAX_DRAWS), metavar="N")]
    """Number of draws in each chain."""


class ExpectedTargetOptions(TypedDict, total=False):
    """Options of a function that reads a prior or a posterior file."""

    target: Annotated[str | None, Option(metavar="NAME")]
    """Reject a file for any other target."""


class PriorFileOptions(ExpectedTargetOptions, total=False):
    """Options of a function that fits a prior file."""

    preset: Annotated[Literal["default", "paper"] | None, Option()]
    """The network, by default the prior's. Another one is pretrained again."""


class YieldPretrainFileOptions(YieldPretrainOptions, OverwriteOptions, total=False):
    """Options of `nuctl yields pretrain`."""

    models: Annotated[Sequence[str | os.PathLike[str]], Option((), flags="--model", metavar="FILE")]
    """The physics model, as GEF output, ENDF-6 or a table. By default the built-in one."""


class ExforImportOptions(TargetOptions, OverwriteOptions, total=False):
    """Options of `nuctl yields import`."""


class YieldFitFileOptions(ChainOptions, PriorFileOptions, OverwriteOptions, total=False):
    """Options of `nuctl yields fit`, other than its data."""


class YieldFitCommandOptions(YieldDataOptions, YieldFitFileOptions, total=False):
    """Options of `nuctl yields fit`."""


class YieldFitOptions(YieldDataOptions, ChainOptions, total=False):
    """Options of `nuctl.yields.fit`."""


class ValidationFileOptions(FoldOptions, PriorFileOptions, CsvOptions, total=False):
    """Options of `nuctl yields validate`, other than its data."""


class ValidationCommandOptions(YieldDataOptions, ValidationFileOptions, total=False):
    """Options of `nuctl yields validate`."""


class ValidationOptions(YieldDataOptions, FoldOptions, total=False):
    """Options of `nuctl.yields.validate`."""


class IncidentNeutronOptions(TypedDict, total=False):
    """The incident neutrons of a prediction, other than its energies."""

    spectra: Annotated[
        Sequence[str | os.PathLike[str]], Option((), flags="--spectrum", metavar="NAME", cli_type=list[str])
    ]
    """A neutron spectrum: fission, fast, or a table of the flux."""
    extrapolate: Annotated[bool, Option(False)]
    """Allow energies beyond the training range."""


class YieldPredictOptions(IncidentNeutronOptions, ExpectedTargetOptions, OverwriteOptions, total=False):
    """Options of `nuctl yields predict`."""

    csv: Annotated[str | os.PathLike[str] | None, Option(metavar="FILE")]
    """Write the independent and cumulative yields to this table."""
    sums_csv: Annotated[str | os.PathLike[str] | None, Option(metavar="FILE")]
    """Write the mass and charge yields to this table."""
    output: Annotated[str | os.PathLike[str] | None, Option(flags="--output -o", metavar="FILE")]
    """Write the draws and covariances to this HDF5 file."""
    endf: Annotated[str | os.PathLike[str] | None, Option(metavar="FILE")]
    """Write an ENDF-6 tape with MF8, MT454 and MT459."""
    correlations: Annotated[str | os.PathLike[str] | None, Option(metavar="DIRECTORY")]
    """Write the correlations of that tape's independent yields, as one table per energy in SANDY's layout."""
    random_tapes: Annotated[int | None, Option(metavar="N")]
    """Write one ENDF-6 tape for each of this many draws."""
    tape_folder: Annotated[
        str | os.PathLike[str] | None, Option(fallback=DEFAULT_TAPE_DIRECTORY, metavar="DIRECTORY")
    ]
    """Directory of the random tapes."""
    figures: Annotated[str | os.PathLike[str] | None, Option(metavar="DIRECTORY")]
    """Write figures to this directory, as PNG and PDF."""
    show: Annotated[Sequence[str], Option(DEFAULT_SHOWN_PRODUCTS, metavar="NAME")]
    """An element or a nuclide to plot, by default I and I135."""
    compare: Annotated[Sequence[str | os.PathLike[str]], Option((), metavar="FILE")]
    """Another posterior to plot."""


class ExperimentReportOptions(OverwriteOptions, total=False):
    """Options of `nuctl yields experiments`."""

    entries: Annotated[Sequence[str], Option((), flags="--entry", metavar="NAME")]
    """Report only this entry."""
    csv: Annotated[str | os.PathLike[str] | None, Option(metavar="FILE")]
    """Write a table with one row per experiment."""
    points_csv: Annotated[str | os.PathLike[str] | None, Option(metavar="FILE")]
    """Write a table of every point with its pull."""
    figures: Annotated[str | os.PathLike[str] | None, Option(metavar="DIRECTORY")]
    """Write one figure per experiment to this directory."""
