"""Independent fission yields with their covariance, from a library or from posterior draws."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from scipy import sparse

from nuctl.arrays import Array, build_interpolation_matrix
from nuctl.errors import InputError
from nuctl.nuclear.libraries import YieldLibrary
from nuctl.nuclear.neutron_spectra import (
    FAST,
    NeutronSpectrum,
    build_monoenergetic_spectrum,
    build_neutron_spectrum,
)
from nuctl.nuclear.nuclides import find_target, get_charge, get_mass_number

# The fraction of fissions that may lie above a library's highest energy, and take that energy's yields.
MAX_EXTRAPOLATED_FRACTION = 0.01
# The differences between the libraries, as `benchmarks/summation.py calibration` measures them.
CHAIN_ERROR_SCALE = 2.7  # on chain yields, in units of their stated errors
CHAIN_CHARGE_SIGMA = 0.14  # on the mean charge of one chain
POLARISATION_SIGMA = 0.07  # on the charge transfer from all heavy fragments to the light ones
TOTAL_CHARGE_SIGMA, TOTAL_MASS_SIGMA = 0.08, 0.15  # on the sums over the fragments of one fission


class IndependentYields(Protocol):
    """The independent yields per fission of one isotope, at the mean neutron energy `energy_mev`."""

    @property
    def name(self) -> str: ...
    @property
    def energy_mev(self) -> float: ...
    @property
    def states(self) -> Array: ...
    @property
    def value(self) -> Array: ...

    def compute_covariance_factor(self, response: Array) -> Array:
        """Return F such that F.T @ F is the covariance of `value @ response`, for [state, output]."""


@dataclass(frozen=True)
class SampledYields:
    """Yields whose mean and covariance are those of posterior draws."""

    name: str
    energy_mev: float
    states: Array
    draws: Array  # [draw, state]

    @property
    def value(self) -> Array:
        return self.draws.mean(axis=0)

    def compute_covariance_factor(self, response: Array) -> Array:
        """Return F [draw, output] such that F.T @ F is the sample covariance of `draws @ response`."""
        return (self.draws - self.value) @ response / np.sqrt(len(self.draws) - 1)


@dataclass(frozen=True)
class LibraryYields:
    """A library's yields, interpolated linearly in energy, and constant below its lowest energy."""

    library: YieldLibrary
    isotope: str
    neutrons: NeutronSpectrum

    def __post_init__(self) -> None:
        max_mev = self.library.energy_mev[-1]
        extrapolated_fraction = self.neutrons.fission_fractions @ (self.neutrons.energy_mev > max_mev)
        if extrapolated_fraction > MAX_EXTRAPOLATED_FRACTION:
            raise InputError(
                f"{self.name}: has yields of {self.isotope} up to {max_mev:g} MeV, but "
                f"{extrapolated_fraction:.0%} of the fissions are above that energy; set `energy_mev` or "
                "`neutron_spectrum` for single isotopes, as in U235=14"
            )

    @property
    def name(self) -> str:
        return self.library.name

    @cached_property
    def _set_energies_mev(self) -> Array:
        """The energy of each set. A fast-reactor set that comes first gets the mean energy of its fissions.

        For a non-fissile target such as U238, that mean is far above the library's label.
        """
        labels_mev = self.library.energy_mev
        if not self.library.is_fast_set[0]:
            return labels_mev
        fast_mev = build_neutron_spectrum(FAST, find_target(self.isotope), labels_mev[0]).mean_mev
        return np.append(fast_mev, labels_mev[1:]) if (fast_mev < labels_mev[1:]).all() else labels_mev

    @cached_property
    def _set_weights(self) -> Array:
        """The weight of each of the library's sets for `neutrons`."""
        neutrons = self.neutrons
        if self.library.is_fast_set[0]:  # a spectrum average represents all spectra with its mean energy
            neutrons = build_monoenergetic_spectrum(neutrons.mean_mev)
        interpolation = build_interpolation_matrix(neutrons.energy_mev, self._set_energies_mev)
        return neutrons.fission_fractions @ interpolation

    @property
    def energy_mev(self) -> float:
        return float(self._set_weights @ self._set_energies_mev)

    @property
    def states(self) -> Array:
        return self.library.states

    @property
    def value(self) -> Array:
        return self._set_weights @ self.library.independent

    def compute_covariance_factor(self, response: Array) -> Array:
        """Return F such that F.T @ F is the covariance of `value @ response`.

        Libraries state no correlations, so these come from conditioning on chain yields and conserved sums.
        """
        unconstrained_factor, constraint_basis = self._covariance_terms
        factor = unconstrained_factor @ response
        return factor - constraint_basis @ (constraint_basis.T @ factor)

    @cached_property
    def _covariance_terms(self) -> tuple[sparse.csr_array, Array]:
        """The unconstrained factor [row, state], and the directions [row, constraint] to project out."""
        mass_numbers, charge, value = get_mass_number(self.states), get_charge(self.states), self.value
        masses, chain_indices = np.unique(mass_numbers, return_inverse=True)
        membership = np.eye(len(masses))[chain_indices]
        chain_yields = (value @ membership).clip(1e-30)
        charge_offset = charge - ((value * charge) @ membership / chain_yields)[chain_indices]
        charge_variance = ((value * charge_offset**2) @ membership / chain_yields).clip(0.1)
        # Each row shifts the mean charge of one chain by 1.
        unit_shifts = membership.T * (value * charge_offset / charge_variance[chain_indices])
        peak_sign = np.sign(np.average(masses, weights=chain_yields) - masses)
        shifts = np.vstack([CHAIN_CHARGE_SIGMA * unit_shifts, POLARISATION_SIGMA * peak_sign @ unit_shifts])
        sigma = self._set_weights @ self.library.independent_uncertainty
        factor = sparse.vstack([sparse.diags_array(sigma), shifts], format="csr")

        # The chain yields, the fragment count, the total charge, and the total mass (the prompt neutrons).
        constraints = np.column_stack([membership, np.ones(len(value)), charge, mass_numbers])
        chain_sigma = CHAIN_ERROR_SCALE * self._set_weights @ self.library.sum_by_mass(masses)[1]
        constraint_sigma = np.append(chain_sigma, [0, TOTAL_CHARGE_SIGMA, TOTAL_MASS_SIGMA])
        constraint_rows = np.vstack([factor @ constraints, np.diag(constraint_sigma.clip(1e-12))])
        factor.resize(len(constraint_rows), len(value))  # the constraints' own errors move no yield
        return factor, np.linalg.qr(constraint_rows)[0]
