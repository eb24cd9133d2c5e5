"""Resolves `--cache-dir`, `--disk`, `--persist` and `--key-file` to a page store, a disk quota and a secret."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_config_path

from overspill import platform
from overspill.checkpoint import Checkpoint
from overspill.checkpoint.types import get_file_signatures
from overspill.errors import InputError
from overspill.kv_cache.prefix.directory_backend import DirectoryBackend
from overspill.kv_cache.prefix.page_format import PAGE_FORMAT_VERSION
from overspill.kv_cache.prefix.page_store import EncryptedPageStore
from overspill.kv_cache.prefix.ring_file_backend import RingFileBackend
from overspill.sizes import GIB, parse_size
from overspill.storage.disk_quota import DiskQuota, get_drive_usage
from overspill.storage.keys import compute_keyed_hash, create_key_file, generate_key, read_key_file

# The quota without `--disk`.
_DEFAULT_MAX_BYTES = 16 * GIB
_DEFAULT_MIN_FREE_BYTES = GIB
_DEFAULT_FREE_SPACE_DIVISOR = 4

_MAX_MODEL_NAME_LENGTH = 80


class KvStorageConfig(NamedTuple):
    page_store: EncryptedPageStore | None  # None if there is no disk space for prefix entries.
    secret: bytes  # All block hashes and page keys derive from it.
    is_persistent: bool


def get_page_directory(cache_dir: Path) -> Path:
    """Return the directory of the pages that `--persist` keeps."""
    return DiskQuota(cache_dir).page_directory


def get_swap_quota(cache_dir: Path, disk: str | int | None) -> DiskQuota:
    """Return the quota of temporary KV. Without `disk` it is 0 on a RAM-backed filesystem, where it saves no memory."""
    if disk is None and platform.is_ram_backed(cache_dir):
        return DiskQuota(cache_dir)
    return _resolve_quota(cache_dir, disk)


def create_temporary_storage(cache_dir: Path, disk: str | int | None) -> KvStorageConfig:
    """Create storage under a random secret. No file is created until a page is written."""
    quota = get_swap_quota(cache_dir, disk)
    page_store = EncryptedPageStore(RingFileBackend(quota)) if quota.limit_bytes else None
    return KvStorageConfig(page_store, generate_key(), is_persistent=False)


def create_persistent_storage(
    cache_dir: Path, disk: str | int | None, key_file: Path | None, checkpoint: Checkpoint, numerics_id: str
) -> KvStorageConfig:
    """Create storage whose pages match only for the same key, checkpoint, `numerics_id` and page format."""
    page_directory = get_page_directory(cache_dir)
    key_file = key_file or user_config_path("overspill") / "key"
    if key_file.resolve().is_relative_to(page_directory.resolve()):
        raise InputError(
            f"the key file {key_file} is beside the pages that it encrypts: move it out of {page_directory}"
        )
    quota = _resolve_quota(cache_dir, disk)
    if disk is not None and not quota.limit_bytes:
        raise InputError("--persist has no disk space for KV, because --disk is 0: raise --disk")
    create_key_file(key_file)
    secret = compute_keyed_hash(
        read_key_file(key_file),
        b"model",
        _encode_checkpoint_identity(checkpoint),
        numerics_id.encode(),
        bytes([PAGE_FORMAT_VERSION]),
    )
    try:
        page_store = EncryptedPageStore(DirectoryBackend(quota, _make_model_directory_name(checkpoint.path, secret)))
    except OSError as error:
        raise InputError(f"cannot keep KV in {page_directory}: {error.strerror or error}") from error
    return KvStorageConfig(page_store, secret, is_persistent=True)


def _resolve_quota(cache_dir: Path, disk: str | int | None) -> DiskQuota:
    drive = get_drive_usage(cache_dir)
    if disk is not None:
        return DiskQuota(cache_dir, parse_size(disk, drive.total_bytes))
    usage = DiskQuota(cache_dir).measure_usage()
    limit_bytes = min((drive.free_bytes + usage.total_bytes) // _DEFAULT_FREE_SPACE_DIVISOR, _DEFAULT_MAX_BYTES)
    # The default follows the free space, so it must not fall below the stored pages, which would delete them.
    return DiskQuota(cache_dir, max(limit_bytes, usage.page_bytes), _DEFAULT_MIN_FREE_BYTES)


def _encode_checkpoint_identity(checkpoint: Checkpoint) -> bytes:
    signatures = get_file_signatures({tensor.file for tensor in checkpoint.tensors.values()})
    # A GGUF file contains its configuration, but `config.json` can change independently of the weights.
    config = checkpoint.config if checkpoint.format == "safetensors" else False
    return json.dumps([signatures, config], sort_keys=True).encode()


def _make_model_directory_name(checkpoint_path: Path, secret: bytes) -> str:
    model_name = checkpoint_path.name
    if checkpoint_path.parent.name == "snapshots":  # The Hub's cache: models--OWNER--NAME/snapshots/REVISION.
        model_name = checkpoint_path.parent.parent.name.removeprefix("models--")
    safe_name = re.sub(r"[^A-Za-z0-9_.-]", "_", model_name)[:_MAX_MODEL_NAME_LENGTH]
    suffix = compute_keyed_hash(secret, b"folder").hex()[:12]
    return f"{safe_name}-{suffix}"
