"""The eigendecomposition of the decay equations, which solves the chains for any irradiation history."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from nuctl.arrays import Array
from nuctl.formats.endf6 import DecayMode, StateDecay
from nuctl.nuclear.decay_graph import DecayGraph, build_decay_graph
from nuctl.nuclear.decay_schemes import MAX_HALF_LIFE_S, DecaySchemes
from nuctl.nuclear.nuclides import encode_za_state
from nuctl.summation.irradiation import DAY_S, Irradiation

# Equal decay constants in one chain make the matrix defective, so they are separated by this fraction.
MIN_RATE_SEPARATION = 1e-3


@dataclass(frozen=True)
class DecayChains:
    """The radioactive fission products in topological order, and the eigenvectors of their activities."""

    schemes: DecaySchemes
    graph: DecayGraph
    index_by_state: dict[int, int]
    rate_per_day: Array  # [state]: the decay constant, which is also the eigenvalue of that index
    right_eigenvectors: sparse.csr_array  # [state, eigenmode]
    left_eigenvectors: sparse.csr_array  # [eigenmode, initial state]

    @property
    def states(self) -> Array:
        return np.array(list(self.index_by_state))

    @property
    def decays(self) -> list[StateDecay]:
        return [self.schemes.states[state] for state in self.index_by_state]

    def build_transfer_matrix(self, mode_factors: Array) -> sparse.csr_array:
        """Return the matrix [state, initial state] that scales each eigenmode by its `mode_factors`."""
        return self.right_eigenvectors @ sparse.diags_array(mode_factors) @ self.left_eigenvectors

    def build_activity_matrix(self, irradiation: Irradiation) -> sparse.csr_array:
        """Return the map from independent yields to activities per fission after `irradiation`."""
        return self.build_transfer_matrix(irradiation.compute_saturation(self.rate_per_day))

    def build_selection_matrix(self, states: Array) -> sparse.csr_array:
        """Return the 0/1 matrix from `states` to the states of the chains. Stable states get zero columns."""
        resolved_states = self.graph.resolve_isomers(states).tolist()
        rows = np.array([self.index_by_state.get(state, -1) for state in resolved_states], int)
        columns = np.flatnonzero(rows >= 0)
        shape = len(self.index_by_state), len(states)
        return sparse.csr_array((np.ones(len(columns)), (rows[columns], columns)), shape)

    def build_daughter_matrix(self, modes: Sequence[DecayMode]) -> sparse.csr_array:
        """Return the 0/1 matrix [state, decay mode] that selects the daughter of each of `modes`."""
        daughters = [encode_za_state(mode.daughter_za, mode.daughter_isomer) for mode in modes]
        return self.build_selection_matrix(np.array(daughters, int))


def solve_chains(schemes: DecaySchemes, initial_states: Array) -> DecayChains:
    """Diagonalize the decay equations of all radioactive states that `initial_states` lead to."""
    graph = build_decay_graph(schemes.name, schemes.states.values(), MAX_HALF_LIFE_S)
    parents_by_state = graph.sort_descendants(initial_states)
    index_by_state = {state: index for index, state in enumerate(parents_by_state)}
    rates = np.array([math.log(2) * DAY_S / schemes.states[state].half_life_s for state in index_by_state])
    branching = np.zeros((len(rates), len(rates)))  # [daughter, parent]
    for state, index in index_by_state.items():
        for parent, fraction in parents_by_state[state].items():
            branching[index, index_by_state[parent]] = fraction

    ancestor_masks = branching > 0
    for index, is_ancestor in enumerate(ancestor_masks):
        is_ancestor |= ancestor_masks[np.flatnonzero(is_ancestor)].any(axis=0)
        while (np.abs(rates[is_ancestor] / rates[index] - 1) < MIN_RATE_SEPARATION / 2).any():
            rates[index] *= 1 + MIN_RATE_SEPARATION
    order = range(len(rates))
    right_eigenvectors = _compute_eigenvectors(branching, rates, order)
    left_eigenvectors = _compute_eigenvectors(branching.T.copy(), rates, order[::-1]).T.tocsr()
    return DecayChains(schemes, graph, index_by_state, rates, right_eigenvectors, left_eigenvectors)


def _compute_eigenvectors(branching: Array, rates: Array, order: range) -> sparse.csr_array:
    """Apply Bateman's recursion in `order`: topological for right eigenvectors, and reversed for left."""
    vectors = np.eye(len(rates))
    for index in order:
        sources = np.flatnonzero(branching[index])
        inflow = branching[index, sources] @ vectors[sources]
        modes = np.flatnonzero(inflow)
        vectors[index, modes] = inflow[modes] * rates[index] / (rates[index] - rates[modes])
    return sparse.csr_array(vectors)
