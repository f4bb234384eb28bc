"""Writing the spectra that are derived from bands."""

from pathlib import Path
from typing import Unpack

from nuctl.decomposition.analysis import Analysis
from nuctl.decomposition.results.bands import Bands
from nuctl.formats.files import PathLike, validate_output_paths
from nuctl.formats.tables import write_table
from nuctl.options import expand_options, select_options
from nuctl.workflows.decomposition import steps
from nuctl.workflows.options import AnalyseFileOptions, AnalyseOptions


@expand_options
def analyse(bands: Bands | PathLike, **options: Unpack[AnalyseFileOptions]) -> Analysis:
    """Call `nuctl.analyse`, and write the derived spectra, with their ratios to the flux models, to `csv`.

    Args:
        bands: `Bands`, their file, or a run directory.

    Returns:
        The same as `nuctl.analyse`.
    """
    csv_path, covariance_path = options["csv"], options["covariance"]
    validate_output_paths(csv_path, covariance_path, force=options["force"])
    analysis = steps.analyse(bands, **select_options(AnalyseOptions, options))
    if csv_path:
        analysis.save(csv_path, force=True)
    if covariance_path:
        write_table(Path(covariance_path), None, analysis.get("prediction", analysis["total"]).covariance)
    return analysis
