"""The oscillation fit on simulated data: recovery of the truth, the global search and the scans."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import least_squares
from scipy.special import kl_div

import nuctl
from nuctl.analyses.oscillation.scan import Scan
from nuctl.decomposition.options import ResolvedFitOptions
from nuctl.decomposition.problem_builder import build_problem
from nuctl.reactor.forward import ForwardModel
from nuctl.spectra.flux_models import get_named_model
from nuctl.spectra.isotopes import U235

THETA13_NAMES = ["sin2_2theta13", "dm2_32_ev2"]
NEAR_AND_FAR = {400: 3e30, 1700: 2e31}
# The fit starts from these values, which are far from those of the simulations.
DEFAULT_MIXING = [
    f"oscillation.{name}={value}" for name, value in nuctl.Experiment().oscillation if value is not None
]


@pytest.fixture(scope="module")
def simulate_layout(example):
    """Return a function that simulates detectors, given as protons by baseline, without fluctuations."""

    def simulate(protons_by_baseline, *, bins=16, samples=6, noiseless=True, **mixing):
        detectors = [
            {"name": f"at {baseline_m} m", "baselines_m": [baseline_m], "protons": protons}
            for baseline_m, protons in protons_by_baseline.items()
        ]
        experiment = example(
            "short_baseline",
            detectors=detectors,
            backgrounds=[],
            oscillation=mixing,
            sampling={"samples": samples, "sample_days": 504 // samples},
            binning={"low_mev": 1, "high_mev": 7, "bins": bins},
            response={"resolution": [0, 0.03, 0]},
        )
        return nuctl.simulate(experiment, noiseless=noiseless)

    return simulate


@pytest.fixture(scope="module")
def near_and_far(simulate_layout):
    return simulate_layout(NEAR_AND_FAR, noiseless=False)


def assert_recovered(result, true_values):
    for name, true_value in true_values.items():
        estimate = result.parameters[name]
        assert estimate.value == pytest.approx(true_value, abs=0.05 * estimate.sigma), name
    assert result.chi2 < 0.05


@pytest.mark.parametrize(
    ("protons_by_baseline", "true_values"),
    [
        (NEAR_AND_FAR, {"sin2_2theta13": 0.2, "dm2_32_ev2": 4.2e-3}),
        ({400: 3e30, 52_000: 3e33}, {"sin2_theta12": 0.25, "dm2_21_ev2": 1.6e-4}),
        ({20: 1e27, 30: 2e27, 45: 4e27}, {"sin2_2theta14": 0.4, "dm2_41_ev2": 2.1}),
    ],
)
def test_the_fit_recovers_a_distant_truth_and_its_spectra(simulate_layout, protons_by_baseline, true_values):
    dataset = simulate_layout(protons_by_baseline, **true_values)
    result = nuctl.oscillate(dataset, free=list(true_values), changes=DEFAULT_MIXING)
    assert_recovered(result, true_values)
    assert result.spectra.value == pytest.approx(dataset.truth.spectra, rel=0.01)
    assert result.survival.measured == pytest.approx(result.survival.fitted, abs=1e-3)


@pytest.mark.slow
def test_the_fit_finds_dm2_32_among_the_minima_of_a_long_baseline_and_prefers_the_true_ordering(
    simulate_layout,
):
    true_values = {"dm2_32_ev2": -2.9e-3}
    dataset = simulate_layout({52_500: 2e34}, bins=60, **true_values)
    inverted, normal = (
        nuctl.oscillate(dataset, free="dm2_32_ev2", spectra="hm", ordering=ordering, changes=DEFAULT_MIXING)
        for ordering in ("inverted", "normal")
    )
    assert_recovered(inverted, true_values)
    assert normal.parameters["dm2_32_ev2"].value == pytest.approx(2.78e-3, rel=0.02)
    assert normal.chi2 > inverted.chi2 + 0.3


def test_a_constrained_splitting_acts_exactly_at_a_long_baseline(simulate_layout):
    """The truth is one error from the prior, so χ² is at most 1. To first order it would be far larger."""
    dataset = simulate_layout({52_500: 2e34}, bins=60, dm2_32_ev2=2.466e-3 * 1.024)
    result = nuctl.oscillate(dataset, free="sin2_2theta13", spectra="hm", changes=DEFAULT_MIXING)
    assert result.chi2 == pytest.approx(0.95, abs=0.1)
    assert result.parameters["dm2_32_ev2"].value == pytest.approx(2.466e-3 * 1.024, rel=0.002)


@pytest.mark.slow
def test_the_scan_agrees_with_a_direct_minimization_of_the_exact_forward_model(near_and_far):
    """SciPy minimizes over the spectra, the pulls and Δm²32, with their products not linearized."""
    fixed_names, angles = ["sin2_2theta12", "dm2_21_ev2"], [0.06, 0.085, 0.11]
    result = nuctl.oscillate(near_and_far, free="dm2_32_ev2", fix=fixed_names, scan={"sin2_2theta13": angles})
    problem = build_problem([near_and_far], ResolvedFitOptions())
    samples, priors, pull_names = problem.datasets[0].data, problem.priors, result.pull_names.tolist()
    whitening, spectra = np.linalg.inv(priors.compute_cholesky_factor()), result.spectra.value

    @cache
    def build_forward_model(angle, scaled_splitting):
        values = {"sin2_2theta13": angle, "dm2_32_ev2": scaled_splitting / 1000}
        mixing = samples.transfer.propagation.mixing.replace_values(values)
        return ForwardModel(samples.transfer.apply_mixing(mixing), samples.exposure)

    def compute_residuals(parameters, angle):
        (scaled_splitting,), ratios, pulls = np.split(parameters, [1, 1 + spectra.size])
        trial_spectra = spectra * ratios.reshape(spectra.shape)
        model = build_forward_model(angle, scaled_splitting)
        expected = model.compute_expected_counts(trial_spectra, dict(zip(pull_names, pulls, strict=True)))
        deviance = 2 * kl_div(samples.values, expected).clip(min=0)
        count_residuals = np.sign(expected - samples.values) * np.sqrt(deviance)
        prior_residuals = whitening @ (trial_spectra - priors.value)[priors.has_variance]
        return np.concatenate([count_residuals.ravel(), prior_residuals, pulls])

    start = np.concatenate([[2.5], np.ones(spectra.size), np.zeros(len(pull_names))])
    expected = [
        2 * least_squares(compute_residuals, start, args=(angle,), ftol=1e-4).cost for angle in angles
    ]
    assert np.ptp(expected) > 4
    assert result.chi2 + result.scan.delta_chi2.min() == pytest.approx(min(expected), abs=0.5)
    assert result.scan.delta_chi2 - result.scan.delta_chi2.min() == pytest.approx(
        np.subtract(expected, min(expected)), rel=0.05, abs=0.05
    )


def test_the_default_scan_has_the_interval_of_the_fit_and_closed_contours(near_and_far):
    result = nuctl.oscillate(near_and_far, free=THETA13_NAMES, scan="dm2_32_ev2")
    estimate, contours = result.parameters["dm2_32_ev2"], list(result.scan.trace_wilks_contours().values())
    assert contours[0][0].ravel() == pytest.approx(
        [estimate.lower, estimate.upper], abs=0.02 * estimate.sigma
    )
    assert result.scan.delta_chi2[[0, -1]].min() > 9


def test_a_contour_of_a_paraboloid_is_its_ellipse():
    first_axis, second_axis = np.linspace(-4, 4, 41), np.linspace(-9, 9, 31)
    delta_chi2 = first_axis[:, None] ** 2 + (second_axis / 2) ** 2
    scan = Scan(np.array(THETA13_NAMES), first_axis, second_axis, delta_chi2.ravel())
    for (line,), threshold in zip(scan.trace_wilks_contours().values(), (2.296, 5.991, 11.83), strict=True):
        assert line[:, 0] ** 2 + (line[:, 1] / 2) ** 2 == pytest.approx(threshold, rel=0.02)


def test_known_spectra_constrain_a_single_detector(simulate_layout):
    """Bands from another detector give the same kind of prior as a flux model."""
    far, bands = (
        simulate_layout({1700: 2e31}, samples=1),
        nuctl.decompose(simulate_layout({400: 3e30}), method="chi2", toys=50),
    )
    with pytest.raises(
        nuctl.InputError, match="exceed the data values by 1, so the data do not determine them"
    ):
        nuctl.oscillate(far, free="sin2_2theta13")
    for spectra in ("huber-mueller", bands):
        result = nuctl.oscillate(far, free="sin2_2theta13", spectra=spectra)
        assert_recovered(result, {"sin2_2theta13": 0.0851})
        assert result.parameters["sin2_2theta13"].sigma < 0.03
        assert result.spectra.sigma[U235].max() < 0.1 * result.spectra.value[U235].max()


@pytest.mark.parametrize("free_scale", [False, True])
def test_a_published_spectrum_with_a_baseline_gives_its_mixing(free_scale):
    """The table is Huber-Mueller's 235U times the two-flavour formula, in narrow bins of neutrino energy."""
    edges_mev, true_values = np.linspace(2, 7, 51), {"sin2_2theta14": 0.3, "dm2_41_ev2": 0.6}
    energy_mev = np.linspace(edges_mev[:-1], edges_mev[1:], 41)[1::2]
    survival = 1 - 0.3 * np.sin(1.26693 * 0.6 * 24 / energy_mev) ** 2
    curve = get_named_model("hm")(energy_mev.ravel())[U235].reshape(energy_mev.shape)
    value = (curve * survival).mean(axis=0)
    table = pd.DataFrame(
        {"e_low_mev": edges_mev[:-1], "e_high_mev": edges_mev[1:], "U235": value, "U235_sigma": 0.03 * value}
    )
    dataset = nuctl.import_spectra(table, baselines_m=[24], free_scale=free_scale)
    result = nuctl.oscillate(dataset, free=list(true_values), spectra="hm")
    assert_recovered(result, true_values)
    assert result.survival.fitted[::-1] == pytest.approx(survival.mean(axis=0), abs=0.005)


def test_a_parameter_without_an_effect_is_an_error(simulate_layout):
    with pytest.raises(nuctl.InputError, match="the data do not determine dm2_21_ev2"):
        nuctl.oscillate(simulate_layout({20: 1e27, 45: 4e27}), free="dm2_21_ev2")
