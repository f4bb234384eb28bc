"""Hamiltonian Monte Carlo on the posterior, in coordinates whitened by its Gaussian approximation."""

import math
from typing import Any, NamedTuple

import numpy as np

from nuctl.arrays import Array, raise_mmap_threshold
from nuctl.statistics.adaptation import sample_adapted_chains
from nuctl.statistics.streams import StreamPurpose, create_rng
from nuctl.yields.inference.density import ConditionalDensity
from nuctl.yields.inference.laplace import GaussianApproximation

CHAINS_PER_GROUP = 8
WARMUP_COUNT = 40
RETRY_ACCEPTANCE = 0.9  # only the default preset is retried
TRAJECTORY_OPTIONS_BY_PRESET: dict[str, dict[str, Any]] = {
    "default": {"first_step": 0.2, "max_steps": 30, "max_quarter_turns": 1.7, "target_acceptance": 0.8},
    # The posterior of all network weights is a thin, curved sheet. Its curvature needs small steps, and its
    # extent long trajectories.
    "paper": {"first_step": 0.03, "max_steps": 60, "max_quarter_turns": 6, "target_acceptance": 0.95},
}
# The lengths of the pilot runs, relative to the draws. The Laplace approximation of all network weights is
# up to 40 times too narrow, so that metric is adapted.
PILOT_FRACTIONS_BY_PRESET = {"default": (), "paper": (0.15, 0.3)}
INITIAL_POSITION_SD = 0.8


class ChainSamples(NamedTuple):
    """The samples and the sampler statistics of a group of chains."""

    parameters: Array  # [chain, draw, parameter]
    acceptance: Array  # [chain], mean probability
    divergences: Array  # [chain], count
    gradients: Array  # [chain], count


def run_chains(
    density: ConditionalDensity,
    gaussian: GaussianApproximation,
    *,
    preset: str,
    seed: int,
    group_index: int,
    chain_count: int,
    draw_count: int,
    thinning: int = 1,
) -> ChainSamples:
    """Run one vectorised group of chains. Its random stream depends only on `seed` and `group_index`.

    `thinning` > 1 marks a retry, so it also raises the target acceptance, which reduces the step size.
    """

    def compute_log_density(position: Array) -> tuple[Array, Array]:
        log_density, gradient = density(gaussian.transform(position.T))
        return log_density, gaussian.whiten_gradient(gradient).T

    raise_mmap_threshold()
    rng = create_rng(seed, StreamPurpose.CHAINS, group_index)
    initial_positions = INITIAL_POSITION_SD * rng.standard_normal(
        (chain_count, len(gaussian.centre)), np.float32
    )
    options = TRAJECTORY_OPTIONS_BY_PRESET[preset]
    if thinning > 1:
        options = options | {"target_acceptance": RETRY_ACCEPTANCE}
    chains = sample_adapted_chains(
        compute_log_density,
        initial_positions,
        rng,
        pilot_draw_counts=[
            math.ceil(fraction * draw_count) for fraction in PILOT_FRACTIONS_BY_PRESET[preset]
        ],
        warmup_count=WARMUP_COUNT * thinning,
        draw_count=draw_count * thinning,
        **options,
    )
    parameters = np.array([gaussian.transform(positions[::thinning].T).T for positions in chains.positions])
    gradient_counts = np.full(chain_count, chains.gradient_count)
    return ChainSamples(parameters, chains.acceptance, chains.divergences, gradient_counts)
