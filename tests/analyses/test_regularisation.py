"""Regularised joint fits, unfolding and predictions, and the reuse of their results."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import nuctl
from nuctl import InputError, api
from nuctl.plots.style import freeze_layout
from nuctl.spectra.flux_models import resolve_flux_model

MEASURED = [0, 2]
DAYABAY_FUEL = [0.564, 0.076, 0.304, 0.056]
BUMP = {"truth": {"scale": [0.92, 1, 1.03, 1], "bump": [0.12, 0, 0.1, 0]}}
PROMPT_BINS = {"binning": {"low_mev": 1.2, "high_mev": 7.2, "bins": 15}, "response": {}}
OTHER_BINS = {"binning": {"low_mev": 1.5, "high_mev": 7, "bins": 9}, "response": {"resolution": [0, 0.05, 0]}}
NEUTRINO_BINS = {"binning": {"low_mev": 2, "high_mev": 8, "bins": 15}}


def fit_datasets(datasets, **options):
    return nuctl.decompose(datasets, **{"method": "chi2", "toys": 32} | options)


def list_test_statistics(bands):
    comparisons = nuctl.analyse(bands, models=["kurchatov"]).comparisons
    return [
        (*comparison.deficit, *comparison.bump, *comparison.shape)
        for by_name in comparisons.values()
        for comparison in by_name.values()
    ]


@pytest.fixture(scope="module")
def datasets(build_small_experiment):
    return [
        nuctl.simulate(build_small_experiment(**BUMP, **sections), seed=seed)
        for seed, sections in enumerate([PROMPT_BINS, OTHER_BINS, NEUTRINO_BINS])
    ]


@pytest.fixture(scope="module", params=["joint", "unfolded"])
def results(request, datasets):
    """The default result and the unregularised one."""
    inputs, unfold = (datasets[:2], False) if request.param == "joint" else (datasets[0], True)
    return fit_datasets(inputs, unfold=unfold), fit_datasets(inputs, unfold=unfold, regularise=False)


def test_result_is_the_smeared_unregularised_result(results):
    regularised, unregularised = results
    assert unregularised.smearing is None
    smearing, spectra = regularised.smearing, unregularised.spectra
    assert regularised.spectra.value.ravel() == pytest.approx(smearing @ spectra.value.ravel(), rel=1e-7)
    assert regularised.spectra.truth.ravel() == pytest.approx(smearing @ spectra.truth.ravel())
    assert regularised.spectra.covariance == pytest.approx(
        smearing @ spectra.covariance @ smearing.T, abs=1e-10
    )
    assert np.median((regularised.spectra.sigma / spectra.sigma)[MEASURED]) < 0.9
    assert abs(smearing[: spectra.bins, 2 * spectra.bins : 3 * spectra.bins]).max() > 0.01
    assert regularised.reference.spectra == pytest.approx(unregularised.reference.spectra)
    assert np.linalg.norm(regularised.spectra.budget, axis=0) == pytest.approx(
        regularised.spectra.sigma, rel=0.03
    )


def test_chi2_and_model_tests_do_not_depend_on_regularisation(results, tmp_path):
    regularised, unregularised = results
    stored = nuctl.load(regularised.save(tmp_path / "bands.h5"))
    assert np.array_equal(stored.smearing, regularised.smearing)
    assert stored.quality == unregularised.quality
    np.testing.assert_allclose(list_test_statistics(stored), list_test_statistics(unregularised), rtol=1e-9)
    ratio = nuctl.analyse(stored).comparisons["the flux model"]["U235"].ratio
    assert ratio.value == pytest.approx(stored["U235"].value / stored.reference.spectra[0])
    # Unfolding conserves the integral in prompt energy, which differs slightly from this one.
    tolerance = 1e-9 if stored.agreement else 0.1
    assert abs((stored.yields.value - unregularised.yields.value) / stored.yields.sigma).max() < tolerance


def test_reused_result_does_not_depend_on_regularisation(results, datasets, tmp_path):
    regularised, unregularised = results
    spectra_file = regularised.spectra.save(tmp_path / "spectra.h5")
    actual, expected = (
        fit_datasets(datasets[2], priors=spectra)
        for spectra in (nuctl.load(spectra_file), unregularised.spectra)
    )
    assert actual.quality.chi2 == pytest.approx(expected.quality.chi2, abs=1e-3)
    assert actual.spectra.sigma == pytest.approx(expected.spectra.sigma, rel=1e-4)
    actual, expected = (nuctl.predict(bands, datasets[1]) for bands in results)
    assert actual.covariance == pytest.approx(expected.covariance)
    assert actual.counts == pytest.approx(expected.counts)


@pytest.mark.slow
def test_monitor_does_not_depend_on_regularisation(results, datasets):
    regularised, unregularised = results
    for sources in (results, (regularised.spectra, unregularised.spectra)):
        actual, expected = (
            nuctl.monitor(datasets[2], source, period_days=300).to_dataframe() for source in sources
        )
        pd.testing.assert_frame_equal(actual, expected, rtol=1e-4)


def test_flux_model_from_regularised_spectra_includes_the_smearing_error(results):
    spectra, reference = results[0].spectra, results[1].reference
    with_error, without_error = (
        reference.bin_model(resolve_flux_model(source)).sigma[2]
        for source in (spectra, replace(spectra, smearing=None))
    )
    assert (with_error > without_error).all()
    assert np.median(with_error / without_error) > 1.1


def test_prediction_stores_its_map_from_the_true_spectra(build_small_experiment, tmp_path):
    dataset = nuctl.simulate(build_small_experiment(**BUMP, **PROMPT_BINS), noiseless=True)
    predicted = nuctl.predict(fit_datasets(dataset), build_small_experiment(**OTHER_BINS))
    stored = nuctl.load(predicted.save(tmp_path / "prediction.h5"))
    assert stored.neutrino_edges_mev == pytest.approx(dataset.reference.neutrino_edges_mev)
    assert stored.value.ravel() == pytest.approx(
        stored.smearing @ dataset.truth.neutrino_spectra.ravel(), rel=2e-3
    )


def test_more_neutrino_bins_than_prompt_bins_need_regularisation(build_small_experiment):
    response = {"neutrino_edges_mev": np.linspace(2, 8, 31).tolist()}
    dataset = nuctl.simulate(
        build_small_experiment(**BUMP, **PROMPT_BINS | {"response": response}), noiseless=True
    )
    spectra = fit_datasets(dataset, unfold=True).spectra
    assert abs((spectra.value - spectra.truth) / spectra.sigma).max() < 0.05
    with pytest.raises(InputError, match="15 fitted bins do not determine all 30 bins"):
        fit_datasets(dataset, unfold=True, regularise=False)
    with pytest.raises(InputError, match="cannot be inverted"):
        spectra.remove_smearing()


@pytest.mark.slow
def test_commands_record_the_choice(nuctl, datasets, tmp_path):
    paths = [dataset.save(tmp_path / f"{index}.h5") for index, dataset in enumerate(datasets[:2])]
    api.decompose(paths, tmp_path / "run", method="chi2", toys=8, cluster=api.Cluster(cores=1))
    nuctl("aggregate", "--no-regularise", "--no-figures", cwd=tmp_path)
    nuctl("predict", "bands.h5", "1.h5", "--no-regularise", "--no-figures", cwd=tmp_path)
    for result in (api.load(tmp_path / name) for name in ("bands.h5", "prediction.h5")):
        assert result.smearing is None
        assert "--no-regularise" in result.settings["commands"][-1]


def test_table_of_separate_isotopes_has_no_total(results, tmp_path):
    model = results[1].reference.model
    columns = {"e_low_mev": model.edges_mev[:-1], "e_high_mev": model.edges_mev[1:]}
    for isotope in ("U235", "Pu239"):
        columns |= {isotope: model[isotope].value, f"{isotope}_error": 0.02 * model[isotope].value}
    target = nuctl.import_spectra(columns)
    predicted = nuctl.load(nuctl.predict(results[0], target).save(tmp_path / "prediction.h5"))
    assert predicted.fuel is None
    assert "total" not in predicted.to_dataframe()
    assert "yield" not in predicted.to_json_dict()
    assert "Pu239" in repr(predicted)
    with pytest.raises(InputError, match="needs `fuel`"):
        _ = predicted.total
    total = nuctl.predict(results[0], target, fuel=DAYABAY_FUEL).total
    assert total.value == pytest.approx(DAYABAY_FUEL @ predicted.value)


@pytest.fixture(scope="module")
def dayabay(reference_data):
    """Daya Bay's prompt spectra and its unfolded spectra as datasets, and the table of the latter."""
    directory = reference_data / "reactor/dayabay2025"
    prompt = nuctl.import_spectra(
        directory / "prompt_spectra.csv",
        covariances=[directory / "prompt_cov_u235_pu239_total.csv"],
        response=directory / "response_matrix.csv",
        fuel=DAYABAY_FUEL,
    )
    unfolded = nuctl.import_spectra(
        directory / "unfolded_spectra.csv",
        covariances=[directory / "unfolded_cov.csv"],
        smearing=directory / "unfolded_smearing.csv",
        fuel=DAYABAY_FUEL,
    )
    return prompt, unfolded, pd.read_csv(directory / "unfolded_spectra.csv")


@pytest.mark.slow
def test_dayabay_prompt_spectra_reproduce_its_unfolded_spectra(dayabay):
    prompt, unfolded, published = dayabay
    bands = fit_datasets(prompt, unfold=True)
    predicted = nuctl.predict(bands, unfolded)
    assert predicted.fuel == pytest.approx(DAYABAY_FUEL)
    assert abs((predicted.spectra["U235"].value - published.u235) / published.u235_err).max() < 1
    in_range = (published.e_hi > 2.5) & (published.e_lo < 7)
    assert (bands["U235"].sigma / published.u235_err)[in_range].between(1 / 1.5, 1.5).all()
    assert (bands["Pu239"].sigma / published.pu239_err)[in_range].max() < 1.5


@pytest.mark.slow
def test_dayabay_with_prospect_is_positive_and_more_precise(dayabay, reference_data, checkout):
    directory = reference_data / "world/prospect2021"
    prospect = nuctl.import_spectra(
        directory / "spectrum.csv",
        covariances=[directory / "cov.csv"],
        response=directory / "response_matrix.csv",
        response_range_mev=(0, 10),
        isotope="U235",
        subtract=["pred_al28", "pred_he6", "pred_noneq"],
    )
    joint = fit_datasets([dayabay[0], prospect], unfold=True)
    alone = fit_datasets(dayabay[0], unfold=True, regularise=False)
    assert (joint.spectra.value > 0).all()
    freeze_layout(figure := joint.plot())
    assert figure.get_tightbbox().x0 >= 0  # one pass of the layout leaves this figure's label outside
    equally_smeared = alone.spectra.apply_flat_map(joint.smearing, joint.edges_mev)
    assert (joint["U235"].sigma < equally_smeared["U235"].sigma).all()
    target = nuctl.simulate(checkout / "examples/tao_like.toml", samples=range(2))
    for bands in (joint, alone):
        assert (nuctl.predict(bands, target).value > 0).all()
    assert (nuctl.predict(alone, target, regularise=False).value < 0).any()
