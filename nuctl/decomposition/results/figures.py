"""Selects the figures that apply to a result, and passes its arrays to `nuctl.plots`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePath

import numpy as np
from matplotlib.figure import Figure

from nuctl.arrays import Array
from nuctl.decomposition.results.comparisons import ROW_VARIABLE
from nuctl.decomposition.results.names import list_dataset_settings, rename_datasets
from nuctl.decomposition.results.records import BandsData
from nuctl.errors import InputError
from nuctl.plots import bands as band_plots
from nuctl.plots import diagnostics, evolution, joint
from nuctl.reactor.experiment import Reactor
from nuctl.reactor.fuel import tabulate_burnup_curve
from nuctl.spectra.isotopes import MEASURED_ISOTOPE_INDICES
from nuctl.spectra.record import YIELD
from nuctl.statistics.ensemble import NORMAL_QUANTILES


def list_figure_names(bands: BandsData) -> list[str]:
    """Return the names of the figures that apply to `bands`, with the default figure first."""
    is_binned, evolving_groups = len(bands.centres_mev) > 1, bands.overview.get_evolving_groups()
    has_binned_evolution = is_binned and bands.overview.primary_dataset_index in evolving_groups
    is_applicable = {
        "spectra": is_binned,
        "data": bands.data_points is not None,
        "contours": bands.separate_yields is not None,
        "yield": bool(evolving_groups) or not is_binned,
        "evolution": has_binned_evolution,
        "residuals": bands.residuals is not None,
        "impacts": bands.impacts is not None,
        "bias": is_binned,
        "budget": is_binned,
        "slope": has_binned_evolution,
        "correlation": True,
    }
    if bands.is_total_only:
        # The figures of single isotopes would show only their priors.
        return ["spectra", *(name for name in ("data", "residuals") if is_applicable[name])]
    return [name for name in _DRAW_FUNCTIONS if is_applicable[name]]


def draw_figure(bands: BandsData, name: str | None) -> Figure:
    """Draw the figure `name`, or the default figure. Raise InputError if it does not apply to `bands`."""
    figure_names = list_figure_names(bands)
    if (name := name or figure_names[0]) not in figure_names:
        raise InputError(f"there is no figure '{name}'; this result has {', '.join(figure_names)}")
    return _DRAW_FUNCTIONS[name](bands)


def _build_plot_data(bands: BandsData) -> band_plots.SpectraPlotData:
    return band_plots.SpectraPlotData(
        isotopes=bands.isotopes,
        measured_indices=MEASURED_ISOTOPE_INDICES,
        energy_label=bands.energy_label,
        edges_mev=bands.edges_mev,
        value=bands.spectra.value,
        sigma=bands.spectra.sigma,
        model=bands.reference.spectra,
    )


def _get_dataset_labels(bands: BandsData) -> dict[str, str]:
    """Map each dataset's name in a joint fit to its label, which is a file's stem if that is unique."""
    names = bands.agreement.names.tolist() if bands.agreement else []
    stems = [PurePath(name).stem if name.endswith((".h5", ".hdf5")) else name for name in names]
    return {name: stem if stems.count(stem) == 1 else name for name, stem in zip(names, stems, strict=True)}


def _get_dataset_title(bands: BandsData, dataset_index: int) -> str:
    """Return the label of a dataset in a joint fit, or '' if there is only one dataset."""
    return _get_dataset_labels(bands)[bands.agreement.names[dataset_index]] if bands.agreement else ""


def _draw_spectra(bands: BandsData) -> Figure:
    spectra = bands.spectra
    title = "" if bands.smearing is None else "Regularised: all spectra include the smearing matrix"
    plot_data, band68, band95, truth = _build_plot_data(bands), spectra.band68, spectra.band95, spectra.truth
    if bands.is_total_only:
        total, weights = bands.total, bands.overview.mean_fractions[None]
        plot_data = replace(
            plot_data,
            isotopes=["Total"],
            measured_indices=[0],
            value=total.value[None],
            sigma=total.sigma[None],
            model=weights @ plot_data.model,
        )
        band68, band95 = (total.value + np.outer(NORMAL_QUANTILES, total.sigma)).reshape(2, 2, 1, -1)
        truth = None if truth is None else weights @ truth
    return band_plots.draw_bands(plot_data, band68, band95, truth, title=title)


def _draw_data_and_fit(bands: BandsData) -> Figure:
    """Draw one panel for each spectrum of each dataset."""
    points, agreement, panels = bands.data_points, bands.agreement, []
    assert points and agreement
    for index, series in dict.fromkeys(zip(points.datasets.tolist(), points.series.tolist(), strict=True)):
        rows = np.flatnonzero((points.datasets == index) & (points.series == series))
        variable, unit = str(points.variables[rows[0]]), str(points.units[rows[0]])
        title = _get_dataset_title(bands, index) + f": {series}" * bool(series)
        chi2_summary = f"χ² = {agreement.chi2[index]:,.1f} for {agreement.values[index]:,.0f} values"
        if len(rows) < np.count_nonzero(points.datasets == index):
            chi2_summary += " in all spectra"
        arrays = (points.low, points.high, points.measured, points.error, points.fitted, points.model)
        panels.append(
            joint.DataPanel(
                f"{title}\n{chi2_summary}",
                variable if variable == ROW_VARIABLE else f"{variable} (MeV)",
                f"IBD yield ({unit})" if unit == YIELD else unit[0].upper() + unit[1:],
                variable != ROW_VARIABLE,
                *(array[rows] for array in arrays),
            )
        )
    return joint.draw_data_and_fit(panels)


def _draw_yield_contours(bands: BandsData) -> Figure:
    separate, indices = bands.separate_yields, MEASURED_ISOTOPE_INDICES
    assert separate and bands.agreement

    def select_measured(label: str, value: Array, covariance: Array) -> joint.YieldEstimate:
        return joint.YieldEstimate(label, value[indices], covariance[np.ix_(indices, indices)])

    labels = [_get_dataset_title(bands, index) for index in range(len(bands.agreement.names))]
    title = f"68% and 95% regions, from {bands.edges_mev[0]:g} to {bands.edges_mev[-1]:g} MeV"
    if shape_only_labels := [label for index, label in enumerate(labels) if index not in separate.datasets]:
        title += f"\nNo region for a free scale: {', '.join(shape_only_labels)}"
    integration = np.kron(np.eye(len(bands.isotopes)), np.diff(bands.edges_mev))
    model, yields = bands.reference.model, bands.yields
    return joint.draw_yield_contours(
        [bands.isotopes[index] for index in indices],
        select_measured("All datasets", yields.value, yields.covariance),
        [
            select_measured(labels[index], *estimate)
            for index, *estimate in zip(separate.datasets, separate.value, separate.covariance, strict=True)
        ],
        model=select_measured(
            "Flux model", integration @ model.value.ravel(), integration @ model.covariance @ integration.T
        ),
        truth=None if yields.truth is None else yields.truth[indices],
        title=title,
    )


def _draw_yield_trends(bands: BandsData) -> Figure:
    """Draw one panel per dataset with fuel evolution, or one panel of all groups if no dataset has any."""
    overview = bands.overview
    panels = [
        (_get_dataset_title(bands, dataset_index), groups)
        for dataset_index, groups in overview.get_evolving_groups().items()
    ]
    trends = [
        evolution.YieldTrend(
            title,
            overview.f239[groups],
            overview.measured[groups],
            overview.error[groups],
            overview.fitted[groups],
            None if overview.model is None else overview.model[groups],
        )
        for title, groups in panels or [("", np.argsort(overview.f239))]
    ]
    return evolution.draw_yield_trends(trends)


def _draw_fuel_evolution(bands: BandsData) -> Figure:
    overview, burnup_curve = bands.overview, None
    # The burn-up is known only for a simulation.
    if bands.spectra.truth is not None and overview.primary_dataset_index == 0:
        burnup_curve = tabulate_burnup_curve(
            Reactor(**bands.settings["dataset"]["experiment"]["reactors"][0])
        )
    return evolution.draw_fuel_evolution(
        bands.isotopes,
        overview.fractions,
        overview.counts,
        overview.edges_mev,
        title=_get_dataset_title(bands, overview.primary_dataset_index),
        burnup_curve=burnup_curve,
    )


def _draw_residuals(bands: BandsData) -> Figure:
    """Draw each dataset's residuals on its own axes."""
    residuals, blocks = bands.residuals, []
    assert residuals
    label_by_name = _get_dataset_labels(bands) or {"": ""}
    dataset_settings = list_dataset_settings(bands.settings, len(label_by_name))
    for (name, label), settings in zip(label_by_name.items(), dataset_settings, strict=True):
        prefix = f"{name}: " if name else ""
        rows = (residuals.series == name) | np.strings.startswith(residuals.series, prefix)
        is_prompt = bool(settings.get("experiment", {}).get("response"))
        blocks.append(
            diagnostics.DatasetResiduals(
                label,
                "Prompt energy" if is_prompt else "Neutrino energy",
                bool(settings.get("dated")),
                np.array([series.removeprefix(prefix) for series in residuals.series[rows]]),
                residuals.against[rows],
                residuals.place[rows],
                residuals.sigmas[rows],
            )
        )
    return diagnostics.draw_residuals(blocks)


def _draw_impacts(bands: BandsData) -> Figure:
    assert bands.impacts
    return diagnostics.draw_impacts(
        rename_datasets(bands.impacts.pulls, _get_dataset_labels(bands)),
        bands.impacts.shifts,
        bands.yields.sigma,
        {index: bands.isotopes[index] for index in MEASURED_ISOTOPE_INDICES},
        pulls=bands.pulls,
        pull_errors=bands.pull_errors,
    )


def _draw_bias(bands: BandsData) -> Figure:
    spectra, is_noiseless = bands.spectra, bands.settings.get("dataset", {}).get("noiseless")
    return band_plots.draw_bias(
        _build_plot_data(bands),
        spectra.bias,
        spectra.bias_error,
        label="Mean minus mode" if bands.quality.r_hat else "Toy mean minus toy truth",
        noiseless_truth=spectra.truth if is_noiseless else None,
    )


def _draw_budget(bands: BandsData) -> Figure:
    return band_plots.draw_budget(_build_plot_data(bands), bands.sources.tolist(), bands.spectra.budget)


def _draw_slope(bands: BandsData) -> Figure:
    fraction_slopes = bands.overview.fraction_slopes
    slope = bands.spectra.combine(fraction_slopes)
    return band_plots.draw_slope(
        _build_plot_data(bands),
        slope.value,
        slope.sigma,
        fraction_slopes @ bands.reference.spectra,
        title=_get_dataset_title(bands, bands.overview.primary_dataset_index),
    )


def _draw_correlation(bands: BandsData) -> Figure:
    return band_plots.draw_correlation(_build_plot_data(bands), bands.spectra.covariance)


_DRAW_FUNCTIONS: dict[str, Callable[[BandsData], Figure]] = {
    "spectra": _draw_spectra,
    "yield": _draw_yield_trends,
    "data": _draw_data_and_fit,
    "contours": _draw_yield_contours,
    "evolution": _draw_fuel_evolution,
    "residuals": _draw_residuals,
    "impacts": _draw_impacts,
    "bias": _draw_bias,
    "budget": _draw_budget,
    "slope": _draw_slope,
    "correlation": _draw_correlation,
}
