"""Time and memory of a yield evaluation, and its sampler beside NumPyro's stock NUTS on the same posterior.

    python benchmarks/yields_speed.py DATA

DATA holds gef/gef2016_U235.csv, evaluated/jendl5_U235.endf.gz, decay/jendl5_branches.csv and
exfor/u235_measured.csv. The commands use two cores. Then each sampler has one core, and NUTS a fixed time.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
from measure import measure_command

from nuctl.statistics.convergence import compute_diagnostics
from nuctl.workflows.yields.fitting import ChainGroups
from nuctl.yields.evaluation import INFORMED
from nuctl.yields.fitting import approximate_evaluation, compute_monitored_yields


def time_commands(data, directory):
    inputs = ["--evaluated", data / "evaluated/jendl5_U235.endf.gz", "--cores", 2]
    inputs += ["--decay", data / "decay/jendl5_branches.csv", "--measured", data / "exfor/u235_measured.csv"]
    print("| Command | Time, and memory of its largest process |\n|---|---|")
    for arguments in (
        ["pretrain", "--model", data / "gef/gef2016_U235.csv", "-o", "prior.h5"],
        ["fit", "prior.h5", *inputs, "-o", "posterior.h5"],
        ["predict", "posterior.h5", "--energy", 3, 8, "--csv", "yields.csv"],
    ):
        print(f"| `yields {arguments[0]}` | {measure_command(directory, 'yields', *arguments)} |", flush=True)


def print_sampler_row(name, evaluation, parameters, gradients, sampling_s, total_s):
    """Print a table row for `parameters` [chain, draw, parameter], then the rates for the parent process."""
    r_hat, samples = compute_diagnostics(compute_monitored_yields(evaluation, parameters))
    rates = [samples.min() / sampling_s, np.median(samples) / sampling_s, samples.min() / total_s]
    chains, draws = parameters.shape[:2]
    row = f"| {name}, {chains} × {draws} draws | {gradients:.0f} | {r_hat.max():.2f} | {samples.min():.0f} |"
    print(row, *(f"{rate:.3g} |" for rate in rates))
    print(*rates)


def time_nuctl_sampler(run_directory):
    start_s = time.perf_counter()
    stored = ChainGroups.read_run_directory(run_directory)
    schedule = stored.plan
    approximation = approximate_evaluation(stored.approximation.evaluation, INFORMED, schedule.seed)
    sampling_start_s = time.perf_counter()
    groups = [schedule.run_group(approximation, group) for group in range(schedule.group_count)]
    end_s = time.perf_counter()
    # Its time for sampling includes its warm-up, which that of NUTS does not.
    parameters = np.concatenate([group.parameters for group in groups])
    gradients = np.mean([group.gradients.mean() for group in groups]) / schedule.draw_count
    print_sampler_row(
        "nuctl", approximation.evaluation, parameters, gradients, end_s - sampling_start_s, end_s - start_s
    )


def build_jax_log_density(conditioned):
    """Return nuctl's log density, rebuilt in JAX from its matrices as a NumPyro user would write it."""
    import jax
    import jax.numpy as jnp

    density = conditioned.density
    model, symmetry = density.yield_function, density.yield_function._symmetry

    def multiply_sparse(matrix, values):
        entries = matrix.tocoo()
        terms = entries.data.astype(np.float32) * values[entries.col]
        return jax.ops.segment_sum(terms, entries.row, matrix.shape[0], indices_are_sorted=True)

    def compute_log_density(parameters):
        (corrected_count, network_size), size = model._network_jacobian.shape, density.weight_count
        logs = multiply_sparse(
            model._expansion.matrix, multiply_sparse(model._basis.matrix, parameters[network_size:size])
        )
        logs = (
            (logs + model._log_mean[:, 0])
            .at[:corrected_count]
            .add(model._network_jacobian @ parameters[:network_size])
        )
        masses, fractions, isomers = jnp.split(jnp.exp(logs), [model._mass_sums.shape[0], corrected_count])
        value = fractions * (masses / multiply_sparse(model._mass_sums, fractions))[model._mass_indices]
        elements = multiply_sparse(symmetry.element_sums, value)
        imbalance = multiply_sparse(symmetry.pair_differences, jnp.log(elements))
        factor = jnp.exp(multiply_sparse(symmetry._pair_differences_transpose, imbalance) / -2)
        factor *= 2 / multiply_sparse(symmetry._energy_sums, factor * elements)[symmetry._energy_indices]
        yields = (value * factor[symmetry._element_indices])[model._nuclide_indices]
        yields = yields.at[model._isomer_rows].multiply(
            isomers / multiply_sparse(model._sibling_sums, isomers), unique_indices=True
        )
        predicted = multiply_sparse(
            density.observation_operator.ratio.matrix,
            jnp.log(multiply_sparse(density.observation_operator.sums.matrix, yields)),
        )
        residual = (
            density.error_model.observed
            - predicted
            - multiply_sparse(density.offset_design.matrix, parameters[size:])
        )
        squared = residual**2 * conditioned.precision[:, 0]
        costs = jnp.where(density.error_model.is_hyperbolic, jnp.sqrt(1 + 2 * squared) - 1, squared / 2)
        constraint_residuals = imbalance / model._tolerance[:, 0]
        return (
            -conditioned.weight[:, 0] @ costs
            - (
                parameters**2 @ conditioned.prior_precision[:, 0]
                + constraint_residuals @ constraint_residuals
            )
            / 2
        )

    return compute_log_density


def time_nuts(run_directory, warmup, seconds):
    import jax
    from numpyro.infer import NUTS

    approximation = ChainGroups.read_run_directory(run_directory).approximation
    conditioned, gaussian = (
        approximation.evaluation.density.condition_on(approximation.scales),
        approximation.gaussian,
    )
    log_density = jax.jit(build_jax_log_density(conditioned))
    positions = gaussian.transform(np.random.default_rng(0).standard_normal((len(gaussian.centre), 3)))
    np.testing.assert_allclose(
        [log_density(position) for position in positions.T], conditioned(positions)[0], atol=0.2
    )

    # Its priors are standard normal, it is given the learned scales, and it starts inside the posterior.
    start_s = time.perf_counter()
    kernel = NUTS(potential_fn=lambda position: -log_density(position * gaussian.sd))
    state = kernel.init(jax.random.key(0), warmup, jax.numpy.asarray(positions[:, 0] / gaussian.sd), (), {})
    step = jax.jit(lambda state: kernel.sample(state, (), {}))
    for _ in range(warmup):
        state = jax.block_until_ready(step(state))
    draws, gradients, sampling_start_s = [], 0, time.perf_counter()
    while time.perf_counter() - sampling_start_s < seconds or len(draws) < 10:
        state = step(state)
        draws.append(np.asarray(state.z) * gaussian.sd)
        gradients += int(state.num_steps)
    end_s = time.perf_counter()
    print_sampler_row(
        "NumPyro's NUTS",
        approximation.evaluation,
        np.array([draws]),
        gradients / len(draws),
        end_s - sampling_start_s,
        end_s - start_s,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seconds", type=float, default=300, help="for NUTS to sample, after its warm-up")
    parser.add_argument("--warmup", type=int, default=120, help="draws in which NUTS adapts")
    parser.add_argument(
        "--sampler", choices=["nuctl", "nuts"], help="run only this; DATA is a .chains directory"
    )
    arguments = parser.parse_args()
    if arguments.sampler:
        return (
            time_nuctl_sampler(arguments.data)
            if arguments.sampler == "nuctl"
            else time_nuts(arguments.data, arguments.warmup, arguments.seconds)
        )
    with TemporaryDirectory() as directory:
        time_commands(arguments.data.resolve(), Path(directory))
        sampler_command = [sys.executable, __file__, f"{directory}/posterior.h5.chains"]
        sampler_command += [f"--seconds={arguments.seconds}", f"--warmup={arguments.warmup}", "--sampler"]
        samplers = [
            subprocess.Popen(
                [*sampler_command, name],
                preexec_fn=lambda core=core: os.sched_setaffinity(0, {core}),
                stdout=subprocess.PIPE,
                text=True,
            )
            for name, core in zip(("nuctl", "nuts"), sorted(os.sched_getaffinity(0)) * 2, strict=False)
        ]
        rows, rates = zip(*(sampler.communicate()[0].splitlines() for sampler in samplers), strict=True)
    titles = (
        "Sampler",
        "Gradients a draw",
        "R-hat",
        "Effective samples of the worst yield",
        "Of those, a second",
    )
    print(
        "\n|",
        *(f"{title} |" for title in titles),
        "Of the median yield | Worst, with set-up and warm-up |",
    )
    print("|---" * 7 + "|", *rows, sep="\n")
    print("| Ratio | | | |", *(f"{ratio:.0f}× |" for ratio in np.divide(*np.loadtxt(rates))))
    return 0


if __name__ == "__main__":
    sys.exit(main())
