import numpy as np
import pytest
from scipy.stats import ortho_group

from nuctl.statistics.adaptation import estimate_metric, sample_adapted_chains
from nuctl.statistics.convergence import compute_convergence


def test_standard_normal_keeps_unit_metric_with_fewer_draws_than_dimensions():
    positions = np.random.default_rng(0).standard_normal((10, 40))
    assert estimate_metric(positions, -positions).root == pytest.approx(np.eye(40), abs=1e-9)


def test_pilot_runs_make_an_elongated_normal_converge():
    widths, rotation = np.array([30, 8, 0.2, *[1] * 17]), ortho_group.rvs(20, random_state=0)
    mean = widths @ rotation

    def compute_log_density(position):
        pulls = (position - mean) @ rotation.T / widths
        return -(pulls**2).sum(axis=1) / 2, -pulls / widths @ rotation

    def run_sampler(pilot_draw_counts):
        rng = np.random.default_rng(1)
        options = {"warmup_count": 40, "draw_count": 300, "max_quarter_turns": 6}
        start = rng.standard_normal((4, len(widths)))
        return sample_adapted_chains(
            compute_log_density, start, rng, pilot_draw_counts=pilot_draw_counts, **options
        ).positions

    adapted, unadapted = run_sampler([45, 90]), run_sampler([])
    assert compute_convergence(unadapted).r_hat > 1.1
    assert compute_convergence(adapted).r_hat < 1.05
    pulls = (np.concatenate(adapted) - mean) @ rotation.T / widths
    assert pulls.mean(axis=0) == pytest.approx(0, abs=0.25)
    assert pulls.std(axis=0) == pytest.approx(1, abs=0.15)
