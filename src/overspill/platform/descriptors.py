"""Raises the process's soft limit on open file descriptors, which is 256 by default on macOS and 1024 on Linux."""

import contextlib
import sys
import threading

import psutil

SPARE_DESCRIPTORS = 64  # For files that are open briefly: KV pages, imports and the pipes of child processes.
_LIMIT_LOCK = threading.Lock()


def reserve_descriptors(count: int) -> int:
    """Raise the soft limit until `count` more descriptors and the spare ones fit, or to the hard limit.

    Return how many more descriptors can be open without the spare ones. The result may exceed `count`, or be negative.
    """
    if sys.platform == "win32":  # Sockets have no such limit, and the C runtime's limit on files is fixed.
        return sys.maxsize
    import resource

    with _LIMIT_LOCK:
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft_limit == resource.RLIM_INFINITY:
            return sys.maxsize
        used_count = psutil.Process().num_fds() + SPARE_DESCRIPTORS
        new_limit = used_count + count
        if hard_limit != resource.RLIM_INFINITY:
            new_limit = min(new_limit, hard_limit)
        if new_limit > soft_limit:
            with contextlib.suppress(ValueError, OSError):  # macOS refuses a value above kern.maxfilesperproc.
                resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))
                soft_limit = new_limit
        return soft_limit - used_count
