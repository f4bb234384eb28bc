"""Loads any nuctl file as the record that it stores."""

import pkgutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nuctl.arrays import Array
from nuctl.formats.display import TableDisplayMixin, Tables
from nuctl.formats.files import PathLike
from nuctl.formats.hdf5 import Format, describe_arrays, read_header

# Import names, so that opening one kind of file does not import the readers of all the others.
READERS = {
    "spectra": "nuctl.spectra.record:read_spectra",
    "summation": "nuctl.summation.record:read_summation",
    "dataset": "nuctl.reactor.data.storage:read_dataset",
    "tuning": "nuctl.decomposition.network.tuning:Tuning.read",
    "bands": "nuctl.decomposition.results.bands:read_bands",
    "hypotheses": "nuctl.analyses.hypotheses_result:Hypotheses.read",
    "prediction": "nuctl.analyses.prediction:Prediction.read",
    "forecast": "nuctl.analyses.forecast:Forecast.read",
    "monitoring": "nuctl.analyses.monitoring_result:Monitoring.read",
    "oscillation": "nuctl.analyses.oscillation.result:OscillationResult.read",
    "yield prior": "nuctl.yields.pretraining:read_prior",
    "yield posterior": "nuctl.yields.results.posterior:read_posterior",
    "yield prediction": "nuctl.yields.results.prediction:read_prediction",
    "yield validation": "nuctl.yields.results.validation:read_validation",
}


@dataclass(frozen=True, repr=False)
class StoredArrays(TableDisplayMixin):
    """The raw arrays of a file that has no record type, such as a shard of toys."""

    kind: str
    settings: dict[str, Any]
    arrays: dict[str, Array]

    def __getitem__(self, name: str) -> Array:
        return self.arrays[name]

    def format_tables(self) -> Tables:
        rows = ([name, str(array.shape)] for name, array in self.arrays.items())
        return {f"A nuctl {self.kind} file": [["Array", "Shape"], *rows]}


def load(source: PathLike) -> Any:
    """Load any nuctl file.

    Args:
        source: An HDF5 file that nuctl wrote, or a run directory of `decompose`.

    Returns:
        The record for the file's kind, such as `Dataset` or `Bands`. A run directory gives the `Bands` of
        its toys.
    """
    if (path := Path(source)).is_dir():
        from nuctl.workflows.decomposition.aggregation import aggregate_runs  # slow to import

        return aggregate_runs([path])
    header = read_header(path)
    if header.kind in READERS:
        return pkgutil.resolve_name(READERS[header.kind])(path)
    specs = {name: spec for name, (_, spec) in describe_arrays(path).items()}
    major = header.version.partition(".")[0]
    with Format(header.kind, (int(major) if major.isdecimal() else 0, 0), specs).open(path) as file:
        return StoredArrays(header.kind, file.settings, {name: file[name] for name in specs})
