"""One declaration gives an option's keyword, flag, recorded command and stored value."""

import ast
import inspect
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Unpack

import numpy as np
import pytest
import typer
from command_line import run_in_process

import nuctl
from nuctl import InputError, api
from nuctl.cli.flags import add_option_flags, rewrite_keywords
from nuctl.options import Option, expand_options, list_flags
from nuctl.options.common import SeedOptions
from nuctl.workflows.common import build_command

EXPERIMENT = nuctl.Experiment(sampling={"samples": 73}, binning={"bins": 3})
# The parameters that say where a result is computed and written.
FILE_PARAMETERS = {
    "output",
    "csv",
    "csv_table",
    "covariance",
    "figures",
    "force",
    "console",
    "cluster",
    "bands",
    "runs",
    "partial",
}
COMMON_FUNCTION_NAMES = [name for name in nuctl.__all__ if inspect.isfunction(getattr(nuctl, name))]


class ExampleOptions(SeedOptions, total=False):
    mode: Annotated[Literal["fast", "exact"] | None, Option(fallback="fast")]
    """The algorithm."""
    smooth: Annotated[bool, Option(True)]
    """Smooth the result, with `mode="exact"`."""
    tables: Annotated[Sequence[str | os.PathLike[str]], Option((), flags="--table")]
    """An input table.

    A remark for Python callers.
    """


@expand_options
def collect_options(source, **options: Unpack[ExampleOptions]):
    """Return the options.

    Returns:
        A dictionary.
    """
    return options


def list_feature_parameters(*functions):
    """Return the parameter names of `functions`, apart from those for files and a synonym of `config`."""
    names = {name for function in functions for name in inspect.signature(function).parameters}
    return {"config" if name == "experiment" else name for name in names} - FILE_PARAMETERS


def test_expand_options_derives_signature_defaults_and_docstring():
    assert list(inspect.signature(collect_options).parameters) == [
        "source",
        "seed",
        "mode",
        "smooth",
        "tables",
    ]
    assert collect_options(None, seed=np.int64(3)) == {"seed": 3, "mode": None, "smooth": True, "tables": ()}
    docstring = collect_options.__doc__
    assert "    mode: The algorithm. None means 'fast'.\n" in docstring
    assert docstring.endswith(
        "tables: An input table. A remark for Python callers.\n\nReturns:\n    A dictionary."
    )


@pytest.mark.parametrize(
    ("keywords", "error_class", "message"),
    [
        ({"mode": "slow"}, InputError, "`mode` is 'slow', but must be one of fast, exact"),
        ({"seed": -1}, InputError, "`seed` is -1, but must be an integer from 0 to"),
        ({"seed": None}, InputError, "`seed` is None"),
        ({"sead": 1}, TypeError, "unexpected keyword argument 'sead'"),
    ],
)
def test_expand_options_rejects_invalid_keywords(keywords, error_class, message):
    with pytest.raises(error_class, match=message):
        collect_options(None, **keywords)


def test_recorded_flags_parse_back_to_same_options():
    example_app, calls = typer.Typer(), []

    @example_app.command()
    @add_option_flags
    def record_options(**options: Unpack[ExampleOptions]):
        calls.append(options)

    options = {"seed": 5, "mode": "exact", "smooth": False, "tables": [Path("a"), Path("b")]}
    arguments = build_command(*list_flags(ExampleOptions, options))
    assert " ".join(arguments) == "--seed 5 --mode exact --no-smooth --table a --table b"
    example_app(arguments, standalone_mode=False)
    example_app([], standalone_mode=False)
    assert calls == [options, collect_options(None)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("give `changes` or `force=True`", "give --set or --force"),
        ('`profile=False` excludes `method="mcmc"`', "--no-profile excludes --method mcmc"),
        ("see `nuctl status` and `unknown`", "see `nuctl status` and `unknown`"),
    ],
)
def test_rewrite_keywords_replaces_only_known_keywords(text, expected):
    flags = {
        "changes": ["--set"],
        "force": ["--force"],
        "profile": ["--profile", "--no-profile"],
        "method": ["--method"],
    }
    assert rewrite_keywords(text, flags) == expected


def test_error_names_keyword_in_python_and_flag_in_shell(tmp_path):
    dataset_path = api.simulate(EXPERIMENT, tmp_path / "dataset.h5")
    with pytest.raises(InputError, match=r"^`groups=5` requires `group_by`$"):
        nuctl.decompose(dataset_path, groups=5)
    process = run_in_process("decompose", "--groups", 5, cwd=tmp_path, code=2)
    assert process.stderr == "error: --groups 5 requires --group-by\n"
    assert "--cluster slurm" in run_in_process("decompose", "--jobs", 5, cwd=tmp_path, code=2).stderr


@pytest.mark.parametrize("name", COMMON_FUNCTION_NAMES)
def test_object_and_file_functions_have_same_keywords(name):
    file_functions = [api.decompose, api.aggregate] if name == "decompose" else [getattr(api, name)]
    assert list_feature_parameters(getattr(nuctl, name)) == list_feature_parameters(*file_functions)


def test_api_adds_only_functions_that_need_files():
    assert set(api.__all__) ^ set(nuctl.__all__) == {"aggregate", "export", "report", "run", "write_config"}


def test_object_and_file_functions_agree_on_priors_changes_and_update(tmp_path):
    early, late = (nuctl.simulate(EXPERIMENT, samples=samples) for samples in (range(50), range(50, 73)))
    previous_run = api.decompose(early, tmp_path / "early", method="chi2", toys=2)
    priors = nuctl.Spectra(early.edges_mev, early.priors.value, early.priors.covariance / 4)
    default_sigma = nuctl.decompose(late, toys=20, update=previous_run).spectra.sigma
    for options in ({"priors": priors}, {"changes": ["priors.U238.rate_uncertainty=0.3"]}):
        in_memory = nuctl.decompose(late, toys=20, update=previous_run, **options)
        run_directory = api.decompose(
            late, tmp_path / "late", toys=20, update=previous_run, force=True, **options
        )
        assert api.load(run_directory).spectra.sigma == pytest.approx(in_memory.spectra.sigma, rel=1e-6)
        assert in_memory.spectra.sigma != pytest.approx(default_sigma, rel=0.01)


@pytest.mark.parametrize("module", [nuctl, api])
def test_docstrings_describe_every_parameter(module):
    for function in filter(inspect.isfunction, (getattr(module, name) for name in module.__all__)):
        for name in inspect.signature(function).parameters:
            assert f"{name}: " in function.__doc__, f"{function.__name__}({name})"


def test_stub_lists_lazy_names():
    stub = ast.parse(Path(nuctl.__file__).with_suffix(".pyi").read_text())
    imports = [node for node in ast.walk(stub) if isinstance(node, ast.ImportFrom)]
    module_by_name = {alias.name: node.module for node in imports for alias in node.names if alias.asname}
    assert module_by_name == nuctl._MODULE_BY_NAME | {"api": "nuctl", "yields": "nuctl"}


@pytest.mark.slow
def test_new_fit_option_needs_only_its_declaration(checkout, tmp_path):
    shutil.copytree(checkout / "nuctl", tmp_path / "nuctl")
    declarations = tmp_path / "nuctl/options/fit.py"
    new_option = '    damping: Annotated[float, Option(0.5)]\n    """Damping of each step."""\n'
    declarations.write_text(declarations.read_text().replace("    group_by:", f"{new_option}    group_by:"))
    api.simulate(EXPERIMENT, tmp_path / "dataset.h5")
    old_run = api.decompose(tmp_path / "dataset.h5", tmp_path / "old", method="chi2", toys=5)
    script = f"""
import contextlib, nuctl, nuctl.cli
with contextlib.suppress(SystemExit):
    nuctl.cli.run_command("decompose --method chi2 --toys 5 --cores 1 --damping 0.25".split())
assert nuctl.load("run").options.damping == 0.25
assert "--damping 0.25" in nuctl.info("run").commands[-1]
assert nuctl.decompose("dataset.h5", method="chi2", toys=5, damping=0.75).options.damping == 0.75
assert "damping: Damping of each step." in nuctl.pretrain.__doc__
assert nuctl.load({str(old_run)!r}).options.damping == 0.5
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
