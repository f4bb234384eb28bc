"""Writes nuctl/spectra/base_curves.csv from the default summation. Run it whenever that summation changes."""

from pathlib import Path

import numpy as np
import pandas as pd

import nuctl
from nuctl.spectra.flux_model import CELL_EDGES_MEV, CELLS_MEV
from nuctl.spectra.ibd import compute_cross_section
from nuctl.spectra.isotopes import EXTRA_ISOTOPES

TABLE_PATH = Path(nuctl.__file__).parent / "spectra" / "base_curves.csv"


def build_table(spectra):
    """Tabulate the extra isotopes of emitted `spectra`, with a correlated and an independent relative error.

    The correlated error is each cell's regression on the IBD yield, and the independent one is the rest of
    the cell's variance.
    """
    columns, cross_section = {"e_mev": CELLS_MEV}, compute_cross_section(CELLS_MEV)
    for isotope in EXTRA_ISOTOPES:
        spectrum = spectra[isotope]
        yield_covariance = spectrum.covariance @ cross_section
        correlated = yield_covariance / np.sqrt(cross_section @ yield_covariance)
        columns[isotope] = spectrum.value
        columns[f"{isotope}_rel_corr"] = correlated / spectrum.value
        columns[f"{isotope}_rel_uncorr"] = np.sqrt(spectrum.sigma**2 - correlated**2) / spectrum.value
    return pd.DataFrame(columns)


def compute_table():
    return build_table(nuctl.sum_spectra(isotopes=EXTRA_ISOTOPES, edges_mev=CELL_EDGES_MEV).spectra)


if __name__ == "__main__":
    compute_table().to_csv(TABLE_PATH, index=False, float_format="%.5g")
