"""Evaluated libraries of independent and cumulative fission yields."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import periodictable

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats import endf6
from nuctl.formats.archives import Document, read_documents
from nuctl.nuclear.nuclides import (
    LIGHTEST_FRAGMENT_Z,
    MAX_ENERGY_MEV,
    THERMAL_MEV,
    Target,
    encode_za_state,
    find_indices,
    get_charge,
    get_ground_state,
    get_mass_number,
)
from nuctl.nuclear.tapes import EVALUATION_LIBRARY, get_packaged_tape

YIELD_MT_NUMBERS = (endf6.MT_INDEPENDENT_YIELDS, endf6.MT_CUMULATIVE_YIELDS)
SUM_TOLERANCE = 0.05
# In a library with at most this many energies, the set at 0.4 or 0.5 MeV is a fast-reactor average.
MAX_COARSE_ENERGY_COUNT = 4
_FISSION_KINDS = {1: "photofission", 5: "spontaneous fission", 10011: "proton-induced fission"}  # by NSUB


@dataclass(frozen=True)
class YieldLibrary:
    """The yields per fission of one target and their uncertainties, as [energy, state]."""

    name: str
    energy_mev: Array
    states: Array
    independent: Array
    independent_uncertainty: Array
    cumulative: Array  # zero if the file has none
    cumulative_uncertainty: Array
    material: int = 0  # ENDF-6 MAT
    target_state: tuple[int, int] = (0, 0)  # ENDF-6 LIS and LISO
    ternary: YieldLibrary | None = None  # the light particles of ternary fission, which `states` excludes

    @property
    def is_fast_set(self) -> Array:
        """The mask of the sets that are fast-reactor averages, whose energy is only a label."""
        is_coarse = len(self.energy_mev) <= MAX_COARSE_ENERGY_COUNT
        return is_coarse & (self.energy_mev > 0.39) & (self.energy_mev < 0.51)

    def sum_by_nuclide(self, nuclides: Array) -> tuple[Array, Array]:
        """Return the independent yields summed over isomers and their uncertainties, as [energy, nuclide]."""
        membership = (get_ground_state(self.states)[:, None] == nuclides).astype(float)
        return self.independent @ membership, np.sqrt(self.independent_uncertainty**2 @ membership)

    def sum_by_mass(self, masses: Array) -> tuple[Array, Array]:
        """Return the mass yields and their uncertainties, as [energy, mass].

        A chain's yield is known far better than its members', so the relative uncertainty is that of its
        largest cumulative yield. Without cumulative yields, the members' uncertainties add in quadrature.
        """
        membership = get_mass_number(self.states)[:, None] == masses
        mass_yields = self.independent @ membership
        chain_end_indices = np.argmax(self.cumulative[:, :, None] * membership, axis=1)
        chain_yields = np.take_along_axis(self.cumulative, chain_end_indices, axis=1)
        chain_uncertainty = np.take_along_axis(self.cumulative_uncertainty, chain_end_indices, axis=1)
        scaled_uncertainty = chain_uncertainty * mass_yields / chain_yields.clip(1e-30)
        quadrature_sum = np.sqrt(self.independent_uncertainty**2 @ membership)
        return mass_yields, np.where(chain_yields > 0, scaled_uncertainty, quadrature_sum)


def read_library(path: Path | None, target: Target) -> YieldLibrary:
    """Read MF8 MT454 and MT459 of `target` from an ENDF-6 file or, if `path` is None, from JEFF-4.0."""
    documents = read_documents(path or get_packaged_tape("nfpy"))
    return parse_library(documents, target, location=str(path or EVALUATION_LIBRARY))


def parse_library(documents: list[Document], target: Target, *, location: str) -> YieldLibrary:
    """Parse the yields of `target` from ENDF-6 documents. `location` names them in error messages."""
    sections = list(endf6.iter_tape_sections(documents, YIELD_MT_NUMBERS))
    return parse_library_sections(sections, target, location=location)


def parse_library_sections(
    sections: list[endf6.EndfSection], target: Target, *, location: str
) -> YieldLibrary:
    """Parse the yields of `target` from the MT454 and MT459 `sections` of any number of targets."""
    target_sections = _select_target_sections(sections, target)
    lists_by_mt = {section.mt: endf6.parse_yield_lists(section) for section in target_sections}
    if sections and not target_sections:
        other_targets = ", ".join(map(_format_za, sorted({section.za for section in sections})))
        raise InputError(f"{location}: contains yields of {other_targets}, but the target is {target.name}")
    if not lists_by_mt.get(endf6.MT_INDEPENDENT_YIELDS):
        raise InputError(f"{location}: contains no independent fission yields (MF8 MT454)")
    if len(lists_by_mt) < len(target_sections):
        raise InputError(f"{location}: contains {target.name} twice; put each evaluation in a separate file")

    energy_ev = np.unique([yield_list.energy_eV for yield_list in lists_by_mt[endf6.MT_INDEPENDENT_YIELDS]])
    if not 0 < energy_ev[-1] <= MAX_ENERGY_MEV * 1e6:
        raise InputError(
            f"{location}: reaches {energy_ev[-1]:g} eV, but nuctl evaluates neutron-induced fission "
            f"up to {MAX_ENERGY_MEV:g} MeV"
        )
    all_lists = [yield_list for yield_lists in lists_by_mt.values() for yield_list in yield_lists]
    states = np.unique(np.concatenate([_encode_states(yield_list) for yield_list in all_lists]))
    tables = np.zeros((2, 2, len(energy_ev), len(states)))  # [MT, value or uncertainty, energy, state]
    for table, mt in zip(tables, YIELD_MT_NUMBERS, strict=True):
        for yield_list in lists_by_mt.get(mt, []):
            if (energy_index := find_indices(np.array(yield_list.energy_eV), energy_ev)) >= 0:
                state_indices = find_indices(_encode_states(yield_list), states)
                table[:, energy_index, state_indices] = yield_list.value, yield_list.uncertainty
    energy_mev = np.maximum(energy_ev / 1e6, THERMAL_MEV)
    material, target_state = int(target_sections[0].lines[0][66:70]), _get_target_state(target_sections[0])

    def select_states(mask: Array, ternary: YieldLibrary | None = None) -> YieldLibrary:
        (independent, independent_sigma), (cumulative, cumulative_sigma) = tables[..., mask]
        arrays = independent, independent_sigma, cumulative, cumulative_sigma
        name = Path(location).name
        return YieldLibrary(name, energy_mev, states[mask], *arrays, material, target_state, ternary)

    is_fragment = get_charge(states) >= LIGHTEST_FRAGMENT_Z
    library = select_states(is_fragment, None if is_fragment.all() else select_states(~is_fragment))
    check_yield_normalization(location, library.energy_mev, library.independent.sum(axis=1))
    return library


def _select_target_sections(sections: list[endf6.EndfSection], target: Target) -> list[endf6.EndfSection]:
    """Return the neutron-induced `sections` of the lowest listed state of `target`.

    Raises InputError if `target` is listed only for other projectiles.
    """
    candidates = [section for section in sections if section.za == target.za]
    induced = [section for section in candidates if endf6.parse_description(section).is_neutron_induced]
    if candidates and not induced:
        sublibrary = endf6.parse_description(candidates[0]).sublibrary
        raise InputError(
            f"{candidates[0].location}: the yields of {target.name} are for "
            f"{_FISSION_KINDS.get(sublibrary, 'another projectile')} (NSUB = {sublibrary} in MF1), "
            "but nuctl needs neutron-induced fission (NSUB = 11)"
        )
    lowest_state = min(map(_get_target_state, induced), default=None)
    return [section for section in induced if _get_target_state(section) == lowest_state]


def _get_target_state(section: endf6.EndfSection) -> tuple[int, int]:
    description = endf6.parse_description(section)
    return description.level, description.isomer


def check_yield_normalization(location: str, energy_mev: Array, totals: Array) -> None:
    """Raise InputError unless `totals`, the sums of independent yields at each energy, are close to 2."""
    for energy, total in zip(energy_mev, totals, strict=True):
        if abs(total / 2 - 1) > SUM_TOLERANCE:
            hint = "; they seem to be in percent, so divide by 100" if abs(total / 200 - 1) < 0.1 else ""
            raise InputError(
                f"{location}: the independent yields at {energy:g} MeV sum to {total:.4g}, "
                f"but yields per fission sum to 2{hint}"
            )


def _format_za(za: int) -> str:
    return f"{periodictable.elements[za // 1000].symbol}{za % 1000}" if 0 < za < 119_000 else f"ZA {za}"


def _encode_states(yield_list: endf6.YieldList) -> Array:
    return encode_za_state(yield_list.za, yield_list.isomer).astype(int)
