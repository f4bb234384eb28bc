"""The table of evaluated and measured data points, and the map from model yields to their predictions."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from nuctl.arrays import Array
from nuctl.nuclear.decay_graph import YieldConversion
from nuctl.nuclear.libraries import YieldLibrary
from nuctl.nuclear.measurements.table import ANY_STATE, MONITOR_COLUMNS
from nuctl.nuclear.nuclides import Target, encode_state, get_charge, get_ground_state, get_mass_number
from nuctl.yields.model.energies import compute_knot_weights
from nuctl.yields.model.groups import SparseMap, compute_decades_below_peak

EVALUATED = "evaluated"  # the `beam` of library points and of neutron multiplicities
MIN_EVALUATED_YIELD = 1e-7
MIN_FRACTIONAL_POINT_YIELD = 1e-4  # smaller library yields enter through the prior mean instead
MAX_MASS_UNCERTAINTY = 0.04  # relative, at the peaks; it applies to sets with overstated uncertainties
MIN_OVERSTATED_UNCERTAINTY = 0.15  # relative; the yield-weighted mean over a set
MAX_BYPASS_FRACTION = 0.01  # of an isomer's decays that do not lead to its ground state
QUANTITY_COLUMNS = ["kind", "Z", "A", "isomer"]
# The columns that define the denominator of a relative yield, with their values for any other point.
RATIO_DEFAULTS = {
    **dict(zip(MONITOR_COLUMNS, ("", 0, 0, ANY_STATE), strict=True)),
    "reference_energy_MeV": np.nan,
    "reference_spectrum": "",
}


def build_evaluated_points(
    library: YieldLibrary, target: Target, spectrum_names: Array, *, has_fractions: Array | None
) -> pd.DataFrame:
    """Convert a library's independent yields to rows with the columns of a measurement table.

    If `has_fractions` is None, the rows are nuclide yields. Otherwise they are the quantities that evaluators
    determine with independent errors: mass yields at all energies, and fractional independent yields at the
    energies where the mask `has_fractions` is True.
    """
    mass_yields, mass_uncertainty = library.sum_by_mass(target.masses)
    # Some libraries add the members' uncertainties as if independent, giving 30% for a chain known to 3%.
    max_uncertainty = MAX_MASS_UNCERTAINTY * (1 + compute_decades_below_peak(mass_yields)) * mass_yields
    is_overstated = mass_uncertainty.sum(axis=1) > MIN_OVERSTATED_UNCERTAINTY * mass_yields.sum(axis=1)
    mass_uncertainty[is_overstated] = np.minimum(mass_uncertainty, max_uncertainty)[is_overstated]
    yields, uncertainty = library.sum_by_nuclide(target.grid)

    def build_rows(kind: str, products: Array, mask: Array, values: Array, errors: Array) -> pd.DataFrame:
        """Build one row for each True element of `mask` [energy, product]."""
        energy_indices, product_indices = np.nonzero(mask)
        return pd.DataFrame(
            {
                "Z": get_charge(products[product_indices]),
                "A": get_mass_number(products[product_indices]),
                "energy_MeV": library.energy_mev[energy_indices],
                "spectrum": spectrum_names[energy_indices],
                "yield": values[mask],
                "uncertainty": errors[mask],
                "isomer": ANY_STATE,
                "beam": EVALUATED,
                "kind": kind,
                "entry": library.name,
                **RATIO_DEFAULTS,
            }
        )

    if has_fractions is None:
        return build_rows("independent", target.grid, yields > MIN_EVALUATED_YIELD, yields, uncertainty)
    chain_yields = mass_yields[:, target.mass_indices].clip(1e-30)
    fractions = yields / chain_yields
    fraction_uncertainty = uncertainty / chain_yields * (1 - fractions)
    is_included = (yields > MIN_FRACTIONAL_POINT_YIELD) & has_fractions[:, None]
    mass_states = encode_state(0, target.masses)
    tables = [
        build_rows("fractional_independent", target.grid, is_included, fractions, fraction_uncertainty),
        build_rows("mass", mass_states, mass_yields > MIN_EVALUATED_YIELD, mass_yields, mass_uncertainty),
    ]
    return pd.concat(tables, ignore_index=True)


def build_quantity_matrix(
    points: pd.DataFrame, conversion: YieldConversion, target: Target
) -> sparse.csr_array:
    """Build the matrix [point, state] from independent yields to each point's (kind, Z, A, isomer)."""
    states, kinds = conversion.states, points.kind.to_numpy(str)
    matches_mass = points.A.to_numpy()[:, None] == get_mass_number(states)
    is_isomer_sum = (points.isomer == ANY_STATE).to_numpy()
    point_states = encode_state(points.Z, points.A, points.isomer.clip(lower=0))[:, None]
    matches_state = np.where(
        is_isomer_sum[:, None], point_states == get_ground_state(states), point_states == states
    )
    is_cumulative, matches_all = np.char.endswith(kinds, "cumulative"), np.ones((len(kinds), 1), bool)
    # The yields sum to 2, so the compound mass minus ΣAY is linear in them.
    prompt_neutrons = (target.mass + 1) / 2 - get_mass_number(conversion.initial_states)
    # Each term has a mask of points, their selection of matrix rows, and the matrix.
    terms = (
        (np.char.endswith(kinds, "independent"), matches_state, conversion.independent_matrix),
        (is_cumulative & ~is_isomer_sum, matches_state, conversion.cumulative_matrix),
        (is_cumulative & is_isomer_sum, matches_state, conversion.nuclide_inflow_matrix),
        (kinds == "mass", matches_mass, conversion.independent_matrix),
        (kinds == "chain", matches_mass & conversion.is_stable, conversion.cumulative_matrix),
        (kinds == "prompt_neutrons", matches_all, sparse.csr_array(prompt_neutrons[None])),
        (kinds == "delayed_neutrons", matches_all, sparse.csr_array(conversion.delayed_neutrons[None])),
    )
    return sum(sparse.csr_array(selection & mask[:, None]) @ matrix for mask, selection, matrix in terms)


def relabel_ground_states(points: pd.DataFrame, conversion: YieldConversion, target: Target) -> pd.DataFrame:
    """Relabel a ground state's cumulative yield as the sum over states if all its isomers decay into it."""
    candidates = points[points.kind.str.endswith("cumulative") & (points.isomer == 0)].assign(
        kind="cumulative"
    )
    ground_state, isomer_sum = (
        build_quantity_matrix(candidates.assign(isomer=isomer), conversion, target)
        for isomer in (0, ANY_STATE)
    )
    is_equal = abs(ground_state - isomer_sum).max(axis=1).toarray() < MAX_BYPASS_FRACTION
    return points.assign(isomer=points.isomer.mask(points.index.isin(candidates.index[is_equal]), ANY_STATE))


def list_factors(points: pd.DataFrame) -> pd.DataFrame:
    """Express each point as a product of powers of absolute yields, and return one row for each factor.

    The first rows are the points' own numerators. A fraction is relative to the mass yield if it is
    evaluated, and else to the chain yield.
    """
    is_fraction = points.kind.str.startswith("fractional")
    numerators = points.assign(
        kind=points.kind.str.removeprefix("fractional_").str.removeprefix("relative_"),
        point_index=np.arange(len(points)),
        power=1.0,
    )
    chains = numerators.assign(
        kind=np.where(points.beam == EVALUATED, "mass", "chain"), Z=0, isomer=ANY_STATE, power=-1.0
    )
    monitors = numerators.assign(**{name: points[f"monitor_{name}"] for name in QUANTITY_COLUMNS}, power=-1.0)
    factors = pd.concat([numerators, chains[is_fraction], monitors[monitors.kind != ""]], ignore_index=True)
    references = factors.assign(
        energy_MeV=factors.reference_energy_MeV, spectrum=factors.reference_spectrum, power=-factors.power
    )
    return pd.concat([factors, references[references.energy_MeV.notna()]], ignore_index=True)


@dataclass(frozen=True)
class ObservationOperator:
    """Maps yields [knot * state] to each point's prediction, which is a product of powers of linear sums."""

    sums: SparseMap  # [sum, knot * state]; points of the same quantity and energy share a sum
    numerator_indices: Array  # the sum index of each point
    ratio: SparseMap  # [point, sum], applied to the logarithms of the sums

    @classmethod
    def from_points(
        cls, points: pd.DataFrame, conversion: YieldConversion, target: Target, knots_mev: Array
    ) -> ObservationOperator:
        """Build the operator of `points` for yields at `knots_mev`."""
        factors = list_factors(points)
        sum_columns = [*QUANTITY_COLUMNS, "energy_MeV", "spectrum"]
        sum_indices = factors.groupby(sum_columns, sort=False).ngroup().to_numpy()
        unique_factors = factors.drop_duplicates(sum_columns)
        matrix = build_quantity_matrix(unique_factors.drop_duplicates(QUANTITY_COLUMNS), conversion, target)
        matrix = matrix[unique_factors.groupby(QUANTITY_COLUMNS, sort=False).ngroup().to_numpy()]
        knot_weights = compute_knot_weights(
            unique_factors.energy_MeV.to_numpy(), unique_factors.spectrum.to_numpy(), target, knots_mev
        )
        sums = sparse.hstack([sparse.diags_array(weights) @ matrix for weights in knot_weights.T])
        ratio = sparse.coo_array((factors.power.to_numpy(), (factors.point_index.to_numpy(), sum_indices)))
        return cls(SparseMap(sums), sum_indices[: len(points)], SparseMap(ratio))

    def compute_log_values(self, yields: Array) -> Array:
        """Compute the logarithm of each point's prediction from `yields` [knot * state, ...]."""
        return self.ratio.matrix @ np.log(self.sums.matrix @ yields)

    def compute_yields_per_fission(self, yields: Array) -> Array:
        """Compute each point's prediction, but only the numerator for a fractional or relative yield."""
        return (self.sums.matrix @ yields)[self.numerator_indices]
