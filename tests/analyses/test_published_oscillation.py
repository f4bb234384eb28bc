"""Oscillation fits of JUNO's and PROSPECT's releases and of the world's rates, through the commands."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize

import nuctl as library
from nuctl.spectra.flux_models import get_named_model
from nuctl.spectra.folding import Folding

pytestmark = pytest.mark.slow


def format_axis(name, values):
    return f"--scan={name}={','.join(map(str, values))}"


def test_juno_matches_the_published_values_and_map(nuctl, reference_data, checkout, tmp_path):
    dayabay, juno = reference_data / "reactor/dayabay2025", reference_data / "oscillation/juno2025"
    nuctl(
        "import",
        f"--spectra={dayabay}/prompt_spectra.csv",
        f"--covariance={dayabay}/prompt_cov_u235_pu239_total.csv",
        f"--response={dayabay}/response_matrix.csv",
        "--fuel=0.564,0.076,0.304,0.056",
        cwd=tmp_path,
    )
    nuctl("decompose", "dataset.h5", "--method=chi2", "--cores=1", "-o", "run", cwd=tmp_path)
    nuctl("aggregate", "run", "--no-figures", "-o", "flux.h5", cwd=tmp_path)
    settings_path = checkout / "examples/juno2025.toml"
    nuctl("import", "--release", settings_path, "--directory", juno, "-o", "juno.h5", cwd=tmp_path)
    assert library.load(tmp_path / "juno.h5").counts.sum() == 2379
    official = pd.read_csv(juno / "fig4_JUNO_DeltaChi2_59.1days.csv", comment="#").to_numpy()
    dm2_21, sin2_theta12, official_map = np.moveaxis(official.reshape(100, 100, 3)[22:83:4, 22:75:4], -1, 0)
    is_inside = official_map < 6.18
    assert is_inside[1:-1, 1:-1].sum() == is_inside.sum() > 90  # the grid encloses the 2σ contour
    axes = format_axis("dm2_21_ev2", 1e-5 * dm2_21[:, 0]), format_axis("sin2_theta12", sin2_theta12[0])
    process = nuctl(
        "oscillate", "juno.h5", "--spectra=flux.h5", *axes, "--no-figures", "--json", cwd=tmp_path
    )

    result = json.loads(process.stdout)
    angle, splitting = (result["parameters"][name] for name in ("sin2_theta12", "dm2_21_ev2"))
    assert angle["value"] == pytest.approx(0.3092, abs=0.003)
    assert splitting["value"] == pytest.approx(7.50e-5, abs=0.04e-5)
    assert (angle["sigma"], splitting["sigma"]) == pytest.approx((0.0087, 0.12e-5), rel=0.1)
    differences = (result["scan"]["delta_chi2"] - official_map)[is_inside]
    assert np.sqrt(np.mean(differences**2)) < 0.7


def test_prospect_matches_the_published_best_fit(nuctl, reference_data, checkout, tmp_path):
    directory = reference_data / "oscillation/prospect2020"
    nuctl(
        "import", "--release", checkout / "examples/prospect2020.toml", "--directory", directory, cwd=tmp_path
    )
    axes = "--scan=dm2_41_ev2=0.1:19.9526:47:log", "--scan=sin2_2theta14=0.00501187:1:47:log"
    result = json.loads(
        nuctl("oscillate", "dataset.h5", *axes, "--no-figures", "--json", cwd=tmp_path).stdout
    )
    assert result["null_chi2"] == pytest.approx(123.0, abs=0.4)
    assert result["scan"]["best"] == pytest.approx({"sin2_2theta14": 0.11, "dm2_41_ev2": 1.78}, abs=0.005)
    grid_chi2 = result["chi2"] + np.min(result["scan"]["delta_chi2"])
    assert result["null_chi2"] - grid_chi2 == pytest.approx(4.0, abs=0.2)
    region = result["region"]
    assert region["null_p_value"] == pytest.approx(0.455, abs=0.02)
    assert np.sum(region["toy_count"]) + region["null_toy_count"] < 500 * 47**2 / 4
    # The limits of a separate fit of the release. Both have a few per cent of noise from their toys.
    limits = np.array(region["limits"]["sin2_2theta14"]["upper"])[[14, 20, 25, 27, 30, 34, 40]].tolist()
    assert limits == pytest.approx([0.446, 0.082, 0.212, 0.054, 0.086, 0.234, 0.341], rel=0.1)


class DirectRateFit:
    """Generalized least squares of the world's rates in vacuum. nuctl supplies only the flux model."""

    def __init__(self, directory, model_name):
        table = pd.read_csv(directory / "rates.csv")
        self.yields, self.fractions = table["yield"].to_numpy(), table.filter(regex=r"f2\d\d").to_numpy()
        self.absolute, self.relative = (
            np.loadtxt(directory / f"cov_{name}.csv", delimiter=",") for name in ("stat", "syst_relative")
        )
        model = get_named_model(model_name or "huber-mueller")
        spectra = model.compute_binned_spectra(Folding.build_ideal(np.array([1.8, 12])))
        self.prior_mean = 10.2 * spectra.value[:, 0]
        # Every prior from a model has an independent error of 0.1% in each bin.
        self.prior_precision = np.linalg.inv(
            10.2**2 * spectra.covariance + np.diag(1e-3 * self.prior_mean) ** 2
        )
        if model_name is None:  # 235U and 239Pu are free, and the others have 10%
            self.prior_precision = np.diag([0, 1, 0, 1] / (0.1 * self.prior_mean) ** 2)
        # The mean of sin²(1.267 Δm² L / E) over each isotope's spectrum is a function of Δm² L.
        inverse_energy = np.linspace(1 / 12, 1 / 1.8, 4000)
        weights = model(1 / inverse_energy) / inverse_energy**2
        self.products = np.append(0, np.geomspace(1e-3, 2000, 3000))  # eV² m; beyond, the mean is 1/2
        self.mean_sin2 = weights @ np.sin(1.26693 * np.outer(inverse_energy, self.products)) ** 2
        self.mean_sin2 /= weights.sum(axis=1, keepdims=True)
        self.baselines_m = table["baseline_m"].to_numpy()
        self.active_survival = (
            1 - 0.0851 * self.compute_mean_sin2(2.518e-3) - 0.814 * self.compute_mean_sin2(7.53e-5)
        )

    def compute_mean_sin2(self, dm2_ev2):
        """Return the mean as [row, isotope]."""
        return np.transpose(
            [np.interp(dm2_ev2 * self.baselines_m, self.products, row, right=0.5) for row in self.mean_sin2]
        )

    def build_design(self, sin2_2theta14, dm2_41_ev2):
        sin2_theta14 = (1 - np.sqrt(1 - sin2_2theta14)) / 2
        # The first, second and third states have 68%, 30% and 2% of the active part of the electron flavour.
        sterile = sum(
            weight * self.compute_mean_sin2(abs(dm2_41_ev2 - mass_ev2))
            for weight, mass_ev2 in ((0.678, 0), (0.300, 7.53e-5), (0.022, 2.541e-3))
        )
        survival = 1 - (1 - sin2_theta14) ** 2 * (1 - self.active_survival) - sin2_2theta14 * sterile
        return self.fractions * survival / self.active_survival

    def fit_yields(self, theta, scale):
        """Return χ² and the expected rows, with the relative covariance scaled by the rows `scale`."""
        design, precision = (
            self.build_design(*theta),
            np.linalg.inv(self.absolute + self.relative * np.outer(scale, scale)),
        )
        residuals = self.yields - design @ self.prior_mean
        gradient = design.T @ precision @ residuals
        step = np.linalg.solve(design.T @ precision @ design + self.prior_precision, gradient)
        return residuals @ precision @ residuals - gradient @ step, design @ (self.prior_mean + step)

    def compute_chi2(self, theta, scale):
        return self.fit_yields(theta, scale)[0]

    def find_minimum(self):
        """Return χ² at the global minimum and without a sterile state, with the covariance of the former."""
        scale = self.fit_yields((0, 1), self.yields)[1]
        grid = [(angle, dm2) for angle in (0.03, 0.12, 0.4, 1) for dm2 in np.geomspace(2e-4, 20, 300)]
        theta = min(grid, key=lambda theta: self.compute_chi2(theta, scale))
        for _ in range(3):
            scale = self.fit_yields(theta, scale)[1]
            theta = minimize(self.compute_chi2, theta, (scale,), "Nelder-Mead", bounds=[(0, 1), (0, 20)]).x
        return self.compute_chi2(theta, scale), self.compute_chi2((0, 1), scale)


@pytest.mark.parametrize("model_name", ["huber-mueller", "kurchatov", None])
def test_world_rates_match_a_direct_least_squares_fit(nuctl, reference_data, tmp_path, model_name):
    directory = reference_data / "world/world_rates"
    covariances = (
        f"--covariance={directory}/cov_stat.csv",
        f"--relative-covariance={directory}/cov_syst_relative.csv",
    )
    nuctl("import", directory / "rates.csv", *covariances, cwd=tmp_path)
    flags = [
        "--free=sin2_2theta14",
        "--free=dm2_41_ev2",
        *([f"--spectra={model_name}"] if model_name else []),
    ]
    result = json.loads(nuctl("oscillate", "dataset.h5", *flags, "--json", cwd=tmp_path).stdout)
    chi2, null_chi2 = DirectRateFit(directory, model_name).find_minimum()
    assert result["null_chi2"] - result["chi2"] == pytest.approx(null_chi2 - chi2, abs=0.05)
    # Under Huber-Mueller, two minima within 0.01 scale the relative covariance slightly differently.
    assert result["chi2"] == pytest.approx(chi2, abs=0.2 if model_name == "huber-mueller" else 0.05)
