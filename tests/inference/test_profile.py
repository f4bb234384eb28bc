"""The profile likelihood, against closed-form least squares on a sinusoid of unknown frequency."""

from dataclasses import dataclass

import numpy as np
import pytest
from scipy.optimize import brentq, minimize_scalar

from nuctl.arrays import Array
from nuctl.inference.conditional import Grid, NonlinearParameter, Theta
from nuctl.inference.likelihood import Likelihood, invert_information
from nuctl.inference.parameters import ParameterBlock, ParameterLayout
from nuctl.inference.profile import ProfileLikelihood, ProfilePoint
from nuctl.inference.search import find_minima, scan_grid
from nuctl.inference.terms import NormalTerm

TIMES = np.linspace(1, 4, 80)
TRUE_PARAMETERS = np.array([30.0, 5.0])
AMPLITUDE = NonlinearParameter("amplitude", (0, 1), 0.01)
FREQUENCY = NonlinearParameter("frequency", (1, 15), 1, search_values=np.linspace(1, 15, 100))
START = ProfilePoint({"amplitude": 0, "frequency": 2}, TRUE_PARAMETERS)


def build_design(amplitude: float, frequency: float) -> Array:
    return (1 - amplitude * np.sin(frequency * TIMES) ** 2)[:, None] * np.vander(TIMES, 2, increasing=True)


@dataclass
class SinusoidModel:
    """A straight line with a multiplicative oscillation, and errors of 1."""

    observed: Array
    reference_parameters = TRUE_PARAMETERS

    def build_likelihood(self, theta: Theta) -> Likelihood:
        term = NormalTerm("data", np.arange(2), build_design(**theta), self.observed, 0)
        return Likelihood([term], ParameterLayout((ParameterBlock("line", (2,)),)))

    def compute_chi2(self, amplitude: float, frequency: float) -> float:
        return np.linalg.lstsq(build_design(amplitude, frequency), self.observed)[1].item()

    def profile_amplitude(self, frequency: float) -> float:
        return minimize_scalar(self.compute_chi2, bounds=(0, 1), args=(frequency,)).fun


def simulate_model(seed: int, amplitude: float, frequency: float = 9.0) -> SinusoidModel:
    noise = np.random.default_rng(seed).normal(size=len(TIMES))
    return SinusoidModel(build_design(amplitude, frequency) @ TRUE_PARAMETERS + noise)


@pytest.mark.parametrize(("seed", "amplitude"), [(0, 0.0), (1, 0.0), (2, 0.02), (3, 0.9)])
def test_the_search_finds_the_global_minimum(seed, amplitude):
    model = simulate_model(seed, amplitude)
    best, *_ = find_minima(ProfileLikelihood(model, [AMPLITUDE, FREQUENCY]), START)
    assert best.chi2 == pytest.approx(model.compute_chi2(**best.theta), abs=1e-3)
    assert best.chi2 < min(map(model.profile_amplitude, np.linspace(1, 15, 281))) + 1e-3


def test_interval_ends_are_at_a_delta_chi2_of_one():
    model = simulate_model(4, 0.03)
    profile = ProfileLikelihood(model, [AMPLITUDE, FREQUENCY])
    best, *_ = find_minima(profile, START)
    centre = best.theta["frequency"]
    for distance in (-0.2, 0.2):
        expected = brentq(
            lambda value: model.profile_amplitude(value) - best.chi2 - 1, centre, centre + distance
        )
        actual = profile.find_interval_end(best, "frequency", distance)
        assert actual - centre == pytest.approx(expected - centre, rel=0.01)


def test_an_interval_that_reaches_a_bound_has_no_end():
    profile = ProfileLikelihood(SinusoidModel(build_design(1e-3, 9) @ TRUE_PARAMETERS), [AMPLITUDE])
    best = profile.minimize_locally(START._replace(theta={"amplitude": 0, "frequency": 9}))
    assert np.isnan(profile.find_interval_end(best, "amplitude", -0.01))
    assert profile.find_interval_end(best, "amplitude", 0.01) > 1e-3


def test_a_scan_profiles_a_parameter_with_several_minima():
    model = simulate_model(1, 0.0)
    profile, grid = (
        ProfileLikelihood(model, [AMPLITUDE, FREQUENCY]),
        Grid({"amplitude": np.linspace(0, 0.03, 7)}),
    )
    actual = [fit.chi2 for fit in scan_grid(profile, grid, find_minima(profile, START))]
    expected = [
        min(model.compute_chi2(theta["amplitude"], frequency) for frequency in np.linspace(1, 15, 1401))
        for theta in grid
    ]
    assert actual == pytest.approx(expected, abs=0.03)


def test_the_linearized_likelihood_has_the_same_chi2_and_errors():
    amplitude = AMPLITUDE._replace(prior=(0.1, 0.01))
    profile = ProfileLikelihood(simulate_model(5, 0.12), [amplitude, FREQUENCY])
    best, *_ = find_minima(profile, START)
    likelihood, point = profile.linearize(best)
    chi2 = likelihood.compute_chi2(likelihood.observed, likelihood.compute_expected(point[None]))
    assert chi2 == pytest.approx(best.chi2, abs=1e-3)
    units = np.array([0.01, best.theta["frequency"]])
    covariance = invert_information(likelihood.compute_information(point))[2:, 2:] * np.outer(units, units)
    assert covariance == pytest.approx(profile.compute_covariance(best), rel=1e-3)


def test_a_stale_covariance_does_not_shorten_the_step():
    """The start has the fitted line, so only the step of θ can detect that the covariance is stale."""
    model = simulate_model(5, 0.01)
    profile = ProfileLikelihood(model, [AMPLITUDE])
    start = START._replace(theta={"amplitude": 0, "frequency": 9})
    start = profile.fix_parameters("amplitude").minimize_locally(start)
    fit = profile.minimize_locally(start._replace(covariance=start.covariance / 2), tolerance=100)
    assert fit.chi2 == pytest.approx(model.profile_amplitude(9), abs=0.01)


def test_a_two_dimensional_scan_is_in_the_order_of_its_grid():
    """The sweep has the amplitude as its inner axis, and extrapolates along it."""
    model = simulate_model(2, 0.02)
    profile = ProfileLikelihood(model, [AMPLITUDE, FREQUENCY])
    grid = Grid({"amplitude": np.geomspace(0.003, 0.05, 9), "frequency": np.array([5.0, 9.0, 9.2])})
    actual = [fit.chi2 for fit in scan_grid(profile, grid, find_minima(profile, START))]
    assert actual == pytest.approx([model.compute_chi2(**theta) for theta in grid], abs=0.01)
