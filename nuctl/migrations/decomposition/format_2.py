"""Migration of bands from format 2 to 3.0, whose smearing can mix the isotopes."""

from typing import Any

import numpy as np

from nuctl.formats.hdf5 import ArraySpec, FileReader, Format, Migration
from nuctl.migrations.decomposition import format_1

BANDS = Format(
    "bands",
    (2, 0),
    {"smearing": ArraySpec("isotope bin bin", "1", "One matrix for each isotope", optional=True)},
    migration=Migration(format_1.BANDS, format_1.upgrade_bands),
)


def upgrade_bands(file: FileReader) -> dict[str, Any]:
    """Return the smearing as one matrix for all isotopes."""
    if (blocks := file.get("smearing")) is None:
        return {}
    smearing = np.einsum("ibc,ij->ibjc", blocks, np.eye(len(blocks)))
    return {"smearing": smearing.reshape(blocks[..., 0].size, -1)}
