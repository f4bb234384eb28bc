"""The import of Daya Bay's installed data release."""

import json

import numpy as np
import pandas as pd
import pytest
from independent_generator import read_release_table

from nuctl import Experiment, InputError, api, decompose, import_counts, import_release, load

pytestmark = pytest.mark.xdist_group("dayabay_release")


@pytest.fixture(scope="module")
def release_path(nuctl, tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    assert "zenodo.17587229" in nuctl("import", "--release", "dayabay", cwd=directory).stderr
    return directory / "dataset.h5"


@pytest.mark.slow
def test_release_is_not_rejected_and_gives_the_published_mean_yield(nuctl, release_path):
    nuctl("decompose", "--toys", 20, "--cores", 1, cwd=release_path.parent)
    summary = json.loads(nuctl("aggregate", "--json", "--no-figures", cwd=release_path.parent).stdout)
    assert (summary["verdict"], summary["dof"], summary["total_only"]) == ("good", 520, True)
    assert summary["chi2"] == pytest.approx(556, abs=5)
    assert summary["total"]["value"] == pytest.approx(5.84, abs=0.07)
    assert summary["total"]["sigma"] == pytest.approx(0.0193 * 5.84, rel=0.05)


@pytest.mark.slow
def test_release_keeps_all_detectors_cores_and_events(release_path):
    dataset = load(release_path)
    detectors = dataset.settings["experiment"]["detectors"]
    assert np.shape([detector["baselines_m"] for detector in detectors]) == (8, 6)
    assert (detectors[7]["name"], detectors[7]["baselines_m"][5]) == ("AD34", 1533.18)
    assert dataset.counts.shape == (3, 8, 26)
    assert dataset.counts.sum() == 5_546_118
    assert np.argwhere(dataset.counts.sum(axis=2) == 0).tolist() == [[0, 3], [0, 7], [2, 0]]


@pytest.mark.slow
def test_backgrounds_match_the_rates_by_period(release_path):
    """The release's table by period is independent of its daily rates of accidentals, which nuctl reads."""
    dataset = load(release_path)
    samples, background_count = dataset.data.build_samples(), 9 * 3
    transfer, exposure = samples.transfer.nominal[..., -background_count:], samples.exposure
    actual = (transfer @ exposure.columns[:, -background_count:]).sum(axis=1)
    for sample, period in enumerate(("6AD", "8AD", "7AD")):
        table = read_release_table("dayabay_dataset/dayabay_background_rates", period)
        rates = np.array([table[name][::2].sum() for name in dataset.detectors])
        assert actual[:, sample] == pytest.approx(rates * exposure.live_days[:, sample], rel=2e-3)
    # One pull per sample for two sources, per hall and period for two, and one for AmC.
    assert sum(pull.source == "background" for pull in samples.model.pulls.values()) == 2 * 21 + 2 * 9 + 1


@pytest.mark.slow
def test_exported_tables_import_to_the_same_dataset(release_path, tmp_path):
    api.export(release_path, tmp_path)
    history, counts, livetime = (tmp_path / f"{name}.csv" for name in ("history", "counts", "livetime"))
    actual = import_counts(
        tmp_path / "experiment.toml", history, counts, livetime=livetime
    ).data.build_samples()
    expected = load(release_path).data.build_samples()
    assert np.array_equal(actual.values, expected.values)
    assert actual.transfer.is_close(expected.transfer)
    assert actual.exposure.columns == pytest.approx(expected.exposure.columns, rel=1e-6)


@pytest.mark.slow
def test_total_spectrum_matches_the_published_one(reference_data):
    published = pd.read_csv(reference_data / "reactor/dayabay2025/prompt_spectra.csv")
    settings = Experiment(
        binning={"edges_mev": [*published["e_lo"], 8]}, systematics={"efficiency": {"uncorrelated": 0.002}}
    )
    dataset = import_release("dayabay", experiment=settings)
    assert dataset.settings["experiment"]["systematics"]["efficiency"] == {
        "correlated": 0.0193,
        "uncorrelated": 0.002,
    }
    total = decompose(dataset, method="chi2", toys=2).total
    deviations = (total.value - published["total"]) / published["total_err"]
    assert abs(deviations).max() < 1


@pytest.mark.parametrize(
    ("name", "sections", "message"),
    [
        ("juno", {}, "the release is 'juno', but must be 'dayabay'"),
        ("dayabay", {"detectors": [{}]}, "detectors is set, but Daya Bay's release defines that section"),
        ("dayabay", {"binning": {"bins": 7}}, "2.85714 MeV is not an edge of Daya Bay's release"),
    ],
)
def test_invalid_requests_are_rejected(name, sections, message):
    with pytest.raises(InputError, match=message):
        import_release(name, experiment=Experiment(**sections))


def test_release_takes_no_other_input(nuctl, tmp_path):
    process = nuctl("import", "--release", "dayabay", "--livetime", "livetime.csv", cwd=tmp_path, code=2)
    assert "--release takes only" in process.stderr
