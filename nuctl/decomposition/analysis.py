"""Derived spectra and comparisons with flux models, with errors from the covariance of the bands."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nuctl.arrays import Array
from nuctl.decomposition.goodness import Chi2
from nuctl.decomposition.results.bands import Bands
from nuctl.decomposition.results.missing_total import MISSING_TOTAL_NOTES, MissingTotal, format_missing_total
from nuctl.formats.display import TableDisplayMixin, Tables, format_with_uncertainty
from nuctl.formats.files import PathLike, validate_output_paths
from nuctl.formats.tables import write_table
from nuctl.spectra.binned_model import BinnedFluxModel
from nuctl.spectra.flux_model import FluxModel
from nuctl.spectra.isotopes import PU239, PU241, expand_to_isotopes, validate_fission_fractions
from nuctl.spectra.record import YIELD, Measurement, Spectra, Spectrum

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

MIN_BINS_FOR_BUMP = 6
MIN_BUMP_TEMPLATE_RANGE = 0.3  # below it, the bins do not resolve the bump
COLUMNS = ("quantity", "e_low_mev", "e_high_mev", "value", "sigma")


class Comparison(NamedTuple):
    """A spectrum compared with a flux model. All errors except those of `ratio` include the model's.

    Attributes:
        ratio: Result / model in each bin.
        deficit: 1 minus the ratio of the integrals.
        bump: Relative height of a 5 MeV bump, with a free rate; None if the bins do not resolve it.
        shape: χ² of the spectrum, with a free rate; None for one bin or for the paper preset.
    """

    ratio: Spectrum
    deficit: Measurement
    bump: Measurement | None
    shape: Chi2 | None


@dataclass(frozen=True, repr=False, eq=False)
class Analysis(TableDisplayMixin, Mapping[str, Spectrum]):
    """Spectra derived from bands, and comparisons with flux models. `analysis["total"]` is one spectrum.

    Attributes:
        spectra: "total" at the mean fuel, "plutonium" (239Pu + r × 241Pu), "slope" (dσ/dF239), and
            "prediction" if a fuel was given, all in 1e-43 cm²/fission/MeV.
        pu241_ratio: r, the ratio of the mean fission fractions of 241Pu and 239Pu.
        comparisons: By model name, and then by "U235", "Pu239" and "total".
        missing_total: That of the bands. If it is "dropped", there is no sum over the isotopes.

    Bands that measure only the total have no "plutonium" or "slope", and no comparison of an isotope.
    """

    spectra: dict[str, Spectrum]
    pu241_ratio: float
    comparisons: dict[str, dict[str, Comparison]]
    missing_total: MissingTotal | None = None

    def __getitem__(self, name: str) -> Spectrum:
        return self.spectra[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.spectra)

    def __len__(self) -> int:
        return len(self.spectra)

    def to_rows(self) -> list[list[Any]]:
        """Return one row of COLUMNS for each bin of each spectrum and ratio."""
        spectra = dict(self.spectra)
        for model_index, (model_name, comparisons) in enumerate(self.comparisons.items()):
            suffix = f"_{model_name}" if model_index else ""
            spectra |= {f"{name}_ratio{suffix}": comparison.ratio for name, comparison in comparisons.items()}
        return [
            [name, *row]
            for name, spectrum in spectra.items()
            for row in zip(
                spectrum.edges_mev[:-1], spectrum.edges_mev[1:], spectrum.value, spectrum.sigma, strict=True
            )
        ]

    def to_dataframe(self) -> "pd.DataFrame":
        """Return the spectra and ratios, with the columns of `nuctl analyse --csv`."""
        import pandas as pd  # slow to import

        return pd.DataFrame(self.to_rows(), columns=COLUMNS)

    def save(self, path: PathLike, *, force: bool = False) -> Path:
        """Write a CSV file and return its path. Raise InputError if it exists, unless `force` is True."""
        validate_output_paths(path, force=force)
        write_table(Path(path), COLUMNS, self.to_rows())
        return Path(path)

    def plot(self) -> "Figure":
        """Draw the ratios to each flux model."""
        from nuctl.plots.spectra import plot_ratios  # imports matplotlib

        ratios_by_model = {
            model_name: {
                name: (comparison.ratio.value, comparison.ratio.sigma)
                for name, comparison in comparisons.items()
            }
            for model_name, comparisons in self.comparisons.items()
        }
        first_comparison, *_ = next(iter(self.comparisons.values())).values()
        return plot_ratios(first_comparison.ratio.edges_mev, ratios_by_model)

    def to_json_dict(self) -> dict[str, Any]:
        """Return the dictionary that `nuctl analyse --json` prints."""
        models = {
            model_name: {name: _summarize_comparison(comparison) for name, comparison in comparisons.items()}
            for model_name, comparisons in self.comparisons.items()
        }
        integrals = {name: spectrum.integral._asdict() for name, spectrum in self.spectra.items()}
        note = {"note": MISSING_TOTAL_NOTES[self.missing_total]} if self.missing_total else {}
        return integrals | {"model": next(iter(models.values())), "models": models} | note

    def format_tables(self) -> Tables:
        labels = {
            "total": "Total, at the mean fuel",
            "plutonium": f"Pu239 + {self.pu241_ratio:.3f} Pu241",
            "slope": "Slope dσ/dF239",
            "prediction": "Prediction for the given fuel",
        }
        integral_rows = ([labels[name], str(spectrum.integral)] for name, spectrum in self.spectra.items())
        tables = {f"Integrals ({YIELD})": [["Quantity", "Value"], *integral_rows]} if self.spectra else {}
        tables |= format_missing_total(self.missing_total)
        return tables | {
            f"Against {model_name}": [
                ["", "Shape χ²/dof", "Deficit (%)", "Significance", "5 MeV bump (%)", "Significance"],
                *([name, *_format_comparison(comparison)] for name, comparison in comparisons.items()),
            ]
            for model_name, comparisons in self.comparisons.items()
        }


def analyse_bands(
    bands: Bands, fuel: Sequence[float] | None = None, models: Sequence[FluxModel] = ()
) -> Analysis:
    """Derive spectra from `bands`, and compare them with the fit's flux model and then with `models`."""
    mean_fractions, unit_weights = bands.overview.mean_fractions, np.eye(len(bands.isotopes))
    # Daya Bay's combined spectrum σ239 + r·σ241 is nearly independent of the 241Pu prior.
    pu241_ratio = float(mean_fractions[PU241] / mean_fractions[PU239]) if mean_fractions[PU239] else 0.0
    derived_weights = {
        "total": mean_fractions,
        "plutonium": unit_weights[PU239] + pu241_ratio * unit_weights[PU241],
        "slope": bands.overview.fraction_slopes,
    }
    if bands.is_total_only:
        derived_weights = {"total": mean_fractions}
    compared_weights = bands.measured_weights | {"total": mean_fractions}
    if bands.missing_total == "dropped":
        derived_weights, compared_weights = {}, bands.measured_weights
    if fuel is not None:
        bands.validate_total()
        derived_weights["prediction"] = expand_to_isotopes(
            validate_fission_fractions(fuel), bands.isotopes, "`fuel`"
        )
    model_by_name: dict[str, FluxModel | None] = {"the flux model": None}
    model_by_name |= {model.name: model for model in models}
    return Analysis(
        {name: bands.spectra.combine(weights) for name, weights in derived_weights.items()},
        pu241_ratio,
        {
            model_name: dict(
                zip(compared_weights, _compare_sums(bands, compared_weights.values(), model), strict=True)
            )
            for model_name, model in model_by_name.items()
        },
        bands.missing_total,
    )


def compare_with_model(bands: Bands, weights: Array, model: FluxModel | Spectra | None = None) -> Comparison:
    """Compare a weighted sum of the fitted spectra with the same sum in a flux model.

    Args:
        bands: The result of a decomposition.
        weights: Weight of each of `bands.isotopes`, such as fission fractions. Four values mean zero for
            the extra isotopes.
        model: A flux model, by default that of the fit, or spectra with the bins and the smearing of `bands`.

    Returns:
        The ratio in each bin, the rate deficit, the height of the bump and the χ² of the shape. For a flux
        model, the last three come from the unregularised fit.
    """
    weights = expand_to_isotopes(weights, bands.isotopes, "`weights`")
    if isinstance(model, Spectra):
        return _compare_sum(bands, bands.spectra, bands.reference, model, weights)
    return next(_compare_sums(bands, [weights], model))


def _compare_sums(
    bands: Bands, all_weights: Iterable[Array], model: FluxModel | None
) -> Iterator[Comparison]:
    """Yield one comparison for each of `all_weights`: the ratio of the result, and the tests of the fit."""
    fit = bands.stored_fit
    binned_model = bands.project_flux_model(model) if model else bands.reference.model
    fit_model = fit and (fit.reference.bin_model(model) if model else fit.reference.model)
    for weights in all_weights:
        if fit and fit_model:
            ratio = _compute_ratio(bands.spectra.combine(weights), binned_model.combine(weights))
            yield _compare_sum(bands, fit.spectra, fit.reference, fit_model, weights)._replace(ratio=ratio)
        else:
            yield _compare_sum(bands, bands.spectra, bands.reference, binned_model, weights)


def _compute_ratio(measured: Spectrum, expected: Spectrum) -> Spectrum:
    """Return `measured` over `expected`, without the errors of `expected`."""
    covariance = measured.covariance / np.outer(expected.value, expected.value)
    return Spectrum(measured.edges_mev, measured.value / expected.value, covariance, "Result / model")


def _compare_sum(
    bands: Bands, spectra: Spectra, reference: BinnedFluxModel, model: Spectra, weights: Array
) -> Comparison:
    """Compare the sums of `spectra` and of `model` with `weights`, both in the bins of `reference`."""
    measured, expected = spectra.combine(weights), model.select_isotopes(bands.isotopes).combine(weights)
    expected_yield, expected_yield_sigma = expected.integral
    rate_ratio = measured.integral.value / expected_yield
    rate_ratio_sigma = np.hypot(measured.integral.sigma, rate_ratio * expected_yield_sigma) / expected_yield
    ratio, scale = _compute_ratio(measured, expected), np.outer(expected.value, expected.value)
    covariance = ratio.covariance + rate_ratio**2 * expected.covariance / scale
    bump_template = rate_ratio * (weights @ reference.bump) / (weights @ reference.spectra)
    yield_fractions = expected.value * np.diff(reference.edges_mev) / expected_yield
    shape = bump = None
    # A covariance that is estimated from the toys alone is too noisy to invert.
    if bands.options.exact_covariance and len(yield_fractions) > 1:
        shape = _compute_shape_chi2(ratio.value, covariance)
    if (bump_weights := compute_bump_weights(covariance, bump_template, yield_fractions)) is not None:
        bump_variance = bump_weights @ covariance @ bump_weights
        bump = Measurement(float(bump_weights @ ratio.value), float(np.sqrt(bump_variance)))
    return Comparison(ratio, Measurement(1 - rate_ratio, float(rate_ratio_sigma)), bump, shape)


def compute_bump_weights(covariance: Array, template: Array, yield_fractions: Array) -> Array | None:
    """Return the weights [bin] that map a ratio to a model to the bump's height, or None if it is unresolved.

    They fit a constant plus `template`, weighted only by the variances of the normalized shape. Ignoring the
    correlations keeps the height equal to that of the visible excess.
    """
    bin_count = len(yield_fractions)
    if bin_count < MIN_BINS_FOR_BUMP or np.ptp(template) < MIN_BUMP_TEMPLATE_RANGE:
        return None
    shape_projection = np.eye(bin_count) - yield_fractions
    shape_errors = np.sqrt(np.diag(shape_projection @ covariance @ shape_projection.T))
    design = np.column_stack([np.ones(bin_count), template])
    return np.linalg.pinv(design / shape_errors[:, None])[1] / shape_errors


def _compute_shape_chi2(ratio: Array, covariance: Array) -> Chi2:
    """Return the χ² of `ratio` against a free constant, from the differences of adjacent bins."""
    difference_matrix, differences = np.diff(np.eye(len(ratio)), axis=0), np.diff(ratio)
    difference_covariance = difference_matrix @ covariance @ difference_matrix.T
    return Chi2(float(differences @ np.linalg.solve(difference_covariance, differences)), len(differences))


def _summarize_comparison(comparison: Comparison) -> dict[str, Any]:
    shape = comparison.shape
    return {
        name: effect and effect._asdict() | {"significance": effect.significance}
        for name, effect in (("deficit", comparison.deficit), ("bump", comparison.bump))
    } | {"shape": shape and {"chi2": shape.value, "dof": shape.dof, "p_value": shape.p_value}}


def _format_comparison(comparison: Comparison) -> list[str]:
    """Return the table cells of the shape's χ², the deficit and the bump."""
    cells = [f"{comparison.shape.value:.1f}/{comparison.shape.dof}" if comparison.shape else ""]
    for effect in (comparison.deficit, comparison.bump):
        if effect is None:
            cells += ["", ""]
        else:
            cells += [
                format_with_uncertainty(100 * effect.value, 100 * effect.sigma),
                f"{effect.significance:z.1f} σ",
            ]
    return cells
