"""The errors of the fitted mixing parameters, on experiments from the independent generator."""

import pytest
from oscillation_trials import LAYOUTS, run_oscillation_trials


@pytest.mark.slow
def test_pulls_of_theta13_and_dm2_32_are_standard_normal():
    """The limits are three standard errors. benchmarks/oscillation.py has more trials and layouts."""
    pulls = run_oscillation_trials("theta13", range(32)).pulls
    assert pulls.mean(axis=0) == pytest.approx([0, 0], abs=0.53)
    assert pulls.std(axis=0, ddof=1) == pytest.approx([1, 1], abs=0.38)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_fit_without_fluctuations_is_unbiased(layout):
    assert abs(run_oscillation_trials(layout, [0], noiseless=True).pulls).max() < 0.02
