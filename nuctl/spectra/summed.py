"""The part of a summation that serves as a flux model. `nuctl.summation` adds the rest of its file."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.hdf5 import ArraySpec, Format
from nuctl.spectra.record import MAX_BINS, Spectra, declare_spectra_arrays, deserialize_spectra

UNIT = "1/MeV/fission"
EMITTED_ENTRIES = declare_spectra_arrays("spectra/", "The spectra, as means in each bin", UNIT)
DETECTION_ENTRIES = {
    "totals/cross_section": ArraySpec(
        "isotope bin",
        "1e-43 cm²",
        "IBD cross section, averaged over the spectrum in each bin",
        optional=True,
    ),
    "totals/reference_share": ArraySpec(
        "isotope bin", "1", "The spectra after Huber-Mueller's times of irradiation, over these"
    ),
}
SUMMED = Format("summation", (1, 1), EMITTED_ENTRIES | DETECTION_ENTRIES, {"bin": MAX_BINS})


@dataclass(frozen=True, repr=False, eq=False)
class SummedSpectra(Spectra):
    """A summation's IBD yield spectra.

    Attributes:
        reference_ratio: The spectra after the reference irradiation times, divided by `value`, as
            [isotope, bin]. The remainder is the off-equilibrium effect.
    """

    reference_ratio: Array


def apply_cross_section(emitted: Spectra, cross_section: Array, reference_ratio: Array) -> SummedSpectra:
    """Multiply emitted spectra by the mean IBD `cross_section` [isotope, bin], in 1e-43 cm²."""
    value = emitted.value * cross_section
    covariance = emitted.covariance * np.outer(cross_section, cross_section)
    return SummedSpectra(emitted.edges_mev, value, covariance, reference_ratio, isotopes=emitted.isotopes)


def read_summed_ibd_spectra(path: Path) -> SummedSpectra:
    """Read the IBD yield spectra of a summation file. Raise InputError if it holds electron spectra."""
    with SUMMED.open(path) as file:
        if (cross_section := file.get("totals/cross_section")) is None:
            raise InputError(f"{path}: holds spectra of electrons, but a flux model needs antineutrinos")
        emitted = deserialize_spectra(file, "spectra/", UNIT)
        return apply_cross_section(emitted, cross_section, file["totals/reference_share"])
