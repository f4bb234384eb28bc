"""Published values with a covariance: yields against fission fractions, or spectra."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any, ClassVar

import numpy as np

from nuctl.arrays import Array
from nuctl.formats.hdf5 import ArraySpec, FileReader
from nuctl.formats.records import RecordLayout
from nuctl.reactor.data.table_baselines import TableBaselines
from nuctl.reactor.fuel import summarize_fuel, summarize_leu_cycle
from nuctl.reactor.oscillation_settings import Oscillation, mask_uncertain_parameters
from nuctl.spectra.binned_model import BinnedFluxModel
from nuctl.spectra.isotopes import (
    MAIN_ISOTOPES,
    MEASURED_ISOTOPE_INDICES,
    PU239,
    Isotopes,
    list_fraction_columns,
    read_isotopes,
    reindex_isotopes,
)
from nuctl.spectra.record import YIELD

MAX_ROWS = 2000
MIXTURE_LABEL = "total"
# A file has all arrays of a group, or none.
OPTIONAL_GROUPS = (
    ("mean_fractions", "fraction_slopes"),
    ("latent_design", "latent_offset", "latent_covariance"),
)
MISSING_TOTAL_NOTE = (
    "the published spectra of 235U and 239Pu include no total; if they come from one fit, the errors of "
    "every sum over the isotopes are too large"
)
# A common mode that is linear in f239 within this relative tolerance is treated as a shared normalization.
LINEARITY_TOLERANCE = 0.05
MODE_ITERATION_COUNT = 40


def list_slope_columns(isotopes: Isotopes) -> list[str]:
    """Return the table column of each fission fraction's slope against f239."""
    return [f"{name}_slope" for name in list_fraction_columns(isotopes)]


@dataclass(frozen=True, eq=False)
class YieldTable:
    """Rows that each hold the yield of one mixture of isotopes in one energy bin. See `ENTRIES`."""

    fission_fractions: Array  # [row, 1, isotope]
    yields: Array
    yield_covariance: Array
    bins: Array  # [row]
    relative_covariance: Array | None = None
    smearing: Array | None = None
    free_scale: bool = False
    has_prior: Array | None = field(default=None, kw_only=True)
    mean_fractions: Array | None = field(default=None, kw_only=True)
    fraction_slopes: Array | None = field(default=None, kw_only=True)
    latent_design: Array | None = field(default=None, kw_only=True)
    latent_offset: Array | None = field(default=None, kw_only=True)
    latent_covariance: Array | None = field(default=None, kw_only=True)
    isotopes: Isotopes = field(default=MAIN_ISOTOPES, kw_only=True)
    baselines: TableBaselines | None = field(default=None, kw_only=True)
    # The factor [row, isotope] of `apply_mixing` on the model. It is not stored.
    survival_ratio: Array | None = field(default=None, kw_only=True)

    ENTRIES: ClassVar = {
        "fission_fractions": ArraySpec("sample reactor isotope", "1", "Fission fractions of each row"),
        "yields": ArraySpec("sample", YIELD, "Yield of each row, integrated over its bin", optional=True),
        # Release 0.2.0 would count a posterior's priors twice. With this key, it rejects the file.
        "posterior_yields": ArraySpec(
            "sample", YIELD, "In place of `yields` if there is `has_prior`", optional=True, field="yields"
        ),
        "yield_covariance": ArraySpec("sample sample", f"({YIELD})²", "Absolute covariance of the yields"),
        "bins": ArraySpec("sample", "1", "Bin index of each row"),
        "relative_covariance": ArraySpec(
            "sample sample", "1", "Additional covariance, relative to the fitted yields", optional=True
        ),
        "smearing": ArraySpec(
            "sample sample", "1", "Matrix applied to the model before the comparison", optional=True
        ),
        "free_scale": ArraySpec("", "1", "Whether the normalization of the table is free"),
        "has_prior": ArraySpec(
            "isotope",
            "1",
            "If the rows are a posterior: the isotopes whose priors it includes",
            optional=True,
        ),
        "mean_fractions": ArraySpec("isotope", "1", "Mean fuel of the experiment", optional=True),
        "fraction_slopes": ArraySpec("isotope", "1", "Slopes of its fractions against f239", optional=True),
        "latent_design": ArraySpec(
            "sample isotope bin",
            "MeV",
            "Dependence of a posterior on priors that it does not show",
            optional=True,
        ),
        "latent_offset": ArraySpec("sample", YIELD, "That map at the centre of those priors", optional=True),
        "latent_covariance": ArraySpec(
            "sample sample", f"({YIELD})²", "The part of the covariance due to those priors", optional=True
        ),
        **TableBaselines.ENTRIES,
    }

    @classmethod
    def read(cls, file: FileReader, prefix: str = "") -> YieldTable:
        """Read the table whose keys start with `prefix`, on the isotope axis of `file`."""
        for group in OPTIONAL_GROUPS:
            if any(prefix + key in file for key in group):
                file.require_arrays(*(prefix + key for key in group))
        layout = _build_layout(is_posterior=f"{prefix}has_prior" in file)
        baselines = TableBaselines.read(file, prefix)
        return layout.read(
            file, prefix, isotopes=read_isotopes(file), baselines=baselines, survival_ratio=None
        )

    def serialize(self) -> dict[str, Any]:
        """Return the arrays by the keys of `ENTRIES`."""
        arrays = _build_layout(is_posterior=self.has_prior is not None).serialize(self)
        return arrays | (self.baselines.serialize() if self.baselines else {})

    @property
    def values(self) -> Array:
        """The yields, under the name that `Samples` has for its observations."""
        return self.yields

    def list_present_isotopes(self) -> list[str]:
        """Return the isotopes that have a nonzero fraction in any row."""
        return list(compress(self.isotopes, self.fission_fractions.any(axis=(0, 1))))

    def select_isotopes(self, isotopes: Isotopes) -> YieldTable:
        """Return the table on the axis `isotopes`, in which added isotopes have a fraction of 0."""
        arrays: dict[str, Any] = {
            name: reindex_isotopes(array, self.isotopes, isotopes, spec.axes.split().index("isotope"))
            for name, spec in self.ENTRIES.items()
            if "isotope" in spec.axes and (array := getattr(self, name)) is not None
        }
        return replace(self, isotopes=isotopes, **arrays)

    def scale_rows(self, factors: Array) -> YieldTable:
        """Convert the unit of each row by `factors` [row]. The table must not have `latent_*` arrays yet."""
        return replace(
            self,
            yields=self.yields * factors,
            yield_covariance=self.yield_covariance * np.outer(factors, factors),
            smearing=None if self.smearing is None else factors[:, None] * self.smearing / factors,
        )

    def apply_mixing(self, mixing: Oscillation, reference: BinnedFluxModel) -> YieldTable:
        """Return the same values with the design matrix for `mixing`. Without baselines, it is unchanged."""
        if self.baselines is None:
            return self
        return replace(self, survival_ratio=self.baselines.compute_ratio(mixing, reference, self.bins))

    def drop_mixing_errors(self, names: Collection[str]) -> YieldTable:
        """Remove from the covariance the errors that the import added for the parameters `names`."""
        if self.baselines is None:
            return self
        shifts = self.baselines.mixing_shifts[mask_uncertain_parameters(names)]
        return replace(self, yield_covariance=self.yield_covariance - shifts.T @ shifts)

    def list_row_labels(self) -> list[str]:
        """Return the isotope of each row, or MIXTURE_LABEL if it has several."""
        return [
            self.isotopes[fractions.argmax()] if np.count_nonzero(fractions) == 1 else MIXTURE_LABEL
            for fractions in self.fission_fractions[:, 0]
        ]

    def build_composition_columns(self) -> dict[str, Array]:
        """Return the columns in which a table of spectra states its fuel and the priors that it includes."""
        labels, fractions = np.array(self.list_row_labels()), self.fission_fractions[:, 0]
        columns: dict[str, Array] = {}
        if self.mean_fractions is not None and self.fraction_slopes is not None:
            fuel = np.where((labels == MIXTURE_LABEL)[:, None], fractions, self.mean_fractions)
            slopes = np.tile(self.fraction_slopes, (len(fuel), 1))
            names = (*list_fraction_columns(self.isotopes), *list_slope_columns(self.isotopes))
            columns = dict(zip(names, np.hstack([fuel, slopes]).T, strict=True))
        if len(set(labels)) > 1:
            columns["has_prior"] = (~fractions[:, ~self.prior_mask].any(axis=1)).astype(int)
        return columns

    def compute_fuel_fractions(self) -> tuple[Array, Array]:
        """Return the fission fractions [isotope, row], and a weight of 1 for each row.

        Rows that contain only isotopes of `has_prior` are omitted, because they measure no fuel. A posterior
        with a prior on 235U or 239Pu has measured one fuel, its mean.
        """
        if self.prior_mask[MEASURED_ISOTOPE_INDICES].any() and self.mean_fractions is not None:
            return self.mean_fractions[:, None], np.ones(1)
        fractions = self.fission_fractions[:, 0]
        fractions = fractions[fractions[:, ~self.prior_mask].any(axis=1)]
        return fractions.T, np.ones(len(fractions))

    def compute_mean_fuel(self) -> tuple[Array, Array]:
        """Return the experiment's mean fission fractions [isotope], and their slopes against f239."""
        if self.mean_fractions is not None and self.fraction_slopes is not None:
            return self.mean_fractions, self.fraction_slopes
        fractions = self.fission_fractions[:, 0].T
        if (fractions.max(axis=0) > 0.999).all() and np.ptp(fractions.argmax(axis=0)):
            return summarize_leu_cycle(self.isotopes)  # spectra of single isotopes do not determine the fuel
        return summarize_fuel(fractions)

    @property
    def prior_mask(self) -> Array:
        """The mask [isotope] of `has_prior`, which is all False unless the table is a posterior."""
        return np.zeros(len(self.isotopes), bool) if self.has_prior is None else self.has_prior.astype(bool)

    def split_whitening(self, covariance: Array, is_conditioned: Array) -> tuple[Array, Array]:
        """Factorize the rows' distribution into a conditional and a marginal one.

        Args:
            covariance: The covariance of the rows.
            is_conditioned: The mask [isotope] of the isotopes of the marginal distribution.

        Returns:
            Two maps [value, row] to independent values of unit variance. The first gives the distribution
            of the other isotopes at fixed `is_conditioned`. The second does not depend on those others.
        """
        whitening = np.linalg.inv(np.linalg.cholesky(covariance))
        if not is_conditioned.any():
            return whitening, whitening[:0]
        in_bin = self.bins[:, None] == np.unique(self.bins)
        design = self.fission_fractions[:, 0, ~is_conditioned, None] * in_bin[:, None]
        directions, singular_values, _ = np.linalg.svd(design.reshape(len(design), -1), full_matrices=False)
        directions = directions[:, singular_values > 1e-9]
        if self.smearing is not None:
            directions = self.smearing @ directions
        rotated = np.linalg.qr(whitening @ directions, "complete")[0].T @ whitening
        return rotated[: directions.shape[1]], rotated[directions.shape[1] :]

    def build_design_matrix(self, edges_mev: Array) -> Array:
        """Return the linear map from spectra to rows, as [row, isotope, bin]."""
        design = self.fission_fractions.mT * np.diag(np.diff(edges_mev))[self.bins][:, None]
        if self.survival_ratio is not None:
            design = design * self.survival_ratio[..., None]
        return design if self.smearing is None else np.tensordot(self.smearing, design, 1)

    def compute_covariance(self, expected: Array) -> Array:
        """Return the total covariance [row, row] for the fitted yields `expected`.

        Scaling errors by the measured yields would bias the fit low (Peelle's puzzle), so the relative
        covariance is scaled by `expected`. The absolute one may have been scaled by the data; smoothing its
        shared normalization in f239 makes it unbiased in either case.
        """
        if self.has_prior is not None:
            return self.yield_covariance  # the authors' fit is reproduced as it is
        if self.relative_covariance is None:
            return self._smoothed_covariance
        return self._smoothed_covariance + self.relative_covariance * np.outer(expected, expected)

    @cached_property
    def _smoothed_covariance(self) -> Array:
        """`yield_covariance` with its common mode replaced by a linear function of f239 in each bin."""
        covariance = self.yield_covariance
        # The mode is fitted to the off-diagonal elements alone, which preserves the independent errors.
        off_diagonal = covariance - np.diag(np.diag(covariance))
        yield_products = self.yields.sum() ** 2 - self.yields @ self.yields
        mode = self.yields * np.sqrt(abs(off_diagonal.sum()) / (yield_products or 1))
        for _ in range(MODE_ITERATION_COUNT if mode.any() and len(mode) > 3 else 0):
            mode = (mode + off_diagonal @ mode / (mode @ mode - mode**2).clip(min=1e-300)) / 2
        bin_indicators = self.bins[:, None] == np.unique(self.bins)
        linear_basis = np.hstack([bin_indicators, bin_indicators * self.fission_fractions[:, :, PU239]])
        linear_mode = linear_basis @ np.linalg.lstsq(linear_basis, mode)[0]
        smoothed = covariance - np.outer(mode, mode) + np.outer(linear_mode, linear_mode)
        is_linear = np.linalg.norm(mode - linear_mode) < LINEARITY_TOLERANCE * np.linalg.norm(mode)
        return smoothed if is_linear and np.linalg.eigvalsh(smoothed)[0] > 0 else covariance


def get_yields_key(is_posterior: bool) -> str:
    """Return the key under which a file stores `YieldTable.yields`."""
    return "posterior_yields" if is_posterior else "yields"


def _build_layout(*, is_posterior: bool) -> RecordLayout[YieldTable]:
    """Return the layout of the arrays, with one required key for the yields."""
    entries = {key: entry for key, entry in YieldTable.ENTRIES.items() if key not in TableBaselines.ENTRIES}
    key = get_yields_key(is_posterior)
    entries[key] = entries[key]._replace(optional=False)
    del entries[get_yields_key(not is_posterior)]
    return RecordLayout(YieldTable, entries)
