"""Opens a model argument, which names either an ordinary checkpoint or a packed store."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, override

from overspill.checkpoint import Checkpoint, SourceFile, open_checkpoint
from overspill.checkpoint.file_selection import CONFIG_FILE, WeightFiles
from overspill.checkpoint.gguf_format import open_gguf
from overspill.checkpoint.safetensors_format import open_safetensors
from overspill.checkpoint.types import ConfigChecker, PreviewCallback
from overspill.checkpoint.validation import make_checkpoint_error, read_json
from overspill.errors import InputError
from overspill.memory.arena import allocate_temporary_buffer, view_host_memory
from overspill.packed_store.key_usage import record_encrypted_store, was_encrypted_store
from overspill.packed_store.manifest import LOCK_FILE, MANIFEST_FILE, Manifest, RecordRange
from overspill.packed_store.reader import PackedStore, PackedStoreReader
from overspill.paths import StrPath, expand_user_path
from overspill.storage.keys import read_key_file
from overspill.storage.weight_source import WeightSource


def open_model(
    model: StrPath,
    key_file: StrPath | None,
    check_config: ConfigChecker,
    notify: Callable[[str], None],
    preview: PreviewCallback | None = None,
    *,
    allow_unencrypted: bool = False,
) -> tuple[Checkpoint, WeightSource]:
    """Read the headers of `model`. See `open_checkpoint` for the callbacks.

    With `key_file`, `model` must be an encrypted store. `allow_unencrypted` also admits an ordinary checkpoint, for a
    caller that uses the key for persistent KV.
    """
    store = find_store(model, key_file)
    if key_file:
        model_path = expand_user_path(model)
        _check_encryption(model_path, store, expand_user_path(key_file), allow_unencrypted=allow_unencrypted)
    if store:
        return _read_store_headers(store, check_config), store
    checkpoint = open_checkpoint(model, check_config=check_config, notify=notify, preview=preview)
    return checkpoint, WeightSource(checkpoint.tensors.values())


def find_store(model: StrPath, key_file: StrPath | None) -> PackedStore | None:
    """Load the manifest of the packed store `model`, or return None if `model` is not a store."""
    directory = expand_user_path(model).absolute()
    # Unlike Path.exists, os.path.exists never raises, whatever the user has typed.
    has_store_file = any(os.path.exists(directory / name) for name in (MANIFEST_FILE, LOCK_FILE))  # noqa: PTH110
    if not os.fspath(model) or not has_store_file:
        return None
    if not (directory / MANIFEST_FILE).exists():
        raise make_checkpoint_error(directory, "is a store whose packing never finished; run `overspill pack` again")
    key = read_key_file(expand_user_path(key_file)) if key_file else None
    return PackedStore(Manifest.load(directory, key))


def _check_encryption(path: Path, store: PackedStore | None, key_file: Path, *, allow_unencrypted: bool) -> None:
    """Unencrypted weights are unauthenticated, so they must not load where the user expects an encrypted store."""
    if store and store.manifest.is_encrypted:
        record_encrypted_store(path, read_key_file(key_file))
    elif store:
        raise InputError(f"the store {path} is not encrypted: if that is expected, omit --key-file")
    elif not allow_unencrypted:
        raise InputError(f"--key-file is for an encrypted store or for --persist, and {path} is not encrypted")
    elif os.path.lexists(key_file) and was_encrypted_store(path, read_key_file(key_file)):
        raise InputError(
            f"{path} is not encrypted, but it was a store encrypted with {key_file}: "
            "if that is expected, omit --key-file or give another"
        )


def _read_store_headers(store: PackedStore, check_config: ConfigChecker) -> Checkpoint:
    """Run the ordinary header parsers on streams that reassemble the original files from records."""
    directory = store.manifest.directory
    file_names = list(store.manifest.file_sizes)
    with closing(store.open_reader()) as reader:

        @contextmanager
        def open_packed_file(path: Path) -> Iterator[tuple[BinaryIO, SourceFile]]:
            if path.name not in file_names:
                raise make_checkpoint_error(directory, f"lacks {path.name}; pack the model again")
            file_index = file_names.index(path.name)
            stream = io.BufferedReader(_PackedFileStream(store, reader, file_index))
            yield stream, store.original_files[file_index]

        if store.manifest.checkpoint_format == "gguf":
            return open_gguf(directory / file_names[0], open_packed_file)
        config = read_json(directory / CONFIG_FILE)
        check_config(config)
        return open_safetensors(directory, config, WeightFiles("safetensors", file_names), open_packed_file)


class _PackedFileStream(io.RawIOBase):
    """Reads one of the original files sequentially, with one of its ranges in memory at a time."""

    def __init__(self, store: PackedStore, reader: PackedStoreReader, file_index: int) -> None:
        self._manifest = store.manifest
        self._reader = reader
        self._remaining_ranges = store.manifest.find_ranges(file_index, 0, store.original_files[file_index].size_bytes)
        self._current_range_data = io.BytesIO()

    @override
    def readable(self) -> bool:
        return True

    @override
    def readinto(self, target: Any) -> int:
        if read_bytes := self._current_range_data.readinto(target):
            return read_bytes
        record_range = next(self._remaining_ranges, None)
        if record_range is None:
            return 0
        self._current_range_data = self._read_range(record_range)
        return self._current_range_data.readinto(target)

    def _read_range(self, record_range: RecordRange) -> io.BytesIO:
        file_range, record_index, record_offset = record_range
        with allocate_temporary_buffer(self._manifest.get_slot_bytes(record_index)) as address:
            self._reader.read_record(record_index, address)
            return io.BytesIO(view_host_memory(address + record_offset, file_range.size_bytes))
