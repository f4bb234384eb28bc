"""The forecast of mixing parameters, compared with closed forms on separately simulated counts."""

import json

import numpy as np
import pytest

import nuctl
from nuctl import Experiment, InputError
from nuctl.spectra.isotopes import MAIN_ISOTOPES

NO_SYSTEMATICS = {
    name: {"correlated": 0, "uncorrelated": 0}
    for name, size in Experiment().systematics
    if hasattr(size, "correlated")
} | {"energy_per_fission": 0, "oscillation": [0, 0, 0, 0]}
KNOWN_SPECTRA = {name: {"shape_uncertainty": 1e-4, "rate_uncertainty": 0} for name in MAIN_ISOTOPES}


def build_experiment(baselines_m, protons, **sections):
    return Experiment(
        sampling={"samples": 3, "sample_days": 150},
        binning={"bins": 12},
        detectors=[{"name": f"D{m}", "baselines_m": [m], "protons": protons} for m in baselines_m],
        systematics=NO_SYSTEMATICS,
        **sections,
    )


def simulate_counts(experiment, **values):
    changes = [f"oscillation.{name}={value}" for name, value in values.items()]
    return nuctl.simulate(experiment, changes=changes, noiseless=True).counts


@pytest.mark.slow
def test_errors_equal_the_fisher_information_of_known_spectra():
    experiment = build_experiment([1600], 2e31, priors=KNOWN_SPECTRA)
    names, counts = ["dm2_32_ev2", "sin2_2theta13"], simulate_counts(experiment)
    slopes = []
    for name in names:
        value = experiment.oscillation.get_value(name)
        slopes.append((simulate_counts(experiment, **{name: 1.001 * value}) - counts) / (0.001 * value))
    information = np.einsum("itdb,jtdb,tdb->ij", slopes, slopes, 1 / counts)
    forecast = nuctl.forecast(experiment, free=names)
    assert forecast.mixing_sigma[0] == pytest.approx(np.diag(np.linalg.inv(information)) ** 0.5, rel=0.01)


def test_sterile_limit_with_free_spectra_has_the_chi2_of_the_near_to_far_ratio():
    experiment, splittings_ev2 = build_experiment([20, 45], 1e28), [1e-4, 0.1, 1.0]
    forecast = nuctl.forecast(experiment, sterile=splittings_ev2)
    assert np.isnan(forecast.sterile_limits[0, 0])
    observed = simulate_counts(experiment).sum(axis=0)
    for splitting_ev2, limit in zip(splittings_ev2[1:], forecast.sterile_limits[0, 1:], strict=True):
        expected = simulate_counts(experiment, sin2_2theta14=limit, dm2_41_ev2=splitting_ev2).sum(axis=0)
        expected *= observed.sum(axis=0) / expected.sum(axis=0)
        assert 2 * np.sum(observed * np.log(observed / expected)) == pytest.approx(1.96**2, rel=0.02)


@pytest.mark.slow
def test_command_stores_the_results_of_each_design(nuctl, checkout, tmp_path):
    from nuctl import load

    arguments = ["--sterile", "0.1:1:2:log", "--vary", "detectors.protons=1e28,4e28", "--json"]
    result = nuctl("forecast", "-c", checkout / "examples/short_baseline.toml", *arguments, cwd=tmp_path)
    limits = [row["sin2_2theta14_at_1_ev2"] for row in json.loads(result.stdout)["rows"]]
    assert limits[0] / limits[1] == pytest.approx(2, abs=0.3)
    stored = load(tmp_path / "forecast.h5")
    assert stored.sterile_limits[:, 1].tolist() == limits
    assert "--sterile" in stored.settings["commands"][-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"free": ["sin2_2theta14"]}, "true value is 0"),
        ({"free": ["theta13"]}, "must be one of"),
        ({"sterile": "1,2", "changes": ["oscillation.sin2_2theta14=0.1"]}, "without a sterile neutrino"),
        ({"sterile": "0:1:5:log"}, "`sterile` gives dm2_41_ev2"),
    ],
)
def test_invalid_request_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        nuctl.forecast(build_experiment([20, 45], 1e28), **options)
