"""The error of the delayed neutrons from the emission probabilities."""

from dataclasses import replace

import numpy as np
import pytest

from nuctl.nuclear.decay_graph import DecayGraph
from nuctl.nuclear.neutron_emission import SHARED_EMISSION_SIGMA, UNSTATED_EMISSION_SIGMA

SE88, BR88, KR87, KR88, I137, XE136, XE137 = 340880, 350880, 360870, 360880, 531370, 541360, 541370


def test_delayed_neutron_sigma_matches_sampled_emission_probabilities():
    """Br-88 has a stated error, and I-137 has none."""
    graph = DecayGraph(
        "",
        parent=np.array([SE88, BR88, BR88, I137, I137]),
        daughter=np.array([BR88, KR88, KR87, XE137, XE136]),
        fraction=np.array([1, 0.9, 0.1, 0.98, 0.02]),
        fraction_sigma=np.array([0, 0.02, 0.02, 0, 0]),
    )
    states, independent = np.array([SE88, BR88, I137]), np.array([[0.01, 0.02, 0.03], [0, 0, 0.05]])
    rng, probability = np.random.default_rng(0), graph.fraction[[2, 4]]
    samples = rng.normal(probability, [0.02, UNSTATED_EMISSION_SIGMA * 0.02], (20_000, 2))
    samples += probability * rng.normal(0, SHARED_EMISSION_SIGMA, (20_000, 1))
    expected = (samples @ np.array([[0.03, 0], [0.03, 0.05]])).std(axis=0)
    conversion = graph.build_conversion(states)
    assert graph.compute_delayed_neutron_sigma(conversion, independent) == pytest.approx(expected, rel=0.02)
    without_errors = replace(graph, fraction_sigma=0.0)
    assert without_errors.compute_delayed_neutron_sigma(conversion, independent[0]) > 2 * expected[0]
