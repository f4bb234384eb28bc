"""Import of one detector's released spectrum, with background columns and without a power history."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.settings import merge_settings
from nuctl.formats.tables import Column, Quantity, Table, read_table
from nuctl.formats.tables.columns import normalize_name
from nuctl.reactor.data.dataset import CountData, Dataset
from nuctl.reactor.experiment import Background, Experiment
from nuctl.reactor.history import SECONDS_PER_DAY, ReactorOperation
from nuctl.reactor.importers.records import COUNTS_COLUMN, check_total_counts
from nuctl.reactor.importers.release_settings import SpectrumLayout
from nuctl.reactor.simulation import build_binned_model
from nuctl.reactor.systematics_settings import TIME_DEPENDENT_SYSTEMATICS
from nuctl.reactor.time_axis import TimeAxis
from nuctl.reactor.transfer import build_transfer_and_history
from nuctl.spectra.binned_model import BinnedFluxModel
from nuctl.spectra.columns import EDGE_COLUMNS, EDGES, ENERGY, read_edges
from nuctl.spectra.folding import EDGE_TOLERANCE_MEV
from nuctl.spectra.isotopes import KNOWN_ISOTOPES
from nuctl.spectra.priors import build_priors

CENTRE_COLUMNS = (Column("e_mev", ENERGY), Column("width_mev", replace(ENERGY, typical=(1e-3, 150))))
# A load outside this range indicates a wrong unit of the rate, the power, the baselines or the protons.
LOAD_RANGE = (0.2, 1.25)
# A background's column may differ from its prior rate by this factor, times this many standard deviations.
MAX_RATE_RATIO, MAX_DEVIATION_SIGMAS = 1.5, 5


def read_spectrum_release(layout: SpectrumLayout, experiment: Experiment) -> Dataset:
    """Build a dataset of one sample. The backgrounds' shapes are columns, and their rates are settings."""
    if len(experiment.detectors) > 1:
        raise InputError("detectors: a release with [spectrum] has one detector")
    table = _read_spectrum_table(layout, experiment)
    edges_mev = _read_bin_edges(table)
    factors = np.diff(edges_mev) / layout.per_mev if layout.per_mev else 1
    counts = table.numbers("counts") * factors
    counts = counts.round() if layout.per_mev else counts  # scaled values are published with few digits
    shapes = {item.name: table.numbers(item.name) * factors for item in experiment.backgrounds}
    for background in experiment.backgrounds:
        _validate_background(background, shapes[background.name].sum() / layout.live_days, table)

    experiment = _complete_experiment(experiment, layout, edges_mev)
    reference = build_binned_model(experiment, KNOWN_ISOTOPES[: len(layout.fuel)])
    data = _build_count_data(layout, experiment, reference, counts, shapes)
    remarks = [table.describe(), f"{counts.sum():,.0f} candidates in {len(counts)} bins."]
    if layout.unoscillated_per_day:
        data, load = _normalize_to_stated_rate(data, layout, reference)
        remarks.append(f"With the flux model, the unoscillated rate implies a mean load of {load:.3f}.")
    remarks += check_total_counts(data, reference.spectra, experiment, table.path)
    settings = {"experiment": experiment.model_dump(mode="json"), "dated": False}
    return Dataset(
        data, reference, build_priors(experiment.priors, reference), settings, remarks=tuple(remarks)
    )


def _read_spectrum_table(layout: SpectrumLayout, experiment: Experiment) -> Table:
    backgrounds = [Column(item.name, Quantity(within=(0, np.inf))) for item in experiment.backgrounds]
    names = [column.name for column in (COUNTS_COLUMN, *EDGES, *CENTRE_COLUMNS, *backgrounds)]
    if unknown_names := set(layout.headings) - set(names):
        raise InputError(f"spectrum.headings: '{min(unknown_names)}' is none of {', '.join(names)}")
    aliases = {heading: name for name, heading in layout.headings.items()}
    bin_columns = zip(EDGES, CENTRE_COLUMNS, strict=True)
    table = read_table(layout.table, [*bin_columns, COUNTS_COLUMN, *backgrounds], aliases=aliases)
    for name, heading in layout.headings.items():
        if name not in table or normalize_name(heading) not in normalize_name(table.headings[name].text):
            raise InputError(f"{table.path}: the column {name} is not '{heading}', as spectrum.headings says")
    return table


def _read_bin_edges(table: Table) -> Array:
    """Return the edges in MeV of contiguous bins, from their edges or from their centres and widths."""
    if "e_low_mev" in table:
        return read_edges(table)
    if "width_mev" not in table:
        raise InputError(f"{table.path}: the column e_mev needs a column width_mev")
    centres_mev, widths_mev = table.parse_increasing("e_mev"), table.numbers("width_mev")
    edges_mev = (centres_mev[0] - widths_mev[0] / 2 + np.append(0, widths_mev.cumsum())).round(9)
    table.validate_rows(
        (abs(edges_mev[:-1] + widths_mev / 2 - centres_mev) < EDGE_TOLERANCE_MEV) & (widths_mev > 0),
        lambda row: (
            f"the bin has its centre at {centres_mev[row]:g} MeV and a width of {widths_mev[row]:g}, but the "
            f"previous bin ended at {edges_mev[row]:g}"
        ),
    )
    return edges_mev


def _validate_background(background: Background, column_rate_per_day: float, table: Table) -> None:
    """Raise InputError unless `background` has only a prior rate, with which its column roughly agrees."""
    if unused_keys := background.model_fields_set & {"rate_table", "table", "shape"}:
        raise InputError(
            f"background {background.name}: its shape is a column of {table.path}, so remove "
            f"{min(unused_keys)}"
        )
    (rate_per_day,) = background.events_per_day or ()
    max_ratio = MAX_RATE_RATIO * (1 + MAX_DEVIATION_SIGMAS * background.rate_uncertainty)
    if not rate_per_day / max_ratio < column_rate_per_day < rate_per_day * max_ratio:
        raise InputError(
            f"{table.path}: the column '{table.headings[background.name].text}' has "
            f"{column_rate_per_day:.3g} events per day, but events_per_day is {rate_per_day:g}; "
            "check spectrum.per_mev and live_days"
        )


def _complete_experiment(experiment: Experiment, layout: SpectrumLayout, edges_mev: Array) -> Experiment:
    """Return `experiment` with the bins of the table, and with defaults that need no power history."""
    absent_systematics = [*TIME_DEPENDENT_SYSTEMATICS, *["protons"] * bool(layout.unoscillated_per_day)]
    defaults: dict[str, Any] = {
        "corrections": {"non_equilibrium": "dayabay", "spent_fuel": "dayabay"},
        "systematics": {name: {"correlated": 0, "uncorrelated": 0} for name in absent_systematics},
    }
    settings = merge_settings(defaults, experiment.model_dump(exclude_unset=True))
    return Experiment(**settings | {"binning": {"edges_mev": edges_mev.tolist()}})


def _build_count_data(
    layout: SpectrumLayout,
    experiment: Experiment,
    reference: BinnedFluxModel,
    counts: Array,
    shapes: dict[str, Array],
) -> CountData:
    """Build one sample of `layout.live_days`, in which each reactor has its `power_gw`."""
    power_gw = np.array([[reactor.power_gw for reactor in experiment.reactors]])
    fractions = np.tile(np.divide(layout.fuel, sum(layout.fuel)), (*power_gw.shape, 1))
    operation = ReactorOperation(
        np.array([[0, layout.live_days]]), power_gw, fractions, isotopes=reference.isotopes
    )
    livetime_s, efficiency = [[layout.live_days * SECONDS_PER_DAY]], [[experiment.detectors[0].efficiency]]
    edge_columns = dict(zip(EDGE_COLUMNS, (reference.edges_mev[:-1], reference.edges_mev[1:]), strict=True))
    backgrounds = tuple(item.model_copy(update={"table": Path(item.name)}) for item in experiment.backgrounds)
    transfer, history = build_transfer_and_history(
        experiment.model_copy(update={"backgrounds": backgrounds}),
        reference.folding,
        reference.curves,
        (operation, np.array(livetime_s), np.array(efficiency)),
        TimeAxis(False, layout.live_days, layout.table),
        {Path(name): edge_columns | {"counts": shape} for name, shape in shapes.items()},
    )
    return CountData(transfer, history, partial(iter, [counts[None, None]]))


def _normalize_to_stated_rate(
    data: CountData, layout: SpectrumLayout, reference: BinnedFluxModel
) -> tuple[CountData, float]:
    """Scale the reactors' power so that the flux model gives the stated rate. Also return that factor."""
    assert layout.unoscillated_per_day and layout.unoscillated_error_per_day
    transfer, history, folding = data.transfer, data.history, reference.folding
    propagation = transfer.propagation
    assert propagation
    unoscillated = transfer.nominal * propagation.compute_ratio(
        np.ones_like(propagation.compute_survival(propagation.mixing))
    )
    exposure = history.compute_channel_exposure()[0, :, 0] / (history.efficiency.item() * layout.live_days)
    # Per day, before the efficiency, and extrapolated from the bins to all energies.
    emitted = history.fission_fractions[0, 0] @ reference.curves
    acceptance = folding(emitted) @ np.diff(folding.edges_mev) / (emitted @ folding.weights_mev)
    rates = unoscillated[0] * exposure * (propagation.reactor_indices >= 0) / acceptance  # [bin, channel]
    fission_rates, steady_rates = np.hsplit(rates, [transfer.fission_channel_count])
    weights = fission_rates.reshape(len(rates), transfer.reactor_count, -1).sum(axis=1).T  # [isotope, bin]
    full_load_rate = np.vdot(weights, reference.spectra)
    load = (layout.unoscillated_per_day - steady_rates.sum()) / full_load_rate
    if not LOAD_RANGE[0] < load < LOAD_RANGE[1]:
        raise InputError(
            f"spectrum.unoscillated_per_day is {layout.unoscillated_per_day:g}, but the reactors give "
            f"{full_load_rate + steady_rates.sum():.4g} at full power; check the units of power_gw, "
            "baselines_m and protons"
        )
    relative_error = layout.unoscillated_error_per_day / (load * full_load_rate)
    transfer = transfer.constrain_rate(weights / full_load_rate, relative_error)
    return replace(data, transfer=transfer, history=replace(history, power_gw=load * history.power_gw)), load
