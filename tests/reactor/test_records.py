"""The import of an experiment's records from tables and ROOT files."""

import re
from datetime import date, timedelta

import numpy as np
import pytest
import uproot

import nuctl
from nuctl import api
from nuctl.errors import InputError
from nuctl.formats.root import build_histogram

EXPERIMENT = api.Experiment(
    sampling={"samples": 6, "sample_days": 7},
    binning={"bins": 3},
    reactors=[{"name": "A", "cycle_days": 21, "outage_days": 7}, {"name": "=B", "days_into_cycle": 300}],
    detectors=[
        {"name": "near", "baselines_m": [400, 600], "downtimes": [[7, 14]]},
        {"name": "far", "baselines_m": [1500, 1600], "live_fraction": 0.9},
    ],
)
FIRST_DAY = date(2020, 3, 1)


@pytest.fixture(scope="module")
def exported_records(tmp_path_factory):
    """The simulated dataset, the text of its exported tables by name, and the path of its settings."""
    directory = tmp_path_factory.mktemp("records")
    api.export(api.simulate(EXPERIMENT, directory / "dataset.h5"), directory)
    tables = {name: (directory / f"{name}.csv").read_text() for name in ("history", "livetime", "counts")}
    return nuctl.load(directory / "dataset.h5"), tables, directory / "experiment.toml"


@pytest.fixture
def simulated_counts(exported_records):
    return next(exported_records[0].data.iter_slices())


@pytest.fixture
def import_records(exported_records, tmp_path):
    """A function that imports the exported tables after applying a text edit to each named one."""

    def import_with_edits(write_root=None, **edits):
        paths = {name: tmp_path / f"{name}.csv" for name in exported_records[1]}
        for name, text in exported_records[1].items():
            paths[name].write_text(edits.get(name, str)(text))
        if write_root:
            with uproot.recreate(tmp_path / "counts.root") as file:
                write_root(file)
            paths["counts"] = tmp_path / "counts.root"
        return nuctl.load(
            api.import_counts(**paths, output=tmp_path / "imported.h5", config=exported_records[2])
        )

    return import_with_edits


def assert_same_samples(imported, original):
    actual, expected = imported.data.build_samples(), original.data.build_samples()
    assert np.array_equal(actual.values, expected.values)
    assert actual.exposure.columns == pytest.approx(expected.exposure.columns, rel=1e-9)
    assert actual.transfer.is_close(expected.transfer)
    assert imported.truth.spectra is None


def build_date_edits(date_format):
    """Return edits that replace the sample numbers of all tables with start and end dates."""

    def edit_text(text):
        def format_interval(match):
            return ",".join(
                (FIRST_DAY + timedelta(7 * (int(match[0]) + k))).strftime(date_format) for k in (0, 1)
            )

        return re.sub(r"(?m)^\d+", format_interval, text).replace("sample", "Start,End")

    return dict.fromkeys(("history", "livetime", "counts"), edit_text)


def build_line_remover(line):
    return lambda text: "".join(row for number, row in enumerate(text.splitlines(True), 1) if number != line)


def test_records_round_trip_through_export(import_records, exported_records):
    assert_same_samples(import_records(), exported_records[0])
    assert ",'=B," in exported_records[1]["history"]


@pytest.mark.parametrize(
    "date_format", ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%d/%m/%Y", "%d %b %Y", "%Y-%m-%dT08:00+08:00"]
)
def test_import_accepts_common_date_formats(import_records, exported_records, date_format):
    imported = import_records(**build_date_edits(date_format))
    assert_same_samples(imported, exported_records[0])
    assert imported.data.history.days[0, 0] == (FIRST_DAY - date(1970, 1, 1)).days


def test_daily_history_is_averaged_over_the_samples(import_records, exported_records):
    def expand_to_days(text):
        header, *rows = (row.split(",") for row in text.splitlines())
        days = [(FIRST_DAY + timedelta(7 * int(row[0]) + k), row[1:]) for row in rows for k in range(7)]
        lines = [f"{day},{day + timedelta(1)},{','.join(rest)}" for day, rest in days]
        return "\n".join([",".join(["start", "end", *header[1:]]), *lines])

    assert_same_samples(
        import_records(**build_date_edits("%Y-%m-%d") | {"history": expand_to_days}), exported_records[0]
    )


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        (
            {"history": build_line_remover(4)},
            "history.csv, line 5: there is a gap for reactor A from sample 1",
        ),
        (
            {"history": lambda text: text + text.splitlines()[3]},
            "history.csv, line 14: sample 1 overlaps line 4",
        ),
        ({"history": build_line_remover(13)}, "history.csv, line 11: reactor =B ends here"),
        (
            {"history": lambda text: text.replace("power_gw", "power")},
            "the column power needs its unit",
        ),
        (
            {"history": lambda text: re.sub(r"(?m)^0,A,[^,]+", "0,A,2900", text)},
            "line 2: power_gw is 2900 GW.*look like MW",
        ),
        (
            {"livetime": lambda text: text.replace("3,far", "3,farther")},
            "livetime.csv, line 9: .*unknown detector",
        ),
        ({"livetime": lambda text: text.replace("0.8025", "80.25")}, "line 2: efficiency is 80.25.*like %"),
        (
            {"counts": build_line_remover(3)},
            "counts.csv, line 2: there is a gap.*sample 0, detector near, 4 to 6 MeV",
        ),
        (
            {"counts": lambda text: text + text.splitlines()[1]},
            "line 38: repeats the sample, detector and bin of line 2",
        ),
        (
            {"counts": lambda text: text.replace("0,far,4.0,6.0", "0,far,4.0,5.5")},
            "line 6: 4 to 5.5 MeV is not one of the bins",
        ),
        (
            {"counts": lambda text: text.replace("0,near,2.0,4.0,", "0,near,2.0,4.0,-")},
            "line 2: counts .* at least 0",
        ),
        (
            {"counts": lambda text: text.replace("1,near,2.0,4.0,0", "1,near,2.0,4.0,5")},
            "line 8: counts must be 0",
        ),
        ({"counts": build_date_edits("%Y-%m-%d")["counts"]}, "counts.csv: needs the column sample"),
    ],
)
def test_table_errors_name_the_line(import_records, tmp_path, edits, message):
    with pytest.raises(InputError, match=message):
        import_records(**edits)
    assert not (tmp_path / "imported.h5").exists()


def test_root_histograms_with_finer_bins_are_rebinned(import_records, exported_records, simulated_counts):
    fine_counts, edges = (
        np.pad(np.repeat(simulated_counts, 2, axis=2) / 2, [(0, 0), (0, 0), (1, 1)], constant_values=9),
        np.arange(1.0, 10),
    )

    def write_objects(file):
        file["Near"] = (fine_counts[:, 0], np.arange(7.0), edges)
        for sample in range(6):
            file[f"far/{sample}"] = (fine_counts[sample, 1], edges)

    assert_same_samples(import_records(write_root=write_objects), exported_records[0])


def expand_to_events(counts):
    sample, detector, energy = np.repeat(
        np.indices(counts.shape).reshape(3, -1), counts.ravel().astype(int), axis=1
    )
    return sample, detector, 3.0 + 2 * energy


def test_root_event_lists_per_detector_are_binned_by_timestamp(
    import_records, exported_records, simulated_counts
):
    sample, detector, energy = expand_to_events(simulated_counts)
    time_s = 86400.0 * ((FIRST_DAY - date(1970, 1, 1)).days + 7 * sample + 3)

    def write_objects(file):
        for detector_index, name in enumerate(["near", "far"]):
            file.mktree(name, {"time_s": "f8", "energy_mev": "f4"})
            file[name].extend(
                {
                    "time_s": time_s[detector == detector_index],
                    "energy_mev": energy[detector == detector_index],
                }
            )

    assert_same_samples(
        import_records(write_root=write_objects, **build_date_edits("%Y-%m-%d")), exported_records[0]
    )


def test_root_event_list_with_a_detector_branch_is_split_by_detector(
    import_records, exported_records, simulated_counts
):
    sample, detector, energy = expand_to_events(simulated_counts)
    events = {
        "sample": sample,
        "Energy_MeV": energy,
        "detector": np.array(["near", "far"])[detector].tolist(),
    }
    assert_same_samples(
        import_records(write_root=lambda file: file.update(events=events)), exported_records[0]
    )


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        ({"other": (np.ones((6, 3)), np.arange(7.0), np.arange(2.0, 9, 2))}, "unknown detector 'other'"),
        (
            {"far": (np.ones((6, 3)), np.arange(7.0), np.arange(2.0, 9, 2))},
            "detector near at sample 0 has no counts",
        ),
        ({"far": (np.ones((6, 2)), np.arange(7.0), np.arange(2.0, 9, 3))}, "far: has no bin edge at 4 MeV"),
        ({"far": (np.ones(3), np.arange(2.0, 9, 2))}, "far: is one spectrum, but there are 6 samples"),
        ({"far": (np.ones((6, 3)) / 3, np.arange(7.0), np.arange(2.0, 9, 2))}, "far: has 0.333333 events"),
        (
            {"far/0": build_histogram(np.ones(3), np.ones(3) / 2, np.arange(2.0, 9, 2), "", "")},
            "far/0: is weighted",
        ),
        ({"far": {"sample": [0], "energy_mev": [3.0], "weight": [0.5]}}, "entry 0: the event has a weight"),
        ({"far": {"sample": [0], "energy_mev": [3000.0]}}, "look like keV"),
        (
            {"far": {"sample": np.array([0, 6]), "energy_mev": np.ones(2)}},
            "far, entry 1: sample lies outside",
        ),
    ],
)
def test_root_errors_name_the_object(import_records, objects, message):
    with pytest.raises(InputError, match=message):
        import_records(write_root=lambda file: file.update(objects))
