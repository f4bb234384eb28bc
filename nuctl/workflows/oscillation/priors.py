"""The option `spectra` of an oscillation fit: from its source to the priors of the spectra."""

import json
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from nuctl.analyses.oscillation.result import OscillationResult
from nuctl.analyses.prediction import UnregularisedSpectra, project_spectra
from nuctl.decomposition.results.bands import Bands
from nuctl.errors import InputError
from nuctl.formats.hdf5 import read_header
from nuctl.reactor.data.dataset import Dataset
from nuctl.spectra.binned_model import BinnedFluxModel
from nuctl.spectra.flux_model import FluxModel
from nuctl.spectra.priors import SpectrumPriors, build_priors_from_spectra
from nuctl.workflows.analyses.provenance import is_hdf5_path
from nuctl.workflows.analyses.spectra_sources import SpectraSource, load_spectra
from nuctl.workflows.decomposition.inputs import drop_commands


def load_spectrum_priors(
    source: SpectraSource | OscillationResult, reference: BinnedFluxModel, datasets: Sequence[Dataset]
) -> SpectrumPriors:
    """Return `source` as priors in the bins of `reference`. It must not be a fit of one of `datasets`."""
    loaded = _load_source(source)
    for number, dataset in enumerate(datasets, 1):
        if not isinstance(loaded, FluxModel) and _is_fitted_dataset(dataset, loaded.settings):
            raise InputError(
                f"{dataset.path or f'dataset {number}'}: `spectra` was fitted to these data, so they would "
                "count twice; omit `spectra`, or give a fit of other data"
            )
    if not isinstance(loaded, OscillationResult):
        spectra = project_spectra(loaded, reference).spectra
    elif loaded.spectra and loaded.reference:
        spectra = project_spectra(UnregularisedSpectra(loaded.spectra, loaded.reference), reference).spectra
    else:
        raise InputError("`spectra` is an oscillation fit that only compares baselines, so it has no spectra")
    if not (has_errors := spectra.has_variance.all(axis=1)).all():
        isotope = spectra.isotopes[has_errors.argmin()]
        raise InputError(f"`spectra` has no errors for {isotope}; give it as priors.{isotope}.table instead")
    return build_priors_from_spectra(spectra, reference)


def _load_source(source: Any) -> OscillationResult | Bands | FluxModel:
    if is_hdf5_path(source) and read_header(Path(source)).kind == OscillationResult.FORMAT.kind:
        return OscillationResult.read(Path(source))
    return source if isinstance(source, OscillationResult) else load_spectra(source)


def _is_fitted_dataset(dataset: Dataset, fit_settings: Mapping[str, Any]) -> bool:
    """Return whether `fit_settings` record a dataset with the settings, seed and command of `dataset`."""

    def remove_output(command: Sequence[str]) -> list[str]:
        return list(takewhile("--output".__ne__, command))

    commands = list(map(remove_output, dataset.settings.get("commands", [])))
    if not commands or commands[-1] not in map(remove_output, fit_settings.get("commands", [])):
        return False
    recorded = [fit_settings.get("dataset"), *fit_settings.get("further_datasets", [])]
    settings = drop_commands(dataset.settings) | {"seed": dataset.seed}
    return json.loads(json.dumps(settings)) in json.loads(json.dumps(recorded))  # tuples become lists
