"""The import of a segmented detector's release, against a Monte Carlo of its geometry."""

import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm, qmc

import nuctl as library
from nuctl import InputError
from nuctl.decomposition.segmented_term import SegmentedTerm
from nuctl.reactor.experiment import Oscillation
from nuctl.spectra.flux_models import build_huber_mueller_model

EDGES_MEV, NEUTRINO_EDGES_MEV = np.linspace(1, 6, 6), np.linspace(1.8, 9, 19)
DIRECTION, SEGMENT_SIZE_M = np.array([0.8, 0, 0.6]), np.array([0.2, 1, 0.3])
SEGMENTS = pd.DataFrame(
    {
        "segment": [3, 4, 7, 9, 12],
        "baseline_bin": [1, 1, 2, 3, 3],
        "baseline_m": [7, 7.3, 8, 9, 9.2],
        "efficiency": [1, 0.6, 0.9, 0.8, 0],
    }
)
ACTIVE_SEGMENTS = list(SEGMENTS[SEGMENTS.efficiency > 0].itertuples())
TRUE_MIXING = Oscillation(sin2_2theta14=0.3, dm2_41_ev2=2.5)
SETTINGS = """
binning = { low_mev = 1, high_mev = 6, bins = 5 }
[segments]
files = "files"
map = { file = "map.csv" }
efficiencies = { file = "efficiencies.txt", columns = ["segment", "efficiency"] }
counts = { file = "counts{segment}.csv" }
response = "response{segment}.txt"
response_range_mev = [1.8, 9]
covariance = "covariance.txt"
fuel = [1, 0, 0, 0]
core_radius_m = 0.25
core_height_m = 0.6
segment_size_m = [0.2, 1, 0.3]
line_of_sight = [4, 0, 3]
"""


def build_response(segment):
    """Return a response [prompt bin, neutrino bin] whose width depends on the segment."""
    prompt_mev = NEUTRINO_EDGES_MEV[1:] - 1
    response = np.diff(norm.cdf(EDGES_MEV[:, None], prompt_mev, 0.1 * segment.segment**0.5), axis=0)
    return response / response.sum()


def compute_counts(mixing):
    """Integrate over the core, each segment and the energy, and return the counts [baseline bin, bin]."""
    points = qmc.Sobol(7, seed=0).random_base2(16)
    radius_m, angle = 0.25 * np.sqrt(points[:, 0]), 2 * np.pi * points[:, 1]
    sources_m = np.c_[radius_m * np.cos(angle), radius_m * np.sin(angle), 0.6 * (points[:, 2] - 0.5)]
    energy_mev = 1.8 + 7.2 * points[:, 6]
    flux, counts = build_huber_mueller_model()(energy_mev)[0], []
    for segment in ACTIVE_SEGMENTS:
        targets_m = segment.baseline_m * DIRECTION + SEGMENT_SIZE_M * (points[:, 3:6] - 0.5)
        distance_m = np.linalg.norm(targets_m - sources_m, axis=1)
        phase = 1.26693 * mixing.dm2_41_ev2 * distance_m / energy_mev
        weights = flux * (1 - mixing.sin2_2theta14 * np.sin(phase) ** 2) / distance_m**2
        spectrum = np.histogram(energy_mev, NEUTRINO_EDGES_MEV, weights=weights)[0]
        counts.append(1e3 * segment.efficiency * build_response(segment) @ spectrum)
    return np.add.reduceat(counts, [0, 2, 3])


@pytest.fixture(scope="module")
def settings_path(tmp_path_factory):
    """Write a release for TRUE_MIXING, whose spectrum is distorted by up to 30%."""
    directory = tmp_path_factory.mktemp("segments") / "files"
    directory.mkdir()
    counts = compute_counts(TRUE_MIXING) * [1.3, 0.8, 1, 1.2, 0.7]
    SEGMENTS.drop(columns="efficiency").to_csv(directory / "map.csv", index=False)
    np.savetxt(directory / "efficiencies.txt", SEGMENTS[["segment", "efficiency"]][::-1])
    np.savetxt(directory / "covariance.txt", np.diag(counts.ravel()) + 1e-4 * np.outer(counts, counts))
    for segment, fraction in zip(ACTIVE_SEGMENTS, [0.5, 0.5, 1, 1], strict=True):
        np.savetxt(directory / f"response{segment.segment}.txt", build_response(segment))
        spectrum = {"e_mev": EDGES_MEV[:-1] + 0.5, "counts": fraction * counts[segment.baseline_bin - 1]}
        pd.DataFrame(spectrum).to_csv(directory / f"counts{segment.segment}.csv", index=False)
    (directory.parent / "release.toml").write_text(SETTINGS)
    return directory.parent / "release.toml"


@pytest.fixture(scope="module")
def dataset(settings_path):
    return library.load(library.import_release(settings_path).save(settings_path.with_suffix(".h5")))


def compute_chi2(term, observed=None):
    return term.compute_chi2(term.observed[None] if observed is None else observed, term.mean)


@pytest.mark.parametrize("dm2_41_ev2", [0.5, 2.5, 9, 300, 1000])
def test_survival_matches_monte_carlo_of_the_geometry(dataset, dm2_41_ev2):
    mixing = Oscillation(sin2_2theta14=0.5, dm2_41_ev2=dm2_41_ev2)
    expected = compute_counts(mixing) / compute_counts(Oscillation()) if dm2_41_ev2 < 100 else 0.75
    assert dataset.data.compute_survival(mixing) == pytest.approx(expected, abs=3e-3)


def test_chi2_vanishes_at_the_true_mixing_for_any_spectrum(dataset):
    assert compute_chi2(SegmentedTerm(dataset.data, TRUE_MIXING, 0)) < 0.1
    assert compute_chi2(SegmentedTerm(dataset.data, Oscillation(), 0)) > 100


def test_toys_have_the_stated_chi2_moments(dataset):
    term = SegmentedTerm(dataset.data, TRUE_MIXING, 0)
    chi2 = compute_chi2(term, term.mean + np.random.default_rng(0).standard_normal((20_000, term.mean.size)))
    assert (10, chi2.mean(), chi2.var()) == pytest.approx(term.compute_chi2_moments(term.mean), rel=0.03)


def test_archive_gives_the_same_dataset_as_a_directory(dataset, settings_path, tmp_path):
    shutil.make_archive(tmp_path / "files", "zip", settings_path.parent, "files")
    from_archive = library.import_release(settings_path, changes=[f"segments.files='{tmp_path}/files.zip'"])
    assert np.array_equal(from_archive.data.node_weights, dataset.data.node_weights)
    assert from_archive.to_dataframe().equals(dataset.to_dataframe())
    assert "Baselines (m)" in repr(dataset)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("binning.bins=4", r"counts3.csv: has 5 rows, but \[binning\] has 4"),
        ("binning.high_mev=9", r"counts3.csv, line 3: e_mev is outside its bin"),
        ("segments.covariance=response3.txt", "is 5 × 18, but .* needs 15 × 15"),
        ("segments.response=response3.txt", "must contain {segment}"),
        ("segments.response='missing{segment}'", "missing3: "),
        ("segments.efficiencies.columns=['x', 'efficiency']", "needs a column segment"),
        ("segments.efficiencies.columns=['efficiency', 'segment']", "efficiency is 12"),
        ("segments.core_radius_m=2", "over 10% of the shortest"),
        ("segments.fuel=[1, 1, 0, 0]", "sum to 1"),
        ("systematics.protons.correlated=0.02", "has no effect here"),
    ],
)
def test_invalid_settings_are_rejected(settings_path, change, message):
    with pytest.raises(InputError, match=message):
        library.import_release(settings_path, changes=[change])


@pytest.mark.parametrize(
    ("command", "message"), [("decompose", "use `nuctl oscillate`"), ("export", "cannot rebuild")]
)
def test_commands_on_the_flux_reject_the_dataset(nuctl, dataset, tmp_path, command, message):
    assert message in nuctl(command, dataset.path, "-o", "output", cwd=tmp_path, code=2).stderr


def test_an_oscillation_fit_rejects_the_same_segments_twice(dataset):
    with pytest.raises(InputError, match="would count twice"):
        library.oscillate([dataset.path, dataset.path], free="sin2_2theta14")
