"""Filters the recorded settings of a result down to those that affected it."""

from typing import Any

from nuctl.workflows.decomposition import setting_rules


def select_effective_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the `settings` of a fit without those that had no effect. Other settings are unchanged."""
    if "dataset" not in settings or "options" not in settings:
        return settings
    options, fit_overrides = settings["options"], settings.get("fit", {})
    datasets = [
        _filter_dataset(dataset_settings, options, fit_overrides)
        for dataset_settings in (settings["dataset"], *settings.get("further_datasets", []))
    ]
    effective = _drop_keys(settings, "dataset", "further_datasets", "format")
    if len(datasets) == 1:
        effective = _drop_keys(effective, "shared")
    if not options.get("group_by"):
        effective["options"] = _drop_keys(options, "groups")
    return effective | {"dataset": datasets if len(datasets) > 1 else datasets[0]}


def _filter_dataset(
    dataset_settings: dict[str, Any], options: dict[str, Any], fit_overrides: dict[str, Any]
) -> dict[str, Any]:
    """Return `dataset_settings` with only the effective settings of its experiment."""
    experiment = dataset_settings.get("experiment", {})
    rules = setting_rules.find_inactive_settings(experiment) | setting_rules.JOINT_FIT_RULES
    unused_keys = [f"priors.{isotope}" for isotope in fit_overrides.get("priors", ())]
    unused_keys += fit_overrides.keys() & {"flux_model"}
    unused_keys += [
        f"priors.{name}.free"
        for name, prior in experiment.get("priors", {}).items()
        if prior and not prior.get("free")
    ]
    if "noiseless" not in dataset_settings:
        rules |= setting_rules.MEASURED_DATA_RULES
        unused_keys.append("detectors.downtimes")
    elif not any(experiment["truth"]["bump"]):
        unused_keys.append("truth.bump")
    if not options.get("changing_systematics", True):
        rules |= setting_rules.PAPER_SYSTEMATICS_RULES
    if not options.get("rate_priors", True):
        rules |= setting_rules.PAPER_PRIOR_RULES
    rules |= dict.fromkeys(unused_keys, "it has no effect on this fit")
    return dataset_settings | {"experiment": setting_rules.drop_settings(experiment, rules)}


def _drop_keys(section: dict[str, Any], *keys: str) -> dict[str, Any]:
    """Return a copy of `section` without `keys`."""
    return {key: value for key, value in section.items() if key not in keys}
