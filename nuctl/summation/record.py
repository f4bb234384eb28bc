"""The result of a summation."""

from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.display import Rows, TableDisplayMixin, Tables
from nuctl.formats.files import PathLike, validate_output_paths
from nuctl.nuclear.tapes import DEFAULT_LIBRARY
from nuctl.spectra.isotopes import Isotopes, get_isotope_index
from nuctl.spectra.record import YIELD, Measurement, Spectra, Spectrum, deserialize_spectra
from nuctl.spectra.summed import DETECTION_ENTRIES, UNIT, apply_cross_section
from nuctl.summation import layouts, tables
from nuctl.summation.parts import (
    CompletedDecays,
    DecayHeat,
    DelayedNeutrons,
    NeutronEnergyScan,
    NeutronGroups,
    SummationTotals,
    TopContributors,
)
from nuctl.summation.tables import SHOWN_COMPLETED_COUNT
from nuctl.summation.uncertainty import SOURCES

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False)
class Summation(TableDisplayMixin):
    """The spectra of the isotopes, summed over their fission products. `summation["U235"]` selects one.

    Attributes:
        spectra: Particles per MeV and fission, with their covariance across isotopes and bins.
        budget: The error of `spectra` from each of `sources`, as [source, isotope, bin].
        totals: IBD yields, decay heat and delayed neutrons per fission.
        top_contributors: The nuclides with the largest emission in each MeV.
        decay_heat: The decay heat as a function of the time after one fission.
        scan: One isotope as a function of neutron energy, if `scan_mev` was given.
        settings: The particle, the decay data, and the days of irradiation and of cooling.
        sources: Names of the sources of error.
        completed_decays: The states whose decay data were completed to conserve Q, if any.
        delayed_neutrons: The delayed neutrons after one fission. Files of nuctl 0.2 have none.
        six_groups: Their fit by six groups.
        eight_groups: Their fit by the eight standard half-lives.
    """

    spectra: Spectra
    budget: Array
    totals: SummationTotals
    top_contributors: TopContributors
    decay_heat: DecayHeat
    scan: NeutronEnergyScan | None
    settings: dict[str, Any]
    sources: tuple[str, ...] = SOURCES
    completed_decays: CompletedDecays | None = None
    delayed_neutrons: DelayedNeutrons | None = None
    six_groups: NeutronGroups | None = None
    eight_groups: NeutronGroups | None = None

    def __getitem__(self, isotope: str) -> Spectrum:
        return self.spectra[isotope]

    @property
    def isotopes(self) -> Isotopes:
        """The isotope axis of all arrays."""
        return self.spectra.isotopes

    @property
    def particle(self) -> str:
        """'antineutrino' or 'electron'."""
        return str(self.settings.get("particle"))

    @property
    def title(self) -> str:
        """A caption with the particle and the times of irradiation and cooling."""
        days, cooling_days = float(self.settings["irradiation_days"]), self.settings["cooling_days"]
        cooling = f" and {cooling_days:g} of cooling" if cooling_days else ""
        return f"{self.particle.capitalize()}s after {days:g} days of irradiation{cooling}"

    @property
    def warnings(self) -> list[str]:
        """One message for each tape of `decay` that has states whose energies miss Q."""
        if not (completed := self.completed_decays):
            return []
        messages = []
        for tape in sorted(set(completed.tape.tolist()) - {DEFAULT_LIBRARY}):
            indices = np.flatnonzero(completed.tape == tape)
            states = ", ".join(
                f"{completed.nuclide[i]} ({completed.accounted_mev[i]:.3g} of {completed.q_mev[i]:.3g} MeV)"
                for i in indices[:SHOWN_COMPLETED_COUNT]
            )
            if (other_count := len(indices) - SHOWN_COMPLETED_COUNT) > 0:
                states += f" and {other_count} more"
            messages.append(f"{tape}: the decay energies do not sum to Q, and were completed, for {states}")
        return messages

    @property
    def ibd_yields(self) -> dict[str, Measurement]:
        """The IBD yield of each isotope over all energies, in 1e-43 cm²/fission."""
        values = _require_ibd_array(self.totals.ibd).tolist()
        sigmas = np.sqrt(np.diag(_require_ibd_array(self.totals.ibd_covariance))).tolist()
        return dict(zip(self.isotopes, map(Measurement, values, sigmas, strict=True), strict=True))

    def ibd_spectra(self) -> Spectra:
        """Return the IBD yield spectra in bins of neutrino energy, in 1e-43 cm²/fission/MeV.

        Raises:
            InputError: If the spectra are those of electrons.
        """
        cross_section = _require_ibd_array(self.totals.cross_section)
        return apply_cross_section(self.spectra, cross_section, self.totals.reference_ratio)

    def to_dataframe(self, table: str = "spectra") -> "pd.DataFrame":
        """Return one table, with its errors and with a column for the isotope.

        Args:
            table: 'spectra' by bin, 'totals', 'pulse' for the heat and the delayed neutrons against the time
                after one fission, or 'groups' of delayed neutrons.

        Raises:
            InputError: If `table` is unknown, or if it is 'groups' and there are none.
        """
        neutrons = self.delayed_neutrons
        match table:
            case "spectra":
                return self.spectra.to_dataframe()
            case "totals":
                return tables.build_totals_frame(self.isotopes, tables.list_totals(self.totals, neutrons))
            case "pulse":
                return tables.build_pulse_frame(self.isotopes, self.decay_heat, neutrons)
            case "groups" if self.six_groups and self.eight_groups:
                return tables.build_groups_frame(self.isotopes, [self.six_groups, self.eight_groups])
            case "groups":
                raise InputError("the summation has no groups of delayed neutrons")
        raise InputError(f"`table` is {table!r}, but must be one of spectra, totals, pulse, groups")

    def plot(self) -> "Figure":
        """Plot the spectra with their errors, on a logarithmic scale."""
        from nuctl.plots import summation as plots

        figure, spectra = self.spectra.plot(), self.spectra
        axis = plots.build_energy_axis(spectra.edges_mev, spectra.value, self.particle)
        plots.format_spectra_axes(figure, axis, spectra.value.max(), self.particle)
        return figure

    def build_figures(self) -> dict[str, "Figure"]:
        """Return the figures of the report by name."""
        from nuctl.plots import summation as plots

        spectra, isotopes, heat = self.spectra, self.isotopes, self.decay_heat
        axis = plots.build_energy_axis(spectra.edges_mev, spectra.value, self.particle)
        figures = {"spectra": self.plot()}
        if self.particle == "antineutrino":
            figures["ibd"] = self.ibd_spectra().plot()
            plots.apply_energy_axis(figures["ibd"], axis)
        figures["budget"] = plots.plot_error_budget(axis, isotopes, spectra.value, self.sources, self.budget)
        figures["correlation"] = plots.plot_correlation(axis, isotopes, spectra.covariance)
        curves = {f"{name.capitalize()} × time (MeV)": curve for name, curve in heat.curves.items()}
        figures["heat"] = plots.plot_pulse(isotopes, heat.time_s, curves)
        if neutrons := self.delayed_neutrons:
            curves = {"Delayed neutron rate × time": (neutrons.rate_per_s, neutrons.rate_sigma_per_s)}
            figures["neutrons"] = plots.plot_pulse(isotopes, neutrons.time_s, curves)
        if scan := self.scan:
            ibd = None if scan.ibd is None or scan.ibd_sigma is None else (scan.ibd, scan.ibd_sigma)
            figures["scan"] = plots.plot_scan(
                axis, str(scan.isotope), scan.energy_mev, scan.value, scan.sigma, ibd, ibd_unit=YIELD
            )
        return figures

    def format_tables(self) -> Tables:
        """Return the totals, the error budget, the inputs and the details, by title."""
        isotopes, totals = self.isotopes, tables.list_totals(self.totals, self.delayed_neutrons)
        result = tables.format_totals(self.title, self.particle, isotopes, totals)
        result |= tables.format_ibd_budget(isotopes, self.sources, self.totals)
        result[f"Inputs, with the decay data of {self.settings['decay']}"] = tables.format_inputs(
            isotopes, self.totals
        )
        result |= tables.format_scan(self.scan)
        if self.six_groups and self.eight_groups:
            result |= tables.format_groups(isotopes, self.six_groups, self.eight_groups)
        result |= tables.format_completed_decays(self.completed_decays)
        return result | {"The nuclides that emit most for U235 (%)": self.leading("U235")}

    def leading(self, isotope: str) -> Rows:
        """Tabulate the nuclides with the largest emission in each MeV.

        Args:
            isotope: One of `isotopes`.

        Returns:
            A header row, and a row for each MeV with four nuclides and their contributions in percent.
        """
        return tables.format_contributors(self.top_contributors, get_isotope_index(isotope, self.isotopes))

    def to_json_dict(self) -> dict[str, Any]:
        """Return all but the spectra as JSON-serializable values. Lists are ordered as `isotopes`."""
        values = _convert_to_json(layouts.TOTALS_LAYOUT.serialize(self.totals), exclude=DETECTION_ENTRIES)
        if "ibd" in values:
            values["ibd_sigma"] = [ibd_yield.sigma for ibd_yield in self.ibd_yields.values()]
            values["ibd_budget"] = dict(zip(self.sources, values["ibd_budget"], strict=True))
        sections = {
            "scan": layouts.SCAN_LAYOUT.serialize(self.scan),
            "completed_decays": layouts.COMPLETED_LAYOUT.serialize(self.completed_decays),
            "decay_heat": layouts.DECAY_HEAT_LAYOUT.serialize(self.decay_heat),
            "neutrons": layouts.NEUTRONS_LAYOUT.serialize(self.delayed_neutrons),
            "six_groups": layouts.SIX_GROUPS_LAYOUT.serialize(self.six_groups),
            "eight_groups": layouts.EIGHT_GROUPS_LAYOUT.serialize(self.eight_groups),
        }
        for name, arrays in sections.items():
            if arrays:
                values[name] = _convert_to_json(arrays, exclude=("scan/value", "scan/sigma"))
        return {
            "particle": self.particle,
            "decay": self.settings["decay"],
            "isotopes": self.isotopes,
            **values,
        }

    def save(self, path: PathLike, *, force: bool = False) -> Path:
        """Write the summation to an HDF5 file, which `nuctl.load` reads.

        Args:
            path: The output file.
            force: Overwrite `path` if it exists.

        Returns:
            The path of the file.
        """
        validate_output_paths(path, force=force)
        arrays = self.spectra.serialize("spectra/") | {
            "budget": self.budget,
            "sources": np.array(self.sources),
        }
        for field, layout in (layouts.REQUIRED_LAYOUTS | layouts.OPTIONAL_LAYOUTS).items():
            arrays |= layout.serialize(getattr(self, field))
        layouts.SUMMATION.write(Path(path), arrays, settings=self.settings)
        return Path(path)


def read_summation(path: Path) -> Summation:
    """Read a file that `Summation.save` wrote."""
    with layouts.SUMMATION.open(path) as file:
        if missing_settings := layouts.REQUIRED_SETTINGS - file.settings.keys():
            raise InputError(f"{path}: the setting '{min(missing_settings)}' is missing")
        parts: dict[str, Any] = {
            field: layout.read(file) for field, layout in layouts.REQUIRED_LAYOUTS.items()
        }
        parts |= {field: layout.read_optional(file) for field, layout in layouts.OPTIONAL_LAYOUTS.items()}
        return Summation(
            deserialize_spectra(file, "spectra/", UNIT),
            file["budget"],
            settings=file.settings,
            sources=tuple(file["sources"].tolist()),
            **parts,
        )


def _require_ibd_array(array: Array | None) -> Array:
    """Return `array`. Raise InputError if it is None, as the IBD fields are for electrons."""
    if array is None:
        raise InputError(
            'the summation has spectra of electrons, but IBD yields need `particle="antineutrino"`'
        )
    return array


def _convert_to_json(arrays: dict[str, Any], *, exclude: Container[str]) -> dict[str, Any]:
    """Return the `arrays` that have values as lists, by the last part of their keys. NaN becomes None."""
    return {
        key.rpartition("/")[2]: np.where(np.not_equal(array, array), np.array(None), array).tolist()
        for key, array in arrays.items()
        if array is not None and key not in exclude
    }
