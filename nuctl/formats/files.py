"""Size-limited reads, atomic writes and validation of output paths."""

import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nuctl.errors import InputError, NuctlError
from nuctl.file_tracking import PathSet, record_input, record_output, take_ownership

MAX_TEXT_BYTES = 256 * 2**20

PathLike = str | os.PathLike[str]


def format_os_error(error: OSError) -> str:
    """Return the lower-case `strerror` message of `error`, without any text that a library added."""
    return os.strerror(error.errno).lower() if error.errno else str(error)


def read_text(path: Path, *, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Read a UTF-8 file. Raises InputError if it is unreadable or larger than `max_bytes`."""
    record_input(path)
    try:
        if (size := path.stat().st_size) > max_bytes:
            raise InputError(f"{path}: has {size:,} bytes, over the limit of {max_bytes // 2**20} MiB")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {format_os_error(error)}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: byte {error.start} is not UTF-8 text; save the file as UTF-8") from error


def get_file_identity(path: Path) -> tuple[int, ...]:
    """Return a key that changes when the file is rewritten, but not with its name or the reading host."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def list_directory(directory: Path) -> list[str]:
    """Return the names in `directory`, or [] if it does not exist. Unlike glob, propagate I/O errors."""
    try:
        return [path.name for path in directory.iterdir()]
    except FileNotFoundError, NotADirectoryError:
        return []


def validate_output_paths(
    *outputs: PathLike | None, force: bool, inputs: Iterable[PathLike | None] = ()
) -> None:
    """Raise InputError if an output collides with an input or another output, or exists and `force` is False.

    The inputs are the files that the current call opens, before or after this check (see `file_tracking`),
    and `inputs`, with every path under them. Call this before any computation starts.
    """
    reserved_paths = PathSet(Path(path) for path in inputs if path)
    for path in map(Path, filter(None, outputs)):
        if path.is_dir():
            raise InputError(f"{path}: is a directory; the output path must name a file")
        reserved_paths.reject_collision(path)
        reserved_paths.add(path)
        record_output(path)
        validate_parent_directories(path)
        if path.exists() and not force:
            raise InputError(f"{path}: already exists; choose another path, or replace it with `force=True`")


def validate_parent_directories(path: Path) -> None:
    """Raise InputError if a parent of `path` is a file."""
    if parent_file := next((parent for parent in path.parents if parent.is_file()), None):
        raise InputError(f"{parent_file}: is a file, but a directory is needed for {path.name}")


@contextmanager
def convert_input_errors() -> Iterator[None]:
    """Re-raise InputError as NuctlError.

    Use after the first write, because exit code 2 guarantees that no file was modified.
    """
    try:
        yield
    except InputError as error:
        raise NuctlError(str(error)) from error


@contextmanager
def create_directory_with_rollback(directory: Path) -> Iterator[None]:
    """Create `directory` and its parents. On InputError, remove the new directories that are still empty."""
    new_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except InputError:
        with suppress(OSError):
            for path in new_directories:
                path.rmdir()
        raise


def is_temporary_file(name: str) -> bool:
    """Return whether `name` matches the temporary file names of `write_atomically`."""
    return bool(re.fullmatch(r"\.[0-9a-f]{32}\.part", name))


@contextmanager
def write_atomically(path: Path, *, temporary_directory: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block raises no exception.

    The temporary file is in `temporary_directory`, or by default in the parent directory of `path`.
    """
    if is_temporary_file(path.name):  # nested call: the outer call renames, and reports the final path
        yield path
        return
    take_ownership(path)
    temporary_path = (temporary_directory or path.parent) / f".{uuid.uuid4().hex}.part"
    try:
        with create_directory_with_rollback(path.parent):
            try:
                yield temporary_path
                with temporary_path.open("rb+") as stream:
                    os.fsync(stream.fileno())
                temporary_path.replace(path)
            finally:
                with suppress(OSError):
                    temporary_path.unlink()
    except OSError as error:
        raise NuctlError(f"{path}: cannot be written: {format_os_error(error)}") from error


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
