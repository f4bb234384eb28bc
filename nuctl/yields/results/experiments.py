"""Fit diagnostics by experiment: normalisation, noise, pulls and outliers."""

import numpy as np
import pandas as pd

from nuctl.arrays import Array
from nuctl.yields.evaluation import Evaluation
from nuctl.yields.inference.density import Hyperparameters
from nuctl.yields.inference.error_model import EXPERIMENT_NOISE_SOURCE, NORMALISATION_SOURCE, split_by_source
from nuctl.yields.inference.points import ObservationOperator

# Thresholds for flagging an experiment as suspect.
SUSPECT_OUTLIER_COUNT, SUSPECT_OUTLIER_FRACTION = 3, 0.2
SUSPECT_NORMALISATION_OFFSET = 0.1
SUSPECT_NOISE_FACTOR = 5
CUMULATIVE_MATCH_TOLERANCE = 0.4  # of ln Y


def build_report_tables(
    evaluation: Evaluation, hyperparameters: Hyperparameters, yields: Array, offsets: Array
) -> dict[str, pd.DataFrame]:
    """Build the tables of a `FitReport` from the mean `yields` [knot, state] and `offsets` [draw, offset]."""
    density, points = evaluation.density, evaluation.points
    error_model = density.error_model
    true_log_values = evaluation.observation_operator.compute_log_values(yields.ravel())
    reported_log_values = true_log_values + density.offset_design.matrix @ offsets.mean(axis=0)
    residuals = error_model.compute_residuals(reported_log_values[:, None])[:, 0]
    fitted_yields, noise = np.exp(true_log_values), error_model.compute_noise(hyperparameters.noise)
    fitted_columns = {
        "yield": fitted_yields,
        "noise": noise if error_model.is_logarithmic else noise / fitted_yields,
        "pull": residuals / np.sqrt(error_model.compute_variance(hyperparameters.noise)),
        "discount": np.where(points.weight > 0, hyperparameters.weight / points.weight.clip(1e-30), 1),
    }

    entries = pd.Index(sorted(set(points.entry[evaluation.is_measured])), dtype=object)
    normalisations = np.exp(
        split_by_source(error_model.offsets, offsets).get(NORMALISATION_SOURCE, pd.DataFrame())
    )
    noise_by_source = split_by_source(error_model.scales, np.exp(hyperparameters.noise)[None])
    experiment_columns = {
        "normalisation": normalisations.mean(),
        "normalisation_uncertainty": normalisations.std(),
        "noise_factor": noise_by_source.pop(EXPERIMENT_NOISE_SOURCE, pd.DataFrame()).mean(),
    }
    experiments = pd.DataFrame(
        {name: column.reindex(entries) for name, column in experiment_columns.items()}, dtype=float
    )
    remarks = _build_remarks(evaluation, yields, fitted_columns["discount"] < 1, experiments)

    block_sizes = [size for size, _ in density.blocks.values()]
    noise_rows = [(name, table.iloc[0, 0]) for name, table in noise_by_source.items() if table.size]
    return {
        "fitted": pd.DataFrame(fitted_columns),
        "experiment": experiments.assign(remark=remarks).reset_index(names="entry"),
        "width": pd.DataFrame(
            {"block": list(density.blocks), "parameters": block_sizes, "value": hyperparameters.widths}
        ),
        "noise": pd.DataFrame(noise_rows, columns=["parameter", "value"]),
    }


def _build_remarks(
    evaluation: Evaluation, yields: Array, is_outlier: Array, experiments: pd.DataFrame
) -> Array:
    """Return the first reason for which each row of `experiments` is suspect, or ''."""
    points, is_implausible = evaluation.points, evaluation.is_implausible
    is_miscoded = is_implausible & (points.kind == "independent").to_numpy()
    if is_miscoded.any():
        recoded_points = points[is_miscoded].assign(kind="cumulative")
        operator = ObservationOperator.from_points(
            recoded_points, evaluation.conversion, evaluation.target, evaluation.knots_mev
        )
        residuals = operator.compute_log_values(yields.ravel()) - np.log(recoded_points["yield"])
        is_miscoded[is_miscoded] = abs(residuals) < CUMULATIVE_MATCH_TOLERANCE
    flags = pd.DataFrame(
        {"total": True, "miscoded": is_miscoded, "implausible": is_implausible, "outlier": is_outlier}
    )
    counts = flags.groupby(points.entry).sum().reindex(experiments.index)
    min_outlier_count = np.maximum(SUSPECT_OUTLIER_COUNT, SUSPECT_OUTLIER_FRACTION * counts.total)
    mask_by_remark = {
        "its independent yields look like cumulative ones": counts.miscoded > counts.implausible / 2,
        "it has yields far above any evaluation's": counts.implausible > 0,
        "many of its points are outliers": counts.outlier >= min_outlier_count,
        "its normalisation is far from 1": abs(experiments.normalisation - 1) > SUSPECT_NORMALISATION_OFFSET,
        "it scatters far more than it states": experiments.noise_factor > SUSPECT_NOISE_FACTOR,
    }
    return np.select([mask.to_numpy(bool) for mask in mask_by_remark.values()], list(mask_by_remark), "")


def build_point_table(evaluation: Evaluation, fitted: pd.DataFrame) -> pd.DataFrame:
    """Join the measured points with their fitted value, noise, pull and outlier flag."""
    points = evaluation.points.assign(
        fitted=fitted["yield"], noise=fitted.noise, pull=fitted.pull, outlier=fitted.discount < 1
    )
    return points[evaluation.is_measured].reset_index(drop=True)


def build_experiment_table(points: pd.DataFrame, experiments: pd.DataFrame) -> pd.DataFrame:
    """Aggregate `points` by entry, and join `experiments`. The pull statistics exclude outliers."""
    inlier_pulls = points.pull.where(~points.outlier)
    groups = points.assign(pull=inlier_pulls, squared_pull=inlier_pulls**2).groupby("entry")
    table = groups.agg(
        points=("A", "size"),
        noise=("noise", "median"),
        mean_pull=("pull", "mean"),
        rms_pull=("squared_pull", "mean"),
        outliers=("outlier", "sum"),
    )
    table["rms_pull"] = np.sqrt(table.rms_pull)
    table = table.join(experiments.astype({"entry": str}).set_index("entry"))
    table["remark"] = table.remark.astype(object).fillna("")
    leading_columns = ["points", "normalisation", "normalisation_uncertainty", "noise", "noise_factor"]
    return table[[*leading_columns, "mean_pull", "rms_pull", "outliers", "remark"]].reset_index()
