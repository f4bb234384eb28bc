"""Repeated trials on data from the independent generator, shared by the tests and the benchmarks."""

from functools import cached_property
from unittest.mock import patch

import independent_generator
import numpy as np
from independent_generator import ENERGIES_MEV, MEV_PER_FISSION, IndependentGenerator
from scipy.stats import norm
from trials import build_experiment

import nuctl

MEASURED_INDICES = [0, 2]
MEV_PER_GW_DAY = 5.3927e26
SAMPLING = {"samples": 36, "sample_days": 28}
BUMP_SHAPE = np.exp(-0.5 * ((ENERGIES_MEV - 5.8) / 0.5) ** 2)
CARRIER_MASKS = {"none": [0, 0, 0, 0], "U235": [1, 0, 0, 0], "Pu239": [0, 0, 1, 0], "equal": [1, 1, 1, 1]}


def import_tables(experiment, history, livetime, counts):
    return nuctl.import_counts(experiment, history, counts, livetime=livetime)


def draw_spectra(edges_mev, true_spectra, relative_covariance, seed):
    """Return `Spectra` that scatter around `true_spectra` with the covariance that they declare."""
    normals = np.random.default_rng(seed).standard_normal(true_spectra.size)
    relative_errors = (np.linalg.cholesky(relative_covariance) @ normals).reshape(true_spectra.shape)
    covariance = relative_covariance * np.outer(true_spectra, true_spectra)
    return nuctl.Spectra(edges_mev, true_spectra * (1 + relative_errors), covariance)


def compute_coverage(estimate, truth):
    """Return the fraction of the 235U and 239Pu values whose 68% band contains `truth`."""
    lower, upper = estimate.band68
    return ((lower < truth) & (truth < upper))[MEASURED_INDICES].mean()


def measure_joint_coverage(seeds):
    """Fit a power reactor in neutrino energy jointly with a research reactor in prompt energy.

    Return one row per seed: the coverage of the bins and of the yields, and the compatibility's χ² and dof.
    """
    power_reactor = build_experiment(
        "paper", sampling=SAMPLING, binning={"bins": 12}, detectors=[{"protons": 1e29}]
    )
    research_reactor = build_experiment(
        "paper",
        sampling={"samples": 12, "sample_days": 28},
        binning={"low_mev": 1.5, "high_mev": 6.5, "bins": 10},
        response={"resolution": [0, 0.05, 0]},
        reactors=[{"power_gw": 0.085}],
        detectors=[{"baselines_m": [8], "protons": 1e29}],
    )
    power_generator = IndependentGenerator(power_reactor.model_dump())
    research_generator = IndependentGenerator(research_reactor.model_dump())
    rows = []
    for seed in seeds:
        *power_tables, truth = power_generator.generate_experiment(2 * seed)
        with patch.object(
            independent_generator, "FUEL", lambda burnup: np.tile([1.0, 0, 0, 0], (len(burnup), 1))
        ):
            *research_tables, _ = research_generator.generate_experiment(2 * seed + 1)
        datasets = [
            import_tables(power_reactor, *power_tables),
            import_tables(research_reactor, *research_tables),
        ]
        bands = nuctl.decompose(datasets, method="chi2", toys=32, seed=seed, accept_bad_fit=True)
        yield_coverage = compute_coverage(bands.yields, truth @ np.diff(bands.edges_mev))
        rows.append([compute_coverage(bands.spectra, truth), yield_coverage, *bands.agreement.compatibility])
    return np.array(rows)


def compute_null_p_values(name, seeds, protons=1e29, toy_count=99):
    """Return one p-value per seed for data in which hypothesis `name` holds: an 8% deficit or a 12% bump."""
    effect, carrier = name.split("-")
    experiment = build_experiment(
        "paper", sampling=SAMPLING, binning={"bins": 8}, detectors=[{"protons": protons}]
    )
    generator = IndependentGenerator(experiment.model_dump(), cycle=0.01, drift=0.001)
    default_spectra, carrier_mask = generator.spectra, np.array(CARRIER_MASKS[carrier])[:, None]
    # The generator's built-in deficit and bump are divided out.
    built_in_bump = np.outer([0.1, 0, 0.1, 0], norm.pdf(ENERGIES_MEV, 5.8, 0.5))
    built_in_factor = np.array([[0.94], [1], [0.97], [1]]) * (1 + built_in_bump)
    relative_effect = -0.08 if effect == "deficit" else 0.12 * BUMP_SHAPE
    generator.spectra = default_spectra / built_in_factor * (1 + carrier_mask * relative_effect)
    model_spectra = default_spectra @ generator.compute_response().T / np.diff(generator.edges_mev)
    # The flux model has errors of 2% in each isotope's rate and of 1% in each bin.
    relative_covariance = 0.02**2 * np.kron(np.eye(4), np.ones((8, 8))) + 0.01**2 * np.eye(32)
    p_values = []
    for seed in seeds:
        model = draw_spectra(generator.edges_mev, model_spectra, relative_covariance, seed)
        dataset = import_tables(experiment, *generator.generate_experiment(seed)[:3])
        result = nuctl.hypotheses(
            dataset, only=name, model=model, toys=toy_count, seed=seed, accept_bad_fit=True
        )
        p_values.append(result.p_value(name))
    return np.array(p_values)


class MonitoredReactorGenerator(IndependentGenerator):
    """Records the true fissions. If `refuelling_day` is set, the burn-up is reset then, with no outage."""

    refuelling_day = None

    @cached_property
    def operation(self):
        ((power, cycle_index, burn_days),) = super().operation
        if self.refuelling_day is not None:
            burn_days = np.where(self.day > self.refuelling_day, self.day - self.refuelling_day, burn_days)
        return [(power, cycle_index, burn_days)]

    def compute_long_lived_emission(self, fissions, cycle_index, draw_normal):
        self.true_fissions = self.average_over_samples(fissions)
        return super().compute_long_lived_emission(fissions, cycle_index, draw_normal)


def run_monitoring_trials(experiment, seeds, *, refuelling_day=None, rate_error=0.02, **monitor_options):
    """Yield each trial's result with the true power and 239Pu fraction, as [quantity, period].

    The declared history never contains the refuelling on `refuelling_day`.
    """
    declared_generator, true_generator = (
        MonitoredReactorGenerator(experiment.model_dump(), cycle=0.01, drift=0.001) for _ in range(2)
    )
    true_generator.refuelling_day = refuelling_day
    history, livetime, *_ = declared_generator.generate_experiment(0, noiseless=True)
    bin_count = len(true_generator.edges_mev) - 1
    # The spectra have a common error of `rate_error`, half of that in each isotope's rate, and 0.5% per bin.
    rate_covariance = rate_error**2 * np.kron(1 + np.eye(4) / 4, np.ones((bin_count, bin_count)))
    relative_covariance = rate_covariance + 0.005**2 * np.eye(4 * bin_count)
    for seed in seeds:
        *_, counts, true_spectra = true_generator.generate_experiment(seed)
        spectra = draw_spectra(true_generator.edges_mev, true_spectra, relative_covariance, seed)
        dataset = import_tables(experiment, history, livetime, counts)
        result = nuctl.monitor(dataset, spectra, seed=seed, **monitor_options)
        fissions = true_generator.true_fissions.reshape(len(result.days), -1, 4).mean(axis=1)
        true_power_gw, true_f239 = (
            fissions @ MEV_PER_FISSION / MEV_PER_GW_DAY,
            fissions[:, 2] / fissions.sum(axis=1),
        )
        yield result, np.array([true_power_gw, true_f239])


def build_monitoring_experiment(
    protons=1e29, samples=16, days_into_cycle=0, binning=None, sample_days=30, **sections
):
    return build_experiment(
        "paper",
        sampling={"samples": samples, "sample_days": sample_days},
        binning=binning or {"bins": 8},
        reactors=[{"days_into_cycle": days_into_cycle}],
        detectors=[{"protons": protons}],
        **sections,
    )
