"""The errors of the branching fractions of neutron emission and of isomers."""

from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from nuctl.arrays import Array
from nuctl.nuclear.neutron_emission import SHARED_EMISSION_SIGMA, complete_emission_sigma
from nuctl.summation.chains import DecayChains


class Branchings(NamedTuple):
    """The decay modes whose fractions vary, each at the cost of its state's main mode without neutrons.

    The changes are per unit of fraction that moves from the main mode.
    """

    parents: Array  # [mode]: indices of the states
    beta_change: Array  # [mode]: of the parent's beta decays, relative
    neutron_change: Array  # [mode]
    daughter_change: sparse.csr_array  # [mode, state]
    covariance_factor: sparse.csr_array  # [row, mode]: F such that F.T @ F is the fractions' covariance

    @classmethod
    def from_chains(cls, chains: DecayChains) -> Self:
        parents, modes, main_modes, beta_change = [], [], [], []
        for index, decay in enumerate(chains.decays):
            main_mode, *others = sorted(decay.modes, key=lambda mode: (mode.neutron_count, -mode.fraction))
            beta_fraction = sum(mode.fraction for mode in decay.modes if mode.is_beta) or 1
            for mode in filter(lambda mode: mode.fraction > 0, others):
                parents.append(index)
                modes.append(mode)
                main_modes.append(main_mode)
                beta_change.append((mode.is_beta - main_mode.is_beta) / beta_fraction)
        fraction, stated_sigma, neutron_change = np.reshape(
            [
                (mode.fraction, mode.fraction_sigma, mode.neutron_count - main_mode.neutron_count)
                for mode, main_mode in zip(modes, main_modes, strict=True)
            ],
            (-1, 3),
        ).T
        has_neutrons = neutron_change > 0
        sigma = np.where(
            has_neutrons, complete_emission_sigma(fraction, stated_sigma), np.minimum(stated_sigma, fraction)
        )
        shared_sigma = SHARED_EMISSION_SIGMA * fraction * has_neutrons
        return cls(
            np.array(parents, int),
            np.array(beta_change),
            neutron_change,
            (chains.build_daughter_matrix(modes) - chains.build_daughter_matrix(main_modes)).T.tocsr(),
            sparse.csr_array(np.vstack([np.diag(sigma), shared_sigma])),
        )
