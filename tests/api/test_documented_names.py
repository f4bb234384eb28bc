"""A program that follows the manual of a release keeps working. The text files list what it may use."""

import ast
import inspect
import pkgutil
import re
from pathlib import Path
from typing import get_args

import pytest
import typer
from command_line import extract_code
from pydantic import BaseModel

import nuctl
from nuctl.cli import app

CHECKOUT = Path(__file__).resolve().parents[2]
RELEASED_DIRECTORY = CHECKOUT / "tests/formats/released/2.0"
FILE_BY_RECORD_NAME = {
    "bands": "joint/bands.h5",
    "dataset": "prompt/dataset.h5",
    "tuning": "prompt/tuning.h5",
    "spectra": "spectra.h5",
    "hypotheses": "analyses/hypotheses.h5",
    "prediction": "analyses/prediction.h5",
    "forecast": "analyses/forecast.h5",
    "monitoring": "analyses/monitoring.h5",
    "oscillation": "../3.0/oscillation/region.h5",
    "summation": "summation/antineutrinos.h5",
    "prior": "yields/prior.h5",
    "posterior": "yields/posterior.h5",
    "validation": "yields/validation.h5",
}


def read_list(name):
    """Return each line's subject and the text after its ` :: `, if any."""
    lines = Path(__file__).with_name(name).read_text().splitlines()
    return dict(line.partition(" :: ")[::2] for line in lines if line and not line.startswith("#"))


PYTHON_NAMES, COMMAND_OPTIONS, SETTING_KEYS = (
    read_list(f"documented_{kind}.txt") for kind in ("names", "options", "settings")
)


def build_namespace():
    """Return one record of each kind, by the name that documented_names.txt uses."""
    records = {name: nuctl.load(RELEASED_DIRECTORY / path) for name, path in FILE_BY_RECORD_NAME.items()}
    bands = records["bands"]
    return records | {
        "analysis": nuctl.analyse(bands, fuel=[0.5, 0.1, 0.3, 0.1]),
        "comparison": resolve_expression("nuctl.decomposition.analysis.compare_with_model")(
            bands, bands.yields.value
        ),
        "file_info": nuctl.api.info(RELEASED_DIRECTORY / "spectra.h5"),
        "status": resolve_expression("nuctl.jobs.run_status")(RELEASED_DIRECTORY / "prompt/run"),
        "table": resolve_expression("nuctl.formats.tables.read_table")({"value": [1.0]}, ["value"]),
        "yield_prediction": records["posterior"].predict([0.3]),
    }


def resolve_expression(expression, namespace=None):
    """Import a dotted name of the package, or evaluate an expression on the records of `namespace`."""
    return pkgutil.resolve_name(expression) if expression.startswith("nuctl") else eval(expression, namespace)


def find_incompatibilities(released_parameters, function):
    """Return the reasons why a call that was valid for `released_parameters` could fail or change."""
    released = inspect.signature(eval(f"lambda {released_parameters}: None")).parameters
    current = inspect.signature(function).parameters
    problems = []
    for index, (name, released_parameter) in enumerate(released.items()):
        parameter = current.get(name)
        if parameter is None:
            problems.append(f"{name} is missing")
        elif released_parameter.kind != released_parameter.KEYWORD_ONLY and (
            parameter.kind,
            list(current).index(name),
        ) != (released_parameter.kind, index):
            problems.append(f"{name} is no longer positional argument {index}")
        elif (
            released_parameter.default is not released_parameter.empty
            and parameter.default is parameter.empty
        ):
            problems.append(f"{name} is now required")
        elif (
            released_parameter.default not in (released_parameter.empty, ...)
            and parameter.default != released_parameter.default
        ):
            problems.append(f"the default of {name} is now {parameter.default!r}")
    for name, parameter in current.items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if name not in released and parameter.default is parameter.empty and not is_variadic:
            problems.append(f"{name} is new and required")
    return problems


def list_setting_keys(annotation, prefix=""):
    """Return the dotted keys of a settings class, including those of its sections."""
    if not (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
        return [key for argument in get_args(annotation) for key in list_setting_keys(argument, prefix)]
    keys = []
    for name, field in annotation.model_fields.items():
        keys += list_setting_keys(field.annotation, f"{prefix}{name}.") or [prefix + name]
    return keys


@pytest.fixture(scope="module")
def namespace():
    return build_namespace()


def test_every_name_exists_with_compatible_parameters(namespace):
    problems = {}
    for expression, parameters in PYTHON_NAMES.items():
        try:
            value = resolve_expression(expression, namespace)
            problems[expression] = parameters and find_incompatibilities(parameters[1:-1], value)
        except (ImportError, AttributeError, KeyError) as error:
            problems[expression] = repr(error)
    assert {expression: problem for expression, problem in problems.items() if problem} == {}


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda data, output="a", extra=1, *, toys=2, more=3: None, []),
        (lambda data, output="a", *, toy_count=2: None, ["toys is missing"]),
        (lambda data, *, output="a", toys=2: None, ["output is no longer positional argument 1"]),
        (
            lambda data, output="b", *, toys: None,
            ["the default of output is now 'b'", "toys is now required"],
        ),
        (lambda data, output="a", *, toys=2, seed: None, ["seed is new and required"]),
    ],
)
def test_incompatible_signatures_are_detected(function, expected):
    assert find_incompatibilities("data, output='a', *, toys=2", function) == expected


@pytest.mark.parametrize("command_name", COMMAND_OPTIONS)
def test_every_command_keeps_its_options(command_name):
    command = typer.main.get_command(app)
    for word in command_name.split()[1:]:
        command = command.commands[word]
    options = {option for parameter in command.params for option in parameter.opts + parameter.secondary_opts}
    assert set(COMMAND_OPTIONS[command_name].split()) - options == set()


@pytest.mark.parametrize("class_name", SETTING_KEYS)
def test_every_settings_class_keeps_its_keys(class_name):
    assert (
        set(SETTING_KEYS[class_name].split()) - set(list_setting_keys(resolve_expression(class_name)))
        == set()
    )


def test_every_name_that_the_manual_imports_or_calls_is_listed():
    names = set()
    for page in (CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md")):
        text = page.read_text()
        if page.name != "architecture.md":  # it describes internal modules
            names |= set(re.findall(r"\bnuctl(?:\.\w+)+", text))
        for node in ast.walk(ast.parse(extract_code(text, "python"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("nuctl"):
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
    assert len(names) > 20
    assert names - PYTHON_NAMES.keys() == set()


def test_every_keyword_on_the_api_page_is_listed():
    sections = (CHECKOUT / "docs/api.md").read_text().split("## The commands as functions")
    for module_name, section in zip(("nuctl", "nuctl.api"), sections, strict=True):
        rows = re.findall(r"(?m)^\| `(\w+)\((.*?)\)`", section)
        assert len(rows) > 10
        for name, parameters in rows:
            listed_words = re.findall(r"\w+", PYTHON_NAMES[f"{module_name}.{name}"])
            assert set(re.findall(r"\w+", parameters)) - set(listed_words) == set(), name
