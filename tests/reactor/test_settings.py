"""Parsing and validation of experiment settings and of the tables that they reference."""

import numpy as np
import pytest

from nuctl import api
from nuctl.errors import InputError
from nuctl.formats.settings import read_settings
from nuctl.formats.toml_writer import format_commented_toml
from nuctl.reactor.experiment import Experiment
from nuctl.reactor.simulation import simulate


@pytest.fixture
def read_experiment(tmp_path):
    def read_from_text(text, **tables):
        for name, content in tables.items():
            (tmp_path / f"{name}.csv").write_text(content)
        (tmp_path / "experiment.toml").write_text(text)
        return read_settings(tmp_path / "experiment.toml", Experiment)

    return read_from_text


def test_written_config_parses_to_the_default_experiment(tmp_path):
    assert read_settings(api.write_config(tmp_path / "e.toml"), Experiment) == Experiment()


@pytest.mark.parametrize("name", ["dayabay_like", "tao_like", "bump"])
def test_settings_round_trip_through_toml(example, read_experiment, name):
    assert read_experiment(format_commented_toml(example(name))) == example(name)


def test_keys_are_case_insensitive(read_experiment):
    assert read_experiment("\ufeff[Binning]\r\nBINS = 12\r\n") == Experiment(binning={"bins": 12})


def test_omitted_uncertainty_component_keeps_its_default(read_experiment):
    efficiency = read_experiment(
        "[systematics]\nefficiency = { uncorrelated = 0.002 }"
    ).systematics.efficiency
    assert (efficiency.correlated, efficiency.uncorrelated) == (0.015, 0.002)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[binning]\nbin = 3", "binning: unknown key 'bin'; did you mean 'bins'"),
        ("[binning]\nbins = 100000", "binning.bins: .* 600, but it is 100000"),
        ("[binning]\nedges_mev = [2, 4, 3]", "edges_mev: each value must be above"),
        ("[[detectors]]\nefficiency = 80.25", r"detectors\[1\].efficiency"),
        ("[systematics]\npower = { uncorrelated = 0.5 }", "systematics.power.uncorrelated"),
        ("[[detectors]]\nbaselines_m = [1, 2]", "baselines_m needs 1"),
        ("[[reactors]]\n[[reactors]]", "two are named 'r1'"),
        ("[sampling]\nsample_days = nan", "sample_days"),
        ("[sampling", "not valid TOML.*line 1|not valid TOML"),
    ],
)
def test_invalid_settings_errors_name_the_key(read_experiment, text, message):
    with pytest.raises(InputError, match=f"experiment.toml.*({message})"):
        read_experiment(text)


def test_flux_table_overrides_only_its_isotopes(read_experiment, reference_data):
    table = reference_data / "reactor/models/kurchatov2021.csv"
    dataset = simulate(read_experiment(f"[truth]\ntable = '{table}'\n[priors.U238]\ntable = '{table}'"))
    ratio = dataset.truth.spectra.sum(axis=1) / dataset.reference.spectra.sum(axis=1)
    # Kopeikin et al. lower the 235U spectrum by 5.4% and leave the plutonium alone.
    assert ratio[[0, 2, 3]] == pytest.approx([1 / 1.054, 1, 1], abs=0.005)
    assert dataset.priors.value[1] == pytest.approx(dataset.truth.spectra[1])


def test_binned_truth_table_is_reproduced(read_experiment):
    text = "[binning]\nbins = 2\n[truth]\ntable = 'truth.csv'"
    truth = simulate(
        read_experiment(text, truth="e_low_mev,e_high_mev,235U\n2,5,1.5\n5,8,0.6\n")
    ).truth.spectra
    assert truth[0] == pytest.approx([1.5, 0.6], rel=1e-3)


def test_truth_table_in_a_wrong_unit_is_rejected(read_experiment):
    with pytest.raises(InputError, match=r"truth\.csv: U235 is .* times Huber-Mueller"):
        simulate(read_experiment("[truth]\ntable = 'truth.csv'", truth="e,U235\n2,0.43\n4,1.9\n8,0.07\n"))


def test_transposed_response_is_rejected(read_experiment, reference_data, tmp_path):
    matrix = np.loadtxt(reference_data / "reactor/dayabay2025/response_matrix.csv", delimiter=",")
    np.savetxt(tmp_path / "matrix.csv", matrix.T, delimiter=",")
    with pytest.raises(InputError, match="transpose"):
        simulate(read_experiment("[response]\nmatrix = 'matrix.csv'"))
