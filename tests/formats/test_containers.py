"""Tables on later sheets, beside a README or under a two-row header, and the size limits of their files."""

import gzip
import zipfile

import numpy as np
import openpyxl
import pytest

from nuctl.errors import InputError
from nuctl.formats import archives, workbooks
from nuctl.formats.tables import read_matrix, read_table, text
from nuctl.spectra.flux_model import CELLS_MEV
from nuctl.spectra.flux_tables import read_flux_table

NOTES, TABLE, OTHER_TABLE = [["Run 7"], ["Yields are per fission"]], [["yield"], [5.9]], [["yield"], [4.1]]


def write_workbook(path, **rows_by_sheet):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def replace_parts(path, contents_by_name):
    """Replace or add members of the zip file `path`."""
    with zipfile.ZipFile(path) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()} | contents_by_name
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)


@pytest.mark.parametrize(
    "sheets",
    [
        {"notes": NOTES, "data": TABLE},
        {"empty": [], "data": TABLE, "hidden": OTHER_TABLE},
        {"data": TABLE, "earlier": OTHER_TABLE},
    ],
)
def test_table_is_read_from_the_sheet_that_has_it(tmp_path, sheets):
    table = read_table(write_workbook(tmp_path / "t.xlsx", **sheets), ["yield"])
    assert table.numbers("yield").tolist() == [5.9]
    assert table.path.endswith("sheet data")


def test_matrix_is_read_from_a_later_sheet(tmp_path):
    matrix = [[4, 0.5], [0.5, 5]]
    assert read_matrix(write_workbook(tmp_path / "m.xlsx", notes=NOTES, data=matrix)).tolist() == matrix


def test_workbook_with_two_or_no_matching_later_sheets_is_rejected(tmp_path):
    path = write_workbook(tmp_path / "t.xlsx", notes=NOTES, first=TABLE, second=OTHER_TABLE)
    with pytest.raises(InputError, match="holds two tables, sheet first and sheet second"):
        read_table(path, ["yield"])
    with pytest.raises(InputError, match=r"sheet notes: no header line names the column f235.*sheet first"):
        read_table(path, ["f235"])


def test_table_is_read_from_an_archive_with_a_readme(tmp_path):
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.writestr("README", "Yields of run 7")
        archive.writestr("t.csv", "yield\n5.9")
    assert read_table(tmp_path / "t.zip", ["yield"]).numbers("yield").tolist() == [5.9]


@pytest.mark.parametrize("separator", [" ", ",", "\t"])
def test_two_row_header_selects_the_450_day_columns(reference_data, tmp_path, separator):
    directory = reference_data.parent / "cases" / "flux-two-row-header"
    lines = (directory / "model.txt").read_text().splitlines()
    (tmp_path / "model.txt").write_text("\n".join(separator.join(line.split()) for line in lines))
    expected = read_flux_table(directory / "equivalent.csv")(CELLS_MEV)
    for path in (directory / "model.txt", tmp_path / "model.txt"):
        assert np.array_equal(read_flux_table(path)(CELLS_MEV), expected)


def test_isotope_with_only_another_irradiation_time_is_rejected(write_file):
    path = write_file("Energy U5 Pu9 Pu9\n(MeV) 12h 1.5d 450d\n2 1.2 1 1.05\n4 0.28 0.18 0.19\n")
    with pytest.raises(InputError, match="'U5 12h' may be meant as U235"):
        read_flux_table(path)


def test_gzip_of_short_rows_is_rejected_by_its_line_count(write_file):
    path = write_file(gzip.compress(b"a\n" + b"1\n" * archives.MAX_LINES, 1), "rows.csv.gz")
    with pytest.raises(InputError, match=r"rows\.csv\.gz: is over the limit of 10,000,000 lines"):
        read_table(path, ["a"])


def test_cell_limit_is_inclusive(write_file, monkeypatch):
    monkeypatch.setattr(text, "MAX_CELLS", 6)
    assert len(read_table(write_file("a,b\n" + "1,2\n" * 3), ["a"])) == 3
    with pytest.raises(InputError, match="has 8 cells, over the limit of 6"):
        read_table(write_file("a,b\n" + "1,2\n" * 4), ["a"])


def test_long_line_is_rejected(write_file):
    with pytest.raises(InputError, match="line 2: is over the limit of 500,000 characters"):
        read_table(write_file("a\n" + "1" * (text.MAX_LINE_LENGTH + 1)), ["a"])


def test_shared_strings_are_rejected_by_their_size(tmp_path):
    path = write_workbook(tmp_path / "t.xlsx", data=TABLE)
    replace_parts(path, {"xl/sharedStrings.xml": b" " * (workbooks.MAX_SHARED_PART_BYTES + 1)})
    with pytest.raises(InputError, match="its shared strings are over the limit of 32 MiB"):
        read_table(path, ["yield"])


def test_each_reference_to_a_shared_string_counts_towards_the_size_limit(tmp_path):
    path = write_workbook(tmp_path / "t.xlsx", data=TABLE)
    namespace = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
    row = "<row>" + '<c t="s"><v>0</v></c>' * 257 + "</row>"
    content_type = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    override = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{content_type}"/></Types>'
    content_types = zipfile.Path(path, "[Content_Types].xml").read_text()
    parts = {
        "[Content_Types].xml": content_types.replace("</Types>", override),
        "xl/sharedStrings.xml": f"<sst {namespace}><si><t>{'a' * 2**20}</t></si></sst>",
        "xl/worksheets/sheet1.xml": f"<worksheet {namespace}><sheetData>{row}</sheetData></worksheet>",
    }
    replace_parts(path, parts)
    with pytest.raises(InputError, match="uncompressed size is over the limit of 256 MiB"):
        read_table(path, ["yield"])
