"""An independent generator of experiments, which shares no code and no basis functions with nuctl.

It has a separate cross section, response, fuel cycle and set of fission products, applies every systematic
exactly, and produces the tables that `nuctl import` reads. Only the settings dictionary is common to both.
"""

from functools import cached_property

import h5py
import numpy as np
import pandas as pd
from dayabay_data_official import get_path_data
from scipy.interpolate import CubicSpline
from scipy.special import loggamma
from scipy.stats import norm

ENERGIES_MEV = np.arange(1.81, 11, 0.02)
MEV_PER_FISSION = np.array([202.36, 205.99, 211.12, 214.26])
ISOTOPE_NAMES = ("U235", "U238", "Pu239", "Pu241")
FRACTION_CORRELATION = np.array(
    [[1, -0.22, -0.53, -0.18], [-0.22, 1, 0.18, 0.26], [-0.53, 0.18, 1, 0.49], [-0.18, 0.26, 0.49, 1]]
)
# Rounded fission fractions of a pressurized-water reactor, against burn-up in MWd/tU.
FUEL = CubicSpline(
    np.linspace(0, 20_000, 5),
    [
        [0.745, 0.073, 0.156, 0.026],
        [0.631, 0.075, 0.256, 0.038],
        [0.553, 0.076, 0.315, 0.056],
        [0.485, 0.077, 0.360, 0.078],
        [0.425, 0.079, 0.394, 0.102],
    ],
)
# Chains with a beta decay above the IBD threshold: the atomic number of the daughter, the half-life in days
# of the rate-limiting parent, the endpoint in MeV, its branching ratio, and the cumulative yields in % (JEFF,
# rounded).
CHAINS = {
    "90Sr": (40, 10_520, 2.28, 1.0, (5.7, 3.1, 2.0, 1.5)),
    "106Ru": (46, 372, 3.54, 0.85, (0.41, 2.5, 4.2, 6.0)),
    "144Ce": (60, 285, 3.00, 0.98, (5.5, 4.7, 3.8, 4.1)),
    "132Te": (54, 3.2, 2.14, 0.19, (4.3, 4.7, 5.1, 4.6)),
    "112Pd": (48, 0.88, 3.96, 0.54, (0.012, 0.07, 0.13, 0.21)),
    "97Zr": (41, 0.70, 1.92, 0.88, (6.0, 5.6, 5.3, 4.8)),
    "93Y": (40, 0.42, 2.89, 0.90, (6.4, 5.4, 3.8, 3.0)),
    "91Sr": (39, 0.40, 2.70, 0.29, (5.8, 4.2, 2.5, 1.9)),
    "92Sr": (40, 0.2, 3.64, 0.86, (6.0, 4.4, 3.0, 2.3)),
    "88Kr": (38, 0.12, 5.31, 0.77, (3.5, 2.2, 1.3, 1.0)),
}
ILL_DAYS = np.array([0.5, 450, 1.5, 1.8])  # the irradiation times of the reference spectra
MEV_PER_GW_DAY = 5.3927e26
ENERGY_SCALE_NODES = np.array([-0.02, 0, 0.02])


def read_release_table(file_stem, table_name):
    """Read one table of Daya Bay's data release."""
    with h5py.File(get_path_data("hdf5") / f"{file_stem}.hdf5") as file:
        return file[table_name][()]


def compute_cross_section():
    """Return the IBD cross section in 1e-43 cm², by Strumia and Vissani, Phys. Lett. B 564, 42, Eq. 25."""
    positron_mev, log_energy = ENERGIES_MEV - 1.2933, np.log(ENERGIES_MEV)
    exponent = -0.07056 + 0.02018 * log_energy - 0.001953 * log_energy**3
    return positron_mev * np.sqrt(positron_mev**2 - 0.511**2) * ENERGIES_MEV**exponent


class IndependentGenerator:
    """Generates experiments for `settings`, the `model_dump()` of an Experiment.

    Three relative errors replace those in `settings`: `burnup`, of the fractions at four burn-ups; `cycle`,
    of the fractions in each cycle; and `drift`, of the efficiency and the energy scale.
    """

    def __init__(self, settings, *, burnup=0.02, cycle=0.0, drift=0.0, long_lived_products=False):
        self.settings, self.long_lived_products = settings, long_lived_products
        self.burnup_error, self.cycle_error, self.drift_error = burnup, cycle, drift
        binning, sampling = settings["binning"], settings["sampling"]
        self.edges_mev = np.array(
            binning["edges_mev"] or np.linspace(binning["low_mev"], binning["high_mev"], binning["bins"] + 1)
        )
        self.sample_count, self.sample_days = sampling["samples"], round(sampling["sample_days"])
        self.day = np.arange(self.sample_count * self.sample_days) + 0.5
        tables = (read_release_table("reactor_antineutrino_spectra_hm", name) for name in ISOTOPE_NAMES)
        log_flux = [np.interp(ENERGIES_MEV, table["E_MeV"], np.log(table["N_density"])) for table in tables]
        self.spectra = compute_cross_section() * np.exp(log_flux)

    def compute_response(self, scale_shift=0.0, resolution_shift=0.0, nonlinearity_pulls=(0, 0, 0, 0)):
        """Return the counts per unit density of neutrino energy, as [bin, energy]."""
        if not (response := self.settings["response"]):
            return np.diff(np.clip(self.edges_mev[:, None] - ENERGIES_MEV + 0.01, 0, 0.02), axis=0)
        # The neutron's recoil is uniform between 0 and twice its mean, E(E - 1.293)/M.
        recoil_mev = ENERGIES_MEV * (ENERGIES_MEV - 1.293) / 938.9 * np.array([0.23, 1, 1.77])[:, None]
        deposited_mev = ENERGIES_MEV - 0.7823 - 0.0008 - recoil_mev
        if response["nonlinearity"] == "dayabay":
            tables = [
                read_release_table("detector_lsnl_curves", name)
                for name in ("nominal", "pull0", "pull1", "pull2", "pull3")
            ]
            nominal, *curves = (np.interp(deposited_mev, table["E_MeV"], table["f"]) for table in tables)
            nonlinearity = nominal + sum(
                pull * (curve - nominal) for pull, curve in zip(nonlinearity_pulls, curves, strict=True)
            )
        else:
            log_energy = np.log(deposited_mev / 3)
            nonlinearity = 1 + 0.003 * (
                nonlinearity_pulls[0] * log_energy + nonlinearity_pulls[1] * log_energy**2
            )
        visible_mev = deposited_mev * nonlinearity * (1 + scale_shift)
        constant_term, stochastic_term, noise_term = response["resolution"]
        variance = (constant_term * visible_mev) ** 2 + stochastic_term**2 * visible_mev + noise_term**2
        cdf = norm.cdf(self.edges_mev[:, None, None], visible_mev, np.sqrt(variance) * (1 + resolution_shift))
        return 0.02 * np.diff(np.average(cdf, axis=1, weights=[5, 8, 5]), axis=0)

    @cached_property
    def operation(self):
        """For each reactor, three daily arrays: the power, the cycle index and the cycle's days at power."""
        histories = []
        for reactor in self.settings["reactors"]:
            cycle_days = reactor["cycle_days"]
            cycle_index, elapsed_days = divmod(
                self.day + reactor["days_into_cycle"], cycle_days + reactor["outage_days"]
            )
            power_gw = reactor["power_gw"] * (elapsed_days < cycle_days)
            histories.append((power_gw, cycle_index.astype(int), elapsed_days.clip(max=cycle_days)))
        return histories

    def compute_true_curves(self):
        """Return the spectra [isotope, energy] with a deficit and a bump in 235U and 239Pu."""
        bump = 1 + 0.1 * np.outer([1, 0, 1, 0], norm.pdf(ENERGIES_MEV, 5.8, 0.5))
        return self.spectra * np.array([0.94, 1, 0.97, 1])[:, None] * bump

    def draw_true_curves(self, seed, edges_mev, shape_error_scale=1.0):
        """Return true spectra [isotope, energy], and their means in the neutrino bins `edges_mev`.

        238U and 241Pu are multiplied by a spline whose means in those bins are drawn from their priors.
        """
        rng, curves = np.random.default_rng([98, seed]), self.compute_true_curves()
        averaging = np.diff(np.clip(edges_mev[:, None] - ENERGIES_MEV + 0.01, 0, 0.02), axis=0)
        averaging /= np.diff(edges_mev)[:, None]
        centres_mev = (edges_mev[1:] + edges_mev[:-1]) / 2
        basis = CubicSpline(centres_mev, np.eye(len(centres_mev)), bc_type="natural")(
            ENERGIES_MEV.clip(centres_mev[0], centres_mev[-1])
        )
        for index, shape_error in ((1, 0.15), (3, 0.1)):
            factors = (
                1 + 0.1 * rng.normal() + shape_error_scale * shape_error * rng.normal(size=len(centres_mev))
            )
            weights = averaging * curves[index]
            curves[index] *= basis @ np.linalg.solve(weights @ basis, factors * weights.sum(axis=1))
        return curves, curves @ averaging.T

    def generate_experiment(self, seed, *, noiseless=False, true_curves=None):
        """Return the history table, the live-time table, counts [sample, detector, bin] and true spectra.

        Without `true_curves` [isotope, energy], 238U and 241Pu are drawn from their priors in the data bins.
        """
        rng, settings = np.random.default_rng([99, seed]), self.settings
        errors, detectors = settings["systematics"], settings["detectors"]

        def draw_normal(*shape):
            return rng.standard_normal(shape) * (not noiseless)

        def draw_shifts(name, count):
            """Draw the correlated plus uncorrelated error of systematic `name` for `count` components."""
            error = errors[name]
            return error["correlated"] * draw_normal() + error["uncorrelated"] * draw_normal(count)

        def draw_drift():
            """Draw a relative drift for each sample: a spline through independent values every two years."""
            knots = np.arange(0, self.day[-1] + 1460, 730)
            spline = CubicSpline(knots, draw_normal(len(knots)), bc_type="natural")
            return self.drift_error * self.average_over_samples(spline(self.day))

        true_mev_per_fission = MEV_PER_FISSION * (1 + errors["energy_per_fission"] * draw_normal(4))
        power_shifts = draw_shifts("power", len(settings["reactors"]))
        reported_fissions, true_fissions = self.draw_fissions(true_mev_per_fission, power_shifts, draw_normal)

        common_shifts = {"resolution_shift": 0.05 * draw_normal(), "nonlinearity_pulls": draw_normal(4)}
        scale_shifts, nominal_response = draw_shifts("energy_scale", len(detectors)), self.compute_response()
        efficiency_factors = 1 + draw_shifts("efficiency", len(detectors))
        normalizations = efficiency_factors * (1 + draw_shifts("protons", len(detectors)))
        oscillation_shifts = np.array(errors["oscillation"]) * draw_normal(4)
        mixing_names = ("sin2_2theta13", "sin2_2theta12", "dm2_32_ev2", "dm2_21_ev2")
        oscillation = np.array([settings["oscillation"][name] for name in mixing_names]) * (
            1 + oscillation_shifts
        )
        sterile_mixing = [settings["oscillation"][name] for name in ("sin2_2theta14", "dm2_41_ev2")]
        bin_factors = (
            1
            + np.array([0, 0.1, 0, 0.1])[:, None] * draw_normal(4, 1)
            + np.array([0, 0.15, 0, 0.1])[:, None] * draw_normal(4, len(nominal_response))
        )
        if true_curves is None:
            true_curves = self.compute_true_curves()
        else:
            bin_factors = 1
        # [energy scale node, energy, bin]
        responses = np.swapaxes(
            [self.compute_response(shift, **common_shifts) for shift in ENERGY_SCALE_NODES], 1, 2
        )
        emissions = [
            self.compute_long_lived_emission(fissions, cycle_index, draw_normal)
            for fissions, (_, cycle_index, _) in zip(true_fissions, self.operation, strict=True)
        ]

        signal_counts, live_days = [], []
        for detector, scale_shift, normalization in zip(detectors, scale_shifts, normalizations, strict=True):
            live_fraction = np.full(len(self.day), detector["live_fraction"])
            for start_day, end_day in detector["downtimes"]:
                live_fraction[(self.day > start_day) & (self.day < end_day)] = 0
            node_rates = 0
            for baseline_m, fissions, (decay_spectra, decay_rates) in zip(
                detector["baselines_m"], true_fissions, emissions, strict=True
            ):
                survival = self.compute_survival_probability(baseline_m, *oscillation, *sterile_mixing)
                acceptance = survival * detector["protons"] * 1e-43 / (4e4 * np.pi * baseline_m**2)
                counts_per_fission = (true_curves * acceptance) @ responses * bin_factors
                node_rates += self.average_over_samples(fissions) @ counts_per_fission
                node_rates += self.average_over_samples(decay_rates) @ (
                    (decay_spectra * acceptance) @ responses
                )
            if settings["response"]:
                # The counts are quadratic in the energy scale, to one part in a million.
                scale_powers = np.vander(scale_shift + draw_drift(), 3)
                node_weights = np.linalg.solve(np.vander(ENERGY_SCALE_NODES).T, scale_powers.T)
            else:
                node_weights = np.eye(3)[:, [1] * self.sample_count]
            live_days.append(self.sample_days * self.average_over_samples(live_fraction))
            efficiency = detector["efficiency"] * normalization * (1 + draw_drift())
            daily_rate = np.einsum("st,stb->tb", node_weights, node_rates) * efficiency[:, None]
            signal_counts.append(daily_rate * live_days[-1][:, None])
        background_counts = self.draw_background_rates(draw_normal) * np.transpose(live_days)[..., None]
        expected = (np.stack(signal_counts, axis=1) + background_counts).clip(min=0)
        counts = expected if noiseless else rng.poisson(expected)
        true_spectra = true_curves @ nominal_response.T * bin_factors / np.diff(self.edges_mev)
        return *self.build_tables(reported_fissions, live_days), counts, true_spectra

    def draw_fissions(self, true_mev_per_fission, power_shifts, draw_normal):
        """Return each reactor's reported fission rates [sample, isotope] and true ones [day, isotope]."""

        def compute_fission_rates(power_gw, fractions, mev_per_fission):
            return (power_gw * MEV_PER_GW_DAY / (fractions @ mev_per_fission))[:, None] * fractions

        constant_error = self.settings["systematics"]["fission_fractions"]["uncorrelated"]
        reported_fissions, true_fissions = [], []
        for reactor, (power_gw, cycle_index, burn_days), power_shift in zip(
            self.settings["reactors"], self.operation, power_shifts, strict=True
        ):
            fractions = FUEL(burn_days * 1000 * reactor["power_gw"] / reactor["uranium_tonnes"])
            # Row 0 is constant, rows 1 to 4 are the burn-up knots, and each later row is one cycle.
            pulls = draw_normal(cycle_index.max() + 6, 4) @ np.linalg.cholesky(FRACTION_CORRELATION).T
            burnup_pulls = CubicSpline(np.linspace(0, reactor["cycle_days"], 4), pulls[1:5])(burn_days)
            true_fractions = fractions * (
                1 + constant_error * pulls[0] + self.cycle_error * pulls[5 + cycle_index]
            )
            true_fractions *= 1 + self.burnup_error * burnup_pulls
            reported_rates = compute_fission_rates(power_gw, fractions, MEV_PER_FISSION)
            reported_fissions.append(self.average_over_samples(reported_rates))
            true_fissions.append(
                compute_fission_rates(power_gw * (1 + power_shift), true_fractions, true_mev_per_fission)
            )
        return reported_fissions, true_fissions

    def compute_long_lived_emission(self, fissions, cycle_index, draw_normal):
        """Return the IBD spectrum per decay [source, energy] and the decay rates [day, source].

        The sources are each chain in the core, followed by each chain in the spent-fuel pool.
        """
        if not self.long_lived_products:
            return np.zeros((0, len(ENERGIES_MEV))), np.zeros((len(fissions), 0))
        atomic_number, half_life_days, endpoint_mev, branching_ratio, yield_percent = (
            np.array(column) for column in zip(*CHAINS.values(), strict=True)
        )

        def compute_allowed_spectrum(energy_mev):
            electron_energy = 1 + (endpoint_mev[:, None] - energy_mev).clip(min=1e-4) / 0.511
            momentum, coupling = np.sqrt(electron_energy**2 - 1), atomic_number[:, None] / 137.036
            gamma, eta = np.sqrt(1 - coupling**2), coupling * electron_energy / momentum
            fermi = momentum ** (2 * gamma - 2) * np.exp(np.pi * eta + 2 * loggamma(gamma + 1j * eta).real)
            return fermi * momentum * electron_energy * energy_mev**2 * (energy_mev < endpoint_mev[:, None])

        integrals = 0.01 * compute_allowed_spectrum(np.arange(0.005, 6, 0.01)).sum(axis=1, keepdims=True)
        flux = branching_ratio[:, None] * compute_allowed_spectrum(ENERGIES_MEV) / integrals
        spectra = flux * compute_cross_section()
        daily_survival, production = 0.5 ** (1 / half_life_days), fissions @ yield_percent.T / 100
        # These decays are contained in the reference spectra.
        reference_decays = fissions @ (yield_percent.T / 100 * (1 - daily_survival ** ILL_DAYS[:, None]))
        # The history is preceded by seven copies of the reactor's second cycle.
        warmup_days = np.tile(np.flatnonzero(cycle_index == 1), 8)[: -np.count_nonzero(cycle_index == 0)]
        refuelling_days = np.flatnonzero(np.diff(cycle_index, prepend=0))
        core, pool, decay_rates = np.zeros_like(daily_survival), np.zeros_like(daily_survival), []
        for day in (*warmup_days, *range(len(cycle_index))):
            if day in refuelling_days:
                core, pool = core * 2 / 3, pool + core / 3
            next_core = core * daily_survival + production[day] * (1 - daily_survival) / -np.log(
                daily_survival
            )
            core_decays = production[day] + core - next_core - reference_decays[day]
            decay_rates.append([core_decays, pool * (1 - daily_survival)])
            core, pool = next_core, pool * daily_survival
        scaled_rates = np.array(decay_rates[len(warmup_days) :]) * (1 + 0.3 * draw_normal(2, 1))
        return np.vstack([spectra, spectra]), scaled_rates.reshape(len(cycle_index), -1)

    def draw_background_rates(self, draw_normal):
        """Return the background events per live day, as [detector, bin]."""
        widths_mev, detector_count = np.diff(self.edges_mev), len(self.settings["detectors"])
        rates, centres_mev = np.zeros((detector_count, len(widths_mev))), self.edges_mev[1:] - widths_mev / 2
        for background in self.settings["backgrounds"]:
            shape = widths_mev / np.ptp(self.edges_mev)
            if background["shape"] != "flat":
                table = read_release_table(
                    "dayabay_dataset/dayabay_background_spectra_8AD",
                    f"spectrum_shape_{background['shape']}_AD11",
                )
                cdf = table["N"].cumsum() / table["N"].sum()
                shape = np.diff(np.interp(self.edges_mev, table["E_max_MeV"], cdf))
            slope = centres_mev - np.average(centres_mev, weights=shape)
            slope /= np.sqrt(np.average(slope**2, weights=shape))
            rate_pull, tilt_pull = draw_normal(2, 1 if background["correlated"] else detector_count, 1)
            factor = (
                1
                + background["rate_uncertainty"] * rate_pull
                + background["shape_uncertainty"] * tilt_pull * slope
            )
            rates += np.outer(background["events_per_day"], shape) * factor.clip(min=0)
        return rates

    def build_tables(self, reported_fissions, live_days):
        """Return the reactor history and the live time as DataFrames."""

        def build_table(key_column, value_columns):
            names = [component["name"] for component in self.settings[f"{key_column}s"]]
            key_columns = {
                "sample": np.tile(np.arange(self.sample_count), len(names)),
                key_column: np.repeat(names, self.sample_count),
            }
            return pd.DataFrame(key_columns | value_columns)

        rates = np.concatenate(reported_fissions)
        fractions = rates / rates.sum(axis=1, keepdims=True).clip(min=1)
        history = {"power_gw": rates @ MEV_PER_FISSION / MEV_PER_GW_DAY} | {
            f"f{name[-3:]}": column for name, column in zip(ISOTOPE_NAMES, fractions.T, strict=True)
        }
        livetime = {"livetime_s": 86400 * np.concatenate(live_days)}
        return build_table("reactor", history), build_table("detector", livetime)

    def average_over_samples(self, daily_values):
        """Average `daily_values` [day, ...] to [sample, ...]."""
        return daily_values.reshape(self.sample_count, self.sample_days, *daily_values.shape[1:]).mean(axis=1)

    @staticmethod
    def compute_survival_probability(
        baseline_m, sin2_2theta13, sin2_2theta12, dm2_32, dm2_21, sin2_2theta14=0.0, dm2_41=0.0
    ):
        """Return the vacuum survival probability at ENERGIES_MEV, from the amplitude of four mass states."""
        theta12, theta13, theta14 = np.arcsin(np.sqrt([sin2_2theta12, sin2_2theta13, sin2_2theta14])) / 2
        active_row = np.array(
            [np.cos(theta12) * np.cos(theta13), np.sin(theta12) * np.cos(theta13), np.sin(theta13)]
        )
        electron_row = np.append(np.cos(theta14) * active_row, np.sin(theta14))
        phases = -2.5339j * np.outer(baseline_m / ENERGIES_MEV, [0, dm2_21, dm2_21 + dm2_32, dm2_41])
        return abs(np.exp(phases) @ electron_row**2) ** 2
