"""Compute the numbers that the manual quotes for the summation.

python benchmarks/summation.py speed              CPU time and peak memory, from the raw tapes
python benchmarks/summation.py calibration DATA   the differences between libraries, which set the errors
python benchmarks/summation.py scores DATA        comparisons with measurements and other programs
python benchmarks/summation.py isomers DATA       the measured isomeric fractions of the default yields

DATA is the directory of reference data. The tests assert limits on the scores.
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from scipy import stats
from scipy.interpolate import CubicSpline

import nuctl
from nuctl.nuclear.decay_schemes import read_decay_schemes
from nuctl.nuclear.nuclides import get_charge, get_mass_number
from nuctl.nuclear.tapes import DEFAULT_LIBRARY
from nuctl.spectra.ibd import compute_cross_section
from nuctl.spectra.isotopes import EXTRA_ISOTOPES, KNOWN_ISOTOPES, MAIN_ISOTOPES
from nuctl.summation.beta import BetaBranches
from nuctl.summation.chains import solve_chains
from nuctl.summation.feeding import MISSED_ENERGY_FRACTION, BetaFeeding
from nuctl.summation.irradiation import Irradiation
from nuctl.summation.libraries import read_libraries

ISOTOPE_COLUMNS = [isotope.lower() for isotope in MAIN_ISOTOPES]
COARSE_EDGES_MEV, TAIL_EDGES_MEV = np.arange(2.0, 9.0), np.arange(8.0, 13.0)
ILL_DAYS = {"U235": 0.5, "Pu239": 1.5, "Pu241": 1.8}


def build_rebin_matrix(edges_mev, new_edges_mev):
    """Return the matrix [new bin, bin] that averages the bin means over wider bins."""
    low_mev = np.maximum.outer(new_edges_mev[:-1], edges_mev[:-1])
    high_mev = np.minimum.outer(new_edges_mev[1:], edges_mev[1:])
    return (high_mev - low_mev).clip(0) / np.diff(new_edges_mev)[:, None]


def compute_chi2(residual, covariance):
    return float(residual @ np.linalg.solve(covariance, residual))


def compute_dayabay_chi2(summation, data_directory):
    """Return χ² for 25 unfolded bins by isotope, without and with the summation's covariance."""
    directory, spectra = data_directory / "reactor/dayabay2025", summation.ibd_spectra()
    table = pd.read_csv(directory / "unfolded_spectra.csv")
    data_covariance, smearing = (
        np.loadtxt(directory / f"unfolded_{name}.csv", delimiter=",") for name in ("cov", "smearing")
    )
    fractions = pd.read_csv(directory / "evolution.csv").filter(regex="^f2").mean()
    rebin = build_rebin_matrix(spectra.edges_mev, np.append(table.e_lo, table.e_hi.iloc[-1]))
    matrix = smearing @ np.kron([[1, 0, 0, 0], [0, 0, 1, 0], fractions], rebin)
    residual = matrix @ spectra.value.ravel() - table[["u235", "pu239", "total"]].to_numpy().T.ravel()
    covariances = data_covariance, data_covariance + matrix @ spectra.covariance @ matrix.T
    return {
        isotope: [compute_chi2(residual[block], covariance[block, block]) for covariance in covariances]
        for isotope, block in {"U235": slice(25), "Pu239": slice(25, 50)}.items()
    }


def compute_haag_chi2(summation, data_directory):
    """Return χ² for the 19 points of U238, with the covariances of the data and the summation."""
    table, spectrum = pd.read_csv(data_directory / "world/haag2014/u238.csv"), summation["U238"]
    rebin = build_rebin_matrix(spectrum.edges_mev, np.append(table.e - 0.125, table.e.iloc[-1] + 0.125))
    normalization_error = table.u238 * table.u238_rel_norm
    covariance = np.diag((table.u238 * table.u238_rel_err) ** 2) + np.outer(
        normalization_error, normalization_error
    )
    residual = rebin @ spectrum.value - table.u238.to_numpy()
    return compute_chi2(residual, covariance + rebin @ spectrum.covariance @ rebin.T)


def compute_model_chi2(summation, edges_mev, spectra):
    """Return each isotope's χ² of `spectra` in six bins from 2 to 8 MeV, with the summation's covariance."""
    rebin = build_rebin_matrix(summation.spectra.edges_mev, COARSE_EDGES_MEV)
    residuals = (
        summation.spectra.value @ rebin.T - spectra @ build_rebin_matrix(edges_mev, COARSE_EDGES_MEV).T
    )
    return [
        compute_chi2(residual, rebin @ summation[isotope].covariance @ rebin.T)
        for isotope, residual in zip(summation.isotopes, residuals, strict=True)
    ]


def compute_tail_pulls(summation, other_summation):
    """Return (other - summation) / the summation's error, as [isotope, MeV from 8 to 12]."""

    def rebin_tail(spectra):
        matrix = build_rebin_matrix(spectra.edges_mev, TAIL_EDGES_MEV)
        return spectra.apply_linear_map(np.tile(matrix, (len(spectra.isotopes), 1, 1)), TAIL_EDGES_MEV)

    tail, other_tail = rebin_tail(summation.spectra), rebin_tail(other_summation.spectra)
    return (other_tail.value - tail.value) / tail.sigma


def read_published_models(data_directory):
    """Return the bin edges and the spectra [isotope, bin] of the other summations, by name."""
    sources = {
        "Estienne-Fallot": ("reactor/models/estienne_fallot2019.csv", "_450d"),
        "BESTIOLE": ("summation/bestiole2023.csv", ""),
        "CONFLUX, amended": ("summation/conflux_spectra.csv", "_amended"),
    }
    models = {}
    for name, (path, suffix) in sources.items():
        table = pd.read_csv(data_directory / path)
        half_width_mev = (table.e[1] - table.e[0]) / 2
        edges_mev = np.append(table.e - half_width_mev, table.e.iloc[-1] + half_width_mev)
        models[name] = edges_mev, table[[column + suffix for column in ISOTOPE_COLUMNS]].to_numpy().T
    return models


def build_conflux_branches(table):
    """Return the `BetaBranches` for rows of conflux_branches.csv, with first-forbidden ones as allowed."""
    states, order = table.state.to_numpy(), table.shape_code.replace(-11, 0).abs().clip(lower=1).to_numpy()
    return BetaBranches(get_charge(states) + 1, get_mass_number(states), table.endpoint.to_numpy(), order)


def compute_conflux_spectrum_ratios(data_directory):
    """Return nuctl / CONFLUX from 2 to 8 MeV, for CONFLUX's branches and cumulative yields."""
    branch_table, yields, expected = (
        pd.read_csv(data_directory / f"summation/conflux_{name}.csv")
        for name in ("branches", "yields", "spectra")
    )
    branch_table, expected = (
        branch_table[branch_table.endpoint > 2],
        expected[expected.e.between(1.999, 8.001)],
    )
    edges_mev = np.add.outer(expected.e.to_numpy(), [0, 1e-5]).ravel()
    densities = build_conflux_branches(branch_table).integrate_bins("antineutrino", edges_mev)[:, ::2] / 1e-5
    cumulative = yields.set_index("state").loc[branch_table.state, ISOTOPE_COLUMNS].to_numpy().T
    spectra = cumulative * branch_table.intensity.to_numpy() @ densities
    return spectra / expected[[f"{column}_amended" for column in ISOTOPE_COLUMNS]].to_numpy().T


def compute_conflux_branch_ratios(data_directory):
    """Return nuctl / CONFLUX for single branches, as [branch × particle, point]."""
    table, ratios = pd.read_csv(data_directory / "summation/conflux_single_branches.csv"), []
    for (charge, mass, endpoint_mev, shape), rows in table.groupby(["daughter_Z", "A", "endpoint", "shape"]):
        branch = BetaBranches(charge, mass, [endpoint_mev], 1 if shape == "allowed" else 2)
        edges_mev = np.add.outer(rows.e.to_numpy(), [-1e-6, 1e-6]).ravel()
        ratios += [
            branch.integrate_bins(particle, edges_mev)[0, ::2] / 2e-6 / rows[particle]
            for particle in ("electron", "antineutrino")
        ]
    return np.array(ratios)


def compute_conflux_ibd_yields(data_directory):
    """Return the IBD yields of all six isotopes from CONFLUX's branches and JEFF-3.3's cumulative yields.

    This shares no yields, decay data or chain solver with the default summation.
    """
    table = pd.read_csv(data_directory / "summation/conflux_branches.csv").query("endpoint > 1.8")
    edges_mev = np.arange(1.8, 14, 0.05)
    spectra = build_conflux_branches(table).integrate_bins("antineutrino", edges_mev)
    ibd_by_branch = table.intensity * (spectra @ compute_cross_section(edges_mev[:-1] + 0.025))
    ibd_by_state = ibd_by_branch.groupby(table.state).sum()
    return {
        isotope: library.cumulative[0] @ ibd_by_state.reindex(library.states, fill_value=0)
        for isotope, library in read_libraries(["JEFF-3.3"], KNOWN_ISOTOPES).items()
    }


def solve_library_chains(libraries, decay_tapes=()):
    """Return the decay chains of `libraries`, and their lowest-energy independent yields by isotope."""
    states = np.concatenate([library.states for library in libraries.values()])
    chains = solve_chains(read_decay_schemes(decay_tapes), states)
    return chains, {
        isotope: chains.build_selection_matrix(library.states) @ library.independent[0]
        for isotope, library in libraries.items()
    }


def compute_off_equilibrium_excess(data_directory):
    """Return nuctl's and Mueller's excess after 450 days over the ILL irradiations, in percent by isotope."""
    table = pd.read_csv(data_directory / "summation/mueller2011_off_equilibrium.csv")
    chains, independent = solve_library_chains(read_libraries())
    edges_mev = np.add.outer(table.e.to_numpy(), [-0.025, 0.025]).ravel()
    per_decay, excess = BetaFeeding(chains.decays).compute_spectra("antineutrino", edges_mev)[:, ::2], {}
    for isotope, ill_days in ILL_DAYS.items():
        ill_spectrum, reactor_spectrum = (
            chains.build_activity_matrix(Irradiation.build_constant(days)) @ independent[isotope] @ per_decay
            for days in (ill_days, 450)
        )
        excess[isotope] = 100 * (reactor_spectrum / ill_spectrum - 1), 100 * table[isotope.lower()].to_numpy()
    return excess


def compute_decay_heat_ratios(summation, data_directory):
    """Return nuctl / ANS-5.1 after one fission, as [isotope, time]."""
    terms_by_target = pd.read_csv(data_directory / "summation/ans51_decay_heat.csv").groupby("target")
    expected = [
        terms.alpha.to_numpy() @ np.exp(-np.outer(terms.decay_constant, summation.decay_heat.time_s))
        for terms in map(terms_by_target.get_group, MAIN_ISOTOPES)
    ]
    return summation.decay_heat.power_mev_s / expected


def compute_pulse_pulls(summation, data_directory):
    """Return the points of U235 after one fission, with nuctl's ratio and its pull in joint errors."""
    table = pd.read_csv(data_directory / "summation/u235_thermal_pulse.csv")
    heat, neutrons = summation.decay_heat, summation.delayed_neutrons
    curves = {
        "beta": (heat.time_s, heat.beta_mev_s, heat.beta_sigma_mev_s),
        "gamma": (heat.time_s, heat.gamma_mev_s, heat.gamma_sigma_mev_s),
        "delayed_neutrons": (neutrons.time_s, neutrons.rate_per_s, neutrons.rate_sigma_per_s),
    }
    for quantity, (time_s, *arrays) in curves.items():
        rows = table[table.quantity == quantity]
        value, sigma = (
            CubicSpline(np.log(time_s), time_s * array[0])(np.log(rows.time_s)) for array in arrays
        )
        table.loc[rows.index, "ratio"] = value / rows.time_times_rate
        table.loc[rows.index, "pull"] = (value - rows.time_times_rate) / np.hypot(sigma, rows.uncertainty)
    return table


def compute_six_group_pulls(summation, data_directory):
    """Return the pulls of U235's six abundances against Piksaikin's, in joint errors."""
    table, groups = (
        pd.read_csv(data_directory / "summation/u235_delayed_neutron_groups.csv"),
        summation.six_groups,
    )
    sigma = np.hypot(groups.abundance_sigma[0], table.abundance_uncertainty)
    return ((groups.abundance[0] - table.abundance) / sigma).to_numpy()


def derive_isomer_fractions(data_directory):
    """Return the measured isomeric fractions of U235 by Z and A, where ENDF/B-VIII.1 only has estimates.

    Those are the nuclides above 1e-3 with two states whose stated errors are both over 30%. Each measurement
    of one state is divided by the library's sum of both. Measurements that differ by over 3σ give no result.
    """
    library = read_libraries([DEFAULT_LIBRARY], ("U235",))["U235"]
    table = pd.read_csv(data_directory / "yields/exfor/u235_measured.csv", dtype={"isomer": str})
    table = table.query(
        "beam == 'thermal' and kind == 'independent' and isomer in ['0', '1'] and uncertainty > 0"
    )
    fractions = {}
    for (charge, mass), rows in table.groupby(["Z", "A"]):
        is_listed = (library.states // 10 == 1000 * charge + mass) & (library.independent[0] > 0)
        yields, sigma = library.independent[0, is_listed], library.independent_uncertainty[0, is_listed]
        if len(yields) == 2 and yields.sum() > 1e-3 and (sigma > 0.3 * yields).all():
            state_fraction, weights = rows["yield"] / yields.sum(), (yields.sum() / rows.uncertainty) ** 2
            measured = state_fraction.where(rows.isomer == "1", 1 - state_fraction)
            mean = np.average(measured, weights=weights)
            if weights @ (measured - mean) ** 2 < stats.chi2.isf(0.0027, max(len(rows) - 1, 1)):
                fractions[int(charge), int(mass)] = round(float(mean), 3)
    return fractions


def print_scores(data_directory):
    """Print the comparisons with measurements and other programs."""
    summation = nuctl.sum_spectra()
    print(summation)
    for isotope, (data_chi2, total_chi2) in compute_dayabay_chi2(summation, data_directory).items():
        print(f"Daya Bay {isotope}, χ²/25: {data_chi2:.1f}, and {total_chi2:.1f} with nuctl's covariance")
    print(f"Haag U238, χ²/19: {compute_haag_chi2(summation, data_directory):.1f}")
    for name, model in read_published_models(data_directory).items():
        print(f"{name}, χ²/6:", np.round(compute_model_chi2(summation, *model), 1))
    print(
        "CONFLUX's spectra, maximum %:",
        100 * abs(compute_conflux_spectrum_ratios(data_directory) - 1).max(axis=1),
    )
    print(
        "CONFLUX's branches, maximum %:", 100 * abs(compute_conflux_branch_ratios(data_directory) - 1).max()
    )
    for isotope, (actual, expected) in compute_off_equilibrium_excess(data_directory).items():
        print(f"Off-equilibrium of {isotope}, %:", actual, "Mueller:", expected)
    ratios, time_s = compute_decay_heat_ratios(summation, data_directory), summation.decay_heat.time_s
    for start_s, end_s in ((1, 99), (99, 1.1e9)):
        window = ratios[:, (time_s >= start_s) & (time_s < end_s)]
        print(
            f"Heat over ANS-5.1 from {start_s} s to {end_s:g} s:",
            window.min(axis=1),
            "to",
            window.max(axis=1),
        )
    for (quantity, experiment), rows in compute_pulse_pulls(summation, data_directory).groupby(
        ["quantity", "experiment"]
    ):
        print(f"U235 {quantity}, {experiment}: χ² {rows.pull @ rows.pull:.1f}/{len(rows)},", end=" ")
        print(f"largest pull {rows.pull.abs().max():.1f}, ratio", rows.ratio.agg(["min", "max"]).to_numpy())
    print("Six abundances of U235, pulls:", compute_six_group_pulls(summation, data_directory))
    yields_by_source = {"CONFLUX's branches": list(compute_conflux_ibd_yields(data_directory).values())}
    for name, tapes in {"Default": (), "JEFF-3.3": "JEFF-3.3"}.items():
        extended = nuctl.sum_spectra(isotopes=EXTRA_ISOTOPES, yields=tapes)
        yields_by_source[name] = extended.totals.ibd
        print(name, *extended.ibd_yields.values(), sep=", ")
    for source, (u235, _, pu239, _, pu240, u233) in yields_by_source.items():
        print(f"{source}: IBD yield of Pu240 {pu240:.2f} ({pu240 / pu239:.3f} of Pu239),", end=" ")
        print(f"of U233 {u233:.2f} ({u233 / u235:.3f} of U235)")


def tabulate_beta_emitters(libraries, decay_tapes):
    """Return a table by state of the mean beta energy, the activity and the feeding near the ground state."""
    chains, independent = solve_library_chains(libraries, decay_tapes)
    mean_independent = np.mean(list(independent.values()), axis=0)
    feeding = BetaFeeding(chains.decays)
    listed, virtual, threshold_mev = feeding.listed, feeding.virtual, 0.9 * feeding.q_mev
    is_listed_near_q = listed.branches.endpoint_mev > threshold_mev[listed.state_indices]
    is_virtual_near_q = virtual.endpoint_mev > threshold_mev[:, None]
    columns = {
        "intensity_near_q": listed.build_intensity_matrix(feeding.state_count) @ is_listed_near_q
        + (feeding.virtual_weights * is_virtual_near_q).sum(axis=1),
        "ground_state_mev": virtual.ground_state_mev,
        "mean_mev": feeding.listed_mev + feeding.virtual_mev,
        "activity": chains.build_activity_matrix(Irradiation.build_constant(450)) @ mean_independent,
        "q": feeding.q_mev,
        "listed": feeding.listed_intensity > feeding.beta_fraction / 2,
    }
    return pd.DataFrame(columns, chains.states).query("mean_mev > 0")


def print_decay_differences(libraries):
    """Print the differences between decay libraries in mean beta energy and in ground-state feeding."""
    default = tabulate_beta_emitters(libraries, [])
    alternatives = {name: tabulate_beta_emitters(libraries, [name]) for name in ("JEFF-4.0", "JENDL-5")}
    print("Logarithm of the mean beta energy over ENDF/B-VIII.1's, weighted by the power of each nuclide")
    for name, alternative in alternatives.items():
        table = default.assign(log_ratio=np.log(alternative.mean_mev / default.mean_mev)).dropna()
        for query in ("listed and 1 < q < 3", "listed and 3 < q < 4", "listed and q > 4", "not listed"):
            rows = table.query(query)
            mean, mean_square = (
                np.average(rows.log_ratio**power, weights=rows.activity * rows.mean_mev) for power in (1, 2)
            )
            print(f"  {name:9} {query:21} mean {mean:+.3f}, rms {mean_square**0.5:.3f}")

    def predict_intensity_near_q(mean_mev):
        """Return the intensity in the top tenth of Q if softening alone changed the mean to `mean_mev`."""
        return default.intensity_near_q * (
            1 + (mean_mev / default.mean_mev - 1) / (1 - MISSED_ENERGY_FRACTION)
        )

    print("Listed intensity that must move to the ground state, at a fixed mean energy")
    for name, alternative in alternatives.items():
        table = default.assign(
            residual=alternative.intensity_near_q - predict_intensity_near_q(alternative.mean_mev),
            sensitivity=1 - predict_intensity_near_q(default.ground_state_mev),
        )
        for query in ("1 < q < 5", "5 < q < 8", "q > 8"):
            rows = table.dropna().query(f"listed and {query}")
            power = rows.activity * rows.mean_mev
            weights = power / (power @ rows.sensitivity**2)
            mean, rms = weights @ (rows.residual * rows.sensitivity), (weights @ rows.residual**2) ** 0.5
            standard_error = rms * np.linalg.norm(weights * rows.sensitivity**2)
            print(f"  {name:9} {query:21} mean {mean:+.3f} ± {standard_error:.3f}, rms {rms:.3f}")


def print_emission_differences(libraries):
    """Print JEFF-4.0's neutron emission probabilities against ENDF/B-VIII.1's, weighted by the neutrons."""
    chains, independent = solve_library_chains(libraries)
    jeff_decays = read_decay_schemes(["JEFF-4.0"]).states
    default, jeff = (
        np.array([sum(mode.fraction * mode.neutron_count for mode in decay.modes) for decay in decays])
        for decays in (chains.decays, map(jeff_decays.get, chains.states))
    )
    activity_matrix = chains.build_activity_matrix(Irradiation.build_constant(450))
    neutrons = default * (activity_matrix @ np.mean(list(independent.values()), axis=0))
    is_stated = np.array([any(m.neutron_count * m.fraction_sigma for m in d.modes) for d in chains.decays])
    for name, mask in {"with": is_stated, "without": ~is_stated}.items():
        mask &= default * jeff > 0
        mean, mean_absolute = (
            difference @ (neutrons / default.clip(1e-300))[mask] / neutrons[mask].sum()
            for difference in ((jeff - default)[mask], abs(jeff - default)[mask])
        )
        print(f"Neutron emission {name} stated errors: mean {mean:+.3f}, mean absolute {mean_absolute:.3f}")


def compute_squared_yield_differences(library, other_library):
    """Return the mean squared chain pull, chain charge shift, polarisation, total charge and total mass."""
    masses = np.arange(70, 165)

    def compute_moments(source):
        """Return the mass yields, their errors, the chains' mean charges, and the total charge and mass."""
        independent, charge, mass = (
            source.independent[0],
            get_charge(source.states),
            get_mass_number(source.states),
        )
        mass_yields, sigma = (array[0] for array in source.sum_by_mass(masses))
        mean_charge = (independent * charge) @ (mass[:, None] == masses) / mass_yields.clip(1e-30)
        return mass_yields, sigma, mean_charge, np.array([independent @ charge, independent @ mass])

    mass_yields, sigma, mean_charge, totals = compute_moments(library)
    other_mass_yields, _, other_mean_charge, other_totals = compute_moments(other_library)
    pulls, charge_shift = (
        (other_mass_yields - mass_yields) / sigma.clip(1e-30),
        other_mean_charge - mean_charge,
    )
    weights = mass_yields * (other_mass_yields > 0)
    return [
        np.average(pulls**2, weights=weights),
        np.average(charge_shift**2, weights=weights),
        np.average(charge_shift * np.sign(118 - masses), weights=weights) ** 2,
        *(other_totals - totals) ** 2,
    ]


def print_calibration(data_directory):
    """Print the differences between libraries that set the sizes of the errors."""
    libraries, jendl_tapes = (
        read_libraries([DEFAULT_LIBRARY]),
        sorted(data_directory.glob("yields/evaluated/jendl5_*")),
    )
    print_decay_differences(libraries)
    print_emission_differences(libraries)
    squared_differences = [
        compute_squared_yield_differences(libraries[isotope], other_libraries[isotope])
        for other_libraries in (read_libraries(["JEFF-4.0"]), read_libraries(jendl_tapes))
        for isotope in MAIN_ISOTOPES
    ]
    print(
        "Yields, rms: chains' pulls, a chain's charge, polarisation, total charge, total mass:",
        np.mean(squared_differences, axis=0) ** 0.5,
    )

    default = nuctl.sum_spectra()
    print("IBD yields, χ²/6 from 2 to 8 MeV with nuctl's covariance, and the largest pull from 8 to 12 MeV")
    decay_libraries = "JEFF-4.0", "JENDL-5", "ENDF/B-VIII.0", "JEFF-3.3", "JENDL-4.0"
    variants = {f"{name} decay": {"decay": name} for name in decay_libraries}
    variants |= {f"{name} yields": {"yields": name} for name in (DEFAULT_LIBRARY, "JEFF-4.0")}
    variants["JENDL-5 yields"] = {"yields": jendl_tapes}
    for name, options in variants.items():
        variant = nuctl.sum_spectra(**options)
        chi2 = compute_model_chi2(default, variant.spectra.edges_mev, variant.spectra.value)
        max_pull = abs(compute_tail_pulls(default, variant)).max()
        print(f"  {name:20}", variant.totals.ibd, np.round(chi2, 1), f"{max_pull:.1f}", end=" ")
        print("delayed neutrons %", 100 * variant.totals.delayed_neutrons)


def print_speed():
    """Print the wall time, CPU time and peak memory of the command and of `delayed_spectra`."""
    import measure

    program = "import numpy; from nuctl.summation.delayed import *; delayed_spectra(numpy.arange(2, 8, 0.05))"
    with TemporaryDirectory() as output_directory:
        for arguments in ([], ["--decay", "JENDL-5"], ["--bin-mev", "0.02"]):
            usage = min(
                measure.measure_command(Path(output_directory), "summation", "--force", *arguments)
                for _ in range(3)
            )
            print("nuctl summation", *arguments, f"{usage}, {usage.cpu_s:.1f} s of CPU")
    usage = subprocess.check_output([sys.executable, measure.__file__, sys.executable, "-c", program])
    print("delayed_spectra, from a cold start:", measure.Usage(*map(float, usage.split())))


if __name__ == "__main__":
    np.set_printoptions(precision=3, suppress=True)
    commands = {"speed": print_speed, "calibration": print_calibration, "scores": print_scores}
    commands["isomers"] = lambda data_directory: print(derive_isomer_fractions(data_directory))
    commands[sys.argv[1]](*map(Path, sys.argv[2:]))
