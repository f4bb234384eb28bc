from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import nuctl
from nuctl.decomposition.options import ResolvedFitOptions
from nuctl.decomposition.problem_builder import build_problem
from nuctl.nuclear.decay_schemes import DecaySchemes, read_decay_schemes
from nuctl.nuclear.neutron_spectra import build_monoenergetic_spectrum
from nuctl.nuclear.nuclides import get_charge, get_mass_number
from nuctl.spectra.flux_model import CELLS_MEV
from nuctl.spectra.flux_models import read_model, resolve_flux_model
from nuctl.spectra.ibd import compute_cross_section
from nuctl.spectra.isotopes import MAIN_ISOTOPES
from nuctl.summation.beta import BetaBranches
from nuctl.summation.calculation import compute_summation
from nuctl.summation.chains import solve_chains
from nuctl.summation.feeding import BetaFeeding
from nuctl.summation.irradiation import Irradiation
from nuctl.summation.uncertainty import BRANCHINGS, ENDPOINTS, compute_spectra_and_deviations
from nuctl.summation.yields import TOTAL_CHARGE_SIGMA, TOTAL_MASS_SIGMA, LibraryYields, SampledYields

MIN_P_VALUE = 0.01
BR88, KR87, KR88, RB87 = 350880, 360870, 360880, 370870


def test_ibd_yields_match_estienne_fallot(default_summation, comparisons, reference_data):
    edges_mev, spectra = comparisons.read_published_models(reference_data)["Estienne-Fallot"]
    expected = spectra @ (compute_cross_section((edges_mev[1:] + edges_mev[:-1]) / 2) * np.diff(edges_mev))
    assert default_summation.totals.ibd[[0, 2]] == pytest.approx(expected[[0, 2]], rel=0.03)
    assert 0.04 < 1 / default_summation.ibd_yields["U235"].significance < 0.06


@pytest.mark.slow
def test_spectra_are_compatible_with_measurements_and_other_summations(
    default_summation, comparisons, reference_data
):
    dayabay_chi2 = comparisons.compute_dayabay_chi2(default_summation, reference_data)
    assert dayabay_chi2["U235"][0] < 43
    assert max(total_chi2 for _, total_chi2 in dayabay_chi2.values()) < stats.chi2.isf(MIN_P_VALUE, 25)
    assert comparisons.compute_haag_chi2(default_summation, reference_data) < stats.chi2.isf(MIN_P_VALUE, 19)
    models = comparisons.read_published_models(reference_data)
    for name in ("Estienne-Fallot", "BESTIOLE"):
        assert max(comparisons.compute_model_chi2(default_summation, *models[name])) < stats.chi2.isf(
            MIN_P_VALUE, 6
        )


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"decay": "jeff-4.0"}, {"decay": "JENDL-5"}, {"yields": "JEFF 3.3"}])
def test_covariance_covers_other_libraries(default_summation, comparisons, options):
    edges_mev, totals = np.arange(2.0, 13), default_summation.totals
    variant = nuctl.sum_spectra(edges_mev=edges_mev, **options)
    pulls = (variant.totals.ibd - totals.ibd) / np.sqrt(np.diag(totals.ibd_covariance))
    assert 0.1 < abs(pulls).max() < 2
    chi2 = sum(comparisons.compute_model_chi2(default_summation, edges_mev, variant.spectra.value))
    assert chi2 < stats.chi2.isf(MIN_P_VALUE, 24)
    assert abs(comparisons.compute_tail_pulls(default_summation, variant)).max() < 2.5


def test_ground_state_deviation_preserves_intensity_and_mean_energy(decay_chains):
    edges_mev = np.arange(0, 12, 0.02)
    feeding = BetaFeeding([decay_chains.schemes.states[350900]])  # Br-90 lists no branch to the ground state
    spectra, deviations = compute_spectra_and_deviations(feeding, "electron", edges_mev)
    spectrum, change, in_tail = spectra[0], deviations[-1].rows[0], edges_mev[1:] > 9
    assert change.sum() == pytest.approx(0, abs=1e-5)
    assert abs(change @ edges_mev[1:]) < 0.005 * spectrum @ edges_mev[1:]
    assert change[in_tail].sum() > 10 * spectrum[in_tail].sum()


@pytest.mark.slow
def test_u238_defaults_to_the_fast_spectrum(default_summation, build_untrained_posterior):
    def compute_ibd_and_energy(*posteriors, **options):
        totals = nuctl.sum_spectra(*posteriors, edges_mev=[2, 8], **options).totals
        return totals.ibd[1], totals.neutron_energy_mev[1]

    default_ibd, fast = default_summation.totals.ibd[1], {"U238": "fast"}
    assert compute_ibd_and_energy(neutron_spectrum=fast) == pytest.approx((default_ibd, 2.4), rel=2e-3)
    assert compute_ibd_and_energy(neutron_spectrum={"U238": "fission"})[0] == pytest.approx(
        default_ibd, rel=0.02
    )
    posterior = build_untrained_posterior("U238")
    assert compute_ibd_and_energy(posterior) == compute_ibd_and_energy(posterior, neutron_spectrum=fast)


def test_summation_file_is_readable_as_a_flux_model(default_summation, posterior_path, tmp_path):
    actual = read_model(default_summation.save(tmp_path / "summation.h5"))
    expected = resolve_flux_model(default_summation)
    assert np.array_equal(actual(CELLS_MEV), expected(CELLS_MEV))
    assert np.array_equal(actual.relative_covariance, expected.relative_covariance)
    electron_totals = replace(default_summation.totals, cross_section=None)
    electron_path = replace(default_summation, totals=electron_totals).save(tmp_path / "e.h5")
    for path, message in (
        (electron_path, "e.h5: .* spectra of electrons"),
        (posterior_path, "needs a summation"),
    ):
        with pytest.raises(nuctl.InputError, match=message):
            read_model(path)


def test_covariance_is_positive_semidefinite_and_consistent_with_the_budget(default_summation):
    covariance, sigma = default_summation.spectra.covariance, default_summation.spectra.sigma
    assert np.linalg.norm(default_summation.budget, axis=0) == pytest.approx(sigma)
    assert (default_summation.budget[..., 40:160] > 0).all()
    correlation = covariance / np.outer(sigma, sigma)
    assert np.linalg.eigvalsh(correlation).min() > -1e-9
    assert correlation[80, 2 * 240 + 80] > 0.5  # U235 and Pu239 share their decay data
    for isotope, ibd_yield in default_summation.ibd_yields.items():
        assert default_summation.ibd_spectra()[isotope].integral == pytest.approx(ibd_yield, rel=1e-3)


@pytest.mark.slow
def test_totals_are_independent_of_the_binning(default_summation):
    coarse, expected = nuctl.sum_spectra(edges_mev=[0, 2, 4.013, 12]), default_summation.totals
    assert coarse.totals.ibd == pytest.approx(expected.ibd, rel=1e-5)
    assert coarse.totals.ibd_covariance == pytest.approx(expected.ibd_covariance, rel=1e-3)
    assert coarse["U235"].integral.value == pytest.approx(expected.particles[0], rel=1e-5)
    assert coarse.ibd_spectra()["U235"].integral.value == pytest.approx(expected.ibd[0], rel=1e-4)


def test_branching_errors_match_monte_carlo_propagation():
    """Br-88 alone, with errors on its intensities and then on its delayed-neutron branching."""
    states, edges_mev, rng = read_decay_schemes().states, np.arange(1.0, 8), np.random.default_rng(0)
    lines = states[BR88].lines * [1, 1, 1, 0, 1]
    lines[:, 3] = 0.1 * lines[:, 2]
    uncertain_decay, exact_modes_decay = (
        states[BR88]._replace(
            lines=lines, modes=[mode._replace(fraction_sigma=sigma) for mode in states[BR88].modes], beta_ev=0
        )
        for sigma in (0.02, 1e-9)
    )
    stable_daughters = {state: states[state]._replace(modes=[]) for state in (KR87, KR88, RB87)}

    def compute_branching_error(decay, radioactive_daughters):
        yields = dict.fromkeys(MAIN_ISOTOPES, SampledYields("", 0, np.array([BR88]), np.ones((2, 1))))
        daughters = stable_daughters | {state: states[state] for state in radioactive_daughters}
        schemes, irradiation = DecaySchemes("", {BR88: decay} | daughters), Irradiation.build_constant(10)
        summation = compute_summation(yields, schemes, irradiation=irradiation, edges_mev=edges_mev)
        return summation.budget[summation.sources.index(BRANCHINGS), 0]

    changes = rng.normal(0, lines[:, 3], (400, len(lines)))
    changes -= changes.sum(axis=1, keepdims=True) * lines[:, 3] ** 2 / (lines[:, 3] ** 2).sum()
    toy_decays = [
        uncertain_decay._replace(lines=lines + np.outer(change, [0, 0, 1, 0, 0])) for change in changes
    ]
    toy_sigma = BetaFeeding(toy_decays).compute_spectra("antineutrino", edges_mev).std(axis=0)
    assert compute_branching_error(exact_modes_decay, []) == pytest.approx(toy_sigma, rel=0.12)

    # Neutron emission leads to Kr-87. The other daughter, Kr-88, is treated as stable.
    kr87_spectrum = BetaFeeding([states[KR87]]).compute_spectra("antineutrino", edges_mev)[0]
    added_variance = (
        compute_branching_error(uncertain_decay, [KR87]) ** 2
        - compute_branching_error(exact_modes_decay, [KR87]) ** 2
    )
    assert np.sqrt(added_variance[:3]) == pytest.approx(0.02 * kr87_spectrum[:3], rel=1e-3)


def test_q_value_error_matches_a_shift_of_all_endpoints(decay_chains):
    """Rb-92, with an error of 100 keV on Q. nuctl approximates the shift by an energy scale."""
    decay, edges_mev, shift_ev = decay_chains.schemes.states[370920], np.arange(9.0), 1e5
    modes = [mode._replace(q_sigma_ev=shift_ev) for mode in decay.modes]
    _, deviations = compute_spectra_and_deviations(
        BetaFeeding([decay._replace(modes=modes)]), "antineutrino", edges_mev
    )
    (endpoint_error,) = next(deviation.rows for deviation in deviations if deviation.source == ENDPOINTS)
    endpoint_ev, intensity = decay.lines[:, 0], decay.lines[:, 2]
    lower, upper = (
        intensity
        @ BetaBranches(38, 92, (endpoint_ev + sign * shift_ev) / 1e6).integrate_bins(
            "antineutrino", edges_mev
        )
        for sign in (-1, 1)
    )
    expected = (upper - lower) / 2
    assert np.linalg.norm(endpoint_error - expected) < 0.25 * np.linalg.norm(expected)


def test_library_yield_covariance_conserves_fragment_count_charge_and_mass(yield_libraries):
    yields = LibraryYields(yield_libraries["U235"], "U235", build_monoenergetic_spectrum())
    response = np.column_stack(
        [np.ones(len(yields.states)), get_charge(yields.states), get_mass_number(yields.states)]
    )
    count_sigma, charge_sigma, mass_sigma = np.linalg.norm(yields.compute_covariance_factor(response), axis=0)
    assert count_sigma < 1e-9
    assert 0 < charge_sigma < TOTAL_CHARGE_SIGMA
    assert 0 < mass_sigma < TOTAL_MASS_SIGMA


@pytest.mark.slow
def test_scan_has_the_mean_and_standard_deviation_of_the_posterior_draws(posterior_path, default_summation):
    edges_mev, posterior = np.arange(2.0, 9), nuctl.load(posterior_path)
    two_line_spectrum = {"e_low_MeV": [0, 14 - 1e-9], "e_high_MeV": [1e-9, 14], "fissions": [3, 1]}
    summation = nuctl.sum_spectra(
        posterior, scan_mev=[0, 14], edges_mev=edges_mev, neutron_spectrum={"U235": two_line_spectrum}
    )
    prediction = posterior.predict([0, 14])
    states, matrix = prediction.kind_matrices["independent"]
    chains = solve_chains(read_decay_schemes(), states)
    per_decay = BetaFeeding(chains.decays).compute_spectra("antineutrino", edges_mev)
    response = chains.build_activity_matrix(Irradiation.build_constant(450)) @ chains.build_selection_matrix(
        states
    )
    draws = [prediction.draws(matrix, index).T @ response.T @ per_decay for index in (0, 1)]
    scan = summation.scan
    assert scan.value == pytest.approx(np.mean(draws, axis=1), rel=1e-3)
    assert scan.sigma == pytest.approx(np.std(draws, axis=1, ddof=1), rel=1e-2)
    assert scan.ibd[1] < 0.9 * scan.ibd[0]
    assert summation.totals.ibd[0] == pytest.approx(scan.ibd @ [0.75, 0.25])
    mixture_sigma = np.std(0.75 * draws[0] + 0.25 * draws[1], axis=0, ddof=1)
    assert summation.budget[0, 0] == pytest.approx(mixture_sigma, rel=1e-2)
    assert summation.totals.ibd[1:] == pytest.approx(default_summation.totals.ibd[1:], rel=1e-4)


@pytest.mark.slow
def test_electron_spectra_have_the_same_integral_lower_energy_and_no_ibd_yield(default_summation):
    electrons, antineutrinos = nuctl.sum_spectra(particle="electron"), default_summation
    assert electrons["U235"].integral.value == pytest.approx(antineutrinos["U235"].integral.value, rel=1e-5)
    ratios = electrons.spectra.value[:, 40:140].sum(axis=1) / antineutrinos.spectra.value[:, 40:140].sum(
        axis=1
    )
    assert (ratios < 0.8).all()
    assert "ibd" not in electrons.build_figures()
    with pytest.raises(nuctl.InputError, match="electrons"):
        electrons.ibd_spectra()


def test_save_and_load_round_trip_and_require_all_settings(default_summation, tmp_path):
    loaded = nuctl.load(default_summation.save(tmp_path / "summation.h5"))
    assert loaded.format_tables() == default_summation.format_tables()
    assert loaded.to_json_dict() == default_summation.to_json_dict()
    assert np.array_equal(loaded.ibd_spectra().covariance, default_summation.ibd_spectra().covariance)
    assert len(repr(loaded).splitlines()) < 30
    assert loaded.top_contributors.nuclide[0, 6, :2].tolist() == ["Rb-92", "Y-96"]
    incomplete = replace(default_summation, settings={"decay": "", "cooling_days": 0, "irradiation_days": 1})
    with pytest.raises(nuctl.InputError, match="'particle' is missing"):
        nuctl.load(incomplete.save(tmp_path / "incomplete.h5"))


@pytest.mark.slow
@pytest.mark.parametrize("correction", [False, True, "dayabay"])
def test_off_equilibrium_correction_is_not_applied_twice(default_summation, tmp_path, correction):
    path = default_summation.save(tmp_path / "summed.h5")
    settings = {"sampling": {"samples": 73}, "corrections": {"non_equilibrium": correction}}
    summation_settings = {
        "flux_model": {"table": path},
        "truth": {"table": path},
        "priors": {"Pu241": {"spectra": path}},
    }
    dataset = nuctl.load(
        nuctl.simulate(nuctl.Experiment(**settings, **summation_settings)).save(tmp_path / "dataset.h5")
    )
    default_dataset = nuctl.simulate(nuctl.Experiment(**settings), noiseless=True)
    prior_problem = build_problem(
        [default_dataset], ResolvedFitOptions(), priors=default_summation.ibd_spectra()
    )
    model_problem = build_problem(
        [dataset], ResolvedFitOptions(), nuctl.Experiment(flux_model={"table": path})
    )

    expected = nuctl.sum_spectra(
        irradiation_days=1.8 if correction else 450, edges_mev=default_dataset.reference.edges_mev
    )
    for spectra in (
        dataset.reference.spectra,
        dataset.truth.spectra,
        dataset.priors.value,
        model_problem.reference.spectra,
        prior_problem.priors.value,
    ):
        # The effect is 3% in the first bin.
        assert spectra[3] == pytest.approx(expected.ibd_spectra().value[3], rel=2e-3)
