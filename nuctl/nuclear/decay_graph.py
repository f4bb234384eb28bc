"""The decay graph of the fission products, which the yield evaluation and the summation share.

For branching fractions B, cumulative yields are (I - B)^-1 times independent yields (the paper's Eq. 2).
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import numpy as np
from scipy import sparse

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats import endf6
from nuctl.formats.archives import read_documents
from nuctl.formats.tables import read_table
from nuctl.nuclear.columns import read_integer_column
from nuctl.nuclear.decay_schemes import BRANCHING_TOLERANCE, parse_product_decays
from nuctl.nuclear.neutron_emission import SHARED_EMISSION_SIGMA, complete_emission_sigma
from nuctl.nuclear.nuclides import (
    encode_za_state,
    find_indices,
    format_state_name,
    get_charge,
    get_ground_state,
    get_mass_number,
    is_natural_nuclide,
)
from nuctl.nuclear.tapes import EVALUATION_LIBRARY, get_packaged_tape

CUMULATIVE_HALF_LIFE_LIMIT_S = 1000 * 365.25 * 86400  # the libraries' convention for cumulative yields
MAX_CHAIN_LENGTH = 60
MAX_YIELD_WITHOUT_DECAY_DATA = 1e-4


@dataclass(frozen=True)
class YieldConversion:
    """Linear maps from the independent yields of `initial_states` to the yields of `states`."""

    initial_states: Array  # the states that fission produces, sorted
    states: Array  # those and all their descendants, sorted
    branching: sparse.csr_array  # [daughter, parent]
    cumulative_matrix: sparse.csr_array  # [state, initial state]

    @property
    def independent_matrix(self) -> sparse.csr_array:
        """The map to independent yields, as [state, initial state]."""
        identity = sparse.eye_array(len(self.states), format="csr")
        return identity[:, find_indices(self.initial_states, self.states)]

    @property
    def nuclide_inflow_matrix(self) -> sparse.csr_array:
        """`cumulative_matrix` without isomeric transitions, so that one nuclide's rows can be summed."""
        edges = self.branching.tocoo()
        is_isomeric = get_ground_state(self.states[edges.row]) == get_ground_state(self.states[edges.col])
        between_nuclides = sparse.csr_array((edges.data * ~is_isomeric, edges.coords), shape=edges.shape)
        return self.independent_matrix + between_nuclides @ self.cumulative_matrix

    @property
    def is_stable(self) -> Array:
        """The mask of the `states` that have no daughter."""
        return self.branching.sum(axis=0) == 0

    @property
    def delayed_neutrons(self) -> Array:
        """The number of delayed neutrons per unit yield of each of `initial_states`."""
        edges = self.branching.tocoo()
        neutron_count = _count_neutrons(self.states[edges.col], self.states[edges.row])
        return np.bincount(edges.col, edges.data * neutron_count, len(self.states)) @ self.cumulative_matrix


@dataclass(frozen=True)
class DecayGraph:
    """An edge list with one row for each decay branch. The rows of a stable state have a fraction of 0."""

    name: str
    parent: Array
    daughter: Array
    fraction: Array
    fraction_sigma: Array | None = None  # as stated; 0 for a branch without one

    def resolve_isomers(self, states: Array) -> Array:
        """Return `states`, with each isomer that the graph lacks replaced by its ground state."""
        return np.where(np.isin(states, self.parent), states, get_ground_state(states))

    @cached_property
    def _edges(self) -> tuple[Array, Array, Array]:
        """The parent, resolved daughter and fraction of each branch with a positive fraction."""
        is_open = self.fraction > 0
        return self.parent[is_open], self.resolve_isomers(self.daughter[is_open]), self.fraction[is_open]

    def sort_descendants(self, initial_states: Array) -> dict[int, dict[int, float]]:
        """Return the radioactive states that `initial_states` lead to, in topological order.

        Each maps to the branching fraction from each of its parents. Raises InputError for a cycle.
        """
        branches: dict[int, list[tuple[int, float]]] = {}
        for parent, daughter, fraction in zip(*(column.tolist() for column in self._edges), strict=True):
            branches.setdefault(parent, []).append((daughter, fraction))
        queue = sorted(set(self.resolve_isomers(initial_states).tolist()) & branches.keys())
        parents: dict[int, dict[int, float]] = {state: {} for state in queue}
        for state in queue:  # breadth first: the loop appends to the queue
            for daughter, fraction in branches[state]:
                if daughter in branches:
                    if daughter not in parents:
                        queue.append(daughter)
                    fraction_by_parent = parents.setdefault(daughter, {})
                    fraction_by_parent[state] = fraction_by_parent.get(state, 0) + fraction
        try:
            return {state: parents[state] for state in TopologicalSorter(parents).static_order()}
        except CycleError as error:
            state_name = format_state_name(error.args[1][0])
            raise InputError(f"{self.name}: the decays that lead to {state_name} form a cycle") from error

    def build_conversion(self, initial_states: Array) -> YieldConversion:
        """Sum the Neumann series of (I - B)^-1 for the sorted `initial_states`."""
        unlisted_isomers = initial_states[self.resolve_isomers(initial_states) != initial_states]
        isomeric_edges = unlisted_isomers, get_ground_state(unlisted_isomers), np.ones(len(unlisted_isomers))
        parent, daughter, fraction = map(np.concatenate, zip(self._edges, isomeric_edges, strict=True))

        states = np.unique(np.concatenate([initial_states, parent, daughter]))
        coordinates = find_indices(daughter, states), find_indices(parent, states)
        branching = sparse.csr_array((fraction, coordinates), shape=(len(states), len(states)))
        generation = sparse.eye_array(len(states), format="csr")[:, find_indices(initial_states, states)]
        cumulative = generation
        for _ in range(MAX_CHAIN_LENGTH):
            generation = branching @ generation
            cumulative = cumulative + generation
        if generation.nnz:
            self.sort_descendants(initial_states)  # raises the more specific error if there is a cycle
            raise InputError(f"{self.name}: a decay chain exceeds the limit of {MAX_CHAIN_LENGTH} steps")
        reachable = np.flatnonzero(cumulative.sum(axis=1))
        return YieldConversion(
            initial_states, states[reachable], branching[reachable][:, reachable], cumulative[reachable]
        )

    def compute_delayed_neutron_sigma(self, conversion: YieldConversion, independent: Array) -> Array:
        """Return the absolute error of the delayed neutrons per fission from the emission probabilities.

        `independent` holds the yields of the initial states as [..., state], and the result has shape [...].
        """
        parent_indices = find_indices(self.parent, conversion.states)
        neutron_count = _count_neutrons(self.parent, self.daughter) * (parent_indices >= 0)
        sensitivity = (independent @ conversion.cumulative_matrix.T)[..., parent_indices] * neutron_count
        stated_sigma = np.zeros_like(self.fraction) if self.fraction_sigma is None else self.fraction_sigma
        sigma = complete_emission_sigma(self.fraction, stated_sigma)
        shared_sigma = SHARED_EMISSION_SIGMA * sensitivity @ self.fraction
        return np.hypot(np.linalg.norm(sensitivity * sigma, axis=-1), shared_sigma)

    def check_completeness(self, conversion: YieldConversion, independent: Array) -> None:
        """Raise InputError if a radioactive product with a significant yield has no decay data.

        Such a product would be treated as stable. `independent` holds the yields of the initial states.
        """
        cumulative = conversion.cumulative_matrix @ independent
        is_missing = ~np.isin(get_ground_state(conversion.states), self.parent)
        is_missing[is_missing] = [
            not is_natural_nuclide(int(state)) for state in conversion.states[is_missing]
        ]
        missing_yields = cumulative * is_missing
        if missing_yields.max() > MAX_YIELD_WITHOUT_DECAY_DATA:
            state_name = format_state_name(conversion.states[missing_yields.argmax()])
            raise InputError(
                f"{self.name}: has no decay data for {state_name}, whose cumulative yield is "
                f"{missing_yields.max():.2g} (the limit is {MAX_YIELD_WITHOUT_DECAY_DATA:g}); "
                "use decay data that include it"
            )


def _count_neutrons(parent: Array, daughter: Array) -> Array:
    """Return the number of neutrons that each decay from `parent` to `daughter` emits."""
    mass_loss = get_mass_number(parent) - get_mass_number(daughter)
    return mass_loss * (get_charge(daughter) >= get_charge(parent))


def read_decay_graph(path: Path | None) -> DecayGraph:
    """Read the graph for cumulative yields from a tape or a table of branches. None means JEFF-4.0."""
    documents = read_documents(path or get_packaged_tape("decay"))
    name = str(path or EVALUATION_LIBRARY)
    if path and not any(endf6.is_endf(text) for _, text in documents):
        return _build_graph_from_branches(name, _read_branch_table(path), CUMULATIVE_HALF_LIFE_LIMIT_S)
    decays = (decay for _, decay in parse_product_decays(documents))
    return build_decay_graph(name, decays, CUMULATIVE_HALF_LIFE_LIMIT_S)


def build_decay_graph(name: str, decays: Iterable[endf6.StateDecay], half_life_limit_s: float) -> DecayGraph:
    """Build the graph of `decays`. States with a half-life of at least `half_life_limit_s` are stable."""
    branches: list[tuple[float, ...]] = []
    for decay in decays:
        parent = decay.za, decay.isomer, decay.half_life_s
        branches += [
            (*parent, mode.daughter_za, mode.daughter_isomer, mode.fraction, mode.fraction_sigma)
            for mode in decay.modes
        ] or [(decay.za, decay.isomer, math.inf, 0, 0, 0.0, 0.0)]
    return _build_graph_from_branches(name, np.array(branches), half_life_limit_s)


def _build_graph_from_branches(name: str, branches: Array, half_life_limit_s: float) -> DecayGraph:
    """Build the graph from rows of ZA, isomer, half-life in s, daughter ZA and isomer, fraction and error."""
    if not branches.size:
        raise InputError(f"{name}: contains no decay data (MF8 MT457) of fission products")
    za, isomer, half_life_s, daughter_za, daughter_isomer, fraction, fraction_sigma = branches.T
    parent = encode_za_state(za, isomer).astype(int)
    # ENDF/B gives a half-life of zero to nuclides that are effectively stable.
    is_radioactive = (half_life_s > 0) & (half_life_s < half_life_limit_s)
    radioactive_states, state_indices = np.unique(parent[is_radioactive], return_inverse=True)
    totals = np.bincount(state_indices, fraction[is_radioactive], minlength=len(radioactive_states))
    if (invalid_indices := np.flatnonzero(abs(totals - 1) > BRANCHING_TOLERANCE)).size:
        index = invalid_indices[0]
        raise InputError(
            f"{name}: the branching fractions of {format_state_name(radioactive_states[index])} sum to "
            f"{totals[index]:.4g}, but must sum to 1"
        )
    daughter = encode_za_state(daughter_za, daughter_isomer).astype(int)
    return DecayGraph(name, parent, daughter, fraction * is_radioactive, fraction_sigma)


def _read_branch_table(path: Path) -> Array:
    """Read a table of decay branches as the rows that `_build_graph_from_branches` takes."""
    state_columns = ("Z", "A", "isomer", "daughter_Z", "daughter_A", "daughter_isomer")
    table = read_table(path, (*state_columns, "half_life_s", "branching"))
    is_stable = np.isin(np.char.lower(table.parse_strings("half_life_s")), ["inf", "infinity", "stable"])
    half_life_s = np.full(len(table), math.inf)
    half_life_s[~is_stable] = table.select_rows(~is_stable).numbers("half_life_s")
    table.validate_rows(half_life_s >= 0, lambda row: f"half_life_s is negative ({half_life_s[row]:g})")
    charge, mass = (read_integer_column(table, column, 999) for column in ("Z", "A"))
    daughter_charge, daughter_mass = (
        read_integer_column(table, column, 999, blank=0) for column in ("daughter_Z", "daughter_A")
    )
    isomer, daughter_isomer = (
        read_integer_column(table, column, 9, blank=0) for column in ("isomer", "daughter_isomer")
    )
    fraction = table.numbers("branching", blank=0)
    table.validate_rows(
        (fraction >= 0) & (fraction < 1.001),
        lambda row: f"branching is {fraction[row]:g}, but must be between 0 and 1",
    )
    table.validate_rows(
        (daughter_charge * daughter_mass > 0) | (fraction == 0),
        lambda _: "branching is positive, but daughter_Z or daughter_A is missing",
    )
    za, daughter_za = 1000 * charge + mass, 1000 * daughter_charge + daughter_mass
    return np.column_stack([za, isomer, half_life_s, daughter_za, daughter_isomer, fraction, 0 * fraction])
