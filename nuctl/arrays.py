"""The array type of nuctl's annotations, and helpers that every layer uses."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

VALUES_PER_CHUNK = 130_000  # 0.5 MB in float32; smaller chunks lose more to call overhead than they gain


def build_interpolation_matrix(points: Array, knots: Array) -> Array:
    """Return the linear interpolation matrix [point, knot], with constant extrapolation beyond `knots`."""
    return np.column_stack([np.interp(points, knots, basis) for basis in np.eye(len(knots))])


def list_chunks(row_count: int, row_size: int) -> list[slice]:
    """Split `row_count` rows of `row_size` values into slices that stay in cache between array operations."""
    chunk_size = max(VALUES_PER_CHUNK // row_size, 1)
    return [slice(start, start + chunk_size) for start in range(0, row_count, chunk_size)]


def ensure_list(value: Any) -> list[Any]:
    """Convert a list or a tuple to a list, and wrap any other `value` in one."""
    return list(value) if isinstance(value, list | tuple) else [value]


@cache
def raise_mmap_threshold() -> None:
    """Allocate and free a large array, so that glibc reuses block memory instead of page-faulting it in."""
    np.empty(30 * 2**20, np.uint8)
