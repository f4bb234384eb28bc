"""Beta-delayed neutrons: their evaluated number, and the errors of their emission probabilities.

The sizes come from the differences between ENDF/B-VIII.1 and JEFF-4.0, which
`benchmarks/summation.py calibration` measures.
"""

import csv
from importlib.resources import files

import numpy as np

from nuctl.arrays import Array

UNSTATED_EMISSION_SIGMA = 0.5  # relative; a probability without a stated error is usually a model's
SHARED_EMISSION_SIGMA = 0.06  # relative, and fully correlated between all precursors


def complete_emission_sigma(probability: Array, stated_sigma: Array) -> Array:
    """Return the uncorrelated absolute error of each emission `probability`, also if `stated_sigma` is 0."""
    return np.where(
        stated_sigma > 0, np.minimum(stated_sigma, probability), UNSTATED_EMISSION_SIGMA * probability
    )


def read_evaluated_delayed_neutrons(target_name: str, energy_mev: float) -> float:
    """Return the delayed neutrons per fission of `neutrons.csv`, or NaN for a target or energy it lacks.

    Unlike `read_neutron_multiplicities`, this does not import pandas, which would slow every summation.
    """
    lines = (files(__package__) / "neutrons.csv").read_text().splitlines()
    rows = csv.DictReader(line for line in lines if not line.startswith("#"))
    points = [(row["energy_MeV"], row["delayed"]) for row in rows if row["target"] == target_name]
    if not points:
        return np.nan
    table_mev, delayed_neutrons = np.array(points, float).T
    return float(np.interp(energy_mev, table_mev, delayed_neutrons, right=np.nan))
