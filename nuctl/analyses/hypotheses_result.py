"""The names of the hypotheses, and the result of their tests."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from nuctl.analyses.result import TabularResult
from nuctl.arrays import Array
from nuctl.decomposition.goodness import Chi2
from nuctl.decomposition.results.tables import format_p_value
from nuctl.errors import InputError
from nuctl.formats.display import Tables, format_with_uncertainty
from nuctl.formats.hdf5 import ArraySpec, Format, Migration
from nuctl.migrations.analyses import format_1
from nuctl.spectra.isotopes import MAIN_ISOTOPES, MEASURED_ISOTOPE_INDICES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

EFFECTS = ("deficit", "bump")
CARRIERS = ("none", "U235", "Pu239", "equal")  # which isotopes have the effect
HYPOTHESIS_NAMES = tuple(f"{effect}-{carrier}" for effect in EFFECTS for carrier in CARRIERS)
TESTED_ISOTOPES = tuple(MAIN_ISOTOPES[index] for index in MEASURED_ISOTOPE_INDICES)


@dataclass(frozen=True, repr=False, eq=False)
class Hypotheses(TabularResult):
    """The results of the hypothesis tests. `p_value("deficit-U235")` returns the p-value of one.

    Attributes:
        names: Hypothesis names, [hypothesis].
        delta_chi2: Observed Δχ², [hypothesis].
        dof: Degrees of freedom of Δχ², [hypothesis].
        p_values: Probability of a Δχ² at or above the observed one, from the weighted toys, [hypothesis].
        p_errors: Monte Carlo standard error of `p_values`, [hypothesis].
        p_is_bound: Whether `p_values` is only an upper bound, [hypothesis].
        toy_counts: Number of converged toys, [hypothesis].
        exceedance_counts: Number of toys in the tail of `p_values`, without their weights, [hypothesis].
        levels: Values of Δχ², [level].
        tail_probabilities: Probability of a Δχ² at or above each level, [hypothesis, level].
        tail_counts: Number of toys at or above each level, without their weights, [hypothesis, level].
        effects: "deficit", and "bump" if the bins resolve it, [effect].
        sizes: Size of each effect in 235U and 239Pu, relative to the flux model, [effect, 2].
        covariance: Covariance of `sizes`, including the errors of the flux model, [effect, 2, 2].
    """

    names: Array
    delta_chi2: Array
    dof: Array
    p_values: Array
    p_errors: Array
    p_is_bound: Array
    toy_counts: Array
    exceedance_counts: Array
    levels: Array
    tail_probabilities: Array
    tail_counts: Array
    effects: Array
    sizes: Array
    covariance: Array

    TITLE: ClassVar = "Tests of hypotheses"
    FORMAT: ClassVar = Format(
        "hypotheses",
        (2, 0),
        {
            "names": ArraySpec("hypothesis", "text", "The effect, and the isotopes that have it"),
            "delta_chi2": ArraySpec("hypothesis", "1", "Observed Δχ²"),
            "dof": ArraySpec("hypothesis", "1", "Degrees of freedom of Δχ²"),
            "p_value": ArraySpec("hypothesis", "1", "p-value from the weighted toys", field="p_values"),
            "p_error": ArraySpec("hypothesis", "1", "Its Monte Carlo standard error", field="p_errors"),
            "p_is_bound": ArraySpec("hypothesis", "1", "Whether the p-value is only an upper bound"),
            "toys": ArraySpec("hypothesis", "1", "Converged toys under the hypothesis", field="toy_counts"),
            "worse": ArraySpec(
                "hypothesis", "1", "Toys in the tail, without their weights", field="exceedance_counts"
            ),
            "levels": ArraySpec("level", "1", "Values of Δχ²"),
            "tail_probability": ArraySpec(
                "hypothesis level", "1", "Probability at or above each level", field="tail_probabilities"
            ),
            "above": ArraySpec(
                "hypothesis level", "1", "Toys at or above each level, without weights", field="tail_counts"
            ),
            "effects": ArraySpec("effect", "text", "deficit or bump"),
            "sizes": ArraySpec("effect isotope", "1", "Relative size of the effect in 235U and 239Pu"),
            "covariance": ArraySpec(
                "effect isotope isotope", "1", "Covariance of the sizes, with model errors"
            ),
        },
        migration=Migration(format_1.HYPOTHESES, format_1.upgrade_hypotheses),
    )

    def p_value(self, name: str) -> float:
        """Return the p-value of hypothesis `name` from the toys. Raise InputError if it was not tested."""
        names = self.names.tolist()
        return float(self.p_values[names.index(normalize_hypothesis_name(name, names))])

    def to_columns(self) -> dict[str, Any]:
        return {
            "hypothesis": self.names,
            "delta_chi2": self.delta_chi2,
            "dof": self.dof,
            "p_value": self.p_values,
            "p_is_bound": self.p_is_bound,
            "p_asymptotic": [chi2.p_value for chi2 in map(Chi2, self.delta_chi2, self.dof, strict=True)],
            "toys": self.toy_counts,
            "p_error": self.p_errors,
        }

    def to_json_dict(self) -> dict[str, Any]:
        return super().to_json_dict() | {
            effect: {
                "isotopes": list(TESTED_ISOTOPES),
                "value": sizes.tolist(),
                "covariance": covariance.tolist(),
            }
            for effect, sizes, covariance in zip(self.effects, self.sizes, self.covariance, strict=True)
        }

    def format_tables(self) -> Tables:
        test_rows = (
            [
                row["hypothesis"],
                f"{row['delta_chi2']:.2f}/{row['dof']}",
                format_p_value(row["p_value"], is_bound=row["p_is_bound"]),
                "" if row["p_is_bound"] else f"± {100 * row['p_error'] / row['p_value']:.2g}%",
                f"{row['p_asymptotic']:.2g}",
                f"{row['toys']:,}",
            ]
            for row in self.to_rows()
        )
        sigmas = np.sqrt(np.einsum("eii->ei", self.covariance))
        size_rows = (
            [effect, *map(format_with_uncertainty, sizes, errors, strict=True)]
            for effect, sizes, errors in zip(self.effects, 100 * self.sizes, 100 * sigmas, strict=True)
        )
        return {
            "Hypotheses": [
                ["Hypothesis", "Δχ²/dof", "p from toys", "Error", "p from χ²", "Toys"],
                *test_rows,
            ],
            "Against the flux model (%)": [["Effect", *TESTED_ISOTOPES], *size_rows],
        }

    def plot(self) -> "Figure":
        """Draw the confidence regions of each effect, and the distributions of Δχ² under each hypothesis."""
        from nuctl.plots.analyses import (
            EffectPlotData,
            ToyDistribution,
            draw_hypotheses,
        )  # imports matplotlib

        distributions: dict[str, dict[str, ToyDistribution]] = {effect: {} for effect in self.effects}
        for row, name in enumerate(self.names):
            effect, _, carrier = name.partition("-")
            distributions[effect][carrier] = ToyDistribution(
                self.levels,
                self.tail_probabilities[row],
                self.delta_chi2[row],
                0 if self.p_is_bound[row] else self.p_values[row],
            )
        effects = map(
            EffectPlotData, self.effects, self.sizes, self.covariance, distributions.values(), strict=True
        )
        directions = {carrier: build_carrier_mask(carrier, TESTED_ISOTOPES).tolist() for carrier in CARRIERS}
        return draw_hypotheses(list(effects), directions)


def normalize_hypothesis_name(name: str, valid_names: Sequence[str] = HYPOTHESIS_NAMES) -> str:
    """Return the element of `valid_names` that matches `name`, ignoring case and treating '_' as '-'."""
    name_by_key = {valid_name.lower(): valid_name for valid_name in valid_names}
    if (key := str(name).lower().replace("_", "-")) not in name_by_key:
        raise InputError(f"the hypothesis is '{name}', but must be one of {', '.join(valid_names)}")
    return name_by_key[key]


def build_carrier_mask(carrier: str, isotopes: Sequence[str]) -> Array:
    """Return 1 for each of `isotopes` that has the effect under `carrier`, and 0 for the others."""
    return np.array([int(carrier in ("equal", isotope)) for isotope in isotopes])
