"""Data without fuel evolution, which measure only the total spectrum."""

import numpy as np
import pytest
import uproot

import nuctl
from nuctl import Experiment, InputError, api
from nuctl.decomposition.results.tables import build_json_summary

# Every sample is one full cycle. The true 239Pu is three standard deviations from the default prior.
CONSTANT_FUEL = Experiment(
    sampling={"samples": 4, "sample_days": 300},
    binning={"bins": 6},
    reactors=[{"cycle_days": 300}],
    detectors=[{"baselines_m": [150]}],
    truth={"scale": [0.9, 1, 1.3, 1], "bump": [0.1, 0, 0, 0]},
)


@pytest.fixture(scope="module")
def dataset():
    return nuctl.simulate(CONSTANT_FUEL, noiseless=True)


@pytest.fixture(scope="module")
def bands(dataset):
    return nuctl.decompose(dataset, method="chi2", toys=50)


def test_total_does_not_depend_on_the_priors(bands):
    true_total = bands.overview.mean_fractions @ bands.spectra.truth
    assert bands.is_total_only
    assert bands.total.value == pytest.approx(true_total, rel=1e-5)
    assert abs(bands["U235"].value / bands.spectra.truth[0] - 1).min() > 0.03


def test_outputs_give_the_total_instead_of_the_isotopes(bands, tmp_path):
    loaded = nuctl.load(bands.save(tmp_path / "bands.h5"))
    cells = {cell for rows in loaded.format_tables().values() for row in rows for cell in row}
    assert {"total", str(bands.total.integral)} <= cells
    assert not {"U235", "Pu239"} & cells
    summary = build_json_summary(loaded)
    assert (summary["total"]["value"], summary["yields"]) == (bands.total.integral.value, {})
    assert summary["systematics"]["efficiency"] == {
        "total": pytest.approx(0.015 * bands.total.integral.value, rel=0.01)
    }
    assert set(loaded.to_dataframe()["isotope"]) == {"total"}
    analysis = nuctl.analyse(loaded)
    assert list(analysis) == list(analysis.comparisons["the flux model"]) == ["total"]
    assert "not separated" in next(iter(nuctl.compare([loaded]).values()))[1]


@pytest.mark.slow
def test_export_has_the_total(bands, tmp_path):
    api.export(bands.save(tmp_path / "bands.h5"), tmp_path)
    with uproot.open(tmp_path / "spectra.root") as file:
        assert file["total"].values() == pytest.approx(bands.total.value)
        assert file["total_covariance"].values() == pytest.approx(bands.total.covariance)


def test_analyses_of_single_isotopes_are_rejected(dataset):
    with pytest.raises(InputError, match="there is no fuel evolution"):
        nuctl.hypotheses(dataset)
    with pytest.raises(InputError, match="there is no fuel evolution"):
        nuctl.forecast(Experiment(reactors=[{"cycle_days": 7}]))


@pytest.mark.slow
def test_update_with_fuel_evolution_leaves_no_prior_on_pu239(tmp_path):
    experiment = Experiment(sampling={"samples": 8, "sample_days": 60}, binning={"bins": 3})
    first, rest, whole = (
        nuctl.simulate(experiment, samples=samples) for samples in (range(1), range(1, 8), range(8))
    )
    api.decompose(first, tmp_path / "run", method="chi2", toys=2, cluster=nuctl.Cluster(cores=1))
    updated = nuctl.decompose(rest, update=tmp_path / "run", toys=2)
    assert not updated.is_total_only
    assert updated.yields.sigma == pytest.approx(
        nuctl.decompose(whole, method="chi2", toys=2).yields.sigma, rel=0.01
    )


@pytest.mark.slow
def test_pulls_of_the_total_are_standard_normal():
    pulls, trial_count = [], 80
    for seed in range(trial_count):
        bands = nuctl.decompose(nuctl.simulate(CONSTANT_FUEL, seed=seed), method="chi2", toys=2)
        true_total = bands.overview.mean_fractions @ bands.spectra.truth
        pulls.append((bands.total.value - true_total) / bands.total.sigma)
    assert np.mean(pulls, axis=0) == pytest.approx(0, abs=3 / np.sqrt(trial_count))
    assert np.std(pulls, axis=0) == pytest.approx(1, abs=3 / np.sqrt(2 * trial_count))
