"""What a design can measure of the mixing parameters, from fits to its expected counts."""

from collections.abc import Sequence

import numpy as np

from nuctl.analyses.oscillation.parameters import ANGLE_SCALE, STERILE_ANGLE, STERILE_SPLITTING
from nuctl.analyses.oscillation.setup import MixingRequest, fit_datasets
from nuctl.arrays import Array
from nuctl.decomposition.problem import Problem
from nuctl.errors import InputError
from nuctl.reactor.data.dataset import Dataset
from nuctl.reactor.experiment import Experiment

# On the expected counts of the null hypothesis, Gaussian CLs is 2 Φ(-√Δχ²), which is 5% here.
EXCLUSION_DELTA_CHI2 = 3.841


def compute_mixing_errors(
    datasets: Sequence[Dataset], problem: Problem, settings: Experiment, names: Sequence[str]
) -> Array:
    """Return half the width of the interval Δχ² < 1 of each free parameter; NaN if it reaches a bound."""
    if STERILE_ANGLE in names and not settings.oscillation.sin2_2theta14:
        raise InputError(
            f"`free` has {STERILE_ANGLE}, but its true value is 0; set oscillation.{STERILE_ANGLE}, or give "
            "`sterile` for the expected limits"
        )
    intervals = fit_datasets(datasets, problem, MixingRequest(names, settings=settings)).intervals
    return np.array([np.ptp(intervals[name]) / 2 for name in names])


def compute_sterile_limits(
    datasets: Sequence[Dataset],
    problem: Problem,
    settings: Experiment,
    free_names: Sequence[str],
    splittings_ev2: Array,
) -> Array:
    """Return the median 95% CLs limit on sin²2θ14 at each of `splittings_ev2`; NaN if there is none."""
    if angle := settings.oscillation.sin2_2theta14:
        raise InputError(
            f"`sterile` gives the limits without a sterile neutrino, but oscillation.{STERILE_ANGLE} is "
            f"{angle:g}; use `free` for the errors of its parameters"
        )
    fit = fit_datasets(datasets, problem, MixingRequest([*free_names, STERILE_ANGLE], settings=settings))
    assert fit.null
    limits, first_step = [], ANGLE_SCALE
    for splitting_ev2 in splittings_ev2.tolist():
        null = fit.null._replace(theta={**fit.null.theta, STERILE_SPLITTING: splitting_ev2})
        limits.append(fit.profile.find_interval_end(null, STERILE_ANGLE, first_step, EXCLUSION_DELTA_CHI2))
        first_step = np.fmin(limits[-1], 1)
    return np.array(limits)
