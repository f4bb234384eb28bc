"""Each numeric input, rescaled by a common unit error, must be rejected or give the same dataset."""

import numpy as np
import pandas as pd
import pytest

import nuctl
from nuctl import Experiment, InputError
from nuctl.spectra.dayabay import compute_huber_mueller_flux
from nuctl.spectra.flux_models import build_huber_mueller_model
from nuctl.spectra.folding import Folding

SCALE_FACTORS = (1e3, 1e-3, 100, 0.01, 3600, 1 / 3600, 1e-43)
EDGES, POINTS = np.array([2, 4, 6, 8.0]), np.array([2, 4, 6, 8.0])
BINS, SPECTRA = (
    {"e_low_mev": EDGES[:-1], "e_high_mev": EDGES[1:]},
    build_huber_mueller_model().compute_binned_spectra(Folding.build_ideal(EDGES)).value,
)
FUEL = {
    "f235": [0.63, 0.57, 0.51],
    "f238": [0.075] * 3,
    "f239": [0.253, 0.3, 0.347],
    "f241": [0.042, 0.055, 0.068],
}
SAMPLES, ERRORS = {"sample": [0, 1, 2]}, 0.03 * SPECTRA[0]
RESPONSE = np.eye(24, k=-2) * (np.arange(24) > 2)[:, None]
PROMPT = {"e_low_mev": [1, 3, 5], "e_high_mev": [3, 5, 7]}
FILES = {
    "evolution": FUEL | {"yield": [5.99, 5.9, 5.81]},
    "stat": 4e-4 * np.eye(3),
    "syst": 2e-4 * np.ones((3, 3)),
    "spectra": BINS | {"U235": SPECTRA[0], "U235_err": ERRORS},
    "spectra_cov": np.diag(ERRORS**2),
    "smearing": 0.85 * np.eye(3) + 0.05,
    "shape": PROMPT | {"counts": [9000, 9100, 2300], "al28": [900, 0, 0], "error": [100, 100, 50]},
    "shape_response": RESPONSE / RESPONSE.sum(),
    "history": SAMPLES | {"power_gw": [2.9, 2.8, 2.9]} | FUEL,
    "livetime": SAMPLES | {"livetime_s": [5e5] * 3, "efficiency": [0.8] * 3, "efficiency_factor": [0.9] * 3},
    "counts": {"sample": [0, 1, 2], "e_low_mev": [2] * 3, "e_high_mev": [8] * 3, "counts": [90_000] * 3},
    "background": BINS | {"counts": [900, 90, 9]},
    "rates": SAMPLES | {"events_per_day": [600, 700, 800]},
    "custom": BINS | {"shift": [0.02, 0.01, -0.02]},
    "fuel": {"days": [0, 300, 600]} | FUEL,
    "response": RESPONSE,
    "nonlinearity": {"e_mev": [1, 4, 10], "ratio": [0.95, 1.0, 1.02]},
    "flux": {"e_mev": POINTS, "U235": compute_huber_mueller_flux(POINTS)[0]}
    | {
        "U235_sigma": 0.03 * compute_huber_mueller_flux(POINTS)[0],
        "U235_rel_uncorr": [0.02] * 4,
        "U235_rel_corr": [0.02] * 4,
    },
    "binned_flux": BINS | {"U235": SPECTRA[0]},
    "prior": BINS | {"value": SPECTRA[0], "sigma": ERRORS},
    "prior_cov": np.diag(ERRORS**2),
}


def simulate_small_experiment(**sections):
    return nuctl.simulate(Experiment(**{"sampling": {"samples": 3}, "binning": {"bins": 3}} | sections))


def import_records():
    backgrounds = [{"name": "b", "table": "background", "rate_table": "rates"}]
    corrections = {"non_equilibrium": False, "spent_fuel": False}
    experiment = Experiment(binning={"bins": 1}, backgrounds=backgrounds, corrections=corrections)
    return nuctl.import_counts(experiment, "history", "counts", livetime="livetime")


READERS = {
    "evolution stat syst": lambda: nuctl.import_table(
        "evolution", covariances="stat", relative_covariances="syst"
    ),
    "spectra": lambda: nuctl.import_spectra("spectra"),
    "spectra_cov smearing": lambda: nuctl.import_spectra(
        "spectra", covariances="spectra_cov", smearing="smearing"
    ),
    "shape shape_response": lambda: nuctl.import_spectra(
        "shape", isotope="U235", subtract="al28", response="shape_response"
    ),
    "history livetime counts background rates": import_records,
    "custom": lambda: simulate_small_experiment(
        systematics={"custom": [{"name": "custom shift", "table": "custom"}]}
    ),
    "fuel": lambda: simulate_small_experiment(reactors=[{"fuel_table": "fuel"}]),
    "response": lambda: simulate_small_experiment(response={"matrix": "response"}),
    "nonlinearity": lambda: simulate_small_experiment(response={"nonlinearity_table": "nonlinearity"}),
    "flux": lambda: simulate_small_experiment(flux_model={"table": "flux"}),
    "binned_flux": lambda: simulate_small_experiment(flux_model={"table": "binned_flux"}),
    "prior": lambda: simulate_small_experiment(priors={"U235": {"measurement": "prior"}}),
    "prior_cov": lambda: simulate_small_experiment(
        priors={"U235": {"measurement": "prior", "covariance": "prior_cov"}}
    ),
}
# Rescaled inputs that are still plausible data. docs/tables.md lists them.
FACTORS_BELOW_ONE, MODERATE_FACTORS = (
    tuple(factor for factor in SCALE_FACTORS if factor < 1),
    SCALE_FACTORS[:-1],
)
UNDETECTABLE_FACTORS = {
    **dict.fromkeys(("stat", "syst"), MODERATE_FACTORS),
    "prior_cov": (1e3, 1e-3, 100, 0.01, 1 / 3600),
    **dict.fromkeys(("spectra_cov", "shape.counts"), (100,)),
    **dict.fromkeys(("spectra.U235_err", "shape.error", "prior.sigma"), (0.01,)),
    **dict.fromkeys(("flux.U235_sigma", "flux.U235_rel_uncorr", "flux.U235_rel_corr"), (0.01,)),
    **dict.fromkeys(("shape.al28", "rates.events_per_day"), FACTORS_BELOW_ONE),
    "custom.shift": FACTORS_BELOW_ONE[:-1],
}


def write_input(name, content):
    frame = pd.DataFrame(content)
    frame.to_csv(name, index=False, header=isinstance(content, dict), float_format="%.9g")


def flatten_dataset(dataset):
    data = dataset.data
    data_arrays = (
        [data.history.compute_channel_exposure(), data.transfer.slopes]
        if hasattr(data, "history")
        else [data.compute_covariance(data.yields)]
    )
    common_arrays = [
        dataset.counts,
        dataset.reference.spectra,
        dataset.reference.model.covariance,
        dataset.priors.covariance,
    ]
    return np.concatenate([np.ravel(array) for array in data_arrays + common_arrays])


def build_rescalers(name):
    """Return functions that rescale each column, each group of columns with one unit, or the matrix."""
    if not isinstance(content := FILES[name], dict):
        return {name: lambda factor: content * factor}
    groups = {column: [column] for column in content}
    groups |= {
        label: list(group)
        for label, group in (("edges", BINS), ("fractions", FUEL))
        if group.keys() <= content.keys()
    }
    return {
        f"{name}.{label}": lambda factor, group=group: (
            content | {column: factor * np.array(content[column]) for column in group}
        )
        for label, group in groups.items()
    }


@pytest.mark.slow
@pytest.mark.parametrize("file_names", READERS)
def test_rescaled_input_is_rejected_or_gives_the_same_dataset(file_names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in FILES.items():
        write_input(name, content)
    expected, undetected, expected_undetected = flatten_dataset(READERS[file_names]()), {}, {}
    for name in file_names.split():
        for label, rescale in build_rescalers(name).items():
            expected_undetected |= (
                {label: UNDETECTABLE_FACTORS[label]} if label in UNDETECTABLE_FACTORS else {}
            )
            for factor in SCALE_FACTORS:
                write_input(name, rescale(factor))
                try:
                    actual = flatten_dataset(READERS[file_names]())
                except InputError:
                    continue
                if actual.shape != expected.shape or not np.allclose(actual, expected, rtol=1e-6, atol=0):
                    undetected[label] = (*undetected.get(label, ()), factor)
        write_input(name, FILES[name])
    assert undetected == expected_undetected
