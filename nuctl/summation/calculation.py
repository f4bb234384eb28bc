"""The sum over the fission products, and its covariance."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from scipy import sparse

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.nuclear.decay_schemes import DecaySchemes
from nuctl.nuclear.nuclides import find_indices, format_state_name
from nuctl.nuclear.tapes import DEFAULT_LIBRARY
from nuctl.spectra.ibd import compute_cross_section
from nuctl.spectra.isotopes import get_reference_days
from nuctl.spectra.record import MAX_BINS, Spectra
from nuctl.spectra.summed import UNIT
from nuctl.summation.beta import PARTICLES
from nuctl.summation.branchings import Branchings
from nuctl.summation.chains import DecayChains, solve_chains
from nuctl.summation.emission import Emission, Emissions, build_emissions
from nuctl.summation.feeding import BetaFeeding, QBalance
from nuctl.summation.irradiation import Irradiation
from nuctl.summation.neutrons import compute_delayed_neutrons
from nuctl.summation.parts import (
    CompletedDecays,
    DecayHeat,
    NeutronEnergyScan,
    SummationTotals,
    TopContributors,
)
from nuctl.summation.pulse import iter_pulse_responses
from nuctl.summation.record import Summation
from nuctl.summation.uncertainty import (
    BRANCHINGS,
    SOURCES,
    YIELDS,
    SpectrumDeviations,
    compute_spectra_and_deviations,
)
from nuctl.summation.yields import IndependentYields

# Totals and the cross section are computed on this grid, independently of the requested bins.
FINE_BIN_MEV, MAX_EDGE_MEV = 0.05, 16.0
RANGE_EDGES_MEV = np.arange(11.0)
CONTRIBUTOR_COUNT = 8
HEAT_TIMES_S = np.logspace(-1, 9, 61)


class _OutputMap:
    """The linear map from the fine bins to the requested bins, the 1 MeV ranges and the IBD yield."""

    def __init__(self, edges_mev: Array) -> None:
        grid_mev = np.arange(0, MAX_EDGE_MEV + FINE_BIN_MEV / 2, FINE_BIN_MEV)
        self.fine_edges_mev = np.unique(np.append(grid_mev, edges_mev).round(9))
        centres_mev = (self.fine_edges_mev[1:] + self.fine_edges_mev[:-1]) / 2
        in_bin, in_range = (
            np.searchsorted(edges, centres_mev)[:, None] == np.arange(1, len(edges))
            for edges in (edges_mev, RANGE_EDGES_MEV)
        )
        self.cross_section = compute_cross_section(centres_mev)
        self.rebin_matrix = sparse.csr_array(in_bin / np.diff(edges_mev))
        self.matrix = sparse.hstack(
            [self.rebin_matrix, in_range, self.cross_section[:, None]], format="csr", dtype=float
        )
        self.bins, self.ranges = slice(len(edges_mev) - 1), slice(len(edges_mev) - 1, -1)


def compute_summation(
    yields_by_isotope: Mapping[str, IndependentYields],
    schemes: DecaySchemes,
    *,
    irradiation: Irradiation,
    edges_mev: Array,
    particle: str = "antineutrino",
    scan: tuple[str, Sequence[IndependentYields]] | None = None,
) -> Summation:
    """Sum the spectra of the isotope axis that the keys of `yields_by_isotope` form.

    `scan` is one isotope with its yields at several neutron energies.
    """
    validate_spectrum_options(particle, edges_mev)
    isotopes, yield_sets = tuple(yields_by_isotope), list(yields_by_isotope.values())
    chains = _solve_complete_chains(schemes, [*yield_sets, *(scan[1] if scan else ())])
    independent = np.array(
        [chains.build_selection_matrix(yields.states) @ yields.value for yields in yield_sets]
    )
    activity_matrix = chains.build_activity_matrix(irradiation)
    activity = np.maximum(independent @ activity_matrix.T, 0)  # [isotope, state]

    feeding, output_map = BetaFeeding(chains.decays), _OutputMap(edges_mev)
    fine_spectra, deviations = compute_spectra_and_deviations(feeding, particle, output_map.fine_edges_mev)
    deviations = [deviation._replace(rows=deviation.rows @ output_map.matrix) for deviation in deviations]
    per_decay = fine_spectra @ output_map.matrix  # [state, output]
    per_yield = activity_matrix.T @ per_decay  # [initial state, output]
    outputs = activity @ per_decay

    decayed_fraction = -np.expm1(-chains.rate_per_day * irradiation.total_days)
    decay_counts = independent @ chains.build_transfer_matrix(decayed_fraction).T
    branchings = Branchings.from_chains(chains)
    mode_factor = _compute_decay_mode_factor(branchings, decay_counts, activity, per_decay, per_yield)
    covariance, budget = _sum_covariances(
        [
            yields.compute_covariance_factor(_compute_response(chains, yields, per_yield))
            for yields in yield_sets
        ],
        [(BRANCHINGS, mode_factor), *_iterate_covariance_factors(deviations, activity)],
    )

    bins, has_ibd = output_map.bins, particle == "antineutrino"
    spectra = outputs[:, bins]
    spectra_covariance = covariance[:, bins, :, bins].reshape(spectra.size, -1)
    ibd_spectra = activity @ fine_spectra * output_map.cross_section @ output_map.rebin_matrix
    emissions = build_emissions(chains, feeding, branchings)
    delayed_neutrons, six_groups, eight_groups = compute_delayed_neutrons(
        chains, branchings, emissions, yields_by_isotope
    )

    def compute_total_sigma(emission: Emission) -> Array:
        response = activity_matrix.T @ emission.value[:, None]
        daughter_change = decay_counts.T[branchings.parents] * (branchings.daughter_change @ response)
        decay_factor = emission.compute_covariance_factor(branchings, activity.T, daughter_change)
        yield_sigma = [
            np.linalg.norm(yields.compute_covariance_factor(_compute_response(chains, yields, response)))
            for yields in yield_sets
        ]
        return np.linalg.norm([*decay_factor, yield_sigma], axis=0)

    reference_activity = [
        chains.build_activity_matrix(Irradiation.build_constant(days)) @ row
        for days, row in zip(get_reference_days(isotopes), independent, strict=True)
    ]
    return Summation(
        Spectra(edges_mev, spectra, spectra_covariance, unit=UNIT, isotopes=isotopes),
        budget=budget[..., bins],
        totals=SummationTotals(
            particles=activity @ feeding.beta_fraction,
            heat_mev=activity @ emissions.heat.value,
            heat_sigma_mev=compute_total_sigma(emissions.heat),
            beta_heat_mev=activity @ emissions.beta_heat.value,
            beta_heat_sigma_mev=compute_total_sigma(emissions.beta_heat),
            gamma_heat_mev=activity @ emissions.gamma_heat.value,
            gamma_heat_sigma_mev=compute_total_sigma(emissions.gamma_heat),
            delayed_neutrons=activity @ emissions.neutrons.value,
            delayed_neutron_sigma=compute_total_sigma(emissions.neutrons),
            neutron_energy_mev=np.array([yields.energy_mev for yields in yield_sets]),
            yield_sources=np.array([yields.name for yields in yield_sets]),
            ibd=outputs[:, -1] if has_ibd else None,
            ibd_covariance=covariance[:, -1, :, -1] if has_ibd else None,
            ibd_budget=budget[..., -1] if has_ibd else None,
            cross_section=ibd_spectra / spectra.clip(1e-300) if has_ibd else None,
            reference_ratio=np.maximum(reference_activity, 0) @ per_decay[:, bins] / spectra.clip(1e-100),
        ),
        top_contributors=_find_top_contributors(chains, activity, per_decay, deviations, output_map.ranges),
        decay_heat=_compute_decay_heat(chains, branchings, emissions, yield_sets),
        delayed_neutrons=delayed_neutrons,
        six_groups=six_groups,
        eight_groups=eight_groups,
        scan=_compute_scan(*scan, chains, per_yield, bins, has_ibd) if scan else None,
        completed_decays=_list_completed_decays(chains, feeding.balance, activity),
        settings={
            "particle": particle,
            "decay": schemes.name,
            "irradiation_days": str(irradiation.days.sum()),  # as text, because JSON has no infinity
            "cooling_days": irradiation.cooling_days,
        },
    )


def validate_spectrum_options(particle: str, edges_mev: Array) -> None:
    """Raise InputError if `particle` is unknown or `edges_mev` are not valid bin edges."""
    if particle not in PARTICLES:
        raise InputError(f"`particle` is {particle!r}, but must be {' or '.join(PARTICLES)}")
    if edges_mev.ndim != 1:
        raise InputError(f"`edges_mev` has shape {edges_mev.shape}, but must be one-dimensional")
    if not 1 < len(edges_mev) <= MAX_BINS + 1:
        raise InputError(f"the bin count is {max(edges_mev.size - 1, 0):,}, but must be 1 to {MAX_BINS}")
    if not ((np.diff(edges_mev) > 1e-6).all() and edges_mev[0] >= 0 and edges_mev[-1] <= MAX_EDGE_MEV):
        raise InputError(
            f"the bin edges run from {edges_mev[0]:g} to {edges_mev[-1]:g} MeV, but must be strictly "
            f"increasing and between 0 and {MAX_EDGE_MEV:g} MeV"
        )


def _solve_complete_chains(schemes: DecaySchemes, yield_sets: Sequence[IndependentYields]) -> DecayChains:
    """Solve the chains of all `yield_sets`. Raise InputError if a significant product has no decay data."""
    initial_states = np.unique(np.concatenate([yields.states for yields in yield_sets]))
    chains = solve_chains(schemes, initial_states)
    conversion = chains.graph.build_conversion(initial_states)
    for yields in yield_sets:
        independent = np.bincount(
            find_indices(yields.states, initial_states), yields.value, len(initial_states)
        )
        try:
            chains.graph.check_completeness(conversion, independent)
        except InputError as error:
            raise InputError(f"with the yields of {yields.name}, {error}") from error
    return chains


def _compute_response(chains: DecayChains, yields: IndependentYields, per_yield: Array) -> Array:
    """Return the outputs per unit yield of each of `yields.states`, as [state, output]."""
    return chains.build_selection_matrix(yields.states).T @ per_yield


def _sum_covariances(
    yield_factors: Sequence[Array], decay_factors: Sequence[tuple[str, Array]]
) -> tuple[Array, Array]:
    """Return the covariance [isotope, output, isotope, output] and the errors [source, isotope, output].

    Each factor F contributes F.T @ F. `yield_factors` has one [row, output] for each isotope, and
    `decay_factors` has pairs of a source and [row, isotope × output].
    """
    shape = len(yield_factors), yield_factors[0].shape[1]
    size, output_count = shape[0] * shape[1], shape[1]
    covariance, variance = np.zeros((size, size)), np.zeros((len(SOURCES), size))
    for isotope_index, factor in enumerate(yield_factors):
        block = slice(isotope_index * output_count, (isotope_index + 1) * output_count)
        covariance[block, block] = factor.T @ factor
    variance[SOURCES.index(YIELDS)] = np.diag(covariance)
    for source, factor in decay_factors:
        covariance += factor.T @ factor
        variance[SOURCES.index(source)] += np.einsum("rb,rb->b", factor, factor)
    return covariance.reshape(*shape, *shape), np.sqrt(variance).reshape(-1, *shape)


def _compute_decay_heat(
    chains: DecayChains, branchings: Branchings, emissions: Emissions, yield_sets: Sequence[IndependentYields]
) -> DecayHeat:
    """Return the total, beta and gamma heat after one fission, with their errors."""
    heats = emissions.heat, emissions.beta_heat, emissions.gamma_heat
    curves = [
        [array[:-1] for estimate in estimates for array in (estimate.value.clip(0), estimate.sigma)]
        for estimates in iter_pulse_responses(chains, branchings, yield_sets, heats, HEAT_TIMES_S)
    ]
    return DecayHeat(HEAT_TIMES_S, *np.swapaxes(curves, 0, 1))


def _iterate_covariance_factors(
    deviations: list[SpectrumDeviations], activity: Array
) -> Iterator[tuple[str, Array]]:
    """Yield the source and the covariance factor [row, isotope × output] of each of `deviations`."""
    for source, state_indices, rows, is_correlated in deviations:
        if is_correlated:
            yield source, (activity[:, state_indices] @ rows).reshape(1, -1)
        else:
            is_nonzero = rows.any(axis=1)
            factor = activity.T[state_indices[is_nonzero], :, None] * rows[is_nonzero, None]
            yield source, factor.reshape(-1, len(activity) * rows.shape[1])


def _compute_decay_mode_factor(
    branchings: Branchings, decay_counts: Array, activity: Array, per_decay: Array, per_yield: Array
) -> Array:
    """Return the covariance factor [row, isotope × output] of the neutron and isomer branchings."""
    parents = branchings.parents
    from_parent = per_decay[parents] * branchings.beta_change[:, None]
    from_daughters = branchings.daughter_change @ per_yield
    jacobian = (
        activity.T[parents, :, None] * from_parent[:, None]
        + decay_counts.T[parents, :, None] * from_daughters[:, None]
    )
    return branchings.covariance_factor @ jacobian.reshape(len(parents), len(activity) * per_decay.shape[1])


def _find_top_contributors(
    chains: DecayChains,
    activity: Array,
    per_decay: Array,
    deviations: list[SpectrumDeviations],
    ranges: slice,
) -> TopContributors:
    """Return the CONTRIBUTOR_COUNT states with the largest emission, for each isotope and energy range."""
    variance = np.zeros_like(per_decay[:, ranges])
    for deviation in deviations:
        np.add.at(variance, deviation.state_indices, deviation.rows[:, ranges] ** 2)
    emission, sigma = activity[:, None] * per_decay[:, ranges].T, activity[:, None] * np.sqrt(variance).T
    total = emission.sum(axis=-1, keepdims=True).clip(1e-300)
    order = np.argsort(-emission, axis=-1)[..., :CONTRIBUTOR_COUNT]
    names = np.array([format_state_name(state) for state in chains.index_by_state])
    fraction, fraction_sigma = (np.take_along_axis(array / total, order, -1) for array in (emission, sigma))
    return TopContributors(RANGE_EDGES_MEV, names[order], fraction, fraction_sigma)


def _list_completed_decays(chains: DecayChains, balance: QBalance, activity: Array) -> CompletedDecays | None:
    """Return the states that were completed to conserve Q, by decreasing energy imbalance per fission."""
    imbalance_mev = activity.sum(axis=0) * abs(balance.q_mev - balance.accounted_mev)
    order = np.argsort(-imbalance_mev, kind="stable")
    if not (order := order[balance.is_completed[order]]).size:
        return None
    states = chains.states[order].tolist()
    return CompletedDecays(
        nuclide=np.array([format_state_name(state) for state in states]),
        tape=np.array([chains.schemes.tape_names.get(state, DEFAULT_LIBRARY) for state in states]),
        q_mev=balance.q_mev[order],
        accounted_mev=balance.accounted_mev[order],
    )


def _compute_scan(
    isotope: str,
    yield_sets: Sequence[IndependentYields],
    chains: DecayChains,
    per_yield: Array,
    bins: slice,
    has_ibd: bool,
) -> NeutronEnergyScan:
    """Return the outputs of `isotope` for each of `yield_sets`, with the error of the yields only."""
    values, sigmas = [], []
    for yields in yield_sets:
        response = _compute_response(chains, yields, per_yield)
        values.append(yields.value @ response)
        sigmas.append(np.linalg.norm(yields.compute_covariance_factor(response), axis=0))
    value, sigma = np.array(values), np.array(sigmas)
    ibd, ibd_sigma = (value[:, -1], sigma[:, -1]) if has_ibd else (None, None)
    energy_mev = np.array([yields.energy_mev for yields in yield_sets])
    return NeutronEnergyScan(isotope, energy_mev, value[:, bins], sigma[:, bins], ibd, ibd_sigma)
