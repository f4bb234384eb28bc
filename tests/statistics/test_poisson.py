import numpy as np
import pytest
from scipy import stats

from nuctl.arrays import VALUES_PER_CHUNK
from nuctl.statistics.poisson import LARGE_MEAN, VERY_LARGE_MEAN, PoissonQuantiles, PoissonSampler
from nuctl.statistics.toy_rng import CounterBasedRng, PerToyRng

PARAMETRIZE_RNG = pytest.mark.parametrize("rng_class", [CounterBasedRng, PerToyRng])


@pytest.mark.parametrize("mean", [LARGE_MEAN, VERY_LARGE_MEAN, 333.3, 20_000])
def test_quantile_expansion_matches_poisson_distribution(mean):
    normals = stats.norm.ppf((np.arange(2_000_000) + 0.5) / 2_000_000)
    values, observed = np.unique(
        PoissonQuantiles(np.array([float(mean)])).convert_normals(normals[:, None]), return_counts=True
    )
    distance = abs(observed / len(normals) - stats.poisson.pmf(values, mean)).sum() / 2
    assert distance < 3e-4


@PARAMETRIZE_RNG
@pytest.mark.parametrize("method_name", ["draw_normals", "draw_cell_normals"])
def test_normals_are_gaussian_and_independent(rng_class, method_name):
    rng = rng_class(2, range(2))
    values, next_values = (getattr(rng, method_name)(1_000_001).astype(float) for _ in range(2))
    assert stats.kstest(values[0], "norm").pvalue > 0.001
    assert (abs(values[0]) > 3.5).sum() == pytest.approx(465, abs=4 * np.sqrt(465))
    # Between two toys, between two calls, and between halves that may share a radius.
    for pair in (values, (values[0], next_values[0]), (values[0, :500_000], values[0, 500_001:])):
        for power in (1, 2):
            assert abs(np.corrcoef(np.power(pair, power))[0, 1]) < 4 / np.sqrt(len(pair[0]))


def test_cell_normals_have_documented_accuracy():
    values = np.unique(CounterBasedRng(0, range(1)).draw_cell_normals(2_000_000)).astype(float)
    assert len(values) == 2**16
    assert values.var() == pytest.approx(1, abs=1e-6)
    assert stats.kstest(values, "norm").statistic < 1.1e-5


@PARAMETRIZE_RNG
@pytest.mark.parametrize("sample_count", [7, VALUES_PER_CHUNK // 6])  # one chunk, and two toys per chunk
def test_toy_depends_only_on_seed_and_index(rng_class, sample_count):
    sampler = PoissonSampler(np.geomspace(0.01, 1e4, 3 * sample_count, dtype=np.float32).reshape(1, 3, -1))

    def draw_toys(seed, toy_indices):
        rng = rng_class(seed, toy_indices)
        return np.hstack(
            [rng.draw_normals(5), sampler(rng).reshape(len(toy_indices), -1), rng.draw_normals(3)]
        )

    full_block = draw_toys(4, range(10**8 - 9, 10**8))
    np.testing.assert_allclose(draw_toys(4, range(10**8 - 4, 10**8 - 1)), full_block[5:8], rtol=0, atol=1e-6)
    assert len(np.unique(np.r_[full_block, draw_toys(5, range(10**8 - 9, 10**8))][:, [0, -1]])) == 36


@PARAMETRIZE_RNG
@pytest.mark.parametrize("mean", [1e-3, 0.2, 7, LARGE_MEAN - 1, LARGE_MEAN + 1, 8000])
def test_draws_follow_poisson_distribution(rng_class, mean):
    # Interleave other means, to exercise the selection and sorting of small means.
    means = np.tile(np.float32([3, mean, 0, 40]), (1, 2000))
    counts = PoissonSampler(means)(rng_class(1, range(200))).astype(float)
    assert not counts[:, 2::4].any()
    counts = counts[:, 1::4].ravel()
    assert np.array_equal(counts, counts.round())
    assert abs(counts.mean() - mean) < 4 * np.sqrt(mean / len(counts))
    edges = np.unique(stats.poisson.ppf(stats.norm.cdf(np.linspace(-3.5, 3.5, 30)), mean))
    expected = len(counts) * np.diff(np.r_[0, stats.poisson.cdf(edges, mean), 1])
    observed = np.bincount(np.searchsorted(edges, counts), minlength=len(expected))
    assert stats.chisquare(observed, expected).pvalue > 0.001


def test_means_can_differ_between_toys():
    means = np.repeat(np.float32([[0.5], [12], [900]]), 50_000, axis=1)
    counts = PoissonSampler(means)(PerToyRng(0, range(3)))
    assert counts.mean(axis=1) == pytest.approx(means[:, 0], rel=0.015)
    assert counts.var(axis=1) == pytest.approx(means[:, 0], rel=0.03)
