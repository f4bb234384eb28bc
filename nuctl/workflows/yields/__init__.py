"""The `nuctl yields` commands as functions on files. `nuctl.yields` has the same steps on objects."""

from nuctl.workflows.yields.fitting import fit
from nuctl.workflows.yields.inputs import import_exfor, pretrain
from nuctl.workflows.yields.predicting import describe, experiments, predict
from nuctl.workflows.yields.validating import cross_validate, validate
from nuctl.yields.inputs import Inputs

__all__ = [
    "Inputs",
    "cross_validate",
    "describe",
    "experiments",
    "fit",
    "import_exfor",
    "predict",
    "pretrain",
    "validate",
]
