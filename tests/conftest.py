import os
from pathlib import Path

import pytest
from command_line import run_in_process
from hypothesis import settings
from threadpoolctl import threadpool_limits

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
threadpool_limits(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Their set-up takes ten seconds or more, so every test that uses one is slow.
SLOW_FIXTURES = {"slurm", "installed", "first_run", "real_run", "all_exfor_rows"}


@pytest.hookimpl(tryfirst=True)  # before `-m` selects the tests
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def skip_or_fail():
    """Call with a reason to skip a test that lacks something. In CI nothing may be lacking."""
    return pytest.fail if os.environ.get("CI") else pytest.skip


@pytest.fixture(scope="session")
def reference_data(skip_or_fail):
    """Return the directory of published data, which lies beside the checkout and is not part of it."""
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        skip_or_fail("the reference data are not in ../shared/data")
    return directory


@pytest.fixture(scope="session")
def nuctl():
    """Call with a command's arguments, `cwd` and the expected exit `code` to run it in this process."""
    return run_in_process


@pytest.fixture(scope="session")
def checkout():
    return Path(__file__).resolve().parents[1]


@pytest.fixture(scope="session")
def example(checkout):
    """Return a reader of the experiments in examples/, with whole sections replaced by keywords."""
    from nuctl.formats.settings import read_settings
    from nuctl.reactor.experiment import Experiment

    def read_example(name, **sections):
        experiment = read_settings(checkout / "examples" / f"{name}.toml", Experiment)
        return Experiment(**experiment.model_dump() | sections)

    return read_example


@pytest.fixture(scope="session")
def build_simulated_problem():
    """Simulate an experiment, and return the problem of fitting it and the truth."""
    from nuctl import simulate
    from nuctl.decomposition.options import ResolvedFitOptions
    from nuctl.decomposition.problem_builder import build_problem

    def simulate_problem(experiment=None, *, seed=0, noiseless=False, method="chi2", **options):
        dataset = simulate(experiment, seed=seed, noiseless=noiseless, preset=options.get("preset"))
        return build_problem([dataset], ResolvedFitOptions(method=method, **options)), dataset.truth

    return simulate_problem


@pytest.fixture(scope="session")
def fit_bands():
    """Fit a problem and its toys in memory."""
    from nuctl.decomposition.results.aggregation import build_bands
    from nuctl.decomposition.run import Run

    def fit_problem(problem, truth, toys, *, seed=0, unfold=False):
        run = Run.from_problem(problem, None, truth, seed)
        return build_bands(run, [run.compute_toys(range(toys))].__iter__, unfold=unfold)

    return fit_problem
