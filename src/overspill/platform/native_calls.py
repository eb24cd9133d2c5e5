"""The addresses of system functions that compiled kernels call, without Python or the GIL."""

import ctypes
import sys
from functools import cache
from typing import Any


def get_function_address(function: Any) -> int:
    """Return the address of a ctypes function. A callback must stay referenced for as long as its address is in use."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@cache
def get_yield_function() -> int:
    """Return a function that lets another runnable thread use this core."""
    if sys.platform == "win32":
        return get_function_address(ctypes.WinDLL("kernel32").SwitchToThread)
    return get_function_address(ctypes.CDLL(None).sched_yield)


@cache
def get_sleep_function() -> int:
    """Return a function that sleeps for its argument's microseconds. Windows has no such short sleep, so it yields."""
    if sys.platform == "win32":
        return get_yield_function()
    return get_function_address(ctypes.CDLL(None).usleep)
