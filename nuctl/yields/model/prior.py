"""Eq. 1, first line: the distribution of the network's weights after training on a physics model."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.linalg import eigh

from nuctl.arrays import Array, build_interpolation_matrix
from nuctl.nuclear.nuclides import Target
from nuctl.yields.model.energies import select_knots
from nuctl.yields.model.network import TRAINING_STEP_COUNT, YieldNetwork, train_network
from nuctl.yields.model.physics import NOMINAL_EVENT_COUNT, ModelTable

MODEL_ERROR = 0.5  # of ln Y at one point; it is correlated across energies, so more energies do not reduce it
WEIGHT_SD = 0.1  # prior width about the trained weights
DIRECTION_COUNT = 64
MIN_SIGNIFICANT_YIELD = 1e-4
MAX_ENERGY_GAP_MEV = 2.5

type StepCallback = Callable[[Array], object]  # receives the parameters after each optimisation step


@dataclass(frozen=True)
class PretrainedNetwork:
    """A network with Gaussian weights `weights + directions @ x`, for independent standard normal x."""

    preset: str
    network: YieldNetwork
    table: ModelTable  # the training data
    weights: Array
    directions: Array

    @property
    def target(self) -> Target:
        return self.table.target

    def compute_yields(self, energy_mev: Array) -> Array:
        """Compute normalised yields [energy, nuclide] at the mean weights."""
        return _normalize_log_yields(self.network.compute_log_yields(self.weights, energy_mev))

    def compute_direction_jacobian(self, energy_mev: Array) -> Array:
        """Compute the derivative of ln Y along `directions`, as [energy, nuclide, direction]."""
        jacobians = (self.network.compute_jacobian(self.weights, energy) for energy in energy_mev[:, None])
        return np.array([jacobian @ self.directions for jacobian in jacobians])


def _normalize_log_yields(log_yields: Array) -> Array:
    """Exponentiate `log_yields` [energy, nuclide], and scale each row to sum to 2."""
    yields = np.exp(log_yields - log_yields.max(axis=1, keepdims=True))
    return 2 * yields / yields.sum(axis=1, keepdims=True)


def compute_model_error(yields: Array) -> Array:
    """Compute the standard deviation of ln Y for a physics model's `yields` [energy, nuclide]."""
    return MODEL_ERROR * np.sqrt(len(yields) * (1 + 3 / (1 + NOMINAL_EVENT_COUNT * yields)))


def pretrain_network(
    table: ModelTable, *, preset: str, seed: int, on_step: StepCallback = lambda weights: None
) -> PretrainedNetwork:
    """Train a network on `table`, and compute the Laplace approximation with the model error as noise."""
    network, training_table = YieldNetwork.from_preset(table.target, preset), _downsample_energies(table)
    initial_weights = weights = network.draw_initial_weights(np.random.default_rng(seed))
    on_step(initial_weights)
    for weights in train_network(network, _fill_gaps(training_table), initial_weights, TRAINING_STEP_COUNT):
        on_step(weights)
    directions = _compute_directions(network, training_table, weights)
    return PretrainedNetwork(preset, network, table, weights, directions)


def _interpolate_table(table: ModelTable, energy_mev: Array) -> ModelTable:
    """Interpolate `table` linearly to `energy_mev`."""
    yields = build_interpolation_matrix(energy_mev, table.energy_mev) @ table.value
    return ModelTable(table.target, energy_mev, yields)


def _downsample_energies(table: ModelTable) -> ModelTable:
    """Interpolate `table` to the knots if it has more energies than there are knots."""
    knots_mev = select_knots(table.energy_mev[0], table.energy_mev[-1])
    return table if len(table.energy_mev) <= len(knots_mev) else _interpolate_table(table, knots_mev)


def _fill_gaps(table: ModelTable) -> ModelTable:
    """Interpolate across gaps over MAX_ENERGY_GAP_MEV, in which the network would be unconstrained."""
    segments = [table.energy_mev[:1]]
    for low_mev, high_mev in pairwise(table.energy_mev):
        interval_count = math.ceil((high_mev - low_mev) / MAX_ENERGY_GAP_MEV)
        segments.append(np.linspace(low_mev, high_mev, 1 + interval_count)[1:])
    return _interpolate_table(table, np.concatenate(segments))


def _compute_directions(network: YieldNetwork, table: ModelTable, weights: Array) -> Array:
    """Compute the directions [weight, direction] of the weight covariance that change the yields most."""
    precision = np.eye(network.weight_count) / WEIGHT_SD**2
    for energy, error in zip(table.energy_mev[:, None], compute_model_error(table.value), strict=True):
        jacobian = network.compute_jacobian(weights, energy) / error[:, None]
        precision += jacobian.T @ jacobian
    sensitivity = np.zeros_like(precision)
    for energy in np.linspace(0, table.energy_mev[-1], 5)[:, None]:
        yields = _normalize_log_yields(network.compute_log_yields(weights, energy))[0]
        significance = np.sqrt(yields / (yields + MIN_SIGNIFICANT_YIELD))
        jacobian = network.compute_jacobian(weights, energy)
        jacobian = (jacobian - yields @ jacobian / 2) * significance[:, None]
        sensitivity += jacobian.T @ jacobian
    eigenvectors = eigh(sensitivity, precision)[1]
    return eigenvectors[:, ::-1][:, :DIRECTION_COUNT].copy()
