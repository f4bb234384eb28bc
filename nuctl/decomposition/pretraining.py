"""Pre-training: a search for the network's schedule on noiseless data, and its check on toys."""

from dataclasses import replace

import numpy as np

from nuctl.arrays import Array
from nuctl.decomposition.network.schedule import Schedule, compute_paper_initial_spectra
from nuctl.decomposition.network.training import Trainer
from nuctl.decomposition.network.tuning import Tuning, build_design_key
from nuctl.decomposition.problem import Problem
from nuctl.decomposition.solver import Solver
from nuctl.errors import NuctlError
from nuctl.statistics.streams import StreamPurpose, create_rng

RATE_FACTORS = np.array([0.4, 0.55, 0.7, 0.85, 1.0, 1.15, 1.3, 1.5])  # relative to the default rate
TRIALS_PER_RATE = 4
INITIAL_VARIATION = 0.5  # the largest relative perturbation of the initial spectra
TOLERANCE_FACTOR = 0.3  # a trial has converged within this fraction of the fit's tolerance
TRIAL_COUNT = 32
CHECKPOINT_COUNT = 40
MAX_FAILED_FRACTION = 0.05
# The paper observed convergence by 1500 epochs and trained for 2000.
EPOCH_MARGIN = 4 / 3


def tune_schedule(problem: Problem, seed: int) -> Tuning:
    """Choose each bin's learning rate and the number of epochs. Raise NuctlError if training fails.

    The truth is `problem.initial_spectra`, so the data determine only the scale of the counts.
    """
    truth, default_schedule = problem.initial_spectra, Schedule.build_default(problem)
    solver = Solver(problem, default_schedule, truth, np.pad(truth.ravel(), (0, len(problem.fitted_pulls))))
    trainer = solver.build_trainer(min(solver.block_size, TRIAL_COUNT))
    rng = create_rng(seed, StreamPurpose.START)
    tolerance = solver.likelihood.extract_spectra(solver.fitter.tolerance)
    checkpoints = np.unique(np.geomspace(1, default_schedule.epochs, CHECKPOINT_COUNT).round().astype(int))
    paper_spectra = compute_paper_initial_spectra(problem)

    def draw_initial_spectra(trial_count: int) -> Array:
        return paper_spectra * (1 + INITIAL_VARIATION * rng.uniform(-1, 1, (trial_count, *truth.shape)))

    def find_convergence_epochs(trajectory: Array) -> Array:
        """Return the epoch [trial, bin] from which all isotopes stay within tolerance, or infinity."""
        is_converged = (abs(trajectory - truth) < TOLERANCE_FACTOR * tolerance).all(axis=2)
        trailing_count = np.logical_and.accumulate(np.flip(is_converged, axis=0)).sum(axis=0)
        return np.append(checkpoints, np.inf)[len(checkpoints) - trailing_count]

    candidate_rates = RATE_FACTORS[:, None] * default_schedule.rates
    initial_spectra = np.tile(draw_initial_spectra(TRIALS_PER_RATE), (len(candidate_rates), 1, 1))
    trial_rates = candidate_rates.repeat(TRIALS_PER_RATE, axis=0)
    trial_epochs = find_convergence_epochs(
        _train_noiseless(trainer, initial_spectra, trial_rates, checkpoints)
    )
    candidate_epochs = trial_epochs.reshape(len(candidate_rates), TRIALS_PER_RATE, -1).max(axis=1)
    # Choose the fastest rate. Mini-batch noise grows with the rate, so there choose the lowest that suffices.
    epoch_budget = default_schedule.epochs / EPOCH_MARGIN if default_schedule.batch_size else 0
    epoch_limit = np.maximum(candidate_epochs.min(axis=0), epoch_budget)
    best_candidates = np.argmax(candidate_epochs <= epoch_limit, axis=0)
    rates = np.take_along_axis(candidate_rates, best_candidates[None], axis=0)[0]

    initial_spectra = np.concatenate([paper_spectra[None], draw_initial_spectra(TRIAL_COUNT - 1)])
    trajectory = _train_noiseless(trainer, initial_spectra, np.tile(rates, (TRIAL_COUNT, 1)), checkpoints)
    if not (abs(trajectory[-1] - truth) < tolerance).all():
        raise NuctlError(
            'no learning rate converged on noiseless data from every initialization; use `method="chi2"`'
        )
    epoch_count = default_schedule.epochs
    if not default_schedule.batch_size:
        epoch_count = int(np.ceil(min(EPOCH_MARGIN * find_convergence_epochs(trajectory).max(), epoch_count)))
    trainer.schedule = replace(default_schedule, rates=rates, epochs=epoch_count)
    return Tuning(
        schedule=trainer.schedule,
        edges_mev=problem.reference.edges_mev,
        epochs=checkpoints,
        ratios=trajectory / truth,
        noisy_deviation=_measure_toy_deviation(solver, trainer, seed),
        settings={"applies_to": build_design_key(problem)},
        seed=seed,
    )


def _train_noiseless(trainer: Trainer, initial_spectra: Array, rates: Array, checkpoints: Array) -> Array:
    """Train from each of `initial_spectra`, and return the spectra [checkpoint, trial, isotope, bin]."""
    likelihood, block_size, trial_count = trainer.likelihood, trainer.block_size, len(initial_spectra)
    true_parameters = trainer.fitter.expansion_point.astype(np.float32)
    observed = likelihood.compute_expected(np.tile(true_parameters, (block_size, 1)))
    initial_parameters = np.array([likelihood.pack_spectra(spectra) for spectra in initial_spectra])
    trajectories = []
    for start in range(0, trial_count, block_size):
        trial_indices = np.arange(start, start + block_size) % trial_count
        trajectory = trainer.iter_checkpoints(
            observed, initial_parameters[trial_indices], checkpoints.tolist(), rates=rates[trial_indices]
        )
        trajectories.append(np.stack(list(trajectory)))
    return likelihood.extract_spectra(np.concatenate(trajectories, axis=1)[:, :trial_count])


def _measure_toy_deviation(solver: Solver, trainer: Trainer, seed: int) -> float:
    """Return the largest relative difference between the network's and the exact minimum on toys.

    Noiseless data cannot reveal a schedule that is too short.
    """
    generator = solver.build_toy_generator(seed)
    block_deviations, failed_count = [], 0
    for start in range(0, TRIAL_COUNT, trainer.block_size):
        observed = generator.generate_toys(range(start, start + trainer.block_size))
        network_fits = trainer.fit_batch(observed, solver.toy_initial_parameters)
        exact_fits = solver.fitter.fit_batch(observed)
        failed_count += int((exact_fits.converged & ~network_fits.converged).sum())
        differences = solver.likelihood.extract_spectra(network_fits.parameters - exact_fits.parameters)
        both_converged = exact_fits.converged & network_fits.converged
        block_deviations.append(abs(differences[both_converged]) / solver.linearization_spectra)
    deviations = np.concatenate(block_deviations)
    if failed_count > MAX_FAILED_FRACTION * len(deviations) or not len(deviations):
        toy_count = len(block_deviations) * trainer.block_size
        raise NuctlError(
            f"the network converged on only {len(deviations)} of {toy_count} noisy toys; use wider bins, or "
            '`method="chi2"`'
        )
    return float(deviations.max())
