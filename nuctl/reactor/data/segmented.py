"""The spectra of a segmented detector in bins of baseline, which are compared only with each other."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from nuctl.arrays import Array
from nuctl.formats.hdf5 import ArraySpec, FileReader
from nuctl.formats.records import RecordLayout
from nuctl.reactor.experiment import Oscillation
from nuctl.reactor.oscillation import compute_modes
from nuctl.spectra.columns import validate_positive_definite
from nuctl.spectra.isotopes import MAIN_ISOTOPES, Isotopes, read_isotopes

# The step of ln(L/E) between nodes. It must resolve the spread of the baselines, which is about 1%.
LOG_STEP = 2e-3


@dataclass(frozen=True, eq=False)
class SegmentedSpectra:
    """Background-subtracted counts by baseline and prompt energy. See `SEGMENTED_LAYOUT`.

    The emitted spectrum is free: in each energy bin, the prediction is scaled to the sum of the counts over
    the baselines.
    """

    counts: Array  # [baseline, bin]
    covariance: Array  # [baseline × bin, baseline × bin]
    unoscillated: Array  # [baseline, bin]
    baselines_m: Array  # [baseline]
    l_over_e_m_per_mev: Array  # [node]
    node_weights: Array  # [baseline, bin, node]
    isotopes: Isotopes = field(default=MAIN_ISOTOPES, kw_only=True)

    @classmethod
    def read(cls, file: FileReader) -> SegmentedSpectra:
        """Read the record, and validate its covariance and its prediction."""
        data = SEGMENTED_LAYOUT.read(file, isotopes=read_isotopes(file))
        file.validate_values("segments/unoscillated", data.unoscillated, data.unoscillated > 0, "above 0")
        validate_positive_definite(data.covariance, file.path)
        return data

    def serialize(self) -> dict[str, Any]:
        """Return the arrays by the keys of `SEGMENTED_LAYOUT`."""
        return SEGMENTED_LAYOUT.serialize(self)

    @property
    def sigma(self) -> Array:
        """The errors of the counts, as [baseline, bin]."""
        return np.sqrt(np.diag(self.covariance)).reshape(self.counts.shape)

    @property
    def dof(self) -> int:
        """The number of counts minus the number of free factors, which is one per energy bin."""
        return self.counts[1:].size

    @cached_property
    def whitening(self) -> Array:
        """The inverse of the Cholesky factor of `covariance`."""
        return np.linalg.inv(np.linalg.cholesky(self.covariance))

    def select_isotopes(self, isotopes: Isotopes) -> SegmentedSpectra:
        """Return the record on the axis `isotopes`, on which no array depends."""
        return replace(self, isotopes=isotopes)

    def compute_survival(self, mixing: Oscillation) -> Array:
        """Compute the mean survival probability [baseline, bin]."""
        # In vacuum the probability depends only on L/E, so it is evaluated at 1 MeV.
        amplitudes, wavenumbers = compute_modes(np.ones(()), mixing)
        phases = self.l_over_e_m_per_mev[:, None] * wavenumbers
        # Each node is a Gaussian of half a step, so that a phase too fast for the nodes averages to 0.
        cosines = np.cos(phases) * np.exp(-((phases * LOG_STEP / 2).clip(max=30) ** 2) / 2)
        return 1 - self.node_weights @ ((1 - cosines) @ amplitudes)

    def compute_expected(self, mixing: Oscillation) -> Array:
        """Compute the prediction [baseline, bin], before it is scaled to the counts."""
        return self.unoscillated * self.compute_survival(mixing)

    def scale_to_counts(self, expected: Array) -> Array:
        """Scale each energy bin of `expected` [baseline, bin] to the sum of the counts over the baselines."""
        return expected * self.counts.sum(axis=0) / expected.sum(axis=0)

    def build_residual_map(self, expected: Array) -> Array:
        """Return the matrix from whitened counts to their whitened residuals against `expected`."""
        fractions = expected / expected.sum(axis=0)
        whitened_fractions = np.einsum("rlb,lb->rb", self.whitening.reshape(-1, *expected.shape), fractions)
        return np.eye(expected.size) - whitened_fractions @ self._sum_map

    def compute_survival_points(self, mixing: Oscillation) -> tuple[Array, Array, Array, Array]:
        """Return L/E in m/MeV, the counts, their errors and the prediction for `mixing`, each flattened.

        The last three are divided by the unoscillated prediction, scaled to the counts.
        """
        null, expected = map(self.scale_to_counts, (self.unoscillated, self.compute_expected(mixing)))
        counts, errors, expected = (np.ravel(values / null) for values in (self.counts, self.sigma, expected))
        return np.ravel(self.node_weights @ self.l_over_e_m_per_mev), counts, errors, expected

    @cached_property
    def _sum_map(self) -> Array:
        """The matrix from whitened counts to their sums over the baselines, as [bin, baseline × bin]."""
        return np.linalg.cholesky(self.covariance).reshape(*self.counts.shape, -1).sum(axis=0)


SEGMENTED_LAYOUT = RecordLayout(
    SegmentedSpectra,
    {
        "segments/counts": ArraySpec("baseline bin", "counts", "Spectra by baseline, without backgrounds"),
        "segments/covariance": ArraySpec(
            "baseline_bin baseline_bin", "counts²", "Their total covariance; the energy varies fastest"
        ),
        "segments/unoscillated": ArraySpec("baseline bin", "counts", "Their prediction without oscillation"),
        "segments/baselines_m": ArraySpec("baseline", "m", "Mean baseline of the events of each spectrum"),
        "segments/l_over_e_m_per_mev": ArraySpec("l_over_e", "m/MeV", "Nodes of baseline over energy"),
        "segments/node_weights": ArraySpec(
            "baseline bin l_over_e", "1", "Fraction of the unoscillated events at each node"
        ),
    },
)
