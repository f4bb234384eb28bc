"""Trials in which nuctl's Feldman-Cousins test meets experiments from the independent generator."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from independent_generator import IndependentGenerator
from trials import build_experiment

import nuctl
from nuctl.inference.newton import NewtonFitter
from nuctl.options import select_options
from nuctl.workflows.oscillation.options import OscillateOptions
from nuctl.workflows.oscillation.regions import list_fitted_points
from nuctl.workflows.oscillation.steps import build_region_request, fit_and_scan

# Up to 1.6 eV², the generator's energy nodes resolve the oscillation.
AXES = {"dm2_41_ev2": 0.05 * 2 ** (np.arange(21) / 4), "sin2_2theta14": 0.01 * 2 ** (np.arange(11) / 2)}
TRUE_VALUES = {
    "null": {"dm2_41_ev2": 0.2, "sin2_2theta14": 0.0},
    "weak signal": {"dm2_41_ev2": 0.2, "sin2_2theta14": 0.02},
    "strong signal": {"dm2_41_ev2": 0.8, "sin2_2theta14": 0.08},
}
# A point is fitted directly if the expansion puts it within this Δχ² of the minimum.
MAX_REFITTED_DELTA_CHI2 = 3.0


class RegionTrials(NamedTuple):
    """Each array has one value per experiment."""

    p_values: np.ndarray  # of the true point
    delta_chi2: np.ndarray


def prepare_campaign(dataset, scan, interpolated_names=()):
    """Return the fit of `dataset`, its fitted points and its campaign, as `nuctl.oscillate` makes them."""
    options = select_options(OscillateOptions, {"scan": scan, "accept_bad_fit": True})
    request = replace(build_region_request(options), interpolated_names=interpolated_names)
    fit, _ = fit_and_scan(dataset, request, options)
    return fit, list_fitted_points(fit), request.build_campaign(fit)


def fit_directly(points, campaign, values, true_index):
    """Return Δχ² of `true_index` for `values` [toy, value], from converged fits of the likelihood."""
    expanded_chi2 = campaign.surface.compute_chi2(values)
    is_refitted = expanded_chi2 < expanded_chi2.min(axis=1, keepdims=True) + MAX_REFITTED_DELTA_CHI2
    is_refitted[:, true_column := campaign.surface.get_column(true_index)] = True
    chi2 = np.full(expanded_chi2.shape, np.inf)
    for column in np.flatnonzero(is_refitted.any(axis=0)):
        point, rows = points.expand_point(campaign.surface.candidates[column]), is_refitted[:, column]
        fitter = NewtonFitter(point.likelihood, point.parameters)
        chi2[rows, column] = fitter.fit_with_line_search(point.convert_to_terms(values[rows]), 3).chi2
    return chi2[:, true_column] - chi2.min(axis=1)


def run_region_trials(truth_name, seeds, *, toy_count=4000, axes=AXES):
    """Test the true point in one experiment per seed, with Poisson counts, free spectra and all systematics.

    The first experiment gives the linearization of the systematics and the toys. Every experiment is fitted.
    """
    experiment, true_values = build_experiment("short_baseline"), TRUE_VALUES[truth_name]
    settings = experiment.model_dump()
    settings["oscillation"] |= true_values
    generator = IndependentGenerator(settings, burnup=0.02, cycle=0.01, drift=0.001)
    histories, livetimes, counts, _ = zip(*map(generator.generate_experiment, seeds), strict=True)
    dataset = nuctl.import_counts(experiment, histories[0], counts[0], livetime=livetimes[0])
    fit, points, campaign = prepare_campaign(dataset, axes)
    true_index = [*fit.grid, TRUE_VALUES["null"]].index(true_values)

    values = np.tile(campaign.surface.observed, (len(seeds), 1))
    values[:, : campaign.poisson_count] = np.transpose(counts, (0, 2, 3, 1)).reshape(len(seeds), -1)
    delta_chi2 = fit_directly(points, campaign, values, true_index)
    assert abs(delta_chi2[0] - campaign.delta_chi2[true_index]) < 0.02
    toys = campaign.generate_toys(true_index, range(seeds[0] * toy_count, (seeds[0] + 1) * toy_count))
    toy_delta_chi2 = campaign.surface.compute_delta_chi2(toys, true_index)
    exceedance_counts = (toy_delta_chi2 >= delta_chi2[:, None]).sum(axis=1)
    return RegionTrials((exceedance_counts + 1) / (toy_count + 1), delta_chi2)
