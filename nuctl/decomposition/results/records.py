"""The records that make up the result of a decomposition."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nuctl.arrays import Array
from nuctl.decomposition.goodness import judge_fit
from nuctl.decomposition.options import ResolvedFitOptions
from nuctl.decomposition.results.comparisons import DataPoints, SeparateYields
from nuctl.decomposition.results.missing_total import MISSING_TOTAL_NOTES, MissingTotal, find_missing_total
from nuctl.decomposition.results.overview import Overview, Residuals
from nuctl.errors import InputError
from nuctl.formats.display import TableDisplayMixin, Tables, format_with_uncertainty
from nuctl.spectra.binned_model import BinnedFluxModel
from nuctl.spectra.isotopes import MAIN_ISOTOPES, MEASURED_ISOTOPE_INDICES, Isotopes, get_isotope_index
from nuctl.spectra.record import YIELD, Measurement, Spectra, Spectrum


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ToyStatistics:
    """The statistics of fitted values over the toys. Arrays have the shape and unit of the values.

    Attributes:
        band68: Lower and upper limits of the central 68.27% interval, [2, ...].
        band95: Limits of the central 95% interval, [2, ...].
        toy_mean: Mean of the toys.
        bias: `toy_mean` minus the true value of the toys. For mcmc, the posterior mean minus the mode.
        bias_error: Monte Carlo error of `bias`.
        budget: Standard deviation from each of `Bands.sources`, [source, ...].
        truth: The simulated values; None for measured data.
    """

    band68: Array
    band95: Array
    toy_mean: Array
    bias: Array
    bias_error: Array
    budget: Array
    truth: Array | None


@dataclass(frozen=True, repr=False, eq=False)
class FittedSpectra(ToyStatistics, Spectra):
    """Spectra [isotope, bin] in 1e-43 cm²/fission/MeV. `value` is the best fit, or the MCMC mean."""


@dataclass(frozen=True, repr=False, eq=False)
class FittedYields(ToyStatistics, TableDisplayMixin):
    """The integrals of the fitted spectra. `yields["U235"]` is the `Measurement` of one isotope.

    Attributes:
        value: IBD yields in 1e-43 cm²/fission, [isotope].
        covariance: Their covariance, [isotope, isotope].
        isotopes: The names along the isotope axis.
    """

    value: Array
    covariance: Array
    isotopes: Isotopes = field(default=MAIN_ISOTOPES, kw_only=True)

    @property
    def sigma(self) -> Array:
        return np.sqrt(np.diag(self.covariance))

    def __getitem__(self, isotope: str) -> Measurement:
        index = get_isotope_index(isotope, self.isotopes)
        return Measurement(float(self.value[index]), float(self.sigma[index]))

    def format_tables(self) -> Tables:
        cells = list(map(format_with_uncertainty, self.value, self.sigma, strict=True))
        return {f"Yields ({YIELD})": [list(self.isotopes), cells]}


@dataclass(frozen=True)
class Quality:
    """The goodness of fit and the convergence diagnostics.

    Attributes:
        toys: Number of finished toys or draws, including failed ones.
        failed: Number of toys that did not converge. They enter no average.
        missing: Number of requested toys that were not computed; 0 unless `partial=True`.
        chi2: χ² of the fit to the data.
        dof: Its degrees of freedom.
        p_value: Fraction of toys with a larger χ² than the data. For mcmc, the asymptotic p-value.
        r_hat: For mcmc, the largest R-hat of any parameter.
        ess: For mcmc, the smallest bulk effective sample size, from at most the first 20,000 draws.
        p_asymptotic: The p-value from the distribution of χ², with all systematics fitted.
    """

    toys: int
    failed: int
    missing: int
    chi2: float
    dof: int
    p_value: float
    r_hat: float | None = None
    ess: float | None = None
    p_asymptotic: float | None = None

    @property
    def p_is_bound(self) -> bool:
        """Whether `p_value` is an upper bound, because no toy had a larger χ² than the data."""
        return self.r_hat is None and self.dof > 0 and self.p_value * (self.toys - self.failed + 1) < 1.5

    @property
    def verdict(self) -> str:
        """'rejected' if `p_asymptotic` < 1e-6, 'poor' if either p-value is below 0.01, else 'good'."""
        p_asymptotic = 1 if self.p_asymptotic is None else self.p_asymptotic
        return judge_fit(p_asymptotic, self.p_value if self.dof > 0 else 1)


@dataclass(frozen=True, eq=False)
class Impacts:
    """The shift of the yields from each nuisance parameter.

    Attributes:
        pulls: Name of each pull, [pull].
        systematics: Name of the systematic that contains each pull, [pull].
        shifts: Shift of the yields in 1e-43 cm²/fission for a pull of 1, [pull, isotope].
    """

    pulls: Array
    systematics: Array
    shifts: Array

    def compute_systematic_errors(self) -> dict[str, Array]:
        """Return the yield errors [isotope] by systematic, in descending order for 235U and 239Pu."""
        errors = {
            name: np.linalg.norm(self.shifts[self.systematics == name], axis=0)
            for name in dict.fromkeys(self.systematics.tolist())
        }
        return dict(sorted(errors.items(), key=lambda item: -np.hypot(*item[1][MEASURED_ISOTOPE_INDICES])))

    def compute_errors_of_sum(self, weights: Array) -> dict[str, float]:
        """Return the errors of the yields' sum with `weights` [isotope] by systematic, largest first."""
        errors = {
            name: float(np.linalg.norm(self.shifts[self.systematics == name] @ weights))
            for name in dict.fromkeys(self.systematics.tolist())
        }
        return dict(sorted(errors.items(), key=lambda item: -item[1]))


@dataclass(frozen=True, eq=False)
class Agreement:
    """The consistency of the datasets in a joint fit.

    Attributes:
        names: Name of each dataset, [dataset].
        chi2: Each dataset's contribution to χ².
        values: Each dataset's number of data values.
        compatibility: The increase of χ² from separate fits to the joint fit, and its degrees of freedom.
    """

    names: Array
    chi2: Array
    values: Array
    compatibility: Array


@dataclass(frozen=True, eq=False)
class UnregularisedFit:
    """The spectra in the fitted bins, before any unfolding or regularisation.

    Attributes:
        spectra: Their values and covariance.
        reference: The fitted bins, and the flux model in them.
    """

    spectra: Spectra
    reference: BinnedFluxModel


@dataclass(frozen=True, repr=False, eq=False)
class BandsData:
    """The fields of `Bands`, which documents them. Tables, figures and storage depend only on this class."""

    spectra: FittedSpectra
    yields: FittedYields
    quality: Quality
    reference: BinnedFluxModel
    overview: Overview
    settings: dict[str, Any]
    seed: int | None
    sources: Array
    stored_fit: UnregularisedFit | None = None
    pull_names: Array | None = None
    pulls: Array | None = None
    pull_errors: Array | None = None
    hessian_covariance: Array | None = None
    impacts: Impacts | None = None
    residuals: Residuals | None = None
    agreement: Agreement | None = None
    data_points: DataPoints | None = None
    separate_yields: SeparateYields | None = None

    @property
    def isotopes(self) -> Isotopes:
        """The names along the isotope axis."""
        return self.spectra.isotopes

    @property
    def is_total_only(self) -> bool:
        """Whether the data have one fuel, so that they measure `total`, and only priors divide it."""
        return bool(self.settings.get("total_only"))

    @property
    def total(self) -> Spectrum:
        """The sum of the spectra at the mean fission fractions. Its `integral` is the mean yield."""
        self.validate_total()
        return self.spectra.combine(self.overview.mean_fractions)

    @property
    def missing_total(self) -> MissingTotal | None:
        """Why published spectra among the datasets have no total, or None if none lacks one."""
        return find_missing_total(self.settings, self.overview)

    def validate_total(self) -> None:
        """Raise InputError if an earlier release dropped the total of a dataset at its import."""
        if self.missing_total == "dropped":
            raise InputError(MISSING_TOTAL_NOTES["dropped"])

    @property
    def measured_weights(self) -> dict[str, Array]:
        """The isotope weights of each spectrum that the data measure: "U235" and "Pu239", or "total"."""
        if self.is_total_only:
            return {"total": self.overview.mean_fractions}
        return {self.isotopes[i]: np.eye(len(self.isotopes))[i] for i in MEASURED_ISOTOPE_INDICES}

    @property
    def smearing(self) -> Array | None:
        """If regularised, the matrix [isotope × bin, isotope × bin] to apply to a flattened model."""
        return self.spectra.smearing

    @property
    def unregularised(self) -> UnregularisedFit:
        """The fit itself. An unfolded file of format 1 or 2 lacks it, and gives its smeared spectra."""
        return self.stored_fit or UnregularisedFit(self.spectra, self.reference)

    @property
    def edges_mev(self) -> Array:
        """The bin edges in MeV, [bin + 1]."""
        return self.reference.edges_mev

    @property
    def centres_mev(self) -> Array:
        """The bin centres in MeV, [bin]."""
        return self.edges_mev[:-1] + np.diff(self.edges_mev) / 2

    @property
    def energy_label(self) -> str:
        """The name of the binned energy variable."""
        return "Prompt energy" if self.reference.is_prompt else "Neutrino energy"

    @property
    def options(self) -> ResolvedFitOptions:
        """The options of the fit."""
        return ResolvedFitOptions.deserialize(self.settings.get("options"), "the settings of the bands")

    @property
    def method(self) -> str:
        """The label of the fit method."""
        return self.options.label
