"""The parts of a summation as text tables, and as data frames."""

from collections.abc import Iterable
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from nuctl.arrays import Array
from nuctl.formats.display import Rows, Tables, format_with_uncertainty
from nuctl.spectra.isotopes import Isotopes
from nuctl.spectra.record import YIELD
from nuctl.summation.parts import (
    CompletedDecays,
    DecayHeat,
    DelayedNeutrons,
    NeutronEnergyScan,
    NeutronGroups,
    SummationTotals,
    TopContributors,
)

if TYPE_CHECKING:
    import pandas as pd

SHOWN_CONTRIBUTOR_COUNT, SHOWN_COMPLETED_COUNT = 4, 5
# Values and their errors, if known, by name. Both are [isotope].
type Quantities = dict[str, tuple[Array, Array | None]]


def list_totals(totals: SummationTotals, neutrons: DelayedNeutrons | None) -> Quantities:
    """Return the totals that have values."""
    ibd_sigma = None if totals.ibd_covariance is None else np.sqrt(np.diag(totals.ibd_covariance))
    quantities = {
        "ibd": (totals.ibd, ibd_sigma),
        "particles": (totals.particles, None),
        "heat_mev": (totals.heat_mev, totals.heat_sigma_mev),
        "beta_heat_mev": (totals.beta_heat_mev, totals.beta_heat_sigma_mev),
        "gamma_heat_mev": (totals.gamma_heat_mev, totals.gamma_heat_sigma_mev),
        "delayed_neutrons": (totals.delayed_neutrons, totals.delayed_neutron_sigma),
    }
    if neutrons:
        quantities |= {
            "total_delayed_neutrons": (neutrons.total, neutrons.total_sigma),
            "evaluated_delayed_neutrons": (neutrons.evaluated_total, None),
            "mean_half_life_s": (neutrons.mean_half_life_s, neutrons.mean_half_life_sigma_s),
        }
    return {name: (value, sigma) for name, (value, sigma) in quantities.items() if value is not None}


def format_totals(title: str, particle: str, isotopes: Isotopes, totals: Quantities) -> Tables:
    """Return the `totals` of `list_totals` as tables of the particles, the heat and the delayed neutrons."""

    def format_table(heading: str, labels: dict[str, str]) -> Rows:
        rows = (
            [label, *_format_cells(*totals[name], scale=100 if name.endswith("neutrons") else 1)]
            for name, label in labels.items()
            if name in totals
        )
        return [[heading, *isotopes], *rows]

    heat_labels = {"heat_mev": "Total", "beta_heat_mev": "Beta", "gamma_heat_mev": "Gamma"}
    neutron_labels = {
        "delayed_neutrons": "At that time",
        "total_delayed_neutrons": "Over all time",
        "evaluated_delayed_neutrons": "Evaluated",
        "mean_half_life_s": "Half-life (s)",
    }
    return {
        title: format_table(
            "Per fission", {"ibd": "IBD yield (1e-43 cm²)", "particles": f"{particle.capitalize()}s"}
        ),
        "Decay heat per fission": format_table("MeV", heat_labels),
        "Delayed neutrons per 100 fissions, and their precursors' mean half-life": format_table(
            "", neutron_labels
        ),
    }


def format_groups(isotopes: Isotopes, six_groups: NeutronGroups, eight_groups: NeutronGroups) -> Tables:
    """Return the abundances and half-lives of six groups, and the abundances of eight."""

    def format_table(labels: Iterable[object], value: Array, sigma: Array) -> Rows:
        rows = zip(labels, value.T, sigma.T, strict=True)
        return [["Group", *isotopes], *([str(label), *_format_cells(*row)] for label, *row in rows)]

    six, eight, numbers = six_groups, eight_groups, range(1, six_groups.abundance.shape[1] + 1)
    return {
        "Six groups: abundance (%)": format_table(numbers, 100 * six.abundance, 100 * six.abundance_sigma),
        "Six groups: half-life (s)": format_table(numbers, six.half_life_s, six.half_life_sigma_s),
        "Eight groups: abundance (%)": format_table(
            map("{:g} s".format, eight.half_life_s[0]), 100 * eight.abundance, 100 * eight.abundance_sigma
        ),
    }


def format_ibd_budget(isotopes: Isotopes, sources: Iterable[str], totals: SummationTotals) -> Tables:
    """Return the relative error of the IBD yields from each source, or no table for electrons."""
    if totals.ibd is None or totals.ibd_budget is None:
        return {}
    percent = 100 * totals.ibd_budget / totals.ibd.clip(1e-300)
    rows = map(_format_row, [*sources, "Total"], [*percent, np.linalg.norm(percent, axis=0)], strict=True)
    return {"Error of the IBD yield (%)": [["Source", *isotopes], *rows]}


def format_inputs(isotopes: Isotopes, totals: SummationTotals) -> Rows:
    """Return the source of each isotope's yields, and its neutron energy."""
    inputs = zip(isotopes, totals.yield_sources, totals.neutron_energy_mev, strict=True)
    return [
        ["Isotope", "Fission yields", "Neutron energy (MeV)"],
        *([isotope, str(name), f"{energy_mev:.3g}"] for isotope, name, energy_mev in inputs),
    ]


def format_scan(scan: NeutronEnergyScan | None) -> Tables:
    """Return the IBD yield against the neutron energy, or no table if `scan` has none."""
    if not scan or scan.ibd is None or scan.ibd_sigma is None:
        return {}
    points = zip(scan.energy_mev, scan.ibd, scan.ibd_sigma, strict=True)
    return {
        f"{scan.isotope} against neutron energy, with the error from the yields": [
            ["Neutron energy (MeV)", f"IBD yield ({YIELD})"],
            *([f"{energy_mev:.3g}", format_with_uncertainty(*ibd)] for energy_mev, *ibd in points),
        ]
    }


def format_completed_decays(completed: CompletedDecays | None) -> Tables:
    """Return the first SHOWN_COMPLETED_COUNT states, or no table if `completed` is None."""
    if not completed:
        return {}
    shown = slice(SHOWN_COMPLETED_COUNT)
    return {
        f"Completed to conserve Q (the largest of {len(completed.nuclide)})": [
            ["MeV per decay", *completed.nuclide[shown].tolist()],
            _format_row("Q", completed.q_mev[shown]),
            _format_row("In the decay data", completed.accounted_mev[shown]),
        ]
    }


def format_contributors(contributors: TopContributors, isotope_index: int) -> Rows:
    """Return a row for each energy range with the largest emitters and their contributions in percent."""
    rows = [["MeV", *(f"{rank}." for rank in range(1, SHOWN_CONTRIBUTOR_COUNT + 1))]]
    for (low_mev, high_mev), names, fractions in zip(
        pairwise(contributors.edges_mev),
        contributors.nuclide[isotope_index],
        contributors.fraction[isotope_index],
        strict=True,
    ):
        cells = [
            f"{name} {100 * fraction:4.1f}" if fraction > 5e-4 else ""
            for name, fraction in zip(names, fractions, strict=True)
        ]
        if any(cells):
            rows.append([f"{low_mev:g}-{high_mev:g}", *cells[:SHOWN_CONTRIBUTOR_COUNT]])
    return rows


def build_totals_frame(isotopes: Isotopes, quantities: Quantities) -> "pd.DataFrame":
    """Return the columns isotope, quantity, value and sigma."""
    return _stack_blocks(
        isotopes,
        (
            {"quantity": name, "value": value[:, None], "sigma": None if sigma is None else sigma[:, None]}
            for name, (value, sigma) in quantities.items()
        ),
    )


def build_pulse_frame(
    isotopes: Isotopes, heat: DecayHeat, neutrons: DelayedNeutrons | None
) -> "pd.DataFrame":
    """Return the columns isotope, quantity, time_s, value and sigma."""
    curves = [(f"{name.replace(' ', '_')}_mev_s", heat.time_s, *curve) for name, curve in heat.curves.items()]
    if neutrons:
        curves.append(
            ("delayed_neutrons_per_s", neutrons.time_s, neutrons.rate_per_s, neutrons.rate_sigma_per_s)
        )
    columns = "quantity", "time_s", "value", "sigma"
    return _stack_blocks(isotopes, (dict(zip(columns, curve, strict=True)) for curve in curves))


def build_groups_frame(isotopes: Isotopes, group_sets: Iterable[NeutronGroups]) -> "pd.DataFrame":
    """Return a row for each isotope and group of each of `group_sets`."""
    fields = "half_life_s", "half_life_sigma_s", "abundance", "abundance_sigma"
    return _stack_blocks(
        isotopes,
        (
            {"group_count": (count := groups.abundance.shape[1]), "group": np.arange(count) + 1}
            | {field: getattr(groups, field) for field in fields}
            for groups in group_sets
        ),
    )


def _stack_blocks(isotopes: Isotopes, blocks: Iterable[dict]) -> "pd.DataFrame":
    """Concatenate `blocks`, whose columns broadcast to [isotope, row]. A column that is None becomes NaN."""
    import pandas as pd  # slow to import

    frames = []
    for block in blocks:
        columns = [np.nan if column is None else column for column in block.values()]
        arrays = map(np.ravel, np.broadcast_arrays(np.array(isotopes)[:, None], *columns))
        frames.append(pd.DataFrame(dict(zip(["isotope", *block], arrays, strict=True))))
    return pd.concat(frames, ignore_index=True)


def _format_cells(value: Array, sigma: Array | None, *, scale: float = 1) -> list[str]:
    """Return a cell for each of `value` times `scale`. NaN gives an empty one."""
    if sigma is None:
        return ["" if np.isnan(number) else f"{number:#.4g}" for number in scale * value]
    return list(map(format_with_uncertainty, scale * value, scale * sigma, strict=True))


def _format_row(label: str, values: Array) -> list[str]:
    return [label, *(f"{value:.2f}" for value in values)]
