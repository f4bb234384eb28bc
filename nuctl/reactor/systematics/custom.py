"""User-defined systematics, from tables of relative shifts over energy, time or both."""

from collections.abc import Iterator, Sequence

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.tables import Column, Quantity, Table, read_table
from nuctl.reactor.systematics.effects import ChannelLayout, Effect, build_uncertainty
from nuctl.reactor.systematics.time_shapes import CONSTANT
from nuctl.reactor.systematics_settings import CustomSystematic
from nuctl.reactor.time_axis import END_COLUMN, TIME_COLUMNS, TimeAxis
from nuctl.spectra.columns import EDGE_COLUMNS, EDGES, read_distinct_bins

SHIFT_COLUMN = Column("shift", Quantity(within=(-1, 1), typical=(1e-6, 1)))  # relative
SINGULAR_VALUE_CUTOFF = 1e-3  # relative to the largest
MAX_RANK = 16


def build_custom_effects(
    channels: ChannelLayout, days: Array, time_axis: TimeAxis
) -> tuple[list[Effect], Array]:
    """Return the custom effects and their time shapes [sample, shape]. Shape n has the family "table n"."""
    effects: list[Effect] = []
    time_shapes: list[Array] = []
    edges_mev = channels.flux.folding.edges_mev
    for systematic in channels.flux.experiment.systematics.custom:
        uncertainty = build_uncertainty(1, is_correlated=systematic.correlated)
        affected_transfer = _select_affected_transfer(systematic, channels)
        for energy_shape, time_shape in _factorize_table(systematic, edges_mev, days, time_axis):
            family = CONSTANT
            if time_shape is not None:
                family = f"table {len(time_shapes)}"
                time_shapes.append(time_shape)
            effects += channels.split_by_detector(
                systematic.name, uncertainty, affected_transfer * energy_shape[:, None], family, "custom"
            )
    return effects, np.reshape(time_shapes, (len(time_shapes), len(days))).T


def _select_affected_transfer(systematic: CustomSystematic, channels: ChannelLayout) -> Array:
    """Return the transfer with zeros in the detectors and channels that `systematic` does not apply to."""
    experiment, isotopes = channels.flux.experiment, channels.flux.isotopes
    if missing_isotopes := set(systematic.isotopes or ()) - set(isotopes):
        raise InputError(
            f"systematic {systematic.name}: isotopes names {min(missing_isotopes)}, but the fuel has only "
            f"{', '.join(isotopes)}"
        )
    channel_mask = channels.kinds == systematic.applies_to
    if systematic.applies_to == "signal":
        reactor_names = [reactor.name for reactor in experiment.reactors]
        channel_mask = _build_name_mask(reactor_names, systematic.reactors) @ channels.reactor_mask
        if systematic.isotopes:
            isotope_mask = np.resize(_build_name_mask(isotopes, systematic.isotopes), len(channel_mask))
            channel_mask &= isotope_mask & (channels.kinds == "fission")
    detector_mask = _build_name_mask(
        [detector.name for detector in experiment.detectors], systematic.detectors
    )
    return channels.transfer * channel_mask * detector_mask[:, None, None]


def _build_name_mask(names: Sequence[str], selected_names: Sequence[str] | None) -> Array:
    """Return which `names` are in `selected_names`. An empty selection selects all."""
    return np.isin(names, selected_names or names)


def _factorize_table(
    systematic: CustomSystematic, edges_mev: Array, days: Array, time_axis: TimeAxis
) -> Iterator[tuple[Array, Array | None]]:
    """Yield pairs of an energy shape [bin] and a time shape [sample] whose products sum to the table.

    The time shape is None if the table has no time column.
    """
    table = read_table(systematic.table, [SHIFT_COLUMN], [*EDGES, *TIME_COLUMNS, END_COLUMN])
    shifts = table.numbers("shift")
    overlaps, bin_indices = _compute_bin_overlaps(table, edges_mev)
    if not any(column.name in table for column in TIME_COLUMNS):
        table.validate_unique(bin_indices, "bin")
        yield overlaps[:, bin_indices] @ shifts, None
        return
    mean_shifts = [
        time_axis.average_over_samples(
            table, np.flatnonzero(bin_indices == bin_index), shifts, days, f"systematic {systematic.name}"
        )
        for bin_index in range(overlaps.shape[1])
    ]
    # The SVD uses the full table, so that every slice of the samples has the same energy shapes.
    period_indices = np.unique(time_axis.read_intervals(table)[:, 0], return_inverse=True)[1]
    shift_matrix = np.zeros((overlaps.shape[1], period_indices.max() + 1))
    shift_matrix[bin_indices, period_indices] = shifts
    singular_vectors, singular_values, _ = np.linalg.svd(shift_matrix, full_matrices=False)
    if (rank := int((singular_values > SINGULAR_VALUE_CUTOFF * singular_values[0]).sum())) > MAX_RANK:
        raise InputError(
            f"{table.path}: needs {rank} products of an energy shape and a time shape, over the limit "
            f"of {MAX_RANK}; smooth the shifts, or use wider bins"
        )
    for vector in singular_vectors.T[:rank]:
        energy_shape = vector * np.sign(vector[abs(vector).argmax()])
        yield overlaps @ energy_shape, energy_shape @ mean_shifts


def _compute_bin_overlaps(table: Table, edges_mev: Array) -> tuple[Array, Array]:
    """Return the covered fraction of each bin, as [bin, table bin], and the table bin of each row."""
    if not any(column in table for column in EDGE_COLUMNS):
        return np.ones((len(edges_mev) - 1, 1)), np.zeros(len(table), int)
    table_edges_mev, bin_indices = read_distinct_bins(table)
    overlaps_mev = np.diff(edges_mev[:, None].clip(table_edges_mev[:-1], table_edges_mev[1:]), axis=0)
    if not overlaps_mev.any():
        table.reject_row(
            0, f"no bin lies between {edges_mev[0]:g} and {edges_mev[-1]:g} MeV, the range of [binning]"
        )
    return overlaps_mev / np.diff(edges_mev)[:, None], bin_indices
