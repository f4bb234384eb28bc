"""Curves from Daya Bay's data release (CC BY 4.0, doi:10.5281/zenodo.17587229), as functions of energy."""

from functools import cache

import h5py
import numpy as np
from dayabay_data_official import get_path_data

from nuctl.arrays import Array
from nuctl.spectra.isotopes import MAIN_ISOTOPES, Isotopes

# The other isotopes' base spectra refer to 450 days of irradiation, so they already include the excess.
_OFF_EQUILIBRIUM_ISOTOPES = ("U235", "Pu239", "Pu241")


@cache
def read_release_table(file_stem: str, table_name: str) -> Array:
    """Read one table of the release's HDF5 file `file_stem`."""
    with h5py.File(get_path_data("hdf5") / f"{file_stem}.hdf5", locking=False) as tables:
        return tables[table_name][()]


def _interpolate_column(file_stem: str, table_name: str, column: str, energy_mev: Array) -> Array:
    table = read_release_table(file_stem, table_name)
    return np.interp(energy_mev, table["E_MeV"], table[column])


def compute_huber_mueller_flux(energy_mev: Array, isotopes: Isotopes = MAIN_ISOTOPES) -> Array:
    """Return antineutrinos/MeV/fission [isotope, energy], interpolated log-linearly in the 50 keV tables."""
    tables = [read_release_table("reactor_antineutrino_spectra_hm", isotope) for isotope in isotopes]
    return np.exp([np.interp(energy_mev, table["E_MeV"], np.log(table["N_density"])) for table in tables])


def compute_huber_mueller_errors(energy_mev: Array) -> tuple[Array, Array]:
    """Return relative errors [isotope, energy]: fully correlated, and independent between 50 keV steps."""
    file_stem = "reactor_antineutrino_spectra_hm_uncertainties"
    correlated, independent = (
        np.array(
            [
                _interpolate_column(file_stem, f"{kind}_{isotope}", "sigma_rel", energy_mev)
                for isotope in MAIN_ISOTOPES
            ]
        )
        for kind in ("corr", "uncorr")
    )
    return correlated, independent


def compute_off_equilibrium_excess(energy_mev: Array, isotopes: Isotopes = MAIN_ISOTOPES) -> Array:
    """Return the relative excess of flux from long-lived fission products, as [isotope, energy]."""
    return np.array(
        [
            _interpolate_column("nonequilibrium_correction", isotope, "C", energy_mev)
            if isotope in _OFF_EQUILIBRIUM_ISOTOPES
            else np.zeros_like(energy_mev)
            for isotope in isotopes
        ]
    )


def compute_spent_fuel_ratio(energy_mev: Array) -> Array:
    """Return the flux from a reactor's spent fuel, relative to that of the reactor at full power."""
    return _interpolate_column("snf_correction", "R1", "C", energy_mev)


def compute_nonlinearity_curves(deposited_mev: Array) -> Array:
    """Return visible over deposited energy of positrons in Daya Bay's scintillator, as [curve, energy].

    Curve 0 is nominal, and curves 1 to 4 each have one pull at +1. The tables start at 1.022 MeV, and only a
    positron that loses energy in the vessel wall deposits less. There the visible energy follows the tangent
    of a cubic spline, as in Daya Bay's own model.
    """
    from scipy.interpolate import CubicSpline  # slow to import

    curves = []
    for table_name in ("nominal", "pull0", "pull1", "pull2", "pull3"):
        table = read_release_table("detector_lsnl_curves", table_name)
        knots_mev, ratio = table["E_MeV"], table["f"]
        slope = CubicSpline(knots_mev, knots_mev * ratio)(knots_mev[0], 1)
        relative_deficit = (knots_mev[0] / deposited_mev - 1).clip(min=0)
        curves.append(np.interp(deposited_mev, knots_mev, ratio) + (ratio[0] - slope) * relative_deficit)
    return np.array(curves)


def read_acrylic_loss_matrix() -> Array:
    """Return the migration probabilities [bin after, bin before] for energy lost in the inner acrylic vessel.

    The bins are 50 keV wide, from 0 to 12 MeV.
    """
    matrix = read_release_table("detector_iav_matrix", "iav_matrix")
    return matrix / matrix.sum(axis=0).clip(min=1e-30)


def read_background_shape(name: str) -> tuple[Array, Array]:
    """Return the prompt bin edges in MeV, and the fraction of background `name` in each bin."""
    table = read_release_table(
        "dayabay_dataset/dayabay_background_spectra_8AD", f"spectrum_shape_{name}_AD11"
    )
    return np.append(table["E_min_MeV"], table["E_max_MeV"][-1]), table["N"]
