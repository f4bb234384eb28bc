"""Fits at 52.5 km, where the counts are far from linear in Δm²32."""

from dataclasses import replace

import numpy as np
import pytest

import nuctl
from nuctl import Experiment, api

SETTINGS = {
    "sampling": {"samples": 12, "sample_days": 182},
    "binning": {"low_mev": 1.1, "high_mev": 4.1, "bins": 60},
    "response": {"resolution": [0, 0.03, 0]},
    "reactors": [{"power_gw": 26.6, "uranium_tonnes": 700}],
    "detectors": [{"baselines_m": [52500], "protons": 1.44e33}],
}

pytestmark = pytest.mark.slow


def simulate_shifted(factors, sections=None, **keywords):
    """Return noiseless counts for mixing parameters scaled by `factors`, with the nominal settings."""
    settings = SETTINGS | (sections or {})
    mixing = Experiment().oscillation.scale_values(factors)
    nominal = nuctl.simulate(Experiment(**settings), noiseless=True, **keywords)
    shifted = nuctl.simulate(Experiment(**settings, oscillation=mixing), noiseless=True, **keywords)
    return replace(nominal, data=replace(nominal.data, iter_slices=shifted.data.iter_slices))


def compute_bias_chi2(bands, dataset):
    bias = bands.total.value - bands.overview.mean_fractions @ dataset.truth.spectra
    return bias @ np.linalg.solve(bands.total.covariance, bias)


@pytest.mark.parametrize(
    ("factors", "options"),
    [
        ({"dm2_32_ev2": 1.024}, {"method": "cnn"}),
        ({"dm2_32_ev2": 0.976}, {"method": "chi2", "profile": False}),
        ({"dm2_32_ev2": 1.06}, {"method": "mcmc", "toys": 1000}),
        ({"dm2_21_ev2": 0.976}, {"method": "chi2"}),
        ({"sin2_2theta12": 1.024}, {"method": "chi2"}),
    ],
)
def test_wrong_mixing_parameter_does_not_bias_the_spectrum(factors, options):
    dataset = simulate_shifted(factors)
    assert compute_bias_chi2(nuctl.decompose(dataset, **{"toys": 100} | options), dataset) < 2


def test_structure_in_the_true_spectrum_is_not_taken_for_oscillation():
    truth = {"bump": [0.15, 0, 0.1, 0], "bump_mev": 3.0, "bump_width_mev": 0.15, "scale": [0.9, 1, 1, 1]}
    dataset = simulate_shifted({"dm2_32_ev2": 0.976}, {"truth": truth})
    assert compute_bias_chi2(nuctl.decompose(dataset, method="chi2", toys=100), dataset) < 1


def test_update_and_joint_fit_equal_a_fit_of_all_samples(tmp_path):
    early, late, full = (
        simulate_shifted({"dm2_32_ev2": 1.024}, samples=samples) for samples in (range(3), range(3, 12), None)
    )
    options = {"method": "chi2", "toys": 100}
    api.decompose(
        early.save(tmp_path / "early.h5"), tmp_path / "run", cluster=nuctl.Cluster(cores=1), **options
    )
    expected = nuctl.decompose(full, **options).total
    for bands in (
        nuctl.decompose(late, update=tmp_path / "run", **options),
        nuctl.decompose([early, late], **options),
    ):
        assert abs((bands.total.value - expected.value) / expected.sigma).max() < 0.05
        assert bands.total.sigma == pytest.approx(expected.sigma, rel=0.03)


def test_near_experiment_shares_the_mixing_pulls():
    near_sections = {"detectors": [{"baselines_m": [1600], "protons": 1e30}]}
    far, near = (simulate_shifted({"dm2_32_ev2": 1.048}, sections) for sections in ({}, near_sections))
    bands = nuctl.decompose([far, near], method="chi2", toys=100)
    mixing_names = [name for name in bands.pull_names if "dm2_32_ev2" in name]
    assert mixing_names[:2] == ["dm2_32_ev2", "dm2_32_ev2 order 2"]
    assert compute_bias_chi2(bands, far) < 0.5
