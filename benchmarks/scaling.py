"""Large datasets, many toys and many updates. About five minutes, and 1.5 GB of disk.

With `--baseline`, it times only 3650 days, beside that installation of nuctl, in about two minutes.
"""

import argparse
import os
import re
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from measure import EXAMPLES, measure_command

LARGE_SIZES = """
[sampling]
samples = {day_count}
sample_days = 1
[binning]
low_mev = 1
high_mev = 7
bins = 240
"""


def measure_large_dataset(directory: Path, day_count: int, baseline: Path | None = None) -> None:
    """Time the fit alone and with 1000 toys. Each installation simulates its own dataset."""
    # The example is edited as text, because a dump would have the defaults that a baseline may not know.
    example = (EXAMPLES / "dayabay_like.toml").read_text()
    layout = re.sub(r"^\[(sampling|binning)\].*?\n\n", "", example, flags=re.MULTILINE | re.DOTALL)
    (directory / "large.toml").write_text(layout + LARGE_SIZES.format(day_count=day_count))
    executables = {"new": None} | ({"baseline": baseline} if baseline else {})

    def compare_command(label: str, *arguments: object) -> None:
        usage, *others = (
            measure_command(directory / name, *arguments, "--force", executable=executable)
            for name, executable in executables.items()
        )
        ratios = (f"; baseline {other}: {other.cpu_s / usage.cpu_s:.2f}× CPU" for other in others)
        print(f"{label}: {usage}", *ratios, sep="", flush=True)

    for name in executables:
        (directory / name).mkdir(exist_ok=True)
    compare_command(f"{day_count} days × 8 detectors × 240 bins: simulate", "simulate", "-c", "../large.toml")
    for method, toy_count in product(("cnn", "chi2"), (2, 1000)):
        flags = ["--method", method, "--toys", toy_count, "-o", f"{method}{toy_count}"]
        compare_command(f"  {method}, {toy_count} toys", "decompose", *flags)


def measure_large_datasets(directory: Path) -> None:
    for day_count in (3650, 36_500):
        measure_large_dataset(directory, day_count)


def measure_updates(directory: Path) -> None:
    for cycle in range(9):
        measure_command(directory, "simulate", "--samples", f"{73 * cycle}:{73 * cycle + 73}", "--force")
        start_flags = ["--update", f"cycle{cycle - 1}"] if cycle else ["--method", "chi2"]
        print(
            f"cycle {cycle + 1}:",
            measure_command(directory, "decompose", *start_flags, "-o", f"cycle{cycle}"),
            flush=True,
        )


def measure_million_toys(directory: Path) -> None:
    measure_command(directory, "simulate", "--force")
    print(
        "a million toys, chi2:",
        measure_command(directory, "decompose", "--method", "chi2", "--toys", 10**6),
        flush=True,
    )
    print("  aggregate:", measure_command(directory, "aggregate"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=os.path.abspath, help="another nuctl executable to compare with")
    benchmarks = [measure_large_datasets, measure_updates, measure_million_toys]
    if baseline := parser.parse_args().baseline:
        benchmarks = [partial(measure_large_dataset, day_count=3650, baseline=baseline)]
    for benchmark in benchmarks:
        with TemporaryDirectory() as temporary_directory:
            benchmark(Path(temporary_directory))
