"""Small datasets with a chosen p-value, and plain toys to compare with. Shared with the benchmarks."""

import numpy as np
from scipy import optimize, stats

import nuctl
from nuctl.inference.toys import ToyGenerator
from nuctl.options import get_options
from nuctl.workflows.analyses.hypothesis_toys import build_test, build_test_problem
from nuctl.workflows.options import HypothesesOptions

DENSE_PROTONS, SPARSE_PROTONS = 1e29, 1.5e25
PLAIN_BATCH_SIZE = 2000


def build_hypothesis_test(datasets, name, **options):
    defaults = {key: option.default for key, option in get_options(HypothesesOptions).items()}
    options = defaults | options | {"only": [name], "accept_bad_fit": True}
    return build_test(*build_test_problem(datasets, options), options)


def find_datasets(build_datasets, name, p_value, max_scale, **options):
    """Return `build_datasets(scale)`, at the scale of 239Pu for which `name` has the asymptotic `p_value`."""

    def compute_excess_distance(scale):
        (null,) = build_hypothesis_test(build_datasets(scale), name, **options).null_hypotheses
        distances = null.observed_distances
        return np.linalg.norm(distances) - stats.chi2.isf(p_value, len(distances)) ** 0.5

    return build_datasets(optimize.brentq(compute_excess_distance, 1, max_scale, xtol=1e-3))


def build_table_dataset(name, p_value, **options):
    """Return a table of yields against fuel, for which `name` has `p_value`."""
    f239 = np.linspace(0.1, 0.4, 8)
    fractions = {"f235": 0.925 - 1.19 * f239, "f238": 0.075 + 0 * f239, "f239": f239, "f241": 0.19 * f239}

    def build_dataset(scale):
        yields = np.array([6.69, 10.1, 4.36 * scale, 6.05]) @ list(fractions.values())
        return nuctl.import_table(fractions | {"yield": yields}, covariances=[1e-4 * np.eye(8) + 0.002])

    return find_datasets(build_dataset, name, p_value, 2.5, **options)


def simulate_count_datasets(name, p_value, protons):
    """Return the expected counts at a power and a research reactor, for which `name` has `p_value`."""
    reactors = [{"name": "power"}, {"name": "research", "fuel": "heu"}]
    no_error = {"correlated": 0, "uncorrelated": 0}
    time_dependent = ("fractions_with_burnup", "fractions_by_cycle", "efficiency_drift")

    def build_datasets(scale):
        experiments = (
            nuctl.Experiment(
                sampling={"samples": 8, "sample_days": 56},
                binning={"edges_mev": [2, 3.5, 4.5, 8]},
                reactors=[reactor],
                detectors=[{"name": reactor["name"], "protons": protons}],
                systematics=dict.fromkeys(time_dependent, no_error),
                truth={"scale": [1, 1, scale, 1]},
            )
            for reactor in reactors
        )
        return [nuctl.simulate(experiment, noiseless=True) for experiment in experiments]

    return find_datasets(build_datasets, name, p_value, 10)


def compute_plain_p_value(datasets, name, toy_count):
    """Return the p-value and its error from unweighted toys, drawn by the generator of the bands."""
    test, rng = build_hypothesis_test(datasets, name), np.random.default_rng(1)
    (null,), exceedance_count = test.null_hypotheses, 0
    generator = ToyGenerator(test.run.solver.likelihood, null.true_parameters, seed=1)
    for start in range(0, toy_count, PLAIN_BATCH_SIZE):
        observed = generator.generate_toys(range(start, min(start + PLAIN_BATCH_SIZE, toy_count)))
        model_normals = rng.standard_normal((len(observed[0]), len(null.projection)))
        delta_chi2 = test.compute_delta_chi2(null, [*observed, model_normals])
        assert np.isfinite(delta_chi2).all()
        exceedance_count += np.count_nonzero(delta_chi2 >= np.square(null.observed_distances).sum())
    return exceedance_count / toy_count, exceedance_count**0.5 / toy_count
