"""The network's learning-rate schedule and initialization."""

from dataclasses import dataclass, replace

import numpy as np

from nuctl.arrays import Array
from nuctl.decomposition.problem import Problem
from nuctl.formats.hdf5 import ArraySpec, FileReader
from nuctl.formats.records import RecordLayout
from nuctl.reactor.data.samples import Samples

MAX_EPOCHS = 100_000
MAX_BATCH_SIZE = 1024
MAX_CELLS_PER_BLOCK = 4_000_000  # the network holds several arrays of this size
SPARSE_BIN_COUNT = 1000  # with fewer counts in a bin, some toys take many epochs
SCHEDULE_ENTRIES = {
    "schedule/rates": ArraySpec("bin", "1", "Initial learning rate of each bin, divided by Adam's epsilon"),
    "schedule/halving_epochs": ArraySpec("", "epochs", "Epoch at which the rates have halved"),
    "schedule/epochs": ArraySpec("", "epochs", "Length of the schedule"),
    "schedule/batch": ArraySpec("", "samples", "Batch size; 0 for all samples", field="batch_size"),
}


@dataclass(frozen=True)
class Schedule:
    """A learning rate for each energy bin, which decays as 1 / (1 + epoch / halving_epochs).

    Near the minimum, a rate is the fraction of the remaining distance that one epoch covers.
    """

    rates: Array
    halving_epochs: float
    epochs: int
    batch_size: int  # in samples; 0 for full-batch training

    @classmethod
    def build_default(cls, problem: Problem) -> Schedule:
        """Return the schedule that applies without pre-training."""
        bin_count = problem.initial_spectra.shape[1]
        if problem.options.small_batches:
            # Mini-batch noise leaves an error that scales with the final rate: 0.1% with these values.
            return cls(np.full(bin_count, 0.5), halving_epochs=5, epochs=2000, batch_size=4)
        return cls(np.ones(bin_count), halving_epochs=50, epochs=40, batch_size=0)

    def takes_many_steps(self, problem: Problem) -> bool:
        """Return whether a toy of `problem` takes more than a few steps, which repays compiling with XLA.

        The answer must not depend on the number of toys, because XLA changes the rounding.
        """
        counts = [dataset.data.values for dataset in problem.datasets if isinstance(dataset.data, Samples)]
        has_sparse_bin = any(values.sum(axis=(0, 2)).min() < SPARSE_BIN_COUNT for values in counts)
        return bool(self.batch_size) or has_sparse_bin

    def choose_block_size(self, problem: Problem, newton_block_size: int) -> int:
        """Return the number of toys to train together."""
        if self.batch_size:
            return min(32, 16 * newton_block_size)
        cell_count = sum(dataset.data.values.size for dataset in problem.datasets)
        block_size = newton_block_size
        if self.takes_many_steps(problem):  # a block trains until its slowest toy converges
            block_size = max(block_size // 4, min(block_size, 8))
        return max(min(block_size, MAX_CELLS_PER_BLOCK // cell_count), 1)

    @classmethod
    def read(cls, file: FileReader) -> Schedule:
        """Read the schedule from `file`. Raise InputError if its length or batch size is out of range."""
        epochs, batch_size = file["schedule/epochs"], file["schedule/batch"]
        file.validate_values(
            "schedule/epochs", epochs, (epochs >= 1) & (epochs <= MAX_EPOCHS), f"1 to {MAX_EPOCHS:,}"
        )
        is_valid_size = (batch_size >= 0) & (batch_size <= MAX_BATCH_SIZE)
        file.validate_values("schedule/batch", batch_size, is_valid_size, f"0 to {MAX_BATCH_SIZE}")
        return replace(SCHEDULE_LAYOUT.read(file), epochs=int(epochs), batch_size=int(batch_size))


SCHEDULE_LAYOUT = RecordLayout(Schedule, SCHEDULE_ENTRIES)


def compute_rate_decay(epoch: Array, halving_epochs: float) -> Array:
    """Return the learning rate at `epoch`, relative to the initial rate. It accepts tensors too."""
    return 1 / (1 + epoch / halving_epochs)


def compute_paper_initial_spectra(problem: Problem) -> Array:
    """Return the paper's Eq. 10: the flux model's mean over isotopes, repeated for each isotope."""
    spectra = problem.reference.spectra
    return np.tile(spectra.mean(axis=0), (len(spectra), 1))
