"""Published rates that keep their baselines, against direct integration."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import nuctl
from nuctl import InputError, api
from nuctl.reactor.experiment import Oscillation
from nuctl.spectra.flux_models import build_huber_mueller_model

ENERGY_MEV = np.linspace(1.81, 12, 20_000)
FRACTIONS = np.array([[1, 0, 0, 0], [0.6, 0.07, 0.28, 0.05], [0.5, 0.08, 0.35, 0.07]])
TABLE = pd.DataFrame(FRACTIONS, columns=["f235", "f238", "f239", "f241"]).assign(baseline_m=[9, 40, 1050])
TABLE["yield"] = [6.3, 6.0, 5.7]
COVARIANCE = np.diag([0.01, 0.02, 0.03])
STERILE = Oscillation(sin2_2theta13=0.12, sin2_2theta14=0.2, dm2_41_ev2=0.8)


def compute_survival(mixing, depth_m=0):
    """Return the mean survival probability of each row, in vacuum and to first order in the small angles."""
    distance_m = TABLE.baseline_m.to_numpy()[:, None] + depth_m * np.linspace(-0.475, 0.475, 20)
    phases = 1.26693 * distance_m[..., None] / ENERGY_MEV
    sterile = mixing.sin2_2theta14 * np.sin(mixing.dm2_41_ev2 * phases) ** 2
    active = mixing.sin2_2theta13 * np.sin(2.518e-3 * phases) ** 2 + 0.81 * np.sin(7.53e-5 * phases) ** 2
    cos4_theta14 = (1 + np.sqrt(1 - mixing.sin2_2theta14)) ** 2 / 4
    weights = (FRACTIONS @ build_huber_mueller_model()(ENERGY_MEV))[:, None] / distance_m[..., None] ** 2
    return np.average(1 - sterile - cos4_theta14 * active, axis=(1, 2), weights=weights)


def predict_rows(dataset, mixing):
    design = dataset.data.apply_mixing(mixing, dataset.reference).build_design_matrix(dataset.edges_mev)
    return np.tensordot(design, dataset.reference.spectra)


@cache
def import_with_baselines(*baselines_m):
    return nuctl.import_table(TABLE.assign(baseline_m=baselines_m), covariances=[COVARIANCE])


@pytest.mark.parametrize("depth_m", [0, 3])
def test_corrected_rows_change_by_the_ratio_of_survival_probabilities(tmp_path, depth_m):
    path = api.import_table(
        TABLE.assign(detector_depth_m=depth_m), tmp_path / "a.h5", covariances=[COVARIANCE]
    )
    dataset = nuctl.load(path)
    assert dataset.counts.tolist() == TABLE["yield"].tolist()
    nominal = predict_rows(dataset, Oscillation())
    assert nominal == pytest.approx(FRACTIONS @ dataset.reference.spectra[:, 0] * np.ptp(dataset.edges_mev))
    expected = compute_survival(STERILE, depth_m) / compute_survival(Oscillation(), depth_m)
    assert predict_rows(dataset, STERILE) / nominal == pytest.approx(expected, abs=3e-4)


@settings(max_examples=15, phases=[Phase.generate])
@given(st.floats(1e-3, 1), st.floats(-4, 2))
def test_cached_vacuum_modes_match_propagation_in_matter(sin2_2theta14, log_dm2_41):
    mixing = Oscillation(sin2_2theta14=sin2_2theta14, dm2_41_ev2=10**log_dm2_41)
    # The last row only selects the method: over 2 km, all rows are propagated in matter.
    vacuum, matter = (predict_rows(import_with_baselines(9, 1900, last_m), mixing) for last_m in (2000, 3000))
    assert vacuum[:2] == pytest.approx(matter[:2], rel=3e-5)


def test_uncorrected_rows_give_the_same_table_and_can_drop_the_mixing_errors():
    survival = compute_survival(Oscillation())
    table, covariance = TABLE.assign(**{"yield": TABLE["yield"] * survival}), COVARIANCE * survival**2
    data = nuctl.import_table(table, covariances=[covariance], corrected=False).data
    assert data.yields == pytest.approx(TABLE["yield"], rel=1e-4)
    # At 1050 m the deficit is 5%, and sin²2θ13 has an error of 2.8%.
    added = data.yield_covariance - data.drop_mixing_errors(["sin2_2theta13"]).yield_covariance
    assert np.sqrt(added[2, 2]) == pytest.approx(0.028 * (1 / survival[2] - 1) * 5.7, rel=0.15)
    without_errors = data.drop_mixing_errors(["sin2_2theta13", "sin2_theta12", "dm2_32_ev2", "dm2_21_ev2"])
    assert without_errors.yield_covariance == pytest.approx(COVARIANCE, rel=2e-4, abs=1e-15)


def test_export_keeps_baselines_and_sizes(tmp_path):
    changes = ["reactors.size_m=[2, 3]", "oscillation.sin2_2theta13=0.09"]
    path = api.import_table(TABLE, tmp_path / "a.h5", covariances=[COVARIANCE], changes=changes)
    api.export(path, tmp_path)
    imported = nuctl.import_table(
        tmp_path / "evolution.csv",
        covariances=[tmp_path / "covariance.csv"],
        experiment=tmp_path / "experiment.toml",
    )
    assert imported.data.baselines.core_size_m.tolist() == [[2, 3]] * 3
    assert predict_rows(imported, STERILE) == pytest.approx(predict_rows(nuctl.load(path), STERILE))


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (TABLE, {"baselines_m": [500]}, "has a column baseline_m, so omit"),
        (TABLE.drop(columns="baseline_m"), {"corrected": True}, "`corrected` needs"),
        (TABLE.drop(columns="baseline_m").assign(core_height_m=3), {}, "core_height_m needs baseline_m"),
        (TABLE.assign(core_diameter_m=5), {}, "row 0: the sizes .* over 50% of the baseline"),
        (TABLE.assign(baseline_m=[9, 0, 5]), {}, "row 1: baseline_m is 0"),
        (TABLE.assign(detector_depth_m=1), {"changes": ["detectors.size_m=[2, 0, 0]"]}, "no effect"),
    ],
)
def test_invalid_geometry_is_rejected(table, options, message):
    with pytest.raises(InputError, match=message):
        nuctl.import_table(table, covariances=[COVARIANCE], **options)
