"""The calibration of the yield intervals on held-out targets, and its checks in docs/validation.md.

    python benchmarks/yields_calibration.py DATA DIRECTORY [constants] [targets] [thorium]

`constants` fits the measurements' scatter, their outlier fraction and the prior width between library sets:
once without each target, and once on all three, which gives the constants in nuctl. `targets` fits each
target to its library alone, with the constants of the other two, and scores its measurements. `thorium` does
that for 232Th with nuctl's constants. DATA and DIRECTORY are those of yields_checks.py.
"""

import argparse
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from yields_checks import HIGH_ENERGY_ENTRIES, Study

import nuctl
from nuctl.workflows.yields import Inputs
from nuctl.yields.evaluation import INFORMED
from nuctl.yields.inference.laplace import fit_laplace_approximation
from nuctl.yields.inputs import MULTIPLICITY_FACTOR_BY_COUNT, PROMPT_MULTIPLICITY_WEIGHT, build_evaluation
from nuctl.yields.model.discrepancy import BRIDGE_TERM_NAME, TERM_WIDTHS
from nuctl.yields.model.groups import compute_decades_below_peak
from nuctl.yields.results import folds, scatter
from nuctl.yields.results.validation import compute_scores
from nuctl.yields.validating import CrossValidationPlan

TARGETS = ("U235", "U238", "Pu239")
ABSOLUTE_KINDS = ("independent", "cumulative", "chain")
PROBE_COUNT = 192
DRAW_COUNT = 40  # enough for a coverage over thousands of points, but not for convergence


def load_evaluation(study, target, *, from_files):
    """Return `target` with GEF and JENDL-5 if `from_files`, and else with the built-in model and JEFF-4.0."""
    inputs = study.build_inputs(target)
    prior = nuctl.load(study.get_prior_path(target, from_files=from_files))
    return build_evaluation(prior.pretrained, inputs if from_files else Inputs(measured=inputs.measured))


def exclude_measurements(evaluation):
    """Set the weights to those of an evaluation without measurements."""
    points = evaluation.points
    weights = np.where(evaluation.is_measured, 0, points.weight)
    weights[points.kind == "delayed_neutrons"] = MULTIPLICITY_FACTOR_BY_COUNT[0]
    weights[points.kind == "prompt_neutrons"] = MULTIPLICITY_FACTOR_BY_COUNT[0] * PROMPT_MULTIPLICITY_WEIGHT
    return replace(evaluation, points=points.assign(weight=weights))


def predict_measurements(evaluation):
    """Tabulate the Laplace prediction of each measurement, and two parts of the variance of ln Y."""
    points, density = evaluation.points, evaluation.density
    is_used = evaluation.is_measured & ~points.entry.isin(HIGH_ENERGY_ENTRIES).to_numpy()
    weights = evaluation.point_weights * (~evaluation.is_measured | is_used)
    gaussian, hyperparameters = fit_laplace_approximation(density, weights, evaluation.is_measured)
    centre, rng = gaussian.centre[:, None], np.random.default_rng(0)
    displacements = gaussian.compute_displacement(rng.standard_normal((len(centre), PROBE_COUNT)))
    is_bridge = density.expand_blocks([name == BRIDGE_TERM_NAME for name in density.blocks])[:, None]
    return points.assign(
        predicted=np.exp(density.compute_true_log_values(centre)[:, 0]),
        bridge_variance=density.compute_true_log_values(centre + displacements * is_bridge).var(axis=1),
        other_variance=density.compute_true_log_values(centre + displacements * ~is_bridge).var(axis=1),
        is_outlier=hyperparameters.weight < points.weight,
    )[is_used & points.kind.isin(ABSOLUTE_KINDS)]


def compute_interval_score(rows, bridge_width, measurement_scatter):
    """Return the mean interval score in ln Y of the 68% and 95% intervals of a new measurement."""
    bridge_variance = rows.bridge_variance.astype(float) * (bridge_width / TERM_WIDTHS[BRIDGE_TERM_NAME]) ** 2
    variance = (rows.other_variance + bridge_variance).to_numpy(float).clip(max=4)
    mean, observed = rows.predicted.to_numpy() * np.exp(variance / 2), np.log(rows["yield"].to_numpy())
    predictions = rows.assign(**{"yield": mean, "uncertainty": mean * np.sqrt(np.expm1(variance))})
    with patch.object(scatter, "SCATTER", measurement_scatter):
        intervals = scatter.compute_measurement_intervals(predictions)
    score = 0
    for level in (68, 95):
        low, high = np.log(intervals.filter(like=str(level)).to_numpy().T)
        miss = (low - observed).clip(0) + (observed - high).clip(0)
        score += (1 - level / 100) / 2 * (high - low) + miss
    # The weights keep the rare products, whose errors are large, from dominating the score.
    return np.average(score, weights=0.5 ** compute_decades_below_peak(rows.predicted.to_numpy()))


def fit_constants(fitted_rows, held_out_rows):
    """Count the outliers of the complete fits, and minimise the interval score of the library-only fits."""

    def compute_cost(log_values):
        bridge_width, *scatter_values = np.exp(log_values)
        return compute_interval_score(
            held_out_rows, bridge_width, scatter.MeasurementScatter(*scatter_values)
        )

    initial_values = np.log([TERM_WIDTHS[BRIDGE_TERM_NAME], *scatter.SCATTER])
    values = np.exp(minimize(compute_cost, initial_values, method="L-BFGS-B").x)
    decades = compute_decades_below_peak(fitted_rows.predicted.to_numpy())
    return {
        **dict(zip([BRIDGE_TERM_NAME, *scatter.SCATTER._fields], values, strict=True)),
        "outlier fraction": fitted_rows.is_outlier.sum() / (1 + decades).sum(),
    }


def get_constants(study):
    """Return the constants with one column per excluded target, and the column "none"."""
    path = study.directory / "constants.csv"
    if not path.exists():
        fitted, held_out = [], []
        for target, from_files in product(TARGETS, (True, False)):
            evaluation = load_evaluation(study, target, from_files=from_files)
            held_out.append(predict_measurements(exclude_measurements(evaluation)).assign(target=target))
            if from_files:
                fitted.append(predict_measurements(evaluation).assign(target=target))
        tables = pd.concat(fitted), pd.concat(held_out)
        constants = {
            excluded: fit_constants(*(rows[rows.target != excluded] for rows in tables))
            for excluded in (*TARGETS, "none")
        }
        pd.DataFrame(constants).to_csv(path)
    return pd.read_csv(path, index_col=0)


def print_constants(study):
    print(get_constants(study).round(3).rename_axis(columns="excluded target").to_string())


def score_library_fit(evaluation, name):
    """Fit `evaluation` without its measurements, and print their scores."""
    masks = {name: evaluation.is_measured}
    plan = CrossValidationPlan(exclude_measurements(evaluation), masks, [INFORMED], DRAW_COUNT, seed=0)
    rows = plan.merge_results([plan.run_fit(0)]).rows.query("method != 'model'")
    nuctl_rows = rows[rows.method == INFORMED]
    relative_uncertainty = nuctl_rows.predicted_uncertainty / nuctl_rows.predicted
    print(f"\n{name}: median uncertainty {relative_uncertainty.median():.3f}")
    for group_columns in (["fold"], ["neutrons"]):
        print(compute_scores(rows, group_columns).round(3).to_string(index=False), flush=True)


def score_targets(study):
    for from_files, target in product((True, False), TARGETS):
        constants = get_constants(study)[target]
        measurement_scatter = scatter.MeasurementScatter(*constants[list(scatter.SCATTER._fields)])
        with ExitStack() as stack:
            stack.enter_context(patch.dict(TERM_WIDTHS, constants[[BRIDGE_TERM_NAME]].to_dict()))
            stack.enter_context(patch.object(scatter, "SCATTER", measurement_scatter))
            stack.enter_context(patch.object(folds, "OUTLIER_FRACTION", constants["outlier fraction"]))
            name = f"{target}, {'GEF and JENDL-5' if from_files else 'built-in'}"
            score_library_fit(load_evaluation(study, target, from_files=from_files), name)


def score_thorium(study):
    prior = nuctl.load(study.get_prior_path("Th232", from_files=False))
    inputs = Inputs(measured=[study.data / "exfor/other_entries.tar.gz"])
    score_library_fit(build_evaluation(prior.pretrained, inputs), "Th232, built-in")
    table = study.get_posterior("Th232", from_files=False).predict([2, 4, 8, 14, 20]).sums_table
    table = table.query("kind == 'mass' and number in (91, 99, 115, 140)")
    print(table.assign(relative=table.uncertainty / table["yield"]).to_string(index=False))


if __name__ == "__main__":
    steps = {"constants": print_constants, "targets": score_targets, "thorium": score_thorium}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("steps", nargs="*", help=f"of {', '.join(steps)}; all by default")
    parser.add_argument("--cores", type=int)
    arguments = parser.parse_args()
    for step in arguments.steps or steps:
        steps[step](Study(arguments.data, arguments.directory, arguments.cores))
