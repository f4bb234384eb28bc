"""The likelihood term of one detector's counts.

The forward model contains products of pulls and spectra. Here the pulls act on fixed linearization spectra,
which makes the counts linear in all parameters. `data_fit.fit_data` iterates until they equal the fit.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Self

import numpy as np

from nuctl.arrays import Array, list_chunks
from nuctl.decomposition.deviance import (
    compute_count_gradient,
    compute_deviance,
    compute_deviance_moments,
    sum_products,
)
from nuctl.decomposition.low_rank_basis import TINY, TimeDependentEffect, build_low_rank_basis
from nuctl.inference.terms import Term, ValueSampler
from nuctl.reactor.data.samples import Samples
from nuctl.reactor.forward import ForwardModel, compute_channel_rates, compute_counts, compute_unit_counts
from nuctl.statistics.poisson import PoissonSampler

# The lower bound of a count's variance, relative to the flux model's expectation. With it, sparse data have a
# minimum even if the expected count reaches 0. It changes only the weights, so the fit remains unbiased.
RELATIVE_VARIANCE_FLOOR = 0.2


class CountsTerm(Term):
    """Poisson counts [bin, sample]. Its parameters are the spectra, constant pulls and time-dependent pulls.

    Attributes:
        exposure: The detector's exposure, [channel, sample].
        transfer: Counts per unit exposure, [channel, bin], followed by the rows of `energy_basis`ᵀ.
        response: The map [isotope, bin, fitted bin] from the fitted spectra; None for the identity.
        variance_floor: The lower bound of each cell's variance, [bin, sample].
        constant_jacobian: The change of `transfer` for each constant pull, [pull, channel × bin].
        mixing, energy_basis, time_basis, pattern_slices: The `LowRankBasis` of the time-dependent pulls.
    """

    source = "statistics"

    def __init__(
        self,
        samples: Samples,
        detector_index: int,
        *,
        dataset_index: int,
        nominal_spectra: Array,
        linearization_spectra: Array,
        response: Array | None,
        pull_columns: Mapping[str, int],
        pearson: bool = False,
    ) -> None:
        """Linearize the forward model of one detector.

        Both spectra are [isotope, bin] in the bins of `samples`; `nominal_spectra` set the variance floor.
        Pulls that are not in `pull_columns` are fixed at 0. `pearson` replaces the deviance by Pearson's χ².
        """
        transfer = samples.transfer
        self.dataset_index, self.pearson, self.response = dataset_index, pearson, response
        self.observed = samples.values[detector_index]
        self.exposure = samples.exposure.columns[detector_index]
        self.isotope_count, self.fission_channel_count = len(nominal_spectra), transfer.fission_channel_count
        self.spectrum_size = self.isotope_count * (
            len(self.observed) if response is None else response.shape[2]
        )
        nominal_transfer = transfer.nominal[detector_index].T
        nominal_counts = compute_counts(
            nominal_transfer, nominal_spectra, self.exposure, reactor_count=self.reactor_count
        ).clip(min=0)
        self.variance_floor = nominal_counts * (0 if pearson else RELATIVE_VARIANCE_FLOOR) + TINY

        constant_effects, time_dependent_effects = _linearize_effects(
            samples.model, detector_index, linearization_spectra, pull_columns
        )
        self.constant_jacobian = np.reshape(
            list(constant_effects.values()), (len(constant_effects), nominal_transfer.size)
        )
        basis = build_low_rank_basis(time_dependent_effects, nominal_counts)
        self.mixing, self.pattern_slices = basis.mixing, basis.pattern_slices
        self.energy_basis, self.time_basis = basis.energy_basis, basis.time_basis
        self.transfer = np.ascontiguousarray(np.vstack([nominal_transfer, basis.energy_basis.T]))
        self.columns = np.array([*range(self.spectrum_size), *constant_effects, *basis.columns])

    @property
    def reactor_count(self) -> int:
        return self.fission_channel_count // self.isotope_count

    @property
    def counts_per_fission(self) -> Array:
        """The rows of `transfer` that the spectra multiply, as [reactor, isotope, bin]."""
        return self.transfer[: self.fission_channel_count].reshape(self.reactor_count, self.isotope_count, -1)

    @property
    def non_fission_counts(self) -> Array:
        """The rows of `transfer` for backgrounds and long-lived products, [channel, bin]."""
        return self.transfer[self.fission_channel_count : len(self.exposure)]

    def replace_transfer(self, nominal: Array) -> Self:
        """Return a copy with the transfer `nominal` [bin, channel]. The slopes and floor are unchanged."""
        term = copy.copy(self)
        term.transfer = self.transfer.copy()
        term.transfer[: len(self.exposure)] = nominal.T
        return term

    def compute_expected(self, term_parameters: Array) -> Array:
        return np.matmul(*self._factorize_counts(term_parameters))

    def apply_jacobian_transpose(self, value_gradient: Array) -> Array:
        return self._backpropagate_chunks(value_gradient.__getitem__, len(value_gradient))

    def compute_parameter_gradient(self, observed: Array, expected: Array) -> Array:
        if len(expected) > 1:
            return super().compute_parameter_gradient(observed, expected)
        variance = self.compute_variance(expected)
        return self._backpropagate_chunks(
            lambda toys: compute_count_gradient(observed[toys], expected, variance, pearson=self.pearson),
            len(observed),
        )

    def compute_chi2_and_gradient(self, observed: Array, term_parameters: Array) -> tuple[Array, Array]:
        """Evaluate chunks of toys, whose cells stay in cache from the counts to the gradient."""
        rates, exposure = self._factorize_counts(term_parameters)
        chi2 = np.empty(len(rates))
        observed = np.broadcast_to(observed, (len(rates), *self.observed.shape))

        def evaluate_chunk(toys: slice) -> Array:
            chi2[toys], gradient = self._compare_counts(observed[toys], rates[toys] @ exposure[toys])
            return gradient

        return chi2, self._backpropagate_chunks(evaluate_chunk, len(rates))

    def compute_variance(self, expected: Array) -> Array:
        """Return `expected`, bounded below by `variance_floor`; the same object if no cell is below."""
        return (
            np.maximum(expected, self.variance_floor) if (expected < self.variance_floor).any() else expected
        )

    def compute_inverse_variance(self, expected: Array) -> Array:
        """Return the weight of each cell, which is 0 for a cell without exposure."""
        variance = self.compute_variance(expected)
        return np.where(variance > 2 * TINY, 1 / variance, 0)

    def compute_gradient(self, observed: Array, expected: Array) -> Array:
        return compute_count_gradient(
            observed, expected, self.compute_variance(expected), pearson=self.pearson
        )

    def compute_chi2(self, observed: Array, expected: Array) -> Array:
        return self._compare_counts(observed, expected)[0]

    def compute_normal_matrix(self, weights: Array) -> Array:
        """Assemble Jᵀ diag(`weights`) J block by block, without forming the Jacobian J."""
        bin_count, sample_count = weights.shape
        unit_counts = self.compute_unit_counts()
        weighted_unit_counts = unit_counts * weights[:, None]
        constant_spectrum, constant_block, constant_energy = self._compute_constant_pull_blocks(
            weights, unit_counts
        )
        constant_time_dependent = self._project_to_time_dependent_pulls(constant_energy)

        pattern_stops = [patterns.stop for patterns in self.pattern_slices]
        energy_index = np.searchsorted(pattern_stops, np.arange(len(self.time_basis)), "right")  # by pattern
        pattern_spectrum = self.time_basis @ weighted_unit_counts.reshape(-1, sample_count).T
        pattern_spectrum = pattern_spectrum.reshape(len(self.time_basis), bin_count, self.isotope_count)
        time_dependent_spectrum = np.tensordot(
            self.mixing, pattern_spectrum * self.energy_basis.T[energy_index, :, None], 1
        )
        pull_spectrum = self._project_to_fitted_bins(
            np.concatenate([constant_spectrum, time_dependent_spectrum]).mT
        )
        # [energy shape, energy shape, sample]
        energy_products = (self.energy_basis.T[:, None] * self.energy_basis.T) @ weights
        time_dependent_block = self.mixing @ self._project_to_time_dependent_pulls(
            energy_products[energy_index] * self.time_basis[:, None]
        )
        pull_block = np.block(
            [[constant_block, constant_time_dependent], [constant_time_dependent.T, time_dependent_block]]
        )

        size = self.spectrum_size
        matrix = np.zeros((len(self.columns),) * 2)
        matrix[size:, :size], matrix[:size, size:] = pull_spectrum, pull_spectrum.T
        matrix[size:, size:] = pull_block
        isotope_products = unit_counts @ weighted_unit_counts.mT
        if self.response is None:
            indices = np.arange(size).reshape(-1, bin_count).T
            matrix[indices[:, :, None], indices[:, None]] = isotope_products
        else:
            weighted_response = self.response.mT[:, None] * isotope_products.transpose(1, 2, 0)[:, :, None]
            matrix[:size, :size] = (weighted_response @ self.response).swapaxes(1, 2).reshape(size, -1)
        return matrix

    def compute_unit_counts(self) -> Array:
        """Return the counts per unit of each isotope's spectrum, as [bin, isotope, sample]."""
        return compute_unit_counts(self.counts_per_fission, self.exposure)

    def compute_chi2_moments(self, expected: Array) -> tuple[int, float, float]:
        variance = self.compute_variance(expected)
        means = variance[variance > 2 * TINY]
        if self.pearson:
            return means.size, means.size, (2 + 1 / means).sum()
        return means.size, *compute_deviance_moments(means)

    def build_sampler(self, mean: Array) -> ValueSampler:
        return PoissonSampler(self.compute_variance(mean))

    def _compare_counts(self, observed: Array, expected: Array) -> tuple[Array, Array]:
        """Return χ² and `compute_gradient`. Below `variance_floor`, the deviance continues as a parabola."""
        variance = self.compute_variance(expected)
        if self.pearson:
            chi2 = ((observed - expected) ** 2 / variance).sum(axis=(1, 2))
            return chi2, compute_count_gradient(observed, expected, variance, pearson=True)
        chi2, gradient = compute_deviance(observed, variance)
        if variance is not expected:
            shortfall = expected - variance
            relative_shortfall = shortfall / variance
            chi2 += 2 * sum_products(shortfall, gradient) + sum_products(shortfall, relative_shortfall)
            gradient += relative_shortfall
        return chi2, gradient

    def _factorize_counts(self, term_parameters: Array) -> tuple[Array, Array]:
        """Return rates [toy, bin, row] and an exposure [toy, row, sample], whose product is the counts.

        The rows are the channels, followed by the energy shapes, whose exposure is their time profile.
        """
        toy_count, (channel_count, sample_count) = len(term_parameters), self.exposure.shape
        constant_stop = self.spectrum_size + len(self.constant_jacobian)
        spectra = term_parameters[:, : self.spectrum_size].reshape(toy_count, self.isotope_count, -1)
        if self.response is not None:
            spectra = (self.response @ spectra.transpose(1, 2, 0)).transpose(2, 0, 1)
        rates = compute_channel_rates(self.transfer, spectra, reactor_count=self.reactor_count)
        rate_shifts = term_parameters[:, self.spectrum_size : constant_stop] @ self.constant_jacobian
        rates[:, :channel_count] += rate_shifts.reshape(toy_count, channel_count, -1)
        shape = toy_count, len(self.transfer), sample_count
        if not self.pattern_slices:
            return rates.mT, np.broadcast_to(self.exposure, shape)
        exposure = np.empty(shape, rates.dtype)
        exposure[:, :channel_count] = self.exposure
        amplitudes = term_parameters[:, constant_stop:] @ self.mixing
        for row, patterns in enumerate(self.pattern_slices, start=channel_count):
            np.matmul(amplitudes[:, patterns], self.time_basis[patterns], out=exposure[:, row])
        return rates.mT, exposure

    def _backpropagate_chunks(self, compute_chunk: Callable[[slice], Array], toy_count: int) -> Array:
        """Return the gradient [toy, column]. `compute_chunk` gives that [toy, bin, sample] of some toys."""
        (bin_count, sample_count), dtype = self.observed.shape, self.exposure.dtype
        rate_gradient = np.empty((toy_count, len(self.exposure), bin_count), dtype)
        profile_gradient = np.empty((toy_count, len(self.pattern_slices), sample_count), dtype)
        for toys in list_chunks(toy_count, self.observed.size):
            value_gradient = compute_chunk(toys)
            np.matmul(self.exposure, value_gradient.mT, out=rate_gradient[toys])
            np.matmul(self.energy_basis.T, value_gradient, out=profile_gradient[toys])
        counts_per_fission = self.counts_per_fission
        fission_gradient = rate_gradient[:, : self.fission_channel_count].reshape(
            toy_count, *counts_per_fission.shape
        )
        block_gradients = [
            self._project_to_fitted_bins(np.einsum("nrib,rib->nib", fission_gradient, counts_per_fission)),
            rate_gradient.reshape(toy_count, -1) @ self.constant_jacobian.T,
            self._project_to_time_dependent_pulls(profile_gradient),
        ]
        return np.concatenate(block_gradients, axis=1)

    def _compute_constant_pull_blocks(self, weights: Array, unit_counts: Array) -> tuple[Array, Array, Array]:
        """Return three Fisher-information blocks of the constant pulls.

        They are pull × spectrum [pull, bin, isotope], pull × pull, and pull × energy basis
        [pull, energy shape, sample].
        """
        pull_count, (bin_count, sample_count) = len(self.constant_jacobian), weights.shape
        jacobian = self.constant_jacobian.reshape(pull_count, len(self.exposure), bin_count)
        root_weights = np.sqrt(weights)
        spectrum_block = np.empty((bin_count, pull_count, self.isotope_count))
        pull_block = np.zeros((pull_count, pull_count))
        energy_block = np.zeros((pull_count, len(self.pattern_slices), sample_count))
        for chunk in list_chunks(bin_count, pull_count * sample_count + 1):
            # The whitened change of the counts, [pull, bin, sample]
            shifts = np.tensordot(jacobian[..., chunk], self.exposure, (1, 0))
            shifts *= root_weights[chunk]
            flat_shifts = shifts.reshape(pull_count, root_weights[chunk].size)
            pull_block += flat_shifts @ flat_shifts.T
            shifts *= root_weights[chunk]
            spectrum_block[chunk] = shifts.swapaxes(0, 1) @ unit_counts[chunk].mT
            energy_block += self.energy_basis[chunk].T @ shifts
        return spectrum_block.swapaxes(0, 1), pull_block, energy_block

    def _project_to_time_dependent_pulls(self, gradient: Array) -> Array:
        """Convert `gradient` from [row, energy shape, sample] to [row, time-dependent pull]."""
        pattern_gradient = np.empty((len(gradient), len(self.time_basis)), gradient.dtype)
        for energy_index, patterns in enumerate(self.pattern_slices):
            np.matmul(
                gradient[:, energy_index], self.time_basis[patterns].T, out=pattern_gradient[:, patterns]
            )
        return pattern_gradient @ self.mixing.T

    def _project_to_fitted_bins(self, gradient: Array) -> Array:
        """Convert `gradient` from [row, isotope, data bin] to [row, isotope × fitted bin]."""
        if self.response is not None:
            gradient = (gradient.swapaxes(0, 1) @ self.response).swapaxes(0, 1)
        return gradient.reshape(len(gradient), self.spectrum_size)


def _linearize_effects(
    model: ForwardModel, detector_index: int, spectra: Array, pull_columns: Mapping[str, int]
) -> tuple[dict[int, Array], list[TimeDependentEffect]]:
    """Evaluate the effects of the pulls in `pull_columns` at `spectra`.

    Return the slope [channel, bin] of each constant pull by its column, and the time-dependent effects.
    """
    amplitudes = model.transfer.compute_amplitudes(spectra)
    constant_effects: dict[int, Array] = {}
    time_dependent_effects = []
    for pull_names, channels, unit_slope, time_shapes in model.iter_detector_effects(detector_index):
        if not (fitted_indices := [index for index, name in enumerate(pull_names) if name in pull_columns]):
            continue
        slope = unit_slope * amplitudes[:, channels]
        columns = [pull_columns[pull_names[index]] for index in fitted_indices]
        if time_shapes is None:
            constant_effects.setdefault(columns[0], np.zeros(amplitudes.T.shape))[channels] += slope.T
        else:
            exposure = model.get_shaped_exposure(detector_index, channels, time_shapes[fitted_indices])
            time_dependent_effects.append(TimeDependentEffect(columns, slope, exposure))
    return constant_effects, time_dependent_effects
