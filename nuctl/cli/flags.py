"""Flags from an option model, and the rewriting of Python keywords to flags in messages."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, get_origin

import typer

from nuctl.errors import InputError
from nuctl.options import Option
from nuctl.options.keywords import split_parameters

# `keyword` or `keyword=value`
KEYWORD_PATTERN = re.compile(r"`([a-z]\w*)(?:=([^`]+))?`")


def add_option_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Expand the command's `**options: Unpack[Model]` into one flag for each option of the model."""
    parameters, options = split_parameters(command)

    @functools.wraps(command)
    def call_with_options(**arguments: Any) -> None:
        for name, option in options.items():
            value = arguments.get(name)
            if value is None:
                arguments[name] = option.default
            elif option.parse:
                arguments[name] = option.parse(value)
        command(**arguments)

    set_parameters(call_with_options, [*parameters, *build_flag_parameters(options)])
    return call_with_options


def build_flag_parameters(options: Mapping[str, Option]) -> list[inspect.Parameter]:
    """Return a typer parameter for each of `options` that has a flag."""
    flags_by_keyword = {name: list_option_flags(option) for name, option in options.items()}
    parameters = []
    for name, option in options.items():
        if not option.flag_names:
            continue
        long_flag, *short_flags = option.flag_names
        is_repeatable = get_origin(option.flag_type) is list
        help_text = rewrite_keywords(option.summary, flags_by_keyword)
        help_text += " May be repeated." if is_repeatable else ""
        if option.fallback is not None and option.flag_type is not bool:
            help_text += f"  [default: {option.fallback}]"
        typer_option = typer.Option(
            f"{long_flag}/{option.negative_flag}" if option.negative_flag else long_flag,
            *short_flags,
            metavar=option.metavar,
            help=help_text,
            case_sensitive=False,
        )
        parameters.append(
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None if is_repeatable or option.parse else option.default,
                annotation=Annotated[option.flag_type | None, typer_option],
            )
        )
    return parameters


def list_option_flags(option: Option) -> list[str]:
    """Return all flags of `option`, including the negative one."""
    return [*option.flag_names, *filter(None, [option.negative_flag])]


def set_parameters(command: Callable[..., None], parameters: Iterable[inspect.Parameter]) -> None:
    """Replace the signature and the annotations of `command`, from which typer builds its flags."""
    signature = inspect.Signature(list(parameters))
    command.__signature__ = signature  # type: ignore[attr-defined]
    command.__annotations__ = {name: parameter.annotation for name, parameter in signature.parameters.items()}


def rewrite_keywords(text: str, flags_by_keyword: Mapping[str, Sequence[str]]) -> str:
    """Rewrite each backticked keyword in `text` to its flag. Other backticked text is unchanged.

    `group_by` becomes --group-by, `force=True` --force, `profile=False` --no-profile, and
    `method="chi2"` --method chi2.
    """

    def format_flag(match: re.Match[str]) -> str:
        keyword, value = match.groups()
        if not (flags := flags_by_keyword.get(keyword)):
            return match[0]
        if value in (None, "True"):
            return flags[0]
        if value == "False":
            return next((flag for flag in flags if flag.startswith("--no-")), f"no {flags[0]}")
        return f"{flags[0]} {value.strip('\'"')}"

    return KEYWORD_PATTERN.sub(format_flag, text)


def collect_flags(group: Any, arguments: Sequence[str]) -> dict[str, list[str]]:
    """Return the flags by keyword, for all commands of the click `group`.

    Where commands differ in a keyword's flag, the one that `arguments` invoke takes precedence.
    """
    flags_by_keyword = {}
    for parameter in group.params:
        if parameter.param_type_name == "option":
            flags = [*parameter.opts, *parameter.secondary_opts]
            flags_by_keyword[flags[0].removeprefix("--").replace("-", "_")] = flags
            flags_by_keyword[parameter.name] = flags
    commands = getattr(group, "commands", {})
    invoked_name = next((argument for argument in arguments if argument in commands), None)
    for name in sorted(commands, key=lambda name: name == invoked_name):
        flags_by_keyword |= collect_flags(commands[name], arguments)
    return flags_by_keyword


def reject_repeated_flags(group: Any, arguments: Sequence[str]) -> None:
    """Raise InputError if a flag that takes one input file or name is repeated, as click keeps the last."""
    command = group
    for argument in arguments:
        command = getattr(command, "commands", {}).get(argument, command)
    flags = [argument.partition("=")[0] for argument in arguments]
    for parameter in command.params:
        if parameter.param_type_name != "option" or parameter.multiple or parameter.name == "output":
            continue
        if sum(map(flags.count, parameter.opts)) > 1 and parameter.type_descriptor.annotation in (Path, str):
            raise InputError(f"{parameter.opts[0]} is given more than once, but this command takes only one")
