"""Unit conversion, range validation and heading matching, on typical reactor tables."""

import re
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nuctl.errors import InputError
from nuctl.formats.tables import Column, Quantity, read_covariance, read_matrix, read_table
from nuctl.formats.units import get_conversion_factor, parse_unit
from nuctl.nuclear.columns import ENERGY

SPECTRUM_UNIT = "1e-43 cm2/fission/MeV"
EDGE = Quantity("MeV", within=(0, 20), typical=(0.5, 20))
PRIOR_COLUMNS = [
    Column("e_low_mev", EDGE),
    Column("e_high_mev", EDGE),
    Column("value", Quantity(SPECTRUM_UNIT, within=(0, 10), typical=(0.05, 10))),
    Column("sigma", error_of="value"),
]
POWER = Column("power_gw", Quantity("GW", within=(0, 20), typical=(0.01, 20)))
LIVETIME = Column("livetime_s", Quantity("s", (0, 1.001), (0.02, 1.001), relative_to="the sample's length"))
VALID_FRAME = pd.DataFrame(
    {"e_low_mev": [1.8, 4], "e_high_mev": [4, 6], "value": [1.5, 0.4], "sigma": [0.03, 0.02]}
)


def read_prior(source):
    table = read_table(source, PRIOR_COLUMNS, name="prior")
    return np.column_stack([table.numbers(column.name) for column in PRIOR_COLUMNS])


@pytest.mark.parametrize(
    ("from_unit", "to_unit", "expected_factor"),
    [
        ("keV", "MeV", 1e-3),
        ("MEV", "MeV", 1),
        ("meV", "MeV", 1e-9),
        ("hours", "s", 3600),
        ("MW_th", "GW", 1e-3),
        ("%", "", 0.01),
        ("per 100 fissions", "per fission", 0.01),
        ("counts/0.25 MeV", "1/MeV", 4),
        ("cm2/fission/MeV", SPECTRUM_UNIT, 1e43),
        ("x10^-43 cm^2/fission/keV", SPECTRUM_UNIT, 1e3),
        ("10⁻⁴³ cm²/(fission·MeV)", SPECTRUM_UNIT, 1),
        ("10**-46 m**2 MeV-1", SPECTRUM_UNIT, 10),
        (r"$10^{-43}$ cm$^2$/fission/MeV", SPECTRUM_UNIT, 1),
        ("cm^4", "(1e-43 cm2/fission)^2", 1e86),
        ("MW", "MeV", None),
        ("furlongs", "MeV", None),
    ],
)
def test_conversion_factor_for_each_unit_notation(from_unit, to_unit, expected_factor):
    assert get_conversion_factor(from_unit, to_unit) == expected_factor


@given(st.text("0123e^-()/ %MVcm².*", max_size=20))
def test_parse_unit_returns_none_or_finite_scale(text):
    assert (unit := parse_unit(text)) is None or 0 < unit.scale < np.inf


@pytest.mark.parametrize(
    "text",
    [
        "e_low [keV],e_high [keV],value,sigma (%)\n1800,4000,1.5,2\n4000,6000,0.4,5",
        "E_low_keV,e_high / GeV,value,error\n1800,0.004,1.5,2%\n4000,0.006,0.4,0.02",
        "e_low,e_high,value [cm2/fission/MeV],unc\n1.8,4,1.5e-43,3e-45\n4,6,4e-44,2e-45",
        "e_low;e_high;value;sigma\n[keV];(MeV);1e-44 cm2/MeV;%\n1800;4;15;2\n4000;6;4;5",
        "e_low (keV) e_high (MeV) value [1e-43 cm2/(fission MeV)] sigma (%)\n1800 4 1.5 2\n4000 6 0.4 5",
        "e_low  e_high  value  sigma\nkeV  MeV  1e-43 cm2/MeV  %\n1800 4 1.5 2\n4000 6 0.4 5",
        "#: name: Table 1\n#: RE,,,NUEBAR P --> E+ N\n"
        "$E_p$ [MeV],$E_p$ [MeV] LOW,$E_p$ [MeV] HIGH,Yield [cm$^2$/fission/MeV],stat +,stat -,sys +,sys -\n"
        "2.9,1.8,4.0,1.5e-43,1.8e-45,-1.8e-45,1.6%,-1.6%\n5.0,4.0,6.0,4e-44,3e-45,-1e-45,0,0\n\n",
    ],
)
def test_read_table_converts_units_and_percent_errors(write_file, text):
    assert read_prior(write_file(text)) == pytest.approx(VALID_FRAME.to_numpy(), rel=1e-12)


@pytest.mark.parametrize("factor", [1e3, 1e-3, 100, 3600, 1e-43])
@pytest.mark.parametrize("column", VALID_FRAME)
def test_values_scaled_by_common_unit_errors_are_rejected(column, factor):
    with pytest.raises(InputError, match=rf"prior, row \d: {column} is"):
        read_prior(VALID_FRAME.assign(**{column: VALID_FRAME[column] * factor}))


@pytest.mark.parametrize(
    ("column", "text", "message"),
    [
        (PRIOR_COLUMNS[0], "e_low_mev\n2000\n4000", "line 2: e_low_mev is 2000 MeV.*look like keV"),
        (PRIOR_COLUMNS[0], "e_low [keV]\n2\n4", "look like MeV"),
        (PRIOR_COLUMNS[0], "e_low [MW]\n2\n4", "'MW', which cannot be converted to MeV"),
        (PRIOR_COLUMNS[0], "e_low\n2%\n4", "is in %, but must be in MeV"),
        (PRIOR_COLUMNS[2], "value\n1.38e-43\n4.6e-44", "look like cm2/fission/MeV"),
        (Column("counts"), "counts [1/day]\n5", "cannot be converted to a dimensionless number"),
        (POWER, "power_mw\n2.9\n0", "look like GW"),
        (POWER, "power\n2900\n0", "look like MW"),
        (LIVETIME, "livetime_s\n22\n23", "times the sample's length.*look like hours"),
        (LIVETIME, "livetime [days]\n0.9\n7", "line 3: livetime_s is"),
    ],
)
def test_range_error_suggests_likely_unit(write_file, column, text, message):
    with pytest.raises(InputError, match=message):
        read_table(write_file(text), [column]).numbers(
            column.name, reference=86_400 if column is LIVETIME else None
        )


def test_describe_lists_matched_and_ignored_headings(write_file):
    table = read_table(write_file("run,Power (MW),livetime_h\n1,2900,12"), [POWER, LIVETIME])
    assert table.numbers("power_gw") == [2.9] and table.numbers("livetime_s", reference=86_400) == [43_200]
    assert table.describe().endswith(
        "took 'Power (MW)' as power_gw, 'livetime_h' as livetime_s; ignored 'run'."
    )


@pytest.mark.parametrize("heading", ["Pu239_flux", "flux of Pu-239", "efficency", "det", "Efficiency total"])
def test_heading_similar_to_missing_column_is_rejected(write_file, heading):
    with pytest.raises(InputError, match=f"line 1: the column '{heading}' may be meant as"):
        read_table(write_file(f"U235,{heading}\n1,2"), [("U235", "Pu239")], ["efficiency", "detector"])


def test_heading_with_unit_matches_and_unrelated_headings_are_ignored(write_file):
    text = "U235,U235_error,Pu240,Pu239 (1/MeV/fission),effort\n1,2,3,4,5"
    fluxes = tuple(Column(name, Quantity("1/MeV/fission")) for name in ("U235", "Pu239", "Pu241"))
    table = read_table(write_file(text), [fluxes], ["efficiency"])
    assert table.numbers("Pu239") == [4] and table.ignored_headings == ("U235_error", "Pu240", "effort")


def test_ambiguous_heading_is_rejected_with_declared_message(write_file):
    efficiency = Column("efficiency", ambiguous_headings={"eff": "may be the total or a partial efficiency"})
    with pytest.raises(InputError, match="the column 'eff' may be the total or a partial efficiency"):
        read_table(write_file("n,eff\n1,0.75"), ["n"], [efficiency])


@pytest.mark.parametrize(
    "source",
    [
        VALID_FRAME,
        VALID_FRAME.to_numpy(),
        VALID_FRAME.to_records(index=False),
        VALID_FRAME.to_dict("list"),
        VALID_FRAME.set_index("e_low_mev"),
        VALID_FRAME.assign(sigma=["2%", 0.02]),
        VALID_FRAME.assign(sigma=[2, 5]).rename(columns={"sigma": "Error (%)"}),
    ],
)
def test_read_table_accepts_in_memory_sources(source):
    assert read_prior(source) == pytest.approx(VALID_FRAME.to_numpy(), rel=1e-12)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            VALID_FRAME.assign(value=[1, np.nan]).set_axis([7, 9]),
            "prior, row 9: value is '': a number is needed",
        ),
        (VALID_FRAME.drop(columns="value"), "prior: lacks the column value; its columns are e_low_mev"),
        (np.ones((2, 3)), "3 unnamed columns"),
        (VALID_FRAME[:0], "no rows"),
        (3, "must be a file"),
    ],
)
def test_read_table_rejects_invalid_in_memory_sources(source, message):
    with pytest.raises(InputError, match=message):
        read_prior(source)


VALUES, COVARIANCE = np.array([6.0, 5.8]), np.array([[0.016, 0.014], [0.014, 0.016]])


@pytest.mark.parametrize(
    ("matrix", "relative", "message"),
    [
        (COVARIANCE * 1e-86, False, r"look like \(cm2/fission\)\^2"),
        (COVARIANCE / 36 * 1e4, True, r"look like \(%\)\^2"),
        (COVARIANCE / 0.016, False, "correlations"),
        (np.tril(COVARIANCE), False, "not symmetric at row 1, column 2; if it is one triangle"),
        (np.eye(3), False, "is 3 × 3, but the table has 2 rows"),
        (COVARIANCE * [1, np.nan], False, r"the covariance\[0, 1\]: is nan"),
    ],
)
def test_read_covariance_rejects_invalid_matrices(matrix, relative, message):
    with pytest.raises(InputError, match=message):
        read_covariance(matrix, VALUES, "1e-43 cm2/fission", relative=relative)


def test_read_covariance_converts_header_unit(write_file):
    text = "i,j,cov [cm^4]\n1,1,1.6e-88\n1,2,1.4e-88\n2,2,1.6e-88"
    assert read_covariance(write_file(text), VALUES, "1e-43 cm2/fission") == pytest.approx(COVARIANCE)


def test_read_matrix_rejects_out_of_range_elements():
    with pytest.raises(InputError, match=r"row 1, column 2: an entry is 90.*look like %"):
        read_matrix([[0, 90], [10, 0]], Quantity(within=(0, 1)))


@given(st.text('eE_low[]()%/ ,;\n\t"+-.019', max_size=30), st.text('019.,; \n%-"', max_size=30))
def test_read_table_raises_only_input_error_on_random_headings(write_file, heading, body):
    with suppress(InputError):
        assert np.isfinite(
            read_prior(write_file(f"e_low,e_high,value,sigma{heading}\n2,4,1.5,0.03{body}"))
        ).all()


def test_documented_example_and_error_message_match_output(checkout, write_file, capsys):
    page = (checkout / "docs/tables.md").read_text()
    message, example = re.findall(r"```(?:text|python)\n(.*?)```", page, re.DOTALL)
    exec(example, {})
    assert f"# {capsys.readouterr().out.splitlines()[0]}\n" in example
    with pytest.raises(InputError) as error_info:
        read_table(write_file("energy_MeV\n14000", "yields.csv"), [ENERGY]).numbers("energy_MeV")
    assert str(error_info.value).endswith(" ".join(message.split()))
