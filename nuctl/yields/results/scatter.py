"""The interval in which a new measurement should fall: the yield's uncertainty plus experiments' scatter."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from nuctl.arrays import Array
from nuctl.yields.model.groups import compute_decades_below_peak
from nuctl.yields.model.prior_mean import NEGLIGIBLE_YIELD

NORMAL_QUANTILES = {68: 0.994, 95: 1.960}  # by the confidence level in percent
MAX_SCATTER_DECADES = 3
MAX_THERMAL_MEV = 1e-6


class MeasurementScatter(NamedTuple):
    """The distribution of ln(measured / true), including the errors that experiments do not state."""

    cumulative: float  # the half-width of the 68% interval at the peaks, for thermal neutrons
    independent: float
    fast_factor: float  # for any other neutrons
    factor_per_decade: float  # below the peaks
    tail_ratio: float  # of the 95% to the 68% half-width


# benchmarks/yields_calibration.py fits these to EXFOR's measurements of held-out targets.
SCATTER = MeasurementScatter(
    cumulative=0.054, independent=0.13, fast_factor=1.36, factor_per_decade=2.57, tail_ratio=3.8
)


def compute_measurement_intervals(table: pd.DataFrame) -> pd.DataFrame:
    """Compute the columns measured_low68 to measured_high95 for each row of `table`.

    Its columns yield and uncertainty are the mean and the standard deviation of a log-normal distribution.
    """
    value = table["yield"].to_numpy()
    log_variance = np.log1p((table.uncertainty.to_numpy() / value.clip(NEGLIGIBLE_YIELD)) ** 2)
    median = value * np.exp(-log_variance / 2)
    scatter68 = np.where(table.kind.str.endswith("independent"), SCATTER.independent, SCATTER.cumulative)
    scatter68 *= np.where(table.energy_MeV > MAX_THERMAL_MEV, SCATTER.fast_factor, 1)
    scatter68 *= SCATTER.factor_per_decade ** compute_decades_below_peak(value).clip(max=MAX_SCATTER_DECADES)
    columns: dict[str, Array] = {}
    for level, scatter in {68: scatter68, 95: SCATTER.tail_ratio * scatter68}.items():
        factor = np.exp(np.sqrt(NORMAL_QUANTILES[level] ** 2 * log_variance + scatter**2))
        columns |= {f"measured_low{level}": median / factor, f"measured_high{level}": median * factor}
    return pd.DataFrame(columns, index=table.index)
