"""Training of the network with Adam, one block of toys at a time, in one TensorFlow graph."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from nuctl.arrays import Array
from nuctl.backend import keras, tf, use_single_precision
from nuctl.decomposition.counts_term import CountsTerm
from nuctl.decomposition.deviance import compute_count_gradient
from nuctl.decomposition.likelihood import SpectrumLikelihood
from nuctl.decomposition.network.layers import Network, to_tensor
from nuctl.decomposition.network.schedule import Schedule, compute_rate_decay
from nuctl.inference.likelihood import FitBatch, TermValues
from nuctl.inference.newton import NewtonFitter

# Full-batch training continues for up to this many schedule lengths while any fit is unconverged.
MAX_ROUNDS = 8
# A step is usually under a tenth of the previous one, so the first round stops at this many tolerances.
FIRST_ROUND_TOLERANCE_FACTOR = 10


class Trainer:
    """Traces the training loop once, for blocks of `block_size` toys."""

    @use_single_precision()
    def __init__(
        self, fitter: NewtonFitter[SpectrumLikelihood], schedule: Schedule, block_size: int, *, use_xla: bool
    ) -> None:
        """Take the likelihood, the whitening and the convergence test from `fitter`."""
        self.fitter, self.schedule, self.block_size = fitter, schedule, block_size
        self.likelihood = likelihood = fitter.likelihood.float32
        self.network = Network(
            fitter.likelihood,
            fitter.expansion_point,
            fitter.information,
            block_size,
            small_batches=bool(schedule.batch_size),
        )

        # Adam's epsilon is the gradient of a typical bin whose spectra are twice too high. Farther from the
        # minimum, Adam bounds the step. Nearer to it, the step is proportional to the gradient, so training
        # converges to the exact minimum.
        spectra_offset = likelihood.pack_spectra(likelihood.extract_spectra(fitter.expansion_point))
        chi2_contributions = spectra_offset * (fitter.information @ spectra_offset)
        chi2_by_bin = likelihood.extract_spectra(chi2_contributions).sum(axis=0)
        self.epsilon = max(float(np.sqrt(np.median(abs(chi2_by_bin)))), 30.0)
        # The whitened full-batch gradient points at the minimum, so momentum would only overshoot.
        beta_1, beta_2 = (0.9, 0.999) if schedule.batch_size else (0.0, 0.3)
        self.optimizer = keras.optimizers.Adam(beta_1=beta_1, beta_2=beta_2, epsilon=self.epsilon)
        self.optimizer.build(self.network.trainable_weights)

        self._count_terms = [term for term in likelihood.terms if isinstance(term, CountsTerm)]
        sample_count = max((term.observed.shape[1] for term in self._count_terms), default=1)
        self._batch_count = -(-sample_count // (schedule.batch_size or sample_count))
        traced_loop = tf.function(self._run_steps, jit_compile=use_xla, autograph=False)
        # A concrete function skips the trace lookup, which halves the call overhead.
        self._run_traced_steps = traced_loop.get_concrete_function(
            [tf.TensorSpec(np.insert(term.observed.shape, 1, block_size)) for term in likelihood.terms],
            tf.TensorSpec((likelihood.parameter_count, block_size)),
            tf.TensorSpec((likelihood.bin_count, block_size)),
            tf.TensorSpec((likelihood.parameter_count,)),
            tf.TensorSpec((2,), tf.int32),
        )

    @np.errstate(all="ignore")
    def fit_batch(self, observed: TermValues, initial_parameters: Array) -> FitBatch:
        """Fit `block_size` toys, from `initial_parameters` [parameter] or [toy, parameter]."""
        is_full_batch = not self.schedule.batch_size
        checkpoints = self.schedule.epochs * np.arange(1, (MAX_ROUNDS if is_full_batch else 1) + 1)
        for parameters in self.iter_checkpoints(
            observed, initial_parameters, checkpoints.tolist(), stop_early=is_full_batch
        ):
            # The convergence test is independent of the network: the length of one Newton step.
            chi2, gradient = self.likelihood.compute_chi2_and_gradient(observed, parameters)
            relative_steps = abs(self.fitter.compute_step(gradient)) / self.fitter.tolerance
            if not (relative_steps >= 1).any():
                break
        return FitBatch(parameters, chi2, (relative_steps < 1).all(axis=1) & np.isfinite(chi2))

    def fit_dataset(self, observed: TermValues, initial_parameters: Array) -> FitBatch:
        """Fit a single dataset, by replicating `observed` to the traced block size."""
        replicated = [np.repeat(values.astype(np.float32), self.block_size, axis=0) for values in observed]
        return self.fit_batch(replicated, initial_parameters).select_toys(slice(1))

    def iter_checkpoints(
        self,
        observed: TermValues,
        initial_parameters: Array,
        checkpoints: Sequence[int],
        *,
        rates: Array | None = None,
        stop_early: bool = False,
    ) -> Iterator[Array]:
        """Train, and yield the parameters [toy, parameter] at each epoch in `checkpoints`.

        `rates` [toy, bin] override the schedule's. With `stop_early`, a round ends on a small enough step.
        """
        rates = np.broadcast_to(
            self.schedule.rates if rates is None else rates, (self.block_size, self.likelihood.bin_count)
        )
        offsets = np.broadcast_to(
            initial_parameters - self.fitter.expansion_point,
            (self.block_size, self.likelihood.parameter_count),
        )
        inputs = (
            [to_tensor(values.swapaxes(0, 1)) for values in observed],
            to_tensor(self.network.inverse_whitening @ offsets.T),
            to_tensor(self.epsilon * rates.T),
        )
        for start_epoch, stop_epoch in pairwise([0, *checkpoints]):
            tolerance_factor = 1 if start_epoch else FIRST_ROUND_TOLERANCE_FACTOR
            stop_threshold = to_tensor(self.fitter.tolerance * stop_early * tolerance_factor)
            step_range = [start_epoch * self._batch_count, stop_epoch * self._batch_count]
            yield self._run_traced_steps(*inputs, stop_threshold, tf.constant(step_range, tf.int32)).numpy()

    def _split_batches(self, values: Any) -> Any:
        """Split `values` [..., sample] into zero-padded [batch, ...], in the network's output layout."""
        if not self.schedule.batch_size:
            return values[None]
        values = tf.transpose(values, np.roll(range(len(values.shape)), 1))
        # A fixed permutation spreads the fuel cycle evenly over the batches.
        sample_count = values.shape[0]
        values = tf.gather(values, np.random.default_rng(0).permutation(sample_count))
        values = tf.pad(values, [(0, -sample_count % self._batch_count)] + [(0, 0)] * (len(values.shape) - 1))
        return tf.reshape(values, (self._batch_count, -1, *values.shape[1:]))

    def _reset_state(self, should_reset: Any, initial_coordinates: Any) -> None:
        """Initialize the weights and zero the optimizer's variables, if the tensor `should_reset` is true."""
        weights = self.network.trainable_weights
        initial_weights = tf.split(initial_coordinates, [weight.shape[0] for weight in weights])
        for variable, initial_value in (
            *zip(weights, initial_weights, strict=True),
            *((variable, 0) for variable in self.optimizer.variables),
        ):
            reset_value = initial_value + tf.zeros_like(variable.value)
            variable.assign(tf.where(should_reset, reset_value, variable.value))

    @use_single_precision()
    def _run_steps(
        self, observed: list[Any], initial_coordinates: Any, rates: Any, stop_threshold: Any, step_range: Any
    ) -> Any:
        """Run the Adam steps in `step_range`, and return the parameters [toy, parameter].

        The toys are on the second axis of each input, as in the network.
        """
        network, optimizer, batch_count = self.network, self.optimizer, self._batch_count
        weights, terms = network.trainable_weights, self.likelihood.terms
        exposures = [self._split_batches(to_tensor(term.exposure)) for term in self._count_terms]
        if self.schedule.batch_size:
            exposures = [tf.linalg.matrix_transpose(exposure) for exposure in exposures]
        variance_floors = {
            term: self._split_batches(to_tensor(term.variance_floor[:, None])) + 1e-30
            for term in self._count_terms
        }
        observed = [
            self._split_batches(values) if isinstance(term, CountsTerm) else values
            for term, values in zip(terms, observed, strict=True)
        ]
        self._reset_state(step_range[0] == 0, initial_coordinates)
        # The pulls belong to no bin, so they use the mean learning rate.
        layer_rates = [tf.tile(rates, (self.likelihood.isotope_count, 1)), tf.reduce_mean(rates, axis=0)]

        def compute_output_gradient(term: Any, term_observed: Any, expected: Any, batch_index: Any) -> Any:
            if not isinstance(term, CountsTerm):  # divided among the batches, to count once per epoch
                return (expected - term_observed) / batch_count
            variance = tf.maximum(expected, variance_floors[term][batch_index])
            return compute_count_gradient(
                term_observed[batch_index], expected, variance, pearson=term.pearson
            )

        def apply_step(step_index: Any, _: Any) -> tuple[Any, Any]:
            batch_index = step_index % batch_count if batch_count > 1 else 0
            with tf.GradientTape() as tape:
                # Keras requires an input tensor, so a fit of tables alone passes a placeholder.
                expected = network([exposure[batch_index] for exposure in exposures] or [stop_threshold])
            output_gradients = [
                compute_output_gradient(*term_inputs, batch_index)
                for term_inputs in zip(terms, observed, expected, strict=True)
            ]
            gradients = tape.gradient(
                expected, [weight.value for weight in weights], output_gradients=output_gradients
            )
            epoch = tf.cast(step_index // batch_count, tf.float32)
            rate_factor = compute_rate_decay(epoch, self.schedule.halving_epochs)
            if not self.schedule.batch_size:
                # Keras adds epsilon before it corrects the second moment, which shortens the first steps.
                rate_factor *= tf.math.rsqrt(1 - optimizer.beta_2 ** tf.cast(step_index + 1, tf.float32))
            for gradient, weight, rate in zip(gradients, weights, layer_rates, strict=False):
                optimizer.update_step(gradient, weight, rate * rate_factor)
            optimizer.iterations.assign_add(1)
            if self.schedule.batch_size:
                return step_index + 1, tf.constant(True)
            newton_steps = network.compute_offsets(gradients)
            return step_index + 1, tf.reduce_any(tf.abs(newton_steps) >= stop_threshold[:, None])

        tf.while_loop(
            lambda step_index, is_unconverged: (step_index < step_range[1]) & is_unconverged,
            apply_step,
            (step_range[0], tf.constant(True)),
        )
        return tf.transpose(network.compute_parameters())
