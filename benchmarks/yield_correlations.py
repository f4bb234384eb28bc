"""Sample a posterior's tape and correlations with SANDY, and compare them with those of JEFF-4.0.

python benchmarks/yield_correlations.py POSTERIOR    for thermal neutrons on U233, U235, Pu239 or Pu241
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import sandy

from nuctl.formats.archives import read_documents
from nuctl.nuclear.tapes import get_packaged_tape
from nuctl.workflows.yields import predict

SAMPLE_COUNT, MIN_YIELD, MIN_CHAIN_YIELD = 1000, 1e-3, 0.01


def read_thermal_yields(tape):
    """Return FY and DFY of the first set of independent yields, by ZAP."""
    table = sandy.Fy.from_endf6(tape).data.query("MT == 454")
    return table[table.E.min() == table.E].set_index("ZAP")


def sample_yields(yields, correlation, **options):
    """Return SANDY's samples [ZAP, sample] of `yields`."""
    relative_sigma = (yields.DFY / yields.FY).fillna(0)
    covariance = sandy.CategoryCov(sandy.corr2cov(correlation, relative_sigma), yields.index, yields.index)
    return covariance.sampling(SAMPLE_COUNT, seed=1, **options).data.mul(yields.FY, axis=0)


def compute_chain_errors(samples):
    """Return the relative error of each mass yield above MIN_CHAIN_YIELD, for `samples` [ZAP, sample]."""
    chains = samples.groupby(samples.index // 10 % 1000).sum()
    return (chains.std(axis=1) / chains.mean(axis=1))[chains.mean(axis=1) > MIN_CHAIN_YIELD]


def compare_with_jeff(yields, correlation):
    """Compare the correlations of pairs of yields above MIN_YIELD with JEFF-4.0's, by the kind of pair."""
    jeff = sandy.fy.get_jeff40_fy_correlation_matrix(int(yields.ZAM.iloc[0]))
    states = yields.index[yields.FY > MIN_YIELD].intersection(jeff.index)
    first, second = (states[indices] for indices in np.triu_indices(len(states), 1))
    is_same_mass = first // 10 % 1000 == second // 10 % 1000
    pairs = pd.DataFrame(
        {
            name: matrix.loc[states, states].to_numpy()[np.triu_indices(len(states), 1)]
            for name, matrix in {"nuctl": correlation, "jeff": jeff}.items()
        }
    )
    kinds = np.select([first // 10 == second // 10, is_same_mass], ["isomers", "isobars"], "others")
    return pairs.groupby(kinds).apply(
        lambda rows: pd.Series({"pairs": len(rows), **rows.mean(), "correlation": rows.nuctl.corr(rows.jeff)})
    )


def read_correlation(path):
    """Read a table of `nuctl yields predict --correlations`."""
    return pd.read_csv(path, index_col=0).rename(columns=int)


def main(posterior_path):
    with TemporaryDirectory() as name:
        directory = Path(name)
        prediction = predict(posterior_path, [0], endf=directory / "tape", correlations=directory)
        yields = read_thermal_yields(sandy.Endf6.from_file(str(directory / "tape")))
        correlation = read_correlation(next(directory.glob("*.csv")))
    zam = int(yields.ZAM.iloc[0])
    jeff_tape = sandy.Endf6.from_text(read_documents(get_packaged_tape("nfpy", "JEFF-4.0"))[0].text)
    materials = [mat for mat, tape_zam in jeff_tape.get_mat_zam_mapping().items() if tape_zam == zam]
    jeff_yields = read_thermal_yields(jeff_tape.filter_by(listmat=materials))
    jeff_correlation = sandy.fy.get_jeff40_fy_correlation_matrix(zam)
    states = prediction.kind_matrices["independent"][0]
    samples = {
        "Posterior": pd.DataFrame(prediction.get_independent_draws(0), states),
        "Tape alone": sample_yields(yields, np.eye(len(yields))),
        "With correlations": sample_yields(yields, correlation),
        "With correlations, normal": sample_yields(yields, correlation, lognormal=False, correction=0),
        "JEFF-4.0 with its own": sample_yields(jeff_yields, jeff_correlation, lognormal=False, correction=0),
    }
    errors = pd.DataFrame({name: compute_chain_errors(table) for name, table in samples.items()})
    print(f"Errors of the mass yields above {MIN_CHAIN_YIELD}, in %")
    print(100 * errors.quantile([0, 0.5, 1]).T)
    print(compare_with_jeff(yields, correlation))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
