"""The fit to the data beside iminuit, and MCMC beside emcee, on one core. About a minute."""

import time

import emcee
import numpy as np
from iminuit import Minuit

import nuctl
from nuctl.decomposition.data_fit import fit_data
from nuctl.decomposition.options import ResolvedFitOptions
from nuctl.decomposition.problem import Problem
from nuctl.decomposition.problem_builder import build_problem
from nuctl.inference import mcmc
from nuctl.inference.newton import NewtonFitter
from nuctl.statistics.convergence import compute_diagnostics
from nuctl.threads import limit_blas_threads

WALKER_COUNT, STEP_COUNT = 384, 800


def build_data_fitter(problem: Problem) -> NewtonFitter:
    _, likelihood, minimum = fit_data(problem)
    return NewtonFitter(likelihood, minimum)


def compare_with_minuit(problem: Problem) -> None:
    """Time the minimum and the covariance. iminuit gets nuctl's final χ², its gradient and its errors."""
    start_s = time.process_time()
    fit = build_data_fitter(problem)
    nuctl_s, errors, likelihood = (
        time.process_time() - start_s,
        np.sqrt(np.diag(fit.covariance)),
        fit.likelihood,
    )

    start_s = time.process_time()
    minuit = Minuit(
        lambda parameters: likelihood.compute_chi2(
            likelihood.observed, likelihood.compute_expected(parameters[None])
        )[0],
        likelihood.pack_spectra(problem.initial_spectra),
        grad=lambda parameters: (
            2
            * likelihood.compute_gradient(likelihood.observed, likelihood.compute_expected(parameters[None]))[
                0
            ]
        ),
    )
    minuit.errordef, minuit.errors, minuit.tol = 1, errors, 0.01
    minuit.migrad(ncall=10**6)
    migrad_s = time.process_time() - start_s
    minuit.hesse()
    minuit_s = time.process_time() - start_s
    distance = abs((minuit.values - fit.expansion_point) / errors).max()
    print(f"{len(errors)} parameters: {nuctl_s:.3f} s; iminuit {minuit_s:.2f} s: {minuit_s / nuctl_s:.0f}×")
    print(f"  Migrad alone: {migrad_s:.2f} s: {migrad_s / nuctl_s:.0f}×; minima {distance:.3f} σ apart")


def compare_with_emcee(problem: Problem) -> None:
    """Compare effective samples per second.

    emcee gets nuctl's coordinates and starts in the posterior. Its chains are shorter than their
    autocorrelation time, which is therefore underestimated. Both favour emcee.
    """
    start_s = time.process_time()
    sampler = mcmc.PosteriorSampler(build_data_fitter(problem), seed=0)
    draws = np.concatenate([sampler.compute_block(block).parameters for block in range(4)])
    seconds = time.process_time() - start_s
    nuctl_rate, likelihood = (
        compute_diagnostics(mcmc.split_chains(draws))[1].min() / seconds,
        sampler.likelihood,
    )

    def compute_log_density(positions: np.ndarray) -> np.ndarray:
        blocks = np.split(
            sampler.mode + positions.astype(np.float32) @ sampler.cholesky_factor.T, len(positions) // 16
        )
        return (
            -np.concatenate(
                [
                    likelihood.compute_chi2(likelihood.observed, likelihood.compute_expected(parameters))
                    for parameters in blocks
                ]
            )
            / 2
        )

    initial_positions = np.random.default_rng(0).standard_normal((WALKER_COUNT, len(sampler.mode)))
    ensemble, start_s = (
        emcee.EnsembleSampler(*initial_positions.shape, compute_log_density, vectorize=True),
        time.process_time(),
    )
    ensemble.run_mcmc(initial_positions, STEP_COUNT)
    seconds = time.process_time() - start_s
    emcee_rate = WALKER_COUNT * STEP_COUNT / ensemble.get_autocorr_time(tol=0).max() / seconds
    print(
        f"mcmc: {nuctl_rate:.0f} effective samples a second; "
        f"emcee at most {emcee_rate:.1f}: {nuctl_rate / emcee_rate:.0f}×"
    )


if __name__ == "__main__":
    for benchmark in (compare_with_minuit, compare_with_emcee):
        limit_blas_threads(benchmark)(build_problem([nuctl.simulate()], ResolvedFitOptions(method="chi2")))
