"""Trials in which nuctl imports and fits experiments from the independent generator."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from independent_generator import IndependentGenerator

import nuctl
from nuctl.formats.settings import read_settings
from nuctl.spectra.isotopes import MEASURED_ISOTOPE_INDICES, PU239, PU241, U235

EXAMPLES_DIRECTORY = Path(__file__).resolve().parents[2] / "examples"
YIELD_INDICES = [U235, PU239, PU241]


class TrialResults(NamedTuple):
    """The first axis of each array is the trial. The yields are those of YIELD_INDICES."""

    bin_coverage68: np.ndarray  # the fraction of 235U and 239Pu bins whose band contains the truth
    yield_coverage68: np.ndarray
    pulls: np.ndarray
    sigmas: np.ndarray
    truth_chi2: np.ndarray  # of the true spectra, per degree of freedom
    p_value: np.ndarray


def build_experiment(name, *, long_lived_products=False, **sections):
    """Return the example `name`, or the default experiment for "paper", with `sections` replaced."""
    experiment = nuctl.Experiment()
    if name != "paper":
        experiment = read_settings(EXAMPLES_DIRECTORY / f"{name}.toml", nuctl.Experiment)
    corrections = {"non_equilibrium": long_lived_products, "spent_fuel": long_lived_products}
    return nuctl.Experiment(**experiment.model_dump() | {"corrections": corrections} | sections)


def generate_dataset(experiment, generator, seed, **options):
    """Return one experiment of `generator` as an imported dataset, and its true spectra."""
    history, livetime, counts, true_spectra = generator.generate_experiment(seed, **options)
    return nuctl.import_counts(experiment, history, counts, livetime=livetime), true_spectra


def run_trials(experiment, seeds, *, toy_count=32, **generator_options):
    """Generate and fit one experiment per seed, and compare each fit with its truth."""
    generator, rows = IndependentGenerator(experiment.model_dump(), **generator_options), []
    for seed in seeds:
        dataset, true_spectra = generate_dataset(experiment, generator, seed)
        bands = nuctl.decompose(dataset, method="chi2", toys=toy_count, seed=seed, accept_bad_fit=True)
        spectra, yields, true_yields = bands.spectra, bands.yields, true_spectra @ np.diff(bands.edges_mev)
        residuals = (spectra.value - true_spectra).ravel()
        is_bin_covered = (spectra.band68[0] < true_spectra) & (true_spectra < spectra.band68[1])
        is_yield_covered = (yields.band68[0] < true_yields) & (true_yields < yields.band68[1])
        rows.append(
            (
                is_bin_covered[MEASURED_ISOTOPE_INDICES].mean(),
                is_yield_covered[YIELD_INDICES],
                ((yields.value - true_yields) / yields.sigma)[YIELD_INDICES],
                yields.sigma[YIELD_INDICES],
                residuals @ np.linalg.solve(spectra.covariance, residuals) / residuals.size,
                bands.quality.p_asymptotic,
            )
        )
    return TrialResults(*map(np.array, zip(*rows, strict=True)))


def build_regularised_layouts():
    """Return the experiments of each regularised fit by name. All have a response."""
    sampling = {"samples": 52, "sample_days": 28}
    near = build_experiment(
        "paper", sampling=sampling, binning={"low_mev": 1, "high_mev": 7, "bins": 24}, response={}
    )
    small = build_experiment(
        "paper",
        sampling=sampling,
        binning={"low_mev": 1.2, "high_mev": 7.2, "bins": 15},
        response={"resolution": [0, 0.05, 0]},
        detectors=[{"protons": 1e29}],
    )
    small_near = nuctl.Experiment(**near.model_dump() | {"detectors": [{"protons": 1e29}]})
    return {
        "joint": [small_near, small],
        "unfolded": [small_near],
        "unfolded, large": [near],
        "unfolded, tao_like": [build_experiment("tao_like")],
    }


def run_regularised_trials(experiments, seeds):
    """Return the fractions [trial, quantity] of the 235U and 239Pu bins that cover the truth.

    The quantities are the 68% band against the smeared truth, and the 1σ error of a prediction for the
    example `tao_like` against its unsmeared truth.
    """
    generators = [IndependentGenerator(experiment.model_dump()) for experiment in experiments]
    target = build_experiment("tao_like", sampling={"samples": 2})
    target_dataset, target_generator = nuctl.simulate(target), IndependentGenerator(target.model_dump())
    target_response = target_generator.compute_response() / np.diff(target_generator.edges_mev)[:, None]
    reference = nuctl.simulate(experiments[0], samples=range(2)).reference
    edges_mev, rows = reference.neutrino_edges_mev, []
    # The priors of a single dataset are independent between its prompt bins, which may be narrower.
    shape_error_scale = np.sqrt((len(edges_mev) - 1) / reference.model.bins)
    for seed in seeds:
        curves, true_spectra = generators[0].draw_true_curves(seed, edges_mev, shape_error_scale)
        datasets = [
            generate_dataset(experiment, generator, len(experiments) * seed + index, true_curves=curves)[0]
            for index, (experiment, generator) in enumerate(zip(experiments, generators, strict=True))
        ]
        bands = nuctl.decompose(datasets, method="chi2", toys=32, seed=seed, unfold=True, accept_bad_fit=True)
        smeared_truth = (bands.smearing @ true_spectra.ravel()).reshape(true_spectra.shape)
        is_covered = (bands.spectra.band68[0] < smeared_truth) & (smeared_truth < bands.spectra.band68[1])
        predicted = nuctl.predict(bands, target_dataset).spectra
        is_prediction_covered = abs(predicted.value - curves @ target_response.T) < predicted.sigma
        rows.append([mask[MEASURED_ISOTOPE_INDICES].mean() for mask in (is_covered, is_prediction_covered)])
    return np.array(rows)
