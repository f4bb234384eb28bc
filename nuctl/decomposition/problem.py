"""The definition of a decomposition: datasets, fitted bins, priors and options, and their likelihood."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nuctl.arrays import Array, raise_mmap_threshold
from nuctl.decomposition.counts_term import CountsTerm
from nuctl.decomposition.likelihood import PULLS_BLOCK, SPECTRA_BLOCK, SpectrumLikelihood
from nuctl.decomposition.options import ResolvedFitOptions
from nuctl.decomposition.table_terms import TableModel, build_table_term
from nuctl.inference.parameters import NormalPrior, ParameterBlock, ParameterLayout
from nuctl.inference.terms import NormalTerm, Term
from nuctl.reactor.data.samples import Samples
from nuctl.reactor.data.yield_table import YieldTable
from nuctl.reactor.forward import Pull
from nuctl.reactor.transfer import LOAD_ERROR, LOAD_PULL
from nuctl.spectra.binned_model import BinnedFluxModel
from nuctl.spectra.isotopes import MEASURED_ISOTOPE_INDICES, PU239, U235, Isotopes
from nuctl.spectra.priors import SpectrumPriors, build_priors
from nuctl.spectra.settings import Prior, Priors

# The smallest standard deviation of f239 / (f235 + f239) that separates the two. One fuel cycle has 0.08.
MIN_EVOLUTION = 1e-3
# Physical constants, whose pulls all experiments share.
UNIVERSAL_SYSTEMATICS = ("energy per fission", "oscillation")


@dataclass(frozen=True, eq=False)
class FitDataset:
    """One dataset of a fit."""

    name: str
    experiment: str  # datasets with the same value share all their systematics
    data: Samples | YieldTable
    reference: BinnedFluxModel  # in the data bins
    response: Array | None = None  # [isotope, data bin, fitted bin]; None if the bins are identical

    def project_to_data_bins(self, spectra: Array) -> Array:
        """Convert `spectra` from [isotope, fitted bin] to [isotope, data bin]."""
        return spectra if self.response is None else np.einsum("ibn,in->ib", self.response, spectra)

    @cached_property
    def data_to_model_ratio(self) -> Array:
        """The ratio of the data to the flux model's expectation, [data bin]."""
        data, spectra = self.data, self.reference.spectra
        bin_count = spectra.shape[1]
        if isinstance(data, Samples):
            observed = data.values.sum(axis=(0, 2))
            expected = data.model.compute_expected_counts(spectra).sum(axis=(0, 2))
        elif data.free_scale:
            return np.ones(bin_count)
        else:
            expected_yields = np.tensordot(data.build_design_matrix(self.reference.edges_mev), spectra)
            observed = np.bincount(data.bins, data.yields, bin_count)
            expected = np.bincount(data.bins, expected_yields, bin_count)
        return np.where(expected > 0, observed / expected.clip(min=1e-300), 1).clip(min=1e-3)


@dataclass(frozen=True, eq=False)
class Problem:
    """All inputs of a fit. The datasets, the flux model and the priors have the same isotope axis."""

    datasets: Sequence[FitDataset]
    reference: BinnedFluxModel  # in the fitted bins
    priors: SpectrumPriors
    options: ResolvedFitOptions
    shared_systematics: tuple[str, ...] = ()  # correlated between different experiments

    @property
    def isotopes(self) -> Isotopes:
        return self.reference.isotopes

    @cached_property
    def fuel_evolution(self) -> float:
        """The standard deviation of f239 / (f235 + f239), with the same total weight for each dataset."""
        fractions_by_dataset, weights_by_dataset = zip(
            *(dataset.data.compute_fuel_fractions() for dataset in self.datasets), strict=True
        )
        fractions = np.concatenate(fractions_by_dataset, axis=-1)
        main_fraction = fractions[U235] + fractions[PU239]
        plutonium_ratio = fractions[PU239] / np.where(main_fraction > 0, main_fraction, 1)
        weights = np.concatenate([weights / (weights.sum() or 1) for weights in weights_by_dataset])
        deviations = plutonium_ratio - np.average(plutonium_ratio, weights=weights)
        return float(np.sqrt(np.average(deviations**2, weights=weights)))

    @cached_property
    def is_total_only(self) -> bool:
        """Whether neither the fuel evolution nor `priors` separate 235U from 239Pu."""
        return not self._has_separating_prior.all() and self.fuel_evolution < MIN_EVOLUTION

    @property
    def _has_separating_prior(self) -> Array:
        """The mask [bin] of the bins in which 235U or 239Pu has a prior."""
        return self.priors.has_variance[MEASURED_ISOTOPE_INDICES].any(axis=0)

    @cached_property
    def initial_spectra(self) -> Array:
        """The flux model scaled to the first dataset. It also sets the scale of the tolerances."""
        dataset = self.datasets[0]
        ratio = dataset.data_to_model_ratio
        return self.reference.spectra * (ratio if dataset.response is None else np.median(ratio))

    @cached_property
    def pulls(self) -> list[Pull]:
        """The distinct pulls of all datasets, named by `get_pull_name`."""
        renamed_pulls = (
            pull._replace(name=self.get_pull_name(dataset, pull))
            for dataset in self.datasets
            if isinstance(dataset.data, Samples)
            for pull in dataset.data.model.pulls.values()
        )
        return list(dict.fromkeys(renamed_pulls))

    @property
    def thrown_pulls(self) -> list[Pull]:
        """The pulls that fluctuate in toys."""
        return [
            pull for pull in self.pulls if self.options.changing_systematics or not pull.is_time_dependent
        ]

    @property
    def fitted_pulls(self) -> list[Pull]:
        """The pulls that are parameters of the fit."""
        return self.thrown_pulls if self.options.profile else []

    def get_pull_name(self, dataset: FitDataset, pull: Pull) -> str:
        """Return the name of `pull` in this fit. In a joint fit, unshared pulls get an experiment prefix."""
        is_single_experiment = all(other.experiment == dataset.experiment for other in self.datasets)
        is_shared = is_single_experiment or any(
            matches_systematic_name(pull, name) for name in (*self.shared_systematics, *UNIVERSAL_SYSTEMATICS)
        )
        return pull.name if is_shared else f"{dataset.experiment}: {pull.name}"

    def build_likelihood(
        self, spectra: Array, pulls: Sequence[Pull] | None = None, spectra_offset: Array | float = 0
    ) -> SpectrumLikelihood:
        """Return the likelihood of the spectra and `pulls` (default: `fitted_pulls`).

        The systematics are linearized at `get_linearization_spectra(spectra) + spectra_offset`.
        """
        raise_mmap_threshold()
        pulls = self.fitted_pulls if pulls is None else pulls
        pull_prior = NormalPrior("systematics", np.zeros(len(pulls))) if pulls else None
        layout = ParameterLayout(
            (self._spectra_block, ParameterBlock(PULLS_BLOCK, (len(pulls),), pull_prior))
        )
        pull_columns = dict(
            zip((pull.name for pull in pulls), layout.get_columns(PULLS_BLOCK).tolist(), strict=True)
        )
        linearization_spectra = self.get_linearization_spectra(spectra) + spectra_offset
        data_terms = [
            term
            for dataset_index in range(len(self.datasets))
            for term in self._build_data_terms(dataset_index, linearization_spectra, pull_columns)
        ]
        return SpectrumLikelihood([*data_terms, *layout.build_prior_terms()], layout, pulls)

    def get_linearization_spectra(self, spectra: Array) -> Array:
        """Return `spectra` with the prior's shape, at the same rate, for isotopes other than U235 and Pu239.

        A fitted pull that scaled their scatter about the prior would lower χ² by shrinking it (Peelle's
        puzzle). That biases the Pu241 yield by -0.7σ at fission fraction errors of 5%.
        """
        smoothed = spectra.copy()
        for index, prior_mean in enumerate(self.priors.value):
            has_prior_shape = self.priors.has_variance[index].all() and prior_mean.sum() > 0
            if self.options.profile and has_prior_shape and index not in MEASURED_ISOTOPE_INDICES:
                smoothed[index] = prior_mean * spectra[index].sum() / prior_mean.sum()
        return smoothed

    @cached_property
    def _spectra_block(self) -> ParameterBlock:
        priors = self.priors
        if self.is_total_only:
            # The free 235U absorbs this prior, so it does not constrain the total. It is not part of
            # `priors`, so that it ends when an update adds fuel evolution.
            is_pu239 = np.arange(len(self.isotopes))[:, None] == PU239
            default_priors = build_priors(Priors(Pu239=Prior()), self.reference)
            priors = priors.fill_missing_bins(default_priors, is_pu239 & ~self._has_separating_prior)
        indices, prior = np.flatnonzero(priors.has_variance), None
        if indices.size:
            whitening = np.linalg.inv(priors.compute_cholesky_factor())
            prior = NormalPrior("priors", priors.value.ravel()[indices], whitening, indices)
        return ParameterBlock(SPECTRA_BLOCK, self.initial_spectra.shape, prior, scale=self.initial_spectra)

    def _build_data_terms(
        self, dataset_index: int, linearization_spectra: Array, pull_columns: Mapping[str, int]
    ) -> list[Term]:
        """Return the terms of one dataset: one for a table, or one per detector and for a stated rate."""
        dataset = self.datasets[dataset_index]
        if isinstance(data := dataset.data, YieldTable):
            model = TableModel(data, dataset.reference.edges_mev, dataset.response)
            return [build_table_term(model, linearization_spectra, dataset_index)]
        column_by_local_name = {
            local_name: pull_columns[fit_name]
            for local_name, pull in data.model.pulls.items()
            if (fit_name := self.get_pull_name(dataset, pull)) in pull_columns
        }
        terms: list[Term] = [
            CountsTerm(
                data,
                detector_index,
                dataset_index=dataset_index,
                nominal_spectra=dataset.reference.spectra * dataset.data_to_model_ratio,
                linearization_spectra=dataset.project_to_data_bins(linearization_spectra),
                response=dataset.response,
                pull_columns=column_by_local_name,
                pearson=self.options.pearson,
            )
            for detector_index in range(len(data.values))
        ]
        if (weights := data.transfer.rate_weights) is not None:
            weights = weights if dataset.response is None else np.vecmat(weights, dataset.response)
            columns = np.append(np.arange(weights.size), column_by_local_name[LOAD_PULL])
            design = np.append(weights, LOAD_ERROR * np.vdot(weights, linearization_spectra))
            whitening = 1 / np.array([data.transfer.rate_error], float)
            terms.append(
                NormalTerm("stated rate", columns, whitening * design[None], whitening, dataset_index)
            )
        return terms


def matches_systematic_name(pull: Pull, name: str) -> bool:
    """Return whether `name` selects `pull`. It may be 'all', a source, a systematic or a background."""
    requested, systematic = (
        text.lower().replace("_", " ").replace("-", "") for text in (name, pull.systematic)
    )
    without_mode_number = systematic.rstrip(" 123456")
    if requested in ("all", pull.source, systematic, without_mode_number):
        return True
    return pull.source == "background" and systematic.rpartition(" ")[0] == requested
