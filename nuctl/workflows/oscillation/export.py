"""An oscillation fit as a HEPData submission."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from hepdata_lib import Table

from nuctl import __version__
from nuctl.analyses.oscillation.result import OscillationResult
from nuctl.formats.hepdata import build_column_table, write_submission


def export_oscillation(source: Path, path: Path) -> None:
    """Write the parameters, their correlations, the survival probability and any scan to an archive."""
    result = OscillationResult.read(source)
    comment = (
        f"Fit of the neutrino mixing parameters, by nuctl {__version__}: chi2 = {result.chi2:.2f} for "
        f"{result.dof} degrees of freedom. Mass splittings are in eV^2."
    )
    correlation = "Correlations of the parameters, in the order of their table.", "1", result.correlation
    tables = [_build_parameter_table(result), _build_survival_table(result), *_iter_scan_tables(result)]
    write_submission(path, comment, tables, {"Correlations": correlation}, is_ibd=True)


def _build_parameter_table(result: OscillationResult) -> Table:
    return build_column_table(
        "Parameters",
        "The best fit. An error is the distance to delta chi2 = 1, or 0 if a bound comes first.",
        {"Parameter": result.names, "Status": result.statuses},
        {"Value": result.values},
        np.nan_to_num(result.intervals - result.values[:, None]),
    )


def _build_survival_table(result: OscillationResult) -> Table:
    points, names = result.survival, np.array([Path(name).stem for name in result.dataset_names])
    return build_column_table(
        "Survival probability",
        "The ratio to the prediction without oscillation. The errors ignore correlations.",
        {"L/E [m/MeV]": points.l_over_e_m_per_mev, "Dataset": names[points.dataset_indices]},
        {"Data": points.measured, "Best fit": points.fitted},
        np.outer(points.sigma, [-1, 1]),
    )


def _iter_scan_tables(result: OscillationResult) -> Iterator[Table]:
    """Yield the map, and one table for each contour that is not empty."""
    if not result.scan:
        return
    names, columns = result.scan.grid.names, result.to_columns()
    coordinates = {name: columns.pop(name) for name in names}
    yield build_column_table(
        "Scan",
        "The profile chi2 minus that of the best fit, and the confidence region: inside is 1 within it.",
        coordinates,
        {name: values.astype(float) for name, values in columns.items()},
    )
    for number, (label, lines) in enumerate(result.trace_contours().items(), start=1):
        if lines:
            yield build_column_table(
                f"Contour {number}",
                f"The boundary of the region at {label}. Vertices with one line number are connected.",
                dict(zip(names, np.concatenate(lines).T, strict=True)),
                {"Line": np.repeat(np.arange(1, len(lines) + 1), list(map(len, lines)))},
            )
