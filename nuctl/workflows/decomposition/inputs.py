"""Loading the settings and datasets that a function is given, as objects or as files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nuctl.arrays import ensure_list
from nuctl.errors import InputError
from nuctl.file_tracking import record_input
from nuctl.formats.files import PathLike
from nuctl.formats.settings import apply_overrides, format_overrides, list_referenced_files, read_settings
from nuctl.reactor.data.dataset import CountData, Dataset
from nuctl.reactor.data.segmented import SegmentedSpectra
from nuctl.reactor.data.storage import read_dataset
from nuctl.reactor.experiment import Experiment
from nuctl.workflows.common import is_path

ExperimentSource = Experiment | PathLike | None
DatasetSources = Dataset | PathLike | Sequence[Dataset | PathLike]


def load_experiment(source: ExperimentSource, changes: Sequence[str] = ()) -> Experiment:
    """Return the settings of `source`, or the defaults for None, with the KEY=VALUE `changes` applied."""
    if isinstance(source, Experiment):
        experiment = source
        for path in list_referenced_files(experiment):  # as if the settings had been read
            record_input(path)
    elif source is None or is_path(source):
        experiment = read_settings(Path(source), Experiment) if source else Experiment()
    else:
        raise InputError(f"the settings must be an Experiment or a file, not a {type(source).__name__}")
    return apply_overrides(experiment, ensure_list(changes)) if changes else experiment


def load_fit_settings(source: ExperimentSource, shared: Sequence[str], changes: Sequence[str]) -> Experiment:
    """Return the settings of `load_experiment`, with `shared` appended to `joint.shared`."""
    experiment = load_experiment(source, changes)
    joint = experiment.joint.model_copy(update={"shared": (*experiment.joint.shared, *ensure_list(shared))})
    return experiment.model_copy(update={"joint": joint})


def serialize_fit_settings(settings: Experiment) -> dict[str, Any]:
    """Return the priors and flux model that `settings` sets explicitly, under the key 'fit' if any."""
    sections: dict[str, Any] = {"priors": settings.priors.model_fields_set, "flux_model": True}
    included = {name: sections[name] for name in sections.keys() & settings.model_fields_set}
    overrides = settings.model_dump(mode="json", include=included)
    return {"fit": overrides} if overrides else {}


def convert_config_to_flags(source: ExperimentSource, changes: Sequence[str] = ()) -> dict[str, Any]:
    """Return values of `config` and `changes` that a command can take. An Experiment becomes overrides."""
    if isinstance(source, Experiment):
        return {"config": None, "changes": [*format_overrides(source), *ensure_list(changes)]}
    return {"config": source, "changes": ensure_list(changes)}


def load_datasets(sources: DatasetSources) -> list[Dataset]:
    """Call `load_any_datasets`, and raise InputError for a dataset that does not measure the flux."""
    datasets = load_any_datasets(sources)
    for dataset in datasets:
        if isinstance(data := dataset.data, SegmentedSpectra):
            cause = "compares baselines with a free spectrum"
        elif isinstance(data, CountData) and data.transfer.rate_weights is not None:
            cause = "is normalized to a stated prediction"
        else:
            continue
        raise InputError(
            f"{dataset.path or 'the dataset'}: {cause}, so it does not measure the flux; "
            "use `nuctl oscillate`"
        )
    return datasets


def load_any_datasets(sources: DatasetSources) -> list[Dataset]:
    """Return one dataset or several as a list, reading those that are given as paths."""
    source_list = ensure_list(sources)
    for source in source_list:
        if not (isinstance(source, Dataset) or is_path(source)):
            raise InputError(f"a dataset must be a Dataset or its file, not a {type(source).__name__}")
        if isinstance(source, Dataset) and source.absolute_path:
            record_input(source.absolute_path)
    return [source if isinstance(source, Dataset) else read_dataset(Path(source)) for source in source_list]


def drop_commands(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of a record without its recorded commands."""
    return {key: value for key, value in settings.items() if key != "commands"}
