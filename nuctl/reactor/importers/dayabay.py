"""Daya Bay's data release (CC BY 4.0, doi:10.5281/zenodo.17587229), as settings and tables of records."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import yaml
from dayabay_data_official import get_path_data

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.dates import format_date
from nuctl.formats.settings import merge_settings, validate_settings
from nuctl.reactor.data.dataset import Dataset
from nuctl.reactor.experiment import Experiment
from nuctl.reactor.history import FISSION_UNIT, SECONDS_PER_DAY, compute_power_and_fractions
from nuctl.reactor.importers.records import read_records
from nuctl.spectra.dayabay import read_release_table
from nuctl.spectra.folding import EDGE_TOLERANCE_MEV
from nuctl.spectra.isotopes import MAIN_ISOTOPES, list_fraction_columns

RELEASE_NAME = "dayabay"
PERIOD_DETECTOR_COUNTS = (6, 8, 7)  # the release names its periods 6AD, 8AD and 7AD, in this order
# The release defines these sections, and its tables depend on them.
FIXED_SECTIONS = ("sampling", "reactors", "detectors", "backgrounds")
CITATION = "Daya Bay's data release: cite doi:10.5281/zenodo.17587229 and Phys. Rev. Lett. 130, 161802."


class _Period(NamedTuple):
    """A period of data taking with a fixed set of detectors."""

    name: str
    start: str
    end: str
    detectors: list[str]


class _Background(NamedTuple):
    """One section [[backgrounds]]: a source of the release, in the detectors that it is restricted to."""

    name: str
    source: str
    detectors: list[str]
    correlated: bool
    correlated_in_time: bool

    def get_table_path(self, kind: str) -> Path:
        """Return the relative path of the table of `kind`, which is "rates" or "shapes"."""
        return Path(f"{self.name.replace(' ', '_')}_{kind}.csv")


def read_release(overrides: Experiment) -> Dataset:
    """Import the release. The keys that `overrides` sets explicitly replace those of its settings."""
    if fixed_sections := [name for name in FIXED_SECTIONS if name in overrides.model_fields_set]:
        raise InputError(
            f"{fixed_sections[0]} is set, but Daya Bay's release defines that section; remove it"
        )
    settings, explicit_settings = _build_settings(), overrides.model_dump(exclude_unset=True)
    if "binning" in explicit_settings:
        del settings["binning"]  # its edges would override equal bins
    experiment = parse_release_settings(merge_settings(settings, explicit_settings), source="")
    dataset = read_records(
        experiment,
        _build_history_table(),
        _build_counts_table(experiment.binning.edges),
        _build_daily_table("livetime_s", "eff_livetime"),
        build_background_tables(),
    )
    warnings = [remark for remark in dataset.remarks if remark.startswith("warning")]
    return replace(
        dataset, settings=dataset.settings | {"release": RELEASE_NAME}, remarks=(CITATION, *warnings)
    )


def parse_release_settings(settings: dict[str, Any], *, source: Path | str) -> Experiment:
    """Validate `settings`, and give each background the paths of `build_background_tables`.

    Those paths bypass the validation, which would resolve them as input files.
    """
    no_tables = {"events_per_day": [0] * len(_list_detectors()), "rate_table": None, "table": None}
    sections = [section | no_tables for section in settings["backgrounds"]]
    experiment = validate_settings(settings | {"backgrounds": sections}, Experiment, source=source)
    backgrounds = tuple(
        section.model_copy(
            update={
                "events_per_day": None,
                "rate_table": background.get_table_path("rates"),
                "table": background.get_table_path("shapes"),
            }
        )
        for section, background in zip(experiment.backgrounds, _list_backgrounds(), strict=True)
    )
    return experiment.model_copy(update={"backgrounds": backgrounds})


def build_background_tables() -> dict[Path, pd.DataFrame]:
    """Return the tables of the backgrounds' rates and shapes, by the relative paths in the settings."""
    tables = {}
    for background in _list_backgrounds():
        tables[background.get_table_path("rates")] = _build_rate_table(background)
        tables[background.get_table_path("shapes")] = _build_spectra_table(
            "background_spectra", f"spectrum_shape_{background.source}", background.detectors
        )
    return tables


def _build_settings() -> dict[str, Any]:
    """Return the settings of the release, with its own uncertainties."""
    baselines_m = _read_parameter("baselines", "baseline")
    nominal_protons = _read_parameter("detector_n_protons_nominal", "n_protons_nominal_ad")
    proton_corrections = _read_parameter("detector_n_protons_correction", "n_protons_correction")
    resolution = _read_parameter("detector_eres", "eres")
    relative_errors = _read_parameter("detector_relative", "detector_relative")
    absolute_errors = _read_parameter("extra/detector_absolute", "detector_absolute")
    power_gw = _read_parameter("reactor_thermal_power_nominal", "nominal_thermal_power")
    edges_mev = np.loadtxt(get_path_data("hdf5") / "parameters/final_erec_bin_edges.tsv", skiprows=1)
    no_error = {"correlated": 0, "uncorrelated": 0}
    return {
        "name": "Daya Bay",
        "sampling": {"sample_days": 1},
        "binning": {"edges_mev": edges_mev.tolist()},
        "reactors": [{"name": name, "power_gw": power_gw} for name in _list_reactors()],
        "detectors": [
            {
                "name": name,
                "baselines_m": [baselines_m[name][reactor] for reactor in _list_reactors()],
                "protons": nominal_protons * proton_corrections[name],
                "efficiency": _read_parameter("detector_efficiency", "efficiency"),
            }
            for name in _list_detectors()
        ],
        "backgrounds": [
            {
                "name": background.name,
                "rate_uncertainty": _read_rate_uncertainty(background),
                "correlated": background.correlated,
                "correlated_in_time": background.correlated_in_time,
            }
            for background in _list_backgrounds()
        ],
        "corrections": {"non_equilibrium": "dayabay", "spent_fuel": "dayabay"},
        "response": {
            "resolution": [resolution[term][0] for term in ("a_nonuniform", "b_stat", "c_noise")],
            "nonlinearity": "dayabay",
            "wall_losses": "dayabay",
        },
        # The errors of the power, the fractions and the long-lived products equal the defaults.
        "systematics": {
            # The release has no burn-up and no cycles. The detectors keep the default drifts.
            "fractions_with_burnup": no_error,
            "fractions_by_cycle": no_error,
            "efficiency": {
                "correlated": _convert_percent(absolute_errors["efficiency_factor"]),
                "uncorrelated": _convert_percent(relative_errors["efficiency_factor"]),
            },
            "protons": no_error,  # the release has one error for the efficiency and the protons
            "energy_scale": no_error
            | {"uncorrelated": _convert_percent(relative_errors["energy_scale_factor"])},
            "resolution": {"correlated": _convert_percent(resolution["b_stat"])},
        },
    }


def _build_history_table() -> pd.DataFrame:
    """Convert the weekly antineutrino rates to power, at the release's only set of fission fractions."""
    fraction_by_isotope = _read_parameter("reactor_fission_fractions", "fission_fractions")
    multiplicities = _read_parameter("antineutrinos_per_fission_huber_mueller", "antineutrinos_per_fission")
    fractions = np.array([fraction_by_isotope[isotope] for isotope in MAIN_ISOTOPES])
    antineutrinos_per_fission = fractions @ [multiplicities[isotope] for isotope in MAIN_ISOTOPES]
    tables = []
    for reactor in _list_reactors():
        weeks = read_release_table("neutrino_rate", reactor)
        fissions_per_day = weeks["neutrino_rate_per_s"] / antineutrinos_per_fission * SECONDS_PER_DAY
        power_gw, _ = compute_power_and_fractions(np.outer(fissions_per_day / FISSION_UNIT, fractions))
        columns = {"start": _format_dates(weeks["start_utc"]), "end": _format_dates(weeks["end_utc"])}
        tables.append(pd.DataFrame(columns).assign(reactor=reactor, power_gw=power_gw))
    return pd.concat(tables).assign(**dict(zip(list_fraction_columns(MAIN_ISOTOPES), fractions, strict=True)))


def _build_daily_table(column: str, release_column: str) -> pd.DataFrame:
    """Return `release_column` of the daily detector data as `column`, with a row per day and detector."""
    tables = []
    for detector in _list_detectors():
        days = _read_daily_data(detector)
        tables.append(
            pd.DataFrame(
                {
                    "start": _format_dates(days["start_utc"]),
                    "detector": detector,
                    column: days[release_column],
                }
            )
        )
    return pd.concat(tables)


def _build_counts_table(edges_mev: Array) -> pd.DataFrame:
    """Return the candidates of each period and detector, summed into the bins `edges_mev`."""
    table = _build_spectra_table("ibd_spectra", "ibd_spectrum", _list_detectors())
    release_edges_mev = np.union1d(table["e_low_mev"], table["e_high_mev"])
    is_missing = abs(edges_mev[:, None] - release_edges_mev).min(axis=1) > EDGE_TOLERANCE_MEV
    if is_missing.any():
        raise InputError(
            f"binning: {edges_mev[is_missing][0]:g} MeV is not an edge of Daya Bay's release, whose bins are "
            f"{release_edges_mev[1]:g} MeV wide and end at {release_edges_mev[-1]:g} MeV"
        )
    centres_mev = (table["e_low_mev"] + table["e_high_mev"]).to_numpy() / 2
    is_in_range = (centres_mev > edges_mev[0]) & (centres_mev < edges_mev[-1])
    upper_indices = np.searchsorted(edges_mev, centres_mev[is_in_range])
    table = table[is_in_range].assign(
        e_low_mev=edges_mev[upper_indices - 1], e_high_mev=edges_mev[upper_indices]
    )
    return table.groupby(list(table.columns.drop("counts")), as_index=False).sum()


def _build_spectra_table(file_stem: str, name_prefix: str, detectors: list[str]) -> pd.DataFrame:
    """Return the release's spectra of `detectors` in each period in which they took data."""
    tables = []
    for period in _list_periods():
        for detector in (name for name in period.detectors if name in detectors):
            spectrum = read_release_table(
                f"dayabay_dataset/dayabay_{file_stem}_{period.name}", f"{name_prefix}_{detector}"
            )
            labels = {"start": period.start, "end": period.end, "detector": detector}
            bins = {"e_low_mev": spectrum["E_min_MeV"], "e_high_mev": spectrum["E_max_MeV"]}
            tables.append(pd.DataFrame(labels | bins | {"counts": spectrum["N"]}))
    return pd.concat(tables)


def _build_rate_table(background: _Background) -> pd.DataFrame:
    """Return the events per day of effective live time. A period's rate extends over the following gap."""
    if background.source == "accidentals":
        return _build_daily_table("events_per_day", "rate_accidentals")
    periods = _list_periods()
    ends = [*(period.start for period in periods[1:]), periods[-1].end]
    rows = [
        (
            period.start,
            end,
            detector,
            _read_rate(period, background.source, detector) * (detector in background.detectors),
        )
        for period, end in zip(periods, ends, strict=True)
        for detector in _list_detectors()
    ]
    return pd.DataFrame(rows, columns=["start", "end", "detector", "events_per_day"])


def _list_backgrounds() -> list[_Background]:
    """Return the backgrounds. Those that muons induce have one error per experimental hall and period."""
    detectors = _list_detectors()
    detectors_by_hall: dict[str, list[str]] = {}
    for detector in detectors:
        detectors_by_hall.setdefault(f"EH{detector.removeprefix('AD')[0]}", []).append(detector)
    return [
        _Background("accidentals", "accidentals", detectors, correlated=False, correlated_in_time=False),
        _Background("alpha neutron", "alpha_neutron", detectors, correlated=False, correlated_in_time=False),
        _Background("amc", "amc", detectors, correlated=True, correlated_in_time=True),
        *(
            _Background(
                f"{source.replace('_', ' ')} {hall}", source, names, correlated=True, correlated_in_time=False
            )
            for source in ("lithium_helium", "fast_neutrons")
            for hall, names in detectors_by_hall.items()
        ),
    ]


def _read_rate_uncertainty(background: _Background) -> float:
    """Return the relative error of the rate, which is equal in all its periods and detectors."""
    if background.source == "accidentals":  # the table of rates has only their statistical errors
        return _convert_percent(_read_parameter("background_rate_scale_accidentals", "accidentals"))
    period, source, detector = _list_periods()[0], background.source, background.detectors[0]
    return _read_rate(period, source, detector, "uncertainty") / _read_rate(period, source, detector)


def _read_rate(period: _Period, source: str, detector: str, quantity: str = "rate") -> float:
    """Return the "rate" or the "uncertainty" of a background, in events per day."""
    table = read_release_table("dayabay_dataset/dayabay_background_rates", period.name)
    return float(table[detector][table["Label"] == f"{source}_{quantity}".encode()].item())


@cache
def _list_periods() -> list[_Period]:
    periods = []
    for detector_count in PERIOD_DETECTOR_COUNTS:
        tables = {name: _read_daily_data(name) for name in _list_detectors()}
        tables = {name: table[table["n_det"] == detector_count] for name, table in tables.items()}
        detectors = [name for name, table in tables.items() if table["eff_livetime"].any()]
        days = tables[detectors[0]]
        start, end = (
            format_date(time_s / SECONDS_PER_DAY) for time_s in (days["start_utc"][0], days["end_utc"][-1])
        )
        periods.append(_Period(f"{detector_count}AD", start, end, detectors))
    return periods


def _list_detectors() -> list[str]:
    return list(_read_parameter("baselines", "baseline"))


def _list_reactors() -> list[str]:
    return list(_read_parameter("baselines", "baseline")[_list_detectors()[0]])


def _read_daily_data(detector: str) -> Array:
    return read_release_table("dayabay_dataset/dayabay_daily_detector_data", detector)


@cache
def _read_parameter(file_stem: str, name: str) -> Any:
    """Return one entry of the release's parameter file `file_stem`."""
    path = get_path_data("hdf5") / "parameters" / f"{file_stem}.yaml"
    return yaml.safe_load(path.read_text(encoding="utf-8"))["parameters"][name]


def _convert_percent(parameter: list[float]) -> float:
    """Return the relative error of a parameter that is stored as [value, error in percent]."""
    return round(parameter[1] / 100, 8)


def _format_dates(times_s: Array) -> Array:
    """Format Unix times at midnight as dates."""
    return np.datetime_as_string(times_s.astype("datetime64[s]"), unit="D")
