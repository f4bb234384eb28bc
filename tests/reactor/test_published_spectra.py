"""The import of published spectra as datasets."""

import numpy as np
import pandas as pd
import pytest

import nuctl
from nuctl import InputError, Spectra, api
from nuctl.spectra.flux_models import build_huber_mueller_model
from nuctl.spectra.folding import Folding
from nuctl.workflows.common import read_recorded_commands

EDGES = np.array([2, 2.5, 3, 4, 5, 6, 8.0])
MODEL = build_huber_mueller_model().compute_binned_spectra(Folding.build_ideal(EDGES)).value
BINS = {"e_low_mev": EDGES[:-1], "e_high_mev": EDGES[1:]}
DAYABAY_FUEL = [0.564, 0.076, 0.304, 0.056]
PROSPECT = {"isotope": "U235", "subtract": ["pred_al28", "pred_he6", "pred_noneq"]}


def fit_dataset(dataset):
    return nuctl.decompose(dataset, method="chi2", toys=2)


@pytest.fixture(scope="module")
def published_inputs(reference_data):
    dayabay, prospect = reference_data / "reactor/dayabay2025", reference_data / "world/prospect2021"
    return {
        "prompt": {
            "spectra": dayabay / "prompt_spectra.csv",
            "covariances": [dayabay / "prompt_cov_u235_pu239_total.csv"],
            "response": dayabay / "response_matrix.csv",
            "fuel": DAYABAY_FUEL,
        },
        "unfolded": {
            "spectra": dayabay / "unfolded_spectra.csv",
            "covariances": [dayabay / "unfolded_cov.csv"],
            "smearing": dayabay / "unfolded_smearing.csv",
            "fuel": DAYABAY_FUEL,
        },
        "prospect": {
            "spectra": prospect / "spectrum.csv",
            "covariances": [prospect / "cov.csv"],
            "response": prospect / "response_matrix.csv",
            "response_range_mev": (0, 10),
            **PROSPECT,
        },
    }


def test_dayabay_prompt_spectra_reproduce_the_published_values_and_errors(published_inputs):
    inputs = published_inputs["prompt"]
    published, bands = pd.read_csv(inputs["spectra"]), fit_dataset(nuctl.import_spectra(**inputs))
    analysis = nuctl.analyse(bands)
    for column, spectrum, integral in [
        ("u235", bands["U235"], (6.178, 0.121)),
        ("pu239", bands["Pu239"], (4.154, 0.213)),
        ("total", analysis["total"], (5.847, 0.075)),
    ]:
        assert spectrum.integral == pytest.approx(integral, abs=0.001)
        assert spectrum.value == pytest.approx(published[column].to_numpy(), rel=1e-6)
        assert spectrum.sigma == pytest.approx(published[f"{column}_err"].to_numpy(), rel=0.015)
    assert analysis.comparisons["the flux model"]["total"].shape == pytest.approx((77, 24), abs=1)
    # The import has read neither the slope, -1.96 ± 0.13, nor the covariance of pu_combo.
    assert analysis["slope"].integral.value == pytest.approx(-1.96, abs=0.05)
    assert analysis["slope"].integral.sigma == pytest.approx(0.13, abs=0.005)
    assert max(abs(analysis["plutonium"].value - published.pu_combo) / published.pu_combo_err) < 0.1
    assert analysis["plutonium"].sigma == pytest.approx(published.pu_combo_err.to_numpy(), rel=0.04)


def test_covariance_of_pu_combo_gives_the_same_spectra(published_inputs):
    inputs = published_inputs["prompt"]
    covariance_path = inputs["spectra"].with_name("prompt_cov_u235_pucombo_total.csv")
    dataset = nuctl.import_spectra(**inputs | {"covariances": covariance_path})
    assert "Not fitted: Pu239." in dataset.remarks
    assert fit_dataset(dataset).yields["Pu239"] == pytest.approx((4.154, 0.213), abs=0.01)


def test_dayabay_unfolded_spectra_are_reproduced_with_their_smearing(published_inputs):
    inputs = published_inputs["unfolded"]
    bands = fit_dataset(nuctl.import_spectra(**inputs))
    spectra = [bands["U235"], bands["Pu239"], bands.spectra.combine(DAYABAY_FUEL)]
    published = pd.read_csv(inputs["spectra"])[["u235", "pu239", "total"]].to_numpy().T
    variances = np.diag(np.loadtxt(*inputs["covariances"], delimiter=",")).reshape(3, -1)
    assert np.array([spectrum.value for spectrum in spectra]) == pytest.approx(published, rel=1e-6)
    assert np.array([spectrum.sigma**2 for spectrum in spectra]) == pytest.approx(variances, rel=1e-6)


def test_prospect_chi2_against_huber_matches_the_publication(published_inputs):
    dataset = nuctl.import_spectra(**published_inputs["prospect"])
    data, published_prediction = (
        dataset.data,
        pd.read_csv(published_inputs["prospect"]["spectra"]).pred_huber.to_numpy(),
    )
    prediction = np.tensordot(data.build_design_matrix(dataset.edges_mev), dataset.reference.spectra)
    assert (prediction / published_prediction)[:28] / np.median(
        prediction / published_prediction
    ) == pytest.approx(1, abs=0.015)
    weights = np.linalg.solve(data.compute_covariance(prediction), prediction)
    residuals = data.yields - prediction * (weights @ data.yields) / (weights @ prediction)
    assert data.free_scale
    assert dataset.plot().axes[0].get_ylabel() == "Counts"
    assert residuals @ np.linalg.solve(data.compute_covariance(prediction), residuals) == pytest.approx(
        31.5, abs=1.5
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["prompt", "unfolded", "prospect"])
def test_published_spectra_round_trip_through_export(published_inputs, tmp_path, name):
    original = nuctl.load(api.import_spectra(**published_inputs[name], output=tmp_path / "first.h5"))
    paths = {path.stem: path for path in api.export(original.path, tmp_path / "export")}
    reimported = nuctl.import_spectra(
        paths["spectra"],
        covariances=[paths["covariance"]],
        smearing=paths.get("smearing"),
        experiment=paths["experiment"],
    )
    for key, value in original.data.serialize().items():
        assert reimported.data.serialize()[key] == (
            value if value is None else pytest.approx(value, rel=1e-9)
        )
    assert reimported.reference.has_same_bins(original.reference)


def test_import_command_logs_column_mapping_and_records_provenance(published_inputs, nuctl, tmp_path):
    inputs = published_inputs["prospect"]
    arguments = ["import", "--spectra", inputs["spectra"], "--covariance", *inputs["covariances"]]
    arguments += ["--response", inputs["response"], "--response-range", "0.0:10.0", "--isotope", "U235"]
    arguments += ["--subtract", "pred_al28"]
    stderr_text = nuctl(*arguments, cwd=tmp_path).stderr
    assert "'e_lo' as e_low_mev" in stderr_text
    assert "with a free scale" in stderr_text
    assert read_recorded_commands(tmp_path / "dataset.h5") == [
        [*map(str, arguments), "--output", "dataset.h5"]
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("prompt", {"response": None}, "these are prompt energies"),
        ("prompt", {"fuel": None}, "'total' is a mixture of isotopes, so give .* with `fuel`"),
        ("prompt", {"subtract": ["e_hi2"]}, "e_hi2"),
        ("unfolded", {"response": "response_matrix.csv"}, "taken as prompt energy"),
        ("unfolded", {"smearing": "unfolded_cov.csv"}, "smearing matrix must sum to about 1"),
        ("prospect", {"response_range_mev": None}, "seems to end at 10 MeV"),
        ("prospect", {"isotope": None}, "`isotope`"),
    ],
)
def test_import_spectra_rejects_inconsistent_inputs(published_inputs, name, overrides, message):
    data_directory = published_inputs[name]["spectra"].parent
    overrides = {
        key: data_directory / value if isinstance(value, str) else value for key, value in overrides.items()
    }
    with pytest.raises(InputError, match=message):
        nuctl.import_spectra(**published_inputs[name] | overrides)


def test_all_source_types_give_the_same_fit(tmp_path):
    value, has_variance = 0.95 * MODEL, np.repeat([1, 0, 1, 0], 6)
    sigma = 0.03 * value.ravel() * has_variance
    spectra = Spectra(EDGES, value, np.diag(sigma**2))
    errors = sigma.reshape(4, -1)
    sources = [
        spectra,
        spectra.save(tmp_path / "spectra.h5"),
        spectra.to_dataframe()[has_variance > 0],
        BINS | {"239Pu": value[2], "239Pu_err": errors[2], "235U": value[0], "U235 error (%)": [3] * 6},
    ]
    for source in sources:
        assert fit_dataset(nuctl.import_spectra(source)).spectra.value[[0, 2]] == pytest.approx(
            value[[0, 2]], rel=1e-5
        )
    array_dataset = nuctl.import_spectra(
        np.column_stack([*BINS.values(), value[0]]), covariances=np.diag(errors[0] ** 2), isotope="235U"
    )
    count_dataset = nuctl.import_spectra(
        BINS | {"counts": array_dataset.counts * 1e4, "error": [100] * 6}, isotope="U235"
    )
    assert array_dataset.counts == pytest.approx(value[0] * np.diff(EDGES))
    assert np.diag(count_dataset.data.yield_covariance) == pytest.approx(1e4)


def test_blocks_in_another_order_than_the_columns_are_rejected():
    errors = [0.02 * MODEL[0], 0.1 * MODEL[2]]
    columns = BINS | {"U235": MODEL[0], "U235_err": errors[0], "Pu239": MODEL[2], "Pu239_err": errors[1]}
    with pytest.raises(InputError, match="should be U235 has the errors of Pu239"):
        nuctl.import_spectra(columns, covariances=np.diag(np.concatenate(errors[::-1]) ** 2))


def build_mixture_columns(fuel, scale=1.0):
    """Return a table with the spectrum of `fuel`, whose isotopes are the flux model times `scale`."""
    value = np.array(fuel) * scale @ MODEL
    return BINS | {"value": value, "error": 0.01 * value}


def test_fuel_by_option_and_by_columns_gives_the_same_dataset():
    columns = build_mixture_columns(DAYABAY_FUEL)
    fuel_columns = {
        f"f{mass}": [value] * 6 for mass, value in zip((235, 238, 239, 241), DAYABAY_FUEL, strict=True)
    }
    named_columns = BINS | {"total": columns["value"], "total_err": columns["error"]}
    for dataset in [
        nuctl.import_spectra(columns, fuel=DAYABAY_FUEL),
        nuctl.import_spectra(columns | fuel_columns),
        nuctl.import_spectra(columns | fuel_columns | {"isotope": ["Mix"] * 6}),
        nuctl.import_spectra(named_columns, fuel=DAYABAY_FUEL),
    ]:
        total = nuctl.analyse(fit_dataset(dataset))["total"]
        assert total.value == pytest.approx(columns["value"], rel=1e-6)
        assert total.sigma == pytest.approx(columns["error"], rel=1e-6)


def test_mixtures_separate_the_isotopes_as_least_squares_does():
    fuels, scale = (
        np.array([[1, 0, 0, 0], DAYABAY_FUEL, [0.2, 0.08, 0.6, 0.12]]),
        np.array([0.93, 1, 1.04, 1]),
    )
    tables = [build_mixture_columns(fuel, scale) for fuel in fuels]
    datasets = [nuctl.import_spectra(table, fuel=fuel) for table, fuel in zip(tables, fuels, strict=True)]
    bands = fit_dataset(datasets)
    design = np.kron(fuels, np.eye(6)) / np.concatenate([table["error"] for table in tables])[:, None]
    priors, information = datasets[0].priors, design.T @ design
    block = np.ix_(*[priors.has_variance.ravel()] * 2)
    information[block] += np.linalg.inv(priors.covariance[block])
    assert bands.spectra.value == pytest.approx(scale[:, None] * MODEL, rel=1e-5)
    assert bands.spectra.covariance == pytest.approx(np.linalg.inv(information), rel=1e-4, abs=1e-12)


def test_shape_of_a_mixture_does_not_depend_on_its_normalization():
    absolute = nuctl.import_spectra(build_mixture_columns([1, 0, 0, 0]), isotope="U235")
    columns = build_mixture_columns(DAYABAY_FUEL)
    evolution = nuctl.import_spectra(
        build_mixture_columns([0.2, 0.08, 0.6, 0.12]), fuel=[0.2, 0.08, 0.6, 0.12]
    )
    without_shape = fit_dataset([absolute, evolution])
    for factor in (1, 3e5):
        counts = {name: factor * columns[name] * np.diff(EDGES) for name in ("value", "error")}
        shape = nuctl.import_spectra(
            BINS | {"counts": counts["value"], "error": counts["error"]}, fuel=DAYABAY_FUEL
        )
        bands = fit_dataset([absolute, evolution, shape])
        assert bands.spectra.value == pytest.approx(MODEL, rel=1e-5)
        assert bands.quality.dof == 5
        assert bands.total.sigma[0] < without_shape.spectra.combine(bands.overview.mean_fractions).sigma[0]


@pytest.mark.parametrize("baselines_m", [[1600.0], [52_500.0], [500.0, 1500.0]])
def test_baselines_remove_the_oscillation(baselines_m):
    energy_mev = np.linspace(2, 8, 12_001)[:-1] + 2.5e-4
    # The PDG's formula, with Δm²ee for both atmospheric splittings.
    phases = 1.26693 * np.array(baselines_m)[:, None] / energy_mev
    survival = 1 - 0.9570 * 0.851 * np.sin(7.53e-5 * phases) ** 2 - 0.0851 * np.sin(2.518e-3 * phases) ** 2
    density = DAYABAY_FUEL @ build_huber_mueller_model()(energy_mev)
    density *= np.average(survival, axis=0, weights=np.array(baselines_m) ** -2)
    value = np.histogram(energy_mev, EDGES, weights=density * 5e-4)[0] / np.diff(EDGES)
    dataset = nuctl.import_spectra(
        BINS | {"total": value, "total_err": 1e-3 * value},
        fuel=DAYABAY_FUEL,
        baselines_m=baselines_m,
        changes=["oscillation.density_g_cm3=0"],
    )
    total = nuctl.analyse(fit_dataset(dataset))["total"]
    assert total.value == pytest.approx(DAYABAY_FUEL @ MODEL, rel=0.02 if baselines_m[0] > 5e4 else 3e-4)
    if baselines_m == [1600.0]:  # sin²2θ13 is uncertain by 2.8%
        deficit = DAYABAY_FUEL @ MODEL[:, 2] / value[2] - 1
        assert total.sigma[2] / total.value[2] == pytest.approx(np.hypot(1e-3, 0.028 * deficit), rel=0.1)


@pytest.mark.parametrize(
    ("extra_columns", "keywords", "message"),
    [
        ({}, {}, "for a mixture, give its mean fission fractions with `fuel`"),
        ({"isotope": ["total"] * 6}, {}, "'total' is a mixture of isotopes"),
        ({"isotope": ["MOX"] * 6}, {}, "row 0: isotope is 'MOX': it must be one of"),
        ({}, {"fuel": [0.5, 0.1, 0.1, 0.1]}, "sum to 1"),
        ({}, {"fuel": DAYABAY_FUEL, "isotope": "U235"}, "a fuel does not apply"),
        ({"f235": [1] * 6}, {}, "no column f238"),
        ({"f235": [1] * 6}, {"fuel": DAYABAY_FUEL}, "omit `fuel`"),
        ({}, {"fuel": DAYABAY_FUEL, "baselines_m": [0]}, "`baselines_m` has 0"),
        ({"value": 0.3 * MODEL[0]}, {"fuel": DAYABAY_FUEL}, "include the oscillation, give `baselines_m`"),
    ],
)
def test_incomplete_mixtures_are_rejected(extra_columns, keywords, message):
    with pytest.raises(InputError, match=message):
        nuctl.import_spectra(build_mixture_columns(DAYABAY_FUEL) | extra_columns, **keywords)


def test_response_with_a_missing_column_is_rejected(tmp_path):
    np.savetxt(tmp_path / "response.csv", np.eye(24, 23, -2), delimiter=",")
    with pytest.raises(InputError, match="is 24 × 23, so a row or a column is missing"):
        nuctl.import_spectra(
            BINS | {"U235": MODEL[0], "U235_err": MODEL[0] / 9}, response=tmp_path / "response.csv"
        )


def test_single_isotope_spectra_default_to_power_reactor_fractions():
    columns = {"U235": MODEL[0], "Pu239": MODEL[2]}
    errors = {f"{name}_error": 0.02 * values for name, values in columns.items()}
    bands = fit_dataset(nuctl.import_spectra(pd.DataFrame(BINS | columns | errors)))
    dayabay = np.array([0.564, 0.076, 0.304, 0.056])  # Daya Bay's mean fission fractions
    assert bands.overview.mean_fractions == pytest.approx(dayabay, abs=0.06)
    assert nuctl.analyse(bands)["total"].value == pytest.approx(dayabay @ MODEL, rel=0.04)
    assert "yield" not in bands.build_figures()
