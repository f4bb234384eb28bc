"""Consoles and parameters that commands share. Results go to stdout; progress and errors go to stderr."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer
from rich.console import Console

from nuctl.cli.flags import rewrite_keywords
from nuctl.formats.display import align_columns

MAX_WRAPPED_ROWS = 200  # longer tables are printed as plain lines, because rich takes a millisecond per row


class FlagConsole(Console):
    """A console that prints the library's backticked keywords as flags."""

    flags_by_keyword: Mapping[str, Sequence[str]] = {}  # set by `run_command`

    def rewrite_keywords(self, text: str) -> str:
        """Return `text` with the flags of the running command in place of keywords."""
        return rewrite_keywords(text, self.flags_by_keyword)

    def print(self, *objects: Any, **style: Any) -> None:
        """Print like `Console.print`, with the keywords in strings rewritten."""
        rewritten = (self.rewrite_keywords(item) if isinstance(item, str) else item for item in objects)
        super().print(*rewritten, **style)


# Markup is disabled so that names and paths from the user are printed literally.
stdout_console = Console(markup=False, highlight=False, emoji=False)
stderr_console = FlagConsole(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

Json = Annotated[bool, typer.Option("--json", help="Print only JSON on stdout.")]


def build_output_option(help_text: str) -> Any:
    """Return the typer option `--output`/`-o` with `help_text`."""
    return typer.Option("--output", "-o", help=help_text)


def print_tables(tables: Mapping[str, list[list[str]]]) -> None:
    """Print each table under its title. The first row of a table is its header."""
    from rich import box  # imported here to keep `--help` fast
    from rich.table import Table

    for title, rows in tables.items():
        stdout_console.print(stderr_console.rewrite_keywords(title), style="bold")
        if len(rows) > MAX_WRAPPED_ROWS:
            print(*align_columns(rows), "", sep="\n")
            continue
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for column_index, name in enumerate(rows[0]):
            table.add_column(name, justify="right" if column_index else "left", overflow="fold")
        for row in rows[1:]:
            table.add_row(*map(stderr_console.rewrite_keywords, row))
        stdout_console.print(table)
        stdout_console.print()


def print_result(tables: dict[str, list[list[str]]]) -> None:
    """Print `tables` in reverse order, so that the first and most important one stays on screen."""
    print_tables(dict(reversed(tables.items())))


def print_json(document: Any) -> None:
    """Print `document` as indented JSON on stdout."""
    print(json.dumps(document, indent=2))
