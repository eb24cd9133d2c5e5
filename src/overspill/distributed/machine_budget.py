"""Divides one machine's `--memory` among the server, a local Ray cluster and the workers."""

from typing import NamedTuple

from overspill.sizes import MIB, ceil_div, round_up

_SERVER_BYTES = 208 * MIB  # The server's process, without its request memory.
_LOCAL_RAY_BYTES = 384 * MIB  # The processes of a Ray cluster that Overspill starts.
_MIN_SERVER_REQUEST_BYTES = 64 * MIB
_SERVER_REQUEST_DIVISOR = 32  # The server's request memory is the machine's budget divided by this.


def compute_server_request_bytes(machine_bytes: int) -> int:
    """Return the size of the request memory pool in the server's process."""
    return max(_MIN_SERVER_REQUEST_BYTES, machine_bytes // _SERVER_REQUEST_DIVISOR)


def describe_server_remedy(request_bytes: int) -> str:
    """Return the advice for a 413 error: the budget that gives the server `request_bytes` of request memory."""
    machine_mib = ceil_div(request_bytes * _SERVER_REQUEST_DIVISOR, MIB)
    return f"send a smaller request, or use --memory {machine_mib}MiB"


class MachineLayout(NamedTuple):
    """The processes that share one machine's budget."""

    worker_count: int
    has_server: bool
    has_local_ray: bool

    def compute_worker_bytes(self, machine_bytes: int) -> int:
        """Return each worker's equal share of what the server and Ray leave of `machine_bytes`."""
        request_bytes = compute_server_request_bytes(machine_bytes) if self.has_server else 0
        return max(machine_bytes - self._get_fixed_bytes() - request_bytes, 0) // self.worker_count

    def compute_machine_bytes(self, worker_bytes: int) -> int:
        """Return the smallest budget, in whole MiB, that gives each worker `worker_bytes`."""
        total_bytes = worker_bytes * self.worker_count + self._get_fixed_bytes()
        if self.has_server:  # The request memory is 1/n of the result, which is 1/(n - 1) of all the rest.
            total_bytes += max(_MIN_SERVER_REQUEST_BYTES, ceil_div(total_bytes, _SERVER_REQUEST_DIVISOR - 1))
        return round_up(total_bytes, MIB)

    def _get_fixed_bytes(self) -> int:
        server_bytes = _SERVER_BYTES if self.has_server else 0
        ray_bytes = _LOCAL_RAY_BYTES if self.has_local_ray else 0
        return server_bytes + ray_bytes
