"""The toys of a decomposition in a run directory."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, Self

from rich.console import Console

from nuctl.decomposition import storage
from nuctl.decomposition.goodness import REJECTION_P_VALUE
from nuctl.decomposition.network.schedule import Schedule
from nuctl.decomposition.problem import Problem
from nuctl.decomposition.run import Run
from nuctl.decomposition.solver import estimate_cost
from nuctl.formats.settings import diff_settings
from nuctl.inference.likelihood import FitBatch
from nuctl.jobs import RunManifest, Shard
from nuctl.options import get_options
from nuctl.options.fit import SolverOptions
from nuctl.reactor.transfer import are_arrays_close
from nuctl.workflows.decomposition.request import FitRequest
from nuctl.workflows.sharded import ShardedEnsemble

MAX_VALUES_PER_SHARD = 2_000_000


@dataclass(frozen=True)
class BandToys(ShardedEnsemble[FitBatch]):
    """The toys, or for mcmc the draws, of `run`."""

    run: Run

    MANIFEST_FILE = storage.RUN_FILE
    SHARD_FORMAT = storage.SHARD
    COMMAND = "nuctl decompose"

    @classmethod
    def read_manifest(cls, path: Path) -> Self:
        """Read the run file at `path`."""
        return cls(storage.read_run_file(path))

    def write_shard(self, items: range, path: Path) -> None:
        """Fit the toys `items`, and write them to `path`."""
        storage.write_shard(self.run, items, path)

    def read_shard(self, shard: Shard, rows: slice) -> FitBatch:
        """Return `rows` of the fits in `shard`."""
        return storage.read_shard(self.run, *shard).select_toys(rows)


def build_run_manifest(
    request: FitRequest,
    problem: Problem,
    schedule: Schedule,
    force: bool,
    console: Console,
    *,
    must_match_schedule: bool = False,
) -> RunManifest:
    """Return the manifest of the run file. The data are fitted only if there is no run to resume.

    A resumed run keeps its own schedule, which must equal `schedule` if `must_match_schedule` is True.
    """
    settings = request.build_settings("decompose")

    def list_differences(path: Path) -> list[str]:
        """Return how the run stored at `path` differs from the requested one."""
        stored_run = storage.read_run(path)
        differences = diff_settings(stored_run.seed, request.keywords["seed"], "seed")
        if must_match_schedule and not all(
            map(are_arrays_close, astuple(stored_run.solver.schedule), astuple(schedule), strict=True)
        ):
            differences.append("its schedule is not that of `tuning`")
        if stored_run.settings.get("format") == "1.0":
            is_profile_given = request.keywords["profile"] is not None
            return differences + _diff_format_1_run(stored_run, problem, is_profile_given, console)
        return storage.diff_problem(stored_run, problem, settings["dataset"]) + differences

    def write_run_file(path: Path) -> None:
        """Fit the data, write the run to `path`, and warn if the data reject the model."""
        with console.status("Fitting the data"):
            run = request.fit_data(problem, schedule, settings)
        BandToys(storage.write_run(run, path)).add_to_cache(path)
        if run.fit.p_asymptotic is not None and run.fit.p_asymptotic < REJECTION_P_VALUE:
            console.print(
                f"warning: the data reject the model, with χ² = {run.fit.chi2:,.1f} for {run.fit.dof:,} "
                "degrees of freedom"
            )

    return RunManifest(BandToys.MANIFEST_FILE, list_differences, write_run_file, force)


def estimate_toy_work(
    problem: Problem, schedule: Schedule, toy_count: int, final_command: Sequence[str]
) -> dict[str, Any]:
    """Return the fields of `Work` for the toys of `problem`. `final_command` follows a detached run."""
    cost, is_mcmc = estimate_cost(problem, schedule), problem.options.method == "mcmc"
    # A draw stores the spectra and the pulls; a toy stores the spectra and their linear response.
    spectra_size = problem.initial_spectra.size
    values_per_toy = spectra_size + (len(problem.pulls) if is_mcmc else spectra_size)
    max_block_count = max(MAX_VALUES_PER_SHARD // values_per_toy // cost.block_size, 1)
    return {
        "total": toy_count,
        "seconds_per_item": cost.seconds_per_toy,
        "startup_seconds": cost.startup_seconds,
        "multiple_of": cost.block_size,
        "max_shard_items": max_block_count * cost.block_size,
        "memory_gib": cost.memory_gib,
        "noun": "draws" if is_mcmc else "toys",
        "then": tuple(final_command),
    }


def _diff_format_1_run(
    stored_run: Run, problem: Problem, is_profile_given: bool, console: Console
) -> list[str]:
    """Compare only the options and the data, because a run of format 1.0 resumes with its own model."""
    names = get_options(SolverOptions).keys() - (set() if is_profile_given else {"profile"})
    differences = diff_settings(
        stored_run.problem.options.model_dump(include=names), problem.options.model_dump(include=names)
    )
    if not all(
        map(are_arrays_close, _summarize_data(stored_run.problem), _summarize_data(problem), strict=True)
    ):
        differences.append("the data differ")
    if not differences:
        console.print("this run has format 1.0, and resumes with systematics that are constant in time")
    return differences


def _summarize_data(problem: Problem) -> list[Any]:
    """Return the total of each dataset, the bin edges, and the mask of bins that have a prior."""
    totals = [dataset.data.values.sum() for dataset in problem.datasets]
    return [totals, problem.reference.edges_mev, problem.priors.has_variance]
