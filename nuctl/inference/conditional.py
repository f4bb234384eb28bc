"""Models that are linear once a few nonlinear parameters θ are fixed, and grids of θ."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple, Protocol

import numpy as np

from nuctl.arrays import Array
from nuctl.inference.likelihood import Likelihood, TermValues
from nuctl.inference.parameters import NormalPrior, ParameterBlock
from nuctl.inference.terms import ExtendedTerm, Term

RELATIVE_DIFFERENCE_STEP = 1e-6

# Values of nonlinear parameters, by name.
type Theta = Mapping[str, float]


class ConditionalModel(Protocol):
    """One objective χ²(θ, x), whose expected values are linear in x for each θ."""

    @property
    def reference_parameters(self) -> Array:
        """The linear parameters x [parameter] from which a fit can start at any θ."""

    def build_likelihood(self, theta: Theta) -> Likelihood:
        """Return the likelihood of x at `theta`. A name that `theta` omits has its value of the best fit.

        The layout, the order of the terms and their observed values are the same at every θ, so values drawn
        from one likelihood can be fitted by any other.
        """


class NonlinearParameter(NamedTuple):
    """One component of θ.

    Attributes:
        name: Its key in `Theta`.
        bounds: The closed interval of its values.
        scale: A small but not negligible value, which replaces its magnitude near 0.
        prior: The mean and the standard deviation of a normal prior, or None if it is free.
        search_values: If χ² has several minima along it: increasing values that resolve them.
    """

    name: str
    bounds: tuple[float, float]
    scale: float
    prior: tuple[float, float] | None = None
    search_values: Array | None = None

    def compute_prior_chi2(self, value: float) -> float:
        """Return the prior's χ² at `value`."""
        return ((value - self.prior[0]) / self.prior[1]) ** 2 if self.prior else 0.0

    def choose_unit(self, value: float) -> float:
        """Return the standard deviation of the prior, or without one the magnitude at `value`."""
        return self.prior[1] if self.prior else max(abs(value), self.scale)

    def choose_difference_step(self, value: float) -> float:
        """Return the signed step of a one-sided finite difference at `value` that stays within `bounds`."""
        step = RELATIVE_DIFFERENCE_STEP * max(abs(value), self.scale)
        return step if value + step <= self.bounds[1] else -step


def compute_differences(
    model: ConditionalModel,
    theta: Theta,
    point: Array,
    expected: TermValues,
    parameters: Sequence[NonlinearParameter],
) -> tuple[Array, TermValues]:
    """Return a finite-difference step for each of `parameters`, and the changes [parameter, ...] they cause.

    `expected` are the expected values at `theta` and at the linear parameters `point`.
    """
    steps = np.array([parameter.choose_difference_step(theta[parameter.name]) for parameter in parameters])
    shifted_values = [
        model.build_likelihood({**theta, name: theta[name] + step}).compute_expected(point[None])
        for name, step in zip([parameter.name for parameter in parameters], steps, strict=True)
    ]
    return steps, [np.concatenate(rows) - base for base, *rows in zip(expected, *shifted_values, strict=True)]


@dataclass(frozen=True, eq=False)
class LinearizedModel:
    """A model in which some components of θ have become the last block of the linear parameters.

    Attributes:
        base: The exact model.
        centre: The values of θ at which the block is 0.
        block: The deviations from `centre`, each in the unit of `NonlinearParameter.choose_unit`.
        slopes: For each term of `base`, the change [parameter, ...] of its expected values per unit.
        reference_parameters: See `ConditionalModel`.
    """

    base: ConditionalModel
    centre: Theta
    block: ParameterBlock
    slopes: TermValues
    reference_parameters: Array

    def build_likelihood(self, theta: Theta) -> Likelihood:
        """Return the likelihood at `theta`, which must not contain a linearized parameter."""
        likelihood = self.base.build_likelihood({**self.centre, **theta})
        layout = likelihood.layout.append_block(self.block)
        columns = layout.get_columns(self.block.name)
        terms = [
            SlopeTerm(term, columns, slopes) if slopes.any() else term
            for term, slopes in zip(likelihood.terms, self.slopes, strict=True)
        ]
        prior_terms = [self.block.prior.build_term(columns)] if self.block.prior else []
        return replace(likelihood, terms=[*terms, *prior_terms], layout=layout)


def linearize_model(
    model: ConditionalModel,
    theta: Theta,
    point: Array,
    parameters: Sequence[NonlinearParameter],
    block_name: str,
) -> LinearizedModel:
    """Expand `model` to first order in `parameters`, at `theta` and the linear parameters `point`."""
    expected = model.build_likelihood(theta).compute_expected(point[None])
    steps, differences = np.zeros(0), [values[:0] for values in expected]
    if parameters:
        steps, differences = compute_differences(model, theta, point, expected, parameters)
    units = np.array([parameter.choose_unit(theta[parameter.name]) for parameter in parameters])
    means = {
        index: (parameter.prior[0] - theta[parameter.name]) / parameter.prior[1]
        for index, parameter in enumerate(parameters)
        if parameter.prior
    }
    prior = NormalPrior("systematics", np.array(list(means.values())), indices=np.array(list(means)))
    block = ParameterBlock(block_name, units.shape, prior if means else None)
    slopes = [(values.T * (units / steps)).T for values in differences]
    return LinearizedModel(model, theta, block, slopes, np.pad(point, (0, len(parameters))))


class SlopeTerm(ExtendedTerm):
    """A term whose expected values also include `slopes` [parameter, ...] times further parameters."""

    def __init__(self, base: Term, slope_columns: Array, slopes: Array) -> None:
        super().__init__(base, slope_columns)
        self.slopes = slopes

    def compute_expected(self, term_parameters: Array) -> Array:
        base_count = len(self.base.columns)
        expected = self.base.compute_expected(term_parameters[:, :base_count])
        shifts = term_parameters[:, base_count:] @ flatten_rows(self.slopes)
        return expected + shifts.reshape(expected.shape)

    def apply_jacobian_transpose(self, value_gradient: Array) -> Array:
        slope_gradient = flatten_rows(value_gradient) @ flatten_rows(self.slopes).T
        return np.concatenate([self.base.apply_jacobian_transpose(value_gradient), slope_gradient], axis=1)

    def compute_normal_matrix(self, weights: Array) -> Array:
        slope_rows = self.apply_jacobian_transpose(self.slopes * weights)
        cross_block = slope_rows[:, : len(self.base.columns)]
        return np.block([[self.base.compute_normal_matrix(weights), cross_block.T], [slope_rows]])


def flatten_rows(values: Array) -> Array:
    """Reshape `values` [row, ...] to [row, value]."""
    return values.reshape(len(values), -1)


@dataclass(frozen=True, eq=False)
class Grid:
    """The Cartesian product of increasing `axes`. In a flat index, the last axis varies fastest."""

    axes: Mapping[str, Array]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.axes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(values) for values in self.axes.values())

    def __len__(self) -> int:
        return prod(self.shape)

    def __iter__(self) -> Iterator[dict[str, float]]:
        return map(self.get_theta, range(len(self)))

    def get_theta(self, flat_index: int) -> dict[str, float]:
        """Return the coordinates of one grid point."""
        indices = np.unravel_index(flat_index, self.shape)
        return {name: float(self.axes[name][index]) for name, index in zip(self.axes, indices, strict=True)}
