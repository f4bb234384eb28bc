"""Migration of runs and bands from format 1.0 to 2.0.

The keys, defaults and formulas are those of nuctl 0.2.0. Do not change them.
"""

from pathlib import Path
from typing import Any

import numpy as np

from nuctl.arrays import Array
from nuctl.formats.hdf5 import FileReader, Format, describe_arrays
from nuctl.migrations.reactor import format_1

_ISOTOPES = ("U235", "U238", "Pu239", "Pu241")
_MEV_PER_FISSION = np.array([202.36, 205.99, 211.12, 214.26])
_FRACTION_CORRELATION = np.array(
    [
        [1.00, -0.22, -0.53, -0.18],
        [-0.22, 1.00, 0.18, 0.26],
        [-0.53, 0.18, 1.00, 0.49],
        [-0.18, 0.26, 0.49, 1.00],
    ]
)

RUN = Format(
    "run",
    (1, 0),
    format_1.SETUP_ENTRIES
    | format_1.build_entries(
        fit__parameters="parameter",
        samples__fissions="detector reactor isotope sample",
        samples__live_days="detector sample",
        samples__values="detector bin sample",
        samples__periods="period end",
        samples__covariance="sample sample?",
    ),
    format_1.AXIS_LIMITS,
)
BANDS = Format("bands", (1, 0), format_1.REFERENCE_ENTRIES, format_1.AXIS_LIMITS)


def infer_run_layout(path: Path) -> list[dict[str, Any]]:
    """Return the setting `parts`, which format 1.0 lacks, for the run file at `path`."""
    kind = "table" if "samples/covariance" in describe_arrays(path) else "counts"
    return [{"kind": kind, "group": "", "name": str(path.parent), "experiment": "run"}]


def upgrade_run(file: FileReader) -> dict[str, Any]:
    """Return the format 2.0 arrays of a run. Its systematics stay constant in time, as in the stored fit."""
    upgrade_options(file)
    parameters, fissions, live_days = (
        file[name] for name in ("fit/parameters", "samples/fissions", "samples/live_days")
    )
    spectrum_size, sample_count = 4 * file.axis_lengths["bin"], file.axis_lengths["sample"]
    unconstrained_count = np.count_nonzero(
        np.diagonal(file["priors/shape_covariance"], axis1=1, axis2=2) == 0
    )
    is_live = (fissions.sum(axis=(1, 2)) != 0)[:, None] | (
        (live_days > 0)[:, None] & (file["apparatus/steady"] > 0)[..., None]
    )
    arrays = format_1.upgrade_setup(file) | {
        "fit/minimum": parameters,
        "fit/origin": parameters[:spectrum_size].reshape(4, -1),
        "fit/pull_names": file["apparatus/pull_names"][: len(parameters) - spectrum_size],
        "fit/dof": is_live.sum() - unconstrained_count,
    }
    if file.settings["options"].get("preset") == "paper":
        blocks = file["priors/shape_covariance"]
        arrays |= {
            "priors/covariance": format_1.build_block_diagonal(blocks),
            "priors/rate_error": 0 * blocks[:, 0],
        }
    if "samples/covariance" in file:
        return arrays | {
            "yields": file["samples/values"][0, 0],
            "yield_covariance": file["samples/covariance"],
            "fission_fractions": fissions[0].transpose(2, 0, 1),
            "bins": np.zeros(sample_count, int),
            "free_scale": False,
        }
    exposure = _upgrade_exposure(fissions, live_days, file["samples/periods"])
    return arrays | exposure | format_1.upgrade_transfer(file, add_time_dependent=False)


def _upgrade_exposure(fissions: Array, live_days: Array, periods: Array) -> dict[str, Any]:
    """Build the `samples/` arrays from `fissions` [detector, reactor, isotope, sample] and `live_days`."""
    detector_count, sample_count = live_days.shape
    thermal_energy = fissions * _MEV_PER_FISSION[:, None]
    total_energy = thermal_energy.sum(axis=-2, keepdims=True)
    power_fractions = thermal_energy / np.where(total_energy == 0, 1, total_energy)
    # The relative change of the fissions, at fixed power, for each pull of the fractions and of the energies.
    modes = np.linalg.cholesky(_FRACTION_CORRELATION).T
    factors = [mode[:, None] - (mode @ power_fractions)[..., None, :] for mode in modes]
    factors += [-power_fractions[..., [index], :] for index in range(4)]
    shaped_fissions = np.array([fissions * factor for factor in factors], np.float32)
    # Format 1.0 has no sample dates, so they are spaced uniformly over the run's time range.
    mean_day = np.linspace(periods.min(), periods.max(), 2 * sample_count + 1)[1::2]
    fission_columns = fissions.reshape(detector_count, -1, sample_count)
    return {
        "samples/columns": np.concatenate([fission_columns, live_days[:, None]], axis=1),
        "samples/live_moment": live_days * mean_day,
        "samples/shaped": shaped_fissions.reshape(len(factors), *fission_columns.shape),
        "samples/families": np.repeat([format_1.FRACTIONS_FAMILY, format_1.ENERGY_FAMILY], 4),
        "samples/labels": np.array([" 1", " 2", " 3", " 4", *(f", {isotope}" for isotope in _ISOTOPES)]),
    }


def upgrade_bands(file: FileReader) -> dict[str, Any]:
    """Return the format 2.0 arrays of a bands file, and upgrade its options."""
    upgrade_options(file)
    return format_1.upgrade_reference(file)


def upgrade_options(file: FileReader) -> None:
    """Add to `file.settings` the options that format 2.0 stores and format 1.0 implied by its preset."""
    options = dict(file.settings.get("options") or {})
    is_paper = options.get("preset") == "paper"
    options |= {
        "profile": bool(options.get("profile")) or options.get("method") == "mcmc",
        "pearson": is_paper,
        "rate_priors": not is_paper,
        "throw_priors": not is_paper,
        "changing_systematics": not is_paper,
        "exact_covariance": False,
        "small_batches": is_paper,
    }
    file.settings = file.settings | {"options": options, "format": "1.0"}
