"""Calibrates the share of a GPU's expert misses that the CPU computes instead of having them copied."""

import contextlib
import hashlib
from pathlib import Path
from typing import TYPE_CHECKING

from overspill.backends.expert_lease import CPU_SHARE_DENOMINATOR
from overspill.platform.atomic_file import write_atomically

if TYPE_CHECKING:
    from overspill.backends.cuda.backend import CudaBackend


def compute_cpu_share(cpu_bytes_per_s: float, link_bytes_per_s: float) -> int:
    """Return the share in units of 1 / `CPU_SHARE_DENOMINATOR`.

    Equal finishing times would need cpu / (cpu + link). But a copied miss also becomes a hit later, so the CPU gets
    only its advantage over the link, and nothing if it has none. Some misses are always copied.
    """
    fraction = (cpu_bytes_per_s - link_bytes_per_s) / (cpu_bytes_per_s + link_bytes_per_s)
    return max(int(CPU_SHARE_DENOMINATOR * fraction), 0)


def load_cpu_share(backend: "CudaBackend", cache_dir: Path, thread_count: int) -> int:
    """Measure once for each machine and model, so that later runs compute each expert on the same device."""
    digest = hashlib.sha256(repr((backend.get_numerics_id(), thread_count)).encode()).hexdigest()[:32]
    path = cache_dir / "gpu" / f"cpu-share-{digest}"
    with contextlib.suppress(OSError, ValueError):
        if (share := int(path.read_bytes())) in range(CPU_SHARE_DENOMINATOR):
            return share
    share = compute_cpu_share(*backend.measure_expert_rates())
    with contextlib.suppress(OSError):  # The next start measures again.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(path, b"%d\n" % share)
    return share
