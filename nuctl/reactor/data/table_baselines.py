"""The baselines of a published table's rows, and the oscillation that the rows are corrected for."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from nuctl.arrays import Array
from nuctl.formats.hdf5 import ArraySpec, FileReader
from nuctl.formats.records import RecordLayout
from nuctl.reactor.oscillation import Baselines, compute_mean_cosine, compute_mean_survival, compute_modes
from nuctl.reactor.oscillation_settings import Oscillation, read_mixing
from nuctl.spectra.binned_model import BinnedFluxModel
from nuctl.spectra.record import YIELD

# The five components of `reactors.size_m` and `detectors.size_m`.
SIZE_COLUMNS = (
    "core_diameter_m",
    "core_height_m",
    "detector_depth_m",
    "detector_width_m",
    "detector_height_m",
)
MAX_VACUUM_BASELINE_M = 2000  # below it, matter changes a survival probability by about 1e-5 at most
MAX_CACHED_MODES = 1000
_MIXING_KEY = "baselines/mixing"
_ARRAY_ENTRIES = {
    "baselines/distance_m": ArraySpec("sample baseline", "m", "Distance to each reactor, all of equal power"),
    "baselines/core_size_m": ArraySpec("sample core_axis", "m", "Diameter and height of the cores"),
    "baselines/detector_size_m": ArraySpec("sample detector_axis", "m", "Depth, width and height"),
    "baselines/mixing_shifts": ArraySpec(
        "mixing_parameter sample", YIELD, "Errors that the correction added to the covariance"
    ),
}


@dataclass(frozen=True, eq=False)
class TableBaselines:
    """The geometry of the rows of a table, which are divided by the survival probability at `mixing`."""

    mixing: Oscillation
    distance_m: Array  # [row, reactor]
    core_size_m: Array  # [row, 2]
    detector_size_m: Array  # [row, 3]
    mixing_shifts: Array  # [UNCERTAIN_PARAMETERS, row]; 0 if the table was published corrected

    ENTRIES: ClassVar = {
        key: entry._replace(optional=True)
        for key, entry in {
            _MIXING_KEY: ArraySpec("", "text", "The [oscillation] that the rows are corrected for, as JSON"),
            **_ARRAY_ENTRIES,
        }.items()
    }

    @classmethod
    def read(cls, file: FileReader, prefix: str = "") -> TableBaselines | None:
        """Read the record whose keys start with `prefix`. Return None if the file has none."""
        if prefix + _MIXING_KEY not in file:
            return None
        record = _LAYOUT.read(file, prefix, mixing=read_mixing(file, prefix + _MIXING_KEY))
        key = f"{prefix}baselines/distance_m"
        file.validate_values(key, record.distance_m, record.distance_m > 0, "above 0")
        return record

    def serialize(self) -> dict[str, Any]:
        """Return the arrays by the keys of `ENTRIES`."""
        return {_MIXING_KEY: self.mixing.model_dump_json(), **_LAYOUT.serialize(self)}

    def build_columns(self) -> dict[str, Array]:
        """Return the columns that `nuctl import` reads, or none if a row has several reactors."""
        if self.distance_m.shape[1] > 1:
            return {}
        sizes_m = zip(SIZE_COLUMNS, np.hstack([self.core_size_m, self.detector_size_m]).T, strict=True)
        return {"baseline_m": self.distance_m[:, 0]} | {name: size for name, size in sizes_m if size.any()}

    def compute_survival(self, mixing: Oscillation, reference: BinnedFluxModel, bins: Array) -> Array:
        """Compute the mean survival probability [row, isotope] in the bin `bins` [row] of `reference`."""
        geometries, energy_mev = self._distinct_geometries[0], reference.folding.energy_mev
        if self.distance_m.max() > MAX_VACUUM_BASELINE_M:
            return self._average_rows(compute_mean_survival(energy_mev, geometries, mixing), reference, bins)
        # In vacuum the mean of each mode depends only on its splitting, so the steps of a fit share it.
        amplitudes, wavenumbers = compute_modes(np.ones(()), mixing.replace_values({"density_g_cm3": 0}))
        if len(cache := self._mode_cache) > MAX_CACHED_MODES:
            cache.clear()
        for wavenumber in wavenumbers:
            if (reference, wavenumber) not in cache:
                cosines = compute_mean_cosine(wavenumber / energy_mev, geometries)
                cache[reference, wavenumber] = 1 - self._average_rows(cosines, reference, bins)
        return 1 - np.tensordot(amplitudes, [cache[reference, wavenumber] for wavenumber in wavenumbers], 1)

    def compute_ratio(self, mixing: Oscillation, reference: BinnedFluxModel, bins: Array) -> Array:
        """Return `compute_survival` for `mixing` over that for which the rows are corrected."""
        return self.compute_survival(mixing, reference, bins) / self.compute_survival(
            self.mixing, reference, bins
        )

    def _average_rows(self, values: Array, reference: BinnedFluxModel, bins: Array) -> Array:
        """Average `values` [geometry, reactor, node] with 1/L² and the flux model, as [row, isotope]."""
        (geometries, geometry_indices), folding = self._distinct_geometries, reference.folding
        weights = geometries.mean_inverse_square_per_m2
        values = np.vecmat(weights / weights.sum(axis=1, keepdims=True), values)
        means = folding(values[:, None] * reference.curves) / folding(reference.curves)
        return means[geometry_indices, :, bins]

    @cached_property
    def _mode_cache(self) -> dict[tuple[BinnedFluxModel, float], Array]:
        """The mean of 1 - cos kL [row, isotope], by flux model and k at 1 MeV, filled on demand."""
        return {}

    @cached_property
    def _distinct_geometries(self) -> tuple[Baselines, Array]:
        """The distinct geometries [geometry, reactor], and each row's index among them."""
        columns = np.hstack([self.distance_m, self.core_size_m, self.detector_size_m])
        _, rows, indices = np.unique(columns, axis=0, return_index=True, return_inverse=True)
        sizes_m = self.core_size_m[rows, None], self.detector_size_m[rows, None]
        return Baselines(self.distance_m[rows], *sizes_m), indices


_LAYOUT = RecordLayout(TableBaselines, _ARRAY_ENTRIES)
