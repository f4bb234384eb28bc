"""Flip random bits, one at a time, in a small file of each kind, and read it with `load` and `info`.

    python benchmarks/corruption.py [KIND]...

All kinds take about ten minutes on one core. The exit code is 1 if a flip changes a value or hangs a read.
"""

import sys
import tempfile
from pathlib import Path

from nuctl.jobs.processes import open_process_pool

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "support"))

from bit_flips import count_flip_outcomes, draw_bit_indices, write_file_of_each_kind

FLIPS_PER_KIND = 2000
SEED = 1


def print_flip_outcomes(kinds: list[str]) -> int:
    """Print a table row for each of `kinds`, or for all. Return the number of flips that changed a value."""
    changed_count = 0
    print("| Kind | Bytes | Rejected | Unchanged | Changed |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory, open_process_pool(1) as pool:
        paths = write_file_of_each_kind(Path(directory))
        for kind in kinds or paths:
            bit_indices = draw_bit_indices(paths[kind], FLIPS_PER_KIND, SEED)
            outcomes = pool.submit(count_flip_outcomes, paths[kind], bit_indices).result()
            cells = [kind, paths[kind].stat().st_size, *outcomes.values()]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
            changed_count += outcomes["changed"]
    return changed_count


if __name__ == "__main__":
    sys.exit(1 if print_flip_outcomes(sys.argv[1:]) else 0)
