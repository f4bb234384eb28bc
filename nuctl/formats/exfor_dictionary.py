"""Lookup of EXFOR headings, units and modifiers in the NRDC dictionaries that ForEXy includes."""

import json
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import Any

_HEADINGS, _UNITS, _MODIFIERS = "024", "025", "034"


def get_dictionary_path() -> str:
    return str(files("forexy") / "dict.json")


@cache
def get_unit_factors(family: str) -> dict[str, float]:
    """Map each unit of `family` to its conversion factor: to eV for E, to products per fission for FY."""
    return {
        unit["keyword"]: unit["conversion_factor"]
        for unit in _load_dictionaries()[_UNITS]
        if unit["unit_family_code"] == family and unit["conversion_factor"]
    }


@cache
def get_error_headings() -> frozenset[str]:
    """Return the headings for an uncertainty of DATA, without a leading sign."""
    return frozenset(
        heading["keyword"].lstrip("+-")
        for heading in _filter_headings(2, 1)
        if heading["plotting_flag_4"] == 9
    )


@cache
def get_temperature_headings() -> dict[str, str]:
    """Map each heading for the temperature of the incident spectrum to its unit family."""
    return {
        heading["keyword"]: heading["unit_family_code"]
        for heading in _filter_headings(4, 4)
        # plotting_flag_2 marks the numerator or the denominator of a ratio.
        if heading["family_flag"] == "A" and not heading["plotting_flag_2"]
    }


@cache
def get_spectrum_modifiers() -> frozenset[str]:
    """Return the modifiers that mark a quantity as averaged over an incident spectrum."""
    modifiers = _load_dictionaries()[_MODIFIERS]
    return frozenset(item["code"] for item in modifiers if item["general_quantity_modifier_flag"] == "GENQP")


def _filter_headings(*data_type_flags: int) -> Iterator[dict[str, Any]]:
    for heading in _load_dictionaries()[_HEADINGS]:
        if (heading["data_type_flag_1"], heading["data_type_flag_2"]) == data_type_flags:
            yield heading


@cache
def _load_dictionaries() -> dict[str, list[dict[str, Any]]]:
    dictionaries = json.loads((files("forexy") / "dict.json").read_text())
    return {number: dictionaries[number] for number in (_HEADINGS, _UNITS, _MODIFIERS)}
