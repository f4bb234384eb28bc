"""Text extraction from plain files, compressed files, archives, directories and workbooks."""

import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from nuctl.errors import InputError
from nuctl.file_tracking import record_input
from nuctl.formats.files import MAX_TEXT_BYTES, format_os_error
from nuctl.formats.workbooks import iter_sheets

TAR_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.xz", ".tar.bz2", ".tar.zst")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
# Tried in order, unless a byte-order mark indicates UTF-16. Statistical detection fails on short tables.
ENCODINGS = ["utf-8", "windows-1252", "latin-1"]
# Memory and time grow with the lines and the files of an input, however few bytes they have.
MAX_LINES, MAX_MEMBERS = 10_000_000, 20_000
_CORRUPTION_ERRORS = [
    EOFError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    RuntimeError,
]
with suppress(ImportError):  # Python can be built without zstd
    from compression.zstd import ZstdError

    _CORRUPTION_ERRORS.append(ZstdError)


class Document(NamedTuple):
    """The decoded text of one file, archive member or worksheet."""

    name: str  # used in error messages
    text: str


def read_documents(path: Path) -> list[Document]:
    """Return the text of `path`, or of each of its files or sheets. Raises InputError if all are empty."""
    documents = list(iter_documents(path))
    if all(is_blank(document) for document in documents):
        raise InputError(f"{path}: is empty")
    return documents


def iter_documents(path: Path) -> Generator[Document]:
    """Yield the text of `path`, of each file of an archive or a directory, or of each sheet as CSV.

    Raises InputError if `path` is unreadable, or if all its documents together exceed a size limit.
    """
    record_input(path)
    with _convert_read_errors(path):
        if is_workbook(path):
            yield from (Document(*sheet) for sheet in iter_sheets(path))
        else:
            yield from _iter_decoded_streams(path)


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in WORKBOOK_SUFFIXES


def is_blank(document: Document) -> bool:
    return not document.text or document.text.isspace()


@contextmanager
def _convert_read_errors(name: object) -> Iterator[None]:
    """Re-raise an I/O or decompression error as an InputError that starts with `name`."""
    try:
        yield
    except (OSError, *_CORRUPTION_ERRORS) as error:
        if isinstance(error, OSError) and error.errno:
            raise InputError(f"{name}: {format_os_error(error)}") from error
        raise InputError(f"{name}: is truncated or damaged") from error


def _iter_decoded_streams(path: Path) -> Iterator[Document]:
    """Decode each stream of `path` and normalize its line endings."""
    from bs4.dammit import UnicodeDammit

    byte_count = line_count = 0
    for member_count, (name, stream) in enumerate(_iter_streams(path), start=1):
        if member_count > MAX_MEMBERS:
            raise InputError(f"{path}: is over the limit of {MAX_MEMBERS:,} files")
        with _convert_read_errors(name):
            content = stream.read(MAX_TEXT_BYTES - byte_count + 1)
        if (byte_count := byte_count + len(content)) > MAX_TEXT_BYTES:
            raise InputError(f"{path}: uncompressed size is over the limit of {MAX_TEXT_BYTES // 2**20} MiB")
        text = UnicodeDammit(content, user_encodings=ENCODINGS).unicode_markup or ""
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        if (line_count := line_count + text.count("\n")) > MAX_LINES:
            raise InputError(f"{path}: is over the limit of {MAX_LINES:,} lines")
        yield Document(name, text)


def _iter_streams(path: Path) -> Iterator[tuple[str, IO[bytes] | Any]]:
    """Yield the name and the decompressed stream of `path`, or of each of its files that is not hidden."""
    if path.is_dir():
        for file_path in _iter_directory_files(path):
            record_input(file_path)  # it may be a link to a file outside the directory
            with _convert_read_errors(file_path):
                yield from _iter_streams(file_path)
    elif path.name.lower().endswith(TAR_SUFFIXES):
        with tarfile.open(path) as tar_archive:
            for member in tar_archive:
                if member.isfile() and not _is_hidden(member.name):
                    yield f"{path}, {member.name}", tar_archive.extractfile(member)
    elif path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as zip_archive:
            for member_info in zip_archive.infolist():
                if not member_info.is_dir() and not _is_hidden(member_info.filename):
                    yield f"{path}, {member_info.filename}", zip_archive.open(member_info)
    else:
        from fsspec.core import OpenFile
        from fsspec.implementations.local import LocalFileSystem

        # fsspec.open would interpret the path as a URL or a glob pattern.
        with OpenFile(LocalFileSystem(), str(path.absolute()), compression="infer") as stream:
            yield str(path), stream


def _iter_directory_files(directory: Path) -> Iterator[Path]:
    """Yield the files below `directory` in sorted order. A dangling link is yielded, and fails to open."""
    for path in sorted(directory.iterdir()):
        if _is_hidden(path.name):
            continue
        if path.is_dir():
            yield from _iter_directory_files(path)
        elif path.is_file() or not path.exists():  # a pipe would block
            yield path


def _is_hidden(name: str) -> bool:
    return Path(name).name.startswith(".")
