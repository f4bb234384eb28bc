"""The set-up of a hypothesis test, and its toys in a run directory."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from nuctl.analyses.hypotheses import HypothesisTest, replace_flux_model
from nuctl.analyses.hypotheses_result import Hypotheses, normalize_hypothesis_name
from nuctl.arrays import Array, ensure_list
from nuctl.decomposition.problem import Problem
from nuctl.decomposition.results.aggregation import check_goodness_of_fit
from nuctl.decomposition.run import Run
from nuctl.decomposition.storage import read_run_file
from nuctl.errors import InputError
from nuctl.formats.hdf5 import ArraySpec, Format, Migration
from nuctl.formats.settings import diff_settings
from nuctl.jobs import Shard
from nuctl.migrations.analyses import format_1
from nuctl.spectra.flux_models import resolve_flux_model
from nuctl.workflows.analyses.provenance import extend_result_command
from nuctl.workflows.common import is_path
from nuctl.workflows.decomposition.inputs import DatasetSources
from nuctl.workflows.decomposition.request import FitRequest
from nuctl.workflows.options import HypothesesOptions, HypothesisTestOptions
from nuctl.workflows.sharded import ShardedEnsemble, merge_shards

HYPOTHESIS_SHARD = Format(
    "hypothesis shard",
    (2, 0),
    {
        "delta_chi2": ArraySpec("toy hypothesis", "1", "Δχ²; NaN if the fit failed", finite=False),
        "log_weight": ArraySpec("toy hypothesis", "1", "Natural logarithm of the toy's importance weight"),
    },
    migration=Migration(format_1.HYPOTHESIS_SHARD, format_1.upgrade_hypothesis_shard),
)


def build_test_problem(sources: DatasetSources, options: HypothesesOptions) -> tuple[Problem, dict[str, Any]]:
    """Return the problem with the flux model under test, and the settings that the result stores."""
    request = FitRequest.from_keywords(sources, {**options, "method": "chi2"})
    names = list(dict.fromkeys(map(normalize_hypothesis_name, ensure_list(options["only"]))))
    model_source, model_errors = options["model"], options["model_errors"]
    model = resolve_flux_model(model_source) if model_source else None
    problem = replace_flux_model(request.build_problem(), model, model_errors=model_errors)
    settings = request.build_settings("hypotheses", HypothesisTestOptions, **{**options, "only": names})
    settings |= {"hypotheses": names, "model": model and model.name, "model_errors": model_errors}
    if model_source and not is_path(model_source):
        settings["commands"] = []
    return problem, settings


def build_test(problem: Problem, settings: dict[str, Any], options: HypothesesOptions) -> HypothesisTest:
    """Fit the data, check the goodness of fit, and return the test whose toys are to be computed."""
    run = Run.from_problem(problem, seed=options["seed"], settings=settings)
    test = HypothesisTest(run)
    check_goodness_of_fit(run, accept_bad_fit=options["accept_bad_fit"])
    run.settings.update(tested=test.names, tilted=True)
    return test


@dataclass(frozen=True)
class HypothesisToys(ShardedEnsemble[Array]):
    """The Δχ² and the log weight of each toy of `test`, as [toy, hypothesis, 2]."""

    test: HypothesisTest

    MANIFEST_FILE = "trial.h5"
    SHARD_FORMAT = HYPOTHESIS_SHARD
    COMMAND = "nuctl hypotheses"

    @classmethod
    def read_manifest(cls, path: Path) -> Self:
        """Read the run file at `path`."""
        return cls(HypothesisTest(read_run_file(path)))

    def write_shard(self, items: range, path: Path) -> None:
        """Compute the toys `items`, and write them to `path`."""
        arrays = dict(
            zip(HYPOTHESIS_SHARD.entries, np.unstack(self.test.compute_toys(items), axis=2), strict=True)
        )
        HYPOTHESIS_SHARD.write(
            path, arrays, settings=self._build_shard_settings(items), seed=self.test.run.seed
        )

    def read_shard(self, shard: Shard, rows: slice) -> Array:
        """Return `rows` of the toys in `shard`."""
        with HYPOTHESIS_SHARD.open(shard.path) as file:
            if differences := diff_settings(file.settings, self._build_shard_settings(shard.items)):
                raise InputError(f"{shard.path}: belongs to another run ({differences[0]})")
            return np.stack([file[key][rows] for key in HYPOTHESIS_SHARD.entries], axis=2)

    def _build_shard_settings(self, items: range) -> dict[str, Any]:
        """Return the settings that identify the shard of `items` as belonging to this test."""
        run = self.test.run
        shared_settings = {key: run.settings[key] for key in ("data", "tilted") if key in run.settings}
        return shared_settings | {"seed": run.seed, "tested": self.test.names, "toys": str(items)}


def aggregate_hypothesis_toys(run_directory: Path) -> Hypotheses:
    """Return the result of the toys in `run_directory`. Raise InputError if any are missing."""
    ensemble = HypothesisToys.read_run_directory(run_directory)
    toys = merge_shards({run_directory: ensemble})
    if toys.missing_count:
        raise InputError(
            f"{run_directory}: {toys.missing_count:,} of {toys.requested_count:,} toys are missing; "
            "repeat the command that started the run"
        )
    return extend_result_command(ensemble.test.build_result(toys), toys=toys.requested_count)
