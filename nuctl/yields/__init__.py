"""Physics-informed Bayesian evaluation of fission yields, on in-memory objects."""

import pkgutil
from typing import Any

_MODULE_BY_NAME = {
    "Posterior": "results.posterior",
    "YieldPrediction": "results.prediction",
    "Validation": "results.validation",
    "YieldPrior": "pretraining",
    "fit": "fitting",
    "pretrain": "pretraining",
    "validate": "validating",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    """Import the public name `name` lazily."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'nuctl.yields' has no attribute {name!r}")
    return pkgutil.resolve_name(f"nuctl.yields.{_MODULE_BY_NAME[name]}:{name}")


def __dir__() -> list[str]:
    return __all__
