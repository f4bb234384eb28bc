"""Exceptions that a user can act on. The command line prints the message and exits with `exit_code`.

A message names an option by its Python keyword in backticks, as in `group_by` or `force=True`. The command
line rewrites these to flags.
"""


class NuctlError(Exception):
    """The computation failed: for example, a fit did not converge, a job failed, or a write failed."""

    exit_code = 1


class InputError(NuctlError):
    """A file, setting or option is invalid. No file has been modified."""

    exit_code = 2
