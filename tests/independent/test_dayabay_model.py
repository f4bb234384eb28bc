"""Comparison of the forward model with Daya Bay's `dayabay-model` package on identical inputs.

Only inputs are taken from it: the daily power and live time, the fuel, the layout and the mixing. The flux,
the cross section, the oscillation, the response and the normalisation are nuctl's.
"""

import numpy as np
import pytest

from nuctl.reactor.experiment import Experiment
from nuctl.reactor.exposure import ExposureBuilder
from nuctl.reactor.forward import ForwardModel
from nuctl.reactor.history import ReactorOperation
from nuctl.reactor.simulation import build_binned_model
from nuctl.reactor.time_axis import TimeAxis
from nuctl.reactor.transfer import build_transfer_and_history
from nuctl.spectra.isotopes import MAIN_ISOTOPES

REACTORS = [f"R{number}" for number in range(1, 7)]
PERIOD = "8AD"
MEV_PER_S_PER_GW = 6.241509e21

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("dayabay_model")]


@pytest.fixture(scope="module")
def get_dayabay_value():
    """Return a function that looks up a parameter or an output array of `dayabay-model` by name."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NUMBA_DISABLE_JIT", "1")  # compilation takes longer than one evaluation
        from dayabay_model import model_dayabay

        storage = model_dayabay().storage

    def get_value(name):
        if name in storage["parameters.all"]:
            return storage["parameters.all"][name].value
        return np.array(storage["outputs"][name].data)

    return get_value


def compute_nuctl_counts(get_dayabay_value, detector, edges_mev):
    """Return the IBD counts [bin] of `detector` that nuctl expects for Daya Bay's inputs."""
    protons = get_dayabay_value("detector.n_protons_nominal_ad") * get_dayabay_value(
        f"detector.n_protons_correction.{detector}"
    )
    baselines_m = [get_dayabay_value(f"baseline.{detector}.{reactor}") for reactor in REACTORS]
    experiment = Experiment(
        binning={"edges_mev": edges_mev.tolist()},
        reactors=[
            {"name": name, "power_gw": get_dayabay_value("reactor.nominal_thermal_power")}
            for name in REACTORS
        ],
        detectors=[{"name": detector, "baselines_m": baselines_m, "protons": protons}],
        oscillation={
            "sin2_2theta13": get_dayabay_value("survival_probability.SinSq2Theta13"),
            "dm2_32_ev2": get_dayabay_value("survival_probability.DeltaMSq32"),
        },
        response={"wall_losses": "dayabay", "nonlinearity": "dayabay"},
        corrections={"non_equilibrium": "dayabay", "spent_fuel": "dayabay"},
    )
    days = get_dayabay_value(f"daily_data.days.{PERIOD}")[:, None] + np.array([0.0, 1.0])
    power_mev_per_s = [
        get_dayabay_value(f"daily_data.reactor.thermal_power_average_MeV_per_s.{name}.{PERIOD}")
        for name in REACTORS
    ]
    fractions = [get_dayabay_value(f"reactor.fission_fractions.{isotope}") for isotope in MAIN_ISOTOPES]
    operation = ReactorOperation(
        days, np.transpose(power_mev_per_s) / MEV_PER_S_PER_GW, np.tile(fractions, (len(days), 6, 1))
    )
    livetime_s = get_dayabay_value(f"daily_data.detector.eff_livetime.{PERIOD}.{detector}")[:, None]
    records = operation, livetime_s, np.full_like(livetime_s, get_dayabay_value("detector.efficiency"))

    reference, time_axis = build_binned_model(experiment), TimeAxis(False, 1.0, "Daya Bay's release")
    transfer, history = build_transfer_and_history(
        experiment, reference.folding, reference.curves, records, time_axis
    )
    return (
        ForwardModel(transfer, ExposureBuilder(history, transfer).build_nominal_exposure())
        .compute_expected_counts(reference.spectra)
        .sum((0, 2))
    )


@pytest.mark.parametrize("detector", ["AD11", "AD21", "AD31"])
@pytest.mark.parametrize(
    ("edges_key", "counts_key"),
    [("energy_final", "final.ibd"), ("energy_erec", "fine.ibd_normalized")],
    ids=["analysis bins", "50 keV bins"],
)
def test_prompt_spectrum_matches_dayabay_model_within_half_a_percent(
    get_dayabay_value, detector, edges_key, counts_key
):
    edges_mev = get_dayabay_value(f"edges.{edges_key}").round(9)
    bin_indices = np.flatnonzero((edges_mev[1:] > 1) & (edges_mev[:-1] < 7.5))
    actual = compute_nuctl_counts(
        get_dayabay_value, detector, edges_mev[bin_indices[0] : bin_indices[-1] + 2]
    )
    ratio = actual / get_dayabay_value(f"eventscount.{counts_key}.{detector}.{PERIOD}")[bin_indices]
    print(f"{detector}, {len(bin_indices)} bins: from {ratio.min() - 1:+.2%} to {ratio.max() - 1:+.2%}")
    assert ratio == pytest.approx(1, abs=0.005)
