"""Measured ratios of yields: the removal of a reference to another target."""

import numpy as np
import pandas as pd

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.nuclear.decay_graph import DecayGraph
from nuctl.nuclear.libraries import read_library
from nuctl.nuclear.measurements.table import DEFAULT_RELATIVE_UNCERTAINTY
from nuctl.nuclear.nuclides import Target, encode_state, find_indices, find_target, get_ground_state
from nuctl.yields.inference.points import build_quantity_matrix, list_factors

MAX_REFERENCE_DISTANCE_MEV = 1.0  # from the energy of a library set


def resolve_reference_targets(points: pd.DataFrame, target: Target, decay: DecayGraph) -> pd.DataFrame:
    """Multiply each ratio to another target by JEFF-4.0's value of its reference, and add that uncertainty.

    What remains is an absolute yield, or a ratio to the monitor. A row keeps its `reference_target` only if
    the library lacks the reference.
    """
    points = points.assign(reference_target=points.reference_target.replace(target.name, ""))
    for name, rows in points[points.reference_target != ""].groupby("reference_target"):
        references = rows.assign(
            energy_MeV=rows.reference_energy_MeV,
            spectrum=rows.reference_spectrum,
            reference_energy_MeV=np.nan,
        )
        try:
            value, relative_error = _compute_library_values(references, find_target(name), decay)
        except InputError:  # the target is unknown, or not in the library
            continue
        stated_error = (rows.uncertainty / rows["yield"]).fillna(DEFAULT_RELATIVE_UNCERTAINTY)
        resolved = rows.assign(
            kind=rows.kind.where(rows.monitor_kind != "", rows.kind.str.removeprefix("relative_")),
            uncertainty=rows["yield"] * value * np.hypot(stated_error, relative_error),
            reference_target="",
            reference_energy_MeV=np.nan,
            reference_spectrum="",
            **{"yield": rows["yield"] * value},
        )[np.isfinite(value)]
        points.loc[resolved.index] = resolved
    return points


def _compute_library_values(points: pd.DataFrame, target: Target, decay: DecayGraph) -> tuple[Array, Array]:
    """Return JEFF-4.0's value of each point, or NaN if it has none, and the relative uncertainty."""
    library, factors = read_library(None, target), list_factors(points)
    energy_mev = factors.energy_MeV.to_numpy()
    distance_mev = abs(np.where(factors.spectrum == "", energy_mev, 0.5)[:, None] - library.energy_mev)
    set_indices = distance_mev.argmin(axis=1)
    matrix = build_quantity_matrix(factors, decay.build_conversion(library.states), target)
    values = (matrix * library.independent[set_indices]).sum(axis=1)
    is_known = (values > 0) & (distance_mev.min(axis=1) <= MAX_REFERENCE_DISTANCE_MEV)
    values = np.where(is_known, values, np.nan)

    states = encode_state(factors.Z, factors.A, factors.isomer.clip(lower=0))
    cells = set_indices, find_indices(states, library.states)
    _, mass_errors = library.sum_by_mass(factors.A.to_numpy())
    _, nuclide_errors = library.sum_by_nuclide(get_ground_state(states))
    factor_cells = set_indices, np.arange(len(factors))
    errors = np.select(
        [factors.kind == "chain", (factors.kind == "independent") & (factors.isomer < 0)],
        [mass_errors[factor_cells], nuclide_errors[factor_cells]],
        np.where(
            factors.kind == "cumulative",
            library.cumulative_uncertainty[cells],
            library.independent_uncertainty[cells],
        ),
    )
    log_values = np.bincount(factors.point_index, factors.power * np.log(values))
    return np.exp(log_values), np.sqrt(np.bincount(factors.point_index, (errors / values) ** 2))
