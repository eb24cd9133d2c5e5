"""Compilation targets for tests: this CPU, older CPUs whose code it can run, and CPUs that it can only compile for."""

from overspill.backends.cpu.jit.compiler import CpuTarget

HOST_TARGET = CpuTarget.detect_host()
_IS_X86 = HOST_TARGET.triple.startswith("x86_64")
# Plain `x86-64` has only SSE2.
PORTABLE_TARGET = CpuTarget(HOST_TARGET.triple, "x86-64" if _IS_X86 else "generic", "", "portable")


def _list_older_targets():
    targets = []
    if HOST_TARGET.isa in ("avx512-vnni", "avx-vnni"):
        targets.append(CpuTarget(HOST_TARGET.triple, "haswell", "", "avx2"))
    if _IS_X86 and HOST_TARGET.isa != "portable":
        targets.append(PORTABLE_TARGET)
    if HOST_TARGET.isa == "neon-dot":
        targets.append(HOST_TARGET._replace(isa="neon"))
    return targets


OLDER_TARGETS = _list_older_targets()
RUNNABLE_TARGETS = [HOST_TARGET, *OLDER_TARGETS]
_RUNNABLE_ISAS = {target.isa for target in RUNNABLE_TARGETS}
COMPILE_ONLY_TARGETS = [
    target
    for target in (
        CpuTarget("x86_64-unknown-linux-gnu", "cascadelake", "", "avx512-vnni"),
        CpuTarget("x86_64-unknown-linux-gnu", "alderlake", "", "avx-vnni"),
        CpuTarget("aarch64-unknown-linux-gnu", "neoverse-n1", "", "neon-dot"),
        CpuTarget("aarch64-unknown-linux-gnu", "cortex-a72", "", "neon"),
    )
    if target.isa not in _RUNNABLE_ISAS
]
