"""The mixing parameters of a fit: their bounds, priors, search steps and default scan axes."""

from collections.abc import Mapping, Sequence

import numpy as np

from nuctl.arrays import Array
from nuctl.inference.conditional import NonlinearParameter
from nuctl.reactor.oscillation import PHASE_PER_EV2_M_PER_MEV
from nuctl.reactor.oscillation_settings import Oscillation

STERILE_ANGLE, STERILE_SPLITTING = STERILE_NAMES = "sin2_2theta14", "dm2_41_ev2"
THETA12_NAMES = "sin2_2theta12", "sin2_theta12"
# The upper bound of each angle; sin²θ12 stays in the first octant unless a setting or a scan leaves it.
MAX_ANGLES = {"sin2_2theta13": 1.0, "sin2_2theta12": 1.0, "sin2_theta12": 0.5, STERILE_ANGLE: 1.0}
ANGLE_SCALE = 0.01
# The magnitudes over which a free splitting is searched. That of the sterile one follows from the baselines.
SEARCH_RANGES_EV2 = {"dm2_32_ev2": (1e-3, 5e-3), "dm2_21_ev2": (1e-5, 3e-4)}
PARAMETER_NAMES = ("sin2_2theta13", "dm2_32_ev2", *THETA12_NAMES, "dm2_21_ev2", *STERILE_NAMES)

LOWEST_ENERGY_MEV = 2.0
# The sterile range: from this phase at the longest baseline to that at the shortest, at the lowest energy.
STERILE_PHASE_RANGE = (0.15, 80.0)
# A search advances the phase at the longest baseline by this much, within limits on the relative step. The
# lower limit gives four steps between minima that are 6% apart, as those of Δm²32 at 52 km are.
SEARCH_PHASE_STEP = 0.6
RELATIVE_STEP_LIMITS = (0.015, 0.25)
# A constrained splitting is a linear pull if its error changes that phase by less than this.
MAX_LINEAR_PHASE = 0.1
PRIOR_RANGE_SIGMAS = 5

SCAN_RANGE_SIGMAS = 4
SCAN_POINT_COUNT = 41
ANGLE_POINTS_PER_DECADE = 6


def build_parameter(
    name: str,
    mixing: Oscillation,
    baselines_m: Array,
    *,
    relative_error: float | None = None,
    scan_values: Array | None = None,
) -> NonlinearParameter:
    """Return the parameter `name`, with a prior around its value in `mixing` if there is a `relative_error`.

    The bounds of a free parameter include `scan_values`.
    """
    value, scan_values = mixing.get_value(name), np.zeros(0) if scan_values is None else scan_values
    prior = (value, relative_error * abs(value)) if relative_error else None
    if name in MAX_ANGLES:
        is_in_range = max([value, *scan_values]) <= MAX_ANGLES[name]
        return NonlinearParameter(name, (0, MAX_ANGLES[name] if is_in_range else 1), ANGLE_SCALE, prior)
    if relative_error:
        factors = 1 + PRIOR_RANGE_SIGMAS * relative_error * np.array([-1, 1])
        magnitudes = abs(value) * factors.clip(min=0.01)
    elif name == STERILE_SPLITTING:
        magnitudes = abs(np.array([*compute_sterile_range_ev2(baselines_m), *scan_values]))
    else:
        magnitudes = abs(np.array([*SEARCH_RANGES_EV2[name], value, *scan_values]))
    magnitudes = magnitudes[magnitudes > 0]
    steps = _list_search_steps(magnitudes.min(), magnitudes.max(), baselines_m)
    search_values = -steps[::-1] if value < 0 else steps
    return NonlinearParameter(name, (search_values[0], search_values[-1]), steps[0], prior, search_values)


def is_nearly_linear(parameter: NonlinearParameter, baselines_m: Array) -> bool:
    """Return whether `parameter` has a prior within which first order describes the survival probability."""
    if parameter.prior is None:
        return False
    phase_error = parameter.prior[1] * _compute_phase_per_ev2(baselines_m.max())
    return parameter.name in MAX_ANGLES or bool(phase_error < MAX_LINEAR_PHASE)


def compute_sterile_range_ev2(baselines_m: Array) -> tuple[float, float]:
    """Return the range of Δm²41 from no oscillation to an unresolved one, rounded to 1, 2 or 5 × 10ⁿ."""
    limits_ev2 = STERILE_PHASE_RANGE / _compute_phase_per_ev2(
        np.array([baselines_m.max(), baselines_m.min()])
    )
    round_values = np.array([float(f"{digit}e{power}") for power in range(-8, 3) for digit in (1, 2, 5)])
    low_index, high_index = abs(np.log(round_values / limits_ev2[:, None])).argmin(axis=1)
    return round_values[low_index], round_values[high_index]


def invert_ordering(mixing: Oscillation) -> Oscillation:
    """Return `mixing` in the other mass ordering, with the same |Δm²ee| = |Δm²32 + cos²θ12 Δm²21|."""
    solar_term_ev2 = (1 - mixing.get_value("sin2_theta12")) * mixing.dm2_21_ev2
    return mixing.replace_values({"dm2_32_ev2": -mixing.dm2_32_ev2 - 2 * solar_term_ev2})


def build_scan_axis(
    parameter: NonlinearParameter, minima: Sequence[Mapping[str, float]], interval: Array
) -> Array:
    """Return the default scan axis, given the local `minima` and the 1σ `interval` [2] of the first one.

    The sterile angle gets a logarithmic axis, and its splitting the steps of the search, which resolve every
    minimum. The others get a linear axis that covers all minima.
    """
    name, (low, high) = parameter.name, parameter.bounds
    values = [theta[name] for theta in minima]
    distances = abs(np.where(np.isnan(interval), parameter.bounds, interval) - values[0])
    if name not in STERILE_NAMES:
        padding = SCAN_RANGE_SIGMAS * distances
        return np.linspace(
            max(min(values) - padding[0], low), min(max(values) + padding[1], high), SCAN_POINT_COUNT
        )
    if parameter.search_values is not None:
        return parameter.search_values
    low = min(10 ** np.floor(np.log10(distances.max() / 3)), ANGLE_SCALE)
    return np.geomspace(low, high, round(ANGLE_POINTS_PER_DECADE * np.log10(high / low)) + 1)


def refine_scan_axis(axis: Array, value: float, interval: Array) -> Array:
    """Return `axis` with steps of at most half a σ around a best fit at `value` with the 1σ `interval`."""
    sigma = abs(interval - value).max()  # NaN at a bound
    if not sigma < 2 * np.interp(value, axis, np.gradient(axis)):
        return axis
    inserted = value + sigma * np.linspace(-SCAN_RANGE_SIGMAS, SCAN_RANGE_SIGMAS, 4 * SCAN_RANGE_SIGMAS + 1)
    inserted = inserted[(inserted > axis[0]) & (inserted < axis[-1])]
    is_kept = abs(axis - value) > SCAN_RANGE_SIGMAS * sigma
    is_kept[[0, -1]] = True
    return np.union1d(axis[is_kept], inserted)


def _list_search_steps(low_ev2: float, high_ev2: float, baselines_m: Array) -> Array:
    """Return splittings from `low_ev2` to `high_ev2` that resolve the minima of χ²."""
    step_ev2, values = SEARCH_PHASE_STEP / _compute_phase_per_ev2(baselines_m.max()), [low_ev2]
    while values[-1] < high_ev2:
        values.append(values[-1] * float(1 + np.clip(step_ev2 / values[-1], *RELATIVE_STEP_LIMITS)))
    return np.minimum(values, high_ev2)


def _compute_phase_per_ev2(baseline_m: Array) -> Array:
    return PHASE_PER_EV2_M_PER_MEV * baseline_m / LOWEST_ENERGY_MEV
