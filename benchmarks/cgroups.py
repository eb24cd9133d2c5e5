"""Runs a command from a cold start, under Linux cgroup limits on memory (page cache included) and disk bandwidth."""

import os
import resource
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path


def run_cold(
    command: Sequence[object], model_path: Path, cap_mib: int | None, **disk_limits: int | None
) -> subprocess.CompletedProcess[str]:
    with wrap_in_limits(command, model_path, cap_mib, **disk_limits) as argv:
        return subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", check=False)


def count_disk_reads[T](function: Callable[..., T], *arguments: object, **keywords: object) -> tuple[T, int]:
    """Return the function's result, and the bytes that its child processes read from disk."""
    blocks_before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock
    result = function(*arguments, **keywords)
    return result, 512 * (resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock - blocks_before)


@contextmanager
def wrap_in_limits(
    command: Sequence[object],
    model_path: Path,
    cap_mib: int | None,
    read_mb_s: int | None = None,
    write_mb_s: int | None = None,
) -> Iterator[list[str]]:
    """Drop the model from the page cache, and yield an argv that runs `command` under the limits."""
    _drop_page_cache(model_path)
    own_cgroups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    throttles = {direction: mb_s for direction, mb_s in (("read", read_mb_s), ("write", write_mb_s)) if mb_s}
    prefix: list[object] = []
    with ExitStack() as cleanup:
        if "memory" in own_cgroups:  # cgroup v1
            if throttles:
                device = _get_block_device(model_path)
                settings = {
                    f"throttle.{direction}_bps_device": f"{device} {mb_s * 10**6}"
                    for direction, mb_s in throttles.items()
                }
                prefix += _create_v1_cgroup("blkio", own_cgroups["blkio"], settings, cleanup)
            if cap_mib:
                settings = {"limit_in_bytes": cap_mib << 20, "swappiness": 0}
                prefix += _create_v1_cgroup("memory", own_cgroups["memory"], settings, cleanup)
        elif cap_mib or throttles:  # cgroup v2, which systemd manages
            prefix += ["systemd-run", "--scope", "--quiet"]
            if os.geteuid():
                prefix.append("--user")
            if cap_mib:
                prefix += [f"--property=MemoryMax={cap_mib}M", "--property=MemorySwapMax=0"]
            for direction, mb_s in throttles.items():
                prefix.append(f"--property=IO{direction.title()}BandwidthMax={model_path.resolve()} {mb_s}M")
        yield [str(argument) for argument in (*prefix, *command)]


def _drop_page_cache(model_path: Path) -> None:
    for path in filter(Path.is_file, model_path.iterdir() if model_path.is_dir() else [model_path]):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _create_v1_cgroup(controller: str, parent: str, settings: dict, cleanup: ExitStack) -> list[object]:
    """Create a cgroup below `parent`, and return an argv prefix that runs a command in it."""
    cgroup = Path(f"/sys/fs/cgroup/{controller}{parent}", f"overspill-{os.getpid()}")
    cgroup.mkdir()
    cleanup.callback(cgroup.rmdir)
    for name, value in settings.items():
        (cgroup / f"{controller}.{name}").write_text(str(value))
    return ["sh", "-c", 'echo $$ >"$0" && exec "$@"', cgroup / "cgroup.procs"]


def _get_block_device(path: Path) -> str:
    """Return the `major:minor` of the whole disk that holds `path`."""
    device_id = path.stat().st_dev
    device = Path(f"/sys/dev/block/{os.major(device_id)}:{os.minor(device_id)}").resolve()
    if (device / "partition").exists():
        device = device.parent
    return (device / "dev").read_text().strip()
