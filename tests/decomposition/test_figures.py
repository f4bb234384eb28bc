"""The figures of a fit, and the comparisons of a joint fit's datasets that they show."""

import shlex

import numpy as np
import pandas as pd
import pytest
from matplotlib.dates import num2date

import nuctl
from nuctl import api
from nuctl.plots.ratios import set_unclipped_limits
from nuctl.plots.style import create_figure, render_figure

TRUTH = {"scale": [0.92, 1, 1, 1], "bump": [0.12, 0, 0.10, 0]}
SAMPLING = {"samples": 40, "sample_days": 28}
POWER_REACTOR = nuctl.Experiment(
    name="Power", sampling=SAMPLING, binning={"bins": 12}, detectors=[{"protons": 1e30}], truth=TRUTH
)
RESEARCH_REACTOR = nuctl.Experiment(
    sampling=SAMPLING,
    binning={"low_mev": 1.2, "high_mev": 7.2, "bins": 15},
    response={},
    reactors=[{"fuel": "heu", "power_gw": 0.085}],
    detectors=[{"baselines_m": [8], "protons": 1e29}],
    backgrounds=[{"name": "flat", "events_per_day": [300]}],
    truth=TRUTH,
)
FIT_OPTIONS = {"method": "chi2", "toys": 32}
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    """A named dataset in memory, and the file of one without a name."""
    research_path = tmp_path_factory.mktemp("datasets") / "research.h5"
    return [
        nuctl.simulate(POWER_REACTOR, seed=2),
        nuctl.simulate(RESEARCH_REACTOR, seed=3).save(research_path),
    ]


@pytest.fixture(scope="module")
def joint_bands(datasets, tmp_path_factory):
    path = tmp_path_factory.mktemp("bands") / "bands.h5"
    return nuctl.load(nuctl.decompose(datasets, **FIT_OPTIONS).save(path))


def list_clipped_points(figure):
    """Return the markers, lines and error bars of `figure` that are outside their vertical axis."""
    clipped = []
    for panel in figure.axes:
        low, high = panel.get_ylim()
        curves = [line.get_ydata() for line in panel.lines]
        curves += [np.ravel(bars.get_segments())[1::2] for bars in panel.collections]
        clipped += [y for curve in curves for y in curve if y < low or y > high]
    return clipped


def test_separate_yields_match_fits_of_each_dataset_alone(datasets, joint_bands):
    separate = joint_bands.separate_yields
    sigma = np.sqrt(separate.covariance.diagonal(axis1=1, axis2=2))
    power = nuctl.decompose(datasets[0], **FIT_OPTIONS).yields
    assert (separate.value[0] - power.value) / power.sigma == pytest.approx(0, abs=0.15)
    assert sigma[0] == pytest.approx(power.sigma, rel=0.07)
    research = nuctl.decompose(datasets[1], **FIT_OPTIONS).yields["U235"]
    assert separate.value[1, 0] == pytest.approx(research.value, abs=0.2 * research.sigma)
    assert sigma[1, 0] == pytest.approx(research.sigma, rel=0.07)
    assert sigma[1, 2] > separate.value[1, 2]  # pure 235U does not measure 239Pu


def test_separate_yields_of_world_rates_match_generalised_least_squares(reference_data):
    directory = reference_data / "world/world_rates"
    rates = pd.read_csv(directory / "rates.csv")
    statistical, relative = (
        np.loadtxt(directory / name, delimiter=",") for name in ("cov_stat.csv", "cov_syst_relative.csv")
    )
    rows_by_name = {"Rates": slice(25), "Evolution": slice(25, None)}
    tables = [
        nuctl.import_table(
            rates[rows],
            covariances=[statistical[rows, rows]],
            relative_covariances=[relative[rows, rows]],
            experiment=nuctl.Experiment(name=name),
        )
        for name, rows in rows_by_name.items()
    ]
    bands = nuctl.decompose(tables, **FIT_OPTIONS)
    assert bands.agreement.names.tolist() == ["Rates", "Evolution"]
    fractions, model = rates[["f235", "f238", "f239", "f241"]].to_numpy(), np.array([6.69, 10.1, 4.4, 6.03])
    covariance = statistical + relative * np.outer(*[fractions @ bands.yields.value] * 2)
    prior_information = np.diag([0, 1, 0, 1] / (0.1 * model) ** 2)
    for index, rows in enumerate(rows_by_name.values()):
        weights = fractions[rows].T @ np.linalg.inv(covariance[rows, rows])
        expected_covariance = np.linalg.inv(weights @ fractions[rows] + prior_information)
        expected = expected_covariance @ (weights @ rates["yield"][rows] + prior_information @ model)
        separate = bands.separate_yields
        assert separate.value[index, ::2] == pytest.approx(expected[::2], abs=0.03)
        assert np.diag(separate.covariance[index])[::2] == pytest.approx(
            np.diag(expected_covariance)[::2], rel=0.05
        )
    assert bands.data_points.measured == pytest.approx(rates["yield"].to_numpy())


def test_data_points_are_counts_without_backgrounds_and_show_the_bump():
    noiseless = [nuctl.simulate(design, noiseless=True) for design in (POWER_REACTOR, RESEARCH_REACTOR)]
    points = nuctl.decompose(noiseless, **FIT_OPTIONS).data_points
    is_research = points.datasets == 1
    without_background = RESEARCH_REACTOR.model_copy(update={"backgrounds": ()})
    signal_counts = nuctl.simulate(without_background, noiseless=True).counts.sum(axis=(0, 1))
    assert points.measured[is_research] * 0.4 == pytest.approx(signal_counts, rel=2e-3)
    assert (points.error[is_research] * 0.4) ** 2 == pytest.approx(noiseless[1].counts.sum(axis=(0, 1)))
    assert points.fitted == pytest.approx(points.measured, rel=2e-3)
    ratio = (points.measured / points.model)[is_research]
    assert ratio[0] == pytest.approx(0.92, abs=0.005)
    # The bump of 12% is 0.5 MeV wide. A resolution of 0.18 MeV and the bin lower its peak to 11%.
    assert ratio.max() == pytest.approx(0.92 * 1.11, abs=0.005)
    assert points.low[is_research][ratio.argmax()] == pytest.approx(4.8)


def test_each_dataset_is_drawn_on_its_own_energy_axis_under_its_name(joint_bands):
    power_panel, research_panel, power_ratio, research_ratio = joint_bands.plot("data").axes
    assert [panel.get_title().splitlines()[0] for panel in (power_panel, research_panel)] == [
        "Power",
        "research",
    ]
    assert (power_ratio.get_xlabel(), power_ratio.get_xlim()) == ("Neutrino energy (MeV)", (2, 8))
    assert (research_ratio.get_xlabel(), research_ratio.get_xlim()) == ("Prompt energy (MeV)", (1.2, 7.2))
    legend_labels = [text.get_text() for text in joint_bands.plot("contours").legends[0].get_texts()]
    assert legend_labels == ["All datasets", "Power", "research", "Flux model", "Truth"]
    assert any(name.startswith("Power: ") for name in joint_bands.pull_names)


def test_contours_are_the_68_percent_ellipses(joint_bands):
    _, power_contours, *_ = joint_bands.plot("contours").axes[0].collections
    separate = joint_bands.separate_yields
    offsets = power_contours.get_paths()[0].vertices - separate.value[0, [0, 2]]
    delta_chi2 = np.vecdot(offsets @ np.linalg.inv(separate.covariance[0, :3:2, :3:2]), offsets)
    assert 1 - np.exp(-delta_chi2 / 2) == pytest.approx(0.6827, abs=1e-3)


def test_import_sets_the_name_and_records_a_command_that_reproduces_it(nuctl, tmp_path):
    (tmp_path / "rates.csv").write_text("f235,f238,f239,f241,yield\n.6,.08,.27,.05,6\n.5,.08,.35,.07,5.8\n")
    (tmp_path / "covariance.csv").write_text("0.01,0\n0,0.01\n")
    path = tmp_path / "dataset.h5"
    nuctl("import", "rates.csv", "--covariance", "covariance.csv", "--set", "name=Daya Bay", cwd=tmp_path)
    (command,) = api.info(path).commands
    path.unlink()
    nuctl(*shlex.split(command)[1:], cwd=tmp_path)
    assert api.load(path).settings["experiment"]["name"] == "Daya Bay"


def test_datasets_with_equal_names_stay_distinct():
    twins = [nuctl.simulate(POWER_REACTOR, seed=seed) for seed in (1, 2)]
    bands = nuctl.decompose(twins, **FIT_OPTIONS)
    assert bands.agreement.names.tolist() == ["Power (dataset 1)", "Power (dataset 2)"]
    assert len(set(bands.pull_names)) == len(bands.pull_names)


@pytest.mark.parametrize("figure_name", ["spectra", "data", "budget", "residuals"])
def test_figures_of_noisy_tails_clip_no_point(figure_name, noisy_bands):
    assert noisy_bands.spectra.value.min() < 0
    assert list_clipped_points(noisy_bands.plot(figure_name)) == []


@pytest.fixture(scope="module")
def noisy_bands():
    experiment = nuctl.Experiment(
        sampling=SAMPLING, binning={"high_mev": 9, "bins": 14}, detectors=[{"protons": 3e27}]
    )
    return nuctl.decompose([nuctl.simulate(experiment, seed=seed) for seed in (1, 2)], **FIT_OPTIONS)


def test_outliers_leave_most_of_the_axis_to_the_central_points():
    _, panel = create_figure()
    ratios = np.array([-40, 0.95, 1.05, 0.95, 300])
    set_unclipped_limits(panel, ratios, is_central=abs(ratios) < 2)
    to_axes_fraction = panel.transData + panel.transAxes.inverted()
    heights = to_axes_fraction.transform(np.column_stack([ratios, ratios]))[:, 1]
    assert 0 < heights.min() < heights.max() < 1
    assert heights[2] - heights[1] > 0.5


def test_residuals_of_a_dated_dataset_have_dates(datasets):
    undated = datasets[0]
    history = undated.data.history
    start, end = (pd.Timestamp("2019-03-01") + pd.to_timedelta(days, "D") for days in history.days.T)
    fractions = dict(zip(("f235", "f238", "f239", "f241"), history.fission_fractions[:, 0].T, strict=True))
    table = pd.DataFrame({"start": start, "end": end, "power_gw": history.power_gw[:, 0]} | fractions)
    dated = nuctl.import_counts(
        POWER_REACTOR.model_copy(update={"truth": nuctl.Experiment().truth}), table, undated.counts
    )
    figure = nuctl.decompose([dated, datasets[1]], **FIT_OPTIONS).plot("residuals")
    dated_panel, undated_panel = (subfigure.axes[0] for subfigure in figure.subfigs)
    assert (dated_panel.get_xlabel(), undated_panel.get_xlabel()) == ("Date (UTC)", "Day")
    assert num2date(dated_panel.lines[0].get_xdata(orig=False)[0]).isoformat()[:10] == "2019-03-15"
    assert "2020" in [label.get_text() for label in dated_panel.get_xticklabels()]


def test_fit_of_one_fuel_shows_only_the_total():
    fuel = {"f235": [0.56] * 3, "f238": [0.08] * 3, "f239": [0.3] * 3, "f241": [0.06] * 3}
    table = pd.DataFrame(fuel | {"e_low_mev": [2, 4, 6], "e_high_mev": [4, 6, 8], "yield": [2.6, 2.4, 0.7]})
    bands = nuctl.decompose(nuctl.import_table(table, covariances=[1e-3 * np.eye(3)]), **FIT_OPTIONS)
    figures = bands.build_figures()
    assert list(figures) == ["spectra", "residuals"]
    spectrum_panel, ratio_panel = figures["spectra"].axes
    assert spectrum_panel.lines[0].get_ydata() == pytest.approx(bands.total.value)
    assert ratio_panel.get_ylabel() == "Total / flux model"


def test_frozen_labels_stay_where_they_were_drawn():
    """The PDF is rendered after the PNG, with the labels frozen. A second PNG must equal the first."""
    figure, (top_panel, bottom_panel) = create_figure(2)
    figure.colorbar(top_panel.imshow([[1e6, 2e6]]), label="Counts")
    top_panel.set_title("Title", fontsize="small")
    bottom_panel.set(xlabel="Energy", ylabel="Yield", title="Title", ylim=(0, 1e-7))
    assert render_figure(figure, ["png"]) == render_figure(figure, ["png"])
