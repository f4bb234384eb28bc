"""Shard files. Each name encodes an item range, so a directory listing shows which items are done."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from nuctl.formats.files import list_directory

SHARDS_DIRECTORY = "shards"
_SHARD_NAME_PATTERN = re.compile(r"(\d+)-(\d+)\.h5", re.ASCII)


class Shard(NamedTuple):
    """A shard file and the indices of the items that it contains."""

    items: range
    path: Path


def get_shard_path(run_directory: Path, items: range) -> Path:
    return run_directory / SHARDS_DIRECTORY / f"{items.start}-{items.stop}.h5"


def list_shards(run_directory: Path) -> list[Shard]:
    """Return a run's shards, sorted by first item. They may overlap, so readers must deduplicate items."""
    directory = run_directory / SHARDS_DIRECTORY
    matches = filter(None, map(_SHARD_NAME_PATTERN.fullmatch, list_directory(directory)))
    shards = (Shard(range(int(match[1]), int(match[2])), directory / match[0]) for match in matches)
    non_empty_shards = (shard for shard in shards if shard.items)
    return sorted(non_empty_shards, key=lambda shard: (shard.items.start, shard.items.stop))


def find_missing_ranges(done_ranges: Iterable[range], total_count: int) -> list[range]:
    """Return the ranges of indices below `total_count` that no range in `done_ranges` covers."""
    gaps, next_index = [], 0
    for items in sorted(done_ranges, key=lambda items: items.start):
        gaps.append(range(next_index, min(items.start, total_count)))
        next_index = max(next_index, items.stop)
    return [gap for gap in (*gaps, range(next_index, total_count)) if gap]


def split_ranges(ranges: Iterable[range], size: int) -> list[range]:
    """Split `ranges` at the multiples of `size`, so that blocks stay aligned after an unaligned start."""
    return [
        range(max(start, items.start), min(start + size, items.stop))
        for items in ranges
        for start in range(items.start - items.start % size, items.stop, size)
    ]


def count_items(ranges: Iterable[range]) -> int:
    return sum(map(len, ranges))
