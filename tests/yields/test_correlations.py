"""The correlations of a tape's yields, as SANDY reads and samples them."""

import runpy
import tarfile
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from nuctl import InputError
from nuctl.workflows.yields import predict

pytestmark = pytest.mark.xdist_group("yields")


def test_sandy_samples_have_the_chain_errors_of_the_posterior(checkout, first_run, tmp_path, monkeypatch):
    import sandy

    checks = SimpleNamespace(**runpy.run_path(checkout / "benchmarks/yield_correlations.py"))
    prediction = predict(
        first_run / "posterior.h5", [0, 3], endf=tmp_path / "tape.endf", correlations=tmp_path
    )
    thermal_path, other_path = sorted(tmp_path.glob("*.csv"))
    assert (thermal_path.name, other_path.name) == (
        "U235-IFY-CORR-0.0253eV.csv",
        "U235-IFY-CORR-3000000eV.csv",
    )
    yields = checks.read_thermal_yields(sandy.Endf6.from_file(str(tmp_path / "tape.endf")))

    # SANDY's reader has a fixed path for each of JEFF-4.0's archives.
    with tarfile.open(tmp_path / "correlation.tar.xz", "w:xz", preset=0) as archive:
        archive.add(thermal_path, thermal_path.name)
    with monkeypatch.context() as patch:
        patch.setattr(sandy.fy, "fycorr_jeff40_U235th", tmp_path / "correlation.tar.xz")
        correlation = sandy.fy.get_jeff40_fy_correlation_matrix(922350)
    assert correlation.index.tolist() == correlation.columns.tolist() == yields.index.tolist()

    draws = pd.DataFrame(prediction.get_independent_draws(0), prediction.kind_matrices["independent"][0])
    expected = checks.compute_chain_errors(draws)
    in_chain = (yields.index.to_numpy() // 10 % 1000 == expected.index.to_numpy()[:, None]).astype(float)
    chain_variance = np.diag(in_chain @ np.asarray(sandy.corr2cov(correlation, yields.DFY)) @ in_chain.T)
    assert np.sqrt(chain_variance) / (in_chain @ yields.FY) == pytest.approx(expected.to_numpy(), rel=0.01)

    # SANDY truncates each sample at 0 and at twice the mean, which widens chains with an uncertain member.
    correlated, uncorrelated = (
        checks.compute_chain_errors(checks.sample_yields(yields, matrix, lognormal=False, correction=0))
        / expected
        for matrix in (correlation, np.eye(len(yields)))
    )
    assert correlated.median() == pytest.approx(1, abs=0.05)
    assert uncorrelated.median() > 2
    isobars = checks.compare_with_jeff(yields, correlation).loc["isobars"]
    assert isobars.correlation > 0.5 and max(isobars.nuctl, isobars.jeff) < -0.1


@pytest.mark.parametrize(
    ("energy_count", "tape_name", "message"), [(1, None, "needs `endf`"), (21, "tape", "limit of 20")]
)
def test_invalid_request_writes_nothing(checkout, tmp_path, energy_count, tape_name, message):
    posterior_path = checkout / "tests/formats/released/1.0/yields/posterior.h5"
    tape_path = tape_name and tmp_path / tape_name
    with pytest.raises(InputError, match=message):
        predict(
            posterior_path, np.linspace(1, 2, energy_count), endf=tape_path, correlations=tmp_path / "out"
        )
    assert not any(tmp_path.iterdir())
