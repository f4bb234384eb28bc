"""The `Option` record, and the functions that read an option model."""

import ast
import inspect
import numbers
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, cast, get_args, get_origin

from nuctl.errors import InputError


@dataclass(frozen=True)
class Option:
    """The metadata of one field of an option model.

    Attributes:
        default: Default of the keyword and of the flag.
        fallback: The value that None stands for, where "not given" must differ from every value.
        limits: Inclusive range of a numeric option.
        flags: Space-separated flags, if they do not follow from the keyword. "" means Python only.
        metavar: Placeholder for the value in the help.
        cli_type: Type of the flag's value, if it does not follow from the field's type.
        parse: Converts the flag's value to the keyword's.
        format: The inverse of `parse`, for the recorded command.
        name: The field's name, which is the keyword. `get_options` sets this and the next two.
        annotation: The field's type.
        description: The field's docstring. The command line shows only its first paragraph.
    """

    default: Any = None
    _: KW_ONLY
    fallback: Any = None
    limits: tuple[float, float] | None = None
    flags: str | None = None
    metavar: str | None = None
    cli_type: Any = None
    parse: Callable[[Any], Any] | None = None
    format: Callable[[Any], Any] | None = None
    name: str = ""
    annotation: Any = None
    description: str = ""

    @property
    def flag_names(self) -> list[str]:
        """The flags that set the option, the long one first."""
        return [f"--{self.name.replace('_', '-')}"] if self.flags is None else self.flags.split()

    @property
    def negative_flag(self) -> str | None:
        """`--no-NAME`, for a boolean option whose default is not False."""
        is_negatable = self.flag_type is bool and self.default is not False and self.flag_names
        return f"--no-{self.flag_names[0].removeprefix('--')}" if is_negatable else None

    @cached_property
    def flag_type(self) -> Any:
        """The type that the command line parses. A list means that the flag may be repeated."""
        return self.cli_type or _infer_flag_type(self.annotation)

    @property
    def summary(self) -> str:
        """The first paragraph of `description`, on one line."""
        return " ".join(self.description.partition("\n\n")[0].split())

    def validate_value(self, value: Any) -> Any:
        """Return `value`, or raise InputError if it violates `limits` or the choices of a Literal."""
        if value is None and self.default is None:
            return None
        if get_origin(self.flag_type) is Literal and value not in (choices := get_args(self.flag_type)):
            raise InputError(f"`{self.name}` is {value!r}, but must be one of {', '.join(choices)}")
        if self.limits is None:
            return value
        (minimum, maximum), is_integer = self.limits, self.flag_type is int
        number_class = numbers.Integral if is_integer else numbers.Real
        if not (isinstance(value, number_class) and minimum <= cast(float, value) <= maximum):
            expected = f"{'an integer' if is_integer else 'a number'} from {minimum:,} to {maximum:,}"
            raise InputError(f"`{self.name}` is {value!r}, but must be {expected}")
        return int(cast(int, value)) if is_integer else value  # a NumPy integer is not JSON-serializable


@cache
def get_options(model: Any) -> dict[str, Option]:
    """Return the options of `model` by keyword, those of its base classes first."""
    descriptions = _read_descriptions(model)
    options = {}
    for name, annotated in model.__annotations__.items():
        annotation, option = get_args(annotated)
        options[name] = replace(option, name=name, annotation=annotation, description=descriptions[name])
    return options


def select_options[Model](model: type[Model], values: Mapping[str, Any]) -> Model:
    """Return every option of `model`, with its value from `values` or else its default."""
    options = get_options(cast(Any, model))
    return cast(Model, {name: values.get(name, option.default) for name, option in options.items()})


def list_flags(model: Any, values: Mapping[str, Any]) -> list[Any]:
    """Return the command-line arguments that give the options of `model` these `values`.

    None and a boolean at its default give no argument. Paths stay `Path`, so that a caller can resolve them.
    """
    arguments: list[Any] = []
    for name, option in get_options(model).items():
        value = values.get(name)
        if value is None or not option.flag_names:
            continue
        flag = option.flag_names[0]
        if option.flag_type is bool:
            if bool(value) is not option.default:
                arguments.append(flag if value else option.negative_flag)
            continue
        value = option.format(value) if option.format else value
        is_path = option.flag_type in (Path, list[Path])
        for item in value if isinstance(value, list | tuple) else [value]:
            arguments += [flag, Path(item) if is_path and isinstance(item, str) else item]
    return arguments


def _infer_flag_type(annotation: Any) -> Any:
    """Return the flag type for a field's type: without None, with Path for a path and list for Sequence."""
    members = get_args(annotation) if isinstance(annotation, UnionType) else [annotation]
    sequences = [member for member in members if get_origin(member) is Sequence]
    if sequences:
        return list[_infer_flag_type(get_args(sequences[0])[0])]  # type: ignore[misc]
    if os.PathLike[str] in members:
        return Path
    return next(member for member in members if member is not NoneType)


@cache
def _read_descriptions(model: Any) -> dict[str, str]:
    """Return the docstring of each field of `model` and of its base classes."""
    descriptions: dict[str, str] = {}
    for base in model.__orig_bases__:
        descriptions |= _read_descriptions(base) if isinstance(base, type) else {}
    return descriptions | _parse_field_docstrings(model.__module__)[model.__name__]


@cache
def _parse_field_docstrings(module_name: str) -> dict[str, dict[str, str]]:
    """Return the field docstrings by class and field. Editors show them, but Python discards them."""
    docstrings: dict[str, dict[str, str]] = {}
    for node in ast.parse(inspect.getsource(sys.modules[module_name])).body:
        if isinstance(node, ast.ClassDef):
            docstrings[node.name] = {}
            for statements in pairwise(node.body):
                match statements:
                    case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(
                        value=ast.Constant(value=str(text))
                    ):
                        docstrings[node.name][name] = inspect.cleandoc(text)
    return docstrings
