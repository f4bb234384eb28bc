"""The posterior of Δm²32 at baselines where the counts resolve its oscillation.

Spectra that are free in each bin absorb any oscillation, so a wrong phase would be imprinted on them. A
preliminary fit, in which the spectrum is smooth, therefore gives the exact posterior of Δm²32 on a grid. The
transfers move to its mode, and their principal components under it replace the pulls of the prior.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from nuctl.arrays import Array
from nuctl.decomposition.problem import FitDataset, Problem
from nuctl.reactor.data.samples import Samples
from nuctl.reactor.systematics.effects import Effect
from nuctl.reactor.systematics.mixing import compute_relative_change, format_pull_name
from nuctl.reactor.systematics.time_shapes import CONSTANT
from nuctl.reactor.transfer import Transfer
from nuctl.spectra.binned_model import BinnedFluxModel
from nuctl.spectra.regularisation import compute_walk_steps

PARAMETER = "dm2_32_ev2"
PULL_GRID = np.linspace(-4, 4, 201)  # in standard deviations of the prior
MIN_COMPONENT_SIZE = 0.03  # in standard deviations of the counts
PASS_COUNT = 2  # the slopes of the other systematics depend on the phase, so they are updated once


class _SummedCounts:
    """The counts of one experiment summed over time, and their expectation on `PULL_GRID`."""

    def __init__(self, samples: Sequence[Samples], reference: BinnedFluxModel) -> None:
        self.transfer, self._edges_mev = samples[0].transfer, reference.edges_mev
        assert self.transfer.propagation
        self.propagation = self.transfer.propagation
        self._observed = sum(data.values.sum(axis=-1) for data in samples)
        exposure = sum(data.exposure.columns.sum(axis=-1) for data in samples)
        self._weights = self.transfer.compute_amplitudes(reference.spectra) * np.asarray(exposure)[:, None]
        # The change of the nominal transfer, as [pull, detector, bin, channel].
        self.changes = self.transfer.nominal * [
            compute_relative_change(self.propagation, PARAMETER, pull) for pull in PULL_GRID.tolist()
        ]
        # The square root gives Poisson counts a constant variance, which the factor makes 1.
        self.scores = 2 * np.sqrt(self._sum_channels(self.transfer.nominal + self.changes))

    def shift_transfer(self, pull_index: int) -> Transfer:
        """Return the transfer at `PULL_GRID[pull_index]`, without the effects of `PARAMETER`."""
        factor = 1 + PULL_GRID[pull_index] * self.propagation.uncertainties[PARAMETER]
        mixing = self.propagation.mixing.scale_values({PARAMETER: factor})
        return self.transfer.apply_mixing(mixing, without_pulls=[PARAMETER])

    def build_transfer(self, pull_index: int, components: Array) -> Transfer:
        """Return the transfer at `pull_index`, with an effect for each of `components`."""
        transfer = self.shift_transfer(pull_index)
        assert transfer.propagation
        slopes = np.tensordot(components, self.changes - self.changes[pull_index], 1)
        effects = [
            Effect(format_pull_name(PARAMETER, order), "", "oscillation", CONSTANT, slope)
            for order, slope in enumerate(slopes, start=1)
        ]
        propagation = replace(transfer.propagation, relative_errors=self.propagation.relative_errors)
        return replace(transfer, propagation=propagation).replace_effects([*transfer.effects, *effects])

    def compute_chi2(self, pull_index: int) -> Array:
        """Return χ² on `PULL_GRID`, profiled over a smooth spectrum and the systematics at `pull_index`."""
        transfer = self.shift_transfer(pull_index)
        steps = compute_walk_steps(self._edges_mev)
        walk = np.vstack([np.ones(len(steps) + 1), np.tri(len(steps) + 1, len(steps), -1).T * steps[:, None]])
        is_fission = np.arange(transfer.nominal.shape[2]) < transfer.fission_channel_count
        signal = self._sum_channels(transfer.nominal * is_fission)
        slopes = self._sum_channels(transfer.slopes[transfer.families == CONSTANT])
        design = np.vstack([np.tile(walk, len(self._weights)) * signal, slopes])
        design /= (self.scores[pull_index] / 2).clip(min=1e-6)
        residuals = 2 * np.sqrt(self._observed).ravel() - self.scores
        projections = design @ residuals.T
        fitted_pulls = np.linalg.solve(design @ design.T + np.eye(len(design)), projections)
        return np.vecdot(residuals, residuals) - np.vecdot(projections.T, fitted_pulls.T)

    def _sum_channels(self, transfer: Array) -> Array:
        """Return the counts [..., detector × bin] of `transfer` [..., detector, bin, channel]."""
        return np.vecdot(transfer, self._weights).reshape(*transfer.shape[:-3], self._weights[..., 0].size)


def fit_fast_oscillation(problem: Problem, log: Callable[[str], object] = lambda _: None) -> Problem:
    """Return `problem` with the posterior of Δm²32 in place of its prior, unless first order suffices."""
    datasets = [dataset for dataset in problem.datasets if _has_pull(dataset, order=1)]
    resolving_experiments = {dataset.experiment for dataset in datasets if _has_pull(dataset, order=2)}
    if not resolving_experiments:
        return problem
    counts_by_experiment = {
        name: _SummedCounts(
            [
                other.data
                for other in datasets
                if other.experiment == name and isinstance(other.data, Samples)
            ],
            reference,
        )
        for name, reference in {dataset.experiment: dataset.reference for dataset in datasets}.items()
    }
    resolving_counts = [counts_by_experiment[name] for name in sorted(resolving_experiments)]
    mode_index = len(PULL_GRID) // 2
    for _ in range(PASS_COUNT):
        chi2 = PULL_GRID**2 + sum(counts.compute_chi2(mode_index) for counts in resolving_counts)
        mode_index = int(chi2.argmin())
    # The convolution accounts for the spacing of the grid.
    posterior = np.convolve(np.exp((chi2.min() - chi2) / 2), [0.1, 0.8, 0.1], "same")
    posterior /= posterior.sum()
    components = _compute_components(list(counts_by_experiment.values()), posterior, mode_index)

    transfers = {
        name: counts.build_transfer(mode_index, components) for name, counts in counts_by_experiment.items()
    }
    propagation = resolving_counts[0].propagation
    prior_sigma_ev2 = propagation.mixing.dm2_32_ev2 * propagation.uncertainties[PARAMETER]
    value_ev2 = propagation.mixing.dm2_32_ev2 + PULL_GRID[mode_index] * prior_sigma_ev2
    sigma_ev2 = abs(prior_sigma_ev2) * np.sqrt(posterior @ (PULL_GRID - PULL_GRID[mode_index]) ** 2)
    log(f"with a smooth spectrum, the counts give {PARAMETER} = {value_ev2:.4g} ± {sigma_ev2:.2g}")
    return _replace_transfers(problem, lambda dataset, transfer: transfers.get(dataset.experiment, transfer))


def restore_prior(problem: Problem, dm2_32_ev2: float) -> Problem:
    """Undo `fit_fast_oscillation` for datasets whose prior is centred on `dm2_32_ev2`."""

    def restore_transfer(_: FitDataset, transfer: Transfer) -> Transfer:
        if not transfer.propagation:
            return transfer
        return transfer.apply_mixing(transfer.propagation.mixing.replace_values({PARAMETER: dm2_32_ev2}))

    return _replace_transfers(problem, restore_transfer)


def _has_pull(dataset: FitDataset, order: int) -> bool:
    if not (isinstance(samples := dataset.data, Samples) and samples.transfer.propagation):
        return False
    return (
        format_pull_name(PARAMETER, order)
        in samples.transfer.names[samples.transfer.sources == "oscillation"]
    )


def _compute_components(summed_counts: Sequence[_SummedCounts], posterior: Array, mode_index: int) -> Array:
    """Return the weights [component, pull] that turn changes on `PULL_GRID` into principal components."""
    scores, sqrt_posterior = np.hstack([counts.scores for counts in summed_counts]), np.sqrt(posterior)
    vectors, sizes, _ = np.linalg.svd((scores - scores[mode_index]) * sqrt_posterior[:, None], False)
    components = vectors.T[: max(np.count_nonzero(sizes > MIN_COMPONENT_SIZE), 1)] * sqrt_posterior
    # The sign of a singular vector depends on the machine.
    return components * np.where(components @ (PULL_GRID - PULL_GRID[mode_index]) < 0, -1, 1)[:, None]


def _replace_transfers(problem: Problem, convert: Callable[[FitDataset, Transfer], Transfer]) -> Problem:
    """Return `problem` with `convert` applied to the transfer of each dataset of counts."""
    datasets = [
        replace(dataset, data=replace(dataset.data, transfer=convert(dataset, dataset.data.transfer)))
        if isinstance(dataset.data, Samples)
        else dataset
        for dataset in problem.datasets
    ]
    return replace(problem, datasets=datasets)
