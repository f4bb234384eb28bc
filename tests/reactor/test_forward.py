"""The forward model: additivity, pulls, time shapes and merged samples."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nuctl import simulate
from nuctl.decomposition.options import ResolvedFitOptions
from nuctl.decomposition.problem_builder import build_problem
from nuctl.reactor.data.dataset import CountData
from nuctl.reactor.experiment import Experiment
from nuctl.reactor.forward import compute_counts, compute_spectrum_jacobian
from nuctl.spectra.isotopes import MAIN_ISOTOPES, build_fraction_correlation

SETTINGS = {
    "sampling": {"samples": 40, "sample_days": 20},
    "binning": {"low_mev": 1, "high_mev": 7, "bins": 6},
    "reactors": [{"name": "a", "outage_days": 45}, {"name": "b", "days_into_cycle": 200, "power_gw": 2}],
    "detectors": [
        {"name": "near", "baselines_m": [300, 500], "downtimes": [[100, 160]]},
        {"name": "far", "baselines_m": [1700, 1500]},
    ],
    "backgrounds": [
        {"name": "x", "events_per_day": [20, 3], "rate_uncertainty": 0.2, "shape_uncertainty": 0.1}
    ],
    "corrections": {"non_equilibrium": True, "spent_fuel": True},
    "response": {},
}


@pytest.fixture(scope="module")
def noiseless_dataset():
    return simulate(Experiment(**SETTINGS), noiseless=True)


@pytest.fixture(scope="module")
def forward_model(noiseless_dataset):
    return noiseless_dataset.data.build_samples().model


def compute_pull_effect(forward_model, spectra, name):
    """Return the change of the expected counts when the pull `name` is 1."""
    assert name in forward_model.pulls
    return forward_model.compute_expected_counts(spectra, {name: 1}) - forward_model.compute_expected_counts(
        spectra
    )


def test_counts_are_additive_over_reactors():
    def simulate_counts(reactor_slice):
        detectors = [
            detector | {"baselines_m": detector["baselines_m"][reactor_slice]}
            for detector in SETTINGS["detectors"]
        ]
        subset_settings = SETTINGS | {
            "reactors": SETTINGS["reactors"][reactor_slice],
            "detectors": detectors,
            "backgrounds": [],
        }
        return next(simulate(Experiment(**subset_settings), noiseless=True).data.iter_slices())

    assert simulate_counts(slice(2)) == pytest.approx(
        simulate_counts(slice(1)) + simulate_counts(slice(1, 2))
    )


def test_compute_counts_applies_spectra_per_toy_in_single_precision():
    rng = np.random.default_rng(0)
    # Two reactors of five isotopes and three other channels, with 6 bins, 7 samples and 4 toys.
    transfer, exposure, spectra = (rng.random(shape, np.float32) for shape in ((13, 6), (13, 7), (4, 5, 6)))
    amplitudes = np.concatenate([spectra, spectra, np.ones((4, 3, 6))], axis=1)
    expected = np.einsum("cb,ncb,ct->nbt", transfer, amplitudes, exposure)
    counts = compute_counts(transfer, spectra, exposure, reactor_count=2)
    assert counts.dtype == np.float32
    assert counts == pytest.approx(expected, rel=1e-5)


def test_spectrum_jacobian_reproduces_the_fission_counts(noiseless_dataset, forward_model):
    spectra = noiseless_dataset.truth.spectra
    jacobian = compute_spectrum_jacobian(forward_model.transfer, forward_model.exposure.columns)
    non_fission_counts = forward_model.compute_expected_counts(0 * spectra)
    assert np.einsum("dbit,ib->dbt", jacobian, spectra) == pytest.approx(
        forward_model.compute_expected_counts(spectra) - non_fission_counts
    )


@pytest.mark.parametrize("mode", range(4))
def test_fraction_pull_equals_the_derivative_of_renormalised_fractions(
    noiseless_dataset, forward_model, mode
):
    history, spectra, step = noiseless_dataset.data.history, noiseless_dataset.truth.spectra, 1e-4
    fractions = history.fission_fractions.copy()
    fractions[:, 1] *= (
        1 + step * 0.05 * np.linalg.cholesky(build_fraction_correlation(MAIN_ISOTOPES))[:, mode]
    )
    fractions[:, 1] /= fractions[:, 1].sum(axis=-1, keepdims=True)
    shifted = CountData(
        forward_model.transfer,
        replace(history, fission_fractions=fractions),
        noiseless_dataset.data.iter_slices,
    )
    finite_difference = shifted.build_samples().model.compute_expected_counts(
        spectra
    ) - forward_model.compute_expected_counts(spectra)
    actual = compute_pull_effect(forward_model, spectra, f"fission fractions {mode + 1}, b")
    assert actual == pytest.approx(finite_difference / step, abs=1e-4 * abs(actual).max())


def test_default_pulls_have_the_published_sizes():
    dataset = simulate(Experiment(), noiseless=True)
    model, spectra = dataset.data.build_samples().model, dataset.truth.spectra
    nominal = model.compute_expected_counts(spectra)
    for name, size in (("power, R1", 0.005), ("efficiency", 0.015), ("protons", 0.0092)):
        assert compute_pull_effect(model, spectra, name) / nominal == pytest.approx(size)
    energy_effect = sum(
        compute_pull_effect(model, spectra, f"energy per fission, {isotope}") for isotope in MAIN_ISOTOPES
    )
    assert energy_effect / nominal == pytest.approx(-0.002)


def test_background_shape_pulls_conserve_the_rate(noiseless_dataset, forward_model):
    rate, tilt = (
        compute_pull_effect(forward_model, noiseless_dataset.truth.spectra, f"x {mode_name}")[1, :, 0]
        for mode_name in ("rate", "tilt")
    )
    assert rate.sum() == pytest.approx(0.2 * 3 * 20)
    assert tilt.sum() == pytest.approx(0, abs=1e-9)
    assert np.sqrt(np.mean((tilt / 10) ** 2)) == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("systematic", "size", "separation_days", "correlation"),
    [
        ("efficiency drift", 0.001, 365, 0.61),
        ("fractions with burn-up", 0.02, 75, 0.61),
        ("fractions by cycle", 0.01, 300, 1),
    ],
)
def test_time_dependent_systematic_has_the_configured_size_and_correlation(
    systematic, size, separation_days, correlation
):
    dataset = simulate(
        Experiment(sampling={"samples": 250, "sample_days": 5}, binning={"bins": 1}), noiseless=True
    )
    model, spectra = (
        dataset.data.build_samples().model,
        np.eye(4)[:, 3:],
    )  # 241Pu alone, which contributes little to the power

    def compute_relative_changes(name):
        pulls = [pull.name for pull in model.pulls.values() if pull.systematic == name]
        return np.array(
            [
                compute_pull_effect(model, spectra, pull) / model.compute_expected_counts(spectra)
                for pull in pulls
            ]
        )[:, 0, 0]

    expected = size * (
        np.linalg.norm(compute_relative_changes("fission fractions"), axis=0) / 0.05
        if "fractions" in systematic
        else 1
    )
    actual = compute_relative_changes(systematic)
    assert np.linalg.norm(actual, axis=0) == pytest.approx(expected, rel=1e-4)
    actual /= np.linalg.norm(actual, axis=0)
    assert actual[:, 10] @ actual[:, 10 + separation_days // 5] == pytest.approx(correlation, abs=0.04)
    # Sample 112 is as far into the second cycle as sample 10 is into the first.
    assert actual[:, 10] @ actual[:, 112] == pytest.approx(
        {365: 0.38, 75: 1, 300: 0}[separation_days], abs=0.04
    )


def test_find_cycles_recovers_cycle_index_and_burnup(noiseless_dataset):
    history, centre_days = noiseless_dataset.data.history, noiseless_dataset.data.history.days.mean(axis=1)
    cycle, burnup_days = history.find_cycles()
    for reactor, (period, start) in enumerate([(556, 0), (511, 200)]):
        is_mid_cycle = abs((centre_days + start) % period - 255) < 240
        assert np.array_equal(cycle[is_mid_cycle, reactor], ((centre_days + start) // period)[is_mid_cycle])
        # The second reactor burns more slowly than the reference from which its initial burn-up is inferred.
        assert burnup_days[is_mid_cycle, reactor] == pytest.approx(
            ((centre_days + start) % period)[is_mid_cycle], abs=(15, 70)[reactor]
        )


@pytest.fixture(scope="module")
def likelihood(noiseless_dataset):
    return build_problem([noiseless_dataset], ResolvedFitOptions()).build_likelihood(
        noiseless_dataset.truth.spectra
    )


@given(seed=st.integers(0, 10**6))
@settings(max_examples=20)
def test_likelihood_matches_the_forward_model_and_its_derivatives(
    noiseless_dataset, forward_model, likelihood, seed
):
    rng, spectra = np.random.default_rng(seed), noiseless_dataset.truth.spectra
    point, direction = likelihood.pack_spectra(spectra), rng.normal(size=likelihood.parameter_count)
    point[24:] = rng.normal(size=len(forward_model.pulls)) / 2
    expected = likelihood.compute_expected(point[None])
    exact_counts = forward_model.compute_expected_counts(
        spectra, dict(zip(forward_model.pulls, point[24:], strict=True))
    )
    assert ((np.concatenate(expected[:2]) - exact_counts) ** 2 / exact_counts.clip(min=1e-9)).sum() < 1e-3

    changes = [
        after - before
        for after, before in zip(
            likelihood.compute_expected((point + direction)[None]), expected, strict=True
        )
    ]
    value_gradients = [rng.normal(size=term_values.shape) for term_values in expected]
    assert likelihood.apply_jacobian_transpose(value_gradients)[0] @ direction == pytest.approx(
        sum(map(np.vdot, value_gradients, changes, strict=True))
    )
    weighted = [
        change / term.compute_variance(mean)
        for term, change, mean in zip(likelihood.terms, changes, expected, strict=True)
    ]
    assert likelihood.compute_information(point) @ direction == pytest.approx(
        likelihood.apply_jacobian_transpose(weighted)[0], rel=1e-6, abs=1e-6
    )


@given(group_by=st.sampled_from(["time", "f239", "fuel"]), group_count=st.integers(2, 40))
@settings(max_examples=25)
def test_forward_model_commutes_with_merging_samples(noiseless_dataset, forward_model, group_by, group_count):
    spectra, pulls = (
        noiseless_dataset.truth.spectra,
        dict(zip(forward_model.pulls, np.random.default_rng(group_count).normal(size=999), strict=False)),
    )
    counts = np.moveaxis(forward_model.compute_expected_counts(spectra, pulls), -1, 0)
    merged = replace(
        noiseless_dataset.data, iter_slices=lambda: iter([counts[:7], counts[7:]])
    ).build_samples(group_by, group_count)
    assert merged.values.shape[-1] <= group_count
    assert merged.values.sum() == pytest.approx(counts.sum())
    assert merged.model.compute_expected_counts(spectra, pulls) == pytest.approx(merged.values)


def test_long_history_is_pooled_to_256_samples():
    dataset = simulate(Experiment(sampling={"samples": 5000, "sample_days": 1}, binning={"bins": 240}))
    assert build_problem([dataset], ResolvedFitOptions()).datasets[0].data.values.shape == (1, 240, 256)


def test_rate_table_sets_the_background_rate_per_sample(tmp_path):
    (tmp_path / "rates.csv").write_text(
        "sample,events_per_day\n" + "".join(f"{t},{t + 5}\n" for t in range(9))
    )
    sampling, background = {"samples": 8}, {"name": "accidentals", "rate_table": tmp_path / "rates.csv"}
    counts = [
        simulate(Experiment(sampling=sampling, backgrounds=[background] * n), noiseless=True).counts
        for n in (0, 1)
    ]
    assert (counts[1] - counts[0]).sum(axis=(1, 2)) == pytest.approx(7 * (np.arange(8) + 5))


@pytest.mark.parametrize("table_axes", ["energy", "time", "both"])
def test_custom_systematic_reproduces_its_shift_table(tmp_path, table_axes):
    shift = np.random.default_rng(0).uniform(
        -0.02, 0.02, (1 if table_axes == "time" else 3, 1 if table_axes == "energy" else 8)
    )
    bin_index, sample_index = np.indices(shift.shape).reshape(2, -1)
    columns = {
        "e_low_mev": 2 + 2 * bin_index,
        "e_high_mev": 4 + 2 * bin_index,
        "sample": sample_index,
        "shift": shift.ravel(),
    }
    omitted_columns = {"energy": ["sample"], "time": ["e_low_mev", "e_high_mev"], "both": []}[table_axes]
    pd.DataFrame(columns).drop(columns=omitted_columns).to_csv(tmp_path / "shift.csv", index=False)
    custom = [{"name": "custom shift", "table": tmp_path / "shift.csv", "isotopes": ["U235"]}]
    dataset = simulate(
        Experiment(sampling={"samples": 8}, binning={"bins": 6}, systematics={"custom": custom})
    )
    model, spectra = dataset.data.build_samples().model, dataset.truth.spectra
    relative = compute_pull_effect(model, spectra, "custom shift") / model.compute_expected_counts(
        spectra * np.eye(4)[:, :1]
    )
    assert relative[0] == pytest.approx(
        np.broadcast_to(shift.repeat(6 // len(shift), axis=0), (6, 8)), abs=1e-7
    )
