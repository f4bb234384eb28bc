"""Summations that include further targets."""

import json

import numpy as np
import pytest

import nuctl
from nuctl.decomposition.options import ResolvedFitOptions
from nuctl.decomposition.problem_builder import build_problem
from nuctl.nuclear.nuclides import find_target
from nuctl.spectra.flux_model import CELLS_MEV
from nuctl.spectra.flux_models import read_model, resolve_flux_model
from nuctl.spectra.isotopes import EXTRA_ISOTOPES, KNOWN_ISOTOPES, MAIN_ISOTOPES
from nuctl.summation.delayed import delayed_spectra
from nuctl.summation.libraries import read_libraries

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def extended_summation():
    return nuctl.sum_spectra(isotopes=["233U", "Pu240"])


@pytest.fixture(scope="module")
def jeff_summation():
    return nuctl.sum_spectra(isotopes=EXTRA_ISOTOPES, yields="JEFF-3.3", edges_mev=[2, 8])


def test_extra_isotopes_leave_the_main_isotopes_unchanged(extended_summation, default_summation):
    assert extended_summation.isotopes == KNOWN_ISOTOPES
    actual, expected = extended_summation.spectra.select_isotopes(MAIN_ISOTOPES), default_summation.spectra
    np.testing.assert_allclose(actual.value, expected.value, rtol=1e-9)
    normalization = np.outer(expected.sigma, expected.sigma)
    np.testing.assert_allclose(
        actual.covariance / normalization, expected.covariance / normalization, atol=1e-9
    )


def test_pu240_ibd_yield_matches_fujikake(extended_summation, jeff_summation):
    """Fujikake et al., arXiv:2301.13123, assume 4.96 for Pu240, in 1e-43 cm²/fission."""
    default_yield = extended_summation.ibd_yields["Pu240"]
    assert default_yield.value == pytest.approx(4.96, abs=default_yield.sigma)
    assert jeff_summation.ibd_yields["Pu240"].value == pytest.approx(4.96, rel=0.03)


@pytest.mark.parametrize(("isotope", "main_isotope"), [("Pu240", "Pu239"), ("U233", "U235")])
def test_ibd_yield_ratio_matches_conflux_branches_with_jeff_cumulative_yields(
    extended_summation, jeff_summation, comparisons, reference_data, isotope, main_isotope
):
    conflux_yields = comparisons.compute_conflux_ibd_yields(reference_data)
    expected = conflux_yields[isotope] / conflux_yields[main_isotope]
    indices = [KNOWN_ISOTOPES.index(isotope), KNOWN_ISOTOPES.index(main_isotope)]
    assert np.divide(*jeff_summation.totals.ibd[indices]) == pytest.approx(expected, rel=0.03)

    totals = extended_summation.totals
    log_gradient = [1, -1] / totals.ibd[indices]
    relative_sigma = np.sqrt(log_gradient @ totals.ibd_covariance[np.ix_(indices, indices)] @ log_gradient)
    assert np.divide(*totals.ibd[indices]) == pytest.approx(expected, rel=2 * relative_sigma)


def test_equilibrium_beta_decays_match_the_library_cumulative_yields(decay_chains):
    """The library's cumulative yields (MT459) are independent of nuctl's chain solver."""
    tapes = ["ENDF/B-VIII.1"]
    summation = nuctl.sum_spectra(
        isotopes=EXTRA_ISOTOPES, yields=tapes, irradiation_days=1000 * 365.25, edges_mev=[2, 8]
    )
    beta_fractions = {
        state: sum(mode.fraction for mode in decay.modes if mode.is_beta)
        for state, decay in decay_chains.schemes.states.items()
        if 0 < decay.half_life_s < 1000 * 365.25 * 86400
    }
    libraries = read_libraries(tapes, KNOWN_ISOTOPES).values()
    expected = [
        library.cumulative[0] @ [beta_fractions.get(state, 0) for state in library.states]
        for library in libraries
    ]
    assert summation.totals.particles == pytest.approx(expected, rel=0.005)


def test_pu240_defaults_to_fast_neutrons_and_u233_to_thermal(extended_summation):
    assert extended_summation.totals.neutron_energy_mev[4:] == pytest.approx([1.9, 2.53e-8], rel=0.01)
    fast_summation = nuctl.sum_spectra(isotopes="Pu240", neutron_spectrum={"Pu240": "fast"}, edges_mev=[2, 8])
    assert fast_summation.totals.ibd[4] == pytest.approx(extended_summation.totals.ibd[4], rel=1e-4)


def test_posterior_adds_its_target_to_the_isotope_axis(extended_summation, build_untrained_posterior):
    summation = nuctl.sum_spectra(build_untrained_posterior("Pu240"), edges_mev=[2, 8])
    assert summation.isotopes == (*MAIN_ISOTOPES, "Pu240")
    assert summation.totals.yield_sources[4] == "a posterior"
    assert summation.totals.neutron_energy_mev[4] == pytest.approx(1.9, rel=0.01)
    assert summation.totals.ibd[4] == pytest.approx(extended_summation.totals.ibd[4], rel=0.2)
    assert len(summation.build_figures()["budget"].axes) == 5


def test_save_and_load_preserve_the_isotope_axis(extended_summation, default_summation, tmp_path):
    loaded = nuctl.load(extended_summation.save(tmp_path / "summation.h5"))
    assert loaded.to_json_dict() == extended_summation.to_json_dict()
    assert loaded.format_tables() == extended_summation.format_tables()
    assert loaded.leading("U233") != loaded.leading("U235")
    assert loaded.ibd_spectra()["U233"].integral == pytest.approx(loaded.ibd_yields["U233"], rel=1e-3)
    with pytest.raises(nuctl.InputError, match=r"must be one of U235, U238, Pu239, Pu241$"):
        default_summation.leading("U233")


def test_delayed_spectra_match_the_summed_emission_after_cooling():
    edges_mev = np.arange(2, 3.01, 0.025)
    spent_fuel = nuctl.sum_spectra(isotopes=EXTRA_ISOTOPES, cooling_days=1, edges_mev=edges_mev)
    rates, spectra = delayed_spectra(edges_mev[1:] - 0.0125, isotopes=KNOWN_ISOTOPES)
    actual, expected = -np.expm1(-450 * rates) * np.exp(-rates) @ spectra, spent_fuel.spectra.value
    assert (abs(actual - expected).max(axis=1) < 0.01 * expected.max(axis=1)).all()


def test_targets_from_thorium_to_fermium_have_consistent_delayed_neutrons():
    targets = [
        "Th227",
        "Th232",
        "Pa231",
        "U232",
        "U237",
        "Np237",
        "Am241",
        "Am242",
        "Cm248",
        "Cf251",
        "Fm255",
    ]
    summation = nuctl.sum_spectra(isotopes=targets, irradiation_days=np.inf, edges_mev=[2, 8])
    totals, neutrons = summation.totals, summation.delayed_neutrons
    assert summation.isotopes == (*MAIN_ISOTOPES, *targets)
    assert "isomer" in totals.yield_sources[summation.isotopes.index("Am242")]
    is_thermal = totals.neutron_energy_mev[4:] < 1e-6
    assert np.array(targets)[is_thermal].tolist() == ["Th227", "U232", "Am242", "Cf251", "Fm255"]
    assert np.isnan(neutrons.evaluated_total[4:]).all()
    assert neutrons.total == pytest.approx(totals.delayed_neutrons, rel=1e-6)
    assert neutrons.total_sigma == pytest.approx(totals.delayed_neutron_sigma, rel=1e-3)
    # Delayed neutrons rise with the neutron excess of the compound nucleus (Tuttle's systematics).
    excess = [
        (t.mass + 1 - 3 * t.charge) * (t.mass + 1) / t.charge for t in map(find_target, summation.isotopes)
    ]
    assert np.corrcoef(excess, np.log(neutrons.total))[0, 1] > 0.85
    for groups, tolerance in ((summation.six_groups, 0.02), (summation.eight_groups, 0.06)):
        rate_per_s = np.log(2) / groups.half_life_s[..., None]
        fitted = (groups.abundance[..., None] * rate_per_s * np.exp(-rate_per_s * neutrons.time_s)).sum(
            axis=1
        )
        assert fitted * neutrons.total[:, None] == pytest.approx(neutrons.rate_per_s, rel=tolerance)


def test_another_target_is_stored_but_left_out_of_a_fit(
    default_summation, build_untrained_posterior, tmp_path
):
    path = nuctl.sum_spectra(build_untrained_posterior("Th232")).save(tmp_path / "summation.h5")
    summation = nuctl.load(path)
    assert summation.ibd_spectra()["232Th"].integral == pytest.approx(summation.ibd_yields["Th232"], rel=1e-3)
    assert (
        json.loads(json.dumps(summation.to_json_dict(), allow_nan=False))["neutrons"]["evaluated_total"][4]
        is None
    )
    assert read_model(path)(CELLS_MEV) == pytest.approx(
        resolve_flux_model(default_summation)(CELLS_MEV), rel=1e-4
    )
    dataset = nuctl.simulate(nuctl.Experiment(sampling={"samples": 10}), noiseless=True)
    actual, expected = (
        build_problem([dataset], ResolvedFitOptions(), priors=source.ibd_spectra()).priors.value
        for source in (summation, default_summation)
    )
    assert actual == pytest.approx(expected, rel=1e-4)
