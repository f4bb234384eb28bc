"""The import of a released spectrum with background columns, against a direct calculation of its counts."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import nuctl as library
from nuctl import InputError
from nuctl.spectra.flux_models import build_huber_mueller_model

EDGES_MEV = np.array([1.8, 2.6, 3, 3.4, 3.8, 4.4, 5, 6, 8])
WIDTHS_MEV = np.diff(EDGES_MEV)
BACKGROUND_SHAPE = WIDTHS_MEV / EDGES_MEV[1:] / (WIDTHS_MEV / EDGES_MEV[1:]).sum()
SETTINGS = """
reactors = [{ power_gw = 20 }]
detectors = [{ baselines_m = [50000], protons = 1.5e33, efficiency = 0.7 }]
backgrounds = [{ name = "cosmic", events_per_day = [4], rate_uncertainty = 0.3 }]
corrections = { non_equilibrium = false, spent_fuel = false }
oscillation = { sin2_2theta13 = 0, density_g_cm3 = 0 }
[spectrum]
table = "spectrum.csv"
headings = { e_mev = "E", width_mev = "dE", counts = "N", cosmic = "B" }
per_mev = 0.1
live_days = 500
fuel = [0.6, 0.07, 0.28, 0.05]
unoscillated_per_day = 100
unoscillated_error_per_day = 1
"""


def compute_signal():
    """Return the signal in each bin: 100 interactions per day at all energies, times the probabilities."""
    energy_mev = np.linspace(1.8, 12, 102_001)[:-1] + 5e-5
    density = [0.6, 0.07, 0.28, 0.05] @ build_huber_mueller_model()(energy_mev)
    survival = 1 - 0.851 * np.sin(1.26693 * 7.53e-5 * 50_000 / energy_mev) ** 2
    return (
        100 * 500 * 0.7 * np.histogram(energy_mev, EDGES_MEV, weights=density * survival)[0] / density.sum()
    )


COUNTS = (compute_signal() + 4 * 500 * BACKGROUND_SHAPE).round()


@pytest.fixture(scope="module")
def settings_path(tmp_path_factory):
    """Write a release per 0.1 MeV, whose background column has a fitted rate of 5 per day."""
    directory = tmp_path_factory.mktemp("spectrum")
    columns = {"N": COUNTS, "B": 5 * 500 * BACKGROUND_SHAPE}
    table = pd.DataFrame({"E": EDGES_MEV[:-1] + WIDTHS_MEV / 2, "dE": WIDTHS_MEV})
    table = table.assign(**{name: values * 0.1 / WIDTHS_MEV for name, values in columns.items()})
    table.to_csv(directory / "spectrum.csv", index=False, float_format="%.2f")
    (directory / "release.toml").write_text(SETTINGS)
    return directory / "release.toml"


@pytest.mark.parametrize("changes", [[], ["reactors.power_gw=30", "flux_model.name=huber-mueller"]])
def test_prediction_has_the_stated_rate_and_the_prior_background(settings_path, tmp_path, changes):
    dataset = library.load(library.import_release(settings_path, changes=changes).save(tmp_path / "a.h5"))
    assert dataset.counts.ravel().tolist() == COUNTS.tolist()
    expected = dataset.data.build_samples().model.compute_expected_counts(dataset.reference.spectra)
    assert expected.ravel() == pytest.approx(COUNTS, abs=0.6)


def test_background_slope_is_linear_and_conserves_the_rate(settings_path):
    dataset = library.import_release(settings_path, changes=["backgrounds.slope_uncertainty_per_mev=0.2"])
    model, centres_mev = dataset.data.build_samples().model, EDGES_MEV[:-1] + WIDTHS_MEV / 2
    counts = model.compute_expected_counts(0 * dataset.reference.spectra, {"cosmic slope": 1}).ravel()
    factors = 1 + 0.2 * (centres_mev - BACKGROUND_SHAPE @ centres_mev)
    assert counts == pytest.approx(4 * 500 * BACKGROUND_SHAPE * factors, rel=1e-3)


def test_fit_does_not_depend_on_the_normalization_of_the_flux(settings_path):
    dataset = library.import_release(settings_path)
    model = dataset.reference.model
    estimates = [
        library.oscillate(
            dataset,
            free=["sin2_2theta12"],
            fix=["dm2_21_ev2"],
            spectra=replace(model, value=scale * model.value, covariance=covariance),
        ).parameters["sin2_2theta12"]
        for scale, covariance in (
            (1, model.covariance),
            (0.9, 0.81 * model.covariance),
            (1, model.covariance + 0.1**2 * np.outer(model.value, model.value)),
        )
    ]
    assert [estimate.value for estimate in estimates] == pytest.approx([0.851] * 3, abs=2e-4)
    assert [estimate.sigma for estimate in estimates] == pytest.approx([estimates[0].sigma] * 3, rel=0.01)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("spectrum.per_mev=1", "the column 'B' has 0.5 events per day, but events_per_day is 4"),
        ("spectrum.headings.counts=Nobs", "no header line names the column counts"),
        ("spectrum.headings.e_low_mev=Low", "the column e_low_mev is not 'Low'"),
        ("spectrum.headings.radon=B", "'radon' is none of"),
        ("spectrum.headings={e_mev='E', width_mev='N', counts='dE', cosmic='B'}", "line 2: "),
        ("detectors.baselines_m=[50]", "unoscillated_per_day is 100, but the reactors give"),
        ("backgrounds.shape=amc", "so remove shape"),
        ("binning.bins=3", r"binning.bins has no effect here: the section \[spectrum\]"),
        ("detectors.live_fraction=0.5", "live_fraction has no effect"),
        ("systematics.protons.correlated=0.02", "unoscillated_error_per_day includes it"),
    ],
)
def test_invalid_settings_are_rejected(settings_path, change, message):
    with pytest.raises(InputError, match=message):
        library.import_release(settings_path, changes=[change])


def test_fit_of_one_spectrum_needs_a_flux_for_two_parameters(settings_path):
    with pytest.raises(InputError, match=r"do not determine .* give `spectra`"):
        library.oscillate(library.import_release(settings_path), free=["sin2_2theta12", "dm2_21_ev2"])


def test_dataset_of_one_sample_can_be_plotted(settings_path):
    (mesh,) = library.import_release(settings_path).plot().axes[1].collections
    assert mesh.get_array().ravel().tolist() == pytest.approx(COUNTS / WIDTHS_MEV)


def test_decompose_rejects_a_normalized_spectrum(nuctl, settings_path, tmp_path):
    nuctl("import", "--release", settings_path, cwd=tmp_path)
    assert (
        "is normalized to a stated prediction"
        in nuctl("decompose", "dataset.h5", cwd=tmp_path, code=2).stderr
    )


def test_spectrum_without_a_stated_rate_measures_the_flux(settings_path, tmp_path):
    (path := tmp_path / "absolute.toml").write_text(SETTINGS.partition("unoscillated")[0])
    dataset = library.import_release(path, directory=settings_path.parent)
    bands = library.decompose(dataset, method="chi2", toys=100)
    # 20 GW at 205.7 MeV per fission, with 1.5e33 protons at 50 km.
    interactions_per_unit_yield = 20e9 * 86_400 / (205.7 * 1.602e-13) * 1.5e33 * 1e-43 / (4 * np.pi * 5e6**2)
    total_yield = library.analyse(bands)["total"].integral[0]
    assert total_yield * interactions_per_unit_yield == pytest.approx(100, rel=0.015)
