"""Migration of hypothesis tests from format 1, whose toys have no weights, to 2.0."""

from typing import Any

import numpy as np

from nuctl.formats.hdf5 import ArraySpec, FileReader, Format

HYPOTHESES = Format(
    "hypotheses",
    (1, 0),
    {
        "toys": ArraySpec("hypothesis", "1", "Converged toys under the hypothesis"),
        "worse": ArraySpec("hypothesis", "1", "Toys at or above the observed Δχ²"),
        "above": ArraySpec("hypothesis level", "1", "Toys at or above each level"),
    },
)
HYPOTHESIS_SHARD = Format(
    "hypothesis shard", (1, 0), {"delta_chi2": ArraySpec("toy hypothesis", "1", "Δχ²", finite=False)}
)


def upgrade_hypotheses(file: FileReader) -> dict[str, Any]:
    """Return the probabilities that follow from the numbers of toys."""
    toy_counts, exceedance_counts = file["toys"], file["worse"]
    file.validate_values("toys", toy_counts, toy_counts > 0, "positive")
    fractions = (exceedance_counts / toy_counts).clip(0, 1)
    return {
        "p_value": (exceedance_counts + 1) / (toy_counts + 1),
        "p_error": np.sqrt(fractions * (1 - fractions) / toy_counts),
        "p_is_bound": exceedance_counts == 0,
        "tail_probability": file["above"] / toy_counts[:, None],
    }


def upgrade_hypothesis_shard(file: FileReader) -> dict[str, Any]:
    """Return a weight of 1 for every toy."""
    return {"log_weight": np.zeros([file.axis_lengths[axis] for axis in ("toy", "hypothesis")], np.float32)}
