"""From datasets and the choice of free parameters to the inputs of an oscillation fit."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from nuctl.analyses.oscillation.fit import OscillationFit, fit_oscillation
from nuctl.analyses.oscillation.model import OscillationProblem
from nuctl.analyses.oscillation.parameters import (
    LOWEST_ENERGY_MEV,
    PARAMETER_NAMES,
    STERILE_ANGLE,
    STERILE_SPLITTING,
    THETA12_NAMES,
    build_parameter,
    invert_ordering,
    is_nearly_linear,
)
from nuctl.arrays import Array
from nuctl.decomposition.problem import Problem
from nuctl.errors import InputError
from nuctl.formats.settings import validate_settings
from nuctl.inference.conditional import NonlinearParameter
from nuctl.reactor.data.dataset import CountData, Dataset
from nuctl.reactor.data.segmented import SegmentedSpectra
from nuctl.reactor.experiment import Experiment
from nuctl.reactor.oscillation import compute_survival_probability
from nuctl.reactor.oscillation_settings import UNCERTAIN_PARAMETERS, Oscillation
from nuctl.reactor.transfer import are_arrays_close

# A constrained parameter is fixed if its error changes no survival probability by more than this.
NEGLIGIBLE_SURVIVAL_CHANGE = 1e-5


@dataclass(frozen=True, eq=False)
class MixingRequest:
    """Which mixing parameters a fit varies, and the values of the others.

    Attributes:
        free: The names of the free parameters.
        fixed: The names of those that lose their prior.
        axes: The values of each scanned parameter, which is free too; None selects its default axis.
        ordering: "normal" or "inverted"; None keeps the sign of dm2_32_ev2.
        settings: Its explicit [oscillation] and systematics.oscillation replace those of the datasets.
    """

    free: Collection[str] = ()
    fixed: Collection[str] = ()
    axes: Mapping[str, Array | None] = field(default_factory=dict)
    ordering: str | None = None
    settings: Experiment = field(default_factory=Experiment)

    def __post_init__(self) -> None:
        for keyword, names in (("free", self.free), ("fix", self.fixed), ("scan", self.axes)):
            for name in set(names).difference(PARAMETER_NAMES):
                advice = "; set its value as oscillation.NAME with `changes`" if "=" in str(name) else ""
                raise InputError(
                    f"`{keyword}` is {name!r}, but must be one of {', '.join(PARAMETER_NAMES)}{advice}"
                )
        if not self.free_names:
            raise InputError(f"give `free` or `scan`, with any of {', '.join(PARAMETER_NAMES)}")
        if set(THETA12_NAMES) <= set(self.free_names):
            raise InputError(f"{' and '.join(THETA12_NAMES)} are two forms of one angle; free only one")
        for name in _expand_theta12(self.free_names).intersection(self.fixed):
            raise InputError(f"{name} is both free and fixed; remove it from `fix`")

    @property
    def free_names(self) -> list[str]:
        return [name for name in PARAMETER_NAMES if name in self.free or name in self.axes]


def fit_datasets(
    datasets: Sequence[Dataset], problem: Problem | None, request: MixingRequest
) -> OscillationFit:
    """Find the best fit, without a scan. `problem` has those of `datasets` that are not segmented.

    Counts must have their `Transfer.propagation`. The first dataset with baselines gives the values and the
    errors of the parameters that are not free.
    """
    names = {dataset: str(dataset.path or f"dataset {number}") for number, dataset in enumerate(datasets, 1)}
    baselines_m = np.concatenate(list(map(get_baselines_m, datasets)))
    if not baselines_m.size:
        raise InputError(
            f"{', '.join(names.values())}: no dataset has baselines, so none depends on the mixing "
            "parameters; import a table with a column baseline_m, or spectra with their baselines"
        )
    segmented = [dataset for dataset in datasets if isinstance(dataset.data, SegmentedSpectra)]
    for earlier, later in combinations(segmented, 2):  # `problem` has checked the others
        if are_arrays_close(earlier.counts, later.counts):
            raise InputError(
                f"{names[later]}: has the same data as {names[earlier]}, which would count twice"
            )
    first = next(dataset for dataset in datasets if get_baselines_m(dataset).size)
    mixing = _resolve_mixing(first, request)
    _validate_sterile_fit(first, mixing, request, names)

    ordered = sorted(datasets, key=lambda dataset: isinstance(dataset.data, SegmentedSpectra))
    densities = (_resolve_mixing(dataset, request).density_g_cm3 for dataset in ordered)
    data = OscillationProblem(
        problem,
        [dataset.data for dataset in ordered if isinstance(dataset.data, SegmentedSpectra)],
        [names[dataset] for dataset in ordered],
        [mixing.replace_values({"density_g_cm3": density}) for density in densities],
    )
    free = [
        build_parameter(name, mixing, baselines_m, scan_values=request.axes.get(name))
        for name in request.free_names
    ]
    constrained = _list_constrained_parameters(first, mixing, baselines_m, request)
    linear = [parameter for parameter in constrained if is_nearly_linear(parameter, baselines_m)]
    nonlinear = [parameter for parameter in constrained if not is_nearly_linear(parameter, baselines_m)]
    return fit_oscillation(data, [*free, *nonlinear], linear)


def get_baselines_m(dataset: Dataset) -> Array:
    """Return all baselines of `dataset`; none if it does not depend on the mixing parameters."""
    if isinstance(data := dataset.data, SegmentedSpectra):
        return data.baselines_m
    if isinstance(data, CountData):
        assert data.transfer.propagation
        return data.transfer.propagation.baselines.distance_m.ravel()
    return data.baselines.distance_m.ravel() if data.baselines else np.zeros(0)


def _get_stored_mixing(dataset: Dataset) -> Oscillation:
    if isinstance(data := dataset.data, CountData) and data.transfer.propagation:
        return data.transfer.propagation.mixing
    return _parse_experiment(dataset).oscillation


def _resolve_mixing(dataset: Dataset, request: MixingRequest) -> Oscillation:
    """Return the mixing parameters of `dataset`, with the values and the ordering of `request`."""
    values = request.settings.oscillation.model_dump(exclude_unset=True)
    mixing = _get_stored_mixing(dataset).replace_values(values)
    if request.ordering and (mixing.dm2_32_ev2 < 0) != (request.ordering == "inverted"):
        mixing = invert_ordering(mixing)
    if (axis := request.axes.get("dm2_32_ev2")) is not None and (axis * mixing.dm2_32_ev2 <= 0).any():
        raise InputError(
            f"`scan` has dm2_32_ev2 from {axis[0]:g} to {axis[-1]:g}, but all values must be "
            f"{'below' if mixing.dm2_32_ev2 < 0 else 'above'} 0 in this ordering; see `ordering`"
        )
    return mixing


def _validate_sterile_fit(
    first: Dataset, mixing: Oscillation, request: MixingRequest, names: Mapping[Dataset, str]
) -> None:
    """Raise InputError if the sterile splitting has no effect, or a dataset cannot show the sterile state."""
    if mixing.sin2_2theta14 or STERILE_ANGLE in request.free_names:
        for dataset in (dataset for dataset in names if not get_baselines_m(dataset).size):
            raise InputError(
                f"{names[dataset]}: has no baselines, so the effect of a sterile neutrino on it is unknown; "
                "import it again with its baselines"
            )
    elif STERILE_SPLITTING in request.free_names:
        raise InputError(f"{STERILE_SPLITTING} has no effect while {STERILE_ANGLE} is 0; free that too")
    elif mixing.dm2_41_ev2 != _get_stored_mixing(first).dm2_41_ev2:
        raise InputError(
            f"oscillation.{STERILE_SPLITTING} has no effect while {STERILE_ANGLE} is 0; set or free that too"
        )


def _list_constrained_parameters(
    dataset: Dataset, mixing: Oscillation, baselines_m: Array, request: MixingRequest
) -> list[NonlinearParameter]:
    """Return the parameters that are not free, and whose errors affect the data."""
    is_explicit = "oscillation" in request.settings.systematics.model_fields_set
    errors = (request.settings if is_explicit else _parse_experiment(dataset)).systematics.oscillation
    excluded_names = _expand_theta12([*request.free_names, *request.fixed])
    energies_mev, parameters = LOWEST_ENERGY_MEV * np.geomspace(1, 4, 7)[:, None], []
    for name, error in zip(UNCERTAIN_PARAMETERS, errors, strict=True):
        nominal, shifted = (
            compute_survival_probability(energies_mev, baselines_m, values)
            for values in (mixing, mixing.scale_values({name: 1 - error}))
        )
        if name in excluded_names or abs(shifted - nominal).max() < NEGLIGIBLE_SURVIVAL_CHANGE:
            continue
        if name in THETA12_NAMES and (sin2_theta12 := mixing.get_value("sin2_theta12")) > 0.5:
            # sin²2θ12 cannot express the second octant.
            name, error = "sin2_theta12", error * (1 - sin2_theta12) / (2 * sin2_theta12 - 1)
        parameters.append(build_parameter(name, mixing, baselines_m, relative_error=error))
    return parameters


def _expand_theta12(names: Collection[str]) -> set[str]:
    """Return `names`, with both forms of θ12 if they have one."""
    return {*names} if set(THETA12_NAMES).isdisjoint(names) else {*names, *THETA12_NAMES}


def _parse_experiment(dataset: Dataset) -> Experiment:
    return validate_settings(dataset.settings.get("experiment", {}), Experiment, source=dataset.path or "")
