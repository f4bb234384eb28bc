"""Reactor antineutrino spectra and fission yields, with uncertainties that can be published.

The functions here return objects and write no file. `nuctl.api` has the commands, which write their results.
"""

import pkgutil
from typing import Any

__version__ = "0.3.0"

# A name is imported on first use, so that `nuctl --help` does not import NumPy. `__init__.pyi` repeats the
# names for editors and type checkers.
_NAMES_BY_MODULE = {
    "nuctl.decomposition.results.bands": ["Bands"],
    "nuctl.errors": ["InputError", "NuctlError"],
    "nuctl.jobs": ["Cluster"],
    "nuctl.workflows.loading": ["load"],
    "nuctl.reactor.data.dataset": ["Dataset"],
    "nuctl.reactor.experiment": ["Experiment"],
    "nuctl.spectra.record": ["Spectra"],
    "nuctl.workflows.oscillation.steps": ["oscillate"],
    "nuctl.workflows.analyses.steps": ["forecast", "hypotheses", "monitor", "predict"],
    "nuctl.workflows.decomposition.importing": [
        "import_counts",
        "import_release",
        "import_spectra",
        "import_table",
    ],
    "nuctl.workflows.decomposition.steps": ["analyse", "compare", "decompose", "pretrain", "simulate"],
    "nuctl.workflows.inspection": ["info"],
    "nuctl.workflows.summation": ["sum_spectra"],
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
_SUBMODULES = ("api", "yields")
__all__ = sorted(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    """Import and return the public object or submodule `name`."""
    if name in _SUBMODULES:
        return pkgutil.resolve_name(f"nuctl.{name}:")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'nuctl' has no attribute {name!r}")
    return pkgutil.resolve_name(f"{_MODULE_BY_NAME[name]}:{name}")


def __dir__() -> list[str]:
    """List the public names, without importing them."""
    return sorted([*_MODULE_BY_NAME, *_SUBMODULES, "__version__"])
