"""Detection of results from published spectra of 235U and 239Pu that were imported without their total.

Such spectra lack their correlation with 238U and 241Pu, on which every sum over the isotopes depends.
"""

from collections.abc import Mapping
from textwrap import wrap
from typing import Any, Literal

import numpy as np

from nuctl.decomposition.results.overview import Overview
from nuctl.formats.display import Tables
from nuctl.reactor.data.yield_table import MISSING_TOTAL_NOTE

# "absent": the published table has no total. "dropped": release 0.2.0 imported it, and dropped any total.
type MissingTotal = Literal["absent", "dropped"]

MISSING_TOTAL_NOTES: dict[MissingTotal, str] = {
    "absent": MISSING_TOTAL_NOTE,
    "dropped": "an earlier release imported the published spectra without their total, so every sum over the "
    "isotopes would have wrong errors; import the spectra again with `fuel`, and repeat the fit",
}


def find_missing_total(settings: Mapping[str, Any], overview: Overview) -> MissingTotal | None:
    """Return why a dataset of a result has no total, or None if no dataset lacks one."""
    dataset_indices = np.zeros(len(overview.f239), int) if overview.datasets is None else overview.datasets
    all_settings = [settings.get("dataset", {}), *settings.get("further_datasets", [])]
    for index, dataset_settings in enumerate(all_settings):
        is_earlier_import = dataset_settings.get("spectra") and "lacks_total" not in dataset_settings
        if is_earlier_import and {0, 1} <= set(overview.f239[dataset_indices == index]):
            return "dropped"
    return "absent" if any(dataset_settings.get("lacks_total") for dataset_settings in all_settings) else None


def format_missing_total(cause: MissingTotal | None) -> Tables:
    """Return a table with the note for `cause`, or no table for None."""
    if cause is None:
        return {}
    return {"No published total": [["Warning"], *([line] for line in wrap(MISSING_TOTAL_NOTES[cause]))]}
