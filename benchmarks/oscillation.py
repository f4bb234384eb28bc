"""The oscillation fit: its speed against `dayabay-model`, and its pulls on independent simulations.

    python benchmarks/oscillation.py [speed | pulls]...

`speed` takes about a minute and a half, nearly all of it in the peer. `pulls` takes about three minutes.
"""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from measure import measure_command

FREE_FLAGS = ("--free", "sin2_2theta13", "--free", "dm2_32_ev2")
PEER_NAMES = ("SinSq2Theta13", "DeltaMSq32")
REPEAT_COUNT = 3
TRIAL_COUNTS = {"theta13": 150, "theta12": 100, "sterile": 60}


def fit_with_peer() -> None:
    """Build `dayabay-model`, and fit two mixing parameters and its free spectrum with Minuit.

    The systematics are in a fixed covariance matrix, which is its fastest fit. It computes no profile errors.
    """
    from dag_modelling.tools.make_fcn import make_fcn
    from dayabay_model import model_dayabay
    from iminuit import Minuit

    model = model_dayabay()
    model.switch_data("real")
    parameters = {
        parameter.name: parameter
        for parameter in model.storage["parameters.free"].walkvalues()
        if "global_normalization" not in parameter.name
    }
    compute_chi2 = make_fcn(model.storage["outputs.statistic.full.covmat.chi2cnp"], parameters, safe=False)
    initial_values = {name: parameter.value for name, parameter in parameters.items()}
    minuit = Minuit(compute_chi2, name=list(parameters), **initial_values).migrad()
    print(f"dayabay-model: {len(parameters)} parameters, χ² = {minuit.fval:.1f}, converged: {minuit.valid}")
    for name in (name for name in parameters if name.endswith(PEER_NAMES)):
        print(f"  {name} = {minuit.values[name]:.4g} ± {minuit.errors[name]:.2g}")


def measure_speed() -> None:
    """Time both programs as whole processes, from their start to their exit."""
    import nuctl

    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        import_s = measure_command(directory, "import", "--release", "dayabay").wall_s
        fit_s = median(
            measure_command(directory, "oscillate", *FREE_FLAGS, "--force").wall_s
            for _ in range(REPEAT_COUNT)
        )
        print(nuctl.load(directory / "oscillation.h5"))
    start_s = time.perf_counter()
    subprocess.run([sys.executable, __file__, "peer"], check=True)
    peer_s = time.perf_counter() - start_s
    print(f"dayabay-model: {peer_s:.1f} s; nuctl oscillate: {fit_s:.2f} s, {peer_s / fit_s:.0f} times faster")
    print(f"with nuctl import ({import_s:.2f} s): {peer_s / (import_s + fit_s):.0f} times faster")


def measure_pulls() -> None:
    """Print the mean and the width of each parameter's pulls, and the coverage of its interval."""
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "independent"))
    from oscillation_trials import LAYOUTS, run_oscillation_trials

    for layout, trial_count in TRIAL_COUNTS.items():
        trials = run_oscillation_trials(layout, range(trial_count))
        for name, pulls, is_covered in zip(
            LAYOUTS[layout][1], trials.pulls.T, trials.is_covered.T, strict=True
        ):
            moments = f"{pulls.mean():+.2f} | {pulls.std(ddof=1):.2f}"
            print(f"| {name} | {trial_count} | {moments} | {is_covered.mean():.0%} |")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("speed", "pulls"):
        {"speed": measure_speed, "pulls": measure_pulls, "peer": fit_with_peer}[name]()
