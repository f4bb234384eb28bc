"""The built-in flux models, and the construction of a model from a name, a file or binned spectra."""

from functools import cache
from pathlib import Path

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.hdf5 import read_header
from nuctl.spectra import dayabay
from nuctl.spectra.base_curves import compute_base_yield
from nuctl.spectra.flux_model import (
    CELLS_MEV,
    Curve,
    FluxModel,
    build_cell_covariance,
    build_scaled_curve,
    validate_normalization,
)
from nuctl.spectra.flux_tables import read_flux_table
from nuctl.spectra.folding import Folding
from nuctl.spectra.isotopes import KNOWN_ISOTOPES, MAIN_ISOTOPES, U238, build_isotope_axis
from nuctl.spectra.record import SPECTRA, SPECTRUM, Spectra, map_covariance, read_spectra, reindex_covariance
from nuctl.spectra.regularisation import add_smearing_error
from nuctl.spectra.settings import FluxModelSettings
from nuctl.spectra.summed import SUMMED, SummedSpectra, read_summed_ibd_spectra

# Kopeikin, Skorokhvatov and Titov, Phys. Rev. D 104, L071301: ILL's 235U beta spectrum is 5.4% too high,
# and the yield of 238U is 9.34 ± 0.47, against Mueller's 10.1.
KURCHATOV_FACTORS = {"U235": 1 / 1.054, "U238": 9.34 / 10.1, "Pu239": 1, "Pu241": 1}
KURCHATOV_U238_ERROR = 0.47 / 9.34
BUMP_MEV, BUMP_WIDTH_MEV = 5.8, 0.5  # in neutrino energy; the bump is at 5 MeV in prompt energy


@cache
def build_huber_mueller_model() -> FluxModel:
    """Return Huber-Mueller's spectra and errors, as tabulated in Daya Bay's release."""
    curves = {isotope: build_scaled_curve(isotope, np.ones_like) for isotope in MAIN_ISOTOPES}
    covariance = build_cell_covariance(*dayabay.compute_huber_mueller_errors(CELLS_MEV))
    return FluxModel("huber-mueller", curves, covariance)


@cache
def build_kurchatov_model() -> FluxModel:
    """Return Huber-Mueller's shapes with the Kurchatov Institute's rates for 235U and 238U."""
    correlated, independent = dayabay.compute_huber_mueller_errors(CELLS_MEV)
    correlated[U238] = KURCHATOV_U238_ERROR
    curves = {
        isotope: build_scaled_curve(isotope, np.polynomial.Polynomial([factor]))
        for isotope, factor in KURCHATOV_FACTORS.items()
    }
    return FluxModel("kurchatov", curves, build_cell_covariance(correlated, independent))


MODEL_BUILDERS = {"huber-mueller": build_huber_mueller_model, "kurchatov": build_kurchatov_model}
_MODEL_ABBREVIATIONS = {"hm": "huber-mueller", "ki": "kurchatov"}


def load_configured_model(settings: FluxModelSettings) -> FluxModel:
    """Return the model `settings.name`, overridden by the isotopes in `settings.table`."""
    named_model = get_named_model(settings.name)
    return read_model(settings.table).fill_missing_isotopes(named_model) if settings.table else named_model


def get_named_model(name: str) -> FluxModel:
    """Return a built-in model. `name` is case-insensitive and may be abbreviated to HM or KI."""
    normalized_name = name.lower().replace("_", "-").replace(" ", "-").replace("ü", "ue")
    normalized_name = _MODEL_ABBREVIATIONS.get(normalized_name, normalized_name)
    if normalized_name not in MODEL_BUILDERS:
        raise InputError(
            f"the flux model '{name}' is neither a file nor one of {', '.join(MODEL_BUILDERS)}; a model "
            "that is published only as a table, as Estienne-Fallot is, must be given as a spectrum table"
        )
    return MODEL_BUILDERS[normalized_name]()


def resolve_flux_model(source: str | Path | Spectra | FluxModel) -> FluxModel:
    """Return the model for a name, a file or spectra. Missing isotopes are taken from Huber-Mueller."""
    if isinstance(source, FluxModel):
        return source
    if isinstance(source, str) and not (Path(source).suffix or Path(source).exists()):
        return get_named_model(source)
    if isinstance(source, str | Path):
        model = read_model(Path(source))
    else:
        model = build_model_from_spectra(source, "the spectra")
    return model.fill_missing_isotopes(build_huber_mueller_model())


def read_model(path: Path) -> FluxModel:
    """Read a model from a spectrum table, a summation file or a spectra file."""
    if path.suffix.lower() not in (".h5", ".hdf5"):
        return read_flux_table(path)
    readers = {SPECTRA.kind: read_spectra, SUMMED.kind: read_summed_ibd_spectra}
    if (kind := read_header(path).kind) not in readers:
        raise InputError(f"{path}: is a nuctl {kind} file, but a flux model needs a summation or spectra")
    return build_model_from_spectra(readers[kind](path), str(path))


def build_model_from_spectra(record: object, name: str) -> FluxModel:
    """Build a model from `Spectra` in neutrino energy, or from a record with the method `ibd_spectra`.

    The ratio to the base curve is constant within each bin, and beyond the first and the last.
    """
    spectra = record.ibd_spectra() if hasattr(record, "ibd_spectra") else record
    if not isinstance(spectra, Spectra) or spectra.unit != SPECTRUM:
        raise InputError(f"{name}: holds no IBD yield spectra, so it cannot be a flux model")
    spectra = add_smearing_error(spectra)
    folding = Folding.build_ideal(spectra.edges_mev)
    curves, reference_curves = {}, {}
    to_relative_error = np.zeros((len(spectra.isotopes), len(CELLS_MEV), spectra.bins))
    for index, isotope in enumerate(spectra.isotopes):
        if isotope not in KNOWN_ISOTOPES:  # no fuel contains it
            continue
        base_means = folding(compute_base_yield(isotope, folding.energy_mev))
        usable_bins = np.flatnonzero((spectra.value[index] > 0) & (base_means > 0))
        if not usable_bins.size:
            continue
        ratio = spectra.value[index, usable_bins] / base_means[usable_bins]
        boundaries_mev = spectra.edges_mev[usable_bins[1:]]
        curves[isotope] = _build_step_curve(isotope, boundaries_mev, ratio)
        if isinstance(spectra, SummedSpectra):
            reference_ratio = ratio * spectra.reference_ratio[index, usable_bins]
            reference_curves[isotope] = _build_step_curve(isotope, boundaries_mev, reference_ratio)
        bin_by_cell = usable_bins[np.searchsorted(boundaries_mev, CELLS_MEV)]
        to_relative_error[index, np.arange(len(CELLS_MEV)), bin_by_cell] = (
            1 / spectra.value[index, bin_by_cell]
        )
        validate_normalization(name, isotope, curves[isotope], folding.energy_mev)
    covariance = map_covariance(to_relative_error, spectra.covariance)
    covariance = reindex_covariance(covariance, spectra.isotopes, build_isotope_axis(curves))
    return FluxModel(name, curves, covariance, reference_curves)


def compute_bump_shape(
    energy_mev: Array, centre_mev: float = BUMP_MEV, width_mev: float = BUMP_WIDTH_MEV
) -> Array:
    """Return a Gaussian of unit height in neutrino energy."""
    return np.exp(-0.5 * ((energy_mev - centre_mev) / width_mev) ** 2)


def _build_step_curve(isotope: str, boundaries_mev: Array, ratios: Array) -> Curve:
    """Return the base curve times a step function that changes value at `boundaries_mev`."""
    return build_scaled_curve(isotope, lambda energy_mev: ratios[np.searchsorted(boundaries_mev, energy_mev)])
