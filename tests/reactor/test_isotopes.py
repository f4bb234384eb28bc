"""240Pu and 233U in fuel tables, histories, yield tables, published spectra and dataset files."""

import numpy as np
import pandas as pd
import pytest

import nuctl
from nuctl import Experiment, InputError, api
from nuctl.reactor.systematics.time_shapes import CYCLE, FRACTIONS, iter_burnup_shapes, iter_fuel_shapes
from nuctl.spectra.isotopes import KNOWN_ISOTOPES, MAIN_ISOTOPES

PU240_AXIS = (*MAIN_ISOTOPES, "Pu240")
FAST_FUEL = {"f235": 0.13, "f238": 0.13, "f239": [0.62, 0.6], "f241": 0.04, "f240": [0.08, 0.1]}
THORIUM_FUEL = {"f235": 0, "f238": 0, "f239": 0, "f241": 0, "f233": 1}
SMALL_SETTINGS = {"sampling": {"samples": 8, "sample_days": 30}, "binning": {"bins": 3}}


@pytest.fixture
def build_experiment(tmp_path):
    """A function that builds an experiment with one reactor per fuel table, or LEU reactor for None."""

    def build_with_fuels(*fuels, **sections):
        reactors = [{"name": f"R{index}"} for index in range(len(fuels))]
        for reactor, fuel in zip(reactors, fuels, strict=True):
            if fuel:
                reactor["fuel_table"] = tmp_path / f"{reactor['name']}.csv"
                pd.DataFrame({"days": [0, 600]} | fuel).to_csv(reactor["fuel_table"], index=False)
        detectors = [{"baselines_m": [50 + 30 * index for index in range(len(fuels))]}]
        return Experiment(**SMALL_SETTINGS, reactors=reactors, detectors=detectors, **sections)

    return build_with_fuels


@pytest.mark.parametrize(
    ("fuel", "isotope", "fraction", "mev_per_fission"),
    [
        (THORIUM_FUEL, "U233", 1, 200.98),
        (
            THORIUM_FUEL | {"f233": 0, "f235": 0.75, "f240": 0.25},
            "Pu240",
            0.25,
            0.75 * 202.36 + 0.25 * 210.97,
        ),
    ],
)
def test_extra_isotope_contributes_its_spectrum_and_fission_energy(
    build_experiment, fuel, isotope, fraction, mev_per_fission
):
    dataset = nuctl.simulate(build_experiment(fuel), noiseless=True)
    u235_counts = nuctl.simulate(
        Experiment(**SMALL_SETTINGS, reactors=[{"fuel": "heu"}]), noiseless=True
    ).counts
    assert dataset.isotopes == (*MAIN_ISOTOPES, isotope)
    spectrum_ratio = dataset.truth.spectra[-1] / dataset.truth.spectra[0]
    expected = u235_counts * (1 - fraction + fraction * spectrum_ratio) * 202.36 / mev_per_fission
    assert dataset.counts == pytest.approx(expected, rel=1e-4)


def test_counts_are_additive_over_reactors_with_different_isotopes(build_experiment):
    corrections = {"non_equilibrium": True, "spent_fuel": "dayabay"}
    fuels = (FAST_FUEL, None, THORIUM_FUEL)
    experiment = build_experiment(*fuels, corrections=corrections)
    dataset = nuctl.simulate(experiment, noiseless=True)
    assert dataset.isotopes == KNOWN_ISOTOPES
    counts_by_reactor = [
        nuctl.simulate(
            Experiment(
                **SMALL_SETTINGS,
                reactors=[reactor],
                detectors=[{"baselines_m": [baseline_m]}],
                corrections=corrections,
            ),
            noiseless=True,
        ).counts
        for reactor, baseline_m in zip(experiment.reactors, experiment.detectors[0].baselines_m, strict=True)
    ]
    assert dataset.counts == pytest.approx(sum(counts_by_reactor), rel=1e-9)


def test_extra_isotopes_round_trip_through_files_and_export(build_experiment, tmp_path):
    original = nuctl.simulate(build_experiment(FAST_FUEL, THORIUM_FUEL), seed=1)
    loaded = nuctl.load(original.save(tmp_path / "dataset.h5"))
    paths = {path.stem: path for path in api.export(loaded.path, tmp_path / "export")}
    imported = nuctl.import_counts(
        paths["experiment"], paths["history"], paths["counts"], livetime=paths["livetime"]
    )
    for dataset in (loaded, imported):
        assert dataset.isotopes == dataset.reference.isotopes == dataset.priors.isotopes == KNOWN_ISOTOPES
        assert np.array_equal(dataset.counts, original.counts)
        assert dataset.data.transfer.is_close(original.data.transfer)
        assert dataset.data.history.fission_fractions == pytest.approx(
            original.data.history.fission_fractions
        )
    assert len(loaded.plot().legends[0].get_texts()) == len(KNOWN_ISOTOPES)


def test_fraction_errors_have_the_same_covariance_in_both_families():
    rates = np.array([0.4, 0.1, 0.2, 0.05, 0.15, 0.1])[None, :, None]
    zeros = np.zeros((1, 1), int)
    shapes = [
        *iter_fuel_shapes(rates, KNOWN_ISOTOPES),
        *iter_burnup_shapes(rates, KNOWN_ISOTOPES, zeros, zeros, 75),
    ]
    constant_modes, cycle_modes = (
        np.hstack([shape.factor for shape in shapes if shape.family == family])
        for family in (FRACTIONS, CYCLE)
    )
    assert cycle_modes.shape == (6, 5)
    assert cycle_modes @ cycle_modes.T == pytest.approx(constant_modes @ constant_modes.T)


def test_select_isotopes_preserves_expected_counts_and_pulls(build_experiment):
    backgrounds = [{"name": "flat", "events_per_day": [50], "rate_uncertainty": 0.1}]
    mixed_fuel = THORIUM_FUEL | {"f233": 0.7, "f235": 0.3}
    dataset = nuctl.simulate(build_experiment(mixed_fuel, None, backgrounds=backgrounds))
    extended = dataset.select_isotopes(KNOWN_ISOTOPES)
    model, extended_model = dataset.data.build_samples().model, extended.data.build_samples().model
    assert extended.priors.has_variance.all(axis=1).tolist() == [False, True, False, True, True, True]
    pulls = dict(zip(dataset.truth.pull_names, dataset.truth.pulls, strict=True))
    assert "fission fractions 6, R0" in pulls
    assert extended_model.compute_expected_counts(extended.truth.spectra, pulls) == pytest.approx(
        model.compute_expected_counts(dataset.truth.spectra, pulls), rel=1e-7
    )
    with pytest.raises(InputError, match="the dataset also has U233"):
        dataset.select_isotopes(PU240_AXIS)


def test_select_isotopes_adds_no_pulls_to_a_dataset_of_main_isotopes():
    dataset = nuctl.simulate(Experiment(**SMALL_SETTINGS))
    extended = dataset.select_isotopes(KNOWN_ISOTOPES)
    assert extended.data.build_samples().model.pulls == dataset.data.build_samples().model.pulls


def test_truth_scale_applies_to_extra_isotopes(build_experiment):
    truth = {"scale": [0.9, 1, 1, 1, 1.2]}
    dataset = nuctl.simulate(build_experiment(FAST_FUEL, truth=truth))
    assert (dataset.truth.spectra / dataset.reference.spectra)[:, 0] == pytest.approx(truth["scale"])
    with pytest.raises(InputError, match=r"truth\.scale has 5 values, but the isotopes are U235"):
        nuctl.simulate(build_experiment(None, truth=truth))


def test_custom_systematic_can_be_restricted_to_an_extra_isotope(build_experiment, tmp_path):
    (tmp_path / "shift.csv").write_text("e_low_mev,e_high_mev,shift\n2,8,0.02\n")
    systematics = {"custom": [{"name": "shift", "table": tmp_path / "shift.csv", "isotopes": ["Pu240"]}]}
    dataset = nuctl.simulate(build_experiment(None, FAST_FUEL, systematics=systematics))
    model, spectra = dataset.data.build_samples().model, dataset.truth.spectra
    assert model.compute_expected_counts(spectra, {"shift": 1}) == pytest.approx(
        model.compute_expected_counts(spectra * np.array([1, 1, 1, 1, 1.02])[:, None])
    )
    with pytest.raises(InputError, match="isotopes names Pu240, but the fuel has only U235"):
        nuctl.simulate(build_experiment(None, systematics=systematics))


@pytest.mark.parametrize(
    ("case_name", "isotopes", "dropped_columns"),
    [("heu_leu_rgmox", MAIN_ISOTOPES, ["f240"]), ("heu_leu_vtr", PU240_AXIS, [])],
)
def test_yield_table_keeps_pu240_unless_negligible(
    reference_data, tmp_path, case_name, isotopes, dropped_columns
):
    directory = reference_data / "world/forecasts" / case_name
    imported = nuctl.import_table(
        directory / "samples.csv", relative_covariances=[directory / "cov_relative.csv"]
    )
    dataset = nuctl.load(imported.save(tmp_path / "dataset.h5"))
    expected = pd.read_csv(directory / "samples.csv").drop(columns=dropped_columns)
    assert dataset.isotopes == isotopes
    assert dataset.to_dataframe()[expected.columns].equals(expected)


def test_fuel_table_rejects_an_isotope_without_spectrum(build_experiment):
    fuel = {"f235": 0.56, "f238": 0.08, "f239": 0.3, "f241": 0.06, "Pu242": 0.05}
    with pytest.raises(InputError, match=r"f242 gives 4\.8%"):
        nuctl.simulate(build_experiment(fuel))


def test_published_spectrum_of_an_extra_isotope_extends_the_axis(build_experiment):
    model = nuctl.simulate(build_experiment(THORIUM_FUEL)).reference.spectra[-1]
    columns = {"e_low_mev": [2, 4, 6], "e_high_mev": [4, 6, 8], "233U": 0.9 * model, "233U_err": 0.03 * model}
    dataset = nuctl.import_spectra(columns)
    assert dataset.isotopes == (*MAIN_ISOTOPES, "U233")
    assert dataset.to_dataframe().isotope.tolist() == ["U233"] * 3
    design = dataset.data.build_design_matrix(dataset.edges_mev)
    assert dataset.counts == pytest.approx(0.9 * np.tensordot(design, dataset.reference.spectra))
