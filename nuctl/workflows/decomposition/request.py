"""From the datasets and options of a call to the problem, the run and the recorded settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from nuctl.decomposition.fast_oscillation import fit_fast_oscillation
from nuctl.decomposition.network.schedule import Schedule
from nuctl.decomposition.network.tuning import Tuning
from nuctl.decomposition.options import ResolvedFitOptions
from nuctl.decomposition.problem import Problem
from nuctl.decomposition.problem_builder import LogFunction, append_dataset, apply_priors, build_problem
from nuctl.decomposition.run import Run
from nuctl.decomposition.storage import read_run
from nuctl.errors import InputError
from nuctl.formats.files import PathLike
from nuctl.options import list_flags, select_options
from nuctl.options.fit import SolverOptions
from nuctl.reactor.data.dataset import Dataset, TrueValues
from nuctl.reactor.experiment import Experiment
from nuctl.reactor.transfer import are_arrays_close
from nuctl.spectra.folding import are_edges_equal
from nuctl.spectra.record import SPECTRUM, Spectra
from nuctl.workflows.common import build_command, extend_last_command, is_path
from nuctl.workflows.decomposition.inputs import (
    DatasetSources,
    convert_config_to_flags,
    drop_commands,
    load_datasets,
    load_fit_settings,
    serialize_fit_settings,
)
from nuctl.workflows.decomposition.setting_checks import UserSettings, parse_stored_experiment
from nuctl.workflows.decomposition.setting_rules import FIT_SECTIONS
from nuctl.workflows.decomposition.step_settings import check_fit
from nuctl.workflows.options import ProblemOptions


@dataclass(frozen=True)
class FitRequest:
    """The datasets and the keywords of a fit, shared by the functions on objects and on files."""

    datasets: list[Dataset]
    keywords: ProblemOptions
    # The sections of an `Experiment` that the recorded command keeps, as pydantic's `include`.
    sections: Mapping[str, Any] = field(default_factory=lambda: dict.fromkeys(FIT_SECTIONS, True))

    @classmethod
    def from_keywords(cls, sources: DatasetSources, keywords: Mapping[str, Any]) -> Self:
        """Load the datasets, and select `ProblemOptions` from `keywords`, with defaults for the others."""
        request = cls(load_datasets(sources), select_options(ProblemOptions, keywords))
        priors = request.keywords["priors"]
        if priors is not None and not (isinstance(priors, Spectra) and priors.unit == SPECTRUM):
            raise InputError(f"`priors` must be Spectra in {SPECTRUM}, such as a summation's ibd_spectra()")
        return request

    @cached_property
    def settings(self) -> Experiment:
        """The settings whose priors, flux model and shared systematics apply to the fit."""
        settings = load_fit_settings(
            self.keywords["config"], self.keywords["shared"], self.keywords["changes"]
        )
        return settings if self.previous_run else _recentre_priors(settings, self.datasets)

    @cached_property
    def previous_run(self) -> Run | None:
        """The run that `update` names."""
        return read_run(Path(update)) if (update := self.keywords["update"]) else None

    @cached_property
    def options(self) -> ResolvedFitOptions:
        """The resolved options. Those that are not given are inherited from `previous_run`."""
        requested = select_options(SolverOptions, self.keywords)
        inherited = _get_inherited_options(self.previous_run) if self.previous_run else {}
        explicit = {name: value for name, value in requested.items() if value is not None}
        return ResolvedFitOptions.from_keywords(**inherited | explicit)

    def build_problem(self, log: LogFunction = lambda _: None) -> Problem:
        """Return the problem of the datasets, or of `previous_run` with the dataset appended.

        Raise InputError for a given setting that the problem does not apply.
        """
        user_settings = UserSettings(self.keywords["config"], self.keywords["changes"])
        user_settings.reject_dataset_changes(self.datasets, is_paper=not self.options.changing_systematics)
        problem = self._build_unchecked_problem(log)
        check_fit(user_settings, self.keywords["shared"], self.datasets, problem)
        return fit_fast_oscillation(problem, log)

    def _build_unchecked_problem(self, log: LogFunction) -> Problem:
        priors, update = self.keywords["priors"], self.keywords["update"]
        if self.previous_run is None:
            return build_problem(self.datasets, self.options, self.settings, priors, log)
        if len(self.datasets) != 1:
            raise InputError(f"{update}: `update` takes one dataset at a time, but got {len(self.datasets)}")
        stored_settings = self.previous_run.settings.get("dataset", {})
        problem = append_dataset(
            self.previous_run.problem, stored_settings, self.datasets[0], self.options, str(update), log
        )
        return apply_priors(problem, self.settings, priors, log)

    def build_settings(
        self, command_name: str, model: Any = ProblemOptions, /, **keywords: Any
    ) -> dict[str, Any]:
        """Return the settings that the result stores: those of its datasets, and the commands that made it.

        The last command has the options of `model`, with values from `keywords` or else from the request.
        """
        first_settings, *further_settings = (
            drop_commands(dataset.settings) | {"seed": dataset.seed} for dataset in self.datasets
        )
        settings: dict[str, Any] = {
            "dataset": first_settings,
            "commands": self._list_commands(command_name, model, keywords),
        }
        if further_settings:
            settings["further_datasets"] = further_settings
        return settings | serialize_fit_settings(self.settings)

    def fit_data(self, problem: Problem, schedule: Schedule | None, settings: dict[str, Any]) -> Run:
        """Fit the data of `problem`, and return the run from which its toys are computed."""
        truth = _get_true_values(problem, self.datasets)
        return Run.from_problem(problem, schedule, truth, self.keywords["seed"], settings)

    def _list_commands(self, command_name: str, model: Any, keywords: Mapping[str, Any]) -> list[list[str]]:
        """Return the commands that reproduce the result, or [] if an input exists only in memory."""
        has_provenance = all(dataset.path or dataset.settings.get("commands") for dataset in self.datasets)
        if not has_provenance or self.keywords["priors"] is not None:
            return []
        commands, paths = [], []
        if self.previous_run:
            commands += list_run_commands(self.previous_run, self.keywords["update"])
        for index, dataset in enumerate(self.datasets):
            paths.append(dataset.path or f"dataset{index or ''}.h5")
            dataset_commands = dataset.settings.get("commands", [])
            commands += extend_last_command(dataset_commands, output=None if dataset.path else paths[-1])
        if isinstance(config := self.keywords["config"], Experiment):
            config = Experiment(**config.model_dump(include=dict(self.sections), exclude_unset=True))
        config_values = convert_config_to_flags(config, self.keywords["changes"])
        flags = list_flags(model, {**self.keywords, **keywords, **config_values})
        return [*commands, build_command(command_name, *paths, *flags)]


def list_run_commands(
    run: Run, run_directory: PathLike | None, toy_count: int | None = None
) -> list[list[str]]:
    """Return the commands of `run`, with the two values that its file does not store."""
    return extend_last_command(run.settings.get("commands", []), toys=toy_count, output=run_directory)


def load_schedule(problem: Problem, source: Tuning | PathLike) -> Schedule:
    """Return the schedule of a tuning or its file. Raise InputError if it does not match `problem`."""
    tuning, name = (Tuning.read(Path(source)), source) if is_path(source) else (source, "`tuning`")
    if not isinstance(tuning, Tuning):
        raise InputError(f"`tuning` must be a Tuning or its file, not a {type(tuning).__name__}")
    if (method := problem.options.method) != "cnn":
        raise InputError(
            f'`tuning` is the schedule of the network, so it has no effect with `method="{method}"`'
        )
    if not tuning.matches_problem(problem):
        raise InputError(
            f"{name}: was made for another experiment, grouping or preset; run `nuctl pretrain` again"
        )
    return tuning.schedule


def _recentre_priors(settings: Experiment, datasets: list[Dataset]) -> Experiment:
    """If `settings` change the flux model, add the datasets' priors around it, so that they are rebuilt."""
    if "flux_model" not in settings.model_fields_set:
        return settings
    experiments = list(map(parse_stored_experiment, datasets))
    if all(experiment.flux_model == settings.flux_model for experiment in experiments):
        return settings
    prior_by_isotope = {}
    for isotope in {
        isotope for dataset in datasets for isotope in dataset.isotopes
    } - settings.priors.model_fields_set:
        prior, *other_priors = {experiment.priors.get_prior(isotope) for experiment in experiments}
        if prior and not (other_priors or prior.table or prior.measurement or prior.spectra):
            prior_by_isotope[isotope] = prior
    return settings.model_copy(update={"priors": settings.priors.model_copy(update=prior_by_isotope)})


def _get_inherited_options(run: Run) -> dict[str, Any]:
    """Return the options that an update of `run` keeps unless they are given."""
    options = run.problem.options
    # Before format 2.0, `profile=False` was the default rather than the user's choice.
    is_format_1 = run.settings.get("format") == "1.0"
    has_explicit_no_profile = not (options.profile or options.small_batches or is_format_1)
    return {
        "method": options.method,
        "preset": options.preset,
        "profile": False if has_explicit_no_profile else None,
    }


def _get_true_values(problem: Problem, datasets: list[Dataset]) -> TrueValues:
    """Return the simulated truth, if all `datasets` agree on it and it is known in the fitted bins."""
    truths = [dataset.truth for dataset in datasets]
    if any(truth.spectra is None for truth in truths):
        return TrueValues()
    # Only a dataset with every fitted isotope has the complete truth.
    candidates = [dataset for dataset in datasets if dataset.reference.isotopes == problem.reference.isotopes]
    if problem.datasets[0].response is None:
        are_equal = len(candidates) == len(datasets) and all(
            are_arrays_close(truth.spectra, truths[0].spectra) for truth in truths
        )
        return truths[0] if are_equal else TrueValues()
    truth_settings = [
        {key: dataset.settings["experiment"].get(key) for key in ("truth", "flux_model")}
        for dataset in datasets
    ]
    if any(settings != truth_settings[0] for settings in truth_settings):
        return TrueValues()
    if truth_settings[0]["truth"]["draw_from_priors"]:
        return TrueValues()
    for dataset in candidates:
        edges_mev, spectra = dataset.reference.neutrino_edges_mev, dataset.truth.neutrino_spectra
        if edges_mev is None:
            edges_mev, spectra = dataset.edges_mev, dataset.truth.spectra
        if are_edges_equal(edges_mev, problem.reference.edges_mev):
            return TrueValues(spectra)
    return TrueValues()
