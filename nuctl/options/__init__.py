"""Options, each declared once. This package imports no third-party library, so `--help` stays fast.

An option is a field of a TypedDict, called an option model:

    class FitOptions(TypedDict, total=False):
        groups: Annotated[int | None, Option(fallback=20, limits=(2, 200_000))]
        '''Number of groups for each detector.'''

A function takes the model as `**options: Unpack[FitOptions]`, which editors and mypy understand. From it,

- `expand_options` derives the function's signature, defaults, validation and docstring;
- `nuctl.cli.flags.add_option_flags` derives the command's flags and their help;
- `list_flags` derives the arguments of the command that a result records;
- `nuctl.cli.reference` derives the table in the manual.
"""

from nuctl.options.declaration import Option, get_options, list_flags, select_options
from nuctl.options.keywords import expand_options

__all__ = ["Option", "expand_options", "get_options", "list_flags", "select_options"]
