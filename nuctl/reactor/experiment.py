"""The settings of an experiment. The defaults are the virtual experiment of Zeng et al. (2023)."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from nuctl.arrays import Array
from nuctl.formats.dates import EPOCH
from nuctl.formats.settings import PrintableName, RelativePath, Settings
from nuctl.reactor.oscillation_settings import Oscillation as Oscillation
from nuctl.reactor.systematics_settings import Systematics
from nuctl.spectra.flux_models import BUMP_MEV, BUMP_WIDTH_MEV
from nuctl.spectra.isotopes import KNOWN_ISOTOPES, MAIN_ISOTOPES
from nuctl.spectra.record import MAX_BINS
from nuctl.spectra.settings import FluxModelSettings, Priors, UnitFraction

LIMITS = {"sample": 200_000, "bin": MAX_BINS, "reactor": 32, "detector": 32}
MAX_CELLS = 10**9  # samples × detectors × bins
MAX_HISTORY_SIZE = 10**7  # samples × detectors × reactors
MAX_LAYOUT_SIZE = 40_000  # detectors × reactors × bins
MAX_BURNUP_MWD_PER_TU = 40_000
MAX_RELATIVE_SIZE = 0.5  # of a core plus a detector to their baseline; averages are expansions in this ratio


def _validate_increasing(values: tuple[float, ...]) -> tuple[float, ...]:
    """Return `values`, or raise ValueError unless they increase strictly."""
    if any(high <= low for low, high in pairwise(values)):
        raise ValueError(f"each value must be above the one before it: {list(values)}")
    return values


def _validate_disjoint(periods: tuple[tuple[float, float], ...]) -> tuple[tuple[float, float], ...]:
    """Return `periods`, or raise ValueError unless they are sorted and disjoint."""
    _validate_increasing(tuple(day for period in periods for day in period))
    return periods


Energy = Annotated[float, Field(ge=0, le=13)]
Edges = Annotated[
    tuple[Energy, ...],
    Field(min_length=2, max_length=LIMITS["bin"] + 1),
    AfterValidator(_validate_increasing),
]
Day = Annotated[float, Field(ge=0, le=10**6)]
Size = Annotated[float, Field(ge=0, le=1000)]
Periods = Annotated[tuple[tuple[Day, Day], ...], Field(max_length=1000), AfterValidator(_validate_disjoint)]


class Sampling(Settings):
    """The division of the data into time samples."""

    samples: int = Field(657, ge=1, le=LIMITS["sample"], description="Number of samples to simulate.")
    sample_days: float = Field(7.0, ge=1e-3, le=1000, description="Length of one sample.")


class Binning(Settings):
    """The bins of the counts: in prompt energy if there is a [response], else in neutrino energy."""

    low_mev: Energy = Field(2.0, description="Lower edge of equal bins.")
    high_mev: Energy = Field(8.0, description="Upper edge of equal bins.")
    bins: int = Field(24, ge=1, le=LIMITS["bin"], description="Number of equal bins.")
    edges_mev: Edges | None = Field(
        None, description="Arbitrary edges; overrides the equal bins.", examples=[[2, 3, 4, 6, 8]]
    )

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        if self.high_mev <= self.low_mev:
            raise ValueError(f"high_mev ({self.high_mev}) must be above low_mev ({self.low_mev})")
        return self

    @property
    def edges(self) -> Array:
        """The bin edges in MeV: `edges_mev` if set, and otherwise those of the equal bins."""
        return np.array(self.edges_mev or np.linspace(self.low_mev, self.high_mev, self.bins + 1).round(12))


class Reactor(Settings):
    """One section for each reactor. For measured data, the cycle comes from the history table instead."""

    name: PrintableName = Field("R1", description="The name that the tables use.")
    power_gw: float = Field(2.9, ge=1e-6, le=100, description="Full thermal power.")
    size_m: tuple[Size, Size] = Field((0.0, 0.0), description="[diameter, height] of the core, a cylinder.")
    uranium_tonnes: float = Field(72.0, gt=0, description="Uranium in the core, which sets the burn-up rate.")
    cycle_days: Day = Field(511.0, ge=1, description="Days at power between refuellings.")
    outage_days: Day = Field(0.0, description="Days at zero power at each refuelling.")
    days_into_cycle: Day = Field(0.0, description="Days since the start of the cycle on day 0.")
    fuel: Literal["leu", "heu"] = Field(
        "leu", description="'leu' is a pressurised-water reactor's cycle, and 'heu' is 235U alone."
    )
    fuel_table: RelativePath | None = Field(
        None,
        description="Overrides fuel, as for MOX: columns days, f235, f238, f239, f241, and optionally "
        "f240, f233.",
        examples=["mox.csv"],
    )
    shutdowns: Periods = Field(
        (), description="Additional periods at zero power, as [[first day, end day], ...]."
    )

    @property
    def burnup_per_day(self) -> float:
        """The burn-up in MWd/tU per day at full power (Eq. 4 of Zeng et al.)."""
        return 1000 * self.power_gw / self.uranium_tonnes


class Response(Settings):
    """With this section, the counts and the results are in prompt energy."""

    resolution: tuple[UnitFraction, UnitFraction, UnitFraction] = Field(
        (0.016, 0.081, 0.026), description="[a, b, c] of (σ/E)² = a² + b²/E + c²/E², with E in MeV."
    )
    nonlinearity: Literal["none", "dayabay"] = Field("none", description="'none', or the curve of 'dayabay'.")
    nonlinearity_table: RelativePath | None = Field(
        None, description="A custom curve: columns e_mev (deposited), ratio.", examples=["nonlinearity.csv"]
    )
    wall_losses: Literal["none", "dayabay"] = Field(
        "none", description="'none', or the energy that positrons lose in the acrylic vessel of 'dayabay'."
    )
    matrix: RelativePath | None = Field(
        None,
        description="Overrides all the above: rows are neutrino energy, columns prompt energy.",
        examples=["response.csv"],
    )
    matrix_range_mev: Annotated[tuple[Energy, Energy], AfterValidator(_validate_increasing)] = Field(
        (0.0, 12.0), description="Energy range of the matrix, in equal bins on both axes."
    )
    neutrino_edges_mev: Edges | None = Field(
        None,
        description="Bins to unfold to. By default they are about 0.25 MeV wide.",
        examples=[[1.8, 3, 5, 9]],
    )


class Detector(Settings):
    """One section for each detector. If one changes, as at a repair, repeat its section with a start."""

    name: PrintableName = Field("D1", description="The name that the tables use.")
    baselines_m: tuple[Annotated[float, Field(ge=1, le=10**7)], ...] = Field(
        (50.0,), description="Distance to each reactor, in the order of [[reactors]]."
    )
    size_m: tuple[Size, Size, Size] = Field(
        (0.0, 0.0, 0.0), description="[depth along the baselines, width, height] of the target, a box."
    )
    protons: float = Field(1.43e30, ge=1e20, le=1e38, description="Free protons in the target.")
    efficiency: UnitFraction = Field(0.8025, gt=0, description="Detection efficiency.")
    live_fraction: UnitFraction = Field(1.0, gt=0, description="Fraction of the time with data taking.")
    downtimes: Periods = Field((), description="Periods without data, as [[first day, end day], ...].")
    response: Response | None = Field(
        None,
        description="This detector's response, with the keys and the defaults of [response].",
        examples=[{"resolution": [0.016, 0.09, 0.026]}],
    )
    start: Day | datetime | None = Field(
        None,
        description="In a repeated section: the day, or the date if the tables are dated, from which it "
        "applies.",
        examples=[364],
    )

    @property
    def start_day(self) -> float:
        """`start` in days, since 1970 if it is a date; -inf if it is not set."""
        if isinstance(self.start, datetime):
            return (self.start.replace(tzinfo=self.start.tzinfo or UTC) - EPOCH) / timedelta(days=1)
        return -np.inf if self.start is None else self.start


def list_detector_labels(sections: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return a unique label for each serialized `Detector`: its name, followed by its start if it has one."""

    def format_start(start: str | float | None) -> str:
        if isinstance(start, str):
            return f" from {start.removesuffix('Z').removesuffix('T00:00:00')}"
        return "" if start is None else f" from day {start:g}"

    return [section["name"] + format_start(section.get("start")) for section in sections]


class Background(Settings):
    """One section for each background, if there are any."""

    name: PrintableName = Field(description="The name in the table of pulls.", examples=["fast neutrons"])
    events_per_day: tuple[Annotated[float, Field(ge=0, le=1e12)], ...] | None = Field(
        None,
        description="Recorded events per live day over the full shape, for each detector.",
        examples=[[0.8]],
    )
    rate_table: RelativePath | None = Field(
        None,
        description="Alternatively, a time-dependent rate: columns for the time, detector, events_per_day.",
        examples=["accidentals.csv"],
    )
    shape: Literal["flat", "accidentals", "lithium_helium", "fast_neutrons", "amc", "alpha_neutron"] = Field(
        "flat",
        description="Flat over the bins, or Daya Bay's accidentals, lithium_helium, fast_neutrons, amc or "
        "alpha_neutron.",
    )
    table: RelativePath | None = Field(
        None,
        description="A custom shape: columns e_low_mev, e_high_mev, counts, and optionally detector and the "
        "time.",
        examples=["shape.csv"],
    )
    rate_uncertainty: UnitFraction = Field(0.0, description="Relative uncertainty of the rate.")
    shape_uncertainty: UnitFraction = Field(
        0.0, description="Relative size of a tilt and of a bend that conserve the rate."
    )
    slope_uncertainty_per_mev: UnitFraction = Field(
        0.0, description="Relative change per MeV of a linear distortion that conserves the rate."
    )
    correlated: bool = Field(True, description="Whether all detectors share one error.")
    correlated_in_time: bool = Field(True, description="Whether all periods of table share one error.")

    @model_validator(mode="after")
    def _validate_rate_source(self) -> Self:
        if (self.events_per_day is None) == (self.rate_table is None):
            raise ValueError("give either events_per_day or rate_table")
        return self


class Corrections(Settings):
    """Long-lived fission products. With true they follow each reactor's history, and with 'dayabay' they are
    the constant curves of Daya Bay's release. Unless set, they are on for imported records and off in a
    simulation."""

    non_equilibrium: bool | Literal["dayabay"] | None = Field(
        None, description="The products in the core.", examples=[True]
    )
    spent_fuel: bool | Literal["dayabay"] | None = Field(
        None, description="The products in the fuel that is stored beside each reactor.", examples=[True]
    )
    refuelled_share: UnitFraction = Field(0.33, description="Fraction of the core that a refuelling removes.")
    years_before: float = Field(
        10.0, ge=0, le=100, description="Years of operation before the history starts."
    )


class TruthSettings(Settings):
    """The simulated spectra: the flux model unless changed here. Lists are [U235, U238, Pu239, Pu241],
    optionally followed by Pu240 and U233 if the fuel contains them."""

    table: RelativePath | None = Field(
        None, description="A spectrum table or a summation file.", examples=["spectra.csv"]
    )
    scale: tuple[Annotated[float, Field(ge=0.1, le=10)], ...] = Field(
        (1.0,) * len(MAIN_ISOTOPES),
        min_length=len(MAIN_ISOTOPES),
        max_length=len(KNOWN_ISOTOPES),
        description="A factor on each spectrum.",
    )
    bump: tuple[Annotated[float, Field(ge=-0.9, le=2)], ...] = Field(
        (0.0,) * len(MAIN_ISOTOPES),
        min_length=len(MAIN_ISOTOPES),
        max_length=len(KNOWN_ISOTOPES),
        description="Relative height of a Gaussian bump on each spectrum.",
    )
    bump_mev: Energy = Field(
        BUMP_MEV, description="Centre of the bump in neutrino energy; 5.8 is the '5 MeV' of prompt energy."
    )
    bump_width_mev: Energy = Field(BUMP_WIDTH_MEV, ge=0.02, description="Standard deviation of the bump.")
    draw_from_priors: bool = Field(False, description="Draw each spectrum that has a prior from that prior.")


class JointFitSettings(Settings):
    """For a fit of several datasets, through `decompose -c`."""

    shared: tuple[PrintableName, ...] = Field(
        (), description='Systematics that the datasets share, such as ["protons"], or ["all"].'
    )
    neutrino_edges_mev: Edges | None = Field(
        None,
        description="Fit in these bins of neutrino energy. By default, datasets that differ in their bins or "
        "response are fitted in the unfolded bins of the first that has several.",
        examples=[[1.8, 3, 5, 9]],
    )


class Experiment(Settings):
    """The settings of an experiment. Paths are relative to the settings file."""

    name: PrintableName | None = Field(
        None, description="The dataset's name in a joint fit.", examples=["Daya Bay"]
    )
    sampling: Sampling = Sampling()
    binning: Binning = Binning()
    reactors: tuple[Reactor, ...] = Field((Reactor(),), min_length=1, max_length=LIMITS["reactor"])
    detectors: tuple[Detector, ...] = Field((Detector(),), min_length=1, max_length=LIMITS["detector"])
    backgrounds: tuple[Background, ...] = Field((), max_length=16)
    oscillation: Oscillation = Oscillation()
    corrections: Corrections = Corrections()
    response: Response | None = None
    systematics: Systematics = Systematics()
    flux_model: FluxModelSettings = FluxModelSettings()
    priors: Priors = Priors()
    truth: TruthSettings = TruthSettings()
    joint: JointFitSettings = JointFitSettings()

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        """Raise ValueError for duplicate or unknown names, wrong list lengths, or an exceeded size limit."""
        for section in ("reactors", "detectors", "backgrounds"):
            components = self.distinct_detectors if section == "detectors" else getattr(self, section)
            names = [component.name.casefold() for component in components]
            if duplicates := [name for name in names if names.count(name) > 1]:
                raise ValueError(f"{section}: two are named '{duplicates[0]}'")
        for detector in self.detectors:
            if len(detector.baselines_m) != len(self.reactors):
                raise ValueError(f"detector {detector.name}: baselines_m needs {len(self.reactors)} values")
            for reactor, baseline_m in zip(self.reactors, detector.baselines_m, strict=True):
                if (size_m := max(reactor.size_m) + max(detector.size_m)) > MAX_RELATIVE_SIZE * baseline_m:
                    raise ValueError(
                        f"detector {detector.name}: its size_m and that of reactor {reactor.name} add up to "
                        f"{size_m:g} m, over {MAX_RELATIVE_SIZE:.0%} of their baseline of {baseline_m:g} m; "
                        "divide the detector into segments"
                    )
        self._validate_detector_sections()
        detector_count = len(self.distinct_detectors)
        for background in self.backgrounds:
            if background.rate_table is None and len(background.events_per_day or ()) != detector_count:
                raise ValueError(
                    f"background {background.name}: events_per_day needs {detector_count} values"
                )
        for custom in self.systematics.custom:
            for requested_names, valid_names in (
                (custom.reactors, [reactor.name for reactor in self.reactors]),
                (custom.detectors, [detector.name for detector in self.detectors]),
                ([custom.applies_to], ["signal", *(background.name for background in self.backgrounds)]),
            ):
                if unknown_names := set(requested_names or ()) - set(valid_names):
                    raise ValueError(
                        f"{custom.name}: '{min(unknown_names)}' is none of {', '.join(valid_names)}"
                    )
        self.check_size(self.sampling.samples)
        return self

    def _validate_detector_sections(self) -> None:
        """Raise ValueError for a `start` that is out of order, or a `response` that cannot be applied."""
        start_day_by_name: dict[str, float] = {}
        for detector in self.detectors:
            if detector.start is not None and detector.start_day <= start_day_by_name.get(
                detector.name, np.inf
            ):
                raise ValueError(
                    f"detector {detector.name}: a section with a start must follow a section of the same "
                    "name that has no start or an earlier one"
                )
            start_day_by_name[detector.name] = detector.start_day
            if detector.response and not self.response:
                raise ValueError(
                    f"detector {detector.name}: has its own response, so the section [response] is required; "
                    "it defines the prompt energy of the results"
                )
            if detector.response and detector.response.neutrino_edges_mev:
                raise ValueError(f"detector {detector.name}: set neutrino_edges_mev in [response] instead")

    @property
    def distinct_detectors(self) -> tuple[Detector, ...]:
        """The first section of each detector. Tables and `events_per_day` refer to these."""
        return tuple(detector for detector in self.detectors if detector.start is None)

    @property
    def distinct_detector_indices(self) -> Array:
        """The index in `distinct_detectors` of each section of `detectors`."""
        names = [detector.name for detector in self.distinct_detectors]
        return np.array([names.index(detector.name) for detector in self.detectors])

    def apply_correction_defaults(self, default: bool) -> Self:
        """Return a copy in which each unset correction has the value `default`."""
        unset = {name: default for name, value in self.corrections if value is None}
        return self.model_copy(update={"corrections": self.corrections.model_copy(update=unset)})

    def check_size(self, sample_count: int, *, max_cells: int = MAX_CELLS) -> None:
        """Raise ValueError if the experiment exceeds a size limit with `sample_count` samples."""
        bin_count, baseline_count = len(self.binning.edges) - 1, len(self.detectors) * len(self.reactors)
        for quantity, size, limit in (
            ("samples", sample_count, LIMITS["sample"]),
            ("samples × detectors × bins", sample_count * len(self.detectors) * bin_count, max_cells),
            ("samples × detectors × reactors", sample_count * baseline_count, MAX_HISTORY_SIZE),
            ("detectors × reactors × bins", baseline_count * bin_count, MAX_LAYOUT_SIZE),
        ):
            if size > limit:
                raise ValueError(f"{quantity} is {size:,}, over the limit of {limit:,}")
