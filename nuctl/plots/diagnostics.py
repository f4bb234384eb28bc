"""Diagnostic figures of a fit: its residuals, and the impacts of its pulls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure, SubFigure

from nuctl.arrays import Array
from nuctl.plots.style import COLOURS, create_figure, create_subfigures, format_label, get_marker_style

MAX_PULLS_SHOWN = 20
RESIDUAL_VARIABLES = ("time", "energy", "scatter", "detector", "row")


@dataclass(frozen=True, eq=False)
class DatasetResiduals:
    """The residuals of one dataset. The arrays are [residual]; dates are in days since 1970."""

    title: str
    energy_label: str
    has_dates: bool
    series: Array
    variables: Array
    coordinates: Array
    sigmas: Array

    @property
    def shown_variables(self) -> list[str]:
        """The variables that have a panel. A single detector's total is fitted, so it has none."""
        is_shown = (self.variables != "detector") | (len(set(self.series)) > 1)
        return [variable for variable in RESIDUAL_VARIABLES if variable in self.variables[is_shown]]


def draw_residuals(datasets: Sequence[DatasetResiduals]) -> Figure:
    """Draw one block per dataset, with one panel per variable and one marker style per series."""
    heights = [0.8 + 1.6 * len(dataset.shown_variables) for dataset in datasets]
    figure, subfigures = create_subfigures(6.8, heights)
    for subfigure, dataset in zip(subfigures, datasets, strict=True):
        _draw_dataset_residuals(subfigure, dataset)
    return figure


def _draw_dataset_residuals(subfigure: SubFigure, dataset: DatasetResiduals) -> None:
    series_names = list(dict.fromkeys(dataset.series))
    series_labels = list(map(format_label, series_names))
    panels = subfigure.subplots(len(dataset.shown_variables), squeeze=False)[:, 0]
    for variable, panel in zip(dataset.shown_variables, panels, strict=True):
        in_panel = dataset.variables == variable
        for index, (name, label) in enumerate(zip(series_names, series_labels, strict=True)):
            rows = in_panel & (dataset.series == name)
            x_values = np.full(rows.sum(), index) if variable == "detector" else dataset.coordinates[rows]
            if variable == "time" and dataset.has_dates:
                x_values = np.round(x_values * 86_400).astype("datetime64[s]")
            fill_style = "none" if index >= len(COLOURS) else "full"
            marker_style = get_marker_style(index) | {"markersize": 3, "fillstyle": fill_style}
            panel.plot(x_values, dataset.sigmas[rows], label=label, **marker_style)
        panel.axhspan(-2, 2, color="black", alpha=0.08, linewidth=0)
        panel.axhline(0, color="black", linewidth=0.6)
        y_limit = max(4, 1.1 * abs(dataset.sigmas[in_panel]).max())
        y_label = "Excess of χ² (σ)" if variable == "scatter" else "Data − fit (σ)"
        panel.set(ylabel=y_label, ylim=(-y_limit, y_limit))
        panel.tick_params(direction="in", top=True, right=True)
        _format_residual_x_axis(panel, variable, dataset, series_labels)
    panels[0].set_title(format_label(dataset.title), fontsize="medium")
    if len(series_names) > 1:
        handles = panels[0].lines[: len(series_names)]
        subfigure.legend(handles, series_labels, loc="outside lower center", ncols=4, frameon=False)


def _format_residual_x_axis(
    panel: Axes, variable: str, dataset: DatasetResiduals, series_labels: Sequence[str]
) -> None:
    if variable == "detector":
        panel.set_xticks(
            range(len(series_labels)), series_labels, rotation=90 * (len("".join(series_labels)) > 60)
        )
        panel.set_xlim(-0.5, len(series_labels) - 0.5)
    elif variable == "time" and dataset.has_dates:
        panel.xaxis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=10))
        panel.xaxis.set_major_formatter(ConciseDateFormatter(locator))
        panel.set_xlabel("Date (UTC)")
    else:
        labels = {"time": "Day", "row": "Row of the table"}
        panel.set_xlabel(labels.get(variable, f"{dataset.energy_label} (MeV)"))


def draw_impacts(
    pull_names: Array,
    shifts: Array,
    yield_errors: Array,
    shown_isotopes: Mapping[int, str],
    *,
    pulls: Array | None,
    pull_errors: Array | None,
) -> Figure:
    """Draw the pulls with the largest impact on the yields of two isotopes.

    Args:
        pull_names: [pull].
        shifts: Shift of the yields for a pull of 1, [pull, isotope].
        yield_errors: Total errors [isotope], which normalize `shifts` for the ranking.
        shown_isotopes: The names of the two isotopes, by index.
        pulls: Fitted values [pull]; None if the pulls were fixed.
        pull_errors: Their errors.
    """
    impact_sizes = np.linalg.norm((shifts / yield_errors)[:, list(shown_isotopes)], axis=1)
    shown_pulls = np.argsort(impact_sizes)[-MAX_PULLS_SHOWN:]
    rows, panel_count = np.arange(len(shown_pulls)), 1 if pulls is None else 2
    figure, axes = create_figure(
        1, panel_count, size=(8.0, 1.3 + 0.24 * len(rows)), sharey=True, squeeze=False
    )
    left_panel, right_panel = axes[0, 0], axes[0, -1]
    if pulls is not None and pull_errors is not None:
        left_panel.axvspan(-1, 1, color="black", alpha=0.08, linewidth=0)
        left_panel.errorbar(pulls[shown_pulls], rows, xerr=pull_errors[shown_pulls], **get_marker_style(4))
        left_panel.set_xlabel("Fitted pull (prior widths)")
    for (index, isotope), offset, hatch in zip(shown_isotopes.items(), (0.2, -0.2), ("", "///"), strict=True):
        bar_style = {"color": COLOURS[index], "label": format_label(isotope), "hatch": hatch}
        right_panel.barh(rows + offset, shifts[shown_pulls, index], 0.38, **bar_style)
    right_panel.axvline(0, color="black", linewidth=0.6)
    right_panel.set_xlabel(format_label("Shift for a pull of 1\n(1e-43 cm²/fission)"))
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    left_panel.set_yticks(rows, list(map(format_label, pull_names[shown_pulls])), fontsize=8)
    return figure
