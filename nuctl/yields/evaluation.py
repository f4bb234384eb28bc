"""The inputs of a yield evaluation: the pretrained network, the libraries, the decay data and the points."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from nuctl.arrays import Array, build_interpolation_matrix
from nuctl.nuclear.decay_graph import DecayGraph, YieldConversion
from nuctl.nuclear.nuclides import Target, find_indices, get_ground_state
from nuctl.yields.inference.density import PosteriorDensity
from nuctl.yields.inference.error_model import build_gaussian_error_model, build_robust_error_model
from nuctl.yields.inference.points import EVALUATED, ObservationOperator
from nuctl.yields.model import wahl
from nuctl.yields.model.discrepancy import MIN_COMMON_YIELD
from nuctl.yields.model.energies import compute_knot_weights
from nuctl.yields.model.functions import CorrectedModel, FullNetworkModel, YieldFunction
from nuctl.yields.model.groups import sum_by_group
from nuctl.yields.model.multi_chance import get_extension_start
from nuctl.yields.model.physics import ModelTable
from nuctl.yields.model.prior import PretrainedNetwork, StepCallback, pretrain_network
from nuctl.yields.model.prior_mean import NEGLIGIBLE_YIELD, LibrarySets, PriorMean

INFORMED, UNINFORMED, NO_NETWORK = "informed", "uninformed", "no network"
MAX_PLAUSIBLE_RATIO = 30  # of a measurement to the prior mean
BUILTIN_MODEL_WEIGHT = 0.01  # the admixture that replaces the zeros of a Monte Carlo table


@dataclass(frozen=True)
class TernaryYields:
    """A library's light particles from ternary fission. They are copied to ENDF-6 output, not fitted."""

    states: Array
    energy_mev: Array
    value: Array  # [independent or cumulative, energy, state]
    uncertainty: Array


@dataclass(frozen=True)
class Evaluation:
    """The prior and the data of one evaluation, and the posterior density that they define."""

    pretrained: PretrainedNetwork
    knots_mev: Array
    states: Array  # the products that have an independent yield
    library_sets: LibrarySets
    decay: DecayGraph
    points: pd.DataFrame  # evaluated and measured
    omitted: pd.DataFrame  # entry, reason and count of the omitted rows
    ternary: TernaryYields
    material: int  # ENDF-6 MAT
    target_state: tuple[int, int] = (0, 0)  # ENDF-6 LIS and LISO
    learner: str = INFORMED

    @property
    def target(self) -> Target:
        return self.pretrained.target

    @property
    def is_paper(self) -> bool:
        """Whether the preset is "paper"."""
        return self.pretrained.preset == "paper"

    @property
    def is_measured(self) -> Array:
        """Mask of the points that are measurements, not evaluated values."""
        return (self.points.beam != EVALUATED).to_numpy()

    @cached_property
    def conversion(self) -> YieldConversion:
        """The linear maps from independent to cumulative yields."""
        return self.decay.build_conversion(self.states)

    @cached_property
    def prior_mean(self) -> PriorMean:
        model = self._interpolate_model if self.learner == NO_NETWORK else self.pretrained.compute_yields
        max_model_mev = get_extension_start(self.pretrained.table.energy_mev)
        return PriorMean(model, self.library_sets, self.target, self.states, self.knots_mev, max_model_mev)

    @cached_property
    def observation_operator(self) -> ObservationOperator:
        return ObservationOperator.from_points(self.points, self.conversion, self.target, self.knots_mev)

    @cached_property
    def density(self) -> PosteriorDensity:
        """The posterior density, with the yield function and the error model of the preset."""
        function, operator = self.build_yield_function(self.knots_mev), self.observation_operator
        if self.is_paper:
            return PosteriorDensity(function, operator, build_gaussian_error_model(self.points))
        expected_yields = operator.compute_yields_per_fission(self.prior_mean_yields)
        knot_yields = self.prior_mean_yields.reshape(len(self.knots_mev), -1)
        delayed_sigma = self.decay.compute_delayed_neutron_sigma(self.conversion, knot_yields)
        relative_sigma = delayed_sigma / (knot_yields @ self.conversion.delayed_neutrons).clip(
            NEGLIGIBLE_YIELD
        )
        emission_sigma = np.interp(self.points.energy_MeV, self.knots_mev, relative_sigma)
        error_model = build_robust_error_model(self.points, expected_yields, self.target, emission_sigma)
        return PosteriorDensity(function, operator, error_model)

    @cached_property
    def prior_mean_yields(self) -> Array:
        """The prior's mean yields [knot * state], before charge conservation is imposed."""
        mass_yields, fractions = self.prior_mean.compute_mean(self.knots_mev)
        return self.split_isomers(mass_yields[:, self.prior_mean.mass_indices] * fractions).ravel()

    @cached_property
    def is_implausible(self) -> Array:
        """Mask of the measurements above MIN_COMMON_YIELD and over MAX_PLAUSIBLE_RATIO times the prior mean.

        Their kind is probably miscoded. So if half of an entry's points of one kind are implausible, and at
        least three, the mask includes them all.
        """
        points, operator = self.points, self.observation_operator
        with np.errstate(invalid="ignore"):
            ratio = points["yield"] / np.exp(operator.compute_log_values(self.prior_mean_yields))
        is_common = ratio * operator.compute_yields_per_fission(self.prior_mean_yields) > MIN_COMMON_YIELD
        is_too_large = (ratio > MAX_PLAUSIBLE_RATIO) & is_common & self.is_measured
        groups = is_too_large.groupby([points.entry, points.kind])
        is_group_miscoded = (groups.transform("mean") >= 0.5) & (groups.transform("sum") >= 3)
        return (is_too_large | is_group_miscoded).to_numpy()

    @property
    def point_weights(self) -> Array:
        """The likelihood weight of each point, which is zero for implausible ones."""
        return self.points.weight.to_numpy() * ~self.is_implausible

    @cached_property
    def library_knot_weights(self) -> Array:
        """The interpolation weights [set, knot] of the library sets."""
        sets = self.library_sets
        return compute_knot_weights(sets.energy_mev, sets.spectrum, self.target, self.knots_mev)

    def build_yield_function(self, energy_mev: Array) -> YieldFunction:
        """Build the map from sampled weights to yields at `energy_mev`."""
        if self.is_paper:
            return FullNetworkModel(self.pretrained, self.states, self.prior_mean, energy_mev)
        use_network = self.learner != NO_NETWORK
        return CorrectedModel(
            self.pretrained, self.states, self.prior_mean, energy_mev, use_network=use_network
        )

    def sum_isomers(self, yields: Array) -> Array:
        """Convert `yields` [..., state] to [..., nuclide]."""
        return sum_by_group(yields, find_indices(get_ground_state(self.states), self.target.grid))

    def split_isomers(self, yields: Array) -> Array:
        """Convert `yields` [knot, nuclide] to [knot, state], with the libraries' isomeric ratios."""
        isomer_fractions = self.prior_mean.compute_isomer_fractions(self.knots_mev)
        return yields[:, self.prior_mean.nuclide_indices] * isomer_fractions

    def select_learner(
        self, learner: str, *, seed: int, on_step: StepCallback = lambda weights: None
    ) -> Evaluation:
        """Return a copy that uses `learner`. UNINFORMED retrains the network on the library yields alone."""
        if learner != UNINFORMED:
            return replace(self, learner=learner)
        energy_mev, energy_indices = np.unique(self.prior_mean.set_energy_mev, return_inverse=True)
        set_yields = self.sum_isomers(self.library_sets.value)
        mean_yields = (sum_by_group(set_yields.T, energy_indices) / np.bincount(energy_indices)).T
        table = ModelTable(self.target, energy_mev, mean_yields)
        pretrained = pretrain_network(table, preset=self.pretrained.preset, seed=seed, on_step=on_step)
        return replace(self, pretrained=pretrained, learner=learner)

    def _interpolate_model(self, energy_mev: Array) -> Array:
        """Interpolate the physics model's table to `energy_mev`, and mix in the built-in model."""
        table = self.pretrained.table
        builtin_yields = np.array(
            [wahl.compute_independent_yields(self.target, energy) for energy in energy_mev]
        )
        table_yields = build_interpolation_matrix(energy_mev, table.energy_mev) @ table.value
        return (1 - BUILTIN_MODEL_WEIGHT) * table_yields + BUILTIN_MODEL_WEIGHT * builtin_yields
