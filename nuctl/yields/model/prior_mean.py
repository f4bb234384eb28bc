"""The prior mean: the physics model, shifted onto the libraries where they are more reliable.

A library's lowest-energy set, the reference set, rests on measurements. At that energy each product's
fraction of its mass chain takes the library's value and uncertainty. The physics model gives the energy
dependence.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nuctl.arrays import Array, build_interpolation_matrix
from nuctl.nuclear.nuclides import Target, find_indices, get_charge, get_ground_state
from nuctl.yields.model.energies import compute_knot_weights
from nuctl.yields.model.groups import sum_by_group
from nuctl.yields.model.multi_chance import extend_model

NEGLIGIBLE_YIELD = 1e-20
MAX_UNLISTED_YIELD = 1e-13  # of a product that a library does not list
MIN_RESOLVED_YIELD = 1e-5  # physics models, and networks trained on them, are unreliable below this
MIN_ISOMER_FRACTION = 1e-4
REFERENCE_RANGE_MEV = 2.0  # a set this close to the reference only repeats the library's systematics
MODEL_ERROR = 0.4  # of ln(fraction), if all libraries have zero weight
DAMPING_SCALE_MEV = 5.0
PERSISTENT_FRACTION = 0.3  # of the model's error at the reference energy that remains at high energy
MAX_STATISTICAL_SHIFT = 1.0  # of ln Y; a larger library-model difference is not a statistical model error


@dataclass(frozen=True)
class LibrarySets:
    """The libraries' independent yields. A set is one library at one energy."""

    name: Array
    energy_mev: Array
    spectrum: Array  # the name of a built-in spectrum, or ''
    weight: Array
    value: Array  # [set, state]
    uncertainty: Array

    @property
    def library_weights(self) -> dict[str, float]:
        """The largest set weight of each library, by name."""
        return {name: self.weight[self.name == name].max() for name in self.name}

    @property
    def is_reference(self) -> Array:
        """Mask of the sets that define the prior mean: the weighted sets at the lowest energy."""
        is_eligible = self.weight > 0 if self.weight.any() else self.weight == 0
        lowest_index = np.argmin(np.where(is_eligible, self.energy_mev, np.inf))
        tolerance_mev = 0.2 if self.spectrum[lowest_index] else 1e-6
        return is_eligible & (abs(self.energy_mev - self.energy_mev[lowest_index]) < tolerance_mev)

    @property
    def is_above_reference(self) -> Array:
        """Mask of the sets whose fractional yields enter the likelihood as data."""
        return self.energy_mev > self.energy_mev[self.is_reference].min() + REFERENCE_RANGE_MEV


class PriorMean:
    """The prior's mean yields at any energy. `model` maps energies in MeV to yields [energy, nuclide].

    Above `max_model_mev`, multi-chance fission replaces `model`.
    """

    def __init__(
        self,
        model: Callable[[Array], Array],
        sets: LibrarySets,
        target: Target,
        states: Array,
        knots_mev: Array,
        max_model_mev: float,
    ) -> None:
        self.model, self.sets, self.knots_mev = model, sets, knots_mev
        self.max_model_mev, self._target = max_model_mev, target
        self._charge_parity = (-1.0) ** get_charge(target.grid)
        self.nuclide_indices = find_indices(get_ground_state(states), target.grid)  # of each state
        self.mass_indices = target.mass_indices  # of each nuclide
        self.set_knot_weights = compute_knot_weights(sets.energy_mev, sets.spectrum, target, knots_mev)
        self.set_energy_mev = np.where(
            sets.spectrum == "", sets.energy_mev, self.set_knot_weights @ knots_mev
        )
        reference_weights = sets.is_reference * (sets.weight if sets.weight.any() else 1)
        self._reference_weights = reference_weights / reference_weights.sum()
        self.reference_knot_weights = self._reference_weights @ self.set_knot_weights

    def compute_uncertainty(self, group_indices: Array) -> Array:
        """Compute the uncertainty of ln Y by group of states, at most 1, from stated errors and scatter."""
        yields = sum_by_group(self.sets.value, group_indices)
        mean = self._reference_weights @ yields
        stated_variance = self._reference_weights @ sum_by_group(self.sets.uncertainty**2, group_indices)
        variance = stated_variance + self._reference_weights @ (yields - mean) ** 2
        relative_variance = np.where(
            stated_variance * mean > 0, variance / mean.clip(NEGLIGIBLE_YIELD) ** 2, np.inf
        )
        total_weight = sum(self.sets.library_weights.values())
        if not total_weight:
            return np.full(len(mean), MODEL_ERROR)
        return np.sqrt(np.log1p(relative_variance) / total_weight).clip(max=1)

    def compute_damping(self, energy_mev: Array) -> Array:
        """Compute an exponential in `energy_mev` that is 1 at the reference energy and decays to 0."""
        at_reference = self.reference_knot_weights @ np.exp(-self.knots_mev / DAMPING_SCALE_MEV)
        return np.exp(-energy_mev / DAMPING_SCALE_MEV) / at_reference

    def compute_persistence(self, energy_mev: Array) -> Array:
        """Compute the fraction of the reference-energy correction that remains at `energy_mev`."""
        return PERSISTENT_FRACTION + (1 - PERSISTENT_FRACTION) * self.compute_damping(energy_mev)

    def compute_isomer_fractions(self, energy_mev: Array) -> Array:
        """Compute each state's fraction of its nuclide's yield, as [energy, state]."""
        node_weights, node_mev = self._build_nodes()
        yields = node_weights @ self.sets.value
        # If one set lacks a nuclide, the other sets supply its isomeric ratio.
        yields = yields + 1e-9 * yields.sum(axis=0) + 1e-40
        fractions = _normalize_groups(yields, self.nuclide_indices).clip(MIN_ISOMER_FRACTION)
        fractions = _normalize_groups(fractions, self.nuclide_indices)
        return build_interpolation_matrix(energy_mev, node_mev) @ fractions

    def compute_mean(self, energy_mev: Array) -> tuple[Array, Array]:
        """Compute the mass yields [energy, mass] and each nuclide's fraction of its mass [energy, nuclide].

        The odd-even staggering is forced to be non-increasing in energy. In GEF it rises again at
        second-chance fission, which no data show.
        """
        all_mev = np.append(self.knots_mev, energy_mev)
        all_yields = extend_model(self._compute_shifted_model, self._target, self.max_model_mev, all_mev)
        knot_yields, yields = np.split(all_yields, [len(self.knots_mev)])
        even_excess = np.arctanh(knot_yields @ self._charge_parity / knot_yields.sum(axis=1))
        increase = np.interp(energy_mev, self.knots_mev, even_excess - np.minimum.accumulate(even_excess))
        damped_yields = yields * np.exp(-np.outer(increase, self._charge_parity))
        return sum_by_group(yields, self.mass_indices), _normalize_groups(damped_yields, self.mass_indices)

    @cached_property
    def _library_ratios(self) -> tuple[Array, Array]:
        """The library-to-model ratios of mass yields [node, mass] and of fractions [node, nuclide]."""
        node_weights, _ = self._build_nodes()
        model_at_knots = self.model(self.knots_mev.clip(max=self.max_model_mev)).clip(NEGLIGIBLE_YIELD)
        model_at_nodes = node_weights @ self.set_knot_weights @ model_at_knots
        library_at_nodes = sum_by_group(node_weights @ self.sets.value, self.nuclide_indices)
        library_at_nodes = np.where(
            library_at_nodes > 0, library_at_nodes, model_at_nodes.clip(max=MAX_UNLISTED_YIELD)
        ).clip(NEGLIGIBLE_YIELD)
        library_masses = sum_by_group(library_at_nodes, self.mass_indices)
        mass_ratios = library_masses / sum_by_group(model_at_nodes, self.mass_indices)
        return mass_ratios, library_at_nodes / model_at_nodes / mass_ratios[:, self.mass_indices]

    def _compute_shifted_model(self, energy_mev: Array) -> Array:
        """Compute the model's yields [energy, nuclide], multiplied by the library-to-model ratios."""
        (mass_ratios, fraction_ratios), (_, node_mev) = self._library_ratios, self._build_nodes()
        interpolation = build_interpolation_matrix(energy_mev, node_mev)

        def compute_correction(node_shifts: Array, model_yields: Array, persistence: Array) -> Array:
            """Interpolate the log ratios `node_shifts`, damping them with energy for resolved yields."""
            reliability = model_yields / (model_yields + MIN_RESOLVED_YIELD)
            clipped_shifts = node_shifts.clip(-MAX_STATISTICAL_SHIFT, MAX_STATISTICAL_SHIFT)
            damping_shifts = persistence[:, None] * clipped_shifts[0] - interpolation @ clipped_shifts
            shifts = interpolation @ node_shifts + reliability * damping_shifts
            if len(node_mev) == 1:  # a large shift no longer applies once the model resolves the yield
                decayed_fraction = (1 - self.compute_damping(energy_mev))[:, None].clip(0)
                shifts -= reliability * decayed_fraction * (node_shifts - clipped_shifts)
            return np.exp(shifts * self.sets.weight.any())

        yields = self.model(energy_mev).clip(NEGLIGIBLE_YIELD)
        mass_yields = sum_by_group(yields, self.mass_indices)
        yields *= compute_correction(np.log(fraction_ratios), yields, self.compute_persistence(energy_mev))
        mass_correction = compute_correction(np.log(mass_ratios), mass_yields, np.zeros_like(energy_mev))
        fractions = _normalize_groups(yields, self.mass_indices)
        return (mass_yields * mass_correction)[:, self.mass_indices] * fractions

    def _build_nodes(self) -> tuple[Array, Array]:
        """Return the interpolation nodes' set weights [node, set] and energies in MeV.

        Node 0 is the weighted mean of the reference sets; the rest are the first library's higher sets.
        """
        is_first_library = self.sets.name == self.sets.name[0]
        is_node = (
            self.sets.is_above_reference & is_first_library & (self.set_energy_mev <= self.knots_mev[-1])
        )
        node_weights = np.vstack([self._reference_weights, np.eye(len(is_node))[is_node]])
        return node_weights, node_weights @ self.set_energy_mev


def _normalize_groups(values: Array, group_indices: Array) -> Array:
    """Divide each column of `values` by the sum over its group."""
    return values / sum_by_group(values, group_indices)[:, group_indices]
