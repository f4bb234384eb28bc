"""Settings of the flux model and of the priors on the spectra."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from nuctl.formats.settings import RelativePath, Settings
from nuctl.spectra.isotopes import EXTRA_ISOTOPES

UnitFraction = Annotated[float, Field(ge=0, le=1)]
_SHAPE_DESCRIPTION = "Relative, independent from bin to bin. With 0, the shape is taken as exact."


class FluxModelSettings(Settings):
    """The spectra that results are compared with and priors are centred on."""

    name: str = Field("huber-mueller", description="'huber-mueller' or 'kurchatov'.")
    table: RelativePath | None = Field(
        None,
        description="A spectrum table or a summation file, whose isotopes replace those of the named model.",
        examples=["spectra.csv"],
    )


class Prior(Settings):
    """The prior on one isotope's spectrum. Every isotope's section takes these keys."""

    shape_uncertainty: UnitFraction = Field(0.1, description=_SHAPE_DESCRIPTION)
    rate_uncertainty: UnitFraction = Field(0.1, description="Relative, shared by all bins.")
    table: RelativePath | None = Field(
        None,
        description="A spectrum table for the centre, in place of the flux model.",
        examples=["spectra.csv"],
    )
    measurement: RelativePath | None = Field(
        None,
        description="In place of all the above, yields in some of this experiment's bins: columns e_low_mev, "
        "e_high_mev, value, and sigma unless there is a covariance.",
        examples=["u235.csv"],
    )
    covariance: RelativePath | None = Field(
        None, description="The measurement's covariance.", examples=["u235_cov.csv"]
    )
    spectra: RelativePath | None = Field(
        None,
        description="In place of all the above, a summation file or a spectrum table with its own errors. "
        "Isotopes that name the same file keep their correlations.",
        examples=["summation.h5"],
    )
    free: bool = Field(False, description="Have no prior at all.")

    @model_validator(mode="after")
    def _validate_sources(self) -> Self:
        """Reject conflicting sources of the prior, and a covariance without a measurement."""
        if self.covariance and not self.measurement:
            raise ValueError("a covariance needs the measurement that it belongs to")
        if sum(map(bool, (self.table, self.measurement, self.spectra, self.free))) > 1:
            raise ValueError("give only one of table, measurement, spectra and free")
        return self


class U238Prior(Prior):
    """The prior on one isotope's spectrum. Every isotope's section takes these keys."""

    shape_uncertainty: UnitFraction = Field(0.15, description=_SHAPE_DESCRIPTION)


class Priors(Settings):
    """Priors on the spectra. 235U and 239Pu have none unless you give them one. In data that contain them,
    240Pu and 233U default to the prior of 241Pu."""

    U235: Prior | None = None
    U238: U238Prior = U238Prior()
    Pu239: Prior | None = None
    Pu241: Prior = Prior()
    Pu240: Prior | None = None
    U233: Prior | None = None

    def get_prior(self, isotope: str) -> Prior | None:
        """Return the prior of `isotope`, or None if its spectrum is free."""
        prior = getattr(self, isotope) or (Prior() if isotope in EXTRA_ISOTOPES else None)
        return None if prior is None or prior.free else prior
