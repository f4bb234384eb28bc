"""The `nuctl yields` commands and their output files."""

import shutil
import subprocess
import sys

import endf
import numpy as np
import pandas as pd
import pytest

from nuctl import load
from nuctl.errors import InputError, NuctlError
from nuctl.jobs import Cluster, list_shards
from nuctl.workflows import yields
from nuctl.yields import storage
from nuctl.yields.inference.points import RATIO_DEFAULTS
from nuctl.yields.results.validation import Validation

pytestmark = pytest.mark.xdist_group("yields")


@pytest.fixture(scope="module")
def yield_table(first_run):
    return pd.read_csv(first_run / "yields.csv")


@pytest.mark.slow
def test_predicted_yields_are_normalized_and_match_jendl(yield_table):
    independent = yield_table.query("kind == 'independent'")
    assert independent.groupby("energy_MeV")["yield"].sum().to_numpy() == pytest.approx(2)
    assert (yield_table.low95 > 0).all()
    large_yields = yield_table[yield_table["yield"] > 1e-4]
    assert large_yields["yield"].between(large_yields.low95, large_yields.high95, inclusive="neither").all()
    # JENDL-5, which is not an input of this run, gives 6.07% for the cumulative thermal yield of 99Mo.
    molybdenum = yield_table.query("kind == 'cumulative' and Z == 42 and A == 99").set_index("energy_MeV")
    assert molybdenum["yield"].iloc[0] == pytest.approx(0.0607, rel=0.03)
    assert molybdenum.uncertainty[8] > 1.5 * molybdenum.uncertainty.iloc[0]


def test_tape_round_trips_through_endf_and_sandy(first_run, yield_table):
    import sandy

    material = endf.Material(first_run / "yields.endf")
    header = material[1, 451]
    assert header["NSUB"] == 11 and header["NLIB"] == 99 and header["EDATE"].startswith("EVAL-")
    assert len(header["ENDATE"].strip()) == 8 and "Libraries: JEFF-4.0." in "".join(header["description"])
    sandy_table = sandy.Fy.from_endf6(sandy.Endf6.from_file(str(first_run / "yields.endf"))).data
    # JEFF-4.0 has 1.7 alpha particles in a thousand thermal fissions.
    assert sandy_table.query("MT == 454 and ZAP == 20040").FY.iloc[0] == pytest.approx(1.7e-3, rel=0.05)
    for mt, kind in ((454, "independent"), (459, "cumulative")):
        rows = yield_table[(yield_table.kind == kind) & (yield_table.energy_MeV == 3)]
        expected = rows.set_index(10000 * rows.Z + 10 * rows.A + rows.isomer)[["yield", "uncertainty"]]
        (products,) = (block["products"] for block in material[8, mt]["yields"] if block["E"] == 3e6)
        states = [10 * product["ZAFP"] + product["FPS"] for product in products]
        endf_yields = pd.DataFrame([product["Y"] for product in products], states)
        sandy_yields = sandy_table.query("MT == @mt and E == 3e6").set_index("ZAP")[["FY", "DFY"]]
        for parsed_yields in (endf_yields, sandy_yields):
            actual = parsed_yields.loc[expected.index].to_numpy()
            assert actual == pytest.approx(expected.to_numpy(), rel=1e-5, abs=1e-98)


def test_draws_covariances_and_sums_match_yield_table(run_tutorial_block, first_run, yield_table):
    run_tutorial_block("--sums-csv", first_run)
    expected = yield_table.query("kind == 'independent' and energy_MeV == 3")
    with storage.PREDICTION.open(first_run / "draws.h5") as file:
        covariance, draws = file["independent_covariance"][0], file["independent_draws"][0]
    assert draws.mean(axis=0) == pytest.approx(expected["yield"].to_numpy())
    assert np.sqrt(covariance.diagonal()) == pytest.approx(expected.uncertainty.to_numpy())
    assert abs(covariance.sum()) < 1e-12  # ΣY has zero variance
    mass_yields = pd.read_csv(first_run / "sums.csv").query("kind == 'mass' and energy_MeV == 3")
    assert mass_yields["yield"].to_numpy() == pytest.approx(expected.groupby("A")["yield"].sum().to_numpy())
    figure_names = "mass_and_charge", "losses", "I", "I-135"
    expected_files = {f"{name}.{suffix}" for name in figure_names for suffix in ("png", "pdf")}
    assert {path.name for path in (first_run / "figures").iterdir()} == expected_files


def test_python_example_runs_without_tensorflow(first_run, list_tutorial_blocks, yield_table):
    code = list_tutorial_blocks("python")[-1] + "import sys; assert 'tensorflow' not in sys.modules"
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=first_run, capture_output=True, text=True, check=True
    )
    row = yield_table.query("kind == 'cumulative' and Z == 42 and A == 99 and energy_MeV == 3")
    assert f"{row['yield'].item():.6f}" in process.stdout


def test_describe_returns_diagnostics_and_labelled_figures(first_run):
    tables, figures = yields.describe(first_run / "posterior.h5")
    assert float(dict(tables["Diagnostics"])["largest R-hat"]) < 1.05
    assert float(tables["Distance from the libraries"][1][2]) < 2
    assert all(axes.get_ylabel().endswith("fission)") for figure in figures.values() for axes in figure.axes)


def test_predict_requires_extrapolate_outside_training_range(builtin_posterior):
    with pytest.raises(InputError, match="`extrapolate=True`"):
        builtin_posterior.predict([25])
    masses, band = builtin_posterior.predict([22, 25], extrapolate=True).sums("mass")
    assert np.diff(band.value[masses == 116]) > 0  # the valley yield keeps increasing


def test_commands_reject_existing_output_and_mismatched_target(first_run):
    original_bytes = (first_run / "yields.csv").read_bytes()
    with pytest.raises(InputError, match="`force=True`"):
        yields.predict(first_run / "posterior.h5", [1], csv=first_run / "yields.csv")
    with pytest.raises(InputError, match="is for U235"):
        yields.fit(first_run / "prior.h5", first_run / "other.h5", target="Pu239")
    with pytest.raises(InputError, match="is also an input"):
        yields.fit(first_run / "prior.h5", first_run / "prior.h5", force=True)
    assert (first_run / "yields.csv").read_bytes() == original_bytes


def test_recorded_command_resumes_completed_chains(nuctl, first_run):
    with storage.POSTERIOR.open(first_run / "posterior.h5") as file:
        pretrain_command, fit_command = file.settings["commands"]
    assert pretrain_command[:2] == ["yields", "pretrain"]
    assert "are done" in nuctl(*fit_command, "--force", "--dry-run", cwd=first_run).stdout


def test_unconverged_fit_writes_no_posterior_and_resumes_identically(first_run, tmp_path, monkeypatch):
    monkeypatch.setattr("nuctl.yields.fitting.MAX_ATTEMPTS", 2)  # shortens the test
    prior_path, output_path = first_run / "prior.h5", tmp_path / "out.h5"
    options = {"chains": 2, "draws": 10, "cluster": Cluster(cores=1)}

    def run_failing_fit():
        """Run the fit, and return the parameters in its first shard."""
        with pytest.raises(NuctlError, match="have not converged"):
            yields.fit(prior_path, output_path, **options)
        return load(tmp_path / "out.h5.chains/shards/0-1.h5")["parameters"]

    expected_parameters = run_failing_fit()
    corrupted_shard, intact_shard, _, retry_shard = list_shards(tmp_path / "out.h5.chains")
    assert load(retry_shard.path)["gradients"] > 1.5 * load(intact_shard.path)["gradients"]
    corrupted_shard.path.write_bytes(b"corrupted")
    modification_time = intact_shard.path.stat().st_mtime_ns
    assert np.array_equal(run_failing_fit(), expected_parameters)
    assert intact_shard.path.stat().st_mtime_ns == modification_time and not output_path.exists()
    with pytest.raises(InputError, match=r"other data or settings.*seed"):
        yields.fit(prior_path, output_path, seed=1, **options)


def test_random_tapes_reproduce_posterior_covariance(run_tutorial_block, first_run, builtin_posterior):
    import sandy

    run_tutorial_block("--random-tapes", first_run)
    paths = sorted((first_run / "random-tapes").iterdir())
    tapes = [sandy.Fy.from_endf6(sandy.Endf6.from_file(str(path))).data.query("MT == 454") for path in paths]
    thermal_draws = builtin_posterior.draws[:, 0]
    is_common = thermal_draws.mean(axis=0) > 1e-3
    common_states = builtin_posterior.evaluation.states[is_common]
    tape_yields = np.array([tape[tape.E < 1].set_index("ZAP").FY[common_states] for tape in tapes])
    actual, expected = np.cov(tape_yields.T), np.cov(thermal_draws[:, is_common].T)
    variance_products = np.outer(expected.diagonal(), expected.diagonal())
    sampling_variance = (variance_products + expected**2) / len(paths)  # of each sample covariance element
    pulls = (actual - expected) / np.sqrt(sampling_variance)
    assert len(paths) == 100 and 0.85 < pulls.std() < 1.1 and abs(pulls.diagonal().mean()) < 0.3
    is_anticorrelated = expected < -0.5 * np.sqrt(variance_products)
    assert np.mean(actual[is_anticorrelated] / expected[is_anticorrelated]) == pytest.approx(1, abs=0.1)
    with pytest.raises(InputError, match="remain among the new tapes"):
        yields.predict(
            first_run / "posterior.h5", [0], random_tapes=5, tape_folder=paths[0].parent, force=True
        )


def test_predicted_table_labels_rows_by_spectrum(run_tutorial_block, first_run):
    run_tutorial_block("--spectrum", first_run)
    independent = pd.read_csv(first_run / "spectra.csv").query("kind == 'independent'")
    assert independent.groupby("spectrum")["yield"].sum().to_dict() == pytest.approx(
        {"fission": 2, "fast": 2}
    )


def test_experiments_command_writes_table_and_figure(run_tutorial_block, real_run):
    run_tutorial_block("yields experiments", real_run)
    table = pd.read_csv(real_run / "experiments.csv", dtype={"entry": str}).set_index("entry")
    assert len(table) > 300 and abs(table.normalisation.median() - 1) < 0.01
    assert table.normalisation["14850"] > 1 + 2 * table.normalisation_uncertainty["14850"]
    assert {path.name for path in (real_run / "pulls").iterdir()} == {"entry-12729.png", "entry-12729.pdf"}


def test_held_out_error_is_below_baseline_errors(run_tutorial_block, real_run, tmp_path):
    # Twenty draws estimate the median error, but must be reported as unconverged.
    process = run_tutorial_block("yields validate", real_run, "--no-uninformed", "--draws", 20, code=1)
    assert "not final" in process.stderr and "All folds" in process.stdout
    rows = pd.read_csv(real_run / "held_out.csv", dtype={"fold": str, "entry": str})
    rows = rows.drop(columns=list(RATIO_DEFAULTS)).astype({"spectrum": object})
    rows = rows.fillna({"isomer": -1, "converged": "", "spectrum": ""})
    validation = load(Validation(rows, {}).save(tmp_path / "validation.h5"))
    scores = validation.pooled.query("neutrons == '1-13 MeV' and kind == 'cumulative'").set_index("method")
    assert scores.median_error["informed"] < 0.77 * scores.median_error[["model", "library"]].min()
    assert 0.6 < scores.coverage68["informed"] < 0.8 and scores.coverage95["informed"] > 0.9
    assert len(repr(validation).splitlines()) < 30 and validation.plot().axes


def test_commands_never_overwrite_inputs_even_with_force(first_run, tmp_path):
    posterior = tmp_path / "I.png"  # collides with a figure's file name
    shutil.copy(first_run / "posterior.h5", posterior)
    prior = shutil.copy(first_run / "prior.h5", tmp_path)
    (tmp_path / "out.chains").mkdir()
    shutil.copy(prior, tmp_path / "out.chains/plan.h5")
    (table := tmp_path / "table.csv").write_text("energy_MeV,flux\n1,1\n2,1\n")
    original_bytes = posterior.read_bytes(), table.read_bytes()
    input_fields = [{"evaluated": [table]}, {"measured": [table]}, {"decay": table}, {"neutrons": table}]
    calls = [
        (yields.pretrain, [table], {"models": [table]}),
        (yields.import_exfor, [[table], table], {}),
        (yields.fit, [prior, prior], {}),
        (yields.fit, [tmp_path / "out.chains/plan.h5", tmp_path / "out"], {}),
        (yields.validate, [prior, yields.Inputs()], {"csv": prior}),
        *((yields.fit, [prior, table, yields.Inputs(**fields)], {}) for fields in input_fields),
        *((yields.validate, [prior, yields.Inputs(**fields)], {"csv": table}) for fields in input_fields),
        *((yields.experiments, [posterior], {keyword: posterior}) for keyword in ("csv", "points_csv")),
        (yields.predict, [posterior, [1]], {"figures": tmp_path}),
    ]
    for output_keyword in ("csv", "sums_csv", "output", "endf"):
        calls.append((yields.predict, [posterior, [1]], {output_keyword: posterior}))
        for input_options in ({"spectra": [table]}, {"compare": [table], "figures": tmp_path / "figures"}):
            calls.append((yields.predict, [posterior, [1]], {output_keyword: table} | input_options))
    for function, arguments, options in calls:
        with pytest.raises(InputError, match="is also an input"):
            function(*arguments, **options, force=True)
    assert (posterior.read_bytes(), table.read_bytes()) == original_bytes
    assert len(list(tmp_path.rglob("*"))) == 5
