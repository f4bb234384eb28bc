"""Ratio measurements as data."""

import io

import numpy as np
import pandas as pd
import pytest

import nuctl
from nuctl.errors import InputError
from nuctl.nuclear.libraries import read_library
from nuctl.nuclear.measurements.table import read_measured_table
from nuctl.nuclear.nuclides import TARGETS
from nuctl.yields.inputs import Inputs, build_evaluation

pytestmark = pytest.mark.xdist_group("yields")

HEADER = (
    "kind,Z,A,energy_MeV,yield,uncertainty,monitor_Z,monitor_A,reference_energy_MeV,reference_target,flags"
)


def parse_rows(*lines):
    return pd.read_csv(io.StringIO("\n".join([HEADER, *lines])))


@pytest.fixture(scope="module")
def prior(first_run):
    return nuctl.load(first_run / "prior.h5")


def build_measured_evaluation(prior, *lines):
    return build_evaluation(prior.pretrained, Inputs(), [parse_rows(*lines)])


@pytest.mark.slow
def test_ratio_is_predicted_as_the_quotient_of_absolute_yields(prior):
    absolute_rows = [
        f"cumulative,{product},{energy},0.01" for product in ("47,111", "42,99") for energy in (8, 1)
    ]
    ratio_rows = [f"relative_cumulative,47,111,8,1,,{ratio}" for ratio in ("42,99", ",,1", "42,99,1")]
    evaluations = [build_measured_evaluation(prior, *absolute_rows)]
    evaluations += [build_measured_evaluation(prior, row) for row in ratio_rows]
    (silver_8, silver_1, monitor_8, monitor_1), *ratios = (
        np.exp(item.observation_operator.compute_log_values(item.prior_mean_yields))[item.is_measured]
        for item in evaluations
    )
    expected = silver_8 / monitor_8, silver_8 / silver_1, silver_8 / monitor_8 / (silver_1 / monitor_1)
    assert np.ravel(ratios) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_reference_of_another_target_takes_the_library_value_and_its_error(prior):
    evaluation = build_measured_evaluation(
        prior,
        "relative_cumulative,40,97,8,1.1,0.011,42,99,2.53e-8,Pu239",
        "relative_cumulative,56,140,8,0.9,0.009,,,2.53e-8,Pu239",
        "relative_cumulative,58,144,8,0.9,0.009,,,6,Pu239",
    )
    library = read_library(None, TARGETS["Pu239"])
    indices = np.searchsorted(library.states, [400970, 420990, 561400])
    zirconium, molybdenum, barium = library.cumulative[0, indices]
    errors = library.cumulative_uncertainty[0, indices] / library.cumulative[0, indices]
    points = evaluation.points[evaluation.is_measured]
    assert points.kind.tolist() == ["relative_cumulative", "cumulative"]
    assert points["yield"].tolist() == pytest.approx([1.1 * zirconium / molybdenum, 0.9 * barium], rel=1e-3)
    expected_errors = [np.linalg.norm([0.01, *errors[:2]]), np.hypot(0.01, errors[2])]
    assert (points.uncertainty / points["yield"]).tolist() == pytest.approx(expected_errors, rel=1e-2)
    assert evaluation.omitted.reason.tolist() == ["relative to yields that JEFF-4.0 lacks"]


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "expected_kind"), [("", "chain"), ("dep", "relative_cumulative")])
def test_measurement_in_two_forms_is_used_once(prior, flags, expected_kind):
    evaluation = build_measured_evaluation(
        prior, f"chain,,97,8,0.055,,,,,,{flags}", "relative_cumulative,40,97,8,1,,42,99"
    )
    assert evaluation.points.kind[evaluation.is_measured].tolist() == [expected_kind]


@pytest.mark.slow
def test_fit_follows_ratios_and_stores_them(prior, builtin_posterior, tmp_path):
    def compute_ratio(posterior):
        table = (
            posterior.predict([8]).table.query("kind == 'cumulative' and isomer == 0").set_index(["Z", "A"])
        )
        return table["yield"][51, 127] / table["yield"][42, 99]

    measured_ratio = 1.25 * compute_ratio(builtin_posterior)
    rows = parse_rows(*[f"relative_cumulative,51,127,8,{measured_ratio},{0.01 * measured_ratio},42,99"] * 20)
    posterior = nuctl.yields.fit(prior, measured=rows.assign(entry=range(20)))
    assert compute_ratio(posterior) == pytest.approx(measured_ratio, rel=0.05)
    pd.testing.assert_frame_equal(nuctl.load(posterior.save(tmp_path / "fit.h5")).points, posterior.points)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("relative_cumulative,40,97,8,1", "needs monitor_A or reference_energy_MeV"),
        ("relative_cumulative,40,97,8,1,,42", "monitor_A is missing"),
        ("relative_cumulative,40,97,8,1,,42,99,,U235", "reference_energy_MeV is missing"),
        ("cumulative,40,97,8,0.05,,42,99", "kind must be relative_"),
    ],
)
def test_incomplete_ratio_is_rejected(row, message):
    with pytest.raises(InputError, match=message):
        read_measured_table(parse_rows(row), TARGETS["U235"])
