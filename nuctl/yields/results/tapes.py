"""ENDF-6 tapes of a prediction: of its means, or of single draws for total Monte Carlo.

ENDF-6 has no format for yield covariances, so they are tables like those that SANDY has for JEFF-4.0.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nuctl import __version__
from nuctl.arrays import Array, build_interpolation_matrix
from nuctl.errors import InputError
from nuctl.formats import endf6
from nuctl.formats.endf6_writer import Material, write_yields
from nuctl.formats.files import write_atomically
from nuctl.nuclear.nuclides import THERMAL_MEV, find_indices, get_charge, get_isomer, get_mass_number
from nuctl.yields.results.prediction import YieldPrediction, get_variant_label

MT_NUMBERS = (endf6.MT_INDEPENDENT_YIELDS, endf6.MT_CUMULATIVE_YIELDS)
MAX_CORRELATION_COUNT = 20  # each table has about 15 MB


def write_tape(path: Path, prediction: YieldPrediction) -> None:
    """Write the posterior means and standard deviations to the ENDF-6 file `path`."""
    bands = [band for _, band in prediction.compute_bands().values()]
    description = "Yields are posterior means, and uncertainties are posterior standard deviations."
    yields, uncertainties = [band.value for band in bands], [band.uncertainty for band in bands]
    _write_sections(path, prediction, yields, uncertainties, description)


def build_random_tape_paths(
    output_directory: Path, prediction: YieldPrediction, tape_count: int
) -> list[Path]:
    """Return `tape_count` output paths. Raise InputError if stale tapes would remain among them."""
    draw_count = len(prediction.knot_draws)
    if not 0 < tape_count <= draw_count:
        raise InputError(
            f"`random_tapes` is {tape_count}, but must be from 1 to {draw_count}, the draw count"
        )
    target_name = prediction.evaluation.target.name
    paths = [output_directory / f"{target_name}-{index:04d}.endf" for index in range(tape_count)]
    if stale_paths := set(output_directory.glob(f"{target_name}-*.endf")) - set(paths):
        raise InputError(
            f"{min(stale_paths)}: this file would remain among the new tapes; choose another `tape_folder`"
        )
    return paths


def write_random_tapes(paths: Sequence[Path], prediction: YieldPrediction) -> None:
    """Write one draw, at all energies, to each of `paths`. The draws are evenly spaced over all chains."""
    draw_indices = np.linspace(0, len(prediction.knot_draws) - 1, len(paths)).astype(int)
    for path, index in zip(paths, draw_indices, strict=True):
        independent = (prediction.knot_weights @ prediction.knot_draws[index]).T
        yields = [matrix @ independent for _, matrix in prediction.kind_matrices.values()]
        description = (
            f"Draw {index} of the posterior. Uncertainties are zero: they are the spread of the tapes."
        )
        _write_sections(path, prediction, yields, [0 * values for values in yields], description)


def build_correlation_paths(output_directory: Path, prediction: YieldPrediction) -> list[Path]:
    """Return a path for each energy of the tape. Raise InputError for too many energies."""
    energy_mev, _, _ = _list_tape_axes(prediction)
    if len(energy_mev) > MAX_CORRELATION_COUNT:
        raise InputError(
            f"{len(energy_mev)} energies exceed the limit of {MAX_CORRELATION_COUNT} for `correlations`"
        )
    target_name = prediction.evaluation.target.name
    return [output_directory / f"{target_name}-IFY-CORR-{1e6 * energy:.9g}eV.csv" for energy in energy_mev]


def write_correlations(paths: Sequence[Path], prediction: YieldPrediction) -> None:
    """Write the correlations of the independent yields, with a row and a column for each product of the tape.

    Products that have no draws, such as ternary particles, are uncorrelated.
    """
    _, columns, products = _list_tape_axes(prediction)
    indices = find_indices(prediction.kind_matrices["independent"][0], products)
    for path, column in zip(paths, columns, strict=True):
        draws = prediction.get_independent_draws(column)
        is_varied = draws.std(axis=1) > 0
        correlation = np.eye(len(products))
        correlation[np.ix_(indices[is_varied], indices[is_varied])] = np.corrcoef(draws[is_varied])
        table, header = np.column_stack([products, correlation]), ",".join(["", *map(str, products)])
        with write_atomically(path) as temporary_path:
            np.savetxt(temporary_path, table, "%.6g", ",", header=header, comments="")


def _list_tape_axes(prediction: YieldPrediction) -> tuple[Array, Array, Array]:
    """Return a tape's energies in MeV, their columns in `prediction`, and its products.

    As in the libraries, both sections list the same products, and no energy is below thermal.
    """
    energy_mev, columns = np.unique(prediction.energy_mev.clip(THERMAL_MEV), return_index=True)
    evaluation = prediction.evaluation
    return energy_mev, columns, np.union1d(evaluation.ternary.states, evaluation.conversion.states)


def _write_sections(
    path: Path, prediction: YieldPrediction, yields: list[Array], uncertainties: list[Array], description: str
) -> None:
    """Write a tape. `yields` and `uncertainties` hold independent and cumulative [state, column] arrays."""
    evaluation = prediction.evaluation
    target, ternary = evaluation.target, evaluation.ternary
    energy_mev, columns, products = _list_tape_axes(prediction)
    za_numbers = 1000 * get_charge(products) + get_mass_number(products)
    ternary_interpolation = build_interpolation_matrix(energy_mev, ternary.energy_mev)
    lists_by_mt = {}
    for index, (mt, (states, _)) in enumerate(
        zip(MT_NUMBERS, prediction.kind_matrices.values(), strict=True)
    ):
        values = np.zeros((2, len(energy_mev), len(products)))  # yields, then uncertainties
        values[..., find_indices(states, products)] = (
            yields[index].T[columns],
            uncertainties[index].T[columns],
        )
        ternary_values = np.array(
            [ternary.value[index], ternary.uncertainty[index] * uncertainties[index].any()]
        )
        values[..., find_indices(ternary.states, products)] = ternary_interpolation @ ternary_values
        lists_by_mt[mt] = [
            endf6.YieldList(1e6 * energy, za_numbers, get_isomer(products), *values[:, row])
            for row, energy in enumerate(energy_mev)
        ]
    symbol = target.name.rstrip("0123456789")
    material = Material(
        symbol, target.za, evaluation.material, target.atomic_weight_ratio, *evaluation.target_state
    )
    comments = [f"Bayesian evaluation by nuctl {__version__}.", description, *_describe_inputs(prediction)]
    write_yields(path, lists_by_mt, material, comments)


def _describe_inputs(prediction: YieldPrediction) -> list[str]:
    """Return the header comment lines that record the inputs of the evaluation."""
    evaluation, settings = prediction.evaluation, prediction.settings
    points = evaluation.points[evaluation.is_measured]

    def format_file_names(key: str, default: str) -> str:
        paths = settings.get(key) or [default]
        return ", ".join(Path(path).name for path in (paths if isinstance(paths, list) else [paths]))

    model_files = format_file_names("model", "built in" if "model" in settings else "not recorded")
    measured_files = format_file_names("measured", "none")
    lines = [
        f"Variant: {get_variant_label(settings)}, preset {evaluation.pretrained.preset}.",
        f"Physics model: {model_files}.",
        f"Libraries: {', '.join(dict.fromkeys(evaluation.library_sets.name))}.",
        f"Decay data: {format_file_names('decay', 'JEFF-4.0')}.",
        f"Measured: {len(points)} points of {points.entry.nunique()} entries, {measured_files}.",
    ]
    if evaluation.points.kind.str.endswith("neutrons").any():
        lines.append(
            f"Neutrons per fission: {format_file_names('neutrons', 'built in or from systematics')}."
        )
    if len(evaluation.ternary.states):
        lines.append("Ternary products are a library's, unchanged.")
    for name, energy in zip(prediction.spectrum, prediction.energy_mev, strict=True):
        if name:
            lines.append(f"The set at {energy:.4g} MeV is averaged over the spectrum {name}.")
    return lines
