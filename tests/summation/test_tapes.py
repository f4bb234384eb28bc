import io
from contextlib import suppress

import numpy as np
import pytest
from endf.mf8 import parse_mf8_mt457
from hypothesis import given
from hypothesis import strategies as st

from nuctl.errors import InputError
from nuctl.formats import endf6
from nuctl.formats.archives import read_documents
from nuctl.nuclear.decay_schemes import read_decay_schemes
from nuctl.nuclear.tapes import DEFAULT_LIBRARY, find_tape

SEND_RECORD = f"{'':66}9999 8  0"


@pytest.fixture(scope="module")
def decay_sections():
    (document,) = read_documents(find_tape(DEFAULT_LIBRARY, "decay")[1])
    sections = endf6.iter_sections(*document, {endf6.MT_DECAY})
    return [section for section in sections if section.za // 1000 in (35, 37, 39, 52)]


@pytest.fixture(scope="module")
def rb92_lines(decay_sections):
    return next(section.lines for section in decay_sections if section.za == 37092)


@pytest.mark.slow
def test_parse_state_decay_matches_the_endf_package(decay_sections):
    compared_forms = set()
    for section in decay_sections:
        actual, expected = (
            endf6.parse_state_decay(section),
            parse_mf8_mt457(io.StringIO("\n".join(section.lines))),
        )
        assert [mode.fraction for mode in actual.modes] == [
            mode["BR"][0] for mode in expected.get("modes", [])
        ]
        for spectrum in (spectrum for spectrum in expected.get("spectra", []) if spectrum["STYP"] == 1):
            branches = [
                (*branch["ER"], *np.multiply(branch["RI"], spectrum["FD"][0]), branch["TYPE"])
                for branch in spectrum.get("discrete", [])
            ]
            assert actual.lines == pytest.approx(np.reshape(branches, (-1, 5)))
            if "continuous" in spectrum:
                area = spectrum["FC"][0] * spectrum["continuous"]["RP"].integral()[-1]
                assert actual.continuum[-1, 1] == pytest.approx(area)
            compared_forms.add(spectrum["LCON"])
    assert compared_forms == {0, 1}


def test_single_material_tape_overrides_only_its_nuclide(rb92_lines, tmp_path):
    modified_lines = [rb92_lines[0], " 1.000000+0" + rb92_lines[1][11:], *rb92_lines[2:]]
    (tmp_path / "rb92.endf").write_text("\n".join([*modified_lines, SEND_RECORD]))  # without MEND or TEND
    states, default_states = read_decay_schemes([tmp_path / "rb92.endf"]).states, read_decay_schemes().states
    assert states[370920].half_life_s == 1
    assert [state for state in default_states if states[state] is not default_states[state]] == [370920]


@pytest.mark.parametrize(
    ("corrupt_lines", "message"),
    [
        (lambda lines: lines[:-5], "the tape is truncated"),
        (lambda lines: [*lines[:-5], SEND_RECORD], "truncated or damaged"),
        (
            lambda lines: [lines[0], "about 4.5 s" + lines[1][11:], *lines[2:], SEND_RECORD],
            "record 2 holds more than",
        ),
        (
            lambda lines: [
                *lines[:4],
                lines[4][:44] + " 5.000000-1" + lines[4][55:],
                *lines[5:],
                SEND_RECORD,
            ],
            "must sum to 1",
        ),
    ],
)
def test_read_decay_schemes_rejects_corrupt_tapes(rb92_lines, tmp_path, corrupt_lines, message):
    (tmp_path / "bad.endf").write_text("\n".join(corrupt_lines(rb92_lines)))
    with pytest.raises(InputError, match=f"bad.endf, line .*{message}"):
        read_decay_schemes([tmp_path / "bad.endf"])


@given(
    st.integers(0, 10**6), st.integers(0, 5), st.sampled_from(["-7", "0", "3", "99999999999", "", "1.0+400"])
)
def test_corrupt_field_raises_only_input_error(rb92_lines, line_number, field_index, text):
    lines, index = list(rb92_lines), line_number % len(rb92_lines)
    lines[index] = lines[index][: 11 * field_index] + text.rjust(11) + lines[index][11 * field_index + 11 :]
    with suppress(InputError):
        assert endf6.parse_state_decay(endf6.EndfSection("tape", endf6.MT_DECAY, 37092, lines)).za == 37092
