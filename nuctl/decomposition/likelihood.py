"""The likelihood of a decomposition, whose first two parameter blocks are the spectra and the pulls."""

from collections.abc import Sequence
from dataclasses import dataclass

from nuctl.arrays import Array
from nuctl.inference.likelihood import Likelihood
from nuctl.reactor.forward import Pull

SPECTRA_BLOCK = "spectra"
PULLS_BLOCK = "pulls"


@dataclass(frozen=True, eq=False)
class SpectrumLikelihood(Likelihood):
    """The block of spectra is [isotope, bin], and the block of pulls is in the order of `pulls`."""

    pulls: Sequence[Pull]

    @property
    def isotope_count(self) -> int:
        return self.layout[SPECTRA_BLOCK].shape[0]

    @property
    def bin_count(self) -> int:
        return self.layout[SPECTRA_BLOCK].shape[1]

    def extract_spectra(self, parameters: Array) -> Array:
        """Return the spectra [..., isotope, bin] in `parameters` [..., parameter]."""
        return self.layout.extract_block(SPECTRA_BLOCK, parameters)

    def pack_spectra(self, spectra: Array) -> Array:
        """Return the parameter vector with `spectra` [isotope, bin], and 0 in all other blocks."""
        return self.layout.pack_blocks(**{SPECTRA_BLOCK: spectra})
