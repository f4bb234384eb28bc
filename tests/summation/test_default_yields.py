"""The choice and the corrections of the default fission yields."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import nuctl
from nuctl.nuclear.libraries import YieldLibrary
from nuctl.nuclear.nuclides import encode_state, get_mass_number
from nuctl.nuclear.tapes import DEFAULT_LIBRARY
from nuctl.summation.corrections import MEASURED_ISOMER_FRACTIONS, correct_charge_outliers
from nuctl.summation.libraries import read_libraries

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tabulated_libraries():
    return read_libraries([DEFAULT_LIBRARY])


def test_delayed_neutrons_match_the_evaluated_numbers(default_summation, reference_data):
    table, neutrons = pd.read_csv(reference_data / "yields/nubar.csv"), default_summation.delayed_neutrons
    expected = (
        table[table.iloc[:, 0] == "endfb80"]
        .groupby("target")
        .delayed.first()[list(default_summation.isotopes)]
    )
    assert neutrons.evaluated_total == pytest.approx(expected.to_numpy())
    assert neutrons.total[0] == pytest.approx(expected["U235"], rel=0.05)
    assert neutrons.total == pytest.approx(expected.to_numpy(), rel=0.1)
    assert (abs(neutrons.total - expected) < neutrons.total_sigma).all()
    groups = pd.read_csv(reference_data / "summation/u235_delayed_neutron_groups.csv")
    assert neutrons.mean_half_life_s[0] == pytest.approx(groups.abundance @ groups.half_life_s, rel=0.08)


def test_named_library_is_used_as_tabulated(tabulated_libraries, decay_chains):
    """ENDF/B's cumulative yields are independent of nuctl's chain solver."""
    library = tabulated_libraries["U235"]
    neutrons_per_decay = [
        sum(mode.fraction * mode.neutron_count for mode in decay.modes) for decay in decay_chains.decays
    ]
    expected = (
        decay_chains.build_selection_matrix(library.states) @ library.cumulative[0] @ neutrons_per_decay
    )
    actual = nuctl.sum_spectra(yields=DEFAULT_LIBRARY, edges_mev=[2, 8]).totals.delayed_neutrons[0]
    assert actual == pytest.approx(expected, rel=0.02)
    assert actual == pytest.approx(0.020, abs=5e-4)


def test_corrections_keep_chain_yields_and_approach_the_measurements_of_mass_86(
    yield_libraries, tabulated_libraries, reference_data
):
    corrected, tabulated = yield_libraries["U235"], tabulated_libraries["U235"]
    masses = np.unique(get_mass_number(tabulated.states))
    assert corrected.sum_by_mass(masses)[0] == pytest.approx(tabulated.sum_by_mass(masses)[0])
    table = pd.read_csv(reference_data / "yields/exfor/u235_measured.csv", dtype={"isomer": str})
    table = table.query("A == 86 and Z in [35, 36] and kind == 'independent' and beam == 'thermal'")
    measured = table.groupby("Z")["yield"].median()
    nuclides = encode_state(measured.index.to_numpy(), 86)
    corrected_ratio, tabulated_ratio = (
        library.sum_by_nuclide(nuclides)[0][0] / measured.to_numpy() for library in (corrected, tabulated)
    )
    assert abs(corrected_ratio - 1).max() < 0.05
    assert abs(tabulated_ratio - 1).min() > 0.25


def test_isomer_fractions_follow_from_the_measurements(comparisons, reference_data):
    assert comparisons.derive_isomer_fractions(reference_data) == MEASURED_ISOMER_FRACTIONS


def test_higher_energies_come_from_the_other_library(yield_libraries, tabulated_libraries):
    default, tabulated = yield_libraries["Pu239"], tabulated_libraries["Pu239"]
    assert default.energy_mev == pytest.approx([0, 0.5, 2, 14], abs=1e-6)
    masses = np.arange(80, 160)
    assert default.sum_by_mass(masses)[0][2:] == pytest.approx(tabulated.sum_by_mass(masses)[0][2:])
    jeff = read_libraries(["JEFF-4.0"], ("Pu239",))["Pu239"]
    assert default.sum_by_mass(masses)[0][:2] == pytest.approx(jeff.sum_by_mass(masses)[0])


@pytest.mark.parametrize("seed", range(5))
def test_only_an_injected_outlier_is_removed(seed):
    rng, masses = np.random.default_rng(seed), np.arange(85, 105)[:, None]
    centre = 0.4 * masses + rng.normal(0, 0.1, masses.shape)
    charges = np.rint(centre).astype(int) + np.arange(-4, 5)
    yields = stats.norm.pdf(charges, centre, rng.uniform(0.55, 0.75)) * rng.lognormal(-3, 0.25, charges.shape)
    arrays = [yields.reshape(1, -1)] * 4
    library = YieldLibrary("", np.zeros(1), encode_state(charges, masses).ravel(), *arrays)
    assert correct_charge_outliers(library).independent == pytest.approx(library.independent)

    chain_index, damaged = rng.integers(len(masses)), yields.copy()
    damaged[chain_index, 1] += 0.2 * yields[chain_index].sum()
    damaged[chain_index] /= 1.2
    corrected = correct_charge_outliers(replace(library, independent=damaged.reshape(1, -1))).independent
    assert corrected == pytest.approx(library.independent, rel=0.02, abs=5e-4)
