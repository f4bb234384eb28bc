"""Migration of yield priors and posteriors from format 1.0 to 2.0. Do not change the keys or constants."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nuctl.errors import InputError
from nuctl.formats.hdf5 import ArraySpec, FileReader, Format, Migration
from nuctl.migrations.yields.format_1_model import FrozenModel
from nuctl.migrations.yields.format_1_network import HIDDEN_UNITS

_TARGETS = {"U235": (92, 235), "U238": (92, 238), "Pu239": (94, 239), "Pu241": (94, 241)}  # Z and A
_MATERIALS = {"U235": 9228, "U238": 9237, "Pu239": 9437, "Pu241": 9443}
_OUTER_KNOTS_MEV = np.array([2.53e-8, 4, 8, 14, 20, 30])  # tabulated where they lie outside the knots
_TEXT_KEYS = {"library_name", "point_entry", "point_beam", "point_kind", "omitted_entry", "omitted_reason"}
_PRIOR_AXES = {
    "model_energy_MeV": "model_energy",
    "nuclides": "nuclide",
    "model_yield": "model_energy nuclide",
    "network_weights": "network_weight",
    "directions": "network_weight direction",
}
_POSTERIOR_AXES = _PRIOR_AXES | {
    **{"knots_MeV": "knot", "states": "state", "isomer_energy_MeV": "isomer_energy"},
    **{"isomer_shares": "isomer_energy state", "library_energy_MeV": "set", "widths": "block"},
    **{"weights": "draw weight", "noise": "draw noise", "discounted_weight": "point"},
    **{f"point_{name}": "point" for name in ("beam", "kind", "isomer", "weight")},
}
_AXIS_LIMITS = {
    "model_energy": 40,
    "direction": 1000,
    "knot": 30,
    "state": 3000,
    "draw": 1000,
    "point": 100_000,
}


def _build_format(kind: str, axes: Mapping[str, str]) -> Format:
    """Declare the arrays of format 1.0 that the migration reads. The others are unchanged in format 2.0."""
    entries = {
        name: ArraySpec(axis, "text" if name in _TEXT_KEYS else "1", "") for name, axis in axes.items()
    }
    return Format(kind, (1, 0), entries, _AXIS_LIMITS)


_PRIOR, _POSTERIOR = (
    _build_format("yield prior", _PRIOR_AXES),
    _build_format("yield posterior", _POSTERIOR_AXES),
)


def read_frozen_model(file: FileReader) -> FrozenModel | None:
    """Return the model of an open prior or posterior of format 1.0, or None for a later format."""
    if not file.version.startswith("1."):
        return None
    with (_PRIOR if file.format.kind == _PRIOR.kind else _POSTERIOR).open(file.path) as old_file:
        return _read_model(old_file)


def _read_model(file: FileReader) -> FrozenModel:
    """Build the model of `file`. Raises InputError if its settings and arrays are inconsistent."""
    target, preset = (str(file.settings.get(name)) for name in ("target", "preset"))
    if target not in _TARGETS or preset not in ("default", "paper"):
        raise InputError(f"{file.path}: format 1.0 had no target '{target}' with preset '{preset}'")
    model = FrozenModel({name: file[name] for name in file.format.entries}, *_TARGETS[target], preset)
    states = model.arrays.get("states", model.arrays["nuclides"])
    states_match_grid = np.array_equal(np.unique(states // 10 * 10), model.arrays["nuclides"])
    if not states_match_grid or model.network.weight_count != file.axis_lengths["network_weight"]:
        raise InputError(
            f"{file.path}: 'states', 'nuclides' and 'network_weights' are inconsistent with "
            f"the network of target {target} and preset '{preset}'"
        )
    return model


def _upgrade_prior(file: FileReader) -> dict[str, Any]:
    network = _read_model(file).network
    return {
        "network_features": network.features,
        "network_features_per_mev": network.features_per_mev,
        "network_envelope": network.envelope,
        "network_hidden": np.array([HIDDEN_UNITS, HIDDEN_UNITS]),
    }


def _upgrade_posterior(file: FileReader) -> dict[str, Any]:
    """Return the format 2.0 arrays. Those without a source in 1.0, such as `experiment_*`, are empty."""
    model, lengths = _read_model(file), file.axis_lengths
    blocks, knots_mev = model.get_parameter_blocks(), file["knots_MeV"]
    is_outside = (knots_mev[0] > _OUTER_KNOTS_MEV) | (knots_mev[-1] < _OUTER_KNOTS_MEV)
    table_mev = np.union1d(knots_mev, _OUTER_KNOTS_MEV[is_outside])
    parameter_count = sum(size for size, _ in blocks.values())
    if parameter_count != lengths["weight"] or lengths["block"] < len(blocks):
        raise InputError(
            f"{file.path}: 'weights' has {lengths['weight']} parameters and 'widths' has {lengths['block']} "
            f"blocks, but the model needs {parameter_count} parameters in {len(blocks)} blocks"
        )
    noise_names, weight = _list_noise_names(file), file["point_weight"]
    placeholders = {"ternary_states": np.empty(0, int), "ternary_energy_MeV": np.zeros(1)}
    placeholders |= {f"ternary_{name}": np.empty((2, 1, 0)) for name in ("yield", "uncertainty")}
    names = "entry", "normalisation", "normalisation_uncertainty", "noise_factor", "remark"
    placeholders |= {f"experiment_{name}": np.empty(0) for name in names}
    placeholders |= {
        f"fitted_{name}": np.full(lengths["point"], np.nan) for name in ("yield", "noise", "pull")
    }
    return {
        **_upgrade_prior(file),
        **placeholders,
        "material": _MATERIALS[file.settings["target"]],
        "library_spectrum": np.full(lengths["set"], ""),
        "library_weight": np.ones(lengths["set"]),
        "library_uncertainty": np.zeros((lengths["set"], lengths["state"])),
        "point_spectrum": np.full(lengths["point"], ""),
        "fitted_discount": np.where(weight > 0, file["discounted_weight"] / weight.clip(1e-30), 1),
        "width_block": list(blocks),
        "width_parameters": [size for size, _ in blocks.values()],
        "width_value": file["widths"][: len(blocks)],
        "noise_parameter": noise_names,
        "noise_value": np.exp(np.median(file["noise"], axis=0))[: len(noise_names)],
        "disagreement": np.nan,
        "draw_energy_MeV": table_mev,
        "draws": model.compute_draws(table_mev),
    }


def _list_noise_names(file: FileReader) -> list[str]:
    """Return the names of the global noise parameters, which precede the per-experiment ones in `noise`."""
    if file.settings["preset"] == "paper":
        return ["noise per fission"]
    is_measured = file["point_beam"] != "evaluated"
    is_independent = np.char.endswith(file["point_kind"], "independent")
    point_masks = {
        "noise of evaluated mass yields": ~is_measured & ~is_independent,
        "noise of measured independent yields": is_measured & is_independent,
        "noise of measured cumulative yields": is_measured & ~is_independent,
        "factor per decade, evaluated shares": ~is_measured & is_independent,
        "factor per decade, evaluated masses": ~is_measured & ~is_independent,
        "factor per decade, measured": is_measured,
        "factor per decade, neutron spectrum": file["point_beam"] == "spectrum",
        "factor for one isomeric state": is_measured & (file["point_isomer"] >= 0),
    }
    return [name for name, mask in point_masks.items() if mask.any()]


PRIOR_MIGRATION = Migration(_PRIOR, _upgrade_prior)
POSTERIOR_MIGRATION = Migration(_POSTERIOR, _upgrade_posterior)
