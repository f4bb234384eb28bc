"""The time shapes of the systematics. A time shape multiplies the exposure of each channel and sample.

A systematic has one pull per shape of its family. The squares of a family's smooth shapes sum to 1, so that
they form a Gaussian process of unit variance.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nuctl.arrays import Array
from nuctl.spectra.isotopes import (
    KNOWN_ISOTOPES,
    MAIN_ISOTOPES,
    Isotopes,
    build_fraction_correlation,
    get_mev_per_fission,
)

CONSTANT, FRACTIONS, ENERGY_PER_FISSION = "constant", "fission fractions", "energy per fission"
BURNUP, CYCLE, DRIFT = "burn-up", "cycle", "drift"
TIME_DEPENDENT_FAMILIES = (BURNUP, CYCLE, DRIFT)  # Zeng et al. do not model these
# The errors are periodic after this many cycles or drift periods. That bounds the number of pulls, and
# overestimates the uncertainty.
MAX_SHAPE_PERIODS = 40


class TimeShape(NamedTuple):
    """The time dependence of one pull."""

    family: str
    label: str  # appended to the systematic's name in the name of the pull
    factor: Array  # [..., channel, sample] for the leading channels; a single channel broadcasts to all


def iter_fuel_shapes(fission_rates: Array, isotopes: Isotopes) -> Iterator[TimeShape]:
    """Yield the shapes for constant errors of the fission fractions and of the energies per fission.

    `fission_rates` is [..., reactor, isotope, sample].
    """
    power_fractions = _compute_power_fractions(fission_rates, isotopes)
    for isotope, mode in zip(
        isotopes, np.linalg.cholesky(build_fraction_correlation(isotopes)).T, strict=True
    ):
        mode_number = KNOWN_ISOTOPES.index(isotope) + 1  # independent of the axis, like the stored true pulls
        relative_change = _compute_change_at_fixed_power(mode, power_fractions)
        yield TimeShape(FRACTIONS, f" {mode_number}", _flatten_channels(relative_change))
    for isotope_index, isotope in enumerate(isotopes):
        relative_change = -power_fractions[..., [isotope_index] * len(isotopes), :]
        yield TimeShape(ENERGY_PER_FISSION, f", {isotope}", _flatten_channels(relative_change))


def iter_burnup_shapes(
    fission_rates: Array, isotopes: Isotopes, cycle: Array, burnup_days: Array, width_days: float
) -> Iterator[TimeShape]:
    """Yield the shapes for errors of the fractions that depend on the burn-up or on the cycle.

    `cycle` and `burnup_days` are [reactor, sample], and `width_days` is the correlation length in burn-up.
    """
    power_fractions = _compute_power_fractions(fission_rates, isotopes)
    relative_changes = [
        _compute_change_at_fixed_power(mode, power_fractions) for mode in _compute_relative_modes(isotopes)
    ]
    weights = [
        (BURNUP, f"at {(index - 1) * width_days:g} days", basis_function)
        for index, basis_function in _iter_gaussian_basis(burnup_days / width_days)
    ]
    wrapped_cycle = cycle % MAX_SHAPE_PERIODS
    weights += [
        (CYCLE, f"in cycle {index + 1}", wrapped_cycle == index) for index in np.unique(wrapped_cycle)
    ]
    for family, label, weight in weights:
        for mode_number, change in enumerate(relative_changes, start=1):
            yield TimeShape(family, f" {mode_number} {label}", _flatten_channels(change * weight[:, None]))


def iter_drift_shapes(day: Array, width_days: float) -> Iterator[TimeShape]:
    """Yield the shapes of a drift with the correlation length `width_days`, at the times `day`."""
    for index, basis_function in _iter_gaussian_basis(day / width_days):
        yield TimeShape(DRIFT, f" in period {index}", basis_function[None])


def _compute_relative_modes(isotopes: Isotopes) -> Array:
    """Return the error modes [mode, isotope] of the fractions, without the common scaling.

    Normalization cancels a common factor, so there is one mode fewer than isotopes. Errors are relative to
    the mean of the main isotopes, so extra isotopes do not change the modes of the main ones.
    """
    identity, main_count = np.eye(len(isotopes)), len(MAIN_ISOTOPES)
    centring = identity - np.isin(isotopes, MAIN_ISOTOPES) / main_count
    covariance = centring @ build_fraction_correlation(isotopes) @ centring.T
    # The centred errors of the main isotopes sum to 0, which determines the last of them.
    dependent_index = main_count - 1
    independent = np.delete(np.arange(len(isotopes)), dependent_index)
    to_all_isotopes = identity[independent]
    to_all_isotopes[:dependent_index, dependent_index] = -1
    return np.linalg.cholesky(covariance[np.ix_(independent, independent)]).T @ to_all_isotopes


def _iter_gaussian_basis(position: Array) -> Iterator[tuple[int, Array]]:
    """Yield the index and the values at `position` of truncated Gaussians centred on the integers.

    Their sum with standard normal weights has the correlation exp(-d²/2) at a distance d.
    """
    centres = np.floor(position)[..., None] + np.arange(-1, 3)
    values = np.exp(-((position[..., None] - centres) ** 2)) - np.exp(-4)
    values /= np.linalg.norm(values, axis=-1, keepdims=True)
    indices = (centres.astype(int) + 1) % MAX_SHAPE_PERIODS
    for index in np.unique(indices):
        yield int(index), (values * (indices == index)).sum(axis=-1)


def _compute_power_fractions(fission_rates: Array, isotopes: Isotopes) -> Array:
    """Return each isotope's fraction of the thermal power, as [..., isotope, sample]."""
    power = fission_rates * get_mev_per_fission(isotopes)[:, None]
    total_power = power.sum(axis=-2, keepdims=True)
    return power / np.where(total_power == 0, 1, total_power)


def _compute_change_at_fixed_power(fraction_errors: Array, power_fractions: Array) -> Array:
    """Return the relative change of each isotope's fissions for the relative `fraction_errors` [isotope]."""
    return fraction_errors[:, None] - (fraction_errors @ power_fractions)[..., None, :]


def _flatten_channels(factor: Array) -> Array:
    """Reshape [..., reactor, isotope, sample] to [..., channel, sample]."""
    return factor.reshape(*factor.shape[:-3], -1, factor.shape[-1])
