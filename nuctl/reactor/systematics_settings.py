"""The settings of the systematics."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, ValidatorFunctionWrapHandler, field_validator

from nuctl.formats.settings import PrintableName, RelativePath, Settings
from nuctl.spectra.settings import UnitFraction

# Systematics act to first order. The upper limit also rejects a percentage entered as a fraction.
RelativeUncertainty = Annotated[float, Field(ge=0, le=0.09)]
TIME_DEPENDENT_SYSTEMATICS = (
    "fractions_with_burnup", "fractions_by_cycle", "efficiency_drift", "energy_scale_drift",
)  # fmt: skip


class UncertaintyComponents(Settings):
    """A relative uncertainty, split by its correlation between reactors or detectors."""

    correlated: RelativeUncertainty = 0.0
    uncorrelated: RelativeUncertainty = 0.0


class WideUncertaintyComponents(Settings):
    """Like `UncertaintyComponents`, but for relative uncertainties up to 1."""

    correlated: UnitFraction = 0.0
    uncorrelated: UnitFraction = 0.0


class CustomSystematic(Settings):
    """One section for each custom systematic, if there are any."""

    name: PrintableName = Field(description="The name in the table of pulls.", examples=["radon"])
    table: RelativePath = Field(
        description="The relative change for one standard deviation: a column shift, against e_low_mev and "
        "e_high_mev, against the time, or against both.",
        examples=["shift.csv"],
    )
    applies_to: PrintableName = Field("signal", description="'signal', or the name of a background.")
    detectors: tuple[PrintableName, ...] | None = Field(
        None, description="Restrict it to these detectors.", examples=[["D1"]]
    )
    reactors: tuple[PrintableName, ...] | None = Field(
        None, description="Restrict it to these reactors.", examples=[["R1"]]
    )
    isotopes: tuple[Literal["U235", "U238", "Pu239", "Pu241", "Pu240", "U233"], ...] | None = Field(
        None, description="Restrict it to these isotopes.", examples=[["U238"]]
    )
    correlated: bool = Field(True, description="Whether all detectors share one error.")


class Systematics(Settings):
    """Relative errors (0.005 is 0.5%). 'correlated' is the component that all reactors, or all detectors,
    share."""

    power: UncertaintyComponents = Field(
        UncertaintyComponents(uncorrelated=0.005), description="Thermal power."
    )
    fission_fractions: UncertaintyComponents = Field(
        UncertaintyComponents(uncorrelated=0.05),
        description="Each fraction before normalisation, constant in time.",
    )
    fractions_with_burnup: UncertaintyComponents = Field(
        UncertaintyComponents(uncorrelated=0.02),
        description="Each fraction, as a smooth function of burn-up.",
    )
    burnup_days: float = Field(
        75.0, ge=20, le=1e4, description="Correlation length of that function in days at full power."
    )
    fractions_by_cycle: UncertaintyComponents = Field(
        UncertaintyComponents(uncorrelated=0.01), description="Each fraction, independently in each cycle."
    )
    energy_per_fission: RelativeUncertainty = Field(
        0.002, description="Energy per fission of each isotope, shared by all reactors."
    )
    efficiency: UncertaintyComponents = Field(
        UncertaintyComponents(correlated=0.015), description="Detection efficiency."
    )
    efficiency_drift: UncertaintyComponents = Field(
        UncertaintyComponents(uncorrelated=0.001), description="Slow drift of the efficiency."
    )
    protons: UncertaintyComponents = Field(
        UncertaintyComponents(correlated=0.0092), description="Number of target protons."
    )
    energy_scale: UncertaintyComponents = Field(
        UncertaintyComponents(correlated=0.005), description="Applies only with a [response]."
    )
    energy_scale_drift: UncertaintyComponents = Field(
        UncertaintyComponents(uncorrelated=0.001), description="Slow drift of the energy scale."
    )
    drift_days: float = Field(365.0, ge=20, le=1e5, description="Correlation length of the drifts in days.")
    nonlinearity: UncertaintyComponents = Field(
        UncertaintyComponents(correlated=0.003),
        description="Tilt and bend of the energy scale. Daya Bay's curve has its own four pulls instead, "
        "unless this is 0.",
    )
    resolution: WideUncertaintyComponents = Field(
        WideUncertaintyComponents(correlated=0.05), description="Width of the response."
    )
    non_equilibrium: WideUncertaintyComponents = Field(
        WideUncertaintyComponents(uncorrelated=0.3), description="Off-equilibrium correction."
    )
    spent_fuel: WideUncertaintyComponents = Field(
        WideUncertaintyComponents(uncorrelated=0.3), description="Spent-fuel correction."
    )
    oscillation: tuple[RelativeUncertainty, RelativeUncertainty, RelativeUncertainty, RelativeUncertainty] = (
        Field(
            (0.028, 0.024, 0.024, 0.024),
            description="The four mixing parameters, in the order of [oscillation].",
        )
    )
    custom: tuple[CustomSystematic, ...] = Field((), max_length=32)

    @field_validator("*", mode="wrap")
    @classmethod
    def _merge_with_default(
        cls, raw_value: Any, validate: ValidatorFunctionWrapHandler, info: ValidationInfo
    ) -> Any:
        """Fill in the default of an omitted component, which would otherwise become 0. It remains unset."""
        default = cls.model_fields[info.field_name or ""].default
        if not (isinstance(raw_value, dict) and isinstance(default, Settings)):
            return validate(raw_value)
        overrides = {str(key).lower(): value for key, value in raw_value.items()}
        return type(default).model_construct(
            set(overrides), **dict(validate(default.model_dump() | overrides))
        )

    def disable_time_dependent(self) -> Self:
        """Return a copy without the built-in time-dependent systematics, which Zeng et al. do not model."""
        return self.model_copy(update=dict.fromkeys(TIME_DEPENDENT_SYSTEMATICS, UncertaintyComponents()))
