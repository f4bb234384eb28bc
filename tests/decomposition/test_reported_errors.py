"""The bands, the budget and the impacts, against raw toys and closed forms."""

import numpy as np
import pytest

import nuctl
from nuctl.decomposition.results.aggregation import build_bands
from nuctl.decomposition.run import Run

# The detector is small, so the product covariance, which the toys and the budget omit, is negligible.
SMALL_EXPERIMENT = {
    "sampling": {"samples": 40, "sample_days": 28},
    "binning": {"bins": 6},
    "detectors": [{"protons": 1e29}],
}


@pytest.mark.parametrize(("band_name", "probability"), [("band68", 0.6827), ("band95", 0.95)])
def test_band_contains_nominal_fraction_of_independent_toys(build_simulated_problem, band_name, probability):
    problem, truth = build_simulated_problem(nuctl.Experiment(**SMALL_EXPERIMENT))
    run, toy_count = Run.from_problem(problem, None, truth), 20_000
    low, high = getattr(build_bands(run, [run.compute_toys(range(1000))].__iter__).spectra, band_name)
    spectra = run.compute_toys(range(1000, 1000 + toy_count)).parameters.reshape(toy_count, *low.shape)
    standard_error = np.sqrt(probability * (1 - probability) / toy_count)
    assert ((low < spectra) & (spectra < high)).mean(axis=0) == pytest.approx(
        probability, abs=4 * standard_error
    )


@pytest.mark.parametrize("profile", [True, False])
def test_efficiency_impact_is_inversely_proportional(profile):
    """With negligible prior information, the counts determine the product efficiency × yield."""
    wide_prior = {"rate_uncertainty": 1, "shape_uncertainty": 0.1}
    experiment = nuctl.Experiment(**SMALL_EXPERIMENT, priors={"U238": wide_prior, "Pu241": wide_prior})
    bands = nuctl.decompose(
        nuctl.simulate(experiment, noiseless=True), method="chi2", toys=8, profile=profile
    )
    shifts = bands.impacts.shifts[bands.impacts.pulls.tolist().index("efficiency")]
    fuel = bands.overview.mean_fractions
    assert fuel @ shifts / (fuel @ bands.yields.value) == pytest.approx(-0.015, rel=0.02)


@pytest.mark.parametrize("unfold", [False, True])
def test_budget_sums_in_quadrature_to_sigma(unfold):
    dataset = nuctl.simulate(nuctl.Experiment(**SMALL_EXPERIMENT, response={}))
    bands = nuctl.decompose(dataset, method="chi2", toys=200, unfold=unfold)
    for result in (bands.spectra, bands.yields):
        assert np.linalg.norm(result.budget, axis=0) == pytest.approx(result.sigma, rel=0.01)
