"""The physics checks, the convergence and the cross-validation that docs/validation.md reports.

    python benchmarks/yields_checks.py DATA DIRECTORY [CHECK ...]

DATA holds gef/, evaluated/, decay/ and exfor/. Fits are kept in DIRECTORY, so a second run only prints.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import nuctl
from nuctl.nuclear.libraries import read_library
from nuctl.nuclear.nuclides import THERMAL_MEV, encode_state, find_indices, parse_product
from nuctl.workflows import yields
from nuctl.yields.results.folds import compute_baselines
from nuctl.yields.results.paper_checks import tabulate_by_energy

BENCHMARKS = "Sr90 Zr95 Zr97 Mo99 Ru103 Ru106 I131 Te132 Xe133 Cs137 Ba140 Ce141 Ce144 Nd147 Nd148"
TARGETS = ("U235", "U238", "Pu239", "Pu241")
HIGH_ENERGY_ENTRIES = ("32791", "32792", "32794")  # 235U at 19 to 22 MeV; they have no part in any choice


class Study:
    def __init__(self, data, directory, cores):
        self.data, self.directory, self.cluster = data, directory, nuctl.Cluster(cores=cores)

    def get_prior_path(self, target, *, from_files=True, preset="default"):
        path = self.directory / f"{target}-{'gef' if from_files else 'built-in'}-{preset}-prior.h5"
        if not path.exists():
            models = [self.data / f"gef/gef2016_{target}.csv"] * from_files
            yields.pretrain(path, models=models, target=target, preset=preset)
        return path

    def build_inputs(self, target, **fields):
        table = "u235_measured.csv" if target == "U235" else "u238_pu239_pu241_measured.csv"
        return yields.Inputs(
            evaluated=[self.data / f"evaluated/jendl5_{target}.endf.gz"],
            measured=[self.data / "exfor" / table],
            decay=self.data / "decay/jendl5_branches.csv",
            **fields,
        )

    def get_posterior(self, target, *, from_files=True, preset="default", constraint=1, **options):
        path = self.directory / (
            "-".join(map(str, [target, from_files, preset, constraint, *sum(options.items(), ())])) + ".h5"
        )
        if not path.exists():
            inputs = self.build_inputs(target, constraint=constraint) if from_files else None
            prior = self.get_prior_path(target, from_files=from_files, preset=preset)
            yields.fit(prior, path, inputs, cluster=self.cluster, **options)
        return nuctl.load(path)


def compute_rms(values):
    return np.sqrt(np.mean(values**2))


def predict_thermal_yields(posterior, kind):
    rows = posterior.predict([THERMAL_MEV]).table.query("kind == @kind")
    return rows.set_index(encode_state(rows.Z, rows.A, rows.isomer))


def check_physics(study):
    exfor_posterior, builtin_posterior = (
        study.get_posterior("U235", seed=0),
        study.get_posterior("U235", from_files=False),
    )
    for name, posterior in {
        "U235, no files": builtin_posterior,
        **{t: study.get_posterior(t, seed=0) for t in TARGETS},
    }.items():
        table, points = (
            tabulate_by_energy(posterior.knot_prediction).set_index("MeV"),
            posterior.evaluation.points,
        )
        evaluated = points.query("entry == 'neutrons'").pivot(
            index="energy_MeV", columns="kind", values="yield"
        )
        table["prompt - evaluated"] = table["prompt n"] - evaluated.prompt_neutrons
        table["delayed / evaluated"] = table["delayed n %"] / 100 / evaluated.delayed_neutrons
        print(f"\n{name}\n{table.round(3).to_string()}")
    numbers, band = exfor_posterior.predict([THERMAL_MEV]).sums("charge")
    print("\nY(35) and Y(57):", band.value[np.isin(numbers, [35, 57]), 0])

    exfor_yields, builtin_yields = (
        predict_thermal_yields(exfor_posterior, "independent"),
        predict_thermal_yields(builtin_posterior, "independent"),
    )
    pulls = (exfor_yields["yield"] - builtin_yields["yield"]) / np.hypot(
        *exfor_yields.uncertainty.align(builtin_yields.uncertainty)
    )
    is_compared = pulls.notna() & (np.maximum(*exfor_yields["yield"].align(builtin_yields["yield"])) > 1e-3)
    has_same_isomers = ~np.isin(pulls.index // 10, pulls.index[pulls.isna()] // 10)
    print(
        f"two evaluations, all states: {compute_rms(pulls[is_compared]):.2f} σ rms; "
        f"147La {pulls[571470]:.1f} σ"
    )
    print(
        f"  where the libraries list the same isomers: "
        f"{compute_rms(pulls[is_compared & has_same_isomers]):.2f} σ rms"
    )
    exfor_draws, builtin_draws = (
        posterior.evaluation.sum_isomers(posterior.draws[:, 0])
        for posterior in (exfor_posterior, builtin_posterior)
    )
    pulls = (
        (exfor_draws.mean(0) - builtin_draws.mean(0)) / np.hypot(exfor_draws.std(0), builtin_draws.std(0))
    )[np.maximum(exfor_draws.mean(0), builtin_draws.mean(0)) > 1e-3]
    print(f"  with isomers summed: {compute_rms(pulls):.2f} σ rms")

    for name, posterior, yields_table in (
        ("no files", builtin_posterior, builtin_yields),
        ("EXFOR", exfor_posterior, exfor_yields),
    ):
        value, error = (
            posterior.evaluation.library_sets.value[0],
            posterior.evaluation.library_sets.uncertainty[0],
        )
        yields_table = yields_table.assign(
            ratio=yields_table["yield"] / value.clip(1e-30), stated=error / value.clip(1e-30)
        )
        yields_table = yields_table.assign(relative=yields_table.uncertainty / yields_table["yield"])[
            ["ratio", "relative", "stated"]
        ]
        print(f"\n{name}: median above 1e-3", yields_table[value > 1e-3].median().round(3).to_dict())
        print(yields_table.loc[[551340, 471101, 521331]].round(3).to_string())

    products = encode_state(*np.transpose([parse_product(name) for name in BENCHMARKS.split()]))
    yields_table = predict_thermal_yields(exfor_posterior, "cumulative")["yield"][products].to_numpy()
    for name in ("jendl5", "endfb81", "jeff33", "jeff40"):
        library = read_library(
            study.data / f"evaluated/{name}_U235.endf.gz", exfor_posterior.evaluation.target
        )
        deviation = yields_table / library.cumulative[0, find_indices(products, library.states)] - 1
        print(f"thermal benchmarks against {name}: {100 * compute_rms(deviation):.2f}% rms")
    print(study.get_posterior("Pu239", seed=0).experiments.query("entry == '20771'").T.to_string())


def check_high_energies(study):
    """Score the entries at 19 to 22 MeV, with weight 0 in the fit, beside JENDL-5's 14 MeV yields."""
    path = study.directory / "U235-without-high-energies.h5"
    if not path.exists():
        inputs = study.build_inputs("U235", weights=dict.fromkeys(HIGH_ENERGY_ENTRIES, 0))
        yields.fit(study.get_prior_path("U235"), path, inputs, cluster=study.cluster)
    posterior = nuctl.load(path)
    evaluation = posterior.evaluation
    predictions = {"nuctl": posterior.report.fitted["yield"], **compute_baselines(evaluation)}
    errors = np.log(pd.DataFrame(predictions).div(evaluation.points["yield"], axis=0)).abs()
    errors = errors.set_index(evaluation.points.entry).loc[list(HIGH_ENERGY_ENTRIES)]
    print(errors.groupby("entry").median().round(3), errors.median().round(3), posterior, sep="\n")


def check_convergence(study):
    for target, seed in [*(("U235", seed) for seed in range(5)), *((target, 0) for target in TARGETS[1:])]:
        report = study.get_posterior(target, seed=seed).report
        print(
            f"{target}, seed {seed}: R-hat {report.r_hat:.3f}, "
            f"{report.effective_samples:.0f} effective samples, "
            f"{report.divergences.sum()} divergences, {report.gradients.mean():.0f} gradients a chain",
            flush=True,
        )


def score_folds(study, targets=TARGETS[:3], name="folds", **options):
    for target in targets:
        csv, options = study.directory / f"{target}-{name}.csv", {"uninformed": False} | options
        validation = yields.cross_validate(
            study.get_prior_path(target),
            study.build_inputs(target),
            csv=csv,
            force=True,
            cluster=study.cluster,
            **options,
        )
        fold_scores = validation.scores.query("neutrons == '1-13 MeV' and method in ('informed', 'library')")
        print(
            f"\n{target}\n{validation.pooled.round(3).to_string()}\n{fold_scores.round(3).to_string()}",
            flush=True,
        )


def compare_variants(study):
    score_folds(study, ["U235"], "variants", uninformed=True, without_network=True, draws=50)
    for options in ({"seed": 0}, {"uninformed": True}, {"constraint": 0}):
        posterior = study.get_posterior("U235", **options)
        first_step = np.argmax(posterior.report.losses[:, 0] < 0.25) + 1
        print(
            posterior.label,
            f"loss under 0.25 at step {first_step};",
            posterior.format_tables()["Losses"][1:],
            flush=True,
        )


def check_paper_preset(study):
    posterior = study.get_posterior("U235", preset="paper")
    print(pd.DataFrame(posterior.format_tables()["Diagnostics"]).to_string(), posterior, sep="\n")


if __name__ == "__main__":
    checks = {
        "physics": check_physics,
        "high-energy": check_high_energies,
        "convergence": check_convergence,
        "folds": score_folds,
        "variants": compare_variants,
        "paper": check_paper_preset,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("checks", nargs="*", help=f"of {', '.join(checks)}; all by default")
    parser.add_argument("--cores", type=int)
    arguments = parser.parse_args()
    for check in arguments.checks or checks:
        checks[check](Study(arguments.data, arguments.directory, arguments.cores))
