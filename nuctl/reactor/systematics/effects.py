"""The built-in systematics, each as a derivative of the transfer and a family of time shapes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nuctl.arrays import Array
from nuctl.reactor.flux import ReactorFlux
from nuctl.reactor.propagation import Propagation, build_propagation
from nuctl.reactor.response import DetectorResponse
from nuctl.reactor.sources import CountSource
from nuctl.reactor.systematics.mixing import iter_mixing_slopes
from nuctl.reactor.systematics.time_shapes import (
    BURNUP,
    CONSTANT,
    CYCLE,
    DRIFT,
    ENERGY_PER_FISSION,
    FRACTIONS,
)
from nuctl.reactor.systematics_settings import UncertaintyComponents, WideUncertaintyComponents

type Uncertainty = UncertaintyComponents | WideUncertaintyComponents


class Effect(NamedTuple):
    """The correlated component of a systematic, or its component for one reactor or detector."""

    name: str
    scope: str  # the name of that reactor or detector; empty for the correlated component
    source: str  # "reactor", "detector", "background", "oscillation" or "custom"
    family: str  # of time shapes
    slope: Array  # the change of the transfer [detector, bin, channel] for a pull of 1


@dataclass(frozen=True)
class ChannelLayout:
    """The channels of an experiment: the fissions of each reactor and isotope, followed by `sources`."""

    flux: ReactorFlux
    sources: Sequence[CountSource]

    @cached_property
    def transfer(self) -> Array:
        """The nominal transfer [detector, bin, channel]."""
        return np.dstack([self.flux.compute_fission_transfer(), *(source.shape for source in self.sources)])

    @cached_property
    def kinds(self) -> Array:
        """The kind of each channel: "fission", or the name of its source."""
        fission_channel_count = len(self.flux.isotopes) * len(self.flux.experiment.reactors)
        return np.array(["fission"] * fission_channel_count + [source.name for source in self.sources])

    @cached_property
    def reactor_mask(self) -> Array:
        """The mask [reactor, channel] of each reactor's channels. Backgrounds belong to no reactor."""
        return np.arange(len(self.flux.experiment.reactors))[:, None] == self.propagation.reactor_indices

    @cached_property
    def propagation(self) -> Propagation:
        return build_propagation(self.flux, self.sources)

    def mask_transfer(self, kind: str) -> Array:
        """Return the transfer with all channels set to 0 except those of `kind`."""
        return self.transfer * (self.kinds == kind)

    def pad_channels(self, fission_transfer: Array) -> Array:
        """Append zeros for the non-fission channels to `fission_transfer` [detector, bin, channel]."""
        return np.pad(fission_transfer, ((0, 0), (0, 0), (0, len(self.sources))))

    def split_by_reactor(
        self, name: str, uncertainty: Uncertainty, slope: Array, family: str = CONSTANT
    ) -> Iterator[Effect]:
        """Yield the correlated and per-reactor effects, given the `slope` for a relative error of 1."""
        reactor_names = [reactor.name for reactor in self.flux.experiment.reactors]
        for scope, sigmas in _iter_components(uncertainty, reactor_names):
            yield Effect(name, scope, "reactor", family, slope * (sigmas @ self.reactor_mask))

    def split_by_detector(
        self,
        name: str,
        uncertainty: Uncertainty,
        slope: Array,
        family: str = CONSTANT,
        source: str = "detector",
    ) -> Iterator[Effect]:
        """Yield the correlated and per-detector effects, given the `slope` for a relative error of 1."""
        detector_names = [detector.name for detector in self.flux.experiment.detectors]
        for scope, sigmas in _iter_components(uncertainty, detector_names):
            yield Effect(name, scope, source, family, slope * sigmas[:, None, None])


def build_uncertainty(sigma: float, *, is_correlated: bool) -> WideUncertaintyComponents:
    """Return an uncertainty of size `sigma` that is either fully correlated or uncorrelated."""
    if is_correlated:
        return WideUncertaintyComponents(correlated=sigma)
    return WideUncertaintyComponents(uncorrelated=sigma)


def iter_builtin_effects(channels: ChannelLayout) -> Iterator[Effect]:
    """Yield the effects of all built-in systematics. Their order determines the simulated pulls."""
    yield from _iter_reactor_effects(channels)
    yield from _iter_detector_effects(channels)
    yield from iter_oscillation_effects(channels.transfer, channels.propagation)
    yield from _iter_background_effects(channels)


def _iter_components(uncertainty: Uncertainty, names: list[str]) -> Iterator[tuple[str, Array]]:
    """Yield the scope of each nonzero component of `uncertainty`, and its size for each of `names`.

    Equal names, which are the sections of one detector, share their uncorrelated component.
    """
    if uncertainty.correlated:
        yield "", np.full(len(names), uncertainty.correlated)
    if uncertainty.uncorrelated:
        for name in dict.fromkeys(names):
            yield name, uncertainty.uncorrelated * (np.array(names) == name)


def _iter_reactor_effects(channels: ChannelLayout) -> Iterator[Effect]:
    """Yield the effects of the power, the fuel and the long-lived fission products."""
    flux, settings = channels.flux, channels.flux.experiment.systematics
    fissions = channels.mask_transfer("fission")
    yield from channels.split_by_reactor("power", settings.power, fissions)
    yield from channels.split_by_reactor("fission fractions", settings.fission_fractions, fissions, FRACTIONS)
    yield Effect(
        "energy per fission", "", "reactor", ENERGY_PER_FISSION, settings.energy_per_fission * fissions
    )
    yield from channels.split_by_reactor(
        "fractions with burn-up", settings.fractions_with_burnup, fissions, BURNUP
    )
    yield from channels.split_by_reactor("fractions by cycle", settings.fractions_by_cycle, fissions, CYCLE)
    if flux.off_equilibrium_excess.any():
        excess = channels.pad_channels(flux.compute_fission_transfer(factor=flux.off_equilibrium_excess))
        yield from channels.split_by_reactor("non-equilibrium", settings.non_equilibrium, excess)
    for name, uncertainty in (
        ("non-equilibrium", settings.non_equilibrium),
        ("spent fuel", settings.spent_fuel),
    ):
        yield from channels.split_by_reactor(name, uncertainty, channels.mask_transfer(name))


def _iter_detector_effects(channels: ChannelLayout) -> Iterator[Effect]:
    """Yield the effects of the efficiency, the proton number and, if there is one, the response."""
    flux, experiment = channels.flux, channels.flux.experiment
    settings, signal = experiment.systematics, channels.transfer * channels.reactor_mask.any(axis=0)
    yield from channels.split_by_detector("efficiency", settings.efficiency, signal)
    yield from channels.split_by_detector("protons", settings.protons, signal)
    yield from channels.split_by_detector(
        "efficiency drift", settings.efficiency_drift, channels.mask_transfer("fission"), DRIFT
    )
    for response, detector_mask in flux.detector_responses:
        yield from _iter_response_effects(channels, response, detector_mask)


def _iter_response_effects(
    channels: ChannelLayout, response: DetectorResponse, detector_mask: Array
) -> Iterator[Effect]:
    """Yield the effects of `response` on the detectors in `detector_mask`. All responses share the pulls."""
    flux, settings = channels.flux, channels.flux.experiment.systematics
    slopes = {
        name: channels.pad_channels(flux.compute_fission_transfer(folding=folding))
        * detector_mask[:, None, None]
        for name, folding in response.slopes.items()
    }
    scale_slope = slopes.pop("energy scale")
    yield from channels.split_by_detector("energy scale", settings.energy_scale, scale_slope)
    yield from channels.split_by_detector(
        "energy scale drift", settings.energy_scale_drift, scale_slope, DRIFT
    )
    yield from channels.split_by_detector("resolution", settings.resolution, slopes.pop("resolution"))
    uncertainty: Uncertainty = settings.nonlinearity
    if response.has_dayabay_curve:
        # Daya Bay's pull curves include their size, so the setting only enables them.
        uncertainty = build_uncertainty(float(uncertainty != UncertaintyComponents()), is_correlated=True)
    for name, slope in slopes.items():
        yield from channels.split_by_detector(name, uncertainty, slope)


def iter_oscillation_effects(nominal: Array, propagation: Propagation) -> Iterator[Effect]:
    """Yield the effects of the mixing parameters on the transfer `nominal`."""
    for name, relative_slope in iter_mixing_slopes(propagation):
        yield Effect(name, "", "oscillation", CONSTANT, nominal * relative_slope)


def _iter_background_effects(channels: ChannelLayout) -> Iterator[Effect]:
    """Yield the rate, tilt, bend and slope effects of each background."""
    edges_mev = channels.flux.folding.edges_mev
    centres_mev = (edges_mev[1:] + edges_mev[:-1]) / 2
    first_source_channel = len(channels.kinds) - len(channels.sources)
    for background in channels.flux.experiment.backgrounds:
        sigma_by_mode = {
            "rate": background.rate_uncertainty,
            "tilt": background.shape_uncertainty,
            "bend": background.shape_uncertainty,
            "slope": background.slope_uncertainty_per_mev,
        }
        slopes_by_period: dict[str, Array] = {}  # [mode, detector, bin, channel]
        for channel, source in enumerate(channels.sources, start=first_source_channel):
            if source.name == background.name and source.reactor_index is None:
                period = "" if background.correlated_in_time else source.period
                slopes = slopes_by_period.setdefault(
                    period, np.zeros((len(sigma_by_mode), *channels.transfer.shape))
                )
                for detector, shape in enumerate(source.shape):
                    slopes[:, detector, :, channel] = shape * _compute_shape_modes(shape, centres_mev)
        for period, slopes in slopes_by_period.items():
            for (mode_name, sigma), slope in zip(sigma_by_mode.items(), slopes, strict=True):
                uncertainty = build_uncertainty(sigma, is_correlated=background.correlated)
                name = f"{background.name} {mode_name}"
                for effect in channels.split_by_detector(name, uncertainty, slope, source="background"):
                    yield effect._replace(scope=" ".join(filter(None, (effect.scope, period))))


def _compute_shape_modes(shape: Array, centres_mev: Array) -> Array:
    """Return the relative changes [mode, bin] of `shape` for its rate, tilt, bend and slope per MeV.

    The polynomials are orthonormal with `shape` as weight, so all but the first conserve the rate.
    """
    modes = np.zeros((3, len(shape)))
    if mode_count := min(len(modes), int(np.count_nonzero(shape))):
        sqrt_weights = np.sqrt(shape / shape.sum())[:, None]
        orthonormal, triangular = np.linalg.qr(sqrt_weights * np.vander(centres_mev, mode_count, True))
        modes[:mode_count] = (
            orthonormal * np.sign(np.diag(triangular)) / np.where(sqrt_weights > 0, sqrt_weights, np.inf)
        ).T
    return np.vstack([modes, centres_mev - shape @ centres_mev / (shape.sum() or 1)])
