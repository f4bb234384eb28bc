"""Which settings have no effect, and why. A setting that no rule names is applied.

A rule maps a section or a dotted key to the reason. A key without a list index covers every item. The
functions take settings as files store them, in which sections may be missing.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from nuctl.reactor.systematics_settings import TIME_DEPENDENT_SYSTEMATICS
from nuctl.spectra.isotopes import KNOWN_ISOTOPES

type Rules = dict[str, str]
type StoredSettings = Mapping[str, Any]

FIT_SECTIONS = {"priors", "flux_model", "joint"}  # they change the fit and not the data
RESPONSE_SYSTEMATICS = ("energy_scale", "energy_scale_drift", "nonlinearity", "resolution")
BACKGROUND_ERRORS = ("rate_uncertainty", "shape_uncertainty", "slope_uncertainty_per_mev")
CORRECTIONS = ("non_equilibrium", "spent_fuel")


def build_rules(reason: str, section: str, *keys: str) -> Rules:
    """Return one rule with `reason` for each of `keys` in `section`."""
    return {f"{section}.{key}": reason for key in keys}


_SIMULATION = "it belongs to `nuctl simulate`"
_FIT = "it belongs to `nuctl decompose`"
_NO_SYSTEMATICS = "a prediction has no systematics; they belong to `nuctl forecast` and `nuctl simulate`"

JOINT_FIT_RULES = {"joint": _FIT}
MEASURED_DATA_RULES = {
    **dict.fromkeys(("truth", "sampling.samples"), _SIMULATION),
    **build_rules(_SIMULATION, "reactors", "uranium_tonnes", "cycle_days", "outage_days", "days_into_cycle"),
    **build_rules(_SIMULATION, "reactors", "shutdowns", "fuel", "fuel_table"),
}
PAPER_SYSTEMATICS_RULES = build_rules(
    '`preset="paper"` has no time-dependent systematics',
    "systematics",
    *TIME_DEPENDENT_SYSTEMATICS,
    "burnup_days",
    "drift_days",
)
PAPER_PRIOR_RULES = {
    f"priors.{isotope}.rate_uncertainty": '`preset="paper"` has no rate priors' for isotope in KNOWN_ISOTOPES
}
PUBLISHED_DATA_REASON = "it describes counts, so it belongs to `nuctl simulate` or `nuctl import --history`"
FORECAST_RULES = {"truth.draw_from_priors": f"a forecast draws no random numbers; {_SIMULATION}"}
PREDICTION_RULES = {
    **dict.fromkeys(("priors", "flux_model", "joint"), f"the spectra are given; {_FIT}"),
    "truth": _SIMULATION,
    "systematics": _NO_SYSTEMATICS,
    **build_rules(_NO_SYSTEMATICS, "backgrounds", *BACKGROUND_ERRORS),
    **build_rules(_NO_SYSTEMATICS, "backgrounds", "correlated", "correlated_in_time"),
    "response.neutrino_edges_mev": f"a prediction is in the experiment's own bins; {_FIT}",
}
GIVEN_FUEL_RULES = build_rules("`fuel` replaces it", "reactors", "fuel", "fuel_table", "uranium_tonnes")


def find_inactive_settings(experiment: StoredSettings) -> Rules:
    """Return the rules for the settings that other settings of `experiment` replace or disable."""
    rules: Rules = {}
    for group in _iter_inactive_settings(experiment):
        rules |= group
    return rules


def find_switch_settings(experiment: StoredSettings) -> Rules:
    """Return the rules for the sizes of systematics that only act as a switch, by being 0 or not."""
    responses = _list_responses(experiment).values()
    if all(
        item.get("nonlinearity") == "dayabay" and not item.get("nonlinearity_table") for item in responses
    ):
        return {"systematics.nonlinearity": "Daya Bay's curve has its own pulls, which only 0 disables"}
    return {}


def _list_responses(experiment: StoredSettings) -> dict[str, StoredSettings]:
    """Return the section [response] and those of single detectors, by key."""
    responses = {"response": experiment.get("response")}
    for key, detector in _enumerate_sections(experiment, "detectors"):
        responses[f"{key}.response"] = detector.get("response")
    return {key: response for key, response in responses.items() if response}


def _iter_inactive_settings(experiment: StoredSettings) -> Iterator[Rules]:
    if experiment.get("binning", {}).get("edges_mev"):
        yield build_rules("binning.edges_mev replaces it", "binning", "low_mev", "high_mev", "bins")
    for key, reactor in _enumerate_sections(experiment, "reactors"):
        if reactor.get("fuel_table"):
            yield build_rules(f"{key}.fuel_table replaces it", key, "fuel", "uranium_tonnes")
        elif reactor.get("fuel") == "heu":
            yield build_rules("the fuel 'heu' does not change with burn-up", key, "uranium_tonnes")
    for key, background in _enumerate_sections(experiment, "backgrounds"):
        if background.get("table"):
            yield build_rules(f"{key}.table replaces it", key, "shape")
        else:
            yield build_rules(f"it needs {key}.table", key, "correlated_in_time")
        if not any(map(background.get, BACKGROUND_ERRORS)):
            yield build_rules("the background has no uncertainty", key, "correlated", "correlated_in_time")
    oscillation = experiment.get("oscillation", {})
    if oscillation.get("sin2_theta12") is not None:
        yield build_rules("oscillation.sin2_theta12 replaces it", "oscillation", "sin2_2theta12")
    if not oscillation.get("sin2_2theta14"):
        yield build_rules("oscillation.sin2_2theta14 is 0", "oscillation", "dm2_41_ev2")
    if "truth" in experiment and not any(experiment["truth"]["bump"]):
        yield build_rules("truth.bump is 0", "truth", "bump_mev", "bump_width_mev")
    for isotope, prior in experiment.get("priors", {}).items():
        key = f"priors.{isotope}"
        for source in filter((prior or {}).get, ("measurement", "spectra", "free")):
            yield build_rules(f"{key}.{source} replaces it", key, "shape_uncertainty", "rate_uncertainty")
    for key, response in _list_responses(experiment).items():
        yield from _iter_inactive_response(key, response)
    if "systematics" in experiment:
        yield from _iter_inactive_systematics(experiment)


def _iter_inactive_response(key: str, response: StoredSettings) -> Iterator[Rules]:
    if response.get("matrix"):
        # `nonlinearity` still selects the pulls of the energy scale.
        yield build_rules(f"{key}.matrix replaces it", key, "resolution", "nonlinearity_table", "wall_losses")
        return
    yield build_rules(f"it needs {key}.matrix", key, "matrix_range_mev")
    if response.get("nonlinearity_table"):
        yield build_rules(f"{key}.nonlinearity_table replaces it", key, "nonlinearity")


def _iter_inactive_systematics(experiment: StoredSettings) -> Iterator[Rules]:
    systematics, corrections = experiment["systematics"], experiment.get("corrections", {})
    if not any(corrections.get(name) is True for name in CORRECTIONS):
        reason = "it needs corrections.non_equilibrium or corrections.spent_fuel to be true"
        yield build_rules(reason, "corrections", "refuelled_share", "years_before")
    for name in CORRECTIONS:
        if not corrections.get(name):
            yield build_rules(f"corrections.{name} is off", "systematics", name)
    if not (response := experiment.get("response")):
        yield build_rules("it needs a section [response]", "systematics", *RESPONSE_SYSTEMATICS)
    drifts = ("efficiency_drift", "energy_scale_drift") if response else ("efficiency_drift",)
    for length, names in (("burnup_days", ("fractions_with_burnup",)), ("drift_days", drifts)):
        if not any(size for name in names for size in systematics.get(name, {}).values()):
            yield build_rules(f"it needs systematics.{' or '.join(names)} above 0", "systematics", length)


def _enumerate_sections(experiment: StoredSettings, name: str) -> Iterator[tuple[str, StoredSettings]]:
    """Yield the key, with its 1-based index, and the settings of each item of the list `name`."""
    for number, section in enumerate(experiment.get(name, ()), start=1):
        yield f"{name}.{number}", section


def find_reason(rules: Rules, key: str) -> str | None:
    """Return the reason of the first rule that covers the dotted `key`, or None."""
    sections = {
        ".".join(components[:length])
        for components in (key.split("."), remove_indices(key).split("."))
        for length in range(1, len(components) + 1)
    }
    return next((reason for rule, reason in rules.items() if rule in sections), None)


def drop_settings(settings: Any, rules: Rules, prefix: str = "") -> Any:
    """Return a copy of the nested dicts and lists `settings` without the keys that `rules` cover."""
    if isinstance(settings, list | tuple):
        return [drop_settings(item, rules, f"{prefix}{number}.") for number, item in enumerate(settings, 1)]
    if not isinstance(settings, dict):
        return settings
    return {
        name: drop_settings(value, rules, f"{prefix}{name}.")
        for name, value in settings.items()
        if not find_reason(rules, prefix + name)
    }


def remove_indices(key: str) -> str:
    """Return the dotted `key` without its list indices."""
    return ".".join(component for component in key.split(".") if not component.isdecimal())
