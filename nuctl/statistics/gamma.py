"""The tail of the gamma distribution. Importing `scipy.special` for it would take as long as a whole fit."""

import itertools
import math

RELATIVE_TOLERANCE = 1e-15


def compute_upper_gamma(shape: float, x: float) -> float:
    """Return the regularized upper incomplete gamma function Q(`shape`, `x`), for `shape` > 0 and `x` ≥ 0."""
    if not 0 < x < math.inf or not math.isfinite(shape):
        return {0: 1.0, math.inf: 0.0}.get(x, math.nan)
    prefactor = math.exp(shape * math.log(x) - x - math.lgamma(shape))
    if x < shape + 1:  # the power series of 1 - Q
        total = term = 1 / shape
        for index in itertools.count(1):
            term *= x / (shape + index)
            total += term
            if term < RELATIVE_TOLERANCE * total:
                return 1 - prefactor * total
    # Legendre's continued fraction, summed by its differences of convergents.
    denominator = x + 1 - shape
    total = term = ratio = 1 / denominator
    index = 0
    while abs(term) > RELATIVE_TOLERANCE * total:
        index, denominator = index + 1, denominator + 2
        product = index * (shape - index) * ratio
        ratio = 1 / (denominator + product)
        term *= -product * ratio
        total += term
    return prefactor * total
