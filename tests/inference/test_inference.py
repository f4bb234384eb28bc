"""The inference package on linear normal models, which have closed-form solutions."""

import numpy as np
import pytest

from nuctl.inference.likelihood import (
    MAX_UNBLOCKED_SIZE,
    Likelihood,
    invert_information,
    marginalize_information,
)
from nuctl.inference.mcmc import PosteriorSampler
from nuctl.inference.newton import NewtonFitter, UndeterminedParameterError, compute_newton_step
from nuctl.inference.parameters import NormalPrior, ParameterBlock, ParameterLayout
from nuctl.inference.terms import NormalTerm
from nuctl.inference.toys import ToyGenerator, compute_toys, get_toy_indices

# Two free parameters, followed by three of which the first and the last have a correlated prior.
PRIOR_COLUMNS = [2, 4]
PRIOR_MEAN = np.array([1.0, -2.0])
PRIOR_COVARIANCE = np.array([[0.04, 0.03], [0.03, 0.09]])


class IndexEnsemble:
    """A ToyEnsemble whose result is each toy's index. It records the blocks that it computes."""

    block_size = 4

    def __init__(self):
        self.computed_blocks = []

    def compute_block(self, block_index):
        self.computed_blocks.append(block_index)
        return np.array(get_toy_indices(block_index, self.block_size))


@pytest.fixture(scope="module")
def likelihood():
    rng = np.random.default_rng(0)
    whitening = np.linalg.inv(np.linalg.cholesky(PRIOR_COVARIANCE))
    prior = NormalPrior("calibration", PRIOR_MEAN, whitening, np.array([0, 2]))
    layout = ParameterLayout((ParameterBlock("signal", (2,)), ParameterBlock("nuisances", (3,), prior)))
    data_term = NormalTerm("data", np.arange(5), rng.normal(size=(12, 5)), rng.normal(size=12), 0)
    return Likelihood([data_term, *layout.build_prior_terms()], layout)


@pytest.fixture(scope="module")
def exact_posterior(likelihood):
    """Return the mean and the covariance by generalized least squares."""
    design, observed = likelihood.terms[0].design, likelihood.terms[0].observed
    selection, prior_precision = np.eye(5)[PRIOR_COLUMNS], np.linalg.inv(PRIOR_COVARIANCE)
    covariance = np.linalg.inv(design.T @ design + selection.T @ prior_precision @ selection)
    return covariance @ (design.T @ observed + selection.T @ prior_precision @ PRIOR_MEAN), covariance


def test_layout_packs_and_extracts_blocks_by_name():
    layout = ParameterLayout((ParameterBlock("matrix", (2, 3)), ParameterBlock("empty", (0,))))
    layout = layout.append_block(ParameterBlock("vector", (2,)))
    parameters = layout.pack_blocks(vector=np.array([7.0, 8.0]))
    assert parameters.tolist() == [0, 0, 0, 0, 0, 0, 7, 8]
    assert layout.extract_block("matrix", np.arange(16).reshape(2, 8))[1].tolist() == [
        [8, 9, 10],
        [11, 12, 13],
    ]
    with pytest.raises(ValueError, match="block names must be unique"):
        layout.append_block(ParameterBlock("matrix", (1,)))


def test_newton_fit_matches_generalized_least_squares(likelihood, exact_posterior):
    mean, covariance = exact_posterior
    fitter = NewtonFitter(likelihood, np.zeros(5))
    assert fitter.fit_with_line_search(likelihood.observed).parameters[0] == pytest.approx(mean)
    assert fitter.covariance == pytest.approx(covariance)
    assert compute_newton_step(likelihood, np.ones(5)).displacement == pytest.approx(mean - 1)
    marginal_information = marginalize_information(fitter.information, likelihood.block_slices["signal"])
    assert marginal_information == pytest.approx(np.linalg.inv(covariance[:2, :2]))


def test_undetermined_parameter_is_reported_with_block_and_index():
    layout = ParameterLayout((ParameterBlock("signal", (2, 2), scale=np.ones((2, 2))),))
    term = NormalTerm("data", np.arange(4), np.diag([1.0, 1, 0, 1]), np.zeros(4), 0)
    with pytest.raises(UndeterminedParameterError, match=r"signal\[1, 0\]"):
        NewtonFitter(Likelihood([term], layout), np.zeros(4))


def test_toy_fits_scatter_with_posterior_covariance(likelihood, exact_posterior):
    mean, covariance = exact_posterior
    toy_count = 20_000
    observed = ToyGenerator(likelihood, mean, seed=1).generate_toys(range(toy_count))
    fits = NewtonFitter(likelihood, mean).fit_batch(observed)
    pulls = np.linalg.solve(np.linalg.cholesky(covariance), (fits.parameters - mean).T)
    assert fits.converged.all()
    assert pulls @ pulls.T / toy_count == pytest.approx(np.eye(5), abs=4 * np.sqrt(2 / toy_count))


def test_fixed_prior_does_not_fluctuate(likelihood):
    generator = ToyGenerator(likelihood, np.ones(5), seed=1, fixed_priors=["nuisances"])
    data_values, prior_values = generator.generate_toys(range(2))
    assert (data_values[0] != data_values[1]).all()
    assert (prior_values[0] == prior_values[1]).all()


def test_mcmc_draws_match_exact_posterior(likelihood, exact_posterior):
    mean, covariance = exact_posterior
    draws = compute_toys(PosteriorSampler(NewtonFitter(likelihood, mean), seed=0), range(4000)).parameters
    pulls = np.linalg.solve(np.linalg.cholesky(covariance), (draws - mean).T)
    assert pulls @ pulls.T / len(draws) == pytest.approx(np.eye(5), abs=0.15)


@pytest.mark.parametrize(
    ("toy_indices", "expected_blocks"), [(range(4), [0]), (range(5, 6), [1]), (range(3, 9), [0, 1, 2])]
)
def test_compute_toys_evaluates_only_overlapping_blocks(toy_indices, expected_blocks):
    ensemble = IndexEnsemble()
    assert compute_toys(ensemble, toy_indices).tolist() == list(toy_indices)
    assert ensemble.computed_blocks == expected_blocks


@pytest.mark.parametrize("smallest_eigenvalue", [1e-6, -1e-6])
def test_large_information_matrix_is_inverted_at_any_scale(smallest_eigenvalue):
    size, rng = 2 * MAX_UNBLOCKED_SIZE + 51, np.random.default_rng(0)
    eigenvectors, scales = np.linalg.qr(rng.standard_normal((size, size)))[0], np.geomspace(1e-9, 1e9, size)
    eigenvalues = np.append(smallest_eigenvalue, np.geomspace(1e-5, 1, size - 1))
    covariance = invert_information(eigenvectors * eigenvalues @ eigenvectors.T * np.outer(scales, scales))
    expected = eigenvectors / eigenvalues @ eigenvectors.T
    np.testing.assert_allclose(
        covariance * np.outer(scales, scales), expected, atol=1e-8 * abs(expected).max()
    )
    assert np.array_equal(covariance, covariance.T)
