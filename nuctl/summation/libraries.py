"""The choice of each target's library of fission yields: from the user's tapes, or else the default."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats import endf6
from nuctl.formats.archives import read_documents
from nuctl.formats.files import PathLike
from nuctl.nuclear.libraries import YIELD_MT_NUMBERS, YieldLibrary, parse_library_sections
from nuctl.nuclear.neutron_spectra import FAST_MEAN_MEV
from nuctl.nuclear.nuclides import find_indices, find_target
from nuctl.nuclear.tapes import DEFAULT_LIBRARY, EVALUATION_LIBRARY, find_tape
from nuctl.spectra.isotopes import MAIN_ISOTOPES, Isotopes
from nuctl.summation.corrections import apply_measured_isomer_fractions, correct_charge_outliers

CANDIDATE_LIBRARIES = (DEFAULT_LIBRARY, EVALUATION_LIBRARY)
_ARRAY_FIELDS = ("independent", "independent_uncertainty", "cumulative", "cumulative_uncertainty")


def is_fissile(isotope: str) -> bool:
    """Return whether thermal neutrons cause the fission of `isotope`, as for an odd neutron number."""
    target = find_target(isotope)
    return (target.mass - target.charge) % 2 == 1


def read_libraries(
    tapes: Sequence[PathLike] = (), isotopes: Isotopes = MAIN_ISOTOPES
) -> dict[str, YieldLibrary]:
    """Read each of `isotopes` unchanged from the first of `tapes` that has it, or else build its default."""
    libraries: dict[str, YieldLibrary] = {}
    for tape in tapes:
        name, path = find_tape(tape, "nfpy")
        if not (tape_libraries := _read_tape(tape, isotopes)):
            raise InputError(f"{path}: contains no independent yields (MF8 MT454) of {', '.join(isotopes)}")
        if not (new_isotopes := [isotope for isotope in tape_libraries if isotope not in libraries]):
            raise InputError(
                f"{name}: would have no effect, because an earlier tape has each of its isotopes"
            )
        for isotope in new_isotopes:
            if isomer := tape_libraries[isotope].target_state[1]:
                raise InputError(
                    f"{path}: has yields of an isomer of {isotope} (LISO = {isomer} in MF1), "
                    "but a summation needs those of the ground state"
                )
            libraries[isotope] = tape_libraries[isotope]
    if missing_isotopes := tuple(isotope for isotope in isotopes if isotope not in libraries):
        candidates = [_read_tape(name, missing_isotopes) for name in CANDIDATE_LIBRARIES]
        for isotope in missing_isotopes:
            libraries[isotope] = _build_default(
                isotope, [tape[isotope] for tape in candidates if isotope in tape]
            )
    return libraries


def _read_tape(tape: PathLike, isotopes: Isotopes) -> dict[str, YieldLibrary]:
    """Return the libraries of those `isotopes` that `tape` has. Non-fissile ones start at the fast set."""
    name, path = find_tape(tape, "nfpy")
    sections = list(endf6.iter_tape_sections(read_documents(path), YIELD_MT_NUMBERS))
    available_za = {section.za for section in sections if section.mt == endf6.MT_INDEPENDENT_YIELDS}
    libraries = {}
    for isotope in isotopes:
        if (target := find_target(isotope)).za in available_za:
            library = parse_library_sections(sections, target, location=str(tape))
            first_set = 0 if is_fissile(isotope) else library.is_fast_set.argmax()
            is_kept = np.arange(len(library.energy_mev)) >= first_set
            libraries[isotope] = replace(_stack_sets([(library, is_kept)]), name=name)
    return libraries


def _build_default(isotope: str, candidates: list[YieldLibrary]) -> YieldLibrary:
    """Return the corrected one of `candidates` whose first set states the smallest sum of errors.

    The next candidate adds its sets at higher energies.
    """
    if not candidates:
        raise InputError(
            f"neither {' nor '.join(CANDIDATE_LIBRARIES)} has fission yields of {isotope}; give a tape with "
            "`yields`, or a posterior"
        )
    candidates = [  # the libraries label the same fast-reactor spectrum 0.4 or 0.5 MeV
        replace(library, energy_mev=np.where(library.is_fast_set, FAST_MEAN_MEV, library.energy_mev))
        for library in candidates
    ]
    library, *others = sorted(candidates, key=lambda candidate: candidate.independent_uncertainty[0].sum())
    name, max_mev = library.name, library.energy_mev[-1]
    if isomer := library.target_state[1]:  # the libraries have Am242 only as its long-lived isomer
        name += f" (isomer {isomer})"
    for other in others:
        if (is_higher := other.energy_mev > max_mev).any():
            name += f", and {other.name} above {max_mev:g} MeV"
            library = _stack_sets([(library, library.energy_mev <= max_mev), (other, is_higher)])
    corrected = apply_measured_isomer_fractions(correct_charge_outliers(library), isotope)
    is_first_set_changed = not np.array_equal(corrected.independent[0], library.independent[0])
    return replace(corrected, name=f"{name}, corrected" if is_first_set_changed else name)


def _stack_sets(selections: Sequence[tuple[YieldLibrary, Array]]) -> YieldLibrary:
    """Return the first library of `selections` with the sets that each mask selects from its library."""
    states = np.unique(np.concatenate([library.states for library, _ in selections]))

    def stack_field(field: str) -> Array:
        blocks = [np.zeros((mask.sum(), len(states))) for _, mask in selections]
        for block, (library, mask) in zip(blocks, selections, strict=True):
            block[:, find_indices(library.states, states)] = getattr(library, field)[mask]
        return np.vstack(blocks)

    energy_mev = np.concatenate([library.energy_mev[mask] for library, mask in selections])
    arrays: dict = {field: stack_field(field) for field in _ARRAY_FIELDS}
    return replace(selections[0][0], energy_mev=energy_mev, states=states, ternary=None, **arrays)
