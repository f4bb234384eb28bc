"""Columns common to many input tables: energy bins and fission fractions."""

from dataclasses import replace
from itertools import compress

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.tables import Column, Quantity, Table
from nuctl.spectra.folding import EDGE_TOLERANCE_MEV
from nuctl.spectra.isotopes import (
    EXTRA_ISOTOPES,
    FRACTION_SUM_TOLERANCE,
    KNOWN_ISOTOPES,
    MAIN_ISOTOPES,
    Isotopes,
    build_isotope_axis,
    list_fraction_columns,
    list_spellings,
)
from nuctl.spectra.record import SPECTRUM

EDGE_COLUMNS = ("e_low_mev", "e_high_mev")
# Backgrounds are tabulated up to 100 MeV.
ENERGY = Quantity("MeV", within=(0, 150), typical=(0.1, 150))
POINTS = Column("e_mev", replace(ENERGY, typical=(1, 150)), ("energy_mev",))
EDGES = (
    Column("e_low_mev", ENERGY, ("e_lo_mev", "e_min_mev")),
    Column("e_high_mev", ENERGY, ("e_hi_mev", "e_max_mev")),
)
YIELD_SPECTRUM = Quantity(SPECTRUM, within=(-1, 10), typical=(1e-5, 10))


def build_fraction_column(isotope: str) -> Column:
    """Return the column of an isotope's fission fraction, such as f235, with its aliases."""
    spellings = list_spellings(isotope)
    return Column(f"f{isotope[-3:]}", Quantity(), (*spellings, *(f"f{name}" for name in spellings)))


# These columns declare no range: `read_fission_fractions` checks their sum.
FRACTIONS = tuple(map(build_fraction_column, MAIN_ISOTOPES))
# nuctl has no spectra of these isotopes. Their fractions are read to check that they are negligible.
_UNSUPPORTED_ISOTOPES = ("U236", "Pu242")
OTHER_FRACTIONS = tuple(map(build_fraction_column, EXTRA_ISOTOPES + _UNSUPPORTED_ISOTOPES))


def build_error_column(value_column: Column, suffix: str, requires_prefix: bool) -> Column:
    """Return the column of `value_column`'s absolute errors, named with `suffix`."""
    aliases = [f"{alias}_{error}" for alias in value_column.aliases for error in ("err", "error", "sigma")]
    name = f"{value_column.name}_{suffix}"
    return Column(name, None, aliases, value_column.name, requires_prefix=requires_prefix)


def read_fission_fractions(table: Table, is_operating: Array | bool = True) -> tuple[Array, Isotopes]:
    """Return the fission fractions [row, isotope] and their isotope axis.

    Rows in which `is_operating` is False may be blank, and are returned as zeros.
    """
    main_fractions = _read_fraction_columns(table, MAIN_ISOTOPES, is_operating, blank=np.nan)
    isotopes = select_fraction_isotopes(table, main_fractions.sum(axis=1))
    fractions = _read_fraction_columns(table, isotopes, is_operating, blank=0)
    sums = fractions.sum(axis=1)
    table.validate_rows(
        (abs(sums - 1) <= FRACTION_SUM_TOLERANCE) | np.logical_not(is_operating),
        lambda row: (
            f"the fission fractions sum to {sums[row]:.4g}, not 1"
            + ("; they look like percent, so divide by 100 or add % signs" if 90 < sums[row] < 110 else "")
        ),
    )
    return fractions, isotopes


def select_fraction_isotopes(table: Table, main_sums: Array) -> Isotopes:
    """Return the isotope axis for a table of fission fractions or rates.

    Minor isotopes are neglected if together they stay within `FRACTION_SUM_TOLERANCE` in every row.
    Otherwise each extra isotope with a nonzero column joins the axis. `main_sums` [row] is the sum over the
    main isotopes. Raises InputError if the unsupported isotopes exceed the tolerance.
    """
    minor_isotopes = EXTRA_ISOTOPES + _UNSUPPORTED_ISOTOPES
    columns = list_fraction_columns(minor_isotopes)
    values = np.abs([table.numbers(name, blank=0) if name in table else 0 * main_sums for name in columns])
    fractions = values / (main_sums + values.sum(axis=0) + 1e-300)  # [minor isotope, row]
    is_shutdown = (main_sums == 0) & ~values[: len(EXTRA_ISOTOPES)].any(axis=0)
    if ((fractions.sum(axis=0) <= FRACTION_SUM_TOLERANCE) | is_shutdown).all():
        return MAIN_ISOTOPES
    unsupported, unsupported_columns = fractions[len(EXTRA_ISOTOPES) :], columns[len(EXTRA_ISOTOPES) :]
    table.validate_rows(
        (unsupported.sum(axis=0) <= FRACTION_SUM_TOLERANCE) | is_shutdown,
        lambda row: (
            f"{unsupported_columns[unsupported[:, row].argmax()]} gives {unsupported[:, row].sum():.1%} of "
            f"the fissions, but nuctl has spectra only of {', '.join(KNOWN_ISOTOPES)}, and others may give "
            f"{FRACTION_SUM_TOLERANCE:.1%}"
        ),
    )
    return build_isotope_axis(compress(EXTRA_ISOTOPES, values.any(axis=1)))


def _read_fraction_columns(
    table: Table, isotopes: Isotopes, is_operating: Array | bool, blank: float
) -> Array:
    """Return the columns of `isotopes` as [row, isotope]. Raise InputError for a negative or NaN value."""
    columns = list_fraction_columns(isotopes)
    fractions = np.column_stack([table.numbers(column, blank=blank) for column in columns])
    fractions = np.where(np.reshape(is_operating, (-1, 1)), fractions, 0)
    table.validate_rows(
        fractions.min(axis=1) >= 0,
        lambda row: f"{columns[np.argmin(fractions[row] >= 0)]} must be a number, 0 or more",
    )
    return fractions


def read_edges(table: Table) -> Array:
    """Return the bin edges in MeV of a table with one contiguous bin per row."""
    if "e_high_mev" not in table:
        table.reject_row(0, "there is a column e_low_mev but no e_high_mev")
    low, high = table.parse_increasing("e_low_mev"), table.numbers("e_high_mev")
    table.validate_rows(high > low, lambda _: "e_high_mev must be above e_low_mev")
    is_contiguous = np.append(True, abs(low[1:] - high[:-1]) < EDGE_TOLERANCE_MEV)
    table.validate_rows(
        is_contiguous, lambda row: f"the bin starts at {low[row]:g}, but the last ended at {high[row - 1]:g}"
    )
    return np.append(low, high[-1])


def match_bins(table: Table, edges_mev: Array) -> Array:
    """Return the index of each row's bin in `edges_mev`. Raise InputError for a row that matches none."""
    low, high = (table.numbers(column) for column in EDGE_COLUMNS)
    bins = np.searchsorted(edges_mev, low - EDGE_TOLERANCE_MEV).clip(max=len(edges_mev) - 2)
    table.validate_rows(
        np.maximum(abs(edges_mev[bins] - low), abs(edges_mev[bins + 1] - high)) <= EDGE_TOLERANCE_MEV,
        lambda row: (
            f"{low[row]:g} to {high[row]:g} MeV is not one of the bins; "
            f"the nearest is {edges_mev[bins[row]]:g} to {edges_mev[bins[row] + 1]:g}"
        ),
    )
    return bins


def read_distinct_bins(table: Table) -> tuple[Array, Array]:
    """Return the bin edges and each row's bin index, for a table with several rows per bin."""
    if not all(column in table for column in EDGE_COLUMNS):
        table.reject_row(0, "energy bins need both of the columns e_low_mev and e_high_mev")
    low, high = (table.numbers(column) for column in EDGE_COLUMNS)
    table.validate_rows(high > low, lambda _: "e_high_mev must be above e_low_mev")
    edges_mev = np.append(np.unique(low), high.max())
    return edges_mev, match_bins(table, edges_mev)


def validate_positive_definite(covariance: Array, source: object) -> None:
    """Raise InputError, naming `source`, unless `covariance` is positive definite."""
    try:
        np.linalg.cholesky(covariance)
    except np.linalg.LinAlgError as error:
        raise InputError(
            f"{source}: the covariance is not positive definite (smallest eigenvalue "
            f"{np.linalg.eigvalsh(covariance)[0]:.2g}); it must include the statistical errors"
        ) from error
