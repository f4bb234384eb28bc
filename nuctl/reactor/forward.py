"""The forward model: the expected counts, for the simulator, the fits, predictions and forecasts.

A pull η of a systematic adds η × (its energy shape) × (the exposure times one of its time shapes).
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nuctl.arrays import Array
from nuctl.reactor.exposure import Exposure
from nuctl.reactor.systematics.time_shapes import CONSTANT, TIME_DEPENDENT_FAMILIES
from nuctl.reactor.transfer import Transfer


def compute_counts(transfer: Array, spectra: Array, exposure: Array, *, reactor_count: int) -> Array:
    """Compute expected counts [..., bin, sample]. Leading axes, such as toys or detectors, broadcast.

    `exposure` is [..., channel, sample]. The other arguments are those of `compute_channel_rates`.
    """
    return compute_channel_rates(transfer, spectra, reactor_count=reactor_count).mT @ exposure


def compute_channel_rates(transfer: Array, spectra: Array, *, reactor_count: int) -> Array:
    """Compute the counts per unit of exposure, as [..., channel, bin].

    Args:
        transfer: The same for unit spectra, as [..., channel, bin].
        spectra: IBD yield spectra [..., isotope, bin]. They multiply the fission channels, which come first.
        reactor_count: The number of reactors. Each has one fission channel per isotope.
    """
    channel_count, bin_count = transfer.shape[-2:]
    fission_channel_count = reactor_count * spectra.shape[-2]
    fission_transfer = transfer[..., :fission_channel_count, :].reshape(
        *transfer.shape[:-2], reactor_count, -1, bin_count
    )
    fission_coefficients = fission_transfer * spectra[..., None, :, :]
    batch_shape = fission_coefficients.shape[:-3]
    coefficients = np.empty((*batch_shape, channel_count, bin_count), fission_coefficients.dtype)
    coefficients[..., :fission_channel_count, :] = fission_coefficients.reshape(
        *batch_shape, fission_channel_count, bin_count
    )
    coefficients[..., fission_channel_count:, :] = transfer[..., fission_channel_count:, :]
    return coefficients


def compute_unit_counts(fission_transfer: Array, exposure: Array) -> Array:
    """Compute the derivative of `compute_counts` with respect to the spectra, as [..., bin, isotope, sample].

    `fission_transfer` is [..., reactor, isotope, bin], and `exposure` is [..., channel, sample].
    """
    reactor_count, isotope_count = fission_transfer.shape[-3:-1]
    fissions = exposure[..., : reactor_count * isotope_count, :].reshape(
        *exposure.shape[:-2], reactor_count, isotope_count, exposure.shape[-1]
    )
    return (np.moveaxis(fission_transfer, -3, -1) @ fissions.swapaxes(-3, -2)).swapaxes(-3, -2)


def compute_nominal_counts(transfer: Transfer, spectra: Array, channel_exposure: Array) -> Array:
    """Compute the counts [detector, bin, sample] for `spectra` [isotope, bin], with all pulls at 0.

    `channel_exposure` is [detector, channel, sample].
    """
    return compute_counts(
        transfer.nominal.mT, spectra, channel_exposure, reactor_count=transfer.reactor_count
    )


def compute_spectrum_jacobian(transfer: Transfer, channel_exposure: Array) -> Array:
    """Compute the derivative of the nominal counts in the spectra, as [detector, bin, isotope, sample]."""
    return compute_unit_counts(np.moveaxis(transfer.fission_transfer, 1, -1), channel_exposure)


class Pull(NamedTuple):
    """A nuisance parameter with a standard normal prior."""

    name: str
    systematic: str  # the name without the reactor, the detector and the time shape
    source: str
    is_time_dependent: bool  # True only for the built-in families in TIME_DEPENDENT_FAMILIES


class DetectorEffect(NamedTuple):
    """One effect of a `Transfer`, restricted to one detector."""

    pulls: list[str]
    channels: Array  # indices of the affected channels
    slope: Array  # [bin, affected channel]
    shapes: Array | None  # index of each pull's time shape; None if the effect is constant


@dataclass(frozen=True, eq=False)
class ForwardModel:
    """The expected counts of a set of samples as a function of the spectra and the pulls."""

    transfer: Transfer
    exposure: Exposure

    @cached_property
    def pulls(self) -> dict[str, Pull]:
        """The pulls that affect at least one count, by name."""
        transfer, pulls = self.transfer, {}
        for effect_index, systematic in enumerate(transfer.names.tolist()):
            is_time_dependent = transfer.families[effect_index] in TIME_DEPENDENT_FAMILIES
            shapes = self._find_active_shapes(effect_index, self._has_slope[effect_index])
            for name in self._format_pull_names(effect_index, shapes):
                pulls[name] = Pull(name, systematic, str(transfer.sources[effect_index]), is_time_dependent)
        return pulls

    def iter_detector_effects(self, detector: int) -> Iterator[DetectorEffect]:
        """Yield the effects that have a nonzero slope at the detector with index `detector`."""
        for effect_index, slopes in enumerate(self.transfer.slopes):
            if (channels := np.flatnonzero(self._has_slope[effect_index, detector])).size:
                channel_mask = np.zeros(self.exposure.columns.shape[:2], bool)
                channel_mask[detector, channels] = True
                shapes = self._find_active_shapes(effect_index, channel_mask)
                pull_names = self._format_pull_names(effect_index, shapes)
                yield DetectorEffect(pull_names, channels, slopes[detector][:, channels], shapes)

    def compute_expected_counts(self, spectra: Array, pulls: Mapping[str, float] | None = None) -> Array:
        """Compute the counts [detector, bin, sample] for `spectra` [isotope, bin]. Omitted pulls are 0."""
        counts = compute_nominal_counts(self.transfer, spectra, self.exposure.columns)
        if not pulls:
            return counts
        amplitudes = self.transfer.compute_amplitudes(spectra)
        for detector in range(len(counts)):
            for pull_names, channels, slope, shapes in self.iter_detector_effects(detector):
                pull_values = np.array([pulls.get(name, 0.0) for name in pull_names])
                exposure_by_pull = (
                    self.exposure.columns[None, detector, channels]
                    if shapes is None
                    else self.get_shaped_exposure(detector, channels, shapes)
                )
                weighted_exposure = np.tensordot(pull_values, exposure_by_pull, 1)
                counts[detector] += slope * amplitudes[:, channels] @ weighted_exposure
        return counts

    def get_shaped_exposure(self, detector: int, channels: Array, shapes: Array) -> Array:
        """Return the exposure times the time shapes with indices `shapes`, as [shape, channel, sample]."""
        return self.exposure.shaped[shapes[:, None], detector, channels]

    def _find_active_shapes(self, effect_index: int, channel_mask: Array) -> Array | None:
        """Return the effect's time shapes that have exposure in `channel_mask` [detector, channel].

        Return None for a constant effect.
        """
        if (family := self.transfer.families[effect_index]) == CONSTANT:
            return None
        shapes = np.flatnonzero(self.exposure.families == family)
        overlap = self._has_exposure[shapes] & channel_mask[:, : self._has_exposure.shape[2]]
        return shapes[overlap.any(axis=(1, 2))]

    def _format_pull_names(self, effect_index: int, shapes: Array | None) -> list[str]:
        """Return one name per time shape: the systematic, the shape's label and the scope."""
        name, scope = self.transfer.names[effect_index], self.transfer.scopes[effect_index]
        labels = [""] if shapes is None else self.exposure.labels[shapes]
        suffix = f", {scope}" if scope else ""
        return [f"{name}{label}{suffix}" for label in labels]

    @cached_property
    def _has_slope(self) -> Array:
        """The mask [effect, detector, channel] of nonzero slopes."""
        return np.asarray(self.transfer.slopes.any(axis=2))

    @cached_property
    def _has_exposure(self) -> Array:
        """The mask [shape, detector, channel] of nonzero shaped exposure."""
        return np.asarray(self.exposure.shaped.any(axis=-1))
