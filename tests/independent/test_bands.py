"""The default fit on data from the independent generator. benchmarks/validation.py uses more trials."""

import numpy as np
import pytest
from independent_generator import IndependentGenerator
from toy_scatter import compute_toy_errors
from trials import (
    build_experiment,
    build_regularised_layouts,
    generate_dataset,
    run_regularised_trials,
    run_trials,
)

import nuctl

pytestmark = pytest.mark.slow

LARGE_BURNUP_ERROR = {"fractions_with_burnup": {"uncorrelated": 0.05}}


@pytest.mark.parametrize(
    ("systematics", "true_errors"),
    [({}, {"burnup": 0.02, "cycle": 0.01, "drift": 0.001}), (LARGE_BURNUP_ERROR, {"burnup": 0.05})],
)
def test_bands_have_nominal_coverage_with_burnup_dependent_fraction_errors(systematics, true_errors):
    results = run_trials(build_experiment("paper", systematics=systematics), range(200), **true_errors)
    assert 0.64 < results.bin_coverage68.mean() < 0.76
    # With 200 trials, the standard error is 0.07 for the mean of a pull and 0.05 for its rms.
    assert abs(results.pulls.mean(axis=0)).max() < 0.3
    assert np.sqrt((results.pulls**2).mean(axis=0)) == pytest.approx(1, abs=0.2)
    assert results.sigmas[:, 1].mean() < 0.26
    assert results.truth_chi2.mean() == pytest.approx(1, abs=0.08)
    assert (results.p_value < 0.05).mean() < 0.13


@pytest.mark.parametrize(("layout", "trial_count"), [("joint", 24), ("unfolded", 40)])
def test_regularised_bands_cover_the_smeared_truth(layout, trial_count):
    coverage = run_regularised_trials(build_regularised_layouts()[layout], range(trial_count))
    band_coverage, prediction_coverage = coverage.mean(axis=0)
    # The coverage of one trial has a standard deviation of 0.17.
    assert band_coverage == pytest.approx(0.683, abs=2.5 * 0.17 / trial_count**0.5)
    assert 0.68 < prediction_coverage < 0.9


def test_undeclared_burnup_errors_cause_undercoverage():
    systematics = {"fractions_with_burnup": {"uncorrelated": 0}, "fractions_by_cycle": {"uncorrelated": 0}}
    pulls = run_trials(build_experiment("paper", systematics=systematics), range(20), burnup=0.02).pulls
    assert np.sqrt((pulls[:, 2] ** 2).mean()) > 2


def test_inverse_covariance_of_120_bins_gives_unit_reduced_chi2():
    experiment = build_experiment("tao_like", binning={"low_mev": 1, "high_mev": 7, "bins": 120})
    assert run_trials(experiment, range(16), toy_count=1000).truth_chi2.mean() == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("seed", [1, 2])
def test_sigma_matches_scatter_of_independent_toys(seed):
    """The errors from 1000 toys match the scatter of 10,000 other toys within 4 standard errors of 0.7%."""
    experiment = build_experiment("paper")
    dataset, _ = generate_dataset(experiment, IndependentGenerator(experiment.model_dump()), 0)
    sigma = nuctl.decompose(dataset, method="chi2", seed=seed).spectra.sigma
    assert compute_toy_errors(dataset, 10_000, seed=seed + 10).total == pytest.approx(sigma, rel=0.028)


def compute_long_lived_bias(example_name, *, is_corrected):
    """Return the largest shift of a bin, in σ, when off-equilibrium and spent fuel are added to the data."""
    spectra = []
    for is_present in (False, True):
        experiment = build_experiment(example_name, long_lived_products=is_present and is_corrected)
        generator = IndependentGenerator(experiment.model_dump(), long_lived_products=is_present)
        dataset, _ = generate_dataset(experiment, generator, 0, noiseless=True)
        spectra.append(nuctl.decompose(dataset, method="chi2", toys=8, accept_bad_fit=True).spectra)
    baseline, shifted = spectra
    return abs((shifted.value - baseline.value) / shifted.sigma).max()


@pytest.mark.parametrize("example_name", ["paper", "tao_like"])
def test_corrected_long_lived_products_cause_no_bias(example_name):
    assert compute_long_lived_bias(example_name, is_corrected=True) < 0.3


def test_uncorrected_long_lived_products_cause_bias():
    assert compute_long_lived_bias("paper", is_corrected=False) > 0.6
