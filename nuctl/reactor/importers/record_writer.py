"""Export of an experiment's records, as the tables that `records.read_records` reads."""

from pathlib import Path

import numpy as np

from nuctl.formats.tables import write_table
from nuctl.reactor.data.dataset import CountData
from nuctl.reactor.experiment import Experiment
from nuctl.reactor.importers.records import build_section_matrix
from nuctl.reactor.time_axis import TimeAxis
from nuctl.spectra.columns import (
    EDGE_COLUMNS,
)
from nuctl.spectra.isotopes import list_fraction_columns


def write_records(data: CountData, experiment: Experiment, is_dated: bool, output_directory: Path) -> None:
    """Write history.csv, livetime.csv and counts.csv in the form that `read_records` reads."""
    history, edges_mev = data.history, experiment.binning.edges.tolist()
    time_axis = TimeAxis(is_dated, experiment.sampling.sample_days, output_directory)
    time_header = ["start", "end"] if is_dated else ["sample"]
    time_cells = [time_axis.format_cells(interval) for interval in history.days]
    reactor_names = [reactor.name for reactor in experiment.reactors]
    detector_names = [detector.name for detector in experiment.distinct_detectors]
    section_matrix = build_section_matrix(experiment)
    section_mask = time_axis.compute_section_mask(experiment, history.days)
    efficiency = (history.efficiency * section_mask) @ section_matrix.T
    write_table(
        output_directory / "history.csv",
        [*time_header, "reactor", "power_gw", *list_fraction_columns(history.isotopes)],
        (
            [
                *time_cells[sample],
                reactor_names[reactor],
                power_gw,
                *history.fission_fractions[sample, reactor],
            ]
            for (sample, reactor), power_gw in np.ndenumerate(history.power_gw)
        ),
    )
    write_table(
        output_directory / "livetime.csv",
        [*time_header, "detector", "livetime_s", "efficiency"],
        (
            [*time_cells[sample], detector_names[detector], livetime_s, efficiency[sample, detector]]
            for (sample, detector), livetime_s in np.ndenumerate(history.livetime_s @ section_matrix.T)
        ),
    )
    counts_by_sample = (
        counts for count_slice in data.iter_slices() for counts in (section_matrix @ count_slice).tolist()
    )
    write_table(
        output_directory / "counts.csv",
        [*time_header, "detector", *EDGE_COLUMNS, "counts"],
        (
            [*cells, name, low_mev, high_mev, int(count) if count.is_integer() else count]
            for cells, counts in zip(map(time_axis.format_cells, data.days), counts_by_sample, strict=True)
            for name, spectrum in zip(detector_names, counts, strict=True)
            for low_mev, high_mev, count in zip(edges_mev, edges_mev[1:], spectrum, strict=False)
        ),
    )
