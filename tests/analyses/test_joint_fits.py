"""Joint fits of several datasets, comparisons with flux models, and predictions."""

import numpy as np
import pandas as pd
import pytest
from repeated_trials import measure_joint_coverage

import nuctl
from nuctl import InputError
from nuctl.spectra.flux_models import build_huber_mueller_model, resolve_flux_model
from nuctl.spectra.folding import Folding

PROMPT_BINS = {"binning": {"low_mev": 1.2, "high_mev": 7.2, "bins": 12}, "response": {}}
HEU_SITE = {
    "reactors": [{"fuel": "heu", "power_gw": 0.085}],
    "detectors": [{"baselines_m": [8], "protons": 1e29}],
}
SCALED_TRUTH = {"truth": {"scale": [0.92, 1, 1.03, 1]}}
FAR_SITE = {
    "binning": {"low_mev": 1.5, "high_mev": 6.5, "bins": 5},
    "response": {"resolution": [0, 0.12, 0]},
    "reactors": [{"cycle_days": 300}, {"name": "R2", "fuel": "heu"}],
    "detectors": [{"baselines_m": [1500, 900]}, {"name": "D2", "baselines_m": [53_000, 52_000]}],
    "backgrounds": [{"name": "flat", "events_per_day": [5, 0.01]}],
}


def fit_datasets(datasets, **options):
    return nuctl.decompose(datasets, **{"method": "chi2", "toys": 32} | options)


def test_world_rates_match_reference_yields(world_rates):
    yields = fit_datasets(world_rates).yields
    assert yields.value[[0, 2]] == pytest.approx([6.273, 4.234], abs=0.001)
    assert yields.sigma[[0, 2]] == pytest.approx([0.063, 0.205], abs=0.001)
    wide_priors = nuctl.Experiment(priors={"U238": {"free": True}, "Pu241": {"rate_uncertainty": 0.75}})
    # Fujikake et al., arXiv:2301.13123.
    assert fit_datasets(world_rates, config=wide_priors).yields["Pu241"] == pytest.approx(
        (8.16, 3.47), abs=0.347
    )


@pytest.mark.slow
def test_dayabay_with_prospect_matches_reference_joint_fit(reference_data):
    dayabay_directory = reference_data / "reactor/dayabay2025"
    prospect_directory = reference_data / "world/prospect2021"
    dayabay = nuctl.import_spectra(
        dayabay_directory / "prompt_spectra.csv",
        covariances=[dayabay_directory / "prompt_cov_u235_pu239_total.csv"],
        response=dayabay_directory / "response_matrix.csv",
        fuel=[0.564, 0.076, 0.304, 0.056],
    )
    prospect = nuctl.import_spectra(
        prospect_directory / "spectrum.csv",
        covariances=[prospect_directory / "cov.csv"],
        response=prospect_directory / "response_matrix.csv",
        response_range_mev=(0, 10),
        isotope="U235",
        subtract=["pred_al28", "pred_he6", "pred_noneq"],
    )
    chi2_bands, cnn_bands = (fit_datasets([dayabay, prospect], method=method) for method in ("chi2", "cnn"))
    assert (chi2_bands.quality.chi2, chi2_bands.quality.dof) == pytest.approx((29, 31), abs=0.5)
    assert abs((cnn_bands.spectra.value - chi2_bands.spectra.value) / chi2_bands.spectra.sigma).max() < 0.02
    expected = pd.read_csv(prospect_directory / "reference_joint_fit.csv")
    for bands in (chi2_bands, cnn_bands):
        actual = nuctl.predict(bands, dayabay, regularise=False).spectra["U235"]
        assert actual.sigma == pytest.approx(expected.u235_err.to_numpy(), rel=0.05)
        assert abs((actual.value - expected.u235) / actual.sigma).max() < 0.15


@pytest.mark.parametrize("sections", [{}, PROMPT_BINS])
def test_joint_fit_of_two_slices_matches_unsplit_fit(build_small_experiment, sections):
    experiment = build_small_experiment(**sections)
    expected = fit_datasets(nuctl.simulate(experiment, seed=3))
    actual = fit_datasets(
        [nuctl.simulate(experiment, seed=3, samples=samples) for samples in (range(23, 40), range(23))]
    )
    assert abs((actual.spectra.value - expected.spectra.value) / expected.spectra.sigma).max() < 0.01
    assert actual.spectra.sigma == pytest.approx(expected.spectra.sigma, rel=0.005)
    assert actual.quality.chi2 == pytest.approx(expected.quality.chi2, abs=0.05)
    assert actual.agreement.values.sum() == 40 * (len(expected.edges_mev) - 1)


def test_shared_normalisation_error_does_not_decrease_with_datasets(build_small_experiment):
    disabled = {
        name: {"correlated": 0, "uncorrelated": 0} for name in ("power", "protons", "efficiency_drift")
    }
    experiment = build_small_experiment(
        **HEU_SITE, systematics=disabled | {"efficiency": {"correlated": 0.05}}
    )
    datasets = [nuctl.simulate(experiment, seed=seed, noiseless=not seed) for seed in (0, 1)]
    independent_yield, shared_yield = (
        fit_datasets(datasets, shared=shared, accept_bad_fit=True).yields["U235"]
        for shared in ([], ["efficiency"])
    )
    assert independent_yield.sigma / independent_yield.value == pytest.approx(0.05 / 2**0.5, rel=0.02)
    assert shared_yield.sigma / shared_yield.value == pytest.approx(0.05, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["chi2", "mcmc", "cnn"])
def test_datasets_with_different_responses_recover_neutrino_spectra(build_small_experiment, method):
    experiments = [
        build_small_experiment(**SCALED_TRUTH, **sections) for sections in ({}, HEU_SITE | PROMPT_BINS)
    ]
    datasets = [nuctl.simulate(experiment, noiseless=True) for experiment in experiments]
    bands = fit_datasets(datasets, method=method, toys=2000 if method == "mcmc" else 2)
    assert bands.energy_label == "Neutrino energy"
    pulls = (bands.spectra.value - bands.spectra.truth) / bands.spectra.sigma
    assert abs(pulls).max() < (0.15 if method == "mcmc" else 0.01)
    # The errors of the flux model are those of the neutrino-energy bins.
    expected = build_huber_mueller_model().compute_binned_spectra(Folding.build_ideal(bands.edges_mev))
    assert bands.unregularised.reference.model.sigma == pytest.approx(expected.sigma, rel=0.01)


@pytest.mark.slow
def test_joint_bands_have_nominal_coverage_and_compatibility():
    bin_coverage, _, chi2, dof = measure_joint_coverage(range(60)).mean(axis=0)
    assert bin_coverage == pytest.approx(0.683, abs=0.07)
    assert chi2 == pytest.approx(dof, abs=3 * np.sqrt(2 * dof / 60))


def test_inconsistent_datasets_have_large_compatibility_chi2(build_small_experiment):
    with_bump = nuctl.simulate(build_small_experiment(**HEU_SITE, truth={"bump": [0.3, 0, 0, 0]}), seed=1)
    bands = fit_datasets([nuctl.simulate(build_small_experiment()), with_bump], accept_bad_fit=True)
    chi2, dof = bands.agreement.compatibility
    assert dof == 8
    assert chi2 > 40


def test_research_reactor_alone_recovers_u235_spectrum(build_small_experiment):
    bands = fit_datasets(nuctl.simulate(build_small_experiment(**HEU_SITE, **SCALED_TRUTH), noiseless=True))
    assert bands["U235"].value == pytest.approx(bands.spectra.truth[0], rel=1e-4)
    comparison = nuctl.analyse(bands).comparisons["the flux model"]["U235"]
    assert comparison.deficit.value == pytest.approx(0.08, abs=1e-3)


@pytest.mark.parametrize("samples", [None, range(5, 30)])
def test_overlapping_datasets_raise_input_error(build_small_experiment, samples):
    experiment = build_small_experiment()
    with pytest.raises(InputError, match="would count twice"):
        fit_datasets([nuctl.simulate(experiment), nuctl.simulate(experiment, samples=samples)])


def test_fuel_table_is_interpolated_linearly(build_small_experiment, tmp_path):
    fuel_table = tmp_path / "mox.csv"
    fuel_table.write_text("days,f235,f238,f239,f241\n0,.5,.06,.44,0\n600,.3,.08,.5,.12\n")
    history = nuctl.simulate(build_small_experiment(reactors=[{"fuel_table": fuel_table}])).data.history
    expected = [0.5 - 0.2 * 0.49, 0.06 + 0.02 * 0.49, 0.44 + 0.06 * 0.49, 0.12 * 0.49]
    assert history.fission_fractions[10, 0] == pytest.approx(expected, abs=1e-4)


def test_kurchatov_model_matches_published_table(reference_data):
    built_in = resolve_flux_model("kurchatov")
    published = resolve_flux_model(reference_data / "reactor/models/kurchatov2021.csv")
    energies_mev, single_bin = np.arange(2, 8.1, 0.25), Folding.build_ideal(np.array([1.8, 12]))
    assert built_in(energies_mev)[0] == pytest.approx(published(energies_mev)[0], rel=0.005)
    actual_u238, expected_u238 = (
        model.compute_binned_spectra(single_bin).value[1] for model in (built_in, published)
    )
    assert actual_u238 == pytest.approx(expected_u238, rel=0.01)


def test_comparison_smears_model_and_includes_its_errors(build_small_experiment, tmp_path):
    flux_model = {"flux_model": {"name": "kurchatov"}}
    dataset = nuctl.simulate(build_small_experiment(**PROMPT_BINS, **flux_model), noiseless=True)
    bands = fit_datasets(dataset, unfold=True, config=nuctl.Experiment(**flux_model))
    edges_mev = np.arange(1.8, 10.1, 0.2)
    u235_spectrum = (
        build_huber_mueller_model().compute_binned_spectra(Folding.build_ideal(edges_mev)).value[0]
    )
    columns = {
        "e_low_mev": edges_mev[:-1],
        "e_high_mev": edges_mev[1:],
        "U235_rel_corr": 0.1,
        "U235": u235_spectrum,
    }
    pd.DataFrame(columns).to_csv(tmp_path / "uncertain.csv", index=False)
    analysis = nuctl.analyse(bands, models=["kurchatov", "huber-mueller", tmp_path / "uncertain.csv"])
    u235 = {model_name: comparisons["U235"] for model_name, comparisons in analysis.comparisons.items()}
    assert u235["kurchatov"].ratio.value == pytest.approx(1, abs=2e-3)
    assert u235["huber-mueller"].deficit.value == pytest.approx(1 - 1 / 1.054, abs=1e-3)
    assert u235["uncertain.csv"].deficit.sigma > 0.095 > 2 * u235["huber-mueller"].deficit.sigma


@pytest.mark.parametrize("sections", [{"binning": {"bins": 12}}, PROMPT_BINS])
def test_predicted_counts_match_simulation_of_target(build_small_experiment, sections):
    truth = {"scale": [0.92, 1, 1.03, 1], "bump": [0.1, 0, 0.05, 0]}
    bands = fit_datasets(nuctl.simulate(build_small_experiment(**sections, truth=truth), noiseless=True))
    far_dataset = nuctl.simulate(build_small_experiment(**FAR_SITE, truth=truth), noiseless=True)
    for target in (far_dataset, build_small_experiment(**FAR_SITE)):
        assert nuctl.predict(bands, target).counts == pytest.approx(far_dataset.counts.sum(axis=0), rel=2e-3)


def test_prediction_propagates_covariance_of_bands(build_small_experiment):
    bands, fuel = fit_datasets(nuctl.simulate(build_small_experiment())), [0.3, 0.1, 0.5, 0.1]
    prediction, expected = (
        nuctl.predict(bands, build_small_experiment(), fuel=fuel),
        bands.spectra.combine(fuel),
    )
    assert prediction.total.covariance == pytest.approx(expected.covariance)
    counts = prediction.counts_at("D1")
    assert counts.sigma / counts.value == pytest.approx(expected.sigma / expected.value, rel=1e-3)


def test_prediction_from_rates_has_shape_errors_of_flux_model(world_rates, build_small_experiment):
    from_rates, from_model = (
        nuctl.predict(source, build_small_experiment()).spectra["U235"]
        for source in (fit_datasets(world_rates), "huber-mueller")
    )
    assert from_rates.integral.sigma / from_rates.integral.value == pytest.approx(0.01, abs=0.001)
    assert (
        from_rates.sigma[-1] / from_rates.value[-1]
        > 0.5 * from_model.sigma[-1] / from_model.value[-1]
        > 0.015
    )


def test_overview_and_figures_use_datasets_with_fuel_evolution(build_small_experiment, tmp_path):
    datasets = [
        nuctl.simulate(build_small_experiment(**sections), seed=seed)
        for seed, sections in enumerate([HEU_SITE, {}, PROMPT_BINS])
    ]
    bands = nuctl.load(fit_datasets(datasets).save(tmp_path / "bands.h5"))
    assert bands.overview.mean_fractions == pytest.approx(fit_datasets(datasets[1]).overview.mean_fractions)
    assert nuctl.analyse(bands)["slope"].value.sum() < 0
    assert abs((bands.overview.measured - bands.overview.fitted) / bands.overview.error).max() < 4
    figures = bands.build_figures()
    assert [panel.get_title() for panel in figures["yield"].axes] == ["dataset 2", "dataset 3"]
    assert {figures[name].axes[0].get_title() for name in ("evolution", "slope")} == {"dataset 2"}


def test_shared_name_given_as_string_is_recorded_as_one_argument(build_small_experiment):
    bands = fit_datasets(
        [nuctl.simulate(build_small_experiment(), seed=seed) for seed in (1, 2)], shared="protons"
    )
    assert "--shared protons --seed" in " ".join(bands.settings["commands"][-2])
