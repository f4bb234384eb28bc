"""Validation of HDF5's global heap, which stores variable-length strings and has no checksum.

HDF5 parses a heap collection by adding up the sizes of its objects. One corrupt size can make that loop
infinite, and it cannot be interrupted, because it runs in C.
"""

import io
import os
import struct
from typing import Any

SIGNATURE = b"GCOL\x01"  # with the version number
ALIGNMENT_BYTES = 8
COLLECTION_HEADER_BYTES = 16  # the last eight hold the size of the collection, including this header
OBJECT_HEADER = struct.Struct("<H6xQ")  # the index and the size of an object
FREE_SPACE_INDEX = 0  # unlike that of other objects, its size includes its header


class HeapValidatingReader(io.BufferedReader):
    """A file object for h5py that raises OSError instead of passing a malformed collection to HDF5."""

    def readinto(self, buffer: Any) -> int:
        """Fill `buffer`, and validate the whole collection if the data start with its signature."""
        byte_count = super().readinto(buffer)
        if bytes(memoryview(buffer)[: len(SIGNATURE)]) == SIGNATURE:
            position = self.tell()
            self._validate_collection(position - byte_count)
            self.seek(position)
        return byte_count

    def _validate_collection(self, start: int) -> None:
        """Raise OSError unless the objects of the collection at byte offset `start` fill it exactly."""
        self.seek(start)
        size = int.from_bytes(self.read(COLLECTION_HEADER_BYTES)[8:], "little")
        if not COLLECTION_HEADER_BYTES <= size <= os.fstat(self.fileno()).st_size - start:
            raise OSError(f"the global heap collection at byte {start} has the invalid size {size}")
        remaining_bytes = size - COLLECTION_HEADER_BYTES
        while remaining_bytes >= OBJECT_HEADER.size:  # a smaller remainder is free space without a header
            self.seek(start + size - remaining_bytes)
            index, object_size = OBJECT_HEADER.unpack(self.read(OBJECT_HEADER.size))
            if index != FREE_SPACE_INDEX:
                object_size += OBJECT_HEADER.size + -object_size % ALIGNMENT_BYTES
            if not 0 < object_size <= remaining_bytes:
                raise OSError(f"object {index} of the global heap collection at byte {start} is malformed")
            remaining_bytes -= object_size
