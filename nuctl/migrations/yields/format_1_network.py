"""The network of format 1.0, whose files store only its weights. Do not change it."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from nuctl.arrays import Array

HIDDEN_UNITS = 22  # in each of two tanh layers


@dataclass(frozen=True)
class FrozenNetwork:
    """A multilayer perceptron that maps a nuclide's features and an incident energy to ln Y."""

    features: Array  # [nuclide, feature], at zero energy
    features_per_mev: Array  # [feature]
    envelope: Array  # [nuclide], added to the output

    @classmethod
    def build(cls, charge: Array, mass: Array, target_charge: int, target_mass: int, preset: str) -> Self:
        """Build the features and the envelope of `preset` for the nuclides with `charge` and `mass`."""
        asymmetry, energy = (mass - (target_mass - 2) / 2) / 20, np.full(len(mass), -1.0)
        if preset == "paper":
            features, energy_index = [(charge - target_charge / 2) / 8, asymmetry, energy], 2
            envelope = 8 * energy
        else:
            charge_excess = charge - mass * target_charge / (target_mass + 1 - 3.3)
            parities = (-1.0) ** charge / 2, (-1.0) ** (mass - charge) / 2
            features, energy_index = (
                [asymmetry, energy, charge_excess / 2, 2 * abs(asymmetry) - 2, *parities],
                1,
            )
            envelope = -((charge_excess / 0.68) ** 2) / 2 - 8 * np.maximum(abs(asymmetry) - 1.3, 0) ** 2 - 5
        return cls(np.column_stack(features), np.eye(len(features))[energy_index] / 7, envelope)

    @property
    def weight_count(self) -> int:
        return (len(self.features_per_mev) + 1) * HIDDEN_UNITS + (HIDDEN_UNITS + 1) ** 2

    def compute_log_yields(self, weights: Array, energy_mev: float) -> Array:
        """Return ln Y by nuclide, before normalisation."""
        layers = self._split_layers(weights)
        return (self._compute_layer_inputs(layers, energy_mev)[-1] @ layers[-1])[:, 0] + self.envelope

    def compute_jacobian(self, weights: Array, energy_mev: float) -> Array:
        """Return the derivative of ln Y as [nuclide, weight]."""
        layers = self._split_layers(weights)
        layer_inputs = self._compute_layer_inputs(layers, energy_mev)
        gradient, blocks = np.ones((len(self.features), 1)), list[Array]()
        for layer, inputs in zip(layers[::-1], layer_inputs[::-1], strict=True):
            blocks.insert(0, (inputs[:, :, None] * gradient[:, None]).reshape(len(inputs), -1))
            gradient = gradient @ layer[:-1].T * (1 - inputs[:, :-1] ** 2)
        return np.hstack(blocks)

    def _split_layers(self, weights: Array) -> list[Array]:
        """Split `weights` into one matrix [input, unit] per layer, with the biases in the last row."""
        hidden = weights[: -HIDDEN_UNITS - 1].reshape(-1, HIDDEN_UNITS)
        return [*np.split(hidden, [len(self.features_per_mev) + 1]), weights[-HIDDEN_UNITS - 1 :, None]]

    def _compute_layer_inputs(self, layers: list[Array], energy_mev: float) -> list[Array]:
        """Return each layer's input [nuclide, input], with a last column of ones for the biases."""
        ones = np.ones(len(self.features))
        inputs = [np.column_stack([self.features + energy_mev * self.features_per_mev, ones])]
        for layer in layers[:-1]:
            inputs.append(np.column_stack([np.tanh(inputs[-1] @ layer), ones]))
        return inputs
