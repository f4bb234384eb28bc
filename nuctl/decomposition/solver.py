"""One interface to the three methods: each fits the data, and then computes blocks of toys or draws."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nuctl.arrays import Array
from nuctl.decomposition.data_fit import MAX_RESOLVED_COUNT, build_fitter
from nuctl.decomposition.likelihood import SPECTRA_BLOCK, SpectrumLikelihood
from nuctl.decomposition.network.schedule import Schedule, compute_paper_initial_spectra
from nuctl.decomposition.problem import Problem
from nuctl.errors import NuctlError
from nuctl.inference import mcmc
from nuctl.inference.likelihood import FitBatch, TermValues
from nuctl.inference.newton import NewtonFitter
from nuctl.inference.toys import ToyEnsemble, ToyGenerator, choose_block_size, get_toy_indices
from nuctl.reactor.data.samples import Samples
from nuctl.statistics.streams import StreamPurpose, create_rng

if TYPE_CHECKING:
    from nuctl.decomposition.network.training import Trainer

EXCESS_CHI2_DRAW_COUNT = 5


class CostEstimate(NamedTuple):
    """Approximate resource use on one core, for planning shards."""

    seconds_per_toy: float
    startup_seconds: float
    memory_gib: float
    block_size: int  # toys that are computed together


def estimate_cost(problem: Problem, schedule: Schedule) -> CostEstimate:
    """Estimate the time and memory of the toys from the array sizes of `problem`."""
    count_data = [dataset.data for dataset in problem.datasets if isinstance(dataset.data, Samples)]
    cell_count = sum(dataset.data.values.size for dataset in problem.datasets)
    parameter_count = problem.initial_spectra.size + len(problem.pulls)
    shaped_exposure_size = sum(data.exposure.shaped.size for data in count_data)
    multiplication_count = sum(data.values.size * data.exposure.columns.shape[1] for data in count_data)
    toy_seconds = 3e-6 + 4e-9 * cell_count + 2.5e-10 * multiplication_count + 2e-10 * parameter_count**2
    startup_seconds = 0.5 + 5e-8 * shaped_exposure_size + 1e-11 * parameter_count**3
    memory_gib = 0.5 + 2e-7 * cell_count + 3e-8 * shaped_exposure_size + 8e-8 * parameter_count**2
    largest_term_size = max((data.values[0].size for data in count_data), default=cell_count)
    block_size = choose_block_size(largest_term_size, cell_count)
    if problem.options.method == "chi2":
        return CostEstimate(toy_seconds, startup_seconds, memory_gib, block_size)
    if problem.options.method == "mcmc":
        return CostEstimate(toy_seconds, startup_seconds, memory_gib, mcmc.DRAWS_PER_BLOCK)
    effective_epochs = 5 * schedule.epochs if schedule.batch_size else 6
    return CostEstimate(
        toy_seconds * (1 + effective_epochs / 8),
        (4.5 if schedule.takes_many_steps(problem) else 2.5) + startup_seconds,
        0.7 + 2 * memory_gib,
        schedule.choose_block_size(problem, block_size),
    )


@dataclass(frozen=True, eq=False)
class Solver:
    """The method that `problem.options` selects, initialized at the direct fit to the data."""

    problem: Problem
    schedule: Schedule
    linearization_spectra: Array  # [isotope, bin]
    minimum: Array  # [parameter]
    # Read from the run file, so that workers need not recompute them.
    stored_covariance: Array | None = None
    stored_excess_chi2: float | None = None

    @cached_property
    def likelihood(self) -> SpectrumLikelihood:
        return self.problem.build_likelihood(self.linearization_spectra)

    @cached_property
    def generating_likelihood(self) -> SpectrumLikelihood:
        """The likelihood with all pulls that fluctuate in toys, whether or not they are fitted."""
        if self.problem.options.profile:
            return self.likelihood
        return self.problem.build_likelihood(self.linearization_spectra, self.problem.thrown_pulls)

    @cached_property
    def fitter(self) -> NewtonFitter[SpectrumLikelihood]:
        return build_fitter(self.problem, self.likelihood, self.minimum, self.stored_covariance)

    @cached_property
    def excess_chi2(self) -> float:
        """The mean χ² increase from linearizing the systematics at the fitted instead of the true spectra.

        It is a few units at 1e8 events, so a few draws of the spectrum and pull errors are sufficient.
        """
        if self.stored_excess_chi2 is not None:
            return self.stored_excess_chi2
        likelihood, covariance = self.likelihood, self.fitter.covariance
        if not (likelihood.pulls and self.problem.options.changing_systematics):
            return 0.0
        rng = create_rng(0, StreamPurpose.START)
        signs = rng.choice([-1.0, 1.0], (EXCESS_CHI2_DRAW_COUNT, likelihood.parameter_count))
        errors = signs @ np.linalg.cholesky(covariance).T
        shifted_likelihood = self.problem.build_likelihood(
            self.linearization_spectra, spectra_offset=likelihood.extract_spectra(errors[0])
        )
        points = self.minimum + errors[1:]
        observed, expected = shifted_likelihood.compute_expected(points), likelihood.compute_expected(points)
        gradient = likelihood.compute_gradient(observed, expected)
        chi2_decrease = np.vecdot(gradient @ covariance, gradient)
        # With very few events, a draw can have negative counts. Its χ² is NaN, and it contributes 0.
        with np.errstate(invalid="ignore"):
            minimum_chi2 = likelihood.compute_chi2(observed, expected) - chi2_decrease
        return max(float(np.nan_to_num(minimum_chi2).mean()), 0.0)

    @cached_property
    def block_size(self) -> int:
        return estimate_cost(self.problem, self.schedule).block_size

    @cached_property
    def trainer(self) -> "Trainer":
        return self.build_trainer(self.block_size)

    @cached_property
    def toy_initial_parameters(self) -> Array:
        """The network's initial parameters for a toy. They affect the training time, but not the minimum."""
        return self._paper_initial_parameters if self.problem.options.small_batches else self.minimum

    def build_trainer(self, block_size: int) -> "Trainer":
        """Return a trainer of the network for blocks of `block_size` toys."""
        from nuctl.decomposition.network.training import Trainer  # imports TensorFlow

        use_xla = self.schedule.takes_many_steps(self.problem)
        return Trainer(self.fitter, self.schedule, block_size, use_xla=use_xla)

    def fit_data(self) -> Array:
        """Return the method's fit to the data. The network is initialized by the paper's Eq. 10."""
        if self.problem.options.method != "cnn":
            return self.minimum
        fit = self.trainer.fit_dataset(self.likelihood.observed, self._paper_initial_parameters)
        if not fit.converged[0]:
            message = "the network did not reach the minimum"
            largest_count = max(term.observed.max() for term in self.likelihood.terms)
            if largest_count > MAX_RESOLVED_COUNT:
                message += f": single precision cannot resolve {largest_count:.0e} counts in a bin"
            raise NuctlError(f'{message}; use `method="chi2"`')
        return fit.parameters[0].astype(float)

    def build_toy_generator(self, seed: int) -> ToyGenerator:
        """Return a generator of toys whose true parameters are `minimum`."""
        options = self.problem.options
        return ToyGenerator(
            self.likelihood,
            self.minimum,
            seed,
            generating_likelihood=self.generating_likelihood,
            fixed_priors=() if options.throw_priors else (SPECTRA_BLOCK,),
            # If the toys alone determine the covariance, a seed gives the same toys in every release.
            per_toy_rng=not options.exact_covariance,
        )

    def build_toy_ensemble(self, seed: int) -> ToyEnsemble[FitBatch]:
        """Return the ensemble of fitted toys, or of posterior draws if the method is mcmc."""
        if self.problem.options.method == "mcmc":
            return mcmc.PosteriorSampler(self.fitter, seed)
        return FittedToyEnsemble(self, self.build_toy_generator(seed))

    def fit_toys(self, observed: TermValues) -> FitBatch:
        """Fit one block of toys with the network or with Newton's method."""
        if self.problem.options.method != "cnn":
            return self.fitter.fit_batch(observed)
        if self.problem.options.small_batches:
            return self.trainer.fit_batch(observed, self.toy_initial_parameters)
        # The bands need the linear response in any case, and initializing with it saves one epoch.
        linear_response = self.fitter.compute_linear_response(observed)
        fits = self.trainer.fit_batch(observed, self.toy_initial_parameters + linear_response)
        return fits._replace(linear_response=linear_response)

    @property
    def _paper_initial_parameters(self) -> Array:
        return self.likelihood.pack_spectra(compute_paper_initial_spectra(self.problem))


@dataclass(frozen=True, eq=False)
class FittedToyEnsemble:
    """The `ToyEnsemble` from which bands are computed."""

    solver: Solver
    generator: ToyGenerator

    @property
    def block_size(self) -> int:
        return self.solver.block_size

    def compute_block(self, block_index: int) -> FitBatch:
        """Generate and fit the toys of block `block_index`. Return their spectra, without the pulls."""
        solver = self.solver
        fits = solver.fit_toys(self.generator.generate_toys(get_toy_indices(block_index, self.block_size)))
        spectra_slice, linear_response = solver.likelihood.block_slices[SPECTRA_BLOCK], None
        if solver.problem.options.exact_covariance and fits.linear_response is not None:
            linear_response = fits.linear_response[:, spectra_slice]
        return FitBatch(
            fits.parameters[:, spectra_slice], fits.chi2 + solver.excess_chi2, fits.converged, linear_response
        )
