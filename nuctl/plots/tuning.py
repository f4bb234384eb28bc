"""The figure of pre-training."""

import numpy as np
from matplotlib.figure import Figure

from nuctl.arrays import Array
from nuctl.plots.style import create_figure, get_line_style

MAX_RATE_CURVES = 4


def draw_tuning(epochs: Array, rates: Array, ratios: Array, edges_mev: Array, final_epoch: int) -> Figure:
    """Draw the paper's Fig. 3: the learning rates, and the convergence of all trials.

    Args:
        epochs: The epoch of each checkpoint.
        rates: Learning rates divided by Adam's epsilon, [bin, checkpoint].
        ratios: Fitted over true spectra, [checkpoint, ...].
        edges_mev: The bin edges.
        final_epoch: The length of the schedule.
    """
    figure, (rate_axes, ratio_axes, error_axes) = create_figure(3, size=(6.4, 7.0), sharex=True)
    bin_indices = np.unique(np.linspace(0, len(rates) - 1, MAX_RATE_CURVES).astype(int))
    for series_index, bin_index in enumerate(bin_indices):
        label = f"{edges_mev[bin_index]:g} to {edges_mev[bin_index + 1]:g} MeV"
        rate_axes.plot(epochs, rates[bin_index], label=label, **get_line_style(series_index))
    rate_axes.set(ylabel="Learning rate / ε", ylim=(0, None))
    rate_axes.legend(frameon=False, ncols=2)

    ratios = ratios.reshape(len(epochs), -1)
    for percent, alpha in ((100, 0.15), (95, 0.25), (68, 0.4)):
        limits = np.percentile(100 * ratios, [50 - percent / 2, 50 + percent / 2], axis=1)
        ratio_axes.fill_between(
            epochs, *limits, color="black", alpha=alpha, linewidth=0, label=f"{percent}% of trials"
        )
    ratio_axes.set_ylabel("Fit / truth (%)")
    ratio_axes.legend(frameon=False)

    error_axes.loglog(epochs, 100 * abs(ratios - 1).max(axis=1), label="Worst trial", **get_line_style(0))
    error_axes.axvline(final_epoch, color="black", linestyle=":", label="End of the schedule")
    error_axes.set(xlabel="Epoch", ylabel="Distance from the truth (%)")
    error_axes.legend(frameon=False)
    return figure
