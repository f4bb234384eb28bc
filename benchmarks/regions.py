"""Feldman-Cousins toys: their speed against iminuit, their coverage, and their rare tails.

    python benchmarks/regions.py [prospect | counts | coverage | tails]... [--quick]

`prospect` needs ../shared. It and `counts` take about a minute each, and the others about four minutes.
`--quick` only checks that the script runs.
"""

import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from iminuit import Minuit
from measure import EXAMPLES

import nuctl
from nuctl.arrays import Array
from nuctl.inference.feldman_cousins import TOYS_PER_ITEM, Campaign
from nuctl.inference.likelihood import invert_information
from nuctl.inference.newton import compute_newton_step
from nuctl.threads import limit_blas_threads

sys.path.insert(0, str(EXAMPLES.parent / "tests" / "independent"))

from independent_generator import IndependentGenerator
from region_trials import TRUE_VALUES, prepare_campaign, run_region_trials
from trials import build_experiment, generate_dataset

IS_QUICK = "--quick" in sys.argv
PROSPECT_DIRECTORY = EXAMPLES.parents[1] / "shared" / "data" / "oscillation" / "prospect2020"
START_COUNT = 30
MAX_NEWTON_STEPS = 20
PEER_TOY_COUNT = 3 if IS_QUICK else 100
TABLE_SIZE = 600  # values of Δm²41 at which the peer's prediction is tabulated
FIRST_SEED = 10_000  # no default was chosen on a later seed

type Objective = Callable[[float, float], float]  # χ² of sin²2θ14 and ln Δm²41


def measure_cpu[Result](function: Callable[..., Result], *arguments: Any) -> tuple[Result, float]:
    """Return the result of a call and its CPU seconds."""
    start_s = time.process_time()
    return function(*arguments), time.process_time() - start_s


def build_axes(
    splittings_ev2: tuple[float, float, int], angles: tuple[float, float, int]
) -> dict[str, Array]:
    axes = {"dm2_41_ev2": np.geomspace(*splittings_ev2), "sin2_2theta14": np.geomspace(*angles)}
    return {name: values[:: 5 if IS_QUICK else 1] for name, values in axes.items()}


def tabulate_prediction(predict: Callable[[dict[str, float]], Array], axes: dict[str, Array]) -> Callable:
    """Return a fast form of `predict`, which is linear in sin²2θ14 at short baselines."""
    log_splittings = np.linspace(*np.log(axes["dm2_41_ev2"][[0, -1]]), TABLE_SIZE)
    null = predict({"sin2_2theta14": 0})
    slopes = [
        2 * (predict({"sin2_2theta14": 0.5, "dm2_41_ev2": value}) - null) for value in np.exp(log_splittings)
    ]
    start, step = float(log_splittings[0]), float(log_splittings[1] - log_splittings[0])

    def interpolate_prediction(angle: float, log_splitting: float) -> Array:
        position = (log_splitting - start) / step
        index = min(int(position), TABLE_SIZE - 2)
        weight = angle * (position - index)
        return null + (angle - weight) * slopes[index] + weight * slopes[index + 1]

    return interpolate_prediction


def fit_with_minuit(objective: Objective, axes: dict[str, Array]) -> float:
    """Return the null's Δχ², from START_COUNT fits that start evenly along ln Δm²41."""
    limits, minima = np.log(axes["dm2_41_ev2"][[0, -1]]), []
    for log_splitting in np.linspace(*limits, 2 * START_COUNT + 1)[1::2]:
        minuit = Minuit(objective, 0.05, log_splitting)
        minuit.limits, minuit.errors = [(0, axes["sin2_2theta14"][-1]), limits], [0.02, 0.05]
        minuit.strategy = 0
        minima.append(minuit.migrad(iterate=1).fval)
    return objective(0, limits[0]) - min(minima)


def scan_toys(campaign: Campaign, point_index: int, toy_count: int, first_toy: int = 0) -> Array:
    """Generate and scan plain toys at one point, and return their Δχ²."""
    starts = range(first_toy, first_toy + toy_count, TOYS_PER_ITEM)
    blocks = (campaign.generate_toys(point_index, range(start, start + TOYS_PER_ITEM)) for start in starts)
    return np.concatenate([campaign.surface.compute_delta_chi2(values, point_index) for values in blocks])


def compare_with_minuit(
    campaign: Campaign, axes: dict[str, Array], build_objective: Callable[[Array], Objective]
) -> None:
    """Print the cost and the quality of both global fits, on the same toys of the null."""
    delta_chi2, seconds = measure_cpu(scan_toys, campaign, campaign.grid_size, 20_000)
    toys = campaign.generate_toys(campaign.grid_size, range(PEER_TOY_COUNT)).astype(float)
    peer_delta_chi2, peer_seconds = measure_cpu(
        lambda: np.array([fit_with_minuit(build_objective(values), axes) for values in toys])
    )
    toy_seconds, peer_toy_seconds = seconds / len(delta_chi2), peer_seconds / PEER_TOY_COUNT
    print(f"  nuctl, generation included: {1e6 * toy_seconds:.0f} µs per toy")
    ratio = peer_toy_seconds / toy_seconds
    print(
        f"  iminuit, {START_COUNT} starts: {1e3 * peer_toy_seconds:.0f} ms per toy, {ratio:.0f} times as much"
    )
    both = np.array([delta_chi2[:PEER_TOY_COUNT], peer_delta_chi2])
    for name, excess in zip(("nuctl", "iminuit"), both.max(axis=0) - both, strict=True):
        print(
            f"  {name} above the lower minimum: mean {excess.mean():.3f}, largest {excess.max():.2f}, "
            f"by more than 0.1 in {np.mean(excess > 0.1):.0%} of {PEER_TOY_COUNT} toys"
        )


def benchmark_prospect() -> None:
    """Time a toy and the whole contour on PROSPECT's 47 × 47 grid."""
    dataset = nuctl.import_release(EXAMPLES / "prospect2020.toml", directory=PROSPECT_DIRECTORY)
    axes = build_axes((0.1, 20, 47), (0.005, 1, 47))
    (fit, _, campaign), setup_seconds = measure_cpu(prepare_campaign, dataset, axes)
    data, mixing = dataset.data, fit.model.data.mixings[0]
    predict = tabulate_prediction(lambda theta: data.compute_expected(mixing.replace_values(theta)), axes)

    def build_objective(values: Array) -> Objective:
        counts = data.counts + np.linalg.solve(data.whitening, values).reshape(data.counts.shape)
        totals = counts.sum(axis=0)

        def compute_chi2(angle: float, log_splitting: float) -> float:
            expected = predict(angle, log_splitting)
            residuals = data.whitening @ (counts - expected * (totals / expected.sum(axis=0))).ravel()
            return residuals @ residuals

        return compute_chi2

    print(f"PROSPECT: fit, scan and set-up {setup_seconds:.1f} s")
    compare_with_minuit(campaign, axes, build_objective)
    toys, seconds = measure_cpu(campaign.compute_items, range(campaign.round_size))
    region = campaign.build_region(toys)
    print(f"  null: p = {region.null_p_value:.3f} ± {region.null_p_error:.3f}")
    # The uniform campaign has the same random numbers, so a difference is due to the allocation alone.
    tested = campaign.tested_points[:-1]
    statistics, uniform_seconds = measure_cpu(lambda: [scan_toys(campaign, i, TOYS_PER_ITEM) for i in tested])
    uniform_seconds *= campaign.grid_size / len(tested)
    exceedance_counts = (np.array(statistics) >= campaign.delta_chi2[tested, None]).sum(axis=1)
    is_inside = (exceedance_counts + 1) / (TOYS_PER_ITEM + 1) > 0.05
    print(
        f"  contour: {len(toys.item):,} toys in {seconds:.1f} s; {TOYS_PER_ITEM} at every point: "
        f"{TOYS_PER_ITEM * campaign.grid_size:,} in {uniform_seconds:.1f} s "
        f"(ratio {seconds / uniform_seconds:.2f}); "
        f"{np.count_nonzero(is_inside != (region.margin[tested] > 0))} points are classified differently"
    )


def import_null_dataset(seed: int, protons_factor: float = 1) -> nuctl.Dataset:
    """Return one independent experiment of examples/short_baseline.toml, with its size scaled."""
    settings = build_experiment("short_baseline").model_dump()
    for detector in settings["detectors"]:
        detector["protons"] *= protons_factor
    settings["backgrounds"][0]["events_per_day"] = [10 * protons_factor] * 3
    generator = IndependentGenerator(settings, burnup=0.02, cycle=0.01, drift=0.001)
    return generate_dataset(nuctl.Experiment(**settings), generator, seed)[0]


def benchmark_counts() -> None:
    """Time a toy of Poisson counts with free spectra. The peer fits the linear parameters by Newton steps."""
    # The steps and the interpolation are those of the default axes, but the ranges are smaller.
    splittings_ev2 = np.linspace(0.05, 1.6, 8 if IS_QUICK else 75)
    axes = {"dm2_41_ev2": splittings_ev2, "sin2_2theta14": np.geomspace(0.003, 0.3, 13)}
    dataset = import_null_dataset(FIRST_SEED)
    (fit, points, campaign), setup_seconds = measure_cpu(prepare_campaign, dataset, axes, tuple(axes))
    null, count = points.expand_point(-1), campaign.poisson_count
    covariance = compute_newton_step(null.likelihood, null.parameters).covariance
    unit_points = np.eye(len(covariance) + 1)[:, 1:]

    def compute_design(theta: dict[str, float]) -> Array:
        """Return the expected values at 0 and their Jacobian, as [1 + parameter, value]."""
        expected = fit.profile.model.build_likelihood(theta).compute_expected(unit_points)
        design = np.hstack([values.reshape(len(values), -1) for values in expected])
        return np.vstack([design[0], design[1:] - design[0]])

    null_design, spectrum_rows = compute_design({"sin2_2theta14": 0}), slice(1, 1 + fit.model.spectra.size)
    predict = tabulate_prediction(lambda theta: compute_design(theta)[spectrum_rows, :count].copy(), axes)

    def build_objective(values: Array) -> Objective:
        observed = np.hstack([term_values.ravel() for term_values in null.convert_to_terms(values[None])])
        counts, design, parameters = observed[:count], null_design.copy(), null.parameters.copy()

        def compute_chi2(angle: float, log_splitting: float) -> float:
            design[spectrum_rows, :count], decrease = predict(angle, log_splitting), np.inf
            for _ in range(MAX_NEWTON_STEPS):
                expected = design[0] + parameters @ design[1:]
                residuals = expected - observed
                residuals[:count] /= expected[:count]
                gradient = design[1:] @ residuals
                if gradient @ covariance @ gradient > max(0.3 * decrease, 1e-4):  # the Hessian is stale
                    weights = np.pad(1 / expected[:count], (0, len(expected) - count), constant_values=1)
                    covariance[:] = invert_information(design[1:] * weights @ design[1:].T)
                step = covariance @ gradient
                parameters[:], decrease = parameters - step, step @ gradient
                if decrease < 1e-4:
                    break
            deviance = 2 * (expected[:count] - counts + counts * np.log(counts / expected[:count])).sum()
            return deviance + residuals[count:] @ residuals[count:] - decrease

        return compute_chi2

    print(f"{count} counts, {len(covariance)} linear parameters: fit, scan and set-up {setup_seconds:.1f} s")
    compare_with_minuit(campaign, axes, build_objective)


def measure_coverage() -> None:
    """Print the fraction of independent experiments whose 95% region contains the truth."""
    group_count, group_size = (1, 10) if IS_QUICK else (4, 500)
    for truth_index, name in enumerate(TRUE_VALUES):
        seeds = FIRST_SEED * (1 + truth_index) + np.arange(group_count * group_size).reshape(group_count, -1)
        p_values, delta_chi2 = np.hstack([run_region_trials(name, group.tolist()) for group in seeds])
        print(
            f"{name}: Feldman-Cousins {np.mean(p_values > 0.05):.1%}, Wilks {np.mean(delta_chi2 < 5.99):.1%} "
            f"of {seeds.size} experiments",
            flush=True,
        )


def measure_tails() -> None:
    """Compare the null's weighted p-value with plain toys near 1e-4, and its error with its scatter."""
    axes, seed_count = build_axes((0.05, 1.6, 21), (0.005, 1, 12)), 2 if IS_QUICK else 6
    for label, protons_factor in (("dense", 1), ("sparse", 0.02)):
        *_, campaign = prepare_campaign(import_null_dataset(FIRST_SEED + 2, protons_factor), axes)
        plain = scan_toys(campaign, campaign.grid_size, 20_000 if IS_QUICK else 1_000_000, first_toy=10**9)
        for threshold in (np.quantile(plain, 1 - 1e-4), 41.0):
            null_only = replace(
                campaign,
                delta_chi2=np.append(campaign.delta_chi2[:-1], threshold),
                tested_points=campaign.tested_points[-1:],
                means=campaign.means[-1:],
            )
            campaigns = (replace(null_only, seed=seed) for seed in range(seed_count))
            regions = [each.build_region(each.compute_items(range(each.round_size))) for each in campaigns]
            p_values, errors = np.transpose(
                [(region.null_p_value, region.null_p_error) for region in regions]
            )
            print(
                f"{label}, Δχ² = {threshold:.1f}: p = {p_values.mean():.3g}, largest stated error "
                f"{(errors / p_values).max():.1%}, mean {errors.mean() / p_values.mean():.1%}, scatter "
                f"{p_values.std(ddof=1) / p_values.mean():.1%} over {seed_count} seeds; "
                f"{np.count_nonzero(plain >= threshold)} of {len(plain):,} plain toys",
                flush=True,
            )


if __name__ == "__main__":
    sections = {
        "prospect": benchmark_prospect,
        "counts": benchmark_counts,
        "coverage": measure_coverage,
        "tails": measure_tails,
    }
    for section_name in [word for word in sys.argv[1:] if word != "--quick"] or ["prospect", "counts"]:
        limit_blas_threads(sections[section_name])()
