"""A watchdog script that kills the local Ray processes and deletes their directory once the server has exited.

Ray's agents survive a SIGKILL of the server. Run as `reaper.py DIRECTORY`, with a pipe from the server as stdin.
It imports nothing from Overspill, so that it stays small.
"""

import contextlib
import shutil
import sys
import time

import psutil

MARKER_VARIABLE = "OVERSPILL_RAY_DIRECTORY"  # Ray's processes inherit it. Reparenting does not change it.
_KILL_TIMEOUT_S = 30
_POLL_INTERVAL_S = 0.05


def kill_marked_processes(ray_directory: str) -> int:
    """Kill the processes that started after this one with `ray_directory` as their marker. Return their count."""
    reaper_start_time = psutil.Process().create_time()
    killed_count = 0
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.create_time() >= reaper_start_time and process.environ().get(MARKER_VARIABLE) == ray_directory:
                process.kill()
                killed_count += 1
    return killed_count


def reap_after_server_exit(ray_directory: str) -> None:
    sys.stdin.buffer.read()  # Returns when the server closes the pipe or dies.
    deadline = time.monotonic() + _KILL_TIMEOUT_S
    while kill_marked_processes(ray_directory) and time.monotonic() < deadline:  # A process may fork during a scan.
        time.sleep(_POLL_INTERVAL_S)
    shutil.rmtree(ray_directory, ignore_errors=True)


if __name__ == "__main__":
    reap_after_server_exit(sys.argv[1])
