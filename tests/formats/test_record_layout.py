"""The keys of a file do not depend on the field names of its record."""

from dataclasses import dataclass

import numpy as np
import pytest

from nuctl.formats.hdf5 import ArraySpec, Format, describe_arrays
from nuctl.formats.records import RecordLayout

ENTRIES = {"fit/value": ArraySpec("bin", "1", ""), "fit/place": ArraySpec("", "1", "", optional=True)}
FORMAT = Format("test", (1, 0), ENTRIES)


@dataclass
class RenamedRecord:
    value: np.ndarray
    index: int | None = None


def test_renamed_field_without_mapping_raises_type_error():
    with pytest.raises(TypeError, match="'fit/place' maps to the field 'place'"):
        RecordLayout(RenamedRecord, ENTRIES)


def test_renamed_field_round_trips_under_original_key(tmp_path):
    layout = RecordLayout(
        RenamedRecord, ENTRIES | {"fit/place": ENTRIES["fit/place"]._replace(field="index")}
    )
    FORMAT.write(tmp_path / "file.h5", layout.serialize(RenamedRecord(np.arange(2), 7)), settings={})
    assert describe_arrays(tmp_path / "file.h5").keys() == ENTRIES.keys()
    with FORMAT.open(tmp_path / "file.h5") as file:
        record = layout.read(file)
    assert (record.value.tolist(), record.index) == ([0, 1], 7)


def test_undeclared_field_or_key_raises(tmp_path):
    FORMAT.write(tmp_path / "file.h5", {"fit/value": np.arange(2)}, settings={})
    with FORMAT.open(tmp_path / "file.h5") as file:
        assert file.get("fit/place") is None
        with pytest.raises(KeyError, match="fit/index"):
            file.get("fit/index")
        with pytest.raises(TypeError, match=r"RenamedRecord\.index has no entry"):
            RecordLayout(RenamedRecord, {"fit/value": ENTRIES["fit/value"]}).read(file)


def test_write_without_required_array_raises_and_leaves_no_file(tmp_path):
    with pytest.raises(ValueError, match="required array 'fit/value'"):
        FORMAT.write(tmp_path / "file.h5", {"fit/value": None, "fit/place": 1}, settings={})
    assert list(tmp_path.iterdir()) == []
