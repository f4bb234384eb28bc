"""Sums over groups of products, such as the states of a nuclide or the members of a mass chain."""

import numpy as np
from scipy import sparse

from nuctl.arrays import Array

PEAK_MASS_YIELD = 0.06


def build_sum_matrix(group_indices: Array, group_count: int | None = None) -> sparse.csr_array:
    """Build the [group, item] matrix that sums items by group. It is float32, so it does not upcast."""
    item_count = len(group_indices)
    shape = group_count or group_indices.max() + 1, item_count
    coordinates = group_indices, np.arange(item_count)
    return sparse.csr_array((np.ones(item_count, np.float32), coordinates), shape=shape)


def tile_group_indices(group_indices: Array, energy_count: int, group_count: int | None = None) -> Array:
    """Return the flattened [energy, group] index of each element of a flattened [energy, item] array."""
    offsets = np.arange(energy_count)[:, None] * (group_count or group_indices.max() + 1)
    return (offsets + group_indices).ravel()


def sum_by_group(values: Array, group_indices: Array) -> Array:
    """Sum the last axis of `values` by `group_indices`."""
    return (build_sum_matrix(group_indices) @ values.T).T


def compute_decades_below_peak(yields: Array) -> Array:
    """Return log10(PEAK_MASS_YIELD / yields), clipped. Model, library and measurement errors grow with it."""
    return np.log10(PEAK_MASS_YIELD / yields.clip(1e-7, PEAK_MASS_YIELD))


class SparseMap:
    """A CSR matrix with float32 values and int32 indices, and its precomputed transpose."""

    def __init__(self, matrix: sparse.sparray) -> None:
        self.matrix = sparse.csr_array(matrix, dtype=np.float32)
        self.matrix.eliminate_zeros()
        self.matrix.indices, self.matrix.indptr = sparse.safely_cast_index_arrays(self.matrix, np.int32)
        self.transpose = self.matrix.T.tocsr()
