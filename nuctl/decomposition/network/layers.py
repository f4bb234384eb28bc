"""The paper's network as a Keras model. It trains a block of toys in parallel, each with separate weights.

The fission fractions are nearly collinear, and so are the spectra and the systematics, which would stall
Adam. The weights are therefore whitened: χ²/2 has unit curvature in their coordinates.
"""

from itertools import pairwise
from typing import Any

import numpy as np

from nuctl.arrays import Array
from nuctl.backend import keras, tf
from nuctl.decomposition.counts_term import CountsTerm
from nuctl.decomposition.likelihood import SPECTRA_BLOCK, SpectrumLikelihood
from nuctl.inference.likelihood import invert_information
from nuctl.inference.terms import NormalTerm


def to_tensor(values: Array) -> Any:
    """Convert `values` to a constant float32 tensor."""
    return tf.constant(values, tf.float32)


class Kernel(keras.layers.Layer):
    """Trainable layer with the yield of each isotope in each energy bin.

    The yields are whitened within each bin, and then across bins if a prior or a response couples them.
    """

    def __init__(self, spectra_shape: tuple[int, ...], information: Array, toy_count: int) -> None:
        super().__init__(name="kernel")
        self._isotope_count, bin_count = spectra_shape
        size = len(information)
        blocks = information.reshape(*spectra_shape, *spectra_shape)
        scale = np.diag(information).reshape(spectra_shape) ** -0.5
        eigenvalues, eigenvectors = np.linalg.eigh(np.einsum("ibjb,ib,jb->bij", blocks, scale, scale))
        bin_whitening = eigenvectors / np.sqrt(eigenvalues)[:, None] * scale.T[..., None]
        whitened_information = np.einsum(
            "bik,ibjc,cjl->kblc", bin_whitening, blocks, bin_whitening, optimize=True
        ).reshape(size, -1)
        self.whitening = np.einsum("bik,bc->ibkc", bin_whitening, np.eye(bin_count)).reshape(size, -1)
        self._couples_bins = not np.allclose(whitened_information, np.eye(size), atol=1e-3)
        if self._couples_bins:
            # The symmetric root keeps each coordinate localized in one bin, whose learning rate it uses.
            eigenvalues, eigenvectors = np.linalg.eigh(whitened_information)
            self.whitening = self.whitening @ (eigenvectors / np.sqrt(eigenvalues)) @ eigenvectors.T
            self._matrix = to_tensor(self.whitening)
        else:
            self._matrix = to_tensor(np.moveaxis(bin_whitening, 0, -1)[..., None])
        self.coordinates = self.add_weight(shape=(size, toy_count), initializer="zeros", name="coordinates")
        self.built = True

    def call(self, coordinates: Any) -> Any:
        """Convert whitened `coordinates` to offsets of the spectra, [isotope × bin, toy]."""
        if self._couples_bins:
            return self._matrix @ coordinates
        modes = tf.unstack(tf.reshape(coordinates, (self._isotope_count, -1, coordinates.shape[-1])))
        offsets = tf.add_n([self._matrix[:, index] * mode for index, mode in enumerate(modes)])
        return tf.reshape(offsets, coordinates.shape)


class SystematicPulls(keras.layers.Layer):
    """Trainable layer with the pulls. Each also shifts the spectra by their conditional best fit."""

    def __init__(self, information: Array, spectrum_size: int, toy_count: int) -> None:
        super().__init__(name="systematics")
        pull_rows = invert_information(information)[spectrum_size:]
        cholesky_factor = np.linalg.cholesky(pull_rows[:, spectrum_size:])
        spectrum_shifts = np.linalg.solve(cholesky_factor, pull_rows[:, :spectrum_size]).T
        self.whitening = np.vstack([spectrum_shifts, cholesky_factor])
        self._matrix = to_tensor(self.whitening)
        self.coordinates = self.add_weight(
            shape=(len(cholesky_factor), toy_count), initializer="zeros", name="coordinates"
        )
        self.built = True

    def call(self, coordinates: Any) -> Any:
        """Convert whitened `coordinates` to offsets of all parameters, [parameter, toy]."""
        return self._matrix @ coordinates


class Convolution(keras.layers.Layer):
    """Constant layer for one detector: `CountsTerm.compute_expected` in differentiable form.

    The response and the geometry turn the spectra into one filter per bin, one sample wide. Convolving a
    filter with the exposure gives a feature map of counts.
    """

    def __init__(self, term: CountsTerm, name: str, small_batches: bool) -> None:
        super().__init__(name=name, trainable=False)
        self._small_batches, self._isotope_count = small_batches, term.isotope_count
        block_sizes = [term.spectrum_size, len(term.constant_jacobian), len(term.mixing)]
        self._boundaries = np.cumsum([0, *block_sizes]).tolist()
        self._response = None if term.response is None else to_tensor(term.response)
        self._counts_per_fission = to_tensor(term.counts_per_fission[..., None])
        self._non_fission_counts = to_tensor(term.non_fission_counts[..., None])
        self._constant_jacobian = to_tensor(term.constant_jacobian.T)
        self._mixing = to_tensor(term.mixing)
        self._energy_basis = to_tensor(term.energy_basis)
        self._time_bases = [to_tensor(term.time_basis[patterns]) for patterns in term.pattern_slices]
        self.built = True

    def call(self, exposure: Any, term_parameters: Any) -> Any:
        """Return counts [bin, toy, sample] for `exposure` [channel, sample] and parameters [column, toy].

        With mini-batches the result is [sample, bin, toy], and excludes time-dependent systematics.
        """
        spectra, constant_pulls, time_dependent_pulls = (
            term_parameters[start:stop] for start, stop in pairwise(self._boundaries)
        )
        toy_count = term_parameters.shape[-1]
        spectra = tf.reshape(spectra, (self._isotope_count, -1, toy_count))
        spectra = spectra if self._response is None else self._response @ spectra
        filters = tf.reshape(self._counts_per_fission * spectra, (-1, *spectra.shape[1:]))
        filters = tf.concat([filters, tf.repeat(self._non_fission_counts, toy_count, axis=-1)], axis=0)
        if constant_pulls.shape[0]:
            filters += tf.reshape(self._constant_jacobian @ constant_pulls, filters.shape)
        if self._small_batches:
            # For a few samples, elementwise products compile to faster code than matrix products.
            channel_filters = enumerate(tf.unstack(filters))
            return tf.add_n([weights * exposure[index, :, None, None] for index, weights in channel_filters])
        # In this order of axes, both contractions and their gradients are plain matrix products.
        counts_shape = (*filters.shape[1:], exposure.shape[1])
        counts = tf.matmul(tf.reshape(filters, (filters.shape[0], -1)), exposure, transpose_a=True)
        if not self._time_bases:
            return tf.reshape(counts, counts_shape)
        amplitudes = tf.matmul(time_dependent_pulls, self._mixing, transpose_a=True)
        amplitudes = tf.split(amplitudes, [len(basis) for basis in self._time_bases], axis=1)
        time_profiles = tf.stack([*map(tf.matmul, amplitudes, self._time_bases, strict=True)])
        shifts = self._energy_basis @ tf.reshape(time_profiles, (len(self._time_bases), -1))
        return tf.reshape(counts, counts_shape) + tf.reshape(shifts, counts_shape)


class Dense(keras.layers.Layer):
    """Constant layer with the design matrix of a table or a prior."""

    def __init__(self, term: NormalTerm, name: str) -> None:
        super().__init__(name=name, trainable=False)
        design = np.eye(len(term.columns)) if term.design is None else term.design
        self._is_diagonal = np.count_nonzero(design) == np.count_nonzero(np.diag(design)) == max(design.shape)
        self._design = to_tensor(np.diag(design)[:, None] if self._is_diagonal else design)
        self.built = True

    def call(self, term_parameters: Any) -> Any:
        """Return the expected values [value, toy] for `term_parameters` [column, toy]."""
        return self._design * term_parameters if self._is_diagonal else self._design @ term_parameters


class Network(keras.Model):
    """Maps each detector's exposure [channel, sample] to the expected values of every likelihood term."""

    def __init__(
        self,
        likelihood: SpectrumLikelihood,
        expansion_point: Array,
        information: Array,
        toy_count: int,
        *,
        small_batches: bool = False,
    ) -> None:
        """Whiten with `information`. Zero weights correspond to the parameters `expansion_point`."""
        super().__init__(name="decomposition")
        block, spectra_slice = likelihood.layout[SPECTRA_BLOCK], likelihood.block_slices[SPECTRA_BLOCK]
        self.kernel = Kernel(block.shape, information[spectra_slice, spectra_slice], toy_count)
        self.systematics = SystematicPulls(information, block.size, toy_count) if likelihood.pulls else None
        self.heads = [
            Convolution(term, f"convolution_{index}", small_batches)
            if isinstance(term, CountsTerm)
            else Dense(term, f"normal_{index}")  # type: ignore[arg-type]
            for index, term in enumerate(likelihood.terms)
        ]
        self._columns = [term.columns.astype(np.int32) for term in likelihood.terms]
        self._expansion_point = to_tensor(expansion_point[:, None])
        whitening = np.pad(self.kernel.whitening, ((0, len(likelihood.pulls)), (0, 0)))
        whitening = np.hstack([whitening, self.systematics.whitening]) if self.systematics else whitening
        self.inverse_whitening = np.linalg.inv(whitening)
        self.built = True

    def call(self, exposures: list[Any]) -> list[Any]:
        """Return one tensor per term: the counts of a detector, or [value, toy] for a table or a prior."""
        parameters, remaining_exposures = self.compute_parameters(), iter(exposures)
        return [
            head(next(remaining_exposures), tf.gather(parameters, columns))
            if isinstance(head, Convolution)
            else head(tf.gather(parameters, columns))
            for head, columns in zip(self.heads, self._columns, strict=True)
        ]

    def compute_parameters(self) -> Any:
        """Return the spectra and pulls [parameter, toy] that correspond to the current weights."""
        coordinates = [weight.value for weight in self.trainable_weights]
        return self._expansion_point + self.compute_offsets(coordinates)

    def compute_offsets(self, coordinates: list[Any]) -> Any:
        """Convert the whitened `coordinates` of the trainable layers to offsets [parameter, toy]."""
        spectrum_offsets = self.kernel(coordinates[0])
        if not self.systematics:
            return spectrum_offsets
        padding = ((0, coordinates[1].shape[0]), (0, 0))
        return self.systematics(coordinates[1]) + tf.pad(spectrum_offsets, padding)
