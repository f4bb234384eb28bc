"""The settings of the oscillation."""

import json
import math
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Self

import numpy as np
from pydantic import Field

from nuctl.arrays import Array
from nuctl.formats.settings import Settings, validate_settings
from nuctl.spectra.settings import UnitFraction

if TYPE_CHECKING:
    from nuctl.formats.hdf5 import FileReader

# The parameters with a prior, in the order of `systematics.oscillation`.
UNCERTAIN_PARAMETERS = ("sin2_2theta13", "sin2_2theta12", "dm2_32_ev2", "dm2_21_ev2")


class Oscillation(Settings):
    """The mixing parameters. A negative dm2_32_ev2 is the inverted ordering."""

    sin2_2theta13: UnitFraction = Field(0.0851, description="Daya Bay's result.")
    sin2_2theta12: UnitFraction = Field(0.851, description="As in Daya Bay's data release.")
    sin2_theta12: UnitFraction | None = Field(None, description="Overrides sin2_2theta12.", examples=[0.3092])
    dm2_32_ev2: float = Field(2.466e-3, ge=-0.1, le=0.1, description="Daya Bay's result.")
    dm2_21_ev2: float = Field(7.53e-5, ge=0, le=0.1, description="As in Daya Bay's data release.")
    sin2_2theta14: UnitFraction = Field(0.0, description="Mixing with a sterile neutrino (3+1).")
    dm2_41_ev2: float = Field(1.0, ge=0, le=1000, description="Its mass splitting.")
    density_g_cm3: float = Field(
        2.6, ge=0, le=15, description="Matter density, at 0.5 electrons per nucleon; 0 is vacuum."
    )

    def get_value(self, name: str) -> float:
        """Return the parameter `name`. The two forms of θ12 are converted into each other."""
        if name == "sin2_theta12" and self.sin2_theta12 is None:
            return convert_to_sin2_theta(self.sin2_2theta12)
        if name == "sin2_2theta12" and self.sin2_theta12 is not None:
            return 4 * self.sin2_theta12 * (1 - self.sin2_theta12)
        return float(getattr(self, name))

    def replace_values(self, values: Mapping[str, float]) -> Self:
        """Return a copy with `values`, which are not validated. Either form of θ12 replaces the other."""
        reset = {"sin2_theta12": None} if "sin2_2theta12" in values else {}
        return self.model_copy(update={**reset, **values})

    def scale_values(self, factors: Mapping[str, float]) -> Self:
        """Return a copy with parameters multiplied by `factors`. θ12 keeps its octant, and sin²2θ ≤ 1."""
        values = {name: self.get_value(name) * max(factor, 0) for name, factor in factors.items()}
        values = {name: min(value, 1) if name.startswith("sin2") else value for name, value in values.items()}
        if "sin2_2theta12" in values and self.get_value("sin2_theta12") > 0.5:
            values["sin2_theta12"] = 1 - convert_to_sin2_theta(values["sin2_2theta12"])
        return self.replace_values(values)


def mask_uncertain_parameters(names: Collection[str]) -> Array:
    """Return which of UNCERTAIN_PARAMETERS are in `names`, where θ12 may have either form."""
    return np.isin(UNCERTAIN_PARAMETERS, [name.replace("sin2_theta12", "sin2_2theta12") for name in names])


def read_mixing(file: "FileReader", key: str) -> Oscillation:
    """Read and validate mixing parameters that are stored as JSON text."""
    return validate_settings(json.loads(str(file[key])), Oscillation, source=f"{file.path}: '{key}'")


def convert_to_sin2_theta(sin2_2theta: float) -> float:
    """Return sin²θ in the first octant."""
    return (1 - math.sqrt(1 - sin2_2theta)) / 2
