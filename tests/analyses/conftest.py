import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parent))


@pytest.fixture(scope="session")
def world_rates(reference_data):
    """The dataset of the world's 41 measured IBD yields."""
    import nuctl

    data_directory = reference_data / "world/world_rates"
    return nuctl.import_table(
        data_directory / "rates.csv",
        covariances=[data_directory / "cov_stat.csv"],
        relative_covariances=[data_directory / "cov_syst_relative.csv"],
    )


@pytest.fixture(scope="session")
def build_small_experiment():
    """A factory of three-year experiments with a small detector. Keywords replace settings sections."""
    from nuctl import Experiment

    default_sections = {
        "sampling": {"samples": 40, "sample_days": 28},
        "binning": {"bins": 8},
        "detectors": [{"protons": 1e29}],
    }
    return lambda **sections: Experiment(**default_sections | sections)
