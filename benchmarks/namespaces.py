"""Network namespaces with no route out. Tests and benchmarks start Ray only inside these. Needs root."""

import ctypes
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

LOCAL_IP = "10.77.0.1"
REMOTE_IP = "10.77.0.2"
RAY_PORT = 6379
_CLONE_NEWNET = 0x40000000
_LIBC = ctypes.CDLL(None, use_errno=True)


@contextmanager
def isolate_network(mbit_s: int = 0) -> Iterator[list[str]]:
    """Move this thread and its future children into a new namespace, linked only to a second, remote one.

    Yield an argv prefix that runs a command in the remote namespace. Processes left in either are killed on exit.
    """
    with Path("/proc/thread-self/ns/net").open() as original_namespace, ExitStack() as cleanup:
        if _LIBC.unshare(_CLONE_NEWNET):
            raise PermissionError(os.strerror(ctypes.get_errno()))
        cleanup.callback(_LIBC.setns, original_namespace.fileno(), _CLONE_NEWNET)
        # This process keeps the remote namespace alive. It prints a line once it is inside.
        keeper = subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; exec sleep infinity"], stdout=subprocess.PIPE)
        cleanup.enter_context(keeper).stdout.readline()
        remote_prefix = ["nsenter", f"--net=/proc/{keeper.pid}/ns/net"]
        cleanup.callback(_kill_processes, {_get_namespace("thread-self"), _get_namespace(keeper.pid)})
        subprocess.run(f"ip link add veth0 type veth peer veth1 netns {keeper.pid}".split(), check=True)
        for prefix, link, address in (([], "veth0", LOCAL_IP), (remote_prefix, "veth1", REMOTE_IP)):
            commands = ["ip link set lo up", f"ip address add {address}/24 dev {link}", f"ip link set {link} up"]
            if mbit_s:
                commands.append(f"tc qdisc add dev {link} root tbf rate {mbit_s}mbit burst 1m latency 50ms")
            for command in commands:
                subprocess.run([*prefix, *command.split()], check=True)
        yield remote_prefix


def list_local_processes() -> list[psutil.Process]:
    """Return the other processes in this thread's network namespace."""
    return _list_processes({_get_namespace("thread-self")})


@contextmanager
def start_two_node_cluster(
    remote_prefix: Sequence[str], node_prefixes: Sequence[Sequence[str]] = ((), ())
) -> Iterator[str]:
    """Start a Ray node in each namespace and yield the cluster's address. `node_prefixes` can pin each to a core."""
    auth_environment = mock.patch.dict(os.environ, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as home, auth_environment:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "HOME": home,
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
        }
        ray_start = [sys.executable, "-m", "ray.scripts.scripts", "start"]
        ray_start += ["--num-cpus=1", "--object-store-memory=200000000"]
        head_command = [*node_prefixes[0], *ray_start, "--head", f"--port={RAY_PORT}", "--include-dashboard=false"]
        head_command += [f"--temp-dir={home}", f"--node-ip-address={LOCAL_IP}"]
        remote_command = [*remote_prefix, *node_prefixes[1], *ray_start]
        remote_command += [f"--address={LOCAL_IP}:{RAY_PORT}", f"--node-ip-address={REMOTE_IP}"]
        for command in (head_command, remote_command):
            subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
        yield f"{LOCAL_IP}:{RAY_PORT}"


def _get_namespace(pid: int | str) -> str | None:
    try:
        return str(Path(f"/proc/{pid}/ns/net").readlink())
    except OSError:
        return None


def _list_processes(namespaces: set[str | None]) -> list[psutil.Process]:
    return [
        process
        for process in psutil.process_iter()
        if process.pid != os.getpid() and _get_namespace(process.pid) in namespaces - {None}
    ]


def _kill_processes(namespaces: set[str | None]) -> None:
    while processes := _list_processes(namespaces):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.05)
