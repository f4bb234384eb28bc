"""The result of an oscillation fit: its records, tables, figures and file."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from nuctl.analyses.oscillation.parameters import STERILE_NAMES
from nuctl.analyses.oscillation.region import (
    REGION_LAYOUT,
    format_region,
    format_region_label,
    list_region_columns,
    summarize_region,
    trace_region,
)
from nuctl.analyses.oscillation.scan import SCAN_LAYOUT, Scan
from nuctl.analyses.oscillation.survival import SurvivalPoints
from nuctl.analyses.result import TabularResult
from nuctl.arrays import Array
from nuctl.decomposition.goodness import judge_fit
from nuctl.errors import InputError
from nuctl.formats.display import Rows, Tables, format_with_uncertainty
from nuctl.formats.hdf5 import ArraySpec, FileReader, Format
from nuctl.formats.records import RecordLayout
from nuctl.inference.regions import Region
from nuctl.spectra.binned_model import REFERENCE_ENTRIES, BinnedFluxModel
from nuctl.spectra.record import YIELD, Spectra, declare_spectra_arrays

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_LISTED_PULLS = 5
PARAMETER_UNIT = "1, or eV²"


class Estimate(NamedTuple):
    """One mixing parameter.

    Attributes:
        value: Its value at the best fit.
        sigma: The mean distance to the ends of the interval that exist; NaN if neither does, 0 if fixed.
        lower, upper: The ends of the interval Δχ² < 1 around the best fit; NaN where it reaches a bound.
        status: "free", "constrained" or "fixed".
    """

    value: float
    sigma: float
    lower: float
    upper: float
    status: str


_LAYOUT_ENTRIES = {
    "parameters/names": ArraySpec("parameter", "text", "The mixing parameters"),
    "parameters/statuses": ArraySpec("parameter", "text", "Whether each is free, constrained or fixed"),
    "parameters/values": ArraySpec("parameter", PARAMETER_UNIT, "Their values at the best fit"),
    "parameters/intervals": ArraySpec(
        "parameter end", PARAMETER_UNIT, "Ends of the interval Δχ² < 1; NaN at a bound", finite=False
    ),
    "parameters/correlation": ArraySpec(
        "parameter parameter", "1", "Their correlations, from the Fisher information"
    ),
    "minima/values": ArraySpec(
        "minimum parameter", PARAMETER_UNIT, "The parameters at each local minimum", field="minimum_values"
    ),
    "minima/chi2": ArraySpec("minimum", "1", "χ² there; the first is the best fit", field="minimum_chi2"),
    "dof": ArraySpec("", "1", "Degrees of freedom of the best fit"),
    "p_value": ArraySpec("", "1", "Asymptotic p-value of its χ²"),
    "null_chi2": ArraySpec("", "1", "χ² without a sterile neutrino, if its angle is free", optional=True),
    "datasets/names": ArraySpec("dataset", "text", "The datasets", field="dataset_names"),
    "datasets/chi2": ArraySpec("dataset", "1", "Their parts of χ², without priors", field="dataset_chi2"),
    "datasets/sizes": ArraySpec("dataset", "1", "Their numbers of values", field="dataset_sizes"),
    "pulls/names": ArraySpec("pull", "text", "The nuisance parameters", field="pull_names"),
    "pulls/values": ArraySpec("pull", "1", "Their fitted values, in units of their priors", field="pulls"),
    "pulls/sigmas": ArraySpec("pull", "1", "Their errors after the fit", field="pull_sigmas"),
}
_SURVIVAL_LAYOUT = RecordLayout(
    SurvivalPoints,
    {
        "survival/dataset_indices": ArraySpec("point", "1", "Dataset of each point"),
        "survival/l_over_e_m_per_mev": ArraySpec("point", "m/MeV", "Effective baseline over energy"),
        "survival/measured": ArraySpec("point", "1", "Data over the prediction without oscillation"),
        "survival/sigma": ArraySpec("point", "1", "Its error, without correlations"),
        "survival/fitted": ArraySpec("point", "1", "The same ratio for the best fit"),
    },
)
_SPECTRA_ENTRIES = (
    declare_spectra_arrays("spectra/", "The spectra at the best fit, not regularised") | REFERENCE_ENTRIES
)
_SPECTRA_FIELDS = ("edges_mev", "value", "covariance")


@dataclass(frozen=True, repr=False, eq=False)
class OscillationResult(TabularResult):
    """The best fit of the mixing parameters. `FORMAT` describes the arrays.

    Attributes:
        parameters: The `Estimate` of each mixing parameter, by name.
        chi2, dof, p_value, verdict: The goodness of the best fit.
        null_chi2: χ² without a sterile neutrino, or None unless `sin2_2theta14` is free.
        spectra: The fitted spectra, whose covariance includes the mixing; None if no dataset depends on them.
        reference: Their bins, and the flux model in them; None without `spectra`.
        survival: The measured and the fitted survival probability against L/E.
        scan: The Δχ² map, or None.
        region: The confidence region on its grid, or None.
    """

    names: Array
    statuses: Array
    values: Array
    intervals: Array
    correlation: Array
    minimum_values: Array
    minimum_chi2: Array
    dof: int
    p_value: float
    null_chi2: float | None
    dataset_names: Array
    dataset_chi2: Array
    dataset_sizes: Array
    pull_names: Array
    pulls: Array
    pull_sigmas: Array
    spectra: Spectra | None
    reference: BinnedFluxModel | None
    survival: SurvivalPoints
    scan: Scan | None
    region: Region | None = None

    TITLE: ClassVar = "Oscillation fit"
    FORMAT: ClassVar = Format(
        "oscillation",
        (1, 0),
        {
            **_LAYOUT_ENTRIES,
            **{key: entry._replace(optional=True) for key, entry in _SPECTRA_ENTRIES.items()},
            **_SURVIVAL_LAYOUT.entries,
            **SCAN_LAYOUT.optional_entries,
            **REGION_LAYOUT.optional_entries,
        },
    )

    @property
    def parameters(self) -> dict[str, Estimate]:
        estimates = {}
        for name, status, value, ends in zip(
            self.names.tolist(), self.statuses.tolist(), self.values.tolist(), self.intervals, strict=True
        ):
            distances = abs(ends[np.isfinite(ends)] - value)
            sigma = float(distances.mean()) if distances.size else np.nan
            estimates[name] = Estimate(value, sigma, float(ends[0]), float(ends[1]), status)
        return estimates

    @property
    def chi2(self) -> float:
        return float(self.minimum_chi2[0])

    @property
    def verdict(self) -> str:
        """'rejected' if `p_value` < 1e-6, 'poor' if it is below 0.01, else 'good'."""
        return judge_fit(self.p_value)

    def to_columns(self) -> dict[str, Any]:
        if self.scan:
            return self.scan.to_columns() | (list_region_columns(self.region) if self.region else {})
        columns = zip(*self.parameters.values(), strict=True)
        return {"parameter": self.names, **dict(zip(Estimate._fields, columns, strict=True))}

    def to_json_dict(self) -> dict[str, Any]:
        pulls = zip(self.pull_names.tolist(), self.pulls, self.pull_sigmas, strict=True)
        datasets = zip(self.dataset_names.tolist(), self.dataset_chi2, self.dataset_sizes, strict=True)
        document = {
            "parameters": {name: estimate._asdict() for name, estimate in self.parameters.items()},
            "correlation": self.correlation,
            **{name: getattr(self, name) for name in ("chi2", "dof", "p_value", "verdict", "null_chi2")},
            "delta_chi2": None if self.null_chi2 is None else self.null_chi2 - self.chi2,
            "minima": [
                {**dict(zip(self.names.tolist(), values, strict=True)), "chi2": chi2}
                for values, chi2 in zip(self.minimum_values, self.minimum_chi2, strict=True)
            ],
            "datasets": [{"name": name, "chi2": chi2, "values": size} for name, chi2, size in datasets],
            "pulls": {name: {"value": value, "sigma": sigma} for name, value, sigma in pulls},
            "spectra": self.spectra
            and {name: getattr(self.spectra, name) for name in ("isotopes", "edges_mev", "value", "sigma")},
            "survival": self.survival._asdict(),
            "scan": self.scan and self.scan.to_json_dict() | self._summarize_grid_minimum(self.scan),
            "region": self.scan and self.region and summarize_region(self.region, self.scan.grid),
        }
        return json.loads(
            json.dumps(document, default=lambda array: array.tolist()), parse_constant=lambda _: None
        )

    def format_tables(self) -> Tables:
        tables = {"Mixing parameters": self._format_parameters(), "Fit": self._format_fit()}
        if self.scan:
            tables["Scan"] = self._format_scan(self.scan)
        if self.scan and self.region:
            tables["Confidence region"] = format_region(self.region, self.scan.grid)
        if len(self.minimum_chi2) > 1:
            is_varied = np.ptp(self.minimum_values, axis=0) * (self.statuses == "free") > 0
            rows = zip(self.minimum_chi2[1:] - self.chi2, self.minimum_values[1:, is_varied], strict=True)
            tables["Other local minima"] = [
                ["Δχ²", *self.names[is_varied].tolist()],
                *([f"{delta_chi2:.2f}", *map("{:.4g}".format, values)] for delta_chi2, values in rows),
            ]
        if self.spectra:
            yields = ([isotope, str(self.spectra[isotope].integral)] for isotope in self.spectra.isotopes)
            tables["Fitted yields"] = [["Isotope", YIELD], *yields]
        if self.pulls.size:
            pull_rows = (
                [str(self.pull_names[index]), f"{self.pulls[index]:+.2f} ± {self.pull_sigmas[index]:.2f}"]
                for index in np.argsort(-abs(self.pulls))[:MAX_LISTED_PULLS]
            )
            tables["Largest pulls"] = [["Systematic", "Pull"], *pull_rows]
        return tables

    def plot(self) -> "Figure":
        """Draw the survival probability against L/E."""
        from nuctl.plots.oscillation import draw_survival  # imports matplotlib

        indices, *columns = self.survival
        return draw_survival(
            {
                str(self.dataset_names[index]): [column[indices == index] for column in columns]
                for index in np.unique(indices)
            }
        )

    def plot_scan(self) -> "Figure":
        """Draw the Δχ² map with its contours. Raise InputError if there is no scan."""
        from nuctl.plots.oscillation import draw_scan  # imports matplotlib

        if not self.scan:
            raise InputError("the result has no scan; fit again with `scan`")
        best = {name: self.parameters[name].value for name in self.scan.grid.names}
        return draw_scan(self.scan.grid.axes, self.scan.delta_chi2, self.trace_contours(), best)

    def trace_contours(self) -> dict[str, list[Array]]:
        """Return the contour of `region` by its label, and those of Wilks' theorem if it is the method."""
        if not (self.scan and self.region):
            return {}
        region, grid = self.region, self.scan.grid
        wilks_contours = self.scan.trace_wilks_contours() if region.method == "wilks" else {}
        contours = {format_region_label("wilks", level): lines for level, lines in wilks_contours.items()}
        return contours | {
            format_region_label(region.method, region.confidence_level): trace_region(region, grid)
        }

    def build_figures(self) -> dict[str, "Figure"]:
        return {"survival": self.plot()} | ({"scan": self.plot_scan()} if self.scan else {})

    def _summarize_grid_minimum(self, scan: Scan) -> dict[str, float | None]:
        """Return the lowest χ² of the grid, and the Δχ² of no sterile neutrino from it."""
        chi2 = self.chi2 + scan.flat_delta_chi2.min()
        return {"chi2": chi2, "null_delta_chi2": None if self.null_chi2 is None else self.null_chi2 - chi2}

    def _format_parameters(self) -> Rows:
        rows = [["Parameter", "Value", "Interval Δχ² < 1", "Status"]]
        has_sterile = any(self.parameters[name].status == "free" for name in STERILE_NAMES)
        for name, (value, sigma, lower, upper, status) in self.parameters.items():
            if status != "fixed":
                interval = " to ".join("bound" if np.isnan(end) else f"{end:.4g}" for end in (lower, upper))
                rows.append([name, _format_estimate(value, sigma), interval, status])
            elif has_sterile or name not in STERILE_NAMES or self.parameters[STERILE_NAMES[0]].value:
                rows.append([name, f"{value:.4g}", "", status])
        return rows

    def _format_fit(self) -> Rows:
        rows = [["Quantity", "Value"], ["χ² / dof", f"{self.chi2:.2f} / {self.dof}"]]
        rows += [["p-value", f"{self.p_value:.2g}"], ["Verdict", self.verdict]]
        if self.null_chi2 is not None:
            rows.append(["χ² without a sterile neutrino", f"{self.null_chi2:.2f}"])
            rows.append(["Δχ²", f"{self.null_chi2 - self.chi2:z.2f}"])
        datasets = zip(self.dataset_names, self.dataset_chi2, self.dataset_sizes, strict=True)
        if len(self.dataset_names) > 1:
            rows += [[f"χ² / values of {name}", f"{chi2:.1f} / {size}"] for name, chi2, size in datasets]
        return rows

    def _format_scan(self, scan: Scan) -> Rows:
        rows = [["Quantity", "Value"]]
        for name, axis in scan.grid.axes.items():
            rows.append([f"Axis of {name}", f"{len(axis)} points from {axis[0]:.4g} to {axis[-1]:.4g}"])
        chi2, null_delta_chi2 = self._summarize_grid_minimum(scan).values()
        rows.append(["Lowest point", ", ".join(map("{:.4g}".format, scan.best_theta.values()))])
        rows.append(["Its χ²", f"{chi2:.2f}"])
        if null_delta_chi2 is not None:
            rows.append(["Δχ² of no sterile neutrino", f"{null_delta_chi2:z.2f}"])
        if len(scan.names) == 1 and self.region and self.region.method == "wilks":
            for level, intervals in scan.trace_wilks_contours().items():
                text = ", ".join("{:.4g} to {:.4g}".format(*ends.ravel()) for ends in intervals)
                rows.append([f"{100 * level:.3g}% by Wilks, within the grid", text or "none"])
        return rows

    def serialize(self) -> dict[str, Any]:
        arrays = RecordLayout(type(self), _LAYOUT_ENTRIES).serialize(self)
        if (spectra := self.spectra) and self.reference:
            arrays |= {f"spectra/{name}": getattr(spectra, name) for name in _SPECTRA_FIELDS}
            arrays |= self.reference.serialize()
        arrays |= SCAN_LAYOUT.serialize(self.scan) | REGION_LAYOUT.serialize(self.region)
        return arrays | _SURVIVAL_LAYOUT.serialize(self.survival)

    @classmethod
    def deserialize(cls, file: FileReader) -> Self:
        spectra, reference = None, None
        if any(f"spectra/{name}" in file for name in _SPECTRA_FIELDS):
            edges_mev, value, covariance = (file[f"spectra/{name}"] for name in _SPECTRA_FIELDS)
            reference = BinnedFluxModel.read(file)
            spectra = Spectra(edges_mev, value, covariance, isotopes=reference.isotopes)
        return RecordLayout(cls, _LAYOUT_ENTRIES).read(
            file,
            settings=file.settings,
            spectra=spectra,
            reference=reference,
            survival=_SURVIVAL_LAYOUT.read(file),
            scan=SCAN_LAYOUT.read_optional(file),
            region=REGION_LAYOUT.read_optional(file),
        )


def _format_estimate(value: float, sigma: float) -> str:
    """Return 'value ± sigma', with a common power of ten if both are below 0.01."""
    if np.isnan(sigma):
        return f"{value:.4g}, undetermined"
    if not 0 < (magnitude := max(abs(value), sigma)) < 0.01:
        return format_with_uncertainty(value, sigma)
    exponent = int(np.floor(np.log10(magnitude)))
    return f"({format_with_uncertainty(value / 10**exponent, sigma / 10**exponent)})e{exponent}"
