"""Tests of which isotope has the rate deficit and which has the 5 MeV bump.

Each hypothesis constrains the sizes of an effect in 235U and 239Pu to a line or a point. Δχ² is the Wald
statistic: the squared distance from that constraint, in the combined errors of the fit and the flux model.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from nuctl.analyses.hypotheses_result import HYPOTHESIS_NAMES, TESTED_ISOTOPES, Hypotheses, build_carrier_mask
from nuctl.arrays import Array
from nuctl.decomposition.analysis import compute_bump_weights
from nuctl.decomposition.problem import Problem
from nuctl.decomposition.problem_builder import MINOR_FRACTION, check_separation
from nuctl.decomposition.results.aggregation import MAX_FAILED_FRACTION, select_result_settings
from nuctl.decomposition.run import Run
from nuctl.errors import InputError, NuctlError
from nuctl.inference.tail_sampling import NullHypothesis, build_tail_mixture
from nuctl.inference.toys import compute_toys, get_toy_indices
from nuctl.spectra.flux_model import FluxModel
from nuctl.spectra.isotopes import MEASURED_ISOTOPE_INDICES
from nuctl.statistics.tilting import TiltedMixture, estimate_tails
from nuctl.threads import limit_blas_threads

TOYS_PER_SIGMA = 1000  # a weighted toy's relative variance is about 1.5 √Δχ², so the error is about 4%
TOYS_PER_BLOCK = 500
MAX_SAMPLED_DELTA_CHI2 = 64  # 8σ; a larger Δχ² gets the tail probability of this one as an upper bound
DELTA_CHI2_LEVELS = np.linspace(0, 40, 161)  # at which the distribution of the toys is stored


class _Effect(NamedTuple):
    weights: Array  # [2, isotope × bin]: maps the spectra minus the model to the sizes in 235U and 239Pu
    template: Array  # [isotope, bin]: the change of the spectra for an effect of size 1


def replace_flux_model(problem: Problem, model: FluxModel | None, *, model_errors: bool) -> Problem:
    """Return `problem` with the flux model to test, and with unchanged priors.

    Raise InputError if 235U or 239Pu never reaches MINOR_FRACTION of the fissions, or if the two are not
    separated.
    """
    fractions = np.hstack([dataset.data.compute_fuel_fractions()[0] for dataset in problem.datasets])
    for index in MEASURED_ISOTOPE_INDICES:
        if fractions[index].max() < MINOR_FRACTION:
            raise InputError(
                f"{', '.join(dataset.name for dataset in problem.datasets)}: the hypotheses compare 235U "
                f"with 239Pu, but the fission fraction of {problem.isotopes[index]} is always below "
                f"{MINOR_FRACTION:.0%}; add a power reactor, or use `nuctl analyse --model`"
            )
    check_separation(problem)
    spectra = problem.reference.bin_model(model) if model else problem.reference.model
    spectra = replace(spectra, covariance=spectra.covariance * model_errors)
    return replace(problem, reference=replace(problem.reference, model=spectra))


@dataclass(frozen=True, eq=False)
class HypothesisTest:
    """The `ToyEnsemble` of Δχ² under the hypotheses in `run.settings["hypotheses"]` (default: all).

    The toys are importance-sampled: most are drawn around alternatives at the observed distance from the
    hypothesis, in all directions. A run that was started without the setting "tilted" continues without.
    """

    run: Run

    @cached_property
    def names(self) -> list[str]:
        """The tested hypotheses. Raises InputError if the bins do not resolve a requested effect."""
        testable_names = [name for name in HYPOTHESIS_NAMES if name.partition("-")[0] in self._effects]
        requested_names = self.run.settings.get("hypotheses") or testable_names
        if untestable_names := [name for name in requested_names if name not in testable_names]:
            raise InputError(f"{untestable_names[0]}: needs six or more bins of energy that span the bump")
        return requested_names

    @property
    def default_toy_count(self) -> int:
        """The number of toys, in whole blocks, that the smallest p-value needs unless it is only a bound."""
        values = self._observed_delta_chi2
        significance = values.max(initial=1, where=values <= MAX_SAMPLED_DELTA_CHI2) ** 0.5
        return round(TOYS_PER_SIGMA * significance / self.block_size) * self.block_size

    @property
    def block_size(self) -> int:
        return TOYS_PER_BLOCK

    def compute_block(self, block_index: int) -> Array:
        """Return Δχ² and the log weight as [toy, hypothesis, 2]. Δχ² is NaN if the fit did not converge."""
        toy_indices, batch_size = get_toy_indices(block_index, self.block_size), self.run.solver.block_size
        columns = [
            mixture.compute_block(partial(self.compute_delta_chi2, null), toy_indices, batch_size)
            for null, mixture in zip(self.null_hypotheses, self._mixtures, strict=True)
        ]
        return np.stack(columns, axis=1, dtype=np.float32)

    def compute_delta_chi2(self, null: NullHypothesis, observed: list[Array]) -> Array:
        """Fit toys, whose `observed` values are those of each term and then the flux model's normals."""
        *term_values, model_normals = observed
        fits = self.run.solver.fitter.fit_batch(term_values)
        distances = (fits.parameters - null.true_parameters) @ null.projection.T
        distances += model_normals @ null.noise_factor.T
        return np.where(fits.converged, np.square(distances).sum(axis=1), np.nan)

    @limit_blas_threads
    def compute_toys(self, toy_indices: range) -> Array:
        """Return Δχ² and the log weight as [toy, hypothesis, 2] for `toy_indices`."""
        return compute_toys(self, toy_indices)

    @limit_blas_threads
    def build_result(self, batches: Iterable[Array]) -> Hypotheses:
        """Compare the data with `batches` [toy, hypothesis, 2], which contain each toy once."""
        nulls, observed_delta_chi2 = self.null_hypotheses, self._observed_delta_chi2
        thresholds = observed_delta_chi2.clip(max=MAX_SAMPLED_DELTA_CHI2)
        levels = np.tile(DELTA_CHI2_LEVELS, (len(nulls), 1))
        tails = estimate_tails(batches, np.column_stack([thresholds, levels]))
        toy_count = tails.toy_counts[0] + tails.failed_counts[0]
        if (failed_count := tails.failed_counts.max()) > MAX_FAILED_FRACTION * toy_count:
            raise NuctlError(f"{failed_count:,} of {toy_count:,} toys did not converge; use wider bins")
        weights = np.array([effect.weights for effect in self._effects.values()])
        return Hypotheses(
            names=np.array(self.names),
            delta_chi2=observed_delta_chi2,
            dof=np.array([len(null.projection) for null in nulls]),
            p_values=tails.p_values[:, 0],
            p_errors=tails.errors[:, 0],
            p_is_bound=(tails.exceedance_counts[:, 0] == 0) | (thresholds < observed_delta_chi2),
            toy_counts=tails.toy_counts,
            exceedance_counts=tails.exceedance_counts[:, 0],
            levels=DELTA_CHI2_LEVELS,
            tail_probabilities=tails.probabilities[:, 1:],
            tail_counts=tails.exceedance_counts[:, 1:],
            effects=np.array(list(self._effects)),
            sizes=weights @ self._fit_minus_model,
            covariance=weights @ self._total_covariance @ weights.mT,
            settings=select_result_settings(self.run),
        )

    @property
    def _observed_delta_chi2(self) -> Array:
        return np.array([null.observed_distances @ null.observed_distances for null in self.null_hypotheses])

    @cached_property
    def _fit_minus_model(self) -> Array:
        solver = self.run.solver
        return (
            solver.likelihood.extract_spectra(solver.minimum) - self.run.problem.reference.spectra
        ).ravel()

    @cached_property
    def _fit_covariance(self) -> Array:
        spectra_slice = self.run.solver.likelihood.block_slices["spectra"]
        return self.run.solver.fitter.covariance[spectra_slice, spectra_slice]

    @cached_property
    def _model_covariance(self) -> Array:
        """The covariance that the toy data do not sample: the flux model's, plus the product term."""
        model_covariance, product_covariance = (
            self.run.problem.reference.model.covariance,
            self.run.fit.product_covariance,
        )
        return model_covariance if product_covariance is None else model_covariance + product_covariance

    @cached_property
    def _total_covariance(self) -> Array:
        return self._fit_covariance + self._model_covariance

    @cached_property
    def _effects(self) -> dict[str, _Effect]:
        """The deficit, and the bump if the bins resolve it."""
        reference = self.run.problem.reference
        model, widths_mev = reference.spectra, np.diff(reference.edges_mev)
        # The bump is relative to the measured rate, which is clipped because it is unstable for low counts.
        rate_ratios = 1 + self._fit_minus_model.reshape(model.shape) @ widths_mev / (model @ widths_mev)
        rate_ratios = rate_ratios.clip(0.7, 1.4)
        covariance_blocks = self._total_covariance.reshape(2 * model.shape)
        bump_shape = reference.bump / reference.folding(reference.curves)
        deficit_weights, bump_weights = np.zeros((2, len(TESTED_ISOTOPES), *model.shape))
        for row, i in enumerate(MEASURED_ISOTOPE_INDICES):
            deficit_weights[row, i] = -widths_mev / (model[i] @ widths_mev)
            relative_covariance = covariance_blocks[i, :, i] / np.outer(model[i], model[i])
            yield_fractions = -deficit_weights[row, i] * model[i]
            ratio_weights = compute_bump_weights(relative_covariance, bump_shape[i], yield_fractions)
            if ratio_weights is not None:
                bump_weights[row, i] = ratio_weights / (rate_ratios[i] * model[i])
        effects = {"deficit": _Effect(deficit_weights.reshape(-1, model.size), -model)}
        if bump_weights.any(axis=(1, 2)).all():
            effects["bump"] = _Effect(
                bump_weights.reshape(-1, model.size), rate_ratios[:, None] * model * bump_shape
            )
        return effects

    @cached_property
    def null_hypotheses(self) -> list[NullHypothesis]:
        return [self._build_null_hypothesis(*name.split("-")) for name in self.names]

    @cached_property
    def _mixtures(self) -> list[TiltedMixture]:
        solver, max_radius = (
            self.run.solver,
            MAX_SAMPLED_DELTA_CHI2**0.5 if "tilted" in self.run.settings else 0,
        )
        radii = np.sqrt(self._observed_delta_chi2).clip(max=max_radius)
        return [
            build_tail_mixture(solver.likelihood, solver.fitter.covariance, null, radius, self.run.seed)
            for null, radius in zip(self.null_hypotheses, radii, strict=True)
        ]

    def _build_null_hypothesis(self, effect_name: str, carrier: str) -> NullHypothesis:
        solver, effect = self.run.solver, self._effects[effect_name]
        direction = self._compute_effect_direction(effect, carrier)
        constraints = effect.weights
        if direction.any():  # constrain only the component normal to the line
            constraints = np.array([[-direction[1], direction[0]]]) @ constraints
        constraint_covariance = constraints @ self._total_covariance @ constraints.T
        projection = np.linalg.solve(np.linalg.cholesky(constraint_covariance), constraints)
        observed_distances = projection @ self._fit_minus_model
        noise_variances, noise_axes = np.linalg.eigh(projection @ self._model_covariance @ projection.T)
        parameter_projection = np.array(
            [solver.likelihood.pack_spectra(row) for row in projection.reshape(-1, *effect.template.shape)]
        )
        return NullHypothesis(
            solver.minimum - observed_distances @ parameter_projection @ solver.fitter.covariance,
            parameter_projection,
            noise_axes * np.sqrt(noise_variances.clip(min=0)),
            observed_distances,
        )

    def _compute_effect_direction(self, effect: _Effect, carrier: str) -> Array:
        """Return the expected fitted sizes in 235U and 239Pu if `carrier` has an effect of size 1."""
        solver, isotopes = self.run.solver, self.run.problem.isotopes
        likelihood, spectra_slice = solver.likelihood, solver.likelihood.block_slices["spectra"]
        template = effect.template * build_carrier_mask(carrier, isotopes)[:, None]
        # The priors of the other isotopes do not follow a common effect, so they bias the fit against it.
        prior_terms = [term for term in likelihood.terms if term.source == "priors"]
        prior_information = likelihood.compute_information(solver.minimum, prior_terms)[
            spectra_slice, spectra_slice
        ]
        other_template = template * ~np.isin(isotopes, TESTED_ISOTOPES)[:, None]
        prior_bias = self._fit_covariance @ prior_information @ other_template.ravel()
        return effect.weights @ (template.ravel() - prior_bias)
