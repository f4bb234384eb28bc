"""Targets, fission products and the grid of nuclides that the network describes.

A nuclear state is encoded as one integer, 10000 Z + 10 A + isomer. A nuclide is encoded as its ground state.
"""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import periodictable

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.options.yields import THERMAL_MEV as THERMAL_MEV

MAX_ENERGY_MEV = 30.0
LIGHTEST_FRAGMENT_Z = 20  # lower charges are the light particles of ternary fission
MASSES = np.arange(66, 173)
CHARGES_PER_MASS = 9
TYPICAL_NEUTRON_MULTIPLICITY = 3.3  # only used to centre the grid

SYMBOLS = {charge: periodictable.elements[charge].symbol for charge in range(LIGHTEST_FRAGMENT_Z, 76)}
TARGET_CHARGES = range(90, 101)  # thorium to fermium, as in the libraries
TARGET_NEUTRON_NUMBERS = range(137, 156)
NEUTRON_MASS_U = periodictable.constants.neutron_mass
MEV_PER_U = 931.494


def encode_state(charge: Any, mass: Any, isomer: Any = 0) -> Array:
    """Return 10000 Z + 10 A + isomer as an integer array."""
    return np.asarray(10000 * charge + 10 * mass + isomer, dtype=int)


def encode_za_state(za: Any, isomer: Any) -> Any:
    """Return the encoded state for ENDF-6's ZA, which is 1000 Z + A."""
    return 10 * za + isomer


def get_charge(states: Array) -> Array:
    return states // 10000


def get_mass_number(states: Array) -> Array:
    return states // 10 % 1000


def get_isomer(states: Array) -> Array:
    return states % 10


def get_ground_state(states: Array) -> Array:
    return states // 10 * 10


def find_indices(values: Array, sorted_values: Array) -> Array:
    """Return the index of each of `values` in `sorted_values`, or -1 where it is absent."""
    indices = np.searchsorted(sorted_values, values).clip(max=len(sorted_values) - 1)
    return np.where(sorted_values[indices] == values, indices, -1)


def format_product_name(charge: int, mass: int | None = None) -> str:
    """Return a name such as 'I-135', or 'I' if `mass` is None."""
    return f"{SYMBOLS.get(charge, f'Z{charge}')}{'' if mass is None else f'-{mass}'}"


def format_state_name(state: int) -> str:
    """Return a name such as 'Nb-100', 'Nb-100m' or 'In-130m2'."""
    isomer = state % 10
    return format_product_name(state // 10000, state // 10 % 1000) + ("", "m", f"m{isomer}")[min(isomer, 2)]


def parse_product(name: str) -> tuple[int, int | None]:
    """Return Z and A of 'I135', '135I' or 'I-135'. For an element, 'I' or '53', A is None."""
    charges = {symbol.lower(): charge for charge, symbol in SYMBOLS.items()}
    if name.isdecimal() and int(name) in SYMBOLS:
        return int(name), None
    match = re.fullmatch(r"(\d{2,3})?-?([a-z]+)-?(\d{2,3})?", name.lower())
    if not match or match[2] not in charges or (match[1] and match[3]):
        raise InputError(f"'{name}' is not a fission product; specify an element (I) or a nuclide (I135)")
    mass = match[1] or match[3]
    return charges[match[2]], int(mass) if mass else None


@dataclass(frozen=True)
class Target:
    """The nucleus that absorbs the neutron."""

    name: str
    charge: int
    mass: int
    separation_mev: float  # of a neutron from the compound nucleus
    atomic_weight_ratio: float  # ENDF-6 AWR
    stored_grid: Array | None = field(default=None, compare=False, repr=False)  # from a prior or a posterior

    @property
    def za(self) -> int:
        return 1000 * self.charge + self.mass

    def compute_ucd_charge(self, mass: Array) -> Array:
        """Return the charge at each mass number for an unchanged charge density (UCD)."""
        return mass * self.charge / (self.mass + 1 - TYPICAL_NEUTRON_MULTIPLICITY)

    @cached_property
    def grid(self) -> Array:
        """The network's nuclides, sorted. By default, nine charges around the UCD charge of each mass."""
        if self.stored_grid is not None:
            return self.stored_grid
        offsets = np.arange(CHARGES_PER_MASS) - CHARGES_PER_MASS // 2
        charges = np.rint(self.compute_ucd_charge(MASSES))[:, None] + offsets
        return np.sort(encode_state(charges, MASSES[:, None]).ravel())

    @cached_property
    def masses(self) -> Array:
        """The mass numbers of the grid, which are consecutive."""
        return np.unique(get_mass_number(self.grid))

    @cached_property
    def mass_indices(self) -> Array:
        """For each nuclide of the grid, the index of its mass number in `masses`."""
        return get_mass_number(self.grid) - self.masses[0]

    def replace_grid(self, nuclides: Array) -> Self:
        """Return a copy whose `grid` is `nuclides`."""
        return replace(self, stored_grid=nuclides)


def is_valid_grid(nuclides: Array) -> bool:
    """Return whether `nuclides` are sorted ground states of fission products with consecutive masses."""
    return bool(
        nuclides.size
        and nuclides.dtype.kind == "i"
        and np.array_equal(nuclides, np.unique(get_ground_state(nuclides)))
        and np.isin(get_charge(nuclides), list(SYMBOLS)).all()
        and (np.diff(np.unique(get_mass_number(nuclides))) == 1).all()
    )


def normalize_target_name(text: str) -> str:
    """Return 'U235' for 'u-235', '235U' or '92-U-235'. Other text is returned unchanged."""
    match = re.fullmatch(r"(?:\d{2,3}-)?([a-z]{1,2})-?(\d{3})|(\d{3})-?([a-z]{1,2})", text.lower())
    return (match[1] or match[4]).title() + (match[2] or match[3]) if match else text


def find_target(name: str) -> Target:
    """Return the actinide `name`, with masses from the Atomic Mass Evaluation. It must be near stability."""
    for element in (periodictable.elements[charge] for charge in TARGET_CHARGES):
        for mass in (element.number + neutrons for neutrons in TARGET_NEUTRON_NUMBERS):
            if f"{element.symbol}{mass}" == normalize_target_name(name) and {mass, mass + 1} <= set(
                element.isotopes
            ):
                separation_mev = (element[mass].mass + NEUTRON_MASS_U - element[mass + 1].mass) * MEV_PER_U
                atomic_weight_ratio = element[mass].mass / NEUTRON_MASS_U
                return Target(
                    normalize_target_name(name),
                    element.number,
                    mass,
                    round(separation_mev, 3),
                    atomic_weight_ratio,
                )
    raise InputError(f"the target is '{name}', but must be an actinide from thorium to fermium, such as U235")


def is_natural_nuclide(nuclide: int) -> bool:
    """Return whether the encoded `nuclide` has a positive natural abundance."""
    element, mass = periodictable.elements[nuclide // 10000], nuclide // 10 % 1000
    return mass in element.isotopes and element[mass].abundance > 0


TARGETS = {name: find_target(name) for name in ("U235", "U238", "Pu239", "Pu241")}  # the main reactor fuels
