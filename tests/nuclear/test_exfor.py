import io
import itertools
import math
import re
import tarfile
from pathlib import Path

import pandas as pd
import pytest

from nuctl.errors import InputError
from nuctl.formats.archives import Document
from nuctl.nuclear.measurements.exfor import compile_yields
from nuctl.nuclear.measurements.table import convert_compiled_rows, read_measured_table
from nuctl.nuclear.nuclides import TARGETS
from nuctl.workflows import yields

pytestmark = pytest.mark.xdist_group("exfor")


@pytest.fixture(scope="module")
def yields_directory(reference_data):
    return reference_data / "yields"


def format_entry(*subentries):
    common_subentry = (
        "SUBENT        19999001   20200101\nBIB                  2          2\nAUTHOR     (A.Author)\n"
        "REFERENCE  (J,PR/C,1,1,2020)\nENDBIB               2\nNOCOMMON             0          0\n"
        "ENDSUBENT            5\n"
    )
    return (
        f"ENTRY            19999   20200101\n{common_subentry}{''.join(subentries)}ENDENTRY             3\n"
    )


def format_subentry(cells, reaction="92-U-235(N,F)42-MO-99,CUM,FY", keywords=""):
    """Return a subentry with one point. `cells` maps headings to (value, unit); DATA defaults to 6%."""
    cells = {"DATA": (6.0, "PC/FIS")} | cells
    # A long reaction continues after each slash, and a heading is repeated by adding spaces to its key.
    reaction = re.sub(r"\)(/+)", r")\1\n           ", reaction)
    records = cells, [unit for _, unit in cells.values()], [str(value) for value, _ in cells.values()]
    lines = [line for record in records for line in itertools.batched(record, 6, strict=False)]
    table = "".join("".join(f"{field:11}" for field in line) + "\n" for line in lines)
    return (
        f"SUBENT        19999009   20200101\nBIB                  1          1\nREACTION   ({reaction})\n"
        f"{keywords}ENDBIB               1\nNOCOMMON             0          0\n"
        f"DATA{len(cells):18}          1\n"
        f"{table}ENDDATA              3\nENDSUBENT            9\n"
    )


def compile_text(text, target="U235"):
    return compile_yields(Path("e.x4"), [Document("e.x4", text)], TARGETS[target])


FAST_ENERGY = {"EN": (2.0, "MEV")}


@pytest.fixture(scope="module")
def all_exfor_rows(yields_directory, tmp_path_factory):
    """The U235 rows of all raw entries, imported in one call."""
    path = tmp_path_factory.mktemp("exfor") / "measured.csv"
    yields.import_exfor(
        [*sorted(yields_directory.glob("exfor/*.tar.gz")), *sorted(yields_directory.glob("exfor/*.x4"))], path
    )
    return pd.read_csv(path, dtype={"isomer": str, "subentry": str})


def test_import_exfor_reproduces_the_reference_table(yields_directory, all_exfor_rows):
    expected = pd.read_csv(
        yields_directory / "exfor/u235_measured.csv", dtype={"isomer": str, "subentry": str}
    )
    assert list(all_exfor_rows.columns[: expected.shape[1]]) == list(expected.columns)
    point_columns = expected.columns.drop(["uncertainty", "uncertainty_type"])
    sort_columns = ["subentry", "Z", "A", "energy_MeV", "yield", "uncertainty"]
    actual = all_exfor_rows[all_exfor_rows.subentry.isin(expected.subentry)][expected.columns]
    actual, expected = (
        table.drop_duplicates(point_columns).sort_values(sort_columns, ignore_index=True)
        for table in (actual, expected)
    )
    # The reference table includes no partial errors except ERR-S and ERR-SYS.
    is_partial = actual.uncertainty_type == "partial"
    assert (actual.uncertainty[is_partial] >= 0.999 * expected.uncertainty[is_partial].fillna(0)).all()
    for table in (actual, expected):
        table.loc[is_partial, ["uncertainty", "uncertainty_type"]] = None
    # It also ignores DECAY-FLAG, so it lacks the states of some products, whose rows name no ISOMER.
    is_flagged = expected.isomer.isna() & actual.isomer.notna()
    assert is_flagged.mean() < 0.02
    actual.loc[is_flagged, "isomer"] = None
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize(("entry", "percent"), [(23178, (4, 8)), (23709, (10, 10)), (32824, (14, 3, 7))])
def test_partial_errors_add_in_quadrature(all_exfor_rows, entry, percent):
    rows = all_exfor_rows[all_exfor_rows.entry == entry]
    assert rows.uncertainty.notna().all()
    rows = rows[rows.uncertainty_type == "partial"]
    assert (rows.uncertainty / rows["yield"]).median() == pytest.approx(math.hypot(*percent) / 100)


@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        ({"DATA-ERR1": (0.3, "PC/FIS"), "DATA-ERR2": (0.004, "PRT/FIS")}, 0.005),
        ({"ERR-S": (3.0, "PER-CENT"), "ERR-12": (4.0, "PER-CENT")}, 0.003),
        ({"ERR-S": (3.0, "PER-CENT"), "ERR-SYS": (4.0, "PER-CENT"), "ERR-1": (2.0, "PER-CENT")}, 0.003),
        ({"ERR-T": (10.0, "PER-CENT"), "ERR-1": (4.0, "PER-CENT")}, 0.006),
        ({"+DATA-ERR1": (0.3, "PC/FIS"), "-DATA-ERR1": (0.1, "PC/FIS")}, 0.002),
        ({"ERR-DIG": (0.01, "PC/FIS"), "ERR-HL": (1.0, "SEC"), "MONIT-ERR": (1.0, "PER-CENT")}, None),
        ({"DATA-ERR": (5.0, "PER-CENT"), "ERR-S": (3.0, "PER-CENT"), "ERR-1": (4.0, "PER-CENT")}, 0.003),
        ({"DATA-ERR": (1.0, "PER-CENT"), "ERR-S": (3.0, "PER-CENT"), "ERR-1": (4.0, "PER-CENT")}, 0.003),
    ],
)
def test_uncertainty_includes_each_error_component_once(errors, expected):
    assert compile_text(format_entry(format_subentry(FAST_ENERGY | errors))).rows.uncertainty[
        0
    ] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("description", "percent"),
    [("Total uncertainty", 5), ("Total systematic uncertainty", 50**0.5), ("Detector efficiency", 50**0.5)],
)
def test_error_that_is_described_as_the_total_is_not_added_to_its_parts(description, percent):
    errors = {f"ERR-{number}": (value, "PER-CENT") for number, value in enumerate((3.0, 4.0, 5.0), 1)}
    text = format_entry(format_subentry(FAST_ENERGY | errors, keywords=f"ERR-ANALYS (ERR-3) {description}\n"))
    assert compile_text(text).rows.uncertainty[0] == pytest.approx(0.06 * percent / 100)


def format_product_cells(charge, mass, suffix=""):
    return {f"ELEM{suffix or 'ENT'}": (float(charge), "NO-DIM"), f"MASS{suffix}": (float(mass), "NO-DIM")}


@pytest.mark.parametrize(
    ("branch", "nuclide", "isomer"),
    [
        ("CUM", "36-KR-85-M", "1"),
        ("IND", "36-KR-85-M", "1"),
        ("CUM", "36-KR-85-G", "0"),
        ("IND", "36-KR-85-G", ""),
        ("CUM", "36-KR-85", ""),
        ("CUM", "37-RB-86-M", ""),
    ],
)
def test_decay_flag_selects_the_state(branch, nuclide, isomer):
    cells = FAST_ENERGY | format_product_cells(36, 85) | {"DECAY-FLAG": (2.0, "NO-DIM")}
    keywords = f"DECAY-DATA ((1.)36-KR-85-M2,4.4HR)\n           ((2.){nuclide},4.4HR)\n"
    text = format_entry(format_subentry(cells, f"92-U-235(N,F)ELEM/MASS,{branch},FY", keywords))
    assert compile_text(text).rows.isomer.tolist() == [isomer]


def test_krypton_85_of_entry_21590_is_the_isomer(all_exfor_rows):
    assert all_exfor_rows.query("entry == 21590 and Z == 36 and A == 85").isomer.tolist() == ["1"]


RATIO = {"DATA": (0.5, "NO-DIM")}
THERMAL_REFERENCE = {"EN-DUM-DN": (0.0253, "EV")}
ZIRCONIUM, MOLYBDENUM = "(92-U-235(N,F)40-ZR-97,CUM,FY)", "(92-U-235(N,F)42-MO-99,CUM,FY)"
THERMAL_RATIO = f"({ZIRCONIUM}/{MOLYBDENUM})".replace("FY", "FY,,MXW")
MONITOR = {"monitor_kind": "cumulative", "monitor_Z": 42, "monitor_A": 99, "monitor_isomer": ""}
REFERENCE = {"reference_target": "U235", "reference_energy_MeV": 2.53e-8, "reference_beam": "thermal"}


@pytest.mark.parametrize(
    ("reaction", "cells", "expected"),
    [
        (f"{ZIRCONIUM}/{MOLYBDENUM}", {}, MONITOR),
        (f"{ZIRCONIUM}//{ZIRCONIUM}", THERMAL_REFERENCE, REFERENCE),
        (f"({ZIRCONIUM}/{MOLYBDENUM})//{THERMAL_RATIO}", THERMAL_REFERENCE, MONITOR | REFERENCE),
        (f"({ZIRCONIUM}/{MOLYBDENUM})/{THERMAL_RATIO}", {}, MONITOR | REFERENCE),
        (
            "(92-U-235(N,F)ELEM/MASS,CUM,FY)//(92-U-235(N,F)ELEM/MASS,CUM,FY)",
            format_product_cells(40, 97, "-NM") | format_product_cells(42, 99, "-DN"),
            MONITOR,
        ),
        (
            "92-U-235(N,F)40-ZR-97-M/T,CUM,FY/RAT",
            {},
            MONITOR | {"monitor_Z": 40, "monitor_A": 97, "isomer": "1"},
        ),
        (
            f"{ZIRCONIUM}/(92-U-235(N,F)MASS,CHN,FY)",
            {"MASS": (97.0, "NO-DIM")},
            {"kind": "fractional_cumulative"},
        ),
    ],
)
def test_ratio_names_its_monitor_and_reference(reaction, cells, expected):
    rows = compile_text(format_entry(format_subentry(FAST_ENERGY | RATIO | cells, reaction))).rows
    expected = {"kind": "relative_cumulative", "Z": 40, "A": 97, "energy_MeV": 2, "yield": 0.5} | expected
    row = rows.iloc[0].dropna().drop("reference_modifier", errors="ignore").to_dict()
    assert {name: row[name] for name in expected} == expected
    assert {name for name in row if name.startswith(("monitor", "reference"))} <= expected.keys()


@pytest.mark.parametrize(
    ("reaction", "cells", "reason"),
    [
        (f"{ZIRCONIUM}//{MOLYBDENUM}", RATIO | THERMAL_REFERENCE, "a sum or another"),
        (
            f"{ZIRCONIUM}//(92-U-235(N,F)MASS,CHN,FY)",
            RATIO | {"MASS-DN": (143.0, "NO-DIM"), "MASS-DN ": (144.0, "NO-DIM")},
            "a sum or another",
        ),
        (f"{ZIRCONIUM}/{MOLYBDENUM}", {"DATA": (3.0, "ARB-UNITS")}, "arbitrary units"),
        (
            "92-U-235(N,F)MASS,CHN,FY",
            {"MASS-MIN": (99.0, "NO-DIM"), "MASS-MAX": (100.0, "NO-DIM")},
            "a bin of masses",
        ),
    ],
)
def test_unusable_point_is_omitted_with_its_reason(reaction, cells, reason):
    rows, omitted = compile_text(format_entry(format_subentry(FAST_ENERGY | cells, reaction)))
    assert rows.empty and [key[1].startswith(reason) for key in omitted] == [True]


@pytest.mark.parametrize(
    ("target", "modifier", "energy", "beam", "energy_MeV"),
    [
        ("U235", "FIS", {"KT-DUMMY": (1.32, "MEV")}, "spectrum", 1.98),
        ("U235", "MXW", {"KT-K": (293.6, "K")}, "thermal", 1.5 * 2.53e-8),
        ("U235", "MXW", {"KT-K": (20.45, "DEG-C")}, "thermal", 1.5 * 2.53e-8),
        ("U235", "SPA", {"EN-DUMMY": (25300.0, "MICRO-EV")}, "thermal", 2.53e-8),
        ("U238", "SPA", {"EN-DUMMY": (0.0253, "EV")}, "spectrum", 1.5),
    ],
)
def test_spectrum_average_is_assigned_its_mean_fission_energy(target, modifier, energy, beam, energy_MeV):
    text = format_entry(format_subentry(energy, f"92-U-{target[1:]}(N,F)42-MO-99,CUM,FY,,{modifier}"))
    row = compile_text(text, target).rows.iloc[0]
    assert (row.beam, row.modifier, row.energy_MeV) == (beam, modifier, pytest.approx(energy_MeV, rel=1e-3))


@pytest.mark.parametrize("keyword", ["SUBENT  ", "NOSUBENT"])
def test_empty_subentries_are_skipped(keyword):
    before, after = (f"{keyword}      199990{number}   20200101\n" for number in ("02", "10"))
    rows = compile_text(format_entry(before, format_subentry(FAST_ENERGY), after)).rows
    assert rows[["Z", "A", "yield", "energy_MeV"]].values.tolist() == [[42, 99, 0.06, 2]]


def test_import_exfor_reports_entries_without_yields_and_continues(tmp_path):
    texts = {
        "valid": format_entry(format_subentry(FAST_ENERGY)),
        "other": format_entry(format_subentry(FAST_ENERGY, "92-U-238(N,F)42-MO-99,CUM,FY")),
        "empty": "ENTRY            19998   20200101\nENDENTRY             0\n",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    rows, omitted = yields.import_exfor([tmp_path / name for name in texts], tmp_path / "out.csv")
    assert len(rows) == 1 and omitted.entry.tolist() == ["19999", "empty"]
    assert "but of U238" in omitted.reason[0]
    for table in (convert_compiled_rows(rows), read_measured_table(tmp_path / "out.csv", TARGETS["U235"])):
        source = table[["modifier", "subentry", "author", "year"]].values.tolist()
        assert source == [["", "19999009", "A.Author", "2020"]]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text.replace("PC/FIS ", "MB     "), "subentry 12729002: DATA is in MB"),
        (lambda text: text.replace("92-U-235(N,F)", "92-U-238(N,F)"), "of U235, but of U238"),
        (lambda text: text[:9000], "entry 12729 is truncated"),
        (lambda text: text.replace("1.70  ", "1.7x  "), "DATA is not a number"),
        (lambda text: text.replace("ENDBIB", "ENDDATA", 1), "not valid EXFOR"),
    ],
)
def test_import_exfor_rejects_invalid_entries(yields_directory, tmp_path, edit, message):
    (tmp_path / "bad.x4").write_text(edit((yields_directory / "exfor/12729.x4").read_text()))
    with pytest.raises(InputError, match=message):
        yields.import_exfor([tmp_path / "bad.x4"], tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()


def test_import_exfor_accepts_archive_with_bom_crlf_and_record_numbers(yields_directory, tmp_path):
    text = (yields_directory / "exfor/12729.x4").read_text()
    padded_text = (
        "\ufeffREQUEST 1\r\n" + "".join(f"{line:66}1272900200001\r\n" for line in text.splitlines()) + "\r\n"
    )
    with tarfile.open(tmp_path / "saved.tar.gz", "w:gz") as archive:
        member = tarfile.TarInfo("entry.txt")
        member.size = len(padded_text.encode())
        archive.addfile(member, io.BytesIO(padded_text.encode()))
    text_rows, _ = yields.import_exfor([yields_directory / "exfor/12729.x4"], tmp_path / "plain.csv")
    archive_rows, _ = yields.import_exfor([tmp_path / "saved.tar.gz"], tmp_path / "packed.csv")
    assert len(text_rows) == 319 and text_rows.equals(archive_rows)
