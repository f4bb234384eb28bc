"""Updating a run with new_dataset samples."""

import shutil

import numpy as np
import pytest

from nuctl import api
from nuctl.decomposition.storage import read_run

# With this cycle no two samples have the same fuel, so pooling them is not exact.
UNALIGNED_CYCLES = api.Experiment(reactors=[{"cycle_days": 500.3, "outage_days": 30}])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experiment", "profile"), [(api.Experiment(), True), (UNALIGNED_CYCLES, False), (UNALIGNED_CYCLES, True)]
)
def test_nine_updates_match_one_fit(tmp_path, experiment, profile):
    previous_run, cell_counts, toy_count = None, [], 200
    for cycle in range(9):
        new_dataset = api.simulate(
            experiment, tmp_path / "new.h5", seed=4, samples=range(73 * cycle, 73 * cycle + 73)
        )
        options = {"update": previous_run} if previous_run else {"method": "chi2", "profile": profile}
        run = api.decompose(
            new_dataset, tmp_path / f"run{cycle}", toys=toy_count if cycle == 8 else 2, **options
        )
        new_dataset.unlink()
        if previous_run:
            shutil.rmtree(previous_run)
        previous_run = run
        cell_counts.append(read_run(run).problem.datasets[0].data.values.size)
    combined_run = api.decompose(
        api.simulate(experiment, tmp_path / "all.h5", seed=4),
        tmp_path / "all",
        toys=toy_count,
        method="chi2",
        profile=profile,
    )
    online, offline = api.load(previous_run).spectra, api.load(combined_run).spectra
    errors = [np.sqrt((spectra.budget**2).sum(axis=0)) for spectra in (online, offline)]
    assert abs((online.value - offline.value) / errors[1]).max() < 0.05
    assert errors[0] == pytest.approx(errors[1], rel=0.05)
    assert online.sigma == pytest.approx(offline.sigma, rel=0.05)
    assert cell_counts[4] == cell_counts[8]


def test_update_rejects_overlap_other_experiment_and_same_directory(tmp_path):
    run = api.decompose(
        api.simulate(None, tmp_path / "a.h5", samples=range(100)), tmp_path / "run", toys=2, method="chi2"
    )
    overlapping_dataset = api.simulate(None, tmp_path / "b.h5", samples=range(99, 200))
    with pytest.raises(api.InputError, match="already contains its samples from day 693 to day 700"):
        api.decompose(overlapping_dataset, tmp_path / "next", update=run)
    other_experiment = api.simulate(
        api.Experiment(detectors=[{"baselines_m": [51]}]), tmp_path / "c.h5", samples=range(100, 200)
    )
    with pytest.raises(api.InputError, match=r"another experiment \(experiment.detectors\[1\].baselines_m"):
        api.decompose(other_experiment, tmp_path / "next", update=run)
    with pytest.raises(api.InputError, match="new directory"):
        api.decompose(other_experiment, run, update=run, force=True)
    assert not (tmp_path / "next").exists()
