"""The network reaches the same minimum as the direct fit."""

import numpy as np
import pytest

from nuctl.backend import keras
from nuctl.decomposition.counts_term import CountsTerm
from nuctl.decomposition.network.layers import Network
from nuctl.decomposition.network.schedule import Schedule, compute_paper_initial_spectra
from nuctl.decomposition.pretraining import tune_schedule
from nuctl.decomposition.run import Run
from nuctl.errors import NuctlError
from nuctl.reactor.experiment import Experiment

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("tensorflow")]


def test_keras_network_output_matches_likelihood_expectation(build_simulated_problem, example):
    problem, _ = build_simulated_problem(example("dayabay_like", sampling={"samples": 30, "sample_days": 30}))
    fitter = Run.from_problem(problem).solver.fitter
    likelihood = fitter.likelihood
    network = Network(likelihood, fitter.expansion_point, fitter.information, 2)
    assert isinstance(network, keras.Model)
    assert [weight.shape[0] for weight in network.trainable_weights] == [100, len(problem.pulls)]
    for weight in network.trainable_weights:
        weight.assign(np.random.default_rng(0).normal(size=weight.shape))
    exposures = [
        term.exposure.astype(np.float32) for term in likelihood.terms if isinstance(term, CountsTerm)
    ]
    expected = likelihood.compute_expected(network.compute_parameters().numpy().T.astype(float))
    for output, values in zip(network(exposures), expected, strict=True):
        assert output.numpy() == pytest.approx(values.swapaxes(0, 1), rel=1e-4, abs=1e-3)


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_training_recovers_noiseless_truth_from_perturbed_initial_spectra(
    build_simulated_problem, example, preset
):
    problem, truth = build_simulated_problem(example("bump"), noiseless=True, method="cnn", preset=preset)
    solver = Run.from_problem(problem).solver
    initial_spectra = compute_paper_initial_spectra(problem) * np.random.default_rng(0).uniform(
        0.5, 1.5, (solver.block_size, 4, 24)
    )
    observed = [
        np.repeat(values.astype(np.float32), solver.block_size, axis=0)
        for values in solver.likelihood.observed
    ]
    fits = solver.trainer.fit_batch(
        observed, np.array([solver.likelihood.pack_spectra(spectra) for spectra in initial_spectra])
    )
    assert fits.converged.all()
    assert abs(solver.likelihood.extract_spectra(fits.parameters) / truth.spectra - 1).max() < 1e-3


@pytest.mark.parametrize(("preset", "baseline_m"), [("default", 50), ("paper", 50), ("default", 500)])
def test_training_on_toys_reaches_exact_minimum(build_simulated_problem, preset, baseline_m):
    problem, truth = build_simulated_problem(
        Experiment(detectors=[{"baselines_m": [baseline_m]}]), method="cnn", preset=preset
    )
    solver = Run.from_problem(problem).solver
    observed = solver.build_toy_generator(0).generate_toys(range(solver.block_size))
    trained, exact = (
        solver.trainer.fit_batch(observed, solver.toy_initial_parameters),
        solver.fitter.fit_with_line_search(observed, 0.01),
    )
    assert trained.converged.all()
    assert (
        abs(solver.likelihood.extract_spectra(trained.parameters - exact.parameters)) / truth.spectra
    ).max() < 1e-3


@pytest.mark.parametrize("baseline_m", [50, 2000])  # without and with XLA
def test_trained_toy_does_not_depend_on_other_toys_of_the_process(build_simulated_problem, baseline_m):
    experiment = Experiment(detectors=[{"baselines_m": [baseline_m]}], binning={"bins": 12})
    problem, _ = build_simulated_problem(experiment, method="cnn")
    run = Run.from_problem(problem)
    assert run.solver.schedule.takes_many_steps(problem) == (baseline_m > 50)
    toy_count = run.solver.block_size + 3
    last_toys = run.compute_toys(range(toy_count - 3, toy_count))
    all_toys = run.compute_toys(range(toy_count))
    assert last_toys.converged.all()
    assert np.array_equal(last_toys.parameters, all_toys.parameters[-3:])
    assert np.array_equal(last_toys.chi2, all_toys.chi2[-3:])


def test_toys_converge_under_a_large_uncertain_background(build_simulated_problem, fit_bands):
    background = {"name": "cosmic", "events_per_day": [1e5], "rate_uncertainty": 0.02}
    experiment = Experiment(backgrounds=[background], reactors=[{"outage_days": 40}])
    assert fit_bands(*build_simulated_problem(experiment, method="cnn"), 64).quality.failed == 0


def test_too_short_schedule_raises(build_simulated_problem):
    problem, _ = build_simulated_problem(method="cnn", preset="paper")
    with pytest.raises(NuctlError, match="did not reach the minimum"):
        Run.from_problem(problem, Schedule(np.full(24, 0.5), halving_epochs=5, epochs=5, batch_size=4))


def test_pretraining_shortens_the_schedule_and_still_converges(build_simulated_problem):
    problem, _ = build_simulated_problem(method="cnn")
    tuning = tune_schedule(problem, seed=0)
    assert tuning.schedule.epochs < Schedule.build_default(problem).epochs
    assert tuning.matches_problem(problem) and not tuning.matches_problem(
        build_simulated_problem(preset="paper")[0]
    )
    assert abs(tuning.ratios[0] - 1).max() > 0.1
    assert max(tuning.start_deviation, tuning.noisy_deviation) < 1e-3


@pytest.mark.parametrize("method", ["cnn", "chi2"])
@pytest.mark.parametrize("example_name", ["dayabay_like", "tao_like", "bump"])
def test_noiseless_examples_recover_true_spectra(
    build_simulated_problem, fit_bands, example, example_name, method
):
    # The truth differs from the flux model, so that the initial point is not the minimum.
    experiment = example(example_name, truth=example("bump").truth.model_dump())
    problem, truth = build_simulated_problem(experiment, noiseless=True, method=method)
    for unfold in {False, experiment.response is not None}:
        spectra = fit_bands(problem, truth, 2, unfold=unfold).spectra
        assert abs(spectra.value / spectra.truth - 1).max() < 1e-3
