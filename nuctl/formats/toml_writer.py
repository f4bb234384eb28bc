"""Serialization of settings to TOML, with each key's description as a comment."""

import textwrap
from collections.abc import Iterator
from typing import Any, get_args, get_origin

from pydantic_core import to_jsonable_python

from nuctl.formats.settings import Settings, format_inline_toml

MAX_LINE_WIDTH = 108


def format_commented_toml(settings: Settings) -> str:
    """Return `settings` as TOML. Sections and keys whose value is None are commented out."""
    return "\n".join(_format_section(type(settings), settings, "", "", set())).strip() + "\n"


def _format_section(
    schema: type[Settings], section: Settings | None, name: str, header: str, seen_docstrings: set[str | None]
) -> Iterator[str]:
    """Yield the lines of `section` and its subsections, or the commented-out defaults if it is None."""
    prefix = "" if section is not None else "# "
    # Comments and examples are written only for the first section with a given docstring.
    is_repeated = schema.__doc__ in seen_docstrings
    seen_docstrings.add(schema.__doc__)
    if is_repeated and section is None:
        return
    yield ""
    if not is_repeated:
        yield from _format_comment(schema.__doc__ or "")
    if header:
        yield prefix + header
    subsections: list[tuple[str, Any, Any]] = []
    for key, field in schema.model_fields.items():
        default = None if field.is_required() else field.default
        value = getattr(section, key) if section is not None else default
        if field.description is None:
            subsections.append((key, field.annotation, value))
            continue
        displayed_value = field.examples[0] if value is None and field.examples else value
        assignment = f"{key} = {format_inline_toml(to_jsonable_python(displayed_value))}"
        assignment = f"# {assignment}" if value is None else prefix + assignment
        if is_repeated:
            is_unset = value is None or (value is False and field.default is False)
            if not is_unset:
                yield assignment
        elif len(line := f"{assignment}  # {field.description}") <= MAX_LINE_WIDTH:
            yield line
        else:
            yield from (*_format_comment(field.description), assignment)
    for key, annotation, value in subsections:
        subschema = (get_args(annotation) or [annotation])[0]
        dotted_name = f"{name}.{key}".lstrip(".")
        is_array = get_origin(annotation) is tuple
        subheader = f"[[{dotted_name}]]" if is_array else f"[{dotted_name}]"
        for subsection in (value or [None]) if is_array else [value]:
            yield from _format_section(subschema, subsection, dotted_name, subheader, seen_docstrings)


def _format_comment(text: str) -> list[str]:
    return textwrap.wrap(" ".join(text.split()), MAX_LINE_WIDTH, initial_indent="# ", subsequent_indent="# ")
