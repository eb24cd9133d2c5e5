"""The public functions for packed stores: `pack`, `export` and `keygen`."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

from overspill.budget.free_memory import resolve_memory_budget
from overspill.errors import InputError
from overspill.models.registry import check_stored_constants
from overspill.packed_store.converter import ProgressCallback, export_store, pack_checkpoint
from overspill.packed_store.key_usage import record_encrypted_store
from overspill.packed_store.loader import find_store, open_model
from overspill.packed_store.reader import PackedStore
from overspill.paths import StrPath, expand_user_path
from overspill.storage.keys import create_key_file, read_key_file

_LOG = logging.getLogger("overspill")


def pack(
    model: StrPath,
    output_directory: StrPath,
    *,
    key_file: StrPath | None = None,
    memory: str | int | None = None,
    notify: Callable[[str], None] = _LOG.info,
    progress: ProgressCallback = lambda done_bytes, total_bytes: None,
) -> None:
    """Convert `model` to a packed store in `output_directory`. With `key_file`, encrypt its weights."""
    budget_bytes = resolve_memory_budget(memory)
    store_directory = expand_user_path(output_directory)
    key = None if key_file is None else _read_key_for_new_store(key_file, store_directory)
    if find_store(model, key_file):
        raise InputError(f"{os.fspath(model)} is already a store: `overspill export` it, and pack the result")
    checkpoint, weight_source = open_model(model, None, _accept_any_config, notify)
    check_stored_constants(checkpoint)
    pack_checkpoint(checkpoint, weight_source, store_directory, key, budget_bytes, progress)
    if key:
        record_encrypted_store(store_directory, key)


def export(
    store: StrPath,
    output_directory: StrPath,
    *,
    key_file: StrPath | None = None,
    memory: str | int | None = None,
    progress: ProgressCallback = lambda done_bytes, total_bytes: None,
) -> None:
    """Write the safetensors or GGUF files of `store` to `output_directory`, unencrypted and with all updates."""
    if not find_store(store, key_file):
        raise InputError(f"{os.fspath(store)} is not a store that `overspill pack` made")
    checkpoint, weight_source = open_model(store, key_file, _accept_any_config, _LOG.info)
    assert isinstance(weight_source, PackedStore)
    export_store(checkpoint, weight_source, expand_user_path(output_directory), resolve_memory_budget(memory), progress)


def keygen(key_file: StrPath) -> None:
    """Create `key_file` with a new random key. An existing file is an error."""
    if not create_key_file(expand_user_path(key_file)):
        raise InputError(f"{os.fspath(key_file)} exists, and a key is never overwritten: specify a new file")


def _read_key_for_new_store(key_file: StrPath, store_directory: Path) -> bytes:
    key_path = expand_user_path(key_file)
    if key_path.resolve().is_relative_to(store_directory.resolve()):
        raise InputError(
            f"the key file {key_file} is inside the store that it encrypts: move it out of {store_directory}"
        )
    if not key_path.exists():
        raise InputError(f"the key file {key_file} does not exist: create it with `overspill keygen`")
    return read_key_file(key_path)


def _accept_any_config(config: object) -> None:
    """Packing copies bytes, so it also supports architectures that the engine cannot run."""
