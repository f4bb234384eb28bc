"""Known spectra as the input of an analysis."""

from pathlib import Path

from nuctl.decomposition.results.bands import Bands
from nuctl.formats.hdf5 import read_header
from nuctl.spectra.flux_models import FluxModel, resolve_flux_model
from nuctl.spectra.record import Spectra
from nuctl.workflows.analyses.provenance import is_hdf5_path
from nuctl.workflows.common import is_path
from nuctl.workflows.decomposition.aggregation import load_bands

SpectraSource = Bands | Spectra | FluxModel | str | Path


def load_spectra(source: SpectraSource) -> Bands | FluxModel:
    """Return the bands that `source` is or names, or else the flux model."""
    if is_path(source):
        path = Path(source)
        if path.is_dir() or (is_hdf5_path(path) and read_header(path).kind == "bands"):
            source = load_bands(path)
    if not isinstance(source, Bands):
        return resolve_flux_model(source)
    source.validate_total()
    return source
