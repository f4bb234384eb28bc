"""Counts by period over a finer exposure, and responses and background shapes by detector and period."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import nuctl
from nuctl import Experiment, InputError, api

DAY_COUNT = 120
PERIOD_DAYS = ((0, 50), (60, 120))
SETTINGS = {
    "sampling": {"samples": DAY_COUNT, "sample_days": 1},
    "binning": {"bins": 3},
    "reactors": [
        {"name": "A", "cycle_days": 400, "outage_days": 20, "days_into_cycle": 380},
        {"name": "B", "days_into_cycle": 100},
    ],
    # The near detector is off during most of the outage of A, so a uniform live time would be wrong.
    "detectors": [
        {"name": "near", "baselines_m": [300, 900], "downtimes": [[22, 38], [50, 60]]},
        {"name": "far", "baselines_m": [1500, 1600], "downtimes": [[50, 60]], "live_fraction": 0.9},
    ],
    "corrections": {"non_equilibrium": False, "spent_fuel": False},
}
WIDE_RESPONSE = {"resolution": [0.02, 0.12, 0.03], "nonlinearity": "dayabay"}


def format_day(day):
    return str(np.datetime64("2020-01-01") + np.timedelta64(int(day), "D"))


def convert_to_dates(table):
    """Replace the sample numbers of the daily `table` by dates."""
    return table.assign(
        start=table["sample"].map(format_day), end=(table["sample"] + 1).map(format_day)
    ).drop(columns="sample")


def sum_by_period(table, keys, column, period_days=PERIOD_DAYS):
    """Sum `column` of the dated daily `table` over each period, separately for each value of `keys`."""
    return pd.concat(
        table[table["start"].between(format_day(start), format_day(end), inclusive="left")]
        .groupby(keys, as_index=False)[column]
        .sum()
        .assign(start=format_day(start), end=format_day(end))
        for start, end in period_days
    )


def sum_counts(table, period_days=PERIOD_DAYS):
    return sum_by_period(table, ["detector", "e_low_mev", "e_high_mev"], "counts", period_days)


def compute_expected_counts(dataset, pulls=None):
    """Return the counts [sample, detector, bin] that the flux model predicts for `dataset`."""
    model = dataset.data.build_samples().model
    return np.moveaxis(model.compute_expected_counts(dataset.reference.spectra, pulls), -1, 0)


def export_and_import(dataset, directory):
    api.export(dataset.save(directory / "dataset.h5"), directory)
    history, counts, livetime = (directory / f"{name}.csv" for name in ("history", "counts", "livetime"))
    return nuctl.import_counts(directory / "experiment.toml", history, counts, livetime=livetime)


@pytest.fixture(scope="module")
def daily_tables(tmp_path_factory):
    """The dated history, live time and noiseless counts of each day, with an efficiency that changes."""
    directory = tmp_path_factory.mktemp("daily")
    api.export(api.simulate(Experiment(**SETTINGS), directory / "dataset.h5", noiseless=True), directory)
    tables = {name: pd.read_csv(directory / f"{name}.csv") for name in ("history", "livetime", "counts")}
    for name, column in (("livetime", "efficiency"), ("counts", "counts")):
        tables[name][column] *= 1 - tables[name]["sample"] / 1000
    return {name: convert_to_dates(table) for name, table in tables.items()}


@pytest.fixture(scope="module")
def import_periods(daily_tables):
    """A function that imports the counts by period, with the given tables and settings replaced."""

    def import_with_changes(counts=None, livetime=None, **sections):
        return nuctl.import_counts(
            Experiment(**SETTINGS | sections),
            daily_tables["history"],
            sum_counts(daily_tables["counts"]) if counts is None else counts,
            livetime=daily_tables["livetime"] if livetime is None else livetime,
        )

    return import_with_changes


def test_daily_exposure_predicts_the_counts_by_period(import_periods, daily_tables):
    dataset = import_periods()
    assert dataset.counts.shape == (2, 2, 3)
    assert compute_expected_counts(dataset) == pytest.approx(dataset.counts, rel=1e-9)

    summed_livetime = sum_by_period(
        daily_tables["livetime"], ["detector"], "livetime_s", ((0, 50), (50, 60), (60, 120))
    )
    coarse_dataset = import_periods(livetime=summed_livetime)
    assert compute_expected_counts(coarse_dataset)[0, 0].sum() < 0.8 * dataset.counts[0, 0].sum()


def test_systematics_of_a_period_equal_the_sum_over_its_days(import_periods, daily_tables):
    by_period, by_day = import_periods(), import_periods(daily_tables["counts"])
    pull_names = list(by_day.data.build_samples().model.pulls)
    assert any("in cycle 2" in name for name in pull_names)
    pulls = dict(zip(pull_names, np.random.default_rng(0).standard_normal(len(pull_names)), strict=True))
    daily_shifts = compute_expected_counts(by_day, pulls) - by_day.counts
    expected = [daily_shifts[start:end].sum(axis=0) for start, end in PERIOD_DAYS]
    assert compute_expected_counts(by_period, pulls) - by_period.counts == pytest.approx(
        np.array(expected), rel=1e-4
    )


def test_long_samples_keep_the_cycles_of_a_finer_history(daily_tables):
    """Without a live time table, a refuelling inside the only sample still starts a cycle."""
    counts = sum_counts(daily_tables["counts"], [(0, DAY_COUNT)])
    detectors = [
        {key: value for key, value in section.items() if key != "downtimes"}
        for section in SETTINGS["detectors"]
    ]
    dataset = nuctl.import_counts(
        Experiment(**SETTINGS | {"detectors": detectors}), daily_tables["history"], counts
    )
    assert dataset.counts.shape == (1, 2, 3)
    assert "fractions by cycle 1 in cycle 2, A" in dataset.data.build_samples().model.pulls
    assert dataset.data.history.livetime_s.sum(axis=0) == pytest.approx(
        DAY_COUNT * 86_400 * np.array([1, 0.9])
    )


def test_counts_without_an_end_last_sample_days(import_periods, daily_tables):
    counts = sum_counts(daily_tables["counts"], [(day, day + 20) for day in range(0, DAY_COUNT, 20)])
    dataset = import_periods(counts.drop(columns="end"), sampling={"sample_days": 20})
    assert len(dataset.counts) == 6
    assert compute_expected_counts(dataset) == pytest.approx(dataset.counts, rel=1e-9)


@pytest.mark.parametrize("group_by", ["time", "f239", "fuel"])
def test_periods_can_be_grouped(import_periods, daily_tables, group_by):
    dataset = import_periods(sum_counts(daily_tables["counts"], [(day, day + 5) for day in range(0, 120, 5)]))
    samples = dataset.data.build_samples(group_by, 4)
    assert samples.values.shape == (2, 3, 4)
    assert samples.values.sum() == pytest.approx(dataset.counts.sum())
    assert samples.model.compute_expected_counts(dataset.reference.spectra) == pytest.approx(samples.values)


def test_periods_survive_saving_and_export(import_periods, tmp_path):
    dataset = import_periods()
    for copy in (export_and_import(dataset, tmp_path), nuctl.load(tmp_path / "dataset.h5")):
        assert copy.to_dataframe().equals(dataset.to_dataframe())
        assert compute_expected_counts(copy) == pytest.approx(dataset.counts, rel=1e-9)
    assert str(dataset.to_dataframe()["end"][0].date()) == format_day(50)


def test_stored_periods_must_cover_the_live_time(import_periods, tmp_path):
    dataset = import_periods()
    shortened = replace(dataset.data, count_days=dataset.data.count_days - [0, 5])
    with pytest.raises(InputError, match="the periods of 'count_days' do not match the live time"):
        nuctl.load(replace(dataset, data=shortened).save(tmp_path / "dataset.h5"))


@pytest.mark.parametrize(
    ("replacements", "message"),
    [
        ({"2020-02-20": "2020-02-20T12:00"}, "up to 2020-02-20T12:00:00 must start and end where rows"),
        ({"2020-04-30": "2020-05-30"}, "from 2020-03-01 up to 2020-05-30 must start and end where rows"),
        ({"2020-02-20": "2020-03-05"}, "2020-03-01 overlaps line"),
        ({"2020-02-20": "2020-02-15"}, "no period contains 2020-02-15, but detector near is live then"),
    ],
)
def test_invalid_periods_are_rejected(import_periods, daily_tables, replacements, message):
    with pytest.raises(InputError, match=message):
        import_periods(sum_counts(daily_tables["counts"]).replace(replacements))


def test_monitor_uses_the_periods_of_the_counts(import_periods):
    dataset = import_periods()
    monitoring = nuctl.monitor(dataset, spectra=dataset.reference.model, reactor="A", period_days=7)
    assert monitoring.days == pytest.approx(dataset.data.days)
    assert monitoring.value == pytest.approx(monitoring.declared, rel=1e-6)


def simulate_sections(sections, response=None, **settings):
    """Simulate 20 samples of the detector `sections` without noise."""
    experiment = Experiment(
        sampling={"samples": 20, "sample_days": 25},
        binning={"low_mev": 1, "high_mev": 7, "bins": 12},
        detectors=sections,
        response=response or {},
        **settings,
    )
    return nuctl.simulate(experiment, noiseless=True)


@pytest.fixture(scope="module")
def repaired_dataset():
    """Two detectors, of which the first has another response and efficiency from day 200 on."""
    return simulate_sections(
        [
            {"name": "D1"},
            {"name": "D2", "response": WIDE_RESPONSE},
            {"name": "D1", "start": 200, "response": WIDE_RESPONSE, "efficiency": 0.7},
        ],
        systematics={"protons": {"uncorrelated": 0.01}},
        backgrounds=[{"name": "flat", "events_per_day": [30, 60]}],
    )


def test_each_section_equals_an_experiment_with_its_response(repaired_dataset):
    expected = [
        simulate_sections([section], response, backgrounds=[{"name": "flat", "events_per_day": [rate]}])
        for section, response, rate in (
            ({}, None, 30),
            ({}, WIDE_RESPONSE, 60),
            ({"efficiency": 0.7}, WIDE_RESPONSE, 30),
        )
    ]
    is_live = np.column_stack([np.arange(20) < 8, np.ones(20), np.arange(20) >= 8])[..., None]
    assert repaired_dataset.detectors == ["D1", "D2", "D1 from day 200"]
    assert abs(expected[1].counts / expected[0].counts - 1).max() > 0.05
    for pulls in (None, {"energy scale": 1, "resolution": -1, "non-linearity 2": 1}):
        separate_counts = np.hstack([compute_expected_counts(dataset, pulls) for dataset in expected])
        assert compute_expected_counts(repaired_dataset, pulls) == pytest.approx(separate_counts * is_live)


def test_sections_of_one_detector_share_its_errors(repaired_dataset):
    shifts = compute_expected_counts(repaired_dataset, {"protons, D1": 1}) - repaired_dataset.counts
    assert shifts.sum(axis=(0, 2)) / repaired_dataset.counts.sum(axis=(0, 2)) == pytest.approx(
        [0.01, 0, 0.01], abs=1e-4
    )


def test_tables_name_each_detector_once(repaired_dataset, tmp_path):
    imported = export_and_import(repaired_dataset, tmp_path)
    for table in (pd.read_csv(tmp_path / "counts.csv"), repaired_dataset.to_dataframe()):
        assert len(table) == 20 * 2 * 12
        assert set(table["detector"]) == {"D1", "D2"}
    assert imported.counts == pytest.approx(repaired_dataset.counts)
    assert compute_expected_counts(imported) == pytest.approx(repaired_dataset.counts)


def test_fit_of_several_responses_recovers_the_truth(repaired_dataset):
    spectra = nuctl.decompose(repaired_dataset, method="chi2", toys=8).spectra
    assert abs((spectra.value - spectra.truth) / spectra.sigma).max() < 0.01


def test_section_may_start_at_a_date(import_periods):
    near, far = SETTINGS["detectors"]
    dataset = import_periods(detectors=[near, far, far | {"start": "2020-02-25", "protons": 1.5e30}])
    assert dataset.detectors == ["near", "far", "far from 2020-02-25"]
    expected = dataset.counts * np.array([1, 1, 1.5 / 1.43])[:, None]
    assert (expected.sum(axis=2) > 0).tolist() == [[True, True, False], [True, False, True]]
    assert compute_expected_counts(dataset) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"start": "2020-01-10"}, "inside the period from 2020-01-01; it must be at a boundary"),
        ({"start": 55}, "start is 55.0, but must be a date"),
        ({"start": "2020-03-01", "name": "other"}, "must follow a section of the same name"),
        ({}, "two are named 'far'"),
        ({"start": "2020-03-01", "response": {}}, r"the section \[response\] is required"),
    ],
)
def test_invalid_sections_are_rejected(import_periods, changes, message):
    with pytest.raises(InputError, match=message):
        import_periods(detectors=[*SETTINGS["detectors"], SETTINGS["detectors"][1] | changes])


@pytest.fixture
def shape_table():
    """Each detector and period has its own shape, of which the last bin is outside the binning."""
    shapes = {
        (0, "near"): [1, 0, 0, 1],
        (0, "far"): [0, 2, 0, 0],
        (1, "near"): [1, 1, 2, 0],
        (1, "far"): [0, 0, 5, 0],
    }
    rows = [
        (*map(format_day, PERIOD_DAYS[period]), detector, 2 * index + 2, 2 * index + 4, count)
        for (period, detector), counts in shapes.items()
        for index, count in enumerate(counts)
    ]
    return pd.DataFrame(rows, columns=["start", "end", "detector", "e_low_mev", "e_high_mev", "counts"])


@pytest.fixture
def import_background(import_periods, tmp_path):
    def import_with_shapes(table, **changes):
        table.to_csv(tmp_path / "shapes.csv", index=False)
        background = {"name": "radon", "table": tmp_path / "shapes.csv", "events_per_day": [2, 1]}
        return import_periods(backgrounds=[background | {"rate_uncertainty": 0.5} | changes])

    return import_with_shapes


def test_background_has_a_shape_by_detector_and_period(import_background, shape_table):
    # The near detector is live for 34 and 60 days, and the far one for 45 and 54.
    expected = np.array([[[34, 0, 0], [0, 45, 0]], [[30, 30, 60], [0, 0, 54]]])
    shared = import_background(shape_table.sample(frac=1, random_state=0))
    assert compute_expected_counts(shared) - shared.counts == pytest.approx(expected, abs=1e-4)
    actual = compute_expected_counts(shared, {"radon rate": 1}) - shared.counts
    assert actual == pytest.approx(1.5 * expected, abs=1e-4)

    independent = import_background(shape_table, correlated=False, correlated_in_time=False)
    actual = compute_expected_counts(independent, {"radon rate, far from 2020-03-01": 1}) - shared.counts
    assert actual == pytest.approx(expected * np.array([[1, 1], [1, 1.5]])[..., None], abs=1e-4)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda table: table[:12], "has no shape for detector far in the period from 2020-03-01"),
        (lambda table: table[:15], "line 14: this shape needs a row for each of the table's 4 bins"),
        (lambda table: table.replace("2020-02-20", "2020-03-02"), "has two shapes for detector near"),
        (lambda table: table.drop(columns="detector"), "line 6: repeats the bin of line 2"),
        (lambda table: table.replace("far", "farther"), "unknown detector"),
        (
            lambda table: table.replace({"counts": {5: 0}}),
            "line 14: this shape has no counts between 2 and 8",
        ),
        (
            lambda table: table[:8].drop(columns=["start", "end"]),
            "correlated_in_time is false, which requires",
        ),
    ],
)
def test_invalid_shape_tables_are_rejected(import_background, shape_table, edit, message):
    with pytest.raises(InputError, match=message):
        import_background(edit(shape_table), correlated_in_time=False)
