"""The global fit of the mixing parameters, its intervals and its scan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np

from nuctl.analyses.oscillation.model import OscillationModel, OscillationProblem
from nuctl.analyses.oscillation.parameters import (
    STERILE_ANGLE,
    STERILE_NAMES,
    build_scan_axis,
    refine_scan_axis,
)
from nuctl.arrays import Array
from nuctl.decomposition.data_fit import CONVERGED_SHIFT, build_fitter
from nuctl.decomposition.goodness import REJECTION_P_VALUE, Chi2, compute_goodness_of_fit
from nuctl.decomposition.likelihood import SpectrumLikelihood
from nuctl.errors import InputError, NuctlError
from nuctl.inference.conditional import Grid, NonlinearParameter, linearize_model
from nuctl.inference.profile import ProfileLikelihood, ProfilePoint
from nuctl.inference.search import (
    MAX_MINIMUM_DELTA_CHI2,
    SCAN_TOLERANCE,
    find_minima,
    scan_grid,
    select_minima,
)

MIXING_BLOCK = "mixing"
# The region of a signal above this Δχ² is narrower than a step of the default sterile axes, so these get more
# points there. For a weaker signal, a grid that follows the data would bias the p-value of the null.
MIN_REFINED_DELTA_CHI2 = 25.0
MAX_LINEARIZATIONS = 10
# Limits on the change of the minimum of χ² in one linearization: to stop early, and to accept the last one.
CONVERGED_CHI2_CHANGE, MAX_CHI2_CHANGE = 0.02, 0.5


@dataclass(frozen=True, eq=False)
class OscillationFit:
    """The minima of χ², and the scan if there is one.

    Attributes:
        model: The exact model, linearized at the best fit.
        profile: χ² as a function of the free parameters, and of the constrained ones that are not linear.
        linear_parameters: The other constrained parameters, which are the block MIXING_BLOCK of its model.
        minima: The best fit, followed by the other local minima by increasing χ².
        grid: The scanned values, or None.
        grid_fits: The fit at each point of `grid`.
    """

    model: OscillationModel
    profile: ProfileLikelihood
    linear_parameters: Sequence[NonlinearParameter]
    minima: Sequence[ProfilePoint]
    grid: Grid | None = None
    grid_fits: Sequence[ProfilePoint] = ()

    @property
    def best(self) -> ProfilePoint:
        return self.minima[0]

    @cached_property
    def null(self) -> ProfilePoint | None:
        """The fit without a sterile neutrino, or None unless its mixing angle is free."""
        if all(parameter.name != STERILE_ANGLE for parameter in self.profile.parameters):
            return None
        start = self.best._replace(theta={**self.best.theta, STERILE_ANGLE: 0.0})
        return find_minima(self.profile.fix_parameters(*STERILE_NAMES), start)[0]

    @cached_property
    def goodness(self) -> tuple[Chi2, float]:
        """χ² of the best fit, and its asymptotic p-value."""
        return compute_goodness_of_fit(*self.profile.linearize(self.best))

    @cached_property
    def covariance(self) -> Array:
        """The inverse Fisher information of `profile.parameters`."""
        return self.profile.compute_covariance(self.best)

    @cached_property
    def intervals(self) -> dict[str, Array]:
        """The ends [2] of each parameter's interval Δχ² < 1 around the best fit; NaN at a bound."""
        intervals = {}
        for parameter, variance in zip(self.profile.parameters, np.diag(self.covariance), strict=True):
            name = parameter.name
            step = np.fmin(abs(variance) ** 0.5, 0.1 * max(abs(self.best.theta[name]), parameter.scale))
            intervals[name] = np.array(
                [self.profile.find_interval_end(self.best, name, sign * step) for sign in (-1, 1)]
            )
        return intervals

    def extract_spectra(self, point: ProfilePoint) -> Array:
        """Return the spectra [isotope, bin] of `point`; an empty array if no dataset depends on them."""
        return point.parameters[: self.model.spectra.size].reshape(self.model.spectra.shape)

    def extract_theta(self, point: ProfilePoint) -> dict[str, float]:
        """Return every mixing parameter of `point` that is not fixed, `linear_parameters` included."""
        pulls = point.parameters[len(self.model.reference_parameters) :]
        priors = {parameter.name: parameter.prior for parameter in self.linear_parameters if parameter.prior}
        values = (mean + sigma * pull for (mean, sigma), pull in zip(priors.values(), pulls, strict=True))
        return {**point.theta, **dict(zip(priors, values, strict=True))}

    def build_grid(self, axes: Mapping[str, Array | None]) -> Grid:
        """Return the grid of `axes`, in which None selects a parameter's default axis."""
        parameters = {parameter.name: parameter for parameter in self.profile.parameters}
        thetas = [minimum.theta for minimum in self.minima]

        def build_default_axis(name: str) -> Array:
            axis = build_scan_axis(parameters[name], thetas, self.intervals[name])
            if (
                name in STERILE_NAMES
                and self.null
                and self.null.chi2 > self.best.chi2 + MIN_REFINED_DELTA_CHI2
            ):
                return refine_scan_axis(axis, self.best.theta[name], self.intervals[name])
            return axis

        return Grid({name: build_default_axis(name) if axis is None else axis for name, axis in axes.items()})

    def scan_parameters(self, axes: Mapping[str, Array | None]) -> OscillationFit:
        """Return the fit with a scan over `build_grid(axes)`."""
        grid = self.build_grid(axes)
        fits, minima = scan_grid(self.profile, grid, self.minima), self.minima
        if (lowest := min(fits, key=lambda fit: fit.chi2)).chi2 < self.best.chi2 - SCAN_TOLERANCE:
            minima = select_minima(self.profile, [self.profile.minimize_locally(lowest), *minima])
        return replace(self, minima=minima, grid=grid, grid_fits=fits)


def fit_oscillation(
    data: OscillationProblem,
    parameters: Sequence[NonlinearParameter],
    linear_parameters: Sequence[NonlinearParameter],
) -> OscillationFit:
    """Find the global minimum over `parameters`, with the systematics linearized there.

    `linear_parameters` have priors, and act to first order.
    """
    mixing, problem = data.mixings[0], data.problem
    theta = {
        parameter.name: float(np.clip(mixing.get_value(parameter.name), *parameter.bounds))
        for parameter in (*parameters, *linear_parameters)
    }
    model = OscillationModel(data, theta, problem.initial_spectra if problem else np.zeros((0, 0)))
    if problem:  # raises InputError if the data do not determine the spectra
        build_fitter(
            problem, cast(SpectrumLikelihood, model.reference_likelihood), model.reference_parameters
        )
    profile = _build_profile(model, model.reference_parameters, parameters, linear_parameters)
    start = ProfilePoint({name: theta[name] for name, *_ in parameters}, profile.model.reference_parameters)
    if (dof := compute_goodness_of_fit(*profile.linearize(start))[0].dof) < 0:
        raise InputError(
            f"{', '.join(data.names)}: the free spectra and mixing parameters exceed the data values by "
            f"{-dof}, so the data do not determine them; give `spectra`, or add a dataset at another baseline"
        )
    first_minima = find_minima(profile, start)
    fit = _relinearize(OscillationFit(model, profile, linear_parameters, first_minima))
    if abs(fit.best.chi2 - first_minima[0].chi2) < MAX_MINIMUM_DELTA_CHI2 / 2:
        return fit
    # The first linearization was so far off that its search may have dropped the best minimum.
    return _relinearize(replace(fit, minima=find_minima(fit.profile, fit.best)))


def _relinearize(fit: OscillationFit) -> OscillationFit:
    """Move the linearization point to the best fit until θ and χ² converge, and refit the other minima."""
    for _ in range(MAX_LINEARIZATIONS):
        model, (previous, *others) = fit.model, fit.minima
        point = previous.parameters[: len(model.reference_parameters)]
        model = OscillationModel(model.data, {**model.theta, **previous.theta}, fit.extract_spectra(previous))
        profile = _build_profile(model, point, fit.profile.parameters, fit.linear_parameters)
        unmoved = profile.fix_parameters(*previous.theta).minimize_locally(previous)
        fit = replace(fit, model=model, profile=profile, minima=[profile.minimize_locally(unmoved), *others])
        chi2_change = abs(fit.best.chi2 - previous.chi2)
        if chi2_change < CONVERGED_CHI2_CHANGE and unmoved.chi2 - fit.best.chi2 < CONVERGED_SHIFT**2:
            break
    # A fit that the data reject need not converge; its verdict says so.
    if chi2_change > MAX_CHI2_CHANGE and fit.goodness[1] >= REJECTION_P_VALUE:
        raise NuctlError(
            f"the fit did not converge in {MAX_LINEARIZATIONS} iterations, so the data are far outside the "
            "range of the model and its systematics; check the baselines, the backgrounds and the power"
        )
    return replace(fit, minima=select_minima(profile, [fit.best, *map(profile.minimize_locally, others)]))


def _build_profile(
    model: OscillationModel,
    point: Array,
    parameters: Sequence[NonlinearParameter],
    linear_parameters: Sequence[NonlinearParameter],
) -> ProfileLikelihood:
    """Return the profile of `model`, with the slopes of `linear_parameters` evaluated at `point`."""
    return ProfileLikelihood(
        linearize_model(model, model.theta, point, linear_parameters, MIXING_BLOCK), parameters
    )
