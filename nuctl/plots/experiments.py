"""Figures of measured against evaluated fission yields: per experiment, and for held-out points."""

import re
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from nuctl.formats.display import format_with_uncertainty
from nuctl.plots.style import create_figure, get_line_style, get_marker_style

PULL_AXIS_LIMIT = 8


class _LazyExperimentFigures(Mapping[str, Figure]):
    """Draws each figure on access, because hundreds of figures would exhaust the memory."""

    def __init__(self, experiments: pd.DataFrame, points: pd.DataFrame, outlier_pull: float) -> None:
        self._experiments, self._points, self._outlier_pull = experiments, points, outlier_pull
        self._row_by_name: dict[str, int] = {}
        for row, entry in enumerate(experiments.entry):
            name = "entry-" + re.sub(r"[^\w.-]", "_", entry)[:100]
            self._row_by_name[f"{name}-{row}" if name in self._row_by_name else name] = row

    def __getitem__(self, name: str) -> Figure:
        experiment = self._experiments.iloc[self._row_by_name[name]]
        points = self._points[self._points.entry == experiment.entry]
        return draw_experiment(experiment, points, self._outlier_pull)

    def __iter__(self) -> Iterator[str]:
        return iter(self._row_by_name)

    def __len__(self) -> int:
        return len(self._row_by_name)


def build_experiment_figures(
    experiments: pd.DataFrame, points: pd.DataFrame, outlier_pull: float
) -> Mapping[str, Figure]:
    """Return a lazy mapping from a unique file name to the figure of each row of `experiments`."""
    return _LazyExperimentFigures(experiments, points, outlier_pull)


def draw_experiment(experiment: pd.Series, points: pd.DataFrame, outlier_pull: float) -> Figure:
    """Draw the ratios and pulls of one experiment's `points`, with dotted lines at ±`outlier_pull`."""
    ratios, pulls = points["yield"] / points.fitted, points.pull.clip(-PULL_AXIS_LIMIT, PULL_AXIS_LIMIT)
    figure, (ratio_panel, pull_panel) = create_figure(
        2, 1, size=(7.5, 5.6), sharex=True, height_ratios=(3, 2)
    )
    for series_index, (kind, group) in enumerate(points.groupby("kind")):
        marker_style, label = get_marker_style(series_index), kind.replace("_", " ")
        errors = group.uncertainty.fillna(0) / group.fitted
        ratio_panel.errorbar(
            group.A, ratios[group.index], errors, label=label, elinewidth=0.6, **marker_style
        )
        pull_panel.plot(group.A, pulls[group.index], **marker_style)
    if len(outliers := points[points.outlier]):
        outlier_style = {
            "marker": "o",
            "markersize": 9,
            "color": "black",
            "fillstyle": "none",
            "linestyle": "",
        }
        ratio_panel.plot(outliers.A, ratios[outliers.index], label="outlier", **outlier_style)
        pull_panel.plot(outliers.A, pulls[outliers.index], **outlier_style)
    ratio_panel.axhline(1, color="black", linewidth=0.6)
    title = f"Entry {experiment.entry}: median noise {100 * experiment.noise:.2g}%"
    if np.isfinite(scale := experiment.normalisation):
        scale_error = experiment.normalisation_uncertainty
        band_style = {"color": "grey", "alpha": 0.3, "linewidth": 0, "label": "normalisation"}
        ratio_panel.axhspan(scale - scale_error, scale + scale_error, **band_style)
        title += f", normalisation {format_with_uncertainty(scale, scale_error)}"
    y_scale = "log" if ratios.max() > 4 or ratios.min() < 0.2 else "linear"
    ratio_panel.set(ylabel="Measured / evaluated", yscale=y_scale)
    ratio_panel.set_title("\n".join(filter(None, [title, experiment.remark])).replace("$", r"\$"))
    ratio_panel.legend(frameon=False, ncols=2)
    pull_panel.axhspan(-1, 1, color="grey", alpha=0.2, linewidth=0)
    for threshold in (-outlier_pull, outlier_pull):
        pull_panel.axhline(threshold, color="black", linewidth=0.6, linestyle=":")
    pull_panel.set(xlabel="Mass number A", ylabel=f"Pull (up to ±{PULL_AXIS_LIMIT})")
    pull_panel.xaxis.get_major_locator().set_params(integer=True)
    return figure


def draw_held_out_errors(rows: pd.DataFrame) -> Figure:
    """Draw the cumulative distribution of |ln(predicted / measured)| for each method in `rows`."""
    figure, panel = create_figure()
    for series_index, (method, group) in enumerate(rows.groupby("method", sort=False)):
        errors_percent = np.sort(100 * abs(np.log(group.predicted / group["yield"])))
        cumulative_percent = np.linspace(0, 100, len(group) + 1)[1:]
        panel.plot(errors_percent, cumulative_percent, label=method, **get_line_style(series_index))
    panel.set(xlabel="|ln(predicted / measured)| (%)", ylabel="Points within that error (%)")
    panel.set(xlim=(0, 50), ylim=(0, 100))
    panel.legend(frameon=False)
    return figure
