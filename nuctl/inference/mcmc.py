"""Hamiltonian Monte Carlo on the posterior, in coordinates that are whitened at its mode."""

import numpy as np

from nuctl.arrays import Array
from nuctl.inference.likelihood import FitBatch
from nuctl.inference.newton import NewtonFitter
from nuctl.statistics import hmc
from nuctl.statistics.streams import StreamPurpose, create_rng

CHAIN_COUNT = 4
DRAWS_PER_CHAIN = 250
DRAWS_PER_BLOCK = CHAIN_COUNT * DRAWS_PER_CHAIN
WARMUP_STEPS = 40
INITIAL_DISPERSION = 1.5  # in posterior standard deviations; above 1, so that R-hat detects unmixed chains


class PosteriorSampler:
    """A `ToyEnsemble` of posterior draws. Each block interleaves CHAIN_COUNT new, independent chains."""

    block_size = DRAWS_PER_BLOCK

    def __init__(self, fitter: NewtonFitter, seed: int) -> None:
        self.likelihood, self.seed = fitter.likelihood.float32, seed
        self.mode = fitter.expansion_point.astype(np.float32)
        self.cholesky_factor = np.linalg.cholesky(fitter.covariance).astype(np.float32)

    def compute_block(self, block_index: int) -> FitBatch:
        """Run the chains of block `block_index` and return their draws."""
        rng = create_rng(self.seed, StreamPurpose.CHAINS, block_index)
        initial_positions = INITIAL_DISPERSION * rng.standard_normal(
            (CHAIN_COUNT, len(self.mode)), np.float32
        )
        chains = hmc.sample_chains(
            self.compute_log_density,
            initial_positions,
            rng,
            warmup_count=WARMUP_STEPS,
            draw_count=DRAWS_PER_CHAIN,
        )
        positions = chains.positions.swapaxes(0, 1).reshape(DRAWS_PER_BLOCK, -1)
        draws = self.mode + positions @ self.cholesky_factor.T
        return FitBatch(draws, -2 * chains.log_density.T.ravel(), np.ones(DRAWS_PER_BLOCK, bool))

    def compute_log_density(self, positions: Array) -> tuple[Array, Array]:
        """Return the log posterior and its gradient at the whitened `positions` [chain, parameter]."""
        parameters = self.mode + positions @ self.cholesky_factor.T
        chi2, gradient = self.likelihood.compute_chi2_and_gradient(self.likelihood.observed, parameters)
        return -chi2 / 2, -gradient @ self.cholesky_factor


def split_chains(draws: Array) -> Array:
    """Reshape interleaved `draws` to [chain, draw, parameter], dropping an incomplete last block."""
    chain_length = min(len(draws) // CHAIN_COUNT, DRAWS_PER_CHAIN)
    block_count = len(draws) // (CHAIN_COUNT * chain_length)
    complete_draws = draws[: block_count * chain_length * CHAIN_COUNT]
    interleaved = complete_draws.reshape(block_count, chain_length, CHAIN_COUNT, -1)
    return interleaved.swapaxes(1, 2).reshape(block_count * CHAIN_COUNT, chain_length, -1).astype(float)
