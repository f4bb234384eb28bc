"""The Wiener filter that regularises the spectra of all isotopes together, in bins of neutrino energy.

Its signal model is that each isotope's ratio to the flux model is a random walk in energy, from a free
starting value. The filter is linear, so it maps a fit, its toys and its covariance alike.
"""

from dataclasses import replace

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.spectra.isotopes import MEASURED_ISOTOPE_INDICES
from nuctl.spectra.record import Spectra, build_block_diagonal

# The standard deviation of the random walk over 1 MeV. Above ROUGHNESS_ONSET_MEV, where fewer beta branches
# contribute and flux models diverge, it grows as the square of the energy.
ROUGHNESS = 0.1
ROUGHNESS_ONSET_MEV = 4.0
# The lower bound for the isotopes that priors constrain. It exceeds the scatter that those priors allow.
MIN_CONSTRAINED_ROUGHNESS = 0.5
VARIANCE_FLOOR = 1e-12  # relative; it absorbs rounding errors in a covariance
RANK_TOLERANCE = 1e-10


def build_filter_matrix(
    response: Array, covariance: Array, model: Spectra, data_edges_mev: Array, *, regularise: bool = True
) -> Array:
    """Return the map [isotope × neutrino bin, isotope × data bin] from measured to neutrino spectra.

    The map reproduces any multiple of each isotope's `model`. Folded with `response`, its result has the
    measured integral of each isotope.

    Args:
        response: The map [isotope, data bin, neutrino bin] from neutrino spectra to the measured ones.
        covariance: The covariance of the flattened measured spectra.
        model: The flux model in the neutrino bins.
        data_edges_mev: The bin edges of the measured spectra.
        regularise: If False, return the generalized least-squares inverse of `response`.

    Raises:
        InputError: `regularise` is False, and the measured bins do not determine every neutrino bin.
    """
    flat_response, sigma = build_block_diagonal(response), np.sqrt(np.diag(covariance))
    correlation = covariance / np.outer(sigma, sigma) + VARIANCE_FLOOR * np.eye(len(sigma))
    whitening = np.linalg.inv(np.linalg.cholesky(correlation)) / sigma
    design = whitening @ flat_response * model.value.ravel()
    if regularise:
        steps = np.diff(np.eye(model.bins), axis=0) / _compute_step_sigmas(model)[..., None]
        design = np.vstack([design, build_block_diagonal(steps)])
    orthogonal, triangular = np.linalg.qr(design)
    pivots = abs(np.diag(triangular))
    if len(pivots) < model.value.size or pivots.min() < RANK_TOLERANCE * pivots.max():
        raise InputError(
            f"the {response.shape[1]} fitted bins do not determine all {model.bins} bins of neutrino energy; "
            "omit `regularise=False`, or set wider bins in response.neutrino_edges_mev"
        )
    ratio_matrix = np.linalg.solve(triangular, orthogonal[: len(sigma)].T) @ whitening
    matrix = model.value.reshape(-1, 1) * ratio_matrix

    integration = np.kron(np.eye(len(model.isotopes)), np.diff(data_edges_mev))
    folded_integration, model_columns = (
        integration @ flat_response,
        build_block_diagonal(model.value[..., None]),
    )
    integral_deficit = integration - folded_integration @ matrix
    return matrix + model_columns @ np.linalg.solve(folded_integration @ model_columns, integral_deficit)


def compute_smearing_covariance(smearing: Array, model: Spectra) -> Array:
    """Return the covariance of the smeared less the true spectra, which are a random walk about `model`."""
    walk = np.tri(model.bins, model.bins - 1, -1) * _compute_step_sigmas(model)[:, None]
    bias = (smearing - np.eye(len(smearing))) @ build_block_diagonal(model.value[..., None] * walk)
    return bias @ bias.T


def add_smearing_error(spectra: Spectra) -> Spectra:
    """Return `spectra` as an estimate of the unsmeared ones, with the smearing's bias in the covariance."""
    if spectra.smearing is None:
        return spectra
    covariance = spectra.covariance + compute_smearing_covariance(spectra.smearing, spectra)
    return replace(spectra.select_isotopes(spectra.isotopes), covariance=covariance)


def compute_walk_steps(edges_mev: Array, min_roughness: float = 0) -> Array:
    """Return the standard deviation of the random walk between adjacent bins, as [bin - 1]."""
    roughness = ROUGHNESS * (edges_mev[1:-1] / ROUGHNESS_ONSET_MEV).clip(min=1) ** 2
    return roughness.clip(min=min_roughness) * np.sqrt((edges_mev[2:] - edges_mev[:-2]) / 2)


def _compute_step_sigmas(model: Spectra) -> Array:
    """Return the steps of each isotope's random walk, as [isotope, bin - 1]."""
    is_measured = np.isin(range(len(model.isotopes)), MEASURED_ISOTOPE_INDICES)[:, None]
    constrained_steps = compute_walk_steps(model.edges_mev, MIN_CONSTRAINED_ROUGHNESS)
    return np.where(is_measured, compute_walk_steps(model.edges_mev), constrained_steps)
