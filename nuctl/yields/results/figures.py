"""The figures of a yield evaluation: selects the data series that `nuctl.plots.yields` draws."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import sparse

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.nuclear.measurements.table import ANY_STATE
from nuctl.nuclear.nuclides import format_product_name, get_charge, get_mass_number
from nuctl.plots.yields import (
    BandSeries,
    MeasuredPoints,
    PointSeries,
    YieldPanel,
    draw_element,
    draw_losses,
    draw_nuclide,
)
from nuctl.yields.evaluation import UNINFORMED
from nuctl.yields.inference.points import build_quantity_matrix
from nuctl.yields.model.groups import build_sum_matrix
from nuctl.yields.results.posterior import Posterior
from nuctl.yields.results.prediction import KINDS, MAX_PLOTTED_ENERGY_COUNT, YieldPrediction


def build_figures(
    posterior: Posterior,
    prediction: YieldPrediction,
    compared_posteriors: Sequence[Posterior],
    products: Sequence[tuple[int, int | None]],
) -> dict[str, Figure]:
    """Build the figures of `prediction`, a prediction of `posterior`, by name.

    Each of `products` is (Z, A) for a nuclide, or (Z, None) for an element. Raise InputError if one is not on
    the product grid.
    """
    posteriors, states = [posterior, *compared_posteriors], posterior.evaluation.states
    losses = [
        (result.label, result.report.losses if result.report else np.empty((0, 2))) for result in posteriors
    ]
    figures = {"mass_and_charge": prediction.plot(), "losses": draw_losses(losses)}
    for charge, mass in products:
        name = format_product_name(charge, mass)
        if not ((get_charge(states) == charge) & (mass is None or get_mass_number(states) == mass)).any():
            raise InputError(f"{name} is outside the network's grid of products")
        if mass is None:
            figures[name] = _build_element_figure(posteriors, prediction, charge)
        else:
            figures[name] = _build_nuclide_figure(posteriors, charge, mass)
    return figures


def _build_nuclide_figure(posteriors: Sequence[Posterior], charge: int, mass: int) -> Figure:
    """Plot a nuclide's independent and cumulative yields, summed over isomers, against energy."""
    panels = {}
    for kind in KINDS:
        points = _select_measurements(posteriors[0], kind, charge)
        points = points[(mass == points.A) & (points.spectrum == "")]
        panel = _build_energy_panel(posteriors, _build_matrices(posteriors, kind, charge, [mass]))
        panels[kind] = panel._replace(measured=_convert_measurements(points, "energy_MeV"))
    return draw_nuclide(format_product_name(charge, mass), panels)


def _build_element_figure(
    posteriors: Sequence[Posterior], prediction: YieldPrediction, charge: int
) -> Figure:
    """Plot an element's independent yield against energy, and its isotopes at each predicted energy."""
    evaluation = posteriors[0].evaluation
    masses = get_mass_number(evaluation.target.grid[get_charge(evaluation.target.grid) == charge])
    matrices = _build_matrices(posteriors, "independent", charge, masses)
    isotope_sum = build_sum_matrix(np.zeros_like(masses))
    energy_panel = _build_energy_panel(posteriors, [isotope_sum @ matrix for matrix in matrices])

    # Compared posteriors are predicted only at the single energies, which precede the spectra.
    single_mev = prediction.energy_mev[prediction.spectrum == ""]
    predictions = [prediction]
    if single_mev.size:
        predictions += [posterior.predict(single_mev, extrapolate=True) for posterior in posteriors[1:]]
    bands = [result.compute_band(matrix) for result, matrix in zip(predictions, matrices, strict=False)]
    points = _select_measurements(posteriors[0], "independent", charge)
    isotope_panels = []
    for column in prediction.plotted_columns[: MAX_PLOTTED_ENERGY_COUNT - 1]:
        series = [
            BandSeries(
                posterior.label, masses, band.value[:, column], band.low95[:, column], band.high95[:, column]
            )
            for posterior, band in zip(posteriors, bands, strict=False)
            if column < band.value.shape[1]
        ]
        is_matching = prediction.matches_column(
            column, points.energy_MeV.to_numpy(), points.spectrum.to_numpy()
        )
        panel = YieldPanel(series, measured=_convert_measurements(points[is_matching], "A"))
        isotope_panels.append((prediction.format_column_label(column), panel))
    return draw_element(format_product_name(charge), energy_panel, isotope_panels)


def _build_matrices(
    posteriors: Sequence[Posterior], kind: str, charge: int, masses: Array | list[int]
) -> list[sparse.csr_array]:
    """Build each posterior's matrix [mass, state] for the yields of `kind`, summed over isomers."""
    quantities = pd.DataFrame({"kind": kind, "Z": charge, "A": masses, "isomer": ANY_STATE})
    return [
        build_quantity_matrix(quantities, posterior.evaluation.conversion, posterior.evaluation.target)
        for posterior in posteriors
    ]


def _build_energy_panel(posteriors: Sequence[Posterior], matrices: Sequence[sparse.csr_array]) -> YieldPanel:
    """Collect a quantity by energy: every posterior's band, and the first one's model and libraries."""
    bands = []
    for posterior, matrix in zip(posteriors, matrices, strict=True):
        prediction = posterior.knot_prediction
        band = prediction.compute_band(matrix)
        bands.append(
            BandSeries(posterior.label, prediction.energy_mev, band.value[0], band.low95[0], band.high95[0])
        )
    evaluation, matrix, model = posteriors[0].evaluation, matrices[0], None
    if not posteriors[0].label.startswith(UNINFORMED):
        model_yields = evaluation.split_isomers(evaluation.pretrained.compute_yields(evaluation.knots_mev))
        model = PointSeries("physics model", evaluation.knots_mev, (matrix @ model_yields.T)[0])
    sets, libraries = evaluation.library_sets, []
    for name in dict.fromkeys(sets.name):
        rows = sets.name == name
        libraries.append(
            PointSeries(name, evaluation.prior_mean.set_energy_mev[rows], (matrix @ sets.value[rows].T)[0])
        )
    return YieldPanel(bands, model, libraries)


def _select_measurements(posterior: Posterior, kind: str, charge: int) -> pd.DataFrame:
    """Return the measurements of `kind` and `charge` that are summed over isomers, with `is_rejected`."""
    evaluation, report = posterior.evaluation, posterior.report
    is_outlier = report is not None and (report.fitted.discount < 1).to_numpy()
    points = evaluation.points.assign(is_rejected=evaluation.is_implausible | is_outlier)[
        evaluation.is_measured
    ]
    return points[(points.kind == kind) & (charge == points.Z) & (points.isomer == ANY_STATE)]


def _convert_measurements(points: pd.DataFrame, x_column: str) -> MeasuredPoints:
    """Convert `points` to arrays against `x_column`."""
    columns = (
        points.entry,
        points[x_column],
        points["yield"],
        points.uncertainty.fillna(0),
        points.is_rejected,
    )
    return MeasuredPoints(*(column.to_numpy() for column in columns))
