"""Sampling of the posterior. Each group of chains is one item of the jobs layer."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, Unpack

import numpy as np
from rich.console import Console

from nuctl.formats.files import PathLike, convert_input_errors, validate_output_paths
from nuctl.jobs import Cluster, Shard
from nuctl.options import expand_options, list_flags
from nuctl.options.yields import YieldFitCommandOptions, YieldFitFileOptions
from nuctl.threads import limit_blas_threads
from nuctl.workflows.common import SILENT_CONSOLE, build_command
from nuctl.workflows.sharded import ShardedEnsemble, merge_shards
from nuctl.workflows.yields import runs
from nuctl.yields import fitting
from nuctl.yields.fitting import ApproximatedEvaluation, ChainPlan
from nuctl.yields.inference.chains import ChainSamples
from nuctl.yields.inputs import Inputs
from nuctl.yields.run_storage import CHAINS, DRAWS_LAYOUT, GAUSSIAN_LAYOUT, RUN, SCALES_LAYOUT
from nuctl.yields.storage import get_model_settings, read_evaluation, serialize_evaluation

WARMUP_COST_IN_DRAWS = 50
PAPER_COST_FACTOR = 30


@dataclass(frozen=True)
class ChainGroups(ShardedEnsemble[ChainSamples]):
    """The groups of Markov chains of one fit."""

    MANIFEST_FILE = runs.PLAN_FILE
    SHARD_FORMAT = CHAINS
    COMMAND = "nuctl yields fit"

    approximation: ApproximatedEvaluation
    plan: ChainPlan

    @classmethod
    def read_manifest(cls, path: Path) -> Self:
        with RUN.open(path) as file:
            approximation = ApproximatedEvaluation(
                read_evaluation(file), GAUSSIAN_LAYOUT.read(file), SCALES_LAYOUT.read(file), file["losses"]
            )
            return cls(approximation, ChainPlan.from_settings(file.settings))

    def write_shard(self, items: range, path: Path) -> None:
        (group_index,) = items
        samples = self.plan.run_group(self.approximation, group_index)
        CHAINS.write(path, DRAWS_LAYOUT.serialize(samples), settings=self.plan.settings)

    def read_shard(self, shard: Shard, rows: slice) -> ChainSamples:
        with CHAINS.open(shard.path) as file:
            return DRAWS_LAYOUT.read(file)


@expand_options
@limit_blas_threads
def fit(
    prior: PathLike,
    output: PathLike,
    inputs: Inputs | None = None,
    *,
    cluster: Cluster | None = None,
    console: Console = SILENT_CONSOLE,
    **options: Unpack[YieldFitFileOptions],
) -> bool:
    """Update a prior on data, and write the posterior if the chains converge.

    The chains are stored in the directory OUTPUT.chains, so repeating the call resumes them.

    Args:
        prior: A file from `pretrain`.
        output: The posterior file to write.
        inputs: The data and their weights. By default, JEFF-4.0 alone.
        cluster: Where the chains run. By default, on all cores of this machine.
        console: Receives progress messages.

    Returns:
        False after a detached or a dry run, which write no posterior, and otherwise True.
    """
    prior_path, output, inputs = Path(prior), Path(output), inputs or Inputs()
    run_directory, force, seed = Path(f"{output}.chains"), options["force"], options["seed"]
    validate_output_paths(output, force=force)
    yield_prior, evaluation = runs.load_evaluation(prior_path, inputs, options, seed, console)
    plan = ChainPlan.from_options(evaluation.pretrained.preset, options)
    variants = {"uninformed": options["uninformed"], "without_network": options["without_network"]}
    learner = fitting.get_learner(evaluation, **variants)
    plan_settings = get_model_settings(evaluation.pretrained) | plan.settings
    flags = list_flags(YieldFitCommandOptions, {**dict(inputs), **options, **plan_settings, "force": False})
    command = ["yields", "fit", prior_path, *flags]

    def compute_plan_arrays() -> dict[str, Any]:
        console.print(f"fitting {np.count_nonzero(evaluation.points.weight):,} points")
        approximation = fitting.approximate_evaluation(evaluation, learner, seed)
        return {
            **serialize_evaluation(approximation.evaluation),
            **GAUSSIAN_LAYOUT.serialize(approximation.gaussian),
            **SCALES_LAYOUT.serialize(approximation.scales),
            "losses": approximation.losses,
        }

    manifest_settings = plan_settings | {"variant": learner}
    manifest = runs.build_manifest(RUN, evaluation, manifest_settings, compute_plan_arrays, force=force)
    cost_factor = PAPER_COST_FACTOR if evaluation.is_paper else 1

    def sample_groups(group_indices: range) -> tuple[ApproximatedEvaluation, list[ChainSamples]] | None:
        is_complete = ChainGroups.compute_missing_items(
            run_directory,
            manifest,
            cluster,
            console,
            total=group_indices.stop,
            seconds_per_item=runs.SECONDS_PER_DRAW * (plan.draw_count + WARMUP_COST_IN_DRAWS) * cost_factor,
            noun="groups of chains",
            then=tuple(build_command(*command, output=output, force=force, absolute=True)),
            **runs.WORK_FIELDS,
        )
        if not is_complete:
            return None
        with convert_input_errors():
            groups = ChainGroups.read_run_directory(run_directory)
            selections = merge_shards({run_directory: groups}).selections
            return groups.approximation, [groups.read_shard(*selections[i][1:]) for i in group_indices]

    settings = fitting.build_fit_settings(yield_prior, evaluation, learner, inputs.constraint)
    settings |= inputs.options | plan_settings | variants
    commands = [*yield_prior.settings.get("commands", []), build_command(*command, output=output)]
    settings |= {"prior": prior_path, "commands": commands}
    if posterior := fitting.sample_until_converged(plan, sample_groups, settings, console.print):
        with convert_input_errors():
            posterior.save(output, force=force)
    return posterior is not None
