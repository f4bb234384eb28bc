"""The HDF5 formats of a fit's run directory.

They are separate from `storage`, so that reading a result imports neither the optimiser nor the sampler.
"""

from nuctl.formats.hdf5 import ArraySpec, Format
from nuctl.formats.records import RecordLayout
from nuctl.yields.inference.chains import ChainSamples
from nuctl.yields.inference.density import Hyperparameters
from nuctl.yields.inference.laplace import GaussianApproximation
from nuctl.yields.storage import AXIS_LIMITS, CHAIN_SPECS, EVALUATION_SPECS, LOSS_SPECS

SCALES_LAYOUT = RecordLayout(
    Hyperparameters,
    {
        "scales/widths": ArraySpec("block", "1", "Prior width of each block of parameters"),
        "scales/noise": ArraySpec("noise", "1", "Logarithms of the noise scales and factors"),
        "scales/weight": ArraySpec("point", "1", "Weight of each point after the discount of outliers"),
    },
)
GAUSSIAN_LAYOUT = RecordLayout(
    GaussianApproximation,
    {
        "gaussian/centre": ArraySpec("parameter", "1", "Centre of the Gaussian approximation"),
        "gaussian/sd": ArraySpec("parameter", "1", "Prior width of each parameter"),
        "gaussian/informed": ArraySpec("informed", "1", "Indices of the data-informed parameters"),
        "gaussian/root": ArraySpec("informed informed", "1", "Triangular root of their scaled covariance"),
    },
)
DRAWS_LAYOUT = RecordLayout(
    ChainSamples, {"parameters": ArraySpec("chain draw parameter", "1", "Sampled parameters"), **CHAIN_SPECS}
)
RUN = Format(
    "yield run",
    (2, 1),
    {
        **EVALUATION_SPECS,
        **LOSS_SPECS,
        **SCALES_LAYOUT.entries,
        **GAUSSIAN_LAYOUT.entries,
    },
    AXIS_LIMITS,
)
CHAINS = Format("yield chains", (2, 1), DRAWS_LAYOUT.entries)
