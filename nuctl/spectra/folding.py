"""Integration of functions of neutrino energy into bin means."""

from dataclasses import dataclass

import numpy as np

from nuctl.arrays import Array
from nuctl.spectra import ibd

MAX_ENERGY_MEV = 12.0  # the flux above it is a millionth of the total
STEP_MEV = 0.05  # the step of the flux tables, whose kinks must not fall inside an interval
NODES_PER_STEP = 6
EDGE_TOLERANCE_MEV = 1e-4


@dataclass(frozen=True, eq=False)
class Folding:
    """A quadrature in neutrino energy, and the response that maps its nodes to bins.

    Attributes:
        edges_mev: The bin edges.
        energy_mev: The quadrature nodes.
        weights_mev: The quadrature weights.
        response_matrix: The probability [bin, node] that a neutrino at a node is recorded in a bin.
    """

    edges_mev: Array
    energy_mev: Array
    weights_mev: Array
    response_matrix: Array

    @classmethod
    def build_ideal(cls, edges_mev: Array, nodes: Folding | None = None) -> Folding:
        """Build the folding into bins of true neutrino energy, reusing the quadrature of `nodes` if given."""
        energy_mev, weights_mev = (
            (nodes.energy_mev, nodes.weights_mev) if nodes else build_quadrature(edges_mev)
        )
        # Each node represents an interval whose length is its weight. A bin edge may split that interval.
        starts_mev = ibd.THRESHOLD_MEV + weights_mev.cumsum() - weights_mev
        fraction_below_edge = ((edges_mev[:, None] - starts_mev) / weights_mev).round(5).clip(0, 1)
        return cls(edges_mev, energy_mev, weights_mev, np.diff(fraction_below_edge, axis=0))

    def __call__(self, density: Array) -> Array:
        """Fold `density` [..., node], and return its mean per MeV in each bin, as [..., bin]."""
        return (density * self.weights_mev) @ self.response_matrix.T / np.diff(self.edges_mev)

    def fold_by_neutrino_bin(self, density: Array, edges_mev: Array) -> Array:
        """Fold `density` [..., node] separately for each neutrino bin, as [..., bin, neutrino bin].

        The first and the last bin of `edges_mev` include the underflow and the overflow.
        """
        bin_by_node = np.searchsorted(edges_mev[1:-1], self.energy_mev)
        occupied_bins, first_nodes = np.unique(bin_by_node, return_index=True)
        folded = np.zeros((*density.shape[:-1], len(self.response_matrix), len(edges_mev) - 1))
        by_node = (density * self.weights_mev)[..., None, :] * self.response_matrix
        folded[..., occupied_bins] = np.add.reduceat(by_node, first_nodes, axis=-1)
        return folded / np.diff(self.edges_mev)[:, None]

    def build_spline_basis(self, model: Array, energy_mev: Array) -> Array:
        """Return one spline per bin of neutrino energy, evaluated at `energy_mev`, as [bin, energy].

        Multiplied by `model` [node], each spline has a mean of 1 in its bin and of 0 in all others.
        """
        from scipy.interpolate import make_interp_spline

        centres_mev = self(model * self.energy_mev) / self(model)
        spline = make_interp_spline(centres_mev, np.eye(len(centres_mev)), k=min(3, len(centres_mev) - 1))
        at_nodes, at_energies = (
            spline(points_mev.clip(self.edges_mev[0], centres_mev[-1])).T
            for points_mev in (self.energy_mev, energy_mev)
        )
        return np.linalg.solve(self(model * at_nodes), at_energies)


def build_quadrature(breaks_mev: Array) -> tuple[Array, Array]:
    """Return Gauss-Legendre nodes and weights in MeV, for integrands that may jump at `breaks_mev`."""
    knots_mev = np.concatenate([np.arange(0, MAX_ENERGY_MEV + 1e-9, STEP_MEV), breaks_mev])
    knots_mev = np.unique(knots_mev.clip(ibd.THRESHOLD_MEV, MAX_ENERGY_MEV).round(9))
    nodes, weights = np.polynomial.legendre.leggauss(NODES_PER_STEP)
    half_widths_mev = np.diff(knots_mev)[:, None] / 2
    return (knots_mev[:-1, None] + half_widths_mev * (1 + nodes)).ravel(), (half_widths_mev * weights).ravel()


def are_edges_equal(first_mev: Array, second_mev: Array) -> bool:
    """Return whether two sets of bin edges agree within `EDGE_TOLERANCE_MEV`."""
    return first_mev.shape == second_mev.shape and bool(
        abs(first_mev - second_mev).max() <= EDGE_TOLERANCE_MEV
    )
