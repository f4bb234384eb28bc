"""The option models of the decomposition and of the analyses. The command line imports no NumPy for them.

`XOptions` belongs to the function on objects. `XFileOptions` adds the options of the file function and the
command.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypedDict

from nuctl.errors import InputError
from nuctl.formats.files import PathLike
from nuctl.options import Option
from nuctl.options.common import CsvOptions, FigureOptions, OutputOptions, OverwriteOptions, SeedOptions
from nuctl.options.fit import FitOptions, PresetOptions, SolverOptions, ToyOptions

if TYPE_CHECKING:
    from nuctl.decomposition.network.tuning import Tuning
    from nuctl.formats.tables import TableSource
    from nuctl.reactor.experiment import Experiment
    from nuctl.spectra.flux_models import FluxModel
    from nuctl.spectra.record import Spectra

MAX_CORE_COUNT = 4096


def _parse_sample_range(text: str) -> range:
    """Convert FIRST:END to a range."""
    if not (match := re.fullmatch(r"(\d{1,9}):(\d{1,9})", text)):
        raise InputError(f"`samples` is '{text}', but must be FIRST:END, such as 0:365")
    return range(int(match[1]), int(match[2]))


def _parse_energy_range(text: str) -> tuple[float, float]:
    """Convert LOW:HIGH to two energies."""
    if not (match := re.fullmatch(r"(\d+\.?\d*):(\d+\.?\d*)", text)):
        raise InputError(f"`response_range_mev` is '{text}', but must be LOW:HIGH, such as 0:10")
    return float(match[1]), float(match[2])


def _parse_fractions(text: str) -> list[float]:
    """Convert comma-separated fission fractions to a list."""
    try:
        return [float(fraction) for fraction in text.split(",")]
    except ValueError as error:
        raise InputError(
            f"`fuel` is '{text}', but must be one number for each isotope, such as 0.52,0.08,0.33,0.07"
        ) from error


_FUEL_OPTION = Option(
    metavar="F235,F238,F239,F241",
    cli_type=str,
    parse=_parse_fractions,
    format=lambda fractions: ",".join(map(str, fractions)),
)


class OverrideOptions(TypedDict, total=False):
    """Options of a function that reads settings."""

    changes: Annotated[Sequence[str], Option((), flags="--set", metavar="KEY=VALUE")]
    """Override a setting, as in binning.bins=12."""


class JointFitOptions(TypedDict, total=False):
    """Options of a function that combines datasets."""

    shared: Annotated[Sequence[str], Option((), metavar="NAME")]
    """A systematic that the datasets share, or 'all'."""


class FitConfigOptions(JointFitOptions, OverrideOptions, total=False):
    """Options that replace the settings stored in a dataset."""

    config: Annotated["Experiment | PathLike | None", Option(flags="--config -c", cli_type=Path)]
    """Settings whose priors and flux model replace those of the dataset."""


class BadFitOptions(TypedDict, total=False):
    """Options of a function that checks the goodness of fit."""

    accept_bad_fit: Annotated[bool, Option(False)]
    """Give a result even if the data reject the model."""


class FuelOptions(TypedDict, total=False):
    """Options of a function that predicts a spectrum."""

    fuel: Annotated[Sequence[float] | None, _FUEL_OPTION]
    """Predict for these fission fractions of U235, U238, Pu239 and Pu241, then of any further isotopes."""


class SimulationOptions(PresetOptions, OverrideOptions, SeedOptions, total=False):
    """Options that `simulate` and `run` share."""

    noiseless: Annotated[bool, Option(False)]
    """Use the expected counts, without Poisson noise or systematic shifts."""


class SimulateOptions(SimulationOptions, total=False):
    """Options of `simulate`."""

    samples: Annotated[
        range | None,
        Option(
            metavar="FIRST:END",
            cli_type=str,
            parse=_parse_sample_range,
            format=lambda samples: f"{samples.start}:{samples.stop}",
        ),
    ]
    """Simulate only this range of the samples."""


class SimulateFileOptions(SimulateOptions, OverwriteOptions, total=False):
    """Options of `api.simulate`."""


class PublishedValueOptions(TypedDict, total=False):
    """Options of an import of published values."""

    covariances: Annotated["Sequence[TableSource]", Option((), flags="--covariance", cli_type=list[Path])]
    """A covariance matrix of the table or the spectra. Several are summed."""
    baselines_m: Annotated[Sequence[float], Option((), flags="--baseline", metavar="METRES")]
    """The distance of each reactor, all of equal power, unless a column baseline_m gives it."""
    corrected: Annotated[bool | None, Option()]
    """Whether the values are corrected for the oscillation; by default, only with a column baseline_m."""


class ImportTableOptions(PublishedValueOptions, OverrideOptions, total=False):
    """Options of `import_table`."""

    relative_covariances: Annotated[
        "Sequence[TableSource]", Option((), flags="--relative-covariance", cli_type=list[Path])
    ]
    """A covariance matrix of the table, relative to the yields."""


class ImportSpectraOptions(PublishedValueOptions, OverrideOptions, total=False):
    """Options of `import_spectra`."""

    smearing: Annotated["TableSource | None", Option(cli_type=Path)]
    """For unfolded spectra: the matrix by which a model is multiplied."""
    response: Annotated[PathLike | None, Option()]
    """For spectra in prompt energy: the file of a response matrix whose rows are neutrino energy."""
    response_range_mev: Annotated[
        tuple[float, float] | None,
        Option(
            flags="--response-range",
            metavar="LOW:HIGH",
            cli_type=str,
            parse=_parse_energy_range,
            format=lambda limits: "{}:{}".format(*limits),
        ),
    ]
    """Range of both axes of the response matrix, by default 0 to 12 MeV."""
    isotope: Annotated[str | None, Option(metavar="NAME")]
    """The isotope of a spectrum in a column named value or counts."""
    fuel: Annotated[Sequence[float] | None, _FUEL_OPTION]
    """The mean fission fractions of a total or another mixture, unless columns give them."""
    subtract: Annotated[Sequence[str], Option((), metavar="COLUMN")]
    """A column to subtract from a single spectrum."""
    free_scale: Annotated[bool, Option(False)]
    """Fit only the shape, with a free normalization."""


class ImportCountsOptions(OverrideOptions, total=False):
    """Options of `import_counts`."""

    livetime: Annotated["TableSource | None", Option(cli_type=Path)]
    """A table of the detectors' live time and efficiency."""


class ImportReleaseOptions(OverrideOptions, total=False):
    """Options of `import_release`."""

    directory: Annotated[PathLike | None, Option()]
    """The directory of the files that a release's settings name, by default that of the settings."""


class ImportReleaseFileOptions(ImportReleaseOptions, OverwriteOptions, total=False):
    """Options of `api.import_release`."""


class ImportTableFileOptions(ImportTableOptions, OverwriteOptions, total=False):
    """Options of `api.import_table`."""


class ImportSpectraFileOptions(ImportSpectraOptions, OverwriteOptions, total=False):
    """Options of `api.import_spectra`."""


class ImportCountsFileOptions(ImportCountsOptions, OverwriteOptions, total=False):
    """Options of `api.import_counts`."""


class ImportFileOptions(
    ImportTableOptions, ImportSpectraOptions, ImportReleaseOptions, ImportCountsFileOptions, total=False
):
    """Options of the command `import`, which calls one of the import functions."""


class PretrainOptions(FitOptions, SeedOptions, total=False):
    """Options of `pretrain`."""


class PretrainFileOptions(PretrainOptions, FigureOptions, total=False):
    """Options of `api.pretrain`."""


class ProblemOptions(SolverOptions, FitConfigOptions, SeedOptions, total=False):
    """The options that identify a run. A run directory can be resumed only with the same values."""

    priors: Annotated["Spectra | None", Option(flags="")]
    """Spectra that replace the priors of each isotope for which they have a variance."""
    update: Annotated[PathLike | None, Option(metavar="RUN")]
    """Add the dataset to this earlier run, whose method, preset and priors apply unless they are given."""


class RunOptions(ToyOptions, ProblemOptions, total=False):
    """The options of a fit and its toys."""

    tuning: Annotated["Tuning | PathLike | None", Option(cli_type=Path)]
    """The network's schedule, from pretrain. A run directory defaults to tuning.h5, if that matches."""


class RegularisationOptions(TypedDict, total=False):
    """Options of a function that inverts a detector response."""

    regularise: Annotated[bool, Option(True)]
    """Apply a Wiener filter to spectra in neutrino energy that were measured through a response."""


class BandOptions(RegularisationOptions, BadFitOptions, total=False):
    """Options of the step from toys to bands."""

    unfold: Annotated[bool, Option(False)]
    """Unfold prompt energy to neutrino energy."""


class DecomposeOptions(RunOptions, BandOptions, total=False):
    """Options of `decompose`, which also aggregates."""


class DecomposeFileOptions(RunOptions, OverwriteOptions, total=False):
    """Options of `api.decompose`."""

    bands: Annotated[PathLike | None, Option()]
    """The bands file that a detached run writes, by default bands.h5 or RUN-bands.h5."""


class AggregateOptions(BandOptions, total=False):
    """The options of `api.aggregate` that affect the bands."""

    partial: Annotated[bool, Option(False)]
    """Accept a run with missing toys or damaged shards."""


class AggregateFileOptions(AggregateOptions, OutputOptions, total=False):
    """Options of `api.aggregate`."""


class PipelineOptions(ToyOptions, SimulationOptions, SolverOptions, OutputOptions, total=False):
    """Options of `api.run`."""


class AnalyseOptions(FuelOptions, total=False):
    """Options of `analyse`."""

    models: Annotated[
        "Sequence[str | Path | Spectra | FluxModel]",
        Option((), flags="--model", metavar="NAME", cli_type=list[str]),
    ]
    """Also compare with this flux model, by name or file."""


class AnalyseFileOptions(AnalyseOptions, CsvOptions, total=False):
    """Options of `api.analyse`."""

    covariance: Annotated[PathLike | None, Option()]
    """Write the covariance of the prediction, or else of the total spectrum, to this CSV file."""


class ReportOptions(OverwriteOptions, total=False):
    """Options of `api.report`."""

    figures: Annotated[PathLike | None, Option(metavar="DIRECTORY")]
    """Also write the figures to this directory, as PNG and PDF."""


class HypothesisTestOptions(FitConfigOptions, SeedOptions, total=False):
    """The options that identify a hypothesis test. Its toys can be resumed only with the same values."""

    only: Annotated[Sequence[str], Option((), metavar="NAME")]
    """Test only this hypothesis: deficit- or bump-, followed by none, U235, Pu239 or equal."""
    model: Annotated["str | Path | Spectra | FluxModel | None", Option(metavar="NAME", cli_type=str)]
    """The flux model to test against, by name or file. By default it is that of the fit."""
    model_errors: Annotated[bool, Option(True)]
    """Include the uncertainty of the flux model."""


class HypothesesOptions(ToyOptions, HypothesisTestOptions, BadFitOptions, total=False):
    """Options of `hypotheses`."""


class HypothesesFileOptions(HypothesesOptions, OutputOptions, total=False):
    """Options of `api.hypotheses`."""


class PredictOptions(RegularisationOptions, FuelOptions, OverrideOptions, total=False):
    """Options of `predict`."""


class PredictFileOptions(PredictOptions, OutputOptions, total=False):
    """Options of `api.predict`."""


class DesignOptions(JointFitOptions, OverrideOptions, total=False):
    """The options of `forecast` that affect the result."""

    vary: Annotated[
        Mapping[str, Iterable[Any]] | Sequence[str], Option((), metavar="KEY=A,B,C", cli_type=list[str])
    ]
    """Scan a setting of the last experiment over these values.

    Strings "KEY=A,B,C", or a mapping such as {"detectors.protons": [1e28, 1e29]}.
    """
    free: Annotated[Sequence[str], Option((), metavar="NAME")]
    """Also give the expected error of this mixing parameter, named as in `oscillate`."""
    sterile: Annotated[str | Sequence[float] | None, Option(metavar="LOW:HIGH:COUNT[:log]", cli_type=str)]
    """Also give the expected 95% CLs limit on sin2_2theta14 at these values of dm2_41_ev2."""


class ForecastOptions(DesignOptions, total=False):
    """Options of `forecast`."""

    cores: Annotated[int | None, Option(limits=(1, MAX_CORE_COUNT), metavar="N")]
    """Number of processes for a large scan, by default one for each core."""


class ForecastFileOptions(ForecastOptions, OutputOptions, total=False):
    """Options of `api.forecast`."""


class MonitorOptions(SeedOptions, BadFitOptions, total=False):
    """Options of `monitor`."""

    reactor: Annotated[str | None, Option(metavar="NAME")]
    """The reactor to monitor, if there are several."""
    period_days: Annotated[float, Option(30, metavar="DAYS")]
    """Approximate length of each period."""
    false_alarm: Annotated[float, Option(0.01, metavar="P")]
    """Probability of an alarm if the declared history is true."""


class MonitorFileOptions(MonitorOptions, OutputOptions, total=False):
    """Options of `api.monitor`."""
