"""The neural network for ln Y(Z, A, E), and its training on a table of yields."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.nuclear.nuclides import Target, get_charge, get_mass_number
from nuctl.yields.model.physics import ModelTable

PRESETS = ("default", "paper")
HIDDEN_UNIT_COUNTS = (22, 22)
TRAINING_STEP_COUNT = 100
MAX_DAMPING_TRIALS = 12
WEIGHT_DECAY = 1e-5
YIELD_FLOOR = 1e-7  # the loss treats smaller yields as upper limits
LOSS_EXPONENT = 0.4
CHARGE_WIDTH = 0.68


@dataclass(frozen=True)
class YieldNetwork:
    """A tanh network from the features of a nuclide and an energy to ln Y. Files store every field."""

    features: Array  # [nuclide, feature], at zero energy
    features_per_mev: Array
    envelope: Array  # [nuclide], added to the output
    hidden: Array  # the unit count of each hidden layer

    @classmethod
    def from_preset(cls, target: Target, preset: str) -> YieldNetwork:
        """Build the network. The inputs are Z, A and E for "paper", plus physics features for "default"."""
        if preset not in PRESETS:
            raise InputError(f"`preset` is '{preset}', but must be {' or '.join(PRESETS)}")
        charge, mass = get_charge(target.grid), get_mass_number(target.grid)
        asymmetry, energy = (mass - (target.mass - 2) / 2) / 20, np.full(len(mass), -1.0)
        if preset == "paper":
            features, envelope = [energy, (charge - target.charge / 2) / 8, asymmetry], 8 * energy
        else:
            charge_offset = charge - target.compute_ucd_charge(mass)
            parities = (-1.0) ** charge / 2, (-1.0) ** (mass - charge) / 2
            features = [energy, asymmetry, charge_offset / 2, 2 * abs(asymmetry) - 2, *parities]
            # The output is a residual from a Gaussian envelope, so unresolved tails still decrease.
            mass_tail = np.maximum(abs(asymmetry) - 1.3, 0)
            envelope = -((charge_offset / CHARGE_WIDTH) ** 2) / 2 - 8 * mass_tail**2 - 5
        features_per_mev = np.eye(len(features))[0] / 7
        return cls(np.column_stack(features), features_per_mev, envelope, np.array(HIDDEN_UNIT_COUNTS))

    @property
    def layer_shapes(self) -> list[tuple[int, int]]:
        """The shape of each layer's weight matrix, whose last row is the bias."""
        unit_counts = self.features.shape[1], *map(int, self.hidden), 1
        return [(input_count + 1, output_count) for input_count, output_count in pairwise(unit_counts)]

    @property
    def weight_count(self) -> int:
        return sum(rows * columns for rows, columns in self.layer_shapes)

    def draw_initial_weights(self, rng: np.random.Generator) -> Array:
        """Draw a flat weight vector with variance 1 / fan-in."""
        return np.concatenate([rng.normal(0, shape[0] ** -0.5, shape).ravel() for shape in self.layer_shapes])

    def compute_log_yields(self, weights: Array, energy_mev: Array) -> Array:
        """Compute ln Y [energy, nuclide], before the conservation laws are imposed."""
        return self.run_forward_pass(weights, energy_mev)[0]

    def run_forward_pass(self, weights: Array, energy_mev: Array) -> tuple[Array, Callable[[Array], Array]]:
        """Return ln Y [energy, nuclide], and a function that backpropagates its gradient to `weights`."""
        layers = self._split_layers(weights)
        activations, output = _propagate_forward(layers, self._build_inputs(energy_mev, weights.dtype))

        def backpropagate(gradient: Array) -> Array:
            layer_terms = _propagate_backward(layers, activations, gradient.reshape(1, -1))
            return np.concatenate([(inputs @ delta.T).ravel() for inputs, delta in layer_terms])

        return output.reshape(len(energy_mev), -1) + self.envelope.astype(weights.dtype), backpropagate

    def compute_jacobian(self, weights: Array, energy_mev: Array, rows: Array | slice = slice(None)) -> Array:
        """Compute the Jacobian [row, weight] of the selected `rows` of the flattened ln Y."""
        layers = self._split_layers(weights)
        activations, output = _propagate_forward(
            layers, self._build_inputs(energy_mev, weights.dtype)[:, rows]
        )
        jacobian, start = np.empty((len(weights), len(output)), weights.dtype), 0
        for inputs, delta in _propagate_backward(layers, activations, np.ones_like(output)[None]):
            block = jacobian[start : (start := start + len(inputs) * len(delta))]
            np.multiply(inputs[:, None], delta, out=block.reshape(len(inputs), len(delta), -1))
        return jacobian.T

    def _build_inputs(self, energy_mev: Array, dtype: np.dtype) -> Array:
        """Build the input matrix [feature, energy * nuclide], followed by a row of ones for the bias."""
        inputs = np.ones((self.features.shape[1] + 1, len(energy_mev), len(self.features)), dtype)
        inputs[:-1] = self.features.T[:, None] + np.outer(self.features_per_mev, energy_mev)[..., None]
        return inputs.reshape(len(inputs), -1)

    def _split_layers(self, weights: Array) -> list[Array]:
        """Split the flat `weights` into one matrix per layer."""
        shapes = self.layer_shapes
        chunks = np.split(weights, np.cumsum([rows * columns for rows, columns in shapes])[:-1])
        return [chunk.reshape(shape) for chunk, shape in zip(chunks, shapes, strict=True)]


def _propagate_forward(layers: list[Array], inputs: Array) -> tuple[list[Array], Array]:
    """Return the inputs [unit, row] of each layer, whose last unit is 1, and the network's output [row]."""
    activations = [inputs]
    for layer in layers[:-1]:
        outputs = np.empty((layer.shape[1] + 1, inputs.shape[1]), inputs.dtype)
        np.tanh(np.matmul(layer.T, activations[-1], out=outputs[:-1]), out=outputs[:-1])
        outputs[-1] = 1
        activations.append(outputs)
    return activations, layers[-1][:, 0] @ activations[-1]


def _propagate_backward(
    layers: list[Array], activations: list[Array], output_gradient: Array
) -> list[tuple[Array, Array]]:
    """Return each layer's inputs, and the gradient [unit, row] with respect to its pre-activations."""
    deltas = [output_gradient]
    for layer, inputs in zip(layers[:0:-1], activations[:0:-1], strict=True):
        delta = np.square(inputs[:-1])
        np.subtract(1, delta, out=delta)
        delta *= np.dot(layer[:-1], deltas[-1])
        deltas.append(delta)
    return list(zip(activations, deltas[::-1], strict=True))


def train_network(
    network: YieldNetwork, table: ModelTable, weights: Array, step_count: int
) -> Iterator[Array]:
    """Run `step_count` Levenberg-Marquardt steps from `weights`, and yield the weights after each.

    The loss is the squared difference of Y ** LOSS_EXPONENT. It weights the peaks most, remains sensitive to
    the tails, and is finite for the zeros of a Monte Carlo model.
    """
    min_derivative = YIELD_FLOOR**LOSS_EXPONENT / 20
    transformed_table = (table.value.ravel() + YIELD_FLOOR) ** LOSS_EXPONENT

    def compute_loss(weights: Array) -> tuple[float, Array, Array]:
        """Return the loss, the residuals, and their derivatives with respect to ln Y."""
        yields = np.exp(network.compute_log_yields(weights, table.energy_mev).ravel().clip(max=5))
        transformed = (yields + YIELD_FLOOR) ** LOSS_EXPONENT
        residuals = (transformed - transformed_table) / LOSS_EXPONENT
        derivatives = transformed * yields / (yields + YIELD_FLOOR)
        return float(residuals @ residuals + WEIGHT_DECAY * weights @ weights), residuals, derivatives

    damping, identity = 1.0, np.eye(len(weights))
    loss, residuals, derivatives = compute_loss(weights)
    for _ in range(step_count):
        rows = np.flatnonzero(derivatives > min_derivative)
        jacobian = network.compute_jacobian(weights.astype(np.float32), table.energy_mev, rows)
        jacobian *= derivatives[rows, None].astype(np.float32)
        hessian = (jacobian.T @ jacobian).astype(float)
        gradient = residuals[rows].astype(np.float32) @ jacobian + WEIGHT_DECAY * weights
        # The damping must exceed the float32 rounding error of the Hessian.
        damping = max(damping, 1e-7 * hessian.trace())
        for _ in range(MAX_DAMPING_TRIALS):
            step = cho_solve(cho_factor(hessian + (damping + WEIGHT_DECAY) * identity), gradient)
            trial_weights = weights - step
            if (trial := compute_loss(trial_weights))[0] < loss:
                weights, (loss, residuals, derivatives) = trial_weights, trial
                damping /= 3
                break
            damping *= 3
        yield weights
