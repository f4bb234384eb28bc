"""The oscillation fit, on objects. No function here writes a file."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from nuctl.analyses.oscillation.fit import OscillationFit
from nuctl.analyses.oscillation.result import OscillationResult
from nuctl.analyses.oscillation.setup import MixingRequest, fit_datasets
from nuctl.analyses.oscillation.summary import build_result
from nuctl.arrays import ensure_list
from nuctl.decomposition.goodness import REJECTION_P_VALUE
from nuctl.decomposition.problem import Problem
from nuctl.decomposition.problem_builder import build_problem
from nuctl.errors import InputError, NuctlError
from nuctl.options import expand_options, select_options
from nuctl.reactor.data.segmented import SegmentedSpectra
from nuctl.threads import limit_blas_threads
from nuctl.workflows.analyses.axes import format_scan, parse_axes
from nuctl.workflows.analyses.provenance import extend_result_command, list_commands
from nuctl.workflows.common import copy_result
from nuctl.workflows.decomposition.inputs import DatasetSources, load_any_datasets
from nuctl.workflows.decomposition.request import FitRequest
from nuctl.workflows.decomposition.setting_checks import UserSettings
from nuctl.workflows.decomposition.setting_rules import FIT_SECTIONS
from nuctl.workflows.decomposition.step_settings import check_fit
from nuctl.workflows.options import ProblemOptions
from nuctl.workflows.oscillation.options import OscillateOptions, OscillationFitOptions
from nuctl.workflows.oscillation.priors import load_spectrum_priors
from nuctl.workflows.oscillation.regions import RegionRequest

MIXING_KEYS = ("oscillation", "systematics.oscillation")


@expand_options
@copy_result
@limit_blas_threads
def oscillate(dataset: DatasetSources, **options: Unpack[OscillateOptions]) -> OscillationResult:
    """Fit mixing parameters together with the spectra and the systematics, and map Δχ² if `scan` is given.

    Args:
        dataset: A `Dataset` or its file, or a list of them for a joint fit.

    Returns:
        The global best fit with its profile errors, the pulls, the verdict, the spectra, and the scan
        with its confidence region.

    Raises:
        InputError: An input is invalid, or the data determine no free parameter.
        NuctlError: The data reject the best fit and `accept_bad_fit` is False.
    """
    region_request = build_region_request(options)
    fit, settings = fit_and_scan(dataset, region_request, options)
    result = replace(build_result(fit), region=region_request.build_region(fit)).with_settings(settings)
    return extend_result_command(result, toys=options["toys"])


def build_region_request(options: OscillateOptions) -> RegionRequest:
    """Return the region that `options` request. Raise InputError if it does not fit the scan."""
    return RegionRequest.from_options(options, parse_axes(options["scan"]), ensure_list(options["free"]))


def fit_and_scan(
    sources: DatasetSources, region_request: RegionRequest, options: OscillateOptions
) -> tuple[OscillationFit, dict[str, Any]]:
    """Return the fit with its scan, and the settings and the commands that its result records."""
    axes = parse_axes(options["scan"])
    datasets = [dataset.restore_propagation() for dataset in load_any_datasets(sources)]
    sections = dict.fromkeys(FIT_SECTIONS, True) | {"oscillation": True, "systematics": {"oscillation"}}
    request = FitRequest(datasets, select_options(ProblemOptions, options), sections)
    free, fixed = ensure_list(options["free"]), ensure_list(options["fix"])
    mixing_request = MixingRequest(free, fixed, axes, options["ordering"], request.settings)
    fit = fit_datasets(datasets, _build_problem(request, options), mixing_request)
    _validate_fit(fit, mixing_request.free_names, options)
    if axes:
        value_count = fit.profile.model.build_likelihood({}).value_count
        region_request.validate_size(fit.build_grid(axes), value_count)
        fit = fit.scan_parameters(axes)
    return fit, _build_settings(request, options)


def _build_problem(request: FitRequest, options: OscillationFitOptions) -> Problem | None:
    """Return the problem of the datasets that depend on the spectra, and reject any unused option."""
    user_settings, source = UserSettings(options["config"], options["changes"]), options["spectra"]
    user_settings.reject_dataset_changes(request.datasets, fit_keys=MIXING_KEYS)
    datasets = [dataset for dataset in request.datasets if not isinstance(dataset.data, SegmentedSpectra)]
    if not datasets:
        reason = "the datasets compare baselines, so they need no spectra and have no samples"
        for name in ("spectra", "shared", "group_by", "groups"):
            if options.get(name):
                raise InputError(f"`{name}` has no effect here: {reason}")
        user_settings.reject_unused(dict.fromkeys(FIT_SECTIONS, reason), datasets=request.datasets)
        return None
    problem = build_problem(datasets, request.options, request.settings, min_bin_counts=0)
    check_fit(user_settings, options["shared"], datasets, problem)
    if source is None:
        return problem
    user_settings.reject_unused({"priors": "`spectra` replaces it"}, datasets=datasets)
    return replace(problem, priors=load_spectrum_priors(source, problem.reference, datasets))


def _validate_fit(fit: OscillationFit, free_names: Sequence[str], options: OscillationFitOptions) -> None:
    """Raise an error if the data reject the best fit, or determine none of `free_names`."""
    source = ", ".join(fit.model.data.names)
    (chi2, dof), p_value = fit.goodness
    if p_value < REJECTION_P_VALUE and not options["accept_bad_fit"]:
        raise NuctlError(
            f"{source}: the best fit has χ² = {chi2:.1f} for {dof} degrees of freedom (p < "
            f"{REJECTION_P_VALUE:g}), so its errors are not valid; check the spectra, the fixed parameters, "
            "the response and the backgrounds, or continue with `accept_bad_fit=True`"
        )
    if dof < 0 or all(np.isnan(fit.intervals[name]).all() for name in free_names):
        has_free_spectra = fit.model.problem and not options["spectra"]
        advice = "; if free spectra absorb the oscillation, give `spectra`" if has_free_spectra else ""
        raise InputError(f"{source}: the data do not determine {' or '.join(free_names)}{advice}")


def _build_settings(request: FitRequest, options: OscillateOptions) -> dict[str, Any]:
    """Return the settings of the datasets and of the fit, and the commands that reproduce it."""
    # A later call can extend the toys, so their number is appended to the command with the region.
    values = {**options, "scan": format_scan(options["scan"]), "seed": options["seed"] or None, "toys": None}
    settings = request.build_settings("oscillate", OscillateOptions, **values)
    if settings["commands"] and options["spectra"] is not None:
        *dataset_commands, command = settings["commands"]
        commands = list_commands([options["spectra"]], command)
        settings["commands"] = commands and [*dataset_commands, *commands]
    return settings
