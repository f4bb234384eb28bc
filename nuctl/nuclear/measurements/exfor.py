"""Conversion of EXFOR datasets to a table of measured fission yields and of their ratios."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from nuctl.formats import exfor_dictionary as dictionary
from nuctl.formats.archives import Document
from nuctl.formats.exfor import ExforDataset, read_datasets
from nuctl.nuclear.measurements.exfor_cells import (
    Row,
    UnusablePointError,
    convert_units,
    read_energy_mev,
    read_uncertainty,
    select_ratio_side,
)
from nuctl.nuclear.measurements.table import COLUMNS, MAX_YIELD, THERMAL_BELOW_MEV
from nuctl.nuclear.nuclides import LIGHTEST_FRAGMENT_Z, THERMAL_MEV, Target, normalize_target_name

EPITHERMAL_BELOW_MEV = 1e-3
RATIO_UNITS = {"NO-DIM": 1.0, "PER-CENT": 0.01}
FISSION_BARRIER_MEV = 5.5  # slow neutrons cause fission only if the separation energy exceeds this
FISSION_SPECTRUM_MEV = 1.5  # EXFOR's nominal energy for fission neutrons
KINDS = {"IND": "independent", "CUM": "cumulative", "(CUM)": "cumulative", "CHN": "chain"}
STATUS_FLAGS = {"DEP": "dep", "CURVE": "curve", "RIDER": "rider", "PRELM": "prelm"}
ISOMER_CODES = {"": "", "T": "", "G": "0", "M": "1", "M1": "1", "M2": "2"}
# The suffix of the headings that apply to each reaction, by combination of reactions.
HEADING_SUFFIXES = {"%": ["-NM"], "(%/%)": ["-NM", "-DN"], "((%/%)/(%/%))": ["-NM", "-NM", "-DN", "-DN"]}

# Not coded in the entries: Tonchev 2025 repeats Gooden 2024 and revises Gooden 2016.
REPUBLISHED = {"14555": "14850", "14837": "14850"}
# The text of 21743 describes a D-D beam for its 3 MeV sets, which are coded as Maxwellian.
MISCODED_MAXWELLIAN = {"21743"}

_REACTION_PATTERN = re.compile(r"(?P<target>[^(]+)\(N,F\)(?P<product>[^,]*),(?P<quantity>.*\bFY\b.*)")
_NUCLIDE_PATTERN = re.compile(r"(\d+)-[A-Z]+-(\d+)-?(.*)")
_ISOMERIC_RATIO_PATTERN = re.compile(r"(.*-)(\w+)/(\w+)(,[^,]*,FY)/RAT(.*)")
_UNSUPPORTED_COMBINATION = "a sum or another combination"


class CompiledYields(NamedTuple):
    rows: pd.DataFrame  # with the columns of a table of measurements
    omitted: Counter[tuple[str, str]]  # point counts by entry and reason


class _Product(NamedTuple):
    kind: str
    Z: int | None  # None for a chain
    A: int
    isomer: str


class _Irradiation(NamedTuple):
    target: str
    energy_MeV: float
    beam: str
    modifier: str


class _Yield(NamedTuple):
    """The yield that one reaction code denotes in one data row."""

    product: _Product
    irradiation: _Irradiation
    flags: list[str]


def compile_yields(path: Path, documents: Sequence[Document], target: Target) -> CompiledYields:
    """Extract the neutron-induced fission yields of `target`, and their ratios, from a file of EXFOR entries.

    A file without any is not an error, because it may be one of a batch. `omitted` then lists its content.
    """
    rows, omitted, other_targets = [], Counter[tuple[str, str]](), set()
    datasets = read_datasets(documents)
    for dataset in datasets:
        if not (reaction := _REACTION_PATTERN.match(dataset.reactions[0])):
            continue
        if (name := normalize_target_name(reaction["target"])) != target.name:
            other_targets.add(name)
            continue
        for row in dataset.rows:
            if not any(re.fullmatch(r"DATA(-MIN|-MAX|-APRX)?", heading) for heading in row):
                continue
            try:
                rows.append(_convert_point(dataset, row, target))
            except UnusablePointError as error:
                omitted[dataset.subentry[:5], str(error)] += 1
    if not rows and not omitted:
        hint = f", but of {', '.join(sorted(other_targets))}; check `target`" if other_targets else ""
        entries = {dataset.subentry[:5] for dataset in datasets}
        source = entries.pop() if len(entries) == 1 else path.name
        point_count = sum(len(dataset.rows) for dataset in datasets) or 1  # an empty entry is listed too
        omitted[source, f"no neutron-induced fission yields of {target.name}{hint}"] = point_count
    return CompiledYields(pd.DataFrame(rows, columns=COLUMNS, dtype=object), omitted)


def _convert_point(dataset: ExforDataset, row: Row, target: Target) -> dict[str, Any]:
    """Convert one EXFOR data row to a row of `COLUMNS`, or raise UnusablePointError."""
    reactions, combination = dataset.reactions, dataset.combination
    if combination == "%" and (match := _ISOMERIC_RATIO_PATTERN.fullmatch(reactions[0])):
        reactions, combination = (match.expand(r"\1\2\4\5"), match.expand(r"\1\3\4\5")), "(%/%)"
    for is_unusable, reason in (
        (combination not in HEADING_SUFFIXES, _UNSUPPORTED_COMBINATION),
        (dataset.status & {"SPSDD", "OUTDT"}, "superseded"),
    ):
        if is_unusable:
            raise UnusablePointError(reason)
    numerator, *others = (
        _parse_yield(dataset, reaction, select_ratio_side(row, suffix), target)
        for reaction, suffix in zip(reactions, HEADING_SUFFIXES[combination], strict=True)
    )
    if "DATA" not in row:
        raise UnusablePointError("limit or approximate value")
    ratio_columns = _build_ratio_columns(numerator, others) if others else {}
    is_absolute = not others and numerator.product.kind in KINDS.values()
    if others and row["DATA"].unit not in RATIO_UNITS:
        raise UnusablePointError("arbitrary units or raw")
    units = dictionary.get_unit_factors("FY") if is_absolute else RATIO_UNITS
    value, entry = convert_units(dataset, "DATA", row, units), dataset.subentry[:5]
    uncertainty, uncertainty_type = read_uncertainty(dataset, row, value, units)
    flags = [
        *(flag for status, flag in STATUS_FLAGS.items() if status in dataset.status),
        *numerator.flags,
        *(["suspect"] if is_absolute and not 0 < value <= MAX_YIELD else []),
        *([f"republished_in_{REPUBLISHED[entry]}"] if entry in REPUBLISHED else []),
    ]
    return {
        **numerator.product._asdict(),
        **numerator.irradiation._asdict(),
        "yield": value,
        "uncertainty": uncertainty,
        "uncertainty_type": uncertainty_type,
        "entry": entry,
        "subentry": dataset.subentry,
        "author": dataset.author,
        "year": dataset.year,
        "flags": ";".join(flags),
        **ratio_columns,
    }


def _build_ratio_columns(numerator: _Yield, others: list[_Yield]) -> dict[str, Any]:
    """Return the kind and the monitor and reference columns of a ratio or a double ratio.

    A monitor is another product of the same irradiation, and a reference another irradiation.
    """
    product, irradiation, _ = numerator
    divisors = others[:2]
    monitors = [other.product for other in divisors if other.irradiation == irradiation]
    references = [other.irradiation for other in divisors if other.product == product]
    expected = {(p, i) for p in (product, *monitors) for i in (irradiation, *references)}
    factors = [factor[:2] for factor in (numerator, *others)]
    if set(factors) != expected or len(factors) != len(expected):
        raise UnusablePointError(_UNSUPPORTED_COMBINATION)
    if any(factor.product.kind not in KINDS.values() for factor in (numerator, *others)):
        raise UnusablePointError(_UNSUPPORTED_COMBINATION)
    if monitors == [_Product("chain", None, product.A, "")] and not references:
        return {"kind": f"fractional_{product.kind}"}
    return {
        "kind": f"relative_{product.kind}",
        **{f"monitor_{name}": value for item in monitors for name, value in item._asdict().items()},
        **{f"reference_{name}": value for item in references for name, value in item._asdict().items()},
    }


def _parse_yield(dataset: ExforDataset, code: str, row: Row, target: Target) -> _Yield:
    """Return the yield that the reaction `code` denotes in `row`, or raise UnusablePointError."""
    if not (reaction := _REACTION_PATTERN.match(code)):
        raise UnusablePointError(_UNSUPPORTED_COMBINATION)
    branch, parameter, particle, modifier_code, origin = [*reaction["quantity"].split(","), *[""] * 4][:5]
    modifiers = set(filter(None, modifier_code.split("/")))
    spectrum_modifiers = modifiers & dictionary.get_spectrum_modifiers()
    for is_unusable, reason in (
        (modifiers - spectrum_modifiers - {"FRC"}, "arbitrary units or raw"),
        (origin not in ("", "EXP"), "derived or evaluated"),
        (branch not in KINDS or parameter != "FY" or particle, "another kind of yield"),
        (branch == "CHN" and "FRC" in modifiers, "another kind of yield"),
    ):
        if is_unusable:
            raise UnusablePointError(reason)
    product = _parse_product(
        dataset, reaction["product"], row, "fractional_" * ("FRC" in modifiers) + KINDS[branch]
    )
    energy_MeV, target_name = read_energy_mev(dataset, row), normalize_target_name(reaction["target"])

    # An R-value's Maxwellian reference is thermal. Older entries state only the numerator's energy.
    if "MXW" in modifiers and "MXW" not in dataset.reactions[0] and energy_MeV > EPITHERMAL_BELOW_MEV:
        energy_MeV = THERMAL_MEV
    is_miscoded = dataset.subentry[:5] in MISCODED_MAXWELLIAN and "MXW" in modifiers and energy_MeV > 1
    # 238U is not fissile: in a reactor its fissions come from the fast tail of the spectrum.
    has_threshold = target_name == target.name and target.separation_mev < FISSION_BARRIER_MEV
    needs_fast_neutrons = has_threshold and (bool(spectrum_modifiers) or "EN" not in row)
    if is_fast_tail := energy_MeV < EPITHERMAL_BELOW_MEV and needs_fast_neutrons:
        energy_MeV, beam = FISSION_SPECTRUM_MEV, "spectrum"
    elif energy_MeV < EPITHERMAL_BELOW_MEV:
        beam = "thermal" if energy_MeV < THERMAL_BELOW_MEV else "epithermal"
    else:
        is_broad = spectrum_modifiers or not row.keys() & {"EN", "EN-APRX"}
        beam = "spectrum" if is_broad and not is_miscoded else "mono"
    flags = {"cum_uncertain": branch == "(CUM)", "miscoded_mxw": is_miscoded, "fast_tail": is_fast_tail}
    irradiation = _Irradiation(target_name, energy_MeV, beam, "/".join(sorted(spectrum_modifiers)))
    return _Yield(product, irradiation, [flag for flag, is_set in flags.items() if is_set])


def _parse_product(dataset: ExforDataset, code: str, row: Row, kind: str) -> _Product:
    """Return the product that `code` names, or else the one in `row`."""
    # A repeated heading lists the products of a sum. The atoms of isobars add up to the last one's cumulative
    # yield.
    sum_headings = {"MASS", "ISOMER"} if kind == "cumulative" else {"ELEMENT", "MASS", "ISOMER"}
    if match := _NUCLIDE_PATTERN.fullmatch(code):
        charge, mass, isomer = float(match[1]), float(match[2]), ISOMER_CODES.get(match[3], "?")
    elif any(row[heading].is_repeated for heading in row.keys() & sum_headings):
        raise UnusablePointError(_UNSUPPORTED_COMBINATION)
    elif "MASS" not in row and row.keys() & {"MASS-MIN", "MASS-MAX"}:
        raise UnusablePointError("a bin of masses, whose value may be their sum or their mean")
    else:
        charge, mass = (row[heading].value if heading in row else math.nan for heading in ("ELEMENT", "MASS"))
        level = row["ISOMER"].value if "ISOMER" in row else None
        isomer = "" if level is None else f"{level:g}" if level in (0, 1, 2) else "?"
    if not math.isfinite(mass) or not (kind == "chain" or charge >= LIGHTEST_FRAGMENT_Z):
        raise UnusablePointError("no fission fragment named")
    if mass % 1:
        raise UnusablePointError("the mass is not a whole number")
    if kind == "chain":
        return _Product(kind, None, round(mass), "")
    product = _Product(kind, round(charge), round(mass), isomer)
    return (
        product if match or isomer else product._replace(isomer=_read_flagged_isomer(dataset, row, product))
    )


def _read_flagged_isomer(dataset: ExforDataset, row: Row, product: _Product) -> str:
    """Return the state of `product` that the row's DECAY-FLAG names, or '' for the sum over states."""
    flag = row.get("DECAY-FLAG")
    nuclides = dataset.flagged_nuclides.get(flag.value, []) if flag and not flag.is_repeated else []
    matches = filter(None, map(_NUCLIDE_PATTERN.fullmatch, nuclides))
    states = {
        ISOMER_CODES.get(match[3], "?")
        for match in matches
        if (int(match[1]), int(match[2])) == (product.Z, product.A)
    }
    # The activity of a ground state includes the decays of its isomers, so it gives their summed independent
    # yield.
    if len(states) != 1 or (states == {"0"} and product.kind.endswith("independent")):
        return ""
    return states.pop()
