"""Each command as a function, with the command's options as keywords.

The functions have the keywords of those in `nuctl`, and also write their results. Those with toys can resume
a run and use a cluster. TensorFlow is imported only to train the network.
"""

from nuctl.decomposition.results.bands import Bands
from nuctl.errors import InputError, NuctlError
from nuctl.jobs import Cluster
from nuctl.reactor.data.dataset import Dataset
from nuctl.reactor.experiment import Experiment
from nuctl.spectra.record import Spectra
from nuctl.workflows.analyses.files import forecast, hypotheses, monitor, predict
from nuctl.workflows.decomposition.aggregation import aggregate
from nuctl.workflows.decomposition.analysis import analyse
from nuctl.workflows.decomposition.datasets import (
    import_counts,
    import_release,
    import_spectra,
    import_table,
    simulate,
    write_config,
)
from nuctl.workflows.decomposition.fitting import decompose, pretrain
from nuctl.workflows.decomposition.pipeline import run
from nuctl.workflows.decomposition.steps import compare
from nuctl.workflows.exports import export
from nuctl.workflows.inspection import info
from nuctl.workflows.loading import load
from nuctl.workflows.oscillation.files import oscillate
from nuctl.workflows.report import report
from nuctl.workflows.summation import write_summation as sum_spectra

__all__ = [
    "Bands",
    "Cluster",
    "Dataset",
    "Experiment",
    "InputError",
    "NuctlError",
    "Spectra",
    "aggregate",
    "analyse",
    "compare",
    "decompose",
    "export",
    "forecast",
    "hypotheses",
    "import_counts",
    "import_release",
    "import_spectra",
    "import_table",
    "info",
    "load",
    "monitor",
    "oscillate",
    "predict",
    "pretrain",
    "report",
    "run",
    "simulate",
    "sum_spectra",
    "write_config",
]
