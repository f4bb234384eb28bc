"""Simulation of an experiment's counts."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.memoization import memoize
from nuctl.reactor.data.dataset import CountData, Dataset, TrueValues
from nuctl.reactor.data.samples import iter_sample_slices
from nuctl.reactor.experiment import Experiment, Response
from nuctl.reactor.exposure import ExposureBuilder
from nuctl.reactor.forward import ForwardModel, Pull
from nuctl.reactor.history import build_planned_history, find_fuel_isotopes
from nuctl.reactor.oscillation_settings import UNCERTAIN_PARAMETERS
from nuctl.reactor.response import build_detector_folding, compute_neutrino_edges
from nuctl.reactor.time_axis import TimeAxis
from nuctl.reactor.transfer import Transfer, build_transfer_and_history
from nuctl.spectra.binned_model import BinnedFluxModel
from nuctl.spectra.flux_models import compute_bump_shape, load_configured_model, read_model
from nuctl.spectra.folding import Folding
from nuctl.spectra.isotopes import Isotopes, expand_to_isotopes
from nuctl.spectra.priors import build_priors
from nuctl.spectra.settings import FluxModelSettings
from nuctl.statistics.streams import StreamPurpose, create_rng

MAX_MEAN_COUNT = 1e15
INITIAL_SAMPLE_COUNT = 64  # the constant pulls that act in these first samples are stored as the truth


@dataclass(frozen=True, eq=False)
class _CountSimulator:
    """Draws the same counts on each pass. Unlike a closure, it can be pickled with its dataset."""

    transfer: Transfer
    exposure_builder: ExposureBuilder
    spectra: Array
    pulls: dict[str, float]  # the values drawn so far
    samples: range
    seed: int
    noiseless: bool

    def draw_pull(self, name: str) -> float:
        """Return a pull's true value. A new pull is seeded by `name`, so it does not depend on the slice."""
        if self.noiseless:
            return 0.0
        if name not in self.pulls:
            rng = create_rng(self.seed, StreamPurpose.LATE_PULL, zlib.crc32(name.encode()))
            self.pulls[name] = rng.standard_normal()
        return self.pulls[name]

    def iter_slices(self) -> Iterator[Array]:
        """Yield counts [sample, detector, bin]. Full slices are drawn, and then cropped to `samples`."""
        samples, (detector_count, bin_count, channel_count) = self.samples, self.transfer.nominal.shape
        for rows in iter_sample_slices(samples, detector_count * max(bin_count, 10 * channel_count)):
            model = ForwardModel(self.transfer, self.exposure_builder[rows])
            pulls = None if self.noiseless else {name: self.draw_pull(name) for name in model.pulls}
            counts = np.moveaxis(model.compute_expected_counts(self.spectra, pulls), -1, 0).clip(min=0)
            if counts.max() > MAX_MEAN_COUNT:
                raise InputError(
                    f"a bin expects {counts.max():.1e} counts, over the limit of {MAX_MEAN_COUNT:.0e}"
                )
            if not self.noiseless:
                counts = create_rng(self.seed, StreamPurpose.COUNTS, rows.start).poisson(counts)
            yield counts[max(samples.start - rows.start, 0) : samples.stop - rows.start].astype(float)


def build_binned_model(experiment: Experiment, isotopes: Isotopes | None = None) -> BinnedFluxModel:
    """Build the flux model in the bins of `experiment`. `isotopes` defaults to those of its fuel tables."""
    return _bin_flux_model(
        experiment.flux_model,
        isotopes or find_fuel_isotopes(experiment),
        experiment.binning.edges,
        experiment.response,
        bool(experiment.corrections.non_equilibrium),
    )


@memoize(max_entries=4)
def _bin_flux_model(
    settings: FluxModelSettings,
    isotopes: Isotopes,
    edges_mev: Array,
    response: Response | None,
    off_equilibrium_apart: bool,
) -> BinnedFluxModel:
    return BinnedFluxModel.build(
        load_configured_model(settings).select_isotopes(isotopes),
        build_detector_folding(edges_mev, response),
        compute_neutrino_edges(edges_mev, response),
        off_equilibrium_apart=off_equilibrium_apart,
    )


def simulate(
    experiment: Experiment, *, seed: int = 0, noiseless: bool = False, samples: range | None = None
) -> Dataset:
    """Simulate the counts of an experiment.

    Args:
        experiment: The settings of the experiment.
        seed: Determines the true spectra, the pulls and the counts.
        noiseless: Return the expected counts, with all pulls at 0.
        samples: The range of samples to return; by default all. For one `seed`, all ranges share the true
            spectra and the pulls, and the counts of a sample do not depend on the range.

    Raises:
        InputError: If `samples` is empty, has a step, or exceeds the samples of `experiment`.
    """
    sample_count = experiment.sampling.samples
    samples = range(sample_count) if samples is None else samples
    if not samples or samples.step != 1 or samples.start < 0 or samples.stop > sample_count:
        raise InputError(
            f"samples {samples.start}:{samples.stop} are not a slice of the experiment's 0:{sample_count}"
        )
    experiment = experiment.apply_correction_defaults(False)
    reference, records = build_binned_model(experiment), build_planned_history(experiment)
    priors, folding = build_priors(experiment.priors, reference), reference.folding
    time_axis = TimeAxis(False, experiment.sampling.sample_days, "the simulation")
    transfer, history = build_transfer_and_history(experiment, folding, reference.curves, records, time_axis)

    exposure_builder, rng = ExposureBuilder(history, transfer), create_rng(seed, StreamPurpose.TRUTH)
    initial_pulls = ForwardModel(transfer, exposure_builder[:INITIAL_SAMPLE_COUNT]).pulls
    higher_order_names = [name for name, pull in initial_pulls.items() if _is_higher_order(pull)]
    constant_names = [
        name
        for name, pull in initial_pulls.items()
        if not (pull.is_time_dependent or name in higher_order_names)
    ]
    constant_pulls = dict(zip(constant_names, rng.standard_normal(len(constant_names)).tolist(), strict=True))

    # The true spectra weight the oscillation within a bin, whereas the stored transfer uses the flux model.
    true_curves, true_transfer = compute_true_curves(experiment, reference), transfer
    if not np.array_equal(true_curves, reference.curves):
        true_transfer = build_transfer_and_history(experiment, folding, true_curves, records, time_axis)[0]
        _copy_source_channels(transfer, true_transfer)
    if higher_order_names and not noiseless:
        true_transfer = _apply_mixing_pulls(true_transfer, constant_pulls)

    spectra, neutrino_spectra = folding(true_curves), None
    if experiment.truth.draw_from_priors:
        has_prior = priors.has_variance
        spectra = np.where(has_prior, priors.value, spectra)
        spectra[has_prior] += priors.compute_cholesky_factor() @ rng.standard_normal(spectra.shape)[has_prior]
    elif reference.neutrino_edges_mev is not None:
        neutrino_spectra = Folding.build_ideal(reference.neutrino_edges_mev, folding)(true_curves)

    simulator = _CountSimulator(
        true_transfer, exposure_builder, spectra.copy(), constant_pulls, samples, seed, noiseless
    )
    true_pulls = np.array([simulator.draw_pull(name) for name in constant_names])
    return Dataset(
        CountData(transfer, history[samples.start : samples.stop], simulator.iter_slices),
        reference,
        priors,
        {"experiment": experiment.model_dump(mode="json"), "noiseless": noiseless, "dated": False},
        TrueValues(spectra, neutrino_spectra, true_pulls, np.array(constant_names, str)),
        seed,
    )


def _is_higher_order(pull: Pull) -> bool:
    """Return whether `pull` is a function of a mixing parameter's pull, and so is not drawn."""
    return pull.source == "oscillation" and pull.name not in UNCERTAIN_PARAMETERS


def _copy_source_channels(source: Transfer, target: Transfer) -> None:
    """Overwrite the non-fission channels of `target`, except in the effects of the mixing parameters."""
    channels = slice(source.fission_channel_count, None)
    source_mask, target_mask = source.sources != "oscillation", target.sources != "oscillation"
    target.nominal[..., channels] = source.nominal[..., channels]
    target.slopes[target_mask, ..., channels] = source.slopes[source_mask, ..., channels]


def _apply_mixing_pulls(transfer: Transfer, pulls: Mapping[str, float]) -> Transfer:
    """Return the exact transfer for the mixing parameters' `pulls`, which then have no further effect."""
    assert transfer.propagation
    errors = transfer.propagation.uncertainties
    factors = {name: 1 + error * pulls.get(name, 0) for name, error in errors.items()}
    return transfer.apply_mixing(transfer.propagation.mixing.scale_values(factors), without_pulls=errors)


def compute_true_curves(experiment: Experiment, reference: BinnedFluxModel) -> Array:
    """Apply `experiment.truth` to the flux model, and return the spectra [isotope, node]."""
    truth, energy_mev, curves = experiment.truth, reference.folding.energy_mev, reference.curves.copy()
    if truth.table:
        table_model = read_model(truth.table)
        adapted_curves = reference.adapt_model(table_model).curves
        for isotope_index, isotope in enumerate(reference.isotopes):
            if isotope in table_model.curves:
                curves[isotope_index] = adapted_curves[isotope](energy_mev)
    scales = expand_to_isotopes(truth.scale, reference.isotopes, "truth.scale", default=1.0)
    bump_heights = expand_to_isotopes(truth.bump, reference.isotopes, "truth.bump", default=0.0)
    bump_shape = compute_bump_shape(energy_mev, truth.bump_mev, truth.bump_width_mev)
    return curves * scales[:, None] * (1 + np.outer(bump_heights, bump_shape))
