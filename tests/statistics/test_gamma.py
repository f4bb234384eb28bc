"""The incomplete gamma function, compared with SciPy's."""

import numpy as np
import pytest
from scipy import special

from nuctl.statistics.gamma import compute_upper_gamma


@pytest.mark.parametrize("shape", [1e-3, 0.5, 1, 2.5, 3, 47.3, 2628, 5e6])
def test_upper_gamma_matches_scipy(shape):
    quantiles = special.gammainccinv(shape, [1 - 1e-9, 0.99, 0.5, 0.3, 0.01, 1e-9, 1e-200])
    for x in [0, shape, shape + 1, *quantiles, 1e300, np.inf, np.nan]:
        expected = special.gammaincc(shape, x)
        assert compute_upper_gamma(shape, float(x)) == pytest.approx(expected, rel=1e-7, abs=0, nan_ok=True)
