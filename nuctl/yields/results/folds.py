"""Cross-validation folds: their definition, the refit without each, and the baseline predictions."""

from collections.abc import Sequence

import numpy as np

from nuctl.arrays import Array, build_interpolation_matrix
from nuctl.errors import InputError
from nuctl.statistics.convergence import compute_convergence
from nuctl.yields.evaluation import Evaluation
from nuctl.yields.inference.chains import CHAINS_PER_GROUP, run_chains
from nuctl.yields.inference.error_model import EXPERIMENT_NOISE_SOURCE, OUTLIER_PULL
from nuctl.yields.inference.laplace import fit_laplace_approximation
from nuctl.yields.model.groups import compute_decades_below_peak
from nuctl.yields.results.validation import is_in_library_gap

MIN_FOLD_POINT_COUNT = 20
MAX_FOLD_COUNT = 500
MIN_EFFECTIVE_SAMPLES = 50  # a median over many points needs fewer than a published interval does
NOISE_DRAWS_PER_SAMPLE = 5
# The gross errors that a fit discounts. benchmarks/yields_calibration.py counts them.
OUTLIER_FRACTION = 0.015  # at the peaks, and again for each decade below them
OUTLIER_SCALE = 2 * OUTLIER_PULL  # multiplies the standard deviation
MAX_VARIANCE = 400  # of ln Y; it prevents an overflow
INTERVAL_QUANTILES = {"low68": 0.16, "high68": 0.84, "low95": 0.025, "high95": 0.975}
PREDICTION_COLUMNS = ["predicted", "predicted_uncertainty", *INTERVAL_QUANTILES]


def build_folds(evaluation: Evaluation, *, by: str, leave_out: Sequence[str]) -> dict[str, Array]:
    """Return the mask of held-out points by fold. Each of `leave_out` is a comma-separated list of labels."""
    points = evaluation.points
    labels = points.entry if by == "experiment" else points.energy_MeV.map("{:g}".format)
    labels = labels.where(evaluation.is_measured)
    counts = labels[is_in_library_gap(points)].value_counts().sort_index()
    names = list(dict.fromkeys(leave_out)) or list(counts.index[counts >= MIN_FOLD_POINT_COUNT])
    if not 0 < len(names) <= MAX_FOLD_COUNT:
        raise InputError(
            f"there are {len(names)} folds, but there must be 1 to {MAX_FOLD_COUNT}; give `measured` data "
            f"with {MIN_FOLD_POINT_COUNT} monoenergetic points of one {by} between 1 and 13 MeV, "
            "or use `leave_out`"
        )
    folds = {}
    for name in names:
        normalize_label = str.strip if by == "experiment" else _normalize_energy_label
        fold_labels = [normalize_label(label) for label in name.split(",")]
        folds[name] = labels.isin(fold_labels).to_numpy()
        if unknown_labels := set(fold_labels) - set(labels) - set(evaluation.omitted.entry):
            raise InputError(f"`leave_out` {name}: no measured point has the {by} {min(unknown_labels)}")
        if not folds[name].any():
            raise InputError(f"`leave_out` {name}: all of its points are omitted from the evaluation")
    return folds


def _normalize_energy_label(text: str) -> str:
    """Reformat the energy `text` with the format of fold labels. Raise InputError if it is not a number."""
    try:
        return f"{float(text):g}"
    except ValueError:
        raise InputError(f"`leave_out` {text}: expected an energy in MeV") from None


def predict_fold(
    evaluation: Evaluation, is_held_out: Array, *, seed: int, draw_count: int
) -> tuple[Array, bool]:
    """Refit without the held-out points. Return their PREDICTION_COLUMNS, and whether the chains converged.

    A completely held-out experiment has its normalisation, biases and noise drawn from their priors.
    """
    density, point_weights = evaluation.density, evaluation.point_weights * ~is_held_out
    error_model, rng = density.error_model, np.random.default_rng(seed)
    gaussian, hyperparameters = fit_laplace_approximation(density, point_weights, evaluation.is_measured)
    samples = run_chains(
        density.condition_on(hyperparameters),
        gaussian,
        preset=evaluation.pretrained.preset,
        seed=seed,
        group_index=0,
        chain_count=CHAINS_PER_GROUP,
        draw_count=draw_count,
    )
    chain_log_values = np.array(
        [density.compute_true_log_values(chain.T)[is_held_out].T for chain in samples.parameters], float
    )
    failures = compute_convergence(chain_log_values).describe_failures(
        min_effective_samples=MIN_EFFECTIVE_SAMPLES,
        divergent_fraction=samples.divergences.mean() / draw_count,
    )

    true_log_values = np.concatenate(chain_log_values)
    offsets = np.concatenate(samples.parameters)[:, density.weight_count :]
    reported_log_values = true_log_values + offsets @ density.offset_design.matrix[is_held_out].T
    reported_log_values = np.tile(reported_log_values, (NOISE_DRAWS_PER_SAMPLE, 1))
    noise = np.tile(
        error_model.compute_noise(hyperparameters.noise)[is_held_out], (len(reported_log_values), 1)
    )
    for source in error_model.scales:
        if source.name == EXPERIMENT_NOISE_SOURCE:
            is_unfitted = source.labels.notna() & ~source.labels.isin(source.labels[point_weights > 0])
            noise *= np.exp(
                rng.normal(0, source.width, (len(noise), 1)) * is_unfitted.to_numpy()[is_held_out]
            )
    variance = error_model.stated_uncertainty[is_held_out] ** 2 + noise**2
    if error_model.is_logarithmic:
        expected_yields = evaluation.observation_operator.compute_yields_per_fission(
            evaluation.prior_mean_yields
        )
        outlier_probability = OUTLIER_FRACTION * (
            1 + compute_decades_below_peak(expected_yields[is_held_out])
        )
        variance[rng.random(variance.shape) < outlier_probability] *= OUTLIER_SCALE**2
    observations = error_model.draw_observations(reported_log_values, variance.clip(max=MAX_VARIANCE), rng)
    bounds = np.quantile(observations, list(INTERVAL_QUANTILES.values()), axis=0)
    true_values = np.exp(true_log_values)
    return np.column_stack([true_values.mean(axis=0), true_values.std(axis=0), *bounds]), not failures


def compute_baselines(evaluation: Evaluation) -> dict[str, Array]:
    """Predict every point by linear interpolation of the physics "model" and of the first "library"."""
    table, sets, knots_mev = evaluation.pretrained.table, evaluation.library_sets, evaluation.knots_mev
    is_first = sets.name == sets.name[0]
    yields_by_method = {
        "model": evaluation.split_isomers(
            build_interpolation_matrix(knots_mev, table.energy_mev) @ table.value
        ),
        "library": build_interpolation_matrix(knots_mev, sets.energy_mev[is_first]) @ sets.value[is_first],
    }
    with np.errstate(invalid="ignore"):  # a crude model may imply a negative neutron multiplicity
        return {
            method: np.exp(evaluation.observation_operator.compute_log_values(yields.clip(1e-30).ravel()))
            for method, yields in yields_by_method.items()
        }
