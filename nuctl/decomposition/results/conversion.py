"""A result as the dataset of a later fit."""

from typing import Any

import numpy as np

from nuctl.arrays import Array
from nuctl.decomposition.problem_builder import MINOR_FRACTION
from nuctl.decomposition.results.bands import Bands
from nuctl.errors import InputError
from nuctl.formats.settings import validate_settings
from nuctl.reactor.data.dataset import Dataset
from nuctl.reactor.data.yield_table import YieldTable
from nuctl.reactor.experiment import Experiment
from nuctl.spectra.binned_model import BinnedFluxModel
from nuctl.spectra.columns import validate_positive_definite
from nuctl.spectra.flux_models import load_configured_model
from nuctl.spectra.isotopes import PU239, U235
from nuctl.spectra.priors import build_priors


def convert_bands_to_dataset(bands: Bands, config: Experiment) -> Dataset:
    """Return a dataset whose fit reproduces `bands`, and whose priors a joint fit counts once.

    Of `config`, only the name, the priors and the flux model apply.

    Raises:
        InputError: The covariance is singular, or `bands` come from an import that dropped its total.
    """
    bands.validate_total()
    spectra, isotopes = bands.spectra, bands.isotopes
    validate_positive_definite(spectra.covariance, "the bands")
    bin_indices = np.tile(np.arange(spectra.bins), len(isotopes))
    table = YieldTable(
        np.eye(len(isotopes)).repeat(spectra.bins, axis=0)[:, None],
        spectra.value.ravel(),
        spectra.covariance,
        bin_indices,
        smearing=bands.smearing,
        has_prior=_find_prior_isotopes(bands),
        mean_fractions=bands.overview.mean_fractions,
        fraction_slopes=bands.overview.fraction_slopes,
        isotopes=isotopes,
    ).scale_rows(np.diff(bands.edges_mev)[bin_indices])

    sections = _select_experiment_sections(bands)
    reference = _get_unsmeared_reference(bands, sections)
    set_sections = {"flux_model", "name"} & config.model_fields_set
    sections |= config.model_dump(mode="json", include={"priors"} | set_sections)
    if "flux_model" in config.model_fields_set:
        reference = reference.replace_model(load_configured_model(config.flux_model))
    if config.response and config.response.model_dump(mode="json") != sections["response"]:
        raise InputError("bands have their own response, so remove the section [response] from the settings")
    settings = {"experiment": sections, "spectra": True, "lacks_total": bands.missing_total is not None}
    prior_isotopes = ", ".join(np.array(isotopes)[table.prior_mask])
    remark = f"The result includes its priors on {prior_isotopes}; fits count those once."
    return Dataset(table, reference, build_priors(config.priors, reference), settings, remarks=(remark,))


def _find_prior_isotopes(bands: Bands) -> Array:
    """Return the mask [isotope] of the isotopes to which the fit of `bands` gave a prior by default."""
    overview, has_prior = bands.overview, np.ones(len(bands.isotopes), bool)
    has_prior[U235] = overview.datasets is None and overview.fractions[U235].max() < MINOR_FRACTION
    has_prior[PU239] = overview.f239.max() < MINOR_FRACTION or bands.is_total_only
    return has_prior


def _select_experiment_sections(bands: Bands) -> dict[str, Any]:
    """Return the settings that define the bins and the flux model of `bands`, by section."""
    stored = bands.settings.get("dataset", {}).get("experiment", {}) | bands.settings.get("fit", {})
    sections = {"response": stored.get("response") if bands.reference.is_prompt else None}
    sections |= {"flux_model": stored.get("flux_model", {})}
    if bands.reference.off_equilibrium_apart:
        sections["corrections"] = {"non_equilibrium": True}
    return sections


def _get_unsmeared_reference(bands: Bands, sections: dict[str, Any]) -> BinnedFluxModel:
    """Return the flux model in the bins of `bands`, without their smearing."""
    fit = bands.unregularised
    if fit.spectra.smearing is None:
        is_unfolded = fit.reference.is_prompt and not bands.reference.is_prompt
        return fit.reference.rebin_in_neutrino_energy(bands.edges_mev) if is_unfolded else fit.reference
    # Unfolded bands of format 1 or 2 store only the smeared model.
    settings = validate_settings(sections, Experiment, source="the settings of the bands").flux_model
    model, reference = load_configured_model(settings).select_isotopes(bands.isotopes), bands.reference
    return BinnedFluxModel.build(
        model, reference.folding, off_equilibrium_apart=reference.off_equilibrium_apart
    )
