"""Option models of the summation."""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict

from nuctl.errors import InputError
from nuctl.options.common import CsvOptions
from nuctl.options.declaration import Option
from nuctl.options.yields import parse_neutron_energy

DEFAULT_IRRADIATION_DAYS = 450.0
OTHER_ISOTOPES = "*"  # in a mapping by isotope, the key for all isotopes that have no entry


def is_isotope_mapping(value: Any) -> bool:
    """Return whether `value` maps isotopes to values, as opposed to being a neutron spectrum's columns."""
    return isinstance(value, Mapping) and not {"flux", "fissions"} & value.keys()


def _parse_assignments(keyword: str, assignments: Sequence[str]) -> dict[str, str]:
    """Convert [ISOTOPE=]VALUE arguments to values by isotope. An existing path is never split."""
    value_by_isotope: dict[str, str] = {}
    for assignment in assignments:
        has_isotope = "=" in assignment and not os.path.lexists(assignment)
        name, value = assignment.split("=", 1) if has_isotope else ("", assignment)
        if (isotope := name.strip() or OTHER_ISOTOPES) in value_by_isotope:
            raise InputError(f"`{keyword}` is given twice for {name.strip() or 'all isotopes'}")
        value_by_isotope[isotope] = value
    return value_by_isotope


def _parse_energy_assignments(assignments: Sequence[str]) -> dict[str, float]:
    texts = _parse_assignments("energy_mev", assignments)
    return {isotope: parse_neutron_energy("`energy_mev`", text) for isotope, text in texts.items()}


def _format_assignments(value: Any) -> list[str]:
    """Convert one value, or values by isotope, to [ISOTOPE=]VALUE arguments."""
    value_by_isotope = value if is_isotope_mapping(value) else {OTHER_ISOTOPES: value}
    return [
        f"{isotope}={_format_source(item)}".removeprefix(f"{OTHER_ISOTOPES}=")
        for isotope, item in value_by_isotope.items()
    ]


def _format_source(source: Any) -> str:
    """Return a path, name or number as text, and a placeholder for a table in memory."""
    return "<table>" if hasattr(source, "keys") else str(source)


def _format_energies(energies_mev: Sequence[float]) -> list[str]:
    """Return the comma-separated argument for `energies_mev`, or no argument if there are none."""
    return [",".join(map(str, energies_mev))] if len(energies_mev) else []


class SummationOptions(TypedDict, total=False):
    """Options of the sum over the fission products."""

    isotopes: Annotated[str | Sequence[str], Option((), flags="--isotope", metavar="NAME")]
    """Any target, such as Pu240 or Th232, to sum in addition to U235, U238, Pu239 and Pu241.

    The target of a posterior is always included.
    """

    yields: Annotated[
        str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        Option((), metavar="TAPE", cli_type=list[str]),
    ]
    """ENDF-6 fission yields, or a library such as JEFF-3.3, used as tabulated.

    The first tape that has an isotope takes precedence. The default is ENDF/B-VIII.1 or JEFF-4.0, corrected.
    """

    decay: Annotated[
        str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        Option((), metavar="TAPE", cli_type=list[str]),
    ]
    """ENDF-6 decay data, or a library such as JENDL-5. Missing nuclides come from ENDF/B-VIII.1.

    The first tape that has a nuclide takes precedence.
    """

    particle: Annotated[Literal["antineutrino", "electron"], Option("antineutrino")]
    """The particle whose spectra are summed."""

    irradiation_days: Annotated[float | None, Option(fallback=DEFAULT_IRRADIATION_DAYS, metavar="DAYS")]
    """Irradiation time at constant power, or inf for equilibrium."""

    cooling_days: Annotated[float, Option(0.0, metavar="DAYS")]
    """Time since the last fission."""

    power_history: Annotated[Any, Option(metavar="CSV", cli_type=str, format=_format_source)]
    """A table of power and of days or elapsed_days, instead of `irradiation_days`."""

    energy_mev: Annotated[
        float | Mapping[str, float] | None,
        Option(
            flags="--energy",
            metavar="[ISOTOPE=]MEV",
            cli_type=list[str],
            parse=_parse_energy_assignments,
            format=_format_assignments,
        ),
    ]
    """Neutron energy, for all isotopes or by isotope. The default is thermal, or fast if not fissile.

    In a mapping, the key "*" stands for all other isotopes.
    """

    neutron_spectrum: Annotated[
        Any,
        Option(
            flags="--spectrum",
            metavar="[ISOTOPE=]NAME",
            cli_type=list[str],
            parse=lambda assignments: _parse_assignments("neutron_spectrum", assignments),
            format=_format_assignments,
        ),
    ]
    """Neutron spectrum, for all isotopes or by isotope: fission, fast, or a table of flux or fissions."""

    scan_mev: Annotated[
        Sequence[float],
        Option(
            (),
            flags="--scan",
            metavar="MEV,MEV...",
            cli_type=str,
            parse=lambda text: [parse_neutron_energy("`scan_mev`", item) for item in text.split(",") if text],
            format=_format_energies,
        ),
    ]
    """Neutron energies at which to repeat the sum for the first posterior's isotope, or else for U235."""

    bin_mev: Annotated[float, Option(0.05, metavar="MEV")]
    """Width of the bins."""

    min_mev: Annotated[float, Option(0.0, metavar="MEV")]
    """Lower edge of the first bin."""

    max_mev: Annotated[float, Option(12.0, metavar="MEV")]
    """Upper edge of the last bin."""

    edges_mev: Annotated[
        Any,
        Option(
            metavar="MEV,MEV...",
            cli_type=str,
            parse=lambda text: [parse_neutron_energy("`edges_mev`", item) for item in text.split(",")],
            format=_format_energies,
        ),
    ]
    """A list of bin edges, instead of `bin_mev`, `min_mev` and `max_mev`."""


class SummationFileOptions(SummationOptions, CsvOptions, total=False):
    """Options of a summation that is written to a file."""

    csv_table: Annotated[Literal["spectra", "totals", "pulse", "groups"], Option("spectra")]
    """The table for `csv`. pulse is the heat and the neutrons against the time after one fission."""
