"""Assignment of samples to groups. A sum of Poisson counts is Poisson, so a group is fitted like a sample."""

import heapq
from typing import Literal

import numpy as np

from nuctl.arrays import Array
from nuctl.reactor.exposure import Exposure
from nuctl.reactor.transfer import Transfer
from nuctl.spectra.isotopes import MAIN_ISOTOPES, MEASURED_ISOTOPE_INDICES, PU239

GroupBy = Literal["time", "f239", "fuel"]

# These constants affect only the grouping. The first two are rough relative prior widths of the yields.
MEASURED_PRIOR_WIDTH, CONSTRAINED_PRIOR_WIDTH = 1.0, 0.1
# The weight of each source's fraction of the counts, which matters only to fitted systematics.
SOURCE_FEATURE_WEIGHT = 5e-4


def compute_effective_fractions(transfer: Transfer, exposure: Exposure) -> tuple[Array, Array]:
    """Return the flux-weighted fission fractions [detector, isotope, sample] and their weights."""
    weighted_fissions = np.einsum(
        "dr,drit->dit", _compute_acceptance(transfer), exposure.get_fissions(transfer)
    )
    weights = weighted_fissions.sum(axis=1)
    return weighted_fissions / np.where(weights > 0, weights, 1)[:, None], weights


def assign_groups(transfer: Transfer, exposure: Exposure, group_by: GroupBy, group_count: int) -> Array:
    """Return the group indices [detector, sample]. They are independent of the counts, so add no bias."""
    detector_count, sample_count = exposure.live_days.shape
    if group_by == "time":
        return np.tile(assign_time_groups(sample_count, group_count), (detector_count, 1))
    fractions, weights = compute_effective_fractions(transfer, exposure)
    if group_by == "f239":
        return np.array(
            [
                _assign_quantile_groups(f239, detector_weights, group_count)
                for f239, detector_weights in zip(fractions[:, PU239], weights, strict=True)
            ]
        )
    # The distance between samples is the difference of their counts within the posterior of the yields.
    information = np.einsum("dit,djt,dt->ij", fractions, fractions, weights, optimize=True)
    prior_widths = np.full(len(transfer.isotopes), CONSTRAINED_PRIOR_WIDTH)
    prior_widths[MEASURED_ISOTOPE_INDICES] = MEASURED_PRIOR_WIDTH
    posterior_factor = np.linalg.cholesky(np.linalg.inv(information + np.diag(prior_widths**-2.0)))
    non_fission, groups_by_detector = slice(transfer.fission_channel_count, None), []
    for detector, acceptance in enumerate(_compute_acceptance(transfer)):
        reactor_counts = acceptance[:, None] * exposure.get_fissions(transfer)[detector].sum(axis=1)
        non_fission_counts = (
            transfer.nominal[detector, :, non_fission].sum(axis=0) @ exposure.columns[detector, non_fission]
        )
        counts_by_source = np.vstack([reactor_counts, non_fission_counts])
        total_counts = counts_by_source.sum(axis=0)
        source_features = (
            SOURCE_FEATURE_WEIGHT * counts_by_source / np.where(total_counts > 0, total_counts, 1)
        )
        features = np.vstack([posterior_factor.T @ fractions[detector], source_features])
        groups_by_detector.append(_cluster_by_bisection(features, total_counts, group_count))
    return np.array(groups_by_detector)


def assign_time_groups(sample_count: int, group_count: int) -> Array:
    """Return the group indices [sample] of at most `group_count` groups of consecutive samples."""
    return np.arange(sample_count) * min(group_count, sample_count) // sample_count


def _compute_acceptance(transfer: Transfer) -> Array:
    """Return the counts per unit of fissions for a flat unit spectrum, as [detector, reactor]."""
    return transfer.fission_transfer.sum(axis=1)[..., : len(MAIN_ISOTOPES)].mean(axis=-1)


def _assign_quantile_groups(values: Array, weights: Array, group_count: int) -> Array:
    """Return group indices that split the sorted `values` into groups of equal weight."""
    order = np.argsort(values, kind="stable")
    cumulative_weights = np.empty_like(weights)
    cumulative_weights[order] = weights[order].cumsum() - weights[order] / 2
    return (group_count * cumulative_weights / (weights.sum() or 1)).astype(int).clip(max=group_count - 1)


def _cluster_by_bisection(features: Array, weights: Array, group_count: int) -> Array:
    """Return up to `group_count` clusters of the samples, as group indices, for `features` [feature, sample].

    Each step splits the cluster with the largest weighted variance in one feature at that feature's mean.
    """

    def build_heap_entry(members: Array) -> tuple[float, int, Array, Array]:
        """Return the negated variance (0 if indivisible), a tie-breaker, `members`, and the split mask."""
        member_weights, member_features = weights[members], features[:, members]
        offsets = member_features - (member_features @ member_weights / (member_weights.sum() or 1))[:, None]
        variances = offsets**2 @ member_weights
        is_above_mean = offsets[variances.argmax()] > 1e-12
        is_divisible = 0 < is_above_mean.sum() < len(is_above_mean)
        return -variances.max() * is_divisible, members[0], members, is_above_mean

    heap = [build_heap_entry(np.arange(len(weights)))]
    while len(heap) < group_count and heap[0][0] < 0:
        *_, members, is_above_mean = heapq.heappop(heap)
        heapq.heappush(heap, build_heap_entry(members[is_above_mean]))
        heapq.heappush(heap, build_heap_entry(members[~is_above_mean]))
    group_indices = np.empty(len(weights), dtype=int)
    for group_index, (*_, members, _) in enumerate(sorted(heap, key=lambda entry: entry[1])):
        group_indices[members] = group_index
    return group_indices
