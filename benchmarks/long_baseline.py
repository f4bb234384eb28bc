"""The bias and the coverage of `decompose` at 52.5 km, where the mixing parameters are not linear.

Usage: python benchmarks/long_baseline.py [TRIALS]
"""

import sys
from dataclasses import replace

import numpy as np

import nuctl
from nuctl.reactor.oscillation_settings import UNCERTAIN_PARAMETERS

SETTINGS = {
    "sampling": {"samples": 78, "sample_days": 28},
    "binning": {"low_mev": 1.1, "high_mev": 7.1, "bins": 120},
    "response": {"resolution": [0, 0.03, 0]},
    "reactors": [{"power_gw": 26.6, "uranium_tonnes": 700}],
    "detectors": [{"baselines_m": [52500], "protons": 1.44e33, "efficiency": 0.82}],
}
EXPERIMENT = nuctl.Experiment(**SETTINGS)


def fit_total(dataset: nuctl.Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Return the fitted less the true total spectrum, and its covariance."""
    bands = nuctl.decompose(dataset, method="chi2", toys=100)
    return bands.total.value - bands.overview.mean_fractions @ dataset.truth.spectra, bands.total.covariance


def print_bias() -> None:
    """Fit noiseless counts in which one parameter is off by one standard deviation."""
    nominal = nuctl.simulate(EXPERIMENT, noiseless=True)
    for name, error in zip(UNCERTAIN_PARAMETERS, EXPERIMENT.systematics.oscillation, strict=True):
        for sign in (-1, 1):
            mixing = EXPERIMENT.oscillation.scale_values({name: 1 + sign * error})
            shifted = nuctl.simulate(nuctl.Experiment(**SETTINGS, oscillation=mixing), noiseless=True)
            data = replace(nominal.data, iter_slices=shifted.data.iter_slices)
            bias, covariance = fit_total(replace(nominal, data=data))
            print(f"{name} {sign:+d}σ: bias χ² = {bias @ np.linalg.solve(covariance, bias):.2f}")


def print_coverage(trial_count: int) -> None:
    """Fit simulations in which the counts, the priors and all systematics are thrown."""
    experiment = nuctl.Experiment(**SETTINGS, truth={"draw_from_priors": True})
    coverages, chi2_values = [], []
    for seed in range(trial_count):
        deviation, covariance = fit_total(nuctl.simulate(experiment, seed=seed))
        coverages.append(np.mean(deviation**2 < np.diag(covariance)))
        chi2_values.append(deviation @ np.linalg.solve(covariance, deviation))
    for label, values in (
        ("coverage of ±1σ (%)", 100 * np.array(coverages)),
        ("χ² of 120 bins", chi2_values),
    ):
        print(f"{label}: {np.mean(values):.1f} ± {np.std(values) / np.sqrt(trial_count):.1f}")
    print(f"largest χ²: {max(chi2_values):.0f}")


if __name__ == "__main__":
    print_bias()
    print_coverage(int(sys.argv[1]) if sys.argv[1:] else 200)
