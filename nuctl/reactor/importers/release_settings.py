"""The settings file that describes a data release: an `Experiment`, and the layout of the released files."""

from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from nuctl.errors import InputError
from nuctl.formats.settings import PrintableName, RelativePath, Settings
from nuctl.reactor.experiment import Energy, Experiment
from nuctl.spectra.isotopes import validate_fission_fractions


def _validate_fuel(fractions: tuple[float, ...]) -> tuple[float, ...]:
    try:
        validate_fission_fractions(fractions)
    except InputError as error:
        raise ValueError(str(error)) from error
    return fractions


Fuel = Annotated[tuple[float, ...], AfterValidator(_validate_fuel)]
Length = Annotated[float, Field(ge=0, le=20)]


class MemberTable(Settings):
    """A table among the files of a release."""

    file: str = Field(description="Its name.")
    columns: tuple[str, ...] = Field(
        (), description="The headings of its first columns, if it has no header."
    )


class SegmentsLayout(Settings):
    """The spectra of a segmented detector. In a file's name, {segment} and {baseline_bin} are numbers."""

    files: RelativePath = Field(description="The directory or the archive that holds the files below.")
    map: MemberTable = Field(description="Columns segment, baseline_bin, baseline_m, and optionally x and z.")
    efficiencies: MemberTable | None = Field(
        None, description="Columns efficiency, and segment or both x and z. A segment with 0 is inactive."
    )
    counts: MemberTable = Field(description="For each {segment}: counts without backgrounds, by bin.")
    response: str = Field(description="For each {segment}: a matrix [prompt bin, neutrino bin].")
    response_range_mev: tuple[Energy, Energy] = Field(description="The range of its equal neutrino bins.")
    covariance: str = Field(description="The total covariance, in which the energy varies fastest.")
    prediction: MemberTable | None = Field(
        None, description="For each {baseline_bin}: counts without oscillation. By default they are computed."
    )
    fuel: Fuel = Field(description="The mean fission fractions.")
    core_radius_m: Length = Field(description="The core is a cylinder along z.")
    core_height_m: Length = Field(description="Its height.")
    segment_size_m: tuple[Length, Length, Length] = Field(description="A fiducial volume along x, y and z.")
    line_of_sight: tuple[float, float, float] = Field(
        description="From the core to the detector, as x, y, z."
    )

    @model_validator(mode="after")
    def _validate_layout(self) -> Self:
        """Raise ValueError for a null direction, an empty range, or a file name without its placeholder."""
        if not any(self.line_of_sight):
            raise ValueError("line_of_sight must not be the zero vector")
        if self.response_range_mev[0] >= self.response_range_mev[1]:
            raise ValueError("response_range_mev must be [low, high]")
        for key, name, placeholder in (
            ("counts.file", self.counts.file, "{segment}"),
            ("response", self.response, "{segment}"),
            ("prediction.file", self.prediction and self.prediction.file, "{baseline_bin}"),
        ):
            if name is not None and placeholder not in name:
                raise ValueError(f"{key} is '{name}', but must contain {placeholder}")
        return self


class SpectrumLayout(Settings):
    """One detector's spectrum of candidates, in a table that also has a column for each background."""

    table: RelativePath = Field(description="Columns counts, and e_low_mev, e_high_mev or e_mev, width_mev.")
    headings: dict[PrintableName, PrintableName] = Field(
        {}, description="The table's heading for each of those columns and each background, if it differs."
    )
    per_mev: float | None = Field(
        None, gt=0, le=100, description="The values are events per this width. By default they are per bin."
    )
    live_days: float = Field(ge=1e-3, le=1e5, description="The live time.")
    fuel: Fuel = Field(description="The mean fission fractions of all reactors.")
    unoscillated_per_day: float | None = Field(
        None, gt=0, description="The predicted interactions per day in the target, before the efficiency."
    )
    unoscillated_error_per_day: float | None = Field(
        None, gt=0, description="Its error, which includes those of the flux, the power and the protons."
    )

    @model_validator(mode="after")
    def _validate_rate(self) -> Self:
        if (self.unoscillated_per_day is None) != (self.unoscillated_error_per_day is None):
            raise ValueError("give both unoscillated_per_day and unoscillated_error_per_day, or neither")
        return self


class Release(Experiment):
    """The settings of an experiment, with one section that describes its released files."""

    spectrum: SpectrumLayout | None = None
    segments: SegmentsLayout | None = None

    @model_validator(mode="after")
    def _validate_single_layout(self) -> Self:
        if (self.spectrum is None) == (self.segments is None):
            raise ValueError("a release needs exactly one of the sections [spectrum] and [segments]")
        return self

    def build_experiment(self) -> Experiment:
        """Return the settings without the layout, and with the same keys set explicitly."""
        return Experiment(**self.model_dump(exclude_unset=True, exclude={"spectrum", "segments"}))
