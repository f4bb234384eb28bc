"""The manual's table of options, generated from the option models of the commands."""

import inspect
from collections.abc import Iterator
from typing import Any

import typer

from nuctl.cli import app
from nuctl.cli.flags import list_option_flags
from nuctl.options import Option
from nuctl.options.keywords import split_parameters


def format_option_reference() -> str:
    """Return a Markdown table with one row for each declared option, and the commands that take it."""
    option_by_key: dict[tuple[str, str], Option] = {}
    commands_by_key: dict[tuple[str, str], list[str]] = {}
    for command_name, option in _iter_command_options(typer.main.get_command(app)):
        key = option.name, option.description
        option_by_key[key] = option
        commands_by_key.setdefault(key, []).append(command_name)
    rows = [["Keyword", "Flag", "Default", "Meaning", "Commands"], ["---"] * 5]
    for key, option in sorted(option_by_key.items()):
        flags = ", ".join(f"`{flag}`" for flag in list_option_flags(option))
        rows.append(
            [
                f"`{option.name}`",
                flags,
                _format_default(option),
                option.summary,
                ", ".join(commands_by_key[key]),
            ]
        )
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _iter_command_options(group: Any, prefix: str = "") -> Iterator[tuple[str, Option]]:
    """Yield the command name and the option, for each option of each command below the click `group`."""
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _iter_command_options(command, f"{prefix}{name} ")
        elif "options" in inspect.signature(function := inspect.unwrap(command.callback)).parameters:
            for option in split_parameters(function)[1].values():
                yield prefix + name, option


def _format_default(option: Option) -> str:
    """Return the effective default of `option` as Markdown, or "" if it has none."""
    default = option.default if option.fallback is None else option.fallback
    return "" if default is None or default == () else f"`{default}`"
