"""Hamiltonian Monte Carlo for a density that is close to a standard normal, vectorized over chains.

The dynamics of the standard normal are a rotation, which is integrated exactly (Shahbaba et al., "Split
Hamiltonian Monte Carlo", 2014). Only the non-Gaussian residual limits the step size, so a few steps give an
independent point even in thousands of dimensions. The Metropolis test makes the draws exact for any residual.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import NuctlError

# Maps positions [chain, dimension] to the log density [chain] and its gradient [chain, dimension].
LogDensity = Callable[[Array], tuple[Array, Array]]

QUARTER_TURN = math.pi / 2  # the rotation angle that gives an independent draw of a standard normal
STEP_SIZE_JITTER = 0.2  # relative; prevents periodic trajectories
MIN_STEP_SIZE = 1e-4
DIVERGENCE_THRESHOLD = 1000  # on the energy error
MAX_START_HALVINGS = 30


class MarkovChains(NamedTuple):
    """The draws and diagnostics that `sample_chains` returns."""

    positions: Array  # [chain, draw, dimension]
    log_density: Array  # [chain, draw]
    acceptance: Array  # [chain]: mean acceptance probability
    divergences: Array  # [chain]: number of trajectories that diverged or left the density's support
    gradient_count: int  # gradient evaluations per chain, including warm-up


class _ChainState(NamedTuple):
    position: Array
    log_density: Array
    force: Array  # the gradient of the log density minus that of the standard normal


@np.errstate(all="ignore")
def sample_chains(
    log_density: LogDensity,
    start: Array,
    rng: np.random.Generator,
    *,
    warmup_count: int,
    draw_count: int,
    first_step: float = QUARTER_TURN,
    max_steps: int = 100,
    max_quarter_turns: float = 1,
    target_acceptance: float = 0.8,
) -> MarkovChains:
    """Run one chain from each row of `start`, in the dtype of `start`.

    Args:
        log_density: The target. A trajectory that ends at a non-finite value is rejected.
        start: Initial positions [chain, dimension]. One with a non-finite density is moved towards 0.
        rng: Source of all random numbers.
        warmup_count: Number of discarded draws, during which the step size of all chains is adapted.
        draw_count: Number of draws to keep per chain.
        first_step: Initial step size, in radians.
        max_steps: Maximum number of integration steps per quarter turn.
        max_quarter_turns: Maximum trajectory length. Values above 1 improve mixing in directions
            that are wider than the metric assumes.
        target_acceptance: Mean acceptance probability to which the step size is adapted.

    Raises:
        NuctlError: If no start has a finite density, or the step size falls below MIN_STEP_SIZE.
    """
    state, chain_count = _find_initial_state(log_density, start), len(start)
    positions = np.empty((chain_count, draw_count, start.shape[1]), start.dtype)
    log_densities = np.empty((chain_count, draw_count))
    mean_acceptance, divergences = np.zeros(chain_count), np.zeros(chain_count, int)
    step_size, gradient_count = first_step, 1
    step_size_history: list[float] = []
    for index in range(-warmup_count, draw_count):
        step_count = min(math.ceil(QUARTER_TURN / step_size), max_steps)
        angle = min(
            step_size if index < 0 or step_count == max_steps else math.inf, QUARTER_TURN / step_count
        )
        if max_quarter_turns > 1 and index >= -warmup_count // 2:
            step_count = round(step_count * rng.uniform(1, max_quarter_turns))
        angles = angle * rng.uniform(1 - STEP_SIZE_JITTER, 1 + STEP_SIZE_JITTER, (chain_count, 1))
        momentum = rng.standard_normal(start.shape, start.dtype)
        proposal, energy_error = _integrate_trajectory(
            log_density, state, momentum, angles.astype(start.dtype), step_count
        )
        acceptance = np.exp(-energy_error.clip(0))
        is_accepted = rng.random(chain_count) < acceptance
        for current, proposed in zip(state, proposal, strict=True):
            current[is_accepted] = proposed[is_accepted]
        gradient_count += step_count
        if index >= 0:
            positions[:, index], log_densities[:, index] = state.position, state.log_density
            mean_acceptance += acceptance / draw_count
            divergences += energy_error > DIVERGENCE_THRESHOLD
            continue
        gain = 2 / math.sqrt(len(step_size_history) + 4)
        step_size = min(step_size * math.exp(gain * (acceptance.mean() - target_acceptance)), QUARTER_TURN)
        step_size_history.append(step_size)
        if index == -1:
            step_size = float(np.median(step_size_history[2 * warmup_count // 3 :]))
        if step_size < MIN_STEP_SIZE:
            raise NuctlError(
                f"the sampler cannot move: its step size fell below {MIN_STEP_SIZE:g}, so the posterior is "
                "too far from Gaussian"
            )
    return MarkovChains(positions, log_densities, mean_acceptance, divergences, gradient_count)


def _evaluate_state(log_density: LogDensity, position: Array) -> _ChainState:
    value, gradient = log_density(position)
    return _ChainState(position, np.array(value, float), np.asarray(gradient, position.dtype) + position)


def _find_initial_state(log_density: LogDensity, start: Array) -> _ChainState:
    """Halve each row of `start` until its density and gradient are finite, and return that state."""
    position = start.copy()
    for _ in range(MAX_START_HALVINGS):
        state = _evaluate_state(log_density, position)
        is_invalid = ~np.isfinite(state.log_density + state.force.sum(axis=1))
        if not is_invalid.any():
            return state
        position[is_invalid] /= 2
    raise NuctlError("the sampler cannot start: the posterior is not finite at its mode")


def _integrate_trajectory(
    log_density: LogDensity, start: _ChainState, momentum: Array, angles: Array, step_count: int
) -> tuple[_ChainState, Array]:
    """Return the state after `step_count` steps, and the energy error [chain] (inf if it is not finite)."""
    state, initial_squared_momentum = start, np.square(momentum, dtype=float).sum(axis=1)
    cos, sin, half_step = np.cos(angles), np.sin(angles), angles / 2
    for _ in range(step_count):
        momentum = momentum + half_step * state.force
        position, momentum = cos * state.position + sin * momentum, cos * momentum - sin * state.position
        state = _evaluate_state(log_density, position)
        momentum += half_step * state.force
    kinetic_change = (np.square(momentum, dtype=float).sum(axis=1) - initial_squared_momentum) / 2
    energy_error = kinetic_change + start.log_density - state.log_density
    return state, np.where(np.isfinite(energy_error), energy_error, np.inf)
