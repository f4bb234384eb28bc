"""docs/formats.md agrees with the stored files of the latest format."""

import re
from pathlib import Path

import pytest

import nuctl
from nuctl.formats.hdf5 import describe_arrays, read_header

FORMAT_2_DIRECTORY = Path(__file__).with_name("released") / "2.0"


@pytest.fixture(scope="module")
def reference_page(checkout):
    return (checkout / "docs/formats.md").read_text()


def test_every_stored_kind_and_array_is_documented(reference_page):
    for path in FORMAT_2_DIRECTORY.rglob("*.h5"):
        assert f"\n### {read_header(path).kind.capitalize()}\n" in reference_page, path
        for key in describe_arrays(path):
            key_in_group = re.sub(r"^data\d+/", "", key)
            assert re.search(rf"\| `(data1/)?{key_in_group}` \|", reference_page), f"{path}: {key}"


def test_documented_dataset_groups_exist_in_joint_run(reference_page):
    stored_groups = {
        key.partition("/")[0] for key in describe_arrays(FORMAT_2_DIRECTORY / "joint/run/run.h5")
    }
    documented_groups = set(re.findall(r"`(data\d+)/`", reference_page))
    assert documented_groups and documented_groups <= stored_groups


@pytest.mark.parametrize(
    ("source", "heading"), [("prompt/bands.h5", "Tables and JSON"), ("yields/prediction.h5", "Yield tables")]
)
def test_csv_columns_are_documented(reference_page, source, heading):
    section = reference_page.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    columns = nuctl.load(FORMAT_2_DIRECTORY / source).to_dataframe().columns
    assert [column for column in columns if f"`{column}`" not in section] == []
