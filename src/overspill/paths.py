"""Resolves the paths that users pass as arguments and options."""

import os
from pathlib import Path

from platformdirs import user_cache_path

type StrPath = str | os.PathLike[str]


def expand_user_path(path: StrPath) -> Path:
    """Expand a leading `~`. Unlike `Path.expanduser`, leave `~name` unchanged if there is no such user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def get_cache_directory(cache_dir: StrPath | None) -> Path:
    """Return the `cache_dir` option as a path, or the user's default cache directory if it is unset."""
    return expand_user_path(cache_dir or user_cache_path("overspill"))


def find_local_path(model: str) -> Path | None:
    """Return `model` as an absolute path, including any `:TAG` suffix, or None if it names no local file."""
    untagged_model = model.rpartition(":")[0]
    for candidate in (model, untagged_model):
        if candidate and os.path.exists(expand_user_path(candidate)):  # noqa: PTH110 (it never raises)
            return expand_user_path(model).absolute()
    return None
