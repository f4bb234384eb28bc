"""The one runner of a toy ensemble in the calling process."""

from collections.abc import Iterator

from nuctl.arrays import Array
from nuctl.inference.likelihood import FitBatch
from nuctl.inference.toys import ToyEnsemble, compute_toys

TOYS_PER_CHUNK = 10_000


def iter_toy_chunks[Results: (FitBatch, Array)](
    ensemble: ToyEnsemble[Results], toy_count: int
) -> Iterator[Results]:
    """Yield the results of toys 0 to `toy_count` - 1, in chunks of at most `TOYS_PER_CHUNK`."""
    for start in range(0, toy_count, TOYS_PER_CHUNK):
        yield compute_toys(ensemble, range(start, min(start + TOYS_PER_CHUNK, toy_count)))
