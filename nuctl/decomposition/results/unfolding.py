"""The linear map from the fitted spectra to those of the result, which the fit and all toys share."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nuctl.arrays import Array
from nuctl.decomposition.problem import Problem
from nuctl.decomposition.run import Run
from nuctl.errors import InputError
from nuctl.reactor.data.yield_table import YieldTable
from nuctl.spectra.binned_model import BinnedFluxModel
from nuctl.spectra.record import Spectra, build_block_diagonal
from nuctl.spectra.regularisation import build_filter_matrix


class Unfolding(NamedTuple):
    """A map from fitted spectra to spectra in neutrino energy."""

    matrix: Array  # [isotope × neutrino bin, isotope × fitted bin]
    smearing: Array | None  # [isotope × neutrino bin, isotope × neutrino bin]; None if it is the identity
    reference: BinnedFluxModel  # in the neutrino bins, without the smearing

    def smear_spectra(self, spectra: Array) -> Array:
        """Apply `smearing` to `spectra` [isotope, neutrino bin]."""
        return spectra if self.smearing is None else (self.smearing @ spectra.ravel()).reshape(spectra.shape)

    def smear_reference(self) -> BinnedFluxModel:
        """Return `reference` with `smearing` applied to its binned model and its bump."""
        reference = self.reference
        if self.smearing is None:
            return reference
        model = reference.model.apply_flat_map(self.smearing, reference.edges_mev)
        return replace(reference, model=model, bump=self.smear_spectra(reference.bump))


def build_unfolding(reference: BinnedFluxModel, covariance: Array, *, regularise: bool) -> Unfolding:
    """Return the unfolding of spectra that have `covariance` in the bins of `reference`.

    It does not depend on the values of the spectra. For bins of neutrino energy, it only regularises.
    """
    if reference.response is None or reference.neutrino_edges_mev is None:
        if not regularise:
            return Unfolding(np.eye(len(covariance)), None, reference)
        neutrino_reference = reference
        response = np.tile(np.eye(reference.model.bins), (len(reference.isotopes), 1, 1))
    else:
        neutrino_reference = reference.rebin_in_neutrino_energy(reference.neutrino_edges_mev)
        response = reference.response
    matrix = build_filter_matrix(
        response, covariance, neutrino_reference.model, reference.edges_mev, regularise=regularise
    )
    return Unfolding(
        matrix, matrix @ build_block_diagonal(response) if regularise else None, neutrino_reference
    )


def select_unfolding(run: Run, *, unfold: bool, regularise: bool) -> Unfolding | None:
    """Return the map from the fit of `run` to its result, or None if the fit is the result.

    Raises:
        InputError: `unfold` is True, but no dataset has a response or a smearing.
    """
    problem, reference = run.problem, run.problem.reference
    if not _has_response(problem):
        if unfold:
            raise InputError("there is nothing to unfold: the data are already in neutrino energy")
        return None
    if not (unfold if reference.is_prompt else regularise and reference.model.bins > 1):
        return None
    dataset, *other_datasets = problem.datasets
    if dataset.response is None and not (other_datasets or reference.is_prompt):
        assert isinstance(dataset.data, YieldTable)
        smearing = build_table_smearing(dataset.data, reference.model)
        return Unfolding(smearing, smearing, reference)
    size, covariance = reference.spectra.size, run.fit.linear_covariance
    covariance = run.fit.covariance[:size, :size] if covariance is None else covariance
    return build_unfolding(reference, covariance, regularise=regularise)


def build_table_smearing(table: YieldTable, model: Spectra) -> Array:
    """Return the smearing of the flattened spectra that is equivalent to that of the rows of `table`.

    Where the rows do not determine it, it makes the smallest change relative to `model`.
    """
    scale = model.value.ravel()
    smeared, unsmeared = (
        rows.build_design_matrix(model.edges_mev).reshape(-1, scale.size)
        for rows in (table, replace(table, smearing=None))
    )
    return np.eye(scale.size) + scale[:, None] * np.linalg.pinv(unsmeared * scale) @ (smeared - unsmeared)


def _has_response(problem: Problem) -> bool:
    """Return whether any dataset is in prompt energy or has a smearing."""
    return any(
        dataset.reference.is_prompt
        or (isinstance(dataset.data, YieldTable) and dataset.data.smearing is not None)
        for dataset in problem.datasets
    )
