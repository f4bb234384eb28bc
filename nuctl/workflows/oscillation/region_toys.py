"""The toys of a Feldman-Cousins region in a run directory."""

import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from rich.console import Console

from nuctl.analyses.oscillation.fit import OscillationFit
from nuctl.analyses.oscillation.result import OscillationResult
from nuctl.errors import InputError
from nuctl.formats.hdf5 import ArraySpec, Format
from nuctl.formats.records import RecordLayout
from nuctl.formats.settings import diff_settings
from nuctl.inference.feldman_cousins import TOYS_PER_ITEM, Campaign, ToyRecords, count_round_items
from nuctl.inference.search import SCAN_TOLERANCE
from nuctl.inference.surface import ProfileSurface
from nuctl.jobs import Cluster, RunManifest, Shard
from nuctl.workflows.analyses.provenance import extend_result_command
from nuctl.workflows.oscillation.regions import RegionRequest
from nuctl.workflows.sharded import ShardedEnsemble, merge_shards

MEAN_TOYS_PER_ITEM = 200  # for planning shards; most items stop early
MAX_ITEMS_PER_SHARD = 5000

_SURFACE_LAYOUT = RecordLayout(
    ProfileSurface,
    {
        "surface/candidates": ArraySpec("candidate", "1", "The points that can be a toy's minimum"),
        "surface/neighbours": ArraySpec("candidate axis side", "1", "Those between which it is interpolated"),
        "surface/neighbour_steps": ArraySpec("candidate axis side", "1", "Their relative coordinates"),
        "surface/observed": ArraySpec("value", "1", "The counts, then 0 for each normal value"),
        "surface/projection": ArraySpec("value feature", "1", "Map from a toy minus those to its features"),
        "surface/factors": ArraySpec("feature factor", "1", "Factors of the quadratic forms in the features"),
        "surface/factor_signs": ArraySpec("factor form", "1", "Sign of each squared factor in each form"),
        "surface/coefficients": ArraySpec("input candidate", "1", "χ² per unit of 1, features and forms"),
    },
)
_CAMPAIGN_LAYOUT = RecordLayout(
    Campaign,
    {
        "campaign/delta_chi2": ArraySpec("hypothesis", "1", "The data's Δχ² at the grid points and the null"),
        "campaign/tested_points": ArraySpec("tested", "1", "Those that get toys"),
        "campaign/means": ArraySpec("tested value", "1", "The mean of their toys"),
        "campaign/poisson_count": ArraySpec("", "1", "Number of leading values that are counts"),
        "campaign/grid_size": ArraySpec("", "1", "Number of grid points"),
        "campaign/confidence_level": ArraySpec("", "1", "The level whose boundary gets the most toys"),
        "campaign/seed": ArraySpec("", "1", "Seed of the toys"),
    },
)
_TOYS_LAYOUT = RecordLayout(
    ToyRecords,
    {
        "item": ArraySpec("toy", "1", "The toy's batch: one per grid point and four for the null, repeated"),
        "delta_chi2": ArraySpec("toy", "1", "χ² at the true point minus its minimum over all points"),
        "log_weight": ArraySpec("toy", "1", "Natural logarithm of the toy's importance weight"),
    },
)
REGION_CAMPAIGN = Format("region campaign", (1, 0), _CAMPAIGN_LAYOUT.entries | _SURFACE_LAYOUT.entries)
REGION_SHARD = Format("region shard", (1, 0), _TOYS_LAYOUT.entries)
# The manifest also contains the arrays of the result, so that a detached run can write it without a fit.
_MANIFEST = replace(REGION_CAMPAIGN, entries={**REGION_CAMPAIGN.entries, **OscillationResult.FORMAT.entries})


@dataclass(frozen=True)
class RegionToys(ShardedEnsemble[ToyRecords]):
    """The items of `campaign`. `result` is the fit and the scan, without the region."""

    campaign: Campaign
    result: OscillationResult

    MANIFEST_FILE = "campaign.h5"
    SHARD_FORMAT = REGION_SHARD
    COMMAND = "nuctl oscillate"

    @classmethod
    def read_manifest(cls, path: Path) -> Self:
        """Read the file that `write_manifest` wrote."""
        with _MANIFEST.open(path) as file:
            campaign = _CAMPAIGN_LAYOUT.read(file, surface=_SURFACE_LAYOUT.read(file))
            return cls(campaign, OscillationResult.deserialize(file))

    def write_manifest(self, path: Path) -> None:
        """Write the campaign and the result to `path`."""
        arrays = _CAMPAIGN_LAYOUT.serialize(self.campaign) | _SURFACE_LAYOUT.serialize(self.campaign.surface)
        _MANIFEST.write(path, arrays | self.result.serialize(), settings=self.result.settings)

    def write_shard(self, items: range, path: Path) -> None:
        """Compute the toys of `items`, and write them to `path`."""
        arrays = _TOYS_LAYOUT.serialize(self.campaign.compute_items(items))
        REGION_SHARD.write(path, arrays, settings=self._build_shard_settings(items), seed=self.campaign.seed)

    def read_shard(self, shard: Shard, rows: slice) -> ToyRecords:
        """Return the toys of the items `rows` of `shard`."""
        with REGION_SHARD.open(shard.path) as file:
            if differences := diff_settings(file.settings, self._build_shard_settings(shard.items)):
                raise InputError(f"{shard.path}: belongs to another run ({differences[0]})")
            toys = _TOYS_LAYOUT.read(file)
        return toys.select_toys(np.isin(toys.item, shard.items[rows]))

    def _build_shard_settings(self, items: range) -> dict[str, Any]:
        """Return the settings that identify the shard of `items` as belonging to this campaign."""
        campaign = self.campaign
        return {
            "data": zlib.crc32(campaign.delta_chi2.tobytes()),
            "confidence_level": campaign.confidence_level,
            "seed": campaign.seed,
            "items": str(items),
        }


def compute_region_toys(
    fit: OscillationFit,
    result: OscillationResult,
    request: RegionRequest,
    run_directory: Path,
    cluster: Cluster | None,
    console: Console,
    *,
    force: bool,
    then: tuple[str, ...],
) -> bool:
    """Start, resume or extend the toys of `fit`, whose summary is `result`. Return whether they are done."""

    def list_differences(path: Path) -> list[str]:
        return _diff_campaign(RegionToys.read_manifest(path), result, request)

    def write_manifest(path: Path) -> None:
        with console.status("Preparing the toys"):
            RegionToys(request.build_campaign(fit), result).write_manifest(path)

    likelihood, grid_size = fit.profile.model.build_likelihood({}), len(fit.grid_fits)
    value_count, parameter_count = likelihood.value_count, likelihood.parameter_count
    toy_seconds = 1.5e-5 + 3e-8 * value_count + 2e-9 * parameter_count**2
    return RegionToys.compute_missing_items(
        run_directory,
        RunManifest(RegionToys.MANIFEST_FILE, list_differences, write_manifest, force),
        cluster,
        console,
        total=request.round_count * count_round_items(grid_size, has_null=fit.null is not None),
        seconds_per_item=MEAN_TOYS_PER_ITEM * toy_seconds,
        startup_seconds=1.0,
        max_shard_items=MAX_ITEMS_PER_SHARD,
        memory_gib=0.5 + 3e-8 * grid_size * value_count,
        noun="batches of toys",
        then=then,
    )


def aggregate_region_toys(run_directory: Path) -> OscillationResult:
    """Return the result in `run_directory` with its region. Raise InputError if toys are missing."""
    ensemble = RegionToys.read_run_directory(run_directory)
    toys, round_size = merge_shards({run_directory: ensemble}), ensemble.campaign.round_size
    if missing_count := toys.missing_count + -toys.requested_count % round_size:
        raise InputError(
            f"{run_directory}: {missing_count:,} batches of toys are missing; repeat the command that "
            "started the run"
        )
    result = replace(ensemble.result, region=ensemble.campaign.build_region(ToyRecords.concatenate(toys)))
    return extend_result_command(result, toys=toys.requested_count // round_size * TOYS_PER_ITEM)


def _diff_campaign(stored: RegionToys, result: OscillationResult, request: RegionRequest) -> list[str]:
    """List how `stored` differs from the campaign of `result` and `request`."""

    def describe_run(run_result: OscillationResult, source: Campaign | RegionRequest) -> dict[str, Any]:
        assert run_result.scan
        axes = run_result.scan.grid.axes
        return {
            "seed": source.seed,
            "confidence_level": source.confidence_level,
            "scan": [[name, *map("{:.9g}".format, values)] for name, values in axes.items()],
            "parameters": {name: estimate.status for name, estimate in run_result.parameters.items()},
        }

    if differences := diff_settings(
        describe_run(stored.result, stored.campaign), describe_run(result, request)
    ):
        return differences
    # The fits converge to different roundings on different processors.
    stored_chi2, chi2 = (each.chi2 + each.scan.delta_chi2 for each in (stored.result, result) if each.scan)
    return (
        [] if np.allclose(stored_chi2, chi2, rtol=1e-6, atol=SCAN_TOLERANCE / 10) else ["the χ² map differs"]
    )
