"""Starts a private Ray cluster that listens only on loopback, or connects to the user's cluster."""

import importlib.util
import logging
import os
import secrets
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from overspill.distributed import reaper
from overspill.errors import InputError, OverspillError
from overspill.sizes import MIB

_OBJECT_STORE_BYTES = 80 * MIB
_MAX_TEMP_PATH_LENGTH = 20  # Ray creates Unix sockets below this directory, and their paths have a length limit.
# Messages up to this size bypass the object store, which can be a file. That keeps prompts and keys off the disk.
_MAX_INLINE_MESSAGE_BYTES = 400 * MIB
_LOGGING_KWARGS: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
_LOCAL_RAY_ENVIRONMENT = {
    # Otherwise Ray probes a public address to find this machine's own, and listens on that.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # The workers enforce their own memory budgets.
}


def init_ray(address: str | None, worker_count: int, cleanup: ExitStack) -> None:
    """Connect to the cluster at `address`, or start a local one if it is None. `cleanup` shuts Ray down.

    Ray reads its environment variables when it is imported, so this must run before any import of it.
    """
    if not importlib.util.find_spec("ray"):
        raise InputError("workers need the ray extra, which requires Python 3.14: pip install '.[ray]'")
    if not address:
        if "ray" in sys.modules:
            raise OverspillError("Ray was imported before init_ray, so it cannot be restricted to this machine")
        os.environ |= _LOCAL_RAY_ENVIRONMENT | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    import ray

    try:
        if address:
            ray.init(address, **_LOGGING_KWARGS)
        else:
            _start_local_ray(worker_count, cleanup)
    except Exception as error:
        action = f"join Ray at {address}" if address else "start Ray"
        raise OverspillError(f"cannot {action}: {error!s:.300}") from error
    finally:
        cleanup.callback(ray.shutdown)  # Registered last, so that it runs before Ray's directory is removed.


def _start_local_ray(worker_count: int, cleanup: ExitStack) -> None:
    import ray

    ray_directory = cleanup.enter_context(_create_ray_directory())
    # Without this file in its home directory, Ray queries a cloud provider's metadata service.
    Path(ray_directory, "ray_bootstrap_config.yaml").write_text("{}")
    cleanup.enter_context(_start_reaper(ray_directory))
    ray_environment = {
        reaper.MARKER_VARIABLE: ray_directory,
        "SPT_NOENV": "1",  # Otherwise Ray's setproctitle overwrites the environment in which the reaper looks.
        "HOME": ray_directory,
        "USERPROFILE": ray_directory,
        "PYTHONUSERBASE": site.getuserbase(),  # The default depends on HOME.
    }
    with _override_environment(ray_environment):
        ray.init(
            "local",
            num_cpus=worker_count,
            resources={"TPU": 0},  # Disables the detection of TPUs.
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            _temp_dir=ray_directory,
            _system_config={
                "max_direct_call_object_size": _MAX_INLINE_MESSAGE_BYTES,
                "task_rpc_inlined_bytes_limit": _MAX_INLINE_MESSAGE_BYTES,
            },
            **_LOGGING_KWARGS,
        )


def _create_ray_directory() -> tempfile.TemporaryDirectory[str]:
    is_default_too_long = len(tempfile.gettempdir()) > _MAX_TEMP_PATH_LENGTH and sys.platform != "win32"
    parent_directory = "/tmp" if is_default_too_long else None
    return tempfile.TemporaryDirectory(prefix="ray-", dir=parent_directory, ignore_cleanup_errors=True)


def _start_reaper(ray_directory: str) -> subprocess.Popen[bytes]:
    """Start the reaper in its own session, so that it survives a signal to the server's process group."""
    command = [sys.executable, "-P", reaper.__file__, ray_directory]
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)


@contextmanager
def _override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables` for the child processes that start in the block, and then restore the whole environment."""
    original_environment = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - original_environment.keys():
            del os.environ[name]
        os.environ.update(original_environment)
