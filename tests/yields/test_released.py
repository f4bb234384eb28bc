"""Compatibility with the yield files of each released format: see ../formats/released/README.md."""

import shutil

import h5py
import numpy as np
import pandas as pd
import pytest

import nuctl
from nuctl.nuclear.nuclides import find_target
from nuctl.workflows import yields


@pytest.fixture
def release_directory(checkout):
    return checkout / "tests/formats/released/1.0"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["prior", "posterior", "paper-posterior"])
def test_released_files_reproduce_recorded_predictions(release_directory, name):
    expected = pd.read_csv(release_directory / "yields/expected.csv").query("file == @name")
    table = yields.predict(
        release_directory / f"yields/{name}.h5", expected.energy_MeV.unique(), extrapolate=True
    ).table
    merged = expected.merge(table, on=["Z", "A", "isomer", "energy_MeV", "kind"])
    assert len(merged) == len(expected) > 100
    for column in ("yield", "uncertainty"):
        np.testing.assert_allclose(merged[f"{column}_y"], merged[f"{column}_x"], rtol=1e-4)


@pytest.mark.parametrize(
    "name", ["prior", "posterior", "paper-posterior", "prediction", "chains", "fold-results"]
)
def test_released_files_load_and_have_short_repr(release_directory, name):
    assert 2 < len(repr(nuctl.load(release_directory / f"yields/{name}.h5")).splitlines()) < 30


def test_released_prediction_table_matches_its_arrays(release_directory):
    prediction = nuctl.load(release_directory / "yields/prediction.h5")
    rows = prediction.to_dataframe().query("kind == 'independent'")
    assert rows["yield"].to_numpy() == pytest.approx(prediction["independent_yield"].ravel())
    variances = np.einsum("eii->ei", prediction["independent_covariance"])
    assert rows.uncertainty.to_numpy() == pytest.approx(np.sqrt(variances).ravel())


def test_released_posterior_round_trips_through_current_format(release_directory, tmp_path):
    original = nuctl.load(release_directory / "yields/posterior.h5")
    resaved = nuctl.load(original.save(tmp_path / "new.h5"))
    pd.testing.assert_frame_equal(resaved.predict([0, 3.3]).table, original.predict([0, 3.3]).table)
    assert resaved.format_tables() == original.format_tables() and {"Learned noise", "Prior widths"} <= set(
        resaved.format_tables()
    )
    assert "I-135" in yields.describe(release_directory / "yields/posterior.h5")[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "source", ["1.0/yields/posterior.h5", "2.0/yields/posterior.h5", "2.0/yields/prior.h5"]
)
def test_stored_grid_is_independent_of_default_grid(checkout, monkeypatch, source):
    path = checkout / "tests/formats/released" / source
    expected = nuctl.load(path).predict([0.3]).table
    monkeypatch.setattr("nuctl.nuclear.nuclides.MASSES", np.arange(60, 180))
    monkeypatch.setattr("nuctl.nuclear.nuclides.CHARGES_PER_MASS", 11)
    assert len(find_target("U235").grid) == 120 * 11
    pd.testing.assert_frame_equal(nuctl.load(path).predict([0.3]).table, expected)


@pytest.mark.parametrize("offset", [1, 10_000_000])
def test_load_rejects_grid_with_isomers_or_unknown_elements(checkout, tmp_path, offset):
    path = shutil.copy(checkout / "tests/formats/released/2.0/yields/prior.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        file["nuclides"][-1] += offset
    with pytest.raises(nuctl.InputError, match="'nuclides' is not a valid grid"):
        nuctl.load(path)
