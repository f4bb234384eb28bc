"""For each step, the check that it applies every setting that the user gave."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from nuctl.arrays import ensure_list
from nuctl.decomposition.problem import Problem
from nuctl.errors import InputError
from nuctl.reactor.data.dataset import CountData, Dataset
from nuctl.reactor.experiment import Experiment
from nuctl.workflows.decomposition import setting_rules
from nuctl.workflows.decomposition.inputs import ExperimentSource
from nuctl.workflows.decomposition.setting_checks import UserSettings, find_unused_settings
from nuctl.workflows.decomposition.setting_rules import Rules

MAX_CHECKED_DESIGNS = 8  # of a scan, evenly spaced
SINGLE_EXPERIMENT_REASON = "it needs the data of several experiments, but there is one"


def check_simulation(
    dataset: Dataset, user_settings: UserSettings, *, is_paper: bool
) -> tuple[Dataset, ExperimentSource]:
    """Raise InputError for a setting that the simulated `dataset` does not apply.

    Return `dataset` with a remark on the settings of other steps, and the source for the recorded command.
    """
    other_steps = setting_rules.JOINT_FIT_RULES | (setting_rules.PAPER_SYSTEMATICS_RULES if is_paper else {})
    return user_settings.check_dataset(dataset, {}, other_steps), user_settings.select_source(other_steps)


def check_import(
    dataset: Dataset, source: ExperimentSource, changes: Sequence[str] = (), *, has_livetime: bool = False
) -> Dataset:
    """Raise InputError for a setting that `dataset` does not apply. Add a remark on those of other steps."""
    rules: Rules = {}
    other_steps = setting_rules.JOINT_FIT_RULES
    if isinstance(dataset.data, CountData):
        rules = {"detectors.downtimes": "the live time of measured counts comes from `livetime`"}
        replaced_keys = ["detectors.downtimes", "detectors.live_fraction"] if has_livetime else []
        if dataset.settings["dated"]:
            replaced_keys.append("sampling.sample_days")
        if dataset.settings["experiment"]["corrections"]["spent_fuel"] != "dayabay":
            replaced_keys.append("reactors.power_gw")
        other_steps = (
            other_steps
            | setting_rules.MEASURED_DATA_RULES
            | dict.fromkeys(replaced_keys, "the tables give it")
        )
    return UserSettings(source, changes).check_dataset(dataset, rules, other_steps)


def check_release(dataset: Dataset, experiment: Experiment) -> Dataset:
    """Raise InputError for a setting beside [spectrum] or [segments] that `dataset` does not apply."""
    rules = setting_rules.JOINT_FIT_RULES | setting_rules.MEASURED_DATA_RULES
    if isinstance(dataset.data, CountData):
        replaced_keys = ("binning", "sampling", "detectors.live_fraction", "detectors.downtimes")
        rules |= dict.fromkeys(replaced_keys, "the section [spectrum] gives the bins and the live time")
        if dataset.data.transfer.rate_weights is not None:
            included_keys = ("systematics.protons", "systematics.power.correlated")
            rules |= dict.fromkeys(included_keys, "spectrum.unoscillated_error_per_day includes it")
    else:
        unused_sections = Experiment.model_fields.keys() - dataset.settings["experiment"].keys()
        rules = dict.fromkeys(unused_sections, "[segments] applies only name, binning and flux_model")
    return UserSettings(experiment).check_dataset(dataset, rules, {})


def check_fit(
    user_settings: UserSettings, shared: Sequence[str], datasets: Sequence[Dataset], problem: Problem
) -> None:
    """Raise InputError for a setting that the fit `problem` of `datasets` does not apply."""
    rules = {
        key: reason
        for key, reason in find_unused_settings(user_settings.experiment).items()
        if key.startswith("priors.")
    }
    if not problem.options.rate_priors:
        rules |= setting_rules.PAPER_PRIOR_RULES
    edges_mev = user_settings.experiment.joint.neutrino_edges_mev
    if edges_mev and not np.array_equal(edges_mev, problem.reference.edges_mev):
        rules["joint.neutrino_edges_mev"] = "`update` keeps the bins of its run"
    rules |= _check_experiment_count(len({dataset.experiment for dataset in problem.datasets}), shared)
    user_settings.reject_unused(rules, datasets=datasets)


def check_pipeline(user_settings: UserSettings, *, is_paper: bool) -> None:
    """Raise InputError for a setting that a simulation stores, but the fit that follows does not apply."""
    user_settings.reject_unused(
        setting_rules.JOINT_FIT_RULES | (setting_rules.PAPER_PRIOR_RULES if is_paper else {})
    )


def check_prediction(user_settings: UserSettings, *, has_fuel: bool) -> tuple[ExperimentSource, list[str]]:
    """Raise InputError for a setting that a prediction does not apply.

    Return the source for the recorded command, and a remark on the settings of other steps.
    """
    other_steps = setting_rules.PREDICTION_RULES | (setting_rules.GIVEN_FUEL_RULES if has_fuel else {})
    remarks = user_settings.reject_unused(
        find_unused_settings(user_settings.experiment), other_steps=other_steps
    )
    return user_settings.select_source(other_steps), remarks


def check_forecast(
    planned: Sequence[ExperimentSource],
    existing: Sequence[Dataset],
    last: UserSettings,
    grid: Sequence[Mapping[str, str]],
    shared: Sequence[str],
) -> None:
    """Raise InputError for a setting that a forecast does not apply.

    Args:
        planned: The planned experiments. The last one, if there is any, is the source of `last`.
        existing: The datasets that they are combined with.
        last: The settings that `grid` varies.
        grid: The TOML values by key, for each design.
        shared: The systematics that the option `shared` names.
    """
    experiment_count = len(planned) + len(existing)
    rules = setting_rules.FORECAST_RULES | _check_experiment_count(experiment_count, shared)
    if experiment_count == 1:
        rules["response.neutrino_edges_mev"] = "one experiment is not unfolded; set joint.neutrino_edges_mev"
    for user_settings in map(UserSettings, planned[:-1]):
        is_joint_replaced = user_settings.base.joint != last.experiment.joint
        joint_rules = {"joint": "the last experiment gives it"} if is_joint_replaced else {}
        user_settings.reject_unused(rules | joint_rules | find_unused_settings(user_settings.base))
    designs = [
        replace(last, changes=[*ensure_list(last.changes), *map("=".join, design.items())])
        for design in (*grid[: -1 : max(len(grid) // MAX_CHECKED_DESIGNS, 1)], grid[-1])
    ]
    # One varied setting may disable another in some designs only.
    first_rules, *other_rules = (find_unused_settings(design.experiment) for design in designs)
    rules |= {key: first_rules[key] for key in set(first_rules).intersection(*other_rules)}
    for design in designs:
        if not planned:
            design.reject_dataset_changes(existing)
        design.reject_unused(rules, datasets=() if planned else existing)


def _check_experiment_count(experiment_count: int, shared: Sequence[str]) -> Rules:
    """Raise InputError if one experiment is to share systematics. Return the rule for the same setting."""
    if experiment_count > 1:
        return {}
    if shared:
        raise InputError(f"`shared` has no effect here: {SINGLE_EXPERIMENT_REASON}")
    return {"joint.shared": SINGLE_EXPERIMENT_REASON}
