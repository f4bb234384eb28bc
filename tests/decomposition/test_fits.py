"""The direct fit: agreement with iminuit, convergence of toys, and the effect of priors."""

import numpy as np
import pytest
from iminuit import Minuit
from scipy.special import kl_div, xlogy

from nuctl.arrays import VALUES_PER_CHUNK
from nuctl.decomposition.data_fit import fit_data
from nuctl.decomposition.run import Run
from nuctl.inference.parameters import ParameterBlock
from nuctl.reactor.experiment import Experiment

SMALL_EXPERIMENT = {"sampling": {"samples": 73, "sample_days": 14}, "binning": {"bins": 3}}


def fit_with_minuit(problem, linearization_spectra):
    """Minimize the manual's χ² with iminuit, with the pulls linearized at `linearization_spectra`."""
    model, samples = problem.reference.spectra, problem.datasets[0].data
    is_paper_preset = problem.options.preset == "paper"
    rate_error = 0 if is_paper_preset else 0.1
    prior_covariances = {
        index: np.diag((shape_error * model[index]) ** 2)
        + rate_error**2 * np.outer(model[index], model[index])
        for index, shape_error in ((1, 0.15), (3, 0.10))
    }
    counts, compute_counts = samples.values.ravel(), samples.model.compute_expected_counts
    derivatives = [compute_counts(unit_spectra.reshape(model.shape)) for unit_spectra in np.eye(model.size)]
    derivatives += [
        compute_counts(linearization_spectra, {pull.name: 1}) - compute_counts(linearization_spectra)
        for pull in problem.fitted_pulls
    ]
    design = np.reshape(derivatives, (len(derivatives), -1))

    def compute_chi2(parameters):
        deviations, pulls = parameters[: model.size].reshape(model.shape) - model, parameters[model.size :]
        expected = parameters @ design
        if is_paper_preset:
            cell_chi2 = (counts - expected) ** 2 / expected
        else:
            cell_chi2 = 2 * (expected - counts + xlogy(counts, counts / expected))
        prior_chi2 = sum(
            deviations[index] @ np.linalg.solve(covariance, deviations[index])
            for index, covariance in prior_covariances.items()
        )
        return cell_chi2.sum() + prior_chi2 + pulls @ pulls

    minuit = Minuit(compute_chi2, np.pad(model.ravel(), (0, len(design) - model.size)))
    minuit.errordef, minuit.tol, minuit.errors = 1, 1e-3, 0.01
    assert minuit.migrad(ncall=200_000).hesse().valid
    return minuit


@pytest.mark.parametrize("options", [{}, {"preset": "paper"}, {"profile": False}])
def test_direct_fit_agrees_with_iminuit(build_simulated_problem, options):
    problem, _ = build_simulated_problem(
        Experiment(**SMALL_EXPERIMENT, detectors=[{"baselines_m": [150]}]), seed=2, **options
    )
    fit = Run.from_problem(problem).fit
    minuit = fit_with_minuit(problem, problem.get_linearization_spectra(fit.linearization_spectra))
    errors = np.sqrt(np.diag(fit.covariance))
    assert abs((fit.parameters - minuit.values) / errors).max() < 0.01
    assert abs((fit.parameters[:12] - fit.linearization_spectra.ravel()) / errors[:12]).max() < 0.02
    assert fit.chi2 == pytest.approx(minuit.fval, abs=1e-3)
    assert errors == pytest.approx(np.array(minuit.errors), rel=0.02)


@pytest.mark.parametrize("baseline_m", [50, 500, 1500])
@pytest.mark.parametrize("profile", [False, True])
def test_toys_in_single_precision_reach_the_minimum(build_simulated_problem, baseline_m, profile):
    solver = Run.from_problem(
        build_simulated_problem(Experiment(detectors=[{"baselines_m": [baseline_m]}]), profile=profile)[0]
    ).solver
    observed, fitter = solver.build_toy_generator(0).generate_toys(range(16)), solver.fitter
    single_precision, exact = (
        fitter.fit_batch(observed),
        fitter.fit_with_line_search(observed, tolerance_factor=0.01),
    )
    assert single_precision.converged.all()
    assert (abs(single_precision.parameters - exact.parameters) < fitter.tolerance).all()
    assert single_precision.chi2 == pytest.approx(exact.chi2, abs=0.05)


@pytest.mark.slow
def test_toys_converge_with_many_detectors(build_simulated_problem, example):
    problem, _ = build_simulated_problem(example("dayabay_like"), group_by="fuel", groups=60)
    assert Run.from_problem(problem).compute_toys(range(6)).converged.all()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["chi2", "cnn"])
def test_sparse_data_give_unbiased_fit(build_simulated_problem, fit_bands, method):
    # 94 events a day in bins of 100 keV, so that most samples of the last bins are empty.
    experiment = Experiment(binning={"bins": 60}, detectors=[{"baselines_m": [660]}])
    bands = fit_bands(
        *build_simulated_problem(experiment, seed=1, method=method), 400 if method == "chi2" else 100
    )
    assert bands.overview.counts.sum() / (657 * 7) == pytest.approx(94, rel=0.1)
    assert bands.quality.failed == 0
    assert abs(bands.spectra.bias / bands.spectra.sigma).max() < 0.1
    assert bands.quality.verdict == "good"


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_fit_of_2000_events_emits_no_warning(build_simulated_problem, fit_bands):
    detector = {"baselines_m": [50], "protons": 2e26}
    experiment = Experiment(sampling={"samples": 73}, binning={"bins": 6}, detectors=[detector])
    assert fit_bands(*build_simulated_problem(experiment, seed=5), 50).quality.failed == 0


def test_reactor_off_data_constrain_large_background(build_simulated_problem, fit_bands):
    background = {"name": "cosmic", "events_per_day": [17_000], "rate_uncertainty": 0.1}
    experiment = Experiment(backgrounds=[background], reactors=[{"outage_days": 40}])
    profiled, fixed = (
        fit_bands(*build_simulated_problem(experiment, profile=profile), 32) for profile in (True, False)
    )
    assert profiled.yields["U235"].sigma < 0.17
    assert fixed.yields["U235"].sigma > 0.3
    for bands in (profiled, fixed):  # the outages add no outlier to the fuel groups
        assert (bands.overview.f239 > 0.1).all()
    assert abs((profiled.overview.measured - profiled.overview.fitted) / profiled.overview.error).max() < 3.5


def test_pearson_is_biased_at_low_counts_and_the_deviance_is_not(build_simulated_problem, fit_bands):
    experiment = Experiment(
        detectors=[{"baselines_m": [500]}], binning={"low_mev": 7.5, "high_mev": 8, "bins": 2}
    )
    biases = {}
    for preset in ("default", "paper"):
        yields = fit_bands(*build_simulated_problem(experiment, noiseless=True, preset=preset), 2000).yields
        biases[preset] = (yields.bias / yields.bias_error)[[0, 2]]
    assert abs(biases["default"]).max() < 3.5
    assert biases["paper"].min() > 10


def test_prior_separates_the_isotopes_of_a_constant_fuel(build_simulated_problem):
    constant_fuel = {"reactors": [{"cycle_days": 7}]}
    assert build_simulated_problem(Experiment(**constant_fuel))[0].is_total_only
    problem, truth = build_simulated_problem(Experiment(**constant_fuel, priors={"U235": {}}), noiseless=True)
    assert not problem.is_total_only
    assert fit_data(problem)[2][:96] == pytest.approx(truth.spectra.ravel(), rel=1e-6)


def test_measurement_prior_combines_by_inverse_variance(build_simulated_problem, tmp_path):
    def fit_second_bin(**sections):
        problem, _ = build_simulated_problem(
            Experiment(**SMALL_EXPERIMENT, **sections), noiseless=True, profile=False
        )
        fit = Run.from_problem(problem).fit
        return fit.parameters[1], fit.covariance[1, 1]

    value, variance = fit_second_bin()
    (tmp_path / "u235.csv").write_text(f"e_low_mev,e_high_mev,value,sigma\n4,6,{value + 0.02},0.01\n")
    combined_value, combined_variance = fit_second_bin(
        priors={"U235": {"measurement": tmp_path / "u235.csv"}}
    )
    assert 1 / combined_variance == pytest.approx(1 / variance + 1 / 0.01**2, rel=1e-3)
    assert combined_value - value == pytest.approx(0.02 * combined_variance / 0.01**2, rel=1e-3)


def test_appended_block_has_consistent_gradient_and_information(build_simulated_problem):
    problem, _ = build_simulated_problem(Experiment(**SMALL_EXPERIMENT))
    base, rng = problem.build_likelihood(problem.initial_spectra), np.random.default_rng(0)
    counts = base.terms[0].observed
    block = ParameterBlock("amplitudes", (2, counts.shape[1]))
    likelihood = base.append_block(block, [counts * rng.uniform(0, 0.1, (2, *counts.shape))])
    point = likelihood.layout.pack_blocks(
        spectra=problem.initial_spectra, amplitudes=rng.uniform(0, 1, block.shape)
    )
    expected = likelihood.compute_expected(point[None])
    # The model is linear, so unit steps give its exact Jacobian.
    stepped = likelihood.compute_expected(point + np.eye(len(point)))
    jacobian = np.hstack(
        [(values - centre).reshape(len(point), -1) for values, centre in zip(stepped, expected, strict=True)]
    )
    variance = np.append(expected[0], np.ones(jacobian.shape[1] - counts.size))
    residuals = np.concatenate(expected, axis=None) - np.concatenate(likelihood.observed, axis=None)
    assert likelihood.compute_information(point) == pytest.approx(jacobian / variance @ jacobian.T, abs=1e-4)
    assert likelihood.compute_gradient(likelihood.observed, expected)[0] == pytest.approx(
        jacobian @ (residuals / variance), abs=1e-4
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 2e-4)])
def test_chunked_evaluation_matches_formula(build_simulated_problem, dtype, tolerance):
    """The toys span several chunks, with empty cells and with expected counts below the variance floor."""
    problem, _ = build_simulated_problem(Experiment(**SMALL_EXPERIMENT))
    likelihood, rng = problem.build_likelihood(problem.initial_spectra), np.random.default_rng(0)
    term = likelihood.terms[0]
    toy_count = 5 * VALUES_PER_CHUNK // (2 * term.observed.size)
    points = likelihood.pack_spectra(problem.initial_spectra) * np.linspace(-0.1, 2, toy_count)[:, None]
    points[:, problem.initial_spectra.size :] = rng.standard_normal((toy_count, len(likelihood.pulls)))
    points = points[:, term.columns]
    counts = rng.poisson(term.observed * rng.integers(0, 2, (toy_count, *term.observed.shape)))
    expected = term.compute_expected(points)
    variance = np.maximum(expected, term.variance_floor)
    summands = 2 * kl_div(counts, variance) + ((expected - counts) ** 2 - (variance - counts) ** 2) / variance
    jacobian = term.compute_expected(np.eye(points.shape[1])) - term.compute_expected(0 * points[:1])
    expected_gradient = np.einsum("nbs,cbs->nc", (expected - counts) / variance, jacobian)

    chi2, gradient = term.astype(dtype).compute_chi2_and_gradient(counts.astype(dtype), points.astype(dtype))
    assert chi2 == pytest.approx(summands.sum(axis=(1, 2)), rel=tolerance)
    assert (abs(gradient - expected_gradient) <= tolerance * abs(expected_gradient).max(axis=0)).all()
