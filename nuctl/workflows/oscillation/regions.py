"""The options of a confidence region: their defaults and their checks, and the region in memory."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import ceil
from typing import Any, Self

import numpy as np

from nuctl.analyses.oscillation.fit import OscillationFit
from nuctl.analyses.oscillation.parameters import STERILE_ANGLE, STERILE_NAMES
from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.inference.conditional import Grid
from nuctl.inference.expansion import FittedPoints
from nuctl.inference.feldman_cousins import TOYS_PER_ITEM, Campaign, build_campaign
from nuctl.inference.regions import Region, build_cls_region, build_wilks_region
from nuctl.options import get_options
from nuctl.options.oscillation import MAX_TOYS_PER_POINT, RegionOptions

DEFAULT_TAIL_TOY_COUNT = 25  # beyond the critical value, which gives a p-value on the boundary to 20%
MAX_CAMPAIGN_SIZE = 30_000_000  # grid points × values; a campaign stores several arrays of this size
MIN_COUNTED_VALUES = 400  # with fewer values, the arrays of the interpolation are the largest


@dataclass(frozen=True)
class RegionRequest:
    """`RegionOptions` with their defaults resolved. `method` is None without a scan."""

    method: str | None
    confidence_level: float
    round_count: int
    seed: int
    # A toy's minimum lies anywhere along the default axes, and at a grid point of the user's own.
    interpolated_names: tuple[str, ...]

    @classmethod
    def from_options(
        cls, options: RegionOptions, axes: Mapping[str, Array | None], free_names: Collection[str]
    ) -> Self:
        """Resolve `options`. Raise InputError for one that has no effect, or does not fit the scan."""
        declarations, values = get_options(RegionOptions), dict[str, Any](options)
        explicit_names = [name for name, option in declarations.items() if values[name] != option.default]
        if explicit_names and not axes:
            raise InputError(f"`{explicit_names[0]}` has no effect without `scan`")
        default_method = "wilks" if set(STERILE_NAMES).isdisjoint(axes) else "feldman-cousins"
        method = (options["regions"] or default_method) if axes else None
        for name in sorted({"toys", "seed"}.intersection(explicit_names)):
            if method != "feldman-cousins":
                raise InputError(f'`{name}` has no effect here: only `regions="feldman-cousins"` uses toys')
        if method == "cls" and STERILE_ANGLE not in axes:
            raise InputError(f'`regions="cls"` gives upper limits on {STERILE_ANGLE}, so `scan` must have it')
        for name in sorted(set(STERILE_NAMES).intersection(free_names).difference(axes)):
            if method in ("cls", "feldman-cousins"):
                raise InputError(
                    f"{name} is free, so a {method} region needs it on the grid; add it to `scan`, or use "
                    '`regions="wilks"`, whose coverage is too low for a sterile neutrino'
                )
        level = options["confidence_level"] or declarations["confidence_level"].fallback
        toy_count = options["toys"] or min(round(DEFAULT_TAIL_TOY_COUNT / (1 - level)), MAX_TOYS_PER_POINT)
        default_names = tuple(name for name, axis in axes.items() if axis is None)
        return cls(method, level, ceil(toy_count / TOYS_PER_ITEM), options["seed"], default_names)

    @property
    def uses_toys(self) -> bool:
        return self.method == "feldman-cousins"

    def validate_size(self, grid: Grid, value_count: int) -> None:
        """Raise InputError if the toys of `grid` would need too much memory."""
        if self.uses_toys and len(grid) * max(value_count, MIN_COUNTED_VALUES) > MAX_CAMPAIGN_SIZE:
            raise InputError(
                f"Feldman-Cousins toys of {value_count:,} values are limited to "
                f"{MAX_CAMPAIGN_SIZE // max(value_count, MIN_COUNTED_VALUES):,} grid points, but `scan` has "
                f'{len(grid):,}; merge samples with `group_by`, scan fewer points, or use `regions="cls"`'
            )

    def build_campaign(self, fit: OscillationFit) -> Campaign:
        """Return the campaign of toys for the scan of `fit`."""
        return build_campaign(
            list_fitted_points(fit), self.confidence_level, self.seed, self.interpolated_names
        )

    def build_region(self, fit: OscillationFit) -> Region | None:
        """Return the region of the scan of `fit`, with any toys computed in this process."""
        if fit.grid is None:
            return None
        if self.uses_toys:
            campaign = self.build_campaign(fit)
            return campaign.build_region(
                campaign.compute_items(range(self.round_count * campaign.round_size))
            )
        if self.method == "cls":
            return build_cls_region(list_fitted_points(fit), self.confidence_level)
        chi2 = np.reshape([point.chi2 for point in fit.grid_fits], fit.grid.shape)
        return build_wilks_region(chi2 - fit.best.chi2, self.confidence_level)


def list_fitted_points(fit: OscillationFit) -> FittedPoints:
    """Return the fits of the scan of `fit`, and that of no sterile neutrino if its angle is free."""
    assert fit.grid is not None
    fits = [*fit.grid_fits, fit.null] if fit.null else fit.grid_fits
    return FittedPoints(fit.profile.fix_parameters(*fit.grid.names), fits, fit.grid)
