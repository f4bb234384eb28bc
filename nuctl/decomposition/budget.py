"""The first- and second-order covariance of the fitted spectra, computed without toys."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import combinations_with_replacement

import numpy as np

from nuctl.arrays import Array
from nuctl.decomposition.counts_term import CountsTerm
from nuctl.decomposition.solver import Solver
from nuctl.inference.terms import Term
from nuctl.reactor.data.samples import Samples
from nuctl.reactor.forward import ForwardModel, Pull

SYSTEMATIC_SOURCES = ("detector", "reactor", "background", "oscillation", "custom")


@dataclass(frozen=True, eq=False)
class Budget:
    """The first-order uncertainty of the spectra."""

    covariance_by_source: dict[str, Array]  # each is [isotope × bin, isotope × bin]
    impacts: Array  # [pull, isotope, bin]: the shift of the spectra for a pull of 1

    @cached_property
    def covariance(self) -> Array:
        return reduce(np.add, self.covariance_by_source.values())


def compute_linear_budget(solver: Solver) -> Budget:
    """Propagate the data, the pulls and the priors linearly to the fitted spectra."""
    likelihood, generating_likelihood = solver.likelihood, solver.generating_likelihood
    spectra_slice, fitted_count = likelihood.block_slices["spectra"], likelihood.parameter_count
    gain, point = solver.fitter.covariance[spectra_slice], _pad_minimum(solver)
    # A fitted pull acts through the mean of its prior, and a fixed pull through the counts.
    pull_response = gain[:, likelihood.block_slices["pulls"]]
    covariance_by_source = {}
    for source in ("statistics", "measurement"):
        if terms := [term for term in generating_likelihood.terms if term.source == source]:
            information = _compute_term_information(solver, terms, point)
            covariance_by_source[source] = gain @ information[:fitted_count, :fitted_count] @ gain.T
            if source == "statistics" and generating_likelihood.parameter_count > fitted_count:
                pull_response = (
                    -gain @ information[spectra_slice, generating_likelihood.block_slices["pulls"]]
                )
    pull_sources = np.array([pull.source for pull in generating_likelihood.pulls])
    for source in SYSTEMATIC_SOURCES:
        if source in pull_sources:
            source_response = pull_response[:, pull_sources == source]
            covariance_by_source[source] = source_response @ source_response.T
    if solver.problem.options.throw_priors:
        prior_terms = [term for term in likelihood.terms if term.source == "priors"]
        prior_information = likelihood.compute_information(solver.minimum, prior_terms)
        spectra_gain, spectra_information = (
            gain[:, spectra_slice],
            prior_information[spectra_slice, spectra_slice],
        )
        covariance_by_source["priors"] = spectra_gain @ spectra_information @ spectra_gain.T
    impacts = pull_response.T.reshape(-1, likelihood.isotope_count, likelihood.bin_count)
    return Budget(covariance_by_source, impacts)


def compute_product_covariance(solver: Solver, spectra_covariance: Array) -> Array:
    """Return the second-order covariance from the products of each pull with the error of the spectra.

    A systematic acts on the true spectra, but the fit applies it to the fitted ones. The difference is small
    compared with the error of one bin. A large experiment measures some sums over bins and isotopes far more
    precisely, and there the 238U fraction error times the 238U spectrum error is comparable to the noise.
    """
    likelihood, problem, point = solver.generating_likelihood, solver.problem, _pad_minimum(solver)
    isotope_count, bin_count = likelihood.isotope_count, likelihood.bin_count
    pull_indices = {pull.name: index for index, pull in enumerate(likelihood.pulls)}
    # For unit spectra of two isotopes, the weighted product of their counts, and its derivative in each pull.
    unit_information = np.zeros((bin_count, isotope_count, isotope_count))
    pull_derivatives = np.zeros((len(pull_indices), *unit_information.shape))
    count_terms: list[Term] = []
    for dataset_index, dataset in enumerate(problem.datasets):
        if dataset.response is not None or not isinstance(samples := dataset.data, Samples):
            continue
        dataset_terms = [
            term
            for term in likelihood.terms
            if term.dataset_index == dataset_index and isinstance(term, CountsTerm)
        ]
        count_terms += dataset_terms
        for detector, term in enumerate(dataset_terms):
            unit_counts = term.compute_unit_counts()
            weighted_counts = unit_counts * term.compute_weights(point[term.columns])[:, None]
            unit_information += weighted_counts @ unit_counts.mT
            for pulls, derivatives in _iter_pull_derivatives(samples.model, detector, weighted_counts):
                names = [problem.get_pull_name(dataset, pull) for pull in pulls]
                if names[0] in pull_indices:
                    pull_derivatives[[pull_indices[name] for name in names]] += derivatives
    if not (count_terms and pull_indices):
        return np.zeros_like(spectra_covariance)

    # The shift of the spectra that is equivalent to each product, as [isotope, isotope × bin, pull].
    shifts = np.linalg.pinv(unit_information, rcond=1e-12, hermitian=True) @ pull_derivatives
    shifts = shifts.transpose(3, 2, 1, 0).reshape(isotope_count, isotope_count * bin_count, -1)
    blocks = spectra_covariance.reshape(isotope_count, bin_count, isotope_count, bin_count)
    # The pairs of isotopes (i, j) and (j, i) contribute each other's transposes.
    half_covariance = np.zeros_like(blocks)
    for i, j in combinations_with_replacement(range(isotope_count), 2):
        products = (shifts[i] @ shifts[j].T).reshape(blocks.shape)
        products *= blocks[i, :, j, None] / (2 if i == j else 1)
        half_covariance += products
    spectra_slice, fitted_count = likelihood.block_slices["spectra"], solver.likelihood.parameter_count
    count_information = _compute_term_information(solver, count_terms, point)
    gain = solver.fitter.covariance[spectra_slice] @ count_information[:fitted_count, spectra_slice]
    covariance = gain @ half_covariance.reshape(spectra_covariance.shape) @ gain.T
    return covariance + covariance.T


def _iter_pull_derivatives(
    model: ForwardModel, detector: int, weighted_counts: Array
) -> Iterator[tuple[list[Pull], Array]]:
    """Yield the pulls of each effect on a fission channel, with an array [pull, bin, isotope, isotope].

    It is the product of `weighted_counts` [bin, isotope, sample] with the derivative of the unit counts.
    """
    bin_count, isotope_count, sample_count = weighted_counts.shape
    fission_channel_count = model.transfer.fission_channel_count
    counts_by_sample = weighted_counts.reshape(-1, sample_count).T
    constant_products = model.exposure.columns[detector, :fission_channel_count] @ counts_by_sample
    for pull_names, channels, slope, time_shapes in model.iter_detector_effects(detector):
        is_fission = channels < fission_channel_count
        slope, channels = slope[:, is_fission], channels[is_fission]
        if not (pull_names and channels.size):
            continue
        if time_shapes is None:
            products = constant_products[None, channels]
        else:
            shaped_exposure = model.get_shaped_exposure(detector, channels, time_shapes)
            products = shaped_exposure.reshape(-1, sample_count) @ counts_by_sample  # one matrix product
        # [bin, isotope, channel], nonzero where the channel belongs to the isotope
        isotope_slopes = slope[:, None] * np.eye(isotope_count)[:, channels % isotope_count]
        by_bin = products.reshape(len(pull_names), -1, bin_count, isotope_count).swapaxes(1, 2)
        yield [model.pulls[name] for name in pull_names], (isotope_slopes @ by_bin).mT


def _pad_minimum(solver: Solver) -> Array:
    """Return the minimum as parameters of the generating likelihood, with the fixed pulls at 0."""
    return np.pad(solver.minimum, (0, solver.generating_likelihood.parameter_count - len(solver.minimum)))


def _compute_term_information(solver: Solver, terms: Sequence[Term], point: Array) -> Array:
    """Return the information of `terms`, by subtraction from the cached total where that is cheaper."""
    likelihood = solver.generating_likelihood
    other_terms = [term for term in likelihood.terms if term not in terms]
    if likelihood is solver.likelihood and not any(isinstance(term, CountsTerm) for term in other_terms):
        return solver.fitter.information - likelihood.compute_information(point, other_terms)
    return likelihood.compute_information(point, terms)
