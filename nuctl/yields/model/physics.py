"""Tables of a physics model's independent yields: D_phys of Eq. 1."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats import endf6, gef
from nuctl.formats.archives import read_documents
from nuctl.formats.tables import TableSource, read_table
from nuctl.nuclear import columns
from nuctl.nuclear.libraries import YieldLibrary, check_yield_normalization, parse_library
from nuctl.nuclear.nuclides import (
    LIGHTEST_FRAGMENT_Z,
    MAX_ENERGY_MEV,
    THERMAL_MEV,
    Target,
    encode_state,
    find_indices,
    get_charge,
    get_mass_number,
)
from nuctl.yields.model import wahl

MAX_ENERGY_COUNT = 200
CHARGE_TOLERANCE = 0.5
MULTIPLICITY_TOLERANCE = 1.0
NOMINAL_EVENT_COUNT = 1e6  # the number of fissions assumed for a model without counting noise


@dataclass(frozen=True)
class ModelTable:
    """Independent yields per fission [energy, nuclide] on `target.grid`, summed over isomers."""

    target: Target
    energy_mev: Array
    value: Array


class _YieldSet(NamedTuple):
    """The yields of one model calculation at one energy."""

    energy_mev: float
    nuclides: Array
    yields: Array
    event_count: float = NOMINAL_EVENT_COUNT


def build_builtin_model(target: Target) -> ModelTable:
    """Tabulate the built-in Wahl model for `target`."""
    yields = [wahl.compute_independent_yields(target, energy) for energy in wahl.ENERGIES_MEV]
    return ModelTable(target, wahl.ENERGIES_MEV, np.array(yields))


def read_models(sources: Sequence[TableSource], target: Target) -> ModelTable:
    """Read GEF output, ENDF-6 files and tables, and average the calculations at each energy."""
    return _merge_sets([yield_set for source in sources for yield_set in _read_sets(source, target)], target)


def compute_total_variation(yields: Array, other_yields: Array) -> Array:
    """Compute the total variation distance along the last axis, for yields that each sum to 2."""
    return abs(yields - other_yields).sum(axis=-1) / 4


def _read_sets(source: TableSource, target: Target) -> list[_YieldSet]:
    """Detect the format of `source`, and read and validate its yield sets."""
    path = Path(source if isinstance(source, str | os.PathLike) else "the model's table")
    documents = read_documents(path) if isinstance(source, str | os.PathLike) else []
    if any(endf6.is_endf(text) for _, text in documents):
        return _convert_library(parse_library(documents, target, location=str(path)), target)
    runs = [
        run for document in documents if gef.is_gef(document.text) for run in gef.read_calculations(*document)
    ]
    for run in runs:
        if run.compound != (target.charge, target.mass + 1):
            charge, mass = run.compound
            raise InputError(
                f"{path}: the compound nucleus is Z = {charge}, A = {mass}, "
                f"but that of target {target.name} is Z = {target.charge}, A = {target.mass + 1}"
            )
    yield_sets = [
        _YieldSet(run.energy_mev, encode_state(run.charge, run.mass), run.value, run.event_count)
        for run in runs
    ]
    yield_sets = yield_sets or list(_read_table_sets(source, path, target))
    for yield_set in yield_sets:
        _validate_set(path, yield_set, target)
    return yield_sets


def _convert_library(library: YieldLibrary, target: Target) -> list[_YieldSet]:
    """Convert `library` to one yield set per energy, summed over isomers."""
    yields, _ = library.sum_by_nuclide(target.grid)
    return [
        _YieldSet(energy, target.grid, row) for energy, row in zip(library.energy_mev, yields, strict=True)
    ]


def _read_table_sets(source: TableSource, path: Path, target: Target) -> Iterator[_YieldSet]:
    """Read the independent yields of `target` from a table, as one set per energy."""
    table = read_table(
        source, ("Z", "A", columns.ENERGY, columns.YIELD), ("target", "kind"), columns.ALIASES, name=str(path)
    )
    is_selected = columns.read_target_column(table, target.name) == target.name
    if "kind" in table:
        is_selected &= np.char.lower(table.parse_strings("kind")) == "independent"
    if not is_selected.any():
        raise InputError(f"{path}: contains no independent yields of {target.name}")
    table = table.select_rows(is_selected)
    nuclides = encode_state(
        columns.read_integer_column(table, "Z", 99), columns.read_integer_column(table, "A", 299)
    )
    energy_mev, yields = table.numbers("energy_MeV"), table.numbers("yield")
    table.validate_rows(yields >= 0, lambda _: "the yield is negative")
    _validate_energy_count(np.unique(energy_mev), str(path))
    for energy in np.unique(energy_mev):
        rows = (energy_mev == energy) & (get_charge(nuclides) >= LIGHTEST_FRAGMENT_Z)
        yield _YieldSet(energy, nuclides[rows], yields[rows])


def _validate_set(path: Path, yield_set: _YieldSet, target: Target) -> None:
    """Raise InputError unless the energy, normalisation, total charge and total mass match `target`.

    A table need not name its target, so the sums over its fragments are the only evidence.
    """
    energy_mev, nuclides, yields, _ = yield_set
    if energy_mev > MAX_ENERGY_MEV:
        raise InputError(f"{path}: the energy {energy_mev:g} MeV exceeds the limit of {MAX_ENERGY_MEV:g} MeV")
    check_yield_normalization(str(path), np.array([energy_mev]), yields.sum(keepdims=True))
    total_charge = 2 * np.average(get_charge(nuclides), weights=yields)
    total_mass = 2 * np.average(get_mass_number(nuclides), weights=yields)
    expected_multiplicity = 2.4 + 0.25 * (target.charge - 92) + 0.14 * energy_mev
    expected_mass = target.mass + 1 - expected_multiplicity
    if (
        abs(total_charge - target.charge) > CHARGE_TOLERANCE
        or abs(total_mass - expected_mass) > MULTIPLICITY_TOLERANCE
    ):
        raise InputError(
            f"{path}: the yields are not those of {target.name} after prompt neutron emission; at "
            f"{energy_mev:g} MeV the fragments sum to Z = {total_charge:.1f}, A = {total_mass:.1f}, "
            f"not Z = {target.charge}, A = {expected_mass:.1f}; check `target`"
        )


def _validate_energy_count(energy_mev: Array, location: str) -> None:
    """Raise InputError if there are more than MAX_ENERGY_COUNT energies."""
    if len(energy_mev) > MAX_ENERGY_COUNT:
        raise InputError(f"{location}: {len(energy_mev)} energies exceed the limit of {MAX_ENERGY_COUNT}")


def _merge_sets(yield_sets: list[_YieldSet], target: Target) -> ModelTable:
    """Average the sets at each energy, weighted by event count, and normalise to ΣY = 2."""
    set_mev = np.array([yield_set.energy_mev for yield_set in yield_sets])
    energy_mev, rows = np.unique(np.where(set_mev < 1e-6, THERMAL_MEV, set_mev), return_inverse=True)
    _validate_energy_count(energy_mev, "the models")
    counts = np.zeros((len(energy_mev), len(target.grid)))
    for row, yield_set in zip(rows, yield_sets, strict=True):
        indices = find_indices(yield_set.nuclides, target.grid)
        is_on_grid = indices >= 0
        np.add.at(counts[row], indices[is_on_grid], yield_set.event_count * yield_set.yields[is_on_grid])
    return ModelTable(target, energy_mev, 2 * counts / counts.sum(axis=1, keepdims=True))
