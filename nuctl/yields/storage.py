"""The HDF5 formats of a yield evaluation. Each file is self-contained."""

from typing import Any

import numpy as np
import pandas as pd

from nuctl.errors import InputError
from nuctl.formats.hdf5 import ArraySpec, FileReader, Format
from nuctl.formats.records import RecordLayout
from nuctl.migrations.yields.format_1 import POSTERIOR_MIGRATION, PRIOR_MIGRATION
from nuctl.nuclear.decay_graph import DecayGraph
from nuctl.nuclear.measurements.table import KINDS
from nuctl.nuclear.neutron_spectra import FAST, FISSION
from nuctl.nuclear.nuclides import find_target, get_ground_state, is_valid_grid
from nuctl.yields.evaluation import INFORMED, Evaluation, TernaryYields
from nuctl.yields.inference.points import RATIO_DEFAULTS
from nuctl.yields.model.network import PRESETS, YieldNetwork
from nuctl.yields.model.physics import MAX_ENERGY_COUNT, ModelTable
from nuctl.yields.model.prior import PretrainedNetwork
from nuctl.yields.model.prior_mean import LibrarySets

STATE_ENCODING = "10000 Z + 10 A + isomer"
MAX_STORED_DRAWS = 1000
_STATE_KEYS = ("target_level", "target_isomer")
AXIS_LIMITS = {
    **{"model_energy": MAX_ENERGY_COUNT, "direction": 1000, "knot": 30, "draw_energy": 40, "state": 3000},
    **{"set": 400, "branch": 100_000, "point": 100_000, "omission": 100_000, "draw": MAX_STORED_DRAWS},
}
_NETWORK_LAYOUT = RecordLayout(
    YieldNetwork,
    {
        "network_features": ArraySpec("nuclide feature", "1", "Network inputs at zero energy"),
        "network_features_per_mev": ArraySpec(
            "feature", "1/MeV", "Derivative of the network inputs with respect to energy"
        ),
        "network_envelope": ArraySpec("nuclide", "1", "Offset added to the network output to give ln Y"),
        "network_hidden": ArraySpec("layer", "1", "Unit count of each tanh layer"),
    },
    prefix="network_",
)
_DECAY_LAYOUT = RecordLayout(
    DecayGraph,
    {
        "decay_parent": ArraySpec("branch", "1", f"Decaying state, as {STATE_ENCODING}"),
        "decay_daughter": ArraySpec("branch", "1", "Daughter state of the branch"),
        "decay_fraction": ArraySpec("branch", "1", "Branching fraction; 0 for a state taken as stable"),
        "decay_fraction_sigma": ArraySpec("branch", "1", "Its stated uncertainty, or 0", optional=True),
    },
    prefix="decay_",
)
_LIBRARY_LAYOUT = RecordLayout(
    LibrarySets,
    {
        "library_name": ArraySpec("set", "text", "Library of each evaluated set"),
        "library_energy_MeV": ArraySpec("set", "MeV", "Incident energy of the set", field="energy_mev"),
        "library_spectrum": ArraySpec("set", "text", "Built-in neutron spectrum averaged over, or empty"),
        "library_weight": ArraySpec("set", "1", "Likelihood weight of the set"),
        "library_yield": ArraySpec("set state", "1/fission", "Independent yields of the set", field="value"),
        "library_uncertainty": ArraySpec("set state", "1/fission", "Stated uncertainties of `library_yield`"),
    },
    prefix="library_",
)
_TERNARY_LAYOUT = RecordLayout(
    TernaryYields,
    {
        "ternary_states": ArraySpec(
            "particle", "1", f"A library's light particles of ternary fission, as {STATE_ENCODING}"
        ),
        "ternary_energy_MeV": ArraySpec(
            "ternary_energy", "MeV", "Incident energies of the ternary yields", field="energy_mev"
        ),
        "ternary_yield": ArraySpec(
            "kind ternary_energy particle",
            "1/fission",
            "Ternary yields: independent, then cumulative",
            field="value",
        ),
        "ternary_uncertainty": ArraySpec(
            "kind ternary_energy particle", "1/fission", "Uncertainties of `ternary_yield`"
        ),
    },
    prefix="ternary_",
)
_PRIOR_SPECS = {
    "model_energy_MeV": ArraySpec("model_energy", "MeV", "Incident energies of the physics model"),
    "nuclides": ArraySpec("nuclide", "1", "Product grid of the network, as 10000 Z + 10 A"),
    "model_yield": ArraySpec("model_energy nuclide", "1/fission", "Independent yields of the physics model"),
    **_NETWORK_LAYOUT.entries,
    "network_weights": ArraySpec(
        "network_weight", "1", "Mean weights by layer, with each layer's biases last"
    ),
    "directions": ArraySpec("network_weight direction", "1", "A square root of the weights' covariance"),
}
_POINT_SPECS = {
    "point_entry": ArraySpec("point", "text", "Experiment or library of each data point"),
    "point_beam": ArraySpec("point", "text", "thermal, mono, spectrum or evaluated"),
    "point_kind": ArraySpec("point", "text", "Kind as in a measurement table, or mass, or a multiplicity"),
    "point_Z": ArraySpec("point", "1", "Charge"),
    "point_A": ArraySpec("point", "1", "Mass number"),
    "point_isomer": ArraySpec("point", "1", "Isomeric state; -1 for the sum over states"),
    "point_energy_MeV": ArraySpec("point", "MeV", "Incident energy; nominal for a spectrum"),
    "point_spectrum": ArraySpec("point", "text", "Built-in neutron spectrum averaged over, or empty"),
    "point_yield": ArraySpec("point", "1/fission", "Value; a ratio for fractional and relative kinds"),
    "point_uncertainty": ArraySpec("point", "1/fission", "Stated uncertainty, or NaN", finite=False),
}
_RATIO_SPECS = {
    f"point_{column}": ArraySpec("point", unit, description, optional=True, finite=False)
    for column, unit, description in (
        ("monitor_kind", "text", "Kind of the yield that a ratio divides by, or empty"),
        ("monitor_Z", "1", "Charge of that monitor"),
        ("monitor_A", "1", "Its mass number"),
        ("monitor_isomer", "1", "Its isomeric state"),
        ("reference_energy_MeV", "MeV", "Energy of the same quantity that a ratio divides by, or NaN"),
        ("reference_spectrum", "text", "Built-in neutron spectrum of that reference, or empty"),
    )
}
EVALUATION_SPECS = {
    **_PRIOR_SPECS,
    "knots_MeV": ArraySpec("knot", "MeV", "Energies between which yields are linear; the training range"),
    "states": ArraySpec("state", "1", f"Products with an independent yield, as {STATE_ENCODING}"),
    "material": ArraySpec("", "1", "The target's MAT number in the first library"),
    "target_level": ArraySpec("", "1", "LIS of an excited target", optional=True),
    "target_isomer": ArraySpec("", "1", "LISO of an excited target", optional=True),
    **_DECAY_LAYOUT.entries,
    **_LIBRARY_LAYOUT.entries,
    **_TERNARY_LAYOUT.entries,
    **_POINT_SPECS,
    "point_weight": ArraySpec("point", "1", "Likelihood weight, including λ for a cumulative yield"),
    **_RATIO_SPECS,
    "omitted_entry": ArraySpec("omission", "text", "Experiment or library with omitted rows"),
    "omitted_reason": ArraySpec("omission", "text", "Reason for the omission"),
    "omitted_count": ArraySpec("omission", "1", "Number of omitted rows"),
}
LOSS_SPECS = {
    "losses": ArraySpec(
        "step loss",
        "1/100 fissions",
        "Rms residual of evaluated yields, and of measured cumulative yields",
        finite=False,
    )
}
CHAIN_SPECS = {
    "acceptance": ArraySpec("chain", "1", "Mean acceptance probability"),
    "divergences": ArraySpec("chain", "1", "Number of divergent trajectories"),
    "gradients": ArraySpec("chain", "1", "Gradient evaluations, warm-up included"),
}
REPORT_SPECS = {
    **LOSS_SPECS,
    **CHAIN_SPECS,
    "r_hat": ArraySpec("", "1", "Largest R-hat of the predicted yields", finite=False),
    "effective_samples": ArraySpec("", "1", "Smallest effective sample size of the yields", finite=False),
    "disagreement": ArraySpec("", "1", "Median relative scatter of the chains' mean yields", finite=False),
}

PRIOR = Format("yield prior", (2, 1), _PRIOR_SPECS, AXIS_LIMITS, PRIOR_MIGRATION)
POSTERIOR = Format(
    "yield posterior",
    (2, 1),
    {
        "draw_energy_MeV": ArraySpec("draw_energy", "MeV", "Knots and extrapolation energies"),
        "draws": ArraySpec(
            "draw draw_energy state", "1/fission", "Independent yields; linear between energies"
        ),
        **EVALUATION_SPECS,
        "fitted_yield": ArraySpec("point", "1/fission", "The posterior mean of each point", finite=False),
        "fitted_noise": ArraySpec("point", "1", "Fitted relative noise", finite=False),
        "fitted_pull": ArraySpec("point", "1", "Residual over total uncertainty", finite=False),
        "fitted_discount": ArraySpec("point", "1", "Factor on the point's weight; under 1 for an outlier"),
        "experiment_entry": ArraySpec("experiment", "text", "Name of each experiment"),
        "experiment_normalisation": ArraySpec("experiment", "1", "Reported over true yields", finite=False),
        "experiment_normalisation_uncertainty": ArraySpec(
            "experiment", "1", "Uncertainty of the normalisation", finite=False
        ),
        "experiment_noise_factor": ArraySpec(
            "experiment", "1", "Factor on the experiment's noise", finite=False
        ),
        "experiment_remark": ArraySpec(
            "experiment", "text", "Reason for which the experiment is suspect, or empty"
        ),
        "width_block": ArraySpec("block", "text", "Name of each block of parameters"),
        "width_parameters": ArraySpec("block", "1", "Parameter count of the block"),
        "width_value": ArraySpec("block", "1", "Fitted prior width of the block"),
        "noise_parameter": ArraySpec("noise", "text", "Name of each noise scale or factor"),
        "noise_value": ArraySpec("noise", "1", "Fitted value of the noise parameter"),
        **REPORT_SPECS,
    },
    AXIS_LIMITS,
    POSTERIOR_MIGRATION,
)
PREDICTION = Format(
    "yield prediction",
    (1, 2),
    {
        "energy_MeV": ArraySpec(
            "energy", "MeV", "Incident energies; for a spectrum, the mean over its fissions"
        ),
        "spectrum": ArraySpec("energy", "text", "The name of a spectrum, or empty", optional=True),
    }
    | {
        f"{kind}_{name}": spec
        for kind in ("independent", "cumulative")
        for name, spec in {
            "states": ArraySpec(kind, "1", f"Products, as {STATE_ENCODING}"),
            "yield": ArraySpec(f"energy {kind}", "1/fission", "Posterior mean"),
            "covariance": ArraySpec(f"energy {kind} {kind}", "1/fission²", "Covariance at each energy"),
            "draws": ArraySpec(
                f"energy draw {kind}", "1/fission", "Draws; one index is the same model at every energy"
            ),
        }.items()
    },
)
VALIDATION = Format(
    "yield validation",
    (1, 1),
    _POINT_SPECS
    | _RATIO_SPECS
    | {
        f"point_{name}": ArraySpec("point", "text", f"Column `{name}` of the validation table")
        for name in ("fold", "method", "converged")
    }
    | {
        f"point_{name}": ArraySpec(
            "point", "1/fission", f"Column `{name}` of the validation table", finite=False
        )
        for name in ("predicted", "predicted_uncertainty", "low68", "high68", "low95", "high95")
    },
)

# The working files of a cross-validation. Those of a fit are in `run_storage`.
FOLDS = Format(
    "yield folds",
    (2, 1),
    EVALUATION_SPECS | {"held_out": ArraySpec("fold point", "1", "Mask of each fold's held-out points")},
    AXIS_LIMITS,
)
FOLD_RESULT = Format(
    "yield fold results",
    (2, 1),
    {
        "numbers": ArraySpec(
            "point number", "1/fission", "Mean, uncertainty and intervals of held-out points"
        ),
        "converged": ArraySpec("", "1", "Whether the chains converged"),
    },
)


def serialize_frame(prefix: str, frame: pd.DataFrame) -> dict[str, Any]:
    """Return the columns of `frame` under the keys `<prefix>_<column>`."""
    return {f"{prefix}_{column}": frame[column].to_numpy() for column in frame}


def read_frame(file: FileReader, prefix: str) -> pd.DataFrame:
    """Read the arrays with keys `<prefix>_<column>` as a DataFrame."""
    keys = (key for key in file.format.entries if key.startswith(f"{prefix}_") and key in file)
    return pd.DataFrame({key.removeprefix(f"{prefix}_"): file[key] for key in keys})


def read_points(file: FileReader) -> pd.DataFrame:
    """Read the data points. A file without the ratio columns has no relative yields."""
    points = read_frame(file, "point")
    return points.assign(**{name: value for name, value in RATIO_DEFAULTS.items() if name not in points})


def get_model_settings(pretrained: PretrainedNetwork) -> dict[str, Any]:
    """Return the settings that `read_pretrained` needs in addition to the arrays."""
    return {"target": pretrained.target.name, "preset": pretrained.preset}


def serialize_pretrained(pretrained: PretrainedNetwork) -> dict[str, Any]:
    """Return the arrays of `pretrained` by file key."""
    return {
        "model_energy_MeV": pretrained.table.energy_mev,
        "nuclides": pretrained.target.grid,
        "model_yield": pretrained.table.value,
        **_NETWORK_LAYOUT.serialize(pretrained.network),
        "network_weights": pretrained.weights,
        "directions": pretrained.directions,
    }


def serialize_evaluation(evaluation: Evaluation) -> dict[str, Any]:
    """Return the arrays of `evaluation` by file key.

    Do not reorder them: stored runs are matched by a digest of the arrays in this order.
    """
    return {
        **serialize_pretrained(evaluation.pretrained),
        "knots_MeV": evaluation.knots_mev,
        "states": evaluation.states,
        "material": evaluation.material,
        **{key: value for key, value in zip(_STATE_KEYS, evaluation.target_state, strict=True) if value},
        **_DECAY_LAYOUT.serialize(evaluation.decay),
        **_LIBRARY_LAYOUT.serialize(evaluation.library_sets),
        **_TERNARY_LAYOUT.serialize(evaluation.ternary),
        **serialize_frame("point", evaluation.points),
        **serialize_frame("omitted", evaluation.omitted),
    }


def read_pretrained(file: FileReader) -> PretrainedNetwork:
    """Read the pretrained network from an open file. Raise InputError if its arrays are inconsistent."""
    try:
        target = find_target(str(file.settings.get("target")))
    except InputError as error:
        raise InputError(f"{file.path}: {error}") from error
    network, preset = _NETWORK_LAYOUT.read(file), str(file.settings.get("preset"))
    nuclides, weight_count = file["nuclides"], file.axis_lengths["network_weight"]
    if preset not in PRESETS:
        raise InputError(f"{file.path}: setting 'preset' is '{preset}', but must be {' or '.join(PRESETS)}")
    if not is_valid_grid(nuclides):
        raise InputError(f"{file.path}: array 'nuclides' is not a valid grid of ground-state products")
    if weight_count != network.weight_count:
        raise InputError(
            f"{file.path}: array 'network_weights' has {weight_count} entries, "
            f"but the stored network has {network.weight_count} weights"
        )
    table = ModelTable(target.replace_grid(nuclides), file["model_energy_MeV"], file["model_yield"])
    return PretrainedNetwork(preset, network, table, file["network_weights"], file["directions"])


def read_evaluation(file: FileReader) -> Evaluation:
    """Read the evaluation from an open file. Raise InputError if its arrays are inconsistent."""
    pretrained, points = read_pretrained(file), read_points(file)
    library_sets = _LIBRARY_LAYOUT.read(file)
    if not np.array_equal(np.unique(get_ground_state(file["states"])), file["nuclides"]):
        raise InputError(f"{file.path}: the ground states of array 'states' differ from array 'nuclides'")
    if unknown_kinds := set(points.kind) - {*KINDS, "mass", "prompt_neutrons", "delayed_neutrons"}:
        raise InputError(f"{file.path}: array 'point_kind' has the unknown kind '{min(unknown_kinds)}'")
    if unknown_spectra := {*points.spectrum, *points.reference_spectrum, *library_sets.spectrum} - {
        "",
        FISSION,
        FAST,
    }:
        raise InputError(
            f"{file.path}: array 'point_spectrum' or 'library_spectrum' has the unknown spectrum "
            f"'{min(unknown_spectra)}'"
        )
    level, isomer = (int(file[key]) if key in file else 0 for key in _STATE_KEYS)
    return Evaluation(
        pretrained=pretrained,
        knots_mev=file["knots_MeV"],
        states=file["states"],
        library_sets=library_sets,
        decay=_DECAY_LAYOUT.read(file, name=str(file.path)),
        points=points,
        omitted=read_frame(file, "omitted"),
        ternary=_TERNARY_LAYOUT.read(file),
        material=int(file["material"]),
        target_state=(level, isomer),
        learner=str(file.settings.get("variant", INFORMED)).partition(",")[0],
    )
