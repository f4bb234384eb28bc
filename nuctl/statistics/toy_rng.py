"""Random numbers [toy, value] for a block of toys. Each row depends only on the seed and the toy's index."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cache, lru_cache
from statistics import NormalDist
from typing import Self

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from nuctl.arrays import Array
from nuctl.statistics.streams import StreamPurpose, create_rng

UNIFORM_RESOLUTION = 2.0**-32  # the spacing of uniform variates made from 32-bit words
AES_BLOCK_BYTES = 16


class ToyRng(ABC):
    """A generator for a block of toys. Each call returns new float32 variates."""

    toy_indices: range

    @abstractmethod
    def iter_chunks(self, chunks: list[slice]) -> Iterator[Self]:
        """Yield a generator for each slice of the toys. The same calls on each equal those calls on this."""

    @abstractmethod
    def draw_normals(self, count: int, dtype: type = np.float32) -> Array:
        """Return standard normals [toy, count]. `dtype` is the precision in which they may be generated."""

    @abstractmethod
    def draw_cell_normals(self, count: int) -> Array:
        """Return standard normals [toy, count] for detector cells, trading tail accuracy for speed."""

    @abstractmethod
    def draw_uniforms(self, cell_normals: Array, cell_indices: Array) -> Array:
        """Return uniforms in (0, 1) [toy, cell] that replace the columns `cell_indices` of `cell_normals`."""


class CounterBasedRng(ToyRng):
    """A generator that uses AES in counter mode (Salmon et al., SC11, doi:10.1145/2063384.2063405).

    AES is hardware-accelerated and seeks to any toy in constant time, whereas seeding a NumPy generator costs
    as much as fitting a small toy.
    """

    def __init__(self, seed: int, toy_indices: range) -> None:
        self._encryptor = Cipher(_create_cipher(seed), modes.CTR(bytes(AES_BLOCK_BYTES))).encryptor()
        self.toy_indices, self._call_count = toy_indices, 0

    def iter_chunks(self, chunks: list[slice]) -> Iterator[Self]:
        for toys in chunks:
            chunk_rng = copy.copy(self)
            chunk_rng.toy_indices = self.toy_indices[toys]
            yield chunk_rng
        self._call_count = chunk_rng._call_count

    def draw_normals(self, count: int, dtype: type = np.float32) -> Array:
        return _apply_box_muller(self._draw_words(count + count % 2, "<u4"))[:, :count]

    def draw_cell_normals(self, count: int) -> Array:
        return _build_normal_table().take(self._draw_words(count, "<u2"), mode="wrap")

    def draw_uniforms(self, cell_normals: Array, cell_indices: Array) -> Array:
        return _convert_to_uniform(self._draw_words(len(cell_indices), "<u4"))

    def _draw_words(self, count: int, dtype: str) -> Array:
        """Return random unsigned integers [toy, count]. The counter's upper 64 bits number the calls."""
        toy_count = len(self.toy_indices)
        blocks_per_toy = -(-count * np.dtype(dtype).itemsize // AES_BLOCK_BYTES)
        counter = (self._call_count << 64) + self.toy_indices.start * blocks_per_toy
        self._call_count += 1
        self._encryptor.reset_nonce(counter.to_bytes(AES_BLOCK_BYTES, "big"))
        keystream = np.empty(AES_BLOCK_BYTES * blocks_per_toy * toy_count, np.uint8)
        self._encryptor.update_into(_get_zeros(len(keystream)), keystream.data)
        return keystream.view(dtype).reshape(toy_count, -1)[:, :count]


class PerToyRng(ToyRng):
    """A generator that seeds one NumPy generator per toy."""

    def __init__(self, seed: int, toy_indices: range) -> None:
        self.toy_indices = toy_indices
        self._rngs = [create_rng(seed, StreamPurpose.TOY, index) for index in toy_indices]

    def iter_chunks(self, chunks: list[slice]) -> Iterator[Self]:
        for toys in chunks:
            chunk_rng = copy.copy(self)
            chunk_rng.toy_indices, chunk_rng._rngs = self.toy_indices[toys], self._rngs[toys]
            yield chunk_rng

    def draw_normals(self, count: int, dtype: type = np.float32) -> Array:
        return np.array([rng.standard_normal(count, dtype) for rng in self._rngs], np.float32)

    def draw_cell_normals(self, count: int) -> Array:
        words = np.array([rng.bit_generator.random_raw(-(-count // 2)) for rng in self._rngs])
        return _apply_box_muller(words.view(np.uint32))[:, :count]

    def draw_uniforms(self, cell_normals: Array, cell_indices: Array) -> Array:
        from scipy.special import ndtr  # slow to import, and unused for large experiments

        return ndtr(-cell_normals.take(cell_indices, axis=1))


@cache
def _create_cipher(seed: int) -> algorithms.AES:
    return algorithms.AES(create_rng(seed, StreamPurpose.KEY).bytes(16))


@lru_cache(maxsize=8)
def _get_zeros(byte_count: int) -> bytes:
    return bytes(byte_count)


@cache
def _build_normal_table() -> Array:
    """Return 65,536 equiprobable normal quantiles, up to ±4.3. Their CDF is accurate to 1.1e-5."""
    probabilities = (np.arange(2**15) + 0.5) / 2**16
    lower_half = np.array([*map(NormalDist().inv_cdf, probabilities.tolist())])
    return (np.r_[lower_half, -lower_half] / np.sqrt(np.mean(lower_half**2))).astype(np.float32)


def _convert_to_uniform(words: Array) -> Array:
    return (words.astype(np.float32) + 0.5) * UNIFORM_RESOLUTION


def _apply_box_muller(words: Array) -> Array:
    """Convert uint32 `words` [toy, 2n] to standard normals of the same shape."""
    radius_words, angle_words = np.split(words, 2, axis=1)
    radius = np.sqrt(-2 * np.log(_convert_to_uniform(radius_words)))
    angle = angle_words.astype(np.float32) * (2 * np.pi * UNIFORM_RESOLUTION)
    return np.hstack([radius * np.cos(angle), radius * np.sin(angle)])
