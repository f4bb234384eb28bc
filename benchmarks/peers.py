"""The fitters that nuctl's toys are timed against. Each is checked against nuctl's own minimum."""

import time

import numpy as np
from iminuit import Minuit

from nuctl.arrays import Array
from nuctl.decomposition.solver import Solver
from nuctl.threads import limit_blas_threads

MINUIT_TOY_COUNT = 100
JAX_BLOCK_SIZES = (16, 64, 256)
JAX_CELL_COUNT = 3e7  # the workload on which each block size is timed
KERAS_EPOCH_COUNT, PAPER_EPOCH_COUNT = 100, 2000  # all epochs cost the same
PRIOR_WEIGHTS = np.array([0, 0.15**-2, 0, 0.10**-2])  # inverse relative variances, by isotope


def fit_bin_with_minuit(design: Array, counts: Array, initial_steps: Array) -> Array:
    """Fit one bin's yields as ratios to the truth, from `design` [sample, isotope] and `counts` [sample]."""

    def compute_chi2(ratios: Array) -> float:
        expected = design @ ratios
        deviance = 2 * (expected.sum() - total_count - counts @ np.log(expected / counts))
        return deviance + PRIOR_WEIGHTS @ (ratios - 1) ** 2

    def compute_gradient(ratios: Array) -> Array:
        return 2 * ((1 - counts / (design @ ratios)) @ design + PRIOR_WEIGHTS * (ratios - 1))

    total_count, counts = counts.sum(), counts + 1e-30
    minuit = Minuit(compute_chi2, np.ones(design.shape[1]), grad=compute_gradient)
    minuit.errordef, minuit.errors, minuit.strategy = 1, initial_steps, 0
    return np.array(minuit.migrad().values)


@limit_blas_threads
def time_minuit(solver: Solver) -> float:
    """Return the CPU seconds per toy of bin-by-bin fits, without generation, storage or systematics."""
    term, spectra = solver.likelihood.terms[0], solver.linearization_spectra
    designs = np.einsum("ib,ib,it->bti", term.counts_per_fission[0], spectra, term.exposure[: len(spectra)])
    toys = np.random.default_rng(0).poisson(designs.sum(axis=2), (MINUIT_TOY_COUNT, *designs.shape[:2])) * 1.0
    information = designs.mT @ (designs / designs.sum(axis=2, keepdims=True)) + np.diag(PRIOR_WEIGHTS)
    initial_steps = np.diagonal(information, axis1=1, axis2=2) ** -0.5
    start_s = time.process_time()
    with np.errstate(invalid="ignore"):
        fits = [list(map(fit_bin_with_minuit, designs, toy, initial_steps, strict=True)) for toy in toys]
    seconds_per_toy = (time.process_time() - start_s) / MINUIT_TOY_COUNT
    ratios = np.array(fits)
    gradients = np.einsum("nbt,bti->nbi", 1 - toys / np.einsum("bti,nbi->nbt", designs, ratios), designs)
    gradients += PRIOR_WEIGHTS * (ratios - 1)
    chi2_above_minimum = np.einsum("nbi,bij,nbj->nb", gradients, np.linalg.inv(information), gradients)
    assert np.median(chi2_above_minimum) < 0.05, "the peer does not reach the minimum"
    return seconds_per_toy


def time_jax(solver: Solver) -> float:
    """Return the CPU seconds per toy of Newton's method on nuctl's likelihood, compiled and vectorised.

    It has the same advantages as nuctl: single precision, one precomputed inverse Hessian, the same
    tolerance, and counts generated from normals instead of by the much slower `jax.random.poisson`.
    """
    import jax
    import jax.numpy as jnp

    likelihood, fitter = solver.likelihood.float32, solver.fitter
    counts_term, *normal_terms = likelihood.terms
    initial_point, covariance, tolerance = (
        jnp.asarray(array, jnp.float32)
        for array in (fitter.expansion_point, fitter.covariance, fitter.tolerance)
    )
    bin_count, spectrum_size = len(counts_term.energy_basis), counts_term.spectrum_size
    constant_stop = spectrum_size + len(counts_term.constant_jacobian)

    def compute_expected(parameters: Array) -> list[Array]:
        term_parameters = parameters[counts_term.columns]
        spectra = term_parameters[:spectrum_size].reshape(-1, bin_count)
        fission_counts = (counts_term.counts_per_fission * spectra).reshape(-1, bin_count)
        transfer_shift = term_parameters[spectrum_size:constant_stop] @ counts_term.constant_jacobian
        transfer = jnp.vstack([fission_counts, counts_term.non_fission_counts])
        transfer += transfer_shift.reshape(-1, bin_count)
        amplitudes = term_parameters[constant_stop:] @ counts_term.mixing
        time_profiles = jnp.stack(
            [
                amplitudes[patterns] @ counts_term.time_basis[patterns]
                for patterns in counts_term.pattern_slices
            ]
        )
        counts = transfer.T @ counts_term.exposure + counts_term.energy_basis @ time_profiles
        return [counts, *(term.compute_expected(parameters[term.columns]) for term in normal_terms)]

    means = compute_expected(initial_point)

    def generate_toy(key: Array) -> list[Array]:
        keys = jax.random.split(key, len(means))
        count_noise, *noise = map(jax.random.normal, keys, [mean.shape for mean in means], strict=True)
        counts = jnp.floor(means[0] + jnp.sqrt(means[0]) * count_noise + 1 / 3 + count_noise**2 / 6)
        return [counts.clip(min=0), *map(jnp.add, means[1:], noise, strict=True)]

    def fit_toy(observed: list[Array]) -> tuple[Array, Array]:
        def apply_newton_step(state: tuple) -> tuple:
            point, _, iteration = state
            expected, apply_vjp = jax.vjp(compute_expected, point)
            count_residuals, *residuals = map(jnp.subtract, expected, observed, strict=True)
            variance = jnp.maximum(expected[0], counts_term.variance_floor)
            step = covariance @ apply_vjp([count_residuals / variance, *residuals])[0]
            return point - step, (abs(step) >= tolerance).any(), iteration + 1

        minimum, _, _ = jax.lax.while_loop(
            lambda state: state[1] & (state[2] < 40), apply_newton_step, (initial_point, True, 0)
        )
        counts, *expected = compute_expected(minimum)
        ratio = observed[0] / counts + 1e-30
        deviance = 2 * (counts * (ratio * jnp.log(ratio) - (ratio - 1))).sum()
        residuals = map(jnp.subtract, expected, observed[1:], strict=True)
        return minimum, deviance + sum((residual**2).sum() for residual in residuals)

    observed = solver.build_toy_generator(0).generate_toys(range(8))
    difference = jax.jit(jax.vmap(fit_toy))(observed)[0] - fitter.fit_batch(observed).parameters
    assert (abs(difference) / fitter.tolerance).max() < 5, "the peer solves another problem"
    compute_block, seconds_per_toy = jax.jit(jax.vmap(lambda key: fit_toy(generate_toy(key)))), []
    for generator in ("threefry2x32", "rbg"):
        for block_size in JAX_BLOCK_SIZES:
            call_count = max(round(JAX_CELL_COUNT / likelihood.value_count / block_size), 2)
            keys = [
                jax.random.split(jax.random.key(seed, impl=generator), block_size)
                for seed in range(call_count + 1)
            ]
            jax.block_until_ready(compute_block(keys.pop()))
            start_s = time.process_time()
            for key in keys:
                jax.block_until_ready(compute_block(key))
            seconds_per_toy.append((time.process_time() - start_s) / call_count / block_size)
    return min(seconds_per_toy)


def time_keras(solver: Solver) -> float:
    """Return the CPU seconds of the paper's schedule through Keras's `fit`, compiled, one epoch per call."""
    from nuctl.backend import keras

    term, centre = solver.likelihood.float32.terms[0], solver.problem.priors.value.astype(np.float32)
    inputs, counts = term.exposure[: len(centre)].T[:, None], term.observed.T
    transfer, batch_count = term.counts_per_fission[0, 0], -(-len(counts) // 4)
    weights = (PRIOR_WEIGHTS[:, None] / centre**2 / batch_count).astype(np.float32)
    convolution = keras.layers.Conv1D(
        centre.shape[1],
        1,
        use_bias=False,
        kernel_initializer=lambda shape, dtype: np.broadcast_to(centre.mean(axis=0), shape),
        kernel_regularizer=lambda kernel: keras.ops.sum(weights * (kernel - centre) ** 2),
    )
    network = keras.Sequential([keras.Input((1, len(centre))), convolution, keras.layers.Flatten()])
    network.compile(
        "adam",
        loss=lambda observed, output: keras.ops.sum(
            (observed - output * transfer) ** 2 / (output * transfer)
        ),
        jit_compile=True,
        steps_per_execution=batch_count,
    )
    network.fit(inputs, counts, batch_size=4, epochs=2, verbose=0)
    start_s = time.process_time()
    network.fit(inputs, counts, batch_size=4, epochs=KERAS_EPOCH_COUNT, verbose=0)
    return (time.process_time() - start_s) * PAPER_EPOCH_COUNT / KERAS_EPOCH_COUNT
