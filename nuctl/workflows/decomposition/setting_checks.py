"""The check that each setting which the user gives takes effect. `setting_rules` says which do not."""

import filecmp
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from nuctl.arrays import ensure_list
from nuctl.errors import InputError
from nuctl.formats.settings import Settings, apply_overrides, validate_settings
from nuctl.reactor.data.dataset import Dataset
from nuctl.reactor.experiment import Experiment
from nuctl.spectra.isotopes import KNOWN_ISOTOPES
from nuctl.workflows.common import is_path
from nuctl.workflows.decomposition.inputs import ExperimentSource, load_experiment
from nuctl.workflows.decomposition.setting_rules import (
    FIT_SECTIONS,
    PAPER_SYSTEMATICS_RULES,
    PUBLISHED_DATA_REASON,
    Rules,
    drop_settings,
    find_inactive_settings,
    find_reason,
    find_switch_settings,
    remove_indices,
)

DATASET_STEP = "it belongs to `nuctl simulate` or `nuctl import`, which write the dataset"


class Setting(NamedTuple):
    """One value of a `Settings` object. An optional section has the value True, and a list its length."""

    value: Any
    is_default: bool
    is_explicit: bool


@dataclass(frozen=True)
class UserSettings:
    """The settings file or `Experiment` that the user gave, and the KEY=VALUE `changes` to it."""

    source: ExperimentSource
    changes: Sequence[str] = ()

    @cached_property
    def base(self) -> Experiment:
        """The settings of `source` alone."""
        return load_experiment(self.source)

    @cached_property
    def experiment(self) -> Experiment:
        """The settings with `changes` applied."""
        return load_experiment(self.base, self.changes)

    def reject_unused(
        self, rules: Rules, *, other_steps: Rules | None = None, datasets: Sequence[Dataset] = ()
    ) -> list[str]:
        """Raise InputError for a setting that has no effect, unless it has its default value.

        Args:
            rules: The settings that have no effect in this step.
            other_steps: More such settings, which `source` may have because it also serves other steps.
            datasets: A value that one of these stores is in effect already.

        Returns:
            A remark that lists the settings of `source` that `other_steps` covers, or no remark.
        """
        base_settings, skipped_keys = flatten_fields(self.base), []
        stored_settings = [flatten_fields(parse_stored_experiment(dataset)) for dataset in datasets]
        for key, setting in flatten_fields(self.experiment).items():
            # An error of 0 is in effect even for a systematic that is absent.
            if setting.is_default or (
                key.startswith("systematics.") and setting.value == 0 and isinstance(setting.value, float)
            ):
                continue
            if any(_has_value(stored, key, setting.value) for stored in stored_settings):
                continue
            is_from_source = _has_value(base_settings, key, setting.value)
            other_step_reason = find_reason(other_steps or {}, key)
            if other_step_reason and is_from_source:
                skipped_keys.append(remove_indices(key))
            elif (reason := other_step_reason or find_reason(rules, key)) and not (
                is_from_source and self._is_superseded(key)
            ):
                raise self._build_error(key, reason, is_from_source=is_from_source)
        if not skipped_keys:
            return []
        return [f"{self._prefix}this step does not use {', '.join(dict.fromkeys(skipped_keys))}"]

    def check_dataset(self, dataset: Dataset, rules: Rules, other_steps: Rules) -> Dataset:
        """Call `reject_unused` for the step that has built `dataset`, and return it with the remark."""
        stored_experiment = parse_stored_experiment(dataset)
        stored_settings = flatten_fields(stored_experiment)
        rules = dict(rules)
        for isotope in set(KNOWN_ISOTOPES).difference(dataset.isotopes):
            rules[f"priors.{isotope}"] = f"the fuel has no {isotope}"
        for key, setting in flatten_fields(self.experiment).items():
            if not _has_value(stored_settings, key, setting.value):
                rules[key] = PUBLISHED_DATA_REASON
        rules |= find_unused_settings(stored_experiment)
        remarks = self.reject_unused(rules, other_steps=other_steps)
        return replace(dataset, remarks=(*dataset.remarks, *remarks)) if remarks else dataset

    def select_source(self, other_steps: Rules) -> ExperimentSource:
        """Return `source` for a recorded command. An Experiment becomes overrides, which must apply."""
        if not isinstance(self.source, Experiment):
            return self.source
        values = drop_settings(self.source.model_dump(exclude_unset=True), other_steps)
        return validate_settings(values, Experiment, source="")

    def reject_dataset_changes(
        self, datasets: Sequence[Dataset], *, is_paper: bool = False, fit_keys: Sequence[str] = ()
    ) -> None:
        """Raise InputError for a setting that describes the data, and differs from what `datasets` store.

        `source` must agree with one dataset, and `changes` with all that store the setting. `fit_keys` are
        the sections and keys, beyond `FIT_SECTIONS`, that the step can change.
        """
        fit_rules = dict.fromkeys((*FIT_SECTIONS, *fit_keys), "it changes the fit")

        def list_data_changes(settings: dict[str, Setting], stored: dict[str, Setting]) -> list[str]:
            return [
                key
                for key, setting in settings.items()
                if not (_has_value(stored, key, setting.value) or find_reason(fit_rules, key))
            ]

        experiments = list(map(parse_stored_experiment, datasets))
        stored_settings = list(map(flatten_fields, experiments))
        overridden_keys, source_settings = set(), flatten_fields(self.base)
        for dataset, experiment, stored in zip(datasets, experiments, stored_settings, strict=True):
            changed = flatten_fields(apply_overrides(experiment, ensure_list(self.changes)))
            for key in list_data_changes(changed, stored):
                storing_datasets = [other for other in datasets if _stores_section(other, key)]
                if _stores_section(dataset, key) or not storing_datasets:
                    raise self._build_change_error(key, dataset, stored, is_from_source=False)
        if self.changes:
            overridden_keys = set(list_data_changes(flatten_fields(self.experiment), source_settings))
        explicit_settings = {
            key: setting
            for key, setting in source_settings.items()
            if setting.is_explicit
            and key not in overridden_keys
            and not (is_paper and setting.is_default and find_reason(PAPER_SYSTEMATICS_RULES, key))
        }
        differences = [list_data_changes(explicit_settings, stored) for stored in stored_settings]
        if differences and all(differences):
            index = differences.index(keys := min(differences, key=len))
            raise self._build_change_error(
                keys[0], datasets[index], stored_settings[index], is_from_source=True
            )

    @property
    def _prefix(self) -> str:
        return f"{self.source}: " if is_path(self.source) else ""

    def _is_superseded(self, key: str) -> bool:
        """Return whether `changes` disable the setting `key` of `source`, which they cannot remove."""
        was_inactive, is_inactive = (
            find_reason(find_unused_settings(experiment), key) for experiment in (self.base, self.experiment)
        )
        return bool(is_inactive and not was_inactive)

    def _build_error(self, key: str, reason: str, *, is_from_source: bool) -> InputError:
        return InputError(f"{self._prefix if is_from_source else ''}{key} has no effect here: {reason}")

    def _build_change_error(
        self, key: str, dataset: Dataset, stored: dict[str, Setting], *, is_from_source: bool
    ) -> InputError:
        has_value = _stores_section(dataset, key) and key in stored
        stored_value = f"the value {stored[key].value}" if has_value else "no such setting"
        reason = f"{dataset.path or 'the dataset'} has {stored_value}; {DATASET_STEP}"
        return self._build_error(key, reason, is_from_source=is_from_source)


def flatten_fields(settings: Settings) -> dict[str, Setting]:
    """Return the values of `settings` by dotted key, with 1-based list indices. None is omitted."""
    return dict(_iter_fields(settings, None, "", is_explicit=True))


def find_unused_settings(experiment: Experiment) -> Rules:
    """Return the rules for the settings that no step can use, given the other settings of `experiment`."""
    settings = experiment.model_dump()
    return find_inactive_settings(settings) | find_switch_settings(settings)


def parse_stored_experiment(dataset: Dataset) -> Experiment:
    """Return the settings that `dataset` stores, with defaults for the sections that it does not."""
    source = str(dataset.path or "the dataset")
    return validate_settings(dataset.settings.get("experiment", {}), Experiment, source=source)


def _iter_fields(
    section: Settings, default_section: Settings | None, prefix: str, *, is_explicit: bool
) -> Iterator[tuple[str, Setting]]:
    for name, field in type(section).model_fields.items():
        key, value = prefix + name, getattr(section, name)
        default = getattr(default_section, name) if default_section else field.default
        is_field_explicit = is_explicit and name in section.model_fields_set
        if isinstance(value, Settings):
            yield from _iter_fields(value, default, f"{key}.", is_explicit=is_field_explicit)
            if default is None:
                yield key, Setting(True, False, is_field_explicit)
        elif value and isinstance(value, tuple) and isinstance(value[0], Settings):
            for number, item in enumerate(value, start=1):
                yield from _iter_fields(item, None, f"{key}.{number}.", is_explicit=is_field_explicit)
            yield key, Setting(len(value), len(value) == len(default), is_field_explicit)
        elif value is not None:
            yield key, Setting(value, value == default, is_field_explicit)


def _stores_section(dataset: Dataset, key: str) -> bool:
    return key.partition(".")[0] in dataset.settings.get("experiment", {})


def _has_value(settings: dict[str, Setting], key: str, value: Any) -> bool:
    """Return whether `settings` have `value` at `key`. A file may have been copied or moved."""
    if key not in settings:
        return False
    stored_value = settings[key].value
    if value != stored_value and isinstance(value, Path) and isinstance(stored_value, Path):
        if value.is_file() and stored_value.is_file():
            return filecmp.cmp(value, stored_value, shallow=False)
        return value.name == stored_value.name
    return value == stored_value
