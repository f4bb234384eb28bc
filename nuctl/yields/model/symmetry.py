"""Charge conservation, which requires complementary elements to have equal yields."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from nuctl.arrays import Array
from nuctl.nuclear.nuclides import Target, find_indices, get_charge
from nuctl.yields.model.groups import build_sum_matrix, tile_group_indices


class ChargeSymmetry:
    """Sets each pair of complementary elements to its geometric mean, then normalises to ΣY = 2.

    Each peak then sums to 1, and ΣZY equals the target's charge. Arrays are [energy * state, chain].
    """

    def __init__(self, target: Target, states: Array, energy_count: int) -> None:
        charges, element_indices = np.unique(get_charge(states), return_inverse=True)
        complement_indices = find_indices(target.charge - charges, charges)
        # An element at the edge of the grid has no complement on it; its yield is negligible.
        light_indices = np.flatnonzero(complement_indices > np.arange(len(charges)))
        light_selection = build_sum_matrix(light_indices, len(charges)).T
        heavy_selection = build_sum_matrix(complement_indices[light_indices], len(charges)).T
        self.pair_differences = sparse.kron(
            sparse.eye_array(energy_count, dtype=np.float32), light_selection - heavy_selection, format="csr"
        )
        self._pair_differences_transpose = self.pair_differences.T.tocsr()
        self._element_indices = tile_group_indices(element_indices, energy_count)
        self._energy_indices = np.repeat(np.arange(energy_count), len(charges))
        self.element_sums = build_sum_matrix(self._element_indices)
        self._energy_sums = build_sum_matrix(self._energy_indices)

    def symmetrize_yields(self, yields: Array) -> tuple[Array, Array, Callable[[Array, Array], Array]]:
        """Return the symmetric yields, the input's imbalance ln(light / heavy) by pair, and a backward pass.

        The backward pass maps gradients with respect to ln(symmetric yields) and to the imbalance onto the
        gradient with respect to ln(`yields`).
        """
        element_yields = self.element_sums @ yields
        imbalance = self.pair_differences @ np.log(element_yields)
        factor = np.exp(self._pair_differences_transpose @ imbalance / -2)
        factor *= (2 / (self._energy_sums @ (factor * element_yields))).take(self._energy_indices, axis=0)

        def backpropagate(gradient: Array, imbalance_gradient: Array) -> Array:
            element_gradient = self.element_sums @ gradient
            energy_gradient = (self._energy_sums @ element_gradient).take(self._energy_indices, axis=0)
            norm_gradient = energy_gradient * (factor * element_yields / 2)
            pair_gradient = (
                imbalance_gradient - self.pair_differences @ (element_gradient - norm_gradient) / 2
            )
            sum_gradient = (self._pair_differences_transpose @ pair_gradient - norm_gradient) / element_yields
            input_gradient = sum_gradient.take(self._element_indices, axis=0)
            input_gradient *= yields
            input_gradient += gradient
            return input_gradient

        return yields * factor.take(self._element_indices, axis=0), imbalance, backpropagate
