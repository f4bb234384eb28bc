"""Cross-validation: one complete fit for each combination of fold and learner."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self, Unpack

import pandas as pd

from nuctl.arrays import Array
from nuctl.options import expand_options
from nuctl.options.yields import FoldOptions, ValidationOptions
from nuctl.threads import limit_blas_threads
from nuctl.yields.evaluation import INFORMED, Evaluation
from nuctl.yields.fitting import get_learner
from nuctl.yields.inputs import parse_data_arguments
from nuctl.yields.pretraining import YieldPrior
from nuctl.yields.results.folds import PREDICTION_COLUMNS, build_folds, compute_baselines, predict_fold
from nuctl.yields.results.validation import Validation
from nuctl.yields.storage import get_model_settings


@dataclass(frozen=True)
class CrossValidationPlan:
    """The fits of a cross-validation, indexed by learner and then by fold."""

    evaluation: Evaluation
    folds: dict[str, Array]  # the mask of held-out points, by fold name
    learners: list[str]
    draw_count: int
    seed: int

    @classmethod
    def from_options(cls, evaluation: Evaluation, options: FoldOptions) -> Self:
        """Build the folds and the list of learners from complete `options`."""
        learners = [
            INFORMED,
            get_learner(evaluation, uninformed=options["uninformed"], without_network=False),
            get_learner(evaluation, uninformed=False, without_network=options["without_network"]),
        ]
        leave_out = options["leave_out"]
        fold_names = [leave_out] if isinstance(leave_out, str | int) else leave_out
        folds = build_folds(evaluation, by=options["by"], leave_out=list(map(str, fold_names)))
        return cls(evaluation, folds, list(dict.fromkeys(learners)), options["draws"], options["seed"])

    def __len__(self) -> int:
        return len(self.folds) * len(self.learners)

    @property
    def settings(self) -> dict[str, Any]:
        """The plan's settings by stored key."""
        return get_model_settings(self.evaluation.pretrained) | {
            "leave-out": list(self.folds),
            "learners": self.learners,
            "draws": self.draw_count,
            "seed": self.seed,
        }

    def run_fit(self, fit_index: int) -> tuple[Array, bool]:
        """Run fit `fit_index`, and return the result of `predict_fold`."""
        learner_index, fold_index = divmod(fit_index, len(self.folds))
        evaluation = self.evaluation.select_learner(self.learners[learner_index], seed=self.seed)
        is_held_out = list(self.folds.values())[fold_index]
        return predict_fold(evaluation, is_held_out, seed=self.seed, draw_count=self.draw_count)

    def merge_results(self, results: Sequence[tuple[Array, bool]]) -> Validation:
        """Combine the `run_fit` results, in index order, with the baseline predictions."""
        tables, baselines = [], compute_baselines(self.evaluation)
        for fold_index, (name, is_held_out) in enumerate(self.folds.items()):
            points = self.evaluation.points[is_held_out].drop(columns="weight").assign(fold=name)
            fold_results = results[fold_index :: len(self.folds)]
            for learner, (predictions, has_converged) in zip(self.learners, fold_results, strict=True):
                columns = dict(zip(PREDICTION_COLUMNS, predictions.T, strict=True))
                tables.append(
                    points.assign(method=learner, **columns, converged="yes" if has_converged else "NO")
                )
            for method, predicted in baselines.items():
                tables.append(points.assign(method=method, predicted=predicted[is_held_out], converged=""))
        return Validation(pd.concat(tables, ignore_index=True), self.settings)


@expand_options
@limit_blas_threads
def validate(prior: YieldPrior, **options: Unpack[ValidationOptions]) -> Validation:
    """Cross-validate the evaluation: refit without each fold, and predict its measurements.

    Args:
        prior: The result of `pretrain`, or of `nuctl.load` on a prior file.

    Returns:
        The predictions of each method for each held-out point, with their scores.

    Raises:
        InputError: If an argument or an input file is invalid, or a fold is empty.
    """
    evaluation, _ = parse_data_arguments(prior, options)
    plan = CrossValidationPlan.from_options(evaluation, options)
    return plan.merge_results([plan.run_fit(index) for index in range(len(plan))])
