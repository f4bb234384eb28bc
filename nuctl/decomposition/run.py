"""A run: the fit to the data, and the ensemble of toys around it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from nuctl.arrays import Array
from nuctl.decomposition.budget import compute_linear_budget, compute_product_covariance
from nuctl.decomposition.data_fit import fit_data
from nuctl.decomposition.goodness import compute_goodness_of_fit
from nuctl.decomposition.network.schedule import Schedule
from nuctl.decomposition.problem import Problem
from nuctl.decomposition.solver import Solver
from nuctl.inference.likelihood import FitBatch
from nuctl.inference.toys import ToyEnsemble, compute_toys
from nuctl.reactor.data.dataset import TrueValues
from nuctl.threads import limit_blas_threads


@dataclass(frozen=True, eq=False)
class DataFit:
    """The fit to the measured data. `storage.FIT_LAYOUT` gives the axes and unit of each field."""

    parameters: Array
    minimum: Array
    linearization_spectra: Array
    pull_names: Array
    chi2: float
    dof: int
    excess_chi2: float | None
    p_asymptotic: float | None
    covariance: Array
    sources: Array
    budget: Array
    linear_covariance: Array | None
    product_covariance: Array | None
    impacts: Array | None


@dataclass(frozen=True, eq=False)
class Run:
    """The contents of a run file, from which any toy can be computed."""

    solver: Solver
    fit: DataFit
    truth: TrueValues
    seed: int
    settings: dict[str, Any]

    @classmethod
    @limit_blas_threads
    def from_problem(
        cls,
        problem: Problem,
        schedule: Schedule | None = None,
        truth: TrueValues | None = None,
        seed: int = 0,
        settings: dict[str, Any] | None = None,
    ) -> Run:
        """Fit the data of `problem`, and return a run whose toys use `seed`."""
        spectra, likelihood, minimum = fit_data(problem)
        solver = Solver(problem, schedule or Schedule.build_default(problem), spectra, minimum)
        vars(solver)["likelihood"] = likelihood  # initialize the cached property, to avoid a rebuild
        run_settings = (settings or {}) | {"options": problem.options.serialize()}
        return cls(solver, _build_data_fit(solver), truth or TrueValues(), seed, run_settings)

    @property
    def problem(self) -> Problem:
        return self.solver.problem

    @cached_property
    @limit_blas_threads
    def toy_ensemble(self) -> ToyEnsemble[FitBatch]:
        return self.solver.build_toy_ensemble(self.seed)

    @limit_blas_threads
    def compute_toys(self, toy_indices: range) -> FitBatch:
        """Return the fits of `toy_indices`, or those posterior draws if the method is mcmc."""
        return compute_toys(self.toy_ensemble, toy_indices)


def _build_data_fit(solver: Solver) -> DataFit:
    """Fit the data with the solver's method, and compute the goodness of fit and the uncertainty budget."""
    problem, likelihood = solver.problem, solver.likelihood
    parameters, budget = solver.fit_data(), compute_linear_budget(solver)
    chi2, p_asymptotic = compute_goodness_of_fit(likelihood, parameters, solver.excess_chi2)
    if len(likelihood.pulls) < len(problem.pulls):
        # Fixing pulls at 0 raises χ², so the p-value comes from a fit of all pulls.
        _, full_likelihood, full_minimum = fit_data(problem, problem.pulls)
        _, p_asymptotic = compute_goodness_of_fit(full_likelihood, full_minimum)
    spectra_shape = solver.linearization_spectra.shape
    source_blocks = [
        np.einsum("ibic->ibc", covariance.reshape(*spectra_shape, *spectra_shape))
        for covariance in budget.covariance_by_source.values()
    ]
    is_exact = problem.options.exact_covariance
    return DataFit(
        parameters=parameters,
        minimum=solver.minimum,
        linearization_spectra=solver.linearization_spectra,
        pull_names=np.array([pull.name for pull in likelihood.pulls], str),
        chi2=float(chi2.value),
        dof=int(chi2.dof),
        excess_chi2=solver.excess_chi2,
        p_asymptotic=float(p_asymptotic),
        covariance=solver.fitter.covariance,
        sources=np.array(list(budget.covariance_by_source)),
        budget=np.array(source_blocks),
        linear_covariance=budget.covariance if is_exact else None,
        product_covariance=compute_product_covariance(solver, budget.covariance) if is_exact else None,
        impacts=budget.impacts @ np.diff(problem.reference.edges_mev),
    )
