"""Importance sampling, compared with tails that are known exactly."""

import numpy as np
import pytest
from scipy import stats

from nuctl.statistics.tilting import (
    NormalTilts,
    PoissonTilts,
    TiltedMixture,
    build_ring_shifts,
    estimate_tails,
)


def estimate_tail(mixture, compute_statistic, threshold, toy_count):
    """Return the p-value and its error."""
    toys = mixture.compute_block(compute_statistic, range(toy_count), 1000)
    estimate = estimate_tails([toys[:, None]], np.array([[threshold]]))
    return estimate.p_values.item(), estimate.errors.item()


def estimate_chi2_tail(threshold, dof, seed, toy_count):
    shifts, probabilities = build_ring_shifts(np.sqrt(threshold), dof)
    mixture = TiltedMixture([NormalTilts(shifts)], probabilities, seed)
    return estimate_tail(mixture, lambda observed: np.square(observed[0]).sum(axis=1), threshold, toy_count)


@pytest.mark.parametrize("dof", [1, 2])
@pytest.mark.parametrize("exact", [0.9, 0.3, 1e-2, 1e-5, 1e-9])
def test_chi2_tail_is_estimated_to_five_percent(dof, exact):
    p_value, error = estimate_chi2_tail(stats.chi2.isf(exact, dof), dof, 1, 6000)
    assert abs(p_value - exact) < 3.5 * error < 3.5 * 0.05 * exact


@pytest.mark.parametrize("dof", [1, 2])
def test_errors_match_the_scatter_over_seeds(dof):
    estimates = np.array([estimate_chi2_tail(36, dof, seed, 2000) for seed in range(200)])
    pulls = (estimates[:, 0] - stats.chi2.sf(36, dof)) / estimates[:, 1]
    assert abs(pulls.mean()) < 0.25
    assert pulls.std() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("means", [[0.5], [1000], [0.01] * 300, [0.2, 3, 14, 40, 200]])
def test_poisson_tail_beyond_the_truncation_of_the_sampler(means):
    """The total count is Poisson. Its threshold is at 6σ, which the untilted sampler may never reach."""
    threshold = stats.poisson.isf(1e-9, total := sum(means))
    tilts = PoissonTilts(np.outer([1, threshold / total], means))
    mixture = TiltedMixture([tilts], np.array([0.1, 0.9]), seed=2)
    p_value, error = estimate_tail(mixture, lambda observed: observed[0].sum(axis=1), threshold, 10_000)
    assert abs(p_value - stats.poisson.sf(threshold - 1, total)) < 3.5 * error < 3.5 * 0.05 * p_value


def test_unweighted_toys_are_counted_across_batches():
    toys = np.column_stack([[1, 2, np.nan, 3, 2], np.zeros(5)])[:, None]
    estimate = estimate_tails([toys[:2], toys[2:]], np.array([[2, 0, 4]]))
    assert estimate.probabilities[0] == pytest.approx([3 / 4, 1, 0])
    assert estimate.p_values[0] == pytest.approx([4 / 5, 1, 1 / 5])
    assert estimate.errors[0] == pytest.approx([np.sqrt(3 / 4 * 1 / 4 / 4), 0, 0])
