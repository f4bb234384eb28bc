"""The linear discrepancy model, which represents the error of the physics model.

A small network cannot represent local errors such as one high mass chain or one low nuclide. So ln Y gets
linear terms with zero-mean weights. Each term is a product basis times an energy basis. The prior widths
here are defaults, which the fit updates from the data.
"""

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from scipy import sparse
from scipy.ndimage import gaussian_filter1d

from nuctl.arrays import Array
from nuctl.nuclear.nuclides import MAX_ENERGY_MEV, Target, get_charge, get_isomer
from nuctl.yields.model.groups import (
    build_sum_matrix,
    compute_decades_below_peak,
    sum_by_group,
    tile_group_indices,
)
from nuctl.yields.model.prior_mean import PriorMean

# Libraries differ by more than their stated uncertainties, so these are added in quadrature.
UNSTATED_ERROR = 0.1  # at the peaks; it grows for smaller yields
UNSTATED_ISOMER_ERROR = 0.45
# The fit may increase the widths of these terms, but not decrease them.
LIBRARY_TERM_NAMES = "library's shares", "library's isomeric ratios"
BRIDGE_TERM_NAME = "mass curve, between library sets"
MIN_COMMON_YIELD = 1e-3
GAUSSIAN_BASIS_CUTOFF = 0.01
BRIDGE_TOLERANCE = 0.03  # the standard deviation of a bridge at a library set; it merges duplicate sets
MAX_BRIDGE_SD = 1.1  # its value midway between thermal energy and 14 MeV; it saturates farther from a set
MAX_FLANK_DECADES = 1.5
# The default prior standard deviation of each weight, by term. A library cannot determine the one between its
# sets, so benchmarks/yields_calibration.py sets that on held-out targets.
TERM_WIDTHS = {
    LIBRARY_TERM_NAMES[0]: 1.0,
    "mass curve": 0.08,
    "mass curve, change": 0.04,
    "mirrored mass curve": 0.05,
    BRIDGE_TERM_NAME: 0.41,
    "neutron emission of each peak": 0.2,
    "single masses": 0.05,
    "single masses, change": 0.02,
    "charge polarisation": 0.08,
    "charge polarisation, change": 0.15,
    "charge polarisation of all masses": 0.2,
    "charge width, change": 0.04,
    "staggering, change": 0.04,
    "single products, change": 0.15,
    LIBRARY_TERM_NAMES[1]: 1.0,
    "isomeric ratios, change": 0.4,
}


class YieldFactor(IntEnum):
    """The three factors whose product is the yield of a state."""

    MASS_YIELD = 0
    NUCLIDE_FRACTION = 1  # of the mass chain
    ISOMER_FRACTION = 2  # of the nuclide


@dataclass(frozen=True)
class DiscrepancyTerm:
    """Adds `scale * (energy_basis @ weights @ product_basis.T)[:, group_indices]` to a factor's logarithm."""

    name: str  # stored in posterior files
    yield_factor: YieldFactor
    group_indices: Array
    scale: Array
    product_basis: Array | sparse.csr_array
    energy_basis: Array

    @property
    def weight_count(self) -> int:
        return self.energy_basis.shape[1] * self.product_basis.shape[1]

    def build_matrices(self) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Build `expansion` and `basis`, such that `expansion @ basis @ weights` is the flattened term."""
        energy_count, group_count = len(self.energy_basis), self.product_basis.shape[0]
        tiled_indices = tile_group_indices(self.group_indices, energy_count, group_count)
        expansion = build_sum_matrix(tiled_indices, energy_count * group_count).T
        scale = np.broadcast_to(self.scale, (energy_count, len(self.group_indices))).ravel()
        expansion = sparse.diags_array(scale) @ expansion
        product_map = sparse.kron(sparse.eye_array(energy_count), self.product_basis, format="csr")
        identity = sparse.eye_array(self.product_basis.shape[1])
        energy_map = sparse.kron(sparse.coo_array(self.energy_basis), identity, format="csr")
        # Both factorisations are exact. Choose the one with fewer non-zero elements.
        factorizations = (expansion @ product_map, energy_map), (expansion, product_map @ energy_map)
        return min(factorizations, key=lambda matrices: sum(matrix.nnz for matrix in matrices))


def build_discrepancy_terms(
    target: Target, states: Array, prior_mean: PriorMean, energy_mev: Array
) -> dict[str, DiscrepancyTerm]:
    """Build the terms by name. The meaning and order of the weights do not depend on `energy_mev`."""
    mass_yields, fractions = prior_mean.compute_mean(energy_mev)
    mass_indices, charge = prior_mean.mass_indices, get_charge(target.grid)
    mass_decades = compute_decades_below_peak(mass_yields)
    knot_mass_yields, knot_fractions = prior_mean.compute_mean(prior_mean.knots_mev)
    knot_yields = knot_mass_yields[:, mass_indices] * knot_fractions
    is_common = knot_yields.max(axis=0) > MIN_COMMON_YIELD
    nuclide_decades = compute_decades_below_peak(prior_mean.reference_knot_weights @ knot_yields)

    def subtract_chain_mean(values: Array) -> Array:
        """Subtract the yield-weighted mean over each mass chain from `values` [nuclide]."""
        return values - sum_by_group(fractions * values, mass_indices)[:, mass_indices]

    def build_walk_basis(count: int, at_mev: Array = energy_mev) -> Array:
        return _build_random_walk_basis(at_mev, count, prior_mean.max_model_mev)

    def build_change_basis(count: int) -> Array:
        """Build a random walk with `count` cosines, offset to be zero at the reference energy."""
        at_reference = prior_mean.reference_knot_weights @ build_walk_basis(count, prior_mean.knots_mev)
        return build_walk_basis(count) - at_reference

    def build_bridge_basis(count: int) -> Array:
        """Build a random walk with `count` cosines, conditioned to be zero at every library set."""
        set_weights = prior_mean.set_knot_weights[prior_mean.sets.weight > 0]
        at_knots = build_walk_basis(count, prior_mean.knots_mev)
        at_sets = (set_weights - prior_mean.reference_knot_weights) @ at_knots
        covariance = at_sets @ at_sets.T + BRIDGE_TOLERANCE**2 * np.eye(len(at_sets))
        basis = build_change_basis(count)
        basis -= basis @ at_sets.T @ np.linalg.solve(covariance, at_sets)
        return basis / (np.linalg.norm(basis, axis=1, keepdims=True) / MAX_BRIDGE_SD).clip(1)

    def build_mass_term(name: str, *arrays: Array) -> DiscrepancyTerm:
        return DiscrepancyTerm(name, YieldFactor.MASS_YIELD, np.arange(len(target.masses)), *arrays)

    def build_charge_term(name: str, *arrays: Array) -> DiscrepancyTerm:
        return DiscrepancyTerm(name, YieldFactor.NUCLIDE_FRACTION, mass_indices, *arrays)

    def build_nuclide_term(name: str, *arrays: Array) -> DiscrepancyTerm:
        return DiscrepancyTerm(name, YieldFactor.NUCLIDE_FRACTION, np.arange(len(charge)), *arrays)

    def build_isomer_term(name: str, *arrays: Array) -> DiscrepancyTerm:
        return DiscrepancyTerm(name, YieldFactor.ISOMER_FRACTION, np.arange(len(states)), *arrays)

    # Energy bases with a single column.
    constant = np.ones((len(energy_mev), 1))
    saturating = 1 - prior_mean.compute_damping(energy_mev)[:, None]

    # Pairs of a scale and a product basis, first for mass yields.
    smooth_masses = 1 + 0.5 * mass_decades, _build_gaussian_basis(4, target.masses)
    mirrored_basis = _build_gaussian_basis(5, abs(target.masses - (target.mass - 2) / 2))
    mirrored_masses = 0.2 + mass_decades, mirrored_basis
    flank_masses = 0.2 + mass_decades.clip(max=MAX_FLANK_DECADES), mirrored_basis
    # The emission of more neutrons shifts a peak, which is how the prompt multiplicity is best corrected.
    mass_slope = gaussian_filter1d(np.log(mass_yields.clip(1e-12)), 1.5, order=1, mode="nearest")
    shifted_masses = mass_slope.clip(-1, 1), np.eye(2)[(target.masses > target.mass / 2).astype(int)]
    single_masses = 1 + 0.6 * mass_decades, np.eye(len(target.masses))

    # For the charge distribution of each mass chain. Neutron multiplicities constrain the all-mass terms.
    charge_offset = subtract_chain_mean(charge)
    squared_offset = np.minimum(charge_offset**2, 6)
    all_masses = np.ones((len(target.masses), 1))
    polarisation = charge_offset, _build_gaussian_basis(6, target.masses)
    charge_width = squared_offset, _build_gaussian_basis(12, target.masses)
    staggering = subtract_chain_mean((-1.0) ** charge), _build_gaussian_basis(40, target.masses)

    # For nuclides. With energy, an independent error replaces the library's for common products only.
    nuclide_basis = sparse.eye_array(len(charge), format="csr")
    unstated_error = UNSTATED_ERROR * (1 + nuclide_decades.clip(max=2))
    library_error = np.hypot(prior_mean.compute_uncertainty(prior_mean.nuclide_indices), unstated_error)
    library_error = library_error * np.where(
        is_common, prior_mean.compute_persistence(energy_mev)[:, None], 1
    )
    tail_scale = (0.7 + np.minimum(abs(charge_offset), 3.5) ** 0.8) * (
        1 + 0.1 * mass_decades[:, mass_indices]
    )

    # For isomeric ratios.
    state_basis, is_excited = sparse.eye_array(len(states), format="csr"), get_isomer(states) > 0
    is_common_isomer = is_excited & is_common[prior_mean.nuclide_indices]
    state_error = prior_mean.compute_uncertainty(np.arange(len(states)))
    ground_state_error = state_error[np.searchsorted(states, states - get_isomer(states))]
    ratio_error = np.hypot(np.hypot(state_error, ground_state_error), UNSTATED_ISOMER_ERROR)

    mirrored_energy_basis = np.hstack([constant, build_walk_basis(6)])
    all_mass_energy_basis = np.hstack([constant, build_change_basis(12)])
    terms = [
        build_nuclide_term(LIBRARY_TERM_NAMES[0], library_error, nuclide_basis, constant),
        build_mass_term("mass curve", *smooth_masses, constant),
        build_mass_term("mass curve, change", *smooth_masses, build_walk_basis(4)),
        build_mass_term("mirrored mass curve", *mirrored_masses, mirrored_energy_basis),
        build_mass_term(BRIDGE_TERM_NAME, *flank_masses, build_bridge_basis(6)),
        build_mass_term("neutron emission of each peak", *shifted_masses, all_mass_energy_basis),
        build_mass_term("single masses", *single_masses, constant),
        build_mass_term("single masses, change", *single_masses, build_walk_basis(3)),
        build_charge_term("charge polarisation", *polarisation, constant),
        build_charge_term("charge polarisation, change", *polarisation, build_change_basis(3)),
        build_charge_term(
            "charge polarisation of all masses", charge_offset, all_masses, all_mass_energy_basis
        ),
        build_charge_term("charge width, change", *charge_width, build_change_basis(2)),
        # Stored priors of format 2.0 predict with this term. In a fit, the delayed neutrons would narrow
        # every chain with it, so TERM_WIDTHS omits it.
        build_charge_term("charge width of all masses", squared_offset, all_masses, build_change_basis(12)),
        # A single monotonic basis function cannot make the staggering decrease and then increase again.
        build_charge_term("staggering, change", *staggering, saturating),
        build_nuclide_term("single products, change", tail_scale, nuclide_basis[:, is_common], saturating),
        build_isomer_term(LIBRARY_TERM_NAMES[1], ratio_error, state_basis[:, is_excited], constant),
        build_isomer_term(
            "isomeric ratios, change", np.ones(1), state_basis[:, is_common_isomer], saturating
        ),
    ]
    return {term.name: term for term in terms}


def _build_random_walk_basis(energy_mev: Array, count: int, max_model_mev: float) -> Array:
    """Build the basis [energy, function] of a random walk in energy, with `count` cosines.

    Cosine n has n zeros and amplitude 1 / n. Above a finite `max_model_mev` the cosines are constant, and
    linear ramps continue the walk with the same variance per unit phase.
    """
    phase, orders = _compute_phase(energy_mev)[:, None], np.arange(1, count + 1)
    if np.isinf(max_model_mev):
        return np.cos(phase * orders) / orders
    max_phase = np.minimum(_compute_phase(max_model_mev), np.pi)
    ramp_starts, ramp_length = np.linspace(
        max_phase, _compute_phase(MAX_ENERGY_MEV), math.ceil(count / 3), endpoint=False, retstep=True
    )
    ramps = (phase - ramp_starts).clip(0, ramp_length) * np.sqrt(np.pi / 2 / ramp_length)
    return np.hstack([np.cos(phase.clip(max=max_phase) * orders) / orders, ramps])


def _compute_phase(energy_mev: Array | float) -> Array:
    """Map energies to phases, with π at 16 MeV. The map is logarithmic, as yields change fastest near 0."""
    return np.pi * np.log1p(energy_mev / 10) / np.log1p(16 / 10)


def _build_gaussian_basis(width: float, positions: Array) -> Array:
    """Build truncated Gaussians [position, centre], spaced by `width`, with unit norm at each position."""
    centres = np.arange(positions.min(), positions.max() + width, width)
    basis = (np.exp(-(((positions[:, None] - centres) / width) ** 2)) - GAUSSIAN_BASIS_CUTOFF).clip(0)
    return basis / np.linalg.norm(basis, axis=1, keepdims=True)
