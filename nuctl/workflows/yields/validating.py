"""Cross-validation. Each fit that leaves out one fold is one item of the jobs layer."""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, Unpack

import numpy as np
import pandas as pd
from rich.console import Console

from nuctl.arrays import Array
from nuctl.formats.files import PathLike, convert_input_errors, validate_output_paths
from nuctl.formats.tables import write_dataframe
from nuctl.jobs import Cluster, Shard
from nuctl.options import expand_options, list_flags
from nuctl.options.yields import ValidationCommandOptions, ValidationFileOptions
from nuctl.threads import limit_blas_threads
from nuctl.workflows.common import SILENT_CONSOLE, build_command
from nuctl.workflows.sharded import ShardedEnsemble, merge_shards
from nuctl.workflows.yields import runs
from nuctl.yields.inputs import Inputs
from nuctl.yields.results.validation import Validation
from nuctl.yields.storage import FOLD_RESULT, FOLDS, get_model_settings, read_evaluation, serialize_evaluation
from nuctl.yields.validating import CrossValidationPlan

SETUP_SECONDS = 10  # of one fit


@dataclass(frozen=True)
class FoldFits(ShardedEnsemble[tuple[Array, bool]]):
    """The fits of one cross-validation. Each result is the fold's predictions and whether it converged."""

    MANIFEST_FILE = runs.PLAN_FILE
    SHARD_FORMAT = FOLD_RESULT
    COMMAND = "nuctl yields validate"

    plan: CrossValidationPlan
    settings: dict[str, Any]

    @classmethod
    def read_manifest(cls, path: Path) -> Self:
        with FOLDS.open(path) as file:
            settings = file.settings
            folds = dict(zip(settings["leave-out"], file["held_out"], strict=True))
            learners, draw_count, seed = (settings[name] for name in ("learners", "draws", "seed"))
            return cls(
                CrossValidationPlan(read_evaluation(file), folds, learners, draw_count, seed), settings
            )

    def write_shard(self, items: range, path: Path) -> None:
        (fit_index,) = items
        predictions, is_converged = self.plan.run_fit(fit_index)
        FOLD_RESULT.write(path, {"numbers": predictions, "converged": is_converged}, settings=self.settings)

    def read_shard(self, shard: Shard, rows: slice) -> tuple[Array, bool]:
        with FOLD_RESULT.open(shard.path) as file:
            return file["numbers"], bool(file["converged"])


def validate(prior: PathLike, inputs: Inputs, **options: Any) -> pd.DataFrame | None:
    """Run `cross_validate` with the same arguments, and return its scores by fold, kind and method."""
    validation = cross_validate(prior, inputs, **options)
    return validation and validation.scores


@expand_options
@limit_blas_threads
def cross_validate(
    prior: PathLike,
    inputs: Inputs,
    *,
    cluster: Cluster | None = None,
    console: Console = SILENT_CONSOLE,
    **options: Unpack[ValidationFileOptions],
) -> Validation | None:
    """Predict each fold of the measurements from a fit that leaves it out.

    The fits are stored in a directory beside `csv`, or else beside `prior`, so repeating the call resumes
    them.

    Args:
        prior: A file from `pretrain`.
        inputs: The data and their weights.
        cluster: Where the fits run. By default, on all cores of this machine.
        console: Receives progress messages.

    Returns:
        Every prediction with its measurement, or None after a detached or a dry run.
    """
    prior_path, force = Path(prior), options["force"]
    csv_path = Path(options["csv"]) if options["csv"] else None
    validate_output_paths(csv_path, force=force)
    _, evaluation = runs.load_evaluation(prior_path, inputs, options, options["seed"], console)
    plan = CrossValidationPlan.from_options(evaluation, options)
    model_settings = get_model_settings(evaluation.pretrained)
    if csv_path:
        run_directory = Path(f"{csv_path}.folds")
    else:
        checksum = _compute_options_checksum(inputs.options | model_settings, options, list(plan.folds))
        run_directory = Path(f"{prior_path}.{checksum:08x}.folds")
    flag_values = {**dict(inputs), **options, **model_settings, "leave_out": list(plan.folds)}
    flags = list_flags(ValidationCommandOptions, flag_values)
    arrays = serialize_evaluation(evaluation) | {"held_out": np.array(list(plan.folds.values()))}
    is_complete = FoldFits.compute_missing_items(
        run_directory,
        runs.build_manifest(
            FOLDS, evaluation, plan.settings | {"by": options["by"]}, lambda: arrays, force=force
        ),
        cluster,
        console,
        total=len(plan),
        seconds_per_item=SETUP_SECONDS + plan.draw_count * runs.SECONDS_PER_DRAW,
        noun="fits",
        then=tuple(build_command("yields", "validate", prior_path, *flags, absolute=True)),
        **runs.WORK_FIELDS,
    )
    if not is_complete:
        return None
    with convert_input_errors():
        validation = plan.merge_results(list(merge_shards({run_directory: FoldFits(plan, plan.settings)})))
        if csv_path:
            write_dataframe(csv_path, validation.to_dataframe())
    return validation


def _compute_options_checksum(
    input_settings: dict[str, Any], options: ValidationFileOptions, fold_names: list[str]
) -> int:
    """Return the checksum that names a run directory. Stored runs depend on these keys and their order."""
    settings = input_settings | {
        "by": options["by"],
        "without_network": options["without_network"],
        "draws": options["draws"],
        "seed": options["seed"],
        "leave_out": fold_names,
        "no_uninformed": not options["uninformed"],
    }
    return zlib.crc32(repr(settings).encode())
