"""Every released file loads with the values that a release recorded. See released/README.md."""

import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from write_expected import compute_checksums, compute_results, extract_results, list_sources, read_arrays

import nuctl
from nuctl import api
from nuctl.formats.hdf5 import read_header
from nuctl.spectra.isotopes import MAIN_ISOTOPES
from nuctl.workflows import yields
from nuctl.workflows.decomposition.aggregation import aggregate_runs
from nuctl.workflows.loading import READERS

RELEASED_DIRECTORY = Path(__file__).with_name("released")
FORMAT_2_DIRECTORY = RELEASED_DIRECTORY / "2.0"
CHECKSUMS = pd.concat(
    pd.read_csv(path).assign(version=path.parent.name) for path in RELEASED_DIRECTORY.glob("*/checksums.csv")
)
KIND_BY_SOURCE = {
    f"{version}/{source}": read_header(RELEASED_DIRECTORY / version / source).kind
    for version in ("2.0", "3.0")
    for source in list_sources(RELEASED_DIRECTORY / version)
    if source.endswith(".h5")
}


@pytest.fixture
def format_2_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_2_DIRECTORY, tmp_path / "files"))


def split_smearing(smearing):
    """Return the blocks [isotope, bin, bin] that formats 1 and 2 stored, and assert that the rest is 0."""
    bin_count = len(smearing) // len(MAIN_ISOTOPES)
    blocks = np.einsum("ibic->ibc", smearing.reshape(2 * (len(MAIN_ISOTOPES), bin_count)))
    assert np.count_nonzero(blocks) == np.count_nonzero(smearing)
    return blocks


def label_spectrum_residuals_by_energy(arrays):
    """Relabel the published spectrum's residuals, which 0.2.0 numbered by row. Their values stay."""
    is_spectrum = arrays["residuals/series"] == b"joint/spectrum.h5"
    arrays["residuals/series"][is_spectrum] = b"joint/spectrum.h5: U235"
    arrays["residuals/against"][is_spectrum] = b"energy"
    arrays["residuals/place"][is_spectrum] = np.arange(2.5, 8)


def assert_same_arrays(path, expected_path, relative_tolerance=0.0, update_expected=None):
    arrays, expected_arrays = read_arrays(path), read_arrays(expected_path)
    if "spectra/band68" in arrays and np.ndim(expected_arrays.get("smearing")) == 3:
        arrays["smearing"] = split_smearing(arrays["smearing"])
    if update_expected:
        update_expected(expected_arrays)
    for key, expected in expected_arrays.items():
        if expected.dtype.kind == "f":
            tolerance = relative_tolerance * np.nan_to_num(abs(expected)).max(initial=0)
            np.testing.assert_allclose(
                arrays[key], expected, rtol=0, atol=tolerance, err_msg=key, strict=True
            )
        else:
            assert arrays[key].tolist() == expected.tolist(), key


def test_every_file_kind_has_a_stored_sample():
    intermediate_kinds = {"run", "shard", "hypothesis shard", "yield run", "yield chains", "yield folds"}
    intermediate_kinds |= {"yield fold results", "region campaign", "region shard"}
    assert set(KIND_BY_SOURCE.values()) == {*READERS, *intermediate_kinds}


@pytest.mark.parametrize(
    ("version", "source"),
    [
        pytest.param(version, source, marks=[pytest.mark.slow] if source.startswith("yields/") else [])
        for version, source in CHECKSUMS.groupby(["version", "source"]).groups
    ],
)
def test_results_match_the_stored_checksums(version, source):
    results = compute_results(RELEASED_DIRECTORY / version, source)
    if (version, source) == ("2.0", "joint/run"):  # 0.2.0 did not regularise a joint fit
        results = extract_results(aggregate_runs([FORMAT_2_DIRECTORY / source], regularise=False), "0.2.0")
    if source == "prompt/unfolded.h5" and version == "1.0":
        results["saved: smearing"] = split_smearing(results["saved: smearing"])
    for row in CHECKSUMS.query("version == @version and source == @source").itertuples():
        size, *checksums = compute_checksums(results[row.name])
        assert size == row.size, row.name
        # Yields are tabulated in single precision, and a bias is a difference of nearly equal numbers.
        assert checksums == pytest.approx([row.norm, row.projection], abs=1e-5 * row.norm + 1e-12), row.name


@pytest.mark.parametrize("source", KIND_BY_SOURCE)
def test_load_and_save_preserve_every_array(source, tmp_path):
    record, path = nuctl.load(RELEASED_DIRECTORY / source), RELEASED_DIRECTORY / source
    if KIND_BY_SOURCE[source] in READERS:
        assert_same_arrays(record.save(tmp_path / "saved.h5"), path)
    else:
        assert record.arrays.keys() == read_arrays(path).keys()


@pytest.mark.parametrize("name", ["prompt", "paper", "table", "joint"])
def test_aggregate_reproduces_stored_bands(name, tmp_path):
    directory = FORMAT_2_DIRECTORY / name
    api.aggregate(directory / "run", tmp_path / "bands.h5", regularise=False, figures=False)
    update_expected = label_spectrum_residuals_by_energy if name == "joint" else None
    assert_same_arrays(tmp_path / "bands.h5", directory / "bands.h5", 1e-6, update_expected)


def test_stored_toys_reproduce_the_confidence_region(tmp_path):
    directory = RELEASED_DIRECTORY / "3.0/oscillation"
    api.oscillate(directory / "region-toys", tmp_path / "region.h5", figures=False)
    assert_same_arrays(tmp_path / "region.h5", directory / "region.h5", 1e-6)


def test_bands_with_per_isotope_smearing_agree_with_their_run():
    stored, run = nuctl.load(FORMAT_2_DIRECTORY / "prompt/unfolded.h5"), FORMAT_2_DIRECTORY / "prompt/run"
    unregularised = aggregate_runs([run], unfold=True, regularise=False).spectra
    expected = unregularised.apply_flat_map(stored.smearing, stored.edges_mev)
    assert abs((stored.spectra.value - expected.value) / expected.sigma).max() < 0.01
    actual, expected = (nuctl.predict(source).total for source in (stored, run))
    assert abs((actual.value - expected.value) / expected.sigma).max() < 1
    with pytest.raises(nuctl.InputError, match="aggregate their run again"):
        nuctl.predict(stored, regularise=False)


@pytest.mark.parametrize(
    ("name", "datasets", "options"),
    [
        ("paper", ["paper/dataset.h5"], {"method": "chi2", "preset": "paper"}),
        ("table", ["table/dataset.h5"], {"method": "mcmc"}),
        ("joint", ["paper/dataset.h5", "joint/spectrum.h5", "table/dataset.h5"], {"method": "chi2"}),
        pytest.param("prompt", ["prompt/dataset.h5"], {"tuning": "prompt/tuning.h5"}, marks=pytest.mark.slow),
    ],
)
def test_format_2_run_can_be_extended(format_2_copy, name, datasets, options):
    stored = nuctl.load(f"{name}/bands.h5")
    toy_count = stored.quality.toys + 40
    run = api.decompose(datasets, f"{name}/run", toys=toy_count, cluster=api.Cluster(cores=1), **options)
    extended = api.load(run)
    assert (extended.quality.toys, extended.quality.failed) == (toy_count, 0)
    assert len(list(run.glob("shards/*.h5"))) == 2
    assert extended.yields.sigma == pytest.approx(stored.yields.sigma, rel=0.25)


def test_format_2_run_can_be_updated(format_2_copy):
    stored = nuctl.load("prompt/bands.h5")
    updated = api.load(
        api.decompose("prompt/later.h5", "updated", update="prompt/run", method="chi2", toys=40)
    )
    assert updated.quality.dof == stored.quality.dof + 8 * 2 * 6
    assert abs((updated.yields.value - stored.yields.value) / stored.yields.sigma).max() < 1.5


def test_stored_toys_reproduce_hypothesis_tests(tmp_path):
    api.hypotheses(FORMAT_2_DIRECTORY / "analyses/hypotheses-toys", tmp_path / "tests.h5", figures=False)
    assert_same_arrays(tmp_path / "tests.h5", FORMAT_2_DIRECTORY / "analyses/hypotheses.h5", 1e-6)


@pytest.mark.slow
def test_chains_and_folds_of_an_earlier_model_are_refused_and_kept(format_2_copy):
    Path("yields/scores.csv").unlink()
    expected_contents = {path: path.read_bytes() for path in Path("yields").rglob("*.h5")}
    inputs = yields.Inputs(measured=["yields/measured.csv"])
    message = "another release made it, with another model.*`force=True`"
    with pytest.raises(nuctl.InputError, match=message):
        yields.fit("yields/prior.h5", "yields/short.h5", inputs, chains=2, draws=10)
    options = {"leave_out": ["b"], "uninformed": False, "draws": 10, "csv": "yields/scores.csv"}
    with pytest.raises(nuctl.InputError, match=message):
        yields.validate("yields/prior.h5", inputs, **options)
    assert {path: path.read_bytes() for path in Path("yields").rglob("*.h5")} == expected_contents


@pytest.mark.parametrize(
    ("source", "keys"),
    [
        ("prompt/dataset.h5", ["counts", "fission_fractions", "efficiency", "transfer/slopes"]),
        ("table/dataset.h5", ["yields", "yield_covariance", "bins", "free_scale"]),
        ("prompt/run/run.h5", ["fit/dof", "operation/days", "operation/power_gw"]),
        ("joint/run/run.h5", ["data2/bins", "data1/operation/fission_fractions"]),
        ("joint/bands.h5", ["impacts/shifts", "agreement/names", "residuals/place", "quality/dof"]),
        ("summation/antineutrinos.h5", ["scan/value", "scan/sigma", "leaders/share"]),
        ("yields/posterior.h5", ["library_yield", "r_hat"]),
    ],
)
def test_missing_required_array_raises_input_error(source, keys, tmp_path):
    for key in keys:
        path = Path(shutil.copy(FORMAT_2_DIRECTORY / source, tmp_path))
        with h5py.File(path, "r+") as file:
            del file[key]
        with pytest.raises(nuctl.InputError, match=re.escape(f"{path}: the array '{key}' is missing")):
            nuctl.load(tmp_path if path.name == "run.h5" else path)


@pytest.mark.parametrize("source", ["prompt/bands.h5", "prompt/run/run.h5"])
def test_missing_stored_option_raises_input_error(source, tmp_path):
    path = Path(shutil.copy(FORMAT_2_DIRECTORY / source, tmp_path))
    with h5py.File(path, "r+") as file:
        file.attrs["settings"] = file.attrs["settings"].replace('"pearson": false, ', "")
    with pytest.raises(
        nuctl.InputError, match=re.escape(f"{path}: the setting 'options.pearson' is missing")
    ):
        nuctl.load(tmp_path if path.name == "run.h5" else path)
