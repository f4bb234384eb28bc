"""Typed settings: parsing from TOML, validation, KEY=VALUE overrides and comparison."""

import difflib
import json
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    StringConstraints,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from nuctl.errors import InputError
from nuctl.file_tracking import record_input
from nuctl.formats.files import read_text

MAX_SETTINGS_BYTES = 2**20


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    # Recorded here, because the file may be opened only in a worker process, or be cached.
    record_input(path := (info.context or Path()).absolute() / path.expanduser())
    return path


# A relative path in a settings file is resolved against that file's directory.
RelativePath = Annotated[Path, AfterValidator(_resolve_path)]


def _normalize_name(name: str) -> str:
    """Collapse the whitespace in `name`. Raises ValueError if the result is empty or not printable."""
    if not (name := " ".join(name.split())) or not name.isprintable():
        raise ValueError("a name must be printable text")
    return name


PrintableName = Annotated[
    str, StringConstraints(min_length=1, max_length=64), AfterValidator(_normalize_name)
]


if TYPE_CHECKING:
    from pydantic._internal._model_construction import ModelMetaclass
else:
    ModelMetaclass = type(BaseModel)


class _SettingsMetaclass(ModelMetaclass):
    """Makes the constructor raise InputError instead of ValidationError, as reading a file does.

    pydantic builds nested sections without calling the class, so the message has the full key path.
    """

    def __call__(cls, **raw_settings: Any) -> Any:
        return validate_settings(raw_settings, cast(Any, cls), source="")


class Settings(BaseModel, metaclass=_SettingsMetaclass):
    """An immutable section of settings. Keys are case-insensitive, and an unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, raw_settings: Any) -> Any:
        """Map keys to field names, ignoring case and '-' versus '_'. Reject unknown and duplicate keys."""
        if not isinstance(raw_settings, dict):
            return raw_settings
        field_names = {name.lower(): name for name in cls.model_fields}
        values = {}
        for key, value in raw_settings.items():
            normalized_key = str(key).lower().replace("-", "_")
            if normalized_key not in field_names:
                if matches := difflib.get_close_matches(normalized_key, field_names, n=1):
                    raise ValueError(f"unknown key '{key}'; did you mean '{field_names[matches[0]]}'?")
                raise ValueError(f"unknown key '{key}'; use {', '.join(field_names.values())}")
            field_name = field_names[normalized_key]
            if field_name in values:
                raise ValueError(f"the key '{field_name}' is given twice")
            values[field_name] = value
        return values


def read_settings[S: Settings](path: Path, schema: type[S], directory: Path | None = None) -> S:
    """Parse and validate the TOML file at `path`. Its paths are relative to `directory`, or else to it."""
    try:
        raw_settings = tomllib.loads(read_text(path, max_bytes=MAX_SETTINGS_BYTES))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: is not valid TOML: {error}") from error
    return validate_settings(raw_settings, schema, source=path, directory=directory)


def validate_settings[S: Settings](
    raw_settings: Any, schema: type[S], *, source: Path | str, directory: Path | None = None
) -> S:
    """Build `schema` from `raw_settings`. Raises InputError with `source` and the first invalid key path."""
    try:
        return schema.model_validate(
            raw_settings, context=directory or (source.parent if isinstance(source, Path) else None)
        )
    except ValidationError as error:
        details = error.errors()[0]
        key_path = "".join(f"[{key + 1}]" if isinstance(key, int) else f".{key}" for key in details["loc"])
        message = details["msg"].removeprefix("Value error, ")
        if details["type"] == "too_long":  # pydantic's message names the Python type
            message = "has {actual_length} entries, over the limit of {max_length}".format(**details["ctx"])
        elif not isinstance(details["input"], dict | list):
            message += f", but it is {details['input']!r}"
        raise InputError(": ".join(filter(None, [str(source), key_path.lstrip("."), message]))) from error


def diff_settings(actual: Any, expected: Any, location: str = "") -> list[str]:
    """Compare nested dicts and lists. Return 'key: actual, not expected' for each value that differs."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        children = [
            (actual.get(key), expected.get(key), f"{location}.{key}".lstrip(".")) for key in actual | expected
        ]
    elif isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        children = [(actual[i], expected[i], f"{location}[{i + 1}]") for i in range(len(actual))]
    else:
        return [] if actual == expected else [f"{location}: {actual!s:.60}, not {expected!s:.60}"]
    return [difference for child in children for difference in diff_settings(*child)]


def merge_settings(settings: Any, overrides: Any) -> Any:
    """Return the nested dictionary `settings` with the leaves of `overrides`."""
    if not (isinstance(settings, dict) and isinstance(overrides, dict)):
        return overrides
    return settings | {key: merge_settings(settings.get(key), value) for key, value in overrides.items()}


def apply_overrides[S: Settings](settings: S, overrides: Iterable[str]) -> S:
    """Return a copy of `settings` with each KEY=VALUE in `overrides` applied.

    KEY is a dotted path with 1-based list indices, as in detectors.1.protons, and VALUE is TOML.
    """
    explicit_values, all_values = settings.model_dump(exclude_unset=True), settings.model_dump()
    for override in overrides:
        key, equals_sign, text = map(str.strip, override.partition("="))
        if not equals_sign:
            raise InputError(f"'{key}' must be KEY=VALUE, such as binning.bins=12")
        key_path = re.findall(r"[^.\[\]]+", key)
        explicit_values = _set_nested_value(
            explicit_values, all_values, key_path, parse_toml_value(text), key
        )
    return validate_settings(explicit_values, type(settings), source="")


def parse_toml_value(text: str) -> Any:
    """Parse `text` as a TOML value, or return it unchanged if it is not valid TOML."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except ValueError, RecursionError:
        return text  # the shell strips the quotes of a string


def _set_nested_value(
    explicit_values: Any, all_values: Any, key_path: list[str], value: Any, key: str
) -> Any:
    """Return a copy of `explicit_values` with `value` at `key_path`. `all_values` includes the defaults."""
    if not key_path:
        return [value] if isinstance(all_values, tuple) and not isinstance(value, list) else value
    component, *remaining_path = key_path
    if not isinstance(all_values, tuple):
        all_values = all_values if isinstance(all_values, dict) else {}
        explicit_values = explicit_values if isinstance(explicit_values, dict) else {}
        names = (*all_values, *explicit_values)
        name = next((name for name in names if name.lower() == component.lower()), component)
        child = _set_nested_value(explicit_values.get(name), all_values.get(name), remaining_path, value, key)
        return explicit_values | {name: child}
    items = list(explicit_values or ({} if isinstance(item, dict) else item for item in all_values))
    is_index = component.isdecimal()
    if not items or (is_index and not 1 <= int(component) <= len(items)):
        raise InputError(f"{key}: index out of range; the list has {len(items)} items, counted from 1")
    # Without an index, the override applies to every item.
    item_path = remaining_path if is_index else key_path
    for index in [int(component) - 1] if is_index else range(len(items)):
        all_item_values = all_values[min(index, len(all_values) - 1)] if all_values else None
        items[index] = _set_nested_value(items[index], all_item_values, item_path, value, key)
    return items


def format_overrides(settings: Settings) -> list[str]:
    """Return the KEY=VALUE strings with which `apply_overrides` turns the defaults into `settings`."""

    def collect_overrides(value: Any, default: Any, key: str) -> Iterable[str]:
        if isinstance(value, dict) and isinstance(default, dict):
            for name in value:
                yield from collect_overrides(value[name], default[name], f"{key}.{name}")
        elif value != default:
            yield f"{key[1:]}={format_inline_toml(value)}"

    defaults = type(settings)().model_dump(mode="json")
    return list(collect_overrides(settings.model_dump(mode="json"), defaults, ""))


def format_inline_toml(value: Any) -> str:
    """Format a JSON-compatible `value` as inline TOML, omitting dict items that are None."""
    if isinstance(value, dict):
        pairs = (f"{key} = {format_inline_toml(item)}" for key, item in value.items() if item is not None)
        return "{ " + ", ".join(pairs) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(format_inline_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def list_referenced_files(settings: Any) -> list[Path]:
    """Return every Path in `settings` and its nested sections."""
    if isinstance(settings, Settings):
        settings = tuple(vars(settings).values())
    if isinstance(settings, tuple):
        return [path for value in settings for path in list_referenced_files(value)]
    return [settings] if isinstance(settings, Path) else []
