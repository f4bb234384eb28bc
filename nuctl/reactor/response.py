"""The detector response from neutrino energy to prompt energy, and its derivatives for the systematics."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from nuctl.arrays import Array
from nuctl.errors import InputError
from nuctl.formats.tables import Column, Quantity, read_matrix, read_table
from nuctl.reactor.experiment import Response
from nuctl.spectra import dayabay, ibd
from nuctl.spectra.columns import POINTS
from nuctl.spectra.folding import NODES_PER_STEP, STEP_MEV, Folding, build_quadrature

UNFOLDED_WIDTH_MEV = 0.25
MAX_UNFOLDED_MEV = 9.5
NONLINEARITY_COLUMNS = (
    replace(POINTS, aliases=(*POINTS.aliases, "true_e_mev", "e_true_mev")),
    Column(
        "ratio", Quantity(within=(0.5, 2)), ("f", "nonlinearity", "nl", "full_nl")
    ),  # visible over deposited energy
)
MIN_ROW_SUM = 0.05  # for the largest row sum of a response matrix
PIVOT_MEV = 3.0  # the non-linearity systematics vanish at this energy


def build_detector_folding(
    edges_mev: Array, response: Response | None, *, free_scale: bool = False
) -> Folding:
    """Build the nominal folding. With `free_scale`, a response matrix may have any normalization."""
    if response is None:
        return Folding.build_ideal(edges_mev)
    if free_scale:
        return DetectorResponse(edges_mev, response, free_scale).nominal
    return get_detector_response(edges_mev, response).nominal


def compute_neutrino_edges(edges_mev: Array, response: Response | None) -> Array | None:
    """Return the edges to unfold to: the shifted prompt edges, with narrow bins merged, unless configured."""
    if response is None:
        return None
    if response.neutrino_edges_mev:
        return np.array(response.neutrino_edges_mev)
    shifted_edges = (edges_mev + round(ibd.PROMPT_SHIFT_MEV, 1)).clip(1.8, MAX_UNFOLDED_MEV).round(9)
    edges = [shifted_edges[0]]
    for edge in shifted_edges:
        if edge - edges[-1] > UNFOLDED_WIDTH_MEV - 1e-6:
            edges.append(edge)
    return np.array([edges[0], *edges[1:-1], shifted_edges[-1]])


def get_detector_response(edges_mev: Array, response: Response) -> DetectorResponse:
    """Return the response, cached for design scans unless it depends on a file, which may have changed."""
    if response.matrix or response.nonlinearity_table:
        return DetectorResponse(np.array(edges_mev), response)
    return _build_cached_response(tuple(edges_mev), response)


@lru_cache(maxsize=4)
def _build_cached_response(edges_mev: tuple[float, ...], response: Response) -> DetectorResponse:
    return DetectorResponse(np.array(edges_mev), response)


@dataclass(frozen=True)
class DetectorResponse:
    """The response in the prompt bins `edges_mev`. Each slope is the derivative of the nominal folding."""

    edges_mev: Array
    settings: Response
    free_scale: bool = False

    @cached_property
    def nominal(self) -> Folding:
        response_matrix = self._compute_bin_probabilities(self.edges_mev[:, None])
        return Folding(self.edges_mev, *self._quadrature, response_matrix)

    @property
    def slopes(self) -> dict[str, Folding]:
        """The derivatives, by the name of their systematic."""
        nonlinearity = enumerate(self.nonlinearity_slopes, start=1)
        return {"energy scale": self.scale_slope, "resolution": self.resolution_slope} | {
            f"non-linearity {mode_number}": slope for mode_number, slope in nonlinearity
        }

    @cached_property
    def scale_slope(self) -> Folding:
        """The derivative with respect to the relative energy scale."""
        return self._compute_slope(self.edges_mev[:, None])

    @cached_property
    def resolution_slope(self) -> Folding:
        """The derivative with respect to the relative width of the response."""
        if self._matrix is None:
            peak_mev = self._compute_visible_energy(self._deposited_energy[0])
        else:
            peak_mev = self._matrix_peak_mev
        return self._compute_slope(self.edges_mev[:, None] - peak_mev)

    @cached_property
    def nonlinearity_slopes(self) -> list[Folding]:
        """One derivative per pull of Daya Bay's curve; otherwise for a tilt and a bend of unit size."""
        if self.has_dayabay_curve:
            deposited_mev = np.linspace(1.022, 12, 500)
            nominal_curve, *pulled_curves = dayabay.compute_nonlinearity_curves(deposited_mev)
            relative_shifts = [
                np.interp(self.edges_mev, nominal_curve * deposited_mev, curve / nominal_curve - 1)
                for curve in pulled_curves
            ]
        else:
            tilt = np.log(self.edges_mev.clip(1) / PIVOT_MEV)
            relative_shifts = [tilt, tilt**2]
        return [self._compute_slope((shift * self.edges_mev)[:, None]) for shift in relative_shifts]

    @property
    def has_dayabay_curve(self) -> bool:
        return self.settings.nonlinearity == "dayabay" and not self.settings.nonlinearity_table

    def _compute_slope(self, shift_mev: Array) -> Folding:
        """Differentiate for events at each edge moving up by `shift_mev`, by moving the edge down."""
        step, edges_mev = 2e-3, self.edges_mev[:, None]
        shifted_up = self._compute_bin_probabilities(edges_mev - step * shift_mev)
        shifted_down = self._compute_bin_probabilities(edges_mev + step * shift_mev)
        return replace(self.nominal, response_matrix=(shifted_up - shifted_down) / (2 * step))

    def _compute_bin_probabilities(self, edges_mev: Array) -> Array:
        """Return the probabilities [bin, node] for `edges_mev`, which is [edge, 1] or [edge, node]."""
        compute_cdf = self._compute_parametric_cdf if self._matrix is None else self._compute_tabulated_cdf
        return np.diff(compute_cdf(edges_mev), axis=0)

    def _compute_parametric_cdf(self, edges_mev: Array) -> Array:
        """Return the CDF [edge, node] of the prompt energy for a Gaussian resolution and wall losses."""
        mean_mev, recoil_spread_mev = self._deposited_energy
        cdf = self._compute_gaussian_cdf(edges_mev, mean_mev, recoil_spread_mev)
        if self.settings.wall_losses == "none":
            return cdf
        loss_matrix = dayabay.read_acrylic_loss_matrix()
        centres_mev = STEP_MEV * (np.arange(len(loss_matrix)) + 0.5)
        loss_indices = (mean_mev // STEP_MEV).astype(int)
        # The resolution systematic, whose edges depend on the node, applies only to events without loss.
        common_edges_mev = edges_mev if edges_mev.shape[1] == 1 else self.edges_mev[:, None]
        degraded_cdf = self._compute_gaussian_cdf(common_edges_mev, centres_mev, np.zeros(()))
        degraded_cdf = degraded_cdf @ np.triu(loss_matrix, 1)
        return cdf * np.diag(loss_matrix)[loss_indices] + degraded_cdf[:, loss_indices]

    def _compute_gaussian_cdf(self, edges_mev: Array, deposited_mev: Array, spread_mev: Array) -> Array:
        """Return the CDF at `edges_mev`, with `spread_mev` added in quadrature to the resolution."""
        from scipy.special import ndtr  # slow to import, and the default experiment has no response

        (a, b, c), visible_mev = self.settings.resolution, self._compute_visible_energy(deposited_mev)
        sigma_mev = np.sqrt((a * visible_mev) ** 2 + b**2 * visible_mev + c**2 + spread_mev**2)
        return ndtr((edges_mev - visible_mev) / sigma_mev.clip(min=STEP_MEV / NODES_PER_STEP))

    def _compute_visible_energy(self, deposited_mev: Array) -> Array:
        """Apply the configured non-linearity to `deposited_mev`."""
        if self.settings.nonlinearity_table:
            return deposited_mev * np.interp(deposited_mev, *self._custom_nonlinearity)
        if self.has_dayabay_curve:
            return deposited_mev * dayabay.compute_nonlinearity_curves(deposited_mev)[0]
        return deposited_mev

    def _compute_tabulated_cdf(self, edges_mev: Array) -> Array:
        """Return the CDF [edge, node] of the response matrix, interpolated linearly within its columns."""
        assert self._matrix is not None
        (low_mev, high_mev), column_count = self.settings.matrix_range_mev, self._matrix.shape[1]
        position = ((edges_mev - low_mev) / (high_mev - low_mev) * column_count).clip(0, column_count - 1e-9)
        # Neutrino energies outside the matrix index a row of zeros.
        padded = np.pad(self._matrix, ((1, 1), (0, 0)))
        rows, columns = self._matrix_row_indices, position.astype(int)
        return padded.cumsum(axis=1)[rows, columns] - (columns + 1 - position) * padded[rows, columns]

    @cached_property
    def _matrix_row_indices(self) -> Array:
        """The row of each node in the response matrix, padded with one row at each end."""
        assert self._matrix is not None
        row_edges_mev = np.linspace(*self.settings.matrix_range_mev, len(self._matrix) + 1)
        return np.searchsorted(row_edges_mev, self._quadrature[0])

    @property
    def _matrix_peak_mev(self) -> Array:
        """The most probable prompt energy at each node."""
        assert self._matrix is not None
        low_mev, high_mev = self.settings.matrix_range_mev
        peak_positions = (self._matrix.argmax(axis=1) + 0.5) / self._matrix.shape[1]
        return np.pad(low_mev + (high_mev - low_mev) * peak_positions, 1)[self._matrix_row_indices]

    @cached_property
    def _quadrature(self) -> tuple[Array, Array]:
        """The nodes and weights in neutrino energy."""
        return build_quadrature(np.asarray(compute_neutrino_edges(self.edges_mev, self.settings)))

    @cached_property
    def _deposited_energy(self) -> tuple[Array, Array]:
        """The mean and the standard deviation of the deposited energy at each node, in MeV."""
        return ibd.compute_deposited_energy_mev(self._quadrature[0])

    @cached_property
    def _custom_nonlinearity(self) -> tuple[Array, Array]:
        """The deposited energies and the ratios of `nonlinearity_table`."""
        assert self.settings.nonlinearity_table
        table = read_table(self.settings.nonlinearity_table, NONLINEARITY_COLUMNS)
        return table.parse_increasing("e_mev"), table.numbers("ratio")

    @cached_property
    def _matrix(self) -> Array | None:
        if not self.settings.matrix:
            return None
        return _read_response_matrix(self.settings.matrix, self.settings.matrix_range_mev, self.free_scale)


def _read_response_matrix(path: Path, range_mev: tuple[float, float], free_scale: bool) -> Array:
    """Read and validate a matrix [neutrino, prompt]. Rows may include an efficiency, so keep their sums."""
    matrix = read_matrix(path, Quantity(within=(0, np.inf)))
    if len(matrix) > 10 and abs(len(matrix) - matrix.shape[1]) == 1:
        shape = "{} × {}".format(*matrix.shape)
        raise InputError(f"{path}: is {shape}, so a row or a column is missing or holds labels")
    row_sums = matrix.sum(axis=1)
    row_positions, column_positions = ((np.arange(size) + 0.5) / size for size in matrix.shape)
    if row_sums @ row_positions <= matrix.sum(axis=0) @ column_positions:
        raise InputError(
            f"{path}: the mean prompt energy exceeds the mean neutrino energy; "
            "the rows must be neutrino energy, so transpose the matrix"
        )
    edges_mev = np.linspace(*range_mev, len(matrix) + 1)
    first_row = np.argmax(row_sums > 0)
    if first_row and edges_mev[first_row] > ibd.THRESHOLD_MEV + 0.25:
        inferred_high_mev = range_mev[0] + (1.8 - range_mev[0]) * len(matrix) / first_row
        raise InputError(
            f"{path}: has no response below {edges_mev[first_row]:.3g} MeV if it spans {range_mev[0]:g} to "
            f"{range_mev[1]:g} MeV, but IBD starts at 1.8; it seems to end at {inferred_high_mev:.3g} MeV, "
            "so set response.matrix_range_mev or `response_range_mev`"
        )
    central_sums = row_sums[(edges_mev[:-1] >= 3) & (edges_mev[1:] <= 8)]
    if central_sums.size and central_sums.max() > 10 * central_sums.min():
        raise InputError(
            f"{path}: the row sums from 3 to 8 MeV differ by more than a factor of 10, so the matrix is "
            "weighted by a spectrum; divide each row by its number of generated neutrinos"
        )
    if free_scale:
        return matrix / row_sums.max()
    if row_sums.max() > 1.001:
        raise InputError(
            f"{path}, row {row_sums.argmax() + 1}: sums to {row_sums.max():g}, but must sum to at most 1, "
            "because it holds the probabilities for one neutrino energy"
        )
    if row_sums.max() < MIN_ROW_SUM or abs(row_sums.sum() - 1) < 0.01:
        raise InputError(
            f"{path}: the matrix sums to {row_sums.sum():.3g} and the largest row sum is "
            f"{row_sums.max():.3g}, so it has no absolute scale; each row must sum to the detection "
            "probability at its neutrino energy"
        )
    return matrix
