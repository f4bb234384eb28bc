import runpy
from types import SimpleNamespace

import numpy as np
import pytest

import nuctl
from nuctl.nuclear.decay_schemes import read_decay_schemes
from nuctl.nuclear.nuclides import find_target
from nuctl.summation.chains import solve_chains
from nuctl.summation.feeding import BetaFeeding
from nuctl.summation.libraries import read_libraries
from nuctl.yields.evaluation import NO_NETWORK
from nuctl.yields.inputs import Inputs, build_evaluation
from nuctl.yields.model.network import YieldNetwork
from nuctl.yields.model.physics import build_builtin_model
from nuctl.yields.model.prior import PretrainedNetwork
from nuctl.yields.results.posterior import Posterior


@pytest.fixture(scope="session")
def default_summation():
    return nuctl.sum_spectra()


@pytest.fixture(scope="session")
def yield_libraries():
    return read_libraries()


@pytest.fixture(scope="session")
def decay_chains(yield_libraries):
    states = np.concatenate([library.states for library in yield_libraries.values()])
    return solve_chains(read_decay_schemes(), states)


@pytest.fixture(scope="session")
def independent_yields(decay_chains, yield_libraries):
    """The independent yields at the lowest energy, as [isotope, state]."""
    return np.array(
        [
            decay_chains.build_selection_matrix(library.states) @ library.independent[0]
            for library in yield_libraries.values()
        ]
    )


@pytest.fixture(scope="session")
def beta_feeding(decay_chains):
    return BetaFeeding(decay_chains.decays)


@pytest.fixture(scope="session")
def comparisons(checkout):
    """The functions of benchmarks/summation.py, which compute the comparisons in the manual."""
    return SimpleNamespace(**runpy.run_path(checkout / "benchmarks/summation.py"))


@pytest.fixture(scope="session")
def posterior_path(checkout):
    return checkout / "tests/formats/released/1.0/yields/posterior.h5"


@pytest.fixture(scope="session")
def build_untrained_posterior():
    """A function that returns a posterior of two draws at the prior mean, for a target's name."""

    def build_posterior(target_name):
        target = find_target(target_name)
        network = YieldNetwork.from_preset(target, "default")
        weights, directions = np.zeros(network.weight_count), np.zeros((network.weight_count, 1))
        prior = PretrainedNetwork("default", network, build_builtin_model(target), weights, directions)
        evaluation = build_evaluation(prior, Inputs()).select_learner(NO_NETWORK, seed=0)
        draws = np.tile(evaluation.prior_mean_yields.reshape(len(evaluation.knots_mev), -1), (2, 1, 1))
        return Posterior(evaluation, evaluation.knots_mev, draws)

    return build_posterior
