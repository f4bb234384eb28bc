"""The paper's figures of merit for an evaluation. Losses are rms residuals, in yield per 100 fissions."""

import numpy as np
import pandas as pd

from nuctl.arrays import Array
from nuctl.nuclear.nuclides import get_charge, get_mass_number
from nuctl.yields.evaluation import Evaluation
from nuctl.yields.model.groups import sum_by_group
from nuctl.yields.model.physics import compute_total_variation
from nuctl.yields.model.prior_mean import NEGLIGIBLE_YIELD
from nuctl.yields.results.prediction import YieldPrediction

VALLEY_HALF_WIDTH = 3
PEAK_CHARGES = np.arange(51, 58)
SCORED_CHARGES = (52, 53, 54)
MIN_SCORED_YIELD = 1e-4


def tabulate_by_energy(prediction: YieldPrediction) -> pd.DataFrame:
    """Tabulate the conserved sums, implied neutron multiplicities, valley yield and staggering by energy."""
    evaluation, yields = prediction.evaluation, prediction.independent
    charges, masses = get_charge(evaluation.states), get_mass_number(evaluation.states)
    compound_mass = evaluation.target.mass + 1
    prompt_neutrons = compound_mass - masses @ yields
    is_in_valley = abs(masses - (compound_mass - np.mean(prompt_neutrons)) / 2) < VALLEY_HALF_WIDTH
    return pd.DataFrame(
        {
            "MeV": prediction.energy_mev,
            "ΣY": yields.sum(axis=0),
            "ΣZY": charges @ yields,
            "prompt n": prompt_neutrons,
            "delayed n %": 100 * evaluation.conversion.delayed_neutrons @ yields,
            "σ(Z)": compute_charge_width(evaluation.states, yields.T),
            "valley Y(A) %": 100 * is_in_valley @ yields / len(set(masses[is_in_valley])),
            "odd-even %": 100 * compute_staggering(sum_by_group(yields.T, charges), PEAK_CHARGES),
        }
    )


def compute_charge_width(states: Array, yields: Array) -> Array:
    """Compute the rms distance of Z from the mean of its mass chain, for `yields` [energy, state]."""
    charges, mass_indices = get_charge(states), np.unique(get_mass_number(states), return_inverse=True)[1]
    mass_yields = sum_by_group(yields, mass_indices).clip(NEGLIGIBLE_YIELD)
    mean_charges = sum_by_group(yields * charges, mass_indices) / mass_yields
    return np.sqrt(np.average((charges - mean_charges[:, mass_indices]) ** 2, axis=1, weights=yields))


def compute_staggering(element_yields: Array, charges: Array) -> Array:
    """Compute the even-Z excess from third differences of ln Y, which vanish for a Gaussian (Tracy)."""
    differences = np.diff(np.log(element_yields[:, charges]), n=3, axis=1)
    return np.mean(differences * -((-1.0) ** charges[:-3]), axis=1) / 8


def tabulate_library_distances(knot_prediction: YieldPrediction) -> pd.DataFrame:
    """Tabulate the total variation distance, in percent, to each library set within the knot range."""
    evaluation = knot_prediction.evaluation
    sets, knots_mev = evaluation.library_sets, evaluation.knots_mev
    distance = compute_total_variation(*_align_with_libraries(evaluation, knot_prediction.independent.T))
    table = pd.DataFrame(
        {"library": sets.name, "energy (MeV)": sets.energy_mev, "misplaced (%)": 100 * distance}
    )
    return table[(knots_mev[0] - 1e-9 <= sets.energy_mev) & (sets.energy_mev <= knots_mev[-1])]


def tabulate_losses(knot_prediction: YieldPrediction) -> pd.DataFrame:
    """Tabulate the loss against the libraries, and against the measurements of each of SCORED_CHARGES."""
    evaluation, yields = knot_prediction.evaluation, knot_prediction.independent.T
    losses = {"evaluated independent yields": compute_evaluated_loss(evaluation, yields)}
    for charge in SCORED_CHARGES:
        losses[f"measured cumulative yields, Z = {charge}"] = compute_cumulative_loss(
            evaluation, yields, (charge,)
        )
    return pd.DataFrame({"against": list(losses), "rms (per 100 fissions)": losses.values()}).dropna()


def compute_evaluated_loss(evaluation: Evaluation, yields: Array) -> float:
    """Compute the loss of `yields` [knot, state] against library yields above MIN_SCORED_YIELD."""
    predicted, evaluated = _align_with_libraries(evaluation, yields)
    return _compute_rms_percent((predicted - evaluated)[evaluated > MIN_SCORED_YIELD])


def compute_cumulative_loss(
    evaluation: Evaluation, yields: Array, charges: tuple[int, ...] = SCORED_CHARGES
) -> float:
    """Compute the loss against all measured cumulative yields of `charges`, whatever their weight."""
    points = evaluation.points
    predicted = evaluation.observation_operator.compute_yields_per_fission(yields.ravel())
    residuals = predicted - points["yield"].to_numpy()
    return _compute_rms_percent(residuals[(points.kind == "cumulative") & points.Z.isin(charges)])


def _align_with_libraries(evaluation: Evaluation, yields: Array) -> tuple[Array, Array]:
    """Return `yields` [knot, state] at the library sets, and the sets' yields, both as [set, nuclide]."""
    predicted = evaluation.sum_isomers(evaluation.library_knot_weights @ yields)
    return predicted, evaluation.sum_isomers(evaluation.library_sets.value)


def _compute_rms_percent(residuals: Array) -> float:
    """Return 100 times the root mean square of `residuals`, or NaN if it is empty."""
    return float(100 * np.sqrt(np.mean(residuals**2))) if residuals.size else np.nan
