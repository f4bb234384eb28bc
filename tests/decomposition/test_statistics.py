"""Coverage, bias and p-values on simulated experiments. benchmarks/validation.py uses larger samples."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import nuctl
from nuctl.decomposition import analysis
from nuctl.decomposition.options import ResolvedFitOptions
from nuctl.decomposition.results.aggregation import build_bands
from nuctl.decomposition.run import Run
from nuctl.errors import InputError, NuctlError
from nuctl.reactor.experiment import Experiment
from nuctl.spectra.isotopes import MEASURED_ISOTOPE_INDICES
from nuctl.statistics.ensemble import PROBABILITIES, compute_moments, compute_quantiles

COARSE_EXPERIMENT = {"sampling": {"samples": 73, "sample_days": 63}, "binning": {"bins": 4}}


@pytest.mark.slow
def test_bands_have_nominal_coverage_over_independent_experiments(build_simulated_problem, fit_bands):
    experiment, trial_count = Experiment(**COARSE_EXPERIMENT, truth={"draw_from_priors": True}), 400
    coverage, pulls, p_values = [], [], []
    for seed in range(trial_count):
        bands = fit_bands(*build_simulated_problem(experiment, seed=seed), 128, seed=seed)
        spectra, yields = bands.spectra, bands.yields
        coverage.append(
            [
                ((result.band68[0] < result.truth) & (result.truth < result.band68[1]))[
                    MEASURED_ISOTOPE_INDICES
                ].mean()
                for result in (spectra, yields)
            ]
        )
        pulls.append((yields.value - yields.truth) / yields.sigma)
        p_values.append(bands.quality.p_value)
    assert (abs(np.mean(coverage, axis=0) - 0.6827) < 3 * stats.sem(coverage)).all()
    assert abs(np.mean(pulls, axis=0)).max() < 3.5 / np.sqrt(trial_count)
    assert abs(np.std(pulls, axis=0) - 1).max() < 3.5 / np.sqrt(2 * trial_count)
    assert stats.kstest(p_values, "uniform").pvalue > 0.001


@pytest.mark.slow
@pytest.mark.parametrize("profile", [False, True])
def test_variance_reduced_bands_match_30000_raw_toys(build_simulated_problem, fit_bands, profile):
    # Few counts, so that the nonlinear remainder is significant.
    experiment = Experiment(**COARSE_EXPERIMENT, detectors=[{"baselines_m": [3000]}])
    reduced = fit_bands(
        *build_simulated_problem(experiment, noiseless=True, profile=profile), 1000, seed=1
    ).spectra
    raw = fit_bands(
        *build_simulated_problem(experiment, noiseless=True, profile=profile, exact_covariance=False), 30_000
    ).spectra
    assert reduced.sigma == pytest.approx(raw.sigma, rel=0.015)
    assert abs((reduced.band68 - raw.band68) / raw.sigma).max() < 0.04
    assert abs((reduced.band95 - raw.band95) / raw.sigma).max() < 0.08
    assert abs(reduced.bias / reduced.sigma).max() < 0.01
    assert (reduced.bias_error < raw.bias_error).all()
    assert reduced.sigma == pytest.approx(np.sqrt((reduced.budget**2).sum(axis=0)), rel=0.005)


def test_sigma_has_no_monte_carlo_noise_from_the_linear_part(build_simulated_problem, fit_bands):
    """Raw toys would differ by 3%. test_sigma_matches_scatter_of_independent_toys checks the magnitude."""
    first, second = (fit_bands(*build_simulated_problem(), 1000, seed=seed).spectra for seed in (1, 2))
    assert first.sigma == pytest.approx(second.sigma, rel=1e-5)


@pytest.mark.slow
def test_covariance_is_invertible_with_more_bins_than_toys(build_simulated_problem, fit_bands):
    spectra = fit_bands(
        *build_simulated_problem(Experiment(**COARSE_EXPERIMENT | {"binning": {"bins": 260}})), 50
    ).spectra
    assert np.linalg.eigvalsh(spectra.covariance / np.outer(spectra.sigma, spectra.sigma))[0] > 1e-7


def test_poor_fit_is_flagged_and_rejected_fit_raises():
    def build_table_dataset(scatter):
        f239 = np.linspace(0.25, 0.35, 21)
        columns = {"f235": 0.874 - f239, "f238": 0.076 + 0 * f239, "f239": f239, "f241": 0.05 + 0 * f239}
        yields = 6.5 - 2 * f239 + 0.01 * scatter * (-1) ** np.arange(21)
        return nuctl.import_table(columns | {"yield": yields}, covariances=[1e-4 * np.eye(21)])

    good, poor = (
        nuctl.decompose(build_table_dataset(scatter), method="chi2", toys=100) for scatter in (1, 1.65)
    )
    assert (good.quality.verdict, poor.quality.verdict) == ("good", "poor")
    assert poor.quality.p_asymptotic == pytest.approx(stats.chi2.sf(poor.quality.chi2, 19))
    assert "< 0.0099" in repr(poor) and "POOR" in repr(poor) and "<" not in repr(good)
    with pytest.raises(NuctlError, match=r"reject the model, with χ² = 1,3\d\d.\d for 19"):
        nuctl.decompose(build_table_dataset(8), method="chi2")
    assert (
        nuctl.decompose(build_table_dataset(8), method="chi2", accept_bad_fit=True).quality.verdict
        == "rejected"
    )


@pytest.mark.slow
def test_asymptotic_p_value_is_uniform_at_low_counts(build_simulated_problem):
    experiment = Experiment(
        sampling={"samples": 146}, binning={"bins": 6}, detectors=[{"baselines_m": [2000]}]
    )
    p_values = [
        Run.from_problem(build_simulated_problem(experiment, seed=seed)[0]).fit.p_asymptotic
        for seed in range(150)
    ]
    assert stats.kstest(p_values, "uniform").pvalue > 0.001


def test_paper_preset_excludes_prior_uncertainty_from_bands(build_simulated_problem, fit_bands):
    default, paper = (
        fit_bands(*build_simulated_problem(Experiment(**COARSE_EXPERIMENT), preset=preset), 500)
        for preset in ("default", "paper")
    )
    assert "priors" not in paper.sources
    assert (paper.spectra.sigma[1] < 0.3 * default.spectra.sigma[1]).all()


@pytest.mark.slow
def test_mcmc_matches_direct_fit(build_simulated_problem, fit_bands):
    direct = fit_bands(*build_simulated_problem(), 500).spectra
    sampled = fit_bands(*build_simulated_problem(method="mcmc"), 10_000)
    assert abs(np.ptp(sampled.spectra.band68, axis=0) / (2 * direct.sigma) - 1).max() < 0.08
    assert abs((sampled.spectra.value - direct.value) / direct.sigma).max() < 4 / np.sqrt(sampled.quality.ess)
    assert abs(sampled.spectra.sigma / direct.sigma - 1).max() < 0.02
    assert sampled.quality.r_hat < 1.01
    assert sampled.quality.ess > 3000


def test_build_bands_rejects_unmixed_chains(build_simulated_problem):
    problem, truth = build_simulated_problem(Experiment(**COARSE_EXPERIMENT), method="mcmc")
    run = Run.from_problem(problem, None, truth)
    draws = run.compute_toys(range(1000))
    draws.parameters[::4, 0] += 2 * draws.parameters[:, 0].std()
    with pytest.raises(NuctlError, match="chains have not mixed"):
        build_bands(run, lambda: iter([draws]))


@pytest.fixture(scope="module")
def default_run(build_simulated_problem):
    problem, truth = build_simulated_problem()
    return Run.from_problem(problem, None, truth, 7)


@pytest.mark.slow
@given(start=st.integers(0, 30), toy_count=st.integers(1, 10))
def test_toy_depends_only_on_seed_and_index(default_run, start, toy_count):
    subset, all_fits = map(default_run.compute_toys, (range(start, start + toy_count), range(40)))
    assert np.array_equal(subset.parameters, all_fits.parameters[start : start + toy_count])
    assert len(np.unique(all_fits.chi2)) == 40


@given(seed=st.integers(0, 10**6), toy_count=st.integers(200, 3000), chunk_count=st.integers(1, 7))
def test_streaming_moments_and_quantiles_match_numpy(seed, toy_count, chunk_count):
    values = np.random.default_rng(seed).gamma(3, size=(toy_count, 3))
    count, mean, covariance = compute_moments(np.array_split(values, chunk_count))
    assert (count, *mean) == pytest.approx((toy_count, *values.mean(axis=0)), abs=1e-9)
    assert covariance == pytest.approx(np.cov(values.T), abs=1e-9)
    assert compute_quantiles(np.array_split(values, chunk_count), mean, values.std(axis=0)) == pytest.approx(
        np.quantile(values, PROBABILITIES, axis=0, method="weibull"), abs=0.01
    )


@pytest.mark.slow
def test_pooling_by_fuel_preserves_values_and_errors(build_simulated_problem, example):
    experiment = example("dayabay_like")
    unpooled, pooled = (
        Run.from_problem(build_simulated_problem(experiment, **grouping)[0]).fit
        for grouping in ({}, {"group_by": "fuel", "groups": 256})
    )
    assert unpooled.dof > 1.6 * pooled.dof
    errors = np.sqrt(np.diag(unpooled.covariance))[:100]
    assert abs((pooled.parameters - unpooled.parameters)[:100] / errors).max() < 0.1
    assert np.sqrt(np.diag(pooled.covariance))[:100] == pytest.approx(errors, rel=0.01)


def test_injected_deficit_and_bump_are_recovered(build_simulated_problem, fit_bands):
    truth = {"scale": [0.9, 1, 1, 1], "bump": [0, 0, 0.15, 0]}
    bands = fit_bands(*build_simulated_problem(Experiment(truth=truth), noiseless=True), 1000)
    uranium, plutonium = (
        analysis.compare_with_model(bands, np.eye(4)[index]) for index in MEASURED_ISOTOPE_INDICES
    )
    assert (uranium.deficit.value, uranium.bump.value) == pytest.approx((0.1, 0), abs=1e-4)
    assert plutonium.bump.value == pytest.approx(0.15, abs=0.005)
    # Huber quotes 2.2% on the 235U yield, which adds in quadrature to the measurement error.
    measurement_error = bands.yields.sigma[0] / 6.569
    assert np.sqrt(uranium.deficit.sigma**2 - measurement_error**2) == pytest.approx(0.9 * 0.022, rel=0.1)


def test_prediction_sigma_matches_scatter_of_fuel_weighted_toys(default_run):
    fits, fuel = default_run.compute_toys(range(2000)), np.array([0.5, 0.08, 0.34, 0.08])
    bands = build_bands(default_run, lambda: iter([fits]))
    toy_predictions = fuel @ fits.parameters.reshape(-1, 4, 24).astype(float)
    assert nuctl.analyse(bands, fuel=fuel)["prediction"].sigma == pytest.approx(
        toy_predictions.std(axis=0), rel=0.05
    )
    with pytest.raises(InputError, match="sum to 1"):
        nuctl.analyse(bands, fuel=100 * fuel)
    with pytest.raises(InputError, match="nothing to unfold"):
        build_bands(default_run, lambda: iter([fits]), unfold=True)


def test_paper_preset_rejects_profiling():
    with pytest.raises(InputError, match="excludes `profile=True`"):
        ResolvedFitOptions(profile=True, preset="paper")
