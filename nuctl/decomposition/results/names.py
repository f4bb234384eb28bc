"""The names of the datasets in a result."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nuctl.arrays import Array


def list_dataset_settings(settings: Mapping[str, Any], dataset_count: int) -> list[dict[str, Any]]:
    """Return the recorded settings of each dataset, from the `settings` of a run or of its bands."""
    recorded = [settings.get("dataset", {}), *settings.get("further_datasets", [])]
    # An update can append a dataset of the last experiment without recording its settings.
    return (recorded + recorded[-1:] * dataset_count)[:dataset_count]


def get_dataset_names(sources: Sequence[str], settings: Mapping[str, Any]) -> dict[str, str]:
    """Map each dataset's source, a path or 'dataset N', to its setting `name`, or to itself if it has none.

    Names that several datasets share are followed by the source.
    """
    names = [
        dataset_settings.get("experiment", {}).get("name") or source
        for source, dataset_settings in zip(
            sources, list_dataset_settings(settings, len(sources)), strict=True
        )
    ]
    return {
        source: name if names.count(name) == 1 else f"{name} ({source})"
        for source, name in zip(sources, names, strict=True)
    }


def rename_datasets(labels: Array, new_name_by_name: Mapping[str, str]) -> Array:
    """Replace the dataset's name in each of `labels` that has the form 'NAME' or 'NAME: DETAIL'."""

    def rename_label(label: str) -> str:
        for name, new_name in new_name_by_name.items():
            if f"{label}: ".startswith(f"{name}: "):
                return new_name + label.removeprefix(name)
        return label

    return np.array([rename_label(label) for label in labels.tolist()])
