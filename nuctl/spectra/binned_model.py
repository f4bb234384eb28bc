"""A flux model folded into the bins of a dataset or of a result."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.hdf5 import ArraySpec, FileReader
from nuctl.formats.records import RecordLayout
from nuctl.spectra import ibd
from nuctl.spectra.flux_model import FluxModel
from nuctl.spectra.flux_models import build_huber_mueller_model, compute_bump_shape
from nuctl.spectra.folding import Folding, are_edges_equal
from nuctl.spectra.isotopes import (
    ISOTOPE_SPECS,
    Isotopes,
    read_isotopes,
    reindex_isotopes,
    serialize_isotopes,
)
from nuctl.spectra.record import SPECTRUM, SPECTRUM_SQUARED, Spectra, map_covariance, reindex_covariance

_MODEL_ENTRIES = {
    "reference/edges_mev": ArraySpec("edge", "MeV", "Edges of the bins"),
    "reference/spectra": ArraySpec("isotope bin", SPECTRUM, "The flux model"),
    "reference/covariance": ArraySpec("isotope_bin isotope_bin", SPECTRUM_SQUARED, "Its covariance"),
}
_FOLDING_ENTRIES = {
    "reference/energy_mev": ArraySpec("node", "MeV", "Neutrino energies at which integrals are taken"),
    "reference/weights_mev": ArraySpec("node", "MeV", "Their weights"),
    "reference/shares": ArraySpec(
        "bin node", "1", "The probability that each energy is recorded in each bin", field="response_matrix"
    ),
}
_RECORD_ENTRIES = {
    "reference/curves": ArraySpec("isotope node", SPECTRUM, "The flux model at those energies"),
    "reference/bump": ArraySpec("isotope bin", SPECTRUM, "A 5 MeV bump of unit relative height"),
    "reference/neutrino_edges_mev": ArraySpec("neutrino_edge", "MeV", "Bins to unfold to", optional=True),
    "reference/neutrino_spectra": ArraySpec(
        "isotope neutrino_bin", SPECTRUM, "The model in them", optional=True
    ),
    "reference/response": ArraySpec(
        "isotope bin neutrino_bin", "1", "From those bins to prompt ones", optional=True
    ),
}
REFERENCE_ENTRIES = {
    **_MODEL_ENTRIES,
    **_FOLDING_ENTRIES,
    **_RECORD_ENTRIES,
    "reference/off_equilibrium_apart": ArraySpec(
        "", "1", "Whether the spectra leave that effect out", optional=True
    ),
    **ISOTOPE_SPECS,
}
_NEUTRINO_RANGE_MESSAGE = "neutrino_edges_mev: every bin must reach into 1.81 to 12 MeV"


@dataclass(frozen=True, eq=False)
class BinnedFluxModel:
    """A flux model in the bins of a dataset or of a result.

    Attributes:
        model: The binned spectra and their covariance.
        bump: What a 5 MeV bump of unit relative height adds to them, as [isotope, bin].
        folding: The quadrature and the detector response that define the bins.
        curves: The model at the folding's energies, as [isotope, node].
        neutrino_edges_mev: For bins of prompt energy, the bins of neutrino energy to unfold to.
        neutrino_spectra: The model in those bins, as [isotope, neutrino bin].
        response: The map [isotope, bin, neutrino bin] from those bins to the prompt bins.
        off_equilibrium_apart: Whether the forward model adds the off-equilibrium effect, so that the
            spectra exclude it.
    """

    model: Spectra
    bump: Array
    folding: Folding
    curves: Array
    neutrino_edges_mev: Array | None = None
    neutrino_spectra: Array | None = None
    response: Array | None = None
    off_equilibrium_apart: bool = False

    @classmethod
    def build(
        cls,
        model: FluxModel,
        folding: Folding,
        neutrino_edges_mev: Array | None = None,
        *,
        off_equilibrium_apart: bool = False,
    ) -> BinnedFluxModel:
        """Fold `model` into the bins of `folding`. Give `neutrino_edges_mev` if those are prompt bins."""
        model = model.remove_off_equilibrium() if off_equilibrium_apart else model
        curves, spectra = model(folding.energy_mev), model.compute_binned_spectra(folding)
        if (is_empty := (spectra.value * np.diff(folding.edges_mev)).min(axis=0) < 1e-12).any():
            low, high = folding.edges_mev[np.argmax(is_empty) :][:2]
            raise InputError(
                f"binning: no antineutrino lands between {low:g} and {high:g} MeV; drop or merge that bin"
            )
        bump = folding(curves * compute_bump_shape(folding.energy_mev))
        binned_model = cls(spectra, bump, folding, curves, off_equilibrium_apart=off_equilibrium_apart)
        if neutrino_edges_mev is None:
            return binned_model
        return replace(
            binned_model,
            neutrino_edges_mev=neutrino_edges_mev,
            neutrino_spectra=Folding.build_ideal(neutrino_edges_mev, folding)(curves),
            response=binned_model.compute_response(neutrino_edges_mev),
        )

    @property
    def edges_mev(self) -> Array:
        return self.model.edges_mev

    @property
    def isotopes(self) -> Isotopes:
        return self.model.isotopes

    @property
    def spectra(self) -> Array:
        """The model's values, as [isotope, bin]."""
        return self.model.value

    @property
    def is_prompt(self) -> bool:
        """Whether the bins are in prompt energy rather than in neutrino energy."""
        return self.response is not None

    def adapt_model(self, model: FluxModel) -> FluxModel:
        """Give `model` this record's isotope axis and its treatment of the off-equilibrium effect."""
        model = model.select_isotopes(self.isotopes)
        return model.remove_off_equilibrium() if self.off_equilibrium_apart else model

    def bin_model(self, model: FluxModel) -> Spectra:
        """Return another flux model in these bins."""
        # The correction is 1, unless the folding was reconstructed from a format 1 file's coarse response.
        correction = self.spectra / self.folding(self.curves)
        spectra = self.adapt_model(model).compute_binned_spectra(self.folding)
        return spectra.apply_linear_map(correction[:, None] * np.eye(self.model.bins), self.edges_mev)

    def replace_model(self, model: FluxModel) -> BinnedFluxModel:
        """Return the record of another flux model in these bins."""
        return replace(self._build_in_same_bins(self.adapt_model(model)), model=self.bin_model(model))

    def select_isotopes(self, isotopes: Isotopes) -> BinnedFluxModel:
        """Return the record with the axis `isotopes`. An added isotope gets its base curve."""
        if isotopes == self.isotopes:
            return self
        base = self._build_in_same_bins(build_huber_mueller_model().select_isotopes(isotopes))
        is_added = ~np.isin(isotopes, self.isotopes)

        def merge_isotopes(array: Any, base_array: Any) -> Any:
            if array is None:
                return None
            merged = reindex_isotopes(array, self.isotopes, isotopes)
            merged[is_added] = base_array[is_added]
            return merged

        is_added_bin = np.repeat(is_added, self.model.bins)
        covariance = reindex_covariance(self.model.covariance, self.isotopes, isotopes)
        covariance += base.model.covariance * np.outer(is_added_bin, is_added_bin)
        value = merge_isotopes(self.spectra, base.spectra)
        return replace(
            self,
            model=Spectra(self.edges_mev, value, covariance, isotopes=isotopes),
            bump=merge_isotopes(self.bump, base.bump),
            curves=merge_isotopes(self.curves, base.curves),
            neutrino_spectra=merge_isotopes(self.neutrino_spectra, base.neutrino_spectra),
            response=merge_isotopes(self.response, base.response),
        )

    def rebin_in_neutrino_energy(self, edges_mev: Array) -> BinnedFluxModel:
        """Return the same flux model in the bins of neutrino energy `edges_mev`."""
        ideal_folding = Folding.build_ideal(edges_mev, self.folding)
        value = ideal_folding(self.curves)
        if not (value > 0).all():
            raise InputError(_NEUTRINO_RANGE_MESSAGE)
        # A neutrino bin's relative error is the weighted mean over the bins in which its events are recorded.
        by_neutrino_bin = self.folding.fold_by_neutrino_bin(self.curves, edges_mev)
        migration = by_neutrino_bin.mT * np.diff(self.edges_mev) + 1e-300  # [isotope, neutrino bin, bin]
        jacobian = (
            migration / migration.sum(axis=-1, keepdims=True) * value[..., None] / self.spectra[:, None]
        )
        covariance = map_covariance(jacobian, self.model.covariance)
        bump = ideal_folding(self.curves * compute_bump_shape(ideal_folding.energy_mev))
        model = Spectra(edges_mev, value, covariance, isotopes=self.isotopes)
        return self.remove_response(model, bump, ideal_folding)

    def remove_response(self, model: Spectra, bump: Array, ideal_folding: Folding) -> BinnedFluxModel:
        """Return a record in neutrino energy that has this record's curves."""
        return BinnedFluxModel(
            model, bump, ideal_folding, self.curves, off_equilibrium_apart=self.off_equilibrium_apart
        )

    def compute_response(self, edges_mev: Array) -> Array:
        """Return the map [isotope, bin, neutrino bin] from the neutrino bins `edges_mev` to these bins.

        Within and beyond the neutrino bins, a spectrum is assumed to be the flux model times a spline.
        """
        energy_mev = self.folding.energy_mev
        if edges_mev[1] <= ibd.THRESHOLD_MEV or edges_mev[-2] >= energy_mev[-1]:
            raise InputError(_NEUTRINO_RANGE_MESSAGE)
        ideal_folding = Folding.build_ideal(edges_mev, self.folding)
        return np.array(
            [
                self.folding(curve * ideal_folding.build_spline_basis(curve, energy_mev)).T
                for curve in self.curves
            ]
        )

    def has_same_bins(self, other: BinnedFluxModel) -> bool:
        """Return whether `other` has the same bin edges and the same response."""
        if self.is_prompt != other.is_prompt or not are_edges_equal(self.edges_mev, other.edges_mev):
            return False
        response, other_response = self.folding.response_matrix, other.folding.response_matrix
        return response.shape == other_response.shape and np.allclose(response, other_response, atol=1e-6)

    def serialize(self) -> dict[str, Any]:
        """Return the arrays by the keys of `REFERENCE_ENTRIES`."""
        return {
            "reference/edges_mev": self.edges_mev,
            "reference/spectra": self.spectra,
            "reference/covariance": self.model.covariance,
            **_FOLDING_LAYOUT.serialize(self.folding),
            **_REFERENCE_LAYOUT.serialize(self),
            "reference/off_equilibrium_apart": self.off_equilibrium_apart,
            **serialize_isotopes(self.isotopes),
        }

    @classmethod
    def read(cls, file: FileReader, prefix: str = "") -> BinnedFluxModel:
        """Read the record whose keys start with `prefix`. The isotope axis is that of the whole file."""
        group, isotopes = f"{prefix}reference/", read_isotopes(file)
        edges_mev, value, covariance = (file[group + name] for name in ("edges_mev", "spectra", "covariance"))
        shapes_agree = value.shape == (len(isotopes), len(edges_mev) - 1) and len(covariance) == value.size
        is_valid_edge = (np.diff(edges_mev, prepend=-1) > 0) & shapes_agree
        file.validate_values(
            f"{group}edges_mev", edges_mev, is_valid_edge, "one of rising edges that enclose the bins"
        )
        if "smearing" not in file:  # an unfolded model may be negative
            file.validate_values(f"{group}spectra", value, value > 0, "above 0")
        return _REFERENCE_LAYOUT.read(
            file,
            prefix,
            model=Spectra(edges_mev, value, covariance, isotopes=isotopes),
            folding=_FOLDING_LAYOUT.read(file, prefix, edges_mev=edges_mev),
            off_equilibrium_apart=bool(file.get(f"{group}off_equilibrium_apart")),
        )

    def _build_in_same_bins(self, model: FluxModel) -> BinnedFluxModel:
        return BinnedFluxModel.build(
            model, self.folding, self.neutrino_edges_mev, off_equilibrium_apart=self.off_equilibrium_apart
        )


_FOLDING_LAYOUT = RecordLayout(Folding, _FOLDING_ENTRIES)
_REFERENCE_LAYOUT = RecordLayout(BinnedFluxModel, _RECORD_ENTRIES)
