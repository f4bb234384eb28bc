"""Independent random streams, each determined by a seed, a purpose and an index."""

from enum import IntEnum

import numpy as np


class StreamPurpose(IntEnum):
    """The first entry of a stream's spawn key. Changing a value changes the results for every seed."""

    TRUTH = 0
    COUNTS = 1
    TOY = 2
    START = 3
    CHAINS = 4
    LATE_PULL = 5
    KEY = 7
    TILT = 8
    TILT_KEY = 9


def create_rng(seed: int, purpose: StreamPurpose, index: int = 0) -> np.random.Generator:
    """Return a new generator for the stream that `seed`, `purpose` and `index` identify."""
    seed_sequence = np.random.SeedSequence(seed, spawn_key=(int(purpose), index))
    return np.random.Generator(np.random.SFC64(seed_sequence))
