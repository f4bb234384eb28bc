"""The mapping between the keys of an HDF5 file and the fields of a record."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from nuctl.formats.hdf5 import ArraySpec, FileReader


class RecordLayout[Record]:
    """Stores a dataclass or a NamedTuple under declared keys.

    The keys of `entries` define the file format; the field names do not. By default an entry's field is the
    last component of its key, without `prefix`. To rename a field, set `ArraySpec.field` and keep the key. A
    field that is renamed without that raises TypeError when its layout is built.
    """

    def __init__(
        self, record_type: type[Record], entries: Mapping[str, ArraySpec], *, prefix: str = ""
    ) -> None:
        self.record_type, self.entries = record_type, dict(entries)
        self._field_by_key = {
            key: entry.field or key.rpartition("/")[2].removeprefix(prefix) for key, entry in entries.items()
        }
        self._field_names = _get_field_names(record_type)
        for key, field_name in self._field_by_key.items():
            if field_name not in self._field_names:
                raise TypeError(
                    f"key '{key}' maps to the field '{field_name}', which {record_type.__name__} does not "
                    "have; set ArraySpec.field"
                )

    @property
    def optional_entries(self) -> dict[str, ArraySpec]:
        """The entries for a format in which the record is optional."""
        return {key: entry._replace(optional=True) for key, entry in self.entries.items()}

    def serialize(self, record: Record | None) -> dict[str, Any]:
        """Return the record's values by key, or no values if `record` is None."""
        if record is None:
            return {}
        return {key: getattr(record, field_name) for key, field_name in self._field_by_key.items()}

    def read(self, file: FileReader, group: str = "", /, **other_fields: Any) -> Record:
        """Read the record whose keys are prefixed by `group`. Arrays without axes become Python scalars.

        `other_fields` must supply every field that has no entry, including those with defaults.
        Raises InputError if a key that is not optional is missing.
        """
        if unassigned := self._field_names - {*self._field_by_key.values(), *other_fields}:
            raise TypeError(f"{self.record_type.__name__}.{min(unassigned)} has no entry and no value")
        values = {}
        for key, field_name in self._field_by_key.items():
            array = file.get(group + key) if self.entries[key].optional else file[group + key]
            values[field_name] = array.item() if array is not None and array.ndim == 0 else array
        return self.record_type(**values, **other_fields)

    def read_optional(self, file: FileReader, group: str = "") -> Record | None:
        """Return None if the file has none of the keys. A partly stored record raises InputError."""
        return self.read(file, group) if any(group + key in file for key in self.entries) else None


def prefix_specs(prefix: str, specs: Mapping[str, ArraySpec]) -> dict[str, ArraySpec]:
    """Return `specs` with `prefix` before every key and every axis, to store a second record of one type."""
    return {
        prefix + key: spec._replace(axes=" ".join(prefix + axis for axis in spec.axes.split()))
        for key, spec in specs.items()
    }


def _get_field_names(record_type: Any) -> set[str]:
    if dataclasses.is_dataclass(record_type):
        return {field.name for field in dataclasses.fields(record_type)}
    return set(record_type._fields)
