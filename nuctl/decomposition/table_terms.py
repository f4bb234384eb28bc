"""The contribution of a published table to a fit: its likelihood term, and the prior inside a posterior.

A posterior factorizes as P(measured isotopes | others) P(others). The first factor contains no prior, and is
the likelihood term. The second replaces the fit's own prior, so that no prior is counted twice.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nuctl.arrays import Array
from nuctl.inference.terms import NormalTerm
from nuctl.reactor.data.yield_table import YieldTable
from nuctl.spectra.priors import SpectrumPriors

# Behind a response, a direction keeps the fit's own prior if the published one is wider by more than this
# factor. The response does not resolve such a direction, and inverting it would amplify rounding errors.
MAX_WIDTH_RATIO = 10


class TableModel(NamedTuple):
    """A table, and the linear map from the fitted spectra to its rows."""

    table: YieldTable
    edges_mev: Array  # of the table's bins
    response: Array | None  # [isotope, table bin, fitted bin]; None if the bins are identical

    def map_to_fitted_bins(self, design: Array) -> Array:
        """Convert `design` from [row, isotope, table bin] to [row, isotope × fitted bin]."""
        if self.response is not None:
            design = (design.swapaxes(0, 1) @ self.response).swapaxes(0, 1)
        return design.reshape(len(design), -1)

    def build_design_matrix(self) -> Array:
        """Return the map [row, isotope × fitted bin]."""
        return self.map_to_fitted_bins(self.table.build_design_matrix(self.edges_mev))

    def build_likelihood_design(self) -> Array:
        """Return `build_design_matrix`, plus a posterior's dependence on the priors that it does not show."""
        design, latent_design = self.build_design_matrix(), self.table.latent_design
        return design if latent_design is None else design + self.map_to_fitted_bins(latent_design)


class _MarginalPrior(NamedTuple):
    """A posterior's marginal distribution, with each bin in units of the error of the fit's own prior."""

    directions: Array  # [direction, coordinate], orthonormal
    mean: Array  # [direction]
    sigma: Array  # [direction]


def build_table_term(model: TableModel, linearization_spectra: Array, dataset_index: int) -> NormalTerm:
    """Return the whitened term of a table, with its covariance evaluated at `linearization_spectra`."""
    design_whitening, observed = whiten_table(model, linearization_spectra)
    design = design_whitening @ model.build_likelihood_design()
    return NormalTerm("measurement", np.arange(linearization_spectra.size), design, observed, dataset_index)


def whiten_table(model: TableModel, linearization_spectra: Array) -> tuple[Array, Array]:
    """Return the matrix [value, row] that whitens the design of a table, and its whitened values."""
    table, yields = model.table, model.table.yields
    expected = model.build_design_matrix() @ linearization_spectra.ravel()
    scale = yields.sum() / expected.sum() if table.free_scale else 1
    covariance = table.compute_covariance(scale * expected)
    if table.latent_design is not None:
        yields, covariance = yields + table.latent_offset, covariance - table.latent_covariance
    whitening, _ = table.split_whitening(covariance, table.prior_mask)
    if table.free_scale:
        # Fit the scale, and project out the direction in which it moves the expected values.
        scale_direction = whitening @ expected
        scale = scale_direction @ (whitening @ yields) / (scale_direction @ scale_direction)
        orthogonal_basis = np.linalg.qr(scale_direction[:, None], "complete")[0][:, 1:]
        whitening = orthogonal_basis.T @ whitening
    return scale * whitening, whitening @ yields


def adopt_published_priors(
    priors: SpectrumPriors, models: Iterable[TableModel], is_replaceable: Array
) -> SpectrumPriors:
    """Replace `priors` by the marginal distribution of the most precise posterior among `models`.

    Only isotopes in the mask `is_replaceable` [isotope] change. Directions that the posterior does not cover,
    such as 238U against 241Pu at a fixed total, keep their distribution. A posterior with a free
    scale gives no prior.
    """
    is_replaceable = is_replaceable & priors.has_variance.all(axis=1)
    indices = np.flatnonzero(is_replaceable.repeat(priors.bins))
    posteriors = [
        model
        for model in models
        if (model.table.prior_mask & is_replaceable).any() and not model.table.free_scale
    ]
    if not posteriors:
        return priors
    block, mean, covariance = np.ix_(indices, indices), priors.value.flatten(), priors.covariance.copy()
    errors = priors.sigma.ravel()[indices]

    def compute_marginal(model: TableModel) -> _MarginalPrior:
        table = model.table
        _, whitening = table.split_whitening(table.yield_covariance, table.prior_mask & is_replaceable)
        design = whitening @ model.build_design_matrix()[:, indices]
        rows, precisions, directions = np.linalg.svd(design * errors, full_matrices=False)
        is_resolved = precisions > (1 / MAX_WIDTH_RATIO if model.response is not None else 0)
        residuals = rows.T @ (whitening @ table.yields - design @ mean[indices])
        sigma = 1 / precisions[is_resolved]
        return _MarginalPrior(directions[is_resolved], residuals[is_resolved] * sigma, sigma)

    marginal = min(map(compute_marginal, posteriors), key=lambda marginal: np.log(marginal.sigma).sum())
    shifts = errors[:, None] * marginal.directions.T
    remainder = np.eye(len(indices)) - shifts @ marginal.directions / errors
    mean[indices] += shifts @ marginal.mean
    covariance[block] = remainder @ covariance[block] @ remainder.T + shifts * marginal.sigma**2 @ shifts.T
    return replace(
        priors,
        value=mean.reshape(priors.value.shape),
        covariance=(covariance + covariance.T) / 2,
        rate_error=priors.rate_error * ~is_replaceable[:, None],
    )
