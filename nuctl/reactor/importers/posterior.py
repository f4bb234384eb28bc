"""The dependence of a published posterior on the priors that its rows do not show.

Spectra of 235U, 239Pu and the total show one sum of 238U and 241Pu. The authors' 235U and 239Pu also depend
on the difference of the two, because fuel evolution measures only the total and its slope against f239.
"""

from dataclasses import replace

import numpy as np

from nuctl.reactor.data.yield_table import YieldTable
from nuctl.spectra.binned_model import BinnedFluxModel
from nuctl.spectra.isotopes import MEASURED_ISOTOPE_INDICES
from nuctl.spectra.priors import build_priors
from nuctl.spectra.settings import Priors

# The largest fraction of the published variance, in any direction, that is attributed to those priors.
MAX_LATENT_VARIANCE_FRACTION = 0.75


def add_latent_priors(table: YieldTable, reference: BinnedFluxModel) -> YieldTable:
    """Return `table` with its `latent_*` arrays, assuming that the authors used the default priors.

    With those priors, a fit of the table alone still reproduces its values and covariance exactly.
    """
    has_prior, (row_count, bin_count) = table.prior_mask, (len(table.yields), reference.model.bins)
    measured_sums = np.array(table.compute_mean_fuel())  # [total or slope, isotope]
    is_evolution_fit = np.linalg.matrix_rank(measured_sums[:, MEASURED_ISOTOPE_INDICES]) == 2
    if (
        table.free_scale
        or not (has_prior.any() and is_evolution_fit)
        or has_prior[MEASURED_ISOTOPE_INDICES].any()
    ):
        return table
    priors, is_prior_column = build_priors(Priors(), reference), has_prior.repeat(bin_count)
    sigma = priors.sigma.ravel()[is_prior_column]
    design = table.build_design_matrix(reference.edges_mev)
    data_whitening, prior_whitening = table.split_whitening(table.yield_covariance, has_prior)
    shown_design = prior_whitening @ design[:, has_prior].reshape(row_count, -1) * sigma
    latent_directions = np.linalg.svd(shown_design)[2][len(shown_design) :]
    if not latent_directions.size:
        return table
    projection = sigma[:, None] * latent_directions.T @ latent_directions / sigma

    # The change of the rows if the priors move, and 235U and 239Pu keep the total and the slope constant.
    compensation = np.linalg.solve(measured_sums[:, MEASURED_ISOTOPE_INDICES], measured_sums[:, has_prior])
    compensated = np.einsum("rmb,mp->rpb", design[:, MEASURED_ISOTOPE_INDICES], compensation)
    jacobian = (design[:, has_prior] - compensated).reshape(row_count, -1) @ projection
    covariance = jacobian @ priors.covariance[np.ix_(is_prior_column, is_prior_column)] @ jacobian.T
    variance_fraction = np.linalg.eigvalsh(data_whitening @ covariance @ data_whitening.T)[-1]
    scale = np.sqrt(MAX_LATENT_VARIANCE_FRACTION / max(variance_fraction, MAX_LATENT_VARIANCE_FRACTION))
    latent_design = np.zeros_like(design)
    latent_design[:, has_prior] = -scale * jacobian.reshape(row_count, -1, bin_count)
    return replace(
        table,
        latent_design=latent_design,
        latent_offset=np.tensordot(latent_design, priors.value),
        latent_covariance=scale**2 * covariance,
    )
