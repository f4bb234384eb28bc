"""The fissioning isotopes, their constants, and the `isotope` axis of arrays.

Every isotope axis starts with `MAIN_ISOTOPES`, followed by those `EXTRA_ISOTOPES` that the data contain.
Only spectra may have further targets after those, which a summation gives and no fit uses.
"""

import re
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.hdf5 import ArraySpec, FileReader

type Isotopes = tuple[str, ...]

MAIN_ISOTOPES: Isotopes = ("U235", "U238", "Pu239", "Pu241")
EXTRA_ISOTOPES: Isotopes = ("Pu240", "U233")
KNOWN_ISOTOPES: Isotopes = MAIN_ISOTOPES + EXTRA_ISOTOPES
_TARGET_NAME = re.compile(r"[A-Z][a-z]?2\d\d")
U235, U238, PU239, PU241 = range(len(MAIN_ISOTOPES))
# The isotopes that fuel evolution determines. The fractions of the others vary too little and need priors.
MEASURED_ISOTOPE_INDICES = [U235, PU239]

# Published fission fractions leave up to 0.7% to minor isotopes.
FRACTION_SUM_TOLERANCE = 0.008

ISOTOPE_SPECS = {
    "isotopes": ArraySpec("isotope", "text", f"If absent, {', '.join(MAIN_ISOTOPES)}", optional=True)
}

# The main isotopes: Ma et al., Phys. Rev. C 88, 014605. The extra ones: ORIGEN2's formula
# 1.29927e-3 Z² √A + 33.12 MeV (Croff, ORNL-5621), which is within 1.6% of Ma et al. for the main ones.
_MEV_PER_FISSION = {
    "U235": 202.36,
    "U238": 205.99,
    "Pu239": 211.12,
    "Pu241": 214.26,
    "Pu240": 210.97,
    "U233": 200.98,
}
# Huber-Mueller's spectra refer to the irradiation times of the ILL measurements, and of Mueller's table for
# 238U. The base spectra of the extra isotopes are summed for 450 days.
_REFERENCE_DAYS, SUMMED_DAYS = {"U235": 0.5, "U238": 450.0, "Pu239": 1.5, "Pu241": 1.8}, 450.0
# Daya Bay, Chin. Phys. C 41, 013002, Table 2.
_MAIN_FRACTION_CORRELATION = [
    [1.00, -0.22, -0.53, -0.18],
    [-0.22, 1.00, 0.18, 0.26],
    [-0.53, 0.18, 1.00, 0.49],
    [-0.18, 0.26, 0.49, 1.00],
]


def get_mev_per_fission(isotopes: Isotopes) -> Array:
    """Return the thermal energy per fission in MeV, as [isotope]."""
    return np.array([_MEV_PER_FISSION[isotope] for isotope in isotopes])


def get_reference_days(isotopes: Isotopes) -> Array:
    """Return the irradiation time of each base spectrum. The off-equilibrium correction is relative to it."""
    return np.array([_REFERENCE_DAYS.get(isotope, SUMMED_DAYS) for isotope in isotopes])


def build_fraction_correlation(isotopes: Isotopes) -> Array:
    """Return the correlation of the fission fractions' errors. Extra isotopes are uncorrelated."""
    correlation, main = np.eye(len(isotopes)), slice(len(MAIN_ISOTOPES))
    correlation[main, main] = _MAIN_FRACTION_CORRELATION
    return correlation


def list_fraction_columns(isotopes: Isotopes) -> tuple[str, ...]:
    """Return the table column of each isotope's fission fraction: f235, f238, ..."""
    return tuple(f"f{isotope[-3:]}" for isotope in isotopes)


def list_spellings(isotope: str) -> tuple[str, str]:
    """Return both spellings of `isotope`, such as U235 and 235U."""
    return isotope, isotope[-3:] + isotope[:-3]


def get_isotope_index(name: str, isotopes: Isotopes = KNOWN_ISOTOPES) -> int:
    """Return the index in `isotopes` of a name such as 'U235', '235U' or 'u-235'."""
    index_by_spelling = {
        spelling.lower(): index
        for index, isotope in enumerate(isotopes)
        for spelling in list_spellings(isotope)
    }
    if (normalized_name := str(name).lower().replace("-", "")) not in index_by_spelling:
        raise InputError(f"the isotope is {name!r}, but must be one of {', '.join(isotopes)}")
    return index_by_spelling[normalized_name]


def normalize_isotope_name(name: str) -> str:
    """Return the standard spelling of a known isotope: 'U235' for '235u'."""
    return KNOWN_ISOTOPES[get_isotope_index(name)]


def build_isotope_axis(names: Iterable[str]) -> Isotopes:
    """Return the smallest isotope axis that contains all `names`, which may repeat and have any spelling."""
    requested = set(map(normalize_isotope_name, names))
    return MAIN_ISOTOPES + tuple(isotope for isotope in EXTRA_ISOTOPES if isotope in requested)


def validate_isotope_axis(
    names: Iterable[str], location: str, *, allow_other_targets: bool = False
) -> Isotopes:
    """Return `names` as a tuple. Raise InputError, naming `location`, if they are not an isotope axis."""
    isotopes = tuple(map(str, names))
    expected = MAIN_ISOTOPES + tuple(name for name in EXTRA_ISOTOPES if name in isotopes)
    if allow_other_targets:
        expected = tuple(dict.fromkeys([*expected, *filter(_TARGET_NAME.fullmatch, isotopes)]))
    if isotopes != expected:
        raise InputError(
            f"{location} is {', '.join(isotopes)}, but must be {', '.join(MAIN_ISOTOPES)} followed by any "
            f"of {', '.join(EXTRA_ISOTOPES)}, in that order"
        )
    return isotopes


def reindex_isotopes(array: Array, isotopes: Isotopes, new_isotopes: Isotopes, axis: int = 0) -> Array:
    """Change `axis` of `array` from `isotopes` to `new_isotopes`. Added isotopes are filled with zeros."""
    if isotopes == new_isotopes:
        return array
    padded = np.insert(array, len(isotopes), 0, axis)
    return padded.take([isotopes.index(name) if name in isotopes else -1 for name in new_isotopes], axis)


def validate_fission_fractions(fractions: Sequence[float]) -> Array:
    """Return `fractions` as an array. Raise InputError unless they are non-negative and sum to 1."""
    try:
        values = np.array(fractions, dtype=float)
    except TypeError, ValueError:
        values = np.zeros(0)
    has_valid_shape = values.ndim == 1 and len(MAIN_ISOTOPES) <= len(values) <= len(KNOWN_ISOTOPES)
    if not (has_valid_shape and (values >= 0).all() and abs(values.sum() - 1) <= FRACTION_SUM_TOLERANCE):
        raise InputError(
            f"`fuel` is {fractions}, but must be four fission fractions, or one for each isotope of the "
            "result, that are non-negative and sum to 1"
        )
    return values


def expand_to_isotopes(values: ArrayLike, isotopes: Isotopes, name: str, *, default: float = 0) -> Array:
    """Return `values` on the axis `isotopes`. Four values mean `default` for the extra isotopes.

    Raise InputError, naming the parameter `name`, for any other length than that of `isotopes`.
    """
    values = np.asarray(values)
    if values.shape not in ((len(MAIN_ISOTOPES),), (len(isotopes),)):
        raise InputError(f"{name} has {values.size} values, but the isotopes are {', '.join(isotopes)}")
    return np.pad(values.astype(float), (0, len(isotopes) - len(values)), constant_values=default)


def serialize_isotopes(isotopes: Isotopes) -> dict[str, Sequence[str] | None]:
    """Return the value of `ISOTOPE_SPECS`, which is omitted if there is no extra isotope."""
    return {"isotopes": None if isotopes == MAIN_ISOTOPES else isotopes}


def read_isotopes(file: FileReader, *, allow_other_targets: bool = False) -> Isotopes:
    """Return the isotope axis of a file. Raise InputError if it does not match the file's arrays."""
    stored_names = file["isotopes"].tolist() if "isotopes" in file else MAIN_ISOTOPES
    isotopes = validate_isotope_axis(
        stored_names, f"{file.path}: 'isotopes'", allow_other_targets=allow_other_targets
    )
    if (length := file.axis_lengths.get("isotope", len(isotopes))) != len(isotopes):
        raise InputError(
            f"{file.path}: the axis 'isotope' has length {length}, but the isotopes are {', '.join(isotopes)}"
        )
    return isotopes
