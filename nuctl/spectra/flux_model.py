"""The flux model record: IBD yield spectra as curves in neutrino energy, with their covariance."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.spectra.base_curves import compute_base_yield, compute_summed_errors
from nuctl.spectra.folding import MAX_ENERGY_MEV, STEP_MEV, Folding
from nuctl.spectra.isotopes import EXTRA_ISOTOPES, MAIN_ISOTOPES, Isotopes, build_isotope_axis
from nuctl.spectra.record import Spectra, map_covariance, reindex_covariance

# Every model's relative errors are defined in these cells of neutrino energy.
CELL_EDGES_MEV = np.arange(1.8, MAX_ENERGY_MEV + 1e-9, STEP_MEV).round(9)
CELLS_MEV = CELL_EDGES_MEV[:-1] + STEP_MEV / 2

type Curve = Callable[[Array], Array]


@dataclass(frozen=True, eq=False)
class FluxModel:
    """IBD yield spectra as functions of neutrino energy.

    Attributes:
        name: The model's name or source file.
        curves: By isotope, in 1e-43 cm²/fission/MeV. A main isotope without a curve evaluates to zero, and
            an extra isotope to its base curve.
        relative_covariance: Across `covariance_isotopes` and `CELLS_MEV`.
        reference_curves: A summation's curves without their off-equilibrium part.
        isotopes: The isotope axis of the evaluated and the binned spectra.
    """

    name: str
    curves: Mapping[str, Curve]
    relative_covariance: Array
    reference_curves: Mapping[str, Curve] = field(default_factory=dict)
    isotopes: Isotopes = MAIN_ISOTOPES

    def __call__(self, energy_mev: Array) -> Array:
        """Evaluate the spectra, as [isotope, energy]."""
        return np.array([self._get_curve(isotope)(energy_mev) for isotope in self.isotopes])

    @property
    def covariance_isotopes(self) -> Isotopes:
        return build_isotope_axis(self.curves)

    def select_isotopes(self, isotopes: Isotopes) -> FluxModel:
        """Return the same model with `isotopes` as its isotope axis."""
        return replace(self, isotopes=isotopes)

    def compute_binned_spectra(self, folding: Folding) -> Spectra:
        """Return the spectra and their covariance in the bins of `folding`."""
        by_cell = folding.fold_by_neutrino_bin(self(folding.energy_mev), CELL_EDGES_MEV)
        covariance = map_covariance(by_cell, self.build_relative_covariance())
        return Spectra(folding.edges_mev, by_cell.sum(axis=-1), covariance, isotopes=self.isotopes)

    def fill_missing_isotopes(self, fallback: FluxModel) -> FluxModel:
        """Take the curves and the errors of the isotopes that this model lacks from `fallback`."""
        curves = {**fallback.curves, **self.curves}
        isotopes = build_isotope_axis(curves)
        is_missing = np.repeat([isotope not in self.curves for isotope in isotopes], len(CELLS_MEV))
        fallback_covariance = fallback._reindex_covariance(isotopes) * np.outer(is_missing, is_missing)
        covariance = self._reindex_covariance(isotopes) + fallback_covariance
        return replace(self, curves=curves, relative_covariance=covariance)

    def remove_off_equilibrium(self) -> FluxModel:
        """Return the model with `reference_curves` in place of the curves that have one."""
        return replace(self, curves={**self.curves, **self.reference_curves})

    def _get_curve(self, isotope: str) -> Curve:
        default = build_scaled_curve(isotope, np.ones_like) if isotope in EXTRA_ISOTOPES else np.zeros_like
        return self.curves.get(isotope, default)

    def _reindex_covariance(self, isotopes: Isotopes) -> Array:
        return reindex_covariance(self.relative_covariance, self.covariance_isotopes, isotopes)

    def build_relative_covariance(self) -> Array:
        """Return the relative covariance across `isotopes`, including the errors of base curves in use."""
        covariance = self._reindex_covariance(self.isotopes)
        for index, isotope in enumerate(self.isotopes):
            if isotope in EXTRA_ISOTOPES and isotope not in self.curves:
                cells = slice(index * len(CELLS_MEV), (index + 1) * len(CELLS_MEV))
                # `covariance` is a new array here, because the two isotope axes differ.
                covariance[cells, cells] = build_cell_covariance(*compute_summed_errors(isotope, CELLS_MEV))
        return covariance


def build_cell_covariance(correlated: Array, independent: Array) -> Array:
    """Return the covariance for fully correlated and independent errors, both [..., cell]."""
    return np.outer(correlated, correlated) + np.diag(independent.ravel() ** 2)


def build_scaled_curve(isotope: str, ratio: Curve) -> Curve:
    """Return the base curve of `isotope` multiplied by `ratio`."""
    return lambda energy_mev: compute_base_yield(isotope, energy_mev) * ratio(energy_mev)


def validate_normalization(source: object, isotope: str, curve: Curve, energy_mev: Array) -> None:
    """Raise InputError unless `curve` is within a factor of 2 of the base curve, summed over `energy_mev`."""
    ratio = curve(energy_mev).sum() / compute_base_yield(isotope, energy_mev).sum()
    if not 0.5 < ratio < 2:
        base_name = "Huber-Mueller" if isotope in MAIN_ISOTOPES else "nuctl's summation"
        raise InputError(
            f"{source}: {isotope} is {ratio:.3g} times {base_name}; the unit must be "
            "antineutrinos/MeV/fission beside e_mev, or 1e-43 cm²/fission/MeV beside e_low_mev"
        )
