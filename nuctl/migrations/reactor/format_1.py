"""Migration from format 1.0 to 2.0 of datasets, and of the arrays that runs and bands also contain.

The keys, defaults and formulas are those of nuctl 0.2.0. Do not change them.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nuctl.arrays import Array
from nuctl.formats.hdf5 import ArraySpec, FileReader, Format
from nuctl.migrations.reactor.format_1_flux import build_quadrature, compute_yield_shapes

FRACTIONS_FAMILY, ENERGY_FAMILY = "fission fractions", "energy per fission"


class _MigratedEffect(NamedTuple):
    name: str
    scope: str
    source: str
    family: str
    slope: Array  # [detector, bin, channel]


def build_entries(**axes: str) -> dict[str, ArraySpec]:
    """Build ArraySpecs from keywords. '__' in a keyword becomes '/', and a trailing '?' means optional."""
    return {
        name.replace("__", "/"): ArraySpec(
            axis_names.rstrip("?"),
            "text" if name.endswith(("names", "sources")) else "",
            "",
            axis_names.endswith("?"),
        )
        for name, axis_names in axes.items()
    }


REFERENCE_ENTRIES = build_entries(
    reference__edges_mev="edge",
    reference__spectra="isotope bin",
    reference__correlated_error="isotope bin",
    reference__covariance="isotope bin bin",
    reference__neutrino_edges_mev="neutrino_edge?",
    reference__neutrino_spectra="isotope neutrino_bin?",
    reference__response="isotope bin neutrino_bin?",
)
SETUP_ENTRIES = REFERENCE_ENTRIES | build_entries(
    apparatus__transfer="detector bin reactor isotope",
    apparatus__steady="detector bin",
    apparatus__pull_names="pull",
    apparatus__pull_sources="pull",
    apparatus__transfer_slopes="pull detector bin reactor isotope",
    apparatus__steady_slopes="pull detector bin",
    apparatus__heat_slopes="pull reactor isotope",
    priors__shape_covariance="isotope bin bin",
    priors__rate_error="isotope bin",
    truth__pulls="pull?",
)
AXIS_LIMITS = {"sample": 200_000, "bin": 600, "reactor": 32, "detector": 32, "isotope": 4, "pull": 2000}
DATASET = Format(
    "dataset",
    (1, 0),
    SETUP_ENTRIES | build_entries(fission_fractions="sample reactor isotope", yields="sample?"),
    AXIS_LIMITS,
)


def upgrade_dataset(file: FileReader) -> dict[str, Any]:
    """Return the format 2.0 arrays of a dataset of counts or of yields."""
    arrays, sample_count = upgrade_setup(file), file.axis_lengths["sample"]
    if "yields" in file:
        return arrays | {"bins": np.zeros(sample_count, int), "free_scale": False}
    return {
        **arrays,
        **upgrade_transfer(file, add_time_dependent=True),
        "steady_rates": np.ones((sample_count, file.axis_lengths["detector"], 1)),
        "time_shapes": np.zeros((sample_count, 0)),
    }


def upgrade_setup(file: FileReader) -> dict[str, Any]:
    """Return the `reference/`, `priors/` and `truth/` arrays that changed in format 2.0."""
    rate_error = file["priors/rate_error"]
    blocks = file["priors/shape_covariance"] + rate_error[:, :, None] * rate_error[:, None]
    names = file["apparatus/pull_names"] if "truth/pulls" in file else None
    return upgrade_reference(file) | {
        "priors/covariance": build_block_diagonal(blocks),
        "truth/pull_names": names,
    }


def upgrade_reference(file: FileReader) -> dict[str, Any]:
    """Rebuild the `reference/` arrays on quadrature nodes, from the binned response and flux model of 1.0."""
    is_prompt = "reference/response" in file
    prefix = "reference/neutrino_" if is_prompt else "reference/"
    edges_mev = file[f"{prefix}edges_mev"]
    energy_mev, weights_mev = build_quadrature(edges_mev)
    # The quadrature is split at the edges, so each node lies in one bin or outside all of them.
    bin_index = np.searchsorted(edges_mev, energy_mev) - 1
    bin_fractions = (np.arange(len(edges_mev) - 1)[:, None] == bin_index).astype(float)
    shapes = compute_yield_shapes(energy_mev)
    scales = file[f"{prefix}spectra"] / ((shapes * weights_mev) @ bin_fractions.T / np.diff(edges_mev))
    if is_prompt:
        width_ratios = np.diff(file["reference/edges_mev"])[:, None] / np.diff(edges_mev)
        bin_fractions = (file["reference/response"][0] * width_ratios).clip(min=0) @ bin_fractions
    correlated_error = file["reference/correlated_error"].ravel()
    return {
        "reference/covariance": build_block_diagonal(file["reference/covariance"])
        + np.outer(correlated_error, correlated_error),
        "reference/energy_mev": energy_mev,
        "reference/weights_mev": weights_mev,
        "reference/shares": bin_fractions,
        "reference/curves": shapes * scales[:, bin_index.clip(0, len(edges_mev) - 2)],
    }


def upgrade_transfer(file: FileReader, *, add_time_dependent: bool) -> dict[str, Any]:
    """Build the `transfer/` arrays. All non-fission sources become one channel, with live time as exposure.

    `add_time_dependent` adds the time-dependent systematics, with their default sizes in 0.2.0.
    """
    nominal = _join_channels(file["apparatus/transfer"], file["apparatus/steady"])
    fission_transfer = _join_channels(file["apparatus/transfer"], 0 * file["apparatus/steady"])
    effects = list(_convert_pulls(file, fission_transfer))
    if add_time_dependent:
        effects += _build_time_dependent_effects(file, fission_transfer, effects)
    effects = [effect for effect in effects if effect.slope.any()]
    names, scopes, sources, families = np.array([effect[:4] for effect in effects], str).reshape(-1, 4).T
    return {
        "transfer/nominal": nominal,
        "transfer/reactors": file.axis_lengths["reactor"],
        "transfer/names": names,
        "transfer/scopes": scopes,
        "transfer/sources": sources,
        "transfer/families": families,
        "transfer/slopes": np.array([effect.slope for effect in effects]).reshape(-1, *nominal.shape),
        "transfer/burnup_days": 75.0,
        "transfer/drift_days": 365.0,
    }


def build_block_diagonal(blocks: Array) -> Array:
    """Return the block-diagonal matrix [isotope × bin, isotope × bin] of `blocks` [isotope, bin, bin]."""
    return np.einsum("ibc,ij->ibjc", blocks, np.eye(4)).reshape(4 * blocks.shape[1], -1)


def _convert_pulls(file: FileReader, fission_transfer: Array) -> Iterator[_MigratedEffect]:
    """Yield an effect for each constant pull of format 1.0, and for each family of fuel pulls."""
    names, sources = file["apparatus/pull_names"].tolist(), file["apparatus/pull_sources"].tolist()
    slopes = _join_channels(file["apparatus/transfer_slopes"], file["apparatus/steady_slopes"])
    for name, source, power_slope, slope in zip(
        names, sources, file["apparatus/heat_slopes"], slopes, strict=True
    ):
        systematic, _, scope = name.partition(", ")
        if not power_slope.any():
            yield _MigratedEffect(systematic, scope, source, "constant", slope)
        # The first pull of each of these two families gives the size of all four.
        elif systematic == "fission fractions 1":
            slope = _scale_by_reactor(fission_transfer, power_slope[:, 0])
            yield _MigratedEffect(FRACTIONS_FAMILY, scope, source, FRACTIONS_FAMILY, slope)
        elif name == "energy per fission, U235":
            slope = _scale_by_reactor(fission_transfer, power_slope[:, 0])
            yield _MigratedEffect(ENERGY_FAMILY, "", source, ENERGY_FAMILY, slope)


def _build_time_dependent_effects(
    file: FileReader, fission_transfer: Array, constant_effects: list[_MigratedEffect]
) -> list[_MigratedEffect]:
    """Return the burn-up, cycle and drift effects, each uncorrelated between reactors or detectors."""
    experiment, effects = file.settings.get("experiment", {}), []
    reactors, detectors = (
        [item["name"] for item in experiment.get(section, [])] for section in ("reactors", "detectors")
    )
    for name, size, family in (
        ("fractions with burn-up", 0.02, "burn-up"),
        ("fractions by cycle", 0.01, "cycle"),
    ):
        for reactor, sizes in zip(reactors, size * np.eye(len(reactors)), strict=True):
            effects.append(
                _MigratedEffect(name, reactor, "reactor", family, _scale_by_reactor(fission_transfer, sizes))
            )

    scale_slope = np.zeros_like(fission_transfer)  # for a relative change of the energy scale of 1
    for effect in constant_effects:
        if effect.name == "energy scale":
            size = experiment["systematics"]["energy_scale"]["uncorrelated" if effect.scope else "correlated"]
            scale_slope = np.where(effect.slope != 0, effect.slope / size, scale_slope)
    for name, slope in (("efficiency drift", fission_transfer), ("energy scale drift", scale_slope)):
        for detector, sizes in zip(detectors, 0.001 * np.eye(len(detectors)), strict=True):
            effects.append(_MigratedEffect(name, detector, "detector", "drift", slope * sizes[:, None, None]))
    return effects


def _scale_by_reactor(transfer: Array, sizes: Array) -> Array:
    """Multiply each reactor's fission channels by its element of `sizes`, and zero the last channel."""
    return transfer * np.append(sizes.repeat(4), 0)


def _join_channels(fission: Array, steady: Array) -> Array:
    """Flatten the last axes [reactor, isotope] of `fission` into channels, and append `steady`."""
    fission_channels = fission.reshape(*steady.shape, 4 * fission.shape[-2])
    return np.concatenate([fission_channels, steady[..., None]], axis=-1)
