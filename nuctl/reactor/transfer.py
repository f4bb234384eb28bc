"""The linear map from exposure and spectra to counts, and its derivative for each systematic."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.hdf5 import ArraySpec, FileReader
from nuctl.formats.records import RecordLayout
from nuctl.formats.tables import TableSource
from nuctl.reactor.backgrounds import BackgroundReader
from nuctl.reactor.experiment import Experiment, Oscillation
from nuctl.reactor.flux import ReactorFlux
from nuctl.reactor.history import History, ReactorOperation
from nuctl.reactor.propagation import Propagation, build_propagation
from nuctl.reactor.response import build_detector_folding
from nuctl.reactor.sources import CountSource, build_count_sources, build_reactor_sources
from nuctl.reactor.systematics.custom import build_custom_effects
from nuctl.reactor.systematics.effects import (
    ChannelLayout,
    Effect,
    iter_builtin_effects,
    iter_oscillation_effects,
)
from nuctl.reactor.systematics.time_shapes import CONSTANT
from nuctl.reactor.time_axis import TimeAxis
from nuctl.spectra.binned_model import BinnedFluxModel
from nuctl.spectra.folding import Folding
from nuctl.spectra.isotopes import MAIN_ISOTOPES, U238, Isotopes, read_isotopes, reindex_isotopes
from nuctl.spectra.record import SPECTRUM

MAX_SLOPE_ELEMENTS = 33_000_000  # systematics × detectors × bins × channels
# Without a power history, the mean load has this relative error, which is too wide to affect a result.
LOAD_PULL, LOAD_ERROR = "mean load", 0.5
PRODUCT_SHAPE_TOLERANCE = 0.1  # the long-lived products' spectra follow the nuclear data of each release
TRANSFER_UNIT = f"counts/(1e24 fissions × {SPECTRUM}), or counts"

TRANSFER_ENTRIES = {
    "transfer/nominal": ArraySpec("detector bin channel", TRANSFER_UNIT, "Counts per unit of exposure"),
    "transfer/reactors": ArraySpec(
        "", "1", "Number of reactors; the first channels are their isotopes", field="reactor_count"
    ),
    "transfer/names": ArraySpec("effect", "text", "Name of the systematic"),
    "transfer/scopes": ArraySpec("effect", "text", "Reactor or detector of the effect; empty if correlated"),
    "transfer/sources": ArraySpec(
        "effect", "text", "Source of the effect: reactor, detector, background, oscillation or custom"
    ),
    "transfer/families": ArraySpec("effect", "text", "Family of the time shapes of the effect"),
    "transfer/slopes": ArraySpec(
        "effect detector bin channel", TRANSFER_UNIT, "Change of the transfer for a pull of 1"
    ),
    "transfer/burnup_days": ArraySpec("", "days", "Correlation length of the burn-up shapes"),
    "transfer/drift_days": ArraySpec("", "days", "Correlation length of the drift shapes"),
    "transfer/rate_weights": ArraySpec(
        "isotope bin",
        f"1/({SPECTRUM})",
        "The unoscillated rate over its stated value, at no pull of the load",
        optional=True,
    ),
    "transfer/rate_error": ArraySpec("", "1", "Relative error of that value", optional=True),
}


@dataclass(frozen=True, eq=False)
class Transfer:
    """The time-independent factors of Eq. 12 in Zeng et al. (2023).

    The channels are the isotopes of each reactor, followed by the other sources of counts. The fields from
    `names` to `slopes` stack the corresponding fields of each `Effect`.
    """

    nominal: Array  # [detector, bin, channel]
    reactor_count: int
    names: Array
    scopes: Array
    sources: Array
    families: Array
    slopes: Array  # [effect, detector, bin, channel]
    burnup_days: float
    drift_days: float
    isotopes: Isotopes = field(default=MAIN_ISOTOPES, kw_only=True)
    propagation: Propagation | None = field(default=None, kw_only=True)  # None in a file before format 2.1
    rate_weights: Array | None = field(default=None, kw_only=True)  # see `constrain_rate`
    rate_error: float | None = field(default=None, kw_only=True)

    ENTRIES: ClassVar = TRANSFER_ENTRIES | Propagation.ENTRIES

    @classmethod
    def read(cls, file: FileReader, prefix: str = "") -> Transfer:
        """Read the transfer whose keys start with `prefix`, on the isotope axis of `file`."""
        propagation = Propagation.read(file, prefix)
        return TRANSFER_LAYOUT.read(file, prefix, isotopes=read_isotopes(file), propagation=propagation)

    def serialize(self) -> dict[str, Any]:
        """Return the arrays by the keys of `ENTRIES`."""
        return TRANSFER_LAYOUT.serialize(self) | (self.propagation.serialize() if self.propagation else {})

    @classmethod
    def from_effects(cls, channels: ChannelLayout, effects: Iterable[Effect]) -> Transfer:
        """Stack the `effects` that have a nonzero slope. Raise InputError above `MAX_SLOPE_ELEMENTS`."""
        nominal, experiment, active_effects = channels.transfer, channels.flux.experiment, []
        for effect in effects:
            if effect.slope.any():
                active_effects.append(effect)
            if len(active_effects) * nominal.size > MAX_SLOPE_ELEMENTS:
                raise InputError(
                    "the experiment is too large: systematics × detectors × bins × (isotopes × reactors + "
                    f"other sources) is over the limit of {MAX_SLOPE_ELEMENTS:,}"
                )
        return cls(
            nominal,
            len(experiment.reactors),
            **_stack_effects(active_effects, nominal),
            burnup_days=experiment.systematics.burnup_days,
            drift_days=experiment.systematics.drift_days,
            isotopes=channels.flux.isotopes,
            propagation=channels.propagation,
        )

    @property
    def effects(self) -> list[Effect]:
        return list(
            map(Effect, self.names, self.scopes, self.sources, self.families, self.slopes, strict=True)
        )

    @property
    def fission_channel_count(self) -> int:
        return len(self.isotopes) * self.reactor_count

    @property
    def fission_transfer(self) -> Array:
        """The fission channels of `nominal`, as [detector, bin, reactor, isotope]."""
        fission_channels = self.nominal[..., : self.fission_channel_count]
        return fission_channels.reshape(*self.nominal.shape[:2], self.reactor_count, len(self.isotopes))

    @cached_property
    def shaped_channel_count(self) -> int:
        """The number of leading channels that covers all effects with a time shape."""
        non_fission_slopes = self.slopes[self.families != CONSTANT, ..., self.fission_channel_count :]
        return self.nominal.shape[2] if non_fission_slopes.any() else self.fission_channel_count

    def get_reactor_channels(self, reactor_index: int) -> slice:
        """Return the fission channels of one reactor."""
        return slice(reactor_index * len(self.isotopes), (reactor_index + 1) * len(self.isotopes))

    def compute_amplitudes(self, spectra: Array) -> Array:
        """Return the factor of each channel, as [..., bin, channel]: its isotope's spectrum, or 1."""
        amplitudes = np.ones((*spectra.shape[:-2], *self.nominal.shape[1:]), spectra.dtype)
        amplitudes[..., : self.fission_channel_count] = np.tile(spectra.mT, self.reactor_count)
        return amplitudes

    def select_isotopes(self, isotopes: Isotopes) -> Transfer:
        """Return the transfer on the axis `isotopes`. An added isotope copies the channels of U238.

        `nominal` depends on the isotope only through the weighting of the oscillation within a bin, and
        through the constant off-equilibrium correction, which is zero for U238 and the extra isotopes.
        """
        source_indices = [self.isotopes.index(name) if name in self.isotopes else U238 for name in isotopes]
        reactor_offsets = np.arange(0, self.fission_channel_count, len(self.isotopes))
        channels = np.append(
            reactor_offsets[:, None] + source_indices,
            np.arange(self.fission_channel_count, self.nominal.shape[2]),
        )
        nominal, slopes = self.nominal.take(channels, axis=-1), self.slopes.take(channels, axis=-1)
        propagation = self.propagation and self.propagation.select_channels(channels)
        weights = (
            None
            if self.rate_weights is None
            else reindex_isotopes(self.rate_weights, self.isotopes, isotopes)
        )
        return replace(
            self,
            nominal=nominal,
            slopes=slopes,
            isotopes=isotopes,
            propagation=propagation,
            rate_weights=weights,
        )

    def constrain_rate(self, weights: Array, relative_error: float) -> Transfer:
        """Return the transfer of reactors whose load is unknown, but whose unoscillated rate is stated.

        The load becomes the pull LOAD_PULL. A fit requires that the load times `weights` [isotope, bin] times
        the spectra is 1 ± `relative_error`, so that the normalization of the spectra cancels.
        """
        is_fission = np.arange(self.nominal.shape[2]) < self.fission_channel_count
        load = Effect(LOAD_PULL, "", "reactor", CONSTANT, LOAD_ERROR * self.nominal * is_fission)
        constrained = replace(self, rate_weights=weights, rate_error=relative_error)
        return constrained.replace_effects([load, *self.effects])

    def compute_nominal(self, mixing: Oscillation) -> Array:
        """Compute `nominal` for other mixing parameters."""
        assert self.propagation
        return self.nominal * self.propagation.compute_ratio(self.propagation.compute_survival(mixing))

    def apply_mixing(self, mixing: Oscillation, *, without_pulls: Collection[str] = ()) -> Transfer:
        """Return the transfer for `mixing`. The mixing parameters in `without_pulls` lose their effects."""
        assert self.propagation
        survival, kernel_names = self.propagation.compute_survival(mixing), self.propagation.kernel_names
        ratios = [self.propagation.compute_ratio(survival, index) for index in range(len(kernel_names))]
        index_by_name = {name: index for index, name in enumerate(kernel_names)}
        nominal, effects = self.nominal * ratios[0], []
        for effect in self.effects:
            if effect.source != "oscillation":
                kernel_name = "" if effect.source == "custom" else effect.name.removesuffix(" drift")
                ratio = ratios[index_by_name.get(kernel_name, 0)]
                effects.append(effect._replace(slope=effect.slope * ratio))
        propagation = self.propagation.replace_mixing(mixing, without_pulls)
        index = np.isin(self.sources, ["reactor", "detector"]).sum()  # as in `iter_builtin_effects`
        effects[index:index] = iter_oscillation_effects(nominal, propagation)
        return replace(self, nominal=nominal, propagation=propagation).replace_effects(effects)

    def replace_effects(self, effects: Sequence[Effect]) -> Transfer:
        """Return the transfer with `effects` instead of its own."""
        return replace(self, **_stack_effects(effects, self.nominal))

    def is_close(self, other: Transfer) -> bool:
        """Return whether `other` is equal up to the rounding differences between machines."""
        if self.propagation and not other.propagation:
            return other.is_close(self)
        if other.propagation and not self.propagation:
            other = _convert_to_earlier_format(other, self)
        arrays, other_arrays = TRANSFER_LAYOUT.serialize(self), TRANSFER_LAYOUT.serialize(other)
        return self.isotopes == other.isotopes and all(
            are_arrays_close(array, other_arrays[key]) for key, array in arrays.items()
        )


TRANSFER_LAYOUT = RecordLayout(Transfer, TRANSFER_ENTRIES)


def build_transfer_and_history(
    experiment: Experiment,
    folding: Folding,
    curves: Array,
    records: tuple[ReactorOperation, Array, Array],
    time_axis: TimeAxis,
    background_tables: Mapping[Path, TableSource] | None = None,
) -> tuple[Transfer, History]:
    """Build the inputs of the forward model.

    `curves` are the yield spectra [isotope, energy] on the nodes of `folding`. `records` holds the reactor
    operation, the live time and the efficiency; the operation may start earlier than the other two.
    `background_tables` are in-memory tables that replace the backgrounds' files.
    """
    operation, livetime_s, efficiency = records
    recorded_rows = slice(-len(efficiency), None)
    days = operation.days[recorded_rows]
    flux = ReactorFlux(experiment, folding, curves, operation.isotopes)
    livetime_s = livetime_s * time_axis.compute_section_mask(experiment, days)
    background_reader = BackgroundReader(experiment, days, livetime_s, time_axis, background_tables or {})
    channels = ChannelLayout(flux, build_count_sources(flux, operation, efficiency, background_reader))
    custom_effects, time_shapes = build_custom_effects(channels, days, time_axis)
    source_rates = np.zeros((*livetime_s.shape, len(channels.sources)))
    for source_index, source in enumerate(channels.sources):
        source_rates[..., source_index] = source.rate
    history = History(
        days,
        operation.power_gw[recorded_rows],
        operation.fission_fractions[recorded_rows],
        livetime_s,
        efficiency,
        source_rates,
        time_shapes,
        isotopes=operation.isotopes,
    )
    return Transfer.from_effects(channels, chain(iter_builtin_effects(channels), custom_effects)), history


def restore_transfer(
    transfer: Transfer, experiment: Experiment, reference: BinnedFluxModel, history: History
) -> Transfer:
    """Add the propagation in vacuum to a `transfer` that was stored without one.

    Raise InputError if a table of `experiment` is missing, or if `experiment` gives another transfer.
    """
    vacuum = experiment.oscillation.replace_values({"density_g_cm3": 0})
    experiment = experiment.model_copy(update={"oscillation": vacuum})
    folding = build_detector_folding(reference.edges_mev, experiment.response)
    if folding.energy_mev.shape != reference.folding.energy_mev.shape:
        raise InputError("they give other quadrature nodes")
    flux = ReactorFlux(experiment, folding, reference.curves, transfer.isotopes)
    sources = build_reactor_sources(flux, history, history.efficiency)
    rebuilt = ChannelLayout(flux, sources).transfer
    stored, fission_count = transfer.nominal[..., : rebuilt.shape[2]], transfer.fission_channel_count
    tolerances = np.where(np.arange(rebuilt.shape[2]) < fission_count, 1e-4, PRODUCT_SHAPE_TOLERANCE)
    if stored.shape != rebuilt.shape or (_compute_channel_differences(stored, rebuilt) > tolerances).any():
        raise InputError("they give other expected counts")
    background = CountSource("", None, np.empty(0), np.empty(0))
    sources += [background] * (transfer.nominal.shape[2] - rebuilt.shape[2])
    return replace(transfer, propagation=build_propagation(flux, sources))


def _convert_to_earlier_format(transfer: Transfer, stored: Transfer) -> Transfer:
    """Return `transfer` as the release that wrote `stored`, before format 2.1, would have built it.

    That is in vacuum, with mixing pulls on the fissions only, and with its shapes of the long-lived products.
    """
    assert transfer.propagation
    is_product = transfer.propagation.reactor_indices >= 0
    is_product[: transfer.fission_channel_count] = False
    transfer = transfer.apply_mixing(transfer.propagation.mixing.replace_values({"density_g_cm3": 0}))
    nominal, slopes = transfer.nominal, transfer.slopes
    slopes[transfer.sources == "oscillation"] *= ~is_product
    if nominal.shape != stored.nominal.shape:
        return transfer
    is_product &= _compute_channel_differences(stored.nominal, nominal) < PRODUCT_SHAPE_TOLERANCE
    ratio = np.divide(stored.nominal, nominal, out=np.ones_like(nominal), where=is_product & (nominal != 0))
    return replace(transfer, nominal=nominal * ratio, slopes=slopes * ratio)


def _compute_channel_differences(first: Array, second: Array) -> Array:
    """Return the largest difference in each channel of two transfers, relative to the channel's maximum."""
    return abs(first - second).max(axis=(0, 1)) / abs(first).max(axis=(0, 1)).clip(min=1e-300)


def _stack_effects(effects: Sequence[Effect], nominal: Array) -> dict[str, Any]:
    """Return the fields of a `Transfer` from `names` to `slopes`."""
    labels = np.array([effect[:-1] for effect in effects], str).reshape(-1, 4).T
    slopes = np.array([effect.slope for effect in effects]).reshape(-1, *nominal.shape)
    return dict(zip(("names", "scopes", "sources", "families"), labels, strict=True), slopes=slopes)


def are_arrays_close(first: object, second: object) -> bool:
    """Return whether two arrays are equal, allowing floats the rounding differences between processors."""
    first, second = np.asarray(first), np.asarray(second)
    if first.shape != second.shape or first.dtype.kind != "f":
        return np.array_equal(first, second)
    return np.allclose(first, second, rtol=1e-6, atol=1e-9 * np.abs(first).max(initial=0))
