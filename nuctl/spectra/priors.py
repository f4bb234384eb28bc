"""Gaussian priors on the binned spectra."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.hdf5 import ArraySpec, FileReader
from nuctl.formats.tables import Column, read_covariance, read_table
from nuctl.spectra.binned_model import BinnedFluxModel
from nuctl.spectra.columns import EDGES, YIELD_SPECTRUM, match_bins, validate_positive_definite
from nuctl.spectra.flux_model import FluxModel
from nuctl.spectra.flux_models import build_model_from_spectra, read_model
from nuctl.spectra.folding import MAX_ENERGY_MEV, are_edges_equal
from nuctl.spectra.isotopes import Isotopes, read_isotopes, reindex_isotopes
from nuctl.spectra.record import SPECTRUM, SPECTRUM_SQUARED, Spectra, build_block_diagonal, reindex_covariance
from nuctl.spectra.settings import Prior, Priors
from nuctl.spectra.summed import SummedSpectra

# The lower bound on a prior's relative error in each bin. It keeps the covariance invertible.
MIN_RELATIVE_ERROR = 1e-3

PRIOR_ENTRIES = {
    "priors/centre": ArraySpec("isotope bin", SPECTRUM, "Centre of the priors"),
    "priors/covariance": ArraySpec(
        "isotope_bin isotope_bin", SPECTRUM_SQUARED, "Zero where there is no prior"
    ),
    "priors/rate_error": ArraySpec("isotope bin", SPECTRUM, "The error due to `rate_uncertainty`"),
}


@dataclass(frozen=True, repr=False, eq=False)
class SpectrumPriors(Spectra):
    """Priors with centre `value`. A bin with zero variance has no prior.

    Attributes:
        rate_error: The fully correlated error [isotope, bin] within `covariance`. The paper omits it.
    """

    rate_error: Array

    def remove_rate_error(self) -> SpectrumPriors:
        """Return the priors without the term of `rate_error`."""
        covariance = self.covariance - _build_rate_covariance(self.rate_error)
        return replace(self, covariance=covariance, rate_error=np.zeros_like(self.rate_error))

    def fill_missing_bins(self, fallback: SpectrumPriors, mask: Array) -> SpectrumPriors:
        """Take the priors of `fallback` in those bins of `mask` [isotope, bin] that have no prior here."""
        is_filled = mask & ~self.has_variance
        return replace(
            self,
            value=np.where(is_filled, fallback.value, self.value),
            covariance=self.covariance + fallback.covariance * np.outer(is_filled, is_filled),
            rate_error=np.where(is_filled, fallback.rate_error, self.rate_error),
        )

    def select_isotopes(self, isotopes: Isotopes) -> SpectrumPriors:
        """Return the priors with the axis `isotopes`. An added isotope has no prior."""
        return SpectrumPriors(
            self.edges_mev,
            reindex_isotopes(self.value, self.isotopes, isotopes),
            reindex_covariance(self.covariance, self.isotopes, isotopes),
            reindex_isotopes(self.rate_error, self.isotopes, isotopes),
            isotopes=isotopes,
        )

    def compute_cholesky_factor(self) -> Array:
        """Return the Cholesky factor of the covariance between the bins that have a prior."""
        has_prior = self.has_variance.ravel()
        return np.linalg.cholesky(self.covariance[np.ix_(has_prior, has_prior)])

    def serialize_priors(self) -> dict[str, Any]:
        """Return the arrays by the keys of `PRIOR_ENTRIES`."""
        return dict(zip(PRIOR_ENTRIES, (self.value, self.covariance, self.rate_error), strict=True))

    @classmethod
    def read(cls, file: FileReader, edges_mev: Array) -> SpectrumPriors:
        """Read the priors of a dataset or a run whose bins have `edges_mev`."""
        value, covariance, rate_error = (file[name] for name in PRIOR_ENTRIES)
        has_prior = np.diag(covariance) != 0
        validate_positive_definite(
            covariance[np.ix_(has_prior, has_prior)], f"{file.path}: 'priors/covariance'"
        )
        return cls(edges_mev, value, covariance, rate_error, isotopes=read_isotopes(file))


def build_priors(settings: Priors, binned_model: BinnedFluxModel) -> SpectrumPriors:
    """Build the priors that `settings` describe, on the bins and the isotopes of `binned_model`."""
    isotopes, edges_mev, bin_count = binned_model.isotopes, binned_model.edges_mev, binned_model.model.bins
    centre, rate_error = binned_model.spectra.copy(), np.zeros_like(binned_model.spectra)
    blocks = np.zeros((len(isotopes), bin_count, bin_count))
    isotopes_by_file: dict[Path, list[str]] = {}
    for index, isotope in enumerate(isotopes):
        if (prior := settings.get_prior(isotope)) is None:
            continue
        if prior.spectra:
            isotopes_by_file.setdefault(prior.spectra, []).append(isotope)
        elif prior.measurement:
            bins, values, covariance = _read_measurement(prior, edges_mev, binned_model.spectra[index])
            centre[index, bins], blocks[index][np.ix_(bins, bins)] = values, covariance
        else:
            if prior.table:
                centre[index] = binned_model.bin_model(_read_prior_model(prior.table, [isotope])).value[index]
            shape, rate = prior.shape_uncertainty, prior.rate_uncertainty
            if bin_count == 1 and edges_mev[-1] >= MAX_ENERGY_MEV:
                shape, rate = rate, 0  # over all energies, the errors of shape average out
            blocks[index] = np.diag((max(shape, MIN_RELATIVE_ERROR) * centre[index]) ** 2)
            rate_error[index] = rate * centre[index]
    covariance = build_block_diagonal(blocks) + _build_rate_covariance(rate_error)
    priors = SpectrumPriors(edges_mev, centre, covariance, rate_error, isotopes=isotopes)
    for path, file_isotopes in isotopes_by_file.items():
        spectra = binned_model.bin_model(_read_prior_model(path, file_isotopes))
        is_from_file = np.isin(isotopes, file_isotopes)
        if not spectra.has_variance[is_from_file].all():
            raise InputError(f"{path}: has no errors for some of its spectra, so give it as 'table'")
        priors = priors.fill_missing_bins(_add_variance_floor(spectra), is_from_file[:, None])
    return priors


def build_priors_from_spectra(spectra: Spectra, binned_model: BinnedFluxModel) -> SpectrumPriors:
    """Convert `spectra`, in the bins of `binned_model` or in any bins of neutrino energy, to priors.

    An isotope that `spectra` lacks gets no prior.
    """
    if isinstance(spectra, SummedSpectra) or not are_edges_equal(spectra.edges_mev, binned_model.edges_mev):
        model = build_model_from_spectra(spectra, "the priors")
        shared_isotopes = tuple(name for name in binned_model.isotopes if name in model.covariance_isotopes)
        spectra = binned_model.bin_model(model).select_isotopes(shared_isotopes)
    spectra = spectra.remove_smearing().select_isotopes(binned_model.isotopes)
    centre = np.where(spectra.has_variance, spectra.value, binned_model.spectra)
    priors = _add_variance_floor(
        Spectra(binned_model.edges_mev, centre, spectra.covariance, isotopes=spectra.isotopes)
    )
    validate_positive_definite(priors.covariance + np.diag(~priors.has_variance.ravel()), "the priors")
    return priors


def _add_variance_floor(spectra: Spectra) -> SpectrumPriors:
    """Convert `spectra` to priors, adding `MIN_RELATIVE_ERROR` in each bin that has a variance."""
    floor = np.diag((MIN_RELATIVE_ERROR * spectra.value * spectra.has_variance).ravel() ** 2)
    rate_error = np.zeros_like(spectra.value)
    return SpectrumPriors(
        spectra.edges_mev, spectra.value, spectra.covariance + floor, rate_error, isotopes=spectra.isotopes
    )


def _build_rate_covariance(rate_error: Array) -> Array:
    """Return the covariance of errors [isotope, bin] that are fully correlated within each isotope."""
    return build_block_diagonal(rate_error[:, :, None] * rate_error[:, None, :])


def _read_prior_model(path: Path, required_isotopes: list[str]) -> FluxModel:
    """Read a flux model, and raise InputError if it lacks one of `required_isotopes`."""
    model = read_model(path)
    if missing := [isotope for isotope in required_isotopes if isotope not in model.curves]:
        raise InputError(f"{path}: has no spectrum of {missing[0]}")
    return model


def _read_measurement(prior: Prior, edges_mev: Array, model_spectrum: Array) -> tuple[Array, Array, Array]:
    """Return the bin indices, the values and the covariance of `prior.measurement`."""
    assert prior.measurement
    error_columns = [] if prior.covariance else [Column("sigma", error_of="value")]
    table = read_table(prior.measurement, [*EDGES, Column("value", YIELD_SPECTRUM), *error_columns])
    bins, values = match_bins(table, edges_mev), table.numbers("value")
    table.validate_unique(bins, "bin")
    if not 0.5 < (ratio := values.sum() / model_spectrum[bins].sum()) < 2:
        raise InputError(f"{table.path}: is {ratio:.3g} times the flux model; the unit must be {SPECTRUM}")
    if prior.covariance:
        covariance = read_covariance(prior.covariance, values, SPECTRUM, values_source=table.path)
        validate_positive_definite(covariance, prior.covariance)
    else:
        sigma = table.numbers("sigma")
        table.validate_rows(sigma > 0, lambda _: "sigma must be above 0")
        covariance = np.diag(sigma**2)
    return bins, values, covariance
