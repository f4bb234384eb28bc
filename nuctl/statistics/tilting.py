"""Importance sampling of rare tails: toys from a mixture of exponentially tilted distributions.

Component 0 of a mixture is the null distribution, and the others have the means of alternatives. A toy's
weight is its null density divided by the density of the whole mixture, so it is at most 1/probabilities[0].
Each tilted sampler is centred on its own mean, so the samplers' truncation at 4.3σ does not limit the tail.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from nuctl.arrays import Array
from nuctl.statistics.poisson import PoissonSampler
from nuctl.statistics.streams import StreamPurpose, create_rng
from nuctl.statistics.toy_rng import CounterBasedRng, ToyRng

# The mixture probabilities of the null distribution, the inner ring of tilts and the outer ring.
RING_PROBABILITIES = (0.06, 0.06, 0.88)


class NormalTilts:
    """Independent normal values of unit variance, with `means` [component, ...]."""

    def __init__(self, means: Array) -> None:
        self.null_mean = means[:1].astype(np.float32)
        self.slopes = (means - self.null_mean).reshape(len(means), -1).astype(np.float32)
        self.offsets = np.square(self.slopes, dtype=float).sum(axis=1) / 2

    def build_sampler(self, component: int) -> Callable[[ToyRng], Array]:
        """Return a sampler of the values [toy, ...] of `component`."""
        mean = self.null_mean + self.slopes[component].reshape(self.null_mean.shape)
        return lambda rng: mean + rng.draw_normals(mean.size).reshape(-1, *mean.shape[1:])


class PoissonTilts:
    """Independent Poisson counts, with positive `means` [component, ...]."""

    def __init__(self, means: Array) -> None:
        self.null_mean = means[:1].astype(np.float32)
        null_mean = self.null_mean.ravel().astype(float)
        self.slopes = np.array([np.log(mean.ravel() / null_mean) for mean in means], np.float32)
        self.offsets = np.array([(np.expm1(row, dtype=float) - row) @ null_mean for row in self.slopes])

    def build_sampler(self, component: int) -> Callable[[ToyRng], Array]:
        """Return a sampler of the counts [toy, ...] of `component`."""
        relative_shift = np.expm1(self.slopes[component].reshape(self.null_mean.shape))
        return PoissonSampler(self.null_mean + self.null_mean * relative_shift)


@dataclass(frozen=True, eq=False)
class TiltedMixture:
    """A generator of weighted toys.

    Attributes:
        tilts: One entry for each array of a toy's observed values.
        probabilities: The probability that a toy is drawn from each component, [component].
        seed: The seed of the ensemble.
    """

    tilts: Sequence[NormalTilts | PoissonTilts]
    probabilities: Array
    seed: int

    def compute_block(
        self, compute_statistic: Callable[[list[Array]], Array], toy_indices: range, batch_size: int
    ) -> Array:
        """Return the statistic and the log weight of each toy, as [toy, 2].

        The toys are independent, and depend on the seed and on the whole range `toy_indices`. A sampler is
        built once per component and call, so the range should be much longer than the number of components.

        Args:
            compute_statistic: Maps the observed values, one array [toy, ...] per tilt, to an array [toy].
            toy_indices: One block of a fixed partition of the toys.
            batch_size: The largest number of toys passed to `compute_statistic`.
        """
        rng = create_rng(self.seed, StreamPurpose.TILT, toy_indices.start)
        components = rng.choice(len(self.probabilities), len(toy_indices), p=self.probabilities)
        # Consecutive batches share at most one component, because the toys are sorted by it.
        build_samplers = lru_cache(1)(lambda index: [tilt.build_sampler(index) for tilt in self.tilts])
        results, next_index = np.empty((len(toy_indices), 2)), toy_indices.start
        for rows in np.array_split(np.argsort(components, stable=True), -(-len(components) // batch_size)):
            parts = []
            for component, toy_count in Counter(components[rows].tolist()).items():
                # Components consume different amounts of randomness per toy, so each needs its own key.
                toy_rng = CounterBasedRng(self._keys[component], range(next_index, next_index + toy_count))
                parts.append([sampler(toy_rng) for sampler in build_samplers(component)])
                next_index += toy_count
            observed = parts[0] if len(parts) == 1 else list(map(np.concatenate, zip(*parts, strict=True)))
            results[rows, 1] = self.compute_log_weights(observed)
            results[rows, 0] = compute_statistic(observed)
        return results

    def compute_log_weights(self, observed: Sequence[Array]) -> Array:
        """Return log(null density / mixture density) of each toy of `observed`."""
        log_ratios = np.log(self.probabilities)
        for tilt, values in zip(self.tilts, observed, strict=True):
            residuals = (values - tilt.null_mean).reshape(len(values), -1)
            log_ratios = log_ratios + residuals @ tilt.slopes.T - tilt.offsets
        return -np.logaddexp.reduce(log_ratios, axis=1)

    @cached_property
    def _keys(self) -> list[int]:
        return (
            create_rng(self.seed, StreamPurpose.TILT_KEY)
            .integers(2**63, size=len(self.probabilities))
            .tolist()
        )


def build_ring_shifts(radius: float, dimension: int) -> tuple[Array, Array]:
    """Return the mean shifts [component, dimension] and probabilities that sample |z| ≥ `radius`.

    z is approximately standard normal in `dimension` = 1 or 2. The outer ring of shifts covers the boundary
    in all directions, with at most π/2 between neighbours. The inner ring samples the smaller radii.
    """
    if radius == 0:
        return np.zeros((1, dimension)), np.ones(1)
    rings = [np.zeros((1, dimension))]
    for ring_radius, directions_per_radius in ((radius / 2, 2), (radius, 4)):
        direction_count = {1: 2, 2: max(int(np.ceil(directions_per_radius * ring_radius)), 3)}[dimension]
        angles = np.linspace(0, 2 * np.pi, direction_count, endpoint=False)
        rings.append(ring_radius * np.column_stack([np.cos(angles), np.sin(angles)])[:, :dimension])
    ring_sizes = list(map(len, rings))
    return np.vstack(rings), np.repeat(np.divide(RING_PROBABILITIES, ring_sizes), ring_sizes)


class TailEstimate(NamedTuple):
    """Estimates of P(statistic ≥ threshold). Toys whose statistic is NaN are omitted."""

    probabilities: Array  # [test, threshold]: unbiased, so 0 if no toy reaches the threshold
    p_values: Array  # [test, threshold]: with the data as one more toy in the tail, so never 0
    errors: Array  # [test, threshold]: the standard error of both
    exceedance_counts: Array  # [test, threshold]
    toy_counts: Array  # [test]
    failed_counts: Array  # [test]: the omitted toys


def estimate_tails(batches: Iterable[Array], thresholds: Array) -> TailEstimate:
    """Return the tails at `thresholds` [test, threshold], in one pass over `batches` [toy, test, 2].

    The last axis of a batch is the statistic and the log weight. With k of n unweighted toys in the tail, the
    p-value is (k + 1)/(n + 1).
    """
    sums, toy_counts = np.zeros((3, *thresholds.shape)), np.zeros(len(thresholds), int)
    total_count = 0
    for batch in batches:
        total_count += len(batch)
        for row, toys in enumerate(batch.swapaxes(0, 1)):
            converged_toys = toys[np.isfinite(toys[:, 0])]
            statistics, log_weights = converged_toys[np.argsort(-converged_toys[:, 0])].astype(float).T
            # The weights are summed from the far tail inwards, so that the smallest ones are not rounded off.
            moments = np.pad(np.exp(np.outer([0, 1, 2], log_weights)).cumsum(axis=1), [(0, 0), (1, 0)])
            sums[:, row] += moments[:, np.searchsorted(-statistics, -thresholds[row], "right")]
            toy_counts[row] += len(statistics)
    counts, weight_sums, square_sums = sums
    sample_sizes = toy_counts[:, None].clip(min=1)
    mean_weights = np.where(counts > 0, weight_sums / counts.clip(min=1), 1)
    return TailEstimate(
        probabilities=weight_sums / sample_sizes,
        p_values=(mean_weights * (counts + 1) / (sample_sizes + 1)).clip(max=1),
        errors=np.sqrt((square_sums - weight_sums**2 / sample_sizes).clip(min=0)) / sample_sizes,
        exceedance_counts=counts.astype(int),
        toy_counts=toy_counts,
        failed_counts=total_count - toy_counts,
    )
