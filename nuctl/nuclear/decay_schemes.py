"""The reader of ENDF-6 decay data: half-lives, decay modes, mean energies and beta branches."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nuctl.errors import InputError
from nuctl.formats import endf6
from nuctl.formats.archives import Document, read_documents
from nuctl.formats.files import PathLike
from nuctl.nuclear.nuclides import encode_za_state, format_state_name
from nuctl.nuclear.tapes import DEFAULT_LIBRARY, find_tape

PRODUCT_CHARGES, PRODUCT_MASSES = range(20, 76), range(60, 181)
MAX_HALF_LIFE_S = 1e11 * 365.25 * 86400  # includes Rb-87, but excludes double beta decay
BRANCHING_TOLERANCE = 0.02
MAX_Q_EV = 40e6
MAX_UNIQUE_ORDER = 6


class DecaySchemes(NamedTuple):
    """The decay data of every listed state, stable ones included, by encoded state."""

    name: str
    states: dict[int, endf6.StateDecay]
    tape_names: Mapping[int, str] = {}  # of the states that are not from the default library


def read_decay_schemes(tapes: Sequence[PathLike] = ()) -> DecaySchemes:
    """Read each state from the first of `tapes` that has it, and otherwise from the default library."""
    named_paths = [find_tape(tape, "decay") for tape in tapes]
    _, default_path = default_tape = find_tape(DEFAULT_LIBRARY, "decay")
    states: dict[int, endf6.StateDecay] = {}
    tape_names: dict[int, str] = {}
    for name, path in named_paths:
        if not (new_states := (tape_states := _read_states(path)).keys() - states.keys()):
            raise InputError(
                f"{name}: would have no effect, because an earlier tape has each of its nuclides"
            )
        states = tape_states | states
        tape_names |= dict.fromkeys(new_states if path != default_path else (), name)
    names = [name for name, _ in named_paths]
    if default_tape not in named_paths:
        states = _read_states_cached(default_path) | states
        names.append(DEFAULT_LIBRARY)
    return DecaySchemes(", then ".join(names), states, tape_names)


def parse_product_decays(documents: Sequence[Document]) -> Iterator[tuple[str, endf6.StateDecay]]:
    """Yield the location and decay data (MF8 MT457) of each state in the range of fission products."""
    locations: dict[tuple[int, int], str] = {}
    for section in endf6.iter_tape_sections(documents, {endf6.MT_DECAY}):
        if section.za // 1000 in PRODUCT_CHARGES and section.za % 1000 in PRODUCT_MASSES:
            decay = endf6.parse_state_decay(section)
            if (
                first := locations.setdefault((decay.za, decay.isomer), section.location)
            ) != section.location:
                name = format_state_name(encode_za_state(decay.za, decay.isomer))
                raise InputError(f"{section.location}: repeats {name} of {first}; give one evaluation of it")
            yield section.location, decay


def _read_states(path: Path) -> dict[int, endf6.StateDecay]:
    """Read and validate the decay data of one tape, by encoded state."""
    states = {}
    for location, decay in parse_product_decays(read_documents(path)):
        if 0 < decay.half_life_s < MAX_HALF_LIFE_S and decay.modes:
            _validate_decay(location, decay)
        states[encode_za_state(decay.za, decay.isomer)] = decay
    if not states:
        raise InputError(f"{path}: contains no decay data (MF8 MT457) of fission products")
    return states


_read_states_cached = cache(_read_states)


def _validate_decay(location: str, decay: endf6.StateDecay) -> None:
    """Raise InputError if a branching fraction, an energy or a beta branch is out of range."""
    name = format_state_name(encode_za_state(decay.za, decay.isomer))
    fractions = [mode.fraction for mode in decay.modes]
    if not abs(sum(fractions) - 1) <= BRANCHING_TOLERANCE or min(fractions) < 0:
        raise InputError(
            f"{location}: the branching fractions of {name} are "
            f"{', '.join(map('{:.4g}'.format, fractions))}, but must sum to 1 and not be negative"
        )
    beta_q_ev = [mode.q_ev for mode in decay.modes if mode.is_beta]
    energies_ev = [decay.heat_ev, *beta_q_ev, *decay.lines[:, 0], *decay.continuum[:, 0]]
    # Only beta-minus emitters have the limit: JENDL-4.0 has a wrong energy in Y-78m, which is not one.
    exceeds_limit = beta_q_ev and np.abs(energies_ev).max() >= MAX_Q_EV
    if not np.isfinite([decay.beta_ev, *energies_ev]).all() or exceeds_limit:
        raise InputError(f"{location}: {name} has an energy over the limit of {MAX_Q_EV / 1e6:g} MeV")
    is_finite = np.isfinite(decay.lines).all() and np.isfinite(decay.continuum).all()
    intensities, transition_types = decay.lines[:, 2], decay.lines[:, 4]
    if not is_finite or (intensities < 0).any() or (transition_types > MAX_UNIQUE_ORDER).any():
        raise InputError(f"{location}: {name} has a beta branch whose intensity or TYPE is out of range")
