"""The records that a summation consists of."""

from dataclasses import dataclass

import numpy as np

from nuctl.arrays import Array


@dataclass(frozen=True)
class SummationTotals:
    """Totals per fission over all energies, as [isotope] unless stated. IBD fields are None for electrons.

    Attributes:
        particles: Number of beta decays.
        heat_mev: Decay heat.
        delayed_neutrons: Number of delayed neutrons.
        neutron_energy_mev: Mean energy of the neutrons that cause fission.
        yield_sources: Name of the library or posterior that gave the fission yields.
        ibd: IBD yield, in 1e-43 cm².
        ibd_covariance: Its covariance, as [isotope, isotope].
        ibd_budget: Its error from each source, as [source, isotope].
        cross_section: Spectrum-averaged IBD cross section in 1e-43 cm², as [isotope, bin].
        reference_ratio: The spectra at the reference irradiation times over these, as [isotope, bin].
        beta_heat_mev: The heat of electrons. Like the fields below, it is None in files of nuctl 0.2.
        gamma_heat_mev: The heat of photons.
        heat_sigma_mev: The error of `heat_mev`.
        beta_heat_sigma_mev: The error of `beta_heat_mev`.
        gamma_heat_sigma_mev: The error of `gamma_heat_mev`.
        delayed_neutron_sigma: The error of `delayed_neutrons`.
    """

    particles: Array
    heat_mev: Array
    delayed_neutrons: Array
    neutron_energy_mev: Array
    yield_sources: Array
    ibd: Array | None
    ibd_covariance: Array | None
    ibd_budget: Array | None
    cross_section: Array | None
    reference_ratio: Array
    beta_heat_mev: Array | None
    gamma_heat_mev: Array | None
    heat_sigma_mev: Array | None
    beta_heat_sigma_mev: Array | None
    gamma_heat_sigma_mev: Array | None
    delayed_neutron_sigma: Array | None


@dataclass(frozen=True)
class TopContributors:
    """The nuclides with the largest emission in each energy range.

    Attributes:
        edges_mev: Edges of the ranges.
        nuclide: Names, as [isotope, range, rank].
        fraction: Each nuclide's fraction of the emission in the range.
        sigma: The error of `fraction` from that nuclide's decay data.
    """

    edges_mev: Array
    nuclide: Array
    fraction: Array
    sigma: Array


@dataclass(frozen=True)
class DecayHeat:
    """The decay heat after one fission, in MeV/s as [isotope, time]. Files of nuctl 0.2 have only the total.

    Attributes:
        time_s: Time since the fission.
        power_mev_s: The total power.
        sigma_mev_s: Its error.
        beta_mev_s: The power of electrons.
        beta_sigma_mev_s: Its error.
        gamma_mev_s: The power of photons.
        gamma_sigma_mev_s: Its error.
    """

    time_s: Array
    power_mev_s: Array
    sigma_mev_s: Array | None
    beta_mev_s: Array | None
    beta_sigma_mev_s: Array | None
    gamma_mev_s: Array | None
    gamma_sigma_mev_s: Array | None

    @property
    def curves(self) -> dict[str, tuple[Array, Array | None]]:
        """The power and its error, by the name of each quantity that the record has."""
        curves = {
            "heat": (self.power_mev_s, self.sigma_mev_s),
            "beta heat": (self.beta_mev_s, self.beta_sigma_mev_s),
            "gamma heat": (self.gamma_mev_s, self.gamma_sigma_mev_s),
        }
        return {name: (value, sigma) for name, (value, sigma) in curves.items() if value is not None}


@dataclass(frozen=True)
class DelayedNeutrons:
    """The delayed neutrons after one fission, as [isotope] unless stated.

    Attributes:
        time_s: Time since the fission, as [time].
        rate_per_s: Neutrons per second, as [isotope, time].
        rate_sigma_per_s: The error of `rate_per_s`.
        total: Neutrons over all time.
        total_sigma: The error of `total`.
        evaluated_total: ENDF/B-VIII.0's number at the same neutron energy, or NaN if nuctl lacks it.
        mean_half_life_s: The precursors' half-life, averaged over the neutrons.
        mean_half_life_sigma_s: The error of `mean_half_life_s`.
    """

    time_s: Array
    rate_per_s: Array
    rate_sigma_per_s: Array
    total: Array
    total_sigma: Array
    evaluated_total: Array
    mean_half_life_s: Array
    mean_half_life_sigma_s: Array


@dataclass(frozen=True)
class NeutronGroups:
    """The exponential groups that fit the delayed neutrons against time.

    Attributes:
        abundance: Each group's fraction of the neutrons, as [isotope, group].
        half_life_s: Its half-life, as [isotope, group].
        covariance: Of the abundances followed by the half-lives, as [isotope, parameter, parameter].
    """

    abundance: Array
    half_life_s: Array
    covariance: Array

    @property
    def abundance_sigma(self) -> Array:
        """The error of `abundance`."""
        return np.hsplit(self.covariance.diagonal(axis1=1, axis2=2), 2)[0] ** 0.5

    @property
    def half_life_sigma_s(self) -> Array:
        """The error of `half_life_s`, which is 0 for the fixed half-lives of eight groups."""
        return np.hsplit(self.covariance.diagonal(axis1=1, axis2=2), 2)[1] ** 0.5


@dataclass(frozen=True)
class NeutronEnergyScan:
    """The spectrum of one isotope as a function of neutron energy.

    The errors are those of the fission yields only, because all energies share the decay data.

    Attributes:
        isotope: The scanned isotope.
        energy_mev: Neutron energies.
        value: Particles per MeV and fission, as [energy, bin].
        sigma: The error of `value`.
        ibd: IBD yield in 1e-43 cm²/fission, as [energy]. None for electrons.
        ibd_sigma: The error of `ibd`.
    """

    isotope: str
    energy_mev: Array
    value: Array
    sigma: Array
    ibd: Array | None
    ibd_sigma: Array | None


@dataclass(frozen=True)
class CompletedDecays:
    """The states whose decay data miss Q and were completed, by decreasing imbalance per fission.

    Attributes:
        nuclide: Names.
        tape: The source of each state's decay data.
        q_mev: The stated Q, averaged over the decay modes.
        accounted_mev: The energy per decay that the tape's mean energies imply, with the antineutrino's.
    """

    nuclide: Array
    tape: Array
    q_mev: Array
    accounted_mev: Array
