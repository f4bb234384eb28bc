"""Fitting an evaluation: the Laplace approximation, the Markov chains and the convergence test."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, Unpack

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError, NuctlError
from nuctl.options import expand_options
from nuctl.options.yields import MAX_DRAWS, ChainOptions, YieldFitOptions
from nuctl.statistics.convergence import Convergence, compute_convergence
from nuctl.threads import limit_blas_threads
from nuctl.yields.evaluation import INFORMED, NO_NETWORK, UNINFORMED, Evaluation
from nuctl.yields.inference.chains import CHAINS_PER_GROUP, ChainSamples, run_chains
from nuctl.yields.inference.density import Hyperparameters
from nuctl.yields.inference.laplace import GaussianApproximation, fit_laplace_approximation
from nuctl.yields.inputs import parse_data_arguments
from nuctl.yields.model.energies import add_outer_knots
from nuctl.yields.model.functions import tabulate_yields
from nuctl.yields.pretraining import YieldPrior
from nuctl.yields.results.experiments import build_report_tables
from nuctl.yields.results.paper_checks import compute_cumulative_loss, compute_evaluated_loss
from nuctl.yields.results.posterior import FitReport, Posterior
from nuctl.yields.storage import MAX_STORED_DRAWS, get_model_settings

DEFAULT_CHAIN_COUNTS = {"default": 16, "paper": 8}
MAX_TOTAL_DRAW_COUNT = 20_000  # over all chains
MAX_ATTEMPTS = 3  # each attempt doubles the chain length
MIN_EFFECTIVE_SAMPLES = 200
MIN_MONITORED_YIELD = 1e-3
MONITORING_BATCH_SIZE = 64


class ApproximatedEvaluation(NamedTuple):
    """An evaluation with its Laplace approximation: the common input of all chains."""

    evaluation: Evaluation
    gaussian: GaussianApproximation
    scales: Hyperparameters
    losses: Array  # [step, 2]: against evaluated independent yields, and measured cumulative yields


@dataclass(frozen=True)
class ChainPlan:
    """The partition of the chains into indexed groups. Each attempt uses the next `group_count` indices."""

    chain_count: int
    draw_count: int
    seed: int

    @classmethod
    def from_options(cls, preset: str, options: ChainOptions) -> Self:
        """Build the plan from complete `options`. Raise InputError if they exceed MAX_TOTAL_DRAW_COUNT."""
        chain_count, draw_count = options["chains"], options["draws"]
        if chain_count is None:
            chain_count = min(DEFAULT_CHAIN_COUNTS[preset], MAX_TOTAL_DRAW_COUNT // draw_count)
        if draw_count > (max_draw_count := MAX_TOTAL_DRAW_COUNT // chain_count):
            raise InputError(
                f"`draws` is {draw_count}, but must be at most {max_draw_count} with `chains={chain_count}`"
            )
        return cls(chain_count, draw_count, options["seed"])

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        """Restore a plan from its stored `settings`."""
        return cls(settings["chains"], settings["draws"], settings["seed"])

    @property
    def settings(self) -> dict[str, Any]:
        """The fields by stored key. The keys are also the option names of `fit`."""
        return {"chains": self.chain_count, "draws": self.draw_count, "seed": self.seed}

    @property
    def group_count(self) -> int:
        """The number of groups per attempt: at least 2, so that two cores are used."""
        max_group_size = min(CHAINS_PER_GROUP, MAX_DRAWS // self.draw_count)
        return max(2, math.ceil(self.chain_count / max_group_size))

    def run_group(self, approximation: ApproximatedEvaluation, group_index: int) -> ChainSamples:
        """Run the chains of group `group_index`, thinned by 2 ** attempt."""
        attempt, index_in_attempt = divmod(group_index, self.group_count)
        return run_chains(
            approximation.evaluation.density.condition_on(approximation.scales),
            approximation.gaussian,
            preset=approximation.evaluation.pretrained.preset,
            seed=self.seed,
            group_index=group_index,
            chain_count=len(range(index_in_attempt, self.chain_count, self.group_count)),
            draw_count=self.draw_count,
            thinning=2**attempt,
        )


def get_learner(evaluation: Evaluation, *, uninformed: bool, without_network: bool) -> str:
    """Return the learner that the options select. Raise InputError if they conflict."""
    if without_network and (uninformed or evaluation.is_paper):
        raise InputError(
            '`without_network=True` cannot be combined with `uninformed=True` or `preset="paper"`, '
            "which need the network"
        )
    return UNINFORMED if uninformed else NO_NETWORK if without_network else INFORMED


def approximate_evaluation(evaluation: Evaluation, learner: str, seed: int) -> ApproximatedEvaluation:
    """Apply `learner` and fit the Laplace approximation, recording the losses at each step."""
    knots_mev, losses = evaluation.knots_mev, []

    def record_losses(yields: Array) -> None:
        losses.append(
            (compute_evaluated_loss(evaluation, yields), compute_cumulative_loss(evaluation, yields))
        )

    def record_training_step(weights: Array) -> None:
        nuclide_yields = replace(evaluation.pretrained, weights=weights).compute_yields(knots_mev)
        record_losses(evaluation.split_isomers(nuclide_yields))

    def record_optimizer_step(parameters: Array) -> None:
        weights = parameters[: density.weight_count].T
        record_losses(tabulate_yields(density.yield_function, weights, len(knots_mev))[0])

    variant = evaluation.select_learner(learner, seed=seed, on_step=record_training_step)
    density = variant.density
    gaussian, hyperparameters = fit_laplace_approximation(
        density, variant.point_weights, variant.is_measured, on_step=record_optimizer_step
    )
    return ApproximatedEvaluation(variant, gaussian, hyperparameters, np.array(losses))


def sample_until_converged(
    plan: ChainPlan,
    run_groups: Callable[[range], tuple[ApproximatedEvaluation, Sequence[ChainSamples]] | None],
    settings: dict[str, Any],
    log: Callable[[str], object] = lambda message: None,
) -> Posterior | None:
    """Run up to MAX_ATTEMPTS attempts, and return the posterior of the first that converges.

    `run_groups` runs a range of group indices. If it returns None (a detached or dry run), so does this
    function. The "paper" preset returns its first attempt, converged or not. Raise NuctlError if no attempt
    converges.
    """
    for attempt in range(MAX_ATTEMPTS):
        result = run_groups(range(attempt * plan.group_count, (attempt + 1) * plan.group_count))
        if result is None:
            return None
        approximation, groups = result
        samples = ChainSamples(*map(np.concatenate, zip(*groups, strict=True)))
        convergence, disagreement = _compute_chain_agreement(approximation.evaluation, samples.parameters)
        failures = convergence.describe_failures(
            min_effective_samples=MIN_EFFECTIVE_SAMPLES,
            divergent_fraction=samples.divergences.mean() / plan.draw_count / 2**attempt,
        )
        if failures:
            log(f"attempt {attempt + 1} did not converge: {failures}")
        if not failures or approximation.evaluation.is_paper:
            return _build_posterior(approximation, samples, convergence, disagreement, settings)
    suggested_draws = min(4 * plan.draw_count, MAX_DRAWS, MAX_TOTAL_DRAW_COUNT // plan.chain_count)
    raise NuctlError(
        f"the chains have not converged, so there is no posterior: {failures}; "
        f"run again with `draws={suggested_draws}` and `force=True`"
    )


def compute_monitored_yields(evaluation: Evaluation, parameters: Array) -> Array:
    """Compute the independent and cumulative yields above MIN_MONITORED_YIELD at every knot.

    `parameters` is [chain, draw, parameter], and the result is [chain, draw, yield].
    """
    density, knot_count = evaluation.density, len(evaluation.knots_mev)
    cumulative_matrix = evaluation.conversion.cumulative_matrix.astype(np.float32)

    def compute_all_yields(batch: Array) -> Array:
        independent = tabulate_yields(density.yield_function, batch[:, : density.weight_count], knot_count)
        independent = independent.reshape(len(batch) * knot_count, -1)
        return np.hstack([independent, (cumulative_matrix @ independent.T).T]).reshape(len(batch), -1)

    draws = parameters.reshape(-1, parameters.shape[2])
    subsample = draws[:: max(1, len(draws) // 100)]
    is_monitored = compute_all_yields(subsample).mean(axis=0) > MIN_MONITORED_YIELD
    yields = np.empty((len(draws), is_monitored.sum()), np.float32)
    for start in range(0, len(draws), MONITORING_BATCH_SIZE):
        rows = slice(start, start + MONITORING_BATCH_SIZE)
        yields[rows] = compute_all_yields(draws[rows])[:, is_monitored]
    return yields.reshape(*parameters.shape[:2], -1)


def _compute_chain_agreement(evaluation: Evaluation, parameters: Array) -> tuple[Convergence, float]:
    """Return the convergence diagnostics, and the median relative scatter of the chains' mean yields."""
    yields = compute_monitored_yields(evaluation, parameters)
    convergence, chain_means = compute_convergence(yields), yields.mean(axis=1)
    return convergence, float(np.median(chain_means.std(axis=0, ddof=1) / chain_means.mean(axis=0)))


def _build_posterior(
    approximation: ApproximatedEvaluation,
    samples: ChainSamples,
    convergence: Convergence,
    disagreement: float,
    settings: dict[str, Any],
) -> Posterior:
    """Thin `samples` to at most MAX_STORED_DRAWS, tabulate their yields and attach the fit report."""
    evaluation, parameters = approximation.evaluation, np.concatenate(samples.parameters)
    draw_indices = np.linspace(0, len(parameters) - 1, min(MAX_STORED_DRAWS, len(parameters))).astype(int)
    weights, offsets = np.split(parameters[draw_indices], [evaluation.density.weight_count], axis=1)
    energy_mev = add_outer_knots(evaluation.knots_mev)
    draws = tabulate_yields(evaluation.build_yield_function(energy_mev), weights, len(energy_mev))
    mean_yields = draws.mean(axis=0, dtype=float)[np.isin(energy_mev, evaluation.knots_mev)]
    report = FitReport(
        **build_report_tables(evaluation, approximation.scales, mean_yields, offsets),
        losses=approximation.losses,
        acceptance=samples.acceptance,
        divergences=samples.divergences,
        gradients=samples.gradients,
        r_hat=convergence.r_hat,
        effective_samples=convergence.effective_samples,
        disagreement=disagreement,
    )
    return Posterior(evaluation, energy_mev, draws, report, settings)


def build_fit_settings(
    prior: YieldPrior, evaluation: Evaluation, learner: str, constraint: float
) -> dict[str, Any]:
    """Build the stored settings that identify the target, preset, physics model and variant."""
    variant = learner + ("" if constraint else ", no constraint")
    model_names = prior.settings.get("model", [])
    return get_model_settings(evaluation.pretrained) | {"model": model_names, "variant": variant}


@expand_options
@limit_blas_threads
def fit(prior: YieldPrior, **options: Unpack[YieldFitOptions]) -> Posterior:
    """Sample the posterior of the yields in this process, without writing files.

    Args:
        prior: The result of `pretrain`, or of `nuctl.load` on a prior file.

    Returns:
        The posterior, with at most 1000 draws.

    Raises:
        InputError: If an argument or an input file is invalid.
        NuctlError: If the chains do not converge in three attempts.
    """
    evaluation, inputs = parse_data_arguments(prior, options)
    plan = ChainPlan.from_options(evaluation.pretrained.preset, options)
    learner = get_learner(
        evaluation, uninformed=options["uninformed"], without_network=options["without_network"]
    )
    approximation = approximate_evaluation(evaluation, learner, plan.seed)
    settings = (
        build_fit_settings(prior, evaluation, learner, inputs.constraint) | inputs.options | plan.settings
    )

    def run_groups(group_indices: range) -> tuple[ApproximatedEvaluation, list[ChainSamples]]:
        return approximation, [plan.run_group(approximation, index) for index in group_indices]

    posterior = sample_until_converged(plan, run_groups, settings)
    assert posterior  # run_groups never returns None
    return posterior
