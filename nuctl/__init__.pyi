# The names that `__init__.py` imports lazily. A test checks that the two files agree.

from typing import TYPE_CHECKING

__version__: str

# The condition makes mypy check these modules after this one, from which they import `__version__`.
if TYPE_CHECKING:
    from nuctl import api as api
    from nuctl import yields as yields
    from nuctl.decomposition.results.bands import Bands as Bands
    from nuctl.errors import InputError as InputError
    from nuctl.errors import NuctlError as NuctlError
    from nuctl.jobs import Cluster as Cluster
    from nuctl.reactor.data.dataset import Dataset as Dataset
    from nuctl.reactor.experiment import Experiment as Experiment
    from nuctl.spectra.record import Spectra as Spectra
    from nuctl.workflows.analyses.steps import forecast as forecast
    from nuctl.workflows.analyses.steps import hypotheses as hypotheses
    from nuctl.workflows.analyses.steps import monitor as monitor
    from nuctl.workflows.analyses.steps import predict as predict
    from nuctl.workflows.decomposition.importing import import_counts as import_counts
    from nuctl.workflows.decomposition.importing import import_release as import_release
    from nuctl.workflows.decomposition.importing import import_spectra as import_spectra
    from nuctl.workflows.decomposition.importing import import_table as import_table
    from nuctl.workflows.decomposition.steps import analyse as analyse
    from nuctl.workflows.decomposition.steps import compare as compare
    from nuctl.workflows.decomposition.steps import decompose as decompose
    from nuctl.workflows.decomposition.steps import pretrain as pretrain
    from nuctl.workflows.decomposition.steps import simulate as simulate
    from nuctl.workflows.inspection import info as info
    from nuctl.workflows.loading import load as load
    from nuctl.workflows.oscillation.steps import oscillate as oscillate
    from nuctl.workflows.summation import sum_spectra as sum_spectra
