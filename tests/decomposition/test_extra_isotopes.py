"""Fits whose isotope axis includes Pu240 and U233."""

import numpy as np
import pytest

import nuctl
from nuctl import api
from nuctl.decomposition.options import ResolvedFitOptions
from nuctl.decomposition.problem_builder import build_problem
from nuctl.decomposition.run import Run
from nuctl.decomposition.storage import read_run, write_run
from nuctl.spectra.isotopes import KNOWN_ISOTOPES, MAIN_ISOTOPES

SMALL_EXPERIMENT = {"sampling": {"samples": 40, "sample_days": 28}, "binning": {"bins": 4}}
FUEL_TABLE = """days,f235,f238,f239,f241,f240,f233
0,0.60,0.07,0.17,0.03,0.03,0.10
250,0.46,0.08,0.25,0.05,0.04,0.12
520,0.36,0.08,0.29,0.09,0.05,0.13
"""
PU240 = KNOWN_ISOTOPES.index("Pu240")


@pytest.fixture(scope="module")
def simulate_mixed_fuel(tmp_path_factory):
    """Return a function that simulates a reactor with all six isotopes, with `sections` replaced."""
    fuel_path = tmp_path_factory.mktemp("fuel") / "fuel.csv"
    fuel_path.write_text(FUEL_TABLE)

    def simulate(*, noiseless=False, samples=None, **sections):
        experiment = nuctl.Experiment(**SMALL_EXPERIMENT | sections, reactors=[{"fuel_table": fuel_path}])
        return nuctl.simulate(experiment, seed=1, noiseless=noiseless, samples=samples)

    return simulate


def get_relative_prior_errors(problem, isotope_index):
    return problem.priors.sigma[isotope_index] / problem.reference.spectra[isotope_index]


@pytest.mark.parametrize("method", ["chi2", "mcmc", pytest.param("cnn", marks=pytest.mark.slow)])
def test_each_method_recovers_six_spectra(simulate_mixed_fuel, method):
    dataset = simulate_mixed_fuel(noiseless=True, truth={"scale": [0.93, 1, 1.04, 1]})
    bands = nuctl.decompose(dataset, method=method, toys=2000 if method == "mcmc" else 64)
    spectra = bands.spectra
    assert spectra.isotopes == KNOWN_ISOTOPES
    assert bands.quality.failed == 0
    largest_pull = abs((spectra.value - dataset.truth.spectra) / spectra.sigma).max()
    assert largest_pull < (0.15 if method == "mcmc" else 0.01)


def test_sigma_of_six_isotopes_matches_scatter_of_toys(simulate_mixed_fuel):
    run = Run.from_problem(build_problem([simulate_mixed_fuel()], ResolvedFitOptions(method="chi2")))
    scatter = run.compute_toys(range(4000)).parameters.std(axis=0)
    assert scatter == pytest.approx(np.sqrt(np.diag(run.fit.linear_covariance)), rel=4 / np.sqrt(8000))


def test_table_fit_with_pu240_matches_generalized_least_squares():
    f239 = np.linspace(0.25, 0.45, 9)
    fractions = np.column_stack([0.85 - 1.2 * f239, np.full(9, 0.08), f239, np.full(9, 0.07), 0.2 * f239])
    yields = fractions @ [6.1, 10.0, 4.2, 6.0, 5.5]
    columns = dict(zip(("f235", "f238", "f239", "f241", "f240"), fractions.T, strict=True))
    dataset = nuctl.import_table(columns | {"yield": yields}, covariances=[1e-4 * np.eye(9)])
    fitted = nuctl.decompose(dataset, method="chi2", toys=8).yields

    model_yields = dataset.reference.spectra @ np.diff(dataset.reference.edges_mev)
    prior_weights = np.array([0, 1, 0, 1, 1]) / (0.1 * model_yields) ** 2
    covariance = np.linalg.inv(fractions.T @ fractions / 1e-4 + np.diag(prior_weights))
    expected = covariance @ (fractions.T @ yields / 1e-4 + prior_weights * model_yields)
    assert fitted.value == pytest.approx(expected, rel=1e-4)
    assert fitted.sigma == pytest.approx(np.sqrt(np.diag(covariance)), rel=1e-3)


def test_configured_prior_replaces_only_that_isotopes_default(simulate_mixed_fuel):
    config = nuctl.Experiment(priors={"Pu240": {"shape_uncertainty": 0.3, "rate_uncertainty": 0.4}})
    problem = build_problem([simulate_mixed_fuel()], ResolvedFitOptions(), config)
    assert get_relative_prior_errors(problem, PU240) == pytest.approx(0.5)
    assert get_relative_prior_errors(problem, PU240 + 1) == pytest.approx(np.hypot(0.1, 0.1))


def test_prior_for_absent_isotope_is_rejected():
    dataset = nuctl.simulate(nuctl.Experiment(**SMALL_EXPERIMENT))
    with pytest.raises(nuctl.InputError, match=r"priors\.Pu240 is set, but the fuel has no Pu240"):
        build_problem([dataset], ResolvedFitOptions(), nuctl.Experiment(priors={"Pu240": {}}))


def test_prior_spectra_are_converted_to_the_axis_of_the_data(simulate_mixed_fuel):
    main_dataset, mixed_dataset = nuctl.simulate(nuctl.Experiment(**SMALL_EXPERIMENT)), simulate_mixed_fuel()
    problem = build_problem([mixed_dataset], ResolvedFitOptions(), priors=main_dataset.reference.model)
    assert problem.priors.has_variance.all()
    assert get_relative_prior_errors(problem, PU240) == pytest.approx(np.hypot(0.1, 0.1))
    problem = build_problem([main_dataset], ResolvedFitOptions(), priors=mixed_dataset.reference.model)
    assert problem.priors.isotopes == MAIN_ISOTOPES


@pytest.mark.parametrize("bin_count", [4, 5], ids=["same bins", "different bins"])
def test_joint_run_uses_union_of_isotopes_and_round_trips(simulate_mixed_fuel, tmp_path, bin_count):
    prior = {"shape_uncertainty": 0.3, "rate_uncertainty": 0.4}
    datasets = [
        nuctl.simulate(nuctl.Experiment(**SMALL_EXPERIMENT)),
        simulate_mixed_fuel(binning={"bins": bin_count}, priors={"Pu240": prior}),
    ]
    run = Run.from_problem(build_problem(datasets, ResolvedFitOptions(method="chi2")))
    assert get_relative_prior_errors(run.problem, PU240) == pytest.approx(0.5)
    assert run.fit.p_asymptotic > 0.001
    write_run(run, tmp_path / "run.h5")
    restored = read_run(tmp_path)
    assert restored.problem.isotopes == KNOWN_ISOTOPES
    assert np.array_equal(restored.compute_toys(range(3)).parameters, run.compute_toys(range(3)).parameters)


def test_update_keeps_extra_isotopes_and_cannot_add_them(simulate_mixed_fuel, tmp_path):
    options = {"method": "chi2", "toys": 2}
    first_path = simulate_mixed_fuel(samples=range(20)).save(tmp_path / "first.h5")
    second_path = simulate_mixed_fuel(samples=range(20, 40)).save(tmp_path / "second.h5")
    first_run = api.decompose(first_path, tmp_path / "first", **options)
    updated = read_run(api.decompose(second_path, tmp_path / "updated", update=first_run, **options))
    combined = Run.from_problem(build_problem([simulate_mixed_fuel()], ResolvedFitOptions(method="chi2")))
    errors = np.sqrt(np.diag(combined.fit.covariance))[:24]
    assert abs((updated.fit.minimum[:24] - combined.fit.minimum[:24]) / errors).max() < 0.05

    main_path = api.simulate(nuctl.Experiment(**SMALL_EXPERIMENT), tmp_path / "main.h5", samples=range(20))
    main_run = api.decompose(main_path, tmp_path / "main", **options)
    with pytest.raises(nuctl.InputError, match="its fuel has Pu240, which the run lacks"):
        api.decompose(second_path, tmp_path / "rejected", update=main_run, **options)
