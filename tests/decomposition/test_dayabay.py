"""Comparison with Daya Bay's published data and results."""

import numpy as np
import pytest
from independent_generator import read_release_table

import nuctl
from nuctl import api
from nuctl.reactor.history import FISSION_UNIT, ReactorOperation, compute_power_and_fractions
from nuctl.reactor.simulation import build_binned_model
from nuctl.reactor.time_axis import TimeAxis
from nuctl.reactor.transfer import build_transfer_and_history

# arXiv:2501.00746 and PRL 118, 251801, refitted by generalised least squares: value and error of 235U, 239Pu.
PUBLISHED_YIELDS = {"2025": ([6.152, 4.144], [0.121, 0.211]), "2017": ([6.173, 4.251], [0.174, 0.256])}


@pytest.fixture(scope="module")
def dataset_directory(reference_data, tmp_path_factory):
    """Return a directory with the imported evolution tables, as 2025.h5 and 2017.h5."""
    directory = tmp_path_factory.mktemp("dayabay")
    release_2025, release_2017 = (reference_data / f"reactor/dayabay{year}" for year in PUBLISHED_YIELDS)
    api.import_table(
        release_2025 / "evolution.csv",
        directory / "2025.h5",
        covariances=[release_2025 / "cov_stat.csv", release_2025 / "cov_syst.csv"],
    )
    api.import_table(
        release_2017 / "evolution.csv",
        directory / "2017.h5",
        covariances=[release_2017 / "cov_stat.csv"],
        relative_covariances=[release_2017 / "cov_syst_relative.csv"],
    )
    return directory


@pytest.mark.parametrize("method", ["cnn", "chi2", "mcmc"])
@pytest.mark.parametrize("year", PUBLISHED_YIELDS)
def test_yields_match_published_values(dataset_directory, tmp_path, year, method):
    bands = api.load(api.decompose(dataset_directory / f"{year}.h5", tmp_path / "run", method=method))
    assert bands.yields.value[[0, 2]] == pytest.approx(
        PUBLISHED_YIELDS[year][0], abs=0.01 if method == "mcmc" else 0.003
    )
    assert bands.yields.sigma[[0, 2]] == pytest.approx(PUBLISHED_YIELDS[year][1], abs=0.003)
    assert bands.spectra.truth is None


def test_slope_budget_and_chi2_match_published_values(dataset_directory, tmp_path):
    bands = api.load(api.decompose(dataset_directory / "2025.h5", tmp_path / "run", method="chi2", toys=4000))
    assert api.analyse(bands)["slope"].integral == pytest.approx((-1.96, 0.13), abs=0.01)
    assert bands.yields.budget[list(bands.sources).index("priors"), [0, 2]] == pytest.approx(
        [0.08, 0.18], abs=0.005
    )
    assert (bands.quality.chi2, bands.quality.dof) == pytest.approx((20.74, 18), abs=0.02)
    assert bands.quality.p_value == pytest.approx(0.293, abs=0.03)  # of χ² with 18 degrees of freedom
    assert 7 <= (bands.overview.measured > bands.overview.fitted).sum() <= 13


@pytest.mark.slow
@pytest.mark.parametrize("scaled_by", ["measured", "true", "relative"])
def test_table_fit_is_unbiased_for_any_covariance_scaling(reference_data, scaled_by):
    directory = reference_data / "reactor/dayabay2025"
    fractions = np.loadtxt(directory / "evolution.csv", delimiter=",", skiprows=1, usecols=range(1, 5))
    statistical_covariance = np.loadtxt(directory / "cov_stat.csv", delimiter=",")
    true_yields, relative_covariance = fractions @ [6.15, 10.132, 4.15, 6.051], np.full((20, 20), 0.013**2)
    covariance = statistical_covariance + relative_covariance * np.outer(true_yields, true_yields)
    fitted_yields = []
    for noise in np.random.default_rng(0).standard_normal((30, 20)) @ np.linalg.cholesky(covariance).T:
        for measured in (true_yields + noise, true_yields - noise):  # antithetic pairs leave only the bias
            scale = {"measured": measured, "true": true_yields, "relative": 0 * true_yields}[scaled_by]
            dataset = nuctl.import_table(
                dict(zip(("f235", "f238", "f239", "f241"), fractions.T, strict=True)) | {"yield": measured},
                covariances=[statistical_covariance + relative_covariance * np.outer(scale, scale)],
                relative_covariances=[relative_covariance] * (scaled_by == "relative"),
            )
            fitted_yields.append(nuctl.decompose(dataset, method="chi2", toys=2).yields["U235"].value)
    assert np.mean(fitted_yields) == pytest.approx(6.15, abs=0.002)


def test_released_history_and_counts_give_published_mean_yield(example):
    settings = example("dayabay_like").model_dump()
    near_detectors = [detector["name"] for detector in settings["detectors"][:4]]
    # The efficiency of 80.25% already counts the cut on prompt energy, so one bin takes all neutrinos.
    binning = {"low_mev": 1.8, "high_mev": 12, "bins": 1}
    experiment = example(
        "dayabay_like",
        detectors=settings["detectors"][:4],
        backgrounds=[],
        response=None,
        binning=binning,
        corrections=dict.fromkeys(("non_equilibrium", "spent_fuel"), "dayabay"),
    )
    reference = build_binned_model(experiment)

    # The release gives antineutrinos per second, for these mean fractions and antineutrinos per fission.
    fractions = np.array([0.563452, 0.07593, 0.304785, 0.055834])
    per_fission = fractions @ [1.959115, 2.571160, 1.491277, 1.880797]
    daily_tables = [
        read_release_table("dayabay_dataset/dayabay_daily_detector_data", name) for name in near_detectors
    ]
    weekly_rates = np.array(
        [read_release_table("neutrino_rate", f"R{number}")["neutrino_rate_per_s"] for number in range(1, 7)]
    )
    fissions = (
        weekly_rates.T[daily_tables[0]["day"] // 7, :, None] * 86400 / per_fission / FISSION_UNIT * fractions
    )
    livetime_s = np.transpose([table["eff_livetime"] for table in daily_tables])
    days = daily_tables[0]["day"][:, None] + np.array([0, 1])
    records = (
        ReactorOperation(days, *compute_power_and_fractions(fissions)),
        livetime_s,
        np.full(livetime_s.shape, 0.8025),
    )
    transfer, history = build_transfer_and_history(
        experiment, reference.folding, reference.curves, records, TimeAxis(False, 1, "")
    )
    spectra = reference.spectra
    predicted, spent_fuel = (
        (
            transfer.nominal * transfer.compute_amplitudes(input_spectra) @ history.compute_channel_exposure()
        ).sum()
        for input_spectra in (spectra, 0 * spectra)
    )

    signal = 0.0
    for name, table in zip(near_detectors, daily_tables, strict=True):
        for period in (6, 8, 7):
            if live_days := table["eff_livetime"][table["n_det"] == period].sum() / 86400:
                file_stem = f"dayabay_dataset/dayabay_ibd_spectra_{period}AD"
                candidates = read_release_table(file_stem, f"ibd_spectrum_{name}")["N"]
                rates = read_release_table("dayabay_dataset/dayabay_background_rates", f"{period}AD")
                signal += candidates.sum() - live_days * rates[name][::2].sum()
    mean_yield = fractions @ spectra[:, 0] * 10.2 * (signal - spent_fuel) / (predicted - spent_fuel)
    assert mean_yield == pytest.approx(5.84, abs=0.07)


@pytest.mark.slow
def test_published_spectra_are_recovered_through_the_published_response(
    reference_data, example, build_simulated_problem, fit_bands
):
    directory = reference_data / "reactor/dayabay2025"
    published = {
        name: np.genfromtxt(directory / f"{name}_spectra.csv", delimiter=",", names=True)
        for name in ("prompt", "unfolded")
    }
    edges = [*published["unfolded"]["e_lo"], 9.5]
    response = {"matrix": directory / "response_matrix.csv", "neutrino_edges_mev": edges}
    experiment = example(
        "dayabay_like", response=response, truth={"table": directory / "unfolded_spectra.csv"}
    )
    problem, truth = build_simulated_problem(experiment, noiseless=True)
    unprofiled_problem = build_simulated_problem(experiment, noiseless=True, profile=False)
    for name, table in published.items():
        spectra = fit_bands(problem, truth, 40, unfold=name == "unfolded").spectra
        unprofiled = fit_bands(*unprofiled_problem, 2, unfold=name == "unfolded").spectra
        for index, isotope in ((0, "u235"), (2, "pu239")):
            value, error = table[isotope], table[f"{isotope}_err"]
            bin_at_3_mev = np.searchsorted(table["e_hi"], 3.01)
            assert unprofiled.value[index] == pytest.approx(unprofiled.truth[index], rel=1e-3)
            assert abs((spectra.value - spectra.truth) / spectra.sigma)[index].max() < 0.01
            # Daya Bay's unfolding is regularized, so its two sets of spectra agree only approximately.
            assert np.mean(((spectra.value[index] - value) / error) ** 2) < 1
            if name == "prompt":  # unfolded errors depend on the regularisation
                assert spectra.sigma[index, bin_at_3_mev] == pytest.approx(error[bin_at_3_mev], rel=0.15)
