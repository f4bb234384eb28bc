"""Import of a segmented detector's release: a spectrum and a response for each segment, and a covariance."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.archives import Document, read_documents
from nuctl.formats.tables import Column, Quantity, Table, read_covariance, read_matrix, read_table
from nuctl.formats.tables.reading import read_headerless_table
from nuctl.reactor.data.dataset import Dataset
from nuctl.reactor.data.segmented import LOG_STEP, SegmentedSpectra
from nuctl.reactor.data.table_baselines import MAX_VACUUM_BASELINE_M
from nuctl.reactor.data.yield_table import MAX_ROWS
from nuctl.reactor.experiment import Experiment, Response
from nuctl.reactor.importers.release_settings import MemberTable, SegmentsLayout
from nuctl.reactor.simulation import build_binned_model
from nuctl.spectra.columns import POINTS, validate_positive_definite
from nuctl.spectra.flux_models import load_configured_model
from nuctl.spectra.isotopes import KNOWN_ISOTOPES
from nuctl.spectra.priors import build_priors

MAX_SEGMENTS = 2000
MAX_RELATIVE_SPREAD = 0.1  # of the baseline; the spread is taken as a Gaussian in ln(L)
FLUX_STEPS_PER_COLUMN = 10
MAX_PREDICTION_RATIO = 2  # between the measured and the predicted fraction of the events in a baseline bin
BASELINE_COLUMN = Column("baseline_m", Quantity("m", within=(1, MAX_VACUUM_BASELINE_M)))
EFFICIENCY_COLUMN = Column("efficiency", Quantity(within=(0, 10)))  # relative


class _Segment(NamedTuple):
    """An active segment."""

    number: int
    baseline_bin: int
    baseline_m: float
    efficiency: float


@dataclass(frozen=True)
class _ReleaseFiles:
    """The files in a directory or an archive, by name."""

    path: Path

    @cached_property
    def _members(self) -> dict[str, Document]:
        documents = read_documents(self.path)
        return {PurePosixPath(item.name.removeprefix(f"{self.path}, ")).name: item for item in documents}

    def find_file(self, name: str, **numbers: int) -> Path | Document:
        """Return the file `name`, in which each {key} of `numbers` is replaced by its value."""
        for key, number in numbers.items():
            name = name.replace(f"{{{key}}}", str(number))
        if self.path.is_dir():
            return self.path / name
        if name not in self._members:
            raise InputError(f"{self.path}: has no file {name}")
        return self._members[name]

    def read_member_table(
        self,
        member: MemberTable,
        required: Sequence[str | Column],
        optional: Sequence[str | Column],
        **numbers: int,
    ) -> Table:
        source = self.find_file(member.file, **numbers)
        if member.columns:
            return read_headerless_table(source, member.columns, required, optional)
        return read_table(source, required, optional)

    def read_spectrum(self, member: MemberTable, edges_mev: Array, **numbers: int) -> Array:
        """Return the counts [bin]. An optional column e_mev must agree with `edges_mev`."""
        table = self.read_member_table(member, ["counts"], [POINTS], **numbers)
        if len(table) != len(edges_mev) - 1:
            raise InputError(
                f"{table.path}: has {len(table)} rows, but [binning] has {len(edges_mev) - 1} bins"
            )
        if "e_mev" in table:
            energy_mev = table.numbers("e_mev")
            table.validate_rows(
                (edges_mev[:-1] < energy_mev) & (energy_mev < edges_mev[1:]),
                lambda row: "e_mev is outside its bin of [binning], {:g} to {:g}".format(*edges_mev[row:]),
            )
        return table.numbers("counts")


def read_segments(layout: SegmentsLayout, experiment: Experiment) -> Dataset:
    """Build a dataset from the files of `layout`. Of `experiment`, the binning and the flux model apply."""
    files, edges_mev = _ReleaseFiles(layout.files), experiment.binning.edges
    segments = _read_active_segments(files, layout)
    bin_numbers, bin_indices = np.unique([segment.baseline_bin for segment in segments], return_inverse=True)
    if not 2 <= len(bin_numbers) <= MAX_ROWS // (len(edges_mev) - 1):
        raise InputError(
            f"{layout.files}: the active segments are in {len(bin_numbers)} baseline bins, but there must be "
            f"at least 2, and at most {MAX_ROWS} baseline bins × energy bins"
        )
    membership = np.arange(len(bin_numbers))[:, None] == bin_indices  # [baseline bin, segment]
    counts = membership @ [files.read_spectrum(layout.counts, edges_mev, segment=s.number) for s in segments]
    covariance = read_covariance(
        files.find_file(layout.covariance), counts.ravel(), values_source="the table of baselines × bins"
    )
    validate_positive_definite(covariance, f"{layout.files}, {layout.covariance}")

    nodes_m_per_mev, rates = _compute_event_rates(files, layout, experiment, segments, bin_indices)
    unoscillated = rates.sum(axis=-1)
    if not unoscillated.all():
        raise InputError(f"{layout.files}: in some energy bin, no response of a baseline bin has any events")
    node_weights, unoscillated = rates / unoscillated[..., None], unoscillated * counts.sum() / rates.sum()
    if layout.prediction:
        unoscillated = np.array(
            [files.read_spectrum(layout.prediction, edges_mev, baseline_bin=n) for n in bin_numbers.tolist()]
        )
    _validate_prediction(unoscillated, counts, bin_numbers, layout)
    baselines_m = np.array([segment.baseline_m for segment in segments])
    weights = membership * [segment.efficiency for segment in segments] / baselines_m**2
    # The reference only states the prompt bins. The segments' responses are in `node_weights`.
    isotopes = KNOWN_ISOTOPES[: len(layout.fuel)]
    reference = build_binned_model(experiment.model_copy(update={"response": Response()}), isotopes)
    data = SegmentedSpectra(
        counts,
        covariance,
        unoscillated,
        weights @ baselines_m / weights.sum(axis=1),
        nodes_m_per_mev,
        node_weights,
        isotopes=isotopes,
    )
    settings = {"experiment": experiment.model_dump(mode="json", include={"name", "binning", "flux_model"})}
    remark = (
        f"{layout.files}: took {len(segments)} active segments in {len(bin_numbers)} baseline bins, with a "
        f"spread of {compute_baseline_spread_m(layout):.2f} m in each baseline. The spectrum is free."
    )
    return Dataset(data, reference, build_priors(experiment.priors, reference), settings, remarks=(remark,))


def compute_baseline_spread_m(layout: SegmentsLayout) -> float:
    """Compute the standard deviation of the flight distance over the core and one segment."""
    core_variances = [*[layout.core_radius_m**2 / 4] * 2, layout.core_height_m**2 / 12]
    variances = core_variances + np.square(layout.segment_size_m) / 12
    return float(np.sqrt(np.average(variances, weights=np.square(layout.line_of_sight))))


def _read_active_segments(files: _ReleaseFiles, layout: SegmentsLayout) -> list[_Segment]:
    """Return the segments of the map whose efficiency is above 0."""
    table = files.read_member_table(layout.map, ["segment", "baseline_bin", BASELINE_COLUMN], ["x", "z"])
    if len(table) > MAX_SEGMENTS:
        table.reject_row(MAX_SEGMENTS, f"the map is limited to {MAX_SEGMENTS} segments")
    numbers, baseline_bins = (_parse_integers(table, column) for column in ("segment", "baseline_bin"))
    table.validate_unique(numbers, "segment")
    efficiencies = np.ones(len(table))
    if layout.efficiencies:
        source = files.read_member_table(layout.efficiencies, [EFFICIENCY_COLUMN], ["segment", "x", "z"])
        efficiencies = source.numbers("efficiency")[_match_segments(table, source)]
    columns = (numbers, baseline_bins, table.numbers("baseline_m"), efficiencies)
    segments = map(_Segment, *(column.tolist() for column in columns), strict=True)
    return [segment for segment in segments if segment.efficiency > 0]


def _parse_integers(table: Table, column: str) -> Array:
    values = table.numbers(column)
    table.validate_rows((values % 1 == 0) & (abs(values) < 1e9), lambda _: f"{column} must be an integer")
    return values.astype(int)


def _match_segments(segment_map: Table, table: Table) -> Array:
    """Return the row of `table` for each row of `segment_map`, by the column segment, or else by x and z."""
    columns = ["segment"] if "segment" in table else ["x", "z"]
    if not all(column in table and column in segment_map for column in columns):
        raise InputError(f"{table.path}: needs a column segment, or columns x and z that the map also has")
    positions = np.hstack([[source.numbers(c) for c in columns] for source in (segment_map, table)])
    map_keys, keys = np.split(np.unique(positions, axis=1, return_inverse=True)[1], [len(segment_map)])
    table.validate_unique(keys, "segment")
    segment_map.validate_rows(np.isin(map_keys, keys), lambda _: f"this segment has no row in {table.path}")
    order = np.argsort(keys)
    return order[np.searchsorted(keys, map_keys, sorter=order)]


def _read_response(files: _ReleaseFiles, layout: SegmentsLayout, segment: _Segment, bin_count: int) -> Array:
    """Return a segment's response [prompt bin, neutrino bin], normalized to a sum of 1."""
    source = files.find_file(layout.response, segment=segment.number)
    matrix = read_matrix(source, Quantity(within=(0, np.inf)))
    if len(matrix) != bin_count or not matrix.any():
        raise InputError(
            f"{source if isinstance(source, Path) else source.name}: has {len(matrix)} rows and "
            f"sums to {matrix.sum():g}, but needs a row for each of the {bin_count} bins and a sum above 0"
        )
    return matrix / matrix.sum()


def _compute_event_rates(
    files: _ReleaseFiles,
    layout: SegmentsLayout,
    experiment: Experiment,
    segments: Sequence[_Segment],
    bin_indices: Array,
) -> tuple[Array, Array]:
    """Return the nodes of L/E in m/MeV, and the relative unoscillated rates [baseline bin, bin, node]."""
    from scipy.ndimage import gaussian_filter1d  # slow to import

    bin_count, spread_m = len(experiment.binning.edges) - 1, compute_baseline_spread_m(layout)
    low_mev, high_mev = np.clip(layout.response_range_mev, 1, None)
    baselines_m = [segment.baseline_m for segment in segments]
    if spread_m > MAX_RELATIVE_SPREAD * min(baselines_m):
        raise InputError(
            f"segments: the sizes spread a baseline by {spread_m:.3g} m, which is over "
            f"{MAX_RELATIVE_SPREAD:.0%} of the shortest, {min(baselines_m):g} m"
        )
    margin = 5 * spread_m / min(baselines_m) + LOG_STEP
    node_edges = np.exp(
        np.arange(
            np.log(min(baselines_m) / high_mev) - margin,
            np.log(max(baselines_m) / low_mev) + margin,
            LOG_STEP,
        )
    )
    flux_model = load_configured_model(experiment.flux_model).select_isotopes(
        KNOWN_ISOTOPES[: len(layout.fuel)]
    )
    rates = np.zeros((bin_indices.max() + 1, bin_count, len(node_edges) - 1))
    for segment, bin_index in zip(segments, bin_indices, strict=True):
        response = _read_response(files, layout, segment, bin_count).repeat(FLUX_STEPS_PER_COLUMN, axis=1)
        edges_mev = np.linspace(*layout.response_range_mev, response.shape[1] + 1)
        events = response * (layout.fuel @ flux_model((edges_mev[1:] + edges_mev[:-1]) / 2))
        cumulative = [
            np.interp(segment.baseline_m / node_edges, edges_mev, np.append(0, row.cumsum()))
            for row in events
        ]
        # L/E increases as the energy decreases. A spread in L is one of ln(L/E), so it is a convolution.
        sigma_nodes = max(spread_m / segment.baseline_m / LOG_STEP, 0.1)
        smeared = gaussian_filter1d(-np.diff(cumulative), sigma_nodes, mode="constant")
        rates[bin_index] += segment.efficiency / segment.baseline_m**2 * smeared
    return np.sqrt(node_edges[1:] * node_edges[:-1]), rates


def _validate_prediction(
    unoscillated: Array, counts: Array, bin_numbers: Array, layout: SegmentsLayout
) -> None:
    """Raise InputError unless the prediction is positive, and roughly divides the events as the counts do."""
    ratios = counts.sum(axis=1) / counts.sum() / (unoscillated.sum(axis=1) / unoscillated.sum())
    for number, spectrum, ratio in zip(bin_numbers, unoscillated, ratios, strict=True):
        if spectrum.min() <= 0:
            raise InputError(f"{layout.files}: the prediction of baseline bin {number} must be above 0")
        if not 1 / MAX_PREDICTION_RATIO < ratio < MAX_PREDICTION_RATIO:
            raise InputError(
                f"{layout.files}: baseline bin {number} has {ratio:.3g} times its predicted fraction of the "
                "counts; check the columns of the map, the efficiencies and the counts"
            )
