"""The factors of a transfer that do not depend on the mixing parameters, and their contraction."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from nuctl.arrays import Array
from nuctl.formats.hdf5 import ArraySpec, FileReader
from nuctl.formats.records import RecordLayout
from nuctl.reactor.flux import ReactorFlux
from nuctl.reactor.oscillation import Baselines, compute_mean_survival
from nuctl.reactor.oscillation_settings import (
    UNCERTAIN_PARAMETERS,
    Oscillation,
    mask_uncertain_parameters,
    read_mixing,
)
from nuctl.reactor.sources import CountSource

_MIXING_KEY, _FOLDINGS_KEY = "propagation/mixing", "propagation/foldings"
_ARRAY_ENTRIES = {
    "propagation/relative_errors": ArraySpec("mixing_parameter", "1", "The setting systematics.oscillation"),
    "propagation/energy_mev": ArraySpec("flux_node", "MeV", "Neutrino energies at which integrals are taken"),
    "propagation/kernel_names": ArraySpec(
        "kernel", "text", "Systematic whose slope each kernel gives; the first kernel is the nominal one"
    ),
    "propagation/emissions": ArraySpec("kernel emission flux_node", "arbitrary", "Emitted IBD yield spectra"),
    "propagation/response_indices": ArraySpec("detector", "1", "Response of each detector"),
    "propagation/reactor_indices": ArraySpec("channel", "1", "Reactor of each channel; -1 for a background"),
    "propagation/emission_indices": ArraySpec("channel", "1", "Emitted spectrum of each channel"),
}
_BASELINES_LAYOUT = RecordLayout(
    Baselines,
    {
        "propagation/distance_m": ArraySpec("detector reactor", "m", "Baselines"),
        "propagation/core_size_m": ArraySpec("reactor core_axis", "m", "Diameter and height of each core"),
        "propagation/detector_size_m": ArraySpec(
            "detector broadcast detector_axis", "m", "Depth, width and height of each detector"
        ),
    },
)


@dataclass(frozen=True, eq=False)
class Propagation:
    """Gives the dependence of a `Transfer` on the survival probability.

    A kernel is a response with a set of emitted spectra. The nominal transfer is proportional to the
    contraction of the first kernel, and the slope of each systematic to that of one kernel.
    """

    mixing: Oscillation  # the one that the transfer has
    baselines: Baselines  # [detector, reactor]
    relative_errors: Array  # of UNCERTAIN_PARAMETERS
    energy_mev: Array  # [node]
    kernel_names: Array
    foldings: Array  # [kernel, response, bin, node]
    emissions: Array  # [kernel, emission, node]
    response_indices: Array  # [detector]
    reactor_indices: Array  # [channel]; -1 for a background
    emission_indices: Array  # [channel]

    ENTRIES: ClassVar = {
        key: entry._replace(optional=True)
        for key, entry in {
            _MIXING_KEY: ArraySpec("", "text", "The section [oscillation] of the transfer, as JSON"),
            _FOLDINGS_KEY: ArraySpec(
                "kernel distinct_response bin flux_node", "MeV", "Response times the weight of each energy"
            ),
            **_BASELINES_LAYOUT.entries,
            **_ARRAY_ENTRIES,
        }.items()
    }

    @classmethod
    def read(cls, file: FileReader, prefix: str = "") -> Propagation | None:
        """Read the record whose keys start with `prefix`. Return None if the file has none."""
        if prefix + _MIXING_KEY not in file:
            return None
        mixing = read_mixing(file, prefix + _MIXING_KEY)
        baselines = _BASELINES_LAYOUT.read(file, prefix)
        # With many responses, all kernels together exceed the size limit of one read.
        kernel_indices = range(len(file[f"{prefix}propagation/kernel_names"]))
        foldings = np.concatenate(
            [file.read(prefix + _FOLDINGS_KEY, slice(i, i + 1)) for i in kernel_indices]
        )
        return _LAYOUT.read(file, prefix, mixing=mixing, baselines=baselines, foldings=foldings)

    def serialize(self) -> dict[str, Any]:
        """Return the arrays by the keys of `ENTRIES`."""
        return {
            _MIXING_KEY: self.mixing.model_dump_json(),
            _FOLDINGS_KEY: self.foldings,
            **_BASELINES_LAYOUT.serialize(self.baselines),
            **_LAYOUT.serialize(self),
        }

    @property
    def uncertainties(self) -> dict[str, float]:
        """The relative error of each mixing parameter that has one."""
        errors = zip(UNCERTAIN_PARAMETERS, self.relative_errors.tolist(), strict=True)
        return {name: error for name, error in errors if error}

    def replace_mixing(self, mixing: Oscillation, exact_names: Collection[str]) -> Propagation:
        """Return the record of a transfer that has `mixing`, with no errors on `exact_names`."""
        is_uncertain = ~mask_uncertain_parameters(exact_names)
        return replace(self, mixing=mixing, relative_errors=self.relative_errors * is_uncertain)

    def select_channels(self, channels: Array) -> Propagation:
        """Return the record with the channels whose indices are `channels`."""
        return replace(
            self,
            reactor_indices=self.reactor_indices[channels],
            emission_indices=self.emission_indices[channels],
        )

    def compute_survival(self, mixing: Oscillation) -> Array:
        """Compute the survival probability [detector, reactor, node]."""
        return compute_mean_survival(self.energy_mev, self.baselines, mixing)

    def compute_ratio(self, survival: Array, kernel_index: int = 0) -> Array:
        """Return a kernel's counts for `survival` over those for `mixing`, as [detector, bin, channel].

        The ratio is linear in `survival` [detector, reactor, node], except that it is 1 for backgrounds.
        """
        stored_survival = self._stored_survival
        if kernel_index not in self._stored_counts:
            self._stored_counts[kernel_index] = self._contract(stored_survival, kernel_index)
        counts, stored_counts = self._contract(survival, kernel_index), self._stored_counts[kernel_index]
        ratio = np.divide(counts, stored_counts, out=np.ones_like(counts), where=stored_counts != 0)
        return np.where(self.reactor_indices >= 0, ratio[..., self.reactor_indices, self.emission_indices], 1)

    @cached_property
    def _stored_survival(self) -> Array:
        return self.compute_survival(self.mixing)

    @cached_property
    def _stored_counts(self) -> dict[int, Array]:
        """The contraction for `mixing`, by kernel index, filled on demand."""
        return {}

    def _contract(self, survival: Array, kernel_index: int) -> Array:
        """Fold `survival` times the emitted spectra, and return [detector, bin, reactor, emission]."""
        arriving = survival[:, :, None] * self.emissions[kernel_index]
        counts = np.empty((*arriving.shape[:-1], self.foldings.shape[2]))
        for response_index, folding in enumerate(self.foldings[kernel_index]):
            mask = self.response_indices == response_index
            counts[mask] = np.tensordot(arriving if mask.all() else arriving[mask], folding.T, 1)
        return np.moveaxis(counts, -1, 1)


_LAYOUT = RecordLayout(Propagation, _ARRAY_ENTRIES)


def build_propagation(flux: ReactorFlux, sources: Sequence[CountSource]) -> Propagation:
    """Build the factors of the fission channels of `flux`, followed by the channels `sources`."""
    experiment, isotope_count = flux.experiment, len(flux.isotopes)
    reactor_indices = np.arange(len(experiment.reactors)).repeat(isotope_count).tolist()
    emission_indices = list(range(isotope_count)) * len(experiment.reactors)
    emissions = list(flux.curves * (1 + flux.off_equilibrium_excess))
    index_by_emission: dict[bytes, int] = {}
    for source in sources:
        reactor_indices.append(-1 if source.reactor_index is None else source.reactor_index)
        if source.emission is None:
            emission_indices.append(0)
            continue
        emission_indices.append(index_by_emission.setdefault(source.emission.tobytes(), len(emissions)))
        if emission_indices[-1] == len(emissions):
            emissions.append(source.emission)

    foldings_by_response = [
        {"": response.nominal, **response.slopes} for response, _ in flux.detector_responses
    ] or [{"": flux.folding}]
    kernel_names = list(dict.fromkeys(name for foldings in foldings_by_response for name in foldings))
    # A response that lacks a systematic has no effect of that name, so its kernel is never used.
    matrices = [
        [foldings.get(name, flux.folding).response_matrix for foldings in foldings_by_response]
        for name in kernel_names
    ]
    emissions_by_kernel = [emissions] * len(kernel_names)
    if flux.off_equilibrium_excess.any():
        kernel_names.append("non-equilibrium")
        matrices.append(matrices[0])
        emissions_by_kernel.append([*(flux.curves * flux.off_equilibrium_excess), *emissions[isotope_count:]])
    response_indices = np.zeros(len(experiment.detectors), int)
    for response_index, (_, detector_mask) in enumerate(flux.detector_responses):
        response_indices[detector_mask] = response_index
    return Propagation(
        experiment.oscillation,
        flux.baselines,
        np.array(experiment.systematics.oscillation),
        flux.folding.energy_mev,
        np.array(kernel_names),
        np.array(matrices) * flux.folding.weights_mev,
        np.array(emissions_by_kernel),
        response_indices,
        np.array(reactor_indices),
        np.array(emission_indices),
    )
