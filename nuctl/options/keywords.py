"""Python keywords from an option model."""

import functools
import inspect
import re
import textwrap
from collections.abc import Callable, Iterable
from typing import Any, ForwardRef, cast, get_args

from nuctl.file_tracking import track_files
from nuctl.options.declaration import Option, get_options

DOCSTRING_WIDTH = 100


def expand_options[Function: Callable](function: Function) -> Function:
    """Expand `**options: Unpack[Model]` into keyword-only parameters in the signature and the docstring.

    The function then receives every option of the model, validated, with defaults for those not given.
    It runs under `track_files`, so none of its outputs can replace a file that it reads.
    """
    signature = inspect.signature(function)
    parameters, options = split_parameters(function)

    @functools.wraps(function)
    def call_with_defaults(*arguments: Any, **keywords: Any) -> Any:
        for name in keywords.keys() - expanded_signature.parameters.keys():
            raise TypeError(f"{function.__name__}() got an unexpected keyword argument {name!r}")
        for name, option in options.items():
            keywords[name] = option.validate_value(keywords.get(name, option.default))
        with track_files():
            return function(*arguments, **keywords)

    expanded_signature = signature.replace(parameters=[*parameters, *map(_build_parameter, options.values())])
    call_with_defaults.__signature__ = expanded_signature  # type: ignore[attr-defined]
    call_with_defaults.__doc__ = _document_keywords(function.__doc__ or "", options.values())
    return cast(Function, call_with_defaults)


def split_parameters(function: Callable) -> tuple[list[inspect.Parameter], dict[str, Option]]:
    """Return the named parameters of `function`, and the options of its `**options: Unpack[Model]`."""
    *parameters, variadic = inspect.signature(function).parameters.values()
    (model,) = get_args(variadic.annotation)
    return parameters, get_options(model)


def _build_parameter(option: Option) -> inspect.Parameter:
    """Return the keyword-only parameter of `option`."""
    annotation = option.annotation
    if isinstance(annotation, ForwardRef):
        annotation = annotation.__forward_arg__
    return inspect.Parameter(
        option.name, inspect.Parameter.KEYWORD_ONLY, default=option.default, annotation=annotation
    )


def _document_keywords(docstring: str, options: Iterable[Option]) -> str:
    """Return `docstring` with a `Keyword Args:` section before any `Returns:` or `Raises:`."""
    lines = ["Keyword Args:"]
    for option in options:
        fallback = "" if option.fallback is None else f" None means {option.fallback!r}."
        text = f"{option.name}: {' '.join(option.description.split())}{fallback}"
        lines += textwrap.wrap(text, DOCSTRING_WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 8)
    head, *tail = re.split(r"\n\n(?=Returns:|Raises:)", docstring.strip(), maxsplit=1)
    return "\n\n".join([head, "\n".join(lines), *tail])
