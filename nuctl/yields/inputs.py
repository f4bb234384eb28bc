"""Building an `Evaluation` from the user's files and DataFrames."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field

from nuctl.arrays import Array, ensure_list
from nuctl.errors import InputError
from nuctl.formats.archives import read_documents
from nuctl.formats.exfor import is_exfor
from nuctl.formats.settings import Settings
from nuctl.nuclear.decay_graph import read_decay_graph
from nuctl.nuclear.libraries import MAX_COARSE_ENERGY_COUNT, YieldLibrary, read_library
from nuctl.nuclear.measurements.exfor import compile_yields
from nuctl.nuclear.measurements.table import (
    ANY_STATE,
    MAX_MEASUREMENTS,
    convert_compiled_rows,
    read_measured_table,
)
from nuctl.nuclear.neutron_multiplicity import extrapolate_prompt_multiplicity, read_neutron_multiplicities
from nuctl.nuclear.neutron_spectra import FAST, FISSION
from nuctl.nuclear.nuclides import Target, find_indices, get_ground_state, get_mass_number
from nuctl.options import select_options
from nuctl.options.yields import YieldDataOptions
from nuctl.yields.evaluation import Evaluation, TernaryYields
from nuctl.yields.inference.points import (
    EVALUATED,
    QUANTITY_COLUMNS,
    RATIO_DEFAULTS,
    build_evaluated_points,
    list_factors,
    relabel_ground_states,
)
from nuctl.yields.model.energies import KNOTS_MEV, compute_knot_weights, select_knots
from nuctl.yields.model.groups import build_sum_matrix
from nuctl.yields.model.multi_chance import MAX_EXTENDED_MEV, get_extension_start
from nuctl.yields.model.prior import PretrainedNetwork
from nuctl.yields.model.prior_mean import LibrarySets
from nuctl.yields.omissions import build_omission_table, get_omission_reasons
from nuctl.yields.ratios import resolve_reference_targets

ENERGY_MARGIN_MEV = 1.0  # data are used up to this far outside the physics model's energy range
MAX_LIBRARY_COUNT = 4
MAX_REACTOR_ENERGY_MEV = 3.0  # a spectrum with a higher nominal energy comes from an accelerator
NEUTRON_ENTRY = "neutrons"  # the `entry` of the evaluated neutron multiplicities
# Thousands of measured yields also imply a prompt multiplicity, which their correlated errors bias. This
# weight makes the evaluated multiplicity dominate.
PROMPT_MULTIPLICITY_WEIGHT = 4
# Mass yields that no measurement constrains are distorted by multiplicities of full weight. So these weights
# have a factor, which is linear in the number of measurements.
MULTIPLICITY_FACTOR_BY_COUNT = {0: 0.25, 3000: 1.0}
LIBRARY_PROMPT_SIGMA = 0.2  # of the prompt multiplicity that the yields of a library imply
CONSTRAINED_KINDS = ("cumulative", "chain")  # suffixes of the kinds that `constraint` weights
POINT_COLUMNS = [
    "entry",
    "beam",
    *QUANTITY_COLUMNS,
    "energy_MeV",
    "spectrum",
    "yield",
    "uncertainty",
    "weight",
    *RATIO_DEFAULTS,
]


class Inputs(Settings):
    """The data files of an evaluation, and their weights.

    Attributes:
        evaluated: Up to four ENDF-6 yield libraries. The default is JEFF-4.0.
        measured: Tables of measured yields, or raw EXFOR entries.
        decay: Decay data, as ENDF-6 tapes or a table of branches. The default is JEFF-4.0.
        neutrons: A table of neutrons per fission. The default is built in or from systematics.
        constraint: The weight of measured cumulative and chain yields, 0 to 100: λ of the paper's Eq. 2.
        weights: Weights from 0 to 100, by entry, by library file name, or for "neutrons".
    """

    evaluated: Sequence[Path] = Field(default=(), max_length=MAX_LIBRARY_COUNT)
    measured: Sequence[Path] = ()
    decay: Path | None = None
    neutrons: Path | None = None
    constraint: float = Field(default=1.0, ge=0, le=100)
    weights: Mapping[str, Annotated[float, Field(ge=0, le=100)]] = {}

    @property
    def options(self) -> dict[str, Any]:
        """The fields as command-line options, by flag name."""
        files = {name: getattr(self, name) for name in ("evaluated", "measured", "decay", "neutrons")}
        weights = [f"{name}={weight}" for name, weight in self.weights.items()]
        return files | {"lambda": self.constraint, "weight": weights}


def parse_data_arguments(prior: Any, options: YieldDataOptions) -> tuple[Evaluation, Inputs]:
    """Build an evaluation from `prior` and the data `options`, which may contain DataFrames."""
    if not isinstance(pretrained := getattr(prior, "pretrained", None), PretrainedNetwork):
        raise InputError(
            f"the prior is a {type(prior).__name__}, but must be a YieldPrior from pretrain or nuctl.load"
        )
    fields: dict[str, Any] = dict(select_options(YieldDataOptions, options))
    measured_sources = ensure_list(fields["measured"])
    measured_frames = [source for source in measured_sources if isinstance(source, pd.DataFrame)]
    fields["measured"] = [source for source in measured_sources if not isinstance(source, pd.DataFrame)]
    fields["evaluated"] = ensure_list(fields["evaluated"])
    neutron_frame = fields.pop("neutrons") if isinstance(fields["neutrons"], pd.DataFrame) else None
    inputs = Inputs(**fields)
    return build_evaluation(pretrained, inputs, measured_frames, neutron_frame), inputs


def build_evaluation(
    pretrained: PretrainedNetwork,
    inputs: Inputs,
    measured_frames: Sequence[pd.DataFrame] = (),
    neutron_frame: pd.DataFrame | None = None,
    *,
    extend_model: bool = True,
) -> Evaluation:
    """Read `inputs` and the DataFrames, omit unusable rows and assign the point weights.

    With `extend_model`, multi-chance fission extends the default preset's energies to MAX_EXTENDED_MEV.
    """
    target, model_mev, is_paper = pretrained.target, pretrained.table.energy_mev, pretrained.preset == "paper"
    range_mev = model_mev[0] - ENERGY_MARGIN_MEV, model_mev[-1] + ENERGY_MARGIN_MEV
    if extend_model and not is_paper and get_extension_start(model_mev) < MAX_EXTENDED_MEV:
        model_mev = np.append(model_mev, MAX_EXTENDED_MEV)
        range_mev = range_mev[0], max(range_mev[1], MAX_EXTENDED_MEV)
    libraries = _read_libraries(inputs.evaluated, target)
    measured_tables, omitted_counts = _read_measurements([*inputs.measured, *measured_frames], target)
    listed_states = libraries[0].states[libraries[0].independent.any(axis=0)]
    states = np.union1d(target.grid, listed_states[np.isin(get_ground_state(listed_states), target.grid)])
    library_sets = _build_library_sets(libraries, states, inputs.weights, range_mev)
    decay = read_decay_graph(inputs.decay)
    conversion = decay.build_conversion(states)
    decay.check_completeness(conversion, library_sets.value.max(axis=0))

    evaluated_tables = []
    for library in libraries:
        rows = library_sets.name == library.name
        has_fractions = None if is_paper else library_sets.is_above_reference[rows]
        table = build_evaluated_points(
            library, target, library_sets.spectrum[rows], has_fractions=has_fractions
        )
        evaluated_tables.append(
            table.assign(flags="", target=target.name, reference_target="", reference_beam="")
        )
    points = pd.concat([*evaluated_tables, *measured_tables], ignore_index=True)
    points = resolve_reference_targets(points, target, decay)
    if unknown_names := set(inputs.weights) - {*points.entry, NEUTRON_ENTRY}:
        raise InputError(
            f"a weight is given for '{min(unknown_names)}', but no entry or library has that name"
        )
    reasons = get_omission_reasons(points, target, conversion, range_mev, allow_ratios=not is_paper)
    is_omitted = reasons != ""
    omitted_counts.update(zip(points.entry[is_omitted], reasons[is_omitted], strict=True))
    points = relabel_ground_states(points[~is_omitted], conversion, target)
    if (measured_count := (points.beam != EVALUATED).sum()) > MAX_MEASUREMENTS:
        raise InputError(f"{measured_count:,} measured points exceed the limit of {MAX_MEASUREMENTS:,}")
    if not _compute_point_weights(points, library_sets, inputs).any():
        raise InputError(
            f"no data with a positive weight lie in the prior's energy range, {model_mev[0]:g} to "
            f"{model_mev[-1]:g} MeV"
        )

    energy_mev = np.concatenate([model_mev, list_factors(points).energy_MeV])
    knots_mev = select_knots(energy_mev.min(), energy_mev.max())
    neutron_source = inputs.neutrons if neutron_frame is None else neutron_frame
    if is_paper and (neutron_source is not None or NEUTRON_ENTRY in inputs.weights):
        raise InputError(
            'the likelihood of `preset="paper"` has no neutron multiplicities; omit `neutrons` and '
            "their weight"
        )
    if inputs.constraint not in (0, 1) and not points.kind.str.endswith(CONSTRAINED_KINDS).any():
        raise InputError(
            "`constraint` is the weight of measured cumulative and chain yields, but `measured` has none"
        )
    if not is_paper:
        multiplicities = _build_multiplicity_points(neutron_source, target, knots_mev, states, library_sets)
        is_unmodelled = (multiplicities.kind == "delayed_neutrons") & ~conversion.delayed_neutrons.any()
        omitted_counts += Counter(
            {(NEUTRON_ENTRY, "the decay data have no delayed neutrons"): is_unmodelled.sum()}
        )
        points = pd.concat([points, multiplicities[~is_unmodelled]])
    points = points.assign(weight=_compute_point_weights(points, library_sets, inputs))
    return Evaluation(
        pretrained=pretrained,
        knots_mev=knots_mev,
        states=states,
        library_sets=library_sets,
        decay=decay,
        points=points[POINT_COLUMNS].reset_index(drop=True),
        omitted=build_omission_table(omitted_counts),
        ternary=_select_ternary_yields(libraries, target),
        material=libraries[0].material,
        target_state=libraries[0].target_state,
    )


def _read_libraries(paths: Sequence[Path], target: Target) -> list[YieldLibrary]:
    """Read the libraries at `paths`, or JEFF-4.0 if `paths` is empty. Their names must be unique."""
    libraries = [_downsample_library(read_library(path, target)) for path in paths]
    for name, count in Counter(library.name for library in libraries).items():
        if count > 1:
            raise InputError(
                f"{count} `evaluated` files have the same name, '{name}'; give each library once"
            )
    for library in libraries[1:]:
        if (isomer := library.target_state[1]) != (first_isomer := libraries[0].target_state[1]):
            raise InputError(
                f"{library.name}: has LISO = {isomer} for {target.name}, but {libraries[0].name} has "
                f"LISO = {first_isomer}; give libraries of one state of the target"
            )
    return libraries or [read_library(None, target)]


def _downsample_library(library: YieldLibrary) -> YieldLibrary:
    """Keep only the set nearest to each knot if `library` has over MAX_COARSE_ENERGY_COUNT energies."""
    if len(library.energy_mev) <= MAX_COARSE_ENERGY_COUNT:
        return library
    indices = np.unique(abs(library.energy_mev - KNOTS_MEV[:, None]).argmin(axis=1))
    fields = "energy_mev", "independent", "independent_uncertainty", "cumulative", "cumulative_uncertainty"
    return replace(library, **{field: getattr(library, field)[indices] for field in fields})


def _build_library_sets(
    libraries: Sequence[YieldLibrary],
    states: Array,
    weights: Mapping[str, float],
    range_mev: tuple[float, float],
) -> LibrarySets:
    """Map the libraries onto `states`, and concatenate their sets. Sets outside `range_mev` get weight 0."""
    library_fields = []
    for library in libraries:
        # An isomer that is not in `states` is added to its ground state.
        mapped_states = np.where(
            np.isin(library.states, states), library.states, get_ground_state(library.states)
        )
        state_indices, energy_mev = find_indices(mapped_states, states), library.energy_mev
        is_on_grid = state_indices >= 0
        projection = build_sum_matrix(state_indices[is_on_grid], len(states)).T
        # Libraries rest on the same measurements, so their default weights sum to 1.
        weight = weights.get(library.name, 1 / len(libraries))
        library_fields.append(
            (
                np.full(len(energy_mev), library.name),
                energy_mev,
                np.where(library.is_fast_set, FAST, ""),
                weight * ((range_mev[0] <= energy_mev) & (energy_mev <= range_mev[1])),
                library.independent[:, is_on_grid] @ projection,
                np.sqrt(library.independent_uncertainty[:, is_on_grid] ** 2 @ projection),
            )
        )
    return LibrarySets(*map(np.concatenate, zip(*library_fields, strict=True)))


def _read_measurements(
    sources: Sequence[Path | pd.DataFrame], target: Target
) -> tuple[list[pd.DataFrame], Counter[tuple[str, str]]]:
    """Read EXFOR files and tables. Return the non-empty tables, and omitted-row counts by (entry, reason)."""
    tables, omitted_counts = [], Counter[tuple[str, str]]()
    for source in sources:
        documents = read_documents(source) if isinstance(source, Path) else []
        if any(is_exfor(document.text) for document in documents):
            compilation = compile_yields(source, documents, target)
            tables.append(convert_compiled_rows(compilation.rows))
            omitted_counts += compilation.omitted
        else:
            tables.append(read_measured_table(source, target))
    return [
        table.assign(
            **{f"{prefix}spectrum": _get_spectrum_names(table, prefix) for prefix in ("", "reference_")}
        )
        for table in tables
        if len(table)
    ], omitted_counts


def _get_spectrum_names(measurements: pd.DataFrame, prefix: str) -> Array:
    """Return the name of the built-in spectrum that each measurement is averaged over, or ''."""
    beam, energy_mev, modifier = (measurements[prefix + name] for name in ("beam", "energy_MeV", "modifier"))
    is_reactor = (beam == "spectrum") & (energy_mev < MAX_REACTOR_ENERGY_MEV)
    is_fission_spectrum = modifier.str.contains("FIS", na=False)
    return np.where(is_reactor, np.where(is_fission_spectrum, FISSION, FAST), "")


def _build_multiplicity_points(
    source: Any, target: Target, knots_mev: Array, states: Array, sets: LibrarySets
) -> pd.DataFrame:
    """Build neutron multiplicity points at the knots.

    Without `source` or built-in values, extrapolate the prompt multiplicity that the reference set implies.
    Above the energies of a table, extrapolate its last value.
    """
    rows = read_neutron_multiplicities(source, target, knots_mev)
    if rows.empty and source is None:
        reference = np.flatnonzero(sets.is_reference)[:1]
        knot_weights = compute_knot_weights(
            sets.energy_mev[reference], sets.spectrum[reference], target, KNOTS_MEV
        )
        mean_mass = np.average(get_mass_number(states), weights=sets.value[reference[0]])
        multiplicity, reference_mev = target.mass + 1 - 2 * mean_mass, (knot_weights @ KNOTS_MEV)[0]
        rows = extrapolate_prompt_multiplicity(multiplicity, LIBRARY_PROMPT_SIGMA, reference_mev, knots_mev)
    elif len(prompt := rows[rows.kind == "prompt_neutrons"]):
        value, sigma, last_mev = prompt[["yield", "uncertainty", "energy_MeV"]].to_numpy()[-1]
        extension = extrapolate_prompt_multiplicity(value, sigma, last_mev, knots_mev[knots_mev > last_mev])
        rows = pd.concat([rows, extension], ignore_index=True)
    return rows.assign(
        entry=NEUTRON_ENTRY, beam=EVALUATED, Z=0, A=0, isomer=ANY_STATE, spectrum="", **RATIO_DEFAULTS
    )


def _compute_point_weights(points: pd.DataFrame, sets: LibrarySets, inputs: Inputs) -> Array:
    """Multiply each point's entry weight by the prompt-multiplicity weight or by `inputs.constraint`."""
    weight_by_entry = sets.library_weights | dict(inputs.weights)
    weights = points.entry.map(weight_by_entry).astype(float).fillna(1).to_numpy()
    measured_count = np.count_nonzero(weights[points.beam != EVALUATED])
    counts, factors = zip(*MULTIPLICITY_FACTOR_BY_COUNT.items(), strict=True)
    factor = np.interp(measured_count, counts, factors)
    weights = weights * np.where(points.kind.str.endswith("neutrons"), factor, 1)
    weights = weights * np.where(points.kind == "prompt_neutrons", PROMPT_MULTIPLICITY_WEIGHT, 1)
    return weights * np.where(points.kind.str.endswith(CONSTRAINED_KINDS), inputs.constraint, 1)


def _select_ternary_yields(libraries: Sequence[YieldLibrary], target: Target) -> TernaryYields:
    """Return the ternary yields of the first library that has any, else of JEFF-4.0; they may be empty."""
    ternary = next((library.ternary for library in libraries if library.ternary), None)
    try:
        ternary = ternary or read_library(None, target).ternary
    except InputError:  # JEFF-4.0 lacks some targets
        ternary = None
    if not ternary:
        return TernaryYields(np.empty(0, int), np.zeros(1), np.empty((2, 1, 0)), np.empty((2, 1, 0)))
    yields = np.array([ternary.independent, ternary.cumulative])
    uncertainty = np.array([ternary.independent_uncertainty, ternary.cumulative_uncertainty])
    return TernaryYields(ternary.states, ternary.energy_mev, yields, uncertainty)
