"""The survival probability of electron antineutrinos in matter, and its mean over baselines and energies."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.polynomial import Polynomial
from numpy.polynomial.chebyshev import chebpts1, chebvander

from nuctl.arrays import Array
from nuctl.memoization import memoize
from nuctl.reactor.oscillation_settings import Oscillation, convert_to_sin2_theta
from nuctl.spectra.folding import NODES_PER_STEP

PHASE_PER_EV2_M_PER_MEV = 1.266932679  # Δm² L / 4E
POTENTIAL_EV2_PER_MEV = 7.632466e-8  # 2√2 G_F N_e E at 1 g/cm³ and 0.5 electrons per nucleon
# Limits on the change of a phase over half a quadrature interval. Below the first, Gauss-Legendre nodes
# integrate it to 1e-10. Above the second, its integral is under 1% of its amplitude, and is faded out.
MIN_FILON_PHASE, MAX_FILON_PHASE = 1.0, 150.0
MAX_CHEBYSHEV_POINTS, MAX_ENVELOPE_POINTS = 136, 48


@dataclass(frozen=True, eq=False)
class Baselines:
    """The distances between cores and detectors, and their sizes. The sizes broadcast against the distances.

    A core is an upright cylinder, and a detector is a box; both are uniform.
    """

    distance_m: Array  # between the centres
    core_size_m: Array | tuple[float, float] = (0, 0)  # [..., (diameter, height)]
    detector_size_m: Array | tuple[float, float, float] = (0, 0, 0)  # [..., (depth, width, height)]

    @property
    def mean_inverse_square_per_m2(self) -> Array:
        """The mean of 1 / L² over both volumes, to second order in their sizes."""
        longitudinal_m2, transverse_m2 = self._variances_m2
        return (1 + (3 * longitudinal_m2 - transverse_m2) / self.distance_m**2) / self.distance_m**2

    @cached_property
    def is_extended(self) -> bool:
        return bool(np.any(self.core_size_m) or np.any(self.detector_size_m))

    @cached_property
    def max_size_m(self) -> float:
        """An upper bound on |L - `distance_m`|."""
        return float(np.max(self.core_size_m) + np.max(self.detector_size_m))

    @cached_property
    def max_distance_m(self) -> float:
        """An upper bound on L."""
        return float(np.max(self.distance_m)) + self.max_size_m

    @cached_property
    def mean_distance_m(self) -> Array:
        """The unweighted mean of L, which the transverse sizes increase."""
        return self.distance_m + self._variances_m2[1] / (2 * self.distance_m)

    def compute_coherence(self, wavenumber_per_m: Array) -> Array:
        """Return the mean of exp(ik (L - `mean_distance_m`)), weighted by 1 / L², as [..., node]."""
        from scipy.special import j1  # slow to import

        radius_m = np.asarray(self.core_size_m)[..., :1] / 2
        depth_m = np.asarray(self.detector_size_m)[..., :1]

        def compute_unweighted(wavenumber_per_m: Array) -> Array:
            core_phase = abs(wavenumber_per_m * radius_m) + 1e-30
            return 2 * j1(core_phase) / core_phase * np.sinc(wavenumber_per_m * depth_m / (2 * np.pi))

        def compute_weighted(wavenumber_per_m: Array) -> Array:
            # With y = 2 (L - L0) / L0, the weight L0² / L² is 1 - sin y + 1.5 (1 - cos y) to second order.
            step_per_m = 2 / self.distance_m[..., None]
            below, centre, above = (compute_unweighted(wavenumber_per_m + n * step_per_m) for n in (-1, 0, 1))
            return 2.5 * centre - 0.75 * (above + below) + 0.5j * (above - below)

        return compute_weighted(wavenumber_per_m) / compute_weighted(np.zeros(1))

    @cached_property
    def _variances_m2(self) -> tuple[Array, Array]:
        """The variance of the separation along the baseline, and its sum over the two other directions."""
        diameter_m2, core_height_m2 = np.moveaxis(np.square(self.core_size_m), -1, 0)
        depth_m2, width_m2, height_m2 = np.moveaxis(np.square(self.detector_size_m), -1, 0)
        transverse_m2 = diameter_m2 / 16 + (core_height_m2 + width_m2 + height_m2) / 12
        return diameter_m2 / 16 + depth_m2 / 12, transverse_m2


def compute_survival_probability(energy_mev: Array, baseline_m: Array | float, mixing: Oscillation) -> Array:
    """Compute the survival probability. `energy_mev` and `baseline_m` broadcast against each other."""
    amplitudes, wavenumbers_per_m = compute_modes(np.asarray(energy_mev, float), mixing)
    phases = wavenumbers_per_m * np.asarray(baseline_m)[..., None]
    return 1 - (amplitudes * (1 - np.cos(phases))).sum(axis=-1)


@memoize(max_entries=32)
def compute_mean_survival(energy_mev: Array, baselines: Baselines, mixing: Oscillation) -> Array:
    """Compute the survival probability [..., node] to integrate over the nodes of `build_quadrature`.

    It is averaged over the volumes of `baselines` [...]. Where the nodes `energy_mev` cannot resolve a phase,
    the values are those that make the quadrature exact, so a single one may be outside [0, 1].
    """
    masses_ev2, distance_m = _list_masses_ev2(mixing), baselines.max_distance_m
    point_count = _count_chebyshev_points(energy_mev, np.ptp(masses_ev2) * distance_m)
    spread_ev2_m = np.ptp(masses_ev2[:3]) * distance_m + np.ptp(masses_ev2) * baselines.max_size_m
    envelope_count = _count_chebyshev_points(energy_mev, spread_ev2_m)
    if envelope_count <= min(point_count / 2, MAX_ENVELOPE_POINTS):
        return _sum_modulated_modes(energy_mev, baselines, mixing, envelope_count)
    if point_count > MAX_CHEBYSHEV_POINTS:
        return _sum_modes(energy_mev, baselines, mixing, _compute_quadrature_cosine)
    points_mev, interpolation_matrix = _build_chebyshev_interpolation(energy_mev.tobytes(), point_count)
    return np.tensordot(_sum_modes(points_mev, baselines, mixing, _compute_cosine), interpolation_matrix, 1)


def compute_mean_cosine(wavenumber_per_m: Array, baselines: Baselines) -> Array:
    """Compute cos kL [..., node] of one mode, with the averages of `compute_mean_survival`."""
    coherence = baselines.compute_coherence(wavenumber_per_m) if baselines.is_extended else None
    return _compute_quadrature_cosine(wavenumber_per_m * baselines.mean_distance_m[..., None], coherence)


def _sum_modes(
    energy_mev: Array,
    baselines: Baselines,
    mixing: Oscillation,
    compute_cosine: Callable[[Array, Array | None], Array],
) -> Array:
    """Return the survival probability [..., energy], averaged over the volumes of `baselines` [...]."""
    amplitudes, wavenumbers_per_m = compute_modes(energy_mev, mixing)
    distance_m = baselines.mean_distance_m[..., None]
    survival = np.ones_like(distance_m) - amplitudes.sum(axis=-1)
    for amplitude, wavenumber_per_m in zip(amplitudes.T, wavenumbers_per_m.T, strict=True):
        coherence = baselines.compute_coherence(wavenumber_per_m) if baselines.is_extended else None
        survival += amplitude * compute_cosine(wavenumber_per_m * distance_m, coherence)
    return survival


def _sum_modulated_modes(
    energy_mev: Array, baselines: Baselines, mixing: Oscillation, point_count: int
) -> Array:
    """Like `_sum_modes`, for a sterile state far above the others.

    Its three modes are one fast carrier, which depends only on Δm²41, times a slow complex envelope. The
    envelope and the other modes are interpolated from `point_count` energies.
    """
    points_mev, interpolation_matrix = _build_chebyshev_interpolation(energy_mev.tobytes(), point_count)
    amplitudes, wavenumbers_per_m = (values.T for values in compute_modes(points_mev, mixing))
    is_sterile = np.triu_indices(4, 1)[1] == 3
    carrier_per_m = np.outer(is_sterile, 2 * PHASE_PER_EV2_M_PER_MEV * mixing.dm2_41_ev2 / points_mev)
    phases = (wavenumbers_per_m - carrier_per_m) * baselines.mean_distance_m[..., None, None]
    modes = amplitudes * np.exp(1j * phases)
    if baselines.is_extended:
        modes = modes * np.stack(list(map(baselines.compute_coherence, wavenumbers_per_m)), axis=-2)
    envelope = modes[..., is_sterile, :].sum(axis=-2)
    offset = 1 - amplitudes.sum(axis=0) + modes[..., ~is_sterile, :].real.sum(axis=-2)
    offset, real, imaginary = np.tensordot([offset, envelope.real, envelope.imag], interpolation_matrix, 1)
    cosine, sine = _compute_carrier(energy_mev.tobytes(), baselines, mixing.dm2_41_ev2)
    return offset + real * cosine - imaginary * sine


@lru_cache(maxsize=4)
def _compute_carrier(energy_bytes: bytes, baselines: Baselines, dm2_ev2: float) -> tuple[Array, Array]:
    """Return cos kL and sin kL [..., node] of `dm2_ev2` in vacuum, by Filon's rule."""
    wavenumber_per_m = 2 * PHASE_PER_EV2_M_PER_MEV * dm2_ev2 / np.frombuffer(energy_bytes)
    phases = wavenumber_per_m * baselines.mean_distance_m[..., None]
    return _compute_quadrature_cosine(phases, None), _compute_quadrature_cosine(phases - np.pi / 2, None)


def _count_chebyshev_points(energy_mev: Array, spread_ev2_m: float) -> int:
    """Return how many Chebyshev points in 1 / E determine modes up to Δm² L = `spread_ev2_m` to 1e-10."""
    half_range = PHASE_PER_EV2_M_PER_MEV * spread_ev2_m * abs(1 / energy_mev[0] - 1 / energy_mev[-1])
    return 8 * math.ceil((half_range + 8 * np.cbrt(half_range) + 4) / 8)


@lru_cache(maxsize=16)
def _build_chebyshev_interpolation(energy_bytes: bytes, point_count: int) -> tuple[Array, Array]:
    """Return energies at the Chebyshev points of 1 / E, and the map [point, node] to the float64 nodes."""
    inverse_energy = 1 / np.frombuffer(energy_bytes)
    low, high, points = inverse_energy.min(), inverse_energy.max(), chebpts1(point_count)
    at_nodes = chebvander((2 * inverse_energy - low - high) / (high - low), point_count - 1)
    matrix = np.linalg.solve(chebvander(points, point_count - 1).T, at_nodes.T)
    return 2 / (low + high + (high - low) * points), matrix


def _list_masses_ev2(mixing: Oscillation) -> list[float]:
    """Return the squared masses less that of the first state. The fourth is listed only if it mixes."""
    sterile_ev2 = [mixing.dm2_41_ev2] if mixing.sin2_2theta14 else []
    return [0, mixing.dm2_21_ev2, mixing.dm2_21_ev2 + mixing.dm2_32_ev2, *sterile_ev2]


def compute_modes(energy_mev: Array, mixing: Oscillation) -> tuple[Array, Array]:
    """Return a and k [..., pair of states] of P = 1 - Σ a (1 - cos kL), from the eigenstates in matter."""
    sin2_12 = mixing.get_value("sin2_theta12")
    sin2_13, sin2_14 = map(convert_to_sin2_theta, (mixing.sin2_2theta13, mixing.sin2_2theta14))
    active = np.sqrt([(1 - sin2_13) * (1 - sin2_12), (1 - sin2_13) * sin2_12, sin2_13])
    sin_14, cos_14, masses_ev2 = np.sqrt(sin2_14), np.sqrt(1 - sin2_14), _list_masses_ev2(mixing)
    state_count = len(masses_ev2)
    # The rows of the mixing matrix, for θ24 = θ34 = 0.
    electron = np.append(cos_14 * active, sin_14)[:state_count]
    sterile = np.append(-sin_14 * active, cos_14)[:state_count]
    # The potential is negative for antineutrinos. The sterile state lacks the neutral current of the others.
    potential_ev2 = -POTENTIAL_EV2_PER_MEV * mixing.density_g_cm3 * energy_mev[..., None, None]
    flavour_weights = np.outer(electron, electron) + np.outer(sterile, sterile) / 2
    eigenvalues_ev2, eigenvectors = np.linalg.eigh(np.diag(masses_ev2) + potential_ev2 * flavour_weights)
    weights, (lower, upper) = (electron @ eigenvectors) ** 2, np.triu_indices(state_count, 1)
    splittings_ev2 = eigenvalues_ev2[..., upper] - eigenvalues_ev2[..., lower]
    return (
        2 * weights[..., lower] * weights[..., upper],
        2 * PHASE_PER_EV2_M_PER_MEV * splittings_ev2 / energy_mev[..., None],
    )


def _compute_cosine(phases: Array, coherence: Array | None) -> Array:
    """Return the real part of `coherence` × exp(i `phases`). A `coherence` of None is 1."""
    return np.cos(phases) if coherence is None else (coherence * np.exp(1j * phases)).real.copy()


def _compute_quadrature_cosine(phases: Array, coherence: Array | None) -> Array:
    """Like `_compute_cosine` on [..., node], but by Filon's rule in the intervals with a fast phase."""
    cosine, by_interval = _compute_cosine(phases, coherence), phases.reshape(-1, NODES_PER_STEP)
    phase_slopes = (by_interval[:, -1] - by_interval[:, 0]) / (_NODES[-1] - _NODES[0])
    if (is_fast := abs(phase_slopes) > MIN_FILON_PHASE).any():
        factors = _compute_filon_factors(phase_slopes[is_fast])
        if coherence is not None:
            factors *= coherence.reshape(-1, NODES_PER_STEP)[is_fast]
        residual_phases = by_interval[is_fast] - phase_slopes[is_fast, None] * _NODES
        cosine.reshape(-1, NODES_PER_STEP)[is_fast] = (factors * np.exp(1j * residual_phases)).real
    return cosine


def _compute_filon_factors(phase_slopes: Array) -> Array:
    """Return ∫ ℓ(x) exp(ikx) dx / ∫ ℓ(x) dx over [-1, 1], as [k, node], for the Lagrange polynomials ℓ.

    Filon's quadrature with these factors is exact for a polynomial times exp(ikx), at any k.
    """
    # Repeated integration by parts gives a finite series in i / k at each end of the interval.
    powers = np.vander(1j / phase_slopes, NODES_PER_STEP + 1, increasing=True)[:, 1:]
    at_upper_end = np.exp(1j * phase_slopes)[:, None] * (powers @ _END_DERIVATIVES)
    fade = np.exp(-((phase_slopes / MAX_FILON_PHASE) ** 4))[:, None]
    return -fade * (at_upper_end + at_upper_end[:, ::-1].conj())


_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(NODES_PER_STEP)
_LAGRANGE_POLYNOMIALS = list(map(Polynomial, np.linalg.inv(np.vander(_NODES, increasing=True)).T))
# Their derivatives [order, node] at x = 1, divided by their integrals.
_END_DERIVATIVES = [
    [polynomial.deriv(order)(1) for polynomial in _LAGRANGE_POLYNOMIALS] for order in range(NODES_PER_STEP)
] / _WEIGHTS
