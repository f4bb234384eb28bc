"""Small inputs that are easy to misparse, each with its expected result."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nuctl
from nuctl import Experiment, InputError, api
from nuctl.formats.dates import format_date
from nuctl.spectra.flux_models import read_model

FRACTIONS = {"f235": 0.56, "f238": 0.08, "f239": 0.3, "f241": 0.06}
DAYS = {"start": ["2020-01-01", "2020-01-02"], "end": ["2020-01-02", "2020-01-03"]}
NEAR_DETECTOR = Experiment(binning={"bins": 1}, detectors=[{"baselines_m": [360], "efficiency": 0.8}])


@pytest.fixture
def enter_case_directory(reference_data, monkeypatch):
    """Return a function that changes to the read-only directory of a named case."""
    return lambda name: monkeypatch.chdir(reference_data.parent / "cases" / name)


def fit_dataset(dataset, **options):
    return nuctl.decompose(dataset, **{"method": "chi2", "toys": 20} | options)


def import_two_day_records(power_columns=None, livetime_columns=None, counts=300):
    history = DAYS | FRACTIONS | (power_columns or {"power_gw": 2.9})
    counts = DAYS | {"e_low_mev": 2, "e_high_mev": 8, "counts": counts}
    return nuctl.import_counts(
        NEAR_DETECTOR, history, counts, livetime=DAYS | (livetime_columns or {"livetime_s": 80_000})
    )


def test_table_with_energy_bins_is_fitted_per_bin(enter_case_directory):
    enter_case_directory("energy-binned-table")
    bands = fit_dataset(nuctl.import_table("two.csv", covariances=["two_cov.csv"]))
    assert bands.spectra.bins == 2
    assert bands.yields["U235"].value == pytest.approx(6.1, abs=0.15)


def test_response_normalized_to_unit_total_is_rejected(enter_case_directory, tmp_path):
    enter_case_directory("response-total-one")
    api.export(api.simulate("rows1.toml", tmp_path / "dataset.h5"), tmp_path)
    tables = tmp_path / "history.csv", tmp_path / "counts.csv"
    assert nuctl.import_counts("rows1.toml", *tables).counts.shape == (146, 1, 3)
    with pytest.raises(InputError, match=r"total1\.csv: the matrix sums to 1 "):
        nuctl.import_counts("total1.toml", *tables)


@pytest.mark.parametrize(
    ("case_name", "settings", "message"),
    [
        ("prior-wrong-unit", "cm2.toml", r"cm2\.csv, line 3: .* look like cm2/fission/MeV"),
        ("background-in-kev", "e.toml", r"kev\.csv, line 2: .* look like keV"),
    ],
)
def test_unit_error_message_names_the_likely_unit(enter_case_directory, case_name, settings, message):
    enter_case_directory(case_name)
    with pytest.raises(InputError, match=message):
        nuctl.simulate(settings)


def test_percent_errors_equal_absolute_errors(enter_case_directory, tmp_path):
    enter_case_directory("percent-errors")
    percent_cells = (
        Path("percent.csv").read_text().replace(" (%)", "").replace("\n", "%\n").replace("sigma%", "sigma")
    )
    (tmp_path / "cells.csv").write_text(percent_cells)
    absolute, *relative_datasets = (
        nuctl.simulate("absolute.toml", changes=[f"priors.U235.measurement={path}"])
        for path in ("absolute.csv", "percent.csv", tmp_path / "cells.csv")
    )
    for dataset in relative_datasets:
        assert dataset.priors.sigma[0] == pytest.approx([0.03, 0.03, 0.01], rel=0.002)
    assert fit_dataset(relative_datasets[0]).yields["U235"].sigma == pytest.approx(
        fit_dataset(absolute).yields["U235"].sigma, rel=0.002
    )


def test_utc_offset_is_applied_to_dates(enter_case_directory):
    enter_case_directory("utc-plus-8")
    assert (
        format_date(nuctl.import_counts("e.toml", "h.csv", "c.csv").data.history.days[0, 0]) == "2020-03-03"
    )


def test_flux_table_accepts_a_unit_in_only_one_heading(enter_case_directory):
    enter_case_directory("unit-in-header")
    assert set(read_model(Path("spectrum_onehead.csv")).curves) == {"U235", "Pu239"}


@pytest.mark.parametrize(
    ("table", "relative"),
    [
        ("unit-in-header/evolution_unithead.csv", None),
        ("spreadsheets/evolution_cp1252.csv", None),
        ("spreadsheets/evolution_utf16.csv", None),
        (None, "covariance-forms/cov_hep.csv"),
        (None, "covariance-forms/cov_tril.csv"),
        ("../data/reactor/dayabay2017/as_published/flux_data.txt", "published"),
    ],
)
def test_dayabay_table_imports_identically_from_other_formats(
    enter_case_directory, reference_data, table, relative
):
    enter_case_directory(".")
    data_directory = reference_data / "reactor/dayabay2017"
    reference_files = [
        data_directory / name for name in ("evolution.csv", "cov_stat.csv", "cov_syst_relative.csv")
    ]
    alternative_files = [table or reference_files[0], reference_files[1], relative or reference_files[2]]
    if relative == "published":
        alternative_files[1:] = (
            data_directory / "as_published/cov_stat.txt",
            data_directory / "as_published/cov_syst.txt",
        )
    actual, expected = (
        nuctl.import_table(rows, covariances=[stat], relative_covariances=[syst]).data
        for rows, stat, syst in (alternative_files, reference_files)
    )
    for name in ("fission_fractions", "yields", "yield_covariance", "relative_covariance"):
        assert getattr(actual, name) == pytest.approx(getattr(expected, name)), name


def test_two_word_heading_is_parsed_as_one_column(enter_case_directory):
    enter_case_directory("two-word-header")
    dataset = nuctl.import_table("before.txt", covariances=["cov.csv"])
    assert dataset.counts.tolist() == [5.99, 5.9, 5.81]
    assert dataset.remarks == ("before.txt: took f235, f238, f239, f241, yield; ignored 'Bin Nr.'.",)


def test_ambiguous_eff_column_is_rejected(enter_case_directory):
    enter_case_directory("eff-column")
    with pytest.raises(InputError, match=r"l\.csv, line 2: .*'eff'.* efficiency to .* efficiency_factor"):
        nuctl.import_counts("e.toml", "h.csv", "c.csv", livetime="l.csv")
    for name, expected_efficiency in (("efficiency", 0.75), ("efficiency_factor", 0.6)):
        livetime_columns = pd.read_csv("l.csv", comment="#").rename(columns={"eff": name})
        history = nuctl.import_counts("e.toml", "h.csv", "c.csv", livetime=livetime_columns).data.history
        assert history.efficiency == pytest.approx(expected_efficiency)


def test_livetime_may_exceed_the_sample_duration(enter_case_directory, tmp_path):
    enter_case_directory("livetime-spills-over")
    dataset_path = api.import_counts(
        "h.csv", "c.csv", tmp_path / "dataset.h5", config="e.toml", livetime="l.csv"
    )
    assert nuctl.load(dataset_path).data.history.livetime_s.sum() == 240_000


def test_top_level_th1_is_accepted_for_a_single_sample(enter_case_directory):
    enter_case_directory("root-top-level-th1")
    dataset = nuctl.import_counts("e.toml", "h.csv", "c.root")
    assert dataset.counts.tolist() == [[[500]]]
    assert "has 500 counts, but the set-up predicts 10," in dataset.remarks[-1]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["chi2", "cnn"])
def test_single_bin_fit_with_u235_prior_converges(enter_case_directory, method):
    enter_case_directory("no-convergence")
    bands = fit_dataset(nuctl.simulate("heu235.toml"), method=method)
    assert bands.quality.failed == 0
    assert abs(bands.yields.value - bands.yields.truth)[0] < 3 * bands.yields.sigma[0]


@pytest.mark.slow
def test_cnn_fit_reports_excessive_counts_per_bin(enter_case_directory):
    enter_case_directory("no-convergence")
    with pytest.raises(nuctl.NuctlError, match=r"\de\+10 counts in a bin"):
        fit_dataset(nuctl.simulate("huge.toml"), method="cnn")


def test_zero_shape_uncertainty_preserves_the_rate_prior():
    changes = ["priors.U238.shape_uncertainty=0", "sampling.samples=73", "binning.bins=3"]
    value, sigma = fit_dataset(nuctl.simulate(changes=changes)).yields["U238"]
    assert (value, sigma) == (pytest.approx(10, abs=1.5), pytest.approx(0.95, abs=0.1))


def test_covariance_in_cm4_is_rejected():
    table = {name: [fraction] * 2 for name, fraction in FRACTIONS.items()} | {"yield": [5.9, 5.8]}
    with pytest.raises(InputError, match=r"look like \(cm2/fission\)\^2"):
        nuctl.import_table(table, covariances=[1e-3 * np.eye(2), 1e-88 * np.ones((2, 2))])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"livetime_columns": {"livetime_s": 22.2}}, "look like hours"),
        (
            {"livetime_columns": {"livetime_s": 100_000}},
            "live for 200000 s in total, but the samples last 172800 s",
        ),
        (
            {"power_columns": {"power_mw": 2.9}},
            "has 600 counts, but the set-up predicts 1; check the units of the power",
        ),
        ({"counts": 3}, "has 6 counts, but the set-up predicts 6"),
    ],
)
def test_import_counts_rejects_wrong_units(columns, message):
    with pytest.raises(InputError, match=message):
        import_two_day_records(**columns)


def test_import_counts_converts_units_in_headings():
    converted, expected = (
        import_two_day_records({"Power (MWth)": 2900}, {"livetime [h]": 80_000 / 3600}),
        import_two_day_records(),
    )
    assert converted.data.history.compute_channel_exposure() == pytest.approx(
        expected.data.history.compute_channel_exposure()
    )
    assert "'Power (MWth)' as power_gw" in converted.remarks[0]
    assert not any("warning" in remark for remark in converted.remarks)
