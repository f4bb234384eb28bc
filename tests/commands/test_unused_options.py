"""An option or a setting that would have no effect is rejected, and one that is in effect is accepted."""

import shlex
import shutil
from dataclasses import replace

import pytest

from nuctl import Cluster, InputError, api, decompose, simulate
from nuctl.decomposition.network.tuning import Tuning

EXPERIMENT = "sampling = { samples = 20, sample_days = 35 }\nbinning.bins = 3\n"
FIT = "--method chi2 --toys 2 --cores 1 -o new"


@pytest.fixture(scope="module")
def directory(tmp_path_factory, checkout):
    directory = tmp_path_factory.mktemp("options")
    (directory / "e.toml").write_text(EXPERIMENT)
    (directory / "other.toml").write_text(EXPERIMENT + "systematics.efficiency.correlated = 0.08\n")
    (directory / "joint.toml").write_text(EXPERIMENT + "joint.shared = ['protons']\n")
    (directory / "evolution.csv").write_text(
        "f235,f238,f239,f241,yield\n0.6,0.08,0.27,0.05,5.9\n0.5,0.08,0.35,0.07,5.7\n"
    )
    (directory / "covariance.csv").write_text("0.01,0\n0,0.01\n")
    api.simulate(directory / "e.toml", directory / "dataset.h5")
    released_directory = checkout / "tests/formats/released/2.0"
    for name in ("yields/prior.h5", "yields/posterior.h5", "prompt/tuning.h5"):
        shutil.copy(released_directory / name, directory)
    shutil.copytree(released_directory / "analyses/hypotheses-toys", directory / "done-toys")
    return directory


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            f"decompose {FIT} --set binning.bins=12",
            "dataset.h5 has the value 3; it belongs to `nuctl simulate`",
        ),
        (f"decompose {FIT} --set binning.bins=24", "binning.bins has no effect"),  # the default
        (f"decompose {FIT} -c other.toml", "other.toml: systematics.efficiency.correlated has no effect"),
        (f"decompose {FIT} -c e.toml -c other.toml", "--config is given more than once"),
        (f"decompose {FIT} --shared protons", "--shared has no effect here: it needs the data of several"),
        (f"decompose {FIT} -c joint.toml", "joint.toml: joint.shared has no effect"),
        (f"decompose {FIT} --preset paper --set priors.U238.rate_uncertainty=0.2", "has no rate priors"),
        (f"decompose {FIT} --tuning missing.h5", "missing.h5: no such file"),
        (f"decompose {FIT} --tuning tuning.h5", "--tuning is the schedule of the network"),
        (f"run {FIT} -c joint.toml", "joint.shared has no effect here: it belongs to `nuctl decompose`"),
        (f"run {FIT} --preset paper --set priors.U238.rate_uncertainty=0.2", "has no rate priors"),
        (
            "simulate -o new.h5 --preset paper --set systematics.drift_days=99",
            "no time-dependent systematics",
        ),
        ("simulate -o new.h5 --set 'binning.edges_mev=[2,8]' --set binning.bins=3", "edges_mev replaces it"),
        ("import evolution.csv --covariance covariance.csv -c e.toml -o new.h5", "e.toml: sampling.samples"),
        ("predict huber-mueller --set flux_model.name=kurchatov", "it belongs to `nuctl decompose`"),
        ("predict huber-mueller --fuel 1,0,0,0 --set reactors.fuel=heu", "--fuel replaces it"),
        ("forecast --vary truth.draw_from_priors=false,true", "a forecast draws no random numbers"),
        ("forecast --vary systematics.resolution.correlated=0.05,0.1", "it needs a section [response]"),
        ("forecast --shared all", "--shared has no effect"),
        ("hypotheses done-toys --dry-run", "holds finished toys, which --dry-run cannot change"),
        ("hypotheses done-toys --cores 1", "which --cores cannot change"),
        ("yields predict posterior.h5 --energy 2 --tape-folder tapes", "so it needs --random-tapes"),
        ("yields predict posterior.h5 --energy 2 --tape-folder random-tapes", "so it needs --random-tapes"),
        ("yields fit prior.h5 -o new.h5 --no-constraint --lambda 2", "sets --lambda to 0, but --lambda is 2"),
        ("yields fit prior.h5 -o new.h5 --no-constraint --lambda 1", "sets --lambda to 0, but --lambda is 1"),
        ("yields fit prior.h5 -o new.h5 --lambda 2", "but --measured has none"),
        ("yields fit prior.h5 -o new.h5 --decay a --decay b", "--decay is given more than once"),
    ],
)
def test_unused_option_is_rejected(nuctl, directory, line, message):
    paths = set(directory.rglob("*"))
    assert message in nuctl(*shlex.split(line), cwd=directory, code=2).stderr
    assert set(directory.rglob("*")) == paths


def test_same_file_serves_every_command(nuctl, tmp_path):
    """The file has every key, and names a table that moves with it."""
    project = tmp_path / "project"
    api.write_config(project / "e.toml")
    text = (
        (project / "e.toml")
        .read_text()
        .replace("bins = 24", "bins = 3")
        .replace("samples = 657", "samples = 73")
    )
    text = text.replace('# fuel_table = "mox.csv"', 'fuel_table = "mox.csv"').replace(
        "shared = []", "shared = ['all']"
    )
    (project / "e.toml").write_text(text)
    (project / "mox.csv").write_text(
        "days,f235,f238,f239,f241\n0,0.7,0.08,0.18,0.04\n600,0.4,0.08,0.4,0.12\n"
    )
    assert (
        "e.toml: this step does not use joint.shared" in nuctl("simulate", "-c", "e.toml", cwd=project).stderr
    )
    moved_project = project.rename(tmp_path / "moved")
    nuctl("decompose", "-c", "e.toml", "--set", "binning.bins=3", *FIT.split(), cwd=moved_project)
    nuctl("hypotheses", "-c", "e.toml", "--dry-run", cwd=moved_project)
    prediction = nuctl("predict", "huber-mueller", "e.toml", "--no-figures", cwd=moved_project)
    assert "e.toml: this step does not use joint.shared" in prediction.stderr


def test_joint_fit_accepts_file_of_one_dataset_but_no_override_for_one(directory):
    datasets = [directory / "dataset.h5", simulate(directory / "other.toml", seed=1)]
    decompose(datasets, config=directory / "other.toml", method="chi2", toys=2)
    with pytest.raises(InputError, match=r"dataset\.h5 has the value 0\.015"):
        decompose(datasets, changes=["systematics.efficiency.correlated=0.08"], method="chi2")


def test_override_may_supersede_setting_of_file(directory):
    dataset = simulate(directory / "e.toml", changes=["binning.edges_mev=[2, 4, 8]"])
    assert dataset.edges_mev.tolist() == [2, 4, 8]


def test_flux_model_of_fit_centres_its_priors(directory):
    changes, options = ["flux_model.name=kurchatov"], {"method": "chi2", "toys": 2}
    default = simulate(directory / "e.toml", noiseless=True)
    kurchatov = simulate(directory / "e.toml", noiseless=True, changes=changes)
    assert kurchatov.priors["U238"].value != pytest.approx(default.priors["U238"].value, rel=0.01)
    expected = decompose(replace(default, priors=kurchatov.priors), **options).yields.value
    assert decompose(default, changes=changes, **options).yields.value == pytest.approx(expected)


@pytest.mark.slow
def test_resumed_run_rejects_another_tuning(checkout, tmp_path):
    dataset = checkout / "tests/formats/released/2.0/prompt/dataset.h5"
    tuning, cluster = Tuning.read(dataset.with_name("tuning.h5")), Cluster(cores=1)
    for _ in range(2):
        api.decompose(dataset, tmp_path, tuning=tuning, toys=2, cluster=cluster)
    other_tuning = replace(tuning, schedule=replace(tuning.schedule, epochs=tuning.schedule.epochs + 1))
    with pytest.raises(InputError, match="its schedule is not that of `tuning`"):
        api.decompose(dataset, tmp_path, tuning=other_tuning, toys=2, cluster=cluster)
