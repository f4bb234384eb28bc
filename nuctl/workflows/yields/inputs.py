"""The inputs of an evaluation: the prior from a physics model, and measurements from EXFOR."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import pandas as pd

from nuctl.errors import InputError
from nuctl.formats.archives import read_documents
from nuctl.formats.files import PathLike, validate_output_paths
from nuctl.formats.tables import write_dataframe
from nuctl.nuclear.measurements.exfor import compile_yields
from nuctl.nuclear.nuclides import find_target
from nuctl.options import expand_options, list_flags, select_options
from nuctl.options.yields import ExforImportOptions, YieldPretrainFileOptions, YieldPretrainOptions
from nuctl.workflows.common import build_command
from nuctl.yields import pretraining
from nuctl.yields.omissions import build_omission_table


@expand_options
def pretrain(output: PathLike, **options: Unpack[YieldPretrainFileOptions]) -> pd.DataFrame:
    """Train the network on a physics model, and write the prior.

    Args:
        output: The prior file to write.

    Returns:
        The distance of the prior from the physics model.
    """
    output, model_paths = Path(output), list(map(Path, options["models"]))
    validate_output_paths(output, force=options["force"])
    prior = pretraining.pretrain(model_paths, **select_options(YieldPretrainOptions, options))
    flags = list_flags(YieldPretrainFileOptions, {**options, "force": False})
    settings = prior.settings | {"commands": [build_command("yields", "pretrain", *flags, output=output)]}
    replace(prior, settings=settings).save(output, force=options["force"])
    return prior.to_dataframe()


@expand_options
def import_exfor(
    entries: Sequence[PathLike], csv: PathLike, **options: Unpack[ExforImportOptions]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Convert the fission yields of raw EXFOR entries to a table of measurements.

    Args:
        entries: EXFOR files, or archives of them.
        csv: The table to write.

    Returns:
        The table, and the number of omitted points by entry and reason.
    """
    entry_paths, target = list(map(Path, entries)), find_target(options["target"])
    validate_output_paths(csv, force=options["force"])
    compilations = [compile_yields(path, read_documents(path), target) for path in entry_paths]
    omitted = build_omission_table(sum((compilation.omitted for compilation in compilations), Counter()))
    if not any(len(compilation.rows) for compilation in compilations):
        reasons = "; ".join(omitted.reason.unique())
        raise InputError(f"{', '.join(map(str, entry_paths))}: no point is usable ({reasons})")
    rows = pd.concat([compilation.rows for compilation in compilations], ignore_index=True)
    write_dataframe(Path(csv), rows)
    return rows, omitted
