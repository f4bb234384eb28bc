"""The likelihood of the spectra and pulls at any mixing parameters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from nuctl.arrays import Array
from nuctl.decomposition.problem import FitDataset, Problem
from nuctl.decomposition.segmented_term import SegmentedTerm
from nuctl.decomposition.table_terms import TableModel, whiten_table
from nuctl.inference.conditional import Theta
from nuctl.inference.likelihood import Likelihood
from nuctl.inference.parameters import ParameterLayout
from nuctl.inference.terms import NormalTerm, Term
from nuctl.reactor.data.samples import Samples
from nuctl.reactor.data.segmented import SegmentedSpectra
from nuctl.reactor.oscillation_settings import UNCERTAIN_PARAMETERS, Oscillation


@dataclass(frozen=True, eq=False)
class OscillationProblem:
    """The data of an oscillation fit. The datasets of `problem` are numbered before `segmented`.

    Attributes:
        problem: The datasets that depend on the spectra, with their priors; None if there is none.
        segmented: The datasets that only compare baselines with each other.
        names: The name of each dataset.
        mixings: The fixed parameters of each dataset. They differ only in the matter density.
    """

    problem: Problem | None
    segmented: Sequence[SegmentedSpectra]
    names: Sequence[str]
    mixings: Sequence[Oscillation]

    @property
    def spectral_datasets(self) -> Sequence[FitDataset]:
        return self.problem.datasets if self.problem else ()

    def list_mixings(self, theta: Theta) -> list[Oscillation]:
        """Return the mixing parameters of each dataset at `theta`."""
        return [mixing.replace_values(theta) for mixing in self.mixings]


@dataclass(frozen=True, eq=False)
class OscillationModel:
    """A `ConditionalModel` whose systematics are linearized at `theta` and `spectra`.

    The slopes of the pulls and the covariances of the tables keep their values there. Every acceptable fit
    has nearly the same expected counts, so they hold at any θ, and Δχ² compares values of one function.
    """

    data: OscillationProblem
    theta: Theta
    spectra: Array  # [isotope, bin]; empty if `data.problem` is None

    @cached_property
    def problem(self) -> Problem | None:
        """`data.problem` at `theta`, without the pulls and the errors of the mixing parameters."""
        if not (problem := self.data.problem):
            return None
        datasets = [
            _apply_mixing(dataset, mixing, self.spectra)
            for dataset, mixing in zip(problem.datasets, self.data.list_mixings(self.theta), strict=False)
        ]
        return replace(problem, datasets=datasets)

    @cached_property
    def reference_likelihood(self) -> Likelihood:
        """The likelihood of `problem`."""
        if self.problem is None:
            return Likelihood([], ParameterLayout(()))
        return self.problem.build_likelihood(self.spectra)

    @property
    def reference_parameters(self) -> Array:
        return np.pad(
            self.spectra.ravel(), (0, self.reference_likelihood.parameter_count - self.spectra.size)
        )

    def build_likelihood(self, theta: Theta) -> Likelihood:
        """Return the likelihood at `theta`. A name that it omits has its value of `self.theta`."""
        likelihood, mixings = self.reference_likelihood, self.data.list_mixings({**self.theta, **theta})
        spectral_count, terms = len(self.data.spectral_datasets), list[Term]()
        for index, mixing in enumerate(mixings[:spectral_count]):
            terms += self._build_spectral_terms(index, mixing)
        for index, spectra in enumerate(self.data.segmented, start=spectral_count):
            terms.append(SegmentedTerm(spectra, mixings[index], index))
        terms += [term for term in likelihood.terms if term.dataset_index is None]
        return replace(likelihood, terms=terms)

    def _build_spectral_terms(self, index: int, mixing: Oscillation) -> list[Term]:
        """Return the terms of the dataset `index` with the nominal transfer or the design of `mixing`."""
        dataset = self.data.spectral_datasets[index]
        terms: list[Any] = [term for term in self.reference_likelihood.terms if term.dataset_index == index]
        if isinstance(data := dataset.data, Samples):
            for detector_index, nominal in enumerate(data.transfer.compute_nominal(mixing)):
                terms[detector_index] = terms[detector_index].replace_transfer(nominal)
        elif data.baselines:
            (term,), model = terms, _build_table_model(dataset)
            model = model._replace(table=data.apply_mixing(mixing, dataset.reference))
            design = self._design_whitenings[index] @ model.build_likelihood_design()
            terms = [NormalTerm(term.source, term.columns, design, term.observed, index)]
        return terms

    @cached_property
    def _design_whitenings(self) -> dict[int, Array]:
        """The matrix that whitens the design of each table, by dataset index."""
        assert self.problem
        spectra = self.problem.get_linearization_spectra(self.spectra)
        return {
            index: whiten_table(_build_table_model(dataset), spectra)[0]
            for index, dataset in enumerate(self.problem.datasets)
            if not isinstance(dataset.data, Samples)
        }


def _apply_mixing(dataset: FitDataset, mixing: Oscillation, spectra: Array) -> FitDataset:
    """Return `dataset` at `mixing`, which is taken as exact, and with the load that `spectra` imply."""
    if isinstance(data := dataset.data, Samples):
        transfer = data.transfer.apply_mixing(mixing, without_pulls=UNCERTAIN_PARAMETERS)
        samples = replace(data, transfer=transfer).rescale_load(dataset.project_to_data_bins(spectra))
        return replace(dataset, data=samples)
    if data.baselines:
        table = data.drop_mixing_errors(UNCERTAIN_PARAMETERS).apply_mixing(mixing, dataset.reference)
        return replace(dataset, data=table)
    return dataset


def _build_table_model(dataset: FitDataset) -> TableModel:
    assert not isinstance(dataset.data, Samples)
    return TableModel(dataset.data, dataset.reference.edges_mev, dataset.response)
