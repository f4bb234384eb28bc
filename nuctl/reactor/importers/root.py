"""Import of counts from a ROOT file of histograms or event lists."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.root import open_root, read_events
from nuctl.formats.units import Quantity
from nuctl.reactor.experiment import Experiment
from nuctl.reactor.history import SECONDS_PER_DAY, ZERO_COUNTS_RULE
from nuctl.reactor.time_axis import TimeAxis
from nuctl.spectra.folding import EDGE_TOLERANCE_MEV

EVENT_ENERGY = Quantity("MeV", typical=(0.1, 150))
EVENT_LIST_CLASSES = ("TTree", "TNtuple", "ROOT::RNTuple")
BRANCHES = ("energy_mev", "sample", "time_s", "detector", "weight")
UNWEIGHTED_RULE = "but the Poisson likelihood needs unweighted event counts"


def read_root_counts(
    path: Path, experiment: Experiment, time_axis: TimeAxis, intervals: Array, nonzero_mask: Array
) -> Array:
    """Return the counts [sample, detector, bin] in the samples `intervals`.

    Each detector has an object of its name: a TH2, a directory of TH1, an event list, or one TH1. An event
    list of any name may hold all detectors. Counts outside `nonzero_mask` must be 0.
    """
    names = [detector.name for detector in experiment.distinct_detectors]
    accumulator = _CountAccumulator(
        names,
        experiment.binning.edges,
        time_axis,
        intervals,
        counts=np.zeros(nonzero_mask.shape),
        is_covered=~nonzero_mask.any(axis=2),
    )
    with open_root(path) as file:
        for name, class_name in file.classnames(recursive=False, cycle=False).items():
            location = f"{path}:{name}"
            if class_name.startswith(EVENT_LIST_CLASSES):
                accumulator.add_events(file[name], name, location)
            elif class_name.startswith("TH2"):
                accumulator.add_matrix(file[name], name, location)
            elif class_name.startswith("TH1") and name.casefold() in map(str.casefold, names):
                accumulator.add_spectrum(file[name], name, location)
            elif class_name.startswith("TDirectory"):
                accumulator.add_directory(file[name], name, location)
    counts = accumulator.counts
    for is_invalid, problem in (
        (~accumulator.is_covered, "has no counts"),
        ((~np.isfinite(counts) | (counts < 0)).any(axis=2), "has a count that is negative or not a number"),
        (((counts != 0) & ~nonzero_mask).any(axis=2), f"has counts that must be {ZERO_COUNTS_RULE}"),
    ):
        if is_invalid.any():
            sample, detector = np.argwhere(is_invalid)[0]
            time_label = time_axis.format_time(intervals[sample, 0])
            raise InputError(f"{path}: detector {names[detector]} at {time_label} {problem}")
    return counts


def _read_unweighted_values(histogram: Any, location: str) -> Array:
    """Return the bin contents. Raise InputError if they differ from their variances."""
    values = histogram.values()
    if (abs(histogram.variances() - values) > 1e-5 * abs(values)).any():
        raise InputError(f"{location}: is weighted, scaled or has a background subtracted, {UNWEIGHTED_RULE}")
    return values


@dataclass
class _CountAccumulator:
    """Collects the objects of a ROOT file into `counts`. `location` names an object in error messages."""

    detector_names: list[str]
    edges_mev: Array
    time_axis: TimeAxis
    intervals: Array  # [sample, 2], in days
    counts: Array  # [sample, detector, bin]
    is_covered: Array  # [sample, detector]: already read, or not required

    def add_matrix(self, histogram: Any, name: str, location: str) -> None:
        """Add a TH2 with the samples in order along x and the energy along y."""
        detector = self._get_detector_index(name, location)
        if (x_bin_count := len(histogram.values())) != len(self.intervals):
            raise InputError(f"{location}: has {x_bin_count} bins along x for {len(self.intervals)} samples")
        values = _read_unweighted_values(histogram, location)
        self._store_counts(slice(None), detector, values, histogram.axis(1).edges(), location)

    def add_spectrum(self, histogram: Any, name: str, location: str) -> None:
        """Add a TH1 as the spectrum of the only sample."""
        detector = self._get_detector_index(name, location)
        if len(self.intervals) > 1:
            raise InputError(
                f"{location}: is one spectrum, but there are {len(self.intervals)} samples; give a TH2, or a "
                "directory with a TH1 for each sample"
            )
        self._store_histogram(0, detector, histogram, location)

    def add_directory(self, directory: Any, name: str, location: str) -> None:
        """Add a directory that has one TH1 per sample, named by the sample number."""
        detector, time_axis = self._get_detector_index(name, location), self.time_axis
        first_number = 0 if time_axis.is_dated else round(self.intervals[0, 0] / time_axis.sample_days)
        for key, class_name in directory.classnames(recursive=False, cycle=False).items():
            is_sample_number = key.isdecimal() and 0 <= int(key) - first_number < len(self.intervals)
            if not (class_name.startswith("TH1") and is_sample_number):
                raise InputError(f"{location}/{key}: must be a TH1 named by the number of one of the samples")
            self._store_histogram(int(key) - first_number, detector, directory[key], f"{location}/{key}")

    def add_events(self, tree: Any, name: str, location: str) -> None:
        """Histogram an event list. Without a branch "detector", `name` identifies the detector."""
        time_branch = "time_s" if self.time_axis.is_dated else "sample"
        default_detector = self.detector_names[0] if len(self.detector_names) == 1 else name
        _, detector_count, bin_count = self.counts.shape
        counts: Array = np.zeros(self.counts.size)
        for first_entry, events in read_events(tree, BRANCHES, location):
            if not {"energy_mev", time_branch} <= events.keys():
                raise InputError(f"{location}: an event list needs the branches energy_mev and {time_branch}")
            labels, label_entries, label_indices = np.unique(
                events.get("detector", np.array([default_detector])), return_index=True, return_inverse=True
            )
            detector_by_label = [
                self._get_detector_index(str(label), f"{location}, entry {first_entry + entry}")
                for label, entry in zip(labels, label_entries, strict=True)
            ]
            times, energy_mev = events[time_branch].astype(float), events["energy_mev"].astype(float)
            days = (
                times / SECONDS_PER_DAY
                if self.time_axis.is_dated
                else (times + 0.5) * self.time_axis.sample_days
            )
            is_in_samples = (days >= self.intervals[0, 0]) & (days < self.intervals[-1, 1])
            for is_valid, problem in (
                (is_in_samples, f"{time_branch} lies outside the samples"),
                (np.isfinite(energy_mev), "energy_mev is not a number"),
                (events.get("weight", np.ones(1)) == 1, f"the event has a weight, {UNWEIGHTED_RULE}"),
            ):
                if not is_valid.all():
                    raise InputError(f"{location}, entry {first_entry + np.argmin(is_valid)}: {problem}")
            EVENT_ENERGY.validate_values(energy_mev, "energy_mev", location)
            sample_indices = np.searchsorted(self.intervals[:, 0], days, side="right") - 1
            detector_indices = np.array(detector_by_label)[label_indices]
            bin_indices = np.searchsorted(self.edges_mev, energy_mev, side="right") - 1
            flat_indices = (sample_indices * detector_count + detector_indices) * bin_count + bin_indices
            np.add.at(counts, flat_indices[(bin_indices >= 0) & (bin_indices < bin_count)], 1.0)
        counts = counts.reshape(self.counts.shape)
        for detector in np.flatnonzero(counts.any(axis=(0, 2))):
            self._store_counts(slice(None), int(detector), counts[:, detector], self.edges_mev, location)

    def _get_detector_index(self, name: str, location: str) -> int:
        """Return the index of the detector `name`, ignoring case. Raise InputError if there is none."""
        normalized_names = [detector_name.casefold() for detector_name in self.detector_names]
        if name.casefold() not in normalized_names:
            raise InputError(
                f"{location}: unknown detector '{name}'; the experiment has {', '.join(self.detector_names)}"
            )
        return normalized_names.index(name.casefold())

    def _store_histogram(self, sample: int, detector: int, histogram: Any, location: str) -> None:
        """Store a TH1 as the counts of one sample and detector."""
        values = _read_unweighted_values(histogram, location)
        self._store_counts(sample, detector, values, histogram.axis().edges(), location)

    def _store_counts(
        self, rows: int | slice, detector: int, values: Array, edges_mev: Array, location: str
    ) -> None:
        """Rebin and store `values`, whose `edges_mev` must include all of the experiment's edges."""
        edge_indices = abs(edges_mev - self.edges_mev[:, None]).argmin(axis=1)
        if (is_unmatched := abs(edges_mev[edge_indices] - self.edges_mev) > EDGE_TOLERANCE_MEV).any():
            raise InputError(
                f"{location}: has no bin edge at {self.edges_mev[is_unmatched][0]:g} MeV, which [binning] has"
            )
        if self.counts[rows, detector].any():
            raise InputError(
                f"{location}: detector {self.detector_names[detector]} already has counts from another object"
            )
        rebinned = np.add.reduceat(values[..., : edge_indices[-1]].astype(float), edge_indices[:-1], axis=-1)
        if (is_fractional := abs(rebinned - rebinned.round()) > 1e-3).any():
            raise InputError(
                f"{location}: has {rebinned[is_fractional][0]:g} events in a bin, {UNWEIGHTED_RULE}"
            )
        self.counts[rows, detector] = rebinned
        self.is_covered[rows, detector] = True
