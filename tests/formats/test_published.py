"""Tables and matrices in the layouts, encodings and containers of publications and spreadsheets."""

import bz2
import gzip
import lzma
import tarfile
import zipfile
from compression import zstd
from datetime import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nuctl.errors import InputError
from nuctl.formats import hepdata
from nuctl.formats.archives import read_documents
from nuctl.formats.dates import format_date, read_dates
from nuctl.formats.root import open_root, write_root
from nuctl.formats.tables import Column, Quantity, read_covariance, read_matrix, read_table

TABLE = "# in cm²/fission, ± 2 %\r\nf235,yield\r\n0.63,5.99\r\n0.57,5.9\r\n"
MATRIX = [[4.0, 0.5, 0.25], [0.5, 5.0, 0.75], [0.25, 0.75, 6.0]]
ELEMENTS = [(i, j, MATRIX[i][j]) for i in range(3) for j in range(3)]
MATRIX_LAYOUTS = {
    "words as labels": "   a  b  c\na 4\t 0.5 0.25\nb 0.5 5 0.75\nc 0.25 0.75 6",
    "labels on top": "Covariance 2025\na,b,c\n4,0.5,0.25\n0.5,5,0.75\n0.25,0.75,6",
    "pandas": pd.DataFrame(MATRIX).to_csv(),
    "pandas without an index": pd.DataFrame(MATRIX).to_csv(index=False),
    "pandas without a header": pd.DataFrame(MATRIX).to_csv(header=False),
    "numbers as labels": "f239;0,34;0,3;0,25\n0,34;4;0,5;0,25\n0,3;0,5;5;0,75\n0,25;0,25;0,75;6",
    "numbers as labels, aligned": pd.DataFrame(MATRIX, [2.5, 3.5, 4.5], [2.5, 3.5, 4.5]).to_string(),
    "lower triangle": "Table 1\n4\n0.5,5\n0.25,0.75,6",
    "lower triangle from a spreadsheet": "4;;\n0,5;5;\n0,25;0,75;6",
    "labelled lower triangle": "  a b c\na 4\nb 0.5 5\nc 0.25 0.75 6",
    "upper triangle": "4,0.5,0.25\n,5,0.75\n,,6",
    "upper triangle, aligned": "4 0.5 0.25\n  5   0.75\n      6",
    "entries": "#: name: cov\ni,j,cov\n" + "".join(f"{i},{j},{value}\n" for i, j, value in ELEMENTS[::-1]),
    "entries of a triangle": "".join(f"{i + 1} {j + 1} {value}\n" for i, j, value in ELEMENTS if i <= j),
    "HEPData with bins": f"#: name: cov\n{'E [MeV],E [MeV] LOW,E [MeV] HIGH,' * 2}Cov\n"
    + "".join(f"{i + 0.5},{i},{i + 1},{j + 0.5},{j},{j + 1},{value}\n" for i, j, value in ELEMENTS),
}


@pytest.mark.parametrize("layout", MATRIX_LAYOUTS)
def test_read_matrix_parses_each_layout(write_file, layout):
    assert read_matrix(write_file(MATRIX_LAYOUTS[layout])).tolist() == MATRIX


def test_read_matrix_accepts_lists_and_dataframes():
    for source in (
        MATRIX,
        pd.DataFrame(MATRIX, list("abc")),
        pd.DataFrame(ELEMENTS, columns=["i", "j", "cov"]),
    ):
        assert read_matrix(source).tolist() == MATRIX


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("i,j,cov\n0,0,1\n0,1,1\n0,1,2\n1,1,1", "line 4: repeats the row and column of line 3"),
        ("i,j,cov\n0,0,1\n0,1,1\n1,0,1", "no entry for row 1, column 1"),
        (",1,7\n1,5,3\n7,3,6", "line 1: column 1 is ''"),
        (",a,b\nb,1,2\na,2,3", "different orders"),
        ("4,1,2\n1,5\n2,3,6", "line 2: column 3 is ''"),
        ("4,1,2\n1,5,x\n2,3,6", "line 2: column 3 is 'x'"),
    ],
)
def test_read_matrix_rejects_invalid_layouts(write_file, text, message):
    with pytest.raises(InputError, match=message):
        read_matrix(write_file(text))


def test_daya_bay_original_files_match_cleaned_csv(reference_data):
    directory = reference_data / "reactor/dayabay2017"
    names = ["f235", "f238", "f239", "f241", "yield"]
    table = read_table(directory / "as_published/flux_data.txt", names, aliases={"sig": "yield"})
    expected = pd.read_csv(directory / "evolution.csv")
    assert [table.numbers(name).tolist() for name in names] == [expected[name].tolist() for name in names]
    for original_name, name, relative in (
        ("cov_stat", "cov_stat", False),
        ("cov_syst", "cov_syst_relative", True),
    ):
        matrix = read_covariance(
            directory / f"as_published/{original_name}.txt", table.numbers("yield"), relative=relative
        )
        assert matrix == pytest.approx(np.loadtxt(directory / f"{name}.csv", delimiter=","), rel=2e-3)


def test_two_word_heading_requires_wide_column_gaps(write_file):
    rows = "\n0  0.63  5.99\n1  0.57  5.9\n"
    assert read_table(write_file("#Bin Nr.  f235  yield" + rows), ["f235"]).numbers("f235").tolist() == [
        0.63,
        0.57,
    ]
    with pytest.raises(InputError, match="line 2: has 3 cells, but the header has 4 words"):
        read_table(write_file("#Bin Nr. f235 yield" + rows), ["f235"])


def test_read_table_joins_hepdata_variable_blocks(write_file):
    block = "#: RE,,,X\nE [keV],E [keV] LOW,E [keV] HIGH,{} [1/MeV],total +,total -\n3000,2000,4000,{},{}\n\n"
    text = "#: name: Spectra\n" + block.format("U235", 1.5, "0.1,-0.1") + block.format("Pu239", 1.2, "5%,-5%")
    fluxes = [Column(name, Quantity("1/MeV")) for name in ("U235", "Pu239")]
    columns = ["e_low_mev", *fluxes, Column("sigma", error_of="Pu239")]
    table = read_table(write_file(text), columns)
    assert [table.numbers(name)[0] for name in ("e_low_mev", "U235", "Pu239", "sigma")] == [2, 1.5, 1.2, 0.06]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *((f"{encoding}.csv", TABLE.encode(encoding)) for encoding in ("cp1252", "utf-16", "utf-8-sig")),
        ("t.csv.gz", gzip.compress(TABLE.encode(), mtime=0)),
        ("t[1]::*.csv.BZ2", bz2.compress(TABLE.encode())),
        ("t.csv.zst", zstd.compress(TABLE.encode())),
        ("t.csv.xz", lzma.compress(TABLE.encode("utf-16"))),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_readers_decode_encodings_and_compression(write_file, name, content):
    assert read_documents(write_file(content, name))[0].text == TABLE.replace("\r", "")
    assert read_table(write_file(content, name), ["yield"]).numbers("yield").tolist() == [5.99, 5.9]


@given(st.text("abcE 019,.;\n²±µσ×−é⁻⁴³ü", min_size=1, max_size=60))
def test_read_documents_round_trips_utf8(write_file, text):
    assert read_documents(write_file(f"a,b\n{text}"))[0].text == f"a,b\n{text}"


def test_read_table_rejects_zip_with_multiple_members(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "t.zip", "w") as archive:
        archive.writestr("a.csv", TABLE)
        archive.writestr("__MACOSX/._a.csv", "junk")
    assert read_table(path, ["yield"]).numbers("yield").tolist() == [5.99, 5.9]
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("b.csv", TABLE)
    with pytest.raises(InputError, match=r"holds two tables, a\.csv and b\.csv"):
        read_table(path, ["yield"])


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst", "zip", "xlsx", "tar.gz", "tar.zst"])
def test_read_table_rejects_corrupt_archives(write_file, suffix):
    with pytest.raises(InputError, match=rf"t\.{suffix}: .*damaged"):
        read_table(write_file(gzip.compress(TABLE.encode())[:30], f"t.{suffix}"), ["yield"])


def test_workbook_cells_are_parsed_with_their_number_format(tmp_path):
    sheet = (workbook := openpyxl.Workbook()).active
    for row in (
        [],
        ["Run 1, final"],
        ["start", "value", "sigma", "n"],
        [datetime(2020, 3, 3, 8), 1.234, 0.02, "#N/A"],
    ):
        sheet.append(row)
    sheet["C4"].number_format = "0.00%"
    workbook.save(tmp_path / "t.xlsx")
    table = read_table(tmp_path / "t.xlsx", ["start", "value", Column("sigma", error_of="value"), "n"])
    assert table.numbers("sigma") == pytest.approx([0.02 * 1.234])
    assert format_date(read_dates(table, ["start"])[0][0]) == "2020-03-03T08:00:00"
    with pytest.raises(InputError, match="sheet Sheet, line 4: n is '#N/A'"):
        table.numbers("n", blank=0)
    pd.DataFrame(MATRIX).to_excel(tmp_path / "m.xlsx")
    assert read_matrix(tmp_path / "m.xlsx").tolist() == MATRIX


def test_open_root_converts_only_uproot_exceptions(tmp_path):
    counts = np.random.default_rng(0).random(5000)
    write_root(path := tmp_path / "h.root", {"h": (counts, np.arange(5001.0))})
    with pytest.raises(ZeroDivisionError), open_root(path) as file:
        len(file["h"].values()) / 0
    content = path.read_bytes()
    path.write_bytes(content[:20_000] + bytes(2000) + content[22_000:])
    with pytest.raises(InputError, match="damaged"), open_root(path) as file:
        file["h"].values()


@pytest.mark.slow
def test_write_submission_compresses_maximum_size_covariance(tmp_path):
    matrix = 1e-5 * np.random.default_rng(0).normal(size=(4 * 600, 4 * 600))
    hepdata.write_submission(
        tmp_path / "s.tar.gz", "", [], {"Covariance": ("Description.", "1", matrix)}, is_ibd=True
    )
    with (
        tarfile.open(tmp_path / "s.tar.gz") as archive,
        gzip.open(archive.extractfile("covariance.csv.gz")) as file,
    ):
        assert np.loadtxt(file, delimiter=",", max_rows=2) == pytest.approx(matrix[:2], rel=1e-9)
