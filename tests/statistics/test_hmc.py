import numpy as np
import pytest
from scipy import signal, special, stats

from nuctl.errors import NuctlError
from nuctl.statistics.convergence import Convergence, compute_convergence, compute_diagnostics
from nuctl.statistics.hmc import sample_chains


def run_sampler(log_density, dimension_count, dtype=float):
    """Return four chains and their minimum effective sample size."""
    rng = np.random.default_rng(1)
    chains = sample_chains(
        log_density, rng.standard_normal((4, dimension_count), dtype), rng, warmup_count=60, draw_count=1000
    )
    return chains, compute_convergence(chains.positions).effective_samples


def test_standard_normal_needs_one_gradient_per_independent_draw():
    chains, effective_samples = run_sampler(lambda x: (-(x**2).sum(axis=1) / 2, -x), 50, np.float32)
    assert chains.gradient_count == 1061 and chains.positions.dtype == np.float32
    assert effective_samples > 3000 and chains.acceptance.min() > 0.999


def test_regression_posterior_is_recovered_with_inexact_metric():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(30, 10))
    observed = design @ rng.normal(size=10) + rng.normal(size=30)
    covariance = np.linalg.inv(design.T @ design + np.eye(10))
    mean, metric_factor = covariance @ design.T @ observed, 0.02 * rng.normal(size=(10, 10)) + np.eye(10) / 4

    def compute_log_density(position):
        weights = position @ metric_factor.T
        residual = observed - weights @ design.T
        chi2 = (residual**2).sum(axis=1) + (weights**2).sum(axis=1)
        return -chi2 / 2, (residual @ design - weights) @ metric_factor

    chains, effective_samples = run_sampler(compute_log_density, 10)
    draws = np.concatenate(chains.positions)
    whitened = (draws @ metric_factor.T - mean) @ np.linalg.cholesky(np.linalg.inv(covariance))
    assert effective_samples > 500
    assert abs(whitened.mean(axis=0)).max() < 4 / np.sqrt(effective_samples)
    assert np.cov(whitened.T) == pytest.approx(np.eye(10), abs=0.15)
    assert np.concatenate(chains.log_density) == pytest.approx(compute_log_density(draws)[0])


def test_skewed_poisson_rate_posterior_is_recovered():
    # Three counts and a flat prior on the logarithm: the rate is Gamma(3).
    chains, effective_samples = run_sampler(lambda x: ((3 * x - np.exp(x))[:, 0], 3 - np.exp(x)), 1)
    assert chains.positions.mean() == pytest.approx(
        special.digamma(3), abs=4 * 0.63 / np.sqrt(effective_samples)
    )
    assert stats.kstest(np.exp(chains.positions[:, ::5].ravel()), stats.gamma(3).cdf).pvalue > 0.01


def test_truncated_density_is_sampled_within_its_support():
    chains, _ = run_sampler(lambda x: (np.where(x[:, 0] > -1, -(x[:, 0] ** 2) / 2, np.nan), -x), 1)
    assert stats.kstest(chains.positions[:, ::5].ravel(), stats.truncnorm(-1, np.inf).cdf).pvalue > 0.01
    assert chains.divergences.all()
    with pytest.raises(NuctlError, match="cannot start"):
        run_sampler(lambda x: (np.nan * x[:, 0], x), 1)


def test_diagnostics_match_arviz():
    from arviz_stats.base import array_stats

    noise = np.random.default_rng(0).standard_t(3, size=(4, 251, 5))
    values = signal.lfilter([1], [1, -0.6], noise, axis=1).round(1)
    values[0] += np.arange(5) / 5
    r_hat, effective_samples = compute_diagnostics(values)
    assert r_hat == pytest.approx(array_stats.rhat(values, chain_axis=0, draw_axis=1), abs=1e-3)
    assert effective_samples == pytest.approx(array_stats.ess(values, chain_axis=0, draw_axis=1), rel=0.03)


def test_unmixed_or_constant_chains_fail_convergence():
    values = np.random.default_rng(0).normal(size=(4, 200, 3))
    assert not compute_convergence(values).describe_failures(min_effective_samples=200)
    assert "diverged" in compute_convergence(values).describe_failures(divergent_fraction=0.05)
    autocorrelated = compute_convergence(values[:, :20].repeat(10, axis=1))
    assert "effective sample size" in autocorrelated.describe_failures(min_effective_samples=200)
    assert compute_convergence(0 * values).describe_failures()
    assert compute_convergence(np.where(values > 3, np.nan, values)).describe_failures()
    values[0, :, 1] += 1.5
    assert "R-hat" in compute_convergence(values).describe_failures()
    assert Convergence(np.nan, np.nan).describe_failures()
