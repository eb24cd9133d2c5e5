"""Container limits, and the resident size of shared libraries."""

import psutil
import pytest

from overspill import LLM, platform
from overspill.platform import cgroups, memory
from overspill.sizes import MIB

# Both describe a limit of 900 MiB with 200 MiB in use beyond the page cache, and a quota of at most one core.
CGROUP_V2_FILES = {
    "cgroup": "0::/pod/app",
    "pod/memory.max": 900 * MIB,
    "pod/memory.current": 500 * MIB,
    "pod/memory.stat": f"anon 1\ninactive_file {100 * MIB}\nactive_file {200 * MIB}",
    "pod/app/memory.max": "max",
    "pod/app/cpu.max": "50000 100000",
}
CGROUP_V1_FILES = {  # Inside a container, the files of the named group are at the controller's root.
    "cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
    "memory/memory.limit_in_bytes": 900 * MIB,
    "memory/memory.usage_in_bytes": 500 * MIB,
    "memory/memory.stat": f"inactive_file 7\ntotal_inactive_file {300 * MIB}",
    "cpu,cpuacct/cpu.cfs_quota_us": 100000,
    "cpu,cpuacct/cpu.cfs_period_us": 100000,
}


@pytest.mark.parametrize("cgroup_files", [CGROUP_V2_FILES, CGROUP_V1_FILES], ids=["v2", "v1"])
def test_cgroup_limits_bound_memory_and_cores(tmp_path, monkeypatch, cgroup_files):
    for name, contents in cgroup_files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{contents}\n")
    monkeypatch.setattr(cgroups, "MEMBERSHIP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(cgroups, "CGROUP_DIRECTORY", tmp_path)
    assert platform.get_total_memory_bytes() == 900 * MIB
    assert platform.get_available_memory_bytes() == 700 * MIB
    assert platform.count_usable_cores() == 1


def test_llvm_is_not_resident_after_a_model_has_loaded(moe_gguf, monkeypatch):
    monkeypatch.setattr(platform, "release_library_pages", memory.release_library_pages)  # conftest.py disables it.
    with LLM(moe_gguf) as llm:
        llm.generate([1], max_tokens=2)
        (llvm_mapping,) = [mapping for mapping in psutil.Process().memory_maps() if "libllvmlite" in mapping.path]
    assert llvm_mapping.rss < 24 * MIB
