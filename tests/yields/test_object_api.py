"""The functions and records of `nuctl.yields`."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import nuctl
from nuctl.errors import InputError
from nuctl.nuclear.libraries import read_library
from nuctl.nuclear.tapes import get_packaged_tape

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("yields")]


def test_documented_example_evaluates_th232_and_writes_no_file(list_tutorial_blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(next(block for block in list_tutorial_blocks("python") if "Th232" in block), namespace := {})
    assert not list(tmp_path.iterdir())
    records = {name: namespace[name] for name in ("prior", "posterior", "prediction")}
    posterior, prediction = records["posterior"], records["prediction"]
    library = read_library(
        get_packaged_tape("nfpy").with_name("nfpy_endfb_81.tar.xz"), posterior.evaluation.target
    )
    barium = prediction.table.query("kind == 'cumulative' and Z == 56 and A == 140 and spectrum == 'fast'")
    expected = library.cumulative[0, library.states == 561400].item()
    assert barium["yield"].item() == pytest.approx(expected, abs=3 * barium.uncertainty.item())
    assert posterior.experiments.points.tolist() == [2]
    for name, record in records.items():
        reloaded = nuctl.load(record.save(f"{name}.h5"))
        assert repr(reloaded) == repr(record) and len(repr(record).splitlines()) < 30
        assert "<table>" in reloaded._repr_html_() and reloaded.plot().axes
        pd.testing.assert_frame_equal(reloaded.to_dataframe(), record.to_dataframe())
        with pytest.raises(InputError, match="force"):
            record.save(f"{name}.h5")


def test_paper_preset_samples_every_weight_and_reports_nonconvergence(checkout):
    released_posterior = nuctl.load(checkout / "tests/formats/released/1.0/yields/paper-posterior.h5")
    prior = nuctl.yields.YieldPrior(released_posterior.evaluation.pretrained, {})
    posterior = nuctl.yields.fit(prior, chains=2, draws=10)
    assert posterior.report.width.parameters.tolist() == [4 * 22 + 23 * 22 + 23]
    assert dict(posterior.format_tables()["Diagnostics"])["chains agree"] == "NO"
    assert 0 < posterior.report.disagreement < 0.2
    assert posterior.draws.sum(axis=2) == pytest.approx(2, abs=1e-4)


def test_sums_ignores_case_and_rejects_unknown_kind(builtin_posterior):
    prediction = builtin_posterior.predict(3)
    assert np.array_equal(prediction.sums("Mass")[0], np.arange(66, 173))
    with pytest.raises(InputError, match="mass or charge"):
        prediction.sums("element")


@pytest.mark.parametrize(
    "options",
    [
        {"chains": 1},
        {"draws": 2.5},
        {"chains": 64, "draws": 1000},
        {"seed": -1},
        {"constraint": -1},
        {"decay": "none"},
    ],
)
def test_fit_rejects_invalid_option_values(first_run, options):
    with pytest.raises(InputError):
        nuctl.yields.fit(nuctl.load(first_run / "prior.h5"), **options)


def test_fit_rejects_unknown_keyword(first_run):
    with pytest.raises(TypeError, match="mesured"):
        nuctl.yields.fit(nuctl.load(first_run / "prior.h5"), mesured=[])


def test_validate_rejects_unknown_fold_type(first_run):
    with pytest.raises(InputError, match="`by` is 'mass'"):
        nuctl.yields.validate(nuctl.load(first_run / "prior.h5"), by="mass")


@pytest.mark.parametrize("energy_mev", [[], [-1], ["fast"], [np.nan], [23]])
def test_predict_rejects_invalid_energies(builtin_posterior, energy_mev):
    with pytest.raises(InputError):
        builtin_posterior.predict(energy_mev)


def test_result_readers_do_not_import_optimizer_or_matplotlib():
    code = (
        "import sys, nuctl.yields.pretraining, nuctl.yields.results.validation; "
        "print(sorted({'scipy.optimize', 'matplotlib'} & set(sys.modules)))"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert process.stdout.strip() == "[]"
