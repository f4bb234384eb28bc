"""The readers of libraries, decay data_directory, physics models, multiplicities and neutron spectra."""

import gzip

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nuctl.errors import InputError
from nuctl.formats import endf6, gef
from nuctl.formats.endf6_writer import Material, write_yields
from nuctl.nuclear.decay_graph import DecayGraph, read_decay_graph
from nuctl.nuclear.libraries import read_library
from nuctl.nuclear.neutron_multiplicity import read_neutron_multiplicities
from nuctl.nuclear.neutron_spectra import build_neutron_spectrum, read_neutron_spectrum
from nuctl.nuclear.nuclides import (
    TARGETS,
    encode_state,
    find_indices,
    find_target,
    get_charge,
    get_mass_number,
)
from nuctl.yields.model.physics import build_builtin_model, compute_total_variation, read_models
from nuctl.yields.model.prior import _downsample_energies

BRANCH_TABLE_HEADER = "Z,A,isomer,half_life_s,daughter_Z,daughter_A,daughter_isomer,branching\n"


@pytest.fixture(scope="module")
def jendl_library(data_directory, u235):
    return read_library(data_directory / "evaluated/jendl5_U235.endf.gz", u235)


def test_read_library_returns_published_yields(jendl_library):
    assert jendl_library.energy_mev == pytest.approx([2.53e-8, 0.5, 14])
    iodine, molybdenum = find_indices(
        encode_state(np.array([53, 42]), np.array([135, 99])), jendl_library.states
    )
    assert jendl_library.independent[:, iodine] == pytest.approx([0.03685756, 0.03720513, 0.03147209])
    assert jendl_library.cumulative[:, molybdenum] == pytest.approx([0.06072776, 0.05903448, 0.05156082])


def test_conversion_reproduces_jendl_cumulative_yields_and_delayed_neutrons(data_directory, jendl_library):
    conversion = read_decay_graph(data_directory / "decay/jendl5_branches.csv").build_conversion(
        jendl_library.states
    )
    cumulative = (conversion.cumulative_matrix @ jendl_library.independent.T).T
    is_large = jendl_library.cumulative > 1e-4
    actual = cumulative[:, find_indices(jendl_library.states, conversion.states)]
    assert actual[is_large] == pytest.approx(jendl_library.cumulative[is_large], rel=1e-5)
    final_mass = cumulative @ (conversion.is_stable * get_mass_number(conversion.states))
    emitted_neutrons = jendl_library.independent @ get_mass_number(jendl_library.states) - final_mass
    assert emitted_neutrons == pytest.approx([0.01597, 0.01714, 0.01393], rel=0.01)
    assert jendl_library.independent @ conversion.delayed_neutrons == pytest.approx(
        emitted_neutrons, rel=0.01
    )


def test_decay_tapes_and_branch_table_agree(data_directory):
    initial_states = encode_state(np.array([37, 53, 53]), np.array([97, 136, 137]), np.array([0, 1, 0]))
    names = "endfb81_A97_136_137.tar.gz", "endfb81_branches.csv"
    tapes, table = (
        read_decay_graph(data_directory / "decay" / name).build_conversion(initial_states) for name in names
    )
    chain_states = tapes.states[np.isin(get_mass_number(tapes.states), [97, 136, 137])]
    tape_matrix, table_matrix = (
        conversion.cumulative_matrix.toarray()[find_indices(chain_states, conversion.states)]
        for conversion in (tapes, table)
    )
    assert tape_matrix == pytest.approx(table_matrix, abs=1e-6)
    # 137I feeds 136Xe by delayed neutron emission.
    assert 0.06 < tape_matrix[find_indices(encode_state(54, 136), chain_states), 2] < 0.08


def test_nuclide_inflow_counts_isomeric_transition_once():
    ground, isomer, daughter = encode_state(np.array([53, 53, 54]), 134, np.array([0, 1, 0]))
    parents, daughters = np.array([isomer, isomer, ground]), np.array([ground, daughter, daughter])
    conversion = DecayGraph("", parents, daughters, np.array([0.9, 0.1, 1])).build_conversion(
        np.array([ground, isomer])
    )
    assert conversion.cumulative_matrix @ np.array([1, 2]) == pytest.approx([2.8, 2, 3])
    assert (conversion.nuclide_inflow_matrix @ np.array([1, 2]))[:2].sum() == pytest.approx(3)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("53,135,0,10,54,135,0,0.5\n", "I-135 sum to 0.5"),
        ("53,135,0,10,54,135,0,100\n", "line 2: branching"),
        ("53,135,0,10,54,135,0,1\n54,135,0,10,53,135,0,1\n", "form a cycle"),
        ("53,135,0,10,54,135,0,1\n", "no decay data for Xe-135"),
    ],
)
def test_decay_graph_rejects_invalid_tables(tmp_path, rows, message):
    (tmp_path / "decay.csv").write_text(BRANCH_TABLE_HEADER + rows)
    with pytest.raises(InputError, match=message):
        decay = read_decay_graph(tmp_path / "decay.csv")
        decay.check_completeness(decay.build_conversion(encode_state(np.array([53]), 135)), np.array([0.03]))


def test_builtin_model_is_within_16_percent_of_jendl(jendl_library, u235):
    model = build_builtin_model(u235)
    actual = model.value[find_indices(np.array([2.53e-8, 0.5, 14]), model.energy_mev)]
    assert compute_total_variation(actual, jendl_library.sum_by_nuclide(u235.grid)[0]).max() < 0.16


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_builtin_model_conserves_charge_and_damps_staggering(target):
    yields, charge = build_builtin_model(target).value, get_charge(target.grid)
    assert yields @ charge == pytest.approx(target.charge, abs=0.3)
    even_excess = yields @ (-1.0) ** charge / 2
    assert even_excess[0] > 3 * abs(even_excess[-1])


def test_gef_output_matches_derived_table(data_directory, u235):
    gef_output = read_models(
        [data_directory / f"gef/sample_U235_{name}.dat.gz" for name in ("thermal", "14MeV")], u235
    )
    table = read_models([data_directory / "gef/gef2016_U235.csv"], u235)
    assert compute_total_variation(gef_output.value, table.value[[0, -1]]).max() < 1e-4
    batch = read_models([data_directory / "gef/sample_U235_batch.dat.gz"], u235)
    assert 1e-4 < compute_total_variation(batch.value, table.value[-1:])[0] < 0.02


@pytest.mark.parametrize(
    "name", ["gef/gef2016_U235.csv", "gef/sample_U235_14MeV.dat.gz", "evaluated/jeff40_U235.endf.gz"]
)
@pytest.mark.parametrize("target", ["U238", "Pu239"])
def test_read_models_rejects_mismatched_target(data_directory, name, target):
    with pytest.raises(InputError, match=target):
        read_models([data_directory / name], TARGETS[target])


def test_read_models_rejects_yields_in_percent(data_directory, u235, tmp_path):
    table = pd.read_csv(data_directory / "gef/gef2016_U235.csv")
    table.assign(**{"yield": 100 * table["yield"]}).to_csv(tmp_path / "percent.csv")
    with pytest.raises(InputError, match="in percent"):
        read_models([tmp_path / "percent.csv"], u235)


def test_read_library_rejects_truncated_tapes(data_directory, u235, tmp_path):
    compressed = (data_directory / "evaluated/jendl5_U235.endf.gz").read_bytes()
    lines = gzip.decompress(compressed).splitlines(keepends=True)
    corrupted_files = {
        "cut.gz": compressed[:9000],
        "cut": b"".join(lines[:900]),
        "gap": b"".join(lines[:900] + lines[950:]),
    }
    for name, content in corrupted_files.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match=f"{name}.*truncated"):
            read_library(tmp_path / name, u235)


@settings(max_examples=30)
@given(st.lists(st.floats(0, 1), min_size=1, max_size=7))
def test_endf6_yields_round_trip_to_six_digits(tmp_path_factory, values):
    path, yields = tmp_path_factory.getbasetemp() / "tape", np.array(values)
    yield_list = endf6.YieldList(1e6, 53130 + np.arange(len(yields)), 0 * yields, yields, yields / 7)
    write_yields(path, {454: [yield_list]}, Material("U", 92235, 9228, 233.0), ["é\n" + 80 * "x"])
    assert {len(line) for line in path.read_text().splitlines()} == {80}
    (parsed,) = endf6.parse_yield_lists(*endf6.iter_sections("tape", path.read_text(), {454}))
    assert parsed.value == pytest.approx(yields, rel=1e-5, abs=1e-98)


@settings(max_examples=100)
@given(st.integers(0, 400), st.text("0123456789.-e <>\nx", max_size=5))
def test_mutated_gef_file_parses_or_raises_input_error(index, text):
    valid_text = (
        "<GEF>Calculation with 100 events. nucleus Z = 92 , A = 236 formed by (n,f) with En = 1.5 MeV."
        "<Independent_yields> post-neutron\n 95 38 1.0 100.0\n 139 54 1.0 100.0\n</Independent_yields>"
    )
    index %= len(valid_text)
    try:
        runs = gef.read_calculations("edited", valid_text[:index] + text + valid_text[index + 1 :])
    except InputError as error:
        assert str(error).startswith("edited, calculation 1")
    else:
        assert all(np.isfinite(run.value).all() and run.energy_mev >= 0 for run in runs)


def test_decay_graph_allows_unlisted_stable_nuclides(tmp_path):
    (tmp_path / "decay.csv").write_text(BRANCH_TABLE_HEADER + "55,138,0,2000,56,138,0,1\n")
    decay = read_decay_graph(tmp_path / "decay.csv")
    conversion = decay.build_conversion(encode_state(np.array([55]), 138))
    decay.check_completeness(conversion, np.array([0.03]))
    assert conversion.states[conversion.is_stable] == encode_state(56, 138)


def test_model_with_59_energies_is_downsampled_to_knots(tmp_path, u235):
    energy_ev, ones = [0.0253, *np.linspace(0.5e6, 30e6, 58)], np.ones(2)
    lists = [
        endf6.YieldList(energy, np.array([38095, 54139]), 0 * ones, ones, ones / 10) for energy in energy_ev
    ]
    write_yields(tmp_path / "tape", {454: lists}, Material("U", 92235, 9228, 233.0))
    table = read_models([tmp_path / "tape"], u235)
    assert table.energy_mev == pytest.approx(np.divide(energy_ev, 1e6), rel=1e-6)
    assert len(_downsample_energies(table).energy_mev) == 17


@pytest.mark.parametrize(("name", "separation_mev"), [("235U", 6.545), ("th-232", 4.786), ("Pu240", 5.242)])
def test_separation_energies_match_published_values(name, separation_mev):
    assert find_target(name).separation_mev == pytest.approx(separation_mev, abs=0.002)


@pytest.mark.parametrize(
    "name", ["Th227", "Th232", "U233", "Np237", "Pu240", "Am241", "Cm245", "Cf251", "Fm255"]
)
def test_builtin_model_is_nonnegative_and_conserves_charge_for_any_target(name):
    yields = build_builtin_model(target := find_target(name)).value
    assert (yields >= 0).all()
    assert yields @ get_charge(target.grid) == pytest.approx(target.charge, abs=0.5)


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_builtin_multiplicities_match_libraries(data_directory, target):
    energy_mev = np.array([2.53e-8, 2, 7, 14])
    actual = read_neutron_multiplicities(None, target, energy_mev).groupby("kind")["yield"].apply(np.array)
    libraries = pd.read_csv(data_directory / "nubar.csv").query("target == @target.name").groupby("library")
    prompt, delayed = (
        {name: np.interp(energy_mev, rows.energy_MeV, rows[kind]) for name, rows in libraries}
        for kind in ("prompt", "delayed")
    )
    assert actual.prompt_neutrons == pytest.approx((prompt["endfb80"] + prompt["jeff33"]) / 2, abs=1e-3)
    assert actual.delayed_neutrons == pytest.approx(delayed["endfb80"], abs=1e-5)


def test_multiplicity_table_is_interpolated_within_its_energy_range(tmp_path, u235):
    (path := tmp_path / "nu.csv").write_text(
        "energy [keV],prompt,prompt_uncertainty (%)\n3000,2.8,1\n1000,2.4,1\n"
    )
    rows = read_neutron_multiplicities(path, u235, np.array([0.5, 2, 4]))
    assert rows[["energy_MeV", "yield", "uncertainty"]].to_numpy()[0] == pytest.approx([2, 2.6, 0.026])
    assert len(rows) == 1
    for text, message in (("delayed\n1,1.6", "delayed"), ("prompt\n1,2.4\n1,2.5", "repeats the energy")):
        path.write_text(f"energy_MeV,{text}\n")
        with pytest.raises(InputError, match=f"nu.csv.*{message}"):
            read_neutron_multiplicities(path, u235, np.ones(1))


def test_fission_spectrum_follows_flux_only_without_threshold():
    # Watt's spectrum has the mean 1.5 a + a² b / 4, and a fissile cross section is nearly flat.
    assert build_neutron_spectrum("fission", TARGETS["U235"]).mean_mev == pytest.approx(2.031, abs=0.05)
    fast = build_neutron_spectrum("fast", TARGETS["U238"])
    assert fast.fission_fractions @ (fast.energy_mev < 1) < 0.03


def test_groupwise_and_pointwise_spectra_have_equal_mean_energy(tmp_path):
    target, edges = TARGETS["U238"], np.linspace(0, 20, 201)
    flux = np.exp(-edges / 0.988) * np.sinh(np.sqrt(2.249 * edges))
    groups = pd.DataFrame({"e_low_MeV": edges[:-1], "e_high_MeV": edges[1:], "flux": flux[1:] + flux[:-1]})
    pd.DataFrame({"energy [eV]": 1e6 * edges, "flux": flux})[::-1].to_csv(tmp_path / "flux.csv", index=False)
    for source in (groups, tmp_path / "flux.csv"):
        assert read_neutron_spectrum(source, target).mean_mev == pytest.approx(
            build_neutron_spectrum("fission", target).mean_mev, 0.01
        )
    rates = pd.DataFrame({"e_low_MeV": [0, 2], "e_high_MeV": [1, 3], "fissions": [3, 1]})
    assert read_neutron_spectrum(rates, target).mean_mev == pytest.approx(1)
    for source in ("slow", groups.assign(flux=0), groups.assign(e_high_MeV=1e6 * groups.e_high_MeV)):
        with pytest.raises(InputError):
            read_neutron_spectrum(source, target)
