"""Importance-sampled p-values of `hypotheses`, against plain toys and against their scatter over seeds.

    python benchmarks/tails.py [PLAIN_TOYS [SEEDS]]

The defaults are ten million plain toys and 200 seeds for each case.
"""

import sys
from dataclasses import replace

import numpy as np
from measure import EXAMPLES

from nuctl.analyses.hypotheses import HypothesisTest

sys.path.insert(0, str(EXAMPLES.parent / "tests/analyses"))
import rare_tails

# The protons, the hypothesis, and asymptotic p-values for which the true ones are near 1e-4 and 1e-9.
CASES = {
    "dense, 1 dof": (rare_tails.DENSE_PROTONS, "deficit-U235", 1e-4, 1e-9),
    "sparse, 2 dof": (rare_tails.SPARSE_PROTONS, "deficit-none", 2e-4, 5e-10),
}


def print_weighted_p_values(datasets: list, name: str, seed_count: int) -> None:
    """Print the result of seed 0, and the pulls of all seeds about their mean."""
    run, rows = rare_tails.build_hypothesis_test(datasets, name).run, []
    for seed in range(seed_count):
        test = HypothesisTest(replace(run, seed=seed))
        rows += test.build_result([test.compute_toys(range(test.default_toy_count))]).to_rows()
    print(
        "  χ² tail {p_asymptotic:.3g}; {toys} weighted toys {p_value:.3g} ± {p_error:.2g}".format(**rows[0])
    )
    p_values, errors = (np.array([row[key] for row in rows]) for key in ("p_value", "p_error"))
    pulls = (p_values - p_values.mean()) / errors
    print(
        f"  {seed_count} seeds: mean {p_values.mean():.4g}, largest error {(errors / p_values).max():.1%}; "
        f"pulls have width {pulls.std(ddof=1):.2f}, and {np.mean(abs(pulls) < 1):.0%} are below 1"
    )


def main(plain_toy_count: int = 10_000_000, seed_count: int = 200) -> None:
    for label, (protons, name, moderate_p_value, rare_p_value) in CASES.items():
        datasets = rare_tails.simulate_count_datasets(name, moderate_p_value, protons)
        print(f"{label}: {datasets[0].counts.mean():.1f} counts a cell")
        print_weighted_p_values(datasets, name, max(seed_count // 10, 2))
        p_value, error = rare_tails.compute_plain_p_value(datasets, name, plain_toy_count)
        print(f"  {plain_toy_count:,} plain toys {p_value:.3g} ± {error:.2g}", flush=True)
        datasets = rare_tails.simulate_count_datasets(name, rare_p_value, protons)
        print_weighted_p_values(datasets, name, seed_count)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
