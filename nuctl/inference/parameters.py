"""The parameter vector of a fit, as named blocks that are each free or have a normal prior."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from nuctl.arrays import Array
from nuctl.inference.terms import NormalTerm


@dataclass(frozen=True, eq=False)
class NormalPrior:
    """A multivariate normal prior on all or some of the parameters of a block.

    Attributes:
        source: Name of the prior in the uncertainty budget.
        mean: Mean of the constrained parameters, [constrained].
        whitening: Inverse Cholesky factor of their covariance; None for the identity.
        indices: Their indices in the flattened block; None for all parameters.
    """

    source: str
    mean: Array
    whitening: Array | None = None
    indices: Array | None = None

    def build_term(self, block_columns: Array) -> NormalTerm:
        """Return the likelihood term of this prior for a block at `block_columns`."""
        columns = block_columns if self.indices is None else block_columns[self.indices]
        whitened_mean = self.mean if self.whitening is None else self.whitening @ self.mean
        return NormalTerm(self.source, columns, self.whitening, whitened_mean)


@dataclass(frozen=True, eq=False)
class ParameterBlock:
    """A named array of parameters.

    Attributes:
        name: Key of the block in its layout.
        shape: Shape of the array, which is flattened in row-major order.
        prior: None if the parameters are free.
        scale: Typical magnitudes, of shape `shape`. If set, they bound the convergence tolerance, and a
            parameter whose error is far above its magnitude is reported as undetermined.
    """

    name: str
    shape: tuple[int, ...]
    prior: NormalPrior | None = None
    scale: Array | None = None

    @property
    def size(self) -> int:
        return prod(self.shape)


@dataclass(frozen=True, eq=False)
class ParameterLayout:
    """The order of the blocks in a parameter vector."""

    blocks: tuple[ParameterBlock, ...]

    def __post_init__(self) -> None:
        if len(self.slices) < len(self.blocks):
            raise ValueError(f"block names must be unique, got {[block.name for block in self.blocks]}")

    def __getitem__(self, name: str) -> ParameterBlock:
        return {block.name: block for block in self.blocks}[name]

    @cached_property
    def size(self) -> int:
        return sum(block.size for block in self.blocks)

    @cached_property
    def slices(self) -> dict[str, slice]:
        """The slice of the parameter vector for each block name."""
        slices, start = {}, 0
        for block in self.blocks:
            slices[block.name] = slice(start, start + block.size)
            start += block.size
        return slices

    def get_columns(self, name: str) -> Array:
        """Return the indices of block `name` in the parameter vector."""
        return np.arange(self.size)[self.slices[name]]

    def extract_block(self, name: str, parameters: Array) -> Array:
        """Return block `name` of `parameters` [..., parameter], reshaped to [..., *block.shape]."""
        return parameters[..., self.slices[name]].reshape(*parameters.shape[:-1], *self[name].shape)

    def pack_blocks(self, **values_by_name: Array) -> Array:
        """Return a parameter vector with the values of the named blocks, and 0 in all other blocks."""
        parameters = np.zeros(self.size, np.result_type(*values_by_name.values()))
        for name, values in values_by_name.items():
            parameters[self.slices[name]] = values.ravel()
        return parameters

    def append_block(self, block: ParameterBlock) -> ParameterLayout:
        """Return a layout that ends with `block`. All other parameters keep their indices."""
        return ParameterLayout((*self.blocks, block))

    def build_prior_terms(self) -> list[NormalTerm]:
        """Return one likelihood term for each block that has a prior, in block order."""
        return [block.prior.build_term(self.get_columns(block.name)) for block in self.blocks if block.prior]
