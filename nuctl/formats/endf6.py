"""Parser for fission yields and decay data on ENDF-6 tapes.

Most of a decay tape is gamma-ray data, so records are skipped by their declared length and parsed on demand.
"""

import math
import re
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from operator import itemgetter
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
from endf.records import float_endf

from nuctl.arrays import Array
from nuctl.errors import InputError

MT_INDEPENDENT_YIELDS, MT_DECAY, MT_CUMULATIVE_YIELDS = 454, 457, 459
_CONTROL_FIELDS = re.compile(r"^[^,;\t\n]{66}[ \d]{3}\d[ \d]\d[ \d]{2}\d", re.MULTILINE)
_MF8_LINE = re.compile(r"^.{66}[ \d]{3}\d 845[479]", re.MULTILINE)
# A member with such a suffix is meant as a tape, or may contain one.
_TAPE_SUFFIXES = (".endf", ".endf6", ".zip", ".gz", ".bz2", ".xz", ".zst")
NEUTRON_PROJECTILE = 1  # IPART, which is NSUB // 10
_NUMERIC_FIELDS = re.compile(r"[ \d.+\-eEdD]*")
# The change of (Z, A) for each digit of RTYP: gamma, beta-, capture, isomeric, alpha, neutron, proton.
_ZA_CHANGES = {
    "0": (0, 0),
    "1": (1, 0),
    "2": (-1, 0),
    "3": (0, 0),
    "4": (-2, -4),
    "5": (0, -1),
    "7": (-1, -1),
}
_BETA, _POSITRON, _ELECTRON = 1, 2, 8  # STYP; _ELECTRON is conversion and Auger electrons
_LINES_ONLY, _CONTINUUM_ONLY = 0, 1  # LCON
_HISTOGRAM = 1  # INT


class EndfSection(NamedTuple):
    """The unparsed lines of one MF8 section."""

    location: str  # used in error messages
    mt: int
    za: int  # 1000 Z + A
    lines: list[str]
    description_lines: Sequence[str] = ()  # the first records of the material's MF1 MT451, if it has one


class MaterialDescription(NamedTuple):
    """The fields of MF1 MT451 that identify a material. The defaults apply to a material without MF1."""

    level: int = 0  # LIS
    isomer: int = 0  # LISO
    sublibrary: int = 11  # NSUB

    @property
    def is_neutron_induced(self) -> bool:
        return self.sublibrary // 10 == NEUTRON_PROJECTILE


class YieldList(NamedTuple):
    """The product yields of one target at one incident energy."""

    energy_eV: float
    za: Array
    isomer: Array
    value: Array  # per fission
    uncertainty: Array


class DecayMode(NamedTuple):
    """One decay mode of a state, with its Q value and emitted particles."""

    daughter_za: int
    daughter_isomer: int
    fraction: float
    fraction_sigma: float
    q_ev: float
    q_sigma_ev: float
    is_beta: bool  # whether the first step is a beta-minus decay
    neutron_count: int


class StateDecay(NamedTuple):
    """The decay data of one state. Energies and intensities are per decay. A stable state has no modes."""

    za: int
    isomer: int
    half_life_s: float
    modes: list[DecayMode]
    heat_ev: float  # mean energy release, excluding neutrinos
    beta_ev: float  # evaluated mean energy of beta-minus electrons
    lines: Array  # rows of endpoint (eV), endpoint uncertainty, intensity, intensity uncertainty, and TYPE
    continuum: Array  # rows of electron energy (eV) and cumulative intensity
    half_life_sigma_s: float = 0.0
    light_ev: float = 0.0  # the part of `heat_ev` that electrons and positrons carry
    light_sigma_ev: float = 0.0
    gamma_ev: float = 0.0  # the part that photons carry
    gamma_sigma_ev: float = 0.0


def is_endf(text: str) -> bool:
    """Return whether the first lines of `text` have the MAT, MF and MT fields of ENDF-6."""
    return len(_CONTROL_FIELDS.findall(text[:4000])) > 2


def iter_tape_sections(
    documents: Sequence[tuple[str, str]], mt_numbers: Container[int]
) -> Iterator[EndfSection]:
    """Yield the MF8 sections of the tapes among `documents`, which are (name, text) pairs.

    Other documents, such as a README, are skipped. A damaged tape, or no tape at all, raises InputError.
    """
    tapes = [
        (name, text)
        for name, text in documents
        if is_endf(text) or PurePath(name).suffix.lower() in _TAPE_SUFFIXES or _MF8_LINE.search(text)
    ]
    if not tapes and len(documents) > 1:
        raise InputError(f"{documents[0][0]}: is not an ENDF-6 tape, nor is any other file beside it")
    for name, text in tapes or documents:
        yield from iter_sections(name, text, mt_numbers)


def iter_sections(name: str, text: str, mt_numbers: Container[int]) -> Iterator[EndfSection]:
    """Yield the MF8 sections of `text` whose MT is in `mt_numbers`. A truncated tape raises InputError."""
    if not is_endf(text):
        raise InputError(f"{name}: is not an ENDF-6 tape (no MAT, MF and MT in columns 67-75)")
    lines = text.rstrip().splitlines()
    # A material extracted from a tape may lack the MEND and TEND records.
    if lines[-1][72:75].strip() != "0" and lines[-1][66:70].strip() not in ("-1", "0"):
        raise InputError(f"{name}, line {len(lines)}: the tape is truncated; it ends inside a section")
    line_number, description_lines = 1, [""]
    for mf_and_mt, group in groupby(lines, key=itemgetter(slice(70, 75))):
        section_lines, mf, mt = list(group), mf_and_mt[:2], mf_and_mt[2:]
        if mf_and_mt == " 1451":
            description_lines = section_lines[:3]
        elif mf == " 8" and mt.isdecimal() and int(mt) in mt_numbers:
            location = f"{name}, line {line_number} (MF8 MT{mt})"
            with _open_section(EndfSection(location, 0, 0, section_lines)) as reader:
                za = int(reader.read_fields(6)[0])
            is_same_material = description_lines[0][66:70] == section_lines[0][66:70]
            yield EndfSection(
                location, int(mt), za, section_lines, description_lines if is_same_material else ()
            )
        line_number += len(section_lines)


def parse_description(section: EndfSection) -> MaterialDescription:
    """Parse the target's state and the sublibrary from the MF1 records of the material of `section`."""
    if not section.description_lines:
        return MaterialDescription()
    location = f"{section.location}, in MF1 of its material"
    with _open_section(EndfSection(location, 0, 0, list(section.description_lines))) as reader:
        reader.read_fields(6)
        *_, level, isomer, _, format_number = map(int, reader.read_fields(6))
        if format_number != 6:  # NFOR; ENDF-5 has no record with NSUB
            return MaterialDescription(level, isomer)
        return MaterialDescription(level, isomer, int(reader.read_fields(6)[4]))


def parse_yield_lists(section: EndfSection) -> list[YieldList]:
    """Parse an MT454 or MT459 section into one YieldList per incident energy."""
    yield_lists = []
    with _open_section(section) as reader:
        records = [reader.read_list() for _ in range(int(reader.read_fields(6)[2]))]
        tables = [(head[0], np.reshape(values, (int(head[5]), 4))) for head, values in records]
        # Unread lines mean that a line is missing and a row of yields was parsed as a LIST head.
        if reader.line_index < len(section.lines):
            raise ValueError
    for energy_ev, rows in tables:
        if not rows.size or not np.isfinite(rows).all() or (rows < 0).any() or (rows[:, 1] > 9).any():
            raise InputError(f"{section.location}: the list at {energy_ev:g} eV is empty or out of range")
        za, isomer = rows[:, 0].astype(int), rows[:, 1].astype(int)
        yield_lists.append(YieldList(energy_ev, za, isomer, *rows[:, 2:].T))
    return yield_lists


def parse_state_decay(section: EndfSection) -> StateDecay:
    """Parse the decay modes, mean energies and beta spectrum of an MT457 section."""
    beta_lines, continuum = np.empty((0, 5)), np.empty((0, 2))
    with _open_section(section) as reader:
        *_, isomer, is_stable, spectrum_count = map(int, reader.read_fields(6))
        if is_stable:
            return StateDecay(section.za, isomer, math.inf, [], 0.0, 0.0, beta_lines, continuum)
        (half_life_s, half_life_sigma_s, *_), energies_ev = reader.read_list()
        mode_rows = np.reshape(reader.read_list()[1], (-1, 6)).tolist()
        modes = [_parse_decay_mode(section, *row) for row in mode_rows]
        beta_ev = energies_ev[0]
        for _ in range(spectrum_count):
            head, (line_norm, _, mean_ev, _, continuum_norm, _) = reader.read_list()
            _, radiation_type, continuum_flag, covariance_flag, _, declared_line_count = head
            line_count = 0 if continuum_flag == _CONTINUUM_ONLY else int(declared_line_count)
            has_continuum = continuum_flag != _LINES_ONLY
            if radiation_type == _BETA:
                records = (reader.read_list() for _ in range(line_count))
                rows = [(*line_head[:2], *body[2:4], body[1]) for line_head, body in records]
                beta_lines = np.reshape(rows, (-1, 5)) * [1, 1, line_norm, line_norm, 1]
            else:
                beta_ev -= mean_ev * (radiation_type in (_POSITRON, _ELECTRON))
                reader.skip_lists(line_count)
            if has_continuum:
                # Tapes have LCOV either in the spectrum's head or in field L2 of the continuum's head.
                *_, continuum_covariance_flag, range_count, point_count = map(int, reader.read_fields(6))
                if radiation_type == _BETA:
                    continuum = reader.read_cumulative_table(range_count, point_count) * [1, continuum_norm]
                else:
                    reader.skip_table(range_count, point_count)
                reader.skip_lists(covariance_flag in (1, 3) or continuum_covariance_flag in (1, 3))
            reader.skip_lists(covariance_flag in (2, 3))
    heat_ev, details = sum(energies_ev[:6:2]), (half_life_sigma_s, *energies_ev[:4])
    return StateDecay(
        section.za, isomer, half_life_s, modes, heat_ev, beta_ev, beta_lines, continuum, *details
    )


def _parse_decay_mode(section: EndfSection, rtyp: float, isomer: float, *fields: float) -> DecayMode:
    """Build a DecayMode from the six fields RTYP, RFS, Q, ΔQ, BR and ΔBR."""
    digits = f"{rtyp:.6g}".replace(".", "")
    if not set(digits) <= set(_ZA_CHANGES):
        raise InputError(f"{section.location}: a fission product cannot decay by RTYP {rtyp:g}")
    daughter_za = section.za + sum(1000 * _ZA_CHANGES[digit][0] + _ZA_CHANGES[digit][1] for digit in digits)
    q_ev, q_sigma_ev, fraction, fraction_sigma = fields
    is_beta, neutron_count = digits[0] == "1", digits.count("5")
    return DecayMode(
        daughter_za, int(isomer), fraction, fraction_sigma, q_ev, q_sigma_ev, is_beta, neutron_count
    )


class _SectionReader:
    """A cursor over the records of one section."""

    def __init__(self, section: EndfSection) -> None:
        self.location, self.lines, self.line_index = section.location, section.lines, 0

    def read_fields(self, field_count: int) -> list[float]:
        """Read the next `field_count` numeric fields, six per line."""
        fields = []
        for _ in range(_count_lines(field_count)):
            line = self.lines[self.line_index]
            self.line_index += 1
            if not _NUMERIC_FIELDS.fullmatch(line, 0, 66):  # float_endf would parse letters as zero
                raise InputError(
                    f"{self.location}: record {self.line_index} holds more than numbers: {line[:66]!r}"
                )
            fields += [float_endf(line[start : start + 11]) for start in range(0, 66, 11)]
        return fields[:field_count]

    def read_list(self) -> tuple[Sequence[float], Sequence[float]]:
        """Read a LIST record and return its head and its body."""
        head = self.read_fields(6)
        return head, self.read_fields(int(head[4]))

    def read_cumulative_table(self, range_count: int, point_count: int) -> Array:
        """Read the body of a TAB1 record and return rows of x and the cumulative integral of y."""
        interpolation_law = self.read_fields(2 * range_count)[1]
        x, y = np.reshape(self.read_fields(2 * point_count), (-1, 2)).T
        heights = y[:-1] if interpolation_law == _HISTOGRAM else (y[:-1] + y[1:]) / 2
        return np.column_stack([x, np.append(0, np.cumsum(heights * np.diff(x)))])

    def skip_table(self, range_count: int, point_count: int) -> None:
        self.line_index += _count_lines(2 * range_count) + _count_lines(2 * point_count)

    def skip_lists(self, list_count: int) -> None:
        for _ in range(list_count):
            self.line_index += 1 + _count_lines(int(self.lines[self.line_index][44:55]))


def _count_lines(field_count: int) -> int:
    if field_count < 0:
        raise ValueError
    return (field_count + 5) // 6


@contextmanager
def _open_section(section: EndfSection) -> Iterator[_SectionReader]:
    """Yield a reader for `section`, converting parse errors and overruns to InputError."""
    try:
        yield (reader := _SectionReader(section))
        if reader.line_index > len(section.lines):
            raise IndexError
    except (ValueError, IndexError, OverflowError) as error:
        raise InputError(f"{section.location}: the section is truncated or damaged") from error
