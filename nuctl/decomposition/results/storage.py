"""The format of the bands file."""

from pathlib import Path
from typing import Any

from nuctl.decomposition.options import ResolvedFitOptions
from nuctl.decomposition.results.comparisons import DATA_POINTS_LAYOUT, SEPARATE_YIELDS_LAYOUT
from nuctl.decomposition.results.overview import OVERVIEW_LAYOUT, RESIDUALS_LAYOUT
from nuctl.decomposition.results.records import (
    Agreement,
    BandsData,
    FittedSpectra,
    FittedYields,
    Impacts,
    Quality,
    UnregularisedFit,
)
from nuctl.formats.hdf5 import ArraySpec, FileReader, Format, Migration
from nuctl.formats.records import RecordLayout, prefix_specs
from nuctl.migrations.decomposition import format_1, format_2
from nuctl.reactor.data.dataset_format import AXIS_LIMITS
from nuctl.spectra.binned_model import REFERENCE_ENTRIES, BinnedFluxModel
from nuctl.spectra.isotopes import ISOTOPE_SPECS
from nuctl.spectra.record import SMEARING_SPECS, SPECTRUM, YIELD, declare_spectra_arrays, deserialize_spectra


def _declare_estimate_arrays(group: str, axes: str, flat_axis: str, unit: str) -> dict[str, ArraySpec]:
    """Return the specs of a fitted quantity with `axes`, which its covariance flattens to `flat_axis`."""
    return {
        f"{group}/value": ArraySpec(axes, unit, "Best fit; for mcmc, the posterior mean"),
        f"{group}/band68": ArraySpec(f"limit {axes}", unit, "Central 68.27% interval"),
        f"{group}/band95": ArraySpec(f"limit {axes}", unit, "Central 95% interval"),
        f"{group}/covariance": ArraySpec(
            f"{flat_axis} {flat_axis}", f"({unit})²", "Covariance, isotope-major"
        ),
        f"{group}/toy_mean": ArraySpec(axes, unit, "Mean of the toys"),
        f"{group}/bias": ArraySpec(axes, unit, "Toy mean minus the χ² minimum of the data"),
        f"{group}/bias_error": ArraySpec(axes, unit, "Monte Carlo error of the bias"),
        f"{group}/budget": ArraySpec(f"source {axes}", unit, "Standard deviation from each source"),
        f"{group}/truth": ArraySpec(axes, unit, "Simulated values; smeared if regularised", optional=True),
    }


_SPECTRA_LAYOUT = RecordLayout(
    FittedSpectra,
    _declare_estimate_arrays("spectra", "isotope bin", "isotope_bin", SPECTRUM) | SMEARING_SPECS,
)
_YIELDS_LAYOUT = RecordLayout(FittedYields, _declare_estimate_arrays("yields", "isotope", "isotope", YIELD))
_TOP_LEVEL_SPECS = {
    "sources": ArraySpec("source", "text", "Sources of uncertainty"),
    "pull_names": ArraySpec("pull", "text", "Names of the fitted pulls", optional=True),
    "pulls": ArraySpec("pull", "1", "Fitted pulls, in prior widths", optional=True),
    "pull_errors": ArraySpec("pull", "1", "Errors of the pulls, from the Hessian", optional=True),
    "hessian_covariance": ArraySpec(
        "parameter parameter", "as in the run", "Inverse Hessian, if pulls are fitted", optional=True
    ),
}
_QUALITY_LAYOUT = RecordLayout(
    Quality,
    {
        "quality/toys": ArraySpec("", "1", "Finished toys, including failed ones"),
        "quality/failed": ArraySpec("", "1", "Toys that did not converge"),
        "quality/missing": ArraySpec("", "1", "Toys requested but not computed"),
        "quality/chi2": ArraySpec("", "1", "χ² of the fit"),
        "quality/dof": ArraySpec("", "1", "Data values with exposure, minus parameters without a prior"),
        "quality/p_value": ArraySpec("", "1", "Probability of a larger χ²"),
        "quality/r_hat": ArraySpec("", "1", "Largest R-hat of the chains", optional=True),
        "quality/ess": ArraySpec("", "1", "Smallest effective sample size", optional=True),
        "quality/p_asymptotic": ArraySpec("", "1", "p-value from the distribution of χ²", optional=True),
    },
)
_IMPACTS_LAYOUT = RecordLayout(
    Impacts,
    {
        "impacts/pulls": ArraySpec("thrown_pull", "text", "Names of all pulls, fitted or fixed"),
        "impacts/systematics": ArraySpec("thrown_pull", "text", "The systematic of each pull"),
        "impacts/shifts": ArraySpec("thrown_pull isotope", YIELD, "Shift of the yields for a pull of 1"),
    },
)
_AGREEMENT_LAYOUT = RecordLayout(
    Agreement,
    {
        "agreement/names": ArraySpec("dataset", "text", "The datasets of a joint fit"),
        "agreement/chi2": ArraySpec("dataset", "1", "Contribution to χ²"),
        "agreement/values": ArraySpec("dataset", "1", "Number of data values"),
        "agreement/compatibility": ArraySpec("pair", "1", "Δχ² and dof from separate fits to the joint fit"),
    },
)
_FIT_GROUP = "unregularised/"
_FIT_SPECS = {
    key: spec._replace(optional=True)
    for key, spec in (
        declare_spectra_arrays("", "The fit, if the result is derived") | REFERENCE_ENTRIES
    ).items()
    if key not in ISOTOPE_SPECS
}
BANDS = Format(
    "bands",
    (3, 0),
    {
        **_SPECTRA_LAYOUT.entries,
        "spectra/sigma": ArraySpec("isotope bin", SPECTRUM, "Standard deviation"),
        **_YIELDS_LAYOUT.entries,
        "yields/sigma": ArraySpec("isotope", YIELD, "Standard deviation"),
        **_QUALITY_LAYOUT.entries,
        **_TOP_LEVEL_SPECS,
        **_IMPACTS_LAYOUT.optional_entries,
        **_AGREEMENT_LAYOUT.optional_entries,
        **DATA_POINTS_LAYOUT.optional_entries,
        **SEPARATE_YIELDS_LAYOUT.optional_entries,
        **RESIDUALS_LAYOUT.optional_entries,
        **OVERVIEW_LAYOUT.entries,
        **REFERENCE_ENTRIES,
        **prefix_specs(_FIT_GROUP, _FIT_SPECS),
    },
    AXIS_LIMITS,
    Migration(format_2.BANDS, format_2.upgrade_bands),
)


def write_bands(bands: BandsData, path: Path) -> None:
    """Write `bands` to `path`, replacing any existing file."""
    arrays = {
        **RecordLayout(BandsData, _TOP_LEVEL_SPECS).serialize(bands),
        **_SPECTRA_LAYOUT.serialize(bands.spectra),
        "spectra/sigma": bands.spectra.sigma,
        **_YIELDS_LAYOUT.serialize(bands.yields),
        "yields/sigma": bands.yields.sigma,
        **_QUALITY_LAYOUT.serialize(bands.quality),
        **_IMPACTS_LAYOUT.serialize(bands.impacts),
        **_AGREEMENT_LAYOUT.serialize(bands.agreement),
        **DATA_POINTS_LAYOUT.serialize(bands.data_points),
        **SEPARATE_YIELDS_LAYOUT.serialize(bands.separate_yields),
        **RESIDUALS_LAYOUT.serialize(bands.residuals),
        **OVERVIEW_LAYOUT.serialize(bands.overview),
        **bands.reference.serialize(),
        **_serialize_fit(bands.stored_fit),
    }
    BANDS.write(path, arrays, settings=bands.settings, seed=bands.seed)


def read_bands_as[Record: BandsData](record_type: type[Record], path: Path) -> Record:
    """Read the bands file at `path` into an instance of `record_type`."""
    with BANDS.open(Path(path)) as file:
        # Bands that 0.2.0 made from a run of format 1.0 have format 2.0, but only that run's options.
        if file.settings.get("format") == "1.0":
            format_1.upgrade_options(file)
        ResolvedFitOptions.deserialize(
            file.settings.get("options"), file.path
        )  # so that an error names the file
        reference = BinnedFluxModel.read(file)
        isotopes = reference.isotopes
        return RecordLayout(record_type, _TOP_LEVEL_SPECS).read(
            file,
            spectra=_SPECTRA_LAYOUT.read(
                file, edges_mev=reference.edges_mev, unit=SPECTRUM, isotopes=isotopes
            ),
            yields=_YIELDS_LAYOUT.read(file, isotopes=isotopes),
            quality=_QUALITY_LAYOUT.read(file),
            reference=reference,
            stored_fit=_read_fit(file),
            overview=OVERVIEW_LAYOUT.read(file),
            impacts=_IMPACTS_LAYOUT.read_optional(file),
            residuals=RESIDUALS_LAYOUT.read_optional(file),
            agreement=_AGREEMENT_LAYOUT.read_optional(file),
            data_points=DATA_POINTS_LAYOUT.read_optional(file),
            separate_yields=SEPARATE_YIELDS_LAYOUT.read_optional(file),
            settings=file.settings,
            seed=file.seed,
        )


def _serialize_fit(fit: UnregularisedFit | None) -> dict[str, Any]:
    arrays = fit.spectra.serialize() | fit.reference.serialize() if fit else {}
    return {_FIT_GROUP + key: array for key, array in arrays.items() if key in _FIT_SPECS}


def _read_fit(file: FileReader) -> UnregularisedFit | None:
    if not any(_FIT_GROUP + key in file for key in _FIT_SPECS):
        return None
    file.require_arrays(*(_FIT_GROUP + key for key, spec in REFERENCE_ENTRIES.items() if not spec.optional))
    return UnregularisedFit(deserialize_spectra(file, _FIT_GROUP), BinnedFluxModel.read(file, _FIT_GROUP))
