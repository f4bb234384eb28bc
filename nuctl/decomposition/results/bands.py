"""The result of a decomposition."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nuctl.decomposition.results.records import BandsData
from nuctl.decomposition.results.storage import read_bands_as, write_bands
from nuctl.decomposition.results.tables import format_result_tables
from nuctl.formats.display import TableDisplayMixin, Tables
from nuctl.formats.files import PathLike, validate_output_paths
from nuctl.spectra.flux_model import FluxModel
from nuctl.spectra.record import Spectra, Spectrum

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class Bands(BandsData, TableDisplayMixin):
    """Fitted isotope spectra with their uncertainties.

    `bands["U235"]` is the `Spectrum` of one isotope, and `bands.yields["U235"]` its integral. If
    `is_total_only`, the data measure only `total`, and the spectra of the isotopes follow from the priors.

    Attributes:
        spectra: Values, covariance and bands in 1e-43 cm²/fission/MeV, [isotope, bin].
        yields: The integrals of the spectra in 1e-43 cm²/fission, [isotope].
        quality: Goodness of fit and convergence diagnostics.
        reference: The bins, and the flux model in them.
        overview: The data and the fit, grouped by time and by fuel.
        settings: The recorded settings and commands.
        seed: The seed of the toys.
        sources: Names along the first axis of `spectra.budget` and `yields.budget`.
        stored_fit: The fit itself, if `spectra` are unfolded or regularised. Use `unregularised`.
        pull_names: Names of the fitted pulls. This and the next three are None if no pull was fitted.
        pulls: Their fitted values, in units of their prior widths.
        pull_errors: Their errors from the Hessian.
        hessian_covariance: Inverse Hessian of the flattened spectra followed by the pulls.
        impacts: The shift of the yields from each pull; None without systematics.
        residuals: The normalized residuals of the fit.
        agreement: The consistency of the datasets; None unless the fit is joint, like the next two.
        data_points: Each dataset's data, with the fit and the flux model in its own bins.
        separate_yields: The yields from each dataset alone.
    """

    def __getitem__(self, isotope: str) -> Spectrum:
        return self.spectra[isotope]

    def project_flux_model(self, model: FluxModel) -> Spectra:
        """Return `model` in the bins of this result, after its detector response or its smearing."""
        if self.smearing is None:
            return self.reference.bin_model(model)
        binned_spectra = self.reference.adapt_model(model).compute_binned_spectra(self.reference.folding)
        return binned_spectra.apply_flat_map(self.smearing, self.edges_mev)

    def to_dataframe(self) -> "pd.DataFrame":
        """Return one row per isotope and bin, with the columns of `nuctl aggregate --csv`."""
        import pandas as pd  # slow to import

        return pd.DataFrame(self.to_columns()).astype({"truth": float})

    def to_columns(self) -> dict[str, Any]:
        """Return the columns of `to_dataframe` by name."""
        spectra = self.spectra
        if self.is_total_only:
            return self._build_total_columns()
        arrays = {
            "toy_mean": spectra.toy_mean,
            "truth": np.full(spectra.value.shape, None) if spectra.truth is None else spectra.truth,
            "low68": spectra.band68[0],
            "high68": spectra.band68[1],
            "low95": spectra.band95[0],
            "high95": spectra.band95[1],
            "bias": spectra.bias,
            "bias_error": spectra.bias_error,
            "model": self.reference.spectra,
        }
        return spectra.to_columns() | {name: array.ravel() for name, array in arrays.items()}

    def _build_total_columns(self) -> dict[str, Any]:
        """Return one row per bin of `total`, without the columns that come from the toys of one isotope."""
        total, fractions, truth = self.total, self.overview.mean_fractions, self.spectra.truth
        return {
            "isotope": ["total"] * len(total.value),
            "e_low_mev": self.edges_mev[:-1],
            "e_high_mev": self.edges_mev[1:],
            "value": total.value,
            "sigma": total.sigma,
            "truth": [None] * len(total.value) if truth is None else fractions @ truth,
            "model": fractions @ self.reference.spectra,
        }

    def format_tables(self) -> Tables:
        return format_result_tables(self)

    def build_figures(self) -> dict[str, "Figure"]:
        """Return every figure that applies to this result, by name."""
        from nuctl.decomposition.results.figures import draw_figure, list_figure_names  # imports matplotlib

        return {name: draw_figure(self, name) for name in list_figure_names(self)}

    def plot(self, figure: str | None = None) -> "Figure":
        """Draw one figure of the result.

        Args:
            figure: One of spectra, yield, data, contours, evolution, residuals, impacts, bias, budget,
                slope and correlation. The default is the first that applies.

        Raises:
            InputError: If `figure` does not apply to this result.
        """
        from nuctl.decomposition.results.figures import draw_figure  # imports matplotlib

        return draw_figure(self, figure)

    def save(self, path: PathLike, *, force: bool = False) -> Path:
        """Write an HDF5 file and return its path. Raise InputError if it exists, unless `force` is True."""
        validate_output_paths(path, force=force)
        write_bands(self, Path(path))
        return Path(path)


def read_bands(path: Path) -> Bands:
    """Read a bands file of any released format."""
    return read_bands_as(Bands, path)
