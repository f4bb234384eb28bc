"""Write one small file of every kind with the installed nuctl: `python write_files.py OUTPUT_DIRECTORY`.

Run it once for each release, with that release installed. All inputs are simulated or synthetic.
"""

import contextlib
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import nuctl
from nuctl.workflows import yields

RELEASED_DIRECTORY = Path(__file__).resolve().parent
STORED_DRAW_COUNT = 8

EXPERIMENT_TOML = """\
sampling = { samples = 24, sample_days = 60 }
binning = { low_mev = 1, high_mev = 7, bins = 6 }
response = { nonlinearity = "dayabay" }
corrections = { non_equilibrium = true, spent_fuel = true }
reactors = [{ name = "A", outage_days = 40 }]
detectors = [{ name = "near", baselines_m = [60] }, { name = "far", baselines_m = [300] }]
backgrounds = [{ name = "flat", events_per_day = [200, 20], rate_uncertainty = 0.05 }]
"""
SMALL_EXPERIMENT = "--set sampling.samples=16 --set sampling.sample_days=90 --set binning.bins=6"
DECOMPOSITION_COMMANDS = f"""\
simulate -c experiment.toml --samples 0:16 --seed 1 -o prompt/dataset.h5
simulate -c experiment.toml --samples 16:24 --seed 1 -o prompt/later.h5
pretrain prompt/dataset.h5 --no-figures -o prompt/tuning.h5
decompose prompt/dataset.h5 --tuning prompt/tuning.h5 --toys 40 -o prompt/run
aggregate prompt/run --no-figures -o prompt/bands.h5
aggregate prompt/run --unfold --no-figures -o prompt/unfolded.h5
simulate {SMALL_EXPERIMENT} --preset paper --seed 2 -o paper/dataset.h5
decompose paper/dataset.h5 --preset paper --method chi2 --toys 40 -o paper/run
aggregate paper/run --no-figures -o paper/bands.h5
import inputs/table.csv --covariance inputs/covariance.csv -o table/dataset.h5
decompose table/dataset.h5 --method mcmc --toys 2000 -o table/run
aggregate table/run --no-figures -o table/bands.h5
import --spectra inputs/spectrum.csv --isotope U235 --smearing inputs/smearing.csv -o joint/spectrum.h5
decompose paper/dataset.h5 joint/spectrum.h5 table/dataset.h5 --method chi2 --toys 40 -o joint/run
aggregate joint/run --no-figures -o joint/bands.h5
aggregate inputs/run-1.0 --no-figures -o migrated/bands.h5
hypotheses paper/dataset.h5 --toys 40 --no-figures -o analyses/hypotheses.h5
predict paper/bands.h5 experiment.toml --no-figures -o analyses/prediction.h5
forecast -c experiment.toml --vary reactors.cycle_days=300,500 --no-figures -o analyses/forecast.h5
monitor paper/dataset.h5 --spectra huber-mueller --period-days 180 --no-figures -o analyses/monitoring.h5
"""
SPECTRUM_RELEASE_TOML = """\
reactors = [{ power_gw = 20 }]
detectors = [{ baselines_m = [50000], protons = 1.5e33 }]
backgrounds = [{ name = "cosmic", events_per_day = [4], rate_uncertainty = 0.3 }]
[spectrum]
table = "released.csv"
live_days = 100
fuel = [0.6, 0.07, 0.28, 0.05]
unoscillated_per_day = 100
unoscillated_error_per_day = 2
"""
SEGMENTS_RELEASE_TOML = """\
binning = { low_mev = 1, high_mev = 7, bins = 3 }
[segments]
files = "."
map = { file = "segments.csv" }
counts = { file = "counts{segment}.csv" }
response = "response{segment}.txt"
response_range_mev = [1.8, 7.8]
covariance = "segments_covariance.txt"
fuel = [1, 0, 0, 0]
core_radius_m = 0.2
core_height_m = 0.5
segment_size_m = [0.2, 1, 0.2]
line_of_sight = [1, 0, 0]
"""
STERILE_SCAN = "--scan sin2_2theta14=0.02:0.5:3:log --scan dm2_41_ev2=0.5:2:3:log"
OSCILLATION_COMMANDS = f"""\
import --release inputs/spectrum.toml -o oscillation/spectrum.h5
import --release inputs/segments.toml -o oscillation/segments.h5
import inputs/table.csv --covariance inputs/covariance.csv --baseline 400 --corrected -o oscillation/rates.h5
oscillate prompt/dataset.h5 --free sin2_2theta13 -o oscillation/fit.h5
oscillate oscillation/segments.h5 {STERILE_SCAN} --cores 1 --no-figures -o oscillation/region.h5
forecast -c experiment.toml --free sin2_2theta13 --sterile 0.1:1:2:log --no-figures -o oscillation/forecast.h5
"""


def write_input_tables():
    Path("experiment.toml").write_text(EXPERIMENT_TOML)
    shutil.copytree(RELEASED_DIRECTORY / "1.0/table/run", "inputs/run-1.0")
    f239 = np.linspace(0.25, 0.35, 6)
    table = pd.DataFrame({"f235": 0.874 - f239, "f238": 0.076, "f239": f239, "f241": 0.05})
    table["yield"] = 6.7 - 2 * f239 + 0.01 * (-1) ** np.arange(6)
    table.to_csv("inputs/table.csv", index=False)
    np.savetxt("inputs/covariance.csv", 1e-4 * np.eye(6) + 0.01, delimiter=",")

    model = nuctl.simulate(nuctl.Experiment(binning={"bins": 6}), noiseless=True).truth.spectra
    smearing = 0.9 * np.eye(6) + 0.05 * (np.eye(6, k=1) + np.eye(6, k=-1))
    value = smearing @ model[0]
    edges_mev = np.linspace(2, 8, 7)
    spectrum = {"e_low_mev": edges_mev[:-1], "e_high_mev": edges_mev[1:], "value": value}
    pd.DataFrame(spectrum | {"sigma": 0.05 * value}).to_csv("inputs/spectrum.csv", index=False)
    np.savetxt("inputs/smearing.csv", smearing, delimiter=",")
    nuctl.Spectra(edges_mev, model, np.diag((0.03 * model.ravel()) ** 2)).save("spectra.h5")


def write_release_inputs():
    Path("inputs/spectrum.toml").write_text(SPECTRUM_RELEASE_TOML)
    spectrum = {"e_low_mev": [2, 3, 4, 6], "e_high_mev": [3, 4, 6, 8], "counts": [600, 500, 1200, 500]}
    pd.DataFrame(spectrum | {"cosmic": 100}).to_csv("inputs/released.csv", index=False)

    Path("inputs/segments.toml").write_text(SEGMENTS_RELEASE_TOML)
    segments = pd.DataFrame({"segment": [1, 2, 3], "baseline_bin": [1, 2, 3], "baseline_m": [7, 8, 9]})
    segments.to_csv("inputs/segments.csv", index=False)
    counts = np.random.default_rng(0).poisson(np.outer(segments.baseline_m**-2.0, [2e5, 3e5, 1e5]))
    np.savetxt("inputs/segments_covariance.txt", np.diag(counts.ravel()))
    for segment, spectrum in zip(segments.segment, counts, strict=True):
        pd.DataFrame({"e_mev": [2, 4, 6], "counts": spectrum}).to_csv(
            f"inputs/counts{segment}.csv", index=False
        )
        np.savetxt(f"inputs/response{segment}.txt", np.eye(3) / 3)


def write_summations():
    edges_mev = [2, 4, 6, 8]
    nuctl.sum_spectra(edges_mev=edges_mev, scan_mev=[0, 14]).save("summation/antineutrinos.h5")
    nuctl.sum_spectra(edges_mev=edges_mev, particle="electron", cooling_days=1).save("summation/electrons.h5")


def write_yield_files():
    """Write the files of `nuctl yields`. A model from 0 to 0.5 MeV has two knots, which keeps them small."""
    rows = nuctl.yields.pretrain().predict([0, 0.5]).table.query("kind == 'independent'")
    rows[["Z", "A", "energy_MeV", "yield"]].to_csv("inputs/model.csv", index=False)
    measured = {"Z": [42, 53, 56, 40, 58], "A": [99, 135, 140, 95, 144], "entry": [*"aaabb"]}
    measured |= {"yield": [0.060, 0.064, 0.061, 0.065, 0.053], "energy_MeV": 0.5, "kind": "cumulative"}
    ratio = {"Z": 40, "A": 97, "monitor_Z": 42, "monitor_A": 99, "kind": "relative_cumulative", "yield": 1.0}
    ratios = pd.DataFrame([ratio | {"entry": "c", "energy_MeV": 0.5}])
    pd.concat([pd.DataFrame(measured), ratios]).to_csv("yields/measured.csv", index=False)
    run_command("yields pretrain --model inputs/model.csv -o yields/prior.h5")
    fit_inputs = "yields/prior.h5 --measured yields/measured.csv --cores 1"

    run_command(f"yields fit {fit_inputs} -o yields/posterior.h5")
    posterior = nuctl.load("yields/posterior.h5")
    posterior = replace(posterior, draws=posterior.draws[:STORED_DRAW_COUNT])
    posterior.save("yields/posterior.h5", force=True)
    shutil.rmtree("yields/posterior.h5.chains")

    # These chains are too short to converge, so both commands fail after writing their working files.
    with contextlib.suppress(subprocess.CalledProcessError):
        run_command(f"yields fit {fit_inputs} --chains 2 --draws 10 -o yields/short.h5")
    with contextlib.suppress(subprocess.CalledProcessError):
        run_command(
            f"yields validate {fit_inputs} --leave-out b --no-uninformed --draws 10 --csv yields/scores.csv"
        )
    inputs = yields.Inputs(measured=["yields/measured.csv"])
    options = {"leave_out": ["b"], "uninformed": False, "draws": 10, "csv": "yields/scores.csv"}
    yields.cross_validate("yields/prior.h5", inputs, force=True, **options).save("yields/validation.h5")

    # The covariances of all products take 20 MB for each energy, so only A = 135 is kept.
    posterior.predict([0.5], spectra=["fast"], extrapolate=True).save("inputs/prediction.h5")
    prediction = nuctl.load("inputs/prediction.h5")
    arrays = dict(prediction.arrays)
    for kind in ("independent", "cumulative"):
        selected = arrays[f"{kind}_states"] // 10 % 1000 == 135
        arrays |= {key: array[..., selected] for key, array in arrays.items() if key.startswith(kind)}
        arrays[f"{kind}_covariance"] = arrays[f"{kind}_covariance"][:, selected]
    replace(prediction, arrays=arrays).save("yields/prediction.h5")


def run_command(arguments):
    subprocess.run([sys.executable, "-m", "nuctl", "--quiet", *shlex.split(arguments)], check=True)


def write_files(output_directory):
    output_directory.mkdir()
    with contextlib.chdir(output_directory):
        write_input_tables()
        write_release_inputs()
        for arguments in (DECOMPOSITION_COMMANDS + OSCILLATION_COMMANDS).splitlines():
            run_command(arguments)
        write_summations()
        Path("yields").mkdir()
        write_yield_files()
        shutil.rmtree("inputs")
        for lock_file in Path().rglob("jobs/lock"):
            lock_file.unlink()


if __name__ == "__main__":
    write_files(Path(sys.argv[1]))
