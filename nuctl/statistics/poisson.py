"""A Poisson sampler for toys that is many times faster than NumPy's."""

from collections.abc import Iterator
from itertools import batched

import numpy as np

from nuctl.arrays import Array, list_chunks
from nuctl.statistics.toy_rng import UNIFORM_RESOLUTION, ToyRng

# From this mean, Giles's expansion matches the Poisson distribution to 3e-4 in total variation.
LARGE_MEAN = 15
# From this mean, it has that accuracy without its cubic term.
VERY_LARGE_MEAN = 100
TAILS_PER_GROUP = 8  # values of k that one array operation compares, to amortize its call overhead


class PoissonSampler:
    """Draws Poisson counts with `mean` [toy, ...]. A single row is broadcast to all toys."""

    def __init__(self, mean: Array) -> None:
        self._mean = mean
        self._shared_quantiles = PoissonQuantiles(mean.ravel()) if len(mean) == 1 else None

    def __call__(self, rng: ToyRng) -> Array:
        """Return counts [toy, ...] as floats, with one row per toy of `rng`."""
        toy_count, cell_count = len(rng.toy_indices), self._mean[0].size
        counts, chunks = np.empty((toy_count, cell_count), np.float32), list_chunks(toy_count, cell_count)
        for toys, chunk_rng in zip(chunks, rng.iter_chunks(chunks), strict=True):
            quantiles = self._shared_quantiles or PoissonQuantiles(self._mean[toys].ravel())
            normals = chunk_rng.draw_cell_normals(cell_count).reshape(-1, quantiles.size)
            chunk_counts = quantiles.convert_normals(normals, out=counts[toys].reshape(normals.shape))
            if quantiles.small_indices.size:
                uniforms = chunk_rng.draw_uniforms(normals, quantiles.small_indices)
                # One-dimensional indexing is twice as fast as an assignment to columns.
                for row, small_counts in zip(chunk_counts, quantiles.convert_uniforms(uniforms), strict=True):
                    row[quantiles.small_indices] = small_counts
        return counts.reshape(toy_count, *self._mean.shape[1:])


class PoissonQuantiles:
    """The quantile functions of `means` [cell]. `small_indices` are the cells below LARGE_MEAN."""

    def __init__(self, means: Array) -> None:
        self.size = means.size
        # Giles, ACM Trans. Math. Softw. 42, 7 (2016), for a standard normal w and sigma = sqrt(mean):
        # mean + sigma·w + 1/3 + w²/6 - (w/36 + w³/72)/sigma.
        clamped_means = np.maximum(means, LARGE_MEAN)
        sigma = np.sqrt(clamped_means)
        self._cubic = None if clamped_means.min() >= VERY_LARGE_MEAN else -1 / 72 / sigma
        # Without the cubic term, w³ is replaced by its linear projection 3w.
        self._linear = sigma - (5 if self._cubic is None else 2) / 72 / sigma
        self._constant = clamped_means + 1 / 3
        small_indices = np.flatnonzero(means < LARGE_MEAN)
        self.small_indices = small_indices[np.argsort(-means[small_indices])]
        small_means = means[self.small_indices].astype(float)
        tail_groups = batched(_compute_tail_probabilities(small_means), TAILS_PER_GROUP, strict=False)
        self._tail_groups = [_stack_tails(tails) for tails in tail_groups]

    def convert_normals(self, normals: Array, out: Array | None = None) -> Array:
        """Return the counts at the same quantiles as the standard `normals`, for means ≥ LARGE_MEAN."""
        if self._cubic is None:
            counts = normals * (1 / 6)
        else:
            counts = normals * self._cubic
            counts += 1 / 6
            counts *= normals
        counts += self._linear
        counts *= normals
        counts += self._constant
        if self._cubic is not None:
            # Values are negative with probability below 1e-7, and only slightly, so `abs` can replace a clip.
            np.abs(counts, out=counts)
        return np.floor(counts, out=out)

    def convert_uniforms(self, uniforms: Array) -> Array:
        """Return the counts of `small_indices`: the number of k for which P(X > k) exceeds `uniforms`."""
        counts, min_uniform = np.zeros(uniforms.shape, np.uint8), uniforms.min()
        for tails in self._tail_groups:
            if tails[0, 0] <= min_uniform:
                break
            cells = slice(tails.shape[1])
            counts[:, cells] += (uniforms[:, cells] < tails[:, None]).view(np.uint8).sum(0, np.uint8)
        return counts.astype(np.float32)


def _stack_tails(tails: tuple[Array, ...]) -> Array:
    """Stack `tails` of descending length as float32 [k, cell], padded with 0."""
    stacked = np.zeros((len(tails), len(tails[0])), np.float32)
    for row, tail in zip(stacked, tails, strict=True):
        row[: len(tail)] = tail
    return stacked


def _compute_tail_probabilities(means: Array) -> Iterator[Array]:
    """Yield P(X > k) for k = 0, 1, ... and descending `means`, omitting values below any uniform."""
    pmf, tail, count = np.exp(-means), -np.expm1(-means), 0
    while length := np.count_nonzero(tail > UNIFORM_RESOLUTION / 2):
        yield tail[:length]
        count += 1
        pmf = pmf[:length] * means[:length] / count
        tail = tail[:length] - pmf
