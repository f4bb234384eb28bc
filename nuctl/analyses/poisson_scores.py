"""The distribution of a fit's scores in periods with too few counts to be normal.

A score is the derivative of ln L with respect to one quantity in one period. It is a weighted sum of counts.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from nuctl.arrays import Array

# From this expected count in a period, its scores are normal out to five standard deviations.
NORMAL_PERIOD_COUNT = 10_000
# The cells of a period are merged into this many groups of similar weight, which bounds the cost of a draw.
GROUP_COUNT = 12


@dataclass(frozen=True, eq=False)
class PoissonScores:
    """The scores with all other parameters fixed, as weighted sums of independent Poisson counts.

    Attributes:
        information: The covariance of the scores, [period, quantity, quantity].
        periods: Indices of the periods with an expected count above 0 and below NORMAL_PERIOD_COUNT.
        means: Their expected counts, [low-count period, group].
        weights: The score of one count, [low-count period, quantity, group].
    """

    information: Array
    periods: Array
    means: Array
    weights: Array

    @classmethod
    def from_cells(cls, templates: Array, inverse_variance: Array) -> Self:
        """Group the cells by the weight of the last quantity.

        Args:
            templates: Derivatives of the expected counts, [period, quantity, cell].
            inverse_variance: The inverse of each expected count, or 0 without exposure, [period, cell].
        """
        cell_weights = templates * inverse_variance[:, None]
        cell_means = np.divide(
            1, inverse_variance, out=np.zeros_like(inverse_variance), where=inverse_variance > 0
        )
        period_counts = cell_means.sum(axis=1)
        periods = np.flatnonzero((period_counts > 0) & (period_counts < NORMAL_PERIOD_COUNT))
        means = np.zeros((len(periods), GROUP_COUNT))
        weights = np.zeros((len(periods), templates.shape[1], GROUP_COUNT))
        for row, period in enumerate(periods):
            keys = cell_weights[period, -1]
            groups = np.digitize(keys, np.linspace(keys.min(), keys.max(), GROUP_COUNT + 1)[1:-1])
            membership = np.eye(GROUP_COUNT)[groups] * cell_means[period, :, None]
            means[row] = membership.sum(axis=0)
            weights[row] = cell_weights[period] @ membership / means[row].clip(min=1e-300)
        return cls(cell_weights @ templates.mT, periods, means, weights)

    def compute_covariance(self) -> Array:
        """Return the covariance of `draw_scores`, as [low-count period, quantity, quantity]."""
        return (self.weights * self.means[:, None]) @ self.weights.mT

    def compute_third_cumulants(self) -> Array:
        """Return the third cumulants [period, quantity, quantity, quantity], which are 0 if normal."""
        cumulants = np.zeros((*self.information.shape, self.information.shape[-1]))
        cumulants[self.periods] = np.einsum("tg,tag,tbg,tcg->tabc", self.means, *[self.weights] * 3)
        return cumulants

    def draw_scores(self, rng: np.random.Generator, draw_count: int) -> Array:
        """Return scores [low-count period, quantity, draw] for counts that scatter around `means`."""
        means = self.means[..., None]
        return self.weights @ (rng.poisson(means, (*self.means.shape, draw_count)) - means)
