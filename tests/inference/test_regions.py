"""Confidence regions of a sinusoidal deficit in a free spectrum, against direct fits and exact results."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pytest
from scipy import stats
from scipy.special import xlogy

from nuctl.arrays import Array
from nuctl.inference.conditional import Grid, NonlinearParameter, Theta
from nuctl.inference.expansion import FittedPoints
from nuctl.inference.feldman_cousins import TOYS_PER_ITEM, Campaign, ToyRecords, build_campaign
from nuctl.inference.likelihood import Likelihood
from nuctl.inference.parameters import NormalPrior, ParameterBlock, ParameterLayout
from nuctl.inference.profile import ProfileLikelihood, ProfilePoint
from nuctl.inference.regions import build_cls_region, build_wilks_region
from nuctl.inference.terms import NormalTerm
from nuctl.statistics.poisson import PoissonSampler

DISTANCES, ENERGIES = np.linspace(1, 2, 6), np.linspace(1, 2.5, 8)
GRID = Grid({"frequency": np.linspace(1, 12, 12), "amplitude": np.geomspace(0.01, 0.6, 10)})
NULL = {"frequency": 1.0, "amplitude": 0.0}
EFFICIENCY_ERROR = 0.02


class PoissonTerm(NormalTerm):
    def compute_variance(self, expected):
        return expected

    def compute_gradient(self, observed, expected):
        return 1 - observed / expected

    def compute_chi2(self, observed, expected):
        return 2 * (expected - observed + xlogy(observed, observed / expected)).sum(axis=1)

    def build_sampler(self, mean):
        return PoissonSampler(mean)


@dataclass(frozen=True)
class DeficitModel:
    """Counts [distance, energy], with a free factor for each energy and a pull for each distance."""

    mean_count: float
    is_poisson: bool
    observed: Array = None
    reference_parameters = np.r_[np.ones(len(ENERGIES)), np.zeros(len(DISTANCES))]

    def build_design(self, frequency: float, amplitude: float) -> Array:
        survival = 1 - amplitude * np.sin(frequency * DISTANCES[:, None] / ENERGIES) ** 2
        spectrum_design = (survival[:, :, None] * np.eye(len(ENERGIES))).reshape(survival.size, -1)
        pull_design = EFFICIENCY_ERROR * np.eye(len(DISTANCES)).repeat(len(ENERGIES), axis=0)
        return np.hstack([spectrum_design, pull_design]) * self.mean_count ** (1 if self.is_poisson else 0.5)

    def build_likelihood(self, theta: Theta) -> Likelihood:
        pulls = ParameterBlock("pulls", DISTANCES.shape, NormalPrior("pulls", np.zeros(len(DISTANCES))))
        layout = ParameterLayout((ParameterBlock("spectrum", ENERGIES.shape), pulls))
        term_class = PoissonTerm if self.is_poisson else NormalTerm
        term = term_class("data", np.arange(layout.size), self.build_design(**theta), self.observed, 0)
        return Likelihood([*layout.build_prior_terms(), term], layout)

    def fit_directly(self, theta: Theta, values: Array) -> Array:
        """Return the minimum χ² of each row of `values`, by iteratively reweighted least squares."""
        design, pull_count = self.build_design(**theta), len(DISTANCES)
        if self.is_poisson:
            counts, pull_means = np.split(values, [len(design)], axis=1)
        else:
            pull_means, counts = np.split(values, [pull_count], axis=1)
            counts = counts + self.observed
        prior_design = np.eye(design.shape[1])[-pull_count:]
        weights = np.ones_like(counts) / (self.mean_count if self.is_poisson else 1)
        for _ in range(6 if self.is_poisson else 1):
            matrices = design.T @ (weights[:, :, None] * design) + prior_design.T @ prior_design
            vectors = (weights * counts) @ design + pull_means @ prior_design
            parameters = np.linalg.solve(matrices, vectors[..., None])[..., 0]
            weights = 1 / (expected := parameters @ design.T)
        term = self.build_likelihood(theta).terms[1]
        return term.compute_chi2(counts, expected) + ((parameters[:, -pull_count:] - pull_means) ** 2).sum(
            axis=1
        )


def simulate_model(mean_count: float, *, is_poisson: bool, amplitude: float = 0.0, seed: int = 0):
    model, rng = DeficitModel(mean_count, is_poisson), np.random.default_rng(seed)
    expected = model.build_design(6, amplitude) @ model.reference_parameters
    return replace(model, observed=1.0 * (rng.poisson(expected) if is_poisson else rng.normal(expected)))


def fit_points(model, grid=GRID, parameters=(), start=NULL) -> FittedPoints:
    profile = ProfileLikelihood(model, parameters)
    starts = (ProfilePoint(start | theta, model.reference_parameters) for theta in (*grid, {}))
    return FittedPoints(profile, list(map(profile.minimize_locally, starts)), grid)


@cache
def build_example(mean_count=1000, *, is_poisson=True) -> tuple[DeficitModel, Campaign]:
    model = simulate_model(mean_count, is_poisson=is_poisson)
    return model, build_campaign(fit_points(model), 0.95, seed=1)


def compute_null_region(campaign: Campaign, delta_chi2: float):
    """Return the region with the null's Δχ² replaced, and with toys at no other point."""
    campaign = replace(
        campaign,
        delta_chi2=np.append(campaign.delta_chi2[:-1], delta_chi2),
        tested_points=campaign.tested_points[-1:],
        means=campaign.means[-1:],
    )
    return campaign.build_region(campaign.compute_items(range(campaign.round_size)))


@pytest.mark.parametrize(
    ("mean_count", "is_poisson", "max_rms_error"),
    [(1000, False, 0.02), (1000, True, 0.02), (100, True, 0.06)],
)
def test_the_statistic_of_a_toy_is_that_of_a_direct_fit_at_every_point(mean_count, is_poisson, max_rms_error):
    model, campaign = build_example(mean_count, is_poisson=is_poisson)
    furthest_index = campaign.tested_points[campaign.delta_chi2[campaign.tested_points].argmax()]
    for index in (len(GRID), furthest_index):
        values = campaign.generate_toys(index, range(40))
        chi2 = np.array([model.fit_directly(theta, values.astype(float)) for theta in (*GRID, NULL)])
        errors = campaign.surface.compute_delta_chi2(values, index) - (chi2[index] - chi2.min(axis=0))
        assert np.sqrt(np.mean(errors**2)) < max_rms_error


def test_the_measured_data_have_the_same_statistic_as_a_toy_with_their_values():
    _, campaign = build_example()
    surface = campaign.surface
    actual = surface.compute_chi2(surface.observed[None])[0]
    assert actual == pytest.approx(campaign.delta_chi2[surface.candidates], rel=1e-6)


def test_interpolation_gives_the_minimum_between_the_grid_points():
    model = simulate_model(1000, is_poisson=False, amplitude=0.05)
    coarse, fine = (
        Grid({"amplitude": np.geomspace(0.008, 0.16, count), "frequency": np.linspace(5, 7, count)})
        for count in (9, 33)
    )
    points = fit_points(model, coarse)
    plain, interpolated = (build_campaign(points, 0.95, 0, names) for names in ((), coarse.names))
    index = points.delta_chi2.argmin()
    values = np.vstack([plain.surface.observed, plain.generate_toys(index, range(50))])
    chi2 = np.min([model.fit_directly(theta, values) for theta in fine], axis=0)
    expected = model.fit_directly(coarse.get_theta(index), values) - chi2
    plain_errors, errors = (
        abs(campaign.surface.compute_delta_chi2(values, index) - expected)
        for campaign in (plain, interpolated)
    )
    assert errors.mean() < 0.04 and plain_errors.mean() > 0.12
    assert interpolated.delta_chi2[index] == pytest.approx(
        interpolated.surface.compute_delta_chi2(values[:1], index)[0], abs=1e-4
    )


def test_a_nonlinear_nuisance_parameter_is_thrown_and_profiled():
    """One parameter far from its bounds has a χ² distribution only if the frequency's prior fluctuates."""
    model = simulate_model(1e5, is_poisson=False, amplitude=0.3)
    grid = Grid({"amplitude": np.linspace(0.27, 0.33, 61)})
    frequency = NonlinearParameter("frequency", (1, 12), 1, prior=(6.003, 0.005))
    points = fit_points(model, grid, [frequency], {"frequency": 6.0, "amplitude": 0.3})
    campaign, index = build_campaign(points, 0.95, seed=0), points.delta_chi2.argmin()
    values = campaign.generate_toys(index, range(4000))
    assert values[:, -1].std() == pytest.approx(1, abs=0.04)
    assert campaign.surface.compute_delta_chi2(values, index).mean() == pytest.approx(1, abs=0.07)


def test_toys_do_not_depend_on_the_division_into_shards():
    _, campaign = build_example()
    start, middle, stop = campaign.round_size - 20, campaign.round_size - 2, campaign.round_size + 9
    parts = [replace(campaign).compute_items(items) for items in (range(start, middle), range(middle, stop))]
    np.testing.assert_array_equal(ToyRecords.concatenate(parts), campaign.compute_items(range(start, stop)))


def test_toys_are_spent_near_the_boundary_and_give_the_region_of_a_uniform_campaign():
    _, campaign = build_example()
    region = campaign.build_region(campaign.compute_items(range(2 * campaign.round_size)))
    for index in np.intersect1d(campaign.surface.candidates, range(len(GRID))):
        if index not in campaign.tested_points:
            assert (region.toy_count[index], region.margin[index] < 0) == (0, True)
            continue
        values = campaign.generate_toys(index, range(10**7, 10**7 + 2000))
        statistics = campaign.surface.compute_delta_chi2(values, index)
        expected = np.mean(statistics >= campaign.delta_chi2[index])
        error = np.sqrt(expected * (1 - expected) * (1 / region.toy_count[index] + 1 / 2000))
        assert abs(region.p_value[index] - expected) < 4 * error + 3 / region.toy_count[index]
        assert expected > 0.05 or region.toy_count[index] == 2 * TOYS_PER_ITEM
    assert region.toy_count.mean() < TOYS_PER_ITEM / 2
    assert np.array_equal(region.margin > 0, region.p_value > 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("mean_count", [20, 1000])
def test_a_weighted_p_value_of_the_null_agrees_with_plain_toys(mean_count):
    _, campaign = build_example(mean_count)
    blocks = (
        campaign.generate_toys(len(GRID), range(start, start + 2000)) for start in range(0, 10**6, 2000)
    )
    statistics = np.concatenate([campaign.surface.compute_delta_chi2(values, len(GRID)) for values in blocks])
    for p_value in (0.1, 0.01, 2e-4):
        region = compute_null_region(campaign, np.quantile(statistics, 1 - p_value))
        assert region.null_toy_count == 10_000
        assert region.null_p_error < 0.05 * p_value
        assert abs(region.null_p_value - p_value) < 3 * np.hypot(region.null_p_error, (p_value / 1e6) ** 0.5)


def test_a_p_value_of_1e_minus_9_is_that_of_a_bounded_normal_mean():
    model = simulate_model(1e6, is_poisson=False)
    points = fit_points(
        model, Grid({"amplitude": np.linspace(1e-4, 1e-2, 100)}), start=NULL | {"frequency": 6}
    )
    region = compute_null_region(build_campaign(points, 0.95, seed=0), 36.0)
    assert region.null_p_error < 0.05 * region.null_p_value
    assert region.null_p_value == pytest.approx(stats.norm.sf(6), abs=3 * region.null_p_error)


def test_cls_is_the_ratio_of_the_tails_of_toys():
    model, campaign = build_example()
    region, surface = build_cls_region(fit_points(model), 0.95), campaign.surface
    indices = np.flatnonzero((region.p_value > 0.02) & (region.p_value < 0.9))[::5]
    assert len(indices) > 5
    for index in indices:
        tails = []
        for true_index in (index, len(GRID)):
            chi2 = surface.compute_chi2(campaign.generate_toys(true_index, range(4000)))
            threshold = campaign.delta_chi2[index] - campaign.delta_chi2[-1]
            tails.append(np.mean(chi2[:, surface.get_column(index)] - chi2[:, -1] > threshold))
        assert region.p_value[index] == pytest.approx(tails[0] / tails[1], rel=0.1, abs=0.015)


def test_the_limits_of_a_parabola_are_those_of_a_normal_interval():
    grid = Grid({"mean": np.linspace(0, 10, 6)})
    limits = [
        build_wilks_region((grid.axes["mean"] - centre) ** 2, 0.95).compute_limits(grid, "mean")
        for centre in (4, 0, 20)
    ]
    np.testing.assert_allclose(limits, [[4 - 1.96, 4 + 1.96], [np.nan, 1.96], [np.nan, np.nan]], atol=1e-3)
