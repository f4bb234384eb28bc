"""Multi-chance fission, which extends a physics model above its highest energy.

A compound nucleus either fissions at once, or first emits a neutron. In the second case its yields are those
of a lower incident energy, less that neutron, so the model supplies them. The first-chance component has
lost its shell structure at these energies, so its fragments only emit more neutrons.
"""

from collections.abc import Callable

import numpy as np

from nuctl.arrays import Array
from nuctl.nuclear.nuclides import Target, encode_state, find_indices, get_mass_number

MIN_MULTI_CHANCE_MEV = 12.0  # a model that ends lower lacks third-chance fission, and is not extended
MAX_EXTENDED_MEV = 22.0
CHANCE_SPACING_MEV = 7.5  # the separation energy of a pre-fission neutron plus its kinetic energy
# Of all fissions. GEF has 0.64 for 235U at 14 MeV, with which the valley fills too fast for EXFOR 13077 and
# 32793.
LATER_CHANCE_FRACTION = 0.45
MAX_LATER_CHANCE_FRACTION = 0.95  # of one nuclide's yield
NEUTRONS_PER_MEV = 0.135  # of the fragments' excitation energy
EMISSION_STEP_COUNT = 4


def get_extension_start(model_mev: Array) -> float:
    """Return the energy in MeV above which a model tabulated at `model_mev` is extended, or infinity."""
    return model_mev[-1] if model_mev[-1] >= MIN_MULTI_CHANCE_MEV else np.inf


def extend_model(
    model: Callable[[Array], Array], target: Target, start_mev: float, energy_mev: Array
) -> Array:
    """Compute yields [energy, nuclide]: those of `model` up to `start_mev`, and their continuation above."""
    yields, is_above = model(energy_mev.clip(max=start_mev)), energy_mev > start_mev
    if not is_above.any():
        return yields
    above_mev, start_yields = np.append(start_mev, energy_mev[is_above]), yields[is_above][0]
    later_chance = extend_model(model, target, start_mev, above_mev - CHANCE_SPACING_MEV)
    later_chance = _emit_neutrons(later_chance, target, 1.0, step_count=1)
    later_chance *= (MAX_LATER_CHANCE_FRACTION * start_yields / later_chance[0]).clip(
        max=LATER_CHANCE_FRACTION
    )
    neutron_counts = NEUTRONS_PER_MEV * (above_mev[:, None] - start_mev)
    first_chance = _emit_neutrons(
        start_yields - later_chance[:1], target, neutron_counts, EMISSION_STEP_COUNT
    )
    extended = (first_chance + later_chance)[1:]
    yields[is_above] = 2 * extended / extended.sum(axis=1, keepdims=True)
    return yields


def _emit_neutrons(yields: Array, target: Target, neutron_count: Array | float, step_count: int) -> Array:
    """Remove a mean of `neutron_count` neutrons per fission from `yields` [energy, nuclide].

    The fragments emit in proportion to their masses, each at most one neutron in each of `step_count` steps.
    """
    probability = neutron_count / step_count * get_mass_number(target.grid) / target.mass
    parent_indices = find_indices(target.grid + encode_state(0, 1), target.grid)
    for _ in range(step_count):
        outflow = probability * yields
        yields = yields - outflow + outflow[:, parent_indices] * (parent_indices >= 0)
    return yields
