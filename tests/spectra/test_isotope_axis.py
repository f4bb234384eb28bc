"""Spectra, flux models and priors with 240Pu and 233U."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nuctl
from nuctl.spectra.binned_model import BinnedFluxModel
from nuctl.spectra.flux_models import build_huber_mueller_model, build_model_from_spectra, resolve_flux_model
from nuctl.spectra.folding import Folding
from nuctl.spectra.isotopes import (
    EXTRA_ISOTOPES,
    KNOWN_ISOTOPES,
    MAIN_ISOTOPES,
    build_isotope_axis,
    get_mev_per_fission,
)
from nuctl.spectra.priors import build_priors_from_spectra

FOLDING = Folding.build_ideal(np.arange(2.0, 9.0))
ISOTOPE_AXES = st.sets(st.sampled_from(EXTRA_ISOTOPES)).map(build_isotope_axis)


def build_binned_model(isotopes):
    return BinnedFluxModel.build(build_huber_mueller_model().select_isotopes(isotopes), FOLDING)


@pytest.mark.slow
def test_packaged_base_curves_equal_the_default_summation():
    script = runpy.run_path(str(Path(__file__).with_name("write_base_curves.py")))
    pd.testing.assert_frame_equal(pd.read_csv(script["TABLE_PATH"]), script["compute_table"](), rtol=1e-3)


@pytest.mark.slow
def test_base_curves_reproduce_the_summed_ibd_yields_and_their_errors():
    summed = nuctl.sum_spectra(isotopes=EXTRA_ISOTOPES).ibd_spectra()
    model = build_huber_mueller_model().select_isotopes(KNOWN_ISOTOPES)
    binned = model.compute_binned_spectra(Folding.build_ideal(np.array([1.8, 12])))
    for isotope in EXTRA_ISOTOPES:
        assert binned[isotope].integral.value == pytest.approx(summed[isotope].integral.value, rel=2e-3)
        assert binned[isotope].integral.sigma == pytest.approx(summed[isotope].integral.sigma, rel=0.02)


@given(ISOTOPE_AXES, ISOTOPE_AXES)
def test_select_isotopes_equals_building_on_the_new_axis(isotopes, new_isotopes):
    actual, expected = (
        build_binned_model(isotopes).select_isotopes(new_isotopes),
        build_binned_model(new_isotopes),
    )
    assert actual.isotopes == new_isotopes
    np.testing.assert_allclose(actual.spectra, expected.spectra)
    np.testing.assert_allclose(actual.model.covariance, expected.model.covariance, atol=1e-15)


def test_spectra_with_only_the_last_extra_isotope_keep_its_name(tmp_path):
    spectra = build_binned_model((*MAIN_ISOTOPES, "U233")).model
    loaded = nuctl.load(spectra.save(tmp_path / "spectra.h5"))
    np.testing.assert_array_equal(loaded["233U"].value, spectra.value[4])
    model = build_model_from_spectra(loaded, "spectra").select_isotopes(KNOWN_ISOTOPES)
    np.testing.assert_allclose(
        model.compute_binned_spectra(FOLDING).value, build_binned_model(KNOWN_ISOTOPES).spectra
    )
    with pytest.raises(nuctl.InputError, match="Pu240"):
        loaded["Pu240"]


def test_flux_table_overrides_the_base_curve_of_an_extra_isotope(tmp_path):
    base = build_binned_model(KNOWN_ISOTOPES)
    table = base.model["Pu240"].to_dataframe().drop(columns="sigma").rename(columns={"value": "240Pu"})
    table.assign(**{"240Pu": 1.2 * table["240Pu"]}).to_csv(tmp_path / "model.csv", index=False)
    ratio = base.bin_model(resolve_flux_model(tmp_path / "model.csv")).value / base.spectra
    np.testing.assert_allclose(ratio.T, np.tile([1, 1, 1, 1, 1.2, 1], (6, 1)), rtol=1e-4)


def test_spectra_give_no_prior_to_an_isotope_that_they_lack():
    finer_spectra = build_huber_mueller_model().compute_binned_spectra(
        Folding.build_ideal(np.arange(2, 9, 0.5))
    )
    priors = build_priors_from_spectra(finer_spectra, build_binned_model(KNOWN_ISOTOPES))
    assert priors.has_variance.any(axis=1).tolist() == [True] * 4 + [False] * 2


def test_spectra_reject_an_axis_in_another_order():
    with pytest.raises(nuctl.InputError, match="in that order"):
        nuctl.Spectra([2, 3], np.ones((6, 1)), np.eye(6), isotopes=(*MAIN_ISOTOPES, "U233", "Pu240"))


def test_energy_per_fission_follows_the_origen_formula():
    charges, masses = np.array([[92, 92, 94, 94, 94, 92], [235, 238, 239, 241, 240, 233]])
    ratio = (1.29927e-3 * charges**2 * np.sqrt(masses) + 33.12) / get_mev_per_fission(KNOWN_ISOTOPES)
    np.testing.assert_allclose(ratio[:4], 1, atol=0.016)
    np.testing.assert_allclose(ratio[4:], 1, atol=1e-4)
