"""The table of published spectra: its columns, and the isotope or fuel mixture of each value."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.tables import Column, Quantity, Table, TableSource, read_matrix, read_table
from nuctl.reactor.data.yield_table import MIXTURE_LABEL, list_slope_columns
from nuctl.reactor.fuel import summarize_fuel, summarize_leu_cycle
from nuctl.reactor.importers.baselines import GEOMETRY_COLUMNS
from nuctl.spectra.columns import (
    EDGES,
    FRACTIONS,
    OTHER_FRACTIONS,
    YIELD_SPECTRUM,
    build_error_column,
    read_fission_fractions,
)
from nuctl.spectra.isotopes import (
    KNOWN_ISOTOPES,
    MAIN_ISOTOPES,
    MEASURED_ISOTOPE_INDICES,
    PU239,
    PU241,
    U235,
    Isotopes,
    build_isotope_axis,
    expand_to_isotopes,
    list_fraction_columns,
    list_spellings,
    normalize_isotope_name,
    reindex_isotopes,
    validate_fission_fractions,
)

# Column names with their aliases. pu_combo is Pu239 + Pu241 × f241 / f239.
MIXTURE_COLUMNS = {MIXTURE_LABEL: ("tot", "mix"), "pu_combo": ("combo",)}
# Columns whose name identifies neither an isotope nor a mixture.
GENERIC_COLUMNS = {"value": ("yield", "spectrum"), "counts": ("events", "n")}
ERROR_MATCH_TOLERANCE = 0.02  # relative
# An unregularised spectrum may be far below zero in single bins. `validate_against_model` checks each value.
SPECTRUM_VALUE = replace(YIELD_SPECTRUM, within=(-1e3, 1e3))
# Here the name of an isotope is its spectrum, and not an alias of its fission fraction.
FUEL_COLUMNS = tuple(
    replace(column, aliases=[alias for alias in column.aliases if alias.startswith("f")])
    for column in (*FRACTIONS, *OTHER_FRACTIONS)
)
PRIOR_COLUMN = Column("has_prior", Quantity(within=(0, 1)), is_informational=True)


@dataclass(frozen=True)
class SpectraImportOptions:
    """The inputs that accompany a table of spectra."""

    covariances: Sequence[TableSource] = ()
    smearing: TableSource | None = None
    isotope: str | None = None  # of a generic column
    subtract: Sequence[str] = ()  # names of columns to subtract from the spectrum
    free_scale: bool = False
    fuel: Sequence[float] | None = None
    baselines_m: Sequence[float] = ()
    corrected: bool | None = None


class Composition(NamedTuple):
    """The isotopes in each value of a table. The other fields are those of `YieldTable`."""

    isotopes: Isotopes
    weights: Array  # [value, isotope]
    has_prior: Array | None
    mean_fractions: Array | None
    fraction_slopes: Array | None

    @property
    def is_decomposed(self) -> bool:
        """Whether there are separate spectra of 235U and of plutonium."""
        return _is_decomposed(self.weights)


def read_spectra_table(source: TableSource, options: SpectraImportOptions) -> Table:
    """Read a table that has bin edges and at least one column of an isotope, a mixture or generic values."""
    quantity = Quantity() if options.free_scale else SPECTRUM_VALUE
    isotope_aliases = {isotope: list_spellings(isotope) for isotope in KNOWN_ISOTOPES}
    value_columns = tuple(
        Column(
            name,
            Quantity() if name == "counts" else quantity,
            aliases,
            is_informational=name not in isotope_aliases,
        )
        for name, aliases in (GENERIC_COLUMNS | isotope_aliases | MIXTURE_COLUMNS).items()
    )
    error_columns = [
        replace(
            build_error_column(column, "error", column.name not in GENERIC_COLUMNS), is_informational=True
        )
        for column in value_columns
    ]
    slope_columns = [Column(name, is_informational=True) for name in list_slope_columns(KNOWN_ISOTOPES)]
    return read_table(
        source,
        [*EDGES, value_columns, *options.subtract],
        [*error_columns, Column("isotope"), *FUEL_COLUMNS, *slope_columns, PRIOR_COLUMN, *GEOMETRY_COLUMNS],
        name="the spectra",
    )


def list_value_columns(table: Table) -> list[str]:
    """Return the columns of `table` that hold a spectrum, in the order of the file."""
    names = (name for name in table.headings if name in (*KNOWN_ISOTOPES, *GENERIC_COLUMNS, *MIXTURE_COLUMNS))
    return sorted(names, key=lambda name: table.headings[name].position)


def read_error_columns(table: Table) -> dict[str, Array]:
    """Return the absolute errors by the name of their value column."""
    return {
        name: table.numbers(f"{name}_error") for name in list_value_columns(table) if f"{name}_error" in table
    }


def are_errors_equal(errors: Array, other_errors: Array) -> bool:
    """Return whether an error column agrees with a covariance's diagonal, up to rounding."""
    return np.allclose(errors, other_errors, rtol=ERROR_MATCH_TOLERANCE, atol=1e-4)


def select_fitted_columns(table: Table, options: SpectraImportOptions) -> list[str]:
    """Return the columns to fit: those that the matrices cover, inferred from their size and diagonal."""
    columns = list_value_columns(table)
    if generic_columns := [name for name in columns if name in GENERIC_COLUMNS]:
        if len(spectrum_columns := [name for name in columns if name not in MIXTURE_COLUMNS]) > 1:
            raise InputError(
                f"{table.path}: has both {' and '.join(spectrum_columns)}; remove the columns that are not "
                "to be fitted"
            )
        return generic_columns
    # pu_combo and Pu239 are alternatives, and a publication has one covariance for each.
    default_columns = [name for name in columns if name != "pu_combo" or "Pu239" not in columns]
    if not (sources := [*options.covariances, *([] if options.smearing is None else [options.smearing])]):
        return default_columns
    diagonals = [np.diag(read_matrix(source)) for source in sources]
    column_count, remainder = divmod(len(diagonals[0]), len(table))
    required = {name for name in columns if name not in MIXTURE_COLUMNS}
    required -= {"Pu239"} if "pu_combo" in columns else set()
    candidates = [list(names) for names in combinations(columns, column_count) if required <= set(names)]
    if remainder or not any(candidates):
        return default_columns
    errors, variances = read_error_columns(table), np.zeros(len(diagonals[0]))
    for diagonal in diagonals[: len(options.covariances)]:
        variances += diagonal if diagonal.shape == variances.shape else 0

    def rank_candidate(names: list[str]) -> tuple[int, bool, bool]:
        blocks = zip(names, np.sqrt(abs(variances)).reshape(len(names), -1), strict=True)
        match_count = sum(name in errors and are_errors_equal(errors[name], sigma) for name, sigma in blocks)
        return match_count, "pu_combo" not in names, "Pu239" in names

    return max(candidates, key=rank_candidate)


def read_composition(table: Table, columns: list[str], options: SpectraImportOptions) -> Composition:
    """Return the composition of the values of `columns`, concatenated column by column."""
    labels = _read_labels(table, columns, options)
    is_mixture = np.isin(labels, list(MIXTURE_COLUMNS))
    fuel, isotopes = _read_fuel(table, options, build_isotope_axis(set(labels[~is_mixture])))
    fuel = np.tile(fuel, (len(columns), 1))
    has_fuel = fuel.any(axis=1)
    if (lacks_fuel := is_mixture & ~has_fuel).any():
        index = int(lacks_fuel.argmax())
        raise InputError(
            f"{table.format_location(index % len(table)) if has_fuel.any() else table.path}: the spectrum "
            f"'{labels[index]}' is a mixture of isotopes, so give its mean fission fractions with `fuel`, or "
            f"in the columns {', '.join(list_fraction_columns(MAIN_ISOTOPES))}"
        )
    if len(set(labels)) == 1 and not is_mixture.any() and has_fuel.any():
        raise InputError(
            f"{table.path}: has only the spectrum of {labels[0]}, to which a fuel does not apply; if it is "
            f"the spectrum of that fuel, name it {MIXTURE_LABEL}"
        )
    weights = np.where(is_mixture[:, None], fuel, labels[:, None] == np.array(isotopes))
    if (is_combo := labels == "pu_combo").any():
        if not fuel[is_combo, PU239].all():
            raise InputError(f"{table.path}: pu_combo is Pu239 + Pu241 × f241 / f239, but f239 is 0")
        is_plutonium = np.isin(range(len(isotopes)), [PU239, PU241])
        weights[is_combo] *= is_plutonium / fuel[is_combo, PU239, None]

    mean_fractions, slopes = None, None
    if has_fuel.any():
        # Beside the spectrum of one isotope, the fractions are those of the whole experiment.
        is_isotope_fuel = has_fuel & ~is_mixture
        mean_fractions, slopes = summarize_fuel(
            fuel[is_isotope_fuel if is_isotope_fuel.any() else has_fuel].T
        )
        if any(name in table for name in list_slope_columns(isotopes)):
            slopes = _read_columns(table, list_slope_columns(isotopes)).mean(axis=0)
        elif _is_decomposed(weights):
            slopes = summarize_leu_cycle(isotopes)[1]
    has_prior = _find_prior_isotopes(table, labels, weights, isotopes)
    return Composition(isotopes, weights, has_prior, mean_fractions, slopes)


def _read_columns(table: Table, names: Sequence[str]) -> Array:
    """Return the columns `names` as [row, column], with 0 for an empty cell or a missing column."""
    columns = [table.numbers(name, blank=0) if name in table else np.zeros(len(table)) for name in names]
    return np.column_stack(columns)


def _read_labels(table: Table, columns: list[str], options: SpectraImportOptions) -> Array:
    """Return the name of the isotope or of the mixture of each value of `columns`."""
    if columns[0] not in GENERIC_COLUMNS:
        if options.isotope:
            raise InputError(f"{table.path}: its columns name their isotopes, so omit `isotope`")
        return np.repeat(columns, len(table))
    if "isotope" in table and options.isotope:
        raise InputError(f"{table.path}: has a column isotope, so omit `isotope`")
    if options.isotope:
        return np.full(len(table), _parse_label(options.isotope))
    if "isotope" in table:
        return table.parse_column("isotope", _parse_label_cell)
    if options.fuel is None and not any(column.name in table for column in FUEL_COLUMNS):
        raise InputError(
            f"{table.path}: the column {columns[0]} does not name its isotopes; for a mixture, give its mean "
            "fission fractions with `fuel`, and for a single isotope give `isotope`"
        )
    return np.full(len(table), MIXTURE_LABEL)


def _parse_label(text: str) -> str:
    """Return the standard name of an isotope or of a mixture. Raise InputError for any other."""
    for name, aliases in MIXTURE_COLUMNS.items():
        if str(text).lower() in (name, *aliases):
            return name
    return normalize_isotope_name(text)


def _parse_label_cell(text: str) -> str:
    try:
        return _parse_label(text)
    except InputError as error:
        raise ValueError(f"it must be one of {', '.join((*KNOWN_ISOTOPES, *MIXTURE_COLUMNS))}") from error


def _read_fuel(table: Table, options: SpectraImportOptions, isotopes: Isotopes) -> tuple[Array, Isotopes]:
    """Return the fuel [row, isotope], zero where none is given, and `isotopes` plus those of the fuel."""
    main_columns = list_fraction_columns(MAIN_ISOTOPES)
    if not any(column.name in table for column in FUEL_COLUMNS):
        if options.fuel is None:
            return np.zeros((len(table), len(isotopes))), isotopes
        fuel = validate_fission_fractions(options.fuel)
        if len(fuel) > len(isotopes):
            fuel_isotopes = KNOWN_ISOTOPES[: len(fuel)]
            present = [name for name, fraction in zip(fuel_isotopes, fuel, strict=True) if fraction]
            isotopes = build_isotope_axis([*isotopes, *present])
            fuel = reindex_isotopes(fuel, fuel_isotopes, isotopes)
        return np.tile(expand_to_isotopes(fuel, isotopes, "`fuel`"), (len(table), 1)), isotopes
    if options.fuel is not None:
        raise InputError(f"{table.path}: has columns of fission fractions, so omit `fuel`")
    if missing_columns := [name for name in main_columns if name not in table]:
        raise InputError(f"{table.path}: has some fission fractions, but no column {missing_columns[0]}")
    has_fuel = _read_columns(table, list_fraction_columns(KNOWN_ISOTOPES)).any(axis=1)
    isotopes = build_isotope_axis([*isotopes, *read_fission_fractions(table, has_fuel)[1]])
    return _read_columns(table, list_fraction_columns(isotopes)), isotopes


def _is_decomposed(weights: Array) -> bool:
    has_u235, has_pu239 = (weights[:, MEASURED_ISOTOPE_INDICES] > 0).T
    is_pure_u235 = weights[:, U235] == weights.sum(axis=1)
    return bool(is_pure_u235.any() and (has_pu239 & ~has_u235).any())


def _find_prior_isotopes(table: Table, labels: Array, weights: Array, isotopes: Isotopes) -> Array | None:
    """Return the mask [isotope] of the priors that the values include, or None if they are no posterior.

    Separate spectra of 235U and plutonium come from a fit with priors on all other isotopes. The column
    has_prior overrides that for the isotope of each row.
    """
    has_prior = ~np.isin(range(len(isotopes)), MEASURED_ISOTOPE_INDICES) & _is_decomposed(weights)
    if PRIOR_COLUMN.name in table:
        flags = np.resize(table.numbers(PRIOR_COLUMN.name, blank=0), len(labels))
        for index, isotope in enumerate(isotopes):
            has_prior[index] = flags[labels == isotope].any() if isotope in labels else has_prior[index]
    has_prior &= weights.any(axis=0)
    if not weights[:, ~has_prior].any():
        raise InputError(f"{table.path}: has_prior is set for every isotope, so the table measures nothing")
    return has_prior if has_prior.any() else None
