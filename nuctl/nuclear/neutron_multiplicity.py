"""Evaluated numbers of prompt and delayed neutrons per fission."""

from pathlib import Path

import numpy as np
import pandas as pd

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.tables import Column, Quantity, Table, TableSource, read_table
from nuctl.nuclear import columns
from nuctl.nuclear.nuclides import THERMAL_MEV, Target

BUILTIN_TABLE_PATH = Path(__file__).with_name("neutrons.csv")
VALID_RANGES = {"prompt": (1.5, 9.0), "delayed": (5e-4, 0.09)}
DEFAULT_RELATIVE_UNCERTAINTY = {"prompt": 0.01, "delayed": 0.04}
MAX_RELATIVE_UNCERTAINTY = 0.5
PROMPT_PER_MEV = 0.145  # the slopes of the four built-in targets are 0.143 to 0.150
EXTRAPOLATION_ERROR_PER_MEV = 0.04


def read_neutron_multiplicities(
    source: TableSource | None, target: Target, energy_mev: Array
) -> pd.DataFrame:
    """Return rows of kind, energy_MeV, yield and uncertainty at each `energy_mev` in the table's range.

    If `source` is None, read the built-in table, which has no rows for most targets.
    """
    value_columns = tuple(Column(kind, Quantity(within=limits)) for kind, limits in VALID_RANGES.items())
    uncertainty_columns = [Column(f"{kind}_uncertainty", error_of=kind) for kind in VALID_RANGES]
    table = read_table(
        BUILTIN_TABLE_PATH if source is None else source,
        (columns.ENERGY, value_columns),
        ["target", *uncertainty_columns],
        columns.ALIASES,
        name="neutrons",
    )
    is_target = columns.read_target_column(table, target.name) == target.name
    if not is_target.any():
        if source is not None:
            raise InputError(f"{table.path}: has no row for {target.name}")
        return pd.DataFrame()
    table = table.select_rows(is_target)
    table_mev = table.numbers("energy_MeV").clip(THERMAL_MEV)
    table.validate_unique(table_mev, "energy")
    order, frames = np.argsort(table_mev), []
    energy_mev = energy_mev[(table_mev.min() <= energy_mev) & (energy_mev <= table_mev.max())]
    for kind in filter(table.__contains__, VALID_RANGES):
        value, uncertainty = (
            np.interp(energy_mev, table_mev[order], column[order])
            for column in _read_multiplicity(table, kind)
        )
        numbers = {"energy_MeV": energy_mev, "yield": value, "uncertainty": uncertainty}
        frames.append(pd.DataFrame({"kind": f"{kind}_neutrons", **numbers}))
    return pd.concat(frames, ignore_index=True)


def extrapolate_prompt_multiplicity(
    multiplicity: float, sigma: float, reference_mev: float, energy_mev: Array
) -> pd.DataFrame:
    """Extrapolate `multiplicity` ± `sigma` linearly from `reference_mev`, as rows of prompt_neutrons."""
    offset_mev = energy_mev - reference_mev
    numbers = {
        "energy_MeV": energy_mev,
        "yield": multiplicity + PROMPT_PER_MEV * offset_mev,
        "uncertainty": np.hypot(sigma, EXTRAPOLATION_ERROR_PER_MEV * offset_mev),
    }
    return pd.DataFrame(numbers).assign(kind="prompt_neutrons")


def _read_multiplicity(table: Table, kind: str) -> tuple[Array, Array]:
    """Return the column `kind` and its uncertainty, which has a default if its column is absent."""
    value, column = table.numbers(kind), f"{kind}_uncertainty"
    uncertainty = table.numbers(column) if column in table else DEFAULT_RELATIVE_UNCERTAINTY[kind] * value
    table.validate_rows(
        (uncertainty > 0) & (uncertainty < MAX_RELATIVE_UNCERTAINTY * value),
        lambda row: (
            f"the uncertainty of {kind} is {uncertainty[row]:g}, but must be positive and under half of "
            f"the value {value[row]:g}"
        ),
    )
    return value, uncertainty
