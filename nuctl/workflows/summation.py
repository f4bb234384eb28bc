"""The summation workflow: from posteriors and tapes to summed spectra."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np

from nuctl.arrays import Array, ensure_list
from nuctl.errors import InputError
from nuctl.formats.files import PathLike, validate_output_paths
from nuctl.formats.hdf5 import read_header
from nuctl.formats.tables import TableSource, write_dataframe
from nuctl.nuclear.decay_schemes import read_decay_schemes
from nuctl.nuclear.neutron_spectra import (
    FAST,
    FAST_MEAN_MEV,
    build_monoenergetic_spectrum,
    read_neutron_spectrum,
)
from nuctl.nuclear.nuclides import MAX_ENERGY_MEV, THERMAL_MEV, find_target
from nuctl.options import expand_options, get_options, list_flags, select_options
from nuctl.options.summation import (
    DEFAULT_IRRADIATION_DAYS,
    OTHER_ISOTOPES,
    SummationFileOptions,
    SummationOptions,
    is_isotope_mapping,
)
from nuctl.spectra.isotopes import KNOWN_ISOTOPES, Isotopes, build_isotope_axis
from nuctl.spectra.record import MAX_BINS
from nuctl.summation.calculation import compute_summation, validate_spectrum_options
from nuctl.summation.irradiation import Irradiation, read_power_history
from nuctl.summation.libraries import is_fissile, read_libraries
from nuctl.summation.record import Summation
from nuctl.summation.yields import (
    IndependentYields,
    LibraryYields,
    SampledYields,
)
from nuctl.threads import limit_blas_threads
from nuctl.workflows.common import build_command, is_path, read_recorded_commands
from nuctl.workflows.loading import load

MAX_SCAN_ENERGIES = 100
MAX_TOTAL_BINS = len(KNOWN_ISOTOPES) * MAX_BINS  # of all targets, whose covariance is one matrix


class _NamedPosterior(NamedTuple):
    name: str
    record: Any


@expand_options
@limit_blas_threads
def sum_spectra(*posteriors: Any, **options: Unpack[SummationOptions]) -> Summation:
    """Sum the beta spectra of the fission products of each isotope, with their covariance.

    An isotope's fission yields come from its posterior, or else from `yields`, or else from the default
    libraries.

    Args:
        *posteriors: Yield posteriors or their files, at most one for each isotope.

    Returns:
        The spectra per MeV and fission, the IBD yields, the decay heat and the delayed neutrons.

    Raises:
        InputError: If an option or an input file is invalid.
    """
    edges_mev = _resolve_edges(options)
    validate_spectrum_options(options["particle"], edges_mev)
    irradiation = _build_irradiation(
        options["irradiation_days"], options["cooling_days"], options["power_history"]
    )
    scan_mev = _validate_scan_energies(options["scan_mev"])
    posterior_by_isotope = _load_posteriors(posteriors)
    isotopes = _build_target_axis(
        [*ensure_list(options["isotopes"]), *posterior_by_isotope], len(edges_mev) - 1
    )
    energies_mev, neutron_spectra = _resolve_neutrons(options, isotopes)
    for isotope in posterior_by_isotope:
        if not is_fissile(isotope) and energies_mev[isotope] <= FAST_MEAN_MEV:
            neutron_spectra.setdefault(isotope, FAST)
    library_isotopes = tuple(isotope for isotope in isotopes if isotope not in posterior_by_isotope)
    if (yield_tapes := ensure_list(options["yields"])) and not library_isotopes:
        raise InputError("`yields` would have no effect, because each isotope has a posterior")
    libraries = read_libraries(yield_tapes, library_isotopes)

    def build_yields(
        isotope: str, energy_mev: float, spectrum: TableSource | None = None
    ) -> IndependentYields:
        if isotope in posterior_by_isotope:
            min_mev = THERMAL_MEV if is_fissile(isotope) else FAST_MEAN_MEV
            return _sample_yields(posterior_by_isotope[isotope], max(energy_mev, min_mev), spectrum)
        if spectrum is None:
            return LibraryYields(libraries[isotope], isotope, build_monoenergetic_spectrum(energy_mev))
        return LibraryYields(
            libraries[isotope], isotope, read_neutron_spectrum(spectrum, find_target(isotope))
        )

    yields_by_isotope = {
        isotope: build_yields(isotope, energies_mev[isotope], neutron_spectra.get(isotope))
        for isotope in isotopes
    }
    scan_isotope = next(iter(posterior_by_isotope), "U235")
    scan_yields = [build_yields(scan_isotope, energy_mev) for energy_mev in scan_mev]
    return compute_summation(
        yields_by_isotope,
        read_decay_schemes(ensure_list(options["decay"])),
        irradiation=irradiation,
        edges_mev=edges_mev,
        particle=options["particle"],
        scan=(scan_isotope, scan_yields) if scan_yields else None,
    )


@expand_options
def write_summation(
    *posteriors: Any, output: PathLike = "summation.h5", **options: Unpack[SummationFileOptions]
) -> Summation:
    """Sum the spectra as `nuctl.sum_spectra` does, and write them with the command that reproduces them.

    Args:
        *posteriors: Yield posteriors or their files, at most one for each isotope.
        output: The HDF5 file to write.

    Returns:
        The summation that was written.

    Raises:
        InputError: If an option or an input file is invalid, or an output exists and `force` is False.
    """
    if options["csv_table"] != "spectra" and not options["csv"]:
        raise InputError("`csv_table` would have no effect without `csv`")
    validate_output_paths(output, options["csv"], force=options["force"])
    summation = sum_spectra(*posteriors, **select_options(SummationOptions, options))

    earlier_commands = [
        command for path in filter(is_path, posteriors) for command in read_recorded_commands(Path(path))
    ]
    arguments = [posterior if is_path(posterior) else "<posterior>" for posterior in posteriors]
    command = build_command("summation", *arguments, *list_flags(SummationOptions, options), output=output)
    summation = replace(summation, settings=summation.settings | {"commands": [*earlier_commands, command]})
    table = summation.to_dataframe(options["csv_table"])
    summation.save(output, force=options["force"])
    if csv_path := options["csv"]:
        write_dataframe(Path(csv_path), table)
    return summation


def _resolve_edges(options: SummationOptions) -> Array:
    """Return `edges_mev`, or else uniform edges. The last bin may be narrower than `bin_mev`."""
    keywords = "bin_mev", "min_mev", "max_mev"
    width_mev, min_mev, max_mev = values = [_convert_number(name, options.get(name)) for name in keywords]
    if options["edges_mev"] is not None:
        for name, value in zip(keywords, values, strict=True):
            if value != get_options(SummationOptions)[name].default:
                raise InputError(f"both `edges_mev` and `{name}` are given; give one of them")
        return _convert_numbers("edges_mev", options["edges_mev"])
    if not 0 < width_mev < math.inf:
        raise InputError(f"`bin_mev` is {width_mev:g}, but must be positive and finite")
    if not 0 <= min_mev < max_mev < math.inf:
        raise InputError(
            f"`min_mev` is {min_mev:g} and `max_mev` is {max_mev:g}, but they must be non-negative, finite "
            "and increasing"
        )
    if (bin_count := (max_mev - min_mev) / width_mev - 1e-6) > MAX_BINS:
        raise InputError(f"`bin_mev` gives {bin_count:,.0f} bins, but the bin count must be 1 to {MAX_BINS}")
    return np.append(min_mev + width_mev * np.arange(max(math.ceil(bin_count), 1)), max_mev).round(9)


def _build_target_axis(names: Sequence[str], bin_count: int) -> Isotopes:
    """Return the reactor's isotope axis for `names`, followed by the other targets in the given order."""
    targets = [find_target(str(name)).name for name in names]
    isotopes = tuple(dict.fromkeys([*build_isotope_axis(set(targets) & set(KNOWN_ISOTOPES)), *targets]))
    if len(isotopes) * bin_count > MAX_TOTAL_BINS:
        raise InputError(
            f"{len(isotopes)} isotopes with {bin_count} bins each exceed the limit of {MAX_TOTAL_BINS:,} "
            "bins; give fewer `isotopes` or a larger `bin_mev`"
        )
    return isotopes


def _build_irradiation(days: float | None, cooling_days: float, history: TableSource | None) -> Irradiation:
    """Build the irradiation from the table `history`, or else from `days` at constant power."""
    cooling_days = _convert_number("cooling_days", cooling_days)
    if history is None:
        days = DEFAULT_IRRADIATION_DAYS if days is None else _convert_number("irradiation_days", days)
        return Irradiation.build_constant(days, cooling_days)
    if days is not None:
        raise InputError("both `power_history` and `irradiation_days` are given; give one of them")
    return read_power_history(history, cooling_days)


def _load_posteriors(posteriors: Sequence[Any]) -> dict[str, _NamedPosterior]:
    """Return the `posteriors` by target, loading those that are paths."""
    posterior_by_isotope: dict[str, _NamedPosterior] = {}
    for source in posteriors:
        name, record = "a posterior", source
        if is_path(source):
            if (kind := read_header(Path(source)).kind) != "yield posterior":
                raise InputError(f"{source}: is a nuctl {kind} file, but a yield posterior is needed here")
            name, record = os.fspath(source), load(source)
        elif not hasattr(source, "evaluation"):
            raise InputError(
                f"`posteriors` has a {type(source).__name__}, but needs yield posteriors or their files"
            )
        if (isotope := record.evaluation.target.name) in posterior_by_isotope:
            other_name = posterior_by_isotope[isotope].name
            raise InputError(f"{name}: has the same target as {other_name}, {isotope}; give one of them")
        posterior_by_isotope[isotope] = _NamedPosterior(name, record)
    return posterior_by_isotope


def _sample_yields(
    posterior: _NamedPosterior, energy_mev: float, spectrum: TableSource | None
) -> SampledYields:
    """Return the posterior's draws of the independent yields for `spectrum`, or else at `energy_mev`."""
    predict = posterior.record.predict
    try:
        prediction = predict([energy_mev]) if spectrum is None else predict(spectra=[spectrum])
    except InputError as error:
        cause = re.sub(r";[^;]*extrapolate[^;]*$", "", str(error))  # the summation has no such option
        raise InputError(f"{posterior.name}: {cause}") from error
    states, matrix = prediction.kind_matrices["independent"]
    return SampledYields(
        posterior.name, float(prediction.energy_mev[0]), states, prediction.draws(matrix, 0).T
    )


def _resolve_neutrons(
    options: SummationOptions, isotopes: Isotopes
) -> tuple[dict[str, float], dict[str, TableSource]]:
    """Return the neutron energy of all `isotopes` (0 by default), and the spectra of those that have one."""
    energies = _expand_by_isotope("energy_mev", options["energy_mev"], isotopes)
    spectra = _expand_by_isotope("neutron_spectrum", options["neutron_spectrum"], isotopes)
    if conflicts := [isotope for isotope in energies if isotope in spectra]:
        raise InputError(
            f"both `energy_mev` and `neutron_spectrum` are given for {conflicts[0]}; give one of them"
        )
    energies_mev = {isotope: _validate_energy("energy_mev", energies.get(isotope, 0)) for isotope in isotopes}
    return energies_mev, spectra


def _expand_by_isotope(keyword: str, value: Any, isotopes: Isotopes) -> dict[str, Any]:
    """Convert the option `keyword` (None, one value or a mapping) to values by normalized isotope."""
    if not is_isotope_mapping(value):
        return {} if value is None else dict.fromkeys(isotopes, value)
    value_by_isotope = {}
    for name in [name for name in value if name != OTHER_ISOTOPES]:
        if (isotope := find_target(str(name)).name) in value_by_isotope:
            raise InputError(f"`{keyword}` is given twice for {isotope}")
        if isotope not in isotopes:
            raise InputError(
                f"`{keyword}` is given for {isotope}, which is not summed; add it with `isotopes`"
            )
        value_by_isotope[isotope] = value[name]
    return _expand_by_isotope(keyword, value.get(OTHER_ISOTOPES), isotopes) | value_by_isotope


def _validate_scan_energies(scan_mev: Sequence[float]) -> list[float]:
    """Return the distinct energies of `scan_mev` in increasing order."""
    energies_mev = np.unique(_convert_numbers("scan_mev", scan_mev))
    if len(energies_mev) > MAX_SCAN_ENERGIES:
        raise InputError(
            f"`scan_mev` has {len(energies_mev):,} energies, over the limit of {MAX_SCAN_ENERGIES}"
        )
    return [_validate_energy("scan_mev", energy_mev) for energy_mev in energies_mev]


def _validate_energy(keyword: str, value: Any) -> float:
    """Return `value` as a neutron energy from 0 to MAX_ENERGY_MEV, or raise InputError."""
    if not 0 <= (energy_mev := _convert_number(keyword, value)) <= MAX_ENERGY_MEV:
        raise InputError(f"`{keyword}` has {energy_mev:g} MeV, but must be 0 to {MAX_ENERGY_MEV:g} MeV")
    return energy_mev


def _convert_number(keyword: str, value: Any) -> float:
    if (array := _convert_numbers(keyword, value)).ndim:
        raise InputError(f"`{keyword}` is {value!r}, but must be one number")
    return float(array)


def _convert_numbers(keyword: str, values: Any) -> Array:
    try:
        return np.asarray(values, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"`{keyword}` is {values!r}, but must be numeric") from error
