"""Bands as text tables and as JSON."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from nuctl.arrays import Array
from nuctl.decomposition.goodness import Chi2
from nuctl.decomposition.results.missing_total import MISSING_TOTAL_NOTES, format_missing_total
from nuctl.decomposition.results.records import Agreement, BandsData, Quality
from nuctl.formats.display import Rows, Tables, format_with_uncertainty
from nuctl.spectra.folding import are_edges_equal
from nuctl.spectra.isotopes import MAIN_ISOTOPES, MEASURED_ISOTOPE_INDICES
from nuctl.spectra.record import SPECTRUM, YIELD, format_bin_labels

MAX_BINS_SHOWN = 60
MAX_SYSTEMATICS_SHOWN = 8
OUTLIER_PULL_SIGMAS = 3.0  # in units of the pull's expected standard deviation
VERDICT_LABELS = {"good": "good", "poor": "POOR: look at the residuals", "rejected": "REJECTED by the data"}


class _FittedPull(NamedTuple):
    name: str
    value: float
    sigma: float

    @property
    def significance(self) -> float:
        """|value| over the standard deviation that a fitted pull is expected to have, √(1 - sigma²)."""
        return abs(self.value) / np.sqrt(max(1 - self.sigma**2, 0.01))


def build_json_summary(bands: BandsData) -> dict[str, Any]:
    """Return the dictionary that `nuctl aggregate --json` prints."""
    quantities, systematic_errors = _compute_systematic_errors(bands)
    yields = {isotope: _summarize_yield(bands, index) for index, isotope in enumerate(bands.isotopes)}
    return asdict(bands.quality) | {
        "p_is_bound": bands.quality.p_is_bound,
        "verdict": bands.quality.verdict,
        "method": bands.method,
        "total_only": bands.is_total_only,
        "total": _summarize_total(bands),
        "yields": {} if bands.is_total_only else yields,
        "pulls": {pull.name: {"value": pull.value, "sigma": pull.sigma} for pull in _list_pulls(bands)},
        "systematics": {
            name: dict(zip(quantities, errors.tolist(), strict=True))
            for name, errors in systematic_errors.items()
        },
        **(_summarize_agreement(bands.agreement) if bands.agreement else {}),
    }


def format_result_tables(bands: BandsData, *, complete: bool = False) -> Tables:
    """Return the tables of a result. Long tables are truncated or omitted unless `complete` is True."""
    energy_range = f"from {bands.edges_mev[0]:g} to {bands.edges_mev[-1]:g} MeV"
    quality_title = "Partial result" if bands.quality.missing else "Fit"
    if bands.is_total_only:
        tables = {f"Total yield {energy_range} ({YIELD})": _format_total_table(bands)}
    else:
        tables = {f"Yields {energy_range} ({YIELD})": _format_yield_table(bands)}
    tables[quality_title] = _format_quality_table(bands.quality, bands.method)
    tables |= format_missing_total(bands.missing_total)
    if bands.agreement:
        tables["Datasets"] = _format_agreement_table(bands.agreement)
    if bands.impacts:
        quantities, systematic_errors = _compute_systematic_errors(bands)
        shown_errors = list(systematic_errors.items())[: None if complete else MAX_SYSTEMATICS_SHOWN]
        tables["Errors of the yields from the systematics"] = [
            ["", *quantities],
            *([name, *_format_errors(errors)] for name, errors in shown_errors),
        ]
    if pulls := _list_pulls(bands) if complete else _list_outlier_pulls(bands):
        tables["Fitted pulls" if complete else "Pulls that stand out"] = [
            ["Systematic", "Pull, in prior widths"],
            *([pull.name, f"{pull.value:+z.2f} ± {pull.sigma:.2f}"] for pull in pulls),
        ]
    if 1 < len(bands.centres_mev) <= (np.inf if complete else MAX_BINS_SHOWN):
        tables[f"Spectra ({SPECTRUM})"] = _format_spectra_table(bands)
    return tables


def format_comparison_tables(results: Mapping[str, BandsData]) -> Tables:
    """Tabulate the yields of `results`, and compare the spectra with the first if the bins are equal."""
    baseline, indices = next(iter(results.values())), MEASURED_ISOTOPE_INDICES
    baseline_value, baseline_sigma = baseline.spectra.value[indices], baseline.spectra.sigma[indices]
    rows = [["Run", "Method", *(MAIN_ISOTOPES[i] for i in indices), "Largest shift", "Ratio of errors"]]
    for name, bands in results.items():
        yield_cells = [format_with_uncertainty(bands.yields.value[i], bands.yields.sigma[i]) for i in indices]
        comparison_cells = ["", ""]
        has_same_variable = bands.energy_label == baseline.energy_label
        if bands.is_total_only:
            yield_cells = [f"total {bands.total.integral}", "not separated"]
        elif (
            bands is not baseline
            and not baseline.is_total_only
            and has_same_variable
            and are_edges_equal(bands.edges_mev, baseline.edges_mev)
        ):
            max_shift = abs((bands.spectra.value[indices] - baseline_value) / baseline_sigma).max()
            error_ratios = bands.spectra.sigma[indices] / baseline_sigma
            comparison_cells = [f"{max_shift:.2f} σ", f"{error_ratios.min():.2f} to {error_ratios.max():.2f}"]
        rows.append([name, bands.method, *yield_cells, *comparison_cells])
    return {f"Yields ({YIELD}), and the bins against the first run": rows}


def format_p_value(p_value: float, *, is_bound: bool = False) -> str:
    """Format `p_value` to two significant digits, prefixed by '<' if it is an upper bound."""
    return "< 1e-300" if p_value < 1e-300 else f"{'< ' * is_bound}{p_value:.2g}"


def _compute_systematic_errors(bands: BandsData) -> tuple[tuple[str, ...], dict[str, Array]]:
    """Return the names of the measured yields, and their errors by systematic in descending order."""
    if not bands.is_total_only:
        return bands.isotopes, bands.impacts.compute_systematic_errors() if bands.impacts else {}
    errors = bands.impacts.compute_errors_of_sum(bands.overview.mean_fractions) if bands.impacts else {}
    return ("total",), {name: np.array([error]) for name, error in errors.items()}


def _summarize_total(bands: BandsData) -> dict[str, Any] | None:
    if bands.missing_total == "dropped":
        return None
    note = {"note": MISSING_TOTAL_NOTES[bands.missing_total]} if bands.missing_total else {}
    return bands.total.integral._asdict() | {"fuel": bands.overview.mean_fractions.tolist()} | note


def _summarize_yield(bands: BandsData, isotope_index: int) -> dict[str, Any]:
    yields = bands.yields
    field_names = ("value", "sigma", "band68", "band95", "toy_mean", "bias", "bias_error")
    return {name: getattr(yields, name)[..., isotope_index].tolist() for name in field_names} | {
        "truth": None if yields.truth is None else yields.truth[isotope_index].item(),
        "budget": dict(zip(bands.sources.tolist(), yields.budget[:, isotope_index].tolist(), strict=True)),
    }


def _summarize_agreement(agreement: Agreement) -> dict[str, Any]:
    compatibility = Chi2(*agreement.compatibility.tolist())
    datasets = zip(agreement.names.tolist(), agreement.chi2.tolist(), agreement.values.tolist(), strict=True)
    return {
        "datasets": {
            name: {"chi2": chi2, "values": int(value_count)} for name, chi2, value_count in datasets
        },
        "compatibility": {
            "chi2": compatibility.value,
            "dof": int(compatibility.dof),
            "p_value": compatibility.p_value,
        },
    }


def _list_pulls(bands: BandsData) -> list[_FittedPull]:
    if bands.pull_names is None or bands.pulls is None or bands.pull_errors is None:
        return []
    columns = (bands.pull_names.tolist(), bands.pulls.tolist(), bands.pull_errors.tolist())
    return list(map(_FittedPull, *columns, strict=True))


def _list_outlier_pulls(bands: BandsData) -> list[_FittedPull]:
    """Return the most significant pulls above OUTLIER_PULL_SIGMAS, in descending order."""
    outliers = [pull for pull in _list_pulls(bands) if pull.significance > OUTLIER_PULL_SIGMAS]
    outliers.sort(key=lambda pull: (pull.significance, pull.name), reverse=True)
    return outliers[:MAX_SYSTEMATICS_SHOWN]


def _format_errors(sigmas: Iterable[float]) -> list[str]:
    return [f"± {sigma:.3f}" for sigma in sigmas]


def _format_total_table(bands: BandsData) -> Rows:
    fractions, true_yields = bands.overview.mean_fractions, bands.yields.truth
    fuel = (f"{isotope} {fraction:.3f}" for isotope, fraction in zip(bands.isotopes, fractions, strict=True))
    return [
        ["", "Value"],
        ["Result", str(bands.total.integral)],
        *([] if true_yields is None else [["Truth", f"{fractions @ true_yields:.3f}"]]),
        ["Flux model", str(bands.reference.model.combine(fractions).integral)],
        ["Fuel", ", ".join(fuel)],
        ["Isotopes", "not separated, because the fuel does not vary"],
    ]


def _format_yield_table(bands: BandsData) -> Rows:
    yields = bands.yields
    truth_rows = [] if yields.truth is None else [["Truth", *(f"{value:.3f}" for value in yields.truth)]]
    budget_rows = [
        [f"  {source}", *_format_errors(sigmas)]
        for source, sigmas in zip(bands.sources, yields.budget, strict=True)
    ]
    return [
        ["", *bands.isotopes],
        ["Result", *map(format_with_uncertainty, yields.value, yields.sigma, strict=True)],
        *truth_rows,
        *budget_rows,
        ["Mean - mode" if bands.quality.r_hat else "Toy bias", *map("{:+z.3f}".format, yields.bias)],
        ["  Monte Carlo", *_format_errors(yields.bias_error)],
    ]


def _format_quality_table(quality: Quality, method: str) -> Rows:
    cells = {
        "Method": method,
        "χ²/dof": f"{quality.chi2:.1f}/{quality.dof}",
        "p": format_p_value(quality.p_value, is_bound=quality.p_is_bound),
    }
    if quality.r_hat:
        cells |= {"Draws": f"{quality.toys:,}", "R-hat": f"{quality.r_hat:.3f}", "ESS": f"{quality.ess:,.0f}"}
    else:
        cells |= {"Toys": f"{quality.toys:,}", "Failed": f"{quality.failed:,}"}
    if quality.missing:
        cells["Missing"] = f"{quality.missing:,}"
    cells["Verdict"] = VERDICT_LABELS[quality.verdict]
    return [list(cells), list(cells.values())]


def _format_agreement_table(agreement: Agreement) -> Rows:
    delta_chi2 = Chi2(*agreement.compatibility)
    datasets = zip(agreement.names, agreement.chi2, agreement.values, strict=True)
    return [
        ["", "χ²", "Values, or dof", "p"],
        *([str(name), f"{chi2:.1f}", f"{value_count:,.0f}", ""] for name, chi2, value_count in datasets),
        [
            "Compatibility",
            f"{delta_chi2.value:.1f}",
            f"{delta_chi2.dof:.0f}",
            format_p_value(delta_chi2.p_value),
        ],
    ]


def _format_spectra_table(bands: BandsData) -> Rows:
    spectra = bands.spectra
    columns = [[f"{bands.energy_label} (MeV)", *format_bin_labels(bands.edges_mev)]]
    for name, weights in bands.measured_weights.items():
        spectrum = spectra.combine(weights)
        columns.append([name, *map(format_with_uncertainty, spectrum.value, spectrum.sigma, strict=True)])
        if spectra.truth is not None:
            columns.append(["Truth", *(f"{value:.4f}" for value in weights @ spectra.truth)])
    return [list(row) for row in zip(*columns, strict=True)]
