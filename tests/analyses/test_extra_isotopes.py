"""Bands and analyses of fuels that contain 240Pu and 233U."""

import numpy as np
import pytest

import nuctl
from nuctl import InputError

MAIN_ISOTOPES = ("U235", "U238", "Pu239", "Pu241")
FUEL_TABLES = {
    ("Pu240",): "days,f235,f238,f239,f241,f240\n0,.6,.07,.25,.03,.05\n600,.3,.08,.44,.1,.08\n",
    ("U233",): "days,f235,f238,f239,f241,f233\n0,.6,.07,.25,.03,.05\n600,.3,.08,.44,.1,.08\n",
    (
        "Pu240",
        "U233",
    ): "days,f235,f238,f239,f241,f240,f233\n0,.6,.07,.2,.03,.05,.05\n600,.3,.08,.4,.1,.08,.04\n",
}


@pytest.fixture(scope="module", params=FUEL_TABLES, ids="+".join)
def isotopes(request):
    return MAIN_ISOTOPES + request.param


@pytest.fixture(scope="module")
def experiment(build_small_experiment, isotopes, tmp_path_factory):
    fuel_table = tmp_path_factory.mktemp("fuel") / "fuel.csv"
    fuel_table.write_text(FUEL_TABLES[isotopes[len(MAIN_ISOTOPES) :]])
    return build_small_experiment(reactors=[{"fuel_table": fuel_table}], response={})


@pytest.fixture(scope="module")
def asimov_dataset(experiment):
    return nuctl.simulate(experiment, noiseless=True)


@pytest.fixture(scope="module")
def bands(asimov_dataset):
    return nuctl.decompose(asimov_dataset, method="chi2", toys=32)


def test_bands_file_and_tables_contain_all_isotopes(bands, isotopes, tmp_path):
    loaded = nuctl.load(bands.save(tmp_path / "bands.h5"))
    assert loaded.isotopes == isotopes
    assert loaded[isotopes[-1]].value == pytest.approx(bands.spectra.truth[-1], rel=1e-3)
    assert loaded.yields[isotopes[-1]] == pytest.approx(bands[isotopes[-1]].integral)
    assert tuple(loaded.to_dataframe().isotope.unique()) == isotopes
    assert next(iter(loaded.format_tables().values()))[0] == ["", *isotopes]


def test_bias_figure_has_one_panel_per_isotope(bands, isotopes):
    assert len(bands.build_figures()["bias"].axes) == len(isotopes)


def test_unfolded_bands_match_smeared_truth(asimov_dataset, isotopes):
    unfolded = nuctl.decompose(asimov_dataset, method="chi2", toys=32, unfold=True)
    assert unfolded.smearing.shape == (len(isotopes) * unfolded.spectra.bins,) * 2
    assert abs((unfolded.spectra.value - unfolded.spectra.truth) / unfolded.spectra.sigma).max() < 0.1
    comparison = nuctl.analyse(unfolded, models=["huber-mueller"]).comparisons["huber-mueller"]["total"]
    assert comparison.deficit.value == pytest.approx(0, abs=1e-3)


def test_analyse_accepts_four_fractions_or_one_per_isotope(bands, isotopes):
    pure_extra_isotope = nuctl.analyse(bands, fuel=np.eye(len(isotopes))[-1])["prediction"]
    assert pure_extra_isotope.value == pytest.approx(bands[isotopes[-1]].value)
    assert nuctl.analyse(bands, fuel=[0, 0, 0, 1])["prediction"].value == pytest.approx(bands["Pu241"].value)
    with pytest.raises(InputError, match=f"the isotopes are {', '.join(isotopes)}"):
        nuctl.analyse(bands, fuel=np.eye(5 if len(isotopes) == 6 else 6)[0])


def test_forecast_matches_errors_of_bands(experiment, bands, isotopes, tmp_path):
    forecast = nuctl.load(nuctl.forecast(experiment).save(tmp_path / "forecast.h5"))
    assert forecast.isotopes == isotopes
    assert forecast.sigma[0] == pytest.approx(bands.yields.sigma, rel=0.01)
    assert forecast.to_dataframe()[f"{isotopes[-1]}_sigma"][0] == forecast.sigma[0, -1]


def test_forecast_of_several_experiments_has_union_of_isotopes(build_small_experiment, experiment, isotopes):
    assert nuctl.forecast([build_small_experiment(response={}), experiment]).isotopes == isotopes


def test_grid_with_different_isotopes_raises_input_error(build_small_experiment, tmp_path):
    fuel_tables = [tmp_path / "plutonium.csv", tmp_path / "thorium.csv"]
    for path, extra_isotope in zip(fuel_tables, ("Pu240", "U233"), strict=True):
        path.write_text(FUEL_TABLES[extra_isotope,])
    with pytest.raises(InputError, match="designs with different isotopes"):
        nuctl.forecast(build_small_experiment(), vary={"reactors.fuel_table": fuel_tables})


@pytest.mark.parametrize("is_extra_in_source", [True, False])
def test_prediction_has_isotopes_of_source_and_target(
    build_small_experiment, asimov_dataset, isotopes, is_extra_in_source, tmp_path
):
    leu_dataset = nuctl.simulate(build_small_experiment(binning={"bins": 12}), noiseless=True)
    source, target = (asimov_dataset, leu_dataset) if is_extra_in_source else (leu_dataset, asimov_dataset)
    prediction = nuctl.predict(nuctl.decompose(source, method="chi2", toys=32), target)
    prediction = nuctl.load(prediction.save(tmp_path / "prediction.h5"))
    assert prediction.isotopes == isotopes
    assert prediction.counts == pytest.approx(target.counts.sum(axis=0), rel=2e-3)
    assert (prediction.spectra[isotopes[-1]].sigma > 0).all()


def test_hypotheses_accept_the_true_flux_model(asimov_dataset):
    result = nuctl.hypotheses(asimov_dataset, toys=20)
    assert result.delta_chi2 == pytest.approx(np.zeros(8), abs=1e-3)


def test_monitor_recovers_declared_history(asimov_dataset, bands, build_small_experiment):
    leu_dataset = nuctl.simulate(build_small_experiment(response={}), noiseless=True)
    leu_bands = nuctl.decompose(leu_dataset, method="chi2", toys=32)
    for dataset, spectra in ((asimov_dataset, bands), (asimov_dataset, leu_bands), (leu_dataset, bands)):
        result = nuctl.monitor(dataset, spectra, period_days=112)
        assert not result.alarm
        assert result.value == pytest.approx(result.declared, rel=2e-3)
