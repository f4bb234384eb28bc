"""The effects of the uncertain mixing parameters, to any order.

The change of the transfer for a pull η is expanded in the polynomials g_k(η) that vanish at 0 and are
orthonormal under the prior; g_1 is η. Each becomes a linear pull, so together they span the exact changes and
have their second moments. The polynomials do not depend on the experiment, so joint fits share the pulls.
"""

from collections.abc import Iterator

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from nuctl.arrays import Array
from nuctl.reactor.propagation import Propagation

STEP = 1e-3  # in standard deviations; a backward difference keeps sin²2θ at or below 1
TOLERANCE = 1e-3  # the largest relative change of a bin that omitted orders may have
NODE_COUNTS = (8, 24, 64)  # of the Gauss-Hermite rules, which are tried in turn


def iter_mixing_slopes(propagation: Propagation) -> Iterator[tuple[str, Array]]:
    """Yield the name of each pull, and the relative change of the transfer [detector, bin, channel]."""
    for name in propagation.uncertainties:
        derivative = compute_relative_change(propagation, name, -STEP) / -STEP
        is_small = abs(derivative).max() < TOLERANCE
        if is_small or abs(compute_relative_change(propagation, name, 1) - derivative).max() < TOLERANCE:
            yield name, derivative
            continue
        for order, slope in enumerate(_expand_change(propagation, name), start=1):
            yield format_pull_name(name, order), slope


def format_pull_name(name: str, order: int) -> str:
    """Return the name of the pull of `order`, counted from 1, of the parameter `name`."""
    return name if order == 1 else f"{name} order {order}"


def compute_relative_change(propagation: Propagation, name: str, pull: float) -> Array:
    """Return the exact relative change of the transfer for a `pull` of the parameter `name`."""
    mixing = propagation.mixing.scale_values({name: 1 + pull * propagation.uncertainties[name]})
    return propagation.compute_ratio(propagation.compute_survival(mixing)) - 1


def _expand_change(propagation: Propagation, name: str) -> Array:
    """Return the coefficients [order, detector, bin, channel] of the orders that `TOLERANCE` requires."""
    for node_count in NODE_COUNTS:
        pulls, weights = hermegauss(node_count)
        sqrt_weights = np.sqrt(weights / weights.sum())
        changes = [compute_relative_change(propagation, name, pull) for pull in pulls.tolist()]
        coefficients = np.tensordot(_build_polynomials(pulls, sqrt_weights) * sqrt_weights, changes, 1)
        # The mean square of each order and all higher ones.
        remainders = np.cumsum(coefficients[::-1] ** 2, axis=0)[::-1].max(axis=(1, 2, 3))
        if (order_count := int(np.sum(remainders > TOLERANCE**2)) or 1) < 0.75 * node_count:
            break
    return coefficients[:order_count]


def _build_polynomials(pulls: Array, sqrt_weights: Array) -> Array:
    """Return g_k(`pulls`) × `sqrt_weights` as [order, node], by Gram-Schmidt orthogonalization."""
    basis = np.zeros((len(pulls), len(pulls)))
    for order_index in range(len(pulls)):
        vector = pulls * (basis[order_index - 1] if order_index else sqrt_weights)
        vector -= basis @ vector @ basis
        basis[order_index] = vector / np.linalg.norm(vector)
    return basis
