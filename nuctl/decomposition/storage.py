"""The files of a run directory: the run file and its shards of toys."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nuctl.decomposition.network.schedule import SCHEDULE_LAYOUT, Schedule
from nuctl.decomposition.options import ResolvedFitOptions
from nuctl.decomposition.problem import FitDataset, Problem
from nuctl.decomposition.run import DataFit, Run
from nuctl.decomposition.solver import Solver
from nuctl.errors import InputError
from nuctl.formats.hdf5 import ArraySpec, FileReader, Format, Migration, read_header
from nuctl.formats.records import RecordLayout, prefix_specs
from nuctl.formats.settings import diff_settings
from nuctl.inference.likelihood import FitBatch
from nuctl.migrations.decomposition import format_1
from nuctl.reactor.data.dataset import TRUTH_LAYOUT
from nuctl.reactor.data.samples import Samples
from nuctl.reactor.data.yield_table import YieldTable
from nuctl.reactor.transfer import are_arrays_close
from nuctl.spectra.binned_model import REFERENCE_ENTRIES, BinnedFluxModel
from nuctl.spectra.isotopes import ISOTOPE_SPECS
from nuctl.spectra.priors import PRIOR_ENTRIES, SpectrumPriors
from nuctl.spectra.record import MAX_BINS, SPECTRUM, SPECTRUM_SQUARED, YIELD

RUN_FILE = "run.h5"
PARAMETER_UNIT = f"{SPECTRUM}, then 1"
DATA_CLASS_BY_KIND: dict[str, type[Samples] | type[YieldTable]] = {"counts": Samples, "table": YieldTable}
SPECTRUM_COVARIANCE_AXES = "isotope_bin isotope_bin"

FIT_LAYOUT = RecordLayout(
    DataFit,
    {
        "fit/parameters": ArraySpec(
            "parameter", PARAMETER_UNIT, "The spectra by isotope, then the fitted pulls"
        ),
        "fit/minimum": ArraySpec(
            "parameter", PARAMETER_UNIT, "The direct fit's parameters, which are the truth of the toys"
        ),
        "fit/origin": ArraySpec(
            "isotope bin",
            SPECTRUM,
            "The spectra at which the systematics are linearised",
            field="linearization_spectra",
        ),
        "fit/pull_names": ArraySpec("pull", "text", "The fitted pulls"),
        "fit/chi2": ArraySpec("", "1", "χ² at the fit"),
        "fit/dof": ArraySpec("", "1", "Degrees of freedom"),
        "fit/excess_chi2": ArraySpec("", "1", "Mean χ² from products of pulls and spectra", optional=True),
        "fit/p_asymptotic": ArraySpec("", "1", "Asymptotic p-value, with all pulls fitted", optional=True),
        "fit/covariance": ArraySpec(
            "parameter parameter", f"({PARAMETER_UNIT})²", "Inverse of the expected Hessian"
        ),
        "fit/sources": ArraySpec("source", "text", "Sources of uncertainty"),
        "fit/budget": ArraySpec(
            "source isotope bin bin", SPECTRUM_SQUARED, "First-order covariance from each source"
        ),
        "fit/linear_covariance": ArraySpec(
            SPECTRUM_COVARIANCE_AXES,
            SPECTRUM_SQUARED,
            "First-order covariance from all sources",
            optional=True,
        ),
        "fit/product_covariance": ArraySpec(
            SPECTRUM_COVARIANCE_AXES,
            SPECTRUM_SQUARED,
            "Covariance from products of pulls and spectra",
            optional=True,
        ),
        "fit/impacts": ArraySpec(
            "thrown_pull isotope", YIELD, "Shift of the yields for a pull of 1", optional=True
        ),
    },
)
TOYS_LAYOUT = RecordLayout(
    FitBatch,
    {
        "parameters": ArraySpec(
            "toy parameter", PARAMETER_UNIT, "The spectra; for mcmc, the pulls too", finite=False
        ),
        "chi2": ArraySpec("toy", "1", "χ² at each toy's fit", finite=False),
        "converged": ArraySpec("toy", "1", "If false, the toy's results are invalid"),
        "linear": ArraySpec(
            "toy parameter",
            SPECTRUM,
            "The fit's linear response to the toy's fluctuations",
            optional=True,
            field="linear_response",
        ),
    },
)
SHARD = Format(
    "shard",
    (1, 2),
    {
        "first_toy": ArraySpec("", "1", "Index of the first toy; the others follow in order"),
        **TOYS_LAYOUT.entries,
    },
)


def build_run_format(dataset_descriptors: list[dict[str, Any]]) -> Format:
    """Return the format of a run file. A dataset with a "group" has its arrays and axes under that prefix."""
    specs = FIT_LAYOUT.entries | SCHEDULE_LAYOUT.entries | TRUTH_LAYOUT.entries
    specs |= PRIOR_ENTRIES | REFERENCE_ENTRIES
    for descriptor in dataset_descriptors:
        dataset_specs = dict(DATA_CLASS_BY_KIND[descriptor["kind"]].ENTRIES)
        if prefix := descriptor["group"]:
            dataset_specs |= _omit_isotopes(REFERENCE_ENTRIES)
            dataset_specs["response"] = ArraySpec(
                "isotope bin fitted_bin", "1", "Map from the fitted bins to the data bins", optional=True
            )
        specs |= prefix_specs(prefix, dataset_specs)
    return Format("run", (2, 1), specs, {"bin": MAX_BINS}, Migration(format_1.RUN, format_1.upgrade_run))


def write_run(run: Run, path: Path) -> Run:
    """Write the run file, and return `run` with the settings that identify its shards."""
    descriptors = _describe_datasets(run.problem)
    digest = hashlib.sha256(repr(run.problem.options).encode() + run.fit.minimum.tobytes())
    settings = run.settings | {
        "parts": descriptors,
        "shared": run.problem.shared_systematics,
        "data": digest.hexdigest()[:16],
    }
    arrays = (
        _serialize_problem(run.problem)
        | FIT_LAYOUT.serialize(run.fit)
        | SCHEDULE_LAYOUT.serialize(run.solver.schedule)
        | TRUTH_LAYOUT.serialize(run.truth)
    )
    build_run_format(descriptors).write(path, arrays, settings=settings, seed=run.seed)
    return replace(run, settings=settings)


def read_run(path: Path) -> Run:
    """Read a run from its run file or its run directory."""
    return read_run_file(path if path.name == RUN_FILE else get_run_file(path))


def read_run_file(path: Path) -> Run:
    """Read a file of the run format, whatever its name."""
    header = read_header(path)
    try:
        descriptors = header.settings.get("parts") or format_1.infer_run_layout(path)
        run_format = build_run_format(descriptors)
    except (KeyError, TypeError) as error:
        raise InputError(f"{path}: the setting 'parts' is not a valid list of datasets") from error
    with run_format.open(path) as file:
        problem, fit = _read_problem(file, descriptors), FIT_LAYOUT.read(file)
        if "data" not in file.settings:
            raise InputError(f"{path}: the setting 'data' is missing")
        parameter_count = fit.linearization_spectra.size + len(fit.pull_names)
        if len(fit.minimum) != parameter_count:
            raise InputError(
                f"{path}: 'fit/minimum' has {len(fit.minimum)} values, but the spectra and pulls have "
                f"{parameter_count}"
            )
        solver = _restore_solver(problem, Schedule.read(file), fit)
        return Run(solver, fit, TRUTH_LAYOUT.read(file), file.seed or 0, file.settings)


def get_run_file(run_directory: Path) -> Path:
    """Return the path of the run file in `run_directory`. Raise InputError if there is none."""
    if (path := run_directory / RUN_FILE).is_file():
        return path
    if run_directory.is_dir():
        cause = f"has no {RUN_FILE}"
    else:
        cause = "is a file" if run_directory.exists() else "does not exist"
    raise InputError(f"{run_directory}: {cause}; expected the run directory of `nuctl decompose`")


def write_shard(run: Run, toy_indices: range, path: Path) -> None:
    """Compute the toys `toy_indices` of `run`, and write them to `path`."""
    arrays = {"first_toy": toy_indices.start, **TOYS_LAYOUT.serialize(run.compute_toys(toy_indices))}
    SHARD.write(path, arrays, settings={key: run.settings[key] for key in ("options", "data")}, seed=run.seed)


def read_shard(run: Run, toy_indices: range, path: Path) -> FitBatch:
    """Read a shard. Raise InputError unless it contains exactly the toys `toy_indices` of `run`."""
    with SHARD.open(path) as file:
        stored_identity = _get_run_identity(file.settings, file.seed)
        if differences := diff_settings(stored_identity, _get_run_identity(run.settings, run.seed)):
            raise InputError(f"{path}: belongs to another run ({differences[0]})")
        fits = TOYS_LAYOUT.read(file)
        fits = fits._replace(converged=fits.converged.astype(bool))
        toy_count, parameter_count = fits.parameters.shape
        if (file["first_toy"], toy_count) != (toy_indices.start, len(toy_indices)):
            raise InputError(
                f"{path}: has {toy_count} toys from index {file['first_toy']}, but its name specifies "
                f"{len(toy_indices)} from index {toy_indices.start}"
            )
        if parameter_count < (spectrum_size := run.fit.linearization_spectra.size):
            raise InputError(
                f"{path}: has {parameter_count} parameters per toy, but the spectra have {spectrum_size}"
            )
        is_valid = np.isfinite(fits.parameters) | ~fits.converged[:, None]
        file.validate_values("parameters", fits.parameters, is_valid, "a finite number")
        return fits


def diff_problem(run: Run, problem: Problem, dataset_settings: Any) -> list[str]:
    """List how `run.problem` differs from `problem`, whose first dataset has `dataset_settings`."""
    differences = diff_settings(run.problem.options.model_dump(), problem.options.model_dump())
    differences += diff_settings(run.problem.shared_systematics, problem.shared_systematics, "shared")
    stored, requested = _serialize_problem(run.problem), _serialize_problem(problem)
    changed_keys = [
        key for key in stored | requested if not are_arrays_close(stored.get(key), requested.get(key))
    ]
    # A different grouping already accounts for different arrays.
    if changed_keys and not any(difference.startswith("group") for difference in differences):
        subject = "priors" if all(key.startswith("priors") for key in changed_keys) else "data"
        setting_differences = diff_settings(run.settings.get("dataset"), dataset_settings, "dataset")
        differences += setting_differences or [f"the {subject} differ"]
    return differences


def _get_run_identity(settings: dict[str, Any], seed: int | None) -> dict[str, Any]:
    """Return the values that must be equal in a run file and its shards."""
    options = settings.get("options", {})
    return {
        "method": options.get("method"),
        "preset": options.get("preset"),
        "seed": seed,
        "data": settings.get("data"),
    }


def _describe_datasets(problem: Problem) -> list[dict[str, Any]]:
    """Return the setting "parts". A single dataset in the fitted bins is stored at the root of the file."""
    is_at_root = len(problem.datasets) == 1 and problem.datasets[0].reference is problem.reference
    return [
        {
            "kind": "counts" if isinstance(dataset.data, Samples) else "table",
            "group": "" if is_at_root else f"data{number}/",
            "name": dataset.name,
            "experiment": dataset.experiment,
        }
        for number, dataset in enumerate(problem.datasets, start=1)
    ]


def _serialize_problem(problem: Problem) -> dict[str, Any]:
    arrays = problem.reference.serialize() | problem.priors.serialize_priors()
    for dataset, descriptor in zip(problem.datasets, _describe_datasets(problem), strict=True):
        dataset_arrays = dataset.data.serialize()
        if prefix := descriptor["group"]:
            dataset_arrays |= _omit_isotopes(dataset.reference.serialize()) | {"response": dataset.response}
        arrays |= {prefix + key: array for key, array in dataset_arrays.items()}
    return arrays


def _omit_isotopes[Value](values_by_key: Mapping[str, Value]) -> dict[str, Value]:
    """Remove the isotope names, which are stored once, at the root of the file."""
    return {key: value for key, value in values_by_key.items() if key not in ISOTOPE_SPECS}


def _read_problem(file: FileReader, dataset_descriptors: list[dict[str, Any]]) -> Problem:
    options = ResolvedFitOptions.deserialize(file.settings.get("options"), file.path)
    reference, datasets = BinnedFluxModel.read(file), []
    for descriptor in dataset_descriptors:
        prefix = descriptor["group"]
        datasets.append(
            FitDataset(
                descriptor.get("name", ""),
                descriptor.get("experiment", ""),
                DATA_CLASS_BY_KIND[descriptor["kind"]].read(file, prefix),
                BinnedFluxModel.read(file, prefix) if prefix else reference,
                file.get(f"{prefix}response") if prefix else None,
            )
        )
    priors = SpectrumPriors.read(file, reference.edges_mev)
    return Problem(datasets, reference, priors, options, tuple(file.settings.get("shared", ())))


def _restore_solver(problem: Problem, schedule: Schedule, fit: DataFit) -> Solver:
    """Rebuild the solver at the stored minimum. Pulls are matched by name, and missing ones are 0."""
    spectra, pulls = np.split(fit.minimum, [fit.linearization_spectra.size])
    stored_pulls = dict(zip(fit.pull_names.tolist(), pulls, strict=True))
    pull_names = [pull.name for pull in problem.fitted_pulls]
    minimum = np.append(spectra, [stored_pulls.get(name, 0) for name in pull_names])
    solver = Solver(problem, schedule, fit.linearization_spectra, minimum)
    if fit.excess_chi2 is None or list(stored_pulls) != pull_names:
        return solver
    return replace(solver, stored_covariance=fit.covariance, stored_excess_chi2=fit.excess_chi2)
