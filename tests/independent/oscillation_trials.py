"""Trials in which nuctl fits the mixing parameters of experiments from the independent generator."""

from typing import NamedTuple

import numpy as np
from independent_generator import IndependentGenerator
from trials import build_experiment, generate_dataset

import nuctl
from nuctl.reactor.oscillation_settings import UNCERTAIN_PARAMETERS

# The baselines in m and the protons of each detector, and the true values, which differ from the settings.
LAYOUTS = {
    "theta13": ({400: 3e30, 1700: 2e31}, {"sin2_2theta13": 0.1, "dm2_32_ev2": 2.7e-3}),
    "theta12": ({400: 3e30, 52_000: 3e33}, {"sin2_2theta12": 0.8, "dm2_21_ev2": 6.5e-5}),
    "sterile": ({20: 1e27, 30: 2e27, 45: 4e27}, {"sin2_2theta14": 0.1, "dm2_41_ev2": 0.7}),
}


class OscillationTrials(NamedTuple):
    """The first axis of each array is the trial, and the second the parameter."""

    pulls: np.ndarray
    is_covered: np.ndarray  # whether the interval Δχ² < 1 contains the truth
    p_values: np.ndarray


def run_oscillation_trials(layout, seeds, *, noiseless=False):
    """Generate one experiment per seed with all systematics thrown, and fit it with free spectra."""
    protons_by_baseline, true_values = LAYOUTS[layout]
    detectors = [
        {"name": f"at {baseline_m} m", "baselines_m": [baseline_m], "protons": protons}
        for baseline_m, protons in protons_by_baseline.items()
    ]
    errors = zip(UNCERTAIN_PARAMETERS, nuctl.Experiment().systematics.oscillation, strict=True)
    experiment = build_experiment(
        "short_baseline",
        detectors=detectors,
        backgrounds=[],
        oscillation={"density_g_cm3": 0},
        systematics={"oscillation": [error * (name not in true_values) for name, error in errors]},
    )
    true_settings = experiment.model_dump()
    true_settings["oscillation"] |= true_values
    generator, rows = IndependentGenerator(true_settings), []
    for seed in seeds:
        dataset, _ = generate_dataset(experiment, generator, seed, noiseless=noiseless)
        result = nuctl.oscillate(dataset, free=list(true_values), accept_bad_fit=True)
        pairs = [(result.parameters[name], truth) for name, truth in true_values.items()]
        pulls = [(estimate.value - truth) / estimate.sigma for estimate, truth in pairs]
        rows.append(
            (pulls, [estimate.lower < truth < estimate.upper for estimate, truth in pairs], result.p_value)
        )
    return OscillationTrials(*map(np.array, zip(*rows, strict=True)))
