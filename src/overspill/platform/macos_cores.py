"""Counts Apple Silicon's performance cores, from the `hw.perflevel` parameters of sysctlbyname(3)."""

import ctypes
import sys

_VALUE_BUFFER_BYTES = 64


def count_performance_cores() -> int:
    """Return the number of physical cores that are not efficiency cores, or 0 if macOS reports no levels."""
    core_count = 0
    for level in range(_read_integer("hw.nperflevels")):
        # Level 0 is the fastest. A slower level counts only if it is also named as a performance level.
        if level == 0 or _read_sysctl(f"hw.perflevel{level}.name").startswith(b"Performance"):
            core_count += _read_integer(f"hw.perflevel{level}.physicalcpu")
    return core_count


def _read_integer(name: str) -> int:
    return int.from_bytes(_read_sysctl(name), sys.byteorder)


def _read_sysctl(name: str) -> bytes:
    """Return no bytes if the parameter `name` does not exist."""
    value = ctypes.create_string_buffer(_VALUE_BUFFER_BYTES)
    value_size = ctypes.c_size_t(_VALUE_BUFFER_BYTES)
    status = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(value_size), None, ctypes.c_size_t(0))
    return value.raw[: value_size.value] if status == 0 else b""
