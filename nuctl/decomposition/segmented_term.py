"""The likelihood term of a segmented detector's spectra, at one set of mixing parameters."""

from functools import cached_property

import numpy as np

from nuctl.arrays import Array
from nuctl.inference.terms import NormalTerm
from nuctl.reactor.data.segmented import SegmentedSpectra
from nuctl.reactor.experiment import Oscillation


class SegmentedTerm(NormalTerm):
    """Whitened counts, whose χ² ignores any factor that all baselines share in an energy bin.

    The term has no parameters. Its expected values are the prediction scaled to the measured counts, which
    `residual_map` sends to 0.
    """

    def __init__(self, data: SegmentedSpectra, mixing: Oscillation, dataset_index: int) -> None:
        whitened_counts = data.whitening @ data.counts.ravel()
        super().__init__("measurement", np.arange(0), np.zeros((data.counts.size, 0)), whitened_counts)
        self.data, self.dataset_index = data, dataset_index
        self.prediction = data.compute_expected(mixing)
        self.mean = data.whitening @ data.scale_to_counts(self.prediction).ravel()

    @cached_property
    def residual_map(self) -> Array:
        """The matrix from `observed` to the residuals whose squares sum to χ²."""
        return self.data.build_residual_map(self.prediction)

    def compute_expected(self, term_parameters: Array) -> Array:
        return np.tile(self.mean, (len(term_parameters), 1))

    def compute_gradient(self, observed: Array, expected: Array) -> Array:
        return (expected - observed) @ self.residual_map.T @ self.residual_map

    def compute_chi2(self, observed: Array, expected: Array) -> Array:
        residuals = (expected - observed) @ self.residual_map.T
        return np.vecdot(residuals, residuals)

    def compute_chi2_moments(self, expected: Array) -> tuple[int, float, float]:
        weights = self.residual_map.T @ self.residual_map
        return self.data.dof, float(np.trace(weights)), 2 * float(np.square(weights).sum())
