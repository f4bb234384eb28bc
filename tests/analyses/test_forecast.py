"""Forecasts of the errors of planned experiments."""

import numpy as np
import pandas as pd
import pytest
from toy_scatter import compute_toy_errors

import nuctl
from nuctl import InputError


@pytest.mark.parametrize(
    ("case", "isotope_count", "tolerance"),
    [
        ("heu_leu", 4, 0.01),
        ("heu_leu_uncorrelated", 4, 0.01),
        ("heu_leu_wgmox", 4, 0.01),
        ("heu_leu_rgmox", 4, 0.01),
        ("heu_leu_vtr", 5, 0.02),
        ("heu_leu_pfbr", 5, 0.02),
        ("heu_leu_vtr_pfbr", 5, 0.02),
        ("heu_leu_rgmox_vtr_pfbr", 5, 0.02),
        ("heu_leu_rgmox_vtr_pfbr_uncorrelated", 5, 0.02),
    ],
)
def test_forecast_matches_published_errors(reference_data, case, isotope_count, tolerance):
    """Compare with Fujikake et al., arXiv:2301.13123. The cases with a fast reactor include 240Pu."""
    data_directory = reference_data / "world/forecasts"
    published = pd.read_csv(data_directory / "authors_errors.csv", index_col="case").loc[case].dropna()
    rows = pd.read_csv(data_directory / case / "samples.csv")
    # Their fractions omit other isotopes. The errors are relative, so normalizing a row changes none.
    rows = rows.div(rows.drop(columns="yield").sum(axis=1), axis=0)
    dataset = nuctl.import_table(rows, relative_covariances=[data_directory / case / "cov_relative.csv"])
    prior_settings = [
        f"priors.{isotope}.rate_uncertainty={published[column]}"
        for isotope, column in (("Pu240", "prior_pu240"), ("Pu241", "prior_pu241"))
        if column in published
    ]
    forecast = nuctl.forecast(existing=dataset, changes=["priors.U238.free=true", *prior_settings])
    assert len(forecast.isotopes) == isotope_count
    expected = [published[f"{isotope.lower()}_err"] for isotope in forecast.isotopes]
    assert forecast.sigma[0] == pytest.approx(expected, rel=tolerance)


def test_forecast_matches_toy_scatter(build_small_experiment):
    design = build_small_experiment(response={}, truth={"scale": [0.8, 1, 1, 1]})
    scatter = compute_toy_errors(nuctl.simulate(design, noiseless=True), 80_000).scatter  # precise to 0.25%
    assert nuctl.forecast(design).spectra.sigma == pytest.approx(scatter, rel=0.01)


def test_forecast_with_existing_data_matches_joint_fit(build_small_experiment):
    existing = nuctl.simulate(build_small_experiment())
    design = build_small_experiment(reactors=[{"fuel": "heu"}], response={})
    joint_fit = nuctl.decompose([existing, nuctl.simulate(design, noiseless=True)], method="chi2", toys=64)
    forecast = nuctl.forecast(design, existing=existing)
    assert forecast.sigma[0] == pytest.approx(joint_fit.yields.sigma, rel=0.01)
    assert forecast.sigma[0, 0] < 0.8 * nuctl.forecast(existing=existing).sigma[0, 0]
    assert nuctl.forecast([build_small_experiment(), design]).sigma == pytest.approx(forecast.sigma, rel=0.05)


def test_grid_contains_every_combination(build_small_experiment):
    design = build_small_experiment()
    forecast = nuctl.forecast(
        design, vary={"detectors.protons": np.array([1e28, 4e28]), "reactors.fuel": ["leu", "heu"]}
    )
    from_strings = nuctl.forecast(design, vary=["detectors.protons=1e28, 4e28", "reactors.fuel=leu,heu"])
    single_design = nuctl.forecast(build_small_experiment(detectors=[{"protons": 4e28}]))
    assert np.array_equal(forecast.sigma, from_strings.sigma)
    assert forecast.sigma[2] == pytest.approx(single_design.sigma[0])
    assert forecast.events[2:] == pytest.approx(4 * forecast.events[:2])
    assert forecast.to_dataframe().iloc[1, :2].tolist() == [1e28, "heu"]


@pytest.mark.slow
def test_parallel_grid_matches_serial_grid(build_small_experiment):
    protons = np.geomspace(1e28, 1e30, 101)
    parallel = nuctl.forecast(build_small_experiment(), vary={"detectors.protons": protons}, cores=2)
    serial = nuctl.forecast(build_small_experiment(), vary={"detectors.protons": protons[::25]})
    assert parallel.sigma[::25] == pytest.approx(serial.sigma)
    assert parallel.to_dataframe()["detectors.protons"].to_numpy() == pytest.approx(protons)


@pytest.mark.parametrize(
    ("vary", "expected_message"),
    [
        (["binning.bins"], "KEY=a,b,c"),
        (["binning.bins="], "0 designs"),
        (["binning.bin=1,2"], "did you mean 'bins'"),
        (["binning.bins=4,-1"], "but it is -1"),
        (["binning.bins=4", "binning.bins=5"], "twice"),
        ({"binning.bins": 4}, "a list of values"),
        (["detectors.protons=1e29,1e20"], r"detectors.protons=1e\+20: .* counts in all"),
    ],
)
def test_invalid_grid_raises_input_error(build_small_experiment, vary, expected_message):
    with pytest.raises(InputError, match=expected_message):
        nuctl.forecast(build_small_experiment(), vary=vary)


def test_varying_detector_of_existing_data_raises_input_error(build_small_experiment):
    with pytest.raises(InputError, match=r"detectors.1.protons has no effect here"):
        nuctl.forecast(existing=nuctl.simulate(build_small_experiment()), vary=["detectors.protons=3e28"])


def test_designs_of_a_grid_match_separate_forecasts(build_small_experiment):
    """Designs of a grid share memoized steps, which must not leak from one design into another."""
    vary = {
        "binning.bins": [6, 8],
        "oscillation.sin2_2theta13": [0.05, 0.09],
        "systematics.fractions_by_cycle.uncorrelated": [0.01, 0.05],
        "systematics.efficiency.correlated": [0.01, 0.02],
    }
    grid = nuctl.forecast(experiment := build_small_experiment(), vary=vary, cores=1)
    for choices, covariance in zip(grid.choices, grid.yield_covariance, strict=True):
        changes = [f"{key}={choice}" for key, choice in zip(vary, choices, strict=True)]
        assert np.array_equal(covariance, nuctl.forecast(experiment, changes=changes).yield_covariance[0])
