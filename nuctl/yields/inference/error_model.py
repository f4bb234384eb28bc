"""The error model of the data points: correlated offsets and fitted noise scales."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from nuctl.arrays import Array
from nuctl.nuclear.measurements.table import DEFAULT_RELATIVE_UNCERTAINTY
from nuctl.nuclear.nuclides import Target
from nuctl.yields.inference.points import EVALUATED
from nuctl.yields.model.groups import compute_decades_below_peak

HYPERBOLIC_SHAPE = 2.0  # puts about 68% of the hyperbolic distribution within one standard uncertainty
OUTLIER_PULL = 4  # a measurement with a larger |pull| is down-weighted
MIN_RELATIVE_UNCERTAINTY = 0.005
MASSES_PER_REGION = 6
HEAVY_PEAK_MASS = 139  # nearly independent of the target
NORMALISATION_SOURCE, EXPERIMENT_NOISE_SOURCE = "experiment: normalisation", "factor of each experiment"


@dataclass(frozen=True)
class ErrorSource:
    """A block of parameters with a Gaussian prior, one per label. Points with a NaN label are unaffected."""

    name: str  # stored in posterior files
    mean: float
    width: float
    labels: pd.Series
    coefficients: Array | pd.Series | float = 1.0
    min_point_count: int = 1  # a label with fewer points gets no parameter

    @cached_property
    def columns(self) -> pd.Index:
        """The sorted labels that have a parameter."""
        counts = self.labels.value_counts()
        return pd.Index(sorted(counts.index[counts >= self.min_point_count]))

    @cached_property
    def design(self) -> sparse.csr_array:
        """The design matrix [point, parameter]."""
        column_indices = self.columns.get_indexer(self.labels)
        rows = np.flatnonzero(column_indices >= 0)
        values = np.broadcast_to(self.coefficients, len(column_indices))[rows]
        shape = len(column_indices), len(self.columns)
        return sparse.csr_array((values, (rows, column_indices[rows])), shape=shape)


@dataclass(frozen=True)
class ErrorModel:
    """The distribution of the residuals: hyperbolic in ln Y or, as in the paper, Gaussian in Y.

    The hyperbolic density bounds the influence of an outlier. Unlike Student's t it is log-concave, so
    inconsistent experiments widen the posterior instead of making it multimodal.
    Residual arrays are [point, chain] or [point, draw].
    """

    is_logarithmic: bool
    is_hyperbolic: Array  # [point]; the other points are Gaussian
    observed: Array  # ln Y, or Y
    stated_uncertainty: Array  # of `observed`
    offsets: list[ErrorSource]  # add to ln Y
    scales: list[ErrorSource]  # add to the logarithm of the noise scale

    @cached_property
    def scale_design(self) -> sparse.csr_array:
        """The design matrix [point, noise parameter] of the log noise scales."""
        return stack_design_matrices(self.scales, len(self.observed))

    @cached_property
    def noise_prior(self) -> tuple[Array, Array]:
        """The mean and width of each noise parameter's Gaussian prior."""
        counts = [len(source.columns) for source in self.scales]
        mean, width = np.repeat([[source.mean, source.width] for source in self.scales], counts, axis=0).T
        return mean, width

    def compute_noise(self, noise_parameters: Array) -> Array:
        """Compute each point's noise beyond its stated uncertainty; zero if no scale applies to it."""
        has_scale = np.diff(self.scale_design.indptr) > 0
        return np.exp(self.scale_design @ noise_parameters) * has_scale

    def compute_variance(self, noise_parameters: Array) -> Array:
        """Compute each point's stated variance plus noise variance."""
        return self.stated_uncertainty**2 + self.compute_noise(noise_parameters) ** 2

    def compute_residuals(self, log_values: Array) -> Array:
        """Subtract the predictions `log_values` from `observed`, on the scale of `observed`."""
        predicted = log_values if self.is_logarithmic else np.exp(log_values)
        return self.observed.astype(predicted.dtype)[:, None] - predicted

    def compute_costs(self, squared_pulls: Array) -> tuple[Array, Array]:
        """Return the negative log-likelihood, and the robust weight (1 for a Gaussian point)."""
        shape = (HYPERBOLIC_SHAPE * self.is_hyperbolic).astype(squared_pulls.dtype)[:, None]
        root, gain = np.sqrt(1 + shape * squared_pulls), np.maximum(shape, 1)
        return gain * squared_pulls / (1 + root), gain / root

    def compute_curvature(self, squared_pulls: Array) -> Array:
        """Compute the second derivative of the cost with respect to the pull."""
        _, robust_weights = self.compute_costs(squared_pulls)
        return robust_weights / (1 + HYPERBOLIC_SHAPE * self.is_hyperbolic[:, None] * squared_pulls)

    def draw_observations(self, log_values: Array, variance: Array, rng: np.random.Generator) -> Array:
        """Draw reported yields from the likelihood, given the predictions `log_values` and `variance`."""
        pulls = rng.standard_normal(log_values.shape)
        if not self.is_logarithmic:
            return np.exp(log_values) + pulls * np.sqrt(variance)
        from scipy import stats  # slow to import

        # The hyperbolic distribution is a normal one whose variance is generalised inverse Gaussian.
        mixing = stats.geninvgauss.rvs(1, 1, size=log_values.shape, random_state=rng)
        return np.exp(log_values + pulls * np.sqrt(mixing * variance / HYPERBOLIC_SHAPE))


def stack_design_matrices(sources: list[ErrorSource], point_count: int) -> sparse.csr_array:
    """Concatenate the design matrices of `sources`, which may be empty, along the parameter axis."""
    designs = [sparse.csr_array((point_count, 0)), *(source.design for source in sources)]
    return sparse.hstack(designs, format="csr")


def split_by_source(sources: list[ErrorSource], parameters: Array) -> dict[str, pd.DataFrame]:
    """Split `parameters` [draw, parameter] into one table per source, with its labels as columns."""
    blocks = np.split(parameters, np.cumsum([len(source.columns) for source in sources]), axis=1)
    return {
        source.name: pd.DataFrame(block, columns=source.columns)
        for source, block in zip(sources, blocks, strict=False)
    }


def build_gaussian_error_model(points: pd.DataFrame) -> ErrorModel:
    """Build the error model of Eq. 2 as printed: one noise scale, in yield per fission."""
    noise = ErrorSource("noise per fission", np.log(1e-3), 2.0, pd.Series("all", index=points.index))
    observed, uncertainty = points["yield"].to_numpy(), points.uncertainty.fillna(0).to_numpy()
    return ErrorModel(False, np.zeros(len(points), bool), observed, uncertainty, [], [noise])


def build_robust_error_model(
    points: pd.DataFrame, expected_yields: Array, target: Target, emission_sigma: Array | float = 0.0
) -> ErrorModel:
    """Build the default error model.

    `expected_yields` is the prior's yield per fission at each point. `emission_sigma` is the relative error
    of the summed delayed neutrons there, from the emission probabilities; it is common to all energies.
    """
    decades = compute_decades_below_peak(expected_yields)
    is_multiplicity = points.kind.str.endswith("neutrons").to_numpy()
    relative_uncertainty = (points.uncertainty / points["yield"]).where(
        points.uncertainty > 0, DEFAULT_RELATIVE_UNCERTAINTY
    )
    min_uncertainty = np.where(is_multiplicity, 0, MIN_RELATIVE_UNCERTAINTY)
    delayed = _build_labels(points, points.kind == "delayed_neutrons")
    return ErrorModel(
        is_logarithmic=True,
        is_hyperbolic=~is_multiplicity,
        observed=np.log(points["yield"].to_numpy()),
        stated_uncertainty=np.log1p(relative_uncertainty.to_numpy()).clip(min_uncertainty),
        offsets=[
            *_build_experiment_offsets(points, decades, target),
            *_build_library_offsets(points, decades),
            ErrorSource("decay data: neutron emission", 0, 1.0, delayed, emission_sigma),
        ],
        scales=_build_noise_scales(points, decades),
    )


def _build_labels(points: pd.DataFrame, mask: pd.Series, *columns: str) -> pd.Series:
    """Join `columns` with "/" into one label per point, which is NaN outside `mask`."""
    labels = points[columns[0]].astype(str) if columns else pd.Series("", index=points.index)
    if len(columns) > 1:
        labels = labels.str.cat(points[list(columns[1:])].astype(str), sep="/")
    return labels.where(mask)


def _build_experiment_offsets(points: pd.DataFrame, decades: Array, target: Target) -> list[ErrorSource]:
    """Build the systematic offsets of experiments. The peak tilt also applies to library mass yields."""
    is_measured, is_independent = points.beam != EVALUATED, points.kind.str.endswith("independent")
    is_multiplicity = points.kind.str.endswith("neutrons")
    has_several_energies = is_measured & (points.groupby("entry").energy_MeV.transform("nunique") > 1)
    # The biases of a product cancel in its ratio between two energies.
    has_product_bias = is_measured & points.reference_energy_MeV.isna()
    depends_on_decay_data = has_product_bias & (is_independent | (points.isomer >= 0))
    peak_mass = np.where(target.mass / 2 < points.A, HEAVY_PEAK_MASS, target.mass - 1.5 - HEAVY_PEAK_MASS)
    peak_distance = (points.A - peak_mass).clip(-15, 15)

    tilt = _build_labels(points, ~is_independent & ~is_multiplicity, "entry", "energy_MeV")
    entry = _build_labels(points, is_measured, "entry")
    energy = _build_labels(points, has_several_energies, "entry", "energy_MeV")
    product = _build_labels(points, has_product_bias, "entry", "kind", "Z", "A", "isomer")
    spectrum = _build_labels(points, points.beam == "spectrum", "entry", "energy_MeV")
    shared_product = _build_labels(points, depends_on_decay_data, "Z", "A", "isomer")
    return [
        ErrorSource("tilt of the peaks", 0, 0.002, tilt, peak_distance, min_point_count=15),
        ErrorSource(NORMALISATION_SOURCE, 0, 0.03, entry),
        ErrorSource("experiment: normalisation at one energy", 0, 0.02, energy, min_point_count=3),
        ErrorSource("experiment: bias of one product", 0, 0.035, product, 1 + decades, min_point_count=2),
        ErrorSource("experiment: hardness of the spectrum", 0, 0.09, spectrum, decades, min_point_count=3),
        # Experiments use the same gamma-ray intensities, so repetition does not average that error out.
        ErrorSource("all experiments: bias of one product", 0, 0.08, shared_product, min_point_count=2),
    ]


def _build_library_offsets(points: pd.DataFrame, decades: Array) -> list[ErrorSource]:
    """Build the offsets of the library sets, whose systematics correlate many products."""
    is_fraction = (points.beam == EVALUATED) & points.kind.str.endswith("independent")
    is_above_lowest = points.energy_MeV > points.groupby("entry").energy_MeV.transform("min")
    points = points.assign(region=points.A // MASSES_PER_REGION)

    def subtract_chain_mean(values: pd.Series) -> pd.Series:
        """Subtract the yield-weighted mean over each mass chain of each library set."""
        chain_keys = [points.entry, points.energy_MeV, points.A]
        weights = points["yield"] * is_fraction
        weights /= weights.groupby(chain_keys).transform("sum")  # small fractions are not points
        return values - (values * weights).groupby(chain_keys).transform("sum")

    set_columns = "entry", "energy_MeV"
    mass_region = _build_labels(points, (points.kind == "mass") & is_above_lowest, *set_columns, "region")
    fraction_region = _build_labels(points, is_fraction, *set_columns, "region")
    fraction_set = _build_labels(points, is_fraction, *set_columns)
    charge_offset = subtract_chain_mean(points.Z)
    any_mass_region = _build_labels(points, points.kind == "mass", *set_columns, "region")
    stated_error = np.log1p(points.uncertainty / points["yield"]).fillna(0)
    fast_set = _build_labels(points, (points.kind == "mass") & (points.spectrum != ""), *set_columns)
    return [
        ErrorSource("library: stated error of the mass curve", 0, 0.5, any_mass_region, stated_error),
        ErrorSource("library: hardness of the spectrum", 0, 0.4, fast_set, decades),
        ErrorSource("library: mass curve", 0, 0.09, mass_region, 0.2 + decades),
        ErrorSource("library: charge polarisation", 0, 0.3, fraction_region, charge_offset),
        ErrorSource("library: charge width", 0, 0.15, fraction_region, subtract_chain_mean(charge_offset**2)),
        ErrorSource("library: staggering", 0, 0.05, fraction_set, subtract_chain_mean((-1.0) ** points.Z)),
    ]


def _build_noise_scales(points: pd.DataFrame, decades: Array) -> list[ErrorSource]:
    """Build the additive terms of each point's log noise scale."""
    is_measured, is_independent = points.beam != EVALUATED, points.kind.str.endswith("independent")
    mass = _build_labels(points, points.kind == "mass")
    fraction = _build_labels(points, ~is_measured & is_independent)
    measured = _build_labels(points, is_measured)
    independent = _build_labels(points, is_measured & is_independent)
    cumulative = _build_labels(points, is_measured & ~is_independent)
    spectrum = _build_labels(points, points.beam == "spectrum")
    isomeric = _build_labels(points, is_measured & (points.isomer >= 0))
    entry = _build_labels(points, is_measured, "entry")
    return [
        ErrorSource("noise of evaluated mass yields", np.log(0.015), 0.3, mass),
        ErrorSource("noise of evaluated shares", np.log(0.15), 0.1, fraction),
        ErrorSource("noise of measured independent yields", np.log(0.07), 0.5, independent),
        ErrorSource("noise of measured cumulative yields", np.log(0.03), 0.5, cumulative),
        ErrorSource("factor per decade, evaluated masses", 0.6, 0.2, mass, decades),
        ErrorSource("factor per decade, measured", 0.7, 0.2, measured, decades),
        ErrorSource("factor per decade, neutron spectrum", 0.2, 0.2, spectrum, decades),
        ErrorSource("factor for one isomeric state", 0.5, 0.3, isomeric),
        ErrorSource(EXPERIMENT_NOISE_SOURCE, 0, 0.7, entry, min_point_count=4),
    ]
