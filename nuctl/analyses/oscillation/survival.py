"""The measured and the fitted survival probability against L/E."""

from typing import NamedTuple

import numpy as np

from nuctl.analyses.oscillation.fit import OscillationFit
from nuctl.arrays import Array
from nuctl.decomposition.problem import FitDataset
from nuctl.reactor.data.samples import Samples
from nuctl.reactor.forward import compute_counts
from nuctl.reactor.oscillation_settings import Oscillation

MAX_POINTS_PER_DATASET = 40
NO_MIXING = {"sin2_2theta12": 0.0, "sin2_2theta13": 0.0, "sin2_2theta14": 0.0}


class SurvivalPoints(NamedTuple):
    """Ratios to the prediction without oscillation, each [point]. The errors ignore correlations."""

    dataset_indices: Array
    l_over_e_m_per_mev: Array
    measured: Array
    sigma: Array
    fitted: Array


def compute_survival_points(fit: OscillationFit, mixings: list[Oscillation]) -> SurvivalPoints:
    """Return the points of each dataset with baselines, at the best fit, whose parameters are `mixings`."""
    data, likelihood = fit.model.data, fit.profile.model.build_likelihood(fit.best.theta)
    expected = likelihood.compute_expected(fit.best.parameters[None])
    points_by_dataset = {}
    for index, dataset in enumerate(fit.model.problem.datasets if fit.model.problem else ()):
        spectra = dataset.project_to_data_bins(fit.extract_spectra(fit.best))
        if isinstance(samples := dataset.data, Samples):
            terms = zip(likelihood.terms, expected, strict=True)
            counts = [values[0] for term, values in terms if term.dataset_index == index][
                : len(samples.values)
            ]
            points_by_dataset[index] = _compare_counts(samples, spectra, np.array(counts), mixings[index])
        elif samples.baselines:
            points_by_dataset[index] = _compare_rows(dataset, spectra, mixings[index])
    for index, segmented in enumerate(data.segmented, start=len(data.spectral_datasets)):
        points_by_dataset[index] = segmented.compute_survival_points(mixings[index])
    columns = [_merge_points(index, *points) for index, points in points_by_dataset.items()]
    return SurvivalPoints(*map(np.concatenate, zip(*columns, strict=True)))


def _compare_counts(
    samples: Samples, spectra: Array, expected: Array, mixing: Oscillation
) -> tuple[Array, ...]:
    """Return L/E, the measured ratio, its error and the fitted ratio for each detector and bin."""
    transfer, propagation = samples.transfer, samples.transfer.propagation
    assert propagation
    exposure = samples.exposure.columns.sum(axis=-1, keepdims=True)

    def compute_signal(survival: Array) -> Array:
        nominal = transfer.nominal * propagation.compute_ratio(survival) * (propagation.reactor_indices >= 0)
        return compute_counts(nominal.mT, spectra, exposure, reactor_count=transfer.reactor_count).ravel()

    e_over_l = propagation.energy_mev / propagation.baselines.distance_m[..., None]
    unoscillated, signal = map(compute_signal, (np.ones_like(e_over_l), propagation.compute_survival(mixing)))
    observed, expected = samples.values.sum(axis=-1).ravel(), expected.sum(axis=-1).ravel()
    is_used = (unoscillated > 0) & (expected > 0)
    columns = np.array([compute_signal(e_over_l), signal + observed - expected, abs(expected) ** 0.5, signal])
    mean_e_over_l, *ratios = columns[:, is_used] / unoscillated[is_used]
    return 1 / mean_e_over_l, *ratios


def _compare_rows(dataset: FitDataset, spectra: Array, mixing: Oscillation) -> tuple[Array, ...]:
    """Return L/E, the measured ratio, its error and the fitted ratio for each row of a table."""
    table, reference = dataset.data, dataset.reference
    assert not isinstance(table, Samples) and table.baselines
    expected, unoscillated = (
        np.tensordot(table.apply_mixing(values, reference).build_design_matrix(reference.edges_mev), spectra)
        for values in (mixing, mixing.replace_values(NO_MIXING))
    )
    scale = table.yields.sum() / expected.sum() if table.free_scale else 1
    sigma = np.sqrt(np.diag(table.compute_covariance(scale * expected)))
    folding, curve = reference.folding, reference.curves[0]
    energy_mev = (folding(curve * folding.energy_mev) / folding(curve))[table.bins]
    distance_m = table.baselines.distance_m
    baseline_m = 1 / np.average(1 / distance_m, axis=1, weights=distance_m**-2.0)
    return baseline_m / energy_mev, *np.array([table.yields, sigma, scale * expected]) / (
        scale * unoscillated
    )


def _merge_points(
    dataset_index: int, l_over_e: Array, measured: Array, sigma: Array, fitted: Array
) -> SurvivalPoints:
    """Sort the points by L/E. If there are too many, average them in equal intervals of log(L/E)."""
    groups = l_over_e.argsort().argsort()
    if len(groups) > 2 * MAX_POINTS_PER_DATASET:
        edges = np.geomspace(l_over_e.min(), l_over_e.max(), MAX_POINTS_PER_DATASET + 1)
        groups = np.unique(np.digitize(l_over_e, edges[1:-1]), return_inverse=True)[1]
    weights = np.bincount(groups, sigma**-2)
    l_over_e, measured, fitted = (
        np.bincount(groups, values / sigma**2) / weights for values in (l_over_e, measured, fitted)
    )
    return SurvivalPoints(np.full(len(weights), dataset_index), l_over_e, measured, weights**-0.5, fitted)
