"""Guards the output directory of `pack` and `export`: no user file is overwritten, and a failed run is cleaned up."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from overspill.errors import InputError, StorageError
from overspill.packed_store.manifest import LOCK_FILE, MANIFEST_FILE
from overspill.packed_store.writer import WriterLock
from overspill.platform.atomic_file import TEMP_FILE_PATTERN
from overspill.sizes import format_size

_EXPORT_LOCK_FILE = "overspill.exporting"  # Its presence marks an unfinished export.
_IGNORED_NAMES = {"lost+found", ".DS_Store"}  # The system creates these in a directory that is otherwise empty.


@contextmanager
def lock_pack_directory(directory: Path) -> Iterator[None]:
    """Hold the `WriterLock` of `directory`, which must be new, empty, or a store without a manifest yet."""
    _check_pack_directory(directory)  # Before locking, which would leave a lock file among the user's files.
    with WriterLock(directory).acquire():
        _check_pack_directory(directory)  # Another process may have finished a store during the wait.
        yield


@contextmanager
def lock_export_directory(directory: Path, output_names: Collection[str]) -> Iterator[None]:
    """Lock `directory`, which must be new or empty, or hold only the files of a killed export."""
    unexpected_names = _create_and_list_directory(directory)
    if _EXPORT_LOCK_FILE in unexpected_names:
        temporary_names = [path.name for path in directory.glob(TEMP_FILE_PATTERN)]
        unexpected_names -= {_EXPORT_LOCK_FILE, *output_names, *temporary_names}
    if unexpected_names:
        raise _make_not_empty_error(directory)
    lock = FileLock(directory / _EXPORT_LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"another export is writing to {directory}: wait for it, or specify a new directory") from None
    try:
        yield
    finally:
        lock.release()
        (directory / _EXPORT_LOCK_FILE).unlink(missing_ok=True)


@contextmanager
def remove_on_failure(directory: Path, names: Collection[str]) -> Iterator[None]:
    """Remove `names` and temporary files on entry, since a killed run leaves them, and again if the block raises."""

    def remove_files() -> None:
        for name in names:
            (directory / name).unlink(missing_ok=True)
        for path in list(directory.glob(TEMP_FILE_PATTERN)):
            path.unlink(missing_ok=True)

    remove_files()
    try:
        yield
    except BaseException:
        with suppress(OSError):
            remove_files()
        raise


def check_free_space(directory: Path, size_bytes: int) -> None:
    free_bytes = shutil.disk_usage(directory).free
    if free_bytes < size_bytes:
        raise StorageError(f"{directory} has {format_size(free_bytes)} free, and needs {format_size(size_bytes)}")


def _check_pack_directory(directory: Path) -> None:
    names = _create_and_list_directory(directory)
    is_unfinished_store = LOCK_FILE in names and MANIFEST_FILE not in names
    if names and not is_unfinished_store:
        raise _make_not_empty_error(directory)


def _create_and_list_directory(directory: Path) -> set[str]:
    directory.mkdir(parents=True, exist_ok=True)
    return {path.name for path in directory.iterdir()} - _IGNORED_NAMES


def _make_not_empty_error(directory: Path) -> InputError:
    return InputError(f"{directory} is not empty, and nothing is overwritten: specify a new or empty directory")
