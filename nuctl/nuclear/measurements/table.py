"""Tables of measured yields."""

import os
import re
from pathlib import Path

import numpy as np
import pandas as pd

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.tables import Column, Quantity, Table, TableSource, read_table
from nuctl.nuclear import columns
from nuctl.nuclear.nuclides import Target, normalize_target_name

# A ratio divides by the yield of a monitor product, by the same quantity in a reference irradiation, or both.
MONITOR_COLUMNS = ("monitor_kind", "monitor_Z", "monitor_A", "monitor_isomer")
REFERENCE_COLUMNS = ("reference_target", "reference_energy_MeV", "reference_beam", "reference_modifier")
COLUMNS = (
    *("target", "Z", "A", "isomer", "energy_MeV", "beam", "modifier", "kind", "yield", "uncertainty"),
    *("uncertainty_type", "entry", "subentry", "author", "year", "flags"),
    *MONITOR_COLUMNS,
    *REFERENCE_COLUMNS,
)
ABSOLUTE_KINDS = ("independent", "cumulative", "chain")
KINDS = (
    *ABSOLUTE_KINDS,
    *("fractional_independent", "fractional_cumulative"),
    *(f"relative_{kind}" for kind in ABSOLUTE_KINDS),
)
BEAMS = ("mono", "thermal", "spectrum", "epithermal")
ANY_STATE, AMBIGUOUS_STATE = -1, -2
THERMAL_BELOW_MEV = 2e-7
MAX_YIELD = 0.1
DEFAULT_RELATIVE_UNCERTAINTY = 0.1  # of a point that states none
MAX_MEASUREMENTS = 12_000
_INFORMATIONAL_COLUMNS = ("uncertainty_type", "subentry", "author", "year")
_OPTIONAL_COLUMNS: tuple[str | Column, ...] = (
    *("target", "isomer", "beam", "modifier", "entry", "flags"),
    *(*MONITOR_COLUMNS, "reference_target", "reference_beam", "reference_modifier"),
    Column("reference_energy_MeV", columns.ENERGY.quantity),
    Column("uncertainty", aliases=("dY", "d_yield", "delta_yield"), error_of="yield"),
    *(Column(name, is_informational=True) for name in _INFORMATIONAL_COLUMNS),
)
_ABSOLUTE_YIELD = Quantity("per fission", typical=(1e-15, MAX_YIELD))
_FRACTIONAL_YIELD = Quantity(typical=(1e-15, 1.5))


def read_measured_table(source: TableSource, target: Target) -> pd.DataFrame:
    """Read a table of measured yields, of which at least one row must be for `target`.

    In the result, Z is 0 for a chain yield, a missing uncertainty or reference energy is NaN, and the isomers
    are integers.
    """
    required = ("Z", "A", columns.ENERGY, "kind", columns.YIELD)
    table = read_table(source, required, _OPTIONAL_COLUMNS, columns.ALIASES, name="measurements")
    kind, value = _read_choice_column(table, "kind", KINDS), table.numbers("yield")
    is_absolute, is_fractional = np.isin(kind, ABSOLUTE_KINDS), np.char.startswith(kind, "fractional")
    for quantity, mask in ((_ABSOLUTE_YIELD, is_absolute), (_FRACTIONAL_YIELD, is_fractional)):
        quantity.validate_values(np.where(mask, value, np.nan), "yield", table.format_location)
    default_entry = Path(source).name if isinstance(source, str | os.PathLike) else table.path
    rows = pd.DataFrame(
        {
            "target": columns.read_target_column(table, target.name),
            "kind": kind,
            "Z": columns.read_integer_column(table, "Z", 99, blank=0),
            "A": columns.read_integer_column(table, "A", 299),
            "isomer": _read_isomer_column(table, "isomer"),
            **_read_neutron_columns(table, "", table.numbers("energy_MeV")),
            "yield": value,
            "uncertainty": _read_optional_numbers(table, "uncertainty"),
            "entry": [_normalize_entry(entry) for entry in _read_strings(table, "entry", default_entry)],
            **{column: _read_strings(table, column) for column in _INFORMATIONAL_COLUMNS},
            "flags": np.char.lower(_read_strings(table, "flags")),
            **_read_ratio_columns(table, kind),
        }
    )
    table.validate_rows(
        ((rows.Z > 0) | rows.kind.str.endswith("chain")).to_numpy(),
        lambda _: "Z is missing, but only a chain may lack Z",
    )
    if not (rows.target == target.name).any():
        other_targets = ", ".join(sorted(set(rows.target)))
        raise InputError(f"{table.path}: contains yields of {other_targets}, but the target is {target.name}")
    return rows


def _read_ratio_columns(table: Table, kind: Array) -> dict[str, Array]:
    """Read the monitor and the reference, of which a relative yield has one or both and others have none."""
    charge, mass = (
        columns.read_integer_column(table, name, maximum, blank=0)
        if name in table
        else np.zeros(len(table), int)
        for name, maximum in (("monitor_Z", 99), ("monitor_A", 299))
    )
    stated_kind = _read_choice_column(table, "monitor_kind", ("", *ABSOLUTE_KINDS))
    isomer = _read_isomer_column(table, "monitor_isomer")
    monitor_kind = np.select(
        [stated_kind != "", mass == 0, charge == 0],
        [stated_kind, "", "chain"],
        np.char.replace(np.char.replace(kind, "relative_", ""), "chain", "cumulative"),
    )
    energy_mev = _read_optional_numbers(table, "reference_energy_MeV")
    reference = _read_neutron_columns(table, "reference_", energy_mev) | {
        "reference_target": np.array(
            list(map(normalize_target_name, _read_strings(table, "reference_target")))
        )
    }
    has_monitor, has_reference = mass > 0, np.isfinite(energy_mev)
    is_relative = np.char.startswith(kind, "relative")
    reference_texts = [reference[name] != "" for name in REFERENCE_COLUMNS if name != "reference_energy_MeV"]
    for is_invalid, message in (
        (~has_monitor & ((charge > 0) | (stated_kind != "") | (isomer != ANY_STATE)), "monitor_A is missing"),
        (has_monitor & (charge == 0) & (monitor_kind != "chain"), "monitor_Z is missing"),
        (~has_reference & np.any(reference_texts, axis=0), "reference_energy_MeV is missing"),
        (is_relative & ~has_monitor & ~has_reference, "a ratio needs monitor_A or reference_energy_MeV"),
        (
            ~is_relative & (has_monitor | has_reference),
            "with a monitor or a reference, kind must be relative_...",
        ),
    ):
        table.validate_rows(~is_invalid, lambda _, message=message: message)  # type: ignore[misc]
    return dict(zip(MONITOR_COLUMNS, (monitor_kind, charge, mass, isomer), strict=True)) | reference


def _read_neutron_columns(table: Table, prefix: str, energy_mev: Array) -> dict[str, Array]:
    """Return the columns energy_MeV, beam and modifier, with `prefix`. The energy sets the default beam."""
    beam = _read_choice_column(table, f"{prefix}beam", ("", *BEAMS))
    conditions = [beam != "", energy_mev < THERMAL_BELOW_MEV, energy_mev >= THERMAL_BELOW_MEV]
    return {
        f"{prefix}energy_MeV": energy_mev,
        f"{prefix}beam": np.select(conditions, [beam, "thermal", "mono"], ""),
        f"{prefix}modifier": np.char.upper(_read_strings(table, f"{prefix}modifier")),
    }


def convert_compiled_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Convert rows from `compile_yields` to the dtypes that `read_measured_table` returns."""
    number_columns = ("energy_MeV", "reference_energy_MeV", "yield", "uncertainty")
    integers = {
        name: rows[name].astype(float).fillna(0).astype(int) for name in ("Z", "A", "monitor_Z", "monitor_A")
    }
    rows = rows.astype(dict.fromkeys(number_columns, float)).assign(**integers)
    rows = rows.assign(**{name: rows[name].fillna("") for name in rows.select_dtypes(object)})
    return rows.assign(
        **{name: rows[name].map(_parse_isomer).astype(int) for name in ("isomer", "monitor_isomer")}
    )


def format_isomer_column(rows: pd.DataFrame) -> pd.DataFrame:
    """Return `rows` for output, with empty cells for a sum over states and for a missing monitor."""
    minimum_by_column = {"isomer": 0, "monitor_isomer": 0, "monitor_Z": 1, "monitor_A": 1}
    return rows.assign(
        **{
            name: rows[name].astype("Int64").where(rows[name] >= minimum)
            for name, minimum in minimum_by_column.items()
        }
    )


def _read_strings(table: Table, column: str, default: str = "") -> Array:
    """Return `column`, with `default` where the cell or the column is missing."""
    if column not in table:
        return np.full(len(table), default)
    return table.parse_column(column, lambda cell: cell or default)


def _read_optional_numbers(table: Table, column: str) -> Array:
    return table.numbers(column, blank=np.nan) if column in table else np.full(len(table), np.nan)


def _read_isomer_column(table: Table, column: str) -> Array:
    return table.parse_column(column, _parse_isomer) if column in table else np.full(len(table), ANY_STATE)


def _read_choice_column(table: Table, column: str, choices: tuple[str, ...]) -> Array:
    """Return `column` in lower case, or '' if it is missing. Raise InputError for a cell not in `choices`."""

    def parse_choice(text: str) -> str:
        if (choice := text.lower().replace(" ", "_")) not in choices:
            raise ValueError(f"it must be one of {', '.join(filter(None, choices))}")
        return choice

    return table.parse_column(column, parse_choice) if column in table else np.full(len(table), "")


def _normalize_entry(text: str) -> str:
    """Undo a spreadsheet's formatting of an EXFOR entry number, such as 12,729 or 12729.0."""
    match = re.fullmatch(r"(\d\d)[\s,.]?(\d{3})([.,]0+)?", text)
    return match[1] + match[2] if match else str(text)


def _parse_isomer(text: str) -> int:
    """Return the isomer number, ANY_STATE for an empty cell, or AMBIGUOUS_STATE for '?'."""
    isomer_by_label = {"": ANY_STATE, "?": AMBIGUOUS_STATE, "g": 0, "m": 1, "m1": 1, "m2": 2}
    isomer_by_label |= dict.fromkeys(("na", "n/a", "nan", "-"), ANY_STATE)
    isomer_by_label |= {f"{level}{suffix}": level for level in range(4) for suffix in ("", ".0", ",0")}
    if text.lower() not in isomer_by_label:
        raise ValueError("it must be 0, 1, 2, ? or empty")
    return isomer_by_label[text.lower()]
