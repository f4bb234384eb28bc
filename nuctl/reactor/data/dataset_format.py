"""The layout of the dataset file, and its low-level writer."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from nuctl.arrays import Array
from nuctl.formats.hdf5 import ArraySpec, Format, Migration
from nuctl.formats.records import RecordLayout
from nuctl.migrations.reactor import format_1
from nuctl.reactor.data.segmented import SEGMENTED_LAYOUT
from nuctl.reactor.data.yield_table import YieldTable
from nuctl.reactor.experiment import LIMITS
from nuctl.reactor.history import History
from nuctl.reactor.propagation import Propagation
from nuctl.reactor.transfer import TRANSFER_LAYOUT
from nuctl.spectra.binned_model import REFERENCE_ENTRIES
from nuctl.spectra.isotopes import KNOWN_ISOTOPES
from nuctl.spectra.priors import PRIOR_ENTRIES
from nuctl.spectra.record import SPECTRUM

CELLS_PER_CHUNK = 2**15
AXIS_LIMITS = LIMITS | {
    "count_period": LIMITS["sample"],
    "isotope": len(KNOWN_ISOTOPES),
    "neutrino_bin": LIMITS["bin"],
}

TRUTH_ENTRIES = {
    "truth/spectra": ArraySpec("isotope bin", SPECTRUM, "Simulated spectra", optional=True),
    "truth/neutrino_spectra": ArraySpec(
        "isotope neutrino_bin", SPECTRUM, "Simulated spectra before the response", optional=True
    ),
    "truth/pulls": ArraySpec("true_pull", "1", "Simulated values of the pulls", optional=True),
    "truth/pull_names": ArraySpec("true_pull", "text", "Names of the simulated pulls", optional=True),
}
HISTORY_LAYOUT = RecordLayout(
    History,
    {
        "days": ArraySpec("sample end", "days", "Start and end of each sample; since 1970 if dated"),
        "power_gw": ArraySpec("sample reactor", "GW", "Mean thermal power"),
        "fission_fractions": ArraySpec(
            "sample reactor isotope", "1", "Fission fractions, which sum to 1 or are 0 at zero power"
        ),
        "livetime_s": ArraySpec("sample detector", "s", "Live time"),
        "efficiency": ArraySpec("sample detector", "1", "Detection efficiency"),
        "steady_rates": ArraySpec("sample detector steady", "1/day", "Exposure of the non-fission channels"),
        "time_shapes": ArraySpec("sample own_shape", "1", "Time shapes of the custom systematics"),
    },
)
DATASET = Format(
    "dataset",
    (2, 1),
    {
        # A dataset has a yield table, spectra by baseline, or counts with their history and transfer.
        **{key: entry._replace(optional=True) for key, entry in YieldTable.ENTRIES.items()},
        **SEGMENTED_LAYOUT.optional_entries,
        "counts": ArraySpec(
            "sample detector bin", "counts", "Candidates, backgrounds included", optional=True
        ),
        "period_counts": ArraySpec(
            "count_period detector bin", "counts", "Replaces counts if the history is finer", optional=True
        ),
        "count_days": ArraySpec("count_period end", "days", "Start and end of those periods", optional=True),
        **HISTORY_LAYOUT.optional_entries,
        **TRANSFER_LAYOUT.optional_entries,
        **Propagation.ENTRIES,
        **TRUTH_ENTRIES,
        **PRIOR_ENTRIES,
        **REFERENCE_ENTRIES,
    },
    AXIS_LIMITS,
    Migration(format_1.DATASET, format_1.upgrade_dataset),
)


def get_counts_key(count_days: Array | None) -> str:
    """Return the key of the counts, which have their own time axis if `count_days` is given."""
    return "counts" if count_days is None else "period_counts"


def write_dataset_with_counts(
    path: Path,
    arrays: Mapping[str, Any],
    count_slices: Iterable[Array],
    counts_shape: tuple[int, int, int],
    *,
    settings: Mapping[str, Any],
    seed: int | None,
) -> None:
    """Write `arrays`, and stream `count_slices` [sample, detector, bin] into the array of counts."""
    sample_count, detector_count, bin_count = counts_shape
    # Checksums require chunks. A chunk holds complete samples, because the counts are streamed by sample.
    samples_per_chunk = min(sample_count, CELLS_PER_CHUNK // (detector_count * bin_count) + 1)
    chunk_shape = (samples_per_chunk, detector_count, bin_count)
    with DATASET.create(path, arrays, settings=settings, seed=seed) as file:
        stored_counts = file.create_dataset(
            get_counts_key(arrays.get("count_days")), counts_shape, float, chunks=chunk_shape, fletcher32=True
        )
        start = 0
        for counts in count_slices:
            stored_counts[start : start + len(counts)] = counts
            start += len(counts)
