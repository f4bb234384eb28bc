"""The beta branches of each state, completed to match its total intensity, its mean energy and Q.

The remainder of the listed branches consists of virtual branches: allowed ones on a uniform endpoint grid.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from nuctl.arrays import Array
from nuctl.formats.endf6 import StateDecay
from nuctl.summation.beta import BetaBranches, ShapeVariation

ENDPOINT_STEP_MEV = 0.05
CHARGE_STEP = 5  # daughters whose charge rounds to the same multiple share their virtual branches
MASS_PER_CHARGE = 2.55
LISTED_TOLERANCE = 0.02  # the relative accuracy of the libraries' intensity sums and mean energies
CONTINUUM_TOLERANCE = 0.05
CONTINUUM_KNOT_COUNT = 24
# Feeding that gamma-ray spectroscopy misses goes to high levels, at this fraction of the mean beta energy.
MISSED_ENERGY_FRACTION = 0.5
# A state's energies must sum to Q within this fraction, or within ENDPOINT_STEP_MEV.
BALANCE_TOLERANCE = 0.05
MAX_NEWTON_STEPS = 60


class ListedBranches(NamedTuple):
    """The branches that the library lists, concatenated over all states."""

    state_indices: Array
    branches: BetaBranches
    intensity: Array
    sigma: Array

    def build_intensity_matrix(self, state_count: int) -> sparse.csr_array:
        """Return the intensities as [state, branch]."""
        branch_count = len(self.state_indices)
        coordinates = self.state_indices, np.arange(branch_count)
        return sparse.csr_array((self.intensity, coordinates), (state_count, branch_count))


class QBalance(NamedTuple):
    """The energies per decay of each state, held against its Q value."""

    is_completed: Array  # whether the library's energies miss `q_mev`
    q_mev: Array  # averaged over the decay modes
    accounted_mev: Array  # the library's mean energies, and the antineutrino energy that they imply
    restored_mev: Array  # the electron energy that the completion adds to the library's
    heat_mev: Array  # all but the antineutrino's energy, after the completion


class VirtualBranches:
    """Allowed branches on an endpoint grid. All weights are arrays of [state, endpoint]."""

    def __init__(self, charge: Array, q_mev: Array) -> None:
        self.edges_mev = np.arange(0, q_mev.max() + 2 * ENDPOINT_STEP_MEV, ENDPOINT_STEP_MEV)
        self.endpoint_mev = self.edges_mev[:-1] + ENDPOINT_STEP_MEV / 2
        self.is_below_q = self.endpoint_mev <= np.maximum(q_mev, ENDPOINT_STEP_MEV)[:, None]
        rounded_charge = np.rint(charge / CHARGE_STEP) * CHARGE_STEP
        group_charges, self.group_indices = np.unique(rounded_charge, return_inverse=True)
        self.groups = [BetaBranches(z, MASS_PER_CHARGE * z, self.endpoint_mev) for z in group_charges]
        self.mean_mev = np.array([group.mean_electron_mev for group in self.groups])[self.group_indices]

    @property
    def sargent_weights(self) -> Array:
        """The weights of Sargent's rule. `tilt_weights` adds the exponential level density."""
        return self.is_below_q * self.endpoint_mev**5

    @property
    def ground_state_weights(self) -> Array:
        """The weights of a single branch to the ground state."""
        return np.eye(len(self.endpoint_mev))[self.is_below_q.sum(axis=1) - 1]

    @property
    def ground_state_mev(self) -> Array:
        """The mean electron energy of each state's branch to the ground state."""
        return (self.ground_state_weights * self.mean_mev).sum(axis=1)

    def tilt_weights(self, weights: Array, mean_mev: Array) -> Array:
        """Tilt `weights` exponentially to the closest attainable `mean_mev` [state], with unit row sums."""
        with np.errstate(divide="ignore"):
            log_weights = np.log(weights)
        support_mev = np.where(weights > 0, self.mean_mev, np.nan)
        min_mev, max_mev = np.nanmin(support_mev, axis=1) * 1.001, np.nanmax(support_mev, axis=1) * 0.999
        target_mev = np.clip(mean_mev, min_mev, max_mev)
        slope, tilted, active = np.zeros(len(weights)), np.empty_like(weights), np.arange(len(weights))
        for _ in range(MAX_NEWTON_STEPS):  # each step moves the mean by at most one standard deviation
            energy_mev = self.mean_mev[active]
            exponent = log_weights[active] + slope[active, None] * energy_mev
            candidate = np.exp(exponent - exponent.max(axis=1, keepdims=True))
            tilted[active] = candidate = candidate / candidate.sum(axis=1, keepdims=True)
            mean = (candidate * energy_mev).sum(axis=1)
            std = np.sqrt((candidate * (energy_mev - mean[:, None]) ** 2).sum(axis=1)) + 1e-9
            slope[active] += np.clip((target_mev[active] - mean) / std, -1, 1) / std
            active = active[(np.abs(mean / target_mev[active] - 1) > 1e-4) & (std > 1e-6)]
            if not active.size:
                break
        return tilted

    def fit_continua(self, continua: dict[int, Array]) -> dict[int, Array]:
        """Fit non-negative, piecewise linear weights to each electron continuum, by state index."""
        from scipy.optimize import nnls  # slow to import

        templates = [group.integrate_bins("electron", self.edges_mev) for group in self.groups]
        weights = {}
        for index, continuum in continua.items():
            target = np.diff(np.interp(self.edges_mev, continuum[:, 0] / 1e6, continuum[:, 1]))
            bin_count = min(np.flatnonzero(target > 0).max(initial=0) + 1, self.is_below_q[index].sum())
            knots = np.linspace(0, bin_count - 1, min(CONTINUUM_KNOT_COUNT, bin_count))
            knot_spacing = knots[1:2].sum().clip(1)
            basis = np.maximum(1 - np.abs(np.arange(bin_count) - knots[:, None]) / knot_spacing, 0)
            # Between absolute and relative residuals, because the small tail dominates the detected spectrum.
            scale = (target[:bin_count].clip(0) + 1e-3 * target.max()) ** -0.5
            design = basis @ templates[self.group_indices[index]][:bin_count, :bin_count] * scale
            coefficients, _ = nnls(design.T, target[:bin_count] * scale, maxiter=100 * len(knots))
            weights[index] = np.pad(coefficients @ basis, (0, len(self.endpoint_mev) - int(bin_count)))
        return weights

    def compute_spectra(
        self, particle: str, edges_mev: Array, *weight_sets: Array, variation: ShapeVariation | None = None
    ) -> list[Array]:
        """Return the spectra [state, bin] for each of `weight_sets`."""
        spectra = [np.empty((len(self.group_indices), len(edges_mev) - 1)) for _ in weight_sets]
        for group_index, group in enumerate(self.groups):
            in_group = self.group_indices == group_index
            templates = group.integrate_bins(particle, edges_mev, variation)
            for spectrum, weights in zip(spectra, weight_sets, strict=True):
                spectrum[in_group] = weights[in_group] @ templates
        return spectra


class BetaFeeding:
    """The listed and virtual branches of the states in `decays`. Intensities are per decay.

    Attributes:
        beta_fraction: The fraction of each state's decays that are beta-minus.
        listed_intensity: The total intensity of each state's listed branches, after rescaling.
        listed_mev: The electron energy per decay from those branches.
        virtual_weights: The intensities of the virtual branches, as [state, endpoint].
        balance: How the states were completed to conserve Q.
    """

    def __init__(self, decays: Sequence[StateDecay]) -> None:
        self.state_count = len(decays)
        beta_modes = [
            [mode for mode in decay.modes if mode.is_beta and mode.fraction > 0] for decay in decays
        ]
        self.beta_fraction = np.array([sum(mode.fraction for mode in modes) for modes in beta_modes])
        q_ev = [max(((mode.q_ev, mode.q_sigma_ev) for mode in modes), default=(0, 0)) for modes in beta_modes]
        self.q_mev, self.q_sigma_mev = np.array(q_ev).T / 1e6
        library_mev = np.array([decay.beta_ev for decay in decays]) / 1e6
        has_invalid_q = (library_mev > self.q_mev) & (self.beta_fraction > 0)
        self.q_mev[has_invalid_q] = [
            _estimate_q_mev(decays[index]) for index in np.flatnonzero(has_invalid_q).tolist()
        ]
        za = np.array([decay.za for decay in decays])
        self.virtual = VirtualBranches(za // 1000 + 1, self.q_mev)

        state_indices = np.repeat(np.arange(self.state_count), [len(decay.lines) for decay in decays])
        rows = np.concatenate([decay.lines for decay in decays])
        is_valid = (rows[:, 0] > 0) & (rows[:, 2] > 0) & (self.beta_fraction[state_indices] > 0)
        state_indices = state_indices[is_valid]
        endpoint_ev, _, intensity, sigma, transition_type = rows[is_valid].T
        order, parent_za = np.maximum(transition_type, 1).astype(int), za[state_indices]
        branches = BetaBranches(parent_za // 1000 + 1, parent_za % 1000, endpoint_ev / 1e6, order)
        self._library_branches = ListedBranches(state_indices, branches, intensity, sigma)
        self._library_intensity = np.bincount(state_indices, intensity, self.state_count)
        self._library_mev = np.bincount(
            state_indices, intensity * branches.mean_electron_mev, self.state_count
        )
        self._continua = {
            index: decay.continuum
            for index, decay in enumerate(decays)
            if beta_modes[index] and len(decay.continuum) and decay.continuum[-1, 1] > 0
        }
        self._continuum_weights = self.virtual.fit_continua(self._continua) if self._continua else {}
        self._match_mean_energy(library_mev)
        self.balance = self._conserve_q(decays, library_mev, has_invalid_q)

    def _match_mean_energy(self, mean_mev: Array) -> None:
        """Set the listed and the virtual branches so that the electron energy per decay is `mean_mev`."""
        scale, self.virtual_weights = self._complete_branches(mean_mev)
        listed = self._library_branches
        branch_scale = scale[listed.state_indices]
        self.listed = listed._replace(
            intensity=listed.intensity * branch_scale, sigma=listed.sigma * branch_scale
        )
        self.listed_intensity, self.listed_mev = self._library_intensity * scale, self._library_mev * scale

    def _conserve_q(self, decays: Sequence[StateDecay], library_mev: Array, has_invalid_q: Array) -> QBalance:
        """Complete the states whose energies miss Q. Electron capture is exempt: its neutrinos are unknown.

        A deficit goes to the leptons, up to the mean energy of the state's own spectrum. The heat takes the
        rest, and gives up any excess.
        """
        heat_mev = np.array([decay.heat_ev for decay in decays]) / 1e6
        q_mev = np.array([sum(mode.fraction * mode.q_ev for mode in decay.modes) for decay in decays]) / 1e6
        has_capture = np.array(
            [any(mode.daughter_za < decay.za - 500 for mode in decay.modes) for decay in decays]
        )
        accounted_mev = heat_mev + self.antineutrino_mev
        misses_q = abs(q_mev - accounted_mev) > np.maximum(BALANCE_TOLERANCE * q_mev, ENDPOINT_STEP_MEV)
        misses_q &= (self.beta_fraction > 0) & ~has_capture & ~has_invalid_q
        electron_deficit_mev = (q_mev - accounted_mev) * divide_or_zero(self.electron_mev, self.lepton_mev)
        restored_mev = np.minimum(self._estimate_spectrum_mean() - library_mev, electron_deficit_mev)
        restored_mev = np.where(misses_q & (library_mev > 0), restored_mev.clip(0), 0)
        if restored_mev.any():
            self._match_mean_energy(library_mev + restored_mev)
        heat_mev = np.where(misses_q, q_mev - self.antineutrino_mev, heat_mev)
        return QBalance(misses_q | has_invalid_q, q_mev, accounted_mev, restored_mev, heat_mev)

    def _estimate_spectrum_mean(self) -> Array:
        """Return the electron energy per decay of the library's branches and continua.

        Decays that neither covers get MISSED_ENERGY_FRACTION of the mean energy of the others.
        """
        intensity, energy_mev = self._library_intensity.astype(float), self._library_mev.astype(float)
        for index, continuum in self._continua.items():
            intensity[index] += continuum[-1, 1]
            energy_mev[index] += np.trapezoid(continuum[:, 0], continuum[:, 1]) / 1e6
        covered = np.minimum(intensity, self.beta_fraction)
        weight = covered + MISSED_ENERGY_FRACTION * (self.beta_fraction - covered)
        return weight * divide_or_zero(energy_mev, intensity)

    def _complete_branches(self, library_mev: Array) -> tuple[Array, Array]:
        """Return the factor on each state's listed intensities, and the weights of its virtual branches."""
        total, virtual = self.beta_fraction, self.virtual
        listed_intensity, listed_mev = self._library_intensity, self._library_mev
        has_continuum = np.isin(np.arange(self.state_count), list(self._continua))
        needs_continuum = has_continuum & (listed_intensity < total)
        is_complete = (listed_intensity > (1 - LISTED_TOLERANCE) * total) & ~needs_continuum
        scale = np.where(is_complete, divide_or_zero(total, listed_intensity), 1.0)
        # Without an evaluated mean energy, use the libraries' estimate for an unknown decay: Q / 3.
        estimated_mev = listed_mev * scale + (total - listed_intensity * scale) * self.q_mev / 3
        library_mev = np.where(library_mev > 0, library_mev, estimated_mev)

        # A lower mean energy comes from total absorption spectroscopy, which detects the unlisted feeding.
        is_too_hard = listed_mev * scale > (1 + LISTED_TOLERANCE) * library_mev
        missed_mev = MISSED_ENERGY_FRACTION * library_mev
        listed_excess_mev = listed_mev - missed_mev * divide_or_zero(listed_intensity, total)
        scale = np.where(is_too_hard, divide_or_zero(library_mev - missed_mev, listed_excess_mev), scale)
        remainder = np.where(is_complete & ~is_too_hard, 0, total - listed_intensity * scale)
        remainder_mean_mev = divide_or_zero(library_mev - listed_mev * scale, remainder)

        weights = virtual.sargent_weights
        for index, fitted in self._continuum_weights.items():
            fitted_mev = remainder[index] * (fitted @ virtual.mean_mev[index]) / max(fitted.sum(), 1e-300)
            mismatch_mev = abs(fitted_mev - remainder[index] * remainder_mean_mev[index])
            if fitted.any() and mismatch_mev < CONTINUUM_TOLERANCE * library_mev[index]:
                weights[index] = fitted
        return scale, remainder[:, None] * virtual.tilt_weights(weights, remainder_mean_mev)

    @property
    def virtual_mev(self) -> Array:
        """The electron energy per decay from the virtual branches."""
        return (self.virtual_weights * self.virtual.mean_mev).sum(axis=1)

    @property
    def electron_mev(self) -> Array:
        """The electron energy per decay from all branches."""
        return self.listed_mev + self.virtual_mev

    @property
    def lepton_mev(self) -> Array:
        """The energy per decay of the electron and the antineutrino together, which is the mean endpoint."""
        listed_mev = self.listed.build_intensity_matrix(self.state_count) @ self.listed.branches.endpoint_mev
        return listed_mev + self.virtual_weights @ self.virtual.endpoint_mev

    @property
    def antineutrino_mev(self) -> Array:
        return self.lepton_mev - self.electron_mev

    def compute_spectra(
        self, particle: str, edges_mev: Array, variation: ShapeVariation | None = None
    ) -> Array:
        """Return the particles per decay, as [state, bin]."""
        branch_spectra = self.listed.branches.integrate_bins(particle, edges_mev, variation)
        (virtual_spectra,) = self.virtual.compute_spectra(
            particle, edges_mev, self.virtual_weights, variation=variation
        )
        return self.listed.build_intensity_matrix(self.state_count) @ branch_spectra + virtual_spectra


def _estimate_q_mev(decay: StateDecay) -> float:
    """Return Q for a state whose stated Q is below its mean beta energy, as when it is in keV and not eV.

    It is the end of the beta spectrum, and at least three times the mean energy.
    """
    continuum_ev = decay.continuum[1:, 0][np.diff(decay.continuum[:, 1]) > 0]
    return float(max([3 * decay.beta_ev, *decay.lines[:, 0], *continuum_ev])) / 1e6


def divide_or_zero(numerator: Array, denominator: Array) -> Array:
    """Divide elementwise, with 0 where `denominator` is not positive."""
    return np.divide(numerator, denominator, out=np.zeros(len(numerator)), where=denominator > 0)
