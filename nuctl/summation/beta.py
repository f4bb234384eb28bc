"""The spectrum of single beta branches. docs/summation-method.md states each formula and its source.

Inside this module, energies are in electron masses and lengths in reduced Compton wavelengths. As in the
formulas, w is the electron's total energy, w0 its maximum, and az is α times the daughter's charge.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy.special import gammaln, loggamma, spence

from nuctl.arrays import Array
from nuctl.spectra.ibd import ELECTRON_MEV, PROTON_MEV, G

PARTICLES = ("antineutrino", "electron")
ALPHA = 1 / 137.035999
COMPTON_FM = 386.15927
ISOVECTOR_MOMENT = 4.706
WEAK_MAGNETISM_SLOPE = 2 / 3 * (ISOVECTOR_MOMENT - 0.5) / G * ELECTRON_MEV / PROTON_MEV

# Wilkinson's b(x, n) for L0: a row for each n from -1 to 5, and a column for each power of αZ from 1 to 6.
_WILKINSON = np.array(
    [
        [0.115, -1.8123, 8.2498, -11.223, -14.854, 32.086],
        [-0.00062, 0.007165, 0.01841, -0.53736, 1.2691, -1.5467],
        [0.02482, -0.5975, 4.84199, -15.3374, 23.9774, -12.6534],
        [-0.14038, 3.64953, -38.8143, 172.1368, -346.708, 288.7873],
        [0.008152, -1.15664, 49.9663, -273.711, 657.6292, -603.7033],
        [1.2145, -23.9931, 149.9718, -471.2985, 662.1909, -305.6804],
        [-1.5632, 33.4192, -255.1333, 938.5297, -1641.2845, 1095.358],
    ]
)
_SCREENING = ((1, 8, 13, 16, 23, 27, 29, 49, 84), (1, 1.42, 1.484, 1.497, 1.52, 1.544, 1.561, 1.637, 1.838))

# A branch is evaluated at uniform steps of sqrt(kinetic energy / endpoint), which resolves the
# Coulomb step at zero. The interpolating polynomial through the six nearest nodes is integrated exactly.
_STEP_COUNT, _STENCIL_SIZE = 64, 6
_NODES = np.linspace(0, 1, _STEP_COUNT + 1)
_STEP_INDICES = np.arange(_STEP_COUNT)[:, None]
_STENCIL = np.clip(_STEP_INDICES - (_STENCIL_SIZE // 2 - 1), 0, _STEP_COUNT + 1 - _STENCIL_SIZE) + np.arange(
    _STENCIL_SIZE
)
_POLYNOMIALS = np.linalg.inv((_STENCIL - _STEP_INDICES)[..., None] ** np.arange(_STENCIL_SIZE))
_ANTIDERIVATIVES = np.zeros((_STEP_COUNT, _STEP_COUNT + 1, _STENCIL_SIZE))  # [step, node, power - 1]
_ANTIDERIVATIVES[_STEP_INDICES, _STENCIL] = _POLYNOMIALS.transpose(0, 2, 1) / np.arange(1, _STENCIL_SIZE + 1)
_WEIGHTS = _ANTIDERIVATIVES.sum(axis=(0, 2))


class BetaBranches:
    """Beta branches of unit intensity. `charge` is the daughter's.

    `order` is the change of spin of a unique forbidden transition, and 1 for the allowed shape.
    """

    def __init__(self, charge: Array, mass: Array, endpoint_mev: Array, order: Array | int = 1) -> None:
        self.endpoint_mev = np.asarray(endpoint_mev, float)
        self.order = np.broadcast_to(order, self.endpoint_mev.shape)
        charge, mass = (np.broadcast_to(array, self.endpoint_mev.shape)[:, None] for array in (charge, mass))
        self._az = ALPHA * charge
        self._radius = (1.121 * mass ** (1 / 3) + 2.426 * mass ** (-1 / 3) - 6.614 / mass) / COMPTON_FM
        self._w0 = 1 + self.endpoint_mev[:, None] / ELECTRON_MEV
        self._w = 1 + (self._w0 - 1) * _NODES[1:-1] ** 2
        potential = ALPHA**2 * (charge - 1) ** (4 / 3) * np.interp(charge - 1, *_SCREENING)
        self._screened_w = np.maximum(self._w - potential, 1 + 1e-6)

        w, neutrino = self._w, self._w0 - self._w
        self._log_fermi = _compute_log_fermi(self._az, self._radius, self._screened_w, 1)
        momentum = np.sqrt(self._screened_w**2 - 1)
        phase_space = momentum * self._screened_w * np.exp(self._log_fermi) * neutrino**2
        weak_magnetism = 1 + WEAK_MAGNETISM_SLOPE * (w - 1 / w - neutrino)
        self._allowed_density = phase_space * (
            _compute_finite_size_factor(self._az, self._radius, w, self._w0) * weak_magnetism
        )
        self._shape_factor = self.compute_shape_factor(self.order)

    def compute_shape_factor(self, order: Array) -> Array:
        """Return the unique forbidden shape factor [branch, node] for the spin changes `order`."""
        factor = np.ones_like(self._w)
        for spin_change in np.unique(order[order > 1]):
            rows = order == spin_change
            az, radius, w = self._az[rows], self._radius[rows], self._screened_w[rows]
            momentum_squared, neutrino_squared = w**2 - 1, (self._w0[rows] - self._w[rows]) ** 2
            factor[rows] = 0
            for k in range(1, spin_change + 1):
                ratio = np.exp(_compute_log_fermi(az, radius, w, k) - self._log_fermi[rows]) if k > 1 else 1
                coulomb = ratio * (k + np.sqrt(k**2 - az**2)) / (k * (1 + np.sqrt(1 - az**2)))
                divisor = math.factorial(2 * k - 1) * math.factorial(2 * (spin_change - k) + 1)
                factor[rows] += (
                    coulomb * momentum_squared ** (k - 1) * neutrino_squared ** (spin_change - k) / divisor
                )
        return factor

    @property
    def electron_mev(self) -> Array:
        """The kinetic energy of the electron, as [branch, node]."""
        return (self._w - 1) * ELECTRON_MEV

    @property
    def mean_electron_mev(self) -> Array:
        """The mean kinetic energy as libraries define it, without the loss to inner bremsstrahlung."""
        density = self._allowed_density * self._shape_factor * _NODES[1:-1]
        return (density * self.electron_mev) @ _WEIGHTS[1:-1] / (density @ _WEIGHTS[1:-1])

    def integrate_bins(
        self, particle: str, edges_mev: Array, variation: ShapeVariation | None = None
    ) -> Array:
        """Return the fraction of each branch's `particle` spectrum in each bin, as [branch, bin]."""
        is_electron = particle == "electron"
        radiative = _compute_sirlin_g(self._w, self._w0) if is_electron else _compute_sirlin_h(self._w)
        density = self._allowed_density * self._shape_factor * (variation(self) if variation else 1)
        density = np.pad(density * (1 + ALPHA / (2 * np.pi) * radiative) * _NODES[1:-1], ((0, 0), (1, 1)))
        density /= (density @ _WEIGHTS)[:, None]
        # The antiderivative within each step, as [power - 1, branch × step].
        coefficients = (density @ _ANTIDERIVATIVES.transpose(2, 1, 0)).reshape(_STENCIL_SIZE, -1)
        step_integrals = coefficients.sum(axis=0).reshape(-1, _STEP_COUNT)
        cdf_at_step = (np.cumsum(step_integrals, axis=1) - step_integrals).ravel()

        branch_indices, edge_indices = np.nonzero(edges_mev < self.endpoint_mev[:, None])
        energy_fraction = edges_mev[edge_indices] / self.endpoint_mev[branch_indices]
        position = np.sqrt(energy_fraction if is_electron else 1 - energy_fraction) * _STEP_COUNT
        step_indices = np.minimum(position.astype(int), _STEP_COUNT - 1)
        offset, flat_indices = position - step_indices, branch_indices * _STEP_COUNT + step_indices
        electron_cdf = np.zeros(len(flat_indices))
        for coefficient in coefficients[::-1]:  # Horner's scheme
            electron_cdf = (electron_cdf + coefficient[flat_indices]) * offset
        electron_cdf += cdf_at_step[flat_indices]
        survival = np.zeros((len(density), len(edges_mev)))
        survival[branch_indices, edge_indices] = 1 - electron_cdf if is_electron else electron_cdf
        return np.maximum(survival[:, :-1] - survival[:, 1:], 0)


type ShapeVariation = Callable[[BetaBranches], Array]  # a factor on the spectrum, as [branch, node]


def compute_first_unique_factor(branches: BetaBranches) -> Array:
    """Return the factor that gives the allowed branches the first unique forbidden shape."""
    return branches.compute_shape_factor(np.where(branches.order == 1, 2, 1))


def compute_double_magnetism_factor(branches: BetaBranches) -> Array:
    """Return the factor that doubles the slope of the weak magnetism correction."""
    return 1 + 2 * WEAK_MAGNETISM_SLOPE * branches.electron_mev / ELECTRON_MEV


def _compute_log_fermi(az: Array, radius: Array, w: Array, k: int) -> Array:
    """Return the log of the point-charge Fermi function of partial wave `k`, which is F0 for k = 1."""
    gamma, momentum = np.sqrt(k**2 - az**2), np.sqrt(w**2 - 1)
    y = az * w / momentum
    constant = 2 * math.log(k * math.prod(range(1, 2 * k, 2)) * 2**k) - 2 * gammaln(1 + 2 * gamma)
    return (
        constant
        + 2 * (gamma - k) * np.log(2 * momentum * radius)
        + np.pi * y
        + 2 * loggamma(gamma + 1j * y).real
    )


def _compute_finite_size_factor(az: Array, radius: Array, w: Array, w0: Array) -> Array:
    """Return L0 × C, the corrections for the sizes of the charge and the Gamow-Teller density."""
    gamma, wr = np.sqrt(1 - az**2), w * radius
    a = (_WILKINSON @ (az ** np.arange(1, 7)).T)[..., None]
    series = a[6]
    for coefficient in a[5:0:-1]:
        series = series * wr + coefficient
    l0 = (
        1
        + 13 / 60 * az**2
        + 0.41 * (radius - 0.0164) * az**4.5
        - az * (41 - 26 * gamma) / (15 * (2 * gamma - 1)) * wr
        + (a[0] - az * gamma * (17 - 2 * gamma) / (30 * (2 * gamma - 1))) * radius / w
        + series
    )
    c0 = 1 - 233 / 630 * az**2 - (w0 * radius) ** 2 / 5 + 2 / 35 * az * w0 * radius
    return l0 * (c0 + (4 / 9 * w0 * radius - 21 / 35 * az) * wr - 4 / 9 * wr**2)


def _compute_sirlin_terms(w: Array) -> tuple[Array, Array, Array]:
    """Return the electron's speed, artanh(speed) / speed, and the dilogarithm term."""
    speed = np.sqrt(1 - 1 / w**2)
    return speed, np.arctanh(speed) / speed, -4 / speed * spence((1 - speed) / (1 + speed))


def _compute_sirlin_g(w: Array, w0: Array) -> Array:
    """Return Sirlin's g, the radiative correction of the electron spectrum in units of α / 2π."""
    speed, ratio, dilogarithm = _compute_sirlin_terms(w)
    neutrino = w0 - w
    return (
        3 * math.log(PROTON_MEV / ELECTRON_MEV)
        - 3 / 4
        + 4 * (ratio - 1) * (neutrino / (3 * w) - 3 / 2 + np.log(2 * neutrino))
        + dilogarithm
        + ratio * (2 * (1 + speed**2) + neutrino**2 / (6 * w**2) - 4 * ratio * speed)
    )


def _compute_sirlin_h(w: Array) -> Array:
    """Return Sirlin's h, the radiative correction of the antineutrino spectrum in units of α / 2π."""
    speed, ratio, dilogarithm = _compute_sirlin_terms(w)
    return (
        3 * math.log(PROTON_MEV / ELECTRON_MEV)
        + 23 / 4
        + 2 * dilogarithm
        + 8 * (ratio - 1) * np.log(2 * w * speed)
        + 4 * ratio * ((7 + 3 * speed**2) / 8 - 2 * ratio * speed)
    )
