"""The `Dataset` record: an experiment's counts or a published table, with its flux model and priors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.display import TableDisplayMixin, Tables
from nuctl.formats.files import PathLike, validate_output_paths
from nuctl.formats.records import RecordLayout
from nuctl.formats.settings import validate_settings
from nuctl.reactor.data.dataset_format import (
    DATASET,
    HISTORY_LAYOUT,
    TRUTH_ENTRIES,
    write_dataset_with_counts,
)
from nuctl.reactor.data.grouping import GroupBy, compute_effective_fractions
from nuctl.reactor.data.samples import POOLED_SAMPLE_COUNT, Samples
from nuctl.reactor.data.segmented import SegmentedSpectra
from nuctl.reactor.data.yield_table import YieldTable
from nuctl.reactor.experiment import Experiment, list_detector_labels
from nuctl.reactor.history import MAX_LIVE_FRACTION, SECONDS_PER_DAY, History, ReactorOperation
from nuctl.reactor.transfer import Transfer, restore_transfer
from nuctl.spectra.binned_model import BinnedFluxModel
from nuctl.spectra.isotopes import MAIN_ISOTOPES, PU239, Isotopes, list_fraction_columns, reindex_isotopes
from nuctl.spectra.priors import SpectrumPriors, build_priors
from nuctl.spectra.record import YIELD
from nuctl.spectra.settings import Priors

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

MAX_PLOTTED_SAMPLES = 1000
MAX_DISPLAYED_WARNINGS = 5


def compute_max_livetime_s(duration_s: Array) -> Array:
    """Return the limit on a sample's live time, allowing for a run of up to three days that starts in it."""
    return MAX_LIVE_FRACTION * duration_s + 3 * SECONDS_PER_DAY


@dataclass(frozen=True)
class TrueValues:
    """The true parameters of a simulation. All fields are None for measured data."""

    spectra: Array | None = None  # [isotope, bin]
    neutrino_spectra: Array | None = None  # [isotope, neutrino bin]
    pulls: Array | None = None
    pull_names: Array | None = None


TRUTH_LAYOUT = RecordLayout(TrueValues, TRUTH_ENTRIES)


@dataclass(frozen=True, eq=False)
class CountData:
    """The counts of an experiment, with the inputs of their forward model."""

    transfer: Transfer
    history: History
    # Yields consecutive slices [sample, detector, bin], so that the counts need not fit in memory.
    # A public dataset is picklable, so its function must not be a closure.
    iter_slices: Callable[[], Iterator[Array]]
    # The periods [sample, 2] of the counts if each spans several rows of `history`, and otherwise None.
    count_days: Array | None = None

    @property
    def days(self) -> Array:
        """The start and the end of each sample of the counts, as [sample, 2]."""
        return self.history.days if self.count_days is None else self.count_days

    @property
    def isotopes(self) -> Isotopes:
        return self.history.isotopes

    @property
    def shape(self) -> tuple[int, int, int]:
        """The number of samples, detectors and bins."""
        detector_count, bin_count, _ = self.transfer.nominal.shape
        return len(self.days), detector_count, bin_count

    def build_samples(
        self,
        group_by: GroupBy | None = None,
        group_count: int = POOLED_SAMPLE_COUNT,
        earlier: ReactorOperation | None = None,
    ) -> Samples:
        """Read the counts into the samples to fit. See `Samples.from_counts` for the parameters."""
        return Samples.from_counts(
            self.transfer, self.history, self.iter_slices(), group_by, group_count, earlier, self.count_days
        )

    def select_isotopes(self, isotopes: Isotopes) -> CountData:
        """Return the same counts on the axis `isotopes`, with no fissions of the added isotopes."""
        return replace(
            self,
            transfer=self.transfer.select_isotopes(isotopes),
            history=self.history.select_isotopes(isotopes),
        )


@dataclass(frozen=True, repr=False, eq=False)
class Dataset(TableDisplayMixin):
    """The input of a fit, as returned by `nuctl.simulate` and the `nuctl.import_*` functions.

    Attributes:
        data: The counts with their history, a published table, or spectra by baseline.
        reference: The energy bins, and the flux model in them.
        priors: The priors that a fit uses by default.
        settings: The settings that the dataset was created with.
        truth: The true parameters, if simulated.
        seed: The seed of the simulation, or None.
        path: The file that the dataset was read from, as it was named, or None.
        absolute_path: The same file, independent of the working directory.
        remarks: How the import interpreted its tables, and its warnings. They are not saved.
    """

    data: CountData | YieldTable | SegmentedSpectra
    reference: BinnedFluxModel
    priors: SpectrumPriors
    settings: dict[str, Any]
    truth: TrueValues = field(default_factory=TrueValues)
    seed: int | None = None
    path: Path | None = None
    absolute_path: Path | None = None
    remarks: tuple[str, ...] = ()

    @property
    def edges_mev(self) -> Array:
        return self.reference.edges_mev

    @property
    def isotopes(self) -> Isotopes:
        """The isotope axis: U235, U238, Pu239 and Pu241, then Pu240 and U233 if the fuel contains them."""
        return self.data.isotopes

    @property
    def counts(self) -> Array:
        """The counts [sample, detector, bin] or [baseline, bin], or the yields [row] of a table."""
        if isinstance(self.data, SegmentedSpectra):
            return self.data.counts
        if isinstance(self.data, YieldTable):
            return self.data.yields
        return np.concatenate(list(self.data.iter_slices()))

    @property
    def detectors(self) -> list[str]:
        """The names of the detectors, each with its start if its section is repeated; empty for a table."""
        return list_detector_labels(self.settings.get("experiment", {}).get("detectors", []))

    @property
    def row_widths_mev(self) -> Array:
        """The divisor of each table row on export: the bin width for absolute spectra, and otherwise 1."""
        assert isinstance(self.data, YieldTable)
        is_per_mev = self.settings.get("spectra") and not self.data.free_scale
        return np.diff(self.edges_mev)[self.data.bins] if is_per_mev else np.ones(len(self.data.bins))

    def select_isotopes(self, isotopes: Isotopes) -> Dataset:
        """Return the dataset on a larger isotope axis, for a joint fit.

        An added isotope has no fissions, its base spectrum as flux model and truth, and the default prior.

        Raises:
            InputError: If `isotopes` omits an isotope of the dataset.
        """
        if isotopes == self.isotopes:
            return self
        if omitted := [isotope for isotope in self.isotopes if isotope not in isotopes]:
            raise InputError(f"isotopes is {', '.join(isotopes)}, but the dataset also has {omitted[0]}")
        reference = self.reference.select_isotopes(isotopes)
        is_added = ~np.isin(isotopes, self.isotopes)[:, None]
        default_priors = build_priors(Priors(), reference)

        def extend_truth(spectra: Array | None, model_spectra: Any) -> Array | None:
            if spectra is None:
                return None
            return np.where(is_added, model_spectra, reindex_isotopes(spectra, self.isotopes, isotopes))

        return replace(
            self,
            data=self.data.select_isotopes(isotopes),
            reference=reference,
            priors=self.priors.select_isotopes(isotopes).fill_missing_bins(default_priors, is_added),
            truth=replace(
                self.truth,
                spectra=extend_truth(self.truth.spectra, reference.spectra),
                neutrino_spectra=extend_truth(self.truth.neutrino_spectra, reference.neutrino_spectra),
            ),
        )

    def restore_propagation(self) -> Dataset:
        """Return the dataset with `Transfer.propagation`, which files before format 2.1 do not store.

        Those files are in vacuum. Measured counts get the default matter density.

        Raises:
            InputError: If the stored settings do not reproduce the stored transfer.
        """
        if not isinstance(data := self.data, CountData) or data.transfer.propagation:
            return self
        source = str(self.path or "the dataset")
        try:
            experiment = validate_settings(self.settings.get("experiment", {}), Experiment, source="")
            transfer = restore_transfer(data.transfer, experiment, self.reference, data.history)
        except InputError as error:
            raise InputError(
                f"{source}: an earlier release stored it at fixed mixing parameters, and its settings do not "
                f"suffice to change them ({error}); import or simulate it again"
            ) from error
        assert transfer.propagation
        mixing = experiment.oscillation if self.truth.spectra is None else transfer.propagation.mixing
        return replace(self, data=replace(data, transfer=transfer.apply_mixing(mixing)))

    def save(self, path: PathLike, *, force: bool = False) -> Path:
        """Write the dataset to an HDF5 file.

        Args:
            path: The output file.
            force: Overwrite an existing file.

        Returns:
            The output path.

        Raises:
            InputError: If `path` exists and `force` is False, or if the dataset was read from `path`.
        """
        validate_output_paths(path, force=force, inputs=[self.absolute_path])
        path, data = Path(path), self.data
        arrays = (
            self.reference.serialize() | self.priors.serialize_priors() | TRUTH_LAYOUT.serialize(self.truth)
        )
        if not isinstance(data, CountData):
            DATASET.write(path, data.serialize() | arrays, settings=self.settings, seed=self.seed)
        else:
            arrays = HISTORY_LAYOUT.serialize(data.history) | data.transfer.serialize() | arrays
            if data.count_days is not None:
                arrays["count_days"] = data.count_days
            write_dataset_with_counts(
                path, arrays, data.iter_slices(), data.shape, settings=self.settings, seed=self.seed
            )
        return path

    def to_dataframe(self) -> "pd.DataFrame":
        """Return the counts, yields or spectra, with the columns that `nuctl import` reads."""
        import pandas as pd  # slow to import

        if isinstance(data := self.data, SegmentedSpectra):
            baseline_indices, bin_indices = np.indices(data.counts.shape).reshape(2, -1)
            columns = {
                "baseline_m": data.baselines_m[baseline_indices],
                **self._build_edge_columns(bin_indices),
            }
            return pd.DataFrame(columns | {"counts": data.counts.ravel(), "sigma": data.sigma.ravel()})
        return pd.DataFrame(
            self._build_table_columns(data)
            if isinstance(data, YieldTable)
            else self._build_count_columns(data)
        )

    def plot(self) -> "Figure":
        """Draw the effective fission fractions and the counts of the busiest detector, or a table's rows."""
        from nuctl.plots.evolution import draw_fuel_evolution, draw_table_rows  # imports matplotlib

        if isinstance(data := self.data, SegmentedSpectra):
            return draw_table_rows(data.counts.ravel(), data.sigma.ravel(), "Counts by baseline, then energy")
        if isinstance(data, YieldTable):
            sigma = np.sqrt(np.diag(data.compute_covariance(data.yields)))
            return draw_table_rows(
                data.yields, sigma, "Counts" if data.free_scale else f"IBD yield ({YIELD})"
            )
        samples = data.build_samples("time", MAX_PLOTTED_SAMPLES)
        fractions, weights = compute_effective_fractions(samples.transfer, samples.exposure)
        detector = weights.sum(axis=1).argmax()
        return draw_fuel_evolution(
            self.isotopes, fractions[detector], samples.values[detector], self.edges_mev
        )

    def format_tables(self) -> Tables:
        """Return a summary of the bins, the samples and the fuel, and the first warnings of the import."""
        edges_mev, data = self.edges_mev, self.data
        energy_range = f"from {edges_mev[0]:g} to {edges_mev[-1]:g} MeV"
        energy_kind = "prompt" if self.reference.is_prompt else "neutrino"
        summary = {"Bins": f"{len(edges_mev) - 1}, {energy_range} of {energy_kind} energy"}
        if isinstance(data, SegmentedSpectra):
            summary["Baselines (m)"] = ", ".join(f"{baseline_m:.2f}" for baseline_m in data.baselines_m)
            summary |= {"Events": f"{data.counts.sum():,.0f}", "Spectrum": "free"}
            return {"Measured dataset": [["", "Value"], *map(list, summary.items())]}
        if isinstance(data, YieldTable):
            summary["Rows"], f239 = f"{len(data.yields):,}", data.fission_fractions[..., PU239]
        else:
            history = data.history
            f239 = history.fission_fractions[..., PU239][history.power_gw > 0]
            summary |= {
                "Samples": f"{len(data.days):,}, over {np.ptp(data.days):,.0f} days",
                "Reactors": str(history.power_gw.shape[1]),
                "Fuel cycles": str((history.find_cycles()[0][-1] + 1).sum()),
                "Detectors": str(history.livetime_s.shape[1]),
                "Events": f"{sum(counts.sum() for counts in data.iter_slices()):,.0f}",
            }
        if isinstance(data, YieldTable) and self.settings.get("spectra"):
            summary["Spectra of"] = ", ".join(dict.fromkeys(data.list_row_labels()))
            summary["Scale"] = "free" if data.free_scale else "absolute"
        else:
            summary["239Pu fraction"] = f"{f239.min(initial=1):.3f} to {f239.max(initial=0):.3f}"
            if self.isotopes != MAIN_ISOTOPES:
                summary["Isotopes"] = ", ".join(self.isotopes)
        origin = "Measured" if self.truth.spectra is None else "Simulated"
        tables = {f"{origin} dataset": [["", "Value"], *map(list, summary.items())]}
        if warnings := [[remark] for remark in self.remarks if remark.startswith("warning")]:
            tables["From the import"] = [["Remark"], *warnings[:MAX_DISPLAYED_WARNINGS]]
        return tables

    def _build_table_columns(self, table: YieldTable) -> dict[str, Array]:
        """Return the columns of a table of spectra or of yields against fission fractions."""
        fractions, edge_columns = table.fission_fractions[:, 0], self._build_edge_columns(table.bins)
        baseline_columns = table.baselines.build_columns() if table.baselines else {}
        if self.settings.get("spectra"):
            return {
                "isotope": np.array(table.list_row_labels()),
                **edge_columns,
                "counts" if table.free_scale else "value": table.yields / self.row_widths_mev,
                **table.build_composition_columns(),
                **baseline_columns,
            }
        fraction_columns = dict(zip(list_fraction_columns(self.isotopes), fractions.T, strict=True))
        return fraction_columns | edge_columns | {"yield": table.yields} | baseline_columns

    def _build_count_columns(self, data: CountData) -> dict[str, Array]:
        """Return the columns of a table with one row per sample, detector and bin."""
        # Of the sections of one detector, only one has counts in each sample.
        names = np.array([section["name"] for section in self.settings["experiment"]["detectors"]])
        distinct_names = np.array(list(dict.fromkeys(names)))
        counts = (distinct_names[:, None] == names) @ self.counts
        sample_indices, detector_indices, bin_indices = np.indices(counts.shape).reshape(3, -1)
        days = data.days[sample_indices]
        if self.settings.get("dated"):
            start, end = np.round(days.T * SECONDS_PER_DAY).astype("datetime64[s]")
            time_columns = {"start": start, "end": end}
        else:
            time_columns = {"sample": np.round(days[:, 0] / (days[:, 1] - days[:, 0])).astype(int)}
        return {
            **time_columns,
            "detector": distinct_names[detector_indices],
            **self._build_edge_columns(bin_indices),
            "counts": counts.ravel(),
        }

    def _build_edge_columns(self, bin_indices: Array) -> dict[str, Array]:
        return {"e_low_mev": self.edges_mev[bin_indices], "e_high_mev": self.edges_mev[bin_indices + 1]}
