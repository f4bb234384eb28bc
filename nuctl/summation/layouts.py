"""The file format of a summation."""

from nuctl.formats.hdf5 import ArraySpec, Format
from nuctl.formats.records import RecordLayout
from nuctl.spectra.record import YIELD
from nuctl.spectra.summed import DETECTION_ENTRIES, EMITTED_ENTRIES, SUMMED, UNIT
from nuctl.summation.parts import (
    CompletedDecays,
    DecayHeat,
    DelayedNeutrons,
    NeutronEnergyScan,
    NeutronGroups,
    SummationTotals,
    TopContributors,
)


def _declare_optional(axes: str, unit: str, descriptions: dict[str, str]) -> dict[str, ArraySpec]:
    return {key: ArraySpec(axes, unit, text, optional=True) for key, text in descriptions.items()}


_REFERENCE_KEY = "totals/reference_share"
TOTALS_LAYOUT = RecordLayout(
    SummationTotals,
    {
        "totals/particles": ArraySpec("isotope", "1/fission", "Beta decays"),
        "totals/heat_mev": ArraySpec("isotope", "MeV/fission", "Decay heat"),
        "totals/delayed_neutrons": ArraySpec("isotope", "1/fission", "Delayed neutrons"),
        **_declare_optional(
            "isotope",
            "MeV/fission",
            {
                "totals/heat_sigma_mev": "Error of the decay heat",
                "totals/beta_heat_mev": "Decay heat of electrons",
                "totals/beta_heat_sigma_mev": "Its error",
                "totals/gamma_heat_mev": "Decay heat of photons",
                "totals/gamma_heat_sigma_mev": "Its error",
            },
        ),
        "totals/delayed_neutron_sigma": ArraySpec(
            "isotope", "1/fission", "Error of the delayed neutrons", optional=True
        ),
        "totals/neutron_energy_mev": ArraySpec(
            "isotope", "MeV", "Mean energy of the neutrons that cause fission"
        ),
        "totals/yields": ArraySpec("isotope", "text", "Source of the fission yields", field="yield_sources"),
        "totals/ibd": ArraySpec("isotope", YIELD, "IBD yields", optional=True),
        "totals/ibd_covariance": ArraySpec(
            "isotope isotope", f"({YIELD})²", "Covariance of the IBD yields", optional=True
        ),
        "totals/ibd_budget": ArraySpec(
            "source isotope", YIELD, "Error of the IBD yields from each source", optional=True
        ),
        **DETECTION_ENTRIES,
        _REFERENCE_KEY: DETECTION_ENTRIES[_REFERENCE_KEY]._replace(field="reference_ratio"),
    },
)
CONTRIBUTORS_LAYOUT = RecordLayout(
    TopContributors,
    {
        "leaders/edges_mev": ArraySpec("range_edge", "MeV", "Edges of the energy ranges"),
        "leaders/nuclide": ArraySpec("isotope range rank", "text", "The top contributors to each range"),
        "leaders/share": ArraySpec(
            "isotope range rank",
            "1",
            "Each nuclide's fraction of the emission in the range",
            field="fraction",
        ),
        "leaders/sigma": ArraySpec(
            "isotope range rank", "1", "The error of each fraction from that nuclide's decay data"
        ),
    },
)
DECAY_HEAT_LAYOUT = RecordLayout(
    DecayHeat,
    {
        "afterheat/time_s": ArraySpec("time", "s", "Time since one fission"),
        "afterheat/power_mev_s": ArraySpec("isotope time", "MeV/s", "Decay heat after one fission"),
        **_declare_optional(
            "isotope time",
            "MeV/s",
            {
                "afterheat/sigma_mev_s": "Its error",
                "afterheat/beta_mev_s": "Heat of electrons after one fission",
                "afterheat/beta_sigma_mev_s": "Its error",
                "afterheat/gamma_mev_s": "Heat of photons after one fission",
                "afterheat/gamma_sigma_mev_s": "Its error",
            },
        ),
    },
)
NEUTRONS_LAYOUT = RecordLayout(
    DelayedNeutrons,
    {
        "neutrons/time_s": ArraySpec("neutron_time", "s", "Time since one fission"),
        "neutrons/rate_per_s": ArraySpec("isotope neutron_time", "1/s", "Delayed neutrons after one fission"),
        "neutrons/rate_sigma_per_s": ArraySpec("isotope neutron_time", "1/s", "Their error"),
        "neutrons/total": ArraySpec("isotope", "1/fission", "Delayed neutrons over all time"),
        "neutrons/total_sigma": ArraySpec("isotope", "1/fission", "Their error"),
        "neutrons/evaluated_total": ArraySpec(
            "isotope", "1/fission", "ENDF/B-VIII.0's number, or NaN", finite=False
        ),
        "neutrons/mean_half_life_s": ArraySpec("isotope", "s", "Mean half-life of the precursors"),
        "neutrons/mean_half_life_sigma_s": ArraySpec("isotope", "s", "Its error"),
    },
)
SIX_GROUPS_LAYOUT, EIGHT_GROUPS_LAYOUT = (
    RecordLayout(
        NeutronGroups,
        {
            f"{count}_groups/abundance": ArraySpec(
                f"isotope {count}_group", "1", "Each group's fraction of the delayed neutrons"
            ),
            f"{count}_groups/half_life_s": ArraySpec(f"isotope {count}_group", "s", "Each group's half-life"),
            f"{count}_groups/covariance": ArraySpec(
                f"isotope {count}_parameter {count}_parameter",
                "1, s, s²",
                "Of the abundances, then the half-lives",
            ),
        },
    )
    for count in ("six", "eight")
)
SCAN_LAYOUT = RecordLayout(
    NeutronEnergyScan,
    {
        "scan/isotope": ArraySpec("", "text", "The isotope that is scanned"),
        "scan/energy_mev": ArraySpec("energy", "MeV", "Neutron energy"),
        "scan/value": ArraySpec("energy bin", UNIT, "Spectrum of the scanned isotope at each neutron energy"),
        "scan/sigma": ArraySpec("energy bin", UNIT, "Error of `scan/value` from the fission yields"),
        "scan/ibd": ArraySpec(
            "energy", YIELD, "IBD yield of the scanned isotope at each neutron energy", optional=True
        ),
        "scan/ibd_sigma": ArraySpec(
            "energy", YIELD, "Error of `scan/ibd` from the fission yields", optional=True
        ),
    },
)
COMPLETED_LAYOUT = RecordLayout(
    CompletedDecays,
    {
        "completed/nuclide": ArraySpec("state", "text", "The states that were completed to conserve Q"),
        "completed/tape": ArraySpec("state", "text", "The source of their decay data"),
        "completed/q_mev": ArraySpec("state", "MeV", "Their stated Q"),
        "completed/accounted_mev": ArraySpec("state", "MeV", "The energy that their decay data account for"),
    },
)
# By field of `Summation`.
REQUIRED_LAYOUTS: dict[str, RecordLayout] = {
    "totals": TOTALS_LAYOUT,
    "top_contributors": CONTRIBUTORS_LAYOUT,
    "decay_heat": DECAY_HEAT_LAYOUT,
}
OPTIONAL_LAYOUTS: dict[str, RecordLayout] = {
    "scan": SCAN_LAYOUT,
    "completed_decays": COMPLETED_LAYOUT,
    "delayed_neutrons": NEUTRONS_LAYOUT,
    "six_groups": SIX_GROUPS_LAYOUT,
    "eight_groups": EIGHT_GROUPS_LAYOUT,
}
SUMMATION = Format(
    SUMMED.kind,
    SUMMED.version,
    {
        **EMITTED_ENTRIES,
        "budget": ArraySpec("source isotope bin", UNIT, "Error of the spectra from each source"),
        "sources": ArraySpec("source", "text", "The sources of error"),
        **{key: spec for layout in REQUIRED_LAYOUTS.values() for key, spec in layout.entries.items()},
        **{
            key: spec for layout in OPTIONAL_LAYOUTS.values() for key, spec in layout.optional_entries.items()
        },
    },
    SUMMED.axis_limits,
)
REQUIRED_SETTINGS = {"particle", "decay", "irradiation_days", "cooling_days"}
