"""The result of a cross-validation: predictions for held-out measurements, and their scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nuctl.formats.display import TableDisplayMixin, Tables, format_dataframe_rows
from nuctl.formats.files import PathLike, validate_output_paths
from nuctl.nuclear.measurements.table import format_isomer_column
from nuctl.yields import storage
from nuctl.yields.results.scatter import compute_measurement_intervals

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LIBRARY_GAP_MEV = (1, 13)  # the libraries have no yields in this range
LIBRARY_GAP_LABEL = "1-13 MeV"
PLAIN_INTERVAL_RELATIVE_ERROR = 0.05
_PERCENT_HEADINGS = {
    "median_error": "error %",
    "coverage68": "in 68%",
    "coverage95": "in 95%",
    "measured68": "in new 68%",
    "measured95": "in new 95%",
    "plain68": "in plain",
}


@dataclass(frozen=True, repr=False)
class Validation(TableDisplayMixin):
    """The predictions of a cross-validation.

    Attributes:
        rows: One row per held-out point and method, with the measurement, the prediction, its uncertainty and
            the 68% and 95% intervals, in yield per fission.
        settings: The target, preset, folds, learners, draw count and seed.
    """

    rows: pd.DataFrame
    settings: dict[str, Any]

    @property
    def scores(self) -> pd.DataFrame:
        """The median error and interval coverage by fold, neutron energy range, kind and method."""
        return compute_scores(self.rows, ["fold", "neutrons", "kind"])

    @property
    def pooled(self) -> pd.DataFrame:
        """The scores pooled over folds, for the kinds "all", "independent" and "cumulative"."""
        kinds = np.where(self.rows.kind.str.endswith("independent"), "independent", "cumulative")
        rows = pd.concat([self.rows.assign(kind="all"), self.rows.assign(kind=kinds)])
        return compute_scores(rows, ["neutrons", "kind"])

    def to_dataframe(self) -> pd.DataFrame:
        """Return `rows`, with the isomer column formatted as in a measurement table."""
        return format_isomer_column(self.rows)

    def plot(self) -> "Figure":
        """Plot the cumulative distribution of each method's errors."""
        from nuctl.plots.experiments import draw_held_out_errors

        return draw_held_out_errors(self.rows)

    def format_tables(self) -> Tables:
        """Format the pooled scores, and then the scores of each fold."""

        def format_scores(scores: pd.DataFrame) -> list[list[str]]:
            percent = {heading: (100 * scores[name]).round(1) for name, heading in _PERCENT_HEADINGS.items()}
            table = scores[["kind", "method", "points"]].assign(**percent, converged=scores.converged)
            return format_dataframe_rows(table)

        frames = {f"All folds; neutrons: {beam}": scores for beam, scores in self.pooled.groupby("neutrons")}
        for (fold, beam), scores in self.scores.groupby(["fold", "neutrons"]):
            frames[f"Without {fold}; neutrons: {beam}"] = scores
        return {title: format_scores(scores) for title, scores in frames.items()}

    def save(self, path: PathLike, *, force: bool = False) -> Path:
        """Write the rows to the HDF5 file `path`, and return the path. `force` allows overwriting."""
        validate_output_paths(path, force=force)
        storage.VALIDATION.write(
            Path(path), storage.serialize_frame("point", self.rows), settings=self.settings
        )
        return Path(path)


def read_validation(path: PathLike) -> Validation:
    """Read a file written by `Validation.save`."""
    with storage.VALIDATION.open(Path(path)) as file:
        return Validation(storage.read_points(file), file.settings)


def is_in_library_gap(points: pd.DataFrame) -> pd.Series:
    """Return the mask of the monoenergetic points within LIBRARY_GAP_MEV."""
    return (points.beam == "mono") & points.energy_MeV.between(*LIBRARY_GAP_MEV)


def compute_scores(rows: pd.DataFrame, group_columns: Sequence[str]) -> pd.DataFrame:
    """Compute the median |ln(predicted / measured)| and the interval coverage, by `group_columns` and method.

    The "measured" intervals are those that `predict` gives for a new measurement, whose stated uncertainty
    is unknown. The "plain" interval adds the predicted uncertainty, the stated one and 5% in quadrature.
    """
    measured = rows["yield"]
    plain_uncertainty = np.sqrt(
        rows.predicted_uncertainty**2
        + rows.uncertainty.fillna(0) ** 2
        + (PLAIN_INTERVAL_RELATIVE_ERROR * measured) ** 2
    )
    coverage_masks = {
        f"coverage{level}": measured.between(rows[f"low{level}"], rows[f"high{level}"]) for level in (68, 95)
    }
    predictions = rows.assign(**{"yield": rows.predicted, "uncertainty": rows.predicted_uncertainty})
    intervals = compute_measurement_intervals(predictions)
    coverage_masks |= {
        f"measured{level}": measured.between(*intervals.filter(like=str(level)).to_numpy().T)
        for level in (68, 95)
    }
    coverage_masks["plain68"] = abs(measured - rows.predicted) < plain_uncertainty
    rows = rows.assign(
        neutrons=np.where(is_in_library_gap(rows), LIBRARY_GAP_LABEL, "other"),
        error=abs(np.log(rows.predicted / measured)),
        **{name: mask.astype(float).where(rows.low95.notna()) for name, mask in coverage_masks.items()},
    )
    scores = rows.groupby([*group_columns, "method"], sort=False).agg(
        points=("error", "size"),
        median_error=("error", "median"),
        **{name: (name, "mean") for name in coverage_masks},
        converged=("converged", "min"),  # "NO" sorts before "yes"
    )
    return scores.reset_index().sort_values(list(group_columns), kind="stable", ignore_index=True)
