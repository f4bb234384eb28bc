"""The antineutrino flux at the detectors: geometry, oscillation and the off-equilibrium correction."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nuctl.arrays import Array
from nuctl.reactor.experiment import Experiment, Response
from nuctl.reactor.history import FISSION_UNIT
from nuctl.reactor.oscillation import Baselines, compute_mean_survival
from nuctl.reactor.response import DetectorResponse, get_detector_response
from nuctl.spectra import dayabay, ibd
from nuctl.spectra.folding import Folding
from nuctl.spectra.isotopes import Isotopes


@dataclass(frozen=True)
class ReactorFlux:
    """Propagates spectra from each reactor to the bins of each detector."""

    experiment: Experiment
    folding: Folding
    curves: Array  # [isotope, energy] on the folding's nodes; they weight the oscillation within each bin
    isotopes: Isotopes

    def compute_fission_transfer(
        self, *, folding: Folding | None = None, factor: Array | None = None
    ) -> Array:
        """Compute counts per unit of fissions and of yield spectrum, as [detector, bin, reactor × isotope].

        `folding` overrides the nominal one, and `factor` overrides 1 + `off_equilibrium_excess`.
        """
        emitted_spectra = self.curves * (1 + self.off_equilibrium_excess if factor is None else factor)
        counts = self.compute_counts(emitted_spectra, folding=folding)
        return (counts / self.folding(self.curves).T[:, None]).reshape(*counts.shape[:2], -1)

    def compute_counts(self, emitted_spectra: Array, *, folding: Folding | None = None) -> Array:
        """Compute counts [detector, bin, reactor, shape] from `emitted_spectra` [shape, energy]."""
        arriving_spectra = self._acceptance[:, :, None] * emitted_spectra
        counts_per_mev = (folding or self.folding)(arriving_spectra)
        if folding is None and any(detector.response for detector in self.experiment.detectors):
            for response, detector_mask in self.detector_responses:
                counts_per_mev[detector_mask] = response.nominal(arriving_spectra[detector_mask])
        return np.moveaxis(counts_per_mev * np.diff(self.folding.edges_mev), -1, 1)

    @cached_property
    def detector_responses(self) -> list[tuple[DetectorResponse, Array]]:
        """Each distinct response, with the mask [detector] of its detectors. Empty without a [response]."""
        if not (common := self.experiment.response):
            return []
        # Equal neutrino edges give all responses the same quadrature nodes.
        settings: list[Response] = [
            (detector.response or common).model_copy(update={"neutrino_edges_mev": common.neutrino_edges_mev})
            for detector in self.experiment.detectors
        ]
        return [
            (
                get_detector_response(self.folding.edges_mev, distinct),
                np.array([distinct == s for s in settings]),
            )
            for distinct in dict.fromkeys(settings)
        ]

    @cached_property
    def off_equilibrium_excess(self) -> Array:
        """The constant relative correction [isotope, energy]; 0 unless `non_equilibrium` is "dayabay"."""
        is_enabled = self.experiment.corrections.non_equilibrium == "dayabay"
        return dayabay.compute_off_equilibrium_excess(self.folding.energy_mev, self.isotopes) * is_enabled

    @cached_property
    def baselines(self) -> Baselines:
        """The geometry [detector, reactor]."""
        detectors = self.experiment.detectors
        return Baselines(
            np.array([detector.baselines_m for detector in detectors]),
            np.array([reactor.size_m for reactor in self.experiment.reactors]),
            np.array([[detector.size_m] for detector in detectors]),
        )

    @cached_property
    def _acceptance(self) -> Array:
        """The mean of protons / (4π L²) times the survival probability, as [detector, reactor, energy]."""
        protons = np.array([detector.protons for detector in self.experiment.detectors])
        flux_per_cm2 = self.baselines.mean_inverse_square_per_m2 / (4 * np.pi * 100**2)
        geometric_factor = protons[:, None] * flux_per_cm2 * ibd.YIELD_UNIT_CM2 * FISSION_UNIT
        survival = compute_mean_survival(self.folding.energy_mev, self.baselines, self.experiment.oscillation)
        return geometric_factor[..., None] * survival
