"""The emission after one fission, and its covariance, from the Laplace transform of the decay chains.

In that domain each state is the filter λ / (s + λ), so the derivatives by branching fractions and half-lives,
which are convolutions in time, become products.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nuctl.arrays import Array
from nuctl.summation.branchings import Branchings
from nuctl.summation.chains import DecayChains
from nuctl.summation.emission import Emission
from nuctl.summation.irradiation import DAY_S
from nuctl.summation.yields import IndependentYields

# The upper half of Talbot's contour, with the parameters of Trefethen, Weideman and Schmelzer (2006).
# The error is about 3.89 ** -NODE_COUNT of the time integral.
NODE_COUNT = 16
_ANGLES = np.pi * np.arange(1, NODE_COUNT, 2) / NODE_COUNT
_NODES = NODE_COUNT * (0.5017 * _ANGLES / np.tan(0.6407 * _ANGLES) - 0.6122 + 0.2645j * _ANGLES)
_SLOPES = 0.5017 * (1 / np.tan(0.6407 * _ANGLES) - 0.6407 * _ANGLES / np.sin(0.6407 * _ANGLES) ** 2) + 0.2645j
_WEIGHTS = -2j * np.exp(_NODES) * _SLOPES


class CorrelatedValues(NamedTuple):
    """Values [column], and F [row, column] such that F.T @ F is their covariance."""

    value: Array
    covariance_factor: Array

    @property
    def sigma(self) -> Array:
        return np.linalg.norm(self.covariance_factor, axis=0)


def iter_pulse_responses(
    chains: DecayChains,
    branchings: Branchings,
    yield_sets: Sequence[IndependentYields],
    emissions: Sequence[Emission],
    time_s: Array,
) -> Iterator[list[CorrelatedValues]]:
    """For each of `yield_sets`, yield an estimate of each of `emissions` after one fission.

    The columns are the rates per second at `time_s`, and last the integral over all time. The estimates of
    one yield set have the same rows, so that they can be combined.
    """
    nodes = np.vstack([_NODES / time_s[:, None], 0 * _NODES])  # [column, node]
    weights = np.vstack([_WEIGHTS / time_s[:, None], np.full(len(_NODES), 1 / len(_NODES))])
    rate_per_s = chains.rate_per_day[:, None] / DAY_S
    filters = rate_per_s / (nodes.ravel() + rate_per_s)  # [eigenmode, column × node]
    relative_half_life_sigma = np.array([[d.half_life_sigma_s / d.half_life_s] for d in chains.decays])

    def invert(transform: Array, other_transform: Array) -> Array:
        """Return the convolution [row, column] of two transforms, of which one includes `weights`."""
        shape = -1, *nodes.shape
        return np.einsum("rcn,rcn->rc", transform.reshape(shape), other_transform.reshape(shape)).real

    def sum_nodes(weighted_transform: Array) -> Array:
        return weighted_transform.real.reshape(-1, *nodes.shape).sum(axis=-1)

    # The emission per unit initial yield of each state, and per unit fraction of each mode.
    responses = [
        chains.left_eigenvectors.T @ (filters * (emission.value @ chains.right_eigenvectors)[:, None])
        for emission in emissions
    ]
    mode_responses = [branchings.daughter_change @ response for response in responses]
    time_responses = [sum_nodes(response * weights.ravel()) for response in responses]
    for yields in yield_sets:
        selection = chains.build_selection_matrix(yields.states)
        amplitudes = chains.left_eigenvectors @ (selection @ yields.value)
        activity = chains.right_eigenvectors @ (filters * weights.ravel() * amplitudes[:, None])
        time_activity, parent_activity = sum_nodes(activity), activity[branchings.parents]
        half_life_activity = activity * (relative_half_life_sigma / rate_per_s) * nodes.ravel()
        estimates = []
        for emission, response, mode_response, time_response in zip(
            emissions, responses, mode_responses, time_responses, strict=True
        ):
            daughter_change = invert(parent_activity, mode_response)
            factors = [
                yields.compute_covariance_factor(selection.T @ time_response),
                emission.compute_covariance_factor(branchings, time_activity, daughter_change),
                invert(half_life_activity, response),
            ]
            estimates.append(CorrelatedValues(emission.value @ time_activity, np.vstack(factors)))
        yield estimates
