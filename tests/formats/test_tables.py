"""CSV dialects, dates, and error messages for invalid tables."""

import csv
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nuctl.errors import InputError
from nuctl.formats.dates import format_date, read_dates
from nuctl.formats.settings import read_settings
from nuctl.formats.tables import read_matrix, read_table, write_table
from nuctl.reactor.experiment import Experiment
from nuctl.reactor.importers.yield_table import read_yield_table

VALID_TABLE = "f235,f238,f239,f241,yield\n0.65,0.075,0.235,0.04,6.0512\n0.5,0.075,0.355,0.07,5.7\n"
MATRIX = "0.01,0.002\n0.002,0.02\n"
DIALECTS = {
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "runs of spaces": lambda text: "  " + text.replace(",", "   "),
    "spaces after commas": lambda text: text.replace(",", ", "),
    "BOM and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "comments": lambda text: "# first comment\n" + text.replace("\n", "\n# another comment\n"),
    "title": lambda text: "Fuel evolution, 2025\n\n" + text,
    "empty rows": lambda text: text.replace("\n", "\n\n,,\n"),
    "trailing separators": lambda text: text.replace("\n", ",\n"),
    "quotes": lambda text: '"' + text.replace(",", '","').replace("\n", '"\n"')[:-1],
    "upper case": str.upper,
    "isotope names": lambda text: (
        text.replace("f235", "U235").replace("f239", "239Pu").replace("f241", "Pu-241")
    ),
    "commented header": lambda text: text.replace("f235", "# f235"),
    "row of units": lambda text: text.replace("yield\n", "yield\n-,-,-,-,1e-43 cm2\n"),
    "percent signs": lambda text: text.replace("0.65,", "65%,"),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_read_yield_table_accepts_csv_dialects(write_file, dialect):
    convert_text = DIALECTS[dialect]
    table = read_yield_table(
        write_file(convert_text(VALID_TABLE)), [write_file(convert_text(MATRIX), "cov.csv")], [], Experiment()
    ).data
    assert table.fission_fractions[:, 0].tolist() == [[0.65, 0.075, 0.235, 0.04], [0.5, 0.075, 0.355, 0.07]]
    assert table.yields.tolist() == [6.0512, 5.7]
    assert table.yield_covariance.tolist() == [[0.01, 0.002], [0.002, 0.02]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;b\n1,234;2\n", "line 2: a is '1,234': '.' may be a decimal or a thousands separator"),
        ("a;b\n1.234;2,5\n", "line 2: a is '1.234': '.' may be a decimal or a thousands separator"),
        ("a;b\n81.234;2\n", "line 2: a is '81.234': '.' may be a decimal or a thousands separator"),
        ("a,b\n1,5,2,5\n", "line 2: has more than the 2 cells"),
        ("a,b\n\n1,2\nNaN,2\n", "line 4: a is 'NaN': a number is needed"),
        ("a,b\n#DIV/0!,2\n3,4\n", "line 2: a is '#DIV/0!'"),
        ("a,b\nnan,nan\n3,4\n", "line 2: a is 'nan'"),
        ("a,b\n1e999,2\n", "line 2: .*too large"),
        ("a,b,A\n1,2,3\n", "line 1: two columns both mean a"),
        ('a,b\n"1,2\n3,4\n', "line 2: a quotation mark"),
        ("a,c\n1,2\n", "no header line names the column b"),
        ("a,b\n", "no rows"),
    ],
)
def test_read_table_error_names_file_line_and_cause(write_file, text, message):
    with pytest.raises(InputError, match=rf"table\.csv.*{message}"):
        read_table(write_file(text), ["a", "b"]).numbers("a")


@pytest.mark.parametrize(
    ("text", "message"),
    [("03/04/2020", "day and month is ambiguous"), ("1/2/20", "four-digit"), ("2020-03", "date")],
)
def test_read_dates_rejects_ambiguous_or_incomplete_dates(write_file, text, message):
    with pytest.raises(InputError, match=message):
        read_dates(read_table(write_file(f"start\n{text}\n"), ["start"]), ["start"])


@pytest.mark.parametrize(
    "text",
    [
        "start\n2020-03-03 08:00 UTC+8",
        "start\n2020-03-03T08:00+08:00",
        "start\n3 Mar 2020 05:30 GMT+5:30",
        "start\n2020-03-02 19:00 (UTC-5)",
        "start\n2020-03-03 UTC",
        "start (UTC+8)\n2020-03-03 08:00",
        "start [UTC+8]\n2020-03-03T00:00Z",
        "start (YYYY-MM-DD)\n2020-03-03",
    ],
)
def test_read_dates_applies_utc_offsets(write_file, text):
    table = read_table(write_file(text.replace("\n", ",n\n") + ",1"), ["start", "n"])
    assert format_date(read_dates(table, ["start"])[0][0]) == "2020-03-03"


@pytest.mark.parametrize("text", ["start (Beijing),n\n2020-03-03,1", "start,n\n2020-03-03 08:00 CST+8,1"])
def test_read_dates_rejects_named_time_zones(write_file, text):
    with pytest.raises(InputError, match="start"):
        read_dates(read_table(write_file(text), ["start", "n"]), ["start"])


def test_read_matrix_rejects_invalid_first_row(write_file):
    with pytest.raises(InputError, match="line 1: column 1 is 'nan'"):
        read_matrix(write_file("nan,0,0\n0,1,0\n0,0,1\n"))


def test_write_table_escapes_spreadsheet_formulas(write_file):
    write_table(path := write_file(""), ["name", "n"], [["=1+1", -1.5], ["@x", None]])
    assert list(csv.reader(path.read_text().splitlines()))[1:] == [["'=1+1", "-1.5"], ["'@x", ""]]
    assert read_table(path, ["name"]).parse_strings("name").tolist() == ["=1+1", "@x"]


@pytest.mark.slow
@given(rows=st.lists(st.lists(st.floats(-1e300, 1e300), min_size=3, max_size=3), min_size=1, max_size=5))
def test_floats_round_trip_through_csv(write_file, rows):
    write_table(path := write_file(""), None, rows)
    assert read_matrix(path).tolist() == rows


RANDOM_TEXT = st.text(st.sampled_from(list('ab019.,;\t "#%-+eE\n\r/:|\0é=[]{}')), max_size=60)


@given(header=st.sampled_from(["", "a,b\n", "a;b\n", "a b\n", "[binning]\nbins = "]), body=RANDOM_TEXT)
def test_readers_raise_only_input_error_on_random_text(write_file, header, body):
    path = write_file(header + body)
    for read_values in (
        lambda: read_table(path, ["a", "b"]).numbers("b"),
        lambda: read_dates(read_table(path, ["a"]), ["a"])[0],
        lambda: read_matrix(path),
    ):
        with suppress(InputError):
            assert (abs(read_values()) < float("inf")).all()
    with suppress(InputError):
        assert isinstance(read_settings(path, Experiment), Experiment)
