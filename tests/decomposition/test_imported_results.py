"""Results and published posteriors as the data of a later fit."""

from dataclasses import replace

import numpy as np
import pytest

import nuctl
from nuctl import InputError, api
from nuctl.spectra.flux_models import build_huber_mueller_model
from nuctl.spectra.folding import Folding

EDGES = np.array([2, 3, 4, 5, 6, 8.0])
MODEL = build_huber_mueller_model().compute_binned_spectra(Folding.build_ideal(EDGES)).value
BINS = {"e_low_mev": EDGES[:-1], "e_high_mev": EDGES[1:]}
MEAN_FUEL = np.array([0.564, 0.076, 0.304, 0.056])
FUEL_SLOPES = np.array([-1.292, 0.016, 1, 0.276])
SMALL_EXPERIMENT = ["binning.bins=6", "sampling.samples=73"]
RESPONSE = ["response.wall_losses='none'", "binning.edges_mev=[1, 2, 3, 4, 5, 6, 7.5]", "sampling.samples=73"]


def fit_datasets(datasets, **keywords):
    return nuctl.decompose(datasets, method="chi2", toys=8, **keywords)


def build_evolution_table(seed):
    """Return five fuel groups in the bins `EDGES`, with errors of 0.3% and a common error of 1.5%."""
    fractions = MEAN_FUEL + np.linspace(-0.06, 0.06, 5)[:, None] * FUEL_SLOPES
    yields = (fractions @ MODEL * np.diff(EDGES)).ravel() * 0.95
    covariance = np.diag((0.003 * yields) ** 2) + 0.015**2 * np.outer(yields, yields)
    columns = dict(zip(("f235", "f238", "f239", "f241"), fractions.repeat(5, axis=0).T, strict=True))
    columns |= {name: np.tile(edges, 5) for name, edges in BINS.items()}
    measured = np.random.default_rng(seed).multivariate_normal(yields, covariance)
    return nuctl.import_table(columns | {"yield": measured}, covariances=covariance)


def import_publication(bands):
    """Import 235U, 239Pu and the total of `bands`, as an experiment publishes them."""
    matrix = np.kron([[1, 0, 0, 0], [0, 0, 1, 0], MEAN_FUEL], np.eye(5))
    values = (matrix @ bands.spectra.value.ravel()).reshape(3, -1)
    return nuctl.import_spectra(
        BINS | dict(zip(("U235", "Pu239", "total"), values, strict=True)),
        covariances=matrix @ bands.spectra.covariance @ matrix.T,
        fuel=MEAN_FUEL,
    )


def assert_same_spectra(bands, expected, tolerance):
    """Assert that the values and the covariance agree within `tolerance`, in units of the errors."""
    sigma = expected.spectra.sigma.ravel()
    assert abs((bands.spectra.value - expected.spectra.value).ravel() / sigma).max() < tolerance
    difference = bands.spectra.covariance - expected.spectra.covariance
    assert abs(difference / np.outer(sigma, sigma)).max() < tolerance


def test_joint_fit_of_two_results_equals_that_of_their_data():
    tables = [build_evolution_table(seed) for seed in (1, 2)]
    posteriors, expected = (
        [nuctl.import_spectra(fit_datasets(table)) for table in tables],
        fit_datasets(tables),
    )
    assert_same_spectra(fit_datasets(posteriors), expected, 0.01)
    assert_same_spectra(fit_datasets([tables[0], posteriors[1]]), expected, 0.01)


def test_joint_fit_of_two_publications_counts_their_priors_once():
    tables = [build_evolution_table(seed) for seed in (1, 2)]
    bands = fit_datasets([import_publication(fit_datasets(table)) for table in tables])
    expected = fit_datasets(tables)
    assert bands.spectra.value == pytest.approx(expected.spectra.value, rel=1e-3)
    # Counted twice, the priors would make the error of 239Pu 25% too small.
    assert bands.spectra.sigma == pytest.approx(expected.spectra.sigma, rel=0.005)
    assert bands.yields.sigma[[0, 2]] == pytest.approx(expected.yields.sigma[[0, 2]], rel=0.005)


def test_configured_priors_replace_those_of_a_posterior():
    table = build_evolution_table(1)
    config = nuctl.Experiment(priors={"U238": {"rate_uncertainty": 0.3}, "Pu241": {"rate_uncertainty": 0.02}})
    bands, expected = fit_datasets(table), fit_datasets(table, config=config)
    assert_same_spectra(fit_datasets(nuctl.import_spectra(bands), config=config), expected, 0.01)
    # Three spectra do not show all of the priors, so the rest is approximate.
    from_publication = fit_datasets(import_publication(bands), config=config)
    assert from_publication.spectra.sigma == pytest.approx(expected.spectra.sigma, rel=0.05)


def build_result(kind):
    """Return a result of each kind that nuctl produces."""
    research_reactor = [*SMALL_EXPERIMENT, "reactors.fuel='heu'"]
    match kind:
        case "neutrino energy":
            return fit_datasets(
                nuctl.simulate(changes=[*SMALL_EXPERIMENT, "corrections.non_equilibrium=true"])
            )
        case "prompt energy":
            return fit_datasets(nuctl.simulate(changes=RESPONSE))
        case "unfolded":
            return fit_datasets(nuctl.simulate(changes=RESPONSE), unfold=True)
        case "joint":
            return fit_datasets([nuctl.simulate(changes=RESPONSE), build_evolution_table(1)])
        case "research reactor":
            return fit_datasets(nuctl.simulate(changes=research_reactor))
        case "total only":
            total = MEAN_FUEL @ MODEL * 0.95
            columns = BINS | {"total": total, "total_error": 0.02 * total}
            return fit_datasets(nuctl.import_spectra(columns, fuel=MEAN_FUEL))
        case "own priors":
            config = nuctl.Experiment(priors={"U238": {"rate_uncertainty": 0.5}, "Pu239": {}})
            return fit_datasets(build_evolution_table(1), config=config)
        case "one bin":
            columns = {
                "f235": [0.63, 0.57, 0.51],
                "f238": [0.075, 0.076, 0.077],
                "f239": [0.253, 0.299, 0.345],
            }
            columns |= {"f241": [0.042, 0.055, 0.068], "yield": [5.99, 5.9, 5.81]}
            return fit_datasets(nuctl.import_table(columns, covariances=1e-4 * np.eye(3) + 0.01))
    raise ValueError(kind)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        "neutrino energy",
        "prompt energy",
        "unfolded",
        "joint",
        "research reactor",
        "total only",
        "own priors",
        "one bin",
    ],
)
def test_export_and_import_change_no_result(kind, tmp_path):
    original = build_result(kind)
    bands_path = original.save(tmp_path / "bands.h5")
    paths = {path.name: path for path in api.export(bands_path, tmp_path / "export")}
    from_tables = nuctl.import_spectra(
        paths["spectra.csv"],
        covariances=paths["covariance.csv"],
        smearing=paths.get("smearing.csv"),
        experiment=paths["experiment.toml"],
    )
    from_file = nuctl.load(api.import_spectra(bands_path, tmp_path / "dataset.h5"))
    for dataset in (from_tables, from_file):
        bands = fit_datasets(dataset)
        assert_same_spectra(bands, original, 1e-6)
        assert (bands.energy_label, bands.is_total_only) == (original.energy_label, original.is_total_only)
        assert bands.reference.spectra == pytest.approx(original.reference.spectra, rel=1e-4)
        if original.smearing is not None:
            assert bands.smearing == pytest.approx(original.smearing, abs=1e-9)
        analysis = nuctl.analyse(bands)
        for name, spectrum in nuctl.analyse(original).items():
            assert analysis[name].integral == pytest.approx(spectrum.integral, rel=1e-6)


def test_options_that_bands_define_are_rejected():
    with pytest.raises(InputError, match="omit `fuel`"):
        nuctl.import_spectra(build_result("one bin"), fuel=MEAN_FUEL)


@pytest.fixture(scope="module")
def isotopes_without_total():
    columns = {"U235": MODEL[0], "U235_err": 0.02 * MODEL[0], "Pu239": MODEL[2], "Pu239_err": 0.05 * MODEL[2]}
    return nuctl.import_spectra(BINS | columns)


def test_isotopes_without_a_total_are_reported(isotopes_without_total):
    assert "include no total" in str(isotopes_without_total)
    assert "include no total" in " ".join(str(nuctl.analyse(fit_datasets(isotopes_without_total))).split())


def test_dataset_of_an_earlier_release_gives_no_total(isotopes_without_total):
    settings = {key: value for key, value in isotopes_without_total.settings.items() if key != "lacks_total"}
    bands = fit_datasets([build_evolution_table(1), replace(isotopes_without_total, settings=settings)])
    analysis = nuctl.analyse(bands)
    assert not analysis.spectra
    assert list(analysis.comparisons["the flux model"]) == ["U235", "Pu239"]
    assert "import the spectra again" in analysis.to_json_dict()["note"]
    assert analysis.plot().axes
    for compute in (
        lambda: nuctl.analyse(bands, fuel=MEAN_FUEL),
        lambda: nuctl.predict(bands),
        lambda: nuctl.import_spectra(bands),
        lambda: bands.total,
    ):
        with pytest.raises(InputError, match="import the spectra again with `fuel`"):
            compute()
