"""The manual's pipeline from fission yields, through summed spectra, to Daya Bay's IBD yields."""

import re
import shutil

import numpy as np
import pytest
from command_line import run_shell_script

import nuctl

pytestmark = pytest.mark.xdist_group("yields")


def test_documented_pipeline_matches_its_table_and_a_gaussian_update(
    checkout, reference_data, first_run, list_tutorial_blocks, tmp_path, monkeypatch
):
    page = (checkout / "docs/summation.md").read_text()
    yield_commands, script = re.search(r"(?s)```sh\n(nuctl yields.*?)(nuctl summation.*?)```", page).groups()
    assert list_tutorial_blocks("sh")[0].startswith(yield_commands)  # so `first_run` has already run them
    shutil.copytree(reference_data / "reactor/dayabay2025", tmp_path, dirs_exist_ok=True)
    shutil.copy(first_run / "posterior.h5", tmp_path)
    monkeypatch.chdir(tmp_path)
    run_shell_script(script, tmp_path)

    def fit_with_summation_priors(*isotopes):
        config = nuctl.Experiment(priors={isotope: {"spectra": "summed.h5"} for isotope in isotopes})
        return nuctl.decompose("dayabay.h5", method="chi2", config=config).yields

    summed, fitted = nuctl.load("summed.h5").totals, nuctl.load("dayabay-bands.h5").yields
    assert summed.yield_sources[0] == "posterior.h5"
    documented_rows = re.findall(r"\| ([\d.]+) ± ([\d.]+) \| ([\d.]+) ± ([\d.]+) \|", page)
    results = fit_with_summation_priors(), fit_with_summation_priors("U238", "Pu241"), fitted
    for expected, result in zip(np.array(documented_rows, float), results, strict=True):
        assert np.ravel([result.value[::2], result.sigma[::2]], "F") == pytest.approx(expected, abs=0.01)

    # The fit equals a Gaussian update of the summed IBD yields, so it receives all their correlations.
    table, prior_covariance = nuctl.load("dayabay.h5").data, summed.ibd_covariance
    fractions = table.fission_fractions[:, 0]
    cross_covariance = fractions @ prior_covariance
    data_covariance = table.compute_covariance(fractions @ fitted.value)
    gain = np.linalg.solve(cross_covariance @ fractions.T + data_covariance, cross_covariance).T
    assert fitted.value == pytest.approx(
        summed.ibd + gain @ (table.yields - fractions @ summed.ibd), abs=1e-3
    )
    assert fitted.sigma == pytest.approx(
        np.sqrt(np.diag(prior_covariance - gain @ cross_covariance)), rel=0.002
    )
