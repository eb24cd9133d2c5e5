"""Records which paths have held a store encrypted with a key.

With --persist, --key-file is also valid for an ordinary checkpoint. Only a marker can show that such a checkpoint has
replaced an encrypted store. The marker is an empty file in the config directory, named by a keyed hash of the path.
"""

import contextlib
import os
from pathlib import Path

from platformdirs import user_config_path

from overspill.storage.keys import compute_keyed_hash


def record_encrypted_store(directory: Path, key: bytes) -> None:
    marker = _get_marker_path(directory, key)
    with contextlib.suppress(OSError):  # A read-only config directory must not prevent loading.
        marker.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        marker.touch()


def was_encrypted_store(path: Path, key: bytes) -> bool:
    return os.path.lexists(_get_marker_path(path, key))


def _get_marker_path(path: Path, key: bytes) -> Path:
    absolute_path = os.path.abspath(path)  # noqa: PTH100 (Path.resolve would follow a substituted symbolic link)
    marker_name = compute_keyed_hash(key, b"store path", os.fsencode(absolute_path)).hex()
    return user_config_path("overspill") / "stores" / marker_name
