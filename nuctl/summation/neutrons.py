"""The delayed neutrons after one fission, and their fits in six and in eight groups."""

from collections.abc import Mapping

import numpy as np

from nuctl.arrays import Array
from nuctl.nuclear.neutron_emission import read_evaluated_delayed_neutrons
from nuctl.summation.branchings import Branchings
from nuctl.summation.chains import DecayChains
from nuctl.summation.emission import Emissions
from nuctl.summation.parts import DelayedNeutrons, NeutronGroups
from nuctl.summation.pulse import CorrelatedValues, iter_pulse_responses
from nuctl.summation.yields import IndependentYields

NEUTRON_TIMES_S = np.logspace(-1, 2.5, 36)
# The common half-lives of the eight-group model (Spriggs, Campbell and Piksaikin, 2002).
EIGHT_GROUP_HALF_LIVES_S = np.array([55.6, 24.5, 16.3, 5.21, 2.37, 1.04, 0.424, 0.195])
SIX_GROUP_START_S = np.array([55.0, 22.0, 6.0, 2.2, 0.5, 0.15])
SUM_WEIGHT = 100.0  # of the residual of the abundances' sum, against the relative residual of one rate


def compute_delayed_neutrons(
    chains: DecayChains,
    branchings: Branchings,
    emissions: Emissions,
    yields_by_isotope: Mapping[str, IndependentYields],
) -> tuple[DelayedNeutrons, NeutronGroups, NeutronGroups] | tuple[None, None, None]:
    """Return the delayed neutrons and their six and eight groups, or None if an isotope has no precursor."""
    pair = emissions.neutrons, emissions.neutron_half_life
    responses = list(
        iter_pulse_responses(chains, branchings, list(yields_by_isotope.values()), pair, NEUTRON_TIMES_S)
    )
    value, sigma = np.array([(neutrons.value, neutrons.sigma) for neutrons, _ in responses]).swapaxes(0, 1)
    if not (value[:, -1] > 0).all():
        return None, None, None
    half_lives = [_divide_by_total(weighted, neutrons) for neutrons, weighted in responses]
    shapes = [_divide_by_total(neutrons, neutrons) for neutrons, _ in responses]
    evaluated = [
        read_evaluated_delayed_neutrons(isotope, yields.energy_mev)
        for isotope, yields in yields_by_isotope.items()
    ]
    delayed_neutrons = DelayedNeutrons(
        time_s=NEUTRON_TIMES_S,
        rate_per_s=value[:, :-1],
        rate_sigma_per_s=sigma[:, :-1],
        total=value[:, -1],
        total_sigma=sigma[:, -1],
        evaluated_total=np.array(evaluated),
        mean_half_life_s=np.array([half_life.value[-1] for half_life in half_lives]),
        mean_half_life_sigma_s=np.array([half_life.sigma[-1] for half_life in half_lives]),
    )
    six_groups = [fit_groups(shape, SIX_GROUP_START_S, fit_half_lives=True) for shape in shapes]
    eight_groups = [fit_groups(shape, EIGHT_GROUP_HALF_LIVES_S, fit_half_lives=False) for shape in shapes]
    return delayed_neutrons, _stack_groups(six_groups), _stack_groups(eight_groups)


def fit_groups(shape: CorrelatedValues, start_s: Array, *, fit_half_lives: bool) -> CorrelatedValues:
    """Fit a sum of exponentials, with abundances that sum to 1, by least squares in the relative rate.

    `shape` has the rates at NEUTRON_TIMES_S per delayed neutron, and last their integral 1. The result has
    the abundances, and then the half-lives in decreasing order, whose fit starts at `start_s`.
    """
    from scipy.optimize import approx_fprime, least_squares  # slow to import

    group_count, fixed_s = len(start_s), start_s[: 0 if fit_half_lives else None]
    weights = np.append(1 / shape.value[:-1].clip(1e-9), SUM_WEIGHT)

    def compute_jacobian(parameters: Array) -> Array:
        abundance, half_life_s = np.append(parameters, fixed_s).reshape(2, -1)
        exponent = np.log(2) * NEUTRON_TIMES_S[:, None] / half_life_s
        basis = np.log(2) / half_life_s * np.exp(-exponent)
        rows = np.hstack([basis, abundance * basis * (exponent - 1) / half_life_s])
        return weights[:, None] * np.vstack([rows, np.repeat([1, 0], group_count)])[:, : len(parameters)]

    def compute_residuals(parameters: Array) -> Array:
        return (
            compute_jacobian(parameters)[:, :group_count] @ parameters[:group_count] - weights * shape.value
        )

    start = np.append(np.full(group_count, 1 / group_count), start_s[len(fixed_s) :])
    fit = least_squares(compute_residuals, start, compute_jacobian, bounds=(0, np.inf), x_scale=start)
    # The derivative of the minimum by the rates, which also set the weights, with the full Hessian.
    hessian = fit.jac.T @ fit.jac + approx_fprime(fit.x, lambda point: fit.fun @ compute_jacobian(point))
    factor = shape.covariance_factor * weights * (1 + 2 * fit.fun) @ (fit.jac @ np.linalg.pinv(hessian))
    fit.x[:group_count] /= fit.x[:group_count].sum()
    value, factor = np.append(fit.x, fixed_s), np.pad(factor, ((0, 0), (0, len(fixed_s))))
    order = np.add.outer([0, group_count], np.argsort(-value[group_count:])).ravel()
    return CorrelatedValues(value[order], factor[:, order])


def _divide_by_total(numerator: CorrelatedValues, neutrons: CorrelatedValues) -> CorrelatedValues:
    """Return `numerator` over the last column of `neutrons`, with the correlation between the two."""
    total, total_factor = neutrons.value[-1], neutrons.covariance_factor[:, -1:]
    ratio = numerator.value / total
    return CorrelatedValues(ratio, (numerator.covariance_factor - total_factor * ratio) / total)


def _stack_groups(fits: list[CorrelatedValues]) -> NeutronGroups:
    abundance, half_life_s = np.hsplit(np.array([fit.value for fit in fits]), 2)
    return NeutronGroups(abundance, half_life_s, np.array([factor.T @ factor for _, factor in fits]))
