"""Toy experiments: their generator, and the loop that computes an ensemble of them in blocks."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from nuctl.arrays import Array, raise_mmap_threshold
from nuctl.inference.likelihood import FitBatch, Likelihood, TermValues
from nuctl.inference.terms import ValueSampler
from nuctl.statistics.toy_rng import CounterBasedRng, PerToyRng

# Values per term in one block: enough to amortize the call overhead. Terms split it into cache-sized chunks.
TARGET_VALUES_PER_BLOCK = 2_100_000
# A run computes at least one block, so only the cheapest toys get the larger limit.
MAX_BLOCK_SIZE, MAX_SMALL_TOY_BLOCK_SIZE = 128, 512
SMALL_TOY_VALUE_COUNT = 4000
# With large terms, reading their Jacobians dominates unless this many toys share the cost.
PREFERRED_MIN_BLOCK_SIZE = 32
MAX_VALUES_PER_BLOCK = 17_000_000  # over all terms


class ToyEnsemble[Results](Protocol):
    """Numbered toys that are computed in blocks of a fixed size.

    `Results` is a `FitBatch` or an array, with the toys along the first axis.
    """

    @property
    def block_size(self) -> int: ...

    def compute_block(self, block_index: int) -> Results:
        """Return the results of the toys `get_toy_indices(block_index, block_size)`."""


def compute_toys[Results: (FitBatch, Array)](ensemble: ToyEnsemble[Results], toy_indices: range) -> Results:
    """Return the results of `toy_indices`, a non-empty range with step 1.

    Only complete blocks are computed, so that no result depends, even in its rounding, on how the toys are
    divided among calls, processes or machines.
    """
    raise_mmap_threshold()
    block_size = ensemble.block_size
    block_indices = range(toy_indices.start // block_size, -(-toy_indices.stop // block_size))
    blocks: list[Any] = [ensemble.compute_block(block_index) for block_index in block_indices]
    offset = toy_indices.start % block_size
    selection = slice(offset, offset + len(toy_indices))
    if isinstance(blocks[0], FitBatch):
        return FitBatch.concatenate(blocks).select_toys(selection)  # type: ignore[return-value]
    return np.concatenate(blocks)[selection]  # type: ignore[return-value]


def get_toy_indices(block_index: int, block_size: int) -> range:
    """Return the indices of the toys in block `block_index`."""
    return range(block_index * block_size, (block_index + 1) * block_size)


def choose_block_size(largest_term_size: int, value_count: int) -> int:
    """Return the number of toys to fit together, from the sizes of the largest term and of all terms."""
    preferred_size = max(TARGET_VALUES_PER_BLOCK // largest_term_size, PREFERRED_MIN_BLOCK_SIZE)
    max_size = MAX_SMALL_TOY_BLOCK_SIZE if value_count <= SMALL_TOY_VALUE_COUNT else MAX_BLOCK_SIZE
    block_size = max(min(preferred_size, max_size, MAX_VALUES_PER_BLOCK // value_count), 1)
    return 1 << (block_size.bit_length() - 1)  # a power of 2 divides the usual shard sizes


class ToyGenerator:
    """Draws the observed values of toys: the data, and the mean of each prior.

    A fitted parameter keeps its true value, and the mean of its prior fluctuates. A nuisance parameter that
    the fit fixes at 0 is drawn from a unit normal and shifts the expected data instead.
    """

    def __init__(
        self,
        likelihood: Likelihood,
        true_parameters: Array,
        seed: int,
        *,
        generating_likelihood: Likelihood | None = None,
        fixed_priors: Sequence[str] = (),
        per_toy_rng: bool = False,
    ) -> None:
        """Precompute the samplers at `true_parameters`.

        Args:
            likelihood: The likelihood that fits the toys.
            true_parameters: The truth of the toys, [parameter].
            seed: The seed of the ensemble.
            generating_likelihood: `likelihood` with the fixed nuisance parameters appended.
            fixed_priors: Names of the blocks whose prior means do not fluctuate.
            per_toy_rng: Use one NumPy generator per toy instead of the faster counter-based generator.
        """
        self._likelihood = likelihood.float32
        self._generating_likelihood = (generating_likelihood or likelihood).float32
        self._seed = seed
        parameter_count = self._generating_likelihood.parameter_count
        padded_parameters = np.pad(true_parameters, (0, parameter_count - len(true_parameters)))
        self.true_parameters = padded_parameters.astype(np.float32)[None]
        self._is_unfitted = np.arange(parameter_count) >= likelihood.parameter_count
        self._fixed_prior_slices = [likelihood.block_slices[name] for name in fixed_priors]
        # The counter-based generator needs a constant set of low-count cells, which unfitted parameters vary.
        self._rng_class = PerToyRng if per_toy_rng or self._is_unfitted.any() else CounterBasedRng
        self._means = self._generating_likelihood.compute_expected(self.true_parameters)
        self._samplers = self._build_samplers(self._means)

    def generate_toys(self, toy_indices: range) -> TermValues:
        """Return the observed values of `toy_indices`. Toy i depends only on the seed and on i."""
        rng, samplers = self._rng_class(self._seed, toy_indices), self._samplers
        shifts = rng.draw_normals(self._generating_likelihood.parameter_count)
        if self._is_unfitted.any():
            shifted_parameters = self.true_parameters + shifts * self._is_unfitted
            samplers = self._build_samplers(self._generating_likelihood.compute_expected(shifted_parameters))
        for block_slice in self._fixed_prior_slices:
            shifts[:, block_slice] = 0
        return [
            mean + shifts[:, term.columns] if term.dataset_index is None else sampler(rng)
            for term, mean, sampler in zip(self._likelihood.terms, self._means, samplers, strict=False)
        ]

    def _build_samplers(self, means: TermValues) -> list[ValueSampler]:
        return [term.build_sampler(mean) for term, mean in zip(self._likelihood.terms, means, strict=False)]
