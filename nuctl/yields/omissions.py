"""The criteria for omitting a data point from an evaluation, and the table of omitted points."""

from collections import Counter

import numpy as np
import pandas as pd

from nuctl.arrays import Array
from nuctl.nuclear.decay_graph import YieldConversion
from nuctl.nuclear.measurements.table import AMBIGUOUS_STATE, MAX_YIELD
from nuctl.nuclear.nuclides import Target, encode_state
from nuctl.yields.inference.points import (
    QUANTITY_COLUMNS,
    RATIO_DEFAULTS,
    build_quantity_matrix,
    list_factors,
)

MAX_LISTED_ENTRIES = 6
_FORM_KEY = ["kind", "reference_beam", *RATIO_DEFAULTS]
_DUPLICATE_KEY = ["target", "Z", "A", "isomer", "energy_MeV", "yield", "uncertainty", "entry", *_FORM_KEY]


def get_omission_reasons(
    points: pd.DataFrame,
    target: Target,
    conversion: YieldConversion,
    range_mev: tuple[float, float],
    *,
    allow_ratios: bool,
) -> Array:
    """Return the first reason to omit each point, or ''. `allow_ratios` admits the kinds that are ratios."""
    factors, states = list_factors(points), conversion.states
    quantities = factors.groupby(QUANTITY_COLUMNS, sort=False)
    quantity_matrix = build_quantity_matrix(quantities.head(1), conversion, target)
    has_feeding = (quantity_matrix.sum(axis=1) > 0)[quantities.ngroup()]
    is_mass_sum, nuclides = factors.kind.isin(["chain", "mass"]), encode_state(factors.Z, factors.A)
    factor_states = encode_state(factors.Z, factors.A, factors.isomer.clip(lower=0))
    is_independent = factors.kind == "independent"
    is_on_grid = np.where(is_independent, np.isin(nuclides, target.grid), np.isin(nuclides, states))
    is_on_grid = np.where(is_mass_sum, factors.A.isin(target.masses), is_on_grid)
    is_fractional, is_relative = (points.kind.str.startswith(prefix) for prefix in ("fractional", "relative"))
    max_yield = np.select([is_relative, is_fractional | (points.kind == "mass")], [np.inf, 1.5], MAX_YIELD)

    def holds_for_any_factor(mask: Array | pd.Series) -> Array:
        return np.bincount(factors.point_index, mask) > 0

    # The reasons are stored in files, and are part of the digest that identifies a resumable run.
    mask_by_reason = {
        "another target": points.target != target.name,
        "republished in a later entry": points["flags"].str.contains("republished|duplicate|superseded"),
        "flagged as suspect": points["flags"].str.contains("suspect"),
        "repeats an earlier row": points.duplicated(_DUPLICATE_KEY),
        "yield not positive, or too large": ~points["yield"].between(1e-30, max_yield),
        "relative to yields that JEFF-4.0 lacks": points.reference_target != "",
        "isomeric state unclear": holds_for_any_factor(factors.isomer == AMBIGUOUS_STATE),
        "resonance neutrons": (points.beam == "epithermal") | (points.reference_beam == "epithermal"),
        "energy beyond the physics model": holds_for_any_factor(~factors.energy_MeV.between(*range_mev)),
        "nuclide outside the network's grid": holds_for_any_factor(~is_on_grid),
        "isomer unknown to the library": holds_for_any_factor(~is_mass_sum & ~np.isin(factor_states, states)),
        "product that no decay feeds": holds_for_any_factor(~has_feeding),
        "a ratio, not a yield per fission": (is_fractional | is_relative) & (not allow_ratios),
    }
    reasons = np.select([np.asarray(mask) for mask in mask_by_reason.values()], list(mask_by_reason), "")
    is_redundant = np.zeros(len(points), bool)
    is_redundant[reasons == ""] = _find_redundant_forms(points[reasons == ""])
    return np.where(is_redundant, "the entry gives this measurement in another form", reasons)


def _find_redundant_forms(points: pd.DataFrame) -> Array:
    """Return the mask of the points that an entry also gives in a preferred form.

    Authors derive absolute yields, chain yields and ratios from the same counts. An absolute or fractional
    yield is preferred to a ratio, unless it is flagged as dependent. Among ratios, the first form is kept.
    """
    is_ratio = points.kind.str.startswith("relative") | (points.reference_beam != "")
    is_independent = points.kind.str.endswith("independent")
    # A chain yield is derived from the cumulative yield of any member.
    product = [is_independent, points.A, points.Z * is_independent, points.isomer.where(is_independent, 0)]
    measurement = [points.entry, points.energy_MeV, *product]
    ratio_form = points.groupby(_FORM_KEY, sort=False, dropna=False).ngroup()
    rank = np.select([is_ratio, points["flags"].str.contains(r"\bdep\b")], [ratio_form, np.inf], -1)
    groups = pd.DataFrame({"rank": rank, "is_ratio": is_ratio}).groupby(measurement)
    return (groups.is_ratio.transform("any") & (rank > groups["rank"].transform("min"))).to_numpy()


def build_omission_table(counts: Counter[tuple[str, str]]) -> pd.DataFrame:
    """Convert `counts` by (entry, reason) to a sorted table with columns entry, reason and count."""
    rows = [(entry, reason, count) for (entry, reason), count in sorted(counts.items())]
    return pd.DataFrame(rows, columns=["entry", "reason", "count"]).astype({"count": int})


def summarize_omissions(omitted: pd.DataFrame) -> pd.DataFrame:
    """Aggregate an omission table by reason, with the point count and a truncated list of entries."""

    def format_entries(entries: pd.Series) -> str:
        unlisted_count = len(entries) - MAX_LISTED_ENTRIES
        suffix = f" and {unlisted_count} more" if unlisted_count > 0 else ""
        return ", ".join(entries[:MAX_LISTED_ENTRIES]) + suffix

    return (
        omitted.groupby("reason")
        .agg(points=("count", "sum"), entries=("entry", format_entries))
        .reset_index()
    )
