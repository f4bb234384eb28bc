"""Shared by `fit` and `cross_validate`: loading their inputs, and the manifest of a resumable run."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from nuctl.errors import InputError
from nuctl.formats.hdf5 import Format, read_header
from nuctl.formats.settings import diff_settings
from nuctl.jobs import RunManifest
from nuctl.nuclear.nuclides import Target, find_target
from nuctl.options.yields import PriorFileOptions
from nuctl.yields.evaluation import Evaluation
from nuctl.yields.inputs import Inputs, build_evaluation
from nuctl.yields.model.prior import pretrain_network
from nuctl.yields.pretraining import YieldPrior, read_prior
from nuctl.yields.storage import serialize_evaluation

PLAN_FILE = "plan.h5"
# The last release that changed the model or the sampler. Chains and folds of an earlier one cannot resume.
MODEL_RELEASE = "0.3.0"
SECONDS_PER_DRAW = 0.08  # of one group of chains
# The fields of `Work` that chains and folds have in common. Each group or fold is one shard.
WORK_FIELDS: dict[str, Any] = {"startup_seconds": 2.0, "max_shard_items": 1, "memory_gib": 1.0}


def load_evaluation(
    prior_path: Path, inputs: Inputs, options: PriorFileOptions, seed: int, console: Console
) -> tuple[YieldPrior, Evaluation]:
    """Read the prior and the data. If `options["preset"]` differs from the prior's, pretrain again."""
    prior = read_prior(prior_path)
    network, preset = prior.pretrained, options["preset"]
    validate_target(prior_path, network.target, options["target"])
    if preset and preset != network.preset:
        console.print(f"{prior_path}: its physics model is learnt again, by the network of preset {preset}")
        network = pretrain_network(network.table, preset=preset, seed=seed)
    return prior, build_evaluation(network, inputs)


def validate_target(path: Path, stored_target: Target, expected_name: str | None) -> None:
    """Raise InputError if `expected_name` is given and the file at `path` is for another target."""
    if expected_name and (expected := find_target(expected_name)) != stored_target:
        raise InputError(f"{path}: is for {stored_target.name}, but the target is {expected.name}")


def build_manifest(
    plan_format: Format,
    evaluation: Evaluation,
    settings: dict[str, Any],
    compute_arrays: Callable[[], dict[str, Any]],
    *,
    force: bool,
) -> RunManifest:
    """Return the manifest of a run. `compute_arrays` is called only if no stored plan can be resumed."""
    digest = hashlib.sha256()
    for values in map(np.asarray, serialize_evaluation(evaluation).values()):
        # Hash in single precision, so that another processor's rounding gives the same digest.
        hashed_dtype = {"O": str, "f": np.float32}.get(values.dtype.kind, values.dtype)
        digest.update(values.astype(hashed_dtype).tobytes())
    settings = settings | {"data": digest.hexdigest(), "nuctl": MODEL_RELEASE}

    def list_differences(path: Path) -> list[str]:
        if read_header(path).settings.get("nuctl") != MODEL_RELEASE:
            return ["another release made it, with another model"]
        with plan_format.open(path) as file:
            return diff_settings(file.settings, settings)

    def write_plan(path: Path) -> None:
        plan_format.write(path, compute_arrays(), settings=settings)

    return RunManifest(PLAN_FILE, list_differences, write_plan, force)
