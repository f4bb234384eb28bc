import pandas as pd
import pytest

from nuctl.errors import InputError
from nuctl.nuclear.measurements.table import read_measured_table
from nuctl.nuclear.nuclides import TARGETS

U235 = TARGETS["U235"]


def test_read_measured_table_accepts_spreadsheet_formatting_and_rejects_percent_yields(tmp_path):
    (tmp_path / "a").write_text("Z,A,energy_MeV,kind,yield,entry\n53,135,3.5,cumulative,0.0625,x\n")
    spreadsheet_text = (
        "\ufeffRun\r\nTarget;z;a;E (MeV);Kind;Yield;Entry\r\n\r\n235U;53;135;3,5;Cumulative;6,25%;x\r\n"
    )
    (tmp_path / "b").write_text(spreadsheet_text, newline="")
    pd.testing.assert_frame_equal(*(read_measured_table(tmp_path / name, U235) for name in "ab"))
    (tmp_path / "c").write_text("Z,A,energy_MeV,kind,yield\n53,135,3.5,cumulative,6.25\n")
    with pytest.raises(InputError, match=r"line 2.*per fission"):
        read_measured_table(tmp_path / "c", U235)


def read_iodine_rows(tmp_path, header, *rows):
    lines = [f"Z,A,kind,{header}", *(f"53,135,cumulative,{row}" for row in rows)]
    (tmp_path / "m.csv").write_text("\n".join(lines))
    return read_measured_table(tmp_path / "m.csv", U235)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        *(
            (f"energy_MeV,yield,{name}", "3.5,0.06,0.003")
            for name in ("error", "sigma", "unc", "Yield Error", "dY")
        ),
        ("energy_MeV,yield,error (%)", "3.5,0.06,5"),
        ("energy_MeV,yield,uncertainty", "3.5,0.06,5%"),
        ("energy_MeV,yield,rel_error", "3.5,0.06,0.05"),
        ("energy_MeV,yield,uncertainty", "3.5,6%,0.3%"),
        ("E [keV],yield (%),error", "3500,6,0.3"),
        ("energy_keV,yield [per 100 fissions],error (% relative)", "3500,6,5"),
        ("energy_MeV,yield (%),error (% absolute)", "3.5,6,0.3"),
    ],
)
def test_read_measured_table_converts_uncertainty_aliases_and_units(tmp_path, header, row):
    values = read_iodine_rows(tmp_path, header, row).loc[0, ["energy_MeV", "yield", "uncertainty"]]
    assert values.tolist() == pytest.approx([3.5, 0.06, 0.003])


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("energy_MeV,yield,error", "3.5,0.06,5", r"line 2.*'uncertainty \(%\)'"),
        ("energy_MeV,yield (%),error (%)", "3.5,6,5", "may be relative or absolute"),
        ("energy_MeV,yield,stat_error", "3.5,0.06,0.003", "'stat_error' may be meant as uncertainty"),
        ("energy_MeV,yield,uncertainity", "3.5,0.06,0.003", "may be meant as uncertainty"),
        ("energy_MeV,yield,error,sigma", "3.5,0.06,0.003,0.002", "two columns both mean uncertainty"),
        ("energy_MeV,yield", "14000,0.06", "look like keV"),
        ("energy_MeV,yield", "14,6", "look like %"),
    ],
)
def test_read_measured_table_rejects_ambiguous_uncertainties_and_units(tmp_path, header, row, message):
    with pytest.raises(InputError, match=message):
        read_iodine_rows(tmp_path, header, row)


@pytest.mark.parametrize(("name", "target"), [("u235", "U235"), ("u238_pu239_pu241", "Pu239")])
def test_read_measured_table_gives_equal_rows_for_dataframe_and_file(reference_data, name, target):
    path = reference_data / f"yields/exfor/{name}_measured.csv"
    frame = pd.read_csv(path, dtype={"subentry": str})
    pd.testing.assert_frame_equal(*(read_measured_table(source, TARGETS[target]) for source in (path, frame)))
