"""The cost of a toy, beside iminuit, a fit in JAX and another installation of nuctl. About four minutes.

With `--paper`, it times the paper's preset beside Keras's own `fit` instead, in about one minute.
"""

import argparse
import os
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import peers
from measure import measure_command
from threadpoolctl import threadpool_info

from nuctl import decompose, load
from nuctl.decomposition.options import ResolvedFitOptions
from nuctl.decomposition.problem_builder import build_problem
from nuctl.decomposition.run import Run

# Settings, and the toys to time.
EXPERIMENTS = {
    "The paper's": ("", 200_000),
    "73 samples, 12 bins": ("[sampling]\nsamples = 73\n[binning]\nbins = 12", 200_000),
    "Few counts: 400 m": ("[[detectors]]\nbaselines_m = [400]", 30_000),
    "2000 samples, 60 bins": ("[sampling]\nsamples = 2000\nsample_days = 3\n[binning]\nbins = 60", 8000),
}
METHODS = ("cnn", "chi2")
STARTUP_TOY_COUNT = 128  # a run of this size measures the start-up
BASELINE_TOY_FRACTION = 1 / 3  # installations are compared without start-up, so their counts may differ


def build_run(directory: Path, **options: str) -> Run:
    return Run.from_problem(
        build_problem([load(directory / "dataset.h5")], ResolvedFitOptions(method="chi2", **options))
    )


def time_toys_in_memory(run: Run, toy_count: int) -> float:
    """Return the CPU seconds per toy for generating and fitting alone, as the JAX peer is timed."""
    run.compute_toys(range(2))
    start_s = time.process_time()
    for first_toy in range(0, toy_count, 1024):
        run.compute_toys(range(first_toy, first_toy + 1024))
    return (time.process_time() - start_s) / (first_toy + 1024)


def measure_cpu_seconds(directory: Path, method: str, toy_count: int, executable: Path | None) -> float:
    """Return the CPU time of a whole `decompose` on one core."""
    flags = ["--method", method, "--toys", toy_count, "--cores", 1, "-o", f"{method}{toy_count}"]
    return measure_command(directory, "decompose", *flags, executable=executable).cpu_s


def time_toys(settings: str, method: str, toy_count: int, executable: Path | None) -> tuple[float, float]:
    """Return the CPU seconds per toy of a whole `decompose`, with and without its start-up."""
    with TemporaryDirectory() as temporary_directory:
        simulate(directory := Path(temporary_directory), settings, executable)
        startup_s = measure_cpu_seconds(directory, method, STARTUP_TOY_COUNT, executable)
        total_s = measure_cpu_seconds(directory, method, STARTUP_TOY_COUNT + toy_count, executable)
    return total_s / (STARTUP_TOY_COUNT + toy_count), (total_s - startup_s) / toy_count


def simulate(directory: Path, settings: str = "", executable: Path | None = None) -> None:
    directory.joinpath("e.toml").write_text(settings)
    measure_command(directory, "simulate", "-c", "e.toml", executable=executable)


def compare_with_peers(directory: Path, settings: str, toy_count: int, baseline: Path | None) -> list[str]:
    """Return the cells of one row of the table."""
    simulate(directory, settings)
    run = build_run(directory)
    minuit_s = peers.time_minuit(run.solver)
    cells = [f"{toy_count:,}", f"{1e3 * minuit_s:.1f} ms"]
    for method in METHODS:
        whole_s, marginal_s = time_toys(settings, method, toy_count, None)
        cells.append(f"{1e3 * whole_s:.3f} ms, {minuit_s / whole_s:.0f}×")
        if baseline:
            _, baseline_s = time_toys(settings, method, round(BASELINE_TOY_FRACTION * toy_count), baseline)
            cells[-1] += (
                f" (without start-up {1e3 * marginal_s:.3f} ms, "
                f"baseline {1e3 * baseline_s:.3f} ms: {baseline_s / marginal_s:.2f}×)"
            )
    jax_s, in_memory_s = peers.time_jax(run.solver), time_toys_in_memory(run, toy_count // 10)
    return [*cells, f"{1e3 * jax_s:.3f} ms", f"{1e3 * in_memory_s:.3f} ms, {jax_s / in_memory_s:.1f}×"]


def time_default_fit(directory: Path) -> None:
    """Print the CPU time of the default direct fit. `validation.py methods` checks its errors."""
    dataset, start_seconds, repeat_count = load(directory / "dataset.h5"), time.process_time(), 10
    for seed in range(repeat_count):
        decompose(dataset, method="chi2", seed=seed)
    print(f"the fit and 1000 toys: {(time.process_time() - start_seconds) / repeat_count:.2f} s")


def time_paper_preset(directory: Path) -> None:
    paper_s = (
        measure_command(directory, "decompose", "--preset", "paper", "--toys", 256, "-o", "paper").cpu_s / 256
    )
    keras_s = peers.time_keras(build_run(directory, preset="paper").solver)
    print(f"paper: {paper_s:.3f} s a toy; Keras {keras_s:.0f} s: {keras_s / paper_s:.0f}×")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=os.path.abspath, help="another nuctl executable to compare with")
    parser.add_argument("--paper", action="store_true", help="time only the paper's preset")
    parser.add_argument("--rows", type=int, help="time only this many experiments")
    parser.add_argument("--scale", type=float, default=1, help="multiply the numbers of toys by this")
    options = parser.parse_args()
    print("BLAS kernels:", *{library.get("architecture") for library in threadpool_info()} - {None})
    with TemporaryDirectory() as temporary_directory:
        simulate(directory := Path(temporary_directory))
        if options.paper:
            time_paper_preset(directory)
            return
        time_default_fit(directory)
    print("| Experiment | Toys | iminuit | cnn | chi2 | JAX | chi2 in memory |")
    for name, (settings, toy_count) in list(EXPERIMENTS.items())[: options.rows]:
        with TemporaryDirectory() as temporary_directory:
            scaled_count = round(options.scale * toy_count)
            cells = compare_with_peers(Path(temporary_directory), settings, scaled_count, options.baseline)
        print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
