"""Every command gets every setting of the schema, changed, and gives another result or rejects the setting.

A new setting is covered as soon as it is in `Experiment`. If it has no effect in some step, add a rule to
`setting_rules.py`. If it takes effect only together with another setting, add that to `PREREQUISITES`.
"""

import dataclasses
import re
from contextlib import chdir
from functools import cache
from pathlib import Path
from typing import Literal, get_args, get_origin

import numpy as np
import pandas as pd
import pytest
import typer

import nuctl
from nuctl import Experiment, InputError, api
from nuctl.cli import app
from nuctl.formats.settings import Settings, apply_overrides, format_inline_toml
from nuctl.spectra.isotopes import KNOWN_ISOTOPES

pytestmark = pytest.mark.slow

# An experiment is a tuple of overrides. This one has no optional section or feature.
PLAIN = ("sampling={samples=4, sample_days=200}", "binning={bins=2, high_mev=6}", "detectors.protons=1e28")
SECOND_DETECTOR = "detectors=[{name='D1', protons=1e28}, {name='D2', baselines_m=[500]}]"
# By pattern of keys, the overrides that they need to take effect. SECTION stands for the key's section.
PREREQUISITES = {
    r"(detectors\.)?response\..*|systematics\.(energy_scale.*|nonlinearity|resolution)\..*": ["response={}"],
    r"detectors\.response\..*": ["detectors.response={}"],
    r".*\.matrix_range_mev": ["SECTION.matrix='response.csv'"],
    r"detectors\.start": ["detectors=[{protons=1e28}, {protons=2e28, start=200}]"],
    r"corrections\.(refuelled_share|years_before)|systematics\.(non_equilibrium|spent_fuel)\..*": [
        "corrections={non_equilibrium=true, spent_fuel=true}"
    ],
    r"backgrounds\..*|.*\.applies_to": [
        "backgrounds=[{name='cosmic', events_per_day=[5], rate_uncertainty=0.1}]"
    ],
    r"backgrounds\.correlated": [
        "backgrounds=[]",
        SECOND_DETECTOR,
        "backgrounds=[{name='cosmic', events_per_day=[5, 5], rate_uncertainty=0.1}]",
    ],
    r"backgrounds\.correlated_in_time": ["backgrounds.table='periods.csv'"],
    r"systematics\.custom\..*": ["systematics.custom=[{name='radon', table='shift.csv'}]"],
    r"systematics\.custom\.(detectors|correlated)": [SECOND_DETECTOR],
    r"systematics\.custom\.reactors": ["reactors=[{}, {name='R2'}]", "detectors.baselines_m=[50, 90]"],
    r"oscillation\.dm2_41_ev2": ["oscillation.sin2_2theta14=0.1"],
    r"truth\.bump_.*": ["truth.bump=[0.1, 0, 0, 0]"],
    r"priors\.(Pu240|U233)\..*": ["reactors.fuel_table='minor.csv'"],
    r"priors\.\w+\.covariance": ["SECTION.measurement='SECTION.measurement.csv'"],
    r"priors\.(U235|Pu239)\.(shape_uncertainty|rate_uncertainty|free)": ["SECTION={}"],
}
# The changes for which `build_changed_value` has no valid value.
SPECIAL_CHANGES = {
    "flux_model.name": "flux_model.name='kurchatov'",
    "binning.edges_mev": "binning={edges_mev=[2, 3, 6]}",
    "corrections.non_equilibrium": "corrections.non_equilibrium='dayabay'",
    "corrections.spent_fuel": "corrections.spent_fuel='dayabay'",
    "oscillation.density_g_cm3": "oscillation.density_g_cm3=15",
    "reactors.shutdowns": "reactors.shutdowns=[[10, 50]]",
    "detectors.downtimes": "detectors.downtimes=[[10, 50]]",
    "detectors.start": "detectors.2.start=400",
    "backgrounds.rate_table": "backgrounds=[{name='cosmic', rate_table='accidentals.csv'}]",
    "systematics.custom.applies_to": "systematics.custom.applies_to='cosmic'",
    "systematics.custom.table": "systematics.custom.table='other_shift.csv'",
    "joint.shared": "joint.shared=['protons']",
    "joint.neutrino_edges_mev": "joint.neutrino_edges_mev=[1.8, 4.5, 9]",
}
# Without their section, these keys cannot be set, or they create the section and so change the result anyway.
SECTION_KEY_PATTERN = re.compile(
    r"(detectors\.)?response\.|backgrounds\.|systematics\.custom\.|priors\.(U235|Pu239)\."
)
INVALID_KEYS = {"detectors.response.neutrino_edges_mev"}  # the schema rejects every value
# They name rows and pulls, so not every result contains them.
LABEL_PATTERN = re.compile(r"((reactors|detectors|backgrounds|systematics\.custom)\.)?name")


def iter_schema(model, prefix=""):
    """Yield the dotted key and the field of each setting of `model` that is not a section."""
    for name, field in model.model_fields.items():
        candidates = (field.annotation, *get_args(field.annotation))
        if sections := [item for item in candidates if isinstance(item, type) and issubclass(item, Settings)]:
            yield from iter_schema(sections[0], f"{prefix}{name}.")
        else:
            yield prefix + name, field


FIELD_BY_KEY = dict(iter_schema(Experiment))


def build_changed_value(field, value):
    """Return a valid value of `field` that differs from `value`."""
    if value is None:
        return field.examples[0]
    if isinstance(value, bool):
        return not value
    if get_origin(field.annotation) is Literal:
        return next(choice for choice in get_args(field.annotation) if choice != value)
    if isinstance(value, tuple):
        return [build_changed_value(field, item) for item in value]
    if isinstance(value, float):
        return 0.97 * value or 0.02
    return value + (1 if isinstance(value, int) else "x")


def build_change(key, experiment):
    """Return the override that changes `key`, in the first item of a list."""
    if key in SPECIAL_CHANGES:
        return SPECIAL_CHANGES[key]
    *section_names, name = key.split(".")
    section, path = experiment, []
    for section_name in section_names:
        section, path = getattr(section, section_name, None), [*path, section_name]
        if isinstance(section, tuple):
            section, path = next(iter(section), None), [*path, "1"]
    field = FIELD_BY_KEY[key]
    default = "radon" if field.is_required() else field.default
    value = build_changed_value(field, getattr(section, name, default))
    if name in ("measurement", "covariance"):
        value = f"{key}.csv"
    return f"{'.'.join([*path, name])}={format_inline_toml(value)}"


def list_prerequisites(key):
    """Return the overrides of `PREREQUISITES` for `key`."""
    section = key.rpartition(".")[0]
    return tuple(
        override.replace("SECTION", section)
        for pattern, overrides in PREREQUISITES.items()
        if re.fullmatch(pattern, key)
        for override in overrides
    )


@cache
def build_experiment(overrides):
    return apply_overrides(Experiment(), overrides)


@cache
def build_dataset(overrides, seed=0):
    return nuctl.simulate(build_experiment(overrides), noiseless=True, seed=seed)


@cache
def export_records(overrides):
    """Return the history and the counts of the experiment, as files."""
    directory = Path(f"records{export_records.cache_info().currsize}")
    api.export(build_dataset(overrides).save(directory / "dataset.h5"), directory)
    return directory / "history.csv", directory / "counts.csv"


def select_published_settings(experiment, overrides):
    """Return only the priors, the response, and the sections that differ from the experiment `overrides`."""
    unchanged = build_experiment(overrides)
    return Experiment(
        **{
            name: getattr(experiment, name)
            for name in experiment.model_fields_set
            if name in ("priors", "response") or getattr(experiment, name) != getattr(unchanged, name)
        }
    )


def import_spectra(overrides, source, changes):
    reference = build_dataset(overrides).reference
    spectra = nuctl.Spectra(
        reference.edges_mev,
        reference.spectra,
        np.diag(reference.spectra.ravel() ** 2 / 400),
        isotopes=reference.isotopes,
    )
    return nuctl.import_spectra(
        spectra, experiment=select_published_settings(source, overrides), changes=changes
    )


def import_table(overrides, source, changes):
    reference = build_dataset(overrides).reference
    fractions = np.array([[0.65, 0.06, 0.23, 0.04, 0.01, 0.01], [0.55, 0.06, 0.31, 0.06, 0.01, 0.01]])
    fractions = (
        fractions[:, : len(reference.isotopes)] / fractions[:, : len(reference.isotopes)].sum(axis=1)[:, None]
    )
    table = pd.DataFrame(fractions.repeat(2, axis=0)).rename(
        columns=lambda index: f"f{reference.isotopes[index][-3:]}"
    )
    table[["e_low_mev", "e_high_mev"]] = [[2, 4], [4, 6]] * 2
    table["yield"] = 2 * (fractions @ reference.spectra).ravel()
    settings = select_published_settings(source, overrides)
    return nuctl.import_table(table, covariances=[np.eye(4) / 100], experiment=settings, changes=changes)


def run_pipeline(overrides, source, changes):
    options = {"method": "chi2", "toys": 2, "noiseless": True, "figures": False, "force": True}
    bands = api.run(source, "pipeline", changes=changes, cluster=nuctl.Cluster(cores=1), **options)
    return bands, nuctl.load("pipeline/dataset.h5")


def decompose_pair(overrides, source, changes):
    datasets = [build_dataset(overrides), build_dataset((*overrides, "detectors.1.efficiency=0.5"), seed=1)]
    return nuctl.decompose(
        datasets, config=source, changes=changes, method="chi2", toys=2, accept_bad_fit=True
    )


# Each function takes the overrides of the unchanged experiment, the settings of -c, and those of --set.
COMMANDS = {
    "simulate": lambda _, source, changes: nuctl.simulate(source, changes=changes, noiseless=True),
    "import --history": lambda overrides, source, changes: nuctl.import_counts(
        source, *export_records(overrides), changes=changes
    ),
    "import --spectra": import_spectra,
    "import TABLE": import_table,
    "run": run_pipeline,
    "decompose": lambda overrides, source, changes: nuctl.decompose(
        build_dataset(overrides), config=source, changes=changes, method="chi2", toys=2, accept_bad_fit=True
    ),
    "decompose A B": decompose_pair,
    "hypotheses": lambda overrides, source, changes: nuctl.hypotheses(
        build_dataset(overrides),
        config=source,
        changes=changes,
        toys=2,
        only=["deficit-none"],
        accept_bad_fit=True,
    ),
    "oscillate": lambda overrides, source, changes: nuctl.oscillate(
        build_dataset(overrides),
        config=source,
        changes=changes,
        free=["sin2_2theta14"],
        spectra="huber-mueller",
        accept_bad_fit=True,
    ),
    "predict": lambda _, source, changes: nuctl.predict("huber-mueller", source, changes=changes),
    "forecast": lambda _, source, changes: nuctl.forecast(source, changes=changes),
}


def iter_arrays(value):
    """Yield every array and number in a result, but not its recorded settings and remarks."""
    if isinstance(value, nuctl.Dataset):
        yield value.counts
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value))
        value = [getattr(value, name) for name in names if name not in ("settings", "remarks")]
    if isinstance(value, list | tuple):
        for item in value:
            yield from iter_arrays(item)
    elif isinstance(value, np.ndarray | float | int):
        yield np.asarray(value)


def are_arrays_equal(first, second):
    """Compare with a tolerance, so that rounding does not count as the effect of a setting."""
    if first.shape != second.shape or first.dtype.kind != "f":
        return np.array_equal(first, second)
    return np.allclose(
        first, second, rtol=1e-10, atol=1e-14 * np.nanmax(abs(first), initial=0), equal_nan=True
    )


@cache
def compute_unchanged_arrays(command, overrides):
    return list(iter_arrays(COMMANDS[command](overrides, build_experiment(overrides), ())))


def classify_outcome(command, key, overrides, *, is_in_file):
    """Return "applied", "rejected", "listed" in a remark, or "ignored", for one changed setting."""
    source = build_experiment(overrides)
    change, expected = build_change(key, source), compute_unchanged_arrays(command, overrides)
    try:
        if is_in_file:
            result = COMMANDS[command](overrides, apply_overrides(source, [change]), ())
        else:
            result = COMMANDS[command](overrides, source, [change])
    except InputError:
        return "rejected"
    actual = list(iter_arrays(result))
    if len(actual) != len(expected) or not all(map(are_arrays_equal, actual, expected, strict=True)):
        return "applied"
    remarks = getattr(result, "remarks", ()) or getattr(result, "settings", {}).get("remarks", ())
    listed_keys = re.findall(r"[\w.]+", " ".join(remarks))
    return "listed" if is_in_file and key in listed_keys else "ignored"


@cache
def list_outcomes(command, key):
    """Return the outcomes of `key` in each experiment, with --set and, unless that applies it, with -c."""
    outcomes = []
    experiments = [PLAIN + list_prerequisites(key)]
    if experiments != [PLAIN] and not SECTION_KEY_PATTERN.match(key):
        experiments.insert(0, PLAIN)
    for overrides in experiments:
        outcomes.append(classify_outcome(command, key, overrides, is_in_file=False))
        if outcomes[-1] != "applied":
            outcomes.append(classify_outcome(command, key, overrides, is_in_file=True))
    return outcomes


@pytest.fixture(scope="module", autouse=True)
def table_directory(tmp_path_factory):
    """Work in a directory that has the tables which the examples of the schema name."""
    with chdir(tmp_path_factory.mktemp("settings")):
        fuel = "days,f235,f238,f239,f241{}\n0,0.7,0.08,0.18,{}\n600,0.4,0.08,0.4,{}\n"
        edges = "e_low_mev,e_high_mev"
        texts = {
            "mox.csv": fuel.format("", "0.04", "0.12"),
            "minor.csv": fuel.format(",f240,f233", "0.02,0.01,0.01", "0.08,0.02,0.02"),
            "shift.csv": f"{edges},shift\n0,4,0.01\n4,12,0.02\n",
            "other_shift.csv": f"{edges},shift\n0,4,0.02\n4,12,0.01\n",
            "shape.csv": f"{edges},counts\n0,4,10\n4,12,1\n",
            "periods.csv": f"{edges},counts,sample\n"
            + "".join(f"0,4,{9 + sample},{sample}\n4,12,1,{sample}\n" for sample in range(4)),
            "accidentals.csv": "sample,events_per_day\n0,3\n1,4\n2,5\n3,6\n",
            "nonlinearity.csv": "e_mev,ratio\n0,0.97\n13,1.02\n",
        }
        for name, text in texts.items():
            Path(name).write_text(text)
        minor_fuel = "reactors.fuel_table='minor.csv'"
        fine = nuctl.simulate(changes=[*PLAIN, minor_fuel, "binning={bins=28, high_mev=9}"]).reference
        columns = {"e_low_mev": fine.edges_mev[:-1], "e_high_mev": fine.edges_mev[1:]}
        for isotope, spectrum in zip(fine.isotopes, 1.05 * fine.spectra, strict=True):
            columns |= {isotope: spectrum, f"{isotope}_sigma": spectrum / 20}
            values = spectrum[:16].reshape(2, 8).mean(axis=1)
            measurement = {"e_low_mev": [2, 4], "e_high_mev": [4, 6], "value": values, "sigma": values / 20}
            pd.DataFrame(measurement).to_csv(f"priors.{isotope}.measurement.csv", index=False)
            np.savetxt(f"priors.{isotope}.covariance.csv", np.diag(values / 10) ** 2, delimiter=",")
        assert fine.isotopes == KNOWN_ISOTOPES
        pd.DataFrame(columns).to_csv("spectra.csv", index=False)
        nuctl.Spectra(
            fine.edges_mev,
            1.05 * fine.spectra,
            np.diag(fine.spectra.ravel() ** 2 / 400),
            isotopes=fine.isotopes,
        ).save("summation.h5")
        centres_mev = np.linspace(0.05, 11.95, 120)
        response = np.exp(-(((centres_mev - centres_mev[:, None] + 0.8) / 0.2) ** 2))
        np.savetxt("response.csv", response / response.sum(axis=1, keepdims=True), "%.5f", ",")
        yield


@pytest.mark.parametrize("command", COMMANDS)
def test_no_setting_is_ignored(command):
    keys = [key for key in FIELD_BY_KEY if not LABEL_PATTERN.fullmatch(key)]
    if command == "decompose A B":  # `decompose` covers the other sections
        keys = [key for key in keys if key.startswith(("joint.", "systematics."))]
    if command == "run":
        # It costs 30 simulations, so it gets one key a section of those that its simulation applies.
        applied_keys = [key for key in keys if list_outcomes("simulate", key)[-1] == "applied"]
        first_key_by_section = {key.partition(".")[0]: key for key in reversed(applied_keys)}
        keys = [key for key in keys if key not in applied_keys or key in first_key_by_section.values()]
    ignored_keys = [key for key in keys if "ignored" in list_outcomes(command, key)]
    assert not ignored_keys, " ".join(ignored_keys)


def test_every_setting_is_applied_by_some_command():
    """Without this test, invalid values or a rule that covers too much would pass the one above."""
    unapplied_keys = {
        key
        for key in FIELD_BY_KEY
        if not LABEL_PATTERN.fullmatch(key)
        and not any("applied" in list_outcomes(command, key) for command in ("simulate", "decompose A B"))
    }
    assert unapplied_keys == INVALID_KEYS


@pytest.mark.parametrize("key", list(filter(LABEL_PATTERN.fullmatch, FIELD_BY_KEY)))
def test_label_is_stored_by_simulation_and_rejected_by_fit(key):
    overrides = PLAIN + list_prerequisites(key)
    experiment = build_experiment(overrides)
    change = build_change(key, experiment)
    assert (
        nuctl.simulate(experiment, changes=[change]).settings["experiment"]
        != build_dataset(overrides).settings["experiment"]
    )
    assert set(list_outcomes("decompose", key)) == {"rejected"}


def test_commands_are_complete():
    commands = typer.main.get_command(app).commands
    names_with_settings = {
        name
        for name, command in commands.items()
        if {"config", "changes"} & {parameter.name for parameter in command.params}
    }
    assert names_with_settings == {command.split()[0] for command in COMMANDS}
