"""Bias and coverage with larger samples than the tests can afford.

    python benchmarks/validation.py [paper | tao_like | dayabay_like | methods | regularised]...

The first four take about an hour and a half on one core.
"""

import sys
from pathlib import Path

import numpy as np

import nuctl
from nuctl.spectra.isotopes import MEASURED_ISOTOPE_INDICES

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "independent"))

from toy_scatter import compute_toy_errors
from trials import build_experiment, build_regularised_layouts, run_regularised_trials, run_trials

# The defaults were chosen on seeds below this one.
FIRST_SEED = 10_000
LAYOUTS = {
    "paper": (600, {}),
    "tao_like": (300, {}),
    "dayabay_like": (1000, {"sampling": {"samples": 117, "sample_days": 28}}),
}
GENERATOR_ERRORS = {
    "None": {"burnup": 0.0},
    "1%": {"burnup": 0.01},
    "2%": {"burnup": 0.02},
    "2%, and the rest": {"burnup": 0.02, "cycle": 0.01, "drift": 0.001, "long_lived_products": True},
    "5%, declared": {"burnup": 0.05},
}


def measure_coverage(name: str) -> None:
    """Print one row of the coverage table for each error model, in the layout `name`."""
    trial_count, sections = LAYOUTS[name]
    for label, errors in GENERATOR_ERRORS.items():
        systematics = build_experiment(name).systematics.model_dump()
        if errors["burnup"] == 0.05:
            systematics["fractions_with_burnup"] = {"uncorrelated": 0.05}
        experiment = build_experiment(
            name, long_lived_products="long_lived_products" in errors, systematics=systematics, **sections
        )
        trials = run_trials(experiment, range(FIRST_SEED, FIRST_SEED + trial_count), **errors)
        cells = (
            f"{name}, {trial_count} trials",
            label,
            f"{100 * trials.bin_coverage68.mean():.0f}",
            ", ".join(f"{100 * fraction:.1f}" for fraction in trials.yield_coverage68.mean(axis=0)),
            ", ".join(f"{rms:.2f}" for rms in np.sqrt((trials.pulls**2).mean(axis=0))),
            f"{trials.sigmas[:, 1].mean():.3f}",
            f"{trials.truth_chi2.mean():.2f}",
        )
        print(f"| {' | '.join(cells)} |", flush=True)


def measure_regularised_coverage(trial_count: int = 400) -> None:
    """Print the coverage of the smeared truth, and that of a prediction, for each regularised layout."""
    for name, experiments in build_regularised_layouts().items():
        coverage = 100 * run_regularised_trials(experiments, range(FIRST_SEED, FIRST_SEED + trial_count))
        cells = [f"{column.mean():.1f} ± {column.std() / trial_count**0.5:.1f}" for column in coverage.T]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def compare_methods() -> None:
    """Compare each method with the default direct fit, over all bins of all isotopes."""
    dataset, toy_count = nuctl.simulate(), 200_000
    direct = nuctl.decompose(dataset, method="chi2").spectra
    for method in ("chi2", "cnn", "mcmc"):
        value = nuctl.decompose(dataset, method=method, toys=20_000).spectra.value
        deviation = compute_toy_errors(dataset, toy_count, seed=1, method=method).total / direct.sigma - 1
        print(
            f"{method}: values within {abs((value - direct.value) / direct.sigma).max():.3f} σ; scatter of "
            f"{toy_count:,}: rms {np.sqrt(np.mean(deviation**2)):.2%}, worst {abs(deviation).max():.2%}"
        )
    spectra = nuctl.decompose(nuctl.simulate(noiseless=True), toys=50_000).spectra
    worst = abs(spectra.toy_mean / spectra.truth - 1)[MEASURED_ISOTOPE_INDICES].max()
    print(f"the mean of 50,000 cnn toys: the worst bin is {worst:.3%} from the truth")


if __name__ == "__main__":
    checks = {"methods": compare_methods, "regularised": measure_regularised_coverage}
    for name in sys.argv[1:] or (*LAYOUTS, *checks):
        checks[name]() if name in checks else measure_coverage(name)
