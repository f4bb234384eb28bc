"""The result of pre-training, and its file format."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nuctl.arrays import Array
from nuctl.decomposition.network.schedule import SCHEDULE_LAYOUT, Schedule, compute_rate_decay
from nuctl.decomposition.problem import Problem
from nuctl.formats.display import TableDisplayMixin, Tables
from nuctl.formats.files import PathLike, validate_output_paths
from nuctl.formats.hdf5 import ArraySpec, Format
from nuctl.formats.records import RecordLayout
from nuctl.reactor.data.dataset_format import AXIS_LIMITS
from nuctl.reactor.transfer import are_arrays_close
from nuctl.spectra.folding import are_edges_equal

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_TUNING_ENTRIES = {
    "edges_mev": ArraySpec("edge", "MeV", "Bin edges"),
    "epochs": ArraySpec("checkpoint", "epochs", "Epoch of each checkpoint"),
    "ratios": ArraySpec("checkpoint trial isotope bin", "1", "Fit over truth; trial 0 starts from Eq. 10"),
    "noisy_deviation": ArraySpec("", "1", "Largest relative distance from the exact minimum on noisy toys"),
}
TUNING = Format("tuning", (1, 1), SCHEDULE_LAYOUT.entries | _TUNING_ENTRIES, AXIS_LIMITS)


@dataclass(frozen=True, repr=False, eq=False)
class Tuning(TableDisplayMixin):
    """A pre-trained schedule for the network, with the results of its checks.

    Attributes:
        schedule: The learning rates and the number of epochs.
        edges_mev: The bin edges, [bin + 1].
        epochs: The epoch of each checkpoint.
        ratios: Fit over truth on noiseless data (the paper's Eq. 11), [checkpoint, trial, isotope, bin].
        noisy_deviation: The largest relative distance from the exact minimum on toys.
        settings: The provenance, and under "applies_to" the design that the schedule is valid for.
        seed: The seed of the trials and toys.
    """

    schedule: Schedule
    edges_mev: Array
    epochs: Array
    ratios: Array
    noisy_deviation: float
    settings: dict[str, Any]
    seed: int | None

    @property
    def start_deviation(self) -> float:
        """The largest relative error of the noiseless trials at the end of the schedule."""
        final_ratios = self.ratios[np.searchsorted(self.epochs, self.schedule.epochs)]
        return float(abs(final_ratios - 1).max())

    def format_tables(self) -> Tables:
        """Return the summary table that is printed."""
        schedule = self.schedule
        return {
            "Pre-training": [
                ["Quantity", "Value"],
                ["Epochs", str(schedule.epochs)],
                ["Samples in a batch", str(schedule.batch_size or "all")],
                ["First learning rates / ε", f"{schedule.rates.min():.2f} to {schedule.rates.max():.2f}"],
                ["Noiseless, starts varied by 50%: worst error", f"{self.start_deviation:.4%}"],
                ["Noisy toys: worst distance from the minimum", f"{self.noisy_deviation:.4%}"],
            ]
        }

    def to_dataframe(self) -> "pd.DataFrame":
        """Return one row per bin, with the columns e_low_mev, e_high_mev and rate."""
        import pandas as pd  # slow to import

        edges = {"e_low_mev": self.edges_mev[:-1], "e_high_mev": self.edges_mev[1:]}
        return pd.DataFrame(edges | {"rate": self.schedule.rates})

    def plot(self) -> "Figure":
        """Draw the learning rates and the convergence of the trials against the epoch."""
        from nuctl.plots.tuning import draw_tuning

        schedule = self.schedule
        rates = np.outer(schedule.rates, compute_rate_decay(self.epochs - 1, schedule.halving_epochs))
        return draw_tuning(self.epochs, rates, self.ratios, self.edges_mev, schedule.epochs)

    def save(self, path: PathLike, *, force: bool = False) -> Path:
        """Write the tuning to an HDF5 file, and return its path.

        Raises:
            InputError: If `path` exists and `force` is False.
        """
        validate_output_paths(path, force=force)
        arrays = _TUNING_LAYOUT.serialize(self) | SCHEDULE_LAYOUT.serialize(self.schedule)
        TUNING.write(Path(path), arrays, settings=self.settings, seed=self.seed)
        return Path(path)

    @classmethod
    def read(cls, path: Path) -> Tuning:
        """Read a file that `save` wrote."""
        with TUNING.open(path) as file:
            return _TUNING_LAYOUT.read(
                file, schedule=Schedule.read(file), settings=file.settings, seed=file.seed
            )

    def matches_problem(self, problem: Problem) -> bool:
        """Return whether the schedule was tuned for the design of `problem`."""
        stored_key = self.settings.get("applies_to")
        if isinstance(stored_key, str):  # release 0.1.0 stored the preset, followed by a hash of the design
            has_same_edges = are_edges_equal(self.edges_mev, problem.reference.edges_mev)
            return has_same_edges and stored_key.startswith(problem.options.preset)
        return isinstance(stored_key, dict) and all(
            are_arrays_close(stored_key.get(name), value) for name, value in build_design_key(problem).items()
        )


_TUNING_LAYOUT = RecordLayout(Tuning, _TUNING_ENTRIES)


def build_design_key(problem: Problem) -> dict[str, Any]:
    """Return the properties of `problem` that a schedule depends on. The observed counts are excluded."""
    datasets = problem.datasets
    return {
        "options": [problem.options.preset, str(problem.options.profile)],
        "edges_mev": problem.reference.edges_mev.tolist(),
        "sizes": [len(problem.fitted_pulls), *(dataset.data.values.size for dataset in datasets)],
        "exposures": [float(dataset.data.compute_fuel_fractions()[1].sum()) for dataset in datasets],
        "priors": problem.priors.sigma.sum(axis=1).tolist(),
    }
