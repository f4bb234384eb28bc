"""The figures of the analyses in docs/validation.md.

    python benchmarks/analyses.py [joint] [hypotheses] [forecasts] [monitor] [refuelling] [slurm]

Without a name it does all but `slurm`, which starts a SLURM on this machine and runs a million toys on it.
"""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from measure import EXAMPLES, measure_command
from scipy.stats import chi2, kstest

import nuctl
from nuctl.analyses.hypotheses_result import HYPOTHESIS_NAMES

for name in ("analyses", "independent", "jobs/importable"):
    sys.path.insert(0, str(EXAMPLES.parent / "tests" / name))
import repeated_trials  # noqa: E402
from toy_scatter import compute_toy_errors  # noqa: E402


def format_percentage(outcomes) -> str:
    return f"{100 * np.mean(outcomes):.1f} ± {100 * np.std(outcomes) / np.sqrt(len(outcomes)):.1f}%"


def check_joint_coverage() -> None:
    bins, yields, chi2_increase, dof = repeated_trials.measure_joint_coverage(range(1000)).T
    print(f"joint bands cover {format_percentage(bins)} of bins and {format_percentage(yields)} of yields")
    print(f"compatibility below p = 0.05: {format_percentage(chi2.sf(chi2_increase, dof) < 0.05)}")


def check_null_p_values() -> None:
    trial_count = 500
    for protons, names in ((1e29, HYPOTHESIS_NAMES), (2e26, ["deficit-equal", "bump-equal"])):
        for name in names:
            first_seed = trial_count * HYPOTHESIS_NAMES.index(name)
            p_values = repeated_trials.compute_null_p_values(
                name, range(first_seed, first_seed + trial_count), protons
            )
            # 99 toys give p-values in steps of 0.01, which are spread over their step for the test.
            uniformity_p_value = kstest(
                p_values - 0.01 * np.random.default_rng(0).random(trial_count), "uniform"
            ).pvalue
            print(
                f"{protons:g} protons, {name}: p <= 0.05 in {format_percentage(p_values <= 0.05)}, "
                f"KS p = {uniformity_p_value:.2f}",
                flush=True,
            )


def check_forecasts() -> None:
    toy_count = 20_000
    print(f"the scatter of {toy_count:,} toys is known to {(2 * toy_count) ** -0.5:.2%}")
    for design in (None, EXAMPLES / "dayabay_like.toml", EXAMPLES / "tao_like.toml"):
        errors = compute_toy_errors(nuctl.simulate(design, noiseless=True), toy_count)
        deviation = nuctl.forecast(design).spectra.sigma / errors.total - 1
        print(
            f"{design.stem if design else 'paper'}: forecast against scatter in {deviation.size} bins: "
            f"rms {np.sqrt(np.mean(deviation**2)):.2%}, worst {abs(deviation).max():.2%}; "
            f"the product part adds up to {(errors.total / errors.scatter - 1).max():.1%}",
            flush=True,
        )


def check_monitoring() -> None:
    """Print the coverage and the alarm rates for true declarations."""
    for protons, period_count, period_days, bin_count, trial_count in (
        (1e27, 16, 30, 8, 5000),
        (1e27, 60, 1, 4, 1000),
        (1e29, 16, 30, 8, 1000),
    ):
        experiment = repeated_trials.build_monitoring_experiment(
            protons, period_count, binning={"bins": bin_count}, sample_days=period_days
        )
        trials = list(
            repeated_trials.run_monitoring_trials(experiment, range(trial_count), period_days=period_days)
        )
        is_covered = np.array([abs(result.value - truth) < result.sigma for result, truth in trials])
        has_value = np.isfinite([result.value for result, _ in trials])
        power_coverage, f239_coverage = (is_covered.sum(axis=2) / has_value.sum(axis=2).clip(min=1)).T
        p_values = np.array([result.p_value for result, _ in trials])
        print(
            f"{protons:g} protons, {period_count} × {period_days} days: "
            f"power covered {format_percentage(power_coverage)}, f239 {format_percentage(f239_coverage)}; "
            f"alarms at 1%: {format_percentage(p_values <= 0.01)}, "
            f"at 5%: {format_percentage(p_values <= 0.05)}; "
            f"alarms at 1% in each 1000 trials: {(p_values <= 0.01).reshape(-1, 1000).sum(axis=1)}",
            flush=True,
        )


def check_refuelling_detection() -> None:
    """Print the alarm rate for fresh fuel on day 300 of a cycle, with 90 days of data after it."""
    no_normalization_errors = {
        name: {"correlated": 0, "uncorrelated": 0} for name in ("efficiency", "protons", "power")
    }
    after_refuelling = {"samples": 3, "days_into_cycle": 300}
    cases = {
        "monitored since day 0": ({"samples": 13}, {"refuelling_day": 300}),
        "monitored only afterwards": (after_refuelling, {"refuelling_day": 0}),
        "the same, with no error of normalisation": (
            after_refuelling | {"systematics": no_normalization_errors},
            {"refuelling_day": 0, "rate_error": 0},
        ),
    }
    for name, (layout, options) in cases.items():
        for protons in (3e26, 1e27, 3e27, 1e28, 3e28, 1e29):
            experiment = repeated_trials.build_monitoring_experiment(
                protons, binning={"edges_mev": [2, 3, 4, 5, 8]}, **layout
            )
            events_per_day = nuctl.simulate(experiment, noiseless=True).counts[-3:].sum() / 90
            alarms = [
                result.alarm
                for result, _ in repeated_trials.run_monitoring_trials(experiment, range(100), **options)
            ]
            print(
                f"{name}: {events_per_day:.0f} events a day: detected in {format_percentage(alarms)}",
                flush=True,
            )


def run_toys_on_slurm() -> None:
    from one_machine_slurm import get_unavailable_reason, run_slurm_cluster

    if reason := get_unavailable_reason():
        sys.exit(reason)
    os.environ["PYTHONPATH"] = str(EXAMPLES.parent / "tests/jobs/loopback_only")

    f239 = np.linspace(0.23, 0.36, 20)
    table = {"f235": 0.925 - 1.19 * f239, "f238": 0.075 + 0 * f239, "f239": f239, "f241": 0.19 * f239}
    dataset = nuctl.import_table(table | {"yield": 6.4 - 1.9 * f239}, covariances=[1e-4 * np.eye(20) + 0.005])
    with TemporaryDirectory() as temporary_directory, run_slurm_cluster():
        dataset.save((directory := Path(temporary_directory)) / "dataset.h5")
        cluster_flags = "--cluster slurm --partition main --host 127.0.0.1 --jobs 2 --cores 1"
        print(
            measure_command(
                directory, *f"hypotheses --only deficit-Pu239 --toys 1000000 {cluster_flags}".split()
            )
        )
        result = nuctl.load(directory / "hypotheses.h5")
    print(result)
    for level in (4, 9, 16):
        probability = result.tail_probabilities[0, result.levels == level][0]
        print(f"above {level}: {probability:.4g}, expected {chi2.sf(level, 1):.4g}")


if __name__ == "__main__":
    benchmarks = {
        "joint": check_joint_coverage,
        "hypotheses": check_null_p_values,
        "forecasts": check_forecasts,
        "monitor": check_monitoring,
        "refuelling": check_refuelling_detection,
        "slurm": run_toys_on_slurm,
    }
    for name in sys.argv[1:] or list(benchmarks)[:-1]:
        benchmarks[name]()
