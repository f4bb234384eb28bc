"""Projection of a result onto another experiment's bins, response, fuel and baselines."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from nuctl.analyses.result import SpectralResult
from nuctl.arrays import Array
from nuctl.decomposition.results.bands import Bands
from nuctl.decomposition.results.unfolding import Unfolding, build_table_smearing, build_unfolding
from nuctl.errors import InputError
from nuctl.formats.display import Tables, format_with_uncertainty
from nuctl.formats.hdf5 import ArraySpec, Format
from nuctl.reactor.data.dataset import CountData, Dataset
from nuctl.reactor.data.grouping import compute_effective_fractions
from nuctl.reactor.data.yield_table import YieldTable
from nuctl.reactor.exposure import ExposureBuilder
from nuctl.reactor.forward import compute_nominal_counts, compute_spectrum_jacobian
from nuctl.spectra.binned_model import BinnedFluxModel
from nuctl.spectra.flux_model import CELL_EDGES_MEV, FluxModel
from nuctl.spectra.flux_models import build_huber_mueller_model
from nuctl.spectra.isotopes import (
    MEASURED_ISOTOPE_INDICES,
    build_isotope_axis,
    expand_to_isotopes,
    reindex_isotopes,
)
from nuctl.spectra.record import (
    SPECTRUM,
    SPECTRUM_SQUARED,
    YIELD,
    Spectra,
    Spectrum,
    build_block_diagonal,
    declare_spectra_arrays,
    format_bin_labels,
)
from nuctl.spectra.regularisation import compute_smearing_covariance

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_DETECTOR_BINS = 5000  # detectors × bins


@dataclass(frozen=True, repr=False, eq=False)
class Prediction(SpectralResult):
    """The expected spectra and counts of an experiment. The errors exclude that experiment's systematics.

    Attributes:
        spectra: The isotope spectra after the experiment's response or smearing, in 1e-43 cm²/fission/MeV.
        total: Their sum, weighted by `fuel`.
        fuel: Mean effective fission fractions, [isotope]; None for a table of separate isotopes.
        isotopes: The names along the isotope axis.
        detectors: Detector names; empty for a published table.
        counts: Expected counts over the total live time, including backgrounds, [detector, bin].
        counts_covariance: Covariance of the counts, [detector × bin, detector × bin].
        smearing: If regularised, the map [isotope × bin, isotope × neutrino bin] from the true spectra to
            the expectation of `spectra`. The covariances already include the bias that it causes.
        neutrino_edges_mev: The edges of those neutrino bins.
    """

    fuel: Array | None
    detectors: Array
    counts: Array
    counts_covariance: Array
    smearing: Array | None = None
    neutrino_edges_mev: Array | None = None

    TITLE: ClassVar = "Prediction for an experiment"
    FORMAT: ClassVar = Format(
        "prediction",
        (1, 1),
        {
            **declare_spectra_arrays("", "The isotope spectra, after the experiment's response"),
            "fuel": ArraySpec("isotope", "1", "Mean effective fission fractions", optional=True),
            "detectors": ArraySpec("detector", "text", "Detector names; empty for a published table"),
            "counts": ArraySpec(
                "detector bin", "counts", "Expected counts in the live time, with backgrounds"
            ),
            "counts_covariance": ArraySpec(
                "detector_bin detector_bin", "counts²", "Propagated from the spectra"
            ),
            "smearing": ArraySpec(
                "isotope_bin isotope_neutrino_bin",
                "1",
                "If regularised: map from the true spectra",
                optional=True,
            ),
            "neutrino_edges_mev": ArraySpec(
                "neutrino_edge", "MeV", "Bins of those true spectra", optional=True
            ),
        },
    )

    @property
    def total(self) -> Spectrum:
        if self.fuel is None:
            raise InputError("the target has only separate isotopes, so a total spectrum needs `fuel`")
        return self.spectra.combine(self.fuel)

    def counts_at(self, detector: str) -> Spectrum:
        """Return the expected spectrum of `detector` in counts/MeV, whose integral is the event count."""
        if detector not in (names := self.detectors.tolist()):
            raise InputError(f"there is no detector '{detector}'; the experiment has {', '.join(names)}")
        index, widths_mev = names.index(detector), np.diff(self.edges_mev)
        covariance = self.counts_covariance.reshape(2 * self.counts.shape)[index, :, index]
        covariance = covariance / np.outer(widths_mev, widths_mev)
        return Spectrum(self.edges_mev, self.counts[index] / widths_mev, covariance, "counts/MeV")

    def to_columns(self) -> dict[str, Any]:
        columns = {"e_low_mev": self.edges_mev[:-1], "e_high_mev": self.edges_mev[1:]}
        spectrum_by_name = {} if self.fuel is None else {"total": self.total}
        spectrum_by_name |= {isotope: self.spectra[isotope] for isotope in self.isotopes}
        for name, spectrum in spectrum_by_name.items():
            columns |= {name: spectrum.value, f"{name}_sigma": spectrum.sigma}
        count_errors = np.sqrt(np.diag(self.counts_covariance)).reshape(self.counts.shape)
        for name, counts, errors in zip(self.detectors, self.counts, count_errors, strict=True):
            columns |= {f"counts_{name}": counts, f"counts_{name}_sigma": errors}
        return columns

    def to_json_dict(self) -> dict[str, Any]:
        if self.fuel is None:
            return super().to_json_dict()
        return super().to_json_dict() | {
            "fuel": self.fuel.tolist(),
            "yield": self.total.integral._asdict(),
            "events": {name: self.counts_at(name).integral._asdict() for name in self.detectors.tolist()},
            "total_covariance": {"unit": SPECTRUM_SQUARED, "value": self.total.covariance.tolist()},
        }

    def format_tables(self) -> Tables:
        if self.fuel is None:
            return self.spectra.format_tables()
        total = self.total
        event_rows = (
            [f"Events in {name}", "{:,.0f} ± {:,.0f}".format(*self.counts_at(name).integral)]
            for name in self.detectors.tolist()
        )
        bin_rows = (
            [label, format_with_uncertainty(value, sigma)]
            for label, value, sigma in zip(
                format_bin_labels(self.edges_mev), total.value, total.sigma, strict=True
            )
        )
        return {
            "Prediction": [
                ["Quantity", "Value"],
                ["Fission fractions", ", ".join(f"{fraction:.3f}" for fraction in self.fuel)],
                [f"Yield ({YIELD})", str(total.integral)],
                *event_rows,
            ],
            "Spectrum of that fuel": [["Energy (MeV)", SPECTRUM], *bin_rows],
        }

    def plot(self) -> "Figure":
        """Draw the spectra of the mean fuel, of 235U and of 239Pu."""
        from nuctl.plots.spectra import plot_spectra  # imports matplotlib

        spectra = self.spectra
        series = {} if self.fuel is None else {"Mean fuel": (self.total.value, self.total.sigma)}
        series |= {self.isotopes[i]: (spectra.value[i], spectra.sigma[i]) for i in MEASURED_ISOTOPE_INDICES}
        return plot_spectra(self.edges_mev, series, SPECTRUM)


class Projection(NamedTuple):
    """Spectra in the bins of a target, and their expectation as a linear function of the true spectra."""

    spectra: Spectra
    smearing: Array | None = None  # [isotope × bin, isotope × neutrino bin]; None unless regularised
    neutrino_edges_mev: Array | None = None


def predict_experiment(
    source: Bands | FluxModel, target: Dataset, fuel: Array | None, *, regularise: bool = True
) -> Prediction:
    """Predict the spectra and counts of `target`, for the isotopes of `source` and of `target` together.

    If `fuel` is given, it replaces the fission fractions of every reactor, at unchanged thermal power.
    """
    target = target.select_isotopes(build_isotope_axis([*source.isotopes, *target.isotopes]))
    spectra, smearing, neutrino_edges_mev = project_spectra(source, target.reference, regularise=regularise)
    fuel, data = None if fuel is None else expand_to_isotopes(fuel, spectra.isotopes, "`fuel`"), target.data
    if isinstance(data, CountData):
        detectors = target.detectors
        fuel, counts, counts_covariance = _predict_counts(spectra, data, fuel)
    else:
        assert isinstance(data, YieldTable)
        detectors, counts, counts_covariance = [], np.zeros((0, spectra.bins)), np.zeros((0, 0))
        fuel = _compute_table_fuel(data) if fuel is None else fuel
        if data.smearing is not None:
            table_smearing = build_table_smearing(data, target.reference.model)
            spectra = spectra.apply_flat_map(table_smearing, spectra.edges_mev)
            smearing = None if smearing is None else table_smearing @ smearing
    return Prediction(
        spectra.edges_mev,
        spectra.value,
        spectra.covariance,
        isotopes=spectra.isotopes,
        fuel=fuel,
        detectors=np.array(detectors, str),
        counts=counts,
        counts_covariance=counts_covariance,
        smearing=smearing,
        neutrino_edges_mev=neutrino_edges_mev,
    )


class UnregularisedSpectra(NamedTuple):
    """The unregularised spectra of a fit, in the bins of `reference`."""

    spectra: Spectra
    reference: BinnedFluxModel
    has_derived_result: bool = False  # whether its result is regularised or unfolded
    has_exact_covariance: bool = True


def project_spectra(
    source: Bands | UnregularisedSpectra | FluxModel, target: BinnedFluxModel, *, regularise: bool = True
) -> Projection:
    """Return the spectra of `source` with the bins, the response and the isotopes of `target`.

    The covariance includes the bias of any regularisation, so that they estimate the unsmeared spectra.
    """
    if isinstance(source, FluxModel):
        return Projection(target.bin_model(source))
    if isinstance(source, Bands):
        fit = source.unregularised
        source = UnregularisedSpectra(
            fit.spectra, fit.reference, bool(source.stored_fit), source.options.exact_covariance
        )
    isotopes = source.spectra.isotopes
    spectra, smearing, edges_mev = _project_fit(source, target.select_isotopes(isotopes), regularise)
    if smearing is not None:
        blocks = smearing.reshape(len(isotopes), spectra.bins, len(isotopes), -1)
        for axis in (0, 2):
            blocks = reindex_isotopes(blocks, isotopes, target.isotopes, axis)
        smearing = blocks.reshape(target.spectra.size, -1)
    return Projection(fill_missing_isotopes(spectra, target), smearing, edges_mev)


def fill_missing_isotopes(spectra: Spectra, target: BinnedFluxModel) -> Spectra:
    """Return `spectra` on the isotope axis of `target`, whose flux model supplies any that they lack."""
    is_missing = ~np.isin(target.isotopes, spectra.isotopes)
    is_missing_bin, spectra = np.repeat(is_missing, spectra.bins), spectra.select_isotopes(target.isotopes)
    return replace(
        spectra,
        value=np.where(is_missing[:, None], target.spectra, spectra.value),
        covariance=spectra.covariance + target.model.covariance * np.outer(is_missing_bin, is_missing_bin),
    )


def _project_fit(fit: UnregularisedSpectra, target: BinnedFluxModel, regularise: bool) -> Projection:
    """Map `fit` to the bins of `target`, which has the same isotopes."""
    spectra, source = fit.spectra, fit.reference
    if spectra.smearing is not None:
        if not regularise:
            raise InputError(
                "`regularise=False` needs the unregularised fit, which unfolded bands of format 1 or 2 lack; "
                "aggregate their run again"
            )
        unfolding = Unfolding(np.eye(spectra.value.size), spectra.smearing, source)
    elif target.has_same_bins(source) and (source.is_prompt or not (regularise and fit.has_derived_result)):
        return Projection(
            Spectra(target.edges_mev, spectra.value, spectra.covariance, isotopes=spectra.isotopes)
        )
    else:
        # A covariance that is estimated from the toys alone is too noisy to invert.
        covariance = spectra.covariance if fit.has_exact_covariance else np.diag(spectra.sigma.ravel() ** 2)
        unfolding = build_unfolding(source, covariance, regularise=regularise and spectra.bins > 1)
    neutrino_model = unfolding.reference.model
    response = build_block_diagonal(target.compute_response(neutrino_model.edges_mev))
    matrix = response @ unfolding.matrix
    projected = spectra.apply_flat_map(matrix, target.edges_mev)

    # The shape within and beyond the neutrino bins is the flux model's, so it gets Huber-Mueller's errors.
    source_by_cell, target_by_cell = (
        build_block_diagonal(model.folding.fold_by_neutrino_bin(model.curves, CELL_EDGES_MEV))
        for model in (source, target)
    )
    unmeasured = target_by_cell - matrix @ source_by_cell
    cell_covariance = (
        build_huber_mueller_model().select_isotopes(spectra.isotopes).build_relative_covariance()
    )
    covariance = projected.covariance + unmeasured @ cell_covariance @ unmeasured.T
    if unfolding.smearing is None:
        return Projection(replace(projected, covariance=covariance))
    covariance += response @ compute_smearing_covariance(unfolding.smearing, neutrino_model) @ response.T
    return Projection(
        replace(projected, covariance=covariance), response @ unfolding.smearing, neutrino_model.edges_mev
    )


def _compute_table_fuel(table: YieldTable) -> Array | None:
    """Return the mean fuel [isotope] of `table`, or None if it has separate isotopes and states no fuel."""
    if table.mean_fractions is not None:
        return table.mean_fractions
    fractions = table.compute_fuel_fractions()[0]
    if not (fractions.max(axis=0) < 1).any() and len(table.list_present_isotopes()) > 1:
        return None
    return fractions.mean(axis=1)


def _predict_counts(spectra: Spectra, data: CountData, fuel: Array | None) -> tuple[Array, Array, Array]:
    """Return the mean effective fission fractions, the total counts [detector, bin] and their covariance."""
    history, transfer = data.history, data.transfer
    if (bin_count := transfer.nominal[..., 0].size) > MAX_DETECTOR_BINS:
        raise InputError(
            f"detectors × bins is {bin_count:,}, over a prediction's limit of {MAX_DETECTOR_BINS:,}"
        )
    if fuel is not None:
        history = replace(history, fission_fractions=np.broadcast_to(fuel, history.fission_fractions.shape))
    exposure = ExposureBuilder(history, transfer).build_nominal_exposure()
    fractions, weights = compute_effective_fractions(transfer, exposure)
    if not weights.any():
        raise InputError("no detector is live while a reactor is on, so there is nothing to predict")
    total_exposure = exposure.columns.sum(axis=-1, keepdims=True)
    jacobian = compute_spectrum_jacobian(transfer, total_exposure)[..., 0]
    covariance_blocks = spectra.covariance.reshape(2 * spectra.value.shape)
    covariance = np.einsum("dbi,ibjc,ecj->dbec", jacobian, covariance_blocks, jacobian, optimize=True)
    return (
        np.einsum("dit,dt->i", fractions, weights) / weights.sum(),
        compute_nominal_counts(transfer, spectra.value, total_exposure)[..., 0],
        covariance.reshape(bin_count, bin_count),
    )
