"""Reads a flux model from a user's spectrum table."""

from pathlib import Path

import numpy as np

from nuctl.arrays import Array
from nuctl.formats.tables import Column, Quantity, Table, read_table
from nuctl.spectra import ibd
from nuctl.spectra.base_curves import compute_base_flux, compute_base_yield
from nuctl.spectra.columns import EDGES, POINTS, YIELD_SPECTRUM, build_error_column, read_edges
from nuctl.spectra.flux_model import CELLS_MEV, Curve, FluxModel, build_scaled_curve, validate_normalization
from nuctl.spectra.folding import MAX_ENERGY_MEV, Folding
from nuctl.spectra.isotopes import KNOWN_ISOTOPES, build_isotope_axis, list_spellings
from nuctl.spectra.record import MAX_BINS

_FLUX = Quantity("1/MeV/fission", within=(0, 10), typical=(1e-5, 10))
_RELATIVE_ERROR = Quantity(within=(0, 10), typical=(1e-4, 1))
_RELATIVE_ERROR_SUFFIXES = {"rel_uncorr": ["rel_uncorr"], "rel_corr": ["rel_corr", "rel_norm"]}
# The tables of Mueller and of Estienne and Fallot have one column for each irradiation time.
_ABBREVIATIONS = {"U235": ("U5",), "U238": ("U8",), "Pu239": ("Pu9",), "Pu241": ("Pu1", "Pu41")}
_ALIASES_450_DAYS = {
    f"{spelling}_450d": isotope
    for isotope in KNOWN_ISOTOPES
    for spelling in (*list_spellings(isotope), *_ABBREVIATIONS.get(isotope, ()))
}
_ZERO_ALLOWED_FROM_MEV = 8


def read_flux_table(path: Path) -> FluxModel:
    """Read a flux model from a table of points or of bins.

    The table has either `e_mev` and fluxes in antineutrinos/MeV/fission, or `e_low_mev`, `e_high_mev` and
    mean yields in 1e-43 cm²/fission/MeV. Beyond its ends, each spectrum keeps its ratio to the base curve.
    """
    table = _read_columns(path)
    if "e_low_mev" in table:
        build_ratio, row_boundaries_mev = _build_binned_ratio, read_edges(table)[1:-1]
    else:
        build_ratio = _build_pointwise_ratio
        row_boundaries_mev = np.convolve(table.parse_increasing("e_mev"), [0.5, 0.5], "valid")
    curves = {
        isotope: build_scaled_curve(isotope, build_ratio(table, isotope))
        for isotope in KNOWN_ISOTOPES
        if isotope in table
    }
    isotopes = build_isotope_axis(curves)
    row_by_cell = np.searchsorted(row_boundaries_mev, CELLS_MEV)
    independent, correlated = np.zeros((2, len(isotopes), len(CELLS_MEV)))
    for isotope, curve in curves.items():
        validate_normalization(path, isotope, curve, CELLS_MEV)
        index = isotopes.index(isotope)
        relative_sigma = _read_error(table, f"{isotope}_sigma") / table.numbers(isotope).clip(min=1e-30)
        independent[index] = np.hypot(relative_sigma, _read_error(table, f"{isotope}_rel_uncorr"))[
            row_by_cell
        ]
        correlated[index] = _read_error(table, f"{isotope}_rel_corr")[row_by_cell]
    is_same_row = np.kron(np.eye(len(isotopes)), row_by_cell[:, None] == row_by_cell)
    covariance = np.outer(independent, independent) * is_same_row + np.outer(correlated, correlated)
    return FluxModel(path.name, curves, covariance)


def _read_columns(path: Path) -> Table:
    """Read the table in two passes, because the unit of the spectra depends on its energy columns."""
    energy_columns = (POINTS, EDGES[0])
    unitless_columns = tuple(_build_value_column(isotope, None) for isotope in KNOWN_ISOTOPES)
    table = read_table(path, [energy_columns, unitless_columns], aliases=_ALIASES_450_DAYS)
    quantity = YIELD_SPECTRUM if "e_low_mev" in table else _FLUX
    value_columns = tuple(_build_value_column(isotope, quantity) for isotope in KNOWN_ISOTOPES)
    error_columns = [
        error_column
        for value_column in value_columns
        if value_column.name in table
        for error_column in _build_error_columns(value_column, requires_prefix=len(table.headings) > 2)
    ]
    return read_table(path, [energy_columns, value_columns], [EDGES[1], *error_columns], _ALIASES_450_DAYS)


def _build_value_column(isotope: str, quantity: Quantity | None) -> Column:
    """Return the column of `isotope`. Another irradiation time, as in 'U5 12h', is no substitute for it."""
    abbreviations = _ABBREVIATIONS.get(isotope, ())
    message = f"may be meant as {isotope}; if so, give it that name, and if not, rename or remove it"
    aliases = (*list_spellings(isotope), *abbreviations)
    return Column(isotope, quantity, aliases, ambiguous_headings=dict.fromkeys(abbreviations, message))


def _build_error_columns(value_column: Column, requires_prefix: bool) -> list[Column]:
    """Return the absolute and the two relative error columns of `value_column`."""
    columns = [build_error_column(value_column, "sigma", requires_prefix)]
    for kind, suffixes in _RELATIVE_ERROR_SUFFIXES.items():
        aliases = [f"{name}_{suffix}" for name in value_column.aliases for suffix in suffixes]
        columns.append(Column(f"{value_column.name}_{kind}", _RELATIVE_ERROR, aliases))
    return columns


def _read_error(table: Table, column: str) -> Array:
    """Return an error column, or zeros if the table lacks it."""
    return table.numbers(column) if column in table else np.zeros(len(table))


def _read_positive_values(table: Table, isotope: str, energy_mev: Array) -> Array:
    """Return the column of `isotope`, which may be zero only in its high-energy tail."""
    values = table.numbers(isotope)
    is_valid = (values > 0) | ((energy_mev >= _ZERO_ALLOWED_FROM_MEV) & (values == 0))
    table.validate_rows(is_valid, lambda _: f"{isotope} must be above 0")
    return values.clip(min=1e-30)


def _build_pointwise_ratio(table: Table, isotope: str) -> Curve:
    """Return the ratio to the base curve, with the table's fluxes interpolated log-linearly."""
    points_mev = table.parse_increasing("e_mev")
    log_flux = np.log(_read_positive_values(table, isotope, points_mev))

    def compute_ratio(energy_mev: Array) -> Array:
        clipped_mev = energy_mev.clip(points_mev[0], points_mev[-1])
        return np.exp(np.interp(clipped_mev, points_mev, log_flux)) / compute_base_flux(isotope, clipped_mev)

    return compute_ratio


def _build_binned_ratio(table: Table, isotope: str) -> Curve:
    """Return a smooth ratio to the base curve that reproduces the table's mean in each bin."""
    edges_mev = read_edges(table)
    table.validate_rows(np.arange(len(table)) < MAX_BINS, lambda _: f"the limit is {MAX_BINS} bins")
    in_range = (edges_mev[1:] > ibd.THRESHOLD_MEV + 0.01) & (edges_mev[:-1] < MAX_ENERGY_MEV - 0.01)
    table.validate_rows(
        in_range, lambda _: f"the bin lies below the IBD threshold or above {MAX_ENERGY_MEV:g} MeV"
    )
    folding, values = Folding.build_ideal(edges_mev), _read_positive_values(table, isotope, edges_mev[:-1])
    base_yield = compute_base_yield(isotope, folding.energy_mev)
    return lambda energy_mev: (values @ folding.build_spline_basis(base_yield, energy_mev)).clip(min=0)
