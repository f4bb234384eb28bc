"""The cases of commands.py. Each is a template for the values in `SIZES`."""

import numpy as np

_ENERGIES = np.linspace(0.7, 14, 20).round(1).tolist()
_GRID_AXES = {
    "detectors.protons": np.geomspace(1e28, 1e31, 10),
    "reactors.cycle_days": np.arange(300, 600, 30),
    "systematics.efficiency.correlated": np.arange(1, 11) * 0.002,
}
_VARY = [f"{key}={','.join(f'{value:g}' for value in values)}" for key, values in _GRID_AXES.items()]

SIZES = {
    # The paper's experiment, a table like Daya Bay's, and the built-in yields with one experiment.
    "small": {
        "settings": "",
        "toys": 1000,
        "groups": 20,
        "period_days": 30,
        "sampling": "",
        "scan_points": 8,
        "grid": " --vary ".join(_VARY[1:]),
        "entries": "data/yields/exfor/12729.x4",
        "model": "",
        "measured": "data/yields/exfor/12729.x4",
        "evaluated": "",
        "energies": "3 8",
        "energy_list": [3, 8],
        "summation": "",
        "bin_mev": 0.2,
    },
    # Ten times the cells, toys, rows, designs and points; GEF, JENDL-5 and all 235U entries of EXFOR.
    "large": {
        "settings": "[sampling]\nsamples = 2190\nsample_days = 2.1\n[binning]\nbins = 72",
        "toys": 10_000,
        "groups": 200,
        "period_days": 4.2,
        "sampling": "--set sampling.samples=4680 --set sampling.sample_days=0.7",
        "scan_points": 25,
        "grid": " --vary ".join(_VARY),
        "entries": "data/yields/exfor/u235_entries.tar.gz",
        "model": "--model data/yields/gef/gef2016_U235.csv",
        "measured": "data/yields/exfor/u235_measured.csv",
        "evaluated": "--evaluated data/yields/evaluated/jendl5_U235.endf.gz "
        "--decay data/yields/decay/jendl5_branches.csv",
        "energies": " ".join(map(str, _ENERGIES)),
        "energy_list": _ENERGIES,
        "summation": f"posterior.h5 --decay JENDL-5 --bin-mev 0.02 --scan {','.join(map(str, _ENERGIES))}",
        "bin_mev": 0.02,
    },
}

# The command that makes each input. A case needs the inputs whose names it contains.
INPUT_COMMANDS = {
    "dataset.h5": "simulate -c e.toml -o {output}",
    "other.h5": "simulate -c e.toml --seed 2 -o {output}",
    "research.h5": "simulate -c examples/research_reactor.toml --seed 1 -o {output}",
    "layout.h5": "simulate -c examples/dayabay_like.toml {sampling} -o {output}",
    "short.h5": "simulate -c examples/short_baseline.toml -o {output}",
    "chi2-run": "decompose other.h5 --toys {toys} --method chi2 -o {output}",
    "bands.h5": "aggregate chi2-run --no-figures -o {output}",
    "records": "export dataset.h5 -o {output}",
    "published": "export bands.h5 -o {output}",
    "prior.h5": "yields pretrain {model} -o {output}",
    "posterior.h5": "yields fit prior.h5 {evaluated} --measured {measured} -o {output}",
    "summed.h5": "summation {summation} -o {output}",
}

COMMANDS = {
    "help": "--help",
    "config": "config -o {output}.toml",
    "site": "site",
    "simulate": "simulate -c e.toml -o {output}.h5",
    "import-counts": "import -c e.toml --history records/history.csv --counts records/counts.csv "
    "-o {output}.h5",
    "import-table": "import table.csv --covariance covariance.csv -o {output}.h5",
    "import-spectra": "import --spectra published/spectra.csv --covariance published/covariance.csv "
    "-c published/experiment.toml -o {output}.h5",
    "import-release": "import --release dayabay -o {output}.h5",
    "pretrain": "pretrain dataset.h5 -o {output}.toml",
    "decompose": "decompose dataset.h5 --toys {toys} -o {output}",
    "decompose-chi2": "decompose dataset.h5 --toys {toys} --method chi2 -o {output}",
    "decompose-mcmc": "decompose dataset.h5 --toys {toys} --method mcmc -o {output}",
    "decompose-joint": "decompose dataset.h5 research.h5 --method chi2 -o {output}",
    "status": "status chi2-run",
    "cancel": "cancel chi2-run",
    "aggregate": "aggregate chi2-run -o {output}.h5",
    "aggregate-no-figures": "aggregate chi2-run --no-figures -o {output}.h5",
    "run": "run -c e.toml --toys {toys} -o {output}",
    "analyse": "analyse bands.h5",
    "compare": "compare chi2-run bands.h5",
    "info": "info bands.h5",
    "report": "report bands.h5 -o {output}.html",
    "export-bands": "export bands.h5 -o {output}",
    "export-dataset": "export dataset.h5 -o {output}",
    "hypotheses": "hypotheses dataset.h5 -o {output}.h5",
    "predict": "predict bands.h5 e.toml -o {output}.h5",
    "forecast": "forecast -c e.toml -o {output}.h5",
    "forecast-grid": "forecast --vary {grid} -o {output}.h5",
    "monitor": "monitor dataset.h5 --spectra bands.h5 --period-days {period_days} -o {output}.h5",
    "oscillate": "oscillate layout.h5 --free sin2_2theta13 --free dm2_32_ev2 -o {output}.h5",
    "oscillate-regions": "oscillate short.h5 --scan sin2_2theta14=0.003:0.5:{scan_points}:log "
    "--scan dm2_41_ev2=0.05:3:{scan_points}:log -o {output}.h5",
    "yields-import": "yields import {entries} --csv {output}.csv",
    "yields-pretrain": "yields pretrain {model} -o {output}.h5",
    "yields-fit": "yields fit prior.h5 {evaluated} --measured {measured} -o {output}.h5",
    "yields-predict": "yields predict posterior.h5 --energy {energies} --csv {output}.csv",
    "yields-experiments": "yields experiments posterior.h5 --csv {output}.csv --points-csv {output}2.csv",
    "yields-report": "report posterior.h5 -o {output}.html",
    "yields-validate": "yields validate prior.h5 {evaluated} --measured {measured} --leave-out 12729 "
    "--no-uninformed --csv {output}.csv",
    "summation": "summation {summation} --csv {output}.csv -o {output}.h5",
    "summation-report": "report summed.h5 -o {output}.html",
    "summation-export": "export summed.h5 -o {output}",
}

# Only the last statement is timed. All run in one process, so only the first use of a library imports it.
_DATASET, _BANDS = "dataset = nuctl.load('dataset.h5')", "bands = nuctl.load('bands.h5')"
_PRIOR = "prior = nuctl.load('prior.h5')"
FUNCTIONS = {
    "nuctl.simulate": "nuctl.simulate('e.toml')",
    "nuctl.load": "nuctl.load('chi2-run')",
    "nuctl.info": "nuctl.info('bands.h5')",
    "nuctl.import_counts": "nuctl.import_counts('e.toml', 'records/history.csv', 'records/counts.csv')",
    "nuctl.import_table": "nuctl.import_table('table.csv', covariances=['covariance.csv'])",
    "nuctl.import_spectra": f"{_BANDS}; nuctl.import_spectra(bands)",
    "nuctl.import_release": "nuctl.import_release('dayabay')",
    "nuctl.decompose": f"{_DATASET}; nuctl.decompose(dataset, toys={{toys}})",
    "nuctl.decompose-chi2": f"{_DATASET}; nuctl.decompose(dataset, toys={{toys}}, method='chi2')",
    "nuctl.pretrain": f"{_DATASET}; nuctl.pretrain(dataset)",
    "nuctl.analyse": f"{_BANDS}; nuctl.analyse(bands)",
    "nuctl.compare": f"{_BANDS}; nuctl.compare([bands, bands])",
    "nuctl.Bands.plot": f"{_BANDS}; bands.plot()",
    "nuctl.Bands.to_dataframe": f"{_BANDS}; bands.to_dataframe()",
    "nuctl.hypotheses": f"{_DATASET}; nuctl.hypotheses(dataset)",
    "nuctl.predict": f"{_BANDS}; nuctl.predict(bands, 'e.toml')",
    "nuctl.forecast": "nuctl.forecast('e.toml')",
    "nuctl.monitor": f"{_DATASET}; {_BANDS}; nuctl.monitor(dataset, bands, period_days={{period_days}})",
    "nuctl.oscillate": "dataset = nuctl.load('layout.h5'); nuctl.oscillate(dataset, free=['sin2_2theta13'])",
    "nuctl.sum_spectra": "nuctl.sum_spectra(bin_mev={bin_mev})",
    "nuctl.yields.pretrain": "nuctl.yields.pretrain('{model}'.split()[1:])",
    "nuctl.yields.fit": f"{_PRIOR}; nuctl.yields.fit(prior, measured='{{measured}}')",
    "nuctl.yields.validate": f"{_PRIOR}; "
    "nuctl.yields.validate(prior, measured='{measured}', leave_out=['12729'], uninformed=False)",
    "nuctl.yields.Posterior.predict": "posterior = nuctl.load('posterior.h5'); "
    "posterior.predict({energy_list})",
}
