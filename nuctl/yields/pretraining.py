"""Pretraining the network on a physics model, which gives the prior."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import pandas as pd

from nuctl.arrays import Array, ensure_list
from nuctl.formats.display import TableDisplayMixin, Tables, format_dataframe_rows
from nuctl.formats.files import PathLike, validate_output_paths
from nuctl.migrations.yields.format_1 import read_frozen_model
from nuctl.migrations.yields.format_1_model import FrozenModel
from nuctl.migrations.yields.format_2 import PRIOR_TERM_WIDTHS
from nuctl.nuclear.libraries import read_library
from nuctl.nuclear.nuclides import find_target
from nuctl.options import expand_options
from nuctl.options.yields import YieldPretrainOptions
from nuctl.threads import limit_blas_threads
from nuctl.yields import storage
from nuctl.yields.evaluation import Evaluation
from nuctl.yields.inputs import Inputs, build_evaluation
from nuctl.yields.model.discrepancy import TERM_WIDTHS
from nuctl.yields.model.energies import add_outer_knots
from nuctl.yields.model.functions import CorrectedModel, tabulate_yields
from nuctl.yields.model.physics import build_builtin_model, compute_total_variation, read_models
from nuctl.yields.model.prior import PretrainedNetwork, pretrain_network
from nuctl.yields.results.posterior import Posterior
from nuctl.yields.results.prediction import YieldPrediction

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CALIBRATED_KEY = "calibrated"  # a setting; a prior of nuctl 0.2.0 lacks it, and predicts with that model


@dataclass(frozen=True, repr=False)
class YieldPrior(TableDisplayMixin):
    """A network trained on a physics model: the prior of `fit` and `validate`.

    Attributes:
        pretrained: The network, its weight distribution and its training table.
        settings: The target, preset, model names and seed.
        frozen_model: The model of a file in format 1.0, or None.
    """

    pretrained: PretrainedNetwork
    settings: dict[str, Any]
    frozen_model: FrozenModel | None = None

    @cached_property
    def predictive(self) -> Posterior:
        """The prior predictive distribution, with the isomeric ratios and decay data of JEFF-4.0."""
        is_calibrated = self.settings.get(CALIBRATED_KEY, False)
        evaluation = build_evaluation(self.pretrained, Inputs(), extend_model=is_calibrated)
        unweighted_sets = replace(evaluation.library_sets, weight=0 * evaluation.library_sets.weight)
        evaluation = replace(evaluation, library_sets=unweighted_sets)
        if self.frozen_model:
            return self._sample_frozen_model(self.frozen_model, evaluation)
        energy_mev = add_outer_knots(evaluation.knots_mev)
        prior_mean, term_widths = evaluation.prior_mean, TERM_WIDTHS
        if not is_calibrated:
            prior_mean.max_model_mev, term_widths = np.inf, PRIOR_TERM_WIDTHS
        function = CorrectedModel(
            self.pretrained, evaluation.states, prior_mean, energy_mev, term_widths=term_widths
        )
        sizes, widths = zip(*function.blocks.values(), strict=True)
        normals = np.random.default_rng(0).standard_normal((storage.MAX_STORED_DRAWS, sum(sizes)))
        draws = tabulate_yields(function, normals * np.repeat(widths, sizes), len(energy_mev))

        def compute_central_yields(_: Array) -> Array:
            return tabulate_yields(function, 0 * normals[:1], len(energy_mev))

        return Posterior(
            evaluation,
            energy_mev,
            draws,
            settings=self.settings,
            compute_central_yields=compute_central_yields,
        )

    def predict(self, energy_mev: Sequence[float] | Array | float = (), **options: Any) -> YieldPrediction:
        """Predict yields from the prior alone. The arguments are those of `Posterior.predict`."""
        return self.predictive.predict(energy_mev, **options)

    def to_dataframe(self) -> pd.DataFrame:
        """Return the total variation distance between network and physics model, in percent, by energy."""
        table = self.pretrained.table
        distance = compute_total_variation(self.pretrained.compute_yields(table.energy_mev), table.value)
        return pd.DataFrame({"energy (MeV)": table.energy_mev, "misplaced (%)": 100 * distance})

    def plot(self) -> "Figure":
        """Plot the prior's mass and charge yields with 95% bands."""
        return self.predictive.plot()

    def format_tables(self) -> Tables:
        """Format `to_dataframe()` for display."""
        return {"Distance of the prior from the model": format_dataframe_rows(self.to_dataframe())}

    def save(self, path: PathLike, *, force: bool = False) -> Path:
        """Write the prior to the HDF5 file `path`, and return the path. `force` allows overwriting."""
        validate_output_paths(path, force=force)
        arrays = storage.serialize_pretrained(self.pretrained)
        storage.PRIOR.write(Path(path), arrays, settings=self.settings, seed=self.settings.get("seed"))
        return Path(path)

    def _sample_frozen_model(self, frozen_model: FrozenModel, evaluation: Evaluation) -> Posterior:
        """Draw the prior predictive distribution of a format 1.0 file, with that format's model."""
        library = read_library(None, self.pretrained.target)
        model = frozen_model.add_prior_draws(library.energy_mev, library.states, library.independent)
        evaluation = replace(evaluation, knots_mev=model.arrays["knots_MeV"])
        zero_weights = 0 * model.arrays["weights"][:1]
        energy_mev = add_outer_knots(evaluation.knots_mev)
        return Posterior(
            evaluation,
            energy_mev,
            model.compute_draws(energy_mev),
            settings=self.settings,
            compute_central_yields=lambda requested_mev: model.compute_yields(zero_weights, requested_mev),
            compute_exact_draws=model.compute_draws,
        )


@expand_options
@limit_blas_threads
def pretrain(
    models: Sequence[PathLike | pd.DataFrame] | PathLike | pd.DataFrame = (),
    **options: Unpack[YieldPretrainOptions],
) -> YieldPrior:
    """Train the network on a physics model of independent yields.

    Args:
        models: GEF output, ENDF-6 yield files or tables. If empty, the built-in Wahl model is used.

    Returns:
        The prior for `fit` and `validate`.

    Raises:
        InputError: If an argument is invalid, or a model does not match `target`.
    """
    target, sources, seed = find_target(options["target"]), ensure_list(models), options["seed"]
    table = read_models(sources, target) if sources else build_builtin_model(target)
    pretrained = pretrain_network(table, preset=options["preset"], seed=seed)
    names = ["a DataFrame" if isinstance(source, pd.DataFrame) else str(source) for source in sources]
    settings = storage.get_model_settings(pretrained) | {"model": names, "seed": seed, CALIBRATED_KEY: True}
    return YieldPrior(pretrained, settings)


def read_prior(path: PathLike) -> YieldPrior:
    """Read a prior file of any released format."""
    with storage.PRIOR.open(Path(path)) as file:
        return YieldPrior(storage.read_pretrained(file), file.settings, read_frozen_model(file))
